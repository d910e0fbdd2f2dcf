"""One evaluation, from episodes and policies to the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reagent_lite.arrays import Bools, Floats
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe import diagnostics, estimators, outcomes
from reagent_lite.cpe.outcomes import Estimates, Side, values_of
from reagent_lite.cpe.predictions import Predictions
from reagent_lite.cpe.problem import Policy, Problem, pose
from reagent_lite.cpe.propensities import Propensities, find_propensities, weigh
from reagent_lite.cpe.report import (
    DataSummary,
    Diagnostics,
    Estimand,
    FeatureRow,
    Metric,
    Reason,
    Report,
    Shift,
)
from reagent_lite.cpe.value_model import ValueModel, fit_values
from reagent_lite.cpe.verdict import Evidence, Support, judge
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings

_MOST_SHIFTS = 20
_OPT_INS = {
    "estimated_propensities": "gate.allow_estimated_propensities",
    "model_only": "gate.allow_model_only",
}


@dataclass
class Context:
    """What the arrays do not tell of the policies and the logs."""

    model_version: str | None = None
    baseline_name: str | None = None
    """A model version or `logged`; None if the user named no baseline."""
    logger: Floats | None = None
    """The logger's probability of each candidate; NaN where the logs do not give it."""
    model_versions: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)


def assess(
    episodes: Episodes,
    scored: Bools,
    policies: Sequence[Policy],
    normalization: Normalization,
    settings: Settings,
    context: Context,
) -> Report:
    """Judge the first policy against the second or, if there is none, against the logged return."""
    problem = pose(episodes, scored, policies, normalization, settings)
    propensities = find_propensities(problem, settings)
    sides, of_logger, model = _fit(problem, policies, propensities, settings)
    evidence = _gather(problem, sides, of_logger, propensities, settings, context)
    verdict, reasons = judge(evidence, context.reasons)
    return Report(
        verdict=verdict,
        gamma=problem.gamma,
        episodes=len(problem.scored),
        estimand=_estimand(problem, settings),
        model_version=context.model_version,
        **dict(evidence.outcome),
        reasons=reasons,
        caveats=_caveats(evidence),
        one_step=outcomes.one_step_outcome(problem, sides[0]),
        metrics=evidence.metrics,
        min_lift=settings.gate.min_lift,
        diagnostics=_diagnostics(evidence, model, reasons),
        action_shift=_action_shift(problem, policies[0], settings.seed),
        data=DataSummary(
            action_kind=episodes.schema.action_kind,
            rows=len(problem.rows),
            units=int(problem.units.max()) + 1,
            left_out=context.left_out,
            model_versions=context.model_versions,
            features=[
                FeatureRow(name=name, kind=kind, missing=missing, range=span)
                for name, kind, missing, span, _ in normalization.rows()
            ],
            warnings=context.warnings,
        ),
    )


def _fit(
    problem: Problem, policies: Sequence[Policy], propensities: Propensities, settings: Settings
) -> tuple[list[Side], Predictions | None, ValueModel]:
    """Each policy with its weights and predictions; and the logger's, which only cuts need."""
    weights = [weigh(problem, policy, propensities) for policy in policies]
    # A policy that is the logger on every row shares its model, and so shows a lift of exactly 0.
    is_logger = [each is not None and not each.log_ratio.any() for each in weights]
    needs_logger = problem.cut.any() and not any(is_logger)
    matrices = problem.policies + [problem.logger] * int(needs_logger)
    used = [*weights, None][: len(matrices)]
    model = fit_values(problem, matrices, used, settings.cpe, settings.seed)
    predictions: Sequence[Predictions | None] = model.predictions or [None] * len(matrices)
    names = ("policy", "baseline")
    sides = [
        Side(*each) for each in zip(names, problem.policies, weights, predictions, strict=False)
    ]
    return sides, predictions[is_logger.index(True) if any(is_logger) else -1], model


def _gather(
    problem: Problem,
    sides: list[Side],
    of_logger: Predictions | None,
    propensities: Propensities,
    settings: Settings,
    context: Context,
) -> Evidence:
    def estimate(signal: int) -> Estimates:
        reward = problem.signals[problem.rows, signal]
        values = values_of(problem, of_logger, signal)
        found = [outcomes.estimate_side(problem, side, signal) for side in sides]
        logged = estimators.logged(problem.steps, reward, values)
        if of_logger:
            logged += of_logger.tail_bias(None, signal)
        return Estimates(logged, found[0], found[1] if len(found) > 1 else None)

    gate, baseline = settings.gate, context.baseline_name or "logged"
    suffice = all(side.effective_sample_size >= gate.min_effective_sample_size for side in sides)
    found = estimate(0)
    headline = outcomes.choose_headline(found, suffice, problem.units)
    outcome = outcomes.outcome(problem, found, 0, headline, baseline)
    metrics = {}
    for signal, name in enumerate(problem.episodes.metrics, start=1):
        of_metric = outcomes.outcome(problem, estimate(signal), signal, headline, baseline)
        limit, lift = gate.guardrails.get(name), of_metric.lift
        met = None if limit is None else lift is not None and lift.low >= -limit
        metrics[name] = Metric(**dict(of_metric), guardrail=limit, guardrail_met=met)

    never = diagnostics.never_taken(problem, propensities, context.logger)
    supports = [
        Support(
            side,
            diagnostics.summarize_weights(side.weights) if side.weights else None,
            diagnostics.unsupported_share(problem, side.matrix, never),
        )
        for side in sides
    ]
    continued = [(side.predictions, side.weights if suffice else None) for side in sides]
    continued.append((of_logger, None))
    low, high = problem.allowed_range()
    slack = 1e-6 * float(np.abs(problem.signals[:, 0]).max()) * problem.steps.lengths.max()
    logged = propensities.source == "logged"
    return Evidence(
        problem=problem,
        gate=gate,
        propensities=propensities,
        explores=diagnostics.explores(problem, propensities),
        propensity_excess=diagnostics.propensity_excess(problem, settings.seed) if logged else None,
        supports=supports,
        found=found,
        outcome=outcome,
        metrics=metrics,
        past_cuts=max(
            diagnostics.share_past_cuts(problem, values_of(problem, predictions), weights)
            for predictions, weights in continued
        ),
        converged=all(each.converged for each, _ in continued if each),
        out_of_range=[
            name
            for name, each in found.policy.items()
            if not low - slack <= each.value <= high + slack
        ],
        unnamed_versions=0 if context.baseline_name else len(context.model_versions),
    )


