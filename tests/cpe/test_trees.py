import numpy as np
import pytest

from benchmarks.cpe_accuracy import as_arrays
from reagent_lite.cpe.fqe import trees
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
