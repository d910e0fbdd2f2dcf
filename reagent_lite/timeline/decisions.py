"""From the typed table to `decisions` and `feedback`: all that follows from one row alone.

Columns whose names start with an underscore are for the later steps:

    _episode    what the rows of one episode have in common
    _time       when it was decided, for idle_timeout and the attribution window
    _zone       -1 before the ds range, 1 after it, else 0
    _acts       whether the row has an action
    _terminal   what the row says of its episode's end, if anything
    _own_*      what an earlier timeline, such as Horizon's, wrote about the next step
    _problem    the first check that the row fails
    _content    a hash of the row without its keys, to tell a repeat from a conflict
    _digest     a hash that both engines compute alike, for the fingerprint
"""

import os
from collections.abc import Mapping
from datetime import date

import numpy as np
import pyarrow as pa

from reagent_lite.timeline import checks
from reagent_lite.timeline.dialect import Dialect, null, select
from reagent_lite.timeline.engine import Positions
from reagent_lite.timeline.fingerprint import digest_sql, summary_arrays
from reagent_lite.timeline.ingest.arrays import whole
from reagent_lite.timeline.ingest.columns import CANDIDATE_ROLES
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.problems import record

_DAY = 86_400_000_000


def metric_columns(plan: Plan) -> dict[str, str]:
    """The column of each metric."""
    return {name: f"_metric{index}" for index, name in enumerate(plan.metrics)}


def is_ranged(plan: Plan) -> bool:
    return bool(plan.settings.logs.ds_start or plan.settings.logs.ds_end)


def groups_by_decision_id(plan: Plan) -> bool:
    """Whether mdp_id is the row's position, which would keep two copies of a decision apart."""
    return plan.settings.one_step and plan.has("decision_id") and not plan.late_rewards


def summarized(plan: Plan) -> dict[str, dict[str, FeatureType]]:
    """The structs for which an engine adds `_has_NAME`, `_NAME_sum` and `_NAME_words`."""
    structs = {"state_features": plan.state}
    if plan.has("next_state_features"):
        structs["next_state_features"] = plan.state
    if plan.action_features:
        structs["action"] = plan.action_features
    return structs


