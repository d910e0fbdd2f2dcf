from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

from benchmarks.cpe_accuracy import as_arrays
from benchmarks.cpe_problems import cartpole_logs, cartpole_under, states_in, with_column
from reagent_lite.cpe.fqe import fit_value_models
from reagent_lite.cpe.problem import build_problem
from reagent_lite.cpe.selection import Score, choose, score_policies
from reagent_lite.envs.finite import FiniteMdp, cliff_walk, random_mdp
from reagent_lite.settings import load_settings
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

ENDLESS = replace(MDP, endings=np.zeros_like(MDP.endings), rewards=MDP.rewards + 2)


def test_every_estimator_finds_the_exact_value_with_masks():
    mdp = random_mdp(2, states=8, actions=4, mean_length=5, masked=0.3)
    behavior = mdp.uniform_policy()
    target = 0.7 * behavior + 0.3 * mdp.best_policy(GAMMA)
    report = report_on(logs_for(target, mdp=mdp, behavior=behavior, episodes=8000))
    assert near(report.logged, mdp.value(behavior, GAMMA), 0.07)
    assert mdp.value(target, GAMMA) - mdp.value(behavior, GAMMA) > 0.4
    assert all(near(each, mdp.value(target, GAMMA), 0.12) for each in report.estimates.values())
    assert report.lift.value == approx(report.headline.value - report.baseline.value)


def test_one_step_estimates_are_of_the_logged_states():
    logs = logs_for(BEST)
    report, states = report_on(logs), states_in(logs)
    assert report.one_step["logged"].value == approx(logs["reward"].to_numpy().mean())
    truth = (BEST * MDP.rewards).sum(axis=1)[states].mean()
    assert all(near(report.one_step[name], truth, 0.08) for name in ("dm", "ips", "snips", "dr"))


def test_fqe_is_exact_in_a_deterministic_problem_whose_behavior_policy_soon_falls():
    cliff = cliff_walk()
    cliff = replace(cliff, start=0.999 * np.eye(8)[0] + 0.001 / 8)
    behavior = np.tile([0.7, 0.1, 0.1, 0.1], (8, 1))
    best = cliff.best_policy(0.99)
    logs = logs_for(best, mdp=cliff, behavior=behavior, episodes=3000)
    report = report_on(logs, {"gamma": 0.99})
    assert report.estimates["dm"].value == approx(cliff.value(best, 0.99), rel=1e-3)


def test_fqe_converges_on_a_long_horizon():
    report = report_on(logs_for(BEST, mdp=ENDLESS, episodes=500, max_steps=40), {"gamma": 0.999})
    assert report.diagnostics.value_model_converged
    assert report.estimates["dm"].value == approx(ENDLESS.value(BEST, 0.999), rel=0.02)


def test_a_return_without_limit_is_reported_as_not_converged():
    stay_or_stop = FiniteMdp(
        transitions=np.ones((1, 2, 1)),
        rewards=np.ones((1, 2)),
        endings=np.array([[0.0, 1.0]]),
        mask=np.ones((1, 2), dtype=bool),
        start=np.ones(1),
    )
    logs = logs_for(np.array([[1.0, 0]]), mdp=stay_or_stop, behavior=np.full((1, 2), 0.5))
    report = report_on(logs, {"gamma": 1, "gate.allow_model_only": True})
    assert not report.diagnostics.value_model_converged
    assert {"not_converged", "out_of_range"} <= codes(report)
    assert "out of range" in report.caveats["dm"]


@pytest.mark.parametrize("horizon", [1, 3, 30])
def test_a_horizon_shorter_or_longer_than_the_cut(horizon):
    logs = logs_for(BETTER, mdp=ENDLESS, max_steps=6)
    report = report_on(logs, {"cpe.horizon": horizon})
    assert report.estimand.horizon == horizon
    assert (report.diagnostics.past_cuts > 0) == (horizon > 6)
    logged, truth = (ENDLESS.value(policy, GAMMA, horizon) for policy in (BEHAVIOR, BETTER))
    assert near(report.logged, logged, 0.04 * logged)
    assert near(report.estimates.pop("ips"), truth, 0.08 * truth)
    assert all(near(each, truth, 0.04 * truth) for each in report.estimates.values())


