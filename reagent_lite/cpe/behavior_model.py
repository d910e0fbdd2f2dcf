"""The behavior model, which estimates propensities where the logs give none.

A flexible model is too noisy on small logs, and a simple one is biased on large logs. So this is a
mixture of several, with the weights that make held-out actions most likely (stacking).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

from reagent_lite.arrays import Floats, Ints, take_groups
from reagent_lite.cpe.problem import Problem

_MAX_PAIRS = 200_000
_MAX_VALUES = 6_000_000  # of their features, which scikit-learn copies as float64
_MIN_ROWS = 30
_MIN_SCORE = 1e-3  # so that no estimate makes a logged action look impossible
_MAX_INTERACTIONS = 20_000
_NEGLIGIBLE_WEIGHT = 0.02

Scorer = Callable[[Problem, Ints], Floats]
"""For some rows, a score of each of their candidates that is proportional to its probability."""


@dataclass(frozen=True)
class BehaviorModel:
    scorers: list[Scorer]
    weights: Floats

    def predict(self, problem: Problem, rows: Ints) -> Floats:
        """The probability of each row's logged action."""
        each = [_of_logged_action(scorer, problem, rows) for scorer in self.scorers]
        return self.weights @ np.array(each)


def fit_behavior_model(problem: Problem, rows: Ints, seed: int) -> BehaviorModel:
    counts = problem.candidate_count
    rows = np.random.default_rng(seed).permutation(rows[counts[rows] > 1])
    rows = rows[np.cumsum(counts[rows]) <= _most_pairs(problem)]
    if len(rows) < _MIN_ROWS:
        return BehaviorModel([_uniform], np.ones(1))
    tree = DecisionTreeClassifier(
        max_leaf_nodes=16, min_samples_leaf=40, min_impurity_decrease=2e-3, random_state=seed
    )
    boosted = HistGradientBoostingClassifier(
        max_iter=60, learning_rate=0.2, max_leaf_nodes=16, early_stopping=False, random_state=seed
    )
    learners: list[Callable[[Problem, Ints], Scorer]] = [
        partial(_fit_logit, uses_state=False),
        partial(_fit_logit, uses_state=True),
        partial(_fit_classifier, tree),
        partial(_fit_classifier, boosted),
    ]
    halves = np.array_split(rows, 2)
    held_out = np.array([
        np.concatenate([
            _of_logged_action(fit(problem, first), problem, second)
            for first, second in (halves[::-1], halves)
        ])
        for fit in learners
    ])  # fmt: skip
    weights = _mixture_weights(held_out, problem.row_weight[rows])
    used = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT)
    scorers = [learners[index](problem, rows) for index in used]
    return BehaviorModel(scorers, weights[used] / weights[used].sum())


def _most_pairs(problem: Problem) -> int:
    return min(_MAX_PAIRS, _MAX_VALUES // problem.features.shape[1])


def _mixture_weights(likelihoods: Floats, row_weight: Floats) -> Floats:
    """The maximum-likelihood weights of [models, rows] probabilities, by EM."""
    weights = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(300):
        weights *= likelihoods @ (row_weight / (weights @ likelihoods)) / row_weight.sum()
    return weights


def _of_logged_action(scorer: Scorer, problem: Problem, rows: Ints) -> Floats:
    offsets, counts, found = problem.choices.offsets, problem.candidate_count, []
    for batch in np.array_split(rows, 1 + counts[rows].sum() // _most_pairs(problem)):
        starts = take_groups(offsets, batch)[1][:-1]
        scores = scorer(problem, batch) + (2 * _MIN_SCORE / counts[batch]).repeat(counts[batch])
        logged = starts + problem.logged_action[batch] - offsets[batch]
        found.append(scores[logged] / np.add.reduceat(scores, starts))
    return np.concatenate(found)


def _uniform(problem: Problem, rows: Ints) -> Floats:
    return np.ones(problem.candidate_count[rows].sum())


def _fit_classifier(template: Any, problem: Problem, rows: Ints) -> Scorer:
    """A classifier of whether a candidate is the one that was taken."""
    candidates, _ = take_groups(problem.choices.offsets, rows)
    row = problem.candidate_state[candidates]
    taken = problem.logged_action[row] == candidates
    model = clone(template).fit(_inputs(problem, candidates), taken, problem.fit_weight(row))

    def scorer(problem: Problem, rows: Ints) -> Floats:
        candidates, _ = take_groups(problem.choices.offsets, rows)
        return np.asarray(model.predict_proba(_inputs(problem, candidates))[:, 1])

    return scorer


def _inputs(problem: Problem, candidates: Ints) -> NDArray[Any]:
    """The state, the candidate, and the number of candidates that it competes with."""
    state = problem.candidate_state[candidates]
    action = problem.choices.candidates[candidates]
    return np.column_stack([problem.features[state], action, problem.candidate_count[state]])


def _fit_logit(problem: Problem, rows: Ints, uses_state: bool) -> Scorer:
    """A conditional logit: a softmax over the candidates, of scores that are linear in the state.

    scikit-learn has no model in which each row has its own candidates.
    """
    states, actions, starts = _logit_inputs(problem, rows)
    if not uses_state or states.shape[1] * actions.shape[1] > _MAX_INTERACTIONS:
        states = states[:, :1]
    offsets, counts = problem.choices.offsets, problem.candidate_count[rows]
    logged, weight = starts + problem.logged_action[rows] - offsets[rows], problem.row_weight[rows]
    shape = actions.shape[1], states.shape[1]

    def loss(flat: Floats) -> tuple[float, Floats]:
        probability = _softmax(states, actions, starts, flat.reshape(shape))
        error = probability * weight.repeat(counts)
        error[logged] -= weight
        gradient = actions.T @ (error[:, None] * states)
        likelihood = weight @ np.log(probability[logged] + 1e-300)
        return float(flat @ flat / 2 - likelihood), flat + gradient.ravel()

    start = np.zeros(shape[0] * shape[1])
    fitted = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 40})
    coefficients = fitted.x.reshape(shape)

    def scorer(problem: Problem, rows: Ints) -> Floats:
        states, actions, starts = _logit_inputs(problem, rows)
        return _softmax(states[:, : shape[1]], actions, starts, coefficients)

    return scorer


def _logit_inputs(problem: Problem, rows: Ints) -> tuple[Floats, Any, Ints]:
    """For each candidate, its state after a 1, and its features or its one-hot action."""
    candidates, offsets = take_groups(problem.choices.offsets, rows)
    states = problem.features[problem.candidate_state[candidates]]
    actions = problem.choices.candidates[candidates]
    if problem.named_actions:
        shape = len(actions), len(problem.episodes.schema.actions)
        actions = csr_array((np.ones(len(actions)), actions, np.arange(len(actions) + 1)), shape)
    return np.column_stack([np.ones(len(states)), states]), actions, offsets[:-1]


def _softmax(states: Floats, actions: Any, starts: Ints, coefficients: Floats) -> Floats:
    logits = np.einsum("ij,ij->i", actions @ coefficients, states)
    counts = np.diff(starts, append=len(logits))
    scores = np.exp(logits - np.maximum.reduceat(logits, starts).repeat(counts))
    probabilities: Floats = scores / np.add.reduceat(scores, starts).repeat(counts)
    return probabilities
