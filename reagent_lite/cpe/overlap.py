"""Whether the logs cover the policy: the kind of evidence that they give, and the checks on it.

Where a diagnostic can be tied to the conclusion, it blocks only if the conclusion depends on it.
"""

from collections.abc import Iterator

import numpy as np

from reagent_lite.arrays import Bools, Floats
from reagent_lite.cpe import diagnostics, intervals
from reagent_lite.cpe.diagnostics import BehaviorChecks, WeightSummary
from reagent_lite.cpe.evidence import SHORTER_HORIZON, Evidence, Support, blocking
from reagent_lite.cpe.outcomes import Fitted
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import EvidenceKind, Reason
from reagent_lite.cpe.samples import Sample
from reagent_lite.settings.evaluation import Gate


def best_evidence(targets: list[Fitted], behavior: BehaviorChecks, gate: Gate) -> EvidenceKind:
    """The kind that assumes the least, among those that the logs support for all the targets."""
    if all(_weights_suffice(target, behavior, gate) for target in targets):
        return "importance_weights"
    least, problem = gate.min_effective_sample_size, targets[0].problem
    if gate.allow_model_only or problem.all_scored.lengths.max() == 1:
        enough = all(target.effective_sample_size >= least for target in targets)
        return "importance_weights" if enough else "model"
    # Marginal weights are the cure for weights that collapse, not for too few episodes.
    if _logged_sample_size(problem) < least or not any(
        _is_collapsed(each, gate) for each in targets
    ):
        return "model"
    if all((target.reward_rows.marginal_sample_size or 0) >= least for target in targets):
        return "marginal_weights"
    return "model"


def _logged_sample_size(problem: Problem) -> float:
    """The effective sample size of the behavior policy itself."""
    weight = problem.all_scored.sample_weight
    return float(weight.sum() ** 2 / (weight @ weight))


def _is_collapsed(target: Fitted, gate: Gate) -> bool:
    least = gate.min_effective_share * _logged_sample_size(target.problem)
    return target.effective_sample_size < least


def _weights_suffice(target: Fitted, behavior: BehaviorChecks, gate: Gate) -> bool:
    if target.weights is None or target.effective_sample_size < gate.min_effective_sample_size:
        return False
    if not _is_collapsed(target, gate):
        return True
    # Uneven weights can look sufficient just because the logs lack the episodes that would have the
    # largest. Then their mean falls short of 1.
    weights = diagnostics.summarize_weights(target.reward_rows)
    return weights.mean.value > 1 or not _mean_weight_is_off(target, weights, behavior, gate)


def _mean_weight_is_off(
    target: Fitted, weights: WeightSummary, behavior: BehaviorChecks, gate: Gate
) -> bool:
    """With true propensities, a shortfall is the share of episodes that the logs cannot show."""
    short = weights.mean.value < 1 and behavior.propensities.source == "logged"
    margin = gate.max_unsupported if short else gate.mean_weight_tolerance
    return intervals.excludes(weights.mean, target.problem.all_scored.unit, 1.0, margin)


def _step_ratio_is_off(evidence: Evidence, weights: WeightSummary) -> bool:
    margin = evidence.gate.mean_ratio_tolerance
    if evidence.behavior.propensities.source != "logged":
        margin *= 3
    return intervals.excludes(weights.mean_ratio, evidence.unit, 1.0, margin)


def _horizon_remark(evidence: Evidence) -> str:
    if evidence.problem.trajectories.lengths.max() == 1:
        return ""
    return f" A shorter cpe.horizon also helps, but {SHORTER_HORIZON}."


def _actions(evidence: Evidence) -> Iterator[Reason]:
    for support in evidence.supports:
        role = support.role
        if support.weights is None and evidence.behavior.propensities.values is not None:
            yield Reason(
                code="no_density",
                text=f"The {role} is deterministic, so it has no density and no importance "
                "weights. Export it with policy.noise above 0 to get them.",
            )
        if support.unsupported > evidence.gate.max_unsupported:
            yield blocking(
                "unsupported_actions",
                f"In {support.unsupported:.0%} of episodes the {role} would take an action that "
                "the behavior policy never takes there, so its outcome is a guess. Log with "
                "exploration of every action, or leave those out of possible_actions.",
            )
        elif support.weights and _step_ratio_is_off(evidence, support.weights):
            yield blocking(
                "mean_weight",
                f"The {role}'s probability over the behavior policy's averages "
                f"{support.weights.mean_ratio.value:.3g} a step, and should average 1. Either the "
                "propensities are wrong, or it takes actions that the logs almost never show. "
                + evidence.propensity_advice,
            )


