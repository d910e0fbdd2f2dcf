"""Episodes of any length as flat arrays, and their importance weights in log space."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Floats, Ints, owners_of

# Later steps add so little to the return that their weights should not lower the sample size.
_NEGLIGIBLE_DISCOUNT = 0.01
_MAX_LOG_RATIO = 50.0


@dataclass(frozen=True)
class Trajectories:
    """The layout of E episodes with N rows in all."""

    offsets: Ints
    """[E + 1]: episode `i` has the rows from `offsets[i]` up to `offsets[i + 1]`."""
    discount: Floats
    """[N]: what the value after this row is multiplied by."""
    sample_weight: Floats
    """[E]: each episode's sampling weight, scaled to a mean of 1."""
    unit: Ints
    """[E]: each episode's unit, numbered from 0 without gaps. Units are independent."""
    among: int | None = None
    """If these episodes are one chunk of the scored ones, the number of all."""

    @classmethod
    def of(
        cls,
        offsets: Ints,
        discount: Floats,
        sample_weight: Floats | None = None,
        unit: Ints | None = None,
    ) -> "Trajectories":
        """By default the episodes have equal weights, and each is its own unit."""
        count = len(offsets) - 1
        weight = np.ones(count) if sample_weight is None else sample_weight / sample_weight.mean()
        return cls(offsets, discount, weight, np.arange(count) if unit is None else unit)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def population(self) -> int:
        return self.among or len(self)

    @cached_property
    def episode(self) -> Ints:
        """[N]: each row's episode."""
        return owners_of(self.offsets)

    @cached_property
    def step(self) -> Ints:
        """[N]: each row's index within its episode."""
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
    def row_weight(self) -> Floats:
        """[N]: the sampling weight of each row's episode."""
        return self.sample_weight[self.episode]

    @cached_property
    def cumulative_discount(self) -> Floats:
        """[N]: the discount from the episode's start to this row, usually gamma ** step."""
        with np.errstate(divide="ignore"):
            return np.exp(self.cumulative_sum(np.log(self.previous(self.discount, first=1.0))))

    def previous(self, values: Floats, first: float = 0.0) -> Floats:
        """[N]: the value of the row before each, and `first` on an episode's first row."""
        shifted = np.roll(values, 1)
        shifted[self.first] = first
        return shifted

    def window_sum(self, values: Floats, steps: int) -> Floats:
        """[N]: the sum over each row and those before it in its episode, `steps` rows at most.

        Each value is discounted from its own row to the window's last.
        """
        carry = self.previous(self.discount)
        total = np.zeros(len(values))
        for bit in range(steps.bit_length()):  # each pass doubles the rows that `values` sums
            span = 1 << bit
            if steps & span:
                total = values + carry * np.roll(total, span)
            if 2 * span <= steps:
                values, carry = values + carry * np.roll(values, span), carry * np.roll(carry, span)
        return total

    def earlier_sum(self, values: Floats, lags: int) -> Floats:
        """[N]: the same for the `lags` rows before each, without the row itself."""
        return self.window_sum(self.previous(self.discount * values), lags)

    def sum_by_episode(self, values: Floats) -> Floats:
        """[N] to [E]."""
        return np.add.reduceat(values, self.first)

    def returns(self, reward: Floats) -> Floats:
        """[E]: the discounted sum of each episode's rewards."""
        return self.sum_by_episode(self.cumulative_discount * reward)

    def cumulative_sum(self, logs: Floats) -> Floats:
        """[N]: the sum up to each row of its episode. Minus infinity stays within its episode."""
        is_zero = np.isneginf(logs)
        finite = np.where(is_zero, 0.0, logs)
        # Subtracting each episode's total keeps the one long sum small, and so precise enough.
        finite[self.first[1:]] -= self.sum_by_episode(finite)[:-1]
        sums = np.cumsum(finite)
        if is_zero.any():
            zeros = np.cumsum(is_zero)
            zeros_in_earlier_episodes: Ints = (zeros - is_zero)[self.first][self.episode]
            sums[zeros > zeros_in_earlier_episodes] = -np.inf
        return sums


