"""Episodes of any length as flat arrays, and their importance weights in log space."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Floats, Ints, owners_of

_MATTERS = 0.01  # a step that is discounted below this adds too little for its weight to count


@dataclass(frozen=True)
class Steps:
    """The layout of E episodes of N rows in all."""

    offsets: Ints
    """[E + 1]"""
    discount: Floats
    """[N]: what the value after this row is multiplied by."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def episode(self) -> Ints:
        return owners_of(self.offsets)

    @cached_property
    def step(self) -> Ints:
        return np.arange(len(self.discount)) - self.offsets[self.episode]

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def first(self) -> Ints:
        return self.offsets[:-1]

    @property
    def last(self) -> Ints:
        return self.offsets[1:] - 1

    @cached_property
    def worth(self) -> Floats:
        """[N]: the discount from the episode's start to this row."""
        before = np.roll(self.discount, 1)
        before[self.first] = 1.0
        with np.errstate(divide="ignore"):
            return np.exp(self.running_sum(np.log(before)))

    def total(self, values: Floats) -> Floats:
        """[E]: the sum over each episode's rows."""
        return np.add.reduceat(values, self.first)

    def running_sum(self, logs: Floats) -> Floats:
        """[N]: the sum up to each row of its episode. Minus infinity stays within the episode."""
        zero = np.isneginf(logs)
        finite = np.where(zero, 0.0, logs)
        # Taking each episode's total off again keeps the one long sum small, and so exact enough.
        finite[self.first[1:]] -= self.total(finite)[:-1]
        sums = np.cumsum(finite)
        if zero.any():
            zeros = np.cumsum(zero)
            sums[zeros > (zeros - zero)[self.first][self.episode]] = -np.inf
        return sums


class Weights:
    """The product, up to each row, of the policy's probability over the logger's."""

    def __init__(self, steps: Steps, log_ratio: Floats) -> None:
        self.steps = steps
        self.log_ratio = log_ratio
        self.log = steps.running_sum(log_ratio)

    @cached_property
    def plain(self) -> Floats:
        """[N]; infinite where float64 cannot hold it."""
        with np.errstate(over="ignore"):
            return np.exp(self.log)

    @cached_property
    def log_totals(self) -> Floats:
        """[longest]: the log of each step's sum of weights. A finished episode keeps its last."""
        steps, longest = self.steps, int(self.steps.lengths.max())
        finished = _log_sums(steps.lengths, self.log[steps.last], longest + 1)[:-1]
        running = _log_sums(steps.step, self.log, longest)
        totals = np.logaddexp(running, np.logaddexp.accumulate(finished))
        return np.where(np.isneginf(totals), 0.0, totals)  # no weight is left: all shares are 0

    @cached_property
    def shares(self) -> Floats:
        """[N]: the row's share of the weight at its step."""
        return np.exp(self.log - self.log_totals[self.steps.step])

    @cached_property
    def log_final(self) -> Floats:
        """[E]: the log weight at the episode's end, or at its last step that matters."""
        steps = self.steps
        return self.log[steps.first + np.add.reduceat(steps.worth >= _MATTERS, steps.first) - 1]

    @cached_property
    def final_shares(self) -> Floats:
        """[E]; all 0 when the policy would follow no logged episode."""
        top = self.log_final.max()
        if np.isneginf(top):
            return np.zeros(len(self.steps))
        scaled: Floats = np.exp(self.log_final - top)
        return scaled / float(scaled.sum())

    @property
    def effective_sample_size(self) -> float:
        """Kish's: how many unweighted episodes these are worth."""
        squares = float(self.final_shares @ self.final_shares)
        return 1 / squares if squares else 0.0


def _log_sums(groups: Ints, logs: Floats, count: int) -> Floats:
    top = np.full(count, -1e300)
    np.maximum.at(top, groups, logs)
    with np.errstate(divide="ignore"):
        sums: Floats = top + np.log(np.bincount(groups, np.exp(logs - top[groups]), count))
    return sums
