"""`Policy.probabilities`: a DataFrame of states, encoded a column at a time and scored in bulk.

This is the one serving module that imports pandas. It is loaded on first use.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from reagent_lite.arrays import Floats, Ints, offsets_of, owners_of, take_groups
from reagent_lite.data.actions import Discrete
from reagent_lite.data.choices import Choices
from reagent_lite.data.derived import epoch_seconds
from reagent_lite.data.schema import Feature
from reagent_lite.data.values import is_list
from reagent_lite.errors import InputError
from reagent_lite.serving.encoding import FeatureMapEncoder, to_action_list
from reagent_lite.serving.history import HistoryEncoder
from reagent_lite.serving.models import CANDIDATES_PER_INFERENCE, Model
from reagent_lite.serving.schemas import MAX_NUMBER, RequestError

_log = logging.getLogger(__name__)


def action_probabilities(model: Model, frame: Any, possible_actions: Any) -> Any:
    """See `Policy.probabilities`."""
    space = model.bundle.action_space
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"probabilities takes a pandas DataFrame, not a {type(frame).__name__}. "
            "For one state, use act."
        )
    if not space.finite:
        raise InputError(
            "This policy's action is continuous, so it has a density and no table of "
            "probabilities. Use act_batch to draw actions."
        )
    decided = _decision_times(frame) if model.manifest.inputs.has_ages else np.zeros(len(frame))
    states = _encode_states(model.encoder.states, frame, decided)
    if model.history is not None and len(frame):
        states = np.hstack([states, _encode_histories(model.history, frame)])
    if possible_actions is None and "possible_actions" in frame.columns:
        possible_actions = frame["possible_actions"]
    if model.item_actions and not isinstance(possible_actions, pd.Series | None):
        possible_actions = to_action_list(possible_actions)  # it may be an iterator
    lists, list_of_row = _encode_candidates(model, frame, possible_actions, decided)

    columns: Sequence[str | int]
    if isinstance(space, Discrete):
        columns, column_of_candidate = space.names, lists.candidates
    else:
        columns = range(np.diff(lists.offsets).max(initial=1))
        first_of_list = lists.offsets[owners_of(lists.offsets)]
        column_of_candidate = np.arange(len(first_of_list)) - first_of_list
        if model.item_actions and not isinstance(possible_actions, pd.Series):
            columns = model.item_actions.labels(possible_actions)
    table = np.zeros((len(frame), len(columns)))
    step = max(CANDIDATES_PER_INFERENCE // len(columns), 1)
    for start in range(0, len(frame), step):
        rows = slice(start, start + step)
        taken, offsets = take_groups(lists.offsets, list_of_row[rows])
        choices = Choices(offsets, lists.candidates[taken])
        q_values, probabilities = model.bundle.score(states[rows], choices)
        model.check_finite(q_values.sum() + probabilities.sum())
        table[start + owners_of(offsets), column_of_candidate[taken]] = probabilities
    return pd.DataFrame(table, index=frame.index, columns=columns)


def _decision_times(frame: Any) -> Floats:
    """[rows], in seconds: by the same rule as a request's."""
    encoder = FeatureMapEncoder("", [Feature(name="timestamp", low=-math.inf, high=math.inf)])
    decided = np.full(len(frame), time.time())
    if "sequence_number" in frame.columns and frame["sequence_number"].dtype.kind == "M":
        given = _encode_column(encoder, 0, frame["sequence_number"])
        decided = np.where(np.isnan(given), decided, given)
    if "timestamp" in frame.columns:
        given = epoch_seconds(_encode_column(encoder, 0, frame["timestamp"]))
        decided = np.where(np.isnan(given), decided, given)
    return decided


def _encode_states(encoder: FeatureMapEncoder, frame: Any, decided: Floats) -> Floats:
    """[rows, the model's columns]"""
    ids: list[dict[str, Any]] = [{} for _ in range(len(frame))] if encoder.deriver.is_needed else []
    states = np.full((len(frame), len(encoder.features)), np.nan)
    found = set()
    for name, values in _flat_columns(encoder, frame):
        if name in found:
            raise InputError(f"The frame has two columns for the feature {name!r}. Drop one.")
        found.add(name)
        if name in encoder.deriver.lists:
            for of_row, (index, cell) in zip(ids, values.items(), strict=True):
                try:
                    of_row[name] = encoder.read_ids(name, cell)
                except RequestError as error:
                    raise _in_row(index, error) from None
        else:
            column = encoder.columns[name]
            states[:, column] = _encode_column(encoder, column, values)
    absent = [name for name in encoder.columns if name not in found]
    if absent and len(frame):
        if not found:
            raise InputError(f"The frame {encoder.no_known_feature()}")
        _log.warning(
            "The frame has no column for %d of the model's features, such as %s. "
            "They count as missing.",
            len(absent),
            ", ".join(map(repr, absent[:5])),
        )
    if ids:
        return np.array(list(map(encoder.deriver.derive, states.tolist(), ids, decided.tolist())))
    return states


