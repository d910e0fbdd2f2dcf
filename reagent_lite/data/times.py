"""When the decisions in a table of transitions were made, which is what ages count up to."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.encode import to_numpy

SERVED_TIME = "ages_as_of"
"""The column in which the service logs the time that it took for the decision's."""
TIME_COLUMNS = (SERVED_TIME, "timestamp", "sequence_number")
"""Each row's time is the first of these that holds one."""


def decision_times(table: pa.Table) -> Floats:
    """[N]: seconds since 1970; NaN where the logs do not say."""
    seconds = np.full(len(table), np.nan)
    for name in (name for name in TIME_COLUMNS if name in table.column_names):
        column = table[name]
        if pa.types.is_timestamp(column.type):
            found = to_numpy(column.cast(pa.timestamp("us", "UTC")).cast(pa.int64())) / 1e6
        elif name == SERVED_TIME:
            found = to_numpy(column)
        else:
            continue
        seconds = np.where(np.isnan(seconds), found, seconds)
    return seconds


def final_times(table: pa.Table, decided: Floats, last_rows: Ints) -> Floats:
    """The times of the states that follow these last rows of truncated episodes.

    No decision was logged there. Each is taken to follow after `time_diff` if that is known and in
    seconds, and otherwise after its episode's last gap.
    """
    before = np.maximum(last_rows - 1, 0)
    same_episode = pc.equal(table["mdp_id"].take(before), table["mdp_id"].take(last_rows))
    gap = np.where(to_numpy(same_episode, np.bool_), decided[last_rows] - decided[before], 0.0)
    if pa.types.is_timestamp(table["sequence_number"].type):
        logged = to_numpy(table["time_diff"].take(last_rows))
        gap = np.where(np.isnan(logged), gap, logged)
    times: Floats = decided[last_rows] + np.nan_to_num(gap)
    return times
