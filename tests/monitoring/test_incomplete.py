"""Verdicts on logs with gaps: missing feedback, episodes without an end, and paused tests."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from reagent_lite.monitoring.analysis import Analysis
from reagent_lite.monitoring.traffic import Traffic
from reagent_lite.monitoring.verdict import judge
from reagent_lite.settings import Settings, load_settings

UNITS = 1000


def waves(shares, lift, *, steps=1, churn=(0, 0), recur=False, level=0.0, noise=1.0, seed=0):
    """For each share, a wave of units that take their steps together, a minute apart.

    A step earns 1, and `lift` more in the candidate: one amount, or one for each step. Only an
    episode that churns is marked as ended. With `recur`, each wave continues the same episodes.
    """
    rng, columns = np.random.default_rng(seed), defaultdict(list)
    hashes, levels = rng.random(UNITS * len(shares)), rng.normal(0, level, UNITS * len(shares))
    for wave, share in enumerate(shares):
        unit = np.arange(UNITS) + (0 if recur else wave * UNITS)
        for step, gain in enumerate(np.broadcast_to(lift, steps)):
            treated = hashes[unit] < share
            time = 60.0 * (wave * steps + step) + np.arange(len(unit)) / UNITS
            leaves = rng.random(len(unit)) < np.where(treated, churn[1], churn[0])
            batch = {"time": time, "feedback_time": time + 1, "unit": unit, "episode": unit}
            batch |= {"is_candidate": treated, "share": np.full(len(unit), share)}
            batch["reward"] = rng.normal(1 + levels[unit] + gain * treated, noise)
            for name, values in (batch | {"ends_episode": leaves}).items():
                columns[name].append(values)
            unit = unit[~leaves]
    arrays = {name: np.concatenate(parts) for name, parts in columns.items()}
    features = np.zeros((len(arrays["time"]), 0), np.uint8)
    return Traffic(now=arrays["feedback_time"].max(), features=features, **arrays)


def without_feedback(traffic, missing):
    feedback_time = np.where(missing, np.nan, traffic.feedback_time)
    return replace(traffic, reward=traffic.reward * ~missing, feedback_time=feedback_time)


def judged(traffic, settings=None):
    """The verdict, the codes of its reasons, and the lift."""
    analysis = Analysis(traffic, settings or Settings())
    verdict, reasons = judge(analysis, traffic.share[-1])
    lift = analysis.reward and analysis.reward.contrast.lift
    return verdict, [reason.code for reason in reasons], lift


def test_amounts_that_one_arm_has_not_reported_yet_are_not_zeros():
    traffic = waves([0.5] * 3, lift=0)
    verdict, _, lift = judged(
        without_feedback(traffic, ~traffic.is_candidate & (traffic.time > 60))
    )
    assert verdict == "hold" and lift.low < 0 < lift.high
    assert judged(without_feedback(traffic, ~traffic.is_candidate))[:2] == (
        "hold",
        ["late_feedback"],
    )


@pytest.mark.parametrize(("loses", "at_its_word"), [("control", "ship"), ("candidate", "reject")])
def test_feedback_that_one_arm_loses_decides_nothing(loses, at_its_word):
    traffic = waves([0.5] * 4, lift=0)
    in_arm = traffic.is_candidate == (loses == "candidate")
    lossy = without_feedback(traffic, in_arm & (traffic.unit % 3 == 0))
    assert judged(lossy)[:2] == ("hold", ["missing_feedback"])
    verdict, codes, _ = judged(lossy, load_settings({"feedback.window": "30s"}))
    assert verdict == at_its_word and "missing_feedback" in codes


def test_a_lift_that_survives_the_lost_feedback_ships():
    traffic = waves([0.5] * 4, lift=1)
    lossy = without_feedback(traffic, ~traffic.is_candidate & (traffic.unit % 3 == 0))
    assert judged(lossy)[:2] == ("ship", ["lift_above_minimum", "missing_feedback"])


def test_a_client_that_reports_only_clicks_loses_no_feedback():
    traffic = waves([0.5] * 2, lift=3)
    clicked = traffic.reward > 1
    only_clicks = without_feedback(replace(traffic, reward=np.ones(len(traffic))), ~clicked)
    assert judged(only_clicks)[:2] == ("ship", ["lift_above_minimum"])


@pytest.mark.parametrize(("churn", "verdict"), [((0.03, 0.3), "reject"), ((0.3, 0.03), "ship")])
def test_an_arm_whose_units_have_all_left_does_not_wait_for_the_others(churn, verdict):
    found, _, lift = judged(waves([0.5], lift=0, steps=10, churn=churn))
    control, candidate = (sum((1 - each) ** step for step in range(10)) for each in churn)
    assert found == verdict and lift.low < candidate - control < lift.high


def test_an_arm_that_is_behind_and_still_earning_is_waited_for():
    """The candidate earns 21 at once and ends. The control has earned 10 so far."""
    traffic = waves([0.5], lift=20, steps=10, churn=(0, 1))
    assert judged(traffic)[:2] == ("hold", ["unfinished_episodes"])


def test_episodes_of_one_length_need_no_mark_at_their_end():
    verdict, codes, lift = judged(waves([0.1, 0.5], lift=0.5, steps=5))
    assert (verdict, codes) == ("ship", ["lift_above_minimum"]) and lift.low < 2.5 < lift.high


@pytest.mark.parametrize(("first", "verdict"), [(1, "ship"), (-1, "reject")])
def test_an_effect_on_the_first_step_alone_needs_no_luck_in_the_later_ones(first, verdict):
    tests = [waves([0.5], [first, 0, 0, 0, 0, 0], steps=6, noise=0.3, seed=n) for n in range(20)]
    assert sum(judged(traffic)[0] == verdict for traffic in tests) >= 17


@pytest.mark.parametrize(("lift", "then", "verdict"), [(0.5, 1, "ship"), (-0.5, 0, "reject")])
def test_a_verdict_stands_long_after_the_split_has_ended(lift, then, verdict):
    assert judged(waves([0.25, *[then] * 4], lift, steps=4, recur=True))[0] == verdict


def test_a_test_goes_on_after_a_pause():
    verdict, _, lift = judged(waves([0.1, 0, *[0.1] * 9], lift=0.2, recur=True))
    assert verdict == "ship" and lift.low < 10 * 0.2 < lift.high and lift.low > 1


def test_rewards_from_before_the_candidate_had_a_share_narrow_the_interval():
    lifts = [judged(waves(s, 0.2, recur=True, level=3))[2] for s in ([0.5], [0, 0, 0, 0.5])]
    without, with_them = (lift.high - lift.low for lift in lifts)
    assert with_them < 0.6 * without
