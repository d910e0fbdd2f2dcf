import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.envs.finite import random_mdp
from tests.cpe.cases import (
    BEHAVIOR,
    BEST,
    BETTER,
    GAMMA,
    MDP,
    WORSE,
    codes,
    logs_for,
    near,
    report_on,
)

SKEWED = np.array([[0.6, 0.2, 0.2], [0.2, 0.6, 0.2], [0.2, 0.2, 0.6]] * 2)


def with_propensity(logs, values):
    return with_column(logs, "action_probability", np.broadcast_to(values, len(logs)).astype(float))


@pytest.mark.parametrize("shift", [0, -10])
def test_ship_and_reject_whatever_the_sign_of_the_rewards(shift):
    mdp = replace(MDP, endings=np.full((6, 3), 0.3), rewards=MDP.rewards + shift)
    best = mdp.best_policy(GAMMA)
    for lean, verdict in ((0.3, "ship"), (-0.3, "reject")):
        report = report_on(logs_for(BEHAVIOR + lean * (best - BEHAVIOR), mdp=mdp, episodes=20_000))
        assert (report.verdict, codes(report)) == (verdict, set())


def test_a_lift_too_small_to_tell_says_how_many_episodes_would():
    report = report_on(logs_for(BETTER))
    short = report_on(
        logs_for(BETTER), {"gate.min_lift": (report.lift.low + report.lift.value) / 2}
    )
    assert (report.verdict, short.verdict, codes(short)) == ("ship", "hold", {"lift_uncertain"})
    # The margin is half of 1.96 errors and must be 2.8 for 80% power: 2,000 * (2.8 / 0.98) ** 2
    # is 16,300 episodes in all.
    assert "gather about 14,000 more episodes" in short.reasons[0].text


def test_degenerate_weights_fall_back_on_the_model_which_holds_unless_opted_in():
    mdp = random_mdp(1, states=6, actions=3, mean_length=40)
    logs = logs_for(mdp.best_policy(GAMMA, 0.05), mdp=mdp, episodes=300)
    report = report_on(logs, {"gate.min_effective_sample_size": 10_000})  # more than the rows have
    assert (report.verdict, report.headline.estimator, report.evidence) == ("hold", "dm", "model")
    assert codes(report) == {"low_effective_sample_size", "model_only"}
    assert "bias" in report.caveats["dm"] and "too few" in report.caveats["wdr"]
    accepted = report_on(logs, {"gate.allow_model_only": True})
    assert (accepted.verdict, accepted.diagnostics.opted_in) == ("ship", ["gate.allow_model_only"])


def test_one_heavy_episode():
    bandit = replace(MDP, endings=np.ones((6, 3)))
    logs = logs_for(BEHAVIOR, mdp=bandit)
    chances = logs["action_probability"].to_numpy().copy()
    chances[0] /= 130
    report = report_on(with_propensity(logs, chances))
    assert report.diagnostics.largest_weight_share == pytest.approx(130 / 2129)
    assert "heavy_weights" in codes(report)


@pytest.mark.parametrize("where", ["everywhere", "in one state"])
def test_actions_that_the_behavior_policy_never_takes(where):
    behavior = BEHAVIOR.copy()
    behavior[slice(None) if where == "everywhere" else 0] = [0.5, 0.5, 0]
    report = report_on(logs_for(0.7 * behavior + 0.3 * BEHAVIOR, behavior=behavior))
    assert report.verdict == "hold" and "unsupported_actions" in codes(report)
    assert not codes(report_on(logs_for(behavior, behavior=behavior))) - {"lift_uncertain"}


def test_propensities_that_are_right_overall_and_wrong_in_every_state():
    report = report_on(with_propensity(logs_for(BEHAVIOR, behavior=SKEWED), 1 / 3))
    assert "propensity_mismatch" in codes(report)
    assert "propensity_mismatch" not in codes(report_on(logs_for(BEHAVIOR, behavior=SKEWED)))


def test_propensities_that_are_all_too_large():
    report = report_on(with_propensity(logs_for(BETTER), 0.36))
    assert report.verdict == "hold" and "mean_weight" in codes(report)


def test_a_wrong_model_is_corrected_by_the_weights_but_not_past_a_cut():
    endless = replace(MDP, endings=np.zeros((6, 3)), rewards=MDP.rewards + 3)

    def blind(logs):
        return with_column(
            logs, "state_features", pa.StructArray.from_arrays([0 * states_in(logs)], ["s"])
        )

    report = report_on(blind(logs_for(BETTER, episodes=5000)))
    assert report.verdict == "ship" and near(report.headline, MDP.value(BETTER, GAMMA), 0.24)
    cut = report_on(
        blind(logs_for(BETTER, mdp=endless, episodes=5000, max_steps=8)), {"gamma": 0.8}
    )
    assert "estimators_disagree" in codes(cut)
    # The interval allows for what the model gets wrong just before the cuts.
    assert cut.headline.value + 0.1 < endless.value(BETTER, 0.8) < cut.headline.high


