"""The episode rules, as one SQL text for both engines: which rows count, and how an episode ends.

Each view adds columns to the one before it, and none removes a row:

    decisions -> rewarded -> compared -> screened -> neighbors -> linked -> ended -> result

decisions.py makes `decisions`, and feedback.py makes `rewarded`.
"""

from dataclasses import dataclass

from reagent_lite.timeline.decisions import decision_columns, groups_by_decision_id, is_ranged
from reagent_lite.timeline.dialect import Dialect, double
from reagent_lite.timeline.feedback import reward_steps
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.problems import record

NEXT = {
    "next_state_features": ("state_features", "_own_next_state"),
    "next_action": ("action", "_own_next_action"),
    "possible_next_actions": ("possible_actions", "_own_next_candidates"),
}
"""Each column that comes from the next row, or else from what a last row itself logged."""


@dataclass(frozen=True)
class Clock:
    """Times are in microseconds, or in the units of an integer `sequence_number`."""

    end: int | None = None
    """When the logs end."""
    as_of: int | None = None
    """When the feedback was complete."""
    by_timestamp: bool = False
    """Whether `time_diff` comes from `timestamp`."""


@dataclass(frozen=True)
class Ending:
    name: str
    condition: str
    """SQL that holds on the episode's last transition."""
    terminal: bool


def endings(plan: Plan, clock: Clock) -> list[Ending]:
    """The ways in which an episode can end. The first that applies decides."""
    if plan.settings.one_step:
        return [Ending("one_step", "true", terminal=True)]
    rules = plan.settings.episodes
    found = [Ending("said_terminal", "_says_terminal", terminal=True)]
    if rules.max_steps:
        steps = "coalesce(_steps_logged, sequence_number_ordinal)"
        found.append(Ending("max_steps", f"{steps} >= {rules.max_steps}", terminal=False))
    if is_ranged(plan):
        found.append(Ending("past_ds_range", "_first_after_range IS NOT NULL", terminal=False))
    if plan.settings.feedback.window:
        found.append(Ending("past_window", "_first_held_back IS NOT NULL", terminal=False))
    otherwise = Ending("assumed", "true", terminal=rules.end == "terminal")
    if rules.idle_timeout and clock.end is not None:
        unit = 1e6 if plan.timed or plan.has("timestamp") else 1
        idle = f"{clock.end} - coalesce(_next_time, _time) >= {double(rules.idle_timeout * unit)}"
        found.append(Ending("idle_timeout", idle, terminal=True))
        otherwise = Ending("not_idle", "true", terminal=False)
    return [*found, Ending("said_not_terminal", "NOT _says_terminal", terminal=False), otherwise]


def episode_steps(plan: Plan, sql: Dialect, clock: Clock) -> str:
    """The body of the WITH clause that leads from `decisions` to `result`."""
    rewarded = reward_steps(plan, sql, clock.as_of)
    return ",\n".join([rewarded, _screen(plan, clock), _link(plan, sql, clock), _end(plan, clock)])


def _only_if(needed: object, window_function: str, sql_type: str = "BIGINT") -> str:
    """Neither engine skips a window function of constants, so one that cannot matter is null."""
    return f"({window_function})" if needed else f"CAST(NULL AS {sql_type})"


def _screen(plan: Plan, clock: Clock) -> str:
    """The view `screened`: `_dropped` says why a row takes no part in its episode."""
    settings = plan.settings
    ranged, identified = is_ranged(plan), plan.has("decision_id")
    windowed = settings.feedback.window and clock.as_of is not None
    youngest = (clock.as_of or 0) - round((settings.feedback.window or 0) * 1e6)

    def step_where(aggregate: str, condition: str) -> str:
        return f"{aggregate}(CASE WHEN {condition} THEN sequence_number END) OVER episode"

    # A client that retries gets two served decisions for one step. The one with feedback comes
    # first, or else the latest.
    served = identified and (plan.late_rewards or plan.has("model_version"))
    retries = ""
    if served and not groups_by_decision_id(plan):
        retries = "_answered DESC, _position DESC,"
        if plan.has("timestamp"):
            retries = "_answered DESC, timestamp DESC NULLS LAST, decision_id,"
    same_step = "lag(sequence_number) OVER ranked = sequence_number"
    if settings.one_step:
        same_step = "lag(_position) OVER ranked IS NOT NULL"
    same_id = "lag(decision_id) OVER ranked = decision_id"
    return f"""
        compared AS (
            SELECT *,
                _episode IS NOT NULL AND {same_step} AS _same_step,
                lag(_content) OVER ranked = _content AS _same_content,
                {_only_if(identified, same_id, "BOOLEAN")} AS _same_id,
                lag(_position) OVER ranked AS _previous_position,
                {_only_if(ranged, step_where("max", "_zone < 0"))} AS _last_before_range,
                {_only_if(ranged, step_where("min", "_zone > 0"))} AS _first_after_range,
                {_only_if(ranged, "dense_rank() OVER in_order")} AS _steps_logged,
                {_only_if(windowed, step_where("min", f"_time > {youngest}"))} AS _first_held_back,
                {_only_if(plan.has_feedback, step_where("min", "_feedback_terminal"))}
                    AS _end_step,
                {_only_if(plan.has("sequence_number_ordinal"), "min(_own_ordinal) OVER episode")}
                    AS _first_ordinal
            FROM rewarded
            WINDOW episode AS (PARTITION BY _episode),
                in_order AS (PARTITION BY _episode ORDER BY sequence_number NULLS LAST),
                ranked AS (
                    PARTITION BY _episode
                    ORDER BY sequence_number NULLS LAST, {retries} _content, _position
                )
        ),

        screened AS (
            SELECT *,
                CASE
                    WHEN _torn THEN 'torn_line'
                    WHEN _zone <> 0
                        OR sequence_number <= _last_before_range
                        OR sequence_number >= _first_after_range THEN 'outside_ds_range'
                    WHEN sequence_number >= _first_held_back THEN 'held_back'
                    WHEN sequence_number > _end_step THEN 'after_the_end'
                    WHEN _same_content AND (_same_step OR _same_id) THEN 'repeat'
                    WHEN {served} AND _same_step AND NOT _same_id THEN 'retry'
                END AS _dropped,
                coalesce(_began OR _first_ordinal > 1 OR _last_before_range IS NOT NULL, false)
                    AS began_earlier
            FROM compared
        )"""


