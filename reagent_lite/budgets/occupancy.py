"""Which logged states a policy would visit, and so what its M metrics average per decision.

The model is FQE's: state-action pairs are grouped into cells, and a cell leads to the next states
of its logged rows. Unlike FQE's, these cells are grown to predict the metrics, and are kept, so
that each further policy costs only some sparse products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from reagent_lite.arrays import Floats
from reagent_lite.budgets.policies import Prediction
from reagent_lite.cpe.fqe.aggregation import Partition, fit_partition, table_of
from reagent_lite.cpe.fqe.bellman import policy_by_cell, thinned
from reagent_lite.cpe.fqe.learned_features import learned_features
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.fqe.trees import Trees
from reagent_lite.cpe.problem import Distribution, Problem

_MAX_TERMS = 500
_ENDLESS = 10_000  # steps
_TOLERANCE = 3e-3


@dataclass(frozen=True)
class Forecast:
    """Of one policy."""

    prediction: Prediction
    by_cell: Any
    """Sparse [S, cells]: the probability that it acts in each cell."""
    metrics: Floats
    """[S, M]: those of its next decision, corrected by the cells' logged metrics."""
    visits: Floats
    """[S]: an episode's discounted visits."""
    mean_reward: float
    discounted_means: Floats
    plain_means: Floats
    """[M]: with every decision counted alike, over episodes as long as the longest logged."""

    @property
    def means(self) -> Floats:
        """[M]: what a limit must hold for."""
        return np.maximum(self.discounted_means, self.plain_means)

    @property
    def regret(self) -> float:
        """The return that it gives up, by the trained Q-values."""
        return float(self.visits @ self.prediction.regret)


