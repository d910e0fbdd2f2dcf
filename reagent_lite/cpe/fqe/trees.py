"""Aggregation by extremely randomized regression trees (Ernst, Geurts and Wehenkel 2005)."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.tree import ExtraTreeRegressor
from threadpoolctl import ThreadpoolController

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.fqe.aggregation import Cells
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.problem import Problem

_MAX_TREES = 64
_MAX_THREADS = 8
_VALUES_AT_ONCE = 1_000_000

Float32s = NDArray[np.float32]


class _Linear(NamedTuple):
    """A ridge regression, whose predictions are further inputs of a tree.

    Splits on them let the tree follow a direction that no one feature gives.
    """

    coefficients: Float32s
    effects: Float32s
    """[category count, targets]: what each value of a wide category adds."""


class _Tree(NamedTuple):
    number: int
    nodes: Any
    linear: _Linear


class Trees:
    """Each of the commonest discrete actions has a tree of its own. The rest share one.

    The groups are the leaves. Group 0 has the actions that are in none of the fitted rows.
    """

    def __init__(
        self, pairs: Pairs, learned: Float32s, rows: Ints, targets: Floats, rng: np.random.Generator
    ) -> None:
        """Grow the trees to predict the `targets` of `rows`."""
        problem = pairs.problem
        self._tree_of_action = _assign_trees(problem)
        tree_of_row = self._tree_of(problem, problem.logged_action[rows])
        numbers = np.unique(tree_of_row).tolist()
        leaf_size = max(round(len(rows) ** (1 / 3) / 6), 2)
        growing, spare, regressors = [], [], []
        for number in numbers:
            # Half the rows grow the tree, which is faster and keeps it from fitting noise.
            index = rng.permutation(np.flatnonzero(tree_of_row == number))
            growing.append(index[: (len(index) + 1) // 2])
            spare.append(index[(len(index) + 1) // 2 :])
            seed = rng.integers(2**31)
            regressors.append(ExtraTreeRegressor(min_samples_leaf=leaf_size, random_state=seed))

        def inputs(index: Ints) -> Float32s:
            actions = _action_inputs(problem, learned, problem.logged_action[rows[index]])
            return np.hstack([pairs.features[rows[index]], actions])

        def categories(index: Ints) -> NDArray[np.int32]:
            return problem.categories_of(problem.logged_action[rows[index]])

        def grow(number: int, regressor: Any, index: Ints, linear: _Linear) -> _Tree:
            own = inputs(index)
            predicted = own @ linear.coefficients + linear.effects[categories(index)].sum(axis=1)
            regressor.fit(
                np.hstack([own, predicted]), targets[index], problem.fit_weight(rows[index])
            )
            return _Tree(number, regressor.tree_, linear)

        with _thread_pool() as pool:
            ridges = list(pool.map(lambda index: _ridge(inputs(index), targets[index]), growing))
            effects = np.zeros((len(numbers), problem.category_count, targets.shape[1]), np.float32)
            if problem.category_count:
                # On the other rows, or the trees would split on effects that are only their noise.
                residuals = [targets[i] - inputs(i) @ r for i, r in zip(spare, ridges, strict=True)]
                _fit_effects(effects, [categories(index) for index in spare], residuals)
            linears = map(_Linear, ridges, effects)
            self._trees = list(pool.map(grow, numbers, regressors, growing, linears))
        self.size = 1 + sum(tree.nodes.node_count for tree in self._trees)

    def groups(self, pairs: Pairs, learned: Float32s) -> Cells:
        tree_of = self._tree_of(pairs.problem, slice(None))
        per_tree = max(np.count_nonzero(tree_of == tree.number) for tree in self._trees)
        values = per_tree * sum(self._trees[0].linear.coefficients.shape)
        ends = np.linspace(0, len(tree_of), 2 + values // _VALUES_AT_ONCE, dtype=int)
        with _thread_pool() as pool:
            spans = pairwise(np.unique(ends))
            return np.concatenate(list(pool.map(partial(self._apply, pairs, learned), spans)))

    def _tree_of(self, problem: Problem, candidates: Ints | slice) -> NDArray[np.int8]:
        actions = problem.choices.candidates[candidates]
        if self._tree_of_action is None:
            return np.zeros(len(actions), dtype=np.int8)
        return np.asarray(self._tree_of_action[actions])

    def _apply(self, pairs: Pairs, learned: Float32s, span: tuple[int, int]) -> Cells:
        """The leaves of consecutive candidates. Their states are read once, for all the trees."""
        problem, trees, (start, stop) = pairs.problem, self._trees, span
        state_of = problem.candidate_state[start:stop]
        tree_of = self._tree_of(problem, slice(start, stop))
        states = pairs.features[state_of[0] : state_of[-1] + 1]
        width, (inputs, outputs) = states.shape[1], trees[0].linear.coefficients.shape
        of_states = states @ np.hstack([tree.linear.coefficients[:width] for tree in trees])
        of_states = of_states.reshape(len(states), len(trees), outputs)
        padded = np.pad(states, [(0, 0), (0, inputs + outputs - width)])
        leaves, first_leaf = np.zeros(len(state_of), dtype=np.int32), 1
        for index, (number, nodes, linear) in enumerate(trees):
            own = np.flatnonzero(tree_of == number)
            # Until a tree has features of the action, a state's candidates all share one leaf.
            is_new = np.diff(state_of[own], prepend=-1) > 0
            if inputs > width:
                is_new[:] = True
            candidates = own[is_new]
            state = state_of[candidates] - state_of[0]
            actions = _action_inputs(problem, learned, start + candidates)
            predicted = of_states[:, index][state] + actions @ linear.coefficients[width:]
            if problem.category_count:
                predicted += linear.effects[problem.categories_of(start + candidates)].sum(axis=1)
            if 2 * len(state) > len(states) and np.diff(state).all():
                # Most states have one such candidate, so it is cheaper not to copy them.
                padded[state, width:] = np.hstack([actions, predicted])
                found = nodes.apply(padded)[state]
            else:
                copies = padded.take(state, axis=0)
                copies[:, width:] = np.hstack([actions, predicted])
                found = nodes.apply(copies)
            leaves[own] = first_leaf + found[np.cumsum(is_new) - 1]
            first_leaf += nodes.node_count
        return leaves


def _action_inputs(problem: Problem, learned: Float32s, candidates: Ints) -> Float32s:
    """What a tree sees of candidates besides their states."""
    predictions = learned.take(candidates, axis=0)
    if problem.named_actions:
        return predictions
    return np.hstack([problem.choices.candidates[candidates], predictions])


def _assign_trees(problem: Problem) -> NDArray[np.int8] | None:
    """The number of each discrete action's tree; None for other kinds of action."""
    if not problem.named_actions:
        return None
    logged = problem.choices.candidates[problem.logged_action]
    counts = np.bincount(logged, minlength=len(problem.episodes.schema.actions))
    trees = np.full(len(counts), _MAX_TREES, dtype=np.int8)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MAX_TREES])
    trees[commonest] = np.arange(len(commonest))
    return trees


