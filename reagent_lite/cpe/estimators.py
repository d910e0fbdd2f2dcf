"""The estimators: pure functions of a `Sample`, listed in `ESTIMATORS`.

docs/evaluation.md has their formulas. To add one, write its function and give it a row in the
table: the report, the page and `estimate` all read that table.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import nnls

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe import intervals
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.marginal import MarginalWeights
from reagent_lite.cpe.report import EvidenceKind, Interval
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories

_MAGIC_RETURNS = 16


@dataclass(frozen=True)
class Bootstrap:
    """How a value model continues the truncated episodes."""

    truncated: Bools
    """[E]: the episode has a value after its last row."""
    value: Floats
    """[E]: that value, discounted to the last row; 0 for the other episodes."""
    density_ratio: Floats
    """[N]: the policy's discounted visits to the row's pair after truncation, over the logs'."""
    aggregated: bool
    """Whether the model pools distinct states."""
    value_before: float = 0.0
    value_after: float = 0.0
    """The model's mean return from the start, split where the logs would have been truncated."""


@dataclass(frozen=True)
class Values:
    """A value model's predictions for one policy. It must not have been fitted on these rows."""

    q: Floats
    """[N]: the value of the logged action."""
    v: Floats
    """[N]: the value of the state."""
    density_ratio: Floats | None = None
    """[N]: the policy's discounted visits to the row's state-action pair, over the logs'."""
    bootstrap: Bootstrap | None = None
    state_ratio: Floats | None = None
    """[N]: the policy's discounted visits to the row's state, over the logs'."""


@dataclass(frozen=True)
class Sample:
    """All that the estimators know of one policy and one reward."""

    trajectories: Trajectories
    reward: Floats
    """[N]"""
    weights: ImportanceWeights | None = None
    values: Values | None = None
    memory_lags: int = 0
    """How many earlier steps `mdr_memory` corrects for."""

    def mean(self, by_episode: Floats) -> Estimate:
        return intervals.mean(by_episode, self.trajectories.sample_weight)

    @property
    def bootstrap(self) -> Bootstrap | None:
        return self.values.bootstrap if self.values else None

    @cached_property
    def marginal(self) -> MarginalWeights | None:
        """None without importance weights, or without a model that gives state ratios."""
        if self.weights is None or self.values is None or self.values.state_ratio is None:
            return None
        layout, state_ratio = self.trajectories, self.values.state_ratio
        if layout.lengths.max() == 1 and self.bootstrap is None:
            state_ratio = np.ones(len(layout))  # every policy meets the logged first states
        return MarginalWeights(layout, self.weights.step_ratio, state_ratio)

    @cached_property
    def bootstrapped_reward(self) -> Floats:
        """[N]: the reward, plus the bootstrap value on the last row of a truncated episode."""
        reward = self.reward.astype(np.float64)
        if self.bootstrap:
            reward[self.trajectories.last] += self.bootstrap.value
        return reward

    @cached_property
    def residual(self) -> Floats:
        """[N]: the Bellman residual, r + gamma V(s') - Q(s, a)."""
        assert self.values is not None
        next_value = self.trajectories.discount * np.roll(self.values.v, -1)
        next_value[self.trajectories.last] = 0.0
        return self.bootstrapped_reward + next_value - self.values.q

    def correction(self, density_ratio: Floats) -> Estimate:
        """What the residuals say must be added to a value that has these density ratios."""
        return self.mean(self.trajectories.sum_by_episode(density_ratio * self.residual))


def logged(sample: Sample) -> Estimate:
    """The mean logged return. `sample.values` is a model of the behavior policy."""
    estimate = sample.mean(sample.trajectories.returns(sample.bootstrapped_reward))
    return _with_bootstrap_error(estimate + _bootstrap_correction(sample), sample)


def dm(sample: Sample) -> Estimate:
    """The direct method: the model's mean value of the first states."""
    assert sample.values is not None
    if sample.values.density_ratio is None:
        return _first_value(sample)
    correction = sample.correction(sample.values.density_ratio)
    return intervals.with_model_variance(_first_value(sample), correction)


