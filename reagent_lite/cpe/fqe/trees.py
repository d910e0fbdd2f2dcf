"""Aggregation by extremely randomized regression trees (Ernst, Geurts and Wehenkel 2005)."""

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
from reagent_lite.cpe.fqe.learned_features import learned_features
from reagent_lite.cpe.problem import Problem

_MAX_TREES = 64
_MAX_THREADS = 8
_VALUES_AT_ONCE = 1_000_000


class _Tree(NamedTuple):
    number: int
    nodes: Any
    coefficients: NDArray[np.float32]
    """Of a ridge regression, whose predictions are further inputs of the tree."""


class Trees:
    """Each of the commonest discrete actions has a tree of its own. The rest share one."""

    kind = "trees"
    randomized = True

    def __init__(self, problem: Problem, features: NDArray[np.float32]) -> None:
        self._problem, self._features = problem, features
        self._tree_of = _assign_trees(problem)
        self._thread_pools = ThreadpoolController()
        self.reset()

    def learn_features(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        self._learned = learned_features(self._problem, self._features, rows, targets, rng)

    def reset(self) -> None:
        self._learned = np.zeros((len(self._tree_of), 0), dtype=np.float32)

    def groups(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        """[C]: each candidate's leaf in new trees, or 0 if its action is in none of the `rows`."""
        tree_of_row = self._tree_of[self._problem.logged_action[rows]]
        leaf_size = max(round(len(rows) ** (1 / 3) / 6), 2)
        # The trees' matrices are too small for BLAS to divide, and its idle threads would spin.
        with (
            self._thread_pools.limit(limits=1, user_api="blas"),
            ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool,
        ):
            fitting = []
            for number in np.unique(tree_of_row):
                index = np.flatnonzero(tree_of_row == number)
                # Half the rows grow the tree, which is faster and keeps it from fitting noise.
                half = rng.permutation(index)[: (len(index) + 1) // 2]
                tree = ExtraTreeRegressor(
                    min_samples_leaf=leaf_size, random_state=rng.integers(2**31)
                )
                fitting.append(pool.submit(self._fit, number, tree, rows[half], targets[half]))
            trees = [each.result() for each in fitting]
            values = np.bincount(self._tree_of).max() * sum(trees[0].coefficients.shape)
            ends = np.linspace(0, len(self._tree_of), 2 + values // _VALUES_AT_ONCE, dtype=int)
            leaves = pool.map(partial(self._apply, trees), pairwise(np.unique(ends)))
            return np.concatenate(list(leaves))

    def _fit(self, number: int, tree: Any, rows: Ints, targets: Floats) -> _Tree:
        actions = self._action_inputs(self._problem.logged_action[rows])
        inputs = np.hstack([self._features[rows], actions])
        coefficients = _ridge(inputs, targets)
        # Splits on the linear fit let a tree follow a direction that no one feature gives.
        inputs = np.hstack([inputs, inputs @ coefficients])
        tree.fit(inputs, targets, self._problem.fit_weight(rows))
        return _Tree(number, tree.tree_, coefficients)

    def _apply(self, trees: list[_Tree], span: tuple[int, int]) -> Ints:
        """The leaves of consecutive candidates. Their states are read once, for all the trees."""
        start, stop = span
        state_of, tree_of = self._problem.candidate_state[start:stop], self._tree_of[start:stop]
        states = self._features[state_of[0] : state_of[-1] + 1]
        width, (inputs, outputs) = states.shape[1], trees[0].coefficients.shape
        linear = states @ np.hstack([tree.coefficients[:width] for tree in trees])
        linear = linear.reshape(len(states), len(trees), outputs)
        padded = np.pad(states, [(0, 0), (0, inputs + outputs - width)])
        leaves, first_leaf = np.zeros(len(state_of), dtype=np.int64), 1
        for index, tree in enumerate(trees):
            candidates = np.flatnonzero(tree_of == tree.number)
            state = state_of[candidates] - state_of[0]
            actions = self._action_inputs(start + candidates)
            predicted = linear[:, index][state] + actions @ tree.coefficients[width:]
            if 2 * len(state) > len(states) and np.diff(state).all():
                # Most states have one such candidate, so it is cheaper not to copy them.
                padded[state, width:] = np.hstack([actions, predicted])
                leaves[candidates] = first_leaf + tree.nodes.apply(padded)[state]
            else:
                copies = padded.take(state, axis=0)
                copies[:, width:] = np.hstack([actions, predicted])
                leaves[candidates] = first_leaf + tree.nodes.apply(copies)
            first_leaf += tree.nodes.node_count
        return leaves

    def _action_inputs(self, candidates: Ints) -> NDArray[Any]:
        """What a tree sees of candidates besides their states."""
        learned = self._learned.take(candidates, axis=0)
        if self._problem.named_actions:
            return learned
        return np.hstack([self._problem.choices.candidates[candidates], learned])


def _assign_trees(problem: Problem) -> NDArray[np.int8]:
    """[C]: the number of each candidate's tree."""
    actions = problem.choices.candidates
    if not problem.named_actions:
        return np.zeros(len(actions), dtype=np.int8)
    counts = np.bincount(actions[problem.logged_action], minlength=actions.max() + 1)
    trees = np.full(len(counts), _MAX_TREES, dtype=np.int8)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MAX_TREES])
    trees[commonest] = np.arange(len(commonest))
    return np.take(trees, actions)


def _ridge(inputs: NDArray[Any], targets: Floats) -> NDArray[np.float32]:
    centered = inputs - inputs.mean(axis=0)
    gram = (centered.T @ centered).astype(np.float64)
    gram[np.diag_indices_from(gram)] += len(gram) + 1e-4 * len(inputs)
    return np.linalg.solve(gram, centered.T @ targets).astype(np.float32)
