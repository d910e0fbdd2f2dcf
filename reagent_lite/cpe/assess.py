"""From episodes and policies to a report on each, and the ranking of those reports."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe import diagnostics, gate, intervals, outcomes, overlap
from reagent_lite.cpe.behavior import find_propensities
from reagent_lite.cpe.clock import Clock
from reagent_lite.cpe.constraints import summarize_constraint
from reagent_lite.cpe.deployment_file import Arms
from reagent_lite.cpe.diagnostics import BehaviorChecks
from reagent_lite.cpe.evidence import Evidence, Support
from reagent_lite.cpe.explanation import explain
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.log_faults import LogFacts, check_logs, with_accepted
from reagent_lite.cpe.markov import check_and_refit
from reagent_lite.cpe.metrics import events, per_decision, summarize_metric, unseen_change
from reagent_lite.cpe.next_step import choose_next_step
from reagent_lite.cpe.outcomes import Fitted
from reagent_lite.cpe.over_time import lift_over_time
from reagent_lite.cpe.problem import Distribution, Problem, build_problem
from reagent_lite.cpe.report import (
    Comparison,
    DataSummary,
    Diagnostics,
    Estimand,
    EvidenceKind,
    Explanation,
    FeatureRow,
    Interval,
    Reason,
    Report,
    Segment,
)
from reagent_lite.cpe.segments import Population, harmed_segments, lift_by_segment
from reagent_lite.cpe.survey import Survey
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings

# These force `hold` but cast no doubt on the policy's own estimate.
_ABOUT_THE_LIFT = {
    "lift_uncertain",
    "mixed_loggers",
    "guardrail",
    "ceiling",
    "constraint",
    "baseline_over_limit",
    "rare_metric",
    "constant_metric",
}


@dataclass(frozen=True)
class Logs:
    """The episodes, with what the arrays do not tell of them."""

    episodes: Episodes
    scored: Bools
    """The episodes whose return is estimated. The others only serve to fit models."""
    normalization: Normalization
    behavior_distribution: Floats | None = None
    """The behavior policy's probability of each candidate; NaN where the logs do not give it."""
    model_versions: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    clock: Clock | None = None
    facts: LogFacts | None = None
    survey: Survey | None = None
    """Of all the scored episodes, if `episodes` are only a sample of them."""
    chunks: Callable[[], Iterable[tuple[pa.Table, Episodes]]] = tuple
    """It reads the others."""


@dataclass(frozen=True)
class TargetPolicy:
    """A policy in the states of the logs, with what was found while it was read."""

    distribution: Distribution
    name: str = "policy"
    model_version: str | None = None
    reasons: list[Reason] = field(default_factory=list)
    bundle: Path | None = None
    """The folder that it can be served from."""
    elsewhere: Callable[[pa.Table, Episodes], Distribution] | None = None
    """It gives the distribution in each of `Logs.chunks`."""


@dataclass(frozen=True)
class Assessment:
    report: Report
    headline: Estimate | None
    """With `unit`, it lets one policy be compared with another, episode by episode."""
    unit: Ints


BaselinePolicy = TargetPolicy | Literal["logged"] | None
"""None also means the logged return, but the user has not accepted a mix of behavior policies."""


def assess(
    logs: Logs, policies: Sequence[TargetPolicy], baseline: BaselinePolicy, settings: Settings
) -> Iterator[Assessment]:
    """Judge each policy against the baseline, with intervals that hold for all of them at once.

    Each has its own value models, so its estimates do not depend on what it is compared with.
    """
    behavior = None
    for policy in policies:
        targets = [policy, baseline] if isinstance(baseline, TargetPolicy) else [policy]
        problem = _problem(logs, targets, settings)
        behavior = behavior or diagnostics.check_behavior(
            problem, find_propensities(problem, settings), logs.behavior_distribution, settings
        )
        evidence = _gather(problem, behavior, logs, baseline, settings, len(policies))
        earlier = logs.reasons + [reason for target in targets for reason in target.reasons]
        evidence, faults = check_logs(evidence, logs.facts, logs.clock)
        earlier = with_accepted(earlier + faults, settings.gate)
        headline = evidence.outcome.headline
        arms = Arms(*(target.bundle for target in targets))
        yield Assessment(
            _report(evidence, earlier, logs, policy, arms, settings),
            evidence.estimates.policy[headline.estimator] if headline else None,
            evidence.unit,
        )
        del evidence, problem  # before the next policy's are built


def rank(assessments: Iterable[Assessment]) -> Comparison:
    """Best first: by verdict, by keeping the limits, by failing no check, and by the lift."""
    ranked = sorted(assessments, key=_rank_key)
    best = ranked[0]
    # The best was picked after seeing the estimates, so any pair might have been reported.
    pairs = len(ranked) * (len(ranked) - 1) // 2
    return Comparison(
        **dict(best.report),
        best=str(best.report.policy_name),
        candidates={str(each.report.policy_name): each.report for each in ranked},
        against_best={str(each.report.policy_name): _gap(each, best, pairs) for each in ranked[1:]},
    )