@pytest.mark.parametrize("logged", [np.nan, 1.0])
@pytest.mark.slow
def test_estimated_propensities_hold_unless_opted_in(logged):
    target = 0.7 * SKEWED + 0.3 * BEST
    logs = with_propensity(logs_for(target, behavior=SKEWED), logged)
    report = report_on(logs)
    assert (report.verdict, codes(report)) == ("hold", {"estimated_propensities"})
    assert report.diagnostics.propensities == "estimated"
    assert "estimated" in report.caveats["ips"]
    assert near(report.estimates["wips"], MDP.value(target, GAMMA), 0.3)
    accepted = report_on(logs, {"gate.allow_estimated_propensities": True})
    assert accepted.verdict == "ship"
    assert accepted.diagnostics.opted_in == ["gate.allow_estimated_propensities"]


def test_logs_without_exploration_hold_whatever_is_opted_in():
    logs = logs_for(BETTER, behavior=np.roll(BEST, 1, axis=1), episodes=500)
    report = report_on(
        logs, {"gate": {"allow_estimated_propensities": True, "allow_model_only": True}}
    )
    assert report.verdict == "hold" and "no_exploration" in codes(report)


def test_a_reward_that_hardly_ever_comes():
    logs = logs_for(WORSE)
    report = report_on(with_column(logs, "reward", 1.0 * (np.arange(len(logs)) % 3000 == 0)))
    assert "rare_reward" in codes(report)


def test_a_rare_loss_that_the_policys_few_rows_happen_to_miss_is_no_lift():
    """Every action loses 1 once in 200 rows, and the policy's action has 200 rows."""
    mdp = replace(random_mdp(0, 1, 40), endings=np.ones((1, 40)))
    logs = logs_for(np.eye(40)[:1], mdp=mdp, behavior=mdp.uniform_policy(), episodes=8000)
    missed = logs["action"].to_numpy() != "0"
    lost = (np.random.default_rng(0).random(len(logs)) < 0.005) & missed
    report = report_on(with_column(logs, "reward", -1.0 * lost))
    assert report.verdict == "hold" and report.headline.low < -0.005


def test_reaching_one_goal_sooner_is_a_lift():
    endings = np.tile([0.05, 0.2, 0.5], (6, 1))
    mdp = replace(MDP, endings=endings, rewards=endings)
    logs = logs_for(np.tile([0.25, 0.25, 0.5], (6, 1)), mdp=mdp)
    report = report_on(with_column(logs, "reward", 1.0 * logs["terminal"].to_numpy()))
    assert report.verdict == "ship"


def test_one_unit_with_much_of_the_logs():
    logs = logs_for(BETTER)
    episode = np.cumsum(logs["sequence_number"].to_numpy() == 0)
    units = np.where(episode % 3 == 0, "anonymous", episode.astype(str))
    assert codes(report_on(with_column(logs, "unit_id", units))) == {"dominant_unit"}


def test_a_little_missing_weight_on_every_step_adds_up():
    report = report_on(with_propensity(logs_for(BEHAVIOR), 1 / 3 / 0.992))
    assert 0.9 < report.diagnostics.mean_weight < 0.98 and "mean_weight" in codes(report)


def test_a_horizon_does_not_hide_the_endings_on_its_last_step():
    mdp = replace(MDP, endings=np.full((6, 3), 0.5), rewards=np.ones((6, 3)), reward_noise=0.0)
    report = report_on(logs_for(BETTER, mdp=mdp, episodes=8000), {"gamma": 1, "cpe.horizon": 2})
    assert report.estimates["dm"].value == pytest.approx(1.5, abs=0.02)


@pytest.mark.parametrize("episodes", [1, 2, 3])
@pytest.mark.parametrize("max_steps", [1, 1000])
@pytest.mark.parametrize("target", [BETTER, BEST])
def test_next_to_no_episodes(episodes, max_steps, target):
    report = report_on(logs_for(target, episodes=episodes, max_steps=max_steps))
    assert report.verdict == "hold" and "few_units" in codes(report)
    json.dumps(report.model_dump(), allow_nan=False)
    if None in report.estimates.values():
        assert {"no_value_model", "no_estimate"} & {reason.code for reason in report.reasons}
