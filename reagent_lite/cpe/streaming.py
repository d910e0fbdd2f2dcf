"""Scoring the episodes that exceed memory, with models that were fitted on a sample.

The sample is cross-fitted as any logs are. All other units are one more fold, whose models are
fitted on the whole sample. They pass through the policies and those models once, a chunk at a
time, and leave a few numbers a row on disk. The estimators then read those, with the sample's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe import memory
from reagent_lite.cpe.fqe import ValueModel
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.samples import Bootstrap, Chunks, Rows, Sample, ScoredEpisodes, Values
from reagent_lite.cpe.spill import Spill
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories

Scores = tuple[ImportanceWeights | None, ValueModel | None]
"""One policy on one chunk."""


class Stream:
    """What several policies' estimates need of every scored row. The first chunk is the sample."""

    def __init__(self, episodes: ScoredEpisodes, checked_signals: Sequence[int]) -> None:
        """Memory is measured for the `checked_signals`, while a chunk's features are at hand."""
        self._episodes, self._checked = episodes, checked_signals
        self._spill, self._chunks = Spill(), 0
        self._estimated = False
        self._bootstraps: dict[tuple[int, int], Bootstrap] = {}
        self._memory: dict[tuple[int, int], list[tuple[float, list[memory.Measurements]]]] = {}

    def add(self, problem: Problem, index: Ints, policies: Sequence[Scores]) -> None:
        """A chunk, whose scored episodes have these indexes among all."""
        spill, chunk, layout = self._spill, self._chunks, problem.trajectories
        self._chunks += 1
        spill[chunk, "index"], spill[chunk, "offsets"] = index, layout.offsets
        spill[chunk, "discount"], spill[chunk, "truncated"] = layout.discount, problem.truncated
        rewards = problem.signals[problem.rows].T
        for signal, reward in enumerate(rewards):
            spill[chunk, "reward", signal] = reward
        share = float(self._episodes.sample_weight[index].sum()) / len(self._episodes)
        for policy, (weights, model) in enumerate(policies):
            if weights:
                spill[chunk, "log_ratio", policy] = weights.log_ratio
                self._estimated = weights.estimated
            if model is None:
                continue
            self._add_values(chunk, policy, model, len(rewards))
            for signal in self._checked if weights and memory.most_lags(layout) else ():
                sample = Sample(layout, rewards[signal], weights, model.values(signal))
                terms = memory.memory_terms(problem, sample, aggregated=model.kind == "trees")
                measured = [memory.measure(term) for term in terms]
                self._memory.setdefault((policy, signal), []).append((share, measured))

    def rows(self, policy: int, signal: int | None, memory_lags: int = 0) -> Rows:
        """Of the reward or a metric; or, for None, of the immediate reward with its own model."""

        def read() -> Iterator[tuple[Sample, Ints]]:
            for chunk in range(self._chunks):
                sample = replace(self._read(chunk, policy, signal), memory_lags=memory_lags)
                yield sample, self._spill[chunk, "index"]

        return Chunks(read, self._episodes, memory_lags)

    def memory_terms(self, policy: int, signal: int) -> list[memory.Measurements]:
        shares, of_chunks = zip(*self._memory[policy, signal], strict=True)
        return [memory.pooled(shares, term) for term in zip(*of_chunks, strict=True)]

    def _add_values(self, chunk: int, policy: int, model: ValueModel, signals: int) -> None:
        for signal in (None, *range(signals)):
            values = model.immediate_values() if signal is None else model.values(signal)
            arrays: dict[str, Any] = {"q": values.q, "v": values.v}
            if not signal:  # the metrics have the reward's ratios
                arrays |= {"density_ratio": values.density_ratio, "state_ratio": values.state_ratio}
            if bootstrap := values.bootstrap:
                arrays["bootstrap_value"] = bootstrap.value
                if signal == 0:
                    arrays["bootstrap_ratio"] = bootstrap.density_ratio
                if chunk == 0 and signal is not None:
                    self._bootstraps[policy, signal] = bootstrap
            for name, array in arrays.items():
                if array is not None:
                    self._spill[chunk, name, policy, signal] = array

    def _read(self, chunk: int, policy: int, signal: int | None) -> Sample:
        spill, weights, values = self._spill, None, None
        layout = Trajectories.of(spill[chunk, "offsets"], spill[chunk, "discount"])
        if (chunk, "log_ratio", policy) in spill:
            weights = ImportanceWeights(layout, spill[chunk, "log_ratio", policy], self._estimated)

        def own(name: str) -> Floats:
            return spill[chunk, name, policy, signal]

        def shared(name: str) -> Floats:
            return spill[chunk, name, policy, 0]

        if (chunk, "q", policy, signal) in spill and signal is None:
            values = Values(own("q"), own("v"), own("density_ratio"))
        elif (chunk, "q", policy, signal) in spill and signal is not None:
            if bootstrap := self._bootstraps.get((policy, signal)):
                bootstrap = replace(
                    bootstrap,
                    truncated=spill[chunk, "truncated"],
                    value=own("bootstrap_value"),
                    density_ratio=shared("bootstrap_ratio"),
                )
            ratios = shared("density_ratio"), shared("state_ratio")
            values = Values(own("q"), own("v"), ratios[0], bootstrap, ratios[1])
        return Sample(layout, spill[chunk, "reward", signal or 0], weights, values)