def _problem(logs: Logs, targets: Sequence[TargetPolicy], settings: Settings) -> Problem:
    normalization, distributions = logs.normalization, [each.distribution for each in targets]
    sample = build_problem(
        logs.episodes, logs.scored, distributions, normalization, settings, logs.survey
    )
    horizon = sample.horizon

    def streamed() -> Iterator[Problem]:
        for number, (table, episodes) in enumerate(logs.chunks(), start=1):
            policies = [each.elsewhere(table, episodes) for each in targets if each.elsewhere]
            # With one seed, every chunk would get the same draws of a continuous action.
            reseeded = settings.model_copy(update={"seed": settings.seed + number})
            scored = np.ones(len(episodes), dtype=bool)
            chunk = build_problem(episodes, scored, policies, normalization, reseeded)
            yield replace(chunk, horizon=horizon)

    return replace(sample, streamed=streamed)


def _gather(
    problem: Problem,
    behavior: BehaviorChecks,
    logs: Logs,
    baseline: BaselinePolicy,
    settings: Settings,
    comparisons: int,
) -> Evidence:
    targets, logged = outcomes.fit_policies(problem, behavior.propensities, settings)
    kind = overlap.best_evidence(targets, behavior, settings.gate)
    may_refit = kind == "marginal_weights" and not settings.gate.assume_markov
    checked = check_and_refit(targets, logged, behavior.propensities, settings, may_refit=may_refit)
    targets, logged = checked.targets, checked.behavior

    estimates = outcomes.estimate_signal(targets, logged)
    headline = outcomes.choose_headline(
        estimates, kind, settings.gate.assume_markov, problem.all_scored.unit
    )
    baseline_name = baseline.name if isinstance(baseline, TargetPolicy) else "logged"

    metrics, guarded, constraints = {}, {}, {}
    if names := list(problem.episodes.metrics):
        decisions = outcomes.estimate_signal(targets, logged, len(names) + 1)
    for signal, name in enumerate(names, start=1):
        of_metric = outcomes.estimate_signal(targets, logged, signal)
        outcome = outcomes.outcome(problem, of_metric, headline, baseline_name, comparisons)
        mean = per_decision(problem, of_metric, decisions, headline, comparisons)
        metrics[name] = summarize_metric(name, outcome, mean, targets, settings.gate)
        if name in settings.gate.guardrails or name in settings.gate.ceilings:
            guarded[name] = of_metric
        if name in settings.constraints:
            unseen = unseen_change(targets, events(targets[0], signal), settings.gate)
            constraints[name] = summarize_constraint(
                name, mean, of_metric, decisions, headline, unseen, settings
            )

    supports = [
        Support(
            role,
            fitted,
            diagnostics.summarize_weights(fitted.reward_rows) if fitted.weights else None,
            diagnostics.unsupported_share(problem, target, behavior.never_taken),
            checked.history,
            settings.gate,
        )
        for role, fitted, target in zip(
            ("policy", "baseline"), targets, problem.targets, strict=False
        )
    ]
    return Evidence(
        problem=problem,
        settings=settings,
        clock=logs.clock,
        comparisons=comparisons,
        behavior=behavior,
        supports=supports,
        logged=logged,
        markov=checked.check,
        estimates=estimates,
        guarded=guarded,
        outcome=outcomes.outcome(problem, estimates, headline, baseline_name, comparisons),
        metrics=metrics,
        constraints=constraints,
        bootstrapped_share=_bootstrapped_share(targets, logged, kind),
        converged=all(each.model.converged for each in (*targets, logged) if each.model),
        mixed_versions=len(logs.model_versions) if baseline is None else 0,
    )


def _bootstrapped_share(targets: list[Fitted], logged: Fitted, kind: EvidenceKind) -> float:
    """The largest share of any policy's value that follows truncation."""
    samples = [target.sample() for target in targets]
    if kind == "marginal_weights":
        shares = [diagnostics.modeled_bootstrapped_share(sample) for sample in samples]
    else:
        if kind == "model":
            samples = [replace(sample, weights=None) for sample in samples]
        shares = [diagnostics.bootstrapped_share(sample) for sample in samples]
    return max(*shares, diagnostics.bootstrapped_share(logged.sample()))


