"""State aggregation: grouping state-action pairs into cells whose futures are much the same.

A partition is fitted on some rows of one problem. It then gives a cell to any pair, also of another
problem with the same features.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Hashes, Ints
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.problem import Problem

_ROWS_PER_PAIR = 20  # a table needs this many rows for each distinct pair, on average
_KEYS_AT_ONCE = 1_000_000

Cells = NDArray[np.int32]


class Aggregation(Protocol):
    size: int
    """The number of groups."""

    def groups(self, pairs: Pairs, learned: NDArray[np.float32]) -> Cells:
        """[C]: each candidate's group. `learned` is [C, width], from `learned_features`."""


class Table:
    """Each logged state-action pair is its own group. All other pairs are in group 0."""

    def __init__(self, keys: Hashes) -> None:
        self._keys, self.size = keys, len(keys) + 1

    def groups(self, pairs: Pairs, learned: NDArray[np.float32]) -> Cells:
        groups = np.empty(len(learned), dtype=np.int32)
        for start in range(0, len(groups), _KEYS_AT_ONCE):
            part = slice(start, start + _KEYS_AT_ONCE)
            keys = pairs.keys(part)
            index = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
            groups[part] = np.where(self._keys[index] == keys, index + 1, 0)
        return groups


def table_of(pairs: Pairs) -> Table | None:
    """None unless the logged pairs repeat often enough."""
    problem = pairs.problem
    most = problem.in_horizon.sum() / _ROWS_PER_PAIR
    if problem.episodes.choices is None:
        return None
    if len(np.unique(pairs.state_keys[: problem.episodes.rows])) > most:
        return None
    keys = np.unique(pairs.keys(problem.logged_action[problem.in_horizon]))
    return Table(keys) if len(keys) <= most else None


@dataclass(frozen=True)
class Partition:
    """The groups of an aggregation that hold any of the fitted rows: its cells, numbered from 0."""

    aggregation: Aggregation
    rows_in_group: Ints

    def cells(self, problem: Problem, groups: Cells) -> Cells:
        """[C]: each candidate's cell."""
        sizes = self.rows_in_group[self.rows_in_group > 0]
        cell_of_group = np.full(self.aggregation.size, -1, dtype=np.int32)
        cell_of_group[self.rows_in_group > 0] = np.arange(len(sizes))
        cells = cell_of_group[groups]
        unseen = cells < 0
        if unseen.any():
            # Nothing is known of these, so each joins the largest cell of its state's candidates.
            by_size = np.argsort(sizes, kind="stable").astype(np.int32)
            rank = np.append(np.argsort(by_size), -1).astype(np.int32)
            best = np.maximum.reduceat(rank[cells], problem.choices.offsets[:-1])
            largest = np.where(best >= 0, by_size[best], sizes.argmax()).astype(np.int32)
            np.copyto(cells, largest.repeat(problem.candidate_count), where=unseen)
        return cells


def fit_partition(
    aggregation: Aggregation, pairs: Pairs, learned: NDArray[np.float32], rows: Ints
) -> tuple[Partition, Cells]:
    """The partition in which every cell holds one of the `rows`, and each candidate's cell."""
    groups = aggregation.groups(pairs, learned)
    counts = np.bincount(groups[pairs.problem.logged_action[rows]], minlength=aggregation.size)
    partition = Partition(aggregation, counts)
    return partition, partition.cells(pairs.problem, groups)
