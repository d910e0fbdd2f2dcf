"""Dividing units among training, validation and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.arrays import Bools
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
    """By hash, a unit keeps its part as the logs grow, unless so few would leave a part empty."""
    shares = np.array([1 - split.validation - split.test, 1 - split.test])
    if split.by == "hash":
        key: NDArray[Any] = dataset.unit
        parts = _cut(key, (shares * 2.0**64).astype(np.uint64))
        if all(parts.counts().values()):
            return parts
        of_units = np.unique(key)
    else:
        units, unit_of_episode = np.unique(dataset.unit, return_inverse=True)
        of_units = np.full(len(units), np.iinfo(np.int64).max)
        np.minimum.at(of_units, unit_of_episode, _start_times(dataset))
        key = of_units[unit_of_episode]
        of_units.sort()
    distinct = np.unique(of_units)
    if len(distinct) < 3:
        what = "units (episodes, unless unit_id is given)" if split.by == "hash" else "start times"
        raise InputError(
            f"The logs have {len(distinct)} distinct {what}, and training, validation and test "
            "need one each. Gather more, or set one_step=true if each row stands alone."
        )
    edges = np.searchsorted(distinct, of_units[(shares * len(of_units)).astype(int)])
    second = int(np.clip(edges[1], 2, len(distinct) - 1))
    return _cut(key, distinct[[int(np.clip(edges[0], 1, second - 1)), second]])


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
