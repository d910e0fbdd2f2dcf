"""Faults that lie in honest logs. Each gets the right number, or `hold` with a mend that works."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from benchmarks import cpe_traps_logs as traps
from benchmarks.cpe_traps_logs import DAY, ONE_STEP, Case, coin, table, times
from tests.cpe.cases import codes, near


def text_of(report, code):
    (text,) = [reason.text for reason in report.reasons if reason.code == code]
    return text


def advised(report, code):
    """The first setting that a reason advises."""
    key, value = re.search(r"[Ss]et (\S+)=(\S*[^\s.,])", text_of(report, code)).groups()
    return {key: value}


def mentions(report, code):
    return code in {reason.code for reason in report.reasons}


# Late feedback.


def test_decisions_that_are_not_due_are_left_out(tmp_path):
    case = traps.late_by_a_week(0, trap=True)
    report = case.evaluate(tmp_path)
    assert report.verdict != "ship" and near(report.lift, case.true_lift, 0.011)
    assert report.data.left_out["late_feedback"] == pytest.approx(10_000, rel=0.05)
    mended = case.evaluate(tmp_path, advised(report, "late_feedback"))
    assert near(mended.lift, case.true_lift, 0.011) and not mentions(mended, "late_feedback")


@pytest.mark.slow
def test_feedback_that_outlasts_the_logs_holds_only_a_lift_that_it_could_undo(tmp_path):
    report = traps.late_feedback(0, trap=True).evaluate(tmp_path)
    assert report.lift.low > 0 and codes(report) == {"late_feedback"}
    assert "Collect feedback on these decisions until" in text_of(report, "late_feedback")
    assert report.next_step.code == "fix_logs"
    assert traps.late_feedback(0, trap=False).evaluate(tmp_path).verdict == "ship"


@pytest.mark.slow
def test_a_window_that_is_too_short_holds_until_it_is_lengthened_or_meant(tmp_path):
    case = traps.short_window(0, trap=True)
    report = case.evaluate(tmp_path)
    assert codes(report) == {"late_feedback"}
    mended = case.evaluate(tmp_path, advised(report, "late_feedback"))
    assert mended.verdict != "ship" and near(mended.lift, case.true_lift, 0.016)
    meant = case.evaluate(tmp_path, {"gate.accept": ["late_feedback"]})
    assert (meant.verdict, meant.diagnostics.opted_in) == ("ship", ["gate.accept=late_feedback"])
    assert "gate.accept" not in text_of(meant, "late_feedback")


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, "1d"])
def test_transitions_without_measured_delays_are_held_too(tmp_path, window):
    case, settings = traps.late_by_a_week(0, trap=True), ONE_STEP | {"feedback.window": window}
    logs = case.logs.assign(candidate="new")
    rl.build_timeline(logs, tmp_path / "t", feedback=case.feedback, settings=settings)
    manifest = json.loads((tmp_path / "t/_manifest.json").read_text())
    del manifest["feedback_delays"]
    (tmp_path / "t/_manifest.json").write_text(json.dumps(manifest))
    assert "late_feedback" in codes(rl.evaluate(tmp_path / "t", target_column="candidate"))


def test_feedback_that_has_only_begun_to_come_holds(tmp_path):
    case = traps.late_feedback(0, trap=True, days=6.95, fixed=True)
    assert (
        0
        < (case.feedback.decision_id.isin(case.logs.decision_id[case.logs.action == "old"])).sum()
        < 20
    )
    assert codes(case.evaluate(tmp_path)) == {"late_feedback"}


def test_an_action_without_any_feedback_is_named(tmp_path):
    report = traps.late_feedback(0, trap=True, days=5, fixed=True).evaluate(tmp_path)
    assert "'old'" in text_of(report, "action_without_feedback")
    assert "the 5d" in text_of(report, "action_without_feedback")


def test_a_late_metric_cannot_pass_its_ceiling_by_being_late(tmp_path):
    rng, rows = np.random.default_rng(0), 4000
    new, segment = coin(rng, rows)
    decided, ids = rng.uniform(0, 8 * DAY, rows), np.arange(rows).astype(str)
    logs = table(new, 1.0 * new, segment, decision_id=ids, timestamp=times(decided))
    refunds = {"decision_id": ids, "timestamp": times(decided + 7 * DAY), "metrics.refunds": 1.0}
    feedback = pd.DataFrame(refunds)[new & (rng.random(rows) < 0.4) & (decided < DAY)]
    report = Case(logs, 0.5, feedback=feedback).evaluate(tmp_path, {"gate.ceilings.refunds": 0.1})
    assert report.metrics["refunds"].lift.high < 0.1  # the true rise is 0.2
    assert codes(report) == {"late_feedback"} and "'refunds'" in text_of(report, "late_feedback")


# Episodes that still run.


def by_day_number(logs):
    days = (logs.timestamp - traps.START).dt.days
    return logs.assign(sequence_number=days).drop(columns="timestamp")


def by_partition(logs):
    return logs.assign(ds=logs.timestamp.dt.strftime("%Y-%m-%d")).drop(columns="timestamp")


def by_order_of_ids(logs):
    in_order = logs.mdp_id.factorize()[0]  # the generator lists the episodes by their start
    return logs.assign(mdp_id=in_order).drop(columns="timestamp")


def with_every_last_row_terminal(logs):
    return logs.assign(terminal=~logs.mdp_id.duplicated(keep="last"))


@pytest.mark.parametrize(
    "form",
    [
        pd.DataFrame.copy,
        *(
            pytest.param(form, marks=pytest.mark.slow)
            for form in (by_day_number, by_partition, by_order_of_ids, with_every_last_row_terminal)
        ),
    ],
)
def test_episodes_that_began_too_late_to_end_are_left_out(tmp_path, form):
    case = traps.running_episodes(0, trap=True)
    report = replace(case, logs=form(case.logs)).evaluate(tmp_path)
    assert report.verdict == "reject" and near(report.lift, case.true_lift, 0.05)
    assert 1000 < report.data.left_out["running_episodes"] < 1500


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"days": 9}, {"timed": False, "flags": "null"}])
def test_running_episodes_that_cannot_be_left_out_hold_until_they_are_truncated(tmp_path, options):
    case = traps.running_episodes(0, trap=True, **options)
    report = case.evaluate(tmp_path)
    assert report.lift.low > 0 and "running_episodes" in codes(report)
    mended = case.evaluate(tmp_path, advised(report, "running_episodes"))
    assert mended.verdict != "ship" and near(mended.lift, case.true_lift, 0.09)
    assert not mentions(mended, "running_episodes")


def test_truncated_episodes_must_not_hide_a_cost_that_their_states_do_not_show(tmp_path):
    logs = traps.running_episodes(0, trap=True, flags="false", days=24).logs
    took, step = logs.pop("state_features.took_new"), logs.sequence_number
    # The cost moves from the last step to the fifth, and shrinks. The true lift is -0.012.
    logs["reward"] += took * (0.9 * (step == 7) - 0.65 * (step == 4)) + 3 * (step == 0)
    report = Case(logs, -0.012, {}).evaluate(tmp_path)
    assert codes(report) >= {"running_episodes"}
    mended = Case(logs, -0.012, {}).evaluate(tmp_path, advised(report, "running_episodes"))
    assert "running_episodes" not in codes(mended) and near(mended.lift, -0.012, 0.05)
    assert mended.data.left_out["running_episodes"] == pytest.approx(2500 * 7 / 24, rel=0.15)


@pytest.mark.parametrize("together", [True, False])
def test_episodes_that_all_ended_are_all_scored(tmp_path, together):
    logs = traps.running_without_times(0, trap=False).logs.drop(columns="terminal")
    days = logs.sequence_number + (0 if together else logs.mdp_id % 3)
    report = Case(logs.assign(timestamp=times(days * DAY)), 0.2, {}).evaluate(tmp_path)
    assert (report.verdict, report.data.left_out) == ("ship", {})


@pytest.mark.slow
def test_inspect_warns_of_running_episodes_and_recurring_users():
    logs = traps.running_episodes(0, trap=True).logs
    logs = logs[logs.mdp_id < 400].assign(user_id=logs.mdp_id % 60)
    warnings = {reason.code for reason in rl.inspect(logs).reasons if reason.warning}
    assert {"running_episodes", "recurring_units"} <= warnings


# Users who recur.


@pytest.mark.parametrize(
    "column",
    [
        "user_id",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("who", "state_features.customerId")
        ),
    ],
)
def test_recurring_users_hold_until_they_are_the_units(tmp_path, column):
    case = traps.recurring_users(3, trap=True, column=column)
    case = replace(
        case, logs=case.logs.assign(reward=case.logs.reward + 0.25 * (case.logs.action == "new"))
    )
    report = case.evaluate(tmp_path)
    assert report.lift.low > 0 and codes(report) == {"recurring_units"}
    mended = case.evaluate(tmp_path, advised(report, "recurring_units"))
    assert (codes(mended), mended.data.units) == ({"lift_uncertain"}, 60)


def test_an_id_is_found_inside_a_carried_map(tmp_path):
    logs = traps.recurring_users(3, trap=True).logs
    logs["context"] = [{"user": {"id": name}} for name in logs.pop("user_id")]
    report = Case(logs, 0).evaluate(tmp_path)
    assert advised(report, "recurring_units") == {"columns.unit_id": "context.user.id"}


def test_a_lift_that_holds_across_users_ships_and_items_are_no_users(tmp_path):
    report = traps.recurring_users(0, trap=False).evaluate(tmp_path)
    # The users' lifts have a standard deviation of 0.5, so the mean of 60 is known within 0.13.
    assert report.verdict == "ship"
    assert report.lift.high - report.lift.low == pytest.approx(0.26, rel=0.3)
    of_items = traps.recurring_users(0, trap=True, column="item_id").evaluate(tmp_path)
    assert not mentions(of_items, "recurring_units")


@pytest.mark.parametrize(("name", "values"), [("device", 2), ("member", 2), ("session_number", 25)])
def test_an_attribute_that_is_named_like_a_person_is_no_unit(tmp_path, name, values):
    rng, rows = np.random.default_rng(0), 2000
    new, value = rng.random(rows) < 0.5, rng.integers(values, size=rows)
    reward = new * np.where(value == 0, 0.3 * values, 0.1) + rng.normal(0, 0.3, rows)
    logs = table(new, reward, 0, **{name: value})
    report = Case(logs, 0.2).evaluate(tmp_path, {"columns.state_features": [name]})
    assert report.verdict == "ship" and not mentions(report, "recurring_units")


# Rounded propensities.


@pytest.mark.slow
def test_rounding_holds_only_a_lift_that_it_could_undo(tmp_path):
    report = traps.rounded_propensities(1, trap=True).evaluate(tmp_path)
    assert report.lift.low > 0 and codes(report) == {"rounded_propensities"}
    assert traps.rounded_propensities(1, trap=False).evaluate(tmp_path).verdict == "ship"


def noisy_bandit(chance, logged):
    """A lift of about 0.25 under noise that would let any rounding undo it."""
    rng, rows = np.random.default_rng(0), len(chance)
    new = rng.random(rows) < chance
    return Case(table(new, 0.5 * new + rng.normal(0, 2, rows), 0, logged), np.nan)


@pytest.mark.parametrize("values", [(0.5,), (0.25, 0.75), (0.1, 0.9), (0.025, 0.975), (0.01, 0.99)])
def test_the_round_values_of_a_rule_are_exact(tmp_path, values):
    chance = np.resize(values, 3000)
    assert not mentions(noisy_bandit(chance, chance).evaluate(tmp_path), "rounded_propensities")


def test_the_same_logs_ship_with_all_digits_and_hold_with_one(tmp_path):
    chance = np.random.default_rng(1).uniform(0.1, 0.9, 6000)
    assert noisy_bandit(chance, chance).evaluate(tmp_path).verdict == "ship"
    assert codes(noisy_bandit(chance, chance.round(1)).evaluate(tmp_path)) == {
        "rounded_propensities"
    }


def test_a_few_rows_with_all_their_digits_do_not_hide_the_rounding(tmp_path):
    chance = np.random.default_rng(1).uniform(0.1, 0.9, 6000)
    logged = np.where(np.arange(6000) < 100, chance, chance.round(1))
    assert codes(noisy_bandit(chance, logged).evaluate(tmp_path)) == {"rounded_propensities"}


# Estimated propensities.


@pytest.mark.slow
@pytest.mark.parametrize("behavior", ["constant", "threshold"])
def test_estimated_propensities_on_small_logs_are_not_flattened(tmp_path, behavior):
    rng, rows = np.random.default_rng(0), 1500
    features = {f"state_features.x{n}": rng.normal(size=rows) for n in range(9)}
    chance = 0.25
    if behavior == "threshold":
        chance = np.where(features["state_features.x0"] > 0, 0.8, 0.2)
    new = rng.random(rows) < chance
    logs = table(new, 2 + 3 * new + rng.normal(size=rows), 0, **features)
    report = Case(logs.drop(columns="action_probability"), np.nan).evaluate(
        tmp_path, {"gate.allow_estimated_propensities": True}
    )
    assert report.diagnostics.mean_weight == pytest.approx(1, abs=0.08)
    assert report.verdict == "ship" and near(report.estimates["ips"], 5, 0.7)
