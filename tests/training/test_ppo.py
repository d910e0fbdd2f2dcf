"""PPO's arithmetic by hand; it learns each kind of action, and serves true probabilities."""

import numpy as np
import pytest
import torch

import reagent_lite as rl
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.training import losses
from reagent_lite.training.algorithms.ppo import with_advantages
from reagent_lite.training.run import Run
from reagent_lite.training.transitions import TransitionTable
from tests.training import environments
from tests.training.encoders import regularized

SHORT = {
    "algorithm": "ppo",
    "gamma": 0.9,
    "training": {"steps": 240, "batch_size": 64, "learning_rate": 0.005},
    "ppo": {"rollout_steps": 32, "epochs": 4},
    "online": {"warm_up_steps": 300, "tests": 2, "test_episodes": 4, "report_steps": 300},
    "cpe.trees": 4,
}


def test_gae_is_the_backward_recursion():
    rng = np.random.default_rng(0)
    errors, decay = rng.normal(size=37), 0.9 * (rng.random(37) < 0.9)
    expected, following = np.zeros(37), 0.0
    for step in reversed(range(37)):
        expected[step] = following = errors[step] + decay[step] * following
    found = losses.generalized_advantage(torch.tensor(errors), torch.tensor(decay))
    np.testing.assert_allclose(found, expected)


def test_a_time_out_bootstraps_and_neither_it_nor_an_ending_sees_the_next_episode():
    # Rows 0 and 1 time out in state 5. Rows 2 and 3 end. Row 4 is cut by the rollout, in state 6.
    start, end = torch.arange(5), torch.tensor([1, 5, 3, 3, 6])
    discount = torch.tensor([0.5, 0.5, 0.5, 0.0, 0.5])
    reward, values = torch.ones(5), torch.tensor([0.0, 0, 0, 0, 0, 8, 100])
    table = TransitionTable(None, None, start, end, reward, discount)
    one_step = torch.stack([reward + discount * values[end], values[start], torch.zeros(5)], dim=1)
    returns, advantage, _ = with_advantages(one_step, table, gae_lambda=1).unbind(1)
    assert returns.tolist() == [1 + 0.5 * 5, 1 + 0.5 * 8, 1.5, 1, 51]
    assert (advantage.mean(), advantage.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)


def test_the_clipped_loss_stops_rewarding_a_move_but_never_stops_punishing_one():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log()
    loss = losses.clipped_surrogate_loss(log_ratio, torch.tensor([2.0, -2, 2, -2, 2]), 0.2)
    assert loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6, -2.2])


@pytest.fixture(scope="module")
def corridor_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ppo") / "run"
    return folder, rl.train_online(environments.CORRIDOR, folder, settings=SHORT)


@pytest.mark.slow
def test_it_learns_within_masks(corridor_run):
    folder, report = corridor_run
    assert report.training.curves["ppo"]["served_return"][-1] == (240, -4)
    assert report.logged.value == pytest.approx(-3.439, abs=0.15)
    assert Run(folder).plan.format_version == 2 and Bundle(folder).manifest.format_version == 1


@pytest.mark.slow
def test_the_bundle_samples_the_softmax_whose_probabilities_it_logs(tmp_path):
    brief = SHORT | {"training.steps": 8}
    rl.train_online(environments.CORRIDOR, tmp_path, settings=brief)
    policy, request = rl.Policy(tmp_path), {"possible_actions": ["0", "2"]}
    answer = policy.act({"0": 0}, **request)
    logits = np.exp(answer["q_values"])
    assert answer["probabilities"] == pytest.approx(logits / logits.sum())
    chance = answer["probabilities"][1]
    assert 0.5 < chance < 0.98  # so that the next check can tell it from uniform and from greedy
    logs = rl.collect(environments.CORRIDOR, 6000, policy=tmp_path)
    first = logs[logs["sequence_number"] == 0]
    right = first[first["action"] == "2"]
    assert right["action_probability"].to_numpy() == pytest.approx(chance)
    assert len(right) / len(first) == pytest.approx(chance, abs=4 * (0.25 / len(first)) ** 0.5)


@pytest.mark.slow
def test_it_learns_parametric_actions_with_a_custom_encoder(tmp_path):
    rl.train_online(environments.NEAREST, tmp_path, settings=SHORT, encoder=regularized)
    # A uniform choice gets about -0.67, and the best about -0.27.
    assert rl.rollout(tmp_path, environments.NEAREST, 300).mean_return > -0.4


@pytest.mark.slow
def test_it_learns_continuous_actions_in_the_environments_units(tmp_path):
    rl.train_online(environments.AIM, tmp_path, settings=SHORT | {"training.steps": 800})
    policy = rl.Policy(tmp_path)
    for target in (-0.6, 0.6):
        answers = [policy.act({"0": target})["action"]["0"] for _ in range(50)]
        assert np.mean(answers) == pytest.approx(10 + 5 * target, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "at_least"),
    [(environments.CORRIDOR, -4.5), (environments.NEAREST, -0.4), (environments.AIM, -0.1)],
)
def test_it_starts_from_the_policy_of_an_offline_run(env, at_least, tmp_path):
    quick = {"gamma": 0.9, "training.steps": 400, "training.n_step": 1, "cpe.trees": 4}
    rl.train_offline(rl.collect(env, 3000), tmp_path / "offline", settings=quick)
    settings = SHORT | {
        "training.steps": 2,
        "online.test_episodes": 100,
        "online.epsilon_start": 0.02,
    }
    report = rl.train_online(env, settings=settings, init=tmp_path / "offline")
    [start] = [
        curve[0] for name, curve in report.training.curves["ppo"].items() if curve[0][0] == 0
    ]
    assert start[1] > at_least
    assert report.baseline.name == Bundle(tmp_path / "offline").manifest.model_version


@pytest.mark.slow
def test_only_ppo_continues_a_ppo_run(corridor_run):
    folder, _ = corridor_run
    brief = SHORT | {"algorithm": "auto", "training.steps": 2}
    report = rl.train_online(environments.CORRIDOR, settings=brief, init=folder)
    assert report.training.curves["ppo"]["served_return"][0] == (0, -4)
    with pytest.raises(rl.InputError, match="algorithm is ppo, not dqn"):
        rl.train_online(environments.CORRIDOR, settings={"algorithm": "dqn"}, init=folder)
    with pytest.raises(rl.InputError, match="trained by PPO"):
        rl.train_offline(rl.collect(environments.CORRIDOR, 500), init=folder)


def test_what_ppo_cannot_do_is_refused():
    with pytest.raises(rl.InputError, match="needs `train --online`"):
        rl.train_offline(rl.collect("CartPole-v1", 500), settings={"algorithm": "ppo"})
    for key, value in {"network.head": "c51", "training.n_step": 3}.items():
        with pytest.raises(rl.InputError, match=f"{key} does not apply to PPO"):
            rl.train_online("CartPole-v1", settings={"algorithm": "ppo", key: value})
