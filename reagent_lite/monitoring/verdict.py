"""From what a live test has measured to `ship`, `hold` or `reject`, with the reasons."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from reagent_lite.cpe.policies.source import suggest
from reagent_lite.cpe.report import Reason, Verdict
from reagent_lite.monitoring.analysis import CHECK_ALPHA, Analysis, Measurement
from reagent_lite.monitoring.constraints import overspending, unmet_constraints
from reagent_lite.monitoring.incomplete import late_part_agrees, missing_feedback, pending_rewards
from reagent_lite.monitoring.lift import Design
from reagent_lite.monitoring.trials import count_reassigned

LimitKind = Literal["guardrail", "ceiling"]

_FRESH_EVIDENCE = 0.25  # the part of the evidence that a further step needs from the current share


@dataclass(frozen=True)
class Limit:
    """A guardrail or a ceiling, for a unit."""

    kind: LimitKind
    metric: str
    size: float
    measurement: Measurement | None

    @property
    def harm(self) -> int:
        """The sign of a change that counts against the limit."""
        return -1 if self.kind == "guardrail" else 1

    @property
    def harm_range(self) -> tuple[float, float]:
        """The least and the most by which the metric may have moved that way."""
        assert self.measurement is not None
        lift = self.measurement.contrast.lift
        least, most = sorted([self.harm * lift.low, self.harm * lift.high])
        return least, most

    def is_met(self, min_events: int) -> bool:
        if self.measurement is None or self.measurement.events < min_events:
            return False
        return self.harm_range[1] <= self.size


def limits(analysis: Analysis) -> list[Limit]:
    gate, scale = analysis.gate, analysis.episodes_per_unit
    found: dict[LimitKind, dict[str, float]] = {
        "guardrail": gate.guardrails,
        "ceiling": gate.ceilings,
    }
    return [
        Limit(kind, name, size * scale, analysis.metric(name))
        for kind, sizes in found.items()
        for name, size in sizes.items()
    ]


def judge(
    analysis: Analysis, share: float, episode_steps: float | None = None
) -> tuple[Verdict, list[Reason]]:
    """The verdict, and its reasons with the decisive one first.

    Args:
        analysis: What the test has measured.
        share: The candidate's share in the deployment file.
        episode_steps: The usual length of a finished episode in the training logs, if known.
    """
    if unsound := [*_assignment(analysis), *_sample_size(analysis)]:
        return "hold", [*unsound, *_stopped(share)]
    reward = analysis.reward
    assert reward is not None
    lift, bar = reward.contrast.lift, analysis.gate.min_lift * analysis.episodes_per_unit
    has_events = reward.events >= analysis.gate.min_events
    missing = list(missing_feedback(analysis, bar))
    if any(reason.blocks for reason in missing):
        return "hold", [*missing, *_stopped(share)]

    # Rolling back is the safe side, so it does not wait for the last of the rewards.
    harms = [*_breaches(analysis), *overspending(analysis)]
    if has_events and lift.high < min(bar, 0) and late_part_agrees(analysis, reward):
        text = "The lift's whole interval is below zero: the candidate is worse than the control."
        harms.insert(0, Reason(code="lift_below_zero", text=text))
    if harms := harms or list(_harm_at_share(analysis, share, bar)):
        return "reject", [*harms, *missing]

    unsettled = [*missing, *pending_rewards(analysis, episode_steps)]
    doubts = [*_stopped(share), *(each for each in unsettled if each.blocks)]
    if not has_events:
        text = (
            f"All but {reward.events} of the units earned the same, which is too few to compare "
            "the arms by. Check that feedback reaches the service, or wait for more units."
        )
        doubts.append(_blocking("rare_reward", text))
    elif lift.low <= bar:
        doubts.append(_undecided(analysis, bar))
    doubts += [*_unmet_limits(analysis), *unmet_constraints(analysis)]
    notes = [each for each in unsettled if not each.blocks]
    if doubts := doubts or list(_fresh_evidence(analysis, share, bar)):
        return "hold", doubts + notes
    text = f"The lift's whole interval is above {bar:.3g}, and no check fails."
    return "ship", [Reason(code="lift_above_minimum", text=text), *notes]


def _blocking(code: str, text: str) -> Reason:
    return Reason(code=code, text=text, blocks=True)


def _stopped(share: float) -> Iterator[Reason]:
    if share == 0:
        yield _blocking("stopped", "The candidate's share is 0, so the test is not running.")


def _assignment(analysis: Analysis) -> Iterator[Reason]:
    """Whether the arms differ by chance alone, in everything but the policy."""
    trials = analysis.assigned
    if analysis.sample_ratio_p_value < CHECK_ALPHA:
        counts = [
            f"at {share:.4g} it got {trials.is_candidate[at].sum():,} of {at.sum():,} units, "
            f"where {trials.probability[at].sum():,.0f} were expected"
            for share in np.unique(trials.share)[-4:]
            for at in [trials.share == share]
        ]
        yield _blocking(
            "sample_ratio_mismatch",
            f"The units that the candidate got do not match its share: {'; '.join(counts)}. So "
            "some are missing from one arm, and the rest cannot be compared. Look for requests "
            "that one arm refuses or fails, for log files that are missing, and for a client that "
            "retries under a new id. Then start again under a new experiment name.",
        )
    if reassigned := count_reassigned(analysis.traffic):
        yield _blocking(
            "inconsistent_arms",
            f"{reassigned:,} units were in both arms at shares that their hash does not allow, so "
            "the unit that is compared is not the one that was assigned. Give the log as the "
            "service wrote it.",
        )
    imbalance = analysis.imbalance
    if imbalance and not imbalance.low <= 0 <= imbalance.high and _has_units(analysis):
        yield _blocking(
            "arms_differed_before",
            "The arms differed before the candidate acted: the units' first requests and earlier "
            f"rewards predict a lift of {imbalance.value:.3g}. An earlier candidate under this "
            "experiment name may have left its mark, or the test's first log files are missing. "
            "Start again under a new experiment name.",
        )


def _has_units(analysis: Analysis, design: Design | None = None) -> bool:
    return min((design or analysis.design).units) >= analysis.gate.min_units


def _sample_size(analysis: Analysis) -> Iterator[Reason]:
    if _has_units(analysis):
        return
    control, candidate = analysis.design.units
    text = (
        f"A verdict needs {analysis.gate.min_units} units in each arm, and {control:,} of the "
        f"control and {candidate:,} of the candidate can be compared so far."
    )
    code, maturity = "few_units", analysis.maturity
    if young := len(analysis.assigned) - len(analysis.trials):
        is_feedback = maturity.feedback.time <= maturity.episodes.time
        code = "late_feedback" if is_feedback else "unfinished_episodes"
        awaited = "their feedback is not due yet" if is_feedback else "episodes are still running"
        mend = "feedback.window" if is_feedback else "episodes.idle_timeout"
        text += (
            f" {young:,} more are too young, since {awaited}. If nothing more will come for them, "
            f"set {mend} to say how long to wait."
        )
    yield _blocking(code, text)


def _breaches(analysis: Analysis) -> Iterator[Reason]:
    for limit in limits(analysis):
        measured = limit.measurement
        if measured is None or measured.events < analysis.gate.min_events:
            continue
        if limit.harm_range[0] > limit.size and late_part_agrees(analysis, measured):
            yield Reason(
                code=limit.kind,
                text=f"The metric {limit.metric!r} {'rises' if limit.harm > 0 else 'falls'} by "
                f"{abs(measured.contrast.lift.value):.3g} a unit, and its whole interval is beyond "
                f"its {limit.kind} of {limit.size:.3g}.",
            )


def _unmet_limits(analysis: Analysis) -> Iterator[Reason]:
    for limit in limits(analysis):
        name = f"{limit.metric!r}, which has a {limit.kind},"
        if limit.measurement is None:
            advice = suggest(limit.metric, analysis.traffic.metrics, "Send it in the feedback.")
            yield _blocking("unknown_metric", f"The metric {name} is not in the log. {advice}")
        elif limit.measurement.events < analysis.gate.min_events:
            yield _blocking(
                "rare_metric",
                f"The metric {name} is the same for all but {limit.measurement.events} of the "
                "units, which cannot show that it holds. Check that it is sent, or wait for more.",
            )
        elif not limit.is_met(analysis.gate.min_events):
            yield _blocking(
                limit.kind,
                f"The metric {limit.metric!r} may {'rise' if limit.harm > 0 else 'fall'} by as "
                f"much as {limit.harm_range[1]:.3g} a unit, more than its {limit.kind} of "
                f"{limit.size:.3g}. Wait for more units.",
            )


def _undecided(analysis: Analysis, bar: float) -> Reason:
    assert analysis.reward is not None
    lift = analysis.reward.contrast.lift
    if lift.high <= bar:
        text = f"The lift's whole interval is at or below the {bar:.3g} that gate.min_lift asks."
        return _blocking("lift_below_minimum", text)
    text = f"The lift's interval includes {bar:.3g}, so the test cannot tell yet."
    if lift.value > bar and lift.low < lift.value:
        factor = ((lift.value - lift.low) / (lift.value - bar)) ** 2
        text += f" A lift of this size would show with about {factor:,.1f} times the units."
    return _blocking("lift_uncertain", text)


def _harm_at_share(analysis: Analysis, share: float, bar: float) -> Iterator[Reason]:
    """A candidate may do well with few units and badly with many, as when a budget runs out."""
    design, contrast = analysis.at_share(share)
    maturity = analysis.maturity
    if maturity.feedback.is_open_ended or maturity.episodes.is_open_ended:
        return
    if contrast is None or len(design.trials) == len(analysis.trials):
        return
    if _has_units(analysis, design) and contrast.lift.high < min(bar, 0):
        yield Reason(
            code="lift_below_zero_at_share",
            text=f"At its current share of {share:.4g} the candidate's lift is "
            f"{contrast.lift.value:.3g}, and its whole interval is below zero.",
        )


def _fresh_evidence(analysis: Analysis, share: float, bar: float) -> Iterator[Reason]:
    """The evidence that earned one step of the ramp must not earn the next one too."""
    if share == 1:
        return
    design, contrast = analysis.at_share(share)
    opening = f"The test as a whole favors the candidate, but at its current share of {share:.4g}"
    if contrast is None or not _has_units(analysis, design):
        control, candidate = design.units
        text = (
            f"{opening} only {control:,} units of the control and {candidate:,} of the candidate "
            f"can be compared so far. A further step needs {analysis.gate.min_units} of each."
        )
        if young := np.count_nonzero(analysis.assigned.share == share) - len(design.trials):
            text += f" {young:,} more are waiting for feedback, or for their episodes to end."
    elif contrast.lift.value <= bar:
        text = f"{opening} the lift is {contrast.lift.value:.3g}, which is not above {bar:.3g}."
    else:
        part = design.weight.sum() / analysis.design.weight.sum()
        if part >= _FRESH_EVIDENCE or contrast.lift.low > bar:
            return
        text = (
            f"{opening} it has gathered only {part:.0%} of its evidence. A further step needs "
            f"{_FRESH_EVIDENCE:.0%}, or a lift that shows at this share alone."
        )
    yield _blocking("new_share", text)
