"""Dividing the pairs of state and action into cells, within which the future is much the same.

Where pairs repeat, each is a cell of its own. Otherwise the cells are the leaves of a randomized
regression tree (Ernst, Geurts and Wehenkel 2005).
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import ExtraTreeRegressor

from reagent_lite.arrays import Floats, Hashes, Ints
from reagent_lite.cpe.guide import guide
from reagent_lite.cpe.hashing import hash_rows, mix
from reagent_lite.cpe.problem import Problem

_ROWS_A_PAIR = 20  # a table needs this many rows for each distinct pair, on average
_MOST_TREES = 64
_VALUES_AT_ONCE = 4_000_000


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
        self.forget()

    @property
    def exact(self) -> bool:
        """Whether each distinct pair is a cell, so that there is only one partition."""
        return self._pair is not None

    def learn(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        """Give the trees that follow a network's predictions of these targets to split on."""
        if not self.exact:
            self._guide = guide(self._problem, self._features, rows, targets, rng)

    def forget(self) -> None:
        """Drop what was learnt, which may have come from the rows that are scored next."""
        self._guide = np.zeros((len(self._problem.owner), 0), dtype=np.float32)

    def partition(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        """[C]: each candidate's cell, from 0. Trees split to predict the `targets` of `rows`."""
        problem = self._problem
        leaves = self._leaves(rows, targets, rng) if self._pair is None else self._pair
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

    def _leaves(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        problem = self._problem
        leaves = np.zeros(len(problem.owner), dtype=np.int64)  # 0: an action with no rows
        leaf_size = max(round(len(rows) ** (1 / 3) / 6), 2)
        used = 1
        for places, candidates in self._groups(rows):
            # Half the rows grow the tree, which is faster and keeps it from chasing their noise.
            half = rng.permutation(places)[: (len(places) + 1) // 2]
            inputs = self._inputs(problem.chosen[rows[half]])
            slopes = _ridge(inputs, targets[half])
            tree = ExtraTreeRegressor(min_samples_leaf=leaf_size, random_state=rng.integers(2**31))
            # Splits on the linear fit let a tree follow a direction that no one feature gives.
            tree.fit(np.hstack([inputs, inputs @ slopes]), targets[half])
            pieces = 1 + len(candidates) * inputs.shape[1] // _VALUES_AT_ONCE
            for piece in np.array_split(candidates, pieces):
                inputs = self._inputs(piece)
                found = tree.apply(np.hstack([inputs, inputs @ slopes]), check_input=False)
                leaves[piece] = used + found
            used += tree.tree_.node_count
        return leaves

    @cached_property
    def _tree_of(self) -> NDArray[np.int8]:
        """[C]: each of the commonest discrete actions has a tree of its own. The rest share one."""
        actions = self._problem.choices.candidates
        if actions.ndim > 1:
            return np.zeros(len(actions), dtype=np.int8)
        counts = np.bincount(actions[self._problem.chosen], minlength=actions.max() + 1)
        trees = np.full(len(counts), _MOST_TREES, dtype=np.int8)
        commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_TREES])
        trees[commonest] = np.arange(len(commonest))
        return np.take(trees, actions)

    def _groups(self, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
        """The places in `rows`, and the candidates, of each tree."""
        taken = self._tree_of[self._problem.chosen[rows]]
        for tree in np.unique(taken):
            yield np.flatnonzero(taken == tree), np.flatnonzero(self._tree_of == tree)

    def _inputs(self, candidates: Ints) -> NDArray[Any]:
        actions = self._problem.choices.candidates
        states = self._features.take(self._problem.owner[candidates], axis=0)
        described = [actions[candidates]] if actions.ndim > 1 else []
        return np.hstack([states, *described, self._guide[candidates]])


def _ridge(inputs: NDArray[Any], targets: Floats) -> NDArray[np.float32]:
    centred = inputs - inputs.mean(axis=0)
    gram = (centred.T @ centred).astype(np.float64)
    penalty = (len(gram) + 1e-4 * len(inputs)) * np.eye(len(gram))
    return np.linalg.solve(gram + penalty, centred.T @ targets).astype(np.float32)
