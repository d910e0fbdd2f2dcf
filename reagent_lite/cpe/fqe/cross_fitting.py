"""FQE for several policies: cross-fitted by unit, and averaged over random partitions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.console import stage
from reagent_lite.cpe.fqe.aggregation import Cells, Partition, Table, fit_partition, table_of
from reagent_lite.cpe.fqe.bellman import QFunction, is_known, policy_by_cell, thinned
from reagent_lite.cpe.fqe.learned_features import Network, fit_network, learned_features
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.fqe.predictions import (
    CellModel,
    Predictions,
    ValueModel,
    bootstrap_weights,
    cell_model,
)
from reagent_lite.cpe.fqe.trees import Trees
from reagent_lite.cpe.problem import Fold, Problem
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.settings import Settings

_WARM_UP_PARTITIONS = 3
_TIME_EFFECT = 0.02  # the share of an outcome's variance from which the step is said to matter


@dataclass(frozen=True)
class _Design:
    """What is decided once, for all folds."""

    pairs: Pairs
    table: Table | None
    """None if the pairs are too many, so that trees must group them."""
    horizon: int | None
    partitions: int
    next_policies: Sequence[Any]
    """Each policy as it acts in the next states."""

    @property
    def kind(self) -> str:
        return "table" if self.table else "trees"


class _Fit(NamedTuple):
    """One policy's Q-function on one partition."""

    network: Network | None
    partition: Partition
    cells: Cells
    policy_index: int
    function: QFunction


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
    matrices = [matrix for matrix, _ in policies]
    design = _choose_design(Pairs(problem, history), matrices, settings, rng)
    reach = [bootstrap_weights(problem, weights) for _, weights in policies]
    uses_step = design.pairs.step_scale is not None
    models = [
        Predictions(problem, design.kind, uses_step, problem.all_truncated > 0) for _ in policies
    ]
    description = "Value models" if history is None else "Value models with history"
    with stage(description, len(folds) * design.partitions * len(policies)) as advance:
        for fold in folds:
            for _, _, cells, index, function in _fits(design, matrices, fold.fit_rows, rng):
                model = cell_model(problem, function, cells, fold, reach[index])
                models[index].add(model, function.policy, cells, fold, 1 / design.partitions)
                advance()
    return models


class SampleModels:
    """Models that are fitted on all of a problem, to score other problems with the same targets."""

    def __init__(
        self,
        problem: Problem,
        policies: Sequence[tuple[Any, ImportanceWeights | None]],
        settings: Settings,
        history: Floats | None = None,
    ) -> None:
        """The arguments are those of `fit_value_models`."""
        rng = np.random.default_rng(settings.seed)
        fold, matrices = _whole_fold(problem), [matrix for matrix, _ in policies]
        design = _choose_design(Pairs(problem, history), matrices, settings, rng)
        self._kind, self._step_scale = design.kind, design.pairs.step_scale
        self._bootstraps = problem.all_truncated > 0
        self._partitions: list[tuple[Partition, list[CellModel]]] = []
        reach = [bootstrap_weights(problem, weights) for _, weights in policies]
        with stage("Value models for the stream", design.partitions * len(policies)) as advance:
            for fit in _fits(design, matrices, fold.fit_rows, rng):
                self._network = fit.network
                if fit.policy_index == 0:
                    self._partitions.append((fit.partition, []))
                model = cell_model(problem, fit.function, fit.cells, fold, reach[fit.policy_index])
                self._partitions[-1][1].append(model)
                advance()

    def predict(
        self, problem: Problem, policies: Sequence[Any], history: Floats | None
    ) -> Sequence[ValueModel]:
        """For the same policies, as matrices of this problem. It must have other units."""
        pairs, fold = Pairs(problem, history, self._step_scale), _whole_fold(problem)
        uses_step, share = self._step_scale is not None, 1 / len(self._partitions)
        found = [Predictions(problem, self._kind, uses_step, self._bootstraps) for _ in policies]
        learned = learned_features(self._network, pairs)
        for partition, models in self._partitions:
            cells = partition.cells(problem, partition.aggregation.groups(pairs, learned))
            for predictions, model, policy in zip(found, models, policies, strict=True):
                by_cell = policy_by_cell(policy, cells, len(model.density_ratio))
                predictions.add(model, by_cell, cells, fold, share)
        return found


