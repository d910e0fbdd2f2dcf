"""A policy's Bellman equation on the logged moves between cells, and its solution.

A cell's value is an average over its rows. That makes the backup a contraction (Gordon 1995), so
the values cannot drift, or leave the range that the rewards allow.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import bicgstab

from reagent_lite.arrays import Bools, Floats, Ints, take_groups
from reagent_lite.cpe.problem import Problem

_TOLERANCE = 1e-6
_MOST_SWEEPS = 5000


class Chain:
    """Fitted Q evaluation of one policy on one partition, run to its fixed point."""

    def __init__(
        self, problem: Problem, policy: Any, cells: Ints, rows: Ints, horizon: int | None
    ) -> None:
        """`rows` are those to fit on. With a `horizon`, values depend on the steps that remain."""
        cell, states = cells[problem.chosen[rows]], policy.shape[0]
        self.cells, self.counts = cells, np.bincount(cell)
        size = len(self.counts)
        self.acts = csr_array((policy.data, cells[policy.indices], policy.indptr), (states, size))
        sums = [np.bincount(cell, signal) for signal in problem.signals[rows].T]
        self.reward: Floats = np.column_stack(sums) / self.counts[:, None]

        # A row at a time limit does not show whether the episode would have gone on.
        discount = problem.discount[rows]
        limit = horizon if horizon == problem.time_limit else None
        tells = (problem.episodes.step[rows] + 1 != limit) | (discount > 0)
        going = np.bincount(cell, discount) / np.bincount(cell, tells).clip(1)
        self.moves = self._sequels(problem, rows, cell) @ self.acts
        self._discounted = csr_array(self.moves * going[:, None])

        self._horizon, self._fewest, self.converged = horizon, 0, True
        if horizon is None:
            solved = [self._solve(self._discounted, signal) for signal in self.reward.T]
            self._table = np.column_stack(solved)[None]
        else:
            self._table = self._sweep(horizon, int(problem.episodes.step.max()) + 1)

    def knows(self, states: Ints) -> Bools:
        """Whether each is a state, and one in which the policy is known."""
        known: Bools = (states >= 0) & (self.acts.indptr[states + 1] > self.acts.indptr[states])
        return known

    def q(self, cells: Ints, step: Ints) -> Floats:
        """[len(cells), signals]: the value of being in each cell at that step of an episode."""
        values: Floats = self._table[self._level(step), cells]
        return values

    def expect(self, matrix: Any, places: Ints, step: Ints) -> Floats:
        """`q` averaged by those rows of `acts` (a state's value) or `moves` (a cell's sequel)."""
        if len(self._table) == 1:
            return np.asarray(matrix[places] @ self._table[0])
        entries, offsets = take_groups(matrix.indptr.astype(np.int64), places)
        values = self.q(matrix.indices[entries], step.repeat(np.diff(offsets)))
        sums = csr_array((matrix.data[entries], np.arange(len(entries)), offsets), dtype=float)
        return np.asarray(sums @ values) if len(entries) else np.zeros_like(self.q(0 * step, step))

    def visits(self, start: Floats, step: int) -> Floats:
        """The discounted visits to each cell, from a mass of `start` on the cells at that step."""
        backward = self._discounted.T
        if self._horizon is None:
            return self._solve(backward, start)
        total = start.copy()
        for _ in range(min(self._horizon, self._fewest + len(self._table)) - step - 1):
            start = backward @ start
            total += start
            if start.sum() <= _TOLERANCE * total.sum():
                break
        return total

    def _sequels(self, problem: Problem, rows: Ints, cell: Ints) -> Any:
        """[cells, S]: the states that follow each cell, if the episode goes on.

        A row that went on to an unknown state is taken to have gone where its cell's others did.
        Dropping it would keep, of the last rows, only those that were terminal.
        """
        after, discount = problem.episodes.next_state[rows], problem.discount[rows]
        goes, size = discount > 0, len(self.counts)
        seen = goes & self.knows(after)
        unseen = np.flatnonzero(goes & ~seen)
        # A few others may all loop back, and would trap the episode there. So the cut rows keep a
        # share, which fades as the others grow many, for sequels from all over the logs.
        others = np.bincount(cell[seen], minlength=size)[cell[unseen]]
        donors = after[seen]
        strays = (
            np.random.default_rng(0).choice(donors, len(unseen)) if len(donors) else rows[unseen]
        )
        mass = np.concatenate([discount[seen], discount[unseen] / (1 + others)])
        source = np.concatenate([cell[seen], cell[unseen]])
        places = source, np.concatenate([donors, strays])
        return csr_array(
            (mass / np.bincount(source, mass)[source], places), (size, self.acts.shape[0])
        )

    def _level(self, step: Ints) -> Ints:
        return ((self._horizon or 0) - step - self._fewest).clip(0, len(self._table) - 1)

    def _sweep(self, horizon: int, longest: int) -> Floats:
        """The values for each number of remaining steps that a logged row can have."""
        values = np.zeros_like(self.reward)
        table = [values]
        for remaining in range(1, horizon + 1):
            before, values = values, self.reward + self._discounted @ values
            if remaining <= horizon - longest:
                table, self._fewest = [], remaining
            table.append(values)
            if remaining % 16 == 0 and np.allclose(values, before, rtol=1e-8, atol=0):
                break
            if remaining > longest + _MOST_SWEEPS:
                self.converged = False
                break
        return np.array(table)

    def _solve(self, matrix: Any, constant: Floats) -> Floats:
        """The x with x = constant + matrix @ x: by a Krylov method, else by plain sweeps."""
        scale = float(np.abs(constant).max())
        if scale == 0 or matrix.nnz == 0:
            return constant
        unit, system = constant / scale, eye_array(len(constant), format="csr") - matrix
        with np.errstate(all="ignore"):
            x: Floats = bicgstab(system, unit, rtol=0, atol=_TOLERANCE / 2, maxiter=300)[0]
            # Undiscounted loops make the system singular, and any solution of it is suspect.
            if np.abs(system @ x - unit).max() <= _TOLERANCE and np.abs(x).max() < 1e7:
                return x * scale
        x = unit
        for _ in range(_MOST_SWEEPS):
            before, x = x, unit + np.asarray(matrix @ x)
            if np.abs(x - before).max() <= _TOLERANCE:
                break
        else:
            self.converged = False
        return x * scale