def ips(sample: Sample) -> Estimate:
    """Per-decision importance sampling (Precup, Sutton and Singh 2000)."""
    estimate = _weighted_sum(sample, sample.bootstrapped_reward)
    return _with_bootstrap_error(estimate + _bootstrap_correction(sample), sample)


def wips(sample: Sample) -> Estimate:
    """Weighted per-decision importance sampling: each step's weights add up to 1."""
    (estimate,) = _normalized_sums(sample, sample.bootstrapped_reward)
    return _with_bootstrap_error(estimate + _bootstrap_correction(sample), sample)


def dr(sample: Sample) -> Estimate:
    """Doubly robust (Dudík, Langford and Li 2011; Jiang and Li 2016)."""
    estimate = _first_value(sample) + _weighted_sum(sample, sample.residual)
    return _with_bootstrap_error(estimate + _bootstrap_correction(sample), sample)


def wdr(sample: Sample) -> Estimate:
    """Weighted doubly robust (Thomas and Brunskill 2016): each step's weights add up to 1."""
    (weighted_residuals,) = _normalized_sums(sample, sample.residual)
    estimate = _first_value(sample) + weighted_residuals
    return _with_bootstrap_error(estimate + _bootstrap_correction(sample), sample)


def magic(sample: Sample) -> Estimate:
    """The blend of j-step returns with the least estimated squared error (Thomas and Brunskill).

    The j-step return is WDR for j steps and DM after them, so they run from DM to WDR.
    """
    layout, direct = sample.trajectories, _first_value(sample)
    steps = np.geomspace(1, layout.lengths.max(), _MAGIC_RETURNS).round().astype(np.int64)
    sums = _normalized_sums(sample, sample.residual, np.unique(steps))
    returns = [direct, *(direct + each for each in sums)]
    returns[-1] += _bootstrap_correction(sample)

    points = np.array([each.value for each in returns])
    influences = np.array([each.influence for each in returns])
    scores = np.array([np.bincount(layout.unit, each) for each in influences])
    # A return's bias is estimated by its distance from the 50% interval of WDR.
    half_width = 0.674 * intervals.standard_error(returns[-1], layout.unit)
    bias = np.maximum(np.abs(points - points[-1]) - half_width, 0)
    blend = minimize_on_simplex(scores @ scores.T + np.outer(bias, bias))
    return _with_bootstrap_error(Estimate(float(blend @ points), blend @ influences), sample)


def mdr(sample: Sample) -> Estimate:
    """Marginalized DR (Kallus and Uehara 2020). It is biased unless the state is Markov."""
    assert sample.marginal is not None
    return _marginalized(sample, sample.marginal.plain)


def mdr_memory(sample: Sample) -> Estimate:
    """Marginalized DR, corrected to first order for what the state omits of the earlier steps."""
    assert sample.marginal is not None
    memory = sample.marginal.memory(sample.memory_lags)
    correction = sample.correction(memory)
    remainder = intervals.memory_remainder_variance(correction, sample.trajectories.unit)
    return intervals.widened(_marginalized(sample, sample.marginal.plain + memory), remainder)


def corrected_dm(sample: Sample) -> Estimate:
    """Marginalized DR with the model's own state-action ratios, which need no propensities.

    Only checkpoint selection uses it.
    """
    assert sample.values is not None and sample.values.density_ratio is not None
    return _first_value(sample) + sample.correction(sample.values.density_ratio)


@dataclass(frozen=True)
class Estimator:
    compute: Callable[[Sample], Estimate]
    needs_weights: bool
    needs_model: bool
    needs_match: bool = False
    """It is 0 / 0 unless some logged episode has a weight above zero."""
    one_step_name: str | None = None
    """Its name as an estimator of the immediate reward, if it is reported as one."""
    interval_covers: str | None = None
    """An unbiased estimator whose interval this one's must include."""
    evidence: EvidenceKind = "importance_weights"
    """What a verdict on it would rest on."""

    def applies_to(self, sample: Sample) -> bool:
        if self.needs_model and sample.values is None:
            return False
        if self.evidence == "marginal_weights":
            return sample.marginal is not None
        if sample.weights is None:
            return not self.needs_weights
        return not self.needs_match or sample.weights.effective_sample_size > 0


