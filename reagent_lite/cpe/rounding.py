"""Propensities that were rounded when they were logged, and what that can do to the lift.

A logged 0.03 stands for anything from 0.025 to 0.035, so its importance weight may be a fifth off.
The bound is the worst case, to first order: each row errs in the direction that hurts the claim.
"""

from collections.abc import Iterator

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe import intervals
from reagent_lite.cpe.estimators import ESTIMATORS
from reagent_lite.cpe.evidence import Claim, Evidence
from reagent_lite.cpe.outcomes import Fitted
from reagent_lite.cpe.sensitivity import Finding, compared, row_weights, shifted, stress

_DECIMALS = {1: "one decimal", 2: "two decimals", 3: "three decimals", 4: "four decimals"}
_USUAL_EPSILONS = np.array([0.001, 0.005, 0.01, 0.02, *np.arange(1, 21) / 20])
_MAX_DESIGNED_VALUES = 8
_RUN = 5  # so many neighboring values show a probability that varies continuously
_FLOAT32 = 1e-7
_MOST = 0.9  # the others may come from a fallback, or from a logger that was mended since


def rounded_propensities(evidence: Evidence) -> Iterator[Finding]:
    problem, propensities = evidence.problem, evidence.behavior.propensities
    if propensities.source != "logged" or evidence.kind == "model":
        return
    logged = problem.episodes.propensity[problem.rows]
    rounding = _find_rounding(evidence, logged)
    if rounding is None:
        return

    decimals, rounded = rounding
    half = 10.0**-decimals / 2
    logged = np.where(rounded, logged, 1.0)
    # The relative change of a weight, if the true propensity is the least or the most possible.
    rise = np.where(rounded, half / (logged - half), 0.0)
    fall = np.where(rounded, -half / (logged + half), 0.0)

    def interval(claim: Claim) -> tuple[float, float]:
        policy, baseline = (_slopes(evidence, each, claim) for each in compared(evidence))
        changes = np.array([rise, fall]) * (policy - baseline)
        return shifted(evidence, claim, changes.min(axis=0).sum(), changes.max(axis=0).sum())

    if found := stress(evidence, interval):
        least = logged[rounded].min()
        yield found.finding(
            "rounded_propensities",
            f"The propensities seem to be rounded to {_DECIMALS[decimals]}: a logged {least:.4g} "
            f"may be anything from {least - half:.4g} to {least + half:.4g}.",
            "Log action_probability with all its digits. If these values are exact, set "
            "gate.accept=[rounded_propensities].",
        )


def _find_rounding(evidence: Evidence, logged: Floats) -> tuple[int, Bools] | None:
    """The decimals that the propensities seem to be rounded to, and the rows that are."""
    problem = evidence.problem
    finite = problem.episodes.schema.action_space.finite
    candidates = problem.candidate_count[problem.rows]
    free = candidates > 1 if finite else np.ones(len(logged), dtype=bool)
    if not free.any():
        return None
    for decimals in _DECIMALS:
        rounded = free & _is_multiple(logged, 10.0**-decimals)
        is_all = bool((rounded == free).all())
        # By inverse propensity, so that a common 0.9 does not hide the digits of the rare actions.
        if (1 / logged[rounded]).sum() < _MOST * (1 / logged[free]).sum():
            continue
        if not _is_designed(logged[rounded], candidates[rounded] if finite else None, decimals):
            return decimals, rounded
        if is_all:
            return (decimals, rounded) if _is_contradicted(evidence) else None
    return None


def _is_multiple(values: Floats, step: float) -> Bools:
    return np.abs(values - np.round(values / step) * step) < _FLOAT32 * values


def _is_designed(logged: Floats, candidates: Ints | None, decimals: int) -> bool:
    """Whether the values are those that people choose: a fixed split, or an epsilon-greedy rule."""
    values = np.unique(np.round(logged * 10**decimals))
    if len(values) == 1 and candidates is None:
        return True  # a uniform density
    if (values[_RUN - 1 :] - values[: max(len(values) - _RUN + 1, 0)] == _RUN - 1).any():
        return False
    other = ~_is_multiple(logged, 0.05)
    if candidates is None or not other.any():
        return not other.any()
    pairs = np.unique(np.column_stack([candidates[other], logged[other]]), axis=0)
    count, value = pairs[:, :1], pairs[:, 1:]
    explored = _USUAL_EPSILONS / count
    gaps = np.minimum(np.abs(value - explored), np.abs(value - (1 - _USUAL_EPSILONS + explored)))
    most_values = np.unique(count, return_counts=True)[1].max()
    return bool((gaps.min(axis=1) < _FLOAT32).all() and most_values <= _MAX_DESIGNED_VALUES)


def _is_contradicted(evidence: Evidence) -> bool:
    """Whether the actions' frequencies show that the logged values are not exact."""
    weights = evidence.supports[0].weights
    if weights and intervals.excludes(weights.mean_ratio, evidence.unit, 1.0, 0.01):
        return evidence.supports[0].unsupported <= evidence.gate.max_unsupported
    return evidence.behavior.propensity_excess is not None


def _slopes(evidence: Evidence, policy: Fitted, claim: Claim) -> Floats:
    """[N]: the derivative of the policy's estimate by the log of each row's importance ratio."""
    layout, weight = evidence.problem.trajectories, row_weights(evidence, policy)
    if policy.weights is None or weight is None:
        return np.zeros(len(layout.step))
    sample = policy.sample(claim.estimates.signal)
    if evidence.kind == "marginal_weights":
        return weight * sample.residual
    assert evidence.outcome.headline is not None
    uses_model = ESTIMATORS[evidence.outcome.headline.estimator].needs_model
    terms = weight * (sample.residual if uses_model else sample.bootstrapped_reward)
    terms -= policy.weights.normalized * np.bincount(layout.step, terms)[layout.step]
    # A row's ratio is a factor of its own weight, and of all the later ones in its episode.
    so_far = np.cumsum(terms)
    slopes: Floats = so_far[layout.last][layout.episode] - so_far + terms
    return slopes
