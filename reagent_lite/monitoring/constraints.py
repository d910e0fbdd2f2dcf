"""Whether the candidate keeps `constraints` on live traffic."""

from collections.abc import Iterator

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.constraints import allowed_mean
from reagent_lite.cpe.policies.source import suggest
from reagent_lite.cpe.report import Constraint, Interval, Reason
from reagent_lite.monitoring.analysis import Analysis


def measure_constraints(analysis: Analysis) -> dict[str, Constraint]:
    """Each limited metric that the log has: its plain mean over each arm's decisions."""
    found = {}
    for name, limit in analysis.settings.constraints.items():
        if measured := analysis.metric(name):
            policy, baseline = (_mean(analysis, name, arm) for arm in ("candidate", "control"))
            allowed = allowed_mean(name, analysis.settings)
            met = policy.high <= allowed and measured.events >= analysis.gate.min_events
            found[name] = Constraint(
                limit=limit, allowed=allowed, policy=policy, baseline=baseline, met=met
            )
    return found


def overspending(analysis: Analysis) -> Iterator[Reason]:
    """A reason to roll back for each limit that is clearly broken."""
    if analysis.maturity.episodes.is_open_ended:  # a policy may spend most at an episode's start
        return
    for name, each in measure_constraints(analysis).items():
        if each.policy and each.is_broken:
            yield Reason(
                code="constraint",
                text=f"The metric {name!r} averages {each.policy.value:.3g} a decision, and its "
                f"whole interval is above its limit of {each.limit:g}, with the tolerance.",
            )


def unmet_constraints(analysis: Analysis) -> Iterator[Reason]:
    found = measure_constraints(analysis)
    for name, limit in analysis.settings.constraints.items():
        subject, each = f"The metric {name!r}, which has a limit of {limit:g},", found.get(name)
        if each is None or each.policy is None:
            mend = "Send it in the feedback, or set constraints={} to do without the check."
            advice = suggest(name, analysis.traffic.metrics, mend)
            code, text = "unknown_metric", f"{subject} is not in the log. {advice}"
        elif each.met:
            continue
        elif each.policy.high <= each.allowed:
            code = "rare_metric"
            text = (
                f"{subject} is the same for nearly all units, which cannot show that it holds. "
                "Check that it is sent, or wait for more."
            )
        else:
            code = "constraint"
            text = (
                f"{subject} may average as much as {each.policy.high:.3g} a decision, more than "
                "gate.constraint_tolerance allows. Wait for more units."
            )
        yield Reason(code=code, text=text, blocks=True)


def _mean(analysis: Analysis, name: str, arm: str) -> Interval:
    """The ratio of the metric to the decisions, with its interval by the delta method."""
    counted = analysis.maturity.counted.astype(np.float64)

    def per_unit(of_decisions: Floats) -> Interval:
        contrast = analysis.design.contrast(analysis.trials.totals(of_decisions * counted))
        return contrast.candidate if arm == "candidate" else contrast.control

    values, decisions = analysis.traffic.metrics[name], per_unit(counted).value
    mean = per_unit(values).value / decisions
    excess = per_unit(values - mean)
    return Interval(
        value=mean, low=mean + excess.low / decisions, high=mean + excess.high / decisions
    )
