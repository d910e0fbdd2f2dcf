"""Everything that sets the width of an interval.

An estimator gives its influence function: each episode's first-order effect on the estimate. The
interval is the estimate plus or minus a quantile times the cluster-robust standard error of those
effects. Each adjustment to that is one function here. It either cites its source, or is marked
"Ablated": `python -m benchmarks.cpe_ablation` switches it off and counts what goes wrong.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe.report import Interval
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories
from reagent_lite.pages import UNBOUNDED

LEVEL = 0.95
POWER = 0.8
"""The power for which a report says how much more data is needed."""
DIAGNOSTIC_LEVEL = 0.999
"""The level at which a diagnostic tells a fault from bad luck."""

_LARGEST = 1e100  # so that a variance still fits in float64
_ENOUGH_EVENTS = 20  # from about this many, the weighted rows estimate their own variance well
_SECOND_ORDER = 1 / 3  # the share of a model's error that is assumed to outlast its correction
_AGGREGATION_ERROR = 0.05  # the relative error that a value from trees is assumed to have


@dataclass(frozen=True)
class Estimate:
    """A value with its sampling error. Sums and differences are paired by episode."""

    value: float
    influence: Floats
    """[E]: each episode's first-order effect on the value."""
    extra_variance: float = 0.0
    """Variance that the influences do not show. It adds up in a difference too."""
    shared_error: float = 0.0
    """The signed standard deviation of an error common to all estimates, which can cancel."""
    model_error: Floats | float = 0.0
    """If the models saw only a sample, each of its units' effect on the value through them."""

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value + other.value,
            self.influence + other.influence,
            self.extra_variance + other.extra_variance,
            self.shared_error + other.shared_error,
            self.model_error + other.model_error,
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(
            -other.value,
            -other.influence,
            other.extra_variance,
            -other.shared_error,
            -other.model_error,
        )

    @property
    def is_finite(self) -> bool:
        return bool(abs(self.value) + np.abs(self.influence).max() < _LARGEST)


def mean(values: Floats, sample_weight: Floats) -> Estimate:
    """The weighted mean of one number an episode, linearized as a ratio of two sums."""
    share = sample_weight / sample_weight.sum()
    value = float((sample_weight * values).sum() / sample_weight.sum())
    return Estimate(value, share * (values - value))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """The paired difference. It is exactly 0 if only rounding tells the two apart."""
    gap = first - second
    size = abs(second.value) + np.abs(second.influence).sum()
    if abs(gap.value) + np.abs(gap.influence).sum() <= 1e-9 * size:
        return Estimate(0.0, np.zeros_like(gap.influence))
    return gap


def without(estimate: Estimate, dropped: Bools) -> Estimate:
    """To first order, the estimate if these episodes had not been logged."""
    value = estimate.value - float(estimate.influence[dropped].sum())
    return replace(estimate, value=value, influence=np.where(dropped, 0.0, estimate.influence))


def ratio(numerator: Estimate, denominator: Estimate) -> Estimate:
    """The ratio of two estimates from the same episodes, by the delta method."""
    scale, value = denominator.value, numerator.value / denominator.value
    return Estimate(
        value,
        (numerator.influence - value * denominator.influence) / scale,
        (numerator.extra_variance + value**2 * denominator.extra_variance) / scale**2,
        (numerator.shared_error - value * denominator.shared_error) / scale,
        (numerator.model_error - value * denominator.model_error) / scale,
    )


# From an estimate to its interval.


def standard_error(estimate: Estimate, unit: Ints) -> float:
    """The cluster-robust standard error (Liang and Zeger 1986). One unit gives infinity."""
    scores = np.bincount(unit, estimate.influence)
    if len(scores) < 2:
        return np.inf
    sampling_variance = scores @ scores * len(scores) / (len(scores) - 1)
    model_variance = estimate.shared_error**2 + np.square(estimate.model_error).sum()
    return float(np.sqrt(sampling_variance + estimate.extra_variance + model_variance))


def bounds(
    estimate: Estimate, unit: Ints, level: float = LEVEL, comparisons: int = 1
) -> tuple[float, float]:
    """The ends of an interval that holds at this level, together with `comparisons - 1` others."""
    error = standard_error(estimate, unit)
    if error == 0 or not np.isfinite(error):
        return estimate.value - error, estimate.value + error
    scores = np.bincount(unit, estimate.influence) / error
    upper = (1 + bonferroni(level, comparisons)) / 2
    quantile = float(stdtrit(satterthwaite_degrees_of_freedom(scores), upper))
    # The expansion for skew grows with the square of the quantile and is poor far in the tail. So
    # its quantile stops at 2, raised only by as much as the correction for comparisons needs.
    limit = 2.0 * float(ndtri(upper) / ndtri((1 + level) / 2))
    shift = cornish_fisher_shift(scores, min(quantile, limit))
    return (
        estimate.value - (quantile + max(-shift, 0)) * error,
        estimate.value + (quantile + max(shift, 0)) * error,
    )


