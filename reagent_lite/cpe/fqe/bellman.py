"""A policy's Bellman equation on the logged transitions between cells, and its solution.

A cell's value is an average over its rows. That makes the backup a contraction (Gordon 1995), so
the values cannot diverge, or leave the range that the rewards allow.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack
from scipy.sparse.linalg import bicgstab

from reagent_lite.arrays import Bools, Floats, Ints, owners_of
from reagent_lite.cpe.fqe.aggregation import Cells
from reagent_lite.cpe.problem import Problem

_TOLERANCE = 1e-6
_MAX_BACKUPS = 5000
_SMALL_PROBABILITY = 0.05
_ENTRIES_AT_ONCE = 500_000


@dataclass(frozen=True)
class QTable:
    """A policy's value in each cell. The last axis is the signal."""

    reward: Floats
    """[cells, signals]: the mean reward of each cell's rows."""
    discount: Floats
    """[cells]: their mean discount, in which termination counts as 0."""
    values: Floats
    """`values[i]` is Q with `fewest_remaining + i` steps to go. No horizon needs only one."""
    horizon: int | None = None
    fewest_remaining: int = 0

    def q(self, cells: Cells, step: Ints) -> Floats:
        """[len(cells), signals]: the value of each cell at that step of an episode."""
        values: Floats = self.values[self._table_at(step), cells]
        return values

    def v(self, policy: Any, states: Ints, step: Ints) -> Floats:
        """The value of these states. `policy` is sparse [S, cells]."""
        if len(self.values) == 1:
            if 4 * len(states) > policy.shape[0]:  # then slicing costs more than the other states
                return np.asarray(policy @ self.values[0])[states]
            return np.asarray(policy[states] @ self.values[0])
        table, values = self._table_at(step), np.zeros((len(states), self.reward.shape[1]))
        order = np.argsort(table, kind="stable")
        for index in np.split(order, np.flatnonzero(np.diff(table[order])) + 1):
            if len(index):
                values[index] = policy[states[index]] @ self.values[table[index[0]]]
        return values

    def next_value(self, cells: Cells, step: Ints) -> Floats:
        """The mean value of the states that follow each cell, if the episode goes on."""
        if self.horizon:
            step = step.clip(max=self.horizon - 1)
        discount = self.discount[cells, None]
        return (self.q(cells, step) - self.reward[cells]) / np.where(discount > 0, discount, np.inf)

    def _table_at(self, step: Ints) -> Ints:
        remaining = (self.horizon or 0) - step
        return (remaining - self.fewest_remaining).clip(0, len(self.values) - 1)


def policy_by_cell(policy: Any, cells: Cells, count: int) -> Any:
    """From sparse [S, C] to sparse [S, cells]: the probability that it acts in each cell."""
    is_dense = len(policy.indices) == len(cells)
    columns = cells if is_dense else cells[policy.indices]
    return csr_array((policy.data, columns, policy.indptr), (policy.shape[0], count))


