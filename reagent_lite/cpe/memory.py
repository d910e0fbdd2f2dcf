"""Measurements of memory: how earlier actions move a policy's Bellman residuals.

If the features are a Markov state and the value model is right, nothing from earlier steps predicts
the residuals. Only the kind of memory that would bias marginalized DR is looked for: an effect of
the actions in which the policy differs from the behavior policy. So a hidden trait that raises all
of a user's rewards alike, and does no harm, does not show here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe import intervals
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.samples import Sample
from reagent_lite.cpe.weights import Trajectories

_MAX_LAGS = 64
_MAX_RUN = 16
_MIN_ROWS = 15  # the effective rows on which a joint effect is still measured
_CLOSEST_SHARE = 0.01
_RANDOM_FEATURES = 192
_ROWS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Bias:
    """An estimate of what hidden state within so many lags adds to the policy's value."""

    lags: int
    value: float
    error: float

    def z(self, tolerance: float) -> float:
        """By how many standard errors its size exceeds the tolerance."""
        return max(abs(self.value) - tolerance, 0.0) / self.error if self.error else 0.0


@dataclass(frozen=True)
class MemoryTerm:
    """The rows' weighted residuals, set against the ratios of the actions before them."""

    trajectories: Trajectories
    ratio: Floats
    """[N]: how many times as often as the behavior policy the target takes such an action."""
    residual: Floats
    """[N]: weighted, and with a mean of 0."""

    def over(self, lags: int) -> Bias:
        """The first-order effect of all the lags up to this one, as of a stock."""
        layout = self.trajectories
        by_row = layout.earlier_sum(self.ratio - 1, lags) * self.residual
        total = intervals.mean(layout.sum_by_episode(by_row), layout.sample_weight)
        return Bias(lags, total.value, intervals.standard_error(total, layout.unit))

    @cached_property
    def windows(self) -> list[Bias]:
        """`over` the first 1, 2, 4, ... lags."""
        return [self.over(lags) for lags in _doubling(1, most_lags(self.trajectories))]

    def single_lags(self) -> list[Bias]:
        """Each lag alone and undiscounted, as of a delayed cost.

        Without memory the rows' products are uncorrelated, so the errors are not clustered.
        """
        layout, cause, found = self.trajectories, self.ratio - 1, []
        effect = self.residual * layout.row_weight / len(layout)
        effect_squared, cause_squared = effect**2, cause**2
        for lag in range(1, most_lags(layout) + 1):
            too_early = layout.first[layout.lengths >= lag] + lag - 1
            effect[too_early] = effect_squared[too_early] = 0.0
            variance = effect_squared[lag:] @ cause_squared[:-lag]
            found.append(Bias(lag, float(effect[lag:] @ cause[:-lag]), float(np.sqrt(variance))))
        return found

    @cached_property
    def runs(self) -> list[Bias]:
        """The joint effect of the last 2, 3, ... actions, by the product of their ratios.

        Actions that do harm only together barely show to first order. The list ends where too few
        logged rows follow a run of the policy's actions that long.
        """
        layout, found = self.trajectories, []
        product = layout.previous(self.ratio, first=1.0)
        for lags in range(2, min(most_lags(layout), _MAX_RUN) + 1):
            product = layout.previous(self.ratio * product, first=1.0)
            weight = (product * layout.row_weight)[layout.step >= lags]
            if not weight.any() or ((weight / weight.sum()) ** 2).sum() > 1 / _MIN_ROWS:
                break
            found.append(self._among(lags, product))
        return found

    @cached_property
    def closest_histories(self) -> list[Bias]:
        """The effect in the few rows whose longer history is most like the policy's.

        That is where a cost shows that begins only at a high stock.
        """
        layout, found = self.trajectories, []
        share = max(_CLOSEST_SHARE, _MIN_ROWS / len(self.ratio))
        for lags in _doubling(8, most_lags(layout)) if share < 0.5 else []:
            likeness = layout.earlier_sum(self.ratio - 1, lags)
            closest = likeness >= np.quantile(likeness, 1 - share)
            found.append(self._among(lags, closest.astype(np.float64)))
        return found

    def _among(self, lags: int, weight: Floats) -> Bias:
        """The bias if all rows had the mean residual of the few that these weights pick out."""
        layout = self.trajectories
        weight = weight * layout.row_weight
        weight *= layout.row_weight.sum() / len(layout) / weight.sum()
        mean = float(weight @ self.residual / weight.sum())
        scores = np.bincount(layout.unit, layout.sum_by_episode(weight * (self.residual - mean)))
        # So few rows may happen to be alike, so they are taken to vary at least as all rows do.
        typical = np.average(self.residual**2, weights=layout.row_weight)
        variance = max(scores @ scores, typical * (weight @ weight))
        return Bias(lags, mean * float(weight.sum()), float(np.sqrt(variance)))


@dataclass(frozen=True)
class Measurements:
    """All that the Markov check takes from a `MemoryTerm`, without its rows."""

    windows: list[Bias]
    single_lags: list[Bias]
    runs: list[Bias]
    closest_histories: list[Bias]

    def over(self, lags: int) -> Bias:
        """The shortest window with so many lags, or else the longest."""
        return next((each for each in self.windows if each.lags >= lags), self.windows[-1])


