"""From estimates and diagnostics to `ship`, `hold` or `reject`, with the reasons in plain words.

A check is a function from `Evidence` to reasons. `judge` runs all those in `_CHECKS`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from reagent_lite.cpe import intervals
from reagent_lite.cpe.diagnostics import BehaviorChecks, WeightSummary
from reagent_lite.cpe.estimators import ESTIMATORS
from reagent_lite.cpe.outcomes import Estimates, Fitted
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Interval, Metric, Outcome, Reason, Verdict
from reagent_lite.settings.evaluation import Gate

_MIN_UNITS = 30
_MIN_EVENTS = 10
_MAX_EPISODE_SHARE = 0.05
_MAX_UNIT_SHARE = 0.2
_MODEL_MATTERS = 0.05  # the bootstrapped share of the value from which the model must converge
_POWER = 0.8
_OPT_INS = {
    "estimated_propensities": "gate.allow_estimated_propensities",
    "model_only": "gate.allow_model_only",
}
_SHORTER_HORIZON = "answers a different question: it ignores all later rewards"


@dataclass(frozen=True)
class Support:
    """How well the logs cover one policy."""

    role: str
    """`policy` or `baseline`."""
    fitted: Fitted
    weights: WeightSummary | None
    unsupported: float


@dataclass(frozen=True)
class Evidence:
    problem: Problem
    gate: Gate
    comparisons: int
    behavior: BehaviorChecks
    supports: list[Support]
    """The policy's, then the baseline's unless that is the logged return."""
    estimates: Estimates
    outcome: Outcome
    metrics: dict[str, Metric]
    bootstrapped_share: float
    converged: bool
    mixed_versions: int
    """How many behavior policies the baseline mixes; 0 if the user named the baseline."""

    @property
    def model_only(self) -> bool:
        return self.outcome.headline is not None and self.outcome.headline.estimator == "dm"

    @cached_property
    def out_of_range(self) -> list[str]:
        """The estimators whose value no episode could return."""
        problem = self.problem
        low, high = problem.possible_returns()
        slack = 1e-6 * np.abs(problem.signals[:, 0]).max() * problem.trajectories.lengths.max()
        estimates = self.estimates.policy.items()
        return [name for name, each in estimates if not low - slack <= each.value <= high + slack]


def judge(evidence: Evidence, earlier: list[Reason]) -> tuple[Verdict, list[Reason]]:
    """The verdict and its reasons, among them those found `earlier`, while reading the inputs."""
    reasons = [reason for check in _CHECKS for reason in check(evidence)] + earlier
    reasons.sort(key=lambda reason: not reason.blocks)
    lift, least = evidence.outcome.lift, evidence.gate.min_lift
    breaches = list(_guardrails(evidence))
    if lift is None or any(reason.blocks for reason in reasons):
        return "hold", breaches + reasons
    if lift.low > least:
        if breaches:
            return "hold", breaches + reasons
        text = f"The lift's whole interval is above {least:g}, and no check fails."
        return "ship", [Reason(code="lift_above_minimum", text=text), *reasons]
    if lift.high < 0:
        text = "The lift's whole interval is below zero: the policy is worse than the baseline."
        return "reject", [Reason(code="lift_below_zero", text=text), *reasons]
    return "hold", [_undecided(evidence, lift), *breaches, *reasons]


def caveats(evidence: Evidence) -> dict[str, str]:
    """By estimator, why its interval must not be taken at face value."""
    of_weights = []
    if evidence.supports[0].fitted.effective_sample_size < evidence.gate.min_effective_sample_size:
        of_weights.append("too few effective episodes")
    if evidence.behavior.propensities.source == "estimated":
        of_weights.append("estimated propensities")
    found = {}
    for name in evidence.estimates.policy:
        remarks = ["out of range"] if name in evidence.out_of_range else []
        remarks += of_weights if ESTIMATORS[name].needs_weights else ["omits model bias"]
        if remarks:
            found[name] = "; ".join(remarks)
    return found


def opted_in(reasons: list[Reason]) -> list[str]:
    """The settings that kept one of these reasons from blocking."""
    return [_OPT_INS[each.code] for each in reasons if each.code in _OPT_INS and not each.blocks]


def _blocking(code: str, text: str, unless: bool = False) -> Reason:
    return Reason(code=code, text=text, blocks=not unless)


def _gather_more(evidence: Evidence, factor: float) -> str:
    """Advice to gather enough episodes to have `factor` times as many."""
    if factor > 1000:
        return "gather over a thousand times as many episodes"
    needed = max(len(evidence.problem.scored) * (factor - 1), 1)
    return f"gather about {math.ceil(float(f'{needed:.2g}')):,} more episodes"


def _horizon_remark(evidence: Evidence) -> str:
    if evidence.problem.trajectories.lengths.max() == 1:
        return ""
    return f" A shorter cpe.horizon also helps, but {_SHORTER_HORIZON}."


def _undecided(evidence: Evidence, lift: Interval) -> Reason:
    least = evidence.gate.min_lift
    if lift.low == lift.high == 0:
        text = "The policy and the baseline do equally well on these logs. Try another policy."
    elif lift.value <= least:
        text = (
            f"The estimated lift, {lift.value:.3g}, is not above {least:g}, and the logs do not "
            "show the policy to be worse either. Keep the baseline, or try another policy."
        )
    else:
        quantile = ndtri((1 + intervals.bonferroni(intervals.LEVEL, evidence.comparisons)) / 2)
        error = (lift.value - lift.low) / quantile
        factor = ((quantile + ndtri(_POWER)) * error / (lift.value - least)) ** 2
        text = (
            f"The lift's interval includes {least:g}, so the logs cannot tell. To confirm a lift "
            f"of this size, {_gather_more(evidence, factor)}."
        )
    return _blocking("lift_uncertain", text)


def _guardrails(evidence: Evidence) -> Iterator[Reason]:
    for name, metric in evidence.metrics.items():
        if metric.guardrail is None or metric.guardrail_met:
            continue
        limit = f"its guardrail of {metric.guardrail:g}"
        if metric.lift is None:
            text = f"The metric {name!r} has no estimate to compare with {limit}."
        elif metric.lift.high < -metric.guardrail:
            text = (
                f"The metric {name!r} falls by {-metric.lift.value:.3g}, more than {limit}. "
                "Give it more weight in reward.weights, and train again."
            )
        else:
            text = (
                f"The metric {name!r} may fall by as much as {-metric.lift.low:.3g}, more than "
                f"{limit}. Gather more episodes, or loosen the guardrail."
            )
        yield _blocking("guardrail", text)


def _sample_size(evidence: Evidence) -> Iterator[Reason]:
    problem, layout = evidence.problem, evidence.problem.trajectories
    unit_shares = np.bincount(layout.unit, layout.sample_weight) / len(layout)
    if len(unit_shares) < _MIN_UNITS:
        yield _blocking(
            "few_units",
            f"Intervals need {_MIN_UNITS} independent units (episodes, unless unit_id is given) "
            f"and these logs have {len(unit_shares)}. Gather more.",
        )
    elif unit_shares.max() > _MAX_UNIT_SHARE:
        yield _blocking(
            "dominant_unit",
            f"One unit counts for {unit_shares.max():.0%} of the episodes, so the estimates rest "
            "on it and their intervals cannot show how it differs. If its unit_id stands for many "
            "customers, such as everyone who is not signed in, leave unit_id empty on those rows. "
            "Otherwise leave the unit out.",
        )
    returns = layout.returns(problem.signals[problem.rows, 0])
    rounded = np.round(returns / (np.abs(returns).max() or 1.0), 9)
    events = len(returns) - np.unique(rounded, return_counts=True)[1].max()
    if events < _MIN_EVENTS <= len(unit_shares):
        yield _blocking(
            "rare_reward",
            f"All but {events} of the episodes earned the same, which is too few to compare "
            "policies by. Check the reward column and its feedback, or gather more episodes.",
        )


def _behavior_policy(evidence: Evidence) -> Iterator[Reason]:
    behavior, propensities = evidence.behavior, evidence.behavior.propensities
    if evidence.mixed_versions > 1:
        yield _blocking(
            "mixed_loggers",
            f"The logs mix {evidence.mixed_versions} model versions, and beating their average "
            "is not beating the one now deployed. Name that one with `--baseline BUNDLE`, "
            "or accept the average with `--baseline logged`.",
        )
    if not behavior.explores:
        yield _blocking(
            "no_exploration",
            "The behavior policy almost always takes the same action in a given state, so the "
            "logs do not show what another action would have earned. Log with exploration, such "
            "as an epsilon of 0.1.",
        )
    if propensities.source == "estimated":
        accepted = evidence.gate.allow_estimated_propensities
        mend = "Log action_probability, or set gate.allow_estimated_propensities=true."
        yield _blocking(
            "estimated_propensities",
            f"The propensities were estimated from the features, since {propensities.fault}. If "
            "the behavior policy used anything else that affects the reward, every estimate is "
            f"biased, and no check can show it. {'You accepted this risk.' if accepted else mend}",
            unless=accepted,
        )
    elif propensities.source == "none":
        yield Reason(
            code="no_propensities",
            text=f"No estimator with importance weights has a value, since {propensities.fault}. "
            "Log the probability, or the density, of each action.",
        )
    if behavior.propensity_excess is not None:
        yield _blocking(
            "propensity_mismatch",
            "The logged propensities do not match how often the actions were taken: weighted by "
            f"them, the rows count {behavior.propensity_excess:.1%} too much. Check that "
            "action_probability is the probability of the action that was really taken, after any "
            "override or filter.",
        )


def _step_ratio_is_off(evidence: Evidence, weights: WeightSummary) -> bool:
    margin = 0.01 if evidence.behavior.propensities.source == "logged" else 0.03
    return intervals.excludes(weights.mean_ratio, evidence.problem.unit, 1.0, margin)


def _mean_weight_is_off(evidence: Evidence, weights: WeightSummary) -> bool:
    """With true propensities, a shortfall is the share of episodes that the logs cannot show."""
    short = weights.mean.value < 1 and evidence.behavior.propensities.source == "logged"
    margin = evidence.gate.max_unsupported if short else 0.1
    return intervals.excludes(weights.mean, evidence.problem.unit, 1.0, margin)


def _support(evidence: Evidence) -> Iterator[Reason]:
    for support in evidence.supports:
        role = support.role
        if support.weights is None and evidence.behavior.propensities.values is not None:
            yield Reason(
                code="no_density",
                text=f"The {role} is deterministic, so it has no density and no importance "
                "weights. Export it with policy.noise above 0 to get them.",
            )
        if support.unsupported > evidence.gate.max_unsupported:
            yield _blocking(
                "unsupported_actions",
                f"In {support.unsupported:.0%} of episodes the {role} would take an action that "
                "the behavior policy never takes there, so its outcome is a guess. Log with "
                "exploration of every action, or leave those out of possible_actions.",
            )
        elif support.weights and _step_ratio_is_off(evidence, support.weights):
            yield _blocking(
                "mean_weight",
                f"The {role}'s probability over the behavior policy's averages "
                f"{support.weights.mean_ratio.value:.3g} a step, and should average 1. Either the "
                "propensities are wrong, or it takes actions that the logs almost never show. "
                "Check action_probability, and log with more exploration.",
            )


def _importance_weights(evidence: Evidence) -> Iterator[Reason]:
    episodes, least = len(evidence.problem.scored), evidence.gate.min_effective_sample_size
    for support in evidence.supports:
        weights, role, size = support.weights, support.role, support.fitted.effective_sample_size
        if weights is None:
            continue
        if size < least:
            more = _gather_more(evidence, least / size) if size >= 5 else "gather far more episodes"
            yield _blocking(
                "low_effective_sample_size",
                f"Weighted toward the {role}, the {episodes:,} episodes have an effective sample "
                f"size of {size:.3g}, and {least:g} is needed. Log with a behavior policy closer "
                f"to it, or {more}.{_horizon_remark(evidence)}",
                unless=evidence.model_only and evidence.gate.allow_model_only,
            )
        elif weights.largest_share > _MAX_EPISODE_SHARE:
            more = _gather_more(evidence, 2 * weights.largest_share / _MAX_EPISODE_SHARE)
            yield _blocking(
                "heavy_weights",
                f"One episode carries {weights.largest_share:.1%} of the {role}'s weight. Log "
                f"with more exploration, or {more}.",
            )
        elif not _step_ratio_is_off(evidence, weights) and _mean_weight_is_off(evidence, weights):
            yield _blocking(
                "mean_weight",
                f"The {role}'s importance weights average {weights.mean.value:.3g}, and should "
                "average 1: the logs lack some of the episodes that it would have. Log with more "
                f"exploration.{_horizon_remark(evidence)}",
            )


def _value_model(evidence: Evidence) -> Iterator[Reason]:
    gate, problem = evidence.gate, evidence.problem
    if evidence.supports[0].fitted.model is None:
        yield _blocking(
            "no_value_model",
            "A value model must be fitted on other units than it scores. So DM, DR, WDR and MAGIC "
            "have no value, and a truncated episode is not continued. Gather more episodes.",
        )
    if evidence.model_only:
        mend = "Confirm it with a small live test, or set gate.allow_model_only=true."
        yield _blocking(
            "model_only",
            "The headline rests on the value model alone, and its interval does not cover that "
            f"model's bias. {'You accepted this risk.' if gate.allow_model_only else mend}",
            unless=gate.allow_model_only,
        )
    if evidence.bootstrapped_share > gate.max_past_cuts:
        shortest = problem.trajectories.lengths[problem.truncated].min()
        yield _blocking(
            "value_past_cuts",
            f"{evidence.bootstrapped_share:.0%} of the value is the value model's estimate of what "
            "follows truncated episodes, and no log checks it. Log longer episodes. Setting "
            f"cpe.horizon={shortest} would avoid that estimate, but {_SHORTER_HORIZON}.",
        )
    if not evidence.converged:
        yield _blocking(
            "not_converged",
            "The value model did not converge: some episodes would never end, and their return "
            "grows without limit. Bound the return with a lower cpe.gamma or cpe.horizon, which "
            "changes what is estimated.",
            unless=not evidence.model_only and evidence.bootstrapped_share < _MODEL_MATTERS,
        )


def _impossible_estimates(evidence: Evidence) -> Iterator[Reason]:
    policy, headline = evidence.supports[0].fitted, evidence.outcome.headline
    missing = [name for name in ESTIMATORS if name not in evidence.estimates.policy]
    if policy.weights and policy.model and missing:
        cause = "the weights overflow" if policy.effective_sample_size else "every weight is zero"
        yield Reason(code="no_estimate", text=f"There is no {_listed(missing)}, since {cause}.")
    if evidence.out_of_range:
        low, high = evidence.problem.possible_returns()
        yield _blocking(
            "out_of_range",
            f"An episode can return {low:.4g} to {high:.4g} at the logged rewards, and "
            f"{_listed(evidence.out_of_range)} lies outside that. Do not quote it.",
            unless=headline is None or (headline.low <= high and headline.high >= low),
        )


def _agreement(evidence: Evidence) -> Iterator[Reason]:
    """WIPS and WDR agree if the weights are right. DM matters only where WDR bootstraps."""
    found, unit = evidence.estimates.policy, evidence.problem.unit
    if evidence.model_only or not {"dm", "wips", "wdr"} <= set(found):
        return
    wdr = found["wdr"]
    # If the model is as wrong after truncation as before, this gap moves WDR by half its error.
    tolerable = intervals.standard_error(wdr, unit) / 2 / max(evidence.bootstrapped_share, 1e-12)
    for name, margin, mend in (
        ("wips", 0.01 * abs(wdr.value), "Check action_probability, and log with more exploration."),
        ("dm", tolerable, "That model also continues the truncated episodes. Log longer ones."),
    ):
        if intervals.excludes(found[name] - wdr, unit, 0.0, margin):
            yield _blocking(
                "estimators_disagree",
                f"{name.upper()} ({found[name].value:.4g}) and WDR ({wdr.value:.4g}) differ by "
                f"more than chance. {mend}",
            )


def _listed(names: list[str]) -> str:
    return " or ".join(name.upper() for name in names)


_CHECKS = (
    _sample_size,
    _behavior_policy,
    _support,
    _importance_weights,
    _value_model,
    _impossible_estimates,
    _agreement,
)