class ImportanceWeights:
    """Per-decision weights: the product, up to each row, of target over behavior probability."""

    def __init__(
        self, trajectories: Trajectories, log_ratio: Floats, estimated: bool = False
    ) -> None:
        """`estimated` says that the propensities come from a model."""
        self.trajectories, self.log_ratio, self.estimated = trajectories, log_ratio, estimated
        self._log_sums_of_all: Floats | None = None

    def within(self, chunk: Trajectories, log_sums: Floats | None) -> "ImportanceWeights":
        """These weights as one chunk of several, whose `log_sums` add up to the given ones."""
        weights = ImportanceWeights(chunk, self.log_ratio, self.estimated)
        weights._log_sums_of_all = log_sums
        return weights

    @cached_property
    def log_cumulative(self) -> Floats:
        return self.trajectories.cumulative_sum(self.log_ratio)

    @cached_property
    def cumulative(self) -> Floats:
        """[N]; infinite where float64 cannot hold it."""
        with np.errstate(over="ignore"):
            return np.exp(self.log_cumulative)

    @cached_property
    def step_ratio(self) -> Floats:
        """[N]: the ratio of this row alone, capped so that its powers do not overflow."""
        return np.exp(np.minimum(self.log_ratio, _MAX_LOG_RATIO))

    @cached_property
    def log_total(self) -> Floats:
        """[N]: the log of the importance weight times the sampling weight."""
        return self.log_cumulative + np.log(self.trajectories.row_weight)

    def log_sums(self, steps: int) -> Floats:
        """[steps]: the log of each step's sum of weights. A finished episode keeps its last."""
        layout = self.trajectories
        finished = _log_sum_exp(layout.lengths, self.log_total[layout.last], steps + 1)[:-1]
        running = _log_sum_exp(layout.step, self.log_total, steps)
        return np.logaddexp(running, np.logaddexp.accumulate(finished))

    @cached_property
    def log_normalizer(self) -> Floats:
        sums = self._log_sums_of_all
        if sums is None:
            sums = self.log_sums(int(self.trajectories.lengths.max()))
        return np.where(np.isneginf(sums), 0.0, sums)  # so that all-zero weights stay 0, not NaN

    @cached_property
    def normalized(self) -> Floats:
        """[N]: the row's share of the total weight at its step."""
        return np.exp(self.log_total - self.log_normalizer[self.trajectories.step])

    @cached_property
    def final_rows(self) -> Ints:
        """[E]: each episode's last row whose discount is not negligible."""
        layout = self.trajectories
        counts = layout.cumulative_discount >= _NEGLIGIBLE_DISCOUNT
        return layout.first + np.add.reduceat(counts, layout.first) - 1

    @cached_property
    def effective_sample_size(self) -> float:
        """By the weights in `final_rows`."""
        return sample_size(normalized(self.log_total[self.final_rows]))


def normalized(log_weights: Floats) -> Floats:
    """Each one's share of the total weight; all 0 if none has any."""
    if np.isneginf(log_weights.max()):
        return np.zeros(len(log_weights))
    scaled: Floats = np.exp(log_weights - log_weights.max())
    return scaled / float(scaled.sum())


def sample_size(shares: Floats) -> float:
    """Kish's formula: the number of unweighted episodes that would be as precise."""
    squares = float(shares @ shares)
    return 1 / squares if squares else 0.0


def _log_sum_exp(groups: Ints, logs: Floats, count: int) -> Floats:
    largest = np.full(count, -1e300)
    np.maximum.at(largest, groups, logs)
    scaled = np.bincount(groups, np.exp(logs - largest[groups]), count)
    with np.errstate(divide="ignore"):
        sums: Floats = largest + np.log(scaled)
    return sums
