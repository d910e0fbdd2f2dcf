"""The report's check of `constraints`, on policies whose spend is known."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl

ROWS = 6000


@pytest.fixture(scope="module")
def logs():
    """A gift costs 1 and earns 1, so a policy's spend and its return are its share of gifts."""
    rng = np.random.default_rng(0)
    gift = rng.random(ROWS) < 0.5
    return pd.DataFrame(
        {
            "state_features": [{"x": x} for x in rng.integers(2, size=ROWS)],
            "action": np.where(gift, "gift", "none"),
            "action_probability": 0.5,
            "reward": gift + 0.3 * rng.normal(size=ROWS),
            "metrics": [{"spend": float(each), "refunds": 0.0} for each in gift],
        }
    )


def giving(share):
    return lambda states: pd.DataFrame({"gift": share, "none": 1 - share}, states.index)


def judged(logs, share, constraints, **settings):
    settings = {"one_step": True, "constraints": constraints} | settings
    return rl.evaluate(logs, policy=giving(share), settings=settings)


def codes(report):
    return [reason.code for reason in report.reasons if reason.blocks]


def test_a_better_policy_that_uses_its_whole_budget_ships(logs):
    report = judged(logs, 0.7, {"spend": 0.7})
    spend = report.constraints["spend"]
    assert report.verdict == "ship" and spend.met and spend.allowed == pytest.approx(0.77)
    assert spend.policy.value == pytest.approx(0.7, abs=0.02)
    assert spend.baseline.value == pytest.approx(0.5, abs=0.02)


def test_a_better_policy_that_overspends_is_discarded(logs):
    report = judged(logs, 0.9, {"spend": 0.7})
    assert report.lift.low > 0 and report.constraints["spend"].is_broken
    assert (report.verdict, codes(report)) == ("hold", ["constraint"])
    assert report.next_step.code == "discard"


def test_an_interval_that_reaches_past_the_tolerance_holds(logs):
    noise = np.random.default_rng(1).normal(size=ROWS)
    metrics = [{"spend": m["spend"] + 8 * e} for m, e in zip(logs["metrics"], noise, strict=True)]
    report = judged(logs.assign(metrics=metrics), 0.7, {"spend": 0.7})
    assert report.constraints["spend"].status == "not shown"
    assert (report.verdict, codes(report)) == ("hold", ["constraint"])
    assert report.next_step.code != "discard"


def test_earning_less_than_a_baseline_that_overspends_is_no_rejection(logs):
    report = judged(logs, 0.2, {"spend": 0.2})
    assert report.lift.high < 0
    assert (report.verdict, codes(report)) == ("hold", ["baseline_over_limit"])
    assert "gate.min_lift" in report.next_step.text
    assert judged(logs, 0.2, {"spend": 0.2}, **{"gate.min_lift": -0.35}).verdict == "ship"
    assert judged(logs, 0.2, {"spend": 0.6}).verdict == "reject"


def test_a_metric_without_events_does_not_show_its_limit_kept(logs):
    report = judged(logs, 0.7, {"refunds": 0.1})
    assert (report.verdict, codes(report)) == ("hold", ["constant_metric"])


def test_a_limit_on_a_metric_that_the_logs_lack_is_refused(logs):
    with pytest.raises(rl.InputError, match=r"constraints names 'spent'.*spend"):
        judged(logs, 0.7, {"spent": 0.7})
    with pytest.raises(rl.InputError, match="constraints names 'spent'"):
        rl.train_offline(logs, settings={"one_step": True, "constraints.spent": 1})


def test_a_comparison_ranks_a_policy_that_overspends_last(logs):
    candidates = {"lavish": giving(1.0), "same": giving(0.5)}
    settings = {"one_step": True, "constraints.spend": 0.7}
    assert list(rl.compare(logs, candidates, settings=settings).candidates) == ["same", "lavish"]


def test_a_limit_that_only_first_decisions_were_checked_against_holds(logs):
    episodes = logs.assign(mdp_id=np.arange(ROWS) // 4, sequence_number=np.arange(ROWS) % 4)
    report = judged(episodes, 0.7, {"spend": 0.7}, one_step=False, gamma=0)
    assert report.verdict == "hold"
    assert any(each.blocks and "`constraints`" in each.text for each in report.reasons)