def test_undiscounted_logs_that_never_end_get_their_length_as_the_horizon():
    report = report_on(logs_for(BETTER, mdp=ENDLESS, max_steps=6), {"gamma": 1})
    assert report.estimand.horizon == 6
    assert near(report.headline, ENDLESS.value(BETTER, 1, 6), 0.35)


def test_a_cut_without_a_final_state_does_not_make_endings_look_common():
    mdp = replace(MDP, rewards=MDP.rewards + 5)
    report = report_on(logs_for(BETTER, mdp=mdp, episodes=20_000, max_steps=2))
    assert report.logged.value == approx(mdp.value(BEHAVIOR, GAMMA), rel=0.02)
    assert report.estimates["dm"].value == approx(mdp.value(BETTER, GAMMA), rel=0.02)
    assert report.diagnostics.past_cuts == approx(
        1 - mdp.value(BEHAVIOR, GAMMA, 2) / report.logged.value, abs=0.03
    )
    assert "value_past_cuts" in codes(report)


def test_the_behavior_policy_shows_no_lift_on_cut_off_logs():
    report = report_on(logs_for(BEHAVIOR, mdp=ENDLESS, max_steps=5))
    assert report.diagnostics.past_cuts > 0.5
    assert (report.lift.low, report.lift.value, report.lift.high) == (0, 0, 0)
    assert near(report.logged, ENDLESS.value(BEHAVIOR, GAMMA), 0.7)


def test_nor_does_a_policy_next_to_the_behavior_policy_which_has_a_model_of_its_own():
    almost = 0.998 * BEHAVIOR + 0.002 * BEST
    report = report_on(logs_for(almost, mdp=ENDLESS, max_steps=5))
    assert report.lift.value != 0
    assert abs(report.lift.value) < 0.01 * report.logged.value
    assert near(report.lift, ENDLESS.value(almost, GAMMA) - ENDLESS.value(BEHAVIOR, GAMMA), 0.6)


@pytest.mark.parametrize("end_only", [False, True])
def test_a_time_limit_that_the_state_does_not_show(end_only):
    logs = logs_for(BEST, mdp=ENDLESS, max_steps=8)
    last = logs["sequence_number"].to_numpy() == 7
    logs = with_column(logs, "terminal", last)
    truth = ENDLESS.value(BEST, GAMMA, 8)
    if end_only:
        logs = with_column(logs, "reward", logs["reward"].to_numpy() * last)
        truth -= ENDLESS.value(BEST, GAMMA, 7)
    report = report_on(logs)
    assert report.diagnostics.value_model_uses_step == end_only
    assert near(report.estimates["dm"], truth, 0.08 * truth)
    assert report.estimates["dm"].high - report.estimates["dm"].low < 0.1 * truth