def _ridge(inputs: Float32s, targets: Floats) -> Float32s:
    centered = inputs - inputs.mean(axis=0)
    gram = (centered.T @ centered).astype(np.float64)
    gram[np.diag_indices_from(gram)] += len(gram) + 1e-4 * len(inputs)
    return np.linalg.solve(gram, centered.T @ targets).astype(np.float32)


def _fit_effects(
    effects: Float32s, categories: list[NDArray[np.int32]], residuals: list[Floats]
) -> None:
    """Fill each tree's effects: first what a value adds under all actions, then under its own."""
    size = effects.shape[1]
    for residual in residuals:
        residual -= residual.sum(axis=0) / max(len(residual), 1)
    for column in range(categories[0].shape[1]):
        values = [each[:, column] for each in categories]
        shared = _shrunken_means(np.concatenate(values), np.vstack(residuals), size)
        for of_tree, value, residual in zip(effects, values, residuals, strict=True):
            effect = shared + _shrunken_means(value, residual - shared[value], size)
            residual -= effect[value]
            of_tree += effect


def _shrunken_means(group: NDArray[np.int32], values: Floats, size: int) -> Floats:
    """[size, columns]: the groups' means, shrunk toward 0 by empirical Bayes.

    The variance within the groups and that between them come from an analysis of variance.
    """
    counts = np.bincount(group, minlength=size)[:, None]
    sums = np.column_stack([np.bincount(group, column, size) for column in values.T])
    groups = np.count_nonzero(counts)
    if len(group) <= groups:
        return np.zeros(sums.shape)
    explained = (sums**2 / counts.clip(1)).sum(axis=0)
    within = ((values**2).sum(axis=0) - explained).clip(0) / (len(group) - groups)
    between = (explained - groups * within).clip(0) / len(group)
    means: Floats = sums * between / (counts * between + within).clip(1e-300)
    return means


@contextmanager
def _thread_pool() -> Iterator[ThreadPoolExecutor]:
    # The trees' matrices are too small for BLAS to divide, and its idle threads would spin.
    with (
        _native_thread_pools().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool,
    ):
        yield pool


@cache
def _native_thread_pools() -> ThreadpoolController:
    """Finding them takes longer than growing a small tree."""
    return ThreadpoolController()
