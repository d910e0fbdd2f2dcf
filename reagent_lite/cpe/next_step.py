"""The one thing to do after a verdict, chosen by the codes of its reasons."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from reagent_lite.cpe import intervals
from reagent_lite.cpe.deployment_file import DEPLOYMENT_FILE, RAMP, Arms
from reagent_lite.cpe.evidence import Evidence, rounded_up
from reagent_lite.cpe.report import Canary, NextStep, Reason, StepCode, Verdict
from reagent_lite.settings.history import MAX_STEPS


class _Rule(NamedTuple):
    step: StepCode
    live_test_settles: bool = False
    """If so, and the estimated lift is promising, a canary takes the place of `step`."""


STEPS = {
    "lift_uncertain": _Rule("gather_more", live_test_settles=True),
    "guardrail": _Rule("gather_more", live_test_settles=True),
    "ceiling": _Rule("gather_more", live_test_settles=True),
    "constraint": _Rule("gather_more", live_test_settles=True),
    "baseline_over_limit": _Rule("fix_logs"),
    "rare_metric": _Rule("gather_more"),
    "constant_metric": _Rule("fix_logs"),
    "few_units": _Rule("gather_more"),
    "rare_reward": _Rule("gather_more"),
    "no_value_model": _Rule("gather_more"),
    "heavy_tail": _Rule("gather_more", live_test_settles=True),
    "lift_changed": _Rule("gather_more"),
    "value_past_cuts": _Rule("gather_more", live_test_settles=True),
    "not_converged": _Rule("gather_more", live_test_settles=True),
    "possible_hidden_state": _Rule("gather_more", live_test_settles=True),
    "hidden_state": _Rule("add_history"),
    "low_effective_sample_size": _Rule("explore_more", live_test_settles=True),
    "heavy_weights": _Rule("explore_more", live_test_settles=True),
    "rarely_logged_states": _Rule("explore_more", live_test_settles=True),
    "model_only": _Rule("explore_more", live_test_settles=True),
    "unsupported_actions": _Rule("explore_more"),
    "no_exploration": _Rule("explore_more"),
    "mean_weight": _Rule("explore_more"),
    "estimators_disagree": _Rule("explore_more", live_test_settles=True),
    "out_of_range": _Rule("explore_more"),
    "estimated_propensities": _Rule("fix_logs", live_test_settles=True),
    "propensity_mismatch": _Rule("fix_logs"),
    "dominant_unit": _Rule("fix_logs"),
    "mixed_loggers": _Rule("fix_logs"),
    "seen_unknown": _Rule("fix_logs"),
    "possibly_seen": _Rule("fix_logs"),
    "late_feedback": _Rule("fix_logs"),
    "running_episodes": _Rule("fix_logs"),
    "recurring_units": _Rule("fix_logs"),
    "rounded_propensities": _Rule("fix_logs"),
    "outlier": _Rule("fix_logs"),
    "decisions_not_counted": _Rule("fix_logs"),
}
"""The step for each code that can force `hold`."""

# Until the logs are sound, nothing else that they show can be acted on. A canary comes last, since
# it puts real traffic at risk.
_PRIORITY: list[StepCode] = ["fix_logs", "add_history", "explore_more", "gather_more", "canary"]
_CANARY_SHARES = (0.05, 0.1, 0.25)
_LONGEST_CANARY = 1000  # times the units that were scored
_SEQUENTIAL_COST = 2.5  # the units that a confidence sequence needs, over those of a fixed test


def choose_next_step(
    evidence: Evidence, verdict: Verdict, reasons: list[Reason], arms: Arms
) -> NextStep:
    """`arms` are the bundles of the policy and the baseline, for a live test."""
    if verdict == "reject":
        return NextStep(code="discard", text="Keep the baseline: this policy is worse.")
    if verdict == "ship":
        canary = _smallest_timely_canary(evidence)
        text = (
            f"Roll the policy out, beginning with {canary.share:.0%} of the units. Live traffic "
            f"should confirm the lift within {_length(canary)}."
        )
        return with_deployment(NextStep(code="deploy", text=text, canary=canary), arms)

    codes = [reason.code for reason in reasons if reason.blocks]
    if why_not := _cannot_pass(evidence, codes):
        return NextStep(code="discard", text=why_not)
    is_promising = _is_promising(evidence)
    steps = {code: _step(code, is_promising) for code in codes}
    if len(evidence.unit) < evidence.gate.min_effective_sample_size:
        # No behavior policy would get enough effective episodes out of so few.
        for code in steps.keys() & {"low_effective_sample_size", "heavy_weights", "model_only"}:
            if steps[code] == "explore_more":
                steps[code] = "gather_more"
    step: StepCode = min(steps.values(), key=_PRIORITY.index, default="gather_more")
    if step == "canary":
        canary = _smallest_timely_canary(evidence)
        text = (
            "The lift is promising, but the logs cannot confirm it. Test the policy live on "
            f"{canary.share:.0%} of the units. If the lift is as estimated, that takes up to "
            f"{_length(canary)}.{_history_remark(evidence)}"
        )
        return with_deployment(NextStep(code="canary", text=text, canary=canary), arms)
    if step == "add_history":
        if evidence.problem.episodes.schema.history_steps < MAX_STEPS:
            return _add_history(evidence)
        steps["hidden_state"] = "fix_logs"  # only a feature can reach further back
        step = steps["hidden_state"]
    first = next((each for each in reasons if each.blocks and steps[each.code] == step), None)
    return NextStep(code=step, text=_advice(step, first), reason=first.code if first else None)


def live_test_without_baseline(arms: Arms) -> NextStep:
    """For a policy that was measured on its own episodes, as in an online run."""
    text = (
        "The policy was measured in its environment, with no baseline to beat. Compare it with "
        f"what runs today, on {RAMP[0]:.0%} of the units."
    )
    canary = Canary(share=RAMP[0], units=None, days=None)
    return with_deployment(NextStep(code="canary", text=text, canary=canary), arms)


def with_deployment(step: NextStep, arms: Arms) -> NextStep:
    """The step with a file that starts its live test, if the service can run these arms."""
    if arms.candidate is None and arms.control is None:
        text = (
            "There is no bundle to serve, so split the traffic at random in your own system, or "
            "train with an output folder to get one."
        )
        return step.model_copy(update={"text": f"{step.text} {text}"})
    text = (
        f"To start, run `reagent-lite serve` on the {DEPLOYMENT_FILE} beside the saved report, "
        "and follow it with `reagent-lite monitor`."
    )
    for role, bundle in (("baseline", arms.control), ("policy", arms.candidate)):
        if bundle is None:
            text += f" Each request must carry the {role}'s choice as default_action."
    step = step.model_copy(update={"text": f"{step.text} {text}", "deployment": DEPLOYMENT_FILE})
    step._arms = arms
    return step


def _is_promising(evidence: Evidence) -> bool:
    """Whether the estimates pass, and by enough for a live test to confirm them some day."""
    lift = evidence.outcome.lift
    if lift is None or lift.value <= evidence.gate.min_lift:
        return False
    if any(claim.margin(claim.lift.value) < 0 for claim in evidence.limits):
        return False
    constraints = evidence.constraints.values()
    if any(each.policy is None or each.policy.value > each.allowed for each in constraints):
        return False
    needed = _smallest_timely_canary(evidence).units or 0
    return needed <= _LONGEST_CANARY * (int(evidence.unit.max()) + 1)


def _step(code: str, is_promising: bool) -> StepCode:
    rule = STEPS.get(code, _Rule("fix_logs"))
    return "canary" if rule.live_test_settles and is_promising else rule.step


def _cannot_pass(evidence: Evidence, codes: list[str]) -> str | None:
    """Why no further data would get this policy `ship`, if the estimates are sound and show it."""
    lift, least = evidence.outcome.lift, evidence.gate.min_lift
    if lift is None or not set(codes) <= {"lift_uncertain", "guardrail", "ceiling", "constraint"}:
        return None
    for name, constraint in evidence.constraints.items():
        if constraint.is_broken:
            return (
                f"Keep the baseline: this policy breaks the limit of {constraint.limit:g} on "
                f"{name!r}."
            )
    if lift.high <= least:
        return f"Keep the baseline: this policy's lift is not above {least:g}."
    for claim in evidence.limits:
        if max(map(claim.margin, evidence.bounds(claim.lift))) < 0:
            return (
                f"Keep the baseline: this policy breaks the {claim.limit_name} on "
                f"{claim.metric!r}. Train another with that metric in reward.weights."
            )
    return None


def _advice(step: StepCode, reason: Reason | None) -> str:
    """What to do, and then the reason that calls for it, which has the particulars."""
    opening = {
        "fix_logs": "Correct the logs or the settings, and evaluate again.",
        "explore_more": "Log with more exploration of this policy's actions, and evaluate again.",
        "gather_more": "Keep the baseline for now, and evaluate again on more logs.",
    }[step]
    return f"{opening} {reason.text}" if reason else opening


def _history_steps(evidence: Evidence) -> int:
    """As far back as the Markov check found that earlier steps matter, beyond those in use."""
    assert evidence.markov is not None
    # The memory correction goes back twice as far as hidden state shows.
    more = evidence.markov.history_steps or max(evidence.markov.memory_lags // 2, 1)
    return min(evidence.problem.episodes.schema.history_steps + more, MAX_STEPS)


def _add_history(evidence: Evidence) -> NextStep:
    steps = _history_steps(evidence)
    text = (
        "Earlier steps matter in ways that the features do not show. Train again with "
        f"history.steps={steps}, so that the policy sees them. Or log what they leave behind as a "
        "feature. To judge this policy as it is, only a live test will do."
    )
    return NextStep(code="add_history", text=text, reason="hidden_state", history_steps=steps)


def _history_remark(evidence: Evidence) -> str:
    if evidence.markov is None or not evidence.markov.history_steps:
        return ""
    steps = _history_steps(evidence)
    return f" Earlier steps matter here, so a policy with history.steps={steps} may do better."


def _smallest_timely_canary(evidence: Evidence) -> Canary:
    """The smallest share whose test needs no more units than were scored, or else the largest."""
    units = int(evidence.unit.max()) + 1
    canaries = [_canary(evidence, share) for share in _CANARY_SHARES]
    return next((each for each in canaries if each.units and each.units <= units), canaries[-1])


def _canary(evidence: Evidence, share: float) -> Canary:
    """The length of a live test that confirms the estimated lift, and each limit, with 80% power.

    The units of both arms are taken to vary as the logged ones do.
    """
    logged_units = int(evidence.unit.max()) + 1
    quantiles = ndtri((1 + intervals.LEVEL) / 2) + ndtri(intervals.POWER)
    units = float(evidence.gate.min_units / share)
    for claim in evidence.claims:
        if (margin := claim.margin(claim.lift.value)) > 0:
            scores = np.bincount(evidence.unit, claim.estimates.logged.influence)
            variance = logged_units * float(scores @ scores) / (share * (1 - share))
            units = max(units, _SEQUENTIAL_COST * variance * float(quantiles / margin) ** 2)
    units_per_day = evidence.clock.units_per_day if evidence.clock else None
    days = rounded_up(units / units_per_day) if units_per_day else None
    return Canary(share=share, units=rounded_up(units), days=days)


def _length(canary: Canary) -> str:
    text = f"about {canary.units:,} units in both arms together"
    if canary.days is None:
        return text
    days = "1 day" if canary.days == 1 else f"{canary.days:,} days"
    return f"{text}, or {days} of the logged traffic"
