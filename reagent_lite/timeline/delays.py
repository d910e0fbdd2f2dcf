"""Measuring the delays of the feedback, in SQL that both engines run. data/delays.py fits them."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.delays import (
    ANY_ACTION,
    REWARD,
    Arrivals,
    Cohorts,
    FeedbackDelays,
    fit_delay_curve,
    format_duration,
)
from reagent_lite.timeline.decisions import metric_columns
from reagent_lite.timeline.dialect import Dialect, double, join_all
from reagent_lite.timeline.engine import Engine, Row
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.manifest import Counts

_MAX_FEEDBACK_ROWS = 100_000  # beyond this a sample of the decisions is measured
_MAX_ACTIONS, _MAX_METRICS = 50, 20
_BINS_PER_DOUBLING = 16
_WORTH_A_WARNING, _ENOUGH_ROWS = 0.05, 20


def has_delays(plan: Plan) -> bool:
    """Whether both the decisions and their feedback have times."""
    return plan.feedback_has("timestamp") and (plan.has("timestamp") or plan.timed)


def measure_delays(
    engine: Engine, plan: Plan, as_of: datetime, actions: int, counts: Counts
) -> tuple[FeedbackDelays, list[str]]:
    """The delays, and warnings if the rewards lack much of their feedback because of them."""
    feedback_rows = counts.feedback.get("rows_read", 0)
    has_one_row_each = feedback_rows == counts.feedback.get("used") == counts.transitions
    signals = _signals(plan)
    name = "action" if 0 < actions <= _MAX_ACTIONS else f"'{ANY_ACTION}'"
    every = 1 + feedback_rows // _MAX_FEEDBACK_ROWS
    by_age: dict[str, list[Row]] = defaultdict(list)
    by_delay: dict[str, list[Row]] = defaultdict(list)
    for action, age_bin, *sums in engine.query(_query(plan, engine.sql, as_of, name, every)):
        (by_delay if age_bin is None else by_age)[action].append(tuple(sums))

    delays, missing = FeedbackDelays(as_of=as_of, curves={}), 0.0
    for action in sorted(by_age):
        ages, waits = _columns(by_age[action], order=0), _columns(by_delay[action], order=1)
        for index, signal in enumerate(signals):
            first = 3 + 3 * index
            came = waits[first] > 0
            if not came.any():
                continue
            cohorts = Cohorts(age=ages[0], decisions=ages[2], feedback_rows=ages[first])
            arrivals = Arrivals(waits[1, came], *waits[first : first + 3, came])
            curve = fit_delay_curve(arrivals, cohorts)
            if has_one_row_each and not counts.without_feedback:
                # Nothing is pending then, however young the decision.
                youngest = ages[0, 0] / 2 ** (1 / _BINS_PER_DOUBLING)
                curve.seconds = [
                    min(seconds, float(f"{youngest:.4g}")) for seconds in curve.seconds
                ]
            delays.curves.setdefault(signal, {})[action] = curve
            if signal == REWARD and curve.rows >= _ENOUGH_ROWS:
                shares = curve.pending_share(cohorts.age)
                if window := plan.settings.feedback.window:
                    shares = curve.pending_share(np.full(len(shares), window))
                missing = max(missing, float(np.average(shares, weights=cohorts.decisions)))
    return delays, list(_warnings(plan, delays, missing))


def _columns(rows: list[Row], order: int) -> Floats:
    table = np.nan_to_num(np.array(rows, dtype=np.float64))
    return table[table[:, order].argsort()].T


def _warnings(plan: Plan, delays: FeedbackDelays, missing: float) -> Iterator[str]:
    if missing < _WORTH_A_WARNING:
        return
    cause = "had not come when the logs end"
    if plan.settings.feedback.window:
        cause = "comes after feedback.window"
    yield (
        f"About {missing:.0%} of the slowest action's feedback {cause}, and is missing from its "
        f"rewards: {delays.describe()}. To count 99% of it, set "
        f"feedback.window={format_duration(delays.window)}, on logs that are older than that."
    )


def _signals(plan: Plan) -> dict[str, dict[str, float]]:
    """The reward and the metrics that come as feedback, each as a weighted sum of columns."""
    columns = metric_columns(plan)
    weights = plan.settings.reward.weights
    reward = {columns.get(name, "_reward"): weight for name, weight in weights.items()}
    metrics = sorted(plan.late_metrics)[:_MAX_METRICS]
    return {REWARD: reward or {"_reward": 1.0}} | {
        f"metrics.{name}": {columns[name]: 1.0} for name in metrics
    }


def _query(plan: Plan, sql: Dialect, as_of: datetime, name: str, every: int) -> str:
    """By action, and by the bin of either the decision's age or the feedback's delay: the mean
    age, the mean delay, the decisions, and each signal's rows, sum and absolute sum.
    """
    signals, end = _signals(plan), round(as_of.timestamp() * 1e6)
    columns = sorted({column for terms in signals.values() for column in terms})
    own = ", ".join(f"{column} AS _own{column}" for column in columns)
    changes = ", ".join(f"{_change(plan, sql, column)} AS _change{column}" for column in columns)
    amounts, sums = [], []
    for index, (signal, terms) in enumerate(signals.items()):
        amount = join_all("+", [f"_change{column} * {double(w)}" for column, w in terms.items()])
        amounts.append(f"{_clipped(plan, amount) if signal == REWARD else amount} AS x{index}")
        sums += [f"count_if(x{index} <> 0)", f"sum(w * x{index})", f"sum(w * abs(x{index}))"]
    return f"""
        SELECT name, age_bin, avg(age), avg(delay), sum(CASE WHEN is_first THEN w END),
            {", ".join(sums)}
        FROM (
            SELECT name, age, delay, is_first, w, {", ".join(amounts)},
                floor(log2(age) * {_BINS_PER_DOUBLING}) AS age_bin,
                floor(log2(delay) * {_BINS_PER_DOUBLING}) AS delay_bin
            FROM (
                SELECT name, w, {changes},
                    {_seconds(f"{end} - _decided")} AS age,
                    CASE WHEN _time IS NOT NULL THEN {_seconds("_time - _decided")} END AS delay,
                    row_number() OVER of_decision = 1 AS is_first
                FROM (
                    SELECT decision_id, _position AS _decision, _time AS _decided, {own},
                        {name} AS name, coalesce(sample_weight, 1) AS w
                    FROM decisions
                    WHERE _acts AND _time <= {end} AND _problem IS NULL AND _digest % {every} = 0
                ) AS sampled
                LEFT JOIN (
                    SELECT * FROM feedback WHERE _time <= {end} AND _problem IS NULL
                ) AS arrived USING (decision_id)
                WINDOW
                    of_decision AS (
                        PARTITION BY _decision ORDER BY _time, _position
                        ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW
                    ),
                    of_id AS (PARTITION BY _decision, feedback_id ORDER BY _time, _position)
            )
        )
        GROUP BY GROUPING SETS ((name, age_bin), (name, delay_bin))"""


def _seconds(micros: str) -> str:
    """At least a millisecond: clocks differ, and the bins are of logarithms."""
    return f"greatest(CAST({micros} AS DOUBLE) / {double(1e6)}, {double(1e-3)})"


def _change(plan: Plan, sql: Dialect, column: str) -> str:
    """What a row of feedback adds to its decision's total, by the rules of feedback.py."""
    default = 0.0
    if column == "_reward" and not plan.settings.reward.weights:
        default = plan.settings.feedback.default_reward
    replaced = f"""
        CASE WHEN count({column}) OVER of_decision = 1
            THEN coalesce(_own{column}, {double(default)})
            ELSE coalesce({sql.previous(column)} OVER of_id, 0)
        END"""
    return f"coalesce({column} - {replaced}, 0)"


def _clipped(plan: Plan, change: str) -> str:
    """No change is larger than `reward.low` and `reward.high` allow."""
    low, high = plan.settings.reward.low, plan.settings.reward.high
    if high is not None:
        change = f"least({change}, {double(abs(high) + abs(low or 0))})"
    if low is not None:
        change = f"greatest({change}, {double(-abs(low) - abs(high or 0))})"
    return change
