from itertools import product

import numpy as np
import pytest

from reagent_lite.data.dataset import Dataset
from reagent_lite.envs.finite import FiniteMdp, cliff_walk, random_mdp
from reagent_lite.timeline import open_transitions
from tests.envs.bundles import linear_bundle, schema


def test_values_worked_by_hand():
    # Stay for 1 and go on, or leave with 3.
    mdp = FiniteMdp(
        transitions=np.ones((1, 2, 1)),
        rewards=np.array([[1.0, 3.0]]),
        endings=np.array([[0.0, 1.0]]),
        mask=np.ones((1, 2), bool),
        start=np.ones(1),
    )
    assert mdp.value(mdp.uniform_policy(), 1.0) == pytest.approx(4)
    assert mdp.value(mdp.uniform_policy(), 1.0, horizon=2) == pytest.approx(3)
    assert mdp.optimum(0.5) == pytest.approx(3)
    assert mdp.optimum(0.9) == pytest.approx(10)
    assert mdp.optimum(0.9, horizon=2) == pytest.approx(1 + 0.9 * 3)
    assert mdp.best_policy(0.9, epsilon=0.2) == pytest.approx(np.array([[0.9, 0.1]]))


@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_the_optimum_is_that_of_the_best_possible_policy(gamma):
    mdp = random_mdp(1, states=5, actions=3, masked=0.3)
    everything = product(*(np.flatnonzero(possible) for possible in mdp.mask))
    best = max(mdp.value(np.eye(3)[list(actions)], gamma) for actions in everything)
    assert mdp.optimum(gamma) == pytest.approx(best)
    assert mdp.optimum(gamma, horizon=500) == pytest.approx(best)


def test_logs_follow_the_policy_and_the_dynamics():
    mdp = random_mdp(0, masked=0.3)
    policy = mdp.best_policy(0.9, epsilon=0.5)
    logs = mdp.logs(policy, episodes=20_000, max_steps=6).to_pandas()
    returns = (logs.reward * 0.9**logs.sequence_number).groupby(logs.mdp_id).sum()
    assert returns.mean() == pytest.approx(mdp.value(policy, 0.9, horizon=6), abs=4 * returns.sem())
    # Inverse propensities count the possible actions, if they are the true ones.
    assert (1 / logs.action_probability).mean() == pytest.approx(
        logs.possible_actions.map(len).mean(), rel=0.02
    )
    for row in logs.head(200).itertuples():
        assert row.possible_actions[row.action_index] == row.action
        assert row.action_probabilities[row.action_index] == row.action_probability


@pytest.mark.parametrize("parametric", [False, True])
def test_logs_go_through_the_timeline_with_their_final_states(parametric):
    mdp = random_mdp(0, masked=0.3)
    logs = mdp.logs(mdp.uniform_policy(), rows=777, max_steps=5, parametric=parametric)
    with open_transitions(logs) as transitions:
        dataset = Dataset(transitions)
        table = dataset.read(np.ones(len(dataset), bool))
    assert dataset.manifest.table.action_kind == ("parametric" if parametric else "discrete")
    assert len(table) == 777
    cut = table.filter(table["truncated"])
    assert len(cut) > 50
    assert cut["next_state_features"].null_count == cut["possible_next_actions"].null_count == 0


def test_uncorrected_three_step_returns_turn_away_from_the_cliff_walks_prize():
    mdp, gamma = cliff_walk(), 0.99
    onward = gamma * (1 - mdp.endings)[:, :, None] * mdp.transitions
    q_values = np.zeros(mdp.mask.shape)
    for _ in range(100):
        q_values = mdp.rewards + onward @ q_values.max(axis=1)
        for _ in range(2):
            q_values = mdp.rewards + onward @ q_values.mean(axis=1)
    behavior, optimum = mdp.value(mdp.uniform_policy(), gamma), mdp.optimum(gamma)
    assert optimum == pytest.approx(np.mean(10 * gamma ** np.arange(8)))
    assert mdp.value(np.eye(4)[q_values.argmax(axis=1)], gamma) - behavior < 0.5 * (
        optimum - behavior
    )


def test_a_bundles_probabilities_in_each_state(tmp_path):
    mdp = random_mdp(0, states=6, actions=3, masked=0.4)
    # Both prefer the highest action in states above 2, and the lowest in the others.
    weights, bias = np.array([[0, 1, 2]]), np.array([0, -2.5, -5])
    discrete = linear_bundle(tmp_path / "d", schema(["state"], actions="012"), weights, bias)
    inputs = schema(["state"], "parametric", action_features=["id"])
    parametric = linear_bundle(tmp_path / "p", inputs, [[1]], [-2.5])
    best = [np.flatnonzero(row)[-1 if state > 2 else 0] for state, row in enumerate(mdp.mask)]
    assert (mdp.policy_of(discrete) == np.eye(3)[best]).all()
    assert (mdp.policy_of(parametric) == np.eye(3)[best]).all()
