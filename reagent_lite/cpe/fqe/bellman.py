"""A policy's Bellman equation on the logged transitions between cells, and its solution.

A cell's value is an average over its rows. That makes the backup a contraction (Gordon 1995), so
the values cannot diverge, or leave the range that the rewards allow.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import bicgstab

from reagent_lite.arrays import Bools, Floats, Ints, take_groups
from reagent_lite.cpe.problem import Problem

_TOLERANCE = 1e-6
_MAX_BACKUPS = 5000


class QFunction:
    """FQE of one policy on one partition, run to its fixed point.

    Attributes:
        cells: [C], each candidate's cell.
        cell_weight: [cells], the total sampling weight of each cell's rows.
        reward: [cells, signals], their mean reward.
        policy: sparse [S, cells], the probability that the policy acts in each cell.
        transitions: sparse [cells, cells], the next cell under the policy, if the episode goes on.
    """

    def __init__(
        self, problem: Problem, policy: Any, cells: Ints, rows: Ints, horizon: int | None
    ) -> None:
        """`rows` are those to fit on. With a `horizon`, values depend on the steps that remain."""
        cell, weight = cells[problem.logged_action[rows]], problem.row_weight[rows]
        self.cells, self.cell_weight = cells, np.bincount(cell, weight)
        shape = policy.shape[0], len(self.cell_weight)
        self.policy = csr_array((policy.data, cells[policy.indices], policy.indptr), shape)
        sums = [np.bincount(cell, weight * signal) for signal in problem.signals[rows].T]
        self.reward: Floats = np.column_stack(sums) / self.cell_weight[:, None]
        self.transitions = self._next_states(problem, rows, cell) @ self.policy

        # A row at a time limit does not show whether the episode would have gone on.
        discount = problem.discount[rows]
        limit = horizon if horizon == problem.time_limit else None
        informative = (problem.episodes.step[rows] + 1 != limit) | (discount > 0)
        informative_weight = np.bincount(cell, np.where(informative, weight, 0.0))
        mean_discount = np.bincount(cell, weight * discount) / informative_weight.clip(1e-300)
        self._discounted = csr_array(self.transitions * mean_discount[:, None])

        # `_tables[i]` holds Q with `_fewest_remaining + i` steps to go. No horizon needs only one.
        self._horizon, self._fewest_remaining, self.converged = horizon, 0, True
        if horizon is None:
            solved = [self._solve(self._discounted, signal) for signal in self.reward.T]
            self._tables = np.column_stack(solved)[None]
        else:
            self._tables = self._backward_induction(horizon, int(problem.episodes.step.max()) + 1)

    def knows(self, states: Ints) -> Bools:
        """Whether each is a state (not -1) in which the policy is known."""
        ends = self.policy.indptr
        known: Bools = (states >= 0) & (ends[states + 1] > ends[states])
        return known

    def q(self, cells: Ints, step: Ints) -> Floats:
        """[len(cells), signals]: the value of each cell at that step of an episode."""
        remaining = (self._horizon or 0) - step
        table = (remaining - self._fewest_remaining).clip(0, len(self._tables) - 1)
        values: Floats = self._tables[table, cells]
        return values

    def expected_q(self, matrix: Any, index: Ints, step: Ints) -> Floats:
        """`q` averaged by these rows of `policy`, which gives V(s), or of `transitions`."""
        if len(self._tables) == 1:
            return np.asarray(matrix[index] @ self._tables[0])
        entries, offsets = take_groups(matrix.indptr.astype(np.int64), index)
        if len(entries) == 0:
            return np.zeros((len(index), self.reward.shape[1]))
        values = self.q(matrix.indices[entries], step.repeat(np.diff(offsets)))
        sums = csr_array((matrix.data[entries], np.arange(len(entries)), offsets), dtype=float)
        return np.asarray(sums @ values)

    def visits(self, start: Floats, step: int) -> Floats:
        """[cells]: the policy's discounted visits, from a mass of `start` at that step."""
        forward = self._discounted.T
        if self._horizon is None:
            return self._solve(forward, start)
        total = start.copy()
        for _ in range(min(self._horizon, self._fewest_remaining + len(self._tables)) - step - 1):
            start = forward @ start
            total += start
            if start.sum() <= _TOLERANCE * total.sum():
                break
        return total

    def weighted_visits(self, start: Floats, step_weights: Floats) -> Floats:
        """[cells]: the discounted visits on an episode's first steps, each step with its weight."""
        forward, total = self._discounted.T, np.zeros_like(start)
        for weight in step_weights:
            total += weight * start
            start = forward @ start
            if start.sum() <= _TOLERANCE * total.sum():
                break
        return total

    def _next_states(self, problem: Problem, rows: Ints, cell: Ints) -> Any:
        """Sparse [cells, S]: the distribution of the next state, if the episode goes on.

        A row whose next state is unknown is assumed to have gone where its cell's other rows did.
        Dropping it would keep, of the episodes' last rows, only the terminal ones.
        """
        next_state, size = problem.episodes.next_state[rows], len(self.cell_weight)
        mass = problem.row_weight[rows] * problem.discount[rows]
        known = (mass > 0) & self.knows(next_state)
        unknown = np.flatnonzero((mass > 0) & ~known)
        # If those other rows are few, they may all return to the cell and trap the episode. So
        # the row also leads to a random logged state, with a mass that fades as they grow many.
        others = np.bincount(cell[known], minlength=size)[cell[unknown]]
        if known.any():
            imputed = np.random.default_rng(0).choice(next_state[known], len(unknown))
        else:
            imputed = rows[unknown]
        mass = np.concatenate([mass[known], mass[unknown] / (1 + others)])
        source = np.concatenate([cell[known], cell[unknown]])
        destination = np.concatenate([next_state[known], imputed])
        probability = mass / np.bincount(source, mass)[source]
        return csr_array((probability, (source, destination)), (size, self.policy.shape[0]))

    def _backward_induction(self, horizon: int, longest: int) -> Floats:
        """Q for each number of remaining steps that a logged row can have."""
        values = np.zeros_like(self.reward)
        tables = [values]
        for remaining in range(1, horizon + 1):
            previous, values = values, self.reward + self._discounted @ values
            if remaining <= horizon - longest:
                tables, self._fewest_remaining = [], remaining
            tables.append(values)
            if remaining % 16 == 0 and np.allclose(values, previous, rtol=1e-8, atol=0):
                break
            if remaining > longest + _MAX_BACKUPS:
                self.converged = False
                break
        return np.array(tables)

    def _solve(self, matrix: Any, constant: Floats) -> Floats:
        """The x with x = constant + matrix @ x: by a Krylov method, or else by iteration."""
        scale = float(np.abs(constant).max())
        if scale == 0 or matrix.nnz == 0:
            return constant
        scaled, system = constant / scale, eye_array(len(constant), format="csr") - matrix
        with np.errstate(all="ignore"):
            x: Floats = bicgstab(system, scaled, rtol=0, atol=_TOLERANCE / 2, maxiter=300)[0]
            # An undiscounted loop makes the system singular, and then a huge solution is false.
            if np.abs(system @ x - scaled).max() <= _TOLERANCE and np.abs(x).max() < 1e7:
                return x * scale
        x = scaled
        for _ in range(_MAX_BACKUPS):
            previous, x = x, scaled + np.asarray(matrix @ x)
            if np.abs(x - previous).max() <= _TOLERANCE:
                break
        else:
            self.converged = False
        return x * scale
