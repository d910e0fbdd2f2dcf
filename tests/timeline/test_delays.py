"""The delays of the feedback, as the manifest records them."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl

DAY, ROWS = 86_400, 20_000
START = pd.Timestamp("2024-01-01", tz="UTC")


def served(delay, days=14, rate=0.3, rows=ROWS):
    """Decisions, and the conversions that came by their end. `delay` draws those of `slow`."""
    rng = np.random.default_rng(0)
    time, slow = rng.uniform(0, days * DAY, rows), rng.random(rows) < 0.5
    came = time + np.where(slow, delay(rng, rows), rng.uniform(0, 3600, rows))
    ids = np.arange(rows).astype(str)
    decisions = pd.DataFrame({
        "decision_id": ids, "timestamp": START + pd.to_timedelta(time.round(), "s"),
        "state_features.x": 1.0, "action": np.where(slow, "slow", "quick"),
    })  # fmt: skip
    feedback = pd.DataFrame(
        {"decision_id": ids, "timestamp": START + pd.to_timedelta(came.round(), "s"), "reward": 1.0}
    )
    return decisions, feedback[(rng.random(rows) < rate) & (came < days * DAY)]


def manifest_of(decisions, feedback, settings=None, engine="local"):
    settings = {"one_step": True} | (settings or {})
    return rl.build_timeline(decisions, feedback=feedback, settings=settings, engine=engine)


def a_week_on_average(rng, rows):
    return rng.exponential(7 * DAY, rows)


def a_week(rng, rows):
    return rng.uniform(6.9 * DAY, 7.1 * DAY, rows)


@pytest.mark.parametrize(
    ("delay", "days", "median", "after_ten_days"),
    [(a_week_on_average, 14, 4.85, 0.3 * np.exp(-10 / 7)), (a_week, 10, 7, 0)],
)
def test_delays_allow_for_decisions_too_young_to_show_them(delay, days, median, after_ten_days):
    manifest = manifest_of(*served(delay, days))
    curves = manifest.feedback_delays.curves["reward"]
    assert curves["slow"].quantile(0.5) / DAY == pytest.approx(median, rel=0.2)
    pending = curves["slow"].pending(np.array([0, 10 * DAY]))
    assert pending == pytest.approx([0.3, after_ten_days], abs=0.03)
    assert curves["quick"].quantile(0.5) == pytest.approx(1800, rel=0.15)
    (warning,) = manifest.warnings
    assert "had not come" in warning and "'slow'" in warning and "feedback.window=" in warning


def test_a_window_is_too_short_until_it_is_the_one_advised():
    logs = served(a_week, days=20, rows=4000)
    (warning,) = manifest_of(*logs, {"feedback.window": "1d"}).warnings
    assert "100% of the slowest action's feedback comes after feedback.window" in warning
    advised = warning.split("feedback.window=")[1].split(",")[0]
    assert manifest_of(*logs, {"feedback.window": advised}).warnings == []


def test_feedback_that_was_uploaded_all_at_once_is_complete():
    decisions, feedback = served(lambda rng, rows: np.zeros(rows), rows=4000)
    assert (
        manifest_of(decisions, feedback.assign(timestamp=START + pd.Timedelta(days=14))).warnings
        == []
    )


def restated_refunds():
    """A purchase replaces the decision's own cost of 1, and a week later the refund restates it."""
    decisions, purchases = served(lambda rng, rows: np.zeros(rows), days=30, rate=1, rows=2000)
    purchases = purchases.assign(reward=10.0, **{"metrics.orders": 1.0})
    refunds = purchases.assign(reward=4.0, timestamp=purchases.timestamp + pd.Timedelta(days=7))
    refunds = refunds[refunds.timestamp < START + pd.Timedelta(days=30)]
    return decisions.assign(reward=-1.0), pd.concat([purchases, refunds])


def test_a_restated_reward_counts_by_its_change():
    curves = manifest_of(*restated_refunds()).feedback_delays.curves
    ages = np.array([0, DAY, 8 * DAY])
    assert curves["reward"]["slow"].pending(ages) == pytest.approx([5, -6, 0], abs=0.2)
    assert curves["metrics.orders"]["slow"].pending(ages) == pytest.approx([1, 0, 0], abs=0.02)


@pytest.mark.slow
def test_spark_measures_the_same_delays(spark):
    logs = restated_refunds()
    assert manifest_of(*logs, engine="spark").feedback_delays == manifest_of(*logs).feedback_delays


def test_nothing_is_pending_once_every_decision_of_one_batch_has_its_feedback():
    ids = np.arange(400).astype(str)
    decisions = pd.DataFrame(
        {"decision_id": ids, "timestamp": START, "state_features.x": 1.0, "action": "send"}
    )
    times = START + pd.to_timedelta(np.arange(1, 401), "s")
    manifest = manifest_of(
        decisions, pd.DataFrame({"decision_id": ids, "timestamp": times, "reward": 1.0})
    )
    curve = manifest.feedback_delays.curves["reward"]["send"]
    assert not manifest.warnings and curve.pending(np.array([400.0])) == 0