def _estimand(problem: Problem, settings: Settings) -> Estimand:
    span = f"first {problem.horizon} steps of an episode" if problem.horizon else "whole episode"
    each = f"every {settings.time_unit:g} units of time" if settings.time_unit else "a step"
    text = (
        f"The expected return of the {span} from its start, discounted by {problem.gamma:g} {each}."
    )
    cuts = int(problem.cut.sum())
    if cuts:
        text += (
            f" A value model continues the cut-off episodes ({cuts:,}), for the logger and the "
            "policy alike."
        )
    return Estimand(
        text=text,
        gamma=problem.gamma,
        time_unit=settings.time_unit,
        horizon=problem.horizon,
        cut_off_episodes=cuts,
    )


def _caveats(evidence: Evidence) -> dict[str, str]:
    weighted = []
    if evidence.supports[0].side.effective_sample_size < evidence.gate.min_effective_sample_size:
        weighted.append("too few effective episodes")
    if evidence.propensities.source == "estimated":
        weighted.append("estimated propensities")
    caveats = {}
    for name in evidence.found.policy:
        remarks = ["out of range"] if name in evidence.out_of_range else []
        remarks += ["omits model bias"] if name == "dm" else weighted
        if remarks:
            caveats[name] = "; ".join(remarks)
    return caveats


def _diagnostics(evidence: Evidence, model: ValueModel, reasons: list[Reason]) -> Diagnostics:
    own, *others = evidence.supports
    weights = own.weights
    low, high = (end if np.isfinite(end) else None for end in evidence.problem.allowed_range())
    return Diagnostics(
        effective_sample_size=own.side.effective_sample_size if weights else None,
        propensities=evidence.propensities.source,
        baseline_effective_sample_size=next(
            (other.side.effective_sample_size for other in others if other.weights), None
        ),
        mean_weight=weights.mean.value if weights else None,
        mean_step_ratio=weights.mean_ratio.value if weights else None,
        largest_weight_share=weights.largest_share if weights else None,
        top_percent_weight_share=weights.top_percent_share if weights else None,
        weights=weights.histogram if weights else None,
        unsupported=own.unsupported,
        past_cuts=evidence.past_cuts,
        value_model=model.kind,
        value_model_uses_step=model.uses_step,
        value_model_converged=evidence.converged,
        allowed_range=(low, high),
        out_of_range=evidence.out_of_range,
        opted_in=[_OPT_INS[r.code] for r in reasons if r.code in _OPT_INS and not r.blocks],
    )


def _action_shift(problem: Problem, policy: Policy, seed: int) -> list[Shift]:
    """What the logger did in the scored rows, beside what the policy would do there."""
    episodes, rows, schema = problem.episodes, problem.rows, problem.episodes.schema
    if isinstance(policy, SquashedNormal):
        assert episodes.action_values is not None
        taken, offered = (
            episodes.action_values[rows],
            policy.sample(np.random.default_rng(seed))[rows],
        )
        chances = np.ones(len(rows))
    else:
        assert episodes.choices is not None
        offered, chances = episodes.choices.candidates, problem.policies[0][rows].sum(axis=0)
        taken = offered[problem.chosen[rows]]
    if schema.action_kind == "discrete":
        logged = np.bincount(taken, minlength=len(schema.actions)) / len(rows)
        wanted = np.bincount(offered, chances, len(schema.actions)) / len(rows)
        shown = np.argsort(-np.maximum(logged, wanted), kind="stable")[:_MOST_SHIFTS]
        return [Shift(name=schema.actions[a], logged=logged[a], policy=wanted[a]) for a in shown]
    shifts = []
    for feature, before, after in zip(schema.action_features, taken.T, offered.T, strict=True):
        there = np.isfinite(after) & (chances > 0)
        if feature.categories is None and there.any() and np.isfinite(before).any():
            average = np.average(after[there], weights=chances[there])
            logged_average = before[np.isfinite(before)].mean()
            shifts.append(Shift(name=feature.name, logged=logged_average, policy=average))
    return shifts[:_MOST_SHIFTS]
