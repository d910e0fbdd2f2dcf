"""The SELECT that turns a staged source into rows of `decisions`, typed and checked.

Columns whose names start with an underscore are for the later steps:

    _problem   the first check that the row fails
    _said      what the row says of `terminal`
    _acts      whether it has an action
    _zone      -1 before the ds range, 1 after it, else 0
    _time      when it was decided, for idle_timeout and the attribution window
    _content   a hash of the whole row, to tell a repeat from a conflict
    _digest    a hash that both engines compute alike, for the fingerprint
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from reagent_lite.timeline.actions import any_given, read_actions
from reagent_lite.timeline.cells import kind_of
from reagent_lite.timeline.limits import MAX_NESTING
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.plan import STATE_ROLES, Plan
from reagent_lite.timeline.reader import Reader
from reagent_lite.timeline.sql import case, double, join_all, null, select
from reagent_lite.timeline.staging import Key, Part

PRIME = 4_294_967_291
_DAY = 86_400_000_000
_TOO_DEEP = r"(?:[\[{][^\[\]{}]*){%d}" % (MAX_NESTING + 1)  # noqa: UP031


@dataclass(frozen=True)
class Conformed:
    sql: str
    columns: list[str]


def extra_names(plan: Plan) -> dict[str, str]:
    """The name in SQL of each column that is carried along."""
    names = {key.name for part in plan.parts for key in part.columns if key.form == "extra"}
    return {name: f"_extra{index}" for index, name in enumerate(sorted(names))}


def conform(plan: Plan, part: Part, last_rows: Mapping[int, int]) -> Conformed:
    reader, sql, settings = Reader(plan, part), plan.sql, plan.settings
    columns = _keys(reader)
    state = reader.features("state_features", plan.state, STATE_ROLES)
    columns |= {"state_features": sql.struct(state or {"": "0"}), "_has_state": any_given(state)}
    columns["_state_sum"] = _weighted_sum(state, plan.state)
    if plan.has("next_state_features"):
        after = reader.features("next_state_features", plan.state, STATE_ROLES)
        columns["_own_next_state"] = case((any_given(after), sql.struct(after or {"": "0"})))
        columns["_own_next_sum"] = case((any_given(after), _weighted_sum(after, plan.state)))
    actions, action = read_actions(reader)
    columns |= actions
    weights = settings.reward.weights
    optional = plan.late_rewards or (
        weights and ("reward" not in weights or "reward" in plan.metrics)
    )
    columns["_reward"] = reader.reward(needed="false" if optional else columns["_acts"])
    columns |= reader.metrics() | _endings(reader) | _extras(reader)
    columns |= {
        role: reader.identifier(role) for role in ("unit_id", "model_version") if plan.has(role)
    }
    if settings.one_step and plan.has("mdp_id") and not plan.has("unit_id"):
        columns["unit_id"] = reader.identifier("mdp_id")  # rows of one episode are not independent

    action_types = plan.action_features or {"": "text"}
    texts = [value for name, value in state.items() if plan.state[name] == "text"]
    texts += [value for name, value in action.items() if action_types[name] == "text"]
    numbers = (
        f"{_weighted_sum(action, action_types)} + coalesce({columns['action_probability']}, 0)"
    )
    words = ", ".join(f"coalesce({value}, '')" for value in texts or ["''"])
    columns["_words"] = f"concat_ws('|', {words})"
    columns["_numbers"] = numbers
    hashed = [name for name in columns if name not in ("_words", "_numbers", "_state_sum")]
    columns |= {"_position": "_position", "_torn": reader.torn(last_rows)}
    columns["_problem"] = reader.problem()
    if settings.logs.bad_episodes == "set_aside":
        columns |= {"_file": "_file", "_row": "_row"}

    key = "mdp_id, CAST(sequence_number AS STRING), _words"
    sums = f"CAST({as_integer('(_state_sum + _numbers)')} AS STRING)"
    kept = {name: name for name in columns if name not in ("_words", "_numbers")}
    kept["_digest"] = sql.md5_32(f"concat_ws('|', {key}, {sums})")
    # Spark's hash skips nulls, so what could shift into a null's place is pinned by text and sums.
    pinned = [
        f"coalesce(CAST({name} AS STRING), '')" if _can_shift(name) else name for name in hashed
    ]
    kept["_content"] = sql.row_hash([*pinned, "_words", "_state_sum", "_numbers"])
    return Conformed(select(kept, f"({select(columns, reader.rows())})"), list(kept))


def _can_shift(name: str) -> bool:
    return name.startswith(("_extra", "_metric"))


def as_integer(value: str) -> str:
    """A double as a whole number below PRIME, the same in both engines."""
    scaled = f"CAST(floor((abs({value} + {double(1e-3)}) * {double(1e8)}) % {PRIME}) AS BIGINT)"
    return case((f"abs({value}) < 1e200", scaled), otherwise="0")


def _weighted_sum(values: Mapping[str, str], types: Mapping[str, FeatureType]) -> str:
    terms = [
        f"coalesce(CAST({value} AS DOUBLE), {double(0.577)}) * {double(1 + index * 0.618034 % 1)}"
        for index, (name, value) in enumerate(values.items())
        if types[name] != "text"
    ]
    return f"({join_all('+', terms or [double(0)])})"


def _keys(reader: Reader) -> dict[str, str]:
    plan, part, settings = reader.plan, reader.part, reader.plan.settings
    one_step = settings.one_step
    episode = reader.identifier("mdp_id", needed=not one_step)
    role = "sequence_number"
    order = reader.time(role) if plan.timed else reader.integer(role, "bad_sequence_number")
    if not one_step:
        reader.check(f"{order} IS NULL", "missing_value", role)
    columns = {"mdp_id": episode, role: order}
    if plan.has("decision_id"):
        columns["decision_id"] = reader.identifier("decision_id")
    if one_step:
        made_up = ["lpad(CAST(_position AS STRING), 12, '0')"]
        if plan.late_rewards and plan.has("decision_id"):
            made_up.insert(0, columns["decision_id"])
        if part.source.first.file.service:  # so that a client's retry is still recognized
            made_up.insert(0, f"{episode} || ':' || CAST({order} AS STRING)")
        columns |= {"mdp_id": f"coalesce({', '.join(made_up)}, '')", role: f"coalesce({order}, 0)"}
    columns["_time"] = order
    if plan.has("timestamp"):
        columns["timestamp"] = columns["_time"] = reader.time("timestamp")
    timed = settings.feedback.window or settings.episodes.idle_timeout
    if timed or settings.logs.time_diff_from == "timestamp":
        reader.check(f"{columns['_time']} IS NULL", "missing_value", "timestamp")
    return columns | (_partition(reader) if plan.has("ds") else {})


def _partition(reader: Reader) -> dict[str, str]:
    logs, sql = reader.plan.settings.logs, reader.sql
    ranged = bool(logs.ds_start or logs.ds_end)
    written = reader.identifier("ds", needed=ranged)
    if reader.plan.ds_is_ambiguous():  # and so not used, or the plan would have refused it
        return {"ds": written}
    time = reader.time("ds", checked=ranged)
    columns = {"ds": f"coalesce({sql.day_text(time)}, {written})"}
    zones = []
    if logs.ds_start:
        zones.append((f"{time} < {_start_of(logs.ds_start)}", "-1"))
    if logs.ds_end:
        zones.append((f"{time} >= {_start_of(logs.ds_end) + _DAY}", "1"))
    return columns | ({"_zone": case(*zones, otherwise="0")} if ranged else {})


def _start_of(day: date) -> int:
    return (day - date(1970, 1, 1)).days * _DAY


def _endings(reader: Reader) -> dict[str, str]:
    """What the row says about its episode's ends, counting what an earlier timeline wrote."""
    plan, sql = reader.plan, reader.sql
    said = [reader.boolean("terminal"), case((reader.boolean("truncated"), "false"))]
    # In Horizon's timeline a last row with nothing to do next is an ending, but it marks a
    # time-out the same way. So only the opposite is taken as said.
    role = "possible_next_actions"
    lists = [found[0] for found in (reader.part.items(role), reader.part.candidates(role)) if found]
    said += [case((f"{sql.size(offers)} > 0", "false")) for offers in lists]
    columns = {"_said": f"coalesce({', '.join(said)})"}
    if plan.has("time_diff"):
        columns["_own_time_diff"] = reader.number("time_diff")
    if plan.has("began_earlier"):
        columns["_began"] = reader.boolean("began_earlier")
    if plan.has("sequence_number_ordinal"):
        columns["_own_ordinal"] = reader.integer("sequence_number_ordinal", "not_a_number")
    return columns


def _is_text(arrow: pa.DataType) -> bool:
    binary = pa.types.is_binary(arrow) or pa.types.is_large_binary(arrow)
    return kind_of(arrow, "text") in ("text", "null") and not binary


def _extras(reader: Reader) -> dict[str, str]:
    """Carried columns keep their type if every source agrees on it, and are text otherwise."""
    columns = {}
    for name, alias in extra_names(reader.plan).items():
        key = Key("", "extra", name)
        types = {part.columns[key].type for part in reader.plan.parts if key in part.columns}
        column = reader.part.columns.get(key)
        as_text = len(types) > 1 or all(map(_is_text, types))
        if column is None:
            columns[alias] = null("STRING") if as_text else "NULL"
            continue
        cell = column.cell(column.sql, column.type)
        if not as_text:
            columns[alias] = column.sql
        elif kind_of(column.type, "text") is None:
            columns[alias] = f"CAST(to_json({column.sql}) AS STRING)"
        else:
            columns[alias] = value = reader.add(reader.cells.text(cell))
            deep = case((f"length({value}) > {MAX_NESTING}", reader.sql.matches(value, _TOO_DEEP)))
            reader.check(deep, "too_deep", name)
    return columns
