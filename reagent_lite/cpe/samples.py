"""What the estimators are given: the scored rows of one policy and one reward.

The estimators reach the rows only through `Rows`, a chunk of whole episodes at a time. A `Sample`
is one chunk. `Chunks` joins any number of them, so that they need not be in memory together.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.marginal import MarginalWeights
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories, normalized, sample_size


@dataclass(frozen=True)
class Bootstrap:
    """How a value model continues the truncated episodes."""

    truncated: Bools
    """[E]: the episode has a value after its last row."""
    value: Floats
    """[E]: that value, discounted to the last row; 0 for the other episodes."""
    density_ratio: Floats
    """[N]: the policy's discounted visits to the row's pair after truncation, over the logs'."""
    aggregated: bool
    """Whether the model pools distinct states."""
    value_before: float = 0.0
    value_after: float = 0.0
    """The model's mean return from the start, split where the logs would have been truncated."""


@dataclass(frozen=True)
class Values:
    """A value model's predictions for one policy. It must not have been fitted on these rows."""

    q: Floats
    """[N]: the value of the logged action."""
    v: Floats
    """[N]: the value of the state."""
    density_ratio: Floats | None = None
    """[N]: the policy's discounted visits to the row's state-action pair, over the logs'."""
    bootstrap: Bootstrap | None = None
    state_ratio: Floats | None = None
    """[N]: the policy's discounted visits to the row's state, over the logs'."""


@dataclass(frozen=True)
class ScoredEpisodes:
    """The E episodes that an estimate has an influence for."""

    lengths: Ints
    sample_weight: Floats
    """Scaled to a mean of 1."""
    unit: Ints
    """Numbered from 0 without gaps."""
    in_sample: Ints | None = None
    """Those on which the models were cross-fitted, if that is not all of them."""

    def __len__(self) -> int:
        return len(self.lengths)


OfChunk = Callable[["Sample"], Floats]


class Rows(ABC):
    """All the scored rows of one policy and one reward."""

    memory_lags: int

    @property
    @abstractmethod
    def episodes(self) -> ScoredEpisodes: ...

    @abstractmethod
    def indexed_chunks(self) -> Iterator[tuple["Sample", Ints]]:
        """Each chunk, with the indexes in `episodes` of those that its own count toward."""

    def chunks(self) -> Iterator["Sample"]:
        return (chunk for chunk, _ in self.indexed_chunks())

    @cached_property
    def head(self) -> "Sample":
        """The first chunk. All have weights if it has, and likewise values."""
        return next(self.chunks())

    @cached_property
    def longest(self) -> int:
        return max(int(chunk.trajectories.lengths.max()) for chunk in self.chunks())

    def by_episode(self, compute: OfChunk) -> Floats:
        """[E], from one number for each episode of a chunk."""
        total = np.zeros(len(self.episodes))
        for chunk, index in self.indexed_chunks():
            np.add.at(total, index, compute(chunk))
        return total

    def total(self, compute: Callable[["Sample"], float]) -> float:
        return float(sum(map(compute, self.chunks())))

    def mean(self, compute: OfChunk) -> Estimate:
        """The weighted mean of one number an episode, linearized as a ratio of two sums."""
        sums = self.by_episode(lambda chunk: chunk.trajectories.sample_weight * compute(chunk))
        value = float(sums.sum() / self._weight.sum())
        return Estimate(value, (sums - value * self._weight) / self._weight.sum())

    @property
    def _weight(self) -> Floats:
        return self.episodes.sample_weight

    @cached_property
    def final_log_weight(self) -> Floats:
        """[E]: the log of each episode's importance weight, in its last row that counts."""

        def of_chunk(chunk: Sample) -> Floats:
            assert chunk.weights is not None
            return chunk.weights.log_cumulative[chunk.weights.final_rows]

        return self.by_episode(of_chunk)

    @property
    def final_shares(self) -> Floats:
        """[E]: each episode's share of those weights; all 0 if none has any."""
        return normalized(self.final_log_weight + np.log(self._weight))

    @cached_property
    def effective_sample_size(self) -> float:
        """In episodes; 0 without importance weights."""
        return sample_size(self.final_shares) if self.head.weights else 0.0

    @cached_property
    def marginal_sample_size(self) -> float | None:
        """Kish's formula over the rows; None without marginal weights."""
        if self.head.marginal is None:
            return None
        total = squares = 0.0
        for chunk in self.chunks():
            assert chunk.marginal is not None
            weight = chunk.marginal.plain * chunk.trajectories.row_weight
            total, squares = total + float(weight.sum()), squares + float(weight @ weight)
        return float(total**2 / (squares or 1.0))


