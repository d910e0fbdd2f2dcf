"""What feedback that has not come, or that came after the window, can do to the lift."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.evidence import Claim, Evidence
from reagent_lite.cpe.report import Reason
from reagent_lite.cpe.sensitivity import (
    BEYOND_CHANCE,
    Finding,
    compared,
    row_weights,
    shifted,
    stress,
)
from reagent_lite.data.delays import ANY_ACTION, REWARD, FeedbackDelays, format_duration
from reagent_lite.data.encode import to_numpy
from reagent_lite.timeline import Manifest

_CODE = "late_feedback"


def decision_ages(table: pa.Table, delays: FeedbackDelays) -> Floats:
    """The seconds that each row's feedback has had to come."""
    times = table["timestamp" if "timestamp" in table.column_names else "sequence_number"]
    micros = to_numpy(times.cast(pa.timestamp("us"), safe=False).cast(pa.int64()))
    ages: Floats = np.nan_to_num(delays.as_of.timestamp() - micros / 1e6, nan=np.inf)
    return ages


def window_advice(delays: FeedbackDelays, youngest: float, oldest: float) -> str:
    """The window to set, and until when to wait if few decisions are that old."""
    setting = f"feedback.window={format_duration(delays.window)}"
    if delays.window < 0.75 * oldest + 0.25 * youngest:
        return f"Set {setting}, which counts 99% of the feedback and holds back younger decisions."
    due = delays.as_of + timedelta(seconds=delays.window - youngest)
    return f"Collect feedback on these decisions until {due:%Y-%m-%d %H:%M} UTC, and set {setting}."


def late_feedback(
    evidence: Evidence, manifest: Manifest, ages: Floats | None, order: Floats | None
) -> Iterator[Finding]:
    """`ages` are those of the rows in memory, if the delays are known, and `order` their times."""
    rows, window = evidence.problem.rows, manifest.settings.get("feedback.window")
    if manifest.feedback_delays and ages is not None:
        yield from _measured(evidence, manifest.feedback_delays, ages[rows], window)
        if not window:
            yield from _action_without_feedback(evidence, manifest.feedback_delays, ages[rows])
    elif window:
        yield from _unmeasured_after_window(evidence, manifest.counts.feedback)
    elif manifest.counts.feedback and order is not None:
        yield from _unmeasured(evidence, order[rows])


def _measured(
    evidence: Evidence, delays: FeedbackDelays, ages: Floats, window: float | None
) -> Iterator[Finding]:
    names, action = evidence.problem.episodes.schema.actions, _actions(evidence)
    counted_for = np.minimum(ages, window or np.inf)

    def interval(claim: Claim) -> tuple[float, float]:
        curves = delays.curves.get(_signal(claim), {})
        if ANY_ACTION in curves:
            pending = curves[ANY_ACTION].pending(counted_for)
            return _whoever_earns(evidence, claim, pending)
        pending, errors = np.zeros(len(ages)), np.zeros(len(names))
        for index, name in enumerate(names):
            if curve := curves.get(name):
                pending[action == index] = curve.pending(counted_for[action == index])
                errors[index] = curve.relative_error
        return _by_action(evidence, claim, pending, errors)

    found = stress(evidence, interval)
    if found is None or _signal(found.claim) not in delays.curves:
        return
    cause = "Some feedback had not come when the logs end, and counts as none"
    known = ages[np.isfinite(ages)]
    mend = window_advice(delays, known.min(initial=np.inf), known.max(initial=0))
    if window:
        cause = f"Feedback that comes after feedback.window={format_duration(window)} is ignored"
        mend += f" If later feedback is worth nothing to you, set gate.accept=[{_CODE}]."
    yield found.finding(_CODE, f"{cause}: {delays.describe(_signal(found.claim))}.", mend)


def _action_without_feedback(
    evidence: Evidence, delays: FeedbackDelays, ages: Floats
) -> Iterator[Finding]:
    """No log tells an action that earns nothing from one whose feedback outlasts the logs."""
    curves, shown = delays.curves.get(REWARD, {}), evidence.shown_claims
    policy, baseline = (row_weights(evidence, each) for each in compared(evidence))
    if not (shown and curves) or ANY_ACTION in curves or policy is None or baseline is None:
        return
    names, action = evidence.problem.episodes.schema.actions, _actions(evidence)
    favored = shown[0].side * np.bincount(action, policy - baseline, len(names))
    favored[np.isin(names, list(curves))] = 0.0
    if favored.min() < 0:
        oldest = format_duration(ages[np.isfinite(ages)].max(initial=0))
        text = (
            f"No feedback has come on {names[favored.argmin()]!r}, and the verdict takes it that "
            f"none will. If its feedback takes more than the {oldest} that the oldest decisions "
            "have had, wait for it and evaluate again."
        )
        yield Finding(Reason(code="action_without_feedback", text=text))


