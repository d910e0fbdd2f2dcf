"""The units that networks work in, and the range of values that the rewards allow."""

import numpy as np
from pydantic import BaseModel

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes


class ValueScale(BaseModel, frozen=True):
    """A value in the user's units is `offset + spread * output`. Ranges are in the user's units."""

    offset: float
    spread: float
    feasible: tuple[float, float]
    """No policy's value lies outside this."""
    support: tuple[float, float]
    """Where C51 puts its atoms: the logged returns, widened to leave room for a better policy."""

    def inner(self, value: float) -> float:
        return (value - self.offset) / self.spread

    def widened(self, other: "ValueScale") -> "ValueScale":
        """The same units, which trained weights depend on, with room for the other's rewards."""
        ends = (*self.feasible, *other.feasible)
        return self.model_copy(update={"feasible": (min(ends), max(ends))})


def returns_to_go(episodes: Episodes, discount: Floats) -> Floats:
    """[N]: the discounted sum of the logged rewards from each row on, by doubling the window."""
    total = episodes.reward.copy()
    following = episodes.next_state
    factor = np.where((following >= 0) & (following < episodes.rows), discount, 0.0)
    reach = 1
    while factor.any():
        total[:-reach] += factor[:-reach] * total[reach:]
        factor[:-reach] *= factor[reach:]
        reach *= 2
    return total


def _horizon(discount: float, longest: int) -> float:
    """Without discounting nothing bounds the return, so ten of the longest episodes stand in."""
    return float(1 / (1 - discount)) if discount < 1 else 10.0 * longest


def fit_scale(episodes: Episodes, discount: Floats, rewards: tuple[float, float]) -> ValueScale:
    """`rewards` is the least and the greatest reward in all the logs."""
    returns = returns_to_go(episodes, discount)
    longest = int(np.diff(episodes.offsets).max())
    usual = _horizon(discount[discount > 0].mean() if discount.any() else 0.0, longest)
    # With time gaps, the one shortest gap would allow nearly anything.
    horizon = min(_horizon(discount.max(), longest), 10 * usual)
    low, high = min(rewards[0], rewards[0] * horizon), max(rewards[1], rewards[1] * horizon)
    mean, deviation = float(returns.mean()), float(returns.std())
    spread = deviation if deviation > 1e-6 * abs(mean) else abs(mean) or 1.0
    # Returns seen in cut-off episodes fall short of the whole, by as much as the horizon is longer.
    cut = np.mean(~episodes.terminal) > 0.5
    stretch = max(1.0, usual * len(episodes) / episodes.rows) if cut else 1.0
    least, most = np.percentile(np.concatenate([returns, returns * stretch]), [0.01, 99.99])
    margin = max(most - least, spread) / 2
    support = max(low, least - margin), min(high, most + margin)
    if support[1] <= support[0]:
        support = mean - spread, mean + spread
    return ValueScale(offset=mean, spread=spread, feasible=(low, high), support=support)
