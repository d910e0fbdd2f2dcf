"""What a value model gives the estimators, and how FQE's partitions are averaged into that."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.fqe.aggregation import Cells
from reagent_lite.cpe.fqe.bellman import QFunction, QTable, is_known
from reagent_lite.cpe.problem import Fold, Problem
from reagent_lite.cpe.samples import Bootstrap, Values
from reagent_lite.cpe.weights import ImportanceWeights


class ValueModel(Protocol):
    """Out-of-fold predictions for one policy, on the scored rows of a problem."""

    kind: str
    """`table` or `trees`."""
    uses_step: bool
    converged: bool

    def values(self, signal: int = 0) -> Values:
        """The values of the reward (signal 0) or of a metric."""

    def immediate_values(self) -> Values:
        """The same for the immediate reward alone, with density ratios in the logged states."""


@dataclass(frozen=True)
class CellModel:
    """One policy on one partition: all that is needed to score a row, given its cell.

    A density ratio is the policy's visits to a cell over the logged visits to it. Each is [cells].
    """

    table: QTable
    converged: bool
    immediate_ratio: Floats
    """The policy's visits are those of its next action in the logged states."""
    density_ratio: Floats
    """They are its discounted visits from the first states."""
    bootstrap_ratio: Floats
    """They are those after truncation."""
    state_ratio: Floats
    """`density_ratio` over `immediate_ratio`. The actions cancel, which leaves the states' ratio.

    The logged propensities can then supply the action's ratio exactly, even if the behavior policy
    saw more than the features.
    """
    value_before: Floats
    value_after: Floats
    """[signals]: the mean return, split where the logs would have been truncated."""


def cell_model(
    problem: Problem, function: QFunction, cells: Cells, fold: Fold, bootstrap_weight: Floats
) -> CellModel:
    """The Q-function with its density ratios, for episodes that start as the fold's do."""
    weight, fit_weight = problem.row_weight[fold.rows], problem.row_weight[fold.fit_rows]
    # The fitted rows are more than the fold's, and independent of them.
    logged_visits = function.cell_weight * weight.sum() / function.cell_weight.sum()
    first = fold.rows[problem.episodes.step[fold.rows] == 0]
    start = _visits_from(function.policy, first, problem.row_weight[first])
    from_start = function.visits(start, step=0)
    in_logged_states = _visits_from(function.policy, fold.fit_rows, fit_weight)
    in_logged_states = np.maximum(in_logged_states, fit_weight.min())  # at least one row's worth

    before, after_truncation = from_start, np.zeros_like(start)
    if problem.truncated.any():
        logged, in_the_end = problem.still_logged, problem.still_logged[-1]
        before = in_the_end * from_start + function.weighted_visits(start, logged - in_the_end)
        after_truncation = _visits_after_truncation(
            problem, function, cells, fold, bootstrap_weight
        )
    episodes = len(fold.episode_index)
    return CellModel(
        table=function.table,
        converged=function.converged,
        immediate_ratio=_visits_from(function.policy, fold.rows, weight) / logged_visits,
        density_ratio=from_start / logged_visits,
        bootstrap_ratio=after_truncation / logged_visits,
        state_ratio=from_start / in_logged_states * fit_weight.sum() / weight.sum(),
        value_before=before @ function.table.reward / episodes,
        value_after=(from_start - before) @ function.table.reward / episodes,
    )


def bootstrap_weights(problem: Problem, weights: ImportanceWeights | None) -> Floats:
    """[E]: how often the policy would reach each truncated episode's end, discounted."""
    layout = problem.trajectories
    weight = weights.normalized[layout.last] * len(layout) if weights else layout.sample_weight
    discount = (layout.cumulative_discount * layout.discount)[layout.last]
    return np.where(problem.truncated, weight * discount, 0.0)


def _visits_from(matrix: Any, index: Ints | Cells, weight: Floats) -> Floats:
    """[cells]: the sum of these rows of a sparse matrix, each with its weight."""
    if 4 * len(index) > matrix.shape[0]:  # then slicing costs more than the other rows
        return np.asarray(np.bincount(index, weight, matrix.shape[0]) @ matrix)
    return np.asarray(weight @ matrix[index])


