"""What is taken from the episode rules' result: the columns to write, and the tallies."""

from reagent_lite.timeline.decisions import decision_columns, metric_columns
from reagent_lite.timeline.delays import has_delays
from reagent_lite.timeline.dialect import Dialect
from reagent_lite.timeline.engine import Output, Transform
from reagent_lite.timeline.episodes import Clock, endings, episode_steps
from reagent_lite.timeline.feedback import keeps_arrivals
from reagent_lite.timeline.fingerprint import content_sql
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.manifest import NOT_KEPT
from reagent_lite.timeline.problems import SEPARATOR

_LOGGED = ("mdp_id", "sequence_number", "state_features", "action", "reward", "action_probability")
_ALWAYS = (
    *("mdp_id", "sequence_number", "sequence_number_ordinal", "state_features", "action"),
    *("reward", "action_probability", "next_state_features", "next_action", "time_diff"),
    *("terminal", "truncated", "began_earlier"),
)
_IF_LOGGED = (
    *("action_index", "action_probabilities", "unit_id", "model_version", "decision_id"),
    *("timestamp", "ds", "sample_weight"),
)


def make_transform(plan: Plan, sql: Dialect, clock: Clock) -> Transform:
    columns = _transition_columns(plan, sql)
    set_aside = None
    if plan.settings.logs.bad_episodes == "set_aside":
        logged = {name: columns[name] for name in _LOGGED}
        set_aside = Output(_reason_columns() | logged, "_not_kept = 'set_aside'")
    steps = episode_steps(plan, sql, clock)
    return Transform(steps, _tallies(plan, clock), Output(columns, "_kept"), set_aside)


def first_problem(problem: str) -> str:
    """An aggregate: the position and the failed check of the first row that fails one."""
    located = f"lpad(CAST(_position AS STRING), 18, '0') || '{SEPARATOR}' || {problem}"
    return f"min(CASE WHEN {problem} IS NOT NULL THEN {located} END)"


def _transition_columns(plan: Plan, sql: Dialect) -> dict[str, str]:
    names, logged = list(_ALWAYS), decision_columns(plan, sql)
    if "possible_actions" in logged:
        names += ["possible_actions", "possible_next_actions"]
    names += [name for name in _IF_LOGGED if name in logged]
    if not plan.has("decision_id"):
        names.remove("decision_id")
    if not plan.has("weight"):
        names.remove("sample_weight")
    if keeps_arrivals(plan):
        names.append("reward_arrivals")
    columns = {name: name for name in names}
    if not plan.state:  # Parquet has no empty struct
        columns["state_features"] = columns["next_state_features"] = "NULL"
    if plan.timed:
        columns["sequence_number"] = sql.moment("sequence_number")
    if "timestamp" in columns:
        columns["timestamp"] = sql.moment("timestamp")
    if plan.metrics:
        paid = {name: f"_paid{column}" for name, column in metric_columns(plan).items()}
        columns["metrics"] = sql.struct(paid)
    if "arm" in plan.extras and has_delays(plan):  # a live test must wait for the slower arm
        columns["feedback_time"] = sql.moment("_feedback_time")
        columns["feedback_count"] = "coalesce(_rows_used + _rows_superseded, 0)"
    return columns | plan.extras


def _reason_columns() -> dict[str, str]:
    return {
        "file": "_file",
        "row": "_row",
        "reason": f"split_part(coalesce(_failed, _bad), '{SEPARATOR}', 1)",
        "column": f"split_part(_failed, '{SEPARATOR}', 2)",
        # A conflict's value is the other row's position, which would mean nothing to a reader.
        "value": f"CASE WHEN _same_step IS NOT TRUE THEN split_part(_failed, '{SEPARATOR}', 3) END",
    }


def _tallies(plan: Plan, clock: Clock) -> dict[str, str]:
    among_transitions = {
        "transitions": "true",
        "terminal": "terminal",
        "truncated": "truncated",
        "began_earlier": "began_earlier AND _ending IS NOT NULL",
        "no_probability": "action_probability IS NULL",
        "certain": "action_probability = 1",
        "no_state": "NOT _has_state",
        "defaulted": "_defaulted",
        "backwards": "time_diff < 0",
    }
    if plan.has_feedback:
        among_transitions["replaced"] = "_feedback_reward <> _reward AND _reward <> 0"
    if plan.settings.reward.low is not None or plan.settings.reward.high is not None:
        among_transitions["clipped"] = "reward <> _unbounded_reward"
    if plan.has("next_state_features") and plan.state:
        differs = "abs(_own_next_sum - _next_sum) > 1e-5 * (1 + abs(_next_sum))"
        among_transitions["other_next_state"] = f"_next_acts AND {differs}"
    for ending in endings(plan, clock):
        among_transitions[f"endings.{ending.name}"] = f"_ending = '{ending.name}'"
    counted = {name: f"_kept AND {condition}" for name, condition in among_transitions.items()}
    counted |= {f"not_kept.{reason}": f"_not_kept = '{reason}'" for reason in NOT_KEPT}
    counted["final_reward"] = "_not_kept = 'final_state' AND NOT _defaulted AND reward <> 0"
    tallies = {name: f"count(CASE WHEN {when} THEN 1 END)" for name, when in counted.items()}
    if plan.has_feedback:
        for fate in ("used", "superseded", "too_late"):
            # Every copy of a decision is joined to its feedback, so only the first is counted.
            once = f"CASE WHEN _position = _first_position THEN _rows_{fate} END"
            tallies[f"feedback.{fate}"] = f"sum({once})"
    return tallies | {
        "rows_read": "count(*)",
        "bad": "count(_failed)",
        "first_problem": first_problem("_failed"),
        "reward_min": "min(CASE WHEN _kept THEN reward END)",
        "reward_max": "max(CASE WHEN _kept THEN reward END)",
        "content": f"sum(CASE WHEN _kept THEN {content_sql(weighted=plan.has('weight'))} END)",
    }
