"""From estimates and diagnostics to `ship`, `hold` or `reject`, with the reasons in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reagent_lite.cpe.diagnostics import WeightSummary, differs
from reagent_lite.cpe.intervals import standard_error
from reagent_lite.cpe.outcomes import NAMES, Estimates, Side
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.propensities import Propensities
from reagent_lite.cpe.report import Interval, Metric, Outcome, Reason, Verdict
from reagent_lite.settings.evaluation import Gate

_FEWEST_UNITS = 30
_FEWEST_EVENTS = 10
_LARGEST_SHARE = 0.05
_LARGEST_UNIT = 0.2
_MODEL_MATTERS = 0.05  # the share of value past the cuts from which the model must be sound


@dataclass(frozen=True)
class Support:
    """How well the logs cover one policy."""

    side: Side
    weights: WeightSummary | None
    unsupported: float


@dataclass(frozen=True)
class Evidence:
    problem: Problem
    gate: Gate
    propensities: Propensities
    explores: bool
    propensity_excess: float | None
    supports: list[Support]
    """The policy's, then the baseline bundle's if there is one."""
    found: Estimates
    outcome: Outcome
    metrics: dict[str, Metric]
    past_cuts: float
    converged: bool
    out_of_range: list[str]
    unnamed_versions: int
    """How many logging policies the baseline mixes, unless the user named it."""

    @property
    def model_only(self) -> bool:
        return self.outcome.headline is not None and self.outcome.headline.estimator == "dm"


def judge(evidence: Evidence, earlier: list[Reason]) -> tuple[Verdict, list[Reason]]:
    """The verdict and its reasons, among them those found `earlier`, while reading the inputs."""
    checks = (_logs, _propensities, _support, _weights, _model, _estimates, _agreement)
    reasons = [reason for check in checks for reason in check(evidence)] + earlier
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
    return "hold", [_undecided(lift, least, len(evidence.problem.scored)), *breaches, *reasons]


def _blocking(code: str, text: str, unless: bool = False) -> Reason:
    return Reason(code=code, text=text, blocks=not unless)


def _more(episodes: int, factor: float) -> str:
    """Advice to gather as many episodes again as make `factor` times these."""
    needed = max(episodes * (factor - 1), 1)
    if factor > 1000:
        return "gather over a thousand times as many episodes"
    return f"gather about {math.ceil(float(f'{needed:.2g}')):,} more episodes"


def _undecided(lift: Interval, least: float, episodes: int) -> Reason:
    if lift.low == lift.high == 0:
        text = "The policy and the baseline do equally well on these logs. Try another policy."
    elif lift.value <= least:
        text = (
            f"The estimated lift, {lift.value:.3g}, is not above {least:g}, and the logs do not "
            "show the policy to be worse either. Keep the baseline, or try another policy."
        )
    else:
        # With 2.8 standard errors in place of 1.96, a real lift shows four times in five.
        factor = (2.8 / 1.96 * (lift.value - lift.low) / (lift.value - least)) ** 2
        text = (
            f"The lift's interval includes {least:g}, so the logs cannot tell. To confirm a lift "
            f"of this size, {_more(episodes, factor)}."
        )
    return _blocking("lift_uncertain", text)


def _guardrails(evidence: Evidence) -> Iterator[Reason]:
    for name, metric in evidence.metrics.items():
        if metric.guardrail is None or metric.guardrail_met:
            continue
        limit = f"its guardrail of {metric.guardrail:g}"
        if metric.lift is None:
            text = f"The metric {name!r} has no estimate to hold against {limit}."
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


def _logs(evidence: Evidence) -> Iterator[Reason]:
    problem = evidence.problem
    units = int(problem.units.max()) + 1
    if units < _FEWEST_UNITS:
        yield _blocking(
            "few_units",
            f"Intervals need {_FEWEST_UNITS} independent units (episodes, unless unit_id is given) "
            f"and these logs have {units}. Gather more.",
        )
    elif (largest := np.bincount(problem.units).max() / len(problem.units)) > _LARGEST_UNIT:
        yield _blocking(
            "dominant_unit",
            f"One unit has {largest:.0%} of the episodes, so the estimates rest on it and their "
            "intervals cannot show how it differs. If its unit_id stands for many customers, such "
            "as everyone who is not signed in, leave it empty there. If not, leave it out.",
        )
    returns = problem.steps.total(problem.steps.worth * problem.signals[problem.rows, 0])
    rounded = np.round(returns / (np.abs(returns).max() or 1.0), 9)
    events = len(returns) - np.unique(rounded, return_counts=True)[1].max()
    if events < _FEWEST_EVENTS <= units:
        yield _blocking(
            "rare_reward",
            f"All but {events} of the episodes earned the same, which is too few to compare "
            "policies by. Check the reward column and its feedback, or gather more episodes.",
        )
    if evidence.unnamed_versions > 1:
        yield _blocking(
            "mixed_loggers",
            f"The logs mix {evidence.unnamed_versions} model versions, and beating their average "
            "is not beating the one now deployed. Name that one with `evaluate --baseline BUNDLE`, "
            "or accept the average with `--baseline logged`.",
        )


def _propensities(evidence: Evidence) -> Iterator[Reason]:
    propensities = evidence.propensities
    if not evidence.explores:
        yield _blocking(
            "no_exploration",
            "The logger all but always takes the same action in a given state, so the logs do not "
            "show what another would have earned. Log with exploration, such as an epsilon of 0.1.",
        )
    if propensities.source == "estimated":
        accepted = evidence.gate.allow_estimated_propensities
        mend = "Log action_probability, or set gate.allow_estimated_propensities=true."
        yield _blocking(
            "estimated_propensities",
            f"The propensities were estimated from the features, since {propensities.fault}. If "
            "the logger saw anything else that bears on the reward, every estimate is biased, and "
            f"no check can show it. {'You accepted this risk.' if accepted else mend}",
            unless=accepted,
        )
    elif propensities.source == "none":
        yield Reason(
            code="no_propensities",
            text=f"No estimator with importance weights has a value, since {propensities.fault}. "
            "Log the probability, or the density, of each action.",
        )
    if evidence.propensity_excess is not None:
        yield _blocking(
            "propensity_mismatch",
            "The logged propensities do not match how often the actions were taken: weighted by "
            f"them, the rows count {evidence.propensity_excess:.1%} too much. Check that "
            "action_probability is the chance of the action that was really taken, after any "
            "override or filter.",
        )


def _ratios_are_off(evidence: Evidence, weights: WeightSummary) -> bool:
    margin = 0.01 if evidence.propensities.source == "logged" else 0.03
    return differs(evidence.problem, weights.mean_ratio, 1.0, margin)


def _mean_is_off(evidence: Evidence, weights: WeightSummary) -> bool:
    """With true propensities, a shortfall is the share of episodes that the logs cannot show."""
    short = weights.mean.value < 1 and evidence.propensities.source == "logged"
    margin = evidence.gate.max_unsupported if short else 0.1
    return differs(evidence.problem, weights.mean, 1.0, margin)


def _support(evidence: Evidence) -> Iterator[Reason]:
    for support in evidence.supports:
        who = support.side.name
        if support.weights is None and evidence.propensities.values is not None:
            yield Reason(
                code="no_density",
                text=f"The {who} is deterministic, so it has no density and no importance weights. "
                "Export it with policy.noise above 0 to get them.",
            )
        if support.unsupported > evidence.gate.max_unsupported:
            yield _blocking(
                "unsupported_actions",
                f"In {support.unsupported:.0%} of episodes the {who} would take an action that the "
                "logger never takes there, so its outcome is a guess. Log with exploration of "
                "every action, or leave those out of possible_actions.",
            )
        elif support.weights and _ratios_are_off(evidence, support.weights):
            yield _blocking(
                "mean_weight",
                f"The {who}'s probability over the logger's averages "
                f"{support.weights.mean_ratio.value:.3g} a step, and should average 1. Either the "
                "propensities are wrong, or it takes actions that the logger all but never does. "
                "Check action_probability, and log with more exploration.",
            )


def _weights(evidence: Evidence) -> Iterator[Reason]:
    episodes, least = len(evidence.problem.scored), evidence.gate.min_effective_sample_size
    for support in evidence.supports:
        weights, who = support.weights, support.side.name
        if weights is None:
            continue
        size = support.side.effective_sample_size
        if size < least:
            advice = _more(episodes, least / size) if size >= 5 else "gather far more episodes"
            yield _blocking(
                "low_effective_sample_size",
                f"Weighted toward the {who}, the {episodes:,} episodes count as only {size:.3g}, "
                f"and {least:g} are needed. Log with a policy closer to it, shorten cpe.horizon, "
                f"or {advice}.",
                unless=evidence.model_only and evidence.gate.allow_model_only,
            )
        elif weights.largest_share > _LARGEST_SHARE:
            advice = _more(episodes, 2 * weights.largest_share / _LARGEST_SHARE)
            yield _blocking(
                "heavy_weights",
                f"One episode carries {weights.largest_share:.1%} of the {who}'s weight. Log with "
                f"more exploration, or {advice}.",
            )
        elif not _ratios_are_off(evidence, weights) and _mean_is_off(evidence, weights):
            yield _blocking(
                "mean_weight",
                f"The {who}'s weights average {weights.mean.value:.3g}, and should average 1: the "
                "logs lack some of the episodes that it would have. Log with more exploration, or "
                "shorten cpe.horizon.",
            )


def _model(evidence: Evidence) -> Iterator[Reason]:
    gate, problem = evidence.gate, evidence.problem
    if evidence.supports[0].side.predictions is None:
        yield _blocking(
            "no_value_model",
            "A value model needs other units than those that it scores, so DM, DR, WDR and MAGIC "
            "have no value, and nothing past a cut is counted. Gather more episodes.",
        )
    if evidence.model_only:
        mend = "Confirm it with a small live test, or set gate.allow_model_only=true."
        yield _blocking(
            "model_only",
            "The headline rests on the value model alone, and its interval does not cover that "
            f"model's bias. {'You accepted this risk.' if gate.allow_model_only else mend}",
            unless=gate.allow_model_only,
        )
    shortest = int(problem.steps.lengths[problem.cut].min(initial=problem.episodes.rows))
    if evidence.past_cuts > gate.max_past_cuts:
        yield _blocking(
            "value_past_cuts",
            f"{evidence.past_cuts:.0%} of the value lies past the ends of cut-off episodes, where "
            f"only the model speaks. Log longer episodes, or set cpe.horizon (at {shortest} none "
            "of it would) or a lower cpe.gamma.",
        )
    if not evidence.converged:
        yield _blocking(
            "not_converged",
            "The value model did not converge: some episodes would never end, and their return "
            "grows without limit. Set cpe.horizon, or a cpe.gamma below 1.",
            unless=not evidence.model_only and evidence.past_cuts < _MODEL_MATTERS,
        )


def _estimates(evidence: Evidence) -> Iterator[Reason]:
    found, problem, headline = evidence.found.policy, evidence.problem, evidence.outcome.headline
    side = evidence.supports[0].side
    if side.weights and side.predictions and (lost := [n for n in NAMES if n not in found]):
        cause = "the weights overflow" if side.effective_sample_size else "every weight is zero"
        yield Reason(code="no_estimate", text=f"There is no {_listed(lost)}, since {cause}.")
    if evidence.out_of_range:
        low, high = problem.allowed_range()
        yield _blocking(
            "out_of_range",
            f"An episode can return {low:.4g} to {high:.4g} at the logged rewards, and "
            f"{_listed(evidence.out_of_range)} lies outside that. Do not quote it.",
            unless=headline is None or (headline.low <= high and headline.high >= low),
        )


def _agreement(evidence: Evidence) -> Iterator[Reason]:
    """WIPS and WDR agree if the weights are right. DM has a say only where WDR leans on it."""
    found, problem = evidence.found.policy, evidence.problem
    if evidence.model_only or not {"dm", "wips", "wdr"} <= set(found):
        return
    wdr = found["wdr"]
    # If the model is as wrong past the cuts as before them, this gap moves WDR by half its error.
    tolerable = standard_error(wdr, problem.units) / 2 / max(evidence.past_cuts, 1e-12)
    for name, margin, mend in (
        ("wips", 0.01 * abs(wdr.value), "Check action_probability, and log with more exploration."),
        ("dm", tolerable, "The model also fills in past the cuts: set cpe.horizon to avoid them."),
    ):
        if differs(problem, found[name] - wdr, 0.0, margin):
            yield _blocking(
                "estimators_disagree",
                f"{name.upper()} ({found[name].value:.4g}) and WDR ({wdr.value:.4g}) differ by "
                f"more than chance. {mend}",
            )


def _listed(names: list[str]) -> str:
    return " or ".join(name.upper() for name in names)
