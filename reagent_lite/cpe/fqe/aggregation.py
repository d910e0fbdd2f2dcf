"""State aggregation: grouping state-action pairs into cells whose futures are much the same."""

from typing import Protocol

import numpy as np

from reagent_lite.arrays import Floats, Hashes, Ints
from reagent_lite.cpe.fqe.trees import Trees
from reagent_lite.cpe.problem import Problem
from reagent_lite.data.hashing import hash_rows, mix

_ROWS_PER_PAIR = 20  # a table needs this many rows for each distinct pair, on average


class Aggregation(Protocol):
    kind: str
    randomized: bool
    """Whether each call of `groups` gives another grouping, so that averaging them helps."""

    def groups(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        """[C]: a group for each candidate, chosen to predict the `targets` of `rows`."""

    def learn_features(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        """Fit features for the later groupings to use."""

    def reset(self) -> None:
        """Drop those features, which may have come from the rows that are scored next."""


class Table:
    """Each distinct state-action pair is its own cell."""

    kind = "table"
    randomized = False

    def __init__(self, pair: Ints) -> None:
        self._pair = pair

    def groups(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> Ints:
        return self._pair

    def learn_features(self, rows: Ints, targets: Floats, rng: np.random.Generator) -> None:
        """A table needs none."""

    def reset(self) -> None:
        """A table keeps nothing from the rows."""


def choose_aggregation(
    problem: Problem, *, with_step: bool, history: Floats | None = None
) -> Aggregation:
    """A table if the pairs repeat often enough, and otherwise trees.

    `history` is [S, width]: further features of each state.
    """
    episodes, features = problem.episodes, problem.features
    state_keys = hash_rows(episodes.states)
    if history is not None:
        state_keys = mix(state_keys) + hash_rows(history)
        features = np.hstack([features, history.astype(np.float32)])
    if with_step:
        step = np.zeros(len(state_keys), dtype=np.int64)
        has_next = episodes.next_state >= 0
        step[episodes.next_state[has_next]] = episodes.step[has_next] + 1
        state_keys = mix(state_keys + step.astype(np.uint64))
        scaled = (step - step.mean()) / (step.std() or 1.0)
        features = np.column_stack([features, scaled.astype(np.float32)])
    pair = _repeated_pairs(problem, state_keys)
    return Trees(problem, features) if pair is None else Table(pair)


def partition(
    problem: Problem,
    aggregation: Aggregation,
    rows: Ints,
    targets: Floats,
    rng: np.random.Generator,
) -> Ints:
    """[C]: each candidate's cell, numbered from 0. Every cell holds one of the `rows`."""
    groups = aggregation.groups(rows, targets, rng)
    counts = np.bincount(groups[problem.logged_action[rows]], minlength=groups.max() + 1)
    cells = (np.cumsum(counts > 0) - 1)[groups]
    unseen = np.flatnonzero(counts[groups] == 0)
    if len(unseen):
        # Nothing is known of these, so each joins the largest cell among its state's candidates.
        sizes = counts[counts > 0]
        size_then_cell = np.where(counts[groups] > 0, sizes[cells] * len(sizes) + cells, -1)
        by_state = np.maximum.reduceat(size_then_cell, problem.choices.offsets[:-1])
        largest = by_state[problem.candidate_state[unseen]]
        cells[unseen] = np.where(largest >= 0, largest % len(sizes), sizes.argmax())
    return cells


def _repeated_pairs(problem: Problem, state_keys: Hashes) -> Ints | None:
    """[C]: a number for each distinct pair; None if there are too many for a table."""
    choices, most = problem.episodes.choices, problem.in_horizon.sum() / _ROWS_PER_PAIR
    if choices is None or len(np.unique(state_keys[: problem.episodes.rows])) > most:
        return None
    action_keys = hash_rows(choices.candidates.reshape(len(choices.candidates), -1))
    keys = mix(state_keys[problem.candidate_state]) + action_keys
    if len(np.unique(keys[problem.logged_action[problem.in_horizon]])) > most:
        return None
    return np.unique(keys, return_inverse=True)[1]
