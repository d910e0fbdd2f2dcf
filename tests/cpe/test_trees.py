import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks.cpe_accuracy import as_arrays
from reagent_lite.cpe.fqe import bellman, trees
from reagent_lite.cpe.fqe.learned_features import learned_features
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.problem import build_problem
from reagent_lite.envs.finite import random_mdp
from reagent_lite.settings import load_settings
from tests.cpe.cases import logs_for


@pytest.mark.parametrize("masked", [0.1, 0.7])
def test_a_leaf_depends_on_the_pair_alone_however_the_work_is_divided(masked, monkeypatch):
    mdp = random_mdp(1, states=12, actions=6, masked=masked)
    uniform = mdp.uniform_policy()
    episodes, target, normalization = as_arrays(
        logs_for(uniform, mdp=mdp, behavior=uniform, episodes=300)
    )
    problem = build_problem(
        episodes, np.ones(300, dtype=bool), [target], normalization, load_settings()
    )
    inputs, rows = Pairs(problem), np.arange(episodes.rows)
    learned = learned_features(None, inputs)

    def leaves():
        grown = trees.Trees(inputs, learned, rows, problem.signals, np.random.default_rng(0))
        return grown.groups(inputs, learned)

    whole = leaves()
    pairs = np.column_stack([episodes.states[problem.candidate_state], problem.choices.candidates])
    distinct = len(np.unique(pairs, axis=0))
    assert len(np.unique(np.column_stack([pairs, whole]), axis=0)) == distinct
    assert len(np.unique(whole)) > distinct / 2
    monkeypatch.setattr(trees, "_VALUES_AT_ONCE", 100)
    assert np.array_equal(leaves(), whole)


def test_a_thinned_policy_keeps_each_total_and_each_mean_probability(monkeypatch):
    monkeypatch.setattr(bellman, "_ENTRIES_AT_ONCE", 50_000)
    states, probabilities = 20_000, np.array([0.001, 0.8, 0.04, 0.009, 0.03, 0.1, 0.02])
    offsets = 7 * np.arange(states + 1)
    policy = csr_array((np.tile(probabilities, states), np.arange(7 * states), offsets))
    thinned = bellman.thinned(policy)
    assert thinned.nnz <= 5 * states and policy.nnz == 7 * states
    by_action = thinned.sum(axis=0).reshape(states, 7)
    assert by_action.sum(axis=1) == pytest.approx(1)
    assert (by_action[:, 1] == 0.8).all()
    assert by_action.mean(axis=0) == pytest.approx(probabilities, abs=6e-4)