def _truncated_ends(problem: Problem, fold: Fold) -> tuple[Ints, Ints]:
    """The fold's truncated episodes, as indexes into the scored ones, and their last rows."""
    episodes = fold.episode_index[problem.truncated[fold.episode_index]]
    return episodes, problem.rows[problem.trajectories.last[episodes]]


def _visits_after_truncation(
    problem: Problem, function: QFunction, cells: Cells, fold: Fold, bootstrap_weight: Floats
) -> Floats:
    episodes, last = _truncated_ends(problem, fold)
    weight, final_state = bootstrap_weight[episodes], problem.episodes.next_state[last]
    known = is_known(function.policy, final_state)
    # Without a final state, an episode goes on as the other rows of its last cell did.
    cell = cells[problem.logged_action[last[~known]]]
    undiscounted = weight[~known] / function.table.discount[cell].clip(1e-100)
    start = _visits_from(function.policy, final_state[known], weight[known])
    start += _visits_from(function.transitions, cell, undiscounted)
    if not start.any():
        return start
    usual_step = np.average(problem.trajectories.lengths[episodes], weights=weight)
    return function.visits(start, round(usual_step))


class Predictions:
    """A `ValueModel` that is the sum of the partitions' shares. The last axis is the signal."""

    def __init__(self, problem: Problem, kind: str, uses_step: bool, bootstraps: bool) -> None:
        """`bootstraps` says that some scored episode is truncated, if not one of this problem."""
        self._bootstraps = bootstraps
        self.kind, self.uses_step, self.converged = kind, uses_step, True
        self._problem, layout = problem, problem.trajectories
        rows, signals = len(problem.rows), problem.signals.shape[1]
        self._q, self._v = np.zeros((2, rows, signals))
        self._bootstrap_value = np.zeros((len(layout), signals))
        self._action_reward, self._policy_reward = np.zeros((2, rows))
        self._immediate_ratio, self._density_ratio, self._bootstrap_ratio = np.zeros((3, rows))
        self._state_ratio = np.zeros(rows)
        self._value_before, self._value_after = np.zeros((2, signals))

    def values(self, signal: int = 0) -> Values:
        bootstrap = None
        if self._bootstraps:
            bootstrap = Bootstrap(
                truncated=self._problem.truncated,
                value=self._bootstrap_value[:, signal],
                density_ratio=self._bootstrap_ratio,
                aggregated=self.kind == "trees",
                value_before=float(self._value_before[signal]),
                value_after=float(self._value_after[signal]),
            )
        q, v = self._q[:, signal], self._v[:, signal]
        return Values(q, v, self._density_ratio, bootstrap, self._state_ratio)

    def immediate_values(self) -> Values:
        return Values(self._action_reward, self._policy_reward, self._immediate_ratio)

    def add(self, model: CellModel, policy: Any, cells: Cells, fold: Fold, share: float) -> None:
        """Add `share` of one partition's predictions for the fold. `policy` is [S, cells]."""
        problem, table, rows, index = self._problem, model.table, fold.rows, fold.row_index
        step, cell = problem.episodes.step[rows], cells[problem.logged_action[rows]]
        self.converged &= model.converged
        self._q[index] += share * table.q(cell, step)
        self._v[index] += share * table.v(policy, rows, step)
        self._action_reward[index] += share * table.reward[cell, 0]
        self._policy_reward[index] += share * (policy @ table.reward[:, 0])[rows]
        self._immediate_ratio[index] += share * model.immediate_ratio[cell]
        self._density_ratio[index] += share * model.density_ratio[cell]
        self._bootstrap_ratio[index] += share * model.bootstrap_ratio[cell]
        self._state_ratio[index] += share * (policy @ model.state_ratio)[rows]
        share_of_episodes = share * len(fold.episode_index) / len(problem.scored)
        self._value_before += share_of_episodes * model.value_before
        self._value_after += share_of_episodes * model.value_after

        episodes, last = _truncated_ends(problem, fold)
        final_state, step = problem.episodes.next_state[last], problem.episodes.step[last]
        known = is_known(policy, final_state)
        value = table.next_value(cells[problem.logged_action[last]], step)
        value[known] = table.v(policy, final_state[known], step[known] + 1)
        self._bootstrap_value[episodes] += share * value * problem.discount[last, None]
