"""Dividing the pairs of state and action into cells, within which the future is much the same.

Where pairs repeat, each is a cell of its own. Otherwise the cells are the leaves of trees.
"""

from functools import cached_property

import numpy as np

from reagent_lite.arrays import Floats, Hashes, Ints
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.trees import Trees
from reagent_lite.data.hashing import hash_rows, mix

_ROWS_A_PAIR = 20  # a table needs this many rows for each distinct pair, on average


class Cells:
    """Makes partitions of a problem's candidates in which every cell holds a fitted row."""

    def __init__(self, problem: Problem, *, with_step: bool) -> None:
        self._problem = problem
        episodes, self._features = problem.episodes, problem.features
        keys = hash_rows(episodes.states)
        if with_step:
            step = np.zeros(len(keys), dtype=np.int64)
            follows = episodes.next_state >= 0
            step[episodes.next_state[follows]] = episodes.step[follows] + 1
            keys = mix(keys + step.astype(np.uint64))
            scaled = (step - step.mean()) / (step.std() or 1.0)
            self._features = np.column_stack([self._features, scaled.astype(np.float32)])
        self._pair = self._repeated_pairs(keys)

    @property
    def exact(self) -> bool:
        """Whether each distinct pair is a cell, so that there is only one partition."""
        return self._pair is not None

    def learn(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        """Give the trees that follow a network's predictions of these targets to split on."""
        if not self.exact:
            self._trees.learn(rows, targets, rng)

    def forget(self) -> None:
        """Drop what was learnt, which may have come from the rows that are scored next."""
        if not self.exact:
            self._trees.forget()

    def partition(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        """[C]: each candidate's cell, from 0. Trees split to predict the `targets` of `rows`."""
        problem = self._problem
        leaves = self._trees.leaves(rows, targets, rng) if self._pair is None else self._pair
        counts = np.bincount(leaves[problem.chosen[rows]], minlength=leaves.max() + 1)
        cells = (np.cumsum(counts > 0) - 1)[leaves]
        unfitted = np.flatnonzero(counts[leaves] == 0)
        if len(unfitted):
            # Nothing is known of these, so they borrow the best-known cell of their state.
            sizes = counts[counts > 0]
            ranks = np.where(counts[leaves] > 0, sizes[cells] * len(sizes) + cells, -1)
            best = np.maximum.reduceat(ranks, problem.choices.offsets[:-1])[problem.owner[unfitted]]
            cells[unfitted] = np.where(best >= 0, best % len(sizes), sizes.argmax())
        return cells

    @cached_property
    def _trees(self) -> Trees:
        return Trees(self._problem, self._features)

    def _repeated_pairs(self, states: Hashes) -> Ints | None:
        problem = self._problem
        most = problem.counted.sum() / _ROWS_A_PAIR
        if problem.episodes.choices is None or len(np.unique(states[: len(problem.chosen)])) > most:
            return None
        actions = problem.episodes.choices.candidates
        keys = mix(states[problem.owner]) + hash_rows(actions.reshape(len(actions), -1))
        if len(np.unique(keys[problem.chosen[problem.counted]])) > most:
            return None
        return np.unique(keys, return_inverse=True)[1]
