"""When the logged decisions were made: by their times, or else by the order of the logs."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Floats
from reagent_lite.data.convert import episode_offsets
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import to_numpy

_DAY = 86_400


@dataclass(frozen=True)
class Clock:
    """A time is NaN where its row does not give one."""

    column: str
    is_time: bool
    """Whether it counts seconds since 1970. Otherwise it gives only an order."""
    episode_start: Floats
    """For each scored episode."""
    row_time: Floats
    """For each row in memory."""
    units_per_day: float | None
    """In all the logs, whether scored or not."""


def read_clock(dataset: Dataset, scored: Bools, in_memory: Bools) -> Clock | None:
    """By the first column that tells earlier decisions from later ones; None if none does.

    The last resort is the number in `mdp_id`. With `one_step` that is the row's position in the
    files.
    """
    columns = ["timestamp", "ds", "sequence_number", "mdp_id"]
    if dataset.manifest.time_kind == "seconds":  # more exact than a day
        columns = ["timestamp", "sequence_number", "ds", "mdp_id"]
    clocks = (_read(dataset, name, scored, in_memory) for name in columns)
    return next(filter(None, clocks), None)


def _read(dataset: Dataset, column: str, scored: Bools, in_memory: Bools) -> Clock | None:
    if column not in dataset.columns:
        return None
    start, end = np.empty((2, len(dataset)))
    row_times, done, is_time = [], 0, False
    everything = np.ones(len(dataset), dtype=bool)
    for table in dataset.stream(everything, [column, "terminal", "truncated"]):
        times, is_time = _as_numbers(table[column], column)
        offsets = episode_offsets(table)
        block = slice(done, done + len(offsets) - 1)
        start[block], end[block] = times[offsets[:-1]], times[offsets[1:] - 1]
        row_times.append(times[in_memory[block].repeat(np.diff(offsets))])
        done = block.stop

    if np.isfinite(start).mean() < 0.5:
        return None
    first, last = np.nanmin(start), np.nanmax(np.fmax(start, end))
    if first == last or (column == "sequence_number" and not is_time and _is_step(dataset, start)):
        return None
    units_per_day = None
    if is_time:
        days = (last - first) / _DAY + (1 if column == "ds" else 0)  # a date lasts a whole day
        units_per_day = float(len(np.unique(dataset.unit)) / days)
    return Clock(column, is_time, start[scored], np.concatenate(row_times), units_per_day)


def _as_numbers(values: pa.ChunkedArray, column: str) -> tuple[Floats, bool]:
    """The column's values, and whether they are times."""
    if column == "ds":
        values = pc.strptime(values.cast(pa.string()), "%Y-%m-%d", "s", error_is_null=True)
    if pa.types.is_timestamp(values.type):
        microseconds = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return to_numpy(microseconds.cast(pa.float64(), safe=False)) / 1e6, True
    if column == "mdp_id":  # such as 17 or session-17, but not a random id
        values = pc.struct_field(pc.extract_regex(values, r"^\D*(?P<n>\d{1,19})$"), "n")
    elif column != "sequence_number":
        return np.full(len(values), np.nan), False
    return to_numpy(values.cast(pa.float64(), safe=False)), False


def _is_step(dataset: Dataset, start: Floats) -> bool:
    """Whether most units begin at the same number, which then counts their own steps."""
    units, unit = np.unique(dataset.unit, return_inverse=True)
    first = np.full(len(units), np.inf)
    np.fmin.at(first, unit, start)
    return bool(np.unique(first, return_counts=True)[1].max() > len(units) / 2)
