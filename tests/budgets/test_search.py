"""The search for multipliers, and the model of a policy's states that it rests on."""

import numpy as np
import pyarrow as pa
import pytest

from reagent_lite.budgets import multipliers
from reagent_lite.budgets.occupancy import Occupancy
from reagent_lite.budgets.policies import Prediction
from reagent_lite.bundle.exploration import Exploration, probabilities
from reagent_lite.cpe.problem import build_problem
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.envs.finite import FiniteMdp
from reagent_lite.normalization import fit_normalization
from reagent_lite.settings import load_settings
from reagent_lite.timeline import open_transitions


def test_near_ties_share_the_greedy_choice_and_keep_their_exploration():
    scores = np.array([1.0, 1 - 0.01 * np.log(3), 0.0, -np.inf])
    served = probabilities(scores, np.array([0, 4]), Exploration(epsilon=0.2, tie_temperature=0.01))
    assert served == pytest.approx([0.65, 0.25, 0.05, 0.05])


@pytest.mark.parametrize(
    ("aims", "expected"),
    [([0.5, 0.5], [np.log(2) / 1.5] * 2), ([0.25, 0.9], [np.log(4), 0]), ([1.5, 1.5], [0, 0])],
)
def test_only_limits_that_bind_get_a_multiplier(aims, expected):
    def means(prices):
        return np.exp(-np.array([[1, 0.5], [0.5, 1]]) @ prices)

    found = multipliers.solve(means, np.array(aims), np.ones(2), np.zeros(2), np.full(2, 1e-5))
    assert found == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(10))
def test_limits_that_need_several_actions_to_tie_are_met(seed):
    """Four actions in one state. All but the first earn, and each has a metric of its own."""
    rng = np.random.default_rng(seed)
    rewards, shares = np.append(0, rng.uniform(0.5, 3, 3)), rng.uniform(0.05, 0.3, 3)
    metrics, soft = np.eye(4)[:, 1:], Exploration(epsilon=0.02, tie_temperature=0.02)

    def means(prices):
        return probabilities(rewards - metrics @ prices, np.array([0, 4]), soft) @ metrics

    found = multipliers.solve(means, shares, np.ones(3), np.zeros(3), np.full(3, 1e-3))
    assert means(found) == pytest.approx(shares, abs=0.002)


def test_a_limit_out_of_reach_gets_no_larger_multiplier_than_is_of_use():
    found = multipliers.solve_one(lambda m: 1 + np.exp(-m), np.zeros(1), 0, aim=0.5, usual=1.0)
    assert found == pytest.approx(np.log(100), rel=0.01)


def test_the_means_are_those_of_the_policys_own_states():
    """Action 1 leads to a state that costs 1, and 0 back to a free one. A tenth of steps end."""
    mdp = FiniteMdp(
        transitions=np.eye(2)[[[0, 1], [0, 1]]],
        rewards=np.array([[0.0, 0], [1, 1]]),
        endings=np.full((2, 2), 0.1),
        mask=np.ones((2, 2), dtype=bool),
        start=np.array([1.0, 0]),
    )
    logs = mdp.logs(mdp.uniform_policy(), episodes=3000)
    metrics = pa.StructArray.from_arrays([logs["reward"].combine_chunks()], ["spend"])
    settings = load_settings({"gamma": 0.5})
    with open_transitions(logs.append_column("metrics", metrics), settings) as transitions:
        dataset = Dataset(transitions)
        everything = np.ones(len(dataset), dtype=bool)
        normalization = fit_normalization(dataset, everything, settings)
        episodes = to_episodes(dataset.read(everything), normalization.inputs)

    def problem_of(policy):
        return build_problem(episodes, everything, [policy], normalization, settings)

    nothing = np.zeros((len(episodes.states), 1))
    always = Prediction(1.0 * episodes.choices.candidates, nothing, nothing[:, 0])
    rng = np.random.default_rng(0)
    model = Occupancy(problem_of, always, nothing[: episodes.rows], nothing, 1, rng)
    forecast = model.forecast(always)
    # Every decision but the first costs 1, in the logs only half of those.
    assert forecast.discounted_means == pytest.approx([0.5 * 0.9], abs=0.01)
    assert forecast.plain_means == pytest.approx([0.9], abs=0.01)
    assert forecast.means == pytest.approx([0.9], abs=0.01)
