"""Dividing units among training, validation and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.arrays import Bools, Floats
from reagent_lite.data.convert import episode_offsets
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import to_numpy
from reagent_lite.errors import InputError
from reagent_lite.settings.training import Split


@dataclass(frozen=True)
class Splits:
    """Masks over a dataset's episodes."""

    train: Bools
    validation: Bools
    test: Bools

    def counts(self) -> dict[str, int]:
        return {name: int(mask.sum()) for name, mask in vars(self).items()}


def split_episodes(dataset: Dataset, split: Split) -> Splits:
    """Order the units by a hash or by time, and cut that order in three.

    By hash a unit stays in its split as the logs grow, unless there are so few units that fixed
    cuts would leave a split empty.
    """
    shares = np.array([1 - split.validation - split.test, 1 - split.test])
    if split.by == "hash":
        splits = _cut(dataset.unit, (shares * 2.0**64).astype(np.uint64))
        if all(splits.counts().values()):
            return splits
        what = "units (episodes, unless unit_id is given)"
        return _cut(dataset.unit, _quantiles(np.unique(dataset.unit), shares, what, dataset))
    units, unit_of_episode = np.unique(dataset.unit, return_inverse=True)
    unit_start = np.full(len(units), np.iinfo(np.int64).max)
    np.minimum.at(unit_start, unit_of_episode, _start_times(dataset))
    edges = _quantiles(np.sort(unit_start), shares, "start times", dataset)
    return _cut(unit_start[unit_of_episode], edges)


def _quantiles(
    sorted_keys: NDArray[Any], shares: Floats, what: str, dataset: Dataset
) -> NDArray[Any]:
    """The two keys at these shares, moved just enough to leave no split empty."""
    distinct = np.unique(sorted_keys)
    if len(distinct) < 3:
        advice = "Gather more, or set one_step=true if each row stands alone."
        if dataset.manifest.settings.get("one_step"):
            advice = "Gather more."
        raise InputError(
            f"The logs have {len(distinct)} distinct {what}, and training, validation and test "
            f"need one each. {advice}"
        )
    edges = np.searchsorted(distinct, sorted_keys[(shares * len(sorted_keys)).astype(int)])
    second = int(np.clip(edges[1], 2, len(distinct) - 1))
    first = int(np.clip(edges[0], 1, second - 1))
    return distinct[[first, second]]


def _cut(key: NDArray[Any], edges: NDArray[Any]) -> Splits:
    return Splits(key < edges[0], (key >= edges[0]) & (key < edges[1]), key >= edges[1])


def _start_times(dataset: Dataset) -> NDArray[np.int64]:
    """[E]: numbers in the order of the episodes' first decisions."""
    clocks = ["timestamp", "sequence_number", "ds"]
    if dataset.manifest.time_kind == "steps":
        clocks.remove("sequence_number")
    for clock in (name for name in clocks if name in dataset.columns):
        tables = dataset.stream(np.ones(len(dataset), bool), [clock, "terminal", "truncated"])
        starts = pa.concat_tables(table.take(episode_offsets(table)[:-1]) for table in tables)
        if starts[clock].null_count == 0:
            return to_numpy(pc.rank(starts[clock], tiebreaker="dense"), np.int64)
    raise InputError(
        "split.by=time needs a time on every row: a timestamp column, a sequence_number that is "
        "a timestamp, or ds. Name one with columns.timestamp, or use split.by=hash."
    )
