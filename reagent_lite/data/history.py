"""The earlier steps that a policy sees, in the one layout of training, evaluation and serving.

An observation is the state's F features, then a slot for each of K steps, oldest first:

| values | hold |
| --- | --- |
| F | the step's state features |
| A | its action: an index into the discrete actions, or the action's features |
| 1 | 1 for a step, and 0 for padding before the episode's start |
| 1 | its reward, as far as it was known at the decision |

All are encoded by the rule in `values`, so NaN is missing. Padding is missing throughout.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Ints, offsets_of, take_groups
from reagent_lite.data.derived import RowDeriver, read_ids
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.data.values import FeatureEncoder

PADDING, UNLOGGED, FIRST_STEP = 0, 1, 2
"""Rows of `Windows.steps`. An unlogged step took place before the logs begin."""


class PastStep(NamedTuple):
    """An earlier step, as a request and a log hold it."""

    state_features: Mapping[str, Any]
    action: Any
    reward: float | None
    timestamp: float = math.nan
    """When it was decided, in seconds since 1970. Its features' ages count up to then."""


def action_columns(schema: Schema) -> list[Feature]:
    """The A columns of a step's action. Discrete actions are the values of one category."""
    return schema.action_features or [Feature(name="action", categories=schema.actions)]


def step_width(schema: Schema) -> int:
    """The values in a slot, without the reward."""
    return len(schema.state_features) + len(action_columns(schema)) + 1


def observation_width(schema: Schema) -> int:
    """The columns of the graph's input `state`."""
    return len(schema.state_features) + schema.history_steps * (step_width(schema) + 1)


def slot(state: list[float], action: list[float], reward: float | None) -> list[float]:
    """One step's values, from its encoded features and action."""
    return [*state, *action, 1.0, math.nan if reward is None else reward]


def padding(schema: Schema) -> list[float]:
    """The values of a slot before the episode's start."""
    return [*[math.nan] * (step_width(schema) - 1), 0.0, math.nan]


@dataclass(frozen=True)
class Windows:
    """The K steps before each of S states. A step is stored once, however many windows hold it."""

    steps: Floats
    """[T, step width]"""
    index: NDArray[np.int32]
    """[S, K]: rows of `steps`, oldest first."""
    reward: Floats
    """[S, K]. It belongs to the window, since a step's reward may become known later."""

    @classmethod
    def empty(cls, schema: Schema, states: int, steps: Floats) -> "Windows":
        """Windows of padding, to be filled with these steps' features and actions [T, F + A]."""
        table = np.ones((FIRST_STEP + len(steps), step_width(schema)))
        table[[PADDING, UNLOGGED]] = padding(schema)[:-1]
        table[UNLOGGED, -1] = 1
        table[FIRST_STEP:, :-1] = steps
        shape = states, schema.history_steps
        return cls(table, np.full(shape, PADDING, np.int32), np.full(shape, np.nan))

    def take(self, states: Ints) -> "Windows":
        return replace(self, index=self.index[states], reward=self.reward[states])

    def slots(self, states: Ints | slice = slice(None)) -> Floats:
        """[states, K * (step width + 1)]: what follows each state's own features."""
        slots = np.dstack([self.steps[self.index[states]], self.reward[states]])
        return slots.reshape(len(slots), slots.shape[1] * slots.shape[2])


def encode_windows(histories: Sequence[Sequence[PastStep]], schema: Schema) -> Windows:
    """Windows from raw steps with flat features. Longer histories are cut to their latest steps.

    Steps that share one `state_features` object, and a time, are taken to be the same step.
    """
    row_of: dict[tuple[int, str], int] = {}
    distinct: list[PastStep] = []
    index: list[list[int]] = []
    reward: list[list[float | None]] = []
    for history in histories:
        latest = history[-schema.history_steps :]
        keys = [(id(step.state_features), repr(step.timestamp)) for step in latest]
        for key, step in zip(keys, latest, strict=True):
            if key not in row_of:
                row_of[key] = FIRST_STEP + len(distinct)
                distinct.append(step)
        missing = schema.history_steps - len(latest)
        index.append([PADDING] * missing + [row_of[key] for key in keys])
        reward.append([*[None] * missing, *(step.reward for step in latest)])
    actions = [step.action for step in distinct]
    if schema.actions:
        actions = [{"action": name} for name in actions]
    times = [step.timestamp for step in distinct]
    states = _encode([step.state_features for step in distinct], schema.state_features, times)
    values = np.hstack([states, _encode(actions, action_columns(schema), times)])
    windows = Windows.empty(schema, len(histories), values)
    windows.index[:], windows.reward[:] = index, np.array(reward, dtype=np.float64)
    return windows


def _encode(
    records: Sequence[Mapping[str, Any]], features: Sequence[Feature], times: Sequence[float]
) -> Floats:
    """[records, features]. Arrow would need one type a feature, and a log may mix 1 and true."""
    deriver = RowDeriver(features)
    encoded = np.empty((len(records), len(deriver.logged)))
    for column, feature in enumerate(deriver.logged):
        if feature.name in deriver.lists:
            continue
        encode, is_number = FeatureEncoder(feature).encode, feature.categories is None
        values = (record.get(feature.name) for record in records)
        encoded[:, column] = [v if is_number and type(v) is float else encode(v)[0] for v in values]
    if not deriver.is_needed:
        return encoded
    rows = [
        deriver.derive(row, {name: read_ids(record.get(name)) for name in deriver.lists}, time)
        for row, record, time in zip(encoded.tolist(), records, times, strict=True)
    ]
    return np.array(rows, dtype=np.float64).reshape(len(records), len(features))


@dataclass(frozen=True)
class Arrivals:
    """How the rewards of N rows became known. Each row has one entry or more, in order of time."""

    decided: Floats
    """[S]: the time of each state's decision, in microseconds; NaN where it is unknown."""
    offsets: Ints
    """[N + 1]: the entries of each row."""
    delay: Floats
    """Microseconds after the row's decision; -inf for a reward that was logged with it."""
    reward: Floats
    """The row's whole reward from then on; NaN while there is none."""

    def known(self, rows: Ints, states: Ints) -> Floats:
        """Each row's reward as it stood just before the decision in the matching state."""
        entries, offsets = take_groups(self.offsets, rows)
        elapsed = np.nan_to_num(self.decided[states] - self.decided[rows], nan=-1.0)
        arrived = self.delay[entries] < elapsed.repeat(np.diff(offsets))
        counts = np.diff(offsets_of(arrived.astype(np.int64))[offsets])
        return np.where(counts > 0, self.reward[self.offsets[rows] + counts - 1], np.nan)

    def take(self, rows: Ints, states: Ints) -> "Arrivals":
        entries, offsets = take_groups(self.offsets, rows)
        return Arrivals(self.decided[states], offsets, self.delay[entries], self.reward[entries])
