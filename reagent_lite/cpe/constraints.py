"""Whether a policy keeps `constraints`, the limits on its metrics per decision."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.evidence import Evidence, blocking
from reagent_lite.cpe.outcomes import Estimates
from reagent_lite.cpe.report import Constraint, Interval, PerDecision, Reason
from reagent_lite.settings import Settings


def allowed_mean(name: str, settings: Settings) -> float:
    """The limit with its tolerance. A policy that uses its whole budget could never be shown to
    stay below the limit itself."""
    limit = settings.constraints[name]
    return limit + settings.gate.constraint_tolerance * abs(limit)


def summarize_constraint(
    name: str,
    means: PerDecision,
    metric: Estimates,
    decisions: Estimates,
    headline: str | None,
    unseen: float,
    settings: Settings,
) -> Constraint:
    """The report's entry. `unseen` is how far the metric's return could be from its estimate,
    because it has too few events for an interval."""
    policy, allowed, met = means.policy, allowed_mean(name, settings), False
    if policy is not None and headline is not None:
        count = decisions.policy[headline].value
        if headline == "mdr_memory" and metric.stressed is not None:
            policy = _stretched(policy, metric.stressed[:, 0] / count)
        met = max(policy.high, policy.value + unseen / count) <= allowed
    limit = settings.constraints[name]
    return Constraint(limit=limit, allowed=allowed, policy=policy, baseline=means.baseline, met=met)


def broken_constraints(evidence: Evidence) -> Iterator[Reason]:
    """A reason for each limit that the logs do not show to be kept."""
    for name, constraint in evidence.constraints.items():
        if constraint.met:
            continue
        mean, events = constraint.policy, evidence.metrics[name].events or 0
        its_limit, needed = f"its limit of {constraint.limit:g}", evidence.gate.min_events
        if mean is None:
            code, text = "constraint", f"has no estimate to compare with {its_limit}."
        elif mean.low > constraint.allowed:
            code = "constraint"
            text = (
                f"averages {_with_interval(mean)} a decision, more than {its_limit}. Train a "
                "policy with that limit in `constraints`. If this one was, loosen the limit or "
                "lower the exploration in `policy`."
            )
        elif events == 0:
            code = "constant_metric"
            text = (
                f"has no events: it is the same in every episode, so the logs cannot show that it "
                f"keeps {its_limit}. Check that it is logged and that its feedback is joined, or "
                "remove it from `constraints`."
            )
        elif events < needed:
            code = "rare_metric"
            text = (
                f"has events in only {events} of the episodes, too few to show that it keeps "
                f"{its_limit}. To get {needed}, {evidence.gather_more(needed / events)}."
            )
        else:
            code = "constraint"
            text = (
                f"averages {_with_interval(mean)} a decision, so it may exceed {its_limit} by more "
                f"than the {evidence.gate.constraint_tolerance:.0%} of gate.constraint_tolerance. "
                "Gather more episodes, or raise that tolerance."
            )
        yield blocking(code, f"The metric {name!r} {text}")


def uncounted_spending(evidence: Evidence) -> Iterator[Reason]:
    """A mean per decision counts each decision by its discount, which may hide the later ones."""
    problem, least = evidence.problem, evidence.gate.min_counted_share
    if not evidence.constraints:
        return
    whole = replace(problem, horizon=None)
    layout = whole.trajectories
    counts = layout.cumulative_discount * problem.in_horizon[whole.rows]
    if (share := np.average(counts, weights=layout.row_weight)) < least:
        yield blocking(
            "decisions_not_counted",
            "The means that are compared with `constraints` count each decision by its discount, "
            f"and the logged decisions count for {share:.0%} on average. So those means are mostly "
            "of an episode's start. To check the rest, set cpe.gamma nearer to 1 with no "
            "cpe.horizon, or one_step=true if each decision stands alone.",
            unless=counts[layout.step == 1].mean() >= least,
        )


def baseline_over_limit(evidence: Evidence, lift: Interval) -> Iterator[Reason]:
    """Why a policy that earns less than the baseline is not rejected: the baseline overspends.

    Nor does it get `ship`, since only the user can say what keeping the limit may cost. A negative
    `gate.min_lift` says that, and then the usual rules apply.
    """
    constraints, earns_less = evidence.constraints, lift.high < 0
    if evidence.gate.min_lift < 0 or any(each.is_broken for each in constraints.values()):
        return
    for name, each in constraints.items():
        if each.baseline and each.baseline.low > each.limit:
            advice = (
                "Give the loss that you would accept for keeping it as a negative gate.min_lift."
            )
            if earns_less:
                advice = (
                    f"The policy's lift is {_with_interval(lift)}. If you accept that for keeping "
                    f"the limit, set gate.min_lift below {lift.low:.3g}."
                )
            yield blocking(
                "baseline_over_limit",
                f"The baseline breaks the limit of {each.limit:g} on {name!r}: it averages "
                f"{_with_interval(each.baseline)} a decision. {advice}",
                unless=not earns_less,
            )


def _stretched(interval: Interval, values: Floats) -> Interval:
    low, high = np.min(values, initial=interval.low), np.max(values, initial=interval.high)
    return Interval(value=interval.value, low=float(low), high=float(high))


def _with_interval(interval: Interval) -> str:
    return f"{interval.value:.3g} ({interval.low:.3g} to {interval.high:.3g})"
