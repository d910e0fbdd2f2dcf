"""A policy's probabilities in the logged states: from a bundle, or from a column of the logs."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of, take_groups
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.cpe.problem import Policy
from reagent_lite.data.choices import Choices
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError, ModelError
from reagent_lite.timeline import TableSchema

_AT_ONCE = 50_000
_SUM_TOLERANCE = 0.02  # many probabilities, each rounded, may add up to this far from 1


def missing_features(bundle: Bundle, logs: TableSchema) -> list[str]:
    """The bundle's inputs that the logs lack. Logs of some other problem are refused."""
    inputs, where = bundle.manifest.inputs, f"The policy in {bundle.folder}"
    mend = "Give the logs of the problem that it was trained on, with the same column settings."
    if inputs.action_kind != logs.action_kind:
        raise InputError(
            f"{where} takes {inputs.action_kind} actions, and the logs hold {logs.action_kind} "
            f"ones. {mend}"
        )
    if inputs.actions and not set(inputs.actions) & set(logs.actions):
        raise InputError(
            f"{where} knows none of the logged actions, such as {logs.actions[0]!r}. {mend}"
        )
    of_action = {feature.name for feature in inputs.action_features}
    if logs.action_kind == "continuous" and of_action != set(logs.action_features):
        raise InputError(
            f"{where} sets {sorted(of_action)}, and the logged actions "
            f"{sorted(logs.action_features)}. {mend}"
        )
    lacking = [f.name for f in inputs.state_features if f.name not in logs.state_features]
    if lacking and len(lacking) == len(inputs.state_features):
        raise InputError(
            f"{where} needs features that the logs lack, such as {lacking[0]!r}. {mend}"
        )
    return lacking + sorted(of_action - set(logs.action_features))