@dataclass(frozen=True)
class Sample(Rows):
    """Rows that are in memory."""

    trajectories: Trajectories
    reward: Floats
    """[N]"""
    weights: ImportanceWeights | None = None
    values: Values | None = None
    memory_lags: int = 0
    """How many earlier steps `mdr_memory` corrects for."""

    @property
    def episodes(self) -> ScoredEpisodes:
        layout = self.trajectories
        return ScoredEpisodes(layout.lengths, layout.sample_weight, layout.unit)

    def indexed_chunks(self) -> Iterator[tuple["Sample", Ints]]:
        yield self, np.arange(len(self.trajectories))

    @property
    def head(self) -> "Sample":
        return self

    @property
    def bootstrap(self) -> Bootstrap | None:
        return self.values.bootstrap if self.values else None

    @cached_property
    def marginal(self) -> MarginalWeights | None:
        """None without importance weights, or without a model that gives state ratios."""
        if self.weights is None or self.values is None or self.values.state_ratio is None:
            return None
        layout, state_ratio = self.trajectories, self.values.state_ratio
        if len(self.weights.log_normalizer) == 1 and self.bootstrap is None:  # one step in all
            state_ratio = np.ones(len(layout))  # every policy meets the logged first states
        return MarginalWeights(layout, self.weights.step_ratio, state_ratio)

    @cached_property
    def bootstrapped_reward(self) -> Floats:
        """[N]: the reward, plus the bootstrap value on the last row of a truncated episode."""
        reward = self.reward.astype(np.float64)
        if self.bootstrap:
            reward[self.trajectories.last] += self.bootstrap.value
        return reward

    @cached_property
    def residual(self) -> Floats:
        """[N]: the Bellman residual, r + gamma V(s') - Q(s, a)."""
        assert self.values is not None
        next_value = self.trajectories.discount * np.roll(self.values.v, -1)
        next_value[self.trajectories.last] = 0.0
        return self.bootstrapped_reward + next_value - self.values.q


class Chunks(Rows):
    """Chunks whose sampling weights and importance weights are normalized over all of them.

    So an estimate is the same however the rows are divided.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[tuple[Sample, Ints]]],
        episodes: ScoredEpisodes,
        memory_lags: int = 0,
    ) -> None:
        """`read` gives the chunks as `indexed_chunks` does, anew for every pass over them."""
        self._read, self._episodes, self.memory_lags = read, episodes, memory_lags
        counts, self.longest, chunks = np.zeros(len(episodes)), 0, 0
        for chunk, index in read():
            np.add.at(counts, index, 1.0)
            self.longest = max(self.longest, int(chunk.trajectories.lengths.max()))
            chunks += 1
        self._population = int(counts.sum())
        self._mean_weight = float(counts @ episodes.sample_weight) / self._population
        self._scaled_weight = episodes.sample_weight
        if self._population != len(episodes):
            self._scaled_weight = counts * episodes.sample_weight / self._mean_weight
        self._log_sums: Floats | None = None
        self._kept: list[tuple[Sample, Ints]] = []
        if next(self.chunks()).weights:
            weights = (chunk.weights for chunk in self.chunks() if chunk.weights)
            self._log_sums = reduce(np.logaddexp, (w.log_sums(self.longest) for w in weights))
        if chunks == 1:  # it keeps what it has computed from one pass to the next
            self._kept = list(self.indexed_chunks())

    @property
    def episodes(self) -> ScoredEpisodes:
        return self._episodes

    @property
    def _weight(self) -> Floats:
        return self._scaled_weight

    def indexed_chunks(self) -> Iterator[tuple[Sample, Ints]]:
        if self._kept:
            yield from self._kept
            return
        for chunk, index in self._read():
            weight = self._episodes.sample_weight[index] / self._mean_weight
            layout = replace(chunk.trajectories, sample_weight=weight, among=self._population)
            weights = chunk.weights and chunk.weights.within(layout, self._log_sums)
            yield replace(chunk, trajectories=layout, weights=weights), index


def each_row_alone(rows: Rows) -> Chunks:
    """The rows as episodes of one step. Influences are still summed by real episode."""

    def read() -> Iterator[tuple[Sample, Ints]]:
        for chunk, index in rows.indexed_chunks():
            count, weights = len(chunk.reward), chunk.weights
            layout = Trajectories.of(np.arange(count + 1), np.zeros(count))
            if weights:
                weights = ImportanceWeights(layout, weights.log_ratio, weights.estimated)
            episode = index[chunk.trajectories.episode]
            yield replace(chunk, trajectories=layout, weights=weights), episode

    return Chunks(read, rows.episodes)