def _link(plan: Plan, sql: Dialect, clock: Clock) -> str:
    """The view `linked`: each row with its next step, and in `_failed` a check that it fails."""
    one_step = plan.settings.one_step
    leads, next_columns = "", ""
    columns = decision_columns(plan, sql)
    for name, (column, own) in NEXT.items():
        if column not in columns:
            continue
        leads += f"lead({column}) OVER kept AS _lead_{column}, "
        value = f"_lead_{column}"
        if column == "state_features":
            value = f"CASE WHEN _next_acts OR _next_has_state THEN {value} END"
        if own in columns:
            value = f"coalesce({value}, CASE WHEN _next_acts IS NOT TRUE THEN {own} END)"
        next_columns += f"{value} AS {name}, "

    timed = plan.settings.episodes.idle_timeout or clock.by_timestamp
    now, then = ("_time", "_next_time") if clock.by_timestamp else ("sequence_number", "_next_step")
    unit = 1e6 if clock.by_timestamp or plan.timed else 1
    conflict = record(sql, "conflicting_rows", "sequence_number", "_previous_position")
    shared_id = record(sql, "conflicting_decisions", "decision_id", "_previous_position")
    return f"""
        neighbors AS (
            SELECT *, {leads}
                CAST(row_number() OVER kept AS BIGINT) AS sequence_number_ordinal,
                lead(sequence_number) OVER kept AS _next_step,
                lead(_acts) OVER kept AS _next_acts,
                lead(_has_state) OVER kept AS _next_has_state,
                lead(_terminal) OVER kept AS _next_terminal,
                lag(_terminal) OVER kept AS _previous_terminal,
                {_only_if(timed, "lead(_time) OVER kept")} AS _next_time,
                {_only_if(plan.has("next_state_features"), "lead(_state_sum) OVER kept", "DOUBLE")}
                    AS _next_sum,
                {_only_if(plan.has("weight"), "lag(sample_weight) OVER kept", "DOUBLE")}
                    AS _previous_weight
            FROM screened
            WINDOW kept AS (
                PARTITION BY _episode, _dropped IS NULL ORDER BY sequence_number NULLS LAST
            )
        ),

        linked AS (
            SELECT *, {next_columns}
                -- Exact in integers, except across zero, where they could overflow.
                coalesce(
                    CASE WHEN {now} >= 0 THEN CAST({then} - {now} AS DOUBLE)
                        ELSE CAST({then} AS DOUBLE) - {now} END / {double(unit)},
                    _own_time_diff
                ) AS time_diff,
                -- A last row with no action carries the final state, and may say how it ended.
                CASE
                    WHEN _terminal OR _feedback_terminal THEN true
                    WHEN NOT _next_acts AND _next_terminal IS NOT NULL THEN _next_terminal
                    ELSE coalesce(_terminal, _feedback_terminal)
                END AS _says_terminal,
                CASE
                    WHEN _dropped IS NOT NULL THEN NULL
                    WHEN _problem IS NOT NULL THEN _problem
                    WHEN _feedback_problem IS NOT NULL THEN _feedback_problem
                    WHEN _same_step AND {one_step} AND _same_id THEN {shared_id}
                    WHEN _same_step THEN {conflict}
                    WHEN NOT _acts AND ({one_step} OR _next_acts IS NOT NULL)
                        THEN {record(sql, "missing_action", "action")}
                    WHEN _acts AND _previous_terminal
                        THEN {record(sql, "after_terminal", "terminal")}
                    WHEN _acts AND _no_candidates AND ({one_step} OR _next_acts)
                        THEN {record(sql, "missing_value", "possible_actions")}
                    WHEN _acts AND sample_weight <> _previous_weight
                        THEN {record(sql, "varying_weight", "weight", "sample_weight")}
                END AS _failed
            FROM neighbors
        )"""


def _end(plan: Plan, clock: Clock) -> str:
    """The view `result`: how each episode ends, and in `_not_kept` why a row is no transition."""
    rules = endings(plan, clock)
    first_that_applies = " ".join(f"WHEN {rule.condition} THEN '{rule.name}'" for rule in rules)
    terminal = ", ".join(f"'{rule.name}'" for rule in rules if rule.terminal)
    setting_aside = plan.settings.logs.bad_episodes == "set_aside"
    in_episode = "min(_failed) OVER (PARTITION BY _episode, _dropped IS NULL)"
    return f"""
        ended AS (
            SELECT *,
                CASE WHEN _next_acts THEN NULL {first_that_applies} END AS _ending,
                {in_episode if setting_aside else "_failed"} AS _bad
            FROM linked
        ),

        result AS (
            SELECT *,
                coalesce(_ending IN ({terminal}), false) AS terminal,
                coalesce(_ending NOT IN ({terminal}), false) AS truncated,
                CASE
                    WHEN _dropped IS NOT NULL THEN _dropped
                    WHEN _bad IS NOT NULL THEN 'set_aside'
                    WHEN NOT _acts THEN 'final_state'
                END AS _not_kept,
                _dropped IS NULL AND _bad IS NULL AND _acts AS _kept
            FROM ended
        )"""