def _encode_histories(encoder: HistoryEncoder, frame: Any) -> Floats:
    """[rows, the values of all slots]"""
    if "history" not in frame.columns:
        raise InputError(
            f"This policy sees the last {encoder.steps} steps, so the frame needs a column "
            "`history`: each row's earlier steps as a request lists them, or [] on a first step."
        )
    rows = []
    for index, history in frame["history"].items():
        try:
            rows.append(np.array(encoder.encode(history).values, np.float64))
        except RequestError as error:
            raise _in_row(index, error) from None
    return np.stack(rows)


def _flat_columns(encoder: FeatureMapEncoder, frame: Any) -> Iterator[tuple[str, Any]]:
    """The name and the Series of each of the model's features that the frame holds."""
    for label, values in frame.items():
        name = str(label)
        if name not in encoder.columns:
            name = name.removeprefix("state_features.")  # as a flat log names them
        if name in encoder.columns:
            yield name, values
        elif name in encoder.parents or name == "state_features":
            rows = []
            for index, cell in values.items():
                try:
                    rows.append(_flatten_cell(encoder, name, cell))
                except RequestError as error:
                    raise _in_row(index, error) from None
            for inner in encoder.columns.keys() & set(chain.from_iterable(rows)):
                yield inner, pd.Series([row.get(inner) for row in rows], frame.index, dtype=object)


def _flatten_cell(encoder: FeatureMapEncoder, name: str, cell: object) -> dict[str, Any]:
    if isinstance(cell, Mapping) or is_list(cell):
        return encoder.flatten({name: cell} if name in encoder.parents else cell)
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        raise RequestError(name, "must be a list or a map, not text that spells one.")
    return {}


def _encode_column(encoder: FeatureMapEncoder, column: int, values: Any) -> Floats:
    if encoder.features[column].categories is None and values.dtype.kind in "biuf":
        numbers: Floats = values.to_numpy(np.float64, na_value=np.nan)
        if not (np.abs(numbers) > MAX_NUMBER).any():  # or else the loop below names the row
            return numbers
    if values.dtype == object:  # pandas would take True for 1, and cannot hash a list
        codes, distinct = np.arange(len(values)), values
    else:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
    encoded = np.empty(len(distinct))
    for code, value in enumerate(distinct):
        try:
            encoded[code] = encoder.encode_value(column, value, [])[0]
        except RequestError as error:
            raise _in_row(values.index[np.argmax(codes == code)], error) from None
    return encoded.take(codes)


def _encode_candidates(
    model: Model, frame: Any, possible_actions: Any, decided: Floats
) -> tuple[Choices, Ints]:
    """Lists of encoded candidates, and which of those lists each row has."""
    is_discrete = isinstance(model.bundle.action_space, Discrete)
    is_mask = is_discrete and isinstance(possible_actions, pd.DataFrame)
    is_by_row = is_mask or isinstance(possible_actions, pd.Series)
    if is_by_row and not possible_actions.index.equals(frame.index):
        raise InputError(
            "possible_actions must have the frame's index. "
            "For the same actions in every row, give a list."
        )
    if is_mask:
        if not possible_actions.isin([True, False]).all(axis=None):
            raise InputError("possible_actions is a mask, and must hold only True and False.")
        masks, list_of_row = np.unique(possible_actions.to_numpy(bool), axis=0, return_inverse=True)
        raw_lists = [possible_actions.columns[mask].tolist() for mask in masks]
    elif is_by_row:
        raw_lists, list_of_row = list(possible_actions), np.arange(len(frame))
    elif model.encoder.actions.has_ages:  # which differ from row to row
        shared = None if possible_actions is None else to_action_list(possible_actions)
        raw_lists, list_of_row = [shared] * len(frame), np.arange(len(frame))
    else:
        raw_lists, list_of_row = [possible_actions], np.zeros(len(frame), np.int64)

    lists = []
    for number, actions in enumerate(raw_lists):
        is_absent = pd.api.types.is_scalar(actions) and pd.isna(actions)
        try:
            listed = None if is_absent else to_action_list(actions)
            of_row = decided[number] if model.encoder.actions.has_ages else math.nan
            lists.append(model.encoder.actions.encode(listed, [], of_row)[0])
        except RequestError as error:
            if not is_by_row:
                raise
            raise _in_row(frame.index[np.argmax(list_of_row == number)], error) from None
    offsets = offsets_of(np.array([len(actions) for actions in lists], np.int64))
    candidates = np.array(list(chain.from_iterable(lists)), np.int64 if is_discrete else np.float64)
    return Choices(offsets, candidates), list_of_row


def _in_row(index: object, error: RequestError) -> InputError:
    return InputError(f"Row {index} of the frame: {error}")