def with_summaries(table: pa.Table, plan: Plan, positions: Positions) -> pa.Table:
    """A batch of the typed table with the summaries, and with each row's `_file` and `_row`."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, features in summarized(plan).items():
        fields = whole(table[name]).flatten() if features else []
        columns[f"_has_{name}"] = table[name].is_valid()
        columns[f"_{name}_sum"], columns[f"_{name}_words"] = summary_arrays(fields, len(table))
        if name == "state_features" and features:  # a state with no value is still a state
            columns[name] = pa.StructArray.from_arrays(fields, list(features))
    if plan.settings.logs.bad_episodes == "set_aside":
        position = table["_position"].to_numpy()
        files = np.searchsorted(positions.starts, position, side="right") - 1
        present, codes = np.unique(files, return_inverse=True)
        labels = [os.fsencode(positions.members[number].file.label) for number in present]
        columns["_file"] = pa.array([label.decode(errors="replace") for label in labels]).take(
            codes
        )
        columns["_row"] = position - np.take(positions.starts, files) + 1
    return pa.table(columns)


def select_checked(plan: Plan, sql: Dialect, columns: Mapping[str, str], typed: str) -> str:
    """A SELECT of any of `decision_columns` from a typed table that has the summaries."""
    results = {f"_checked_{name}": value for name, value in checks.checked(plan, sql).items()}
    return select(columns, f"({select(results, typed, keep=True)})")


def decision_columns(plan: Plan, sql: Dialect) -> dict[str, str]:
    """The SQL of each column of `decisions`."""
    values = _logged_values(plan, sql) | _logged_next_step(plan, sql)
    keys = _keys(plan)
    words, number = "_state_features_words, coalesce(action, '')", "0"
    if plan.action_features:
        words, number = "_state_features_words, _action_words", "_action_sum"
    number = f"_state_features_sum + ({number} + coalesce(_checked_action_probability, 0))"
    digested_keys = f"{keys['mdp_id']}, CAST({keys['sequence_number']} AS STRING)"
    # Spark's hash skips nulls, so a value could move into the place of one unnoticed.
    pinned = [*(f"({value}) IS NULL" for value in values.values()), number, words]
    marks = ["_position", "_torn"]
    if plan.settings.logs.bad_episodes == "set_aside":
        marks += ["_file", "_row"]
    return {
        **keys,
        **values,
        **{name: name for name in marks},
        "_acts": "action IS NOT NULL",
        "_has_state": "_has_state_features",
        "_state_sum": "_state_features_sum",
        "_no_candidates": "_checked__no_candidates",
        "_problem": "_checked__problem",
        "_content": sql.row_hash([*values.values(), *pinned]),
        "_digest": digest_sql(sql, digested_keys, words, number),
        **_unless_logged(values),
    }


def _keys(plan: Plan) -> dict[str, str]:
    episode, step = "mdp_id", "sequence_number"
    if plan.settings.one_step:
        # A served decision keeps its keys, so that a client's retry is still recognized.
        ids = ["CASE WHEN _served THEN mdp_id || ':' || CAST(sequence_number AS STRING) END"]
        if plan.late_rewards:
            ids.append("decision_id")
        ids.append("lpad(CAST(_position AS STRING), 12, '0')")
        episode, step = f"coalesce({', '.join(ids)})", "coalesce(sequence_number, 0)"
    keys = {"mdp_id": episode, "sequence_number": step, "_episode": episode}
    if groups_by_decision_id(plan):
        keys["_episode"] = f"coalesce('id ' || decision_id, {episode})"
    keys["_time"] = "timestamp" if plan.has("timestamp") else "sequence_number"
    first, last = plan.settings.logs.ds_start, plan.settings.logs.ds_end
    before = f"ds_time < {_start_of(first)}" if first else "false"
    after = f"ds_time >= {_start_of(last) + _DAY}" if last else "false"
    keys["_zone"] = f"CASE WHEN {before} THEN -1 WHEN {after} THEN 1 ELSE 0 END"
    return keys


def _start_of(day: date) -> int:
    return (day - date(1970, 1, 1)).days * _DAY


def _logged_values(plan: Plan, sql: Dialect) -> dict[str, str]:
    as_they_are = ["action", *metric_columns(plan).values(), *plan.extras.values()]
    as_they_are += filter(plan.has, ["decision_id", "unit_id", "model_version", "timestamp", "ds"])
    if plan.state:
        as_they_are.append("state_features")
    values = {name: name for name in as_they_are}
    if plan.settings.one_step and plan.has("mdp_id") and not plan.has("unit_id"):
        values["unit_id"] = "mdp_id"  # the rows of one logged episode are not independent
    if plan.has("weight"):
        values["sample_weight"] = "weight"
    checked = ["action_probability"]
    if plan.action_kind != "continuous":
        checked += filter(plan.has, ["possible_actions", "action_probabilities", "action_index"])
    if plan.action_kind == "parametric":
        checked.append("action_index")
    values |= {name: f"_checked_{name}" for name in checked}

    said = ["terminal", "CASE WHEN truncated THEN false END"]
    if "possible_next_actions" in plan.schema.names:
        # Horizon lists no next action after an ending and after a time-out alike, so only a list
        # that is not empty tells which it was.
        said.append(f"CASE WHEN {sql.size('possible_next_actions')} > 0 THEN false END")
    return values | {"_reward": "reward", "_terminal": f"coalesce({', '.join(said)})"}


def _logged_next_step(plan: Plan, sql: Dialect) -> dict[str, str]:
    by_role = {
        "next_action": "_own_next_action",
        "time_diff": "_own_time_diff",
        "began_earlier": "_began",
        "sequence_number_ordinal": "_own_ordinal",
    }
    values = {name: role for role, name in by_role.items() if plan.has(role)}
    if plan.has("next_state_features") and plan.state:
        values["_own_next_state"] = "next_state_features"
        values["_own_next_sum"] = (
            "CASE WHEN _has_next_state_features THEN _next_state_features_sum END"
        )
    if all(map(plan.has, CANDIDATE_ROLES)) and plan.action_kind != "continuous":
        listed = f"{sql.size('possible_next_actions')} > 0"
        values["_own_next_candidates"] = f"CASE WHEN {listed} THEN possible_next_actions END"
    return values


def _unless_logged(values: Mapping[str, str]) -> dict[str, str]:
    """Nulls for the optional columns that the episode rules mention."""
    types = {
        "decision_id": "STRING",
        "sample_weight": "DOUBLE",
        "_began": "BOOLEAN",
        "_own_time_diff": "DOUBLE",
    }
    return {name: null(sql_type) for name, sql_type in types.items() if name not in values}


def select_feedback(plan: Plan, sql: Dialect, typed: str) -> str:
    """The SELECT of `feedback` from its typed table."""
    problem = checks.checked_feedback(plan, sql)["_problem"]
    if plan.settings.feedback.window:  # which cannot tell whether a row with no time came late
        no_time = record(sql, "missing_value", "timestamp")
        problem = f"coalesce({problem}, CASE WHEN timestamp IS NULL THEN {no_time} END)"
    as_they_are = [
        "decision_id",
        "feedback_id",
        *metric_columns(plan).values(),
        "_position",
        "_torn",
    ]
    renamed = {"_time": "timestamp", "_reward": "reward", "_terminal": "terminal"}
    return select({name: name for name in as_they_are} | renamed | {"_problem": problem}, typed)
