"""The estimators: pure functions of the scored `Rows`, listed in `ESTIMATORS`.

docs/evaluation.md has their formulas. To add one, write its function and give it a row in the
table: the report, the page and `estimate` all read that table.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe import intervals
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.marginal import MarginalWeights
from reagent_lite.cpe.report import EvidenceKind, Interval
from reagent_lite.cpe.samples import OfChunk, Rows, Sample, Values, each_row_alone
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories

_MAGIC_RETURNS = 16


def logged(rows: Rows) -> Estimate:
    """The mean logged return. The values are those of the behavior policy."""
    estimate = rows.mean(lambda chunk: chunk.trajectories.returns(chunk.bootstrapped_reward))
    return _with_bootstrap_error(estimate + _bootstrap_correction(rows), rows)


def dm(rows: Rows) -> Estimate:
    """The direct method: the model's mean value of the first states."""
    if _values(rows.head).density_ratio is None:
        return _first_value(rows)
    return intervals.with_model_variance(_first_value(rows), _correction(rows, _density_ratio))


def ips(rows: Rows) -> Estimate:
    """Per-decision importance sampling (Precup, Sutton and Singh 2000)."""
    estimate = _weighted_sum(rows, _reward)
    return _with_bootstrap_error(estimate + _bootstrap_correction(rows), rows)


def wips(rows: Rows) -> Estimate:
    """Weighted per-decision importance sampling: each step's weights add up to 1."""
    (estimate,) = _normalized_sums(rows, _reward)
    return _with_bootstrap_error(estimate + _bootstrap_correction(rows), rows)


def dr(rows: Rows) -> Estimate:
    """Doubly robust (Dudík, Langford and Li 2011; Jiang and Li 2016)."""
    estimate = _first_value(rows) + _weighted_sum(rows, _residual)
    return _with_bootstrap_error(estimate + _bootstrap_correction(rows), rows)


def wdr(rows: Rows) -> Estimate:
    """Weighted doubly robust (Thomas and Brunskill 2016): each step's weights add up to 1."""
    (weighted_residuals,) = _normalized_sums(rows, _residual)
    estimate = _first_value(rows) + weighted_residuals
    return _with_bootstrap_error(estimate + _bootstrap_correction(rows), rows)


def magic(rows: Rows) -> Estimate:
    """The blend of j-step returns with the least estimated squared error (Thomas and Brunskill).

    The j-step return is WDR for j steps and DM after them, so they run from DM to WDR.
    """
    unit, direct = rows.episodes.unit, _first_value(rows)
    steps = np.geomspace(1, rows.longest, _MAGIC_RETURNS).round().astype(np.int64)
    returns = [direct + each for each in _normalized_sums(rows, _residual, np.unique(steps))]
    returns.insert(0, direct)
    returns[-1] += _bootstrap_correction(rows)

    points = np.array([each.value for each in returns])
    scores = [np.bincount(unit, each.influence) for each in returns]
    covariance = np.array([[first @ second for first in scores] for second in scores])
    # A return's bias is estimated by its distance from the 50% interval of WDR.
    half_width = 0.674 * intervals.standard_error(returns[-1], unit)
    bias = np.maximum(np.abs(points - points[-1]) - half_width, 0)
    blend = minimize_on_simplex(covariance + np.outer(bias, bias))
    influence = np.zeros(len(unit))
    for share, each in zip(blend, returns, strict=True):
        influence += share * each.influence
    return _with_bootstrap_error(Estimate(float(blend @ points), influence), rows)


def mdr(rows: Rows) -> Estimate:
    """Marginalized DR (Kallus and Uehara 2020). It is biased unless the state is Markov."""
    return _marginalized(rows, lambda chunk: _marginal(chunk).plain)


def mdr_memory(rows: Rows) -> Estimate:
    """Marginalized DR, corrected to first order for what the state omits of the earlier steps."""
    correction = memory_correction(rows, rows.memory_lags)
    remainder = intervals.memory_remainder_variance(correction, rows.episodes.unit)
    estimate = _marginalized(
        rows, lambda chunk: _marginal(chunk).plain + _marginal(chunk).memory(rows.memory_lags)
    )
    return intervals.widened(estimate, remainder)


def memory_correction(rows: Rows, lags: int) -> Estimate:
    """What `mdr_memory` adds to `mdr`, with so many lags."""
    return intervals.second_order(_correction(rows, lambda chunk: _marginal(chunk).memory(lags)))


def corrected_dm(rows: Rows) -> Estimate:
    """Marginalized DR with the model's own state-action ratios, which need no propensities.

    Only checkpoint selection uses it.
    """
    return _first_value(rows) + intervals.second_order(_correction(rows, _density_ratio))


