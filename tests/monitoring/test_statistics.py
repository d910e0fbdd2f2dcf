"""The verdict on simulated tests whose true lift is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.monitor_tests import DAY, LiveTest, World, clicks, losses
from reagent_lite.monitoring.analysis import Analysis
from reagent_lite.monitoring.sequences import critical_value, sample_ratio_p_value
from reagent_lite.monitoring.verdict import judge
from reagent_lite.settings import Settings


def ramped(world, seed=0, day=30):
    test = LiveTest(world, seed, 0.05)
    test.set_share(0.25, 10 * DAY)
    test.set_share(0.5, 20 * DAY)
    return test.traffic(day * DAY)


def lift_of(traffic):
    return Analysis(traffic, Settings()).reward.contrast.lift


def verdict_of(traffic, **more):
    verdict, reasons = judge(Analysis(traffic, Settings()), traffic.share[-1], **more)
    return verdict, [reason.code for reason in reasons]


def pooled_difference(traffic):
    return (
        traffic.reward[traffic.is_candidate].mean() - traffic.reward[~traffic.is_candidate].mean()
    )


def test_random_walks_cross_the_bound_rarely_though_most_cross_a_fixed_one():
    steps = np.arange(1, 1001)
    z = np.random.default_rng(0).normal(size=(2000, 1000)).cumsum(axis=1) / np.sqrt(steps)
    bound = np.array([critical_value(25.0 * step) for step in steps])
    assert 0.005 < (np.abs(z) > bound).any(axis=1).mean() < 0.05
    assert (np.abs(z) > 1.96).any(axis=1).mean() > 0.5
    assert bound[1:].max() < 2.8 * np.sqrt(2.5) - 0.84  # 80% power at 2.5 times the units


def test_the_sample_ratios_evidence_has_a_mean_of_one():
    """That makes it valid at any stopping time. Evidence below 1 is reported as 1."""
    counts = np.arange(61)
    p_values = [
        sample_ratio_p_value(np.array([60]), np.array([k]), np.array([0.05])) for k in counts
    ]
    evidence, chance = 1 / np.array(p_values), binom.pmf(counts, 60, 0.05)
    assert 0.1 < (chance * evidence)[evidence > 1].sum() <= 1
    assert p_values[3] == 1 and p_values[15] < 1e-3


@pytest.mark.parametrize(
    ("world", "pooled_bias"),
    [
        (World(6000, trend=3), 0.5),
        (World(9000, users=900, trend=3), 0.5),
        (World(24000, rewards=clicks, mean=0.8, delay_days=(3, 0.05)), 0.035),
        (World(6000, steps=8, advance=20), 0.3),
    ],
    ids=["trend", "units that change arm", "late feedback", "unfinished episodes"],
)
def test_equal_arms_come_out_equal_where_a_pooled_mean_does_not(world, pooled_bias):
    tests = [ramped(world, seed) for seed in range(6)]
    lifts = [lift_of(traffic) for traffic in tests]
    assert np.mean([pooled_difference(traffic) for traffic in tests]) > pooled_bias
    assert all(lift.low < 0 < lift.high for lift in lifts)
    if world.steps == 1 and world.users is None:
        assert abs(np.mean([lift.value for lift in lifts])) < pooled_bias / 4


def test_an_episode_that_changes_arm_is_followed_without_bias():
    """Each of 6 steps earns 2 in the control and 2.5 in the candidate."""
    test = LiveTest(World(20000, days=4, steps=6, mean=2, lift=0.5), 0, 0.2)
    test.set_share(0.6, 4 * DAY)
    _, contrast = Analysis(test.traffic(10 * DAY), Settings()).at_share(0.2)
    assert contrast.control.value == pytest.approx(12, abs=0.15)
    assert contrast.lift.value == pytest.approx(3, abs=0.2)


def test_a_candidate_that_earns_more_a_decision_but_drives_units_away_is_rejected():
    traffic = LiveTest(World(8000, users=800, lift=0.3), 0, 0.5).traffic(30 * DAY)
    kept = ~traffic.is_candidate | (np.arange(len(traffic)) % 2 == 0)
    kept[np.unique(traffic.unit, return_index=True)[1]] = True
    arrays = {name: a[kept] for name, a in vars(traffic).items() if isinstance(a, np.ndarray)}
    fewer = replace(traffic, **arrays | {"episode": np.arange(kept.sum())})
    assert pooled_difference(fewer) > 0.2 and verdict_of(fewer)[0] == "reject"


def test_a_small_arm_that_has_not_met_the_large_losses_does_not_ship():
    tests = [LiveTest(World(1000, rewards=losses), seed, 0.05) for seed in range(60)]
    traffics = [test.traffic(30 * DAY) for test in tests]

    def welch(traffic):
        arms = traffic.reward[traffic.is_candidate], traffic.reward[~traffic.is_candidate]
        return pooled_difference(traffic) / np.sqrt(sum(arm.var() / len(arm) for arm in arms))

    assert sum(welch(traffic) > 3.3 for traffic in traffics) >= 3
    assert {verdict_of(traffic)[0] for traffic in traffics} == {"hold"}


def test_only_features_from_before_the_assignment_narrow_the_interval():
    traffic = LiveTest(World(8000, users=2000, user_spread=2, lift=0.2), 0, 0.5).traffic(30 * DAY)
    blind = lift_of(replace(traffic, features=traffic.features[:, :0]))
    adjusted = lift_of(traffic)
    assert adjusted.high - adjusted.low < 0.65 * (blind.high - blind.low)

    leaky = traffic.features.copy()
    later = np.setdiff1d(np.arange(len(traffic)), np.unique(traffic.unit, return_index=True)[1])
    leaky[later, 0] = traffic.is_candidate[later]
    assert lift_of(replace(traffic, features=leaky)) == adjusted


def test_arms_that_differed_before_the_candidate_acted_block_the_verdict():
    traffic = LiveTest(World(2000), 0, 0.5).traffic(30 * DAY)
    head_start = np.random.default_rng(0).random(len(traffic)) < 0.3 + 0.4 * traffic.is_candidate
    features = head_start.astype(np.uint8)[:, None]
    marked = replace(traffic, features=features, reward=traffic.reward + 2 * head_start)
    assert verdict_of(marked) == ("hold", ["arms_differed_before"])


def test_episodes_without_an_end_ship_only_once_they_are_as_long_as_in_training():
    traffic = LiveTest(World(1000, days=10, steps=60, lift=0.5), 0, 0.5).traffic(10 * DAY)
    assert verdict_of(traffic) == ("ship", ["lift_above_minimum", "unfinished_episodes"])
    assert verdict_of(traffic, episode_steps=60) == ("hold", ["unfinished_episodes"])
    fading = LiveTest(World(1000, days=10, steps=60, lift=-0.2, advance=9), 0, 0.5)
    assert verdict_of(fading.traffic(10 * DAY)) == ("hold", ["unfinished_episodes"])


def test_a_candidate_that_turns_harmful_at_a_higher_share_is_rejected():
    traffic = ramped(World(9000, lift=1), day=21)
    harmed = traffic.reward - 2.5 * traffic.is_candidate * (traffic.share == 0.5)
    assert lift_of(replace(traffic, reward=harmed)).low > 0
    assert verdict_of(replace(traffic, reward=harmed)) == ("reject", ["lift_below_zero_at_share"])


@pytest.mark.parametrize(("slowdown", "counted"), [(1, 3000), (4, 2000)])
def test_the_last_batch_counts_unless_one_arms_feedback_is_slower(slowdown, counted):
    """Three batches, a minute apart. The clicks of the last were sent faster than the others'."""
    traffic = LiveTest(World(3000, rewards=clicks, mean=0.3), 0, 0.5).traffic(30 * DAY)
    batch, position = np.divmod(np.arange(3000), 1000)
    time = 60.0 * batch + position / 1e5
    delay = np.where(batch < 2, 4, 2) * position / 1000
    delay[~traffic.is_candidate & (batch < 2)] *= slowdown
    feedback_time = np.where(traffic.reward > 0, time + delay, np.nan)
    uploaded = replace(traffic, time=time, feedback_time=feedback_time, now=122.0)
    assert len(Analysis(uploaded, Settings()).trials) == pytest.approx(counted, abs=5)
