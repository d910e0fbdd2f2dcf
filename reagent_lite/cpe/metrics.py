"""The logs' metrics: their estimates, their means per decision, and their limits."""

from collections.abc import Iterator

import numpy as np
from scipy.special import gammaincinv

from reagent_lite.arrays import Floats
from reagent_lite.cpe import intervals
from reagent_lite.cpe.evidence import Evidence, blocking
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.outcomes import Estimates, Fitted
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Interval, Metric, Outcome, PerDecision, Reason
from reagent_lite.settings.evaluation import Gate


def events(fitted: Fitted, signal: int) -> Floats:
    """The size of each return that is not the commonest one, measured from that."""
    returns = fitted.rows(signal).by_episode(lambda chunk: chunk.trajectories.returns(chunk.reward))
    rounded = np.round(returns / (np.abs(returns).max() or 1.0), 9)
    _, first, counts = np.unique(rounded, return_index=True, return_counts=True)
    commonest = first[counts.argmax()]
    sizes: Floats = np.abs(returns - returns[commonest])[rounded != rounded[commonest]]
    return sizes


def unseen_change(targets: list[Fitted], sizes: Floats, gate: Gate) -> float:
    """How far a metric's return could move unseen; 0 if it has enough `events` for an interval."""
    if len(sizes) >= gate.min_events:
        return 0.0
    return _reach_of_rare_events(sizes, min(each.effective_sample_size for each in targets))


def summarize_metric(
    name: str, outcome: Outcome, per_decision: PerDecision, targets: list[Fitted], gate: Gate
) -> Metric:
    """The metric's part of the report, with whether it keeps its guardrail and its ceiling."""
    problem, lift = targets[0].problem, outcome.lift
    sizes = events(targets[0], 1 + list(problem.episodes.metrics).index(name))
    unseen = unseen_change(targets, sizes, gate)
    guardrail, ceiling = gate.guardrails.get(name), gate.ceilings.get(name)
    fall = max(-lift.low, unseen) if lift else np.inf
    rise = max(lift.high, unseen) if lift else np.inf
    return Metric(
        **dict(outcome),
        guardrail=guardrail,
        guardrail_met=None if guardrail is None else fall <= guardrail,
        ceiling=ceiling,
        ceiling_met=None if ceiling is None else rise <= ceiling,
        events=len(sizes),
        per_decision=per_decision,
    )


def per_decision(
    problem: Problem,
    metric: Estimates,
    decisions: Estimates,
    headline: str | None,
    comparisons: int,
) -> PerDecision:
    """A metric's return over the discounted number of decisions, which the policy changes too."""
    values = problem.signal_values(metric.signal)
    possible = float(values.min()), float(values.max())

    def mean(totals: dict[str, Estimate], counts: dict[str, Estimate]) -> Interval | None:
        if headline not in totals or headline not in counts or counts[headline].value <= 0:
            return None
        ratio = intervals.ratio(totals[headline], counts[headline])
        return intervals.interval(ratio, problem.all_scored.unit, possible, comparisons)

    return PerDecision(
        policy=mean(metric.policy, decisions.policy),
        baseline=mean(metric.baseline, decisions.baseline),
    )


def broken_limits(evidence: Evidence) -> Iterator[Reason]:
    """A reason for each guardrail and ceiling that the logs do not show to be kept."""
    for name, metric in evidence.metrics.items():
        if metric.guardrail is not None and not metric.guardrail_met:
            yield _broken(evidence, name, "guardrail", metric.guardrail)
        if metric.ceiling is not None and not metric.ceiling_met:
            yield _broken(evidence, name, "ceiling", metric.ceiling)


def _reach_of_rare_events(sizes: Floats, effective_episodes: float) -> float:
    """How far a metric could move whose few events give no reliable interval.

    That is the exact Poisson bound on their rate, times the largest of them. With no event, not
    even their size is known.
    """
    if len(sizes) == 0 or effective_episodes == 0:
        return np.inf
    most_events = gammaincinv(len(sizes) + 1, (1 + intervals.LEVEL) / 2)
    return float(most_events * sizes.max() / effective_episodes)


def _broken(evidence: Evidence, name: str, kind: str, limit: float) -> Reason:
    metric, needed = evidence.metrics[name], evidence.gate.min_events
    its_limit = f"its {kind} of {limit:g}"
    if metric.lift is None:
        return blocking(kind, f"The metric {name!r} has no estimate to compare with {its_limit}.")
    if not metric.events:
        return blocking(
            "constant_metric",
            f"The metric {name!r} has no events: it is the same in every episode, so the logs "
            f"cannot show that it keeps {its_limit}. Check that it is logged and that its "
            f"feedback is joined, or remove it from gate.{kind}s.",
        )
    if metric.events < needed:
        return blocking(
            "rare_metric",
            f"The metric {name!r} has events in only {metric.events} of the episodes, too few to "
            f"show that it keeps {its_limit}. To get {needed}, "
            f"{evidence.gather_more(needed / metric.events)}.",
        )
    lift = metric.lift
    if kind == "guardrail":
        moves, least, change, most = "fall", -lift.high, -lift.value, -lift.low
        mend = "Give it more weight in reward.weights"
    else:
        moves, least, change, most = "rise", lift.low, lift.value, lift.high
        mend = "Give it a lower or negative weight in reward.weights"
    if least > limit:
        text = f"{moves}s by {change:.3g}, more than {its_limit}. {mend}, and train again."
    else:
        text = (
            f"may {moves} by as much as {most:.3g}, more than {its_limit}. Gather more episodes, "
            f"or loosen the {kind}."
        )
    return blocking(kind, f"The metric {name!r} {text}")