def thinned(policy: Any) -> Any:
    """The policy, with each state's improbable actions replaced by a few draws from them.

    Exploration gives every action a little probability, and the work of FQE grows with their
    number. The draws are a systematic sample, so each probability keeps its mean and each state
    its total. Their noise is far below that of the logged next states.
    """
    rng, parts = np.random.default_rng(0), []
    states_at_once = max(_ENTRIES_AT_ONCE * policy.shape[0] // max(policy.nnz, 1), 1)
    for first in range(0, policy.shape[0], states_at_once):
        part = policy[first : first + states_at_once]
        small = np.flatnonzero(part.data < _SMALL_PROBABILITY)
        state, mass = owners_of(part.indptr)[small], part.data[small]
        total = np.bincount(state, mass, part.shape[0])
        draws = np.ceil(total / _SMALL_PROBABILITY)
        weight = (total / draws.clip(1))[state]
        # Laid end to end in units of a draw's weight, every state starts at a whole number.
        ends, offset = np.cumsum(mass / weight), rng.uniform(0.001, 0.999, len(total))[state]
        hits = np.floor(ends + offset) - np.floor(np.append(0.0, ends[:-1]) + offset)
        part.data[small] = hits * weight
        part.eliminate_zeros()
        parts.append(part.copy())  # the copy frees the room of the zeros
    return vstack(parts, format="csr")


def is_known(policy: Any, states: Ints) -> Bools:
    """Whether each is a state (not -1) in which the policy is known."""
    known: Bools = (states >= 0) & (policy.indptr[states + 1] > policy.indptr[states])
    return known


class QFunction:
    """FQE of one policy on one partition, run to its fixed point.

    Attributes:
        cell_weight: [cells], the total sampling weight of each cell's rows.
        policy: sparse [S, cells], the probability that the policy acts in each cell.
        next_policy: The same, as it acts in the next states.
        transitions: sparse [cells, cells], the next cell under the policy, times the discount.
        table: The solution.
    """

    def __init__(
        self,
        problem: Problem,
        policy: Any,
        next_policy: Any,
        cells: Cells,
        rows: Ints,
        horizon: int | None,
    ) -> None:
        """`rows` are those to fit on. With a `horizon`, values depend on the steps that remain.

        `next_policy` acts in their next states: the policy itself, or a `thinned` one.
        """
        cell, weight = cells[problem.logged_action[rows]], problem.row_weight[rows]
        self.cell_weight = np.bincount(cell, weight)
        self.policy = policy_by_cell(policy, cells, len(self.cell_weight))
        self.next_policy = policy_by_cell(next_policy, cells, len(self.cell_weight))
        sums = [np.bincount(cell, weight * signal) for signal in problem.signals[rows].T]
        reward = np.column_stack(sums) / self.cell_weight[:, None]

        # A row at a time limit does not show whether the episode would have gone on.
        discount = problem.discount[rows]
        limit = horizon if horizon == problem.time_limit else None
        informative = (problem.episodes.step[rows] + 1 != limit) | (discount > 0)
        informative_weight = np.bincount(cell, np.where(informative, weight, 0.0))
        mean_discount = np.bincount(cell, weight * discount) / informative_weight.clip(1e-300)
        self.transitions = self._next_states(problem, rows, cell, mean_discount) @ self.next_policy

        self.converged = True
        if horizon is None:
            solved = [self._solve(self.transitions, signal) for signal in reward.T]
            self.table = QTable(reward, mean_discount, np.column_stack(solved)[None])
        else:
            longest = int(problem.episodes.step.max()) + 1
            values, fewest_remaining = self._backward_induction(reward, horizon, longest)
            self.table = QTable(reward, mean_discount, values, horizon, fewest_remaining)

    def visits(self, start: Floats, step: int) -> Floats:
        """[cells]: the policy's discounted visits, from a mass of `start` at that step."""
        forward, table = self.transitions.T, self.table
        if table.horizon is None:
            return self._solve(forward, start)
        total = start.copy()
        for _ in range(min(table.horizon, table.fewest_remaining + len(table.values)) - step - 1):
            start = forward @ start
            total += start
            if start.sum() <= _TOLERANCE * total.sum():
                break
        return total

    def weighted_visits(self, start: Floats, step_weights: Floats) -> Floats:
        """[cells]: the discounted visits on an episode's first steps, each step with its weight."""
        forward, total = self.transitions.T, np.zeros_like(start)
        for weight in step_weights:
            total += weight * start
            start = forward @ start
            if start.sum() <= _TOLERANCE * total.sum():
                break
        return total

    def _next_states(self, problem: Problem, rows: Ints, cell: Cells, discount: Floats) -> Any:
        """Sparse [cells, S]: the distribution of the next state, times each cell's `discount`.

        A row whose next state is unknown is assumed to have gone where its cell's other rows did.
        Dropping it would keep, of the episodes' last rows, only the terminal ones.
        """
        next_state, size = problem.episodes.next_state[rows], len(self.cell_weight)
        mass = problem.row_weight[rows] * problem.discount[rows]
        known = (mass > 0) & is_known(self.policy, next_state)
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
        destination = np.concatenate([next_state[known], imputed]).astype(np.int32)
        probability = mass * discount[source] / np.bincount(source, mass)[source]
        return csr_array((probability, (source, destination)), (size, self.policy.shape[0]))

    def _backward_induction(self, reward: Floats, horizon: int, longest: int) -> tuple[Floats, int]:
        """Q for each number of remaining steps that a logged row can have, and the fewest."""
        values = np.zeros_like(reward)
        tables, fewest_remaining = [values], 0
        for remaining in range(1, horizon + 1):
            previous, values = values, reward + self.transitions @ values
            if remaining <= horizon - longest:
                tables, fewest_remaining = [], remaining
            tables.append(values)
            if remaining % 16 == 0 and np.allclose(values, previous, rtol=1e-8, atol=0):
                break
            if remaining > longest + _MAX_BACKUPS:
                self.converged = False
                break
        return np.array(tables), fewest_remaining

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