def _importance_weights(evidence: Evidence) -> Iterator[Reason]:
    if evidence.kind == "marginal_weights":
        return
    gate, episodes = evidence.gate, len(evidence.unit)
    for support in evidence.supports:
        weights, role, size = support.weights, support.role, support.fitted.effective_sample_size
        if weights is None:
            continue
        if size < (least := gate.min_effective_sample_size):
            more = evidence.gather_more(least / size) if size >= 5 else "gather far more episodes"
            yield blocking(
                "low_effective_sample_size",
                f"Weighted toward the {role}, the {episodes:,} episodes have an effective sample "
                f"size of {size:.3g}, and {least:g} is needed. Log with a behavior policy closer "
                f"to it, or {more}.{_horizon_remark(evidence)}",
                unless=evidence.kind == "model" and gate.allow_model_only,
            )
        elif not _step_ratio_is_off(evidence, weights) and _mean_weight_is_off(
            support.fitted, weights, evidence.behavior, gate
        ):
            yield blocking(
                "mean_weight",
                f"The {role}'s importance weights average {weights.mean.value:.3g}, and should "
                "average 1: the logs lack some of the episodes that it would have. Log with more "
                f"exploration.{_horizon_remark(evidence)}",
            )


def _marginal_weights(evidence: Evidence) -> Iterator[Reason]:
    if evidence.kind != "marginal_weights":
        return
    gate = evidence.gate
    for support in evidence.supports:
        assert support.edge
        size = support.fitted.reward_rows.marginal_sample_size or 0.0
        role, edge = support.role, support.edge
        if edge.share > gate.max_edge_share:
            what = "what led up to them" if edge.feature is None else repr(edge.feature)
            yield blocking(
                "rarely_logged_states",
                f"The {role} would spend {edge.share:.0%} of its steps in states that, by {what}, "
                f"are among the most extreme {gate.edge_quantile:.1%} of the logs. It probably "
                "goes on into states that they never reach, where its outcome is a guess. Log with "
                "a behavior policy closer to it, for example in a small live test.",
            )
        elif size < gate.min_effective_sample_size:
            yield blocking(  # only after a refit with history, or else the evidence is the model
                "low_effective_sample_size",
                f"Few logged rows have a history like the {role}'s: their effective sample size is "
                f"{size:.3g}, and {gate.min_effective_sample_size:g} is needed. Log with a "
                "behavior policy closer to it, for example in a small live test.",
            )


def _markov(evidence: Evidence) -> Iterator[Reason]:
    check, gate = evidence.markov, evidence.gate
    if check is None or evidence.kind == "importance_weights":
        return
    vouched = gate.assume_markov if evidence.kind == "marginal_weights" else gate.allow_model_only
    refit = f", even with the last {check.history_steps} steps" if check.history_steps else ""
    if not check.passed:
        p_value = f"p = {check.p_value:.2g}" if check.p_value >= 1e-6 else "p < 0.000001"
        yield blocking(
            "hidden_state",
            f"Earlier actions affect later outcomes in ways that the features do not show{refit} "
            f"(Markov check, {p_value}), so the headline is biased. Log what they leave behind as "
            "a feature, such as how often each was taken lately, or confirm the lift with a small "
            "live test.",
            unless=vouched,
        )
    if evidence.kind != "marginal_weights":
        return
    size = min(support.fitted.effective_sample_size for support in evidence.supports)
    because = (
        f"Too few logged episodes resemble the policy throughout (effective sample size {size:.3g}"
        "), so the headline weights each step by its state."
    )
    if gate.assume_markov:
        text = f"{because} That needs a Markov state, which you vouched for."
        yield Reason(code="assumed_markov", text=text)
    elif check.passed:
        seen = "the features"
        if check.history_steps:
            seen += f" and the last {check.history_steps} steps"
        yield Reason(
            code="marginal_weights",
            text=f"{because} That assumes that {seen} hold all that matters of the past. The logs "
            f"do not contradict it, and the headline is corrected for the last {check.memory_lags} "
            f"actions one by one. Harm that takes more than {check.longest_run} of the policy's "
            "actions in a row may be too rare in the logs to show, so try the policy on a small "
            "share of live traffic before a full rollout.",
        )


def _faint_memory(evidence: Evidence) -> Iterator[Reason]:
    """Signs of hidden state that pass the check still block a verdict that they would reverse."""
    check, headline = evidence.markov, evidence.outcome.headline
    if not (check and check.passed and headline and headline.estimator == "mdr_memory"):
        return
    for claim in evidence.shown_claims:
        stressed = check.stressed_metrics[claim.metric] if claim.metric else check.stressed_lift
        if not claim.holds_for(*stressed):
            yield blocking(
                "possible_hidden_state",
                "There are signs that earlier actions have lasting effects which the features do "
                f"not show. If they are real, the lift of {claim.subject} could be "
                f"{min(stressed, key=claim.margin):.3g}. To tell, {evidence.gather_more(2)}, or "
                "run a small live test.",
            )