def measure(term: MemoryTerm) -> Measurements:
    return Measurements(term.windows, term.single_lags(), term.runs, term.closest_histories)


def pooled(shares: Sequence[float], chunks: Sequence[Measurements]) -> Measurements:
    """The mean over chunks with these shares of the episodes, for the lags that most measure."""

    def pool(of_chunks: list[list[Bias]]) -> list[Bias]:
        sums: dict[int, Floats] = {}
        for share, biases in zip(shares, of_chunks, strict=True):
            for bias in biases:
                terms = share, share * bias.value, (share * bias.error) ** 2
                sums[bias.lags] = sums.get(bias.lags, np.zeros(3)) + terms
        enough = min(sum(shares) / 2, max((each[0] for each in sums.values()), default=0.0))
        return [
            Bias(lags, float(value / share), float(np.sqrt(variance) / share))
            for lags, (share, value, variance) in sorted(sums.items())
            if share >= enough
        ]

    return Measurements(
        pool([each.windows for each in chunks]),
        pool([each.single_lags for each in chunks]),
        pool([each.runs for each in chunks]),
        pool([each.closest_histories for each in chunks]),
    )


def most_lags(layout: Trajectories) -> int:
    return min(int(layout.lengths.max()) - 1, _MAX_LAGS)


def memory_terms(problem: Problem, sample: Sample, *, aggregated: bool) -> list[MemoryTerm]:
    """A policy's three terms, from the most general to the most precise.

    The first is for any effect. The second is for one that is the same whichever action follows.
    The third also takes it to be the same in whichever state the earlier action was taken.
    `aggregated` says that the value model pools distinct states.
    """
    layout, marginal = sample.trajectories, sample.marginal
    assert marginal is not None
    mean_ratio = np.average(marginal.state_ratio, weights=layout.row_weight)
    residuals = np.column_stack([marginal.plain * sample.residual, mean_ratio * sample.residual])
    weighted, even = _centered_on_state(problem, sample, residuals, nonlinear=aggregated).T.copy()
    ratio = marginal.step_ratio
    by_action = _mean_given_action(problem, ratio, marginal.state_ratio * layout.row_weight)
    return [
        MemoryTerm(layout, ratio, weighted),
        MemoryTerm(layout, ratio, even),
        MemoryTerm(layout, by_action, even),
    ]


def _doubling(first: int, last: int) -> list[int]:
    """From `first`, doubling, with `last` at the end."""
    return sorted({min(first << power, last) for power in range(last.bit_length() + 1)})


def _centered_on_state(
    problem: Problem, sample: Sample, residuals: Floats, *, nonlinear: bool
) -> Floats:
    """The residuals, less their ridge regression on the present state.

    Earlier actions shape that state, so a model's errors in it would pass for memory. A `nonlinear`
    regression also has random ReLU features (Rahimi and Recht 2008).
    """
    assert sample.values is not None and sample.marginal is not None
    learned = np.column_stack([sample.values.v, np.log1p(sample.marginal.state_ratio.clip(0))])
    learned = (learned - learned.mean(axis=0)) / learned.std(axis=0).clip(1e-12)
    count, width = len(residuals), problem.features.shape[1] + 2
    rng, units = np.random.default_rng(0), min(_RANDOM_FEATURES, count // 50) if nonlinear else 0
    directions = rng.normal(size=(width, units)) / np.sqrt(width)
    offsets = rng.normal(size=units)

    def inputs(part: slice) -> Floats:
        state = np.hstack([problem.features[problem.rows[part]], learned[part]])
        return np.hstack([np.ones((len(state), 1)), state, (state @ directions + offsets).clip(0)])

    parts = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]
    gram, moments = np.eye(1 + width + units), np.zeros((1 + width + units, residuals.shape[1]))
    gram[0, 0] = 0.0  # the mean is removed in full
    for part in parts:
        root_weight = np.sqrt(sample.trajectories.row_weight[part, None])
        scaled = inputs(part) * root_weight
        gram += scaled.T @ scaled
        moments += scaled.T @ (residuals[part] * root_weight)
    coefficients = np.linalg.solve(gram, moments)
    return np.vstack([residuals[part] - inputs(part) @ coefficients for part in parts])


def _mean_given_action(problem: Problem, ratio: Floats, weight: Floats) -> Floats:
    """[N]: the weighted mean for the row's action, or a linear fit on the action's features."""
    action = problem.choices.candidates[problem.logged_action[problem.rows]]
    if problem.named_actions:
        means = np.bincount(action, weight * ratio) / np.bincount(action, weight).clip(1e-300)
        return np.asarray(means[action])
    inputs = np.column_stack([np.ones(len(action)), action])
    gram = inputs.T @ (inputs * weight[:, None])
    return np.asarray(inputs @ np.linalg.lstsq(gram, inputs.T @ (weight * ratio))[0]).clip(0)