ESTIMATORS = {
    "dm": Estimator(
        dm, needs_weights=False, needs_model=True, one_step_name="dm", evidence="model"
    ),
    "ips": Estimator(ips, needs_weights=True, needs_model=False, one_step_name="ips"),
    "wips": Estimator(
        wips, needs_weights=True, needs_model=False, needs_match=True, one_step_name="snips"
    ),
    "dr": Estimator(dr, needs_weights=True, needs_model=True, one_step_name="dr"),
    "wdr": Estimator(wdr, needs_weights=True, needs_model=True),
    "magic": Estimator(magic, needs_weights=True, needs_model=True, interval_covers="wdr"),
    "mdr": Estimator(mdr, needs_weights=True, needs_model=True, evidence="marginal_weights"),
    "mdr_memory": Estimator(
        mdr_memory, needs_weights=True, needs_model=True, evidence="marginal_weights"
    ),
}


def estimate_all(sample: Sample) -> dict[str, Estimate]:
    """By name, each estimator that applies and does not overflow."""
    usable = {name: each for name, each in ESTIMATORS.items() if each.applies_to(sample)}
    estimates = {name: estimator.compute(sample) for name, estimator in usable.items()}
    return {name: estimate for name, estimate in estimates.items() if estimate.is_finite}


def with_intervals(
    estimates: dict[str, Estimate], unit: Ints, possible: tuple[float, float], comparisons: int = 1
) -> dict[str, Interval | None]:
    """An entry for every estimator: None for those that gave no estimate."""
    found = {
        name: intervals.interval(estimate, unit, possible, comparisons)
        for name, estimate in estimates.items()
    }
    for name in estimates:
        if (unbiased := ESTIMATORS[name].interval_covers) in found:
            found[name] = intervals.covering(found[name], found[unbiased])
    return {name: found.get(name) for name in ESTIMATORS}


def estimate_one_step(sample: Sample) -> dict[str, Estimate | None]:
    """The mean immediate reward in the logged states. `sample.values` is a reward model."""
    layout, count = sample.trajectories, len(sample.reward)
    rows = Trajectories.of(np.arange(count + 1), np.zeros(count), layout.row_weight)
    weights = ImportanceWeights(rows, sample.weights.log_ratio) if sample.weights else None
    bandit = replace(sample, trajectories=rows, weights=weights)
    found: dict[str, Estimate | None] = {"logged": row_mean(layout, sample.reward)}
    for estimator in ESTIMATORS.values():
        if name := estimator.one_step_name:
            found[name] = None
            if estimator.applies_to(bandit) and (estimate := estimator.compute(bandit)).is_finite:
                found[name] = _grouped_by_episode(layout, estimate)
    return found


def row_mean(layout: Trajectories, values: Floats) -> Estimate:
    """The mean of one number a row."""
    return _grouped_by_episode(layout, intervals.mean(values, layout.row_weight))