@dataclass(frozen=True)
class Estimator:
    compute: Callable[[Rows], Estimate]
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

    def applies_to(self, rows: Rows) -> bool:
        sample = rows.head
        if self.needs_model and sample.values is None:
            return False
        if self.evidence == "marginal_weights":
            return sample.marginal is not None
        if sample.weights is None:
            return not self.needs_weights
        return not self.needs_match or rows.effective_sample_size > 0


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


def estimate_all(rows: Rows) -> dict[str, Estimate]:
    """By name, each estimator that applies and does not overflow."""
    usable = {name: each for name, each in ESTIMATORS.items() if each.applies_to(rows)}
    estimates = {name: estimator.compute(rows) for name, estimator in usable.items()}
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


def estimate_one_step(rows: Rows) -> dict[str, Estimate | None]:
    """The mean immediate reward in the logged states. The values are those of a reward model."""
    bandit = each_row_alone(rows)
    found: dict[str, Estimate | None] = {"logged": bandit.mean(_reward)}
    for estimator in ESTIMATORS.values():
        if name := estimator.one_step_name:
            found[name] = None
            if estimator.applies_to(bandit) and (estimate := estimator.compute(bandit)).is_finite:
                found[name] = estimate
    return found


def row_mean(layout: Trajectories, values: Floats) -> Estimate:
    """The mean of one number a row."""
    by_row = intervals.mean(values, layout.row_weight)
    return replace(by_row, influence=layout.sum_by_episode(by_row.influence))


def minimize_on_simplex(matrix: Floats) -> Floats:
    """The x that minimizes x'Mx, among those that are not negative and add up to 1."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / (matrix.max() or 1.0))
    root = np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
    # A penalty on the sum finds the same direction as the constraint, since x'Mx is homogeneous.
    wanted = np.append(np.zeros(len(root)), 1.0)
    direction: Floats = nnls(np.vstack([root, np.ones(len(root))]), wanted, maxiter=10_000)[0]
    return direction / float(direction.sum())


def _reward(chunk: Sample) -> Floats:
    return chunk.bootstrapped_reward


def _residual(chunk: Sample) -> Floats:
    return chunk.residual


def _values(chunk: Sample) -> Values:
    assert chunk.values is not None
    return chunk.values


def _weights(chunk: Sample) -> ImportanceWeights:
    assert chunk.weights is not None
    return chunk.weights


def _marginal(chunk: Sample) -> MarginalWeights:
    assert chunk.marginal is not None
    return chunk.marginal


def _density_ratio(chunk: Sample) -> Floats:
    ratio = _values(chunk).density_ratio
    assert ratio is not None
    return ratio


def _first_value(rows: Rows) -> Estimate:
    return rows.mean(lambda chunk: _values(chunk).v[chunk.trajectories.first])


def _correction(rows: Rows, ratio: OfChunk) -> Estimate:
    """What the residuals say must be added to a value that has these density ratios."""
    found = rows.mean(
        lambda chunk: chunk.trajectories.sum_by_episode(ratio(chunk) * chunk.residual)
    )
    return _with_model_error(found, found, rows)


def _with_model_error(estimate: Estimate, like: Estimate, rows: Rows) -> Estimate:
    """The estimate, with the error that `like` would have on the models' sample alone."""
    episodes = rows.episodes
    if episodes.in_sample is None:
        return estimate
    error = intervals.sampled_model_error(like, episodes.unit, episodes.in_sample)
    return replace(estimate, model_error=error)


def _marginalized(rows: Rows, weight: OfChunk) -> Estimate:
    """DM plus its residuals under these marginal weights."""
    bootstrap = rows.head.bootstrap
    estimate = _first_value(rows) + intervals.second_order(_correction(rows, weight))
    variance = intervals.pooled_rare_event_variance(
        lambda: ((chunk.trajectories, weight(chunk), chunk.residual) for chunk in rows.chunks())
    )
    shared_error = 0.0
    if bootstrap and bootstrap.aggregated:
        shared_error = intervals.aggregation_error(bootstrap.value_after)
    return intervals.widened(estimate, variance, shared_error)


