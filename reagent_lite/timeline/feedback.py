"""The first part of the transform: which feedback counts, and each decision's reward and metrics.

`amounts` are the columns that feedback can give: `_reward`, and one for each metric.
"""

from collections.abc import Mapping

from reagent_lite.timeline.decisions import metric_columns
from reagent_lite.timeline.dialect import Dialect, double, join_all
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.problems import SEPARATOR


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
    bounded = unbounded
    if plan.settings.reward.low is not None:
        bounded = f"greatest({bounded}, {double(plan.settings.reward.low)})"
    if plan.settings.reward.high is not None:
        bounded = f"least({bounded}, {double(plan.settings.reward.high)})"
    metrics = ""
    for name, column in metric_columns(plan).items():
        # No feedback means no click. Were it null, a metric's mean would be over the clicks only.
        absent = "0" if name in plan.late_metrics else "NULL"
        metrics += f", coalesce({totals[column]}, {absent}) AS _paid{column}"
    return f"""{joined},

        rewarded AS (
            SELECT *,
                {bounded} AS reward,
                {unbounded} AS _unbounded_reward,
                {reward} IS NULL AS _defaulted
                {metrics}
            FROM joined
        )"""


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
            SELECT decision_id, _first_position, _late, _problem,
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