def _heavy_weights(evidence: Evidence) -> Iterator[Reason]:
    """A few heavy episodes block a verdict only if it does not hold without their units."""
    if evidence.kind not in ("importance_weights", "marginal_weights"):
        return
    unit, limit = evidence.unit, evidence.gate.max_weight_share
    shares = np.max([_episode_shares(evidence, each) for each in evidence.supports], axis=0)
    if shares.max() <= limit:
        return
    survives = _holds_without(evidence, np.isin(unit, unit[shares > limit]))
    advice = f"Log with more exploration, or {evidence.gather_more(2 * shares.max() / limit)}."
    yield blocking(
        "heavy_weights",
        f"One episode carries {shares.max():.1%} of the weight. Without the units whose episodes "
        f"have over {100 * limit:g}%, "
        + ("the conclusion is the same." if survives else f"the logs cannot tell. {advice}"),
        unless=survives,
    )


def _episode_shares(evidence: Evidence, support: Support) -> Floats:
    def marginal_weight(chunk: Sample) -> Floats:
        assert chunk.marginal is not None
        return chunk.trajectories.sum_by_episode(chunk.marginal.plain)

    rows = support.fitted.reward_rows
    if evidence.kind == "importance_weights":
        return rows.final_shares
    totals = rows.by_episode(marginal_weight) * evidence.sample_weight
    return totals / (float(totals.sum()) or 1.0)


def _holds_without(evidence: Evidence, dropped: Bools) -> bool:
    """Whether the lift decides the same without these episodes, and kept limits stay kept."""
    return bool(evidence.shown_claims) and all(
        claim.holds_for(*evidence.bounds(intervals.without(claim.lift, dropped)))
        for claim in evidence.shown_claims
    )


def _truncation(evidence: Evidence) -> Iterator[Reason]:
    if evidence.bootstrapped_share <= evidence.gate.max_past_cuts:
        return
    problem, doubt = evidence.problem, _doubt_about_continuation(evidence)
    text = (
        f"{evidence.bootstrapped_share:.0%} of the value is the value model's estimate of what "
        "follows truncated episodes"
    )
    if doubt is None:
        text += ". It assumes that they go on as they were logged, and the logged steps agree."
    else:
        lengths = problem.trajectories.lengths[problem.truncated]
        text += f", and {doubt}. Log longer episodes."
        # The end of the logs cuts episodes at every length, and then no horizon is of any use.
        if len(lengths) and 2 * lengths.min() >= np.median(lengths):
            text += (
                f" Setting cpe.horizon={lengths.min()} would avoid that estimate, but "
                f"{SHORTER_HORIZON}."
            )
    yield blocking("value_past_cuts", text, unless=doubt is None)


def _doubt_about_continuation(evidence: Evidence) -> str | None:
    """Why the logged steps cannot stand for those after truncation; None if they can.

    For a Markov state they can, since the later steps only revisit logged states.
    """
    problem, check, gate = evidence.problem, evidence.markov, evidence.gate
    length = np.median(problem.trajectories.lengths[problem.truncated])
    # The Markov check sees no memory that is longer than the logged episodes.
    if check is None or evidence.kind == "model" or length < gate.min_logged_steps:
        return "no log checks it"
    if not (check.passed or gate.assume_markov):
        return "the features are not a Markov state"
    model = evidence.supports[0].fitted.model
    if (model and model.uses_step) or diagnostics.drifts_until_truncation(problem, gate):
        return "episodes are still changing with their age when the logs end"
    if any(each.edge and each.edge.share > gate.max_edge_share for each in evidence.supports):
        return "it lies in states that the logs barely reach"

    assert evidence.outcome.headline is not None
    verdict = evidence.verdict_on(evidence.estimates.lift(evidence.outcome.headline.estimator))
    # Per-decision weights end at truncation, so only the marginal ones correct what follows.
    marginal = evidence.estimates.lift("mdr" if gate.assume_markov else "mdr_memory")
    compared = [each.fitted for each in evidence.supports] + [evidence.logged]
    policy, baseline = (each.sample().bootstrap for each in compared[:2])
    assert policy and baseline
    logged_steps = "ship" if policy.value_before > baseline.value_before else "reject"
    if verdict != "hold" and not verdict == evidence.verdict_on(marginal) == logged_steps:
        return "the logged steps do not bear the lift out"
    return None


CHECKS = (
    _actions,
    _importance_weights,
    _markov,
    _faint_memory,
    _marginal_weights,
    _heavy_weights,
    _truncation,
)