def interval(
    estimate: Estimate, unit: Ints, possible: tuple[float, float], comparisons: int = 1
) -> Interval:
    """The reported interval. It is cut to the `possible` range, unless the value is outside it."""
    low, high = bounds(estimate, unit, LEVEL, comparisons)
    least, most = possible
    if least <= estimate.value <= most:
        low, high = max(low, least), min(high, most)
    if not np.isfinite(high - low):  # one unit and an unbounded return; JSON has no infinity
        low, high = max(low, -UNBOUNDED), min(high, UNBOUNDED)
    return Interval(value=estimate.value, low=low, high=high)


def excludes(estimate: Estimate, unit: Ints, expected: float, margin: float = 0.0) -> bool:
    """Whether the estimate is further from `expected` than both the margin and chance allow."""
    low, high = bounds(estimate, unit, DIAGNOSTIC_LEVEL)
    return abs(estimate.value - expected) > margin and not low <= expected <= high


def bonferroni(level: float, comparisons: int) -> float:
    """The level for each of several intervals, so that all hold at once (Dunn 1961)."""
    return 1 - (1 - level) / comparisons


def satterthwaite_degrees_of_freedom(scores: Floats) -> float:
    """Fewer degrees of freedom when the variance rests on few units (Satterthwaite 1946).

    `scores` are the units' influences over the standard error, so their squares add up to about
    1. A scaled chi-square with the variance of that sum has 2 / variance degrees of freedom.
    """
    squares = scores * scores
    variance = float(squares @ squares - squares.sum() ** 2 / len(scores))
    return min(len(scores) - 1, 2 / max(variance, 1e-12))


def cornish_fisher_shift(scores: Floats, quantile: float) -> float:
    """How far skew moves a studentized mean's quantile (Hall 1992). Only the long side grows."""
    return float((scores * scores) @ scores) * (2 * quantile**2 + 1) / 6


# Adjustments for large importance weights.


def leverage_correction(weights: ImportanceWeights) -> Floats:
    """[N]: the factor from a residual to the leave-one-out one (HC3; MacKinnon and White 1985).

    A heavy row pulls its step's weighted mean toward itself, which shrinks its own residual. The
    factor is 1 under the behavior policy, and at most 20 for a row that has all the weight.
    """
    layout = weights.trajectories
    return (1 - layout.row_weight / layout.population) / np.maximum(1 - weights.normalized, 0.05)


def rare_event_variance(chunks: Iterable[tuple[ImportanceWeights, Floats]], steps: int) -> float:
    """Extra variance for large weights whose rows happened to have small residuals. Ablated.

    With one click in a hundred rows, the few heavy rows mostly have none, and the estimate looks
    precise. So each heavy row is assumed to have its step's typical squared residual.
    Each chunk gives its weights and its residuals.
    """
    sums = np.zeros((8, steps))
    for weights, residual in chunks:
        layout = weights.trajectories
        # Sampling weights may depend on the reward, so they belong with the residual.
        weight, scaled = weights.normalized / layout.row_weight, residual * layout.row_weight
        terms = _rare_event_terms(weight, scaled, layout.population)
        sums += [np.bincount(layout.step, term, steps) for term in terms]
    return _rare_event_variance(sums)


def pooled_rare_event_variance(
    chunks: Callable[[], Iterable[tuple[Trajectories, Floats, Floats]]],
) -> float:
    """`rare_event_variance` for marginal weights, which treat all the steps as one."""
    total, row_weight, rows, episodes = 0.0, 0.0, 0, 0
    for layout, weight, _ in chunks():
        total += float(layout.row_weight @ np.abs(weight))
        row_weight += float(layout.row_weight.sum())
        rows, episodes = rows + len(weight), episodes + len(layout)
    mean_row_weight, sums = row_weight / rows, np.zeros((8, 1))
    for layout, weight, residual in chunks():
        share = np.abs(weight) * mean_row_weight / (total or 1.0)
        terms = _rare_event_terms(share, residual * layout.row_weight / mean_row_weight, rows)
        sums[:, 0] += [term.sum() for term in terms]
    return (total / episodes) ** 2 * _rare_event_variance(sums)


def _rare_event_terms(weight: Floats, residual: Floats, count: int) -> list[Floats]:
    """For each row, what `_rare_event_variance` needs the sums of."""
    squares, excess = residual**2, (weight - 1 / count).clip(0) ** 2
    with np.errstate(over="ignore"):
        unweighted = [np.ones(len(weight)), squares, squares**2]
    return [*unweighted, weight, weight**2, weight * squares, excess, excess * squares]