def of_bundle(bundle: Bundle, table: pa.Table, episodes: Episodes) -> Policy:
    """What the bundle would serve in each state. An action that it does not know gets 0."""
    inputs, logged = bundle.manifest.inputs, episodes.schema
    seen = to_episodes(table, inputs.model_copy(update={"actions": logged.actions}))
    if seen.choices is None:
        pieces = np.array_split(seen.states, 1 + len(seen.states) // _AT_ONCE)
        parts = [bundle.distribution(piece) for piece in pieces]
        names = [feature.name for feature in inputs.action_features]
        order = [names.index(feature.name) for feature in logged.action_features]
        mean = _finite(bundle, np.concatenate([part.mean for part in parts]))[:, order]
        return SquashedNormal(mean, parts[0].std, parts[0].low[order], parts[0].high[order])

    offsets, candidates = seen.choices.offsets, seen.choices.candidates
    known = np.ones(len(candidates), dtype=bool)
    if inputs.action_kind == "discrete":
        codes = {name: code for code, name in enumerate(inputs.actions)}
        candidates = np.array([codes.get(name, -1) for name in logged.actions])[candidates]
        known = candidates >= 0
    counts = np.add.reduceat(known, offsets[:-1], dtype=np.int64)
    if not counts[: episodes.rows].all():
        raise InputError(
            f"{_row(table, int(counts.argmin()))} offers only actions that the policy in "
            f"{bundle.folder} does not know. Train it on logs that have them, or leave those out."
        )
    places, usable = np.flatnonzero(known), offsets_of(counts)
    chances = np.where(counts.repeat(np.diff(offsets)) > 0, 0.0, np.nan)
    for states in np.array_split(np.flatnonzero(counts), 1 + len(places) // _AT_ONCE):
        if len(states):
            entries, groups = take_groups(usable, states)
            choices = Choices(groups, candidates[places[entries]])
            q_values, chances[places[entries]] = bundle.score(seen.states[states], choices)
            _finite(bundle, q_values)
    return chances


def _finite(bundle: Bundle, outputs: Floats) -> Floats:
    if not np.isfinite(outputs).all():
        raise ModelError(f"The policy in {bundle.folder} gives NaN or infinity on these logs.")
    return outputs


def lists_its_actions(table: pa.Table) -> Bools:
    """[N]: the row has possible_actions. Any other row offers every action."""
    if "possible_actions" not in table.column_names:
        return np.zeros(len(table), dtype=bool)
    return to_numpy(pc.list_value_length(table["possible_actions"]).fill_null(0), np.bool_)


def named_actions(table: pa.Table, column: str) -> set[str]:
    """The actions to which a column's maps give a probability."""
    maps = (cell for cell in _cells(table, column) if isinstance(cell, dict))
    return {str(name) for cell in maps for name, chance in cell.items() if chance}


def probabilities_from_column(
    table: pa.Table, column: str, episodes: Episodes, *, needed: Ints
) -> Floats:
    """The probabilities in a column. A fault in a `needed` row is an error; in others, NaN."""
    assert episodes.choices is not None
    offsets, actions = episodes.choices.offsets.tolist(), episodes.schema.actions
    names = np.array(actions, dtype=object)[episodes.choices.candidates] if actions else None
    is_listed = lists_its_actions(table).tolist()
    chances, strict = np.full(offsets[-1], np.nan), np.zeros(len(table), dtype=bool)
    strict[needed] = True
    for row, cell in enumerate(_cells(table, column)):
        span = slice(offsets[row], offsets[row + 1])
        offered = None if names is None else names[span].tolist()
        try:
            chances[span] = _read(cell, offered, span.stop - span.start, is_listed[row])
        except ValueError as error:
            if strict[row]:
                raise InputError(f"{_row(table, row)}: the column {column!r} {error}.") from None
    totals = np.add.reduceat(chances, offsets[:-1])
    normalized: Floats = chances / totals.repeat(np.diff(offsets))
    return normalized


def _read(cell: Any, offered: list[str] | None, count: int, is_listed: bool) -> list[float]:
    """One row's probabilities, in the order of its candidates."""
    if isinstance(cell, list) and not is_listed:
        if offered is None or set(offered) != set(map(str, range(len(cell)))):
            raise ValueError(
                "is a list, and the row has no possible_actions to give its order. "
                "Write it as a map from action to probability"
            )
        cell = dict(enumerate(cell))
    if isinstance(cell, dict) and offered is not None:
        by_name = {str(name): chance for name, chance in cell.items() if chance}
        cell = [by_name.pop(name, 0.0) for name in offered]
        if by_name:
            raise ValueError(
                f"gives a probability to {next(iter(by_name))!r}, which is not among the row's "
                "possible_actions. Give only those a probability"
            )
    if not isinstance(cell, list):
        form = "a list" if offered is None else "a map from action to probability, or a list"
        held = "is empty" if cell is None else f"holds {str(cell)[:40]!r}"
        raise ValueError(f"{held}. Give every row {form} in the order of possible_actions")
    if len(cell) != count:
        raise ValueError(
            f"lists {len(cell)} probabilities for {count} possible actions. Give one each"
        )
    try:
        chances = [float(chance) for chance in cell]
    except (TypeError, ValueError):
        raise ValueError("holds something other than numbers. Give probabilities") from None
    if not (abs(sum(chances) - 1) <= _SUM_TOLERANCE and min(chances) >= 0):
        raise ValueError(
            f"adds up to {sum(chances):.4g}, with a least value of {min(chances):.4g}. Give "
            "probabilities that add up to 1, not scores, logarithms or percentages"
        )
    return chances


def _cells(table: pa.Table, column: str) -> Iterator[Any]:
    for start in range(0, len(table), _AT_ONCE):
        for cell in table[column].slice(start, _AT_ONCE).to_pylist(maps_as_pydicts="lossy"):
            yield _parsed(cell) if isinstance(cell, str) else cell


def _parsed(text: str) -> Any:
    """JSON, or a dict as pandas writes it to CSV. Anything else stays text."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text


def _row(table: pa.Table, row: int) -> str:
    episode, place = (table[name][row].as_py() for name in ("mdp_id", "sequence_number"))
    return f"The row with mdp_id {episode!r} and sequence_number {place}"