class Occupancy:
    """The cells of all partitions are numbered in one sequence. A step takes one at random."""

    def __init__(
        self,
        problem_of: Callable[[Distribution], Problem],
        guide: Prediction,
        of_logged_actions: Floats,
        future: Floats,
        partitions: int,
        rng: np.random.Generator,
    ) -> None:
        """Grow the cells.

        Args:
            problem_of: The episodes with a target policy. Their metrics are the constrained ones.
            guide: A policy like those that will be asked about.
            of_logged_actions: [N, M], the regression's prediction of each row's metrics.
            future: [S, any], what a cell's next states should be alike in.
            partitions: How many to grow, unless the pairs are few enough for a table.
            rng: The source of randomness.
        """
        self._problem_of = problem_of
        self._problem = problem = problem_of(guide.distribution)
        episodes, table = problem.episodes, table_of(Pairs(problem))
        # The trees may split on what the policy spends in a state, which no one feature tells.
        self._hints = None if table else _standardized(guide.metrics)
        self._logged = problem.signals[:, 1:-1]
        rows, pairs = np.arange(episodes.rows), Pairs(problem, self._hints)
        ahead = np.where(
            episodes.next_state[:, None] >= 0, future[episodes.next_state], future[rows]
        )
        columns = self._logged, problem.terminal[:, None], ahead
        targets = np.hstack([_standardized(each) for each in columns])
        learned = learned_features(None, pairs)
        self._partitions: list[Partition] = []
        self._cells, self._sizes = [], []
        for _ in range(1 if table else partitions):
            aggregation = table or Trees(pairs, learned, rows, targets, rng)
            partition, cells = fit_partition(aggregation, pairs, learned, rows)
            self._partitions.append(partition)
            self._cells.append(cells)
            self._sizes.append(int(np.count_nonzero(partition.rows_in_group)))
        firsts = np.cumsum([0, *self._sizes[:-1]])
        self._cell_of_row = np.array([each[problem.logged_action] for each in self._cells])
        self._cell_of_row += firsts[:, None].astype(np.int32)
        self._fit_metrics(of_logged_actions)
        self._reward = self._cell_means(problem.signals[:, :1])[:, 0]
        self._fit_steps()

    def forecast(self, prediction: Prediction) -> Forecast:
        by_cell = self._by_cell(prediction.distribution)
        metrics = prediction.metrics * self._slope + by_cell @ self._remainder
        visits = plain = self._start
        if self._longest > 1:
            by_cell = self._by_cell(prediction.distribution, thin=True)
            forward = by_cell.T, self._next_states.T

            def visited(going_on: Floats, steps: int) -> Floats:
                return _series(
                    self._start, lambda d: forward[1] @ (going_on * (forward[0] @ d)), steps
                )

            visits = visited(self._discount, self._horizon)
            plain = visited(self._survival, self._longest)
        means = (each @ metrics / each.sum() for each in (visits, plain))
        reward = float(visits @ (by_cell @ self._reward) / visits.sum())
        return Forecast(prediction, by_cell, metrics, visits, reward, *means)

    def values(self, forecast: Forecast) -> Floats:
        """[S, M + 1]: the discounted sums of each metric less its mean, and of the regret.

        A longer episode adds decisions as well as metrics, so only their excess counts.
        """

        def backup(values: Floats) -> Floats:
            return np.asarray(forecast.by_cell @ (self._discount * (self._next_states @ values)))

        terms = [*(forecast.metrics - forecast.discounted_means).T, forecast.prediction.regret]
        return np.column_stack([_series(each, backup, self._horizon) for each in terms])

    def later_effects(self, forecast: Forecast, values: Floats) -> Floats:
        """[N, M + 1]: the values that followed each row, less those that the policy expects."""
        expected = forecast.by_cell @ (self._discount[:, None] * (self._next_states @ values))
        return np.asarray(self._next_values(values) - expected[: len(self._logged)])

    def standard_errors(self, forecast: Forecast, values: Floats) -> Floats:
        """[M]: of `discounted_means`, from the first states and from the cells' rows."""
        problem, episodes, values = self._problem, self._problem.episodes, values[:, :-1]
        ratio = forecast.visits @ forecast.by_cell / self._cell_totals(np.ones(episodes.rows))
        known = episodes.complete
        later = self._next_values(values)
        noise = self._residual + known[:, None] * later
        influence = (self._start[:, None] * values)[: episodes.rows]
        means = self._cell_means(noise)
        for cell in self._cell_of_row:
            influence += (problem.row_weight * ratio[cell])[:, None] * (noise - means[cell])
        unit = np.unique(episodes.unit, return_inverse=True)[1][episodes.episode_of_row]
        scores = np.array([np.bincount(unit, each) for each in influence.T])
        return np.asarray(np.linalg.norm(scores, axis=1) / forecast.visits.sum())

    def _next_values(self, values: Floats) -> Floats:
        next_state = self._problem.episodes.next_state
        return ((next_state >= 0) * self._problem.discount)[:, None] * values[next_state]

    def _fit_metrics(self, predicted: Floats) -> None:
        """A pair's metric is its cell's mean, moved by the regression as far as that holds true
        within cells."""
        of_logged, of_predicted = self._cell_means(self._logged), self._cell_means(predicted)
        weight = self._problem.row_weight[:, None]
        spread = predicted - of_predicted[self._cell_of_row]
        covariance = (weight * spread * self._logged).sum(axis=(0, 1))
        variance = (weight * spread**2).sum(axis=(0, 1))
        varies = variance > 1e-9 * (weight * predicted**2).sum(axis=0)
        self._slope = (covariance / np.where(varies, variance, np.inf)).clip(0, 1)
        self._remainder = of_logged - self._slope * of_predicted
        self._residual = self._logged - self._slope * predicted

    def _fit_steps(self) -> None:
        problem, episodes = self._problem, self._problem.episodes
        first = episodes.offsets[:-1]
        start = problem.sample_weight * (episodes.from_start | ~episodes.from_start.any())
        self._start = np.zeros(len(episodes.states))
        self._start[first] = start / start.sum()
        longest = int(np.diff(episodes.offsets).max())
        self._longest = max(longest, 2) if (episodes.next_state >= 0).any() else 1
        self._horizon = min(problem.horizon or _ENDLESS, problem.time_limit or _ENDLESS)

        # A row at a time limit does not show whether the episode would have gone on.
        informative = (episodes.step + 1 != problem.time_limit) * 1.0
        total = self._cell_totals(informative).clip(1e-300)
        self._survival = self._cell_totals(informative * (1 - problem.terminal)) / total
        self._discount = self._cell_totals(informative * problem.discount) / total

        # A row without a next state stands still, but only if its cell has no other.
        has_next = episodes.next_state >= 0
        destination = np.where(has_next, episodes.next_state, np.arange(episodes.rows))
        mass = np.where(has_next, 1.0, 1e-9)
        cells, copies = self._cell_of_row.ravel(), len(self._cell_of_row)
        share = np.tile(mass * problem.row_weight, copies) / self._cell_totals(mass)[cells]
        shape = sum(self._sizes), len(episodes.states)
        self._next_states = csr_array((share, (cells, np.tile(destination, copies))), shape)

    def _cell_totals(self, of_rows: Floats) -> Floats:
        weighted = np.tile(of_rows * self._problem.row_weight, len(self._cell_of_row))
        return np.asarray(np.bincount(self._cell_of_row.ravel(), weighted), dtype=np.float64)

    def _cell_means(self, of_rows: Floats) -> Floats:
        totals = np.column_stack([self._cell_totals(each) for each in of_rows.T])
        return totals / self._cell_totals(np.ones(len(of_rows)))[:, None]

    def _by_cell(self, distribution: Distribution, *, thin: bool = False) -> Any:
        problem, cells = self._problem, self._cells
        if problem.episodes.choices is None:  # the policy's draws are new candidates
            problem = self._problem_of(distribution)
            pairs, matrix = Pairs(problem, self._hints), problem.targets[0].matrix
            learned = learned_features(None, pairs)
            cells = [
                p.cells(problem, p.aggregation.groups(pairs, learned)) for p in self._partitions
            ]
        else:
            served = np.asarray(distribution)
            if problem.duplicates:
                served = problem.duplicates.sum_copies(served)
            matrix = csr_array((served, np.arange(len(served)), problem.choices.offsets), copy=True)
            matrix.eliminate_zeros()
        if thin:
            matrix = thinned(matrix)
        parts = [policy_by_cell(matrix, *pair) for pair in zip(cells, self._sizes, strict=True)]
        return hstack(parts, format="csr") / len(parts)


def _series(first: Floats, advance: Callable[[Floats], Floats], steps: int) -> Floats:
    """The sum of so many terms, each `advance` of the one before.

    Once the chain has mixed, each term is a multiple of the last, and the rest is a geometric sum.
    """
    total, term = first.copy(), first
    for done in range(1, steps):
        previous, term = term, advance(term)
        size = previous @ previous
        if size == 0:
            break
        ratio, remaining = float(np.clip(term @ previous / size, 0, 1)), steps - done
        rest = remaining if ratio == 1 else (1 - ratio**remaining) / (1 - ratio)
        misfit = np.abs(term - ratio * previous).sum() * rest
        if done == _MAX_TERMS or misfit <= _TOLERANCE * np.abs(total + rest * term).sum():
            return total + rest * term
        total += term
    return total


def _standardized(columns: Floats) -> Floats:
    spread = columns.std(axis=0)
    return np.asarray((columns - columns.mean(axis=0)) / np.where(spread > 0, spread, 1))
