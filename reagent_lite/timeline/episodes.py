"""The episode rules, stated once for both engines: which rows count, and how an episode ends."""

from collections.abc import Collection
from dataclasses import dataclass

from reagent_lite.timeline.engine import Step
from reagent_lite.timeline.plan import Plan
from reagent_lite.timeline.problems import record
from reagent_lite.timeline.sql import case, double, null, select

# Each column that comes from the next row, or else from what a last row itself says.
NEXT = {
    "next_state_features": ("state_features", "_own_next_state"),
    "next_action": ("action", "_own_next_action"),
    "possible_next_actions": ("possible_actions", "_own_next_offers"),
}
_EPISODE = "OVER (PARTITION BY mdp_id)"
_IN_ORDER = "OVER (PARTITION BY mdp_id ORDER BY sequence_number NULLS LAST)"


@dataclass(frozen=True)
class Clock:
    """In microseconds, or in the units of an integer `sequence_number`."""

    end: int | None = None
    """When the logs end."""
    as_of: int | None = None
    """When the feedback was complete."""
    by_timestamp: bool = False
    """Whether `time_diff` comes from `timestamp`."""


def ending_rules(plan: Plan, clock: Clock, columns: Collection[str]) -> list[tuple[str, str, bool]]:
    """How an episode ends: a name, a condition on its last row, and whether that is terminal.

    The first rule that applies decides.
    """
    settings, rules = plan.settings, plan.settings.episodes
    if settings.one_step:
        return [("one_step", "true", True)]
    steps = "_step" if "_zone" in columns else "sequence_number_ordinal"
    idle = "false"
    if rules.idle_timeout and clock.end is not None:
        unit = 1e6 if plan.timed or plan.has("timestamp") else 1
        idle = f"{clock.end} - coalesce(_next_time, _time) >= {double(rules.idle_timeout * unit)}"
    return [
        ("said_terminal", "_says_terminal", True),
        ("max_steps", f"{steps} >= {rules.max_steps}" if rules.max_steps else "false", False),
        ("past_ds_range", "_past_range", False),
        ("past_window", "_past_window", False),
        ("idle_timeout", idle, True),
        ("said_not_terminal", "NOT _says_terminal", False),
        ("assumed", "true", rules.end == "terminal"),
    ]


def screen(plan: Plan, clock: Clock, columns: Collection[str]) -> Step:
    """The view `screened`: each row, and in `_dropped` why it takes no part, if it does not."""

    def first(condition: str) -> str:
        return f"min({case((condition, 'sequence_number'))}) {_EPISODE}"

    served = "decision_id" in columns and (plan.late_rewards or "model_version" in columns)
    # Of a client's retries, the one with feedback counts, else the latest.
    latest = (
        "timestamp DESC NULLS LAST, decision_id" if "timestamp" in columns else "_position DESC"
    )
    order = [
        "sequence_number NULLS LAST",
        *["_answered DESC", latest] * served,
        "_content",
        "_position",
    ]
    ranked = f"OVER (PARTITION BY mdp_id ORDER BY {', '.join(order)})"
    same_key = f"mdp_id IS NOT NULL AND lag(sequence_number) {ranked} = sequence_number"

    found = {"_past_range": "false", "_past_window": "false"}
    began, dropped = ["_began"] * ("_began" in columns), [("_torn", "torn_line")]
    if "_own_ordinal" in columns:
        began.append(f"min(_own_ordinal) {_EPISODE} > 1")
    if "_zone" in columns:
        before = f"max({case(('_zone < 0', 'sequence_number'))}) {_EPISODE}"
        outside = f"sequence_number <= {before} OR sequence_number >= {first('_zone > 0')}"
        dropped.append((f"_zone <> 0 OR {outside}", "outside_ds_range"))
        began.append(f"{before} IS NOT NULL")
        found["_past_range"] = f"{first('_zone > 0')} IS NOT NULL"
        found["_step"] = f"dense_rank() {_IN_ORDER}"
    window = plan.settings.feedback.window
    if window and clock.as_of is not None:
        young = first(f"_time > {clock.as_of - round(window * 1e6)}")
        dropped.append((f"sequence_number >= {young}", "held_back"))
        found["_past_window"] = f"{young} IS NOT NULL"
    if plan.feedback:
        dropped.append((f"sequence_number > {first('_ended')}", "after_the_end"))
    dropped.append((f"{same_key} AND lag(_content) {ranked} = _content", "repeat"))
    if served:
        dropped.append((f"{same_key} AND lag(decision_id) {ranked} <> decision_id", "retry"))
    found["began_earlier"] = f"coalesce({' OR '.join(began or ['false'])}, false)"
    found["_dropped"] = case(*((condition, f"'{reason}'") for condition, reason in dropped))
    found["_conflict"] = case((same_key, f"lag(_position) {ranked}"))
    tallies = {f"not_kept.{reason}": f"count_if(_dropped = '{reason}')" for _, reason in dropped}
    return Step(
        "screened", select(found, "rewarded", keep=True), {"rows_read": "count(*)", **tallies}
    )


