"""From a table of transitions to the earlier steps that were known at each of its decisions.

A row that the service logged holds the history that came with its request, and that is used as it
is. Any other row's history is rebuilt from the rows before it.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Ints, offsets_of
from reagent_lite.data.encode import encode_features, is_text, to_numpy
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.history import (
    FIRST_STEP,
    PADDING,
    UNLOGGED,
    Arrivals,
    PastStep,
    Windows,
    action_columns,
    encode_windows,
)
from reagent_lite.data.schema import Schema
from reagent_lite.data.times import decision_times
from reagent_lite.data.values import BadValueError
from reagent_lite.errors import InputError

ARRIVALS = "reward_arrivals"
HISTORY_COLUMNS = (ARRIVALS, "timestamp", "history", "history_steps")
"""What this module reads, beside the columns of `to_episodes`."""


class _LoggedStep(msgspec.Struct, gc=False):
    state_features: msgspec.Raw
    action: msgspec.Raw
    reward: float | None = None
    timestamp: float = math.nan


def reward_times_advice(steps: int) -> str:
    """The mend for transitions that were built without the arrival times of their feedback."""
    return f"Give the raw logs, or run `reagent-lite timeline` again with history.steps={steps}."


def read_arrivals(table: pa.Table, episodes: Episodes) -> Arrivals | None:
    """When the rewards became known; None if the transitions do not say."""
    if ARRIVALS not in table.column_names or is_text(table[ARRIVALS].type):
        return None
    clock = table["timestamp" if "timestamp" in table.column_names else "sequence_number"]
    decided = np.full(len(episodes.states), np.nan)
    if pa.types.is_timestamp(clock.type):
        decided[: len(table)] = to_numpy(clock.cast(pa.timestamp("us", "UTC")).cast(pa.int64()))
    # No decision was logged in a final state. It is taken to follow after the episode's last gap.
    last = np.flatnonzero(episodes.next_state >= len(table))
    gap = np.where(episodes.step[last] > 0, decided[last] - decided[last - 1], 0.0)
    decided[episodes.next_state[last]] = decided[last] + gap
    offsets = offsets_of(to_numpy(pc.list_value_length(table[ARRIVALS]), np.int64))
    seconds, reward = to_numpy(pc.list_flatten(table[ARRIVALS], recursive=True)).reshape(-1, 2).T
    return Arrivals(decided, offsets, np.round(seconds * 1e6), reward)


def read_windows(table: pa.Table, episodes: Episodes, schema: Schema) -> Windows:
    """The windows of the table's episodes, for a model with these inputs.

    The episodes must be encoded for the same features. Their discrete actions may differ.
    """
    action = table["action"]
    if schema.actions:
        action = pa.table({"action": action}).to_struct_array()
    actions = encode_features(action, action_columns(schema), decision_times(table))
    values = np.hstack([episodes.states[: episodes.rows], actions])
    windows = Windows.empty(schema, len(episodes.states), values)
    before_start = np.where(episodes.from_start[episodes.episode_of_state], PADDING, UNLOGGED)
    for lag in range(1, schema.history_steps + 1):
        rows = episodes.earlier_row(lag)
        windows.index[:, -lag] = np.where(rows >= 0, FIRST_STEP + rows, before_start)
        windows.reward[:, -lag] = episodes.known_reward(lag)
    served = served_steps(table)
    return _with_served(windows, table, served, episodes, schema) if served.any() else windows


def served_steps(table: pa.Table) -> Ints:
    """[N]: the `history.steps` of the model that the row's history was logged for; else 0."""
    if not {"history", "history_steps"} <= set(table.column_names):
        return np.zeros(len(table), dtype=np.int64)
    steps = np.nan_to_num(to_numpy(table["history_steps"])).astype(np.int64)
    return np.where(to_numpy(table["history"].is_valid(), np.bool_), steps, 0)


def _with_served(
    windows: Windows, table: pa.Table, served: Ints, episodes: Episodes, schema: Schema
) -> Windows:
    """Put the logged histories in place of the rebuilt ones."""
    rows, steps = np.flatnonzero(served), schema.history_steps
    try:
        histories = _parse(table["history"].take(rows))
        logged = encode_windows(histories, schema)
    except (msgspec.MsgspecError, BadValueError, AttributeError) as error:
        raise InputError(
            f"The logs' column `history` does not hold steps that this model can read ({error}). "
            "Remove it, and the steps are taken from each episode's earlier rows."
        ) from error
    # A history that fills the served window may have been cut, so the rows supply what is older.
    lengths = np.array([len(history) for history in histories])
    covered = np.where(lengths < served[rows], steps, lengths)
    is_logged = np.arange(steps, 0, -1) <= covered[:, None]
    index = np.where(logged.index == PADDING, PADDING, logged.index + len(windows.steps))
    windows.index[rows] = np.where(is_logged, index, windows.index[rows])
    windows.reward[rows] = np.where(is_logged, logged.reward, windows.reward[rows])
    # A final state's window is that of the last row, moved on by one step.
    last = rows[episodes.next_state[rows] >= episodes.rows]
    final = episodes.next_state[last]
    windows.index[final, :-1] = windows.index[last, 1:]
    windows.reward[final, :-1] = windows.reward[last, 1:]
    return replace(windows, steps=np.concatenate([windows.steps, logged.steps]))


def _parse(column: Any) -> list[list[PastStep]]:
    """Each row's steps. A step recurs in the next rows' histories, and is parsed only once."""
    texts = column.to_pylist()
    if not is_text(column.type):  # the log was converted to a typed format
        texts = map(msgspec.json.encode, texts)
    decode_steps = msgspec.json.Decoder(list[_LoggedStep]).decode

    @cache
    def decode(state: bytes, action: bytes) -> tuple[Any, Any]:
        return msgspec.json.decode(state) or {}, msgspec.json.decode(action)

    return [
        [
            PastStep(
                *decode(bytes(step.state_features), bytes(step.action)), step.reward, step.timestamp
            )
            for step in decode_steps(text)
        ]
        for text in texts
    ]
