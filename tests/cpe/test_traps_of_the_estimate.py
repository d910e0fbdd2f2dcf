"""Logs on which the headline's interval alone gives the wrong verdict, each with a clean twin."""

import numpy as np
import pytest

import reagent_lite as rl
from tests.cpe.cases import codes, near
from tests.cpe.traps import bandit_logs, episode_logs

ROWS = 6000


def evaluate(logs, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    one_step = {} if "mdp_id" in logs else {"one_step": True}
    return rl.evaluate(logs, target_column="target", settings=one_step | settings)


def text_of(report, code):
    return next(reason.text for reason in report.reasons if reason.code == code)


def with_metric(logs, values):
    return logs.assign(metrics=[{"m": float(value)} for value in values])


# Decisions that hardly count.


@pytest.mark.parametrize("settings", [{"gamma": 0}, {"gamma": 0.3}, {"cpe__horizon": 2}])
def test_a_gain_on_the_first_decisions_and_a_loss_on_all_the_rest(settings):
    logs = episode_logs(1000, 8, lambda step, _: np.where(step < 2, 0.5, -0.4))
    report = evaluate(logs, **settings)
    assert report.lift.low > 0 and codes(report) == {"decisions_not_counted"}
    assert ("one_step=true" in report.next_step.text) == ("gamma" in settings)
    assert evaluate(logs, gate__min_counted_share=0, **settings).verdict == "ship"


def test_gamma_0_says_what_is_scored_and_ships_a_lift_on_every_decision():
    report = evaluate(episode_logs(1000, 8, lambda step, _: 0.5), gamma=0)
    assert report.verdict == "ship" and "first decision" in report.estimand.text
    assert "one_step=true" in text_of(report, "decisions_not_counted")


@pytest.mark.parametrize(("now", "later", "gamma", "verdict"), [
    (0.3, -2.0, 0.1, "hold"),  # the cost comes three steps on, where gamma hides it
    (-0.3, 4.0, 0.7, "ship"),  # an investment, whose immediate rewards are all losses
])  # fmt: skip
def test_effects_that_come_later(now, later, gamma, verdict):
    logs = episode_logs(1500, 10, lambda step, _: now)
    logs["reward"] += later * (logs["action"] == "b").groupby(logs["mdp_id"]).shift(
        3, fill_value=False
    )
    report = evaluate(logs, gamma=gamma)
    assert report.lift.low > 0 and report.verdict == verdict
    assert "one_step" not in report.next_step.text


# A lift that changes.

FLIPS = np.where(np.arange(ROWS) < 2 * ROWS / 3, 0.3, -0.2)


def test_a_lift_that_changes_sign_in_the_last_third():
    logs = bandit_logs(ROWS, FLIPS, days=30).sample(frac=1, random_state=0)
    report = evaluate(logs)
    assert report.lift.low > 0 and codes(report) == {"lift_changed"}
    (series,) = report.over_time
    assert f"{series.recent.start:%Y-%m-%d}" in ("2024-03-20", "2024-03-21")
    assert near(series.recent.lift, -0.2, 0.09)
    for period, truth in zip(series.periods, [0.3] * 4 + [-0.2] * 2, strict=True):
        assert near(period.lift, truth, 0.13)
    assert "The lift over time" in report._repr_html_() and report.next_step.canary is None
    assert rl.Report.model_validate_json(report.model_dump_json()) == report
    assert evaluate(logs, gate__recent_share=0).verdict == "ship"


@pytest.mark.parametrize("clock", ["rows", "ds", "sequence_number", "mdp_id"])
def test_logs_with_an_order_and_no_timestamp(clock):
    logs, day = bandit_logs(ROWS, FLIPS), np.arange(ROWS) * 30 // ROWS
    if clock == "ds":
        logs["ds"] = [f"2024-03-{1 + each:02}" for each in day]
    elif clock == "sequence_number":
        logs["sequence_number"] = day
    elif clock == "mdp_id":
        logs = logs.assign(mdp_id=[f"visit-{n}" for n in range(ROWS)], sequence_number=0)
    if clock != "rows":
        logs = logs.sample(frac=1, random_state=0)
    assert codes(evaluate(logs)) == {"lift_changed"}


@pytest.mark.parametrize("order", ["reward", "action"])
def test_logs_that_are_sorted_by_outcome_have_no_time(order):
    report = evaluate(bandit_logs(ROWS, 0.3).sort_values(order))
    assert (report.verdict, report.over_time) == ("ship", [])


def test_a_lift_that_shrinks_but_stays_ships_and_one_that_turns_good_is_not_rejected():
    assert evaluate(bandit_logs(ROWS, FLIPS + 0.4, days=30)).verdict == "ship"
    report = evaluate(bandit_logs(ROWS, -FLIPS, days=30))
    assert report.lift.high < 0 and codes(report) == {"lift_changed"}


@pytest.mark.parametrize("spread", [0, 4])
def test_a_change_within_long_episodes_that_overlap(spread):
    start = np.linspace(0, spread, 1000).round()
    flips = episode_logs(1000, 12, lambda _, day: np.where(day < 9, 0.6, -0.3), start_day=start)
    report = evaluate(flips)
    assert report.lift.low > 0 and codes(report) == {"lift_changed"}
    assert report.over_time[-1].by == "decision" and report.over_time[-1].recent.lift.high < 0
    early = episode_logs(1000, 12, lambda step, _: np.where(step < 4, 1.0, 0), start_day=start)
    assert evaluate(early).verdict == "ship"


@pytest.mark.parametrize("spread", [8, 20])
def test_late_steps_that_always_lose_are_no_change_over_time(spread):
    start = np.linspace(0, spread, 1000).round()
    logs = episode_logs(1000, 12, lambda step, _: np.where(step < 6, 1.0, -0.4), start_day=start)
    report = evaluate(logs, gamma=1)
    # The target takes the second action 15% more often, which gains 0.3 * (6 * 1.0 - 6 * 0.4).
    assert report.verdict == "ship" and near(report.over_time[-1].recent.lift, 1.08, 0.7)


def test_a_cost_that_the_state_does_not_show_is_no_change_over_time():
    logs = episode_logs(3000, 6, lambda step, _: step == 0, start_day=np.zeros(3000), noise=0.3)
    first = logs["sequence_number"] == 0
    logs["reward"] -= (first & (logs["action"] == "b")).shift(3, fill_value=False)
    logs["state_features"] = [{"first": each} for each in first]
    logs["target"] = [{"b": 1.0} if each else {"a": 0.5, "b": 0.5} for each in first]
    report = evaluate(logs, gamma=1)
    assert report.verdict == "ship" and near(report.lift, 0.5, 0.08)


def test_a_guardrail_must_hold_lately_too():
    logs = with_metric(bandit_logs(ROWS, 0.3, days=30), bandit_logs(ROWS, FLIPS)["reward"])
    report = evaluate(logs, gate__guardrails={"m": 0})
    assert report.metrics["m"].guardrail_met and codes(report) == {"lift_changed"}


# Heavy tails and outliers.


def revenue(logs, first_mean, second_mean, seed):
    """The first action's is heavy-tailed."""
    rng, spread = np.random.default_rng(seed), np.where(logs["action"] == "a", 3.0, 1.0)
    mean = np.where(logs["action"] == "a", first_mean, second_mean)
    return mean * np.exp(spread * rng.normal(size=len(logs)) - spread**2 / 2)


def unlucky_revenue(logs):
    """The second action is truly worse, in the first sample where it looks better."""
    first = (logs["action"] == "a").to_numpy()
    for seed in range(100):
        values = revenue(logs, 1.1, 1.0, seed)
        if (
            values[~first].mean() - values[first].mean()
            > 4 * values[first].std() / first.sum() ** 0.5
        ):
            return values
    raise AssertionError


def test_a_sample_that_lacks_the_largest_values_of_a_heavy_tail():
    logs = bandit_logs(ROWS, 0.3)
    values = unlucky_revenue(logs)
    report = evaluate(logs.assign(reward=values))
    assert report.lift.low > 0 and codes(report) == {"heavy_tail"}
    guarded = evaluate(with_metric(logs, values), gate__guardrails={"m": 0})
    assert guarded.metrics["m"].guardrail_met and codes(guarded) == {"heavy_tail"}
    cost = evaluate(with_metric(logs, -values), gate__ceilings={"m": 0})
    assert cost.metrics["m"].ceiling_met and codes(cost) == {"heavy_tail"}


def test_a_large_lift_ships_despite_a_heavy_tail_and_so_does_a_mix_of_two_scales():
    logs, rng = bandit_logs(ROWS, 0), np.random.default_rng(0)
    second = (logs["action"] == "b").to_numpy()
    heavy = np.where(second, 2, 1) * rng.lognormal(0, 1.5, ROWS)
    assert evaluate(logs.assign(reward=heavy)).verdict == "ship"
    purchases = (
        100 * (rng.random(ROWS) < np.where(second, 0.03, 0.008)) * rng.lognormal(0, 0.3, ROWS)
    )
    assert evaluate(logs.assign(reward=purchases + rng.random(ROWS) / 100)).verdict == "ship"


@pytest.mark.parametrize("stray", [1.7e9, -1.7e9])
def test_one_stray_reward_and_the_mend_that_is_advised(stray):
    logs = bandit_logs(ROWS, 0.3)
    logs.loc[7, "reward"] = stray
    report = evaluate(logs)
    assert (report.next_step.code, report.next_step.reason) == ("fix_logs", "outlier")
    key, value = report.next_step.text.split("or set ")[1].split(". ")[0].split("=")
    mended = evaluate(logs, **{key: float(value)})
    assert mended.verdict == "ship" and near(mended.lift, 0.3, 0.05)


def test_a_stray_value_of_a_metric_blocks_only_if_the_metric_has_a_limit():
    logs = bandit_logs(ROWS, 0.3)
    logs = with_metric(logs, np.where(logs.index == 7, 1.7e9, logs["reward"]))
    assert "outlier" in codes(evaluate(logs, gate__guardrails={"m": 0.1}))
    report = evaluate(logs)
    assert report.verdict == "ship" and "'m'" in text_of(report, "outlier")


# Limits on metrics.


@pytest.mark.parametrize("kind", ["guardrail", "ceiling"])
@pytest.mark.parametrize(
    ("events", "limit", "expected"),
    [(0, 0.5, {"constant_metric"}), (2, 0.002, {"rare_metric"}), (2, 0.5, set())],
)
def test_a_limit_on_a_metric_with_hardly_any_events(kind, events, limit, expected):
    logs = with_metric(bandit_logs(ROWS, 0.3), np.arange(ROWS) < events)
    report = evaluate(logs, **{f"gate.{kind}s": {"m": limit}})
    assert codes(report) == expected and report.metrics["m"].events == events
    assert getattr(report.metrics["m"], f"{kind}_met") == (not expected)


def test_a_ceiling():
    logs = bandit_logs(ROWS, 0.3)
    logs = with_metric(logs, logs["action"] == "b")  # it rises from a half to 1
    assert evaluate(logs, gate__ceilings={"m": 0.6}).verdict == "ship"
    report = evaluate(logs, gate__ceilings={"m": 0.4})
    assert (codes(report), report.next_step.code) == ({"ceiling"}, "discard")
    with pytest.raises(rl.InputError, match=r"gate\.ceilings names 'spend'"):
        evaluate(logs, gate__ceilings={"spend": 1})


def test_a_metric_per_decision_where_the_policy_changes_the_number_of_decisions():
    logs = episode_logs(3000, 6, lambda step, _: 0)
    # The second action ends the episode, so the metric's return is near 1 under either policy.
    earlier = (logs["action"] == "b").groupby(logs["mdp_id"]).cumsum() - (logs["action"] == "b")
    logs = logs[earlier == 0].drop(columns="terminal")
    mean = evaluate(with_metric(logs, logs["action"] == "b")).metrics["m"].per_decision
    assert near(mean.policy, 0.65, 0.025) and near(mean.baseline, 0.5, 0.025)
