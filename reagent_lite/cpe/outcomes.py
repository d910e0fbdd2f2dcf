"""All the estimates of one signal, the choice of a headline among them, and their intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reagent_lite.arrays import Ints
from reagent_lite.cpe import estimators
from reagent_lite.cpe.estimators import Values
from reagent_lite.cpe.intervals import Estimate, bounds, standard_error
from reagent_lite.cpe.predictions import Predictions
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Baseline, Headline, Interval, Outcome
from reagent_lite.cpe.weights import Weights

NAMES = ("dm", "ips", "wips", "dr", "wdr", "magic")
_CLEARLY_NARROWER = 0.8
_TOO_LARGE = 1e100  # so that a variance still fits in float64


@dataclass(frozen=True)
class Side:
    """A policy under evaluation: the candidate, or a baseline."""

    name: str
    matrix: Any
    weights: Weights | None
    predictions: Predictions | None
    """None without a value model."""

    @property
    def effective_sample_size(self) -> float:
        return self.weights.effective_sample_size if self.weights else 0.0


@dataclass(frozen=True)
class Estimates:
    """Of one signal. An estimator that gives no number is absent."""

    logged: Estimate
    policy: dict[str, Estimate]
    baseline: dict[str, Estimate] | None
    """None when the baseline is the logged return."""

    def against(self, name: str) -> Estimate | None:
        return self.logged if self.baseline is None else self.baseline.get(name)

    def lift(self, name: str | None) -> Estimate | None:
        baseline = self.against(name) if name else None
        if baseline is None or name not in self.policy:
            return None
        lift = self.policy[name] - baseline
        size = abs(baseline.value) + np.abs(baseline.influence).sum()
        if abs(lift.value) + np.abs(lift.influence).sum() <= 1e-9 * size:
            return Estimate(0.0, np.zeros_like(lift.influence))  # only rounding tells them apart
        return lift


def values_of(problem: Problem, predictions: Predictions | None, signal: int = 0) -> Values:
    return predictions.values(signal) if predictions else Values.zero(problem.steps)


def estimate_side(problem: Problem, side: Side, signal: int) -> dict[str, Estimate]:
    reward = problem.signals[problem.rows, signal]
    values = values_of(problem, side.predictions, signal)
    weights, found = side.weights, {}
    if side.predictions:
        direct = estimators.dm(problem.steps, values)
        found["dm"] = _with_error(direct, side.predictions.start_error(signal))
    if weights:
        found["ips"] = estimators.ips(weights, reward, values)
        if side.effective_sample_size > 0:
            found["wips"] = estimators.wips(weights, reward, values)
    if weights and side.predictions:
        found["dr"] = estimators.dr(weights, reward, values)
        found["wdr"] = estimators.wdr(weights, reward, values)
        found["magic"] = estimators.magic(weights, reward, values, problem.units)
        bias = side.predictions.tail_bias(weights, signal)
        found |= {name: each + bias for name, each in found.items() if name != "dm"}
    return {name: each for name, each in found.items() if is_sound(each)}


def _with_error(direct: Estimate, error: Estimate) -> Estimate:
    """A model's value, with an interval that reaches at least to where its residuals point."""
    return Estimate(direct.value, direct.influence + error.influence, (error.value / 2) ** 2)


def is_sound(estimate: Estimate) -> bool:
    return bool(abs(estimate.value) + np.abs(estimate.influence).max() < _TOO_LARGE)


def choose_headline(found: Estimates, weights_suffice: bool, units: Ints) -> str | None:
    """WDR; WIPS if its lift is clearly more precise; DM if the weights cannot be relied on.

    The choice never looks at the size or sign of a lift.
    """
    lifts = {name: lift for name in ("wdr", "wips", "dm") if (lift := found.lift(name))}
    if not weights_suffice and "dm" in lifts:
        return "dm"
    if "wdr" in lifts and "wips" in lifts:
        wdr, wips = (standard_error(lifts[name], units) for name in ("wdr", "wips"))
        return "wips" if wips < _CLEARLY_NARROWER * wdr else "wdr"
    return next(iter(lifts), None)


def interval(estimate: Estimate, units: Ints, allowed: tuple[float, float]) -> Interval:
    """The 95% interval, kept to what is `allowed` unless the estimate itself is outside that."""
    low, high = bounds(estimate, units)
    least, most = allowed
    if least <= estimate.value <= most:
        low, high = max(low, least), min(high, most)
    if not np.isfinite(high - low):  # one unit, and rewards that set no limit
        low, high = max(low, -_TOO_LARGE), min(high, _TOO_LARGE)
    return Interval(value=estimate.value, low=low, high=high)


def outcome(
    problem: Problem, found: Estimates, signal: int, headline: str | None, baseline_name: str
) -> Outcome:
    units, allowed = problem.units, problem.allowed_range(signal)
    estimates: dict[str, Interval | None] = dict.fromkeys(NAMES)
    estimates |= {name: interval(each, units, allowed) for name, each in found.policy.items()}
    blend, unbiased = estimates["magic"], estimates["wdr"]
    if blend and unbiased:
        # MAGIC trades variance for a bias that its own spread does not show.
        blend.low, blend.high = min(blend.low, unbiased.low), max(blend.high, unbiased.high)
    leading, lift = estimates.get(headline or ""), found.lift(headline)
    baseline, width = found.against(headline or ""), allowed[1] - allowed[0]
    return Outcome(
        logged=interval(found.logged, units, allowed),
        baseline=Baseline(name=baseline_name, **dict(interval(baseline, units, allowed)))
        if baseline
        else None,
        estimates=estimates,
        headline=Headline(estimator=headline, **dict(leading)) if leading and headline else None,
        lift=interval(lift, units, (-width, width)) if lift else None,
    )


def one_step_outcome(problem: Problem, side: Side) -> dict[str, Interval | None]:
    steps, reward, model = problem.steps, problem.signals[problem.rows, 0], side.predictions
    found = {"logged": estimators.row_mean(steps, reward)}
    of_action = model.action_reward if model else np.zeros(len(reward))
    of_policy = model.policy_reward if model else of_action
    if model:
        found["dm"] = _with_error(estimators.row_mean(steps, of_policy), model.reward_error())
    if side.weights:
        ratios = side.weights.log_ratio
        found |= estimators.one_step(steps, ratios, reward, of_action, of_policy)
        if not model:
            del found["dr"]
        if np.isneginf(ratios).all():
            del found["snips"]
    allowed = float(problem.signals[:, 0].min()), float(problem.signals[:, 0].max())
    return dict.fromkeys(("logged", "dm", "ips", "snips", "dr")) | {
        name: interval(each, problem.units, allowed)
        for name, each in found.items()
        if is_sound(each)
    }
