"""Rewards that no cutoff makes complete, and whether a verdict can stand without them."""

from collections.abc import Iterator

import numpy as np

from reagent_lite.cpe.report import Reason
from reagent_lite.data.delays import format_duration
from reagent_lite.monitoring.analysis import Analysis, Measurement
from reagent_lite.monitoring.maturity import UPLOAD_SECONDS, expects_all_feedback


def pending_rewards(analysis: Analysis, episode_steps: float | None) -> Iterator[Reason]:
    """Remarks, and reasons against `ship`, where rewards are still coming for the oldest units.

    `episode_steps` is the usual length of a finished episode in the training logs, if known.
    """
    yield from _late_feedback(analysis)
    yield from _unfinished_episodes(analysis, episode_steps)


def late_part_agrees(analysis: Analysis, measurement: Measurement) -> bool:
    """Where amounts are still coming, whether those that came last bear out the lift so far."""
    return _feedback_agrees(analysis, measurement) and _episodes_agree(analysis, measurement)


def _feedback_agrees(analysis: Analysis, measurement: Measurement) -> bool:
    """Whether the feedback that took over half of the test's length favors the same arm as all."""
    traffic = analysis.traffic
    if not analysis.maturity.feedback.is_open_ended:
        return True
    is_late = traffic.feedback_time - traffic.time > (traffic.now - traffic.randomized_span[0]) / 2
    return analysis.part_of(measurement, is_late).lift.value * measurement.contrast.lift.value > 0


def _episodes_agree(analysis: Analysis, measurement: Measurement) -> bool:
    """The same, of the steps that came over half of the test's length into their episode."""
    traffic, cutoff = analysis.traffic, analysis.maturity.episodes
    if not cutoff.is_open_ended:
        return True
    start, end = traffic.randomized_span
    began = traffic.time[traffic.first_rows].clip(start)[traffic.episode]
    late = analysis.part_of(measurement, traffic.time - began > (end - start) / 2)
    lift = measurement.contrast.lift.value
    if cutoff.running_arm:
        # The other arm's sum is complete, so only a lead that is still growing will last.
        lead = lift if cutoff.running_arm == "candidate" else -lift
        growth: float = getattr(late, cutoff.running_arm).value
        return lead * growth > 0
    if late.lift.value * lift > 0:
        return True
    # Where the arms differ only in an episode's first steps, the late part's sign is a coin toss.
    margin = (late.lift.high - late.lift.low) / 2
    return abs(late.lift.value) < margin / 2 and margin < abs(lift) / 2


def _late_feedback(analysis: Analysis) -> Iterator[Reason]:
    assert analysis.reward is not None
    length = analysis.traffic.now - analysis.traffic.time[0]
    if analysis.maturity.feedback.is_open_ended:
        yield Reason(
            code="late_feedback",
            text=f"Feedback is still coming for the oldest decisions, after "
            f"{format_duration(length)}. So the lift is only of what has come, which favors an arm "
            "with faster feedback. Wait, or set feedback.window to the longest delay that counts.",
            blocks=length > UPLOAD_SECONDS or not _feedback_agrees(analysis, analysis.reward),
        )


def missing_feedback(analysis: Analysis, bar: float) -> Iterator[Reason]:
    """Feedback that is due for every decision, and that one arm lacks more often.

    It blocks a verdict that would change if those decisions had earned the mean reward.
    """
    traffic, trials, design = analysis.traffic, analysis.trials, analysis.design
    counted = analysis.maturity.counted
    is_missing = counted & np.isnan(traffic.feedback_time)
    if not is_missing.any() or not expects_all_feedback(traffic, analysis.signals):
        return
    answered = counted & ~is_missing
    excess = design.contrast(trials.totals(is_missing - is_missing.sum() / counted.sum() * counted))
    if excess.lift.low <= 0 <= excess.lift.high or not answered.any():
        return
    filled = analysis.measure(np.where(is_missing, traffic.reward[answered].mean(), traffic.reward))
    assert filled is not None and analysis.reward is not None
    lifts = analysis.reward.contrast.lift, filled.contrast.lift
    verdicts = {(lift.low > bar, lift.high < min(bar, 0)) for lift in lifts}
    control, candidate = (
        is_missing[arm].sum() / counted[arm].sum()
        for arm in (~traffic.is_candidate, traffic.is_candidate)
    )
    yield Reason(
        code="missing_feedback",
        text=f"{control:.0%} of the control's decisions and {candidate:.0%} of the candidate's "
        "have no feedback, though the client seems to report on every one. They count as "
        "feedback.default_reward; at the mean reward, the lift would be "
        f"{filled.contrast.lift.value:.3g}. Send what is missing. If no feedback does mean no "
        "reward, set feedback.window to say after how long.",
        blocks=analysis.window is None and len(verdicts) > 1,
    )


def _unfinished_episodes(analysis: Analysis, episode_steps: float | None) -> Iterator[Reason]:
    traffic, cutoff = analysis.traffic, analysis.maturity.episodes
    assert analysis.reward is not None
    is_open = ~traffic.ends_episode[traffic.last_rows]
    steps = np.bincount(traffic.episode)
    are_short = bool(episode_steps and is_open.mean() > 0.5 and steps.max() < episode_steps)
    if not (cutoff.is_open_ended or are_short):
        return
    agrees = _episodes_agree(analysis, analysis.reward)
    text = f"{is_open.mean():.0%} of the episodes have not ended, so the lift is of their start."
    if are_short:
        text += f" None has yet had the {episode_steps:g} steps of one in the training logs."
    if cutoff.running_arm:
        text += f" They are mostly the {cutoff.running_arm}'s"
        text += "." if agrees else ", whose later rewards may yet turn the result."
    elif not agrees:
        text += " Their latest rewards do not favor the same arm as their first."
    yield Reason(
        code="unfinished_episodes",
        text=f"{text} Wait for them, or say when one is over: with `terminal` in its feedback, "
        "episodes.idle_timeout or episodes.max_steps.",
        blocks=cutoff.is_open_ended and (are_short or not agrees),
    )
