"""What a value model gives the estimators, and how FQE's partitions are averaged into that."""

from typing import Protocol

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.estimators import Bootstrap, Values
from reagent_lite.cpe.fqe.bellman import QFunction
from reagent_lite.cpe.problem import Fold, Problem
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


class Predictions:
    """A `ValueModel` that is the sum of the Q-functions' shares. The last axis is the signal."""

    def __init__(
        self, problem: Problem, weights: ImportanceWeights | None, kind: str, uses_step: bool
    ) -> None:
        """The policy's `weights` say how often it would reach each truncated episode's end."""
        self.kind, self.uses_step, self.converged = kind, uses_step, True
        self._problem, layout = problem, problem.trajectories
        rows, signals = len(problem.rows), problem.signals.shape[1]
        self._q, self._v = np.zeros((2, rows, signals))
        self._bootstrap_value = np.zeros((len(layout), signals))
        self._action_reward, self._policy_reward = np.zeros((2, rows))
        self._immediate_ratio, self._density_ratio, self._bootstrap_ratio = np.zeros((3, rows))
        self._state_ratio = np.zeros(rows)
        self._value_before, self._value_after = np.zeros((2, signals))

        weight = weights.normalized[layout.last] * len(layout) if weights else layout.sample_weight
        discount = (layout.cumulative_discount * layout.discount)[layout.last]
        self._bootstrap_weight = np.where(problem.truncated, weight * discount, 0.0)

    def values(self, signal: int = 0) -> Values:
        bootstrap = None
        if self._problem.truncated.any():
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

    def add(self, function: QFunction, fold: Fold, share: float) -> None:
        """Add `share` of one Q-function's predictions for the fold's rows."""
        problem, rows, index = self._problem, fold.rows, fold.row_index
        step, weight = problem.episodes.step[rows], problem.row_weight[rows]
        cell, policy = function.cells[problem.logged_action[rows]], function.policy[rows]
        self.converged &= function.converged
        self._q[index] += share * function.q(cell, step)
        self._v[index] += share * function.expected_q(function.policy, rows, step)
        self._action_reward[index] += share * function.reward[cell, 0]
        self._policy_reward[index] += share * (policy @ function.reward[:, 0])

        # A density ratio is the policy's visits to a cell over the fold's logged visits to it.
        # Those are estimated from the fitted rows, which are more, and independent of the fold's.
        logged_visits = function.cell_weight[cell] * weight.sum() / function.cell_weight.sum()
        first = np.flatnonzero(step == 0)
        start = weight[first] @ policy[first]
        from_start = function.visits(start, step=0)
        self._immediate_ratio[index] += share * (weight @ policy)[cell] / logged_visits
        self._density_ratio[index] += share * from_start[cell] / logged_visits
        after_truncation = self._add_bootstrap_values(function, fold, share)
        self._bootstrap_ratio[index] += share * after_truncation[cell] / logged_visits
        self._state_ratio[index] += share * (
            policy @ self._state_ratios(function, fold, from_start)
        )
        if problem.truncated.any():
            logged, in_the_end = problem.still_logged, problem.still_logged[-1]
            before = in_the_end * from_start + function.weighted_visits(start, logged - in_the_end)
            scale = share / len(problem.scored)
            self._value_before += scale * before @ function.reward
            self._value_after += scale * (from_start - before) @ function.reward

    def _state_ratios(self, function: QFunction, fold: Fold, visits: Floats) -> Floats:
        """[cells]: the policy's visits, over those that it would make in the logged states.

        The actions cancel, which leaves the ratio of the states. The logged propensities can then
        supply the action's ratio exactly, even if the behavior policy saw more than the features.
        """
        row_weight = self._problem.row_weight
        fit_weight = row_weight[fold.fit_rows]
        in_logged_states = fit_weight @ function.policy[fold.fit_rows]
        in_logged_states = np.maximum(
            in_logged_states, fit_weight.min()
        )  # at least one row's worth
        ratios: Floats = visits / in_logged_states * fit_weight.sum() / row_weight[fold.rows].sum()
        return ratios

    def _add_bootstrap_values(self, function: QFunction, fold: Fold, share: float) -> Floats:
        """Continue the fold's truncated episodes, and return the visits to each cell after that."""
        problem, layout = self._problem, self._problem.trajectories
        episodes = fold.episode_index[problem.truncated[fold.episode_index]]
        last = problem.rows[layout.last[episodes]]
        final_state = problem.episodes.next_state[last]
        known = function.knows(final_state)
        last_cell = function.cells[problem.logged_action[last]]

        # Without a final state, an episode goes on as the other rows of its last cell did.
        start = np.zeros(len(function.cell_weight))
        for matrix, among, sources in (
            (function.policy, known, final_state),
            (function.transitions, ~known, last_cell),
        ):
            if among.any():
                chosen = episodes[among]
                value = function.expected_q(matrix, sources[among], layout.lengths[chosen])
                self._bootstrap_value[chosen] += share * value * problem.discount[last[among], None]
                start += self._bootstrap_weight[chosen] @ matrix[sources[among]]
        if not start.any():
            return start
        usual_step = np.average(layout.lengths[episodes], weights=self._bootstrap_weight[episodes])
        return function.visits(start, round(usual_step))
