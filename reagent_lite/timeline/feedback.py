"""The first part of the transform: which feedback counts, and each decision's reward and metrics.

`amounts` are the columns that feedback can give: `_reward`, and one for each metric.
"""

from collections.abc import Mapping

from reagent_lite.timeline.decisions import metric_columns
from reagent_lite.timeline.dialect import Dialect, double, join_all
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.problems import SEPARATOR

_ALWAYS = "CAST('-Infinity' AS DOUBLE)"


def reward_steps(plan: Plan, sql: Dialect, as_of: int | None) -> str:
    """From `decisions` and `feedback` to `rewarded`, with `reward` and each `_paid_metricN`."""
    amounts = ["_reward", *metric_columns(plan).values()]
    if plan.has_feedback:
        joined = _join_feedback(plan, sql, amounts, as_of)
        # What feedback gives takes the place of what the decision's own row said.
        totals = {name: f"coalesce(_feedback{name}, {name})" for name in amounts}
    else:
        joined = """
        joined AS (
            SELECT *, false AS _answered,
                CAST(NULL AS BOOLEAN) AS _feedback_terminal,
                CAST(NULL AS STRING) AS _feedback_problem
            FROM decisions
        )"""
        totals = {name: name for name in amounts}

    reward = _reward(plan, totals)
    unbounded = f"coalesce({reward}, {double(plan.settings.feedback.default_reward)})"
    bounded = _bounded(plan, unbounded)
    metrics = ""
    for name, column in metric_columns(plan).items():
        # No feedback means no click. Were it null, a metric's mean would be over the clicks only.
        absent = "0" if name in plan.late_metrics else "NULL"
        metrics += f", coalesce({totals[column]}, {absent}) AS _paid{column}"
    source, arrivals = "joined", ""
    if keeps_arrivals(plan):
        joined += f",{_arrivals(plan, sql, amounts)}"
        source = "joined LEFT JOIN arrivals USING (decision_id)"
        arrivals = f", {_arrival_list(plan, sql, amounts, bounded)} AS reward_arrivals"
    return f"""{joined},

        rewarded AS (
            SELECT *,
                {bounded} AS reward,
                {unbounded} AS _unbounded_reward,
                {reward} IS NULL AS _defaulted
                {metrics}{arrivals}
            FROM {source}
        )"""


def keeps_arrivals(plan: Plan) -> bool:
    """Whether the transitions say when each reward became known, which a history needs."""
    return plan.has_feedback and plan.settings.history.steps > 0 and not plan.settings.one_step


def _arrivals(plan: Plan, sql: Dialect, amounts: list[str]) -> str:
    """The view `arrivals`: `_arrived` lists [seconds after the decision, its reward from then on].

    The totals follow the rules of `_join_feedback`, as they stood after each row of feedback.
    """
    has_times = plan.feedback_has("timestamp") and (plan.timed or plan.has("timestamp"))
    changes = ", ".join(
        f"""{name} - coalesce(lag({name}) OVER (
            PARTITION BY decision_id, feedback_id, {name} IS NULL ORDER BY _time, _position
        ), 0) AS _change{name}"""
        for name in amounts
    )
    own = ", ".join(f"min({name}) AS _own{name}" for name in amounts)
    totals = ", ".join(
        f"coalesce(sum(_change{name}) OVER so_far, _own{name}) AS {name}" for name in amounts
    )
    entry = sql.array(["_delay", _known_reward(plan, amounts)])
    return f"""
        changes AS (
            SELECT decision_id, (_time - _decided) / {double(1e6)} AS _delay, {changes}
            FROM matched
            WHERE {has_times} AND NOT _late AND _time - _decided IS NOT NULL
        ),

        running AS (
            SELECT decision_id, _delay, {totals}
            FROM changes
            JOIN (SELECT decision_id, {own} FROM decisions GROUP BY decision_id) USING (decision_id)
            WINDOW so_far AS (PARTITION BY decision_id ORDER BY _delay)
        ),

        arrivals AS (
            SELECT decision_id, {sql.sorted_list(entry)} AS _arrived
            FROM running
            GROUP BY decision_id
        )"""


