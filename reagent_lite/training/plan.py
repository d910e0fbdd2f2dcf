"""What a run stores as JSON: its plan, fixed before the first update, and its progress."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import TrainedOn
from reagent_lite.data.actions import ActionSpace
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings, load_settings
from reagent_lite.settings.policy import PolicySettings
from reagent_lite.training.recipes import Recipe

FORMAT_VERSION = 2
"""The newest version that can be read. A plan is written in the oldest that can hold it."""


class StepScale(BaseModel, frozen=True):
    """The usual logged step. The factored learner's outputs are centered and scaled by it."""

    reward_mean: float
    reward_deviation: float
    discount: float
    """The mean, with 0 for an ending."""


class ValueScale(BaseModel, frozen=True):
    """A value in the user's units is `offset + spread * output`. Ranges are in the user's units."""

    offset: float
    spread: float
    feasible: tuple[float, float]
    """No policy's value lies outside this."""
    support: tuple[float, float]
    """Where C51 puts its atoms: the logged returns, widened to leave room for a better policy."""
    step: StepScale | None = None
    """Absent from the runs of version 0.1.0."""

    def to_network_units(self, value: float) -> float:
        return (value - self.offset) / self.spread

    def widened(self, other: "ValueScale") -> "ValueScale":
        """The same units, which trained weights depend on, with a range that covers the other's."""
        ends = (*self.feasible, *other.feasible)
        step = self.step
        if step is None or other.step is None or (step.discount > 0) != (other.step.discount > 0):
            step = other.step  # one of the two has no next states, so its step says nothing of them
        return self.model_copy(update={"feasible": (min(ends), max(ends)), "step": step})


def returns_to_go(episodes: Episodes, discount: Floats) -> Floats:
    """[N]: the discounted sum of the logged rewards from each row on.

    Each pass doubles the number of rows that are summed, so long episodes need few passes.
    """
    total = episodes.reward.copy()
    has_next_row = (episodes.next_state >= 0) & (episodes.next_state < episodes.rows)
    factor = np.where(has_next_row, discount, 0.0)
    reach = 1
    while factor.any():
        total[:-reach] += factor[:-reach] * total[reach:]
        factor[:-reach] *= factor[reach:]
        reach *= 2
    return total


def _horizon(discount: float, longest: int) -> float:
    """The sum of all discounts. Without discounting, it is ten times the longest episode."""
    return float(1 / (1 - discount)) if discount < 1 else 10.0 * longest


def fit_scale(episodes: Episodes, discount: Floats, rewards: tuple[float, float]) -> ValueScale:
    """`rewards` is the least and the greatest reward in all the logs."""
    returns = returns_to_go(episodes, discount)
    mean = float(np.average(returns, weights=episodes.row_weight))
    spread = float(np.sqrt(np.average((returns - mean) ** 2, weights=episodes.row_weight)))
    if spread <= 1e-6 * abs(mean):  # all returns are the same
        spread = abs(mean) or 1.0

    longest = int(np.diff(episodes.offsets).max())
    usual_horizon = _horizon(discount[discount > 0].mean() if discount.any() else 0.0, longest)
    # With time gaps, one very short gap would make the horizon, and so the range, nearly endless.
    horizon = min(_horizon(discount.max(), longest), 10 * usual_horizon)
    low, high = min(rewards[0], rewards[0] * horizon), max(rewards[1], rewards[1] * horizon)

    # A truncated episode shows only a part of its return, so that is extrapolated to the horizon.
    stretch = 1.0
    if np.mean(~episodes.terminal) > 0.5:
        stretch = max(1.0, usual_horizon * len(episodes) / episodes.rows)
    # Not weighted: the support must also hold the returns of rows that have a small weight.
    least, most = np.percentile(np.concatenate([returns, returns * stretch]), [0.01, 99.99])
    margin = max(most - least, spread) / 2
    support = max(low, least - margin), min(high, most + margin)
    if support[1] <= support[0]:
        support = mean - spread, mean + spread
    step = _fit_step_scale(episodes, discount, spread)
    return ValueScale(offset=mean, spread=spread, feasible=(low, high), support=support, step=step)


def _fit_step_scale(episodes: Episodes, discount: Floats, spread: float) -> StepScale:
    weights = episodes.complete * (1.0 if episodes.row_weight is None else episodes.row_weight)
    mean = float(np.average(episodes.reward, weights=weights))
    deviation = float(np.sqrt(np.average((episodes.reward - mean) ** 2, weights=weights)))
    return StepScale(
        reward_mean=mean,
        reward_deviation=max(deviation, 1e-3 * spread),  # all rewards may be the same
        discount=float(np.average(discount, weights=weights)),
    )


def exploration_of(
    policy: PolicySettings, space: ActionSpace, algorithm: str = "auto"
) -> Exploration:
    """The exploration that the settings ask for, or else the default for this action space."""
    if space.finite and algorithm == "ppo":  # the stochastic policy that it optimized
        allowed, default = ["epsilon", "temperature"], Exploration(temperature=1)
    elif space.finite:
        allowed, default = ["epsilon", "temperature"], Exploration(epsilon=0.02)
    else:
        allowed, default = ["noise"], Exploration(noise=0.1)
    given = policy.model_dump(exclude_none=True)
    for key in given:
        if key not in allowed:
            others = " or ".join(f"policy.{name}" for name in allowed)
            raise InputError(f"policy.{key} does not apply to {space.kind} actions. Use {others}.")
    return Exploration(**given) if given else default


class Checkpoint(BaseModel, frozen=True):
    """One recipe's target network after some updates: a candidate for export."""

    recipe: str
    step: int

    @property
    def name(self) -> str:
        return f"{self.recipe}-{self.step}"


class Plan(BaseModel, frozen=True):
    format: Literal["reagent-lite run"] = "reagent-lite run"
    format_version: int = 1
    stated: dict[str, Any]
    """The settings that the user gave."""
    normalization: Normalization
    scale: ValueScale
    recipes: list[Recipe]
    trained_on: TrainedOn | None = None
    ranks: int = 1
    parallel: Literal["data", "recipes"] = "data"
    """Whether the ranks share each batch, or each trains networks of its own on all the rows."""
    buffer_rows: int | None = None
    """The rows that a rank holds at a time when it streams; None when it holds all of its own."""

    @property
    def settings(self) -> Settings:
        return load_settings(self.stated)

    @property
    def ranks_per_batch(self) -> int:
        return self.ranks if self.parallel == "data" else 1

    @property
    def exploration(self) -> Exploration:
        return self.exploration_of(self.settings.policy)

    def exploration_of(self, policy: PolicySettings) -> Exploration:
        space = self.normalization.inputs.action_space
        return exploration_of(policy, space, self.recipes[0].algorithm)

    def recipe(self, name: str) -> Recipe:
        return next(recipe for recipe in self.recipes if recipe.name == name)


class Progress(BaseModel):
    """How far a run has come."""

    recipe: int = 0
    """The index of the first recipe in training; past the last when all are done."""
    step: int = 0
    checkpoints: list[Checkpoint] = []
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    """Recipe to quantity to (step, value)."""
    stopped: list[str] = []
    """Recipes that diverged. Their checkpoints are from before that."""
    notes: list[str] = []
    chosen: Checkpoint | None = None