def _unmeasured(evidence: Evidence, order: Floats) -> Iterator[Finding]:
    """Without delays, pending feedback shows only as a fall in an action's latest rewards."""
    if not np.isfinite(order).any():
        return
    action = _actions(evidence)
    early, late = np.nanquantile(order, [0.25, 0.75])

    def interval(claim: Claim) -> tuple[float, float]:
        reward = evidence.problem.signals[evidence.problem.rows, claim.estimates.signal]
        pending = np.zeros(len(reward))
        for index in np.flatnonzero(np.bincount(action) >= 4 * evidence.gate.min_units):
            taken = action == index
            first, last = reward[taken & (order <= early)], reward[taken & (order >= late)]
            if min(len(first), len(last)) < evidence.gate.min_units:
                continue
            error = reward[taken].std() * np.sqrt(1 / len(first) + 1 / len(last))
            if abs(first.mean() - last.mean()) > BEYOND_CHANCE * error:
                # Twice the visible fall, since the earliest decisions may lack feedback too.
                pending[taken] = 2 * (first.mean() - reward[taken].mean())
        if not evidence.problem.named_actions:
            return _whoever_earns(evidence, claim, pending)
        return _by_action(evidence, claim, pending, np.zeros(action.max() + 1))

    if found := stress(evidence, interval):
        yield found.finding(
            _CODE,
            "The latest decisions have other rewards than the earliest, as when feedback is still "
            "to come, and the delays were not measured.",
            "Evaluate the raw logs, with a timestamp on the decisions and on the feedback, and set "
            f"feedback.window. If the feedback is complete, set gate.accept=[{_CODE}].",
        )


def _unmeasured_after_window(evidence: Evidence, counts: dict[str, int]) -> Iterator[Finding]:
    """Transitions from before delays were measured only count the feedback that came too late."""
    if not (ignored := counts.get("too_late", 0)):
        return

    def interval(claim: Claim) -> tuple[float, float]:
        reward = evidence.problem.signals[evidence.problem.rows, claim.estimates.signal]
        # Twice the ignored rows, since the latest decisions' late feedback had not come at all.
        share = 2 * ignored / max(counts.get("used", 0), 1)
        return _whoever_earns(evidence, claim, share * reward)

    if found := stress(evidence, interval):
        yield found.finding(
            _CODE,
            f"{ignored:,} rows of feedback came after feedback.window, and are ignored.",
            "Evaluate the raw logs, which measures the delays of each action. If later feedback "
            f"is worth nothing to you, set gate.accept=[{_CODE}].",
        )


def _by_action(
    evidence: Evidence, claim: Claim, pending: Floats, relative_error: Floats
) -> tuple[float, float]:
    """The lift's interval with the pending amounts added, which are known only by action.

    They may fall on an action's rows alike, or where its rewards have fallen so far.
    """
    policy, baseline = (row_weights(evidence, each) for each in compared(evidence))
    if policy is None or baseline is None:
        return _whoever_earns(evidence, claim, pending)
    action, count = _actions(evidence), len(relative_error)
    size = np.abs(evidence.problem.signals[evidence.problem.rows, claim.estimates.signal])
    mean_size = np.bincount(action, size)[action] / np.bincount(action)[action]
    mean_pending = np.bincount(action, pending)[action] / np.bincount(action)[action]
    relative_size = np.divide(size, mean_size, out=np.ones(len(size)), where=mean_size > 0)
    alike = np.bincount(action, (policy - baseline) * pending, count)
    shifts = [alike.sum(), (policy - baseline) @ (mean_pending * relative_size)]
    variance = float(np.sum((alike * relative_error) ** 2))
    return shifted(evidence, claim, min(shifts), max(shifts), variance)


def _whoever_earns(evidence: Evidence, claim: Claim, pending: Floats) -> tuple[float, float]:
    """The same where it is not known which actions earn them: the policy may get none, or twice."""
    weight = row_weights(evidence, evidence.logged)
    assert weight is not None
    total = float(weight @ np.abs(pending))
    return shifted(evidence, claim, -total, total)


def _actions(evidence: Evidence) -> Ints:
    """[N]: the index of each scored row's action; all 0 if the actions have no names."""
    problem = evidence.problem
    if not problem.named_actions:
        return np.zeros(len(problem.rows), dtype=np.int64)
    actions: Ints = problem.choices.candidates[problem.logged_action[problem.rows]]
    return actions


def _signal(claim: Claim) -> str:
    return REWARD if claim.metric is None else f"metrics.{claim.metric}"