def _arrival_list(plan: Plan, sql: Dialect, amounts: list[str], reward: str) -> str:
    """A row's `reward_arrivals`: its own reward, any feedback, and the close of the window.

    Until the window closes, a decision without feedback has no known reward. If it showed as the
    default, a reward that is still missing would give away that feedback is going to come.
    """
    own = sql.array([sql.array([_ALWAYS, _known_reward(plan, amounts)])])
    parts = [f"CASE WHEN _arrived IS NULL THEN {own} ELSE {own} || _arrived END"]
    if window := plan.settings.feedback.window:
        parts.append(sql.array([sql.array([double(window), reward])]))
    return " || ".join(parts)


def _known_reward(plan: Plan, amounts: list[str]) -> str:
    """The reward that the amounts give, or null."""
    reward = _reward(plan, {name: name for name in amounts})
    return f"CASE WHEN {reward} IS NOT NULL THEN {_bounded(plan, reward)} END"


def _bounded(plan: Plan, reward: str) -> str:
    if plan.settings.reward.low is not None:
        reward = f"greatest({reward}, {double(plan.settings.reward.low)})"
    if plan.settings.reward.high is not None:
        reward = f"least({reward}, {double(plan.settings.reward.high)})"
    return reward


def _join_feedback(plan: Plan, sql: Dialect, amounts: list[str], as_of: int | None) -> str:
    settings = plan.settings.feedback
    too_late = ["false"]
    if settings.window:
        too_late.append(f"_time - _decided > {round(settings.window * 1e6)}")
    if settings.as_of:
        too_late.append(f"_time > {as_of}")
    values = [*amounts, "_terminal"]
    latest_values = ", ".join(
        f"CASE WHEN NOT _late AND count({name}) OVER newest_first = 1 THEN {name} END AS {name}"
        for name in values
    )
    gives_a_value = join_all("OR", [f"{name} IS NOT NULL" for name in values])
    sums = ", ".join(f"{sql.ordered_sum(name)} AS _feedback{name}" for name in amounts)
    check = f"split_part(_problem, '{SEPARATOR}', 1) || '{SEPARATOR}'"
    marked_problem = f"{check} || 'feedback ' || substr(_problem, length({check}) + 1)"
    return f"""
        decided AS (
            SELECT decision_id, min(_time) AS _decided, min(_position) AS _first_position
            FROM decisions
            GROUP BY decision_id
        ),

        matched AS (
            SELECT *, coalesce({" OR ".join(too_late)}, false) AS _late
            FROM feedback JOIN decided USING (decision_id)
        ),

        -- Among rows with the same feedback_id, or with none, the latest value of each column
        -- counts. So a row that gives only metrics leaves an earlier reward as it is.
        latest AS (
            SELECT decision_id, _first_position, _late, _problem, _time,
                row_number() OVER newest_first = 1 AS _newest,
                {latest_values}
            FROM matched
            WINDOW newest_first AS (
                PARTITION BY decision_id, feedback_id, _late
                ORDER BY _time DESC NULLS LAST, _position DESC
                ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW
            )
        ),

        -- Rows with different feedback_ids add up.
        outcomes AS (
            SELECT decision_id, _first_position, {sums},
                bool_or(_terminal) AS _feedback_terminal,
                max(CASE WHEN _used THEN _time END) AS _feedback_time,
                min(CASE WHEN _used THEN {marked_problem} END) AS _feedback_problem,
                count(CASE WHEN _used THEN 1 END) AS _rows_used,
                count(CASE WHEN NOT _used AND NOT _late THEN 1 END) AS _rows_superseded,
                count(CASE WHEN _late THEN 1 END) AS _rows_too_late
            FROM (SELECT *, NOT _late AND (_newest OR {gives_a_value}) AS _used FROM latest)
            GROUP BY decision_id, _first_position
        ),

        joined AS (
            SELECT *, coalesce(_rows_used > 0, false) AS _answered
            FROM decisions LEFT JOIN outcomes USING (decision_id)
        )"""


def _reward(plan: Plan, totals: Mapping[str, str]) -> str:
    """The reward, or null where nothing gives one."""
    weights = plan.settings.reward.weights
    if not weights:
        return totals["_reward"]
    metrics = metric_columns(plan)
    terms = [
        f"coalesce({totals[metrics.get(name, '_reward')]}, 0) * {double(weights[name])}"
        for name in sorted(weights)
    ]
    weighted = join_all("+", terms)
    if not plan.late_rewards:
        return weighted
    given = join_all("OR", [f"{total} IS NOT NULL" for total in totals.values()])
    return f"CASE WHEN {given} THEN {weighted} END"
