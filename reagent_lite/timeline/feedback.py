"""Late rewards: which feedback counts, and the reward and metrics of each decision."""

from collections.abc import Mapping

from reagent_lite.timeline.engine import Step
from reagent_lite.timeline.plan import Plan
from reagent_lite.timeline.reader import Reader
from reagent_lite.timeline.sql import case, double, join_all, null, select
from reagent_lite.timeline.staging import Part


def conform_feedback(plan: Plan, part: Part, last_rows: Mapping[int, int]) -> str:
    """The SELECT that turns a staged source into rows of `feedback`."""
    reader = Reader(plan, part)
    columns = {
        "decision_id": reader.identifier("decision_id", needed=True),
        "feedback_id": reader.identifier("feedback_id"),
        "_time": reader.time("timestamp"),
        "_reward": reader.reward(),
        "_said": reader.boolean("terminal"),
        **reader.metrics(),
        "_position": "_position",
        "_torn": reader.torn(last_rows),
    }
    return select(columns | {"_problem": reader.problem()}, reader.rows())


def metric_columns(plan: Plan) -> dict[str, str]:
    return {name: f"_metric{index}" for index, name in enumerate(plan.metrics)}


def reward_steps(plan: Plan, as_of: int | None) -> list[Step]:
    """From `decisions` and `feedback` to the view `rewarded`."""
    metrics = metric_columns(plan)
    amounts = ["_reward", *metrics.values()]
    if not plan.feedback:
        totals = {name: name for name in amounts}
        columns = {"_answered": "false", "_ended": "false", "_replaced": "false"}
        columns |= {"_late_problem": null("STRING")}
        return [Step("rewarded", select(columns | _paid(plan, totals), "decisions", keep=True))]
    # What feedback gives takes the place of what the decision's own row said.
    totals = {name: f"coalesce(f{name}, {name})" for name in amounts}
    columns = {
        "_answered": "f_decision IS NOT NULL",
        "_ended": "coalesce(f_said, false)",
        "_replaced": "f_reward <> _reward AND _reward <> 0",
        "_late_problem": "f_problem",
    }
    sums = {f"f{name}": plan.sql.ordered_sum(name) for name in amounts}
    sums |= {"f_said": "bool_or(_said)", "f_problem": "min(_problem)"}
    counted = select({"f_decision": "decision_id", **sums}, "matched WHERE _fate = 'used'")
    joined = f"decisions LEFT JOIN ({counted} GROUP BY decision_id) ON decision_id = f_decision"
    return [
        _matched(plan, as_of),
        Step("rewarded", select(columns | _paid(plan, totals), joined, keep=True)),
    ]


def _matched(plan: Plan, as_of: int | None) -> Step:
    """The feedback that has a decision, each row with its fate."""
    settings = plan.settings.feedback
    late = ["false"]
    if settings.window:
        late.append(f"_time - _decided > {round(settings.window * 1e6)}")
    if settings.as_of:
        late.append(f"_time > {as_of}")
    decided = "SELECT decision_id AS _decision, min(_time) AS _decided FROM decisions GROUP BY 1"
    timed = select(
        {"_late": f"coalesce({' OR '.join(late)}, false)"},
        f"feedback JOIN ({decided}) ON decision_id = _decision",
        keep=True,
    )
    # Rows with different ids add up. Of those with the same id, or with none, the latest counts.
    rank = (
        "row_number() OVER (PARTITION BY decision_id, feedback_id, _late "
        "ORDER BY _time DESC NULLS LAST, _position DESC)"
    )
    fate = case(("_late", "'too_late'"), (f"{rank} > 1", "'superseded'"), otherwise="'used'")
    tallies = {
        f"feedback.{name}": f"count_if(_fate = '{name}')"
        for name in ("used", "superseded", "too_late")
    }
    return Step(
        "matched", select({"_fate": fate}, f"({timed})", keep=True), tallies, on_the_way=False
    )


def _paid(plan: Plan, totals: Mapping[str, str]) -> dict[str, str]:
    """`reward`, and each metric as `_paid<column>`."""
    metrics, weights = metric_columns(plan), plan.settings.reward.weights
    reward = totals["_reward"]
    if weights:
        values = {name: totals[metrics.get(name, "_reward")] for name in weights}
        terms = [
            f"coalesce({values[name]}, 0) * {double(weights[name])}" for name in sorted(weights)
        ]
        reward = join_all("+", terms)
        if plan.late_rewards:
            given = join_all("OR", [f"{value} IS NOT NULL" for value in totals.values()])
            reward = case((given, reward))
    columns = {"_defaulted": f"{reward} IS NULL"}
    columns["reward"] = f"coalesce({reward}, {double(plan.settings.feedback.default_reward)})"
    # No feedback means no click. Were it null, a metric's mean would be over the rows that paid.
    late = {name for part in plan.feedback for name in part.fields("metrics")}
    for name, column in metrics.items():
        total = totals[column]
        columns[f"_paid{column}"] = f"coalesce({total}, 0)" if name in late else total
    return columns