def _report(
    evidence: Evidence,
    earlier: list[Reason],
    logs: Logs,
    policy: TargetPolicy,
    arms: Arms,
    settings: Settings,
) -> Report:
    problem = evidence.problem
    explanation = explain(problem, problem.targets[0], settings.seed)
    segments = _segments(evidence, explanation, settings)
    verdict, reasons = gate.judge(evidence, earlier)
    if verdict != "reject" and not any(r.blocks and r.code not in _ABOUT_THE_LIFT for r in reasons):
        reasons += harmed_segments(segments)
    return Report(
        verdict=verdict,
        evidence=evidence.kind,
        gamma=problem.gamma,
        episodes=len(problem.all_scored),
        estimand=_estimand(problem, settings),
        model_version=policy.model_version,
        policy_name=policy.name,
        confidence=intervals.bonferroni(intervals.LEVEL, evidence.comparisons),
        **dict(evidence.outcome),
        reasons=reasons,
        next_step=choose_next_step(evidence, verdict, reasons, arms),
        caveats=gate.caveats(evidence),
        one_step=outcomes.one_step_outcome(evidence.supports[0].fitted, evidence.comparisons),
        metrics=evidence.metrics,
        constraints=evidence.constraints,
        min_lift=settings.gate.min_lift,
        diagnostics=_diagnostics(evidence, reasons),
        action_shift=diagnostics.action_shift(problem, problem.targets[0], settings.seed),
        over_time=lift_over_time(evidence),
        segments=segments,
        explanation=explanation,
        data=DataSummary(
            action_kind=problem.episodes.schema.action_space.kind,
            rows=int(problem.all_scored.lengths.sum()),
            units=int(evidence.unit.max()) + 1,
            weighted=problem.episodes.sample_weight is not None,
            left_out=logs.left_out,
            model_versions=logs.model_versions,
            features=[
                FeatureRow(name=name, kind=kind, missing=missing, range=span)
                for name, kind, missing, span, _ in logs.normalization.rows()
            ],
            warnings=logs.warnings,
        ),
    )


def _segments(evidence: Evidence, explanation: Explanation, settings: Settings) -> list[Segment]:
    problem, headline = evidence.problem, evidence.outcome.headline
    lift = evidence.estimates.lift(headline.estimator) if headline else None
    if lift is None:
        return []
    population = Population(
        features=problem.episodes.schema.state_features,
        first_values=problem.first_values,
        sample_weight=evidence.sample_weight,
        unit=evidence.unit,
    )
    drivers = [each.feature for each in explanation.drivers]
    return lift_by_segment(lift, population, drivers, settings, evidence.comparisons)


def _estimand(problem: Problem, settings: Settings) -> Estimand:
    span = f"first {problem.horizon} steps of an episode" if problem.horizon else "whole episode"
    each = f"every {settings.time_unit:g} units of time" if settings.time_unit else "a step"
    text = (
        f"The expected return of the {span} from its start, discounted by {problem.gamma:g} {each}."
    )
    if problem.episodes.terminal.all() and problem.episodes.step.max() == 0:
        text = "The expected reward of one decision."
    elif problem.gamma == 0 or problem.horizon == 1:
        text = "The expected reward of an episode's first decision. No later decision is scored."
    truncated = problem.all_truncated
    if truncated:
        text += (
            f" A value model continues the truncated episodes ({truncated:,}), for the behavior "
            "policy and the target policy alike."
        )
    if problem.episodes.sample_weight is not None:
        text += " Each episode counts by its sampling weight."
    return Estimand(
        text=text,
        gamma=problem.gamma,
        time_unit=settings.time_unit,
        horizon=problem.horizon,
        cut_off_episodes=truncated,
    )


def _diagnostics(evidence: Evidence, reasons: list[Reason]) -> Diagnostics:
    own, *others = evidence.supports
    weights, model = own.weights, own.fitted.model
    low, high = (end if np.isfinite(end) else None for end in evidence.problem.possible_returns())
    codes = {reason.code for reason in reasons}
    accepted = [f"gate.accept={code}" for code in evidence.gate.accept if code in codes]
    return Diagnostics(
        effective_sample_size=own.fitted.effective_sample_size if weights else None,
        propensities=evidence.behavior.propensities.source,
        baseline_effective_sample_size=next(
            (other.fitted.effective_sample_size for other in others if other.weights), None
        ),
        mean_weight=weights.mean.value if weights else None,
        mean_step_ratio=weights.mean_ratio.value if weights else None,
        largest_weight_share=weights.largest_share if weights else None,
        top_percent_weight_share=weights.top_percent_share if weights else None,
        weights=weights.histogram if weights else None,
        unsupported=own.unsupported,
        past_cuts=evidence.bootstrapped_share,
        value_model=model.kind if model else None,
        value_model_uses_step=model.uses_step if model else False,
        value_model_converged=evidence.converged,
        allowed_range=(low, high),
        out_of_range=evidence.out_of_range,
        opted_in=gate.opted_in(reasons) + accepted,
        markov=evidence.markov,
        marginal_effective_sample_size=own.fitted.reward_rows.marginal_sample_size,
        edge_share=own.edge.share if own.edge else None,
    )


def _is_reliable(assessment: Assessment) -> bool:
    return all(each.code in _ABOUT_THE_LIFT for each in assessment.report.reasons if each.blocks)


def _rank_key(assessment: Assessment) -> tuple[int, bool, bool, float]:
    report = assessment.report
    verdict = ("ship", "hold", "reject").index(report.verdict)
    overspends = any(each.is_broken for each in report.constraints.values())
    loss = -report.lift.value if report.lift else np.inf
    return verdict, overspends, not _is_reliable(assessment), loss


def _gap(other: Assessment, best: Assessment, pairs: int) -> Interval | None:
    if not (other.headline and best.headline and _is_reliable(other) and _is_reliable(best)):
        return None
    gap = intervals.difference(other.headline, best.headline)
    return intervals.interval(gap, best.unit, (-np.inf, np.inf), pairs)