def _rare_event_variance(sums: Floats) -> float:
    rows, squares, fourth_powers, weight, weight_squares, weighted_squares, excess, seen = sums
    weighted = weighted_squares / np.where(weight > 0, weight, 1.0)
    # If the weight is on too few rows to expect many events, the unweighted rows say what is
    # typical. A residual that comes once in k rows has a kurtosis of k.
    concentration = (np.sqrt(fourth_powers) / squares.clip(1e-300)).clip(max=1) ** 2
    events = weight**2 / weight_squares.clip(1e-300) / (rows * concentration).clip(1)
    typical = weighted + (squares / rows - weighted).clip(0) / (1 + events / _ENOUGH_EVENTS)
    return max(float(excess @ typical - seen.sum()), 0.0)


# Adjustments for the error of the value model.


def memory_remainder_variance(memory: Estimate, unit: Ints) -> float:
    """Extra variance for the effect of hidden state beyond the first order. Ablated.

    It is taken to be half as large as the correction, where that exceeds two standard errors.
    """
    return max(memory.value**2 - (2 * standard_error(memory, unit)) ** 2, 0.0) / 4


def with_model_variance(direct: Estimate, correction: Estimate) -> Estimate:
    """DM with the sampling error of the fitted model, not only that of the first states.

    `correction` is the mean of the Bellman residuals weighted by density ratios. Its influence is
    the model's part of the efficient influence function (Kallus and Uehara 2020).
    """
    influence = direct.influence + correction.influence
    variance = residual_bias_variance(correction)
    return Estimate(direct.value, influence, variance, model_error=correction.model_error)


def sampled_model_error(correction: Estimate, unit: Ints, in_sample: Ints) -> Floats:
    """The `model_error` of a model that was fitted only on the episodes `in_sample`.

    However many episodes it scores, it is only as precise as its correction is on those. With this
    error the variance is that of the sample.
    """
    share = len(in_sample) / len(unit)
    sampled_unit = np.unique(unit[in_sample], return_inverse=True)[1]
    error: Floats = np.bincount(sampled_unit, correction.influence[in_sample]) / share
    return error * float(np.sqrt(1 - share))


def second_order(correction: Estimate) -> Estimate:
    """A correction, with the `model_error` that remains after it. `benchmarks.size` tests it.

    It removes a model's error to first order. What remains is the product of the errors of the
    values and of the weights, which more streamed rows do not shrink.
    """
    return replace(correction, model_error=_SECOND_ORDER * correction.model_error)


def residual_bias_variance(correction: Estimate) -> float:
    """Extra variance for DM, so that its interval reaches its own corrected value. Ablated."""
    return (correction.value / 2) ** 2


def bootstrap_drift_variance(late_residual: Floats, visits: float) -> float:
    """Extra variance for the model's bias after truncation, which no weight corrects. Ablated.

    The model is assumed to go on erring as it does in the last third of the logged steps, for the
    `visits` discounted steps that an average episode still has to go. `late_residual` is each
    episode's part in the mean residual of those steps.
    """
    drift = late_residual * visits
    # The square of a sum overstates the squared bias by the sum of the squares.
    return max(float(drift.sum() ** 2 - drift @ drift), 0.0)


def aggregation_error(bootstrapped_value: float) -> float:
    """The standard deviation of the value that trees supply after truncation. Ablated.

    A leaf pools states whose futures differ, and the residuals need not show that bias.
    """
    return _AGGREGATION_ERROR * bootstrapped_value


def covering(biased: Interval, unbiased: Interval) -> Interval:
    """MAGIC's interval, stretched over WDR's: its variance omits the bias it accepts. Ablated."""
    low, high = min(biased.low, unbiased.low), max(biased.high, unbiased.high)
    return Interval(value=biased.value, low=low, high=high)


def stress_range(found: Interval, stressed: Floats, possible: tuple[float, float]) -> Interval:
    """The interval of `mdr_memory`, stretched over the values that the stress test gives. Ablated.

    Its variance omits the hidden state that is too faint to fail the Markov check, and that is too
    slow or too far from linear for the memory correction.
    """
    low, high = map(float, np.clip([stressed.min(), stressed.max()], *possible))
    return Interval(value=found.value, low=min(found.low, low), high=max(found.high, high))


def widened(estimate: Estimate, variance: float, shared_error: float = 0.0) -> Estimate:
    """The estimate with one of the allowances above."""
    return replace(
        estimate,
        extra_variance=estimate.extra_variance + variance,
        shared_error=estimate.shared_error + shared_error,
    )