def _weighted_sum(rows: Rows, terms: OfChunk) -> Estimate:
    """The mean discounted sum of `terms` under importance weights. It may overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        estimate = rows.mean(
            lambda chunk: chunk.trajectories.returns(_weights(chunk).cumulative * terms(chunk))
        )
        return _with_error_of_weights(estimate, rows, terms, _step_means(rows, terms))


def _normalized_sums(rows: Rows, terms: OfChunk, steps: Ints | None = None) -> list[Estimate]:
    """The discounted sum of `terms` under normalized weights, over each number of first `steps`.

    `steps` rises to the longest episode's length, which is its only entry by default.
    """
    if steps is None:
        steps = np.array([rows.longest])
    means = _step_means(rows, terms)
    influences = np.zeros((len(steps), len(rows.episodes)))
    for chunk, index in rows.indexed_chunks():
        layout, weights, count = chunk.trajectories, _weights(chunk), len(chunk.trajectories)
        centered = layout.cumulative_discount * terms(chunk) - means[layout.step]
        by_row = weights.normalized * centered * intervals.leverage_correction(weights)
        # Each row is counted once, in the shortest sum that includes it; a cumsum gives the rest.
        shortest = np.searchsorted(steps, layout.step, side="right")
        by_sum = np.bincount(shortest * count + layout.episode, by_row, len(steps) * count)
        so_far = by_sum.reshape(-1, count).cumsum(axis=0)
        for influence, own, n in zip(influences, so_far, steps, strict=True):
            np.add.at(influence, index, own - _influence_after_end(weights, means[:n]))
    sums = [
        Estimate(float(means[:n].sum()), each) for n, each in zip(steps, influences, strict=True)
    ]
    sums[-1] = _with_error_of_weights(sums[-1], rows, terms, means)
    return sums


def _step_means(rows: Rows, terms: OfChunk) -> Floats:
    """[steps]: the weighted mean of the discounted terms."""
    means = np.zeros(rows.longest)
    for chunk in rows.chunks():
        layout = chunk.trajectories
        weighted = _weights(chunk).normalized * layout.cumulative_discount * terms(chunk)
        means += np.bincount(layout.step, weighted, rows.longest)
    return means


def _with_error_of_weights(
    estimate: Estimate, rows: Rows, terms: OfChunk, means: Floats
) -> Estimate:
    """The weighted sum of `terms`, widened for rare events and for a sampled behavior model."""

    def centered() -> Iterator[tuple[ImportanceWeights, Floats]]:
        for chunk in rows.chunks():
            layout = chunk.trajectories
            yield _weights(chunk), layout.cumulative_discount * terms(chunk) - means[layout.step]

    if _weights(rows.head).estimated and rows.episodes.in_sample is not None:
        unweighted = rows.mean(lambda chunk: chunk.trajectories.returns(terms(chunk)))
        estimate = _with_model_error(estimate, estimate - unweighted, rows)
        if terms is _residual:  # a doubly robust estimate errs only where both models do
            estimate = intervals.second_order(estimate)
    return intervals.widened(estimate, intervals.rare_event_variance(centered(), rows.longest))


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


def _bootstrap_ratio(chunk: Sample) -> Floats:
    assert chunk.bootstrap is not None
    return chunk.bootstrap.density_ratio


def _bootstrap_correction(rows: Rows) -> Estimate:
    """What the residuals say must be added to the bootstrap values."""
    if rows.head.bootstrap is None:
        return Estimate(0.0, np.zeros(len(rows.episodes)))
    return intervals.second_order(_correction(rows, _bootstrap_ratio))


def _with_bootstrap_error(estimate: Estimate, rows: Rows) -> Estimate:
    """The estimate, widened for the model's bias in the bootstrap values."""
    if rows.head.bootstrap is None:
        return estimate
    count, visits, bootstrapped, truncated_lengths = len(rows.episodes), 0.0, 0.0, []

    def discounted_weight(chunk: Sample) -> Floats:
        layout = chunk.trajectories
        weight = chunk.weights.normalized if chunk.weights else layout.row_weight / count
        return weight * layout.cumulative_discount

    for chunk in rows.chunks():
        assert chunk.bootstrap is not None
        layout = chunk.trajectories
        visits += float(layout.row_weight @ chunk.bootstrap.density_ratio) / count
        bootstrapped += float(discounted_weight(chunk)[layout.last] @ chunk.bootstrap.value)
        truncated_lengths.append(layout.lengths[chunk.bootstrap.truncated])
    last_third = 2 * int(np.median(np.concatenate(truncated_lengths))) // 3

    def late_weight(chunk: Sample) -> Floats:
        return np.where(chunk.trajectories.step >= last_third, discounted_weight(chunk), 0.0)

    late = rows.by_episode(lambda c: c.trajectories.sum_by_episode(late_weight(c) * c.residual))
    late /= rows.total(lambda chunk: float(late_weight(chunk).sum())) or 1.0
    shared_error = 0.0
    if rows.head.bootstrap.aggregated:
        shared_error = intervals.aggregation_error(bootstrapped)
    return intervals.widened(
        estimate, intervals.bootstrap_drift_variance(late, visits), shared_error
    )