def _whole_fold(problem: Problem) -> Fold:
    episodes, rows = np.arange(len(problem.scored)), np.arange(len(problem.rows))
    return Fold(episodes, rows, problem.rows, fit_rows=np.flatnonzero(problem.in_horizon))


def _choose_design(
    pairs: Pairs, policies: Sequence[Any], settings: Settings, rng: np.random.Generator
) -> _Design:
    table = table_of(pairs)
    uses_step, horizon = _time_dependence(pairs, table, rng)
    if uses_step:
        pairs = replace(pairs, step_scale=(pairs.step.mean(), pairs.step.std() or 1.0))
        table = table_of(pairs)
    if table:
        return _Design(pairs, table, horizon, 1, policies)
    return _Design(pairs, None, horizon, settings.cpe.trees, [thinned(each) for each in policies])


def _fits(
    design: _Design, policies: Sequence[Any], rows: Ints, rng: np.random.Generator
) -> Iterator[_Fit]:
    """Each policy's Q-function, on each of the design's partitions, all fitted on `rows`.

    Each partition splits where the earlier ones' values differ. The warm-up partitions start from
    logged returns, and are dropped: truncation lowers a return just as termination does, so their
    cells mix states that are about to fail with sound ones that come late.
    """
    pairs, problem = design.pairs, design.pairs.problem
    next_state, step = problem.episodes.next_state[rows], problem.episodes.step[rows]
    discount = problem.discount[rows, None]
    warm_up = _WARM_UP_PARTITIONS if design.table is None and discount.any() else 0
    future = _logged_future_returns(problem)[rows, None]
    next_values = np.zeros((len(rows), len(policies)))
    network, learned = None, learned_features(None, pairs)
    for number in range(-warm_up, design.partitions):
        targets = _split_targets(problem, rows, future)
        if number == 0 and design.table is None:
            network = fit_network(pairs, rows, targets, rng)
            learned = learned_features(network, pairs)
        aggregation = design.table or Trees(pairs, learned, rows, targets, rng)
        partition, cells = fit_partition(aggregation, pairs, learned, rows)
        for index, policy in enumerate(policies):
            function = QFunction(
                problem, policy, design.next_policies[index], cells, rows, design.horizon
            )
            if number >= 0:
                yield _Fit(network, partition, cells, index, function)
            if number + 1 < design.partitions:
                states = np.where(is_known(policy, next_state), next_state, rows)
                values = function.table.v(function.next_policy, states, step + 1)
                next_values[:, index] += values[:, 0]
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
    pairs: Pairs, table: Table | None, rng: np.random.Generator
) -> tuple[bool, int | None]:
    """Whether the model needs the step as a feature, and the horizon to solve for.

    States often leave out the step. If only a fixed time limit depends on it, the model can pool
    all the steps and solve a finite-horizon problem.
    """
    problem = pairs.problem
    rows = np.flatnonzero(problem.in_horizon)
    step, weight = problem.episodes.step[rows], problem.row_weight[rows]
    if step.max() == 0:
        return False, problem.horizon
    targets = _split_targets(problem, rows, np.zeros((len(rows), 1)))
    learned = learned_features(None, pairs)
    aggregation = table or Trees(pairs, learned, rows, targets, rng)
    cell = fit_partition(aggregation, pairs, learned, rows)[1][problem.logged_action[rows]]
    reward, terminal = problem.signals[rows, 0], problem.terminal[rows]
    early = step + 1 != problem.time_limit
    if _depends_on_step(reward, cell, step, weight):
        return True, problem.horizon
    if _depends_on_step(terminal[early], cell[early], step[early], weight[early]):
        return True, problem.horizon
    if problem.time_limit and _depends_on_step(terminal, cell, step, weight):
        return False, min(problem.time_limit, problem.horizon or problem.time_limit)
    return False, problem.horizon


def _depends_on_step(outcome: Floats, cell: Cells, step: Ints, weight: Floats) -> bool:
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