def link(plan: Plan, clock: Clock, columns: Collection[str]) -> Step:
    """The view `linked`: each row that takes part, beside what it needs of its neighbours."""
    found = {
        "sequence_number_ordinal": f"CAST(row_number() {_IN_ORDER} AS BIGINT)",
        "_next_sequence": f"lead(sequence_number) {_IN_ORDER}",
        "_next_acts": f"lead(_acts) {_IN_ORDER}",
        "_next_has_state": f"lead(_has_state) {_IN_ORDER}",
        "_next_said": f"lead(_said) {_IN_ORDER}",
        "_previous_said": f"lag(_said) {_IN_ORDER}",
    }
    if plan.settings.episodes.idle_timeout or clock.by_timestamp:
        found["_next_time"] = f"lead(_time) {_IN_ORDER}"
    if "_own_next_sum" in columns:
        found["_next_sum"] = f"lead(_state_sum) {_IN_ORDER}"
    found |= {
        f"_lead_{name}": f"lead({column}) {_IN_ORDER}"
        for name, (column, _) in NEXT.items()
        if column in columns
    }
    return Step("linked", select(found, "screened WHERE _dropped IS NULL", keep=True))


def mark(plan: Plan, clock: Clock, columns: Collection[str]) -> str:
    """Each linked row with its next step, its episode's ending, and any check that it fails."""
    sql, one_step = plan.sql, plan.settings.one_step
    # A last row with no action only carries the final state, and may say how the episode ended.
    carried = "NOT _next_acts"
    found = {
        "_last": "_acts AND NOT coalesce(_next_acts, false)",
        "_says_terminal": case(
            (f"_said OR _ended OR ({carried} AND _next_said)", "true"),
            otherwise=f"coalesce({case((carried, '_next_said'))}, _said)",
        ),
    }
    goes_on = "true" if one_step else "_next_acts IS NOT NULL"
    unlisted = "_no_offers AND _acts" + " AND _next_acts" * (not one_step)
    found["_failed"] = case(
        ("_problem IS NOT NULL", "_problem"),
        ("_late_problem IS NOT NULL", "_late_problem"),
        ("_conflict IS NOT NULL", record(sql, "conflicting_rows", "sequence_number", "_conflict")),
        (f"NOT _acts AND {goes_on}", record(sql, "missing_action", "action")),
        ("_acts AND _previous_said", record(sql, "after_terminal", "terminal")),
        (unlisted, record(sql, "missing_value", "possible_actions")),
    )
    for name, (column, own) in NEXT.items():
        if column in columns:
            lead = f"_lead_{name}"
            if column == "state_features":
                lead = case(("_next_acts OR _next_has_state", lead))
            own_on_last = case(("_next_acts IS NOT TRUE", own))
            found[name] = f"coalesce({lead}, {own_on_last})" if own in columns else lead
    now, then = (
        ("_time", "_next_time") if clock.by_timestamp else ("sequence_number", "_next_sequence")
    )
    # Exact in integers, except across zero, where they could overflow.
    gap = case((f"{now} >= 0", f"{then} - {now}"), otherwise=f"CAST({then} AS DOUBLE) - {now}")
    seconds = clock.by_timestamp or plan.timed
    own_gap = "_own_time_diff" if "_own_time_diff" in columns else null("DOUBLE")
    found["time_diff"] = (
        f"coalesce(CAST({gap} AS DOUBLE) / {double(1e6 if seconds else 1)}, {own_gap})"
    )

    rules = ending_rules(plan, clock, columns)
    ending = case(("NOT _last", "NULL"), *((when, f"'{name}'") for name, when, _ in rules))
    ends = ", ".join(f"'{name}'" for name, _, terminal in rules if terminal)
    ended = select({"_ending": ending}, f"({select(found, 'linked', keep=True)})", keep=True)
    flags = {
        "terminal": f"coalesce(_ending IN ({ends}), false)",
        "truncated": f"coalesce(_ending NOT IN ({ends}), false)",
        "_bad": "_failed",
    }
    if plan.settings.logs.bad_episodes == "set_aside":
        flags["_bad"] = f"min(_failed) {_EPISODE}"
    return select(flags, f"({ended})", keep=True)
