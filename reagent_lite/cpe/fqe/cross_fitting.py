"""FQE for several policies: cross-fitted by unit, and averaged over random partitions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.fqe.aggregation import Aggregation, choose_aggregation, partition
from reagent_lite.cpe.fqe.bellman import QFunction
from reagent_lite.cpe.fqe.predictions import Predictions, ValueModel
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.settings import Settings

_WARM_UP_PARTITIONS = 3
_TIME_EFFECT = 0.02  # the share of an outcome's variance from which the step is said to matter


def fit_value_models(
    problem: Problem,
    policies: Sequence[tuple[Any, ImportanceWeights | None]],
    settings: Settings,
    history: Floats | None = None,
) -> Sequence[ValueModel | None]:
    """A model for each policy, given as its matrix and weights. With one unit, all are None.

    `history` is [S, width]: features that the models see besides the state's own.
    """
    rng = np.random.default_rng(settings.seed)
    folds = problem.folds(settings.cpe.folds)
    if not folds:
        return [None] * len(policies)
    aggregation = choose_aggregation(problem, with_step=False, history=history)
    uses_step, horizon = _time_dependence(problem, aggregation, rng)
    if uses_step:
        aggregation = choose_aggregation(problem, with_step=True, history=history)

    matrices = [matrix for matrix, _ in policies]
    models = [Predictions(problem, weights, aggregation.kind, uses_step) for _, weights in policies]
    count = settings.cpe.trees if aggregation.randomized else 1
    for fold in folds:
        fitted = _q_functions(problem, matrices, aggregation, fold.fit_rows, horizon, count, rng)
        for index, function in fitted:
            models[index].add(function, fold, share=1 / count)
    return models


def _q_functions(
    problem: Problem,
    policies: Sequence[Any],
    aggregation: Aggregation,
    rows: Ints,
    horizon: int | None,
    count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[int, QFunction]]:
    """Each policy's index and Q-function, on each of `count` partitions that are fit on `rows`.

    Each partition splits where the earlier ones' values differ. The warm-up partitions start from
    logged returns, and are dropped: truncation lowers a return just as termination does, so their
    cells mix states that are about to fail with sound ones that come late.
    """
    next_state, step = problem.episodes.next_state[rows], problem.episodes.step[rows]
    discount = problem.discount[rows, None]
    warm_up = _WARM_UP_PARTITIONS if aggregation.randomized and discount.any() else 0
    future = _logged_future_returns(problem)[rows, None]
    next_values = np.zeros((len(rows), len(policies)))
    aggregation.reset()
    for number in range(-warm_up, count):
        targets = _split_targets(problem, rows, future)
        if number == 0:
            aggregation.learn_features(rows, targets, rng)
        cells = partition(problem, aggregation, rows, targets, rng)
        for index, policy in enumerate(policies):
            function = QFunction(problem, policy, cells, rows, horizon)
            if number >= 0:
                yield index, function
            if number + 1 < count:
                states = np.where(function.knows(next_state), next_state, rows)
                next_values[:, index] += function.expected_q(function.policy, states, step + 1)[
                    :, 0
                ]
        future = next_values * discount


def _logged_future_returns(problem: Problem) -> Floats:
    """[N]: the discounted reward that followed each row, for the next 64 steps at most."""
    rows = np.arange(problem.episodes.rows)
    last = (problem.episodes.offsets[1:] - 1)[problem.episodes.episode_of_row]
    discount = np.where(rows < last, problem.discount, 0.0)
    total = discount * np.roll(problem.signals[:, 0], -1)
    for span in 2 ** np.arange(6):  # each pass doubles the steps that are summed
        ahead = np.minimum(rows + span, last)
        total, discount = total + discount * total[ahead], discount * discount[ahead]
    return total


def _split_targets(problem: Problem, rows: Ints, future: Floats) -> Floats:
    """What a tree should tell apart: the rewards, termination, and the value of what follows."""
    future = _standardized(future)
    if future.shape[1] > 2:  # many policies' values are reduced to two principal components
        components = np.linalg.eigh(future.T @ future)[1][:, -2:]
        future = future @ components / np.sqrt(future.shape[1] / 2)
    signals = _standardized(problem.signals[rows])
    signals[:, 1:] /= 1 + len(problem.episodes.metrics)  # together they count less than the reward
    targets = np.hstack([signals, _standardized(problem.terminal[rows, None]) / 2, future])
    return targets[:, targets.any(axis=0)] if targets.any() else targets[:, :1]


def _standardized(columns: Floats) -> Floats:
    """A constant column becomes 0."""
    spread = columns.std(axis=0)
    varies = spread > 1e-9 * np.abs(columns).max(axis=0)
    scaled: Floats = (columns - columns.mean(axis=0)) / np.where(varies, spread, np.inf)
    return scaled


def _time_dependence(
    problem: Problem, aggregation: Aggregation, rng: np.random.Generator
) -> tuple[bool, int | None]:
    """Whether the model needs the step as a feature, and the horizon to solve for.

    States often leave out the step. If only a fixed time limit depends on it, the model can pool
    all the steps and solve a finite-horizon problem.
    """
    rows = np.flatnonzero(problem.in_horizon)
    step, weight = problem.episodes.step[rows], problem.row_weight[rows]
    if step.max() == 0:
        return False, problem.horizon
    targets = _split_targets(problem, rows, np.zeros((len(rows), 1)))
    cell = partition(problem, aggregation, rows, targets, rng)[problem.logged_action[rows]]
    reward, terminal = problem.signals[rows, 0], problem.terminal[rows]
    early = step + 1 != problem.time_limit
    if _depends_on_step(reward, cell, step, weight):
        return True, problem.horizon
    if _depends_on_step(terminal[early], cell[early], step[early], weight[early]):
        return True, problem.horizon
    if problem.time_limit and _depends_on_step(terminal, cell, step, weight):
        return False, min(problem.time_limit, problem.horizon or problem.time_limit)
    return False, problem.horizon


def _depends_on_step(outcome: Floats, cell: Ints, step: Ints, weight: Floats) -> bool:
    """Analysis of variance: does the step explain, beyond chance, some of what cells do not?"""
    if len(outcome) == 0 or np.ptp(outcome) == 0:
        return False
    weight = weight / weight.mean()
    cell_mean = np.bincount(cell, weight * outcome)[cell] / np.bincount(cell, weight)[cell]
    residual = weight * (outcome - cell_mean)
    step_weight = np.bincount(step, weight)
    explained = (np.bincount(step, residual) ** 2 / step_weight.clip(1e-300)).sum()
    # Five standard deviations above the mean of a chi-square with one degree of freedom a step.
    by_chance = residual.var() * (len(step_weight) + 5 * np.sqrt(2 * len(step_weight)))
    total = weight @ (outcome - np.average(outcome, weights=weight)) ** 2
    return bool(explained - by_chance > _TIME_EFFECT * total)