@pytest.mark.parametrize("noise", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_no_model_scores_the_units_that_it_was_fitted_on(noise):
    logs = logs_for(BETTER, episodes=400)
    state = states_in(logs) + noise * np.random.default_rng(0).random(len(logs))
    logs = with_column(logs, "state_features", pa.StructArray.from_arrays([state], ["state"]))
    episodes, target, normalization = as_arrays(logs)
    episodes = replace(episodes, unit=np.arange(400, dtype=np.uint64) // 4)
    settings, mine = load_settings({"cpe.trees": 2}), episodes.episode_of_row < 4

    def predicted(reward):
        changed = replace(episodes, reward=reward)
        problem = build_problem(
            changed, np.ones(400, dtype=bool), [target], normalization, settings
        )
        (model,) = fit_value_models(problem, [(problem.targets[0].matrix, None)], settings)
        assert model.kind == ("trees" if noise else "table")
        return model.values().q

    before, after = predicted(episodes.reward), predicted(episodes.reward + 3 * mine)
    assert np.array_equal(before[mine], after[mine])
    assert not np.array_equal(before[~mine], after[~mine])


@pytest.mark.slow
def test_trees_value_a_skilled_cartpole_policy_from_a_random_behavior_policy():
    report = report_on(cartpole_logs(0, "better", far=True), {"gamma": 0.99})
    assert 90 < report.estimates["dm"].value <= 100  # it never falls, so the truth is 100
    # With no noise in the dynamics to hide them, the trees' errors must not pass for memory.
    assert (report.verdict, report.diagnostics.markov.history_steps) == ("ship", 0)


@pytest.mark.slow
def test_a_catalog_of_more_actions_than_trees():
    mdp = random_mdp(0, states=3, actions=150)
    mdp = replace(mdp, endings=np.ones((3, 150)))
    behavior = mdp.uniform_policy()
    target = 0.5 * behavior + 0.5 * (mdp.rewards > np.median(mdp.rewards, axis=1)[:, None]) / 75
    report = report_on(logs_for(target, mdp=mdp, behavior=behavior), {"cpe.trees": 2})
    assert report.diagnostics.value_model == "trees"
    assert report.verdict == "ship" and near(report.headline, mdp.value(target, 0), 0.08)


@pytest.mark.slow
def test_cut_rows_do_not_trap_the_model_in_a_loop():
    """With small cells, all the rows of some cell either stay in it or are cut off."""
    report = report_on(cartpole_logs(1, "equal", cut=35), {"gamma": 0.99})
    assert report.logged.value == approx(23.65, abs=1)  # by 300,000 simulated episodes
    assert report.verdict == "hold"


def scores_of(mdp, behavior, policies, episodes, gamma=GAMMA):
    logs = logs_for(behavior, mdp=mdp, behavior=behavior, episodes=episodes)
    arrays, _, normalization = as_arrays(logs)
    flat = [each[states_in(logs)].ravel() for each in policies]
    validation = np.arange(episodes) % 4 == 0
    return score_policies(arrays, validation, flat, normalization, load_settings({"gamma": gamma}))


def test_selection_by_weights():
    scores = scores_of(MDP, BEHAVIOR, [WORSE, BEHAVIOR, BETTER], 4000)
    assert choose(scores) == 2
    assert choose([scores[0], Score(None, None), scores[2]]) == 2
    assert choose([Score(None, None), scores[0]]) == 1  # the preferred one has no score
    assert scores[2].low < MDP.value(BETTER, GAMMA) < 2 * scores[2].value - scores[2].low + 0.1


def test_selection_where_no_logged_episode_follows_the_best_policy_far():
    cliff = cliff_walk()
    safe, best = np.tile([0.0, 0, 0, 1], (8, 1)), cliff.best_policy(0.99)
    scores = scores_of(
        cliff, cliff.uniform_policy(), [safe, best, cliff.uniform_policy()], 2000, 0.99
    )
    assert choose(scores) == 1
    assert scores[1].value == approx(cliff.value(best, 0.99), rel=0.01)


@pytest.mark.parametrize("skill", [0.73, 0.95], ids=["seldom falls", "never falls"])
@pytest.mark.slow
def test_selection_on_expert_logs_does_not_favor_a_policy_that_leaves_them(skill):
    arrays, expert, normalization = as_arrays(cartpole_under((skill, 0), (0.99, 0), 100, 0, 300))
    always_right = np.tile([0.0, 1.0], len(arrays.states))  # falls within ten steps
    validation = np.arange(len(arrays)) % 4 == 0
    policies = [expert, always_right]
    scores = score_policies(arrays, validation, policies, normalization, load_settings())
    assert scores[0].value == approx(100, rel=0.05)
    assert choose(scores) == 0
    assert scores[1].low < scores[0].low - 1


def test_a_gain_counts_only_if_the_second_estimate_confirms_it():
    worse, better = scores_of(MDP, BEHAVIOR, [WORSE, BETTER], 4000)
    low, high = worse.paired[0], better.paired[0]
    assert choose([replace(worse, confirmation=low), replace(better, confirmation=high)]) == 1
    assert choose([replace(worse, confirmation=high), replace(better, confirmation=low)]) == 0


def test_selection_keeps_the_first_without_evidence():
    barely = 0.999 * BETTER + 0.001 * np.roll(BEST, 1, axis=0)
    assert choose(scores_of(MDP, BEHAVIOR, [BETTER, BETTER, barely], 100)) == 0
    assert choose([Score(None, None)] * 3) == 0
