"""One pass over scored episodes that exceed memory, for all that does not depend on a policy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Floats, Hashes, Ints
from reagent_lite.console import stage
from reagent_lite.cpe.spill import Spill
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import Schema

_EXTREMES = 1000
_NO_VERSION = "(none)"


@dataclass(frozen=True)
class Survey:
    """The E scored episodes, in the dataset's order. Those not `in_sample` are streamed."""

    scored: Bools
    """Which of the dataset's episodes they are."""
    in_sample: Bools
    """[E], as are the next four."""
    lengths: Ints
    terminal: Bools
    sample_weight: Floats
    unit: Hashes
    extremes: list[Floats]
    """For the reward and each metric, its lowest and highest values in the streamed rows."""
    unusable_propensities: int
    """The streamed rows that had a choice, and give no possible propensity."""
    actions_taken: set[str]
    model_versions: dict[str, int]
    first_states: Spill
    blocks: int

    def first_values(self, feature: int) -> Floats:
        """[E]: one feature of the first states, encoded."""
        return np.concatenate([self.first_states[block, feature] for block in range(self.blocks)])


def survey(dataset: Dataset, chosen: Bools, in_memory: Bools, schema: Schema) -> Survey:
    """Of the `chosen` episodes, those are scored that are logged from their start."""
    scored, indexes = chosen.copy(), np.flatnonzero(chosen)
    terminal, weight, first_states = [], [], Spill()
    extremes = [np.zeros(0)] * (1 + len(dataset.manifest.table.metrics))
    versions: Counter[str] = Counter()
    taken: set[str] = set()
    done = unusable = 0
    for block, (table, episodes) in enumerate(_blocks(dataset, chosen, schema)):
        index, kept = indexes[done : done + len(episodes)], episodes.from_start
        done += len(episodes)
        scored[index] = kept
        terminal.append(episodes.terminal[kept])
        weights = episodes.sample_weight
        weight.append(np.ones(kept.sum()) if weights is None else weights[kept])
        for feature, values in enumerate(episodes.states[episodes.offsets[:-1][kept]].T):
            first_states[block, feature] = values
        versions.update(count_versions(table, np.flatnonzero(kept[episodes.episode_of_row])))
        if schema.actions:
            taken.update(pc.unique(table["action"]).to_pylist())

        streamed = (kept & ~in_memory[index])[episodes.episode_of_row]
        unusable += int((streamed & _lacks_propensity(episodes)).sum())
        signals = [episodes.reward, *episodes.metrics.values()]
        extremes = [_ends(*both, streamed) for both in zip(extremes, signals, strict=True)]
    return Survey(
        scored=scored,
        in_sample=in_memory[scored],
        lengths=dataset.length[scored],
        terminal=np.concatenate(terminal),
        sample_weight=np.concatenate(weight),
        unit=dataset.unit[scored],
        extremes=extremes,
        unusable_propensities=unusable,
        actions_taken=taken,
        model_versions=named_versions(versions),
        first_states=first_states,
        blocks=len(terminal),
    )


def count_versions(table: pa.Table, rows: Ints) -> Counter[str]:
    """How many of these rows each behavior policy decided."""
    if "model_version" not in table.column_names:
        return Counter()
    versions = pc.cast(table["model_version"].take(rows), pa.string()).fill_null(_NO_VERSION)
    return Counter(
        {each["values"]: each["counts"] for each in pc.value_counts(versions).to_pylist()}
    )


def named_versions(counts: Counter[str]) -> dict[str, int]:
    """The most frequent first; none if no row names its version."""
    return {} if counts.keys() == {_NO_VERSION} else dict(counts.most_common())


def _blocks(dataset: Dataset, chosen: Bools, schema: Schema) -> Iterator[tuple[pa.Table, Episodes]]:
    schema = schema.model_copy(update={"history": None})
    with stage("Surveying the rows", dataset.rows(chosen)) as advance:
        for table in dataset.stream(chosen, [*ARRAY_COLUMNS, "model_version"]):
            yield table, to_episodes(table, schema)
            advance(len(table))


def _lacks_propensity(episodes: Episodes) -> Bools:
    lacks = ~possible_propensities(episodes.propensity, finite=episodes.choices is not None)
    if episodes.choices is not None:
        lacks &= np.diff(episodes.choices.offsets)[: episodes.rows] > 1
    return lacks


def possible_propensities(logged: Floats, *, finite: bool) -> Bools:
    """Whether each could be a probability or, if the actions are not `finite`, a density."""
    possible: Bools = np.isfinite(logged) & (logged > 0)
    return possible & (logged <= 1 + 1e-6) if finite else possible


def _ends(earlier: Floats, values: Floats, wanted: Bools) -> Floats:
    ordered = np.sort(np.concatenate([earlier, values[wanted]]))
    return np.delete(ordered, slice(_EXTREMES, -_EXTREMES))