def minimize_on_simplex(matrix: Floats) -> Floats:
    """The x that minimizes x'Mx, among those that are not negative and add up to 1."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / (matrix.max() or 1.0))
    root = np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
    # A penalty on the sum finds the same direction as the constraint, since x'Mx is homogeneous.
    wanted = np.append(np.zeros(len(root)), 1.0)
    direction: Floats = nnls(np.vstack([root, np.ones(len(root))]), wanted, maxiter=10_000)[0]
    return direction / float(direction.sum())


def _grouped_by_episode(layout: Trajectories, by_row: Estimate) -> Estimate:
    return replace(by_row, influence=layout.sum_by_episode(by_row.influence))


def _first_value(sample: Sample) -> Estimate:
    assert sample.values is not None
    return sample.mean(sample.values.v[sample.trajectories.first])


def _marginalized(sample: Sample, weight: Floats) -> Estimate:
    """DM plus its residuals under these marginal weights."""
    layout, bootstrap = sample.trajectories, sample.bootstrap
    estimate = _first_value(sample) + sample.correction(weight)
    variance = intervals.pooled_rare_event_variance(layout, weight, sample.residual)
    shared_error = 0.0
    if bootstrap and bootstrap.aggregated:
        shared_error = intervals.aggregation_error(bootstrap.value_after)
    return intervals.widened(estimate, variance, shared_error)


def _weighted_sum(sample: Sample, terms: Floats) -> Estimate:
    """The mean discounted sum of `terms` under importance weights. It may overflow."""
    layout, weights = sample.trajectories, sample.weights
    assert weights is not None
    discounted = layout.cumulative_discount * terms
    with np.errstate(over="ignore", invalid="ignore"):
        estimate = sample.mean(layout.sum_by_episode(weights.cumulative * discounted))
    centered = discounted - _step_means(weights, discounted)[layout.step]
    return intervals.widened(estimate, intervals.rare_event_variance(weights, centered))


def _normalized_sums(sample: Sample, terms: Floats, steps: Ints | None = None) -> list[Estimate]:
    """The discounted sum of `terms` under normalized weights, over each number of first `steps`.

    `steps` rises to the longest episode's length, which is its only entry by default.
    """
    layout, weights = sample.trajectories, sample.weights
    assert weights is not None
    if steps is None:
        steps = layout.lengths.max(keepdims=True)
    discounted = layout.cumulative_discount * terms
    means = _step_means(weights, discounted)
    centered = discounted - means[layout.step]
    by_row = weights.normalized * centered * intervals.leverage_correction(weights)

    # Each row is counted once, in the shortest sum that includes it; a cumsum gives the rest.
    shortest = np.searchsorted(steps, layout.step, side="right")
    count = len(layout)
    by_sum = np.bincount(shortest * count + layout.episode, by_row, len(steps) * count)
    sums = [
        Estimate(float(means[:n].sum()), influence - _influence_after_end(weights, means[:n]))
        for n, influence in zip(steps, by_sum.reshape(-1, count).cumsum(axis=0), strict=True)
    ]
    sums[-1] = intervals.widened(sums[-1], intervals.rare_event_variance(weights, centered))
    return sums


def _step_means(weights: ImportanceWeights, values: Floats) -> Floats:
    return np.bincount(weights.trajectories.step, weights.normalized * values).astype(np.float64)


def _influence_after_end(weights: ImportanceWeights, means: Floats) -> Floats:
    """[E]: how much a finished episode lowers the later steps' means by keeping its weight."""
    layout = weights.trajectories
    influence = np.zeros(len(layout))
    finished = np.flatnonzero(layout.lengths < len(means))
    log_weight = weights.log_total[layout.last[finished]]
    for sign in (1.0, -1.0):  # logs need the positive and the negative means apart
        with np.errstate(divide="ignore"):
            terms = np.log((sign * means).clip(0)) - weights.log_normalizer[: len(means)]
        from_step = np.logaddexp.accumulate(terms[::-1])[::-1]
        influence[finished] += sign * np.exp(log_weight + from_step[layout.lengths[finished]])
    return influence


def _bootstrap_correction(sample: Sample) -> Estimate:
    """What the residuals say must be added to the bootstrap values."""
    if sample.bootstrap is None:
        return Estimate(0.0, np.zeros(len(sample.trajectories)))
    return sample.correction(sample.bootstrap.density_ratio)


def _with_bootstrap_error(estimate: Estimate, sample: Sample) -> Estimate:
    """The estimate, widened for the model's bias in the bootstrap values."""
    layout, bootstrap = sample.trajectories, sample.bootstrap
    if bootstrap is None:
        return estimate
    weight = sample.weights.normalized if sample.weights else layout.row_weight / len(layout)
    visits = float(layout.row_weight @ bootstrap.density_ratio) / len(layout)
    variance = intervals.bootstrap_drift_variance(
        layout, weight, sample.residual, bootstrap.truncated, visits
    )
    bootstrapped = float((weight * layout.cumulative_discount)[layout.last] @ bootstrap.value)
    shared_error = intervals.aggregation_error(bootstrapped) if bootstrap.aggregated else 0.0
    return intervals.widened(estimate, variance, shared_error)
