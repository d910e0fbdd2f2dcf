"""Measurements of memory: how earlier actions move a policy's Bellman residuals.

If the features are a Markov state and the value model is right, nothing from earlier steps predicts
the residuals. Only the kind of memory that would bias marginalized DR is looked for: an effect of
the actions in which the policy differs from the behavior policy. So a hidden trait that raises all
of a user's rewards alike, and does no harm, does not show here.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from reagent_lite.arrays import Floats
from reagent_lite.cpe import intervals
from reagent_lite.cpe.estimators import Sample
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.weights import Trajectories

_MAX_LAGS = 64
_MAX_FIT_ROWS = 100_000


@dataclass(frozen=True)
class MemoryTerm:
    """A first-order estimate of the bias: each row's `effect` times the earlier rows' `cause`."""

    trajectories: Trajectories
    cause: Floats
    """[N]: how much more often than the behavior policy the target takes such an action, less 1."""
    effect: Floats
    """[N]: the weighted residual."""

    def over(self, lags: int) -> Estimate:
        """The term for all the lags up to this one."""
        layout = self.trajectories
        earlier = layout.earlier_sum(self.cause, lags)
        return intervals.mean(layout.sum_by_episode(earlier * self.effect), layout.sample_weight)

    def by_lag(self) -> tuple[Floats, Floats]:
        """Each single lag's term, undiscounted, and its standard error if there is no memory.

        The products are then uncorrelated, so their variance needs no clustering.
        """
        layout = self.trajectories
        effect = self.effect * layout.row_weight / len(layout)
        effect_squared, cause_squared = effect**2, self.cause**2
        values, variances = np.zeros((2, most_lags(layout)))
        for lag in range(1, len(values) + 1):
            too_early = layout.first[layout.lengths >= lag] + lag - 1
            effect[too_early] = effect_squared[too_early] = 0.0
            values[lag - 1] = effect[lag:] @ self.cause[:-lag]
            variances[lag - 1] = effect_squared[lag:] @ cause_squared[:-lag]
        return values, np.sqrt(variances)


@dataclass(frozen=True)
class MemoryTerms:
    """One policy's terms, from the most general to the most precise."""

    general: MemoryTerm
    of_any_action: MemoryTerm
    """For an effect that is the same whichever action follows, such as a delayed cost."""
    of_action_rates: MemoryTerm
    """For such an effect, if it is also the same in whichever state the action was taken."""

    def all(self) -> tuple[MemoryTerm, ...]:
        return self.general, self.of_any_action, self.of_action_rates


def most_lags(layout: Trajectories) -> int:
    return min(int(layout.lengths.max()) - 1, _MAX_LAGS)


def memory_terms(problem: Problem, sample: Sample) -> MemoryTerms:
    layout, marginal = sample.trajectories, sample.marginal
    assert marginal is not None
    residual, cause = _centered_residual(problem, sample), marginal.step_ratio - 1
    evenly_weighted = residual * np.average(marginal.state_ratio, weights=layout.row_weight)
    by_action = _mean_given_action(problem, cause, marginal.state_ratio * layout.row_weight)
    return MemoryTerms(
        MemoryTerm(layout, cause, marginal.plain * residual),
        MemoryTerm(layout, cause, evenly_weighted),
        MemoryTerm(layout, by_action, evenly_weighted),
    )


def scan(terms: list[MemoryTerm], tolerance: float, level: float) -> tuple[float, int]:
    """Test that no term exceeds the tolerance.

    A stock shows in the sum of the first 1, 2, 4, ... lags, and a delayed effect in a single lag.
    The sums and the single lags each get half the level, and share it equally (Bonferroni).

    Returns:
        The p-value, and the lags within which memory shows at this level (0 if none does).
    """
    layout = terms[0].trajectories
    most = most_lags(layout)
    windows = np.unique(np.minimum(2 ** np.arange(most.bit_length() + 1), most))

    def by_window(term: MemoryTerm) -> tuple[Floats, Floats]:
        sums = [term.over(int(lags)) for lags in windows]
        errors = [intervals.standard_error(each, layout.unit) for each in sums]
        return np.array([each.value for each in sums]), np.array(errors)

    def z_and_p(by_term: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
        values, errors = np.array(by_term).swapaxes(0, 1)
        z = (np.abs(values) - tolerance).clip(0) / np.where(errors > 0, errors, np.inf)
        two_sided = 2 * ndtr(-z.max(axis=0))
        return z.max(axis=0), two_sided * 2 * z.size

    z_of_sums, p_of_sums = z_and_p([by_window(term) for term in terms])
    _, p_of_singles = z_and_p([term.by_lag() for term in terms])
    reaches = [0, *(1 + np.flatnonzero(p_of_singles < level))]
    if p_of_sums.min() < level:
        reaches.append(windows[z_of_sums.argmax()])
    return float(min(p_of_sums.min(), p_of_singles.min(), 1.0)), int(max(reaches))


def _centered_residual(problem: Problem, sample: Sample) -> Floats:
    """[N]: the residual less its linear fit on the present state.

    Earlier actions shape the state, so a model's errors in that state would pass for memory.
    """
    assert sample.values is not None
    value, residual = sample.values.v, sample.residual
    value = (value - value.mean()) / (value.std() or 1.0)
    fit = slice(None, None, 1 + len(value) // _MAX_FIT_ROWS)
    inputs = np.column_stack([problem.features[problem.rows[fit]], value[fit]])
    weight = sample.trajectories.row_weight[fit]
    inputs -= np.average(inputs, axis=0, weights=weight)
    gram = inputs.T @ (inputs * weight[:, None]) + np.eye(inputs.shape[1])
    slopes = np.linalg.solve(gram, inputs.T @ (weight * residual[fit]))
    fitted = (problem.features @ slopes[:-1].astype(np.float32))[problem.rows] + slopes[-1] * value
    centered: Floats = residual - fitted
    return centered - np.average(centered, weights=sample.trajectories.row_weight)


def _mean_given_action(problem: Problem, values: Floats, weight: Floats) -> Floats:
    """[N]: the weighted mean for the row's action, or a linear fit on the action's features."""
    action = problem.choices.candidates[problem.logged_action[problem.rows]]
    if problem.named_actions:
        means = np.bincount(action, weight * values) / np.bincount(action, weight).clip(1e-300)
        return np.asarray(means[action])
    inputs = np.column_stack([np.ones(len(action)), action])
    gram = inputs.T @ (inputs * weight[:, None])
    return np.asarray(inputs @ np.linalg.lstsq(gram, inputs.T @ (weight * values))[0])
