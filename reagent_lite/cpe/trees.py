"""Randomized regression trees over a problem's candidates (Ernst, Geurts and Wehenkel 2005)."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.tree import ExtraTreeRegressor
from threadpoolctl import ThreadpoolController

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.guide import guide
from reagent_lite.cpe.problem import Problem

_MOST_TREES = 64
_MOST_THREADS = 8
_VALUES_AT_ONCE = 1_000_000


class _Tree(NamedTuple):
    number: int
    nodes: Any
    slopes: NDArray[np.float32]


class Trees:
    """Each of the commonest discrete actions has a tree of its own. The rest share one."""

    def __init__(self, problem: Problem, features: NDArray[np.float32]) -> None:
        self._problem, self._features = problem, features
        self._tree_of = _tree_of(problem)
        self._libraries = ThreadpoolController()
        self.forget()

    def learn(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        self._hints = guide(self._problem, self._features, rows, targets, rng)

    def forget(self) -> None:
        self._hints = np.zeros((len(self._problem.owner), 0), dtype=np.float32)

    def leaves(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        """[C]: each candidate's leaf in new trees, or 0 if its action is in none of the `rows`."""
        taken = self._problem.chosen[rows]
        numbers = self._tree_of[taken]
        leaf_size = max(round(len(rows) ** (1 / 3) / 6), 2)
        # The trees' matrices are too small for BLAS to divide, and its idle threads would spin.
        with (
            self._libraries.limit(limits=1, user_api="blas"),
            ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool,
        ):
            growing = []
            for number in np.unique(numbers):
                places = np.flatnonzero(numbers == number)
                # Half the rows grow the tree, which is faster and keeps it from chasing noise.
                half = rng.permutation(places)[: (len(places) + 1) // 2]
                tree = ExtraTreeRegressor(
                    min_samples_leaf=leaf_size, random_state=rng.integers(2**31)
                )
                growing.append(pool.submit(self._grow, number, tree, taken[half], targets[half]))
            trees = [each.result() for each in growing]
            values = np.bincount(self._tree_of).max() * sum(trees[0].slopes.shape)
            ends = np.linspace(0, len(self._tree_of), 2 + values // _VALUES_AT_ONCE, dtype=int)
            pieces = pool.map(partial(self._apply, trees), pairwise(np.unique(ends)))
            return np.concatenate(list(pieces))

    def _grow(self, number: int, tree: Any, taken: Ints, targets: Floats) -> _Tree:
        inputs = np.hstack([self._features[self._problem.owner[taken]], self._own_inputs(taken)])
        slopes = _ridge(inputs, targets)
        # Splits on the linear fit let a tree follow a direction that no one feature gives.
        tree.fit(np.hstack([inputs, inputs @ slopes]), targets)
        return _Tree(number, tree.tree_, slopes)

    def _apply(self, trees: list[_Tree], piece: tuple[int, int]) -> Ints:
        """The leaves of a run of candidates. Their states are read once, for all the trees."""
        start, stop = piece
        owner, numbers = self._problem.owner[start:stop], self._tree_of[start:stop]
        states = self._features[owner[0] : owner[-1] + 1]
        width, (inputs, outputs) = states.shape[1], trees[0].slopes.shape
        linear = states @ np.hstack([tree.slopes[:width] for tree in trees])
        linear = linear.reshape(len(states), len(trees), outputs)
        padded = np.pad(states, [(0, 0), (0, inputs + outputs - width)])
        leaves, used = np.zeros(len(owner), dtype=np.int64), 1
        for place, tree in enumerate(trees):
            mine = np.flatnonzero(numbers == tree.number)
            owners, own = owner[mine] - owner[0], self._own_inputs(start + mine)
            own = np.hstack([own, linear[:, place][owners] + own @ tree.slopes[width:]])
            if 2 * len(owners) > len(states) and np.diff(owners).all():
                # Most states have one such candidate, so it is cheaper not to copy them.
                padded[owners, width:] = own
                leaves[mine] = used + tree.nodes.apply(padded)[owners]
            else:
                copies = padded.take(owners, axis=0)
                copies[:, width:] = own
                leaves[mine] = used + tree.nodes.apply(copies)
            used += tree.nodes.node_count
        return leaves

    def _own_inputs(self, candidates: Ints) -> NDArray[Any]:
        """What a tree sees of candidates besides their states."""
        actions, hints = self._problem.choices.candidates, self._hints.take(candidates, axis=0)
        return np.hstack([actions[candidates], hints]) if actions.ndim > 1 else hints


def _tree_of(problem: Problem) -> NDArray[np.int8]:
    actions = problem.choices.candidates
    if actions.ndim > 1:
        return np.zeros(len(actions), dtype=np.int8)
    counts = np.bincount(actions[problem.chosen], minlength=actions.max() + 1)
    trees = np.full(len(counts), _MOST_TREES, dtype=np.int8)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_TREES])
    trees[commonest] = np.arange(len(commonest))
    return np.take(trees, actions)


def _ridge(inputs: NDArray[Any], targets: Floats) -> NDArray[np.float32]:
    centred = inputs - inputs.mean(axis=0)
    gram = (centred.T @ centred).astype(np.float64)
    gram[np.diag_indices_from(gram)] += len(gram) + 1e-4 * len(inputs)
    return np.linalg.solve(gram, centred.T @ targets).astype(np.float32)
