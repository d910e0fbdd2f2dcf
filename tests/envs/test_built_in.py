import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from reagent_lite.envs import notification
from reagent_lite.pipeline.rollout import rollout
from tests.envs.bundles import linear_bundle, schema

NOTIFICATION, JOIN_ORDER = "reagent_lite/Notification-v0", "reagent_lite/JoinOrder-v0"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [NOTIFICATION, JOIN_ORDER])
def test_it_passes_the_checker_and_stays_in_its_spaces(name):
    env = gymnasium.make(name).unwrapped
    check_env(env)
    env.reset(seed=0)
    for _ in range(500):
        observation, _, ended, _, _ = env.step(env.action_space.sample())
        assert observation in env.observation_space
        if ended:
            env.reset()


def test_no_fixed_or_greedy_policy_comes_near_the_optimum():
    uniform = notification.fixed_value(0.5)
    assert notification.fixed_value(0) == 0
    assert notification.fixed_value(1) < 0.8 * uniform
    assert notification.optimum() > 2.5 * uniform
    # With no future to lose, sending is always best.
    assert notification.optimum(gamma=0) == pytest.approx(notification.fixed_value(1, gamma=0))


@pytest.mark.slow
def test_dynamic_programming_agrees_with_the_simulator(tmp_path):
    inputs = schema(["relevance", "fatigue"], actions=["drop", "send"])
    choosy = linear_bundle(tmp_path / "a", inputs, [[0, 1], [0, -0.3]], [0, -0.35], epsilon=0.05)
    exact = notification.bundle_value(choosy)
    # A return has a standard deviation of about 4, so the mean of 4,000 has one of 0.065.
    assert rollout(choosy, NOTIFICATION, 4000).discounted.value == pytest.approx(exact, abs=0.2)
    assert 0.9 * notification.optimum() < exact < notification.optimum()
    uniform = linear_bundle(tmp_path / "b", inputs, np.zeros((2, 2)), epsilon=1.0)
    assert notification.bundle_value(uniform) == pytest.approx(notification.fixed_value(0.5))


def test_a_join_return_is_the_log_of_the_plans_cost():
    env, sizes = gymnasium.make(JOIN_ORDER).unwrapped, []
    for seed in range(150):
        observation, info = env.reset(seed=seed)
        sizes.append(len(info["possible_actions"]))
        scan = cost = 10 ** observation["log_cost"][0]
        total, ended = 0.0, False
        while not ended:
            tables = observation["tables"]
            assert info["action_mask"].sum() == tables * (tables - 1) / 2
            pair = info["possible_actions"][-1]
            cost += sum(10 ** pair[f"log_rows_{side}"] for side in ("smaller", "larger", "result"))
            observation, reward, ended, _, info = env.step(len(info["possible_actions"]) - 1)
            total += reward
        assert total == pytest.approx(-np.log10(cost / scan))
    assert min(sizes) == 3
    assert np.median(sizes) < 30 < 100 < max(sizes)


def test_joining_for_the_smallest_result_beats_chance(tmp_path):
    inputs = schema(["tables"], "parametric", action_features=["log_rows_result"])
    smallest = linear_bundle(tmp_path, inputs, [[0]], [-1], epsilon=1.0)
    uniform = rollout(smallest, JOIN_ORDER, 200).mean_return
    assert rollout(smallest, JOIN_ORDER, 200, greedy=True).mean_return > uniform + 2
