"""Which decisions are old enough to be counted: late feedback, and unfinished episodes.

Counting only what has been answered, or has finished, would select on the outcome and favor the
faster arm. So both arms are cut at the same moment, by when a decision was made or an episode
began, and that moment is early enough for the slower arm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.data.delays import Arrivals, Cohorts, DelayCurve, fit_delay_curve
from reagent_lite.monitoring.traffic import Traffic, sum_of_each
from reagent_lite.serving.deployment import ArmName

UPLOAD_SECONDS = 300.0
"""Delays below this may be those of a client that sends a batch of feedback, not of the outcome."""

_COMPLETE = 0.99  # the share of the reward that is waited for
_BINS_PER_DOUBLING = 16
_MIN_OLDEST = 20
_FEW_OPEN, _MOSTLY_OPEN = 0.1, 0.5  # shares of an arm's oldest items
_NEGLIGIBLE_EVENTS = 2.0


@dataclass(frozen=True)
class Waits:
    """The seconds after which the reward of a decision, and of an episode, is complete."""

    feedback: float = 0.0
    episode: float = 0.0


@dataclass(frozen=True)
class Cutoff:
    time: float = math.inf
    """What began after this is too young."""
    is_open_ended: bool = False
    """Rewards still come for the oldest, so the log cannot show how long to wait."""
    running_arm: ArmName | None = None
    """The arm whose counted episodes mostly go on, if the other's have all but ended."""


@dataclass(frozen=True)
class Maturity:
    counted: Bools
    """[N]"""
    feedback: Cutoff = field(default_factory=Cutoff)
    episodes: Cutoff = field(default_factory=Cutoff)


@dataclass(frozen=True)
class _Accrual:
    """Decisions or episodes, here called items, and when their rewards came."""

    now: float
    start: Floats
    is_candidate: Bools
    is_closed: Bools
    """Nothing more will come for the item."""
    item: Ints
    """[events]: the item that each amount belongs to."""
    lag: Floats
    """[events]: the seconds from the item's start."""
    signals: Sequence[Floats]
    """[events] each: the amounts of the reward, and of each metric that has a limit."""


def find_mature(
    traffic: Traffic, signals: Sequence[Floats], window: float | None, earlier: Waits
) -> Maturity:
    """`window` is `feedback.window`, and `earlier` is what the log shows from before the test."""
    if window is not None:
        feedback = Cutoff(traffic.now - window)
    else:
        decisions = _decisions(traffic, signals)
        by_flags = _cutoff_by_flags(decisions) if _may_report_all(traffic, signals) else None
        feedback = _cutoff(decisions, earlier.feedback, by_flags, waits=not _is_upload(decisions))
    # Episodes can be followed only for as long as there are two arms.
    accrual = _episodes(traffic, signals, min(feedback.time, traffic.randomized_span[1]))
    by_flags = _cutoff_by_flags(accrual, may_run_on=True)
    if by_flags and by_flags.running_arm:
        episodes = by_flags
    else:
        episodes = _cutoff(accrual, earlier.episode, by_flags)
    counted = (traffic.time <= feedback.time) & (accrual.start <= episodes.time)[traffic.episode]
    return Maturity(counted, feedback, episodes)


def expects_all_feedback(traffic: Traffic, signals: Sequence[Floats]) -> bool:
    """Whether the client seems to report on every decision, and not only on what happened."""
    answered = np.isfinite(traffic.feedback_time)
    arms = (~answered[arm] for arm in (traffic.is_candidate, ~traffic.is_candidate))
    is_complete = any(len(arm) >= _MIN_OLDEST and _abandoned(arm) <= _FEW_OPEN for arm in arms)
    return is_complete and _may_report_all(traffic, signals)


def measure_waits(traffic: Traffic, signals: Sequence[Floats]) -> Waits:
    """The waits that these decisions show, for a test that is too young to show them itself."""
    waits = []
    for accrual in (_decisions(traffic, signals), _episodes(traffic, signals, traffic.now)):
        curves = _curves(accrual)
        wait = max((curve.quantile(_COMPLETE) for curve in curves), default=0.0)
        waits.append(wait if UPLOAD_SECONDS < wait <= _longest_wait(accrual) else 0.0)
    return Waits(*waits)


def _may_report_all(traffic: Traffic, signals: Sequence[Floats]) -> bool:
    """False if all feedback is of one amount other than 0, as where only clicks are reported."""
    answered = np.isfinite(traffic.feedback_time)
    if not answered.any():
        return False
    reports_zeros = np.any(answered & ~np.any(signals, axis=0))
    return bool(reports_zeros or np.ptp(traffic.reward[answered]) > 0)


def _decisions(traffic: Traffic, signals: Sequence[Floats]) -> _Accrual:
    answered = np.isfinite(traffic.feedback_time)
    return _Accrual(
        now=traffic.now,
        start=traffic.time,
        is_candidate=traffic.is_candidate,
        is_closed=answered & (not traffic.feedback_repeats),
        item=np.flatnonzero(answered),
        lag=(traffic.feedback_time - traffic.time)[answered],
        signals=[signal[answered] for signal in signals],
    )


def _episodes(traffic: Traffic, signals: Sequence[Floats], now: float) -> _Accrual:
    first, last, seen = traffic.first_rows, traffic.last_rows, traffic.time <= now
    return _Accrual(
        now=now,
        start=traffic.time[first],
        is_candidate=traffic.is_candidate[first],
        is_closed=(traffic.ends_episode[last] | _has_full_length(traffic)) & seen[last],
        item=traffic.episode[seen],
        lag=(traffic.time - traffic.time[first][traffic.episode])[seen],
        signals=[signal[seen] for signal in signals],
    )


def _has_full_length(traffic: Traffic) -> Bools:
    """[episodes]: those that have reached a length at which episodes are seen to stop unmarked.

    That is the greatest length, if many have it and have since missed two steps while others acted.
    """
    steps = np.bincount(traffic.episode)
    is_longest = (steps == steps.max()) & (steps > 1)
    first, last = (traffic.time[row[is_longest]] for row in (traffic.first_rows, traffic.last_rows))
    has_stopped = traffic.time[-1] - last > 2 * (last - first) / (steps[is_longest] - 1)
    return np.asarray(is_longest & (has_stopped.sum() >= _MIN_OLDEST))


def _cutoff(
    accrual: _Accrual, earlier_wait: float, by_flags: Cutoff | None, *, waits: bool = True
) -> Cutoff:
    is_open = ~accrual.is_closed & (accrual.start <= accrual.now)
    if not is_open.any():
        return Cutoff()
    curves = _curves(accrual)
    wait = max((curve.quantile(_COMPLETE) for curve in curves), default=0.0)
    is_unknown = wait > _longest_wait(accrual)
    if is_unknown or not waits or _pending_events(accrual, curves, is_open) < _NEGLIGIBLE_EVENTS:
        wait = 0.0
    # Up to the first young item that is open, nothing is missing.
    young = accrual.start[is_open & (accrual.start > accrual.now - max(wait, earlier_wait))]
    by_age = np.nextafter(young.min(), -math.inf) if len(young) else math.inf
    if by_flags is not None:
        return Cutoff(min(by_age, by_flags.time))
    return Cutoff(by_age, is_open_ended=is_unknown and not earlier_wait)


def _is_upload(feedback: _Accrual) -> bool:
    """Whether the delays are brief, and alike in both arms.

    Waiting for such feedback removes no bias, and may leave out a whole batch of decisions.
    """
    treated = feedback.is_candidate[feedback.item]
    if treated.all() or not treated.any() or np.quantile(feedback.lag, _COMPLETE) > UPLOAD_SECONDS:
        return False
    faster, slower = sorted(feedback.lag[arm].mean() for arm in (treated, ~treated))
    return bool(slower < 1.5 * faster)


def _longest_wait(accrual: _Accrual) -> float:
    """A longer wait than this cannot be told from one that has no end."""
    return float(accrual.now - accrual.start.min()) / 2


def _cutoff_by_flags(accrual: _Accrual, *, may_run_on: bool = False) -> Cutoff | None:
    """When open items begin to pile up. None unless nearly all of an arm's oldest are closed.

    An arm with most of its oldest open is the slower one, so that nothing is old enough. But with
    `may_run_on` it is not waited for: one policy's episodes may outlast the other's without end.
    """
    arms: dict[ArmName, tuple[Floats, Bools, float]] = {}
    names: tuple[ArmName, ArmName] = "control", "candidate"
    for name in names:
        in_arm = accrual.is_candidate == (name == "candidate")
        items = np.flatnonzero(in_arm & (accrual.start <= accrual.now))
        items = items[np.argsort(accrual.start[items], kind="stable")]
        if len(items) >= _MIN_OLDEST:
            is_open = ~accrual.is_closed[items]
            arms[name] = accrual.start[items], is_open, _abandoned(is_open)
    if not any(abandoned <= _FEW_OPEN for _, _, abandoned in arms.values()):
        return None
    cutoff, running_arm = math.inf, None
    for name, (start, is_open, abandoned) in arms.items():
        if may_run_on and abandoned >= _MOSTLY_OPEN:
            running_arm = name
            continue
        usual = 0.02 + (1.5 * abandoned if abandoned < _MOSTLY_OPEN else 0.0)  # open for good
        excess = np.append(0.0, np.cumsum(is_open - usual))
        change = int(excess.argmin())
        if excess[-1] - excess[change] > _NEGLIGIBLE_EVENTS:
            cutoff = min(cutoff, np.nextafter(start[change], -math.inf))
    return Cutoff(cutoff, is_open_ended=running_arm is not None, running_arm=running_arm)


def _abandoned(is_open: Bools) -> float:
    """The share of the oldest items that are open. One is added, as a few may by luck show none."""
    oldest = is_open[: max(len(is_open) // 5, _MIN_OLDEST)]
    return float(oldest.sum() + 1) / (len(oldest) + 1)


def _curves(accrual: _Accrual) -> list[DelayCurve]:
    """When the amounts come, for each arm and signal that has any."""
    curves = []
    for arm in (accrual.is_candidate, ~accrual.is_candidate):
        begun = arm & (accrual.start <= accrual.now)
        age, age_bin = _bins(accrual.now - accrual.start[begun])
        for signal in accrual.signals:
            came = arm[accrual.item] & (signal != 0)
            if not came.any():
                continue
            lag, lag_bin = _bins(accrual.lag[came])
            rows, amounts = np.bincount(lag_bin).astype(np.float64), signal[came]
            sums = sum_of_each(lag_bin, amounts), sum_of_each(lag_bin, np.abs(amounts))
            events = np.bincount(accrual.item[came], minlength=len(arm))[begun]
            items = np.bincount(age_bin).astype(np.float64)
            cohorts = Cohorts(age, items, sum_of_each(age_bin, events))
            curves.append(fit_delay_curve(Arrivals(lag, rows, *sums), cohorts))
    return curves


def _bins(seconds: Floats) -> tuple[Floats, Ints]:
    """The mean of each bin on a log scale, and each value's bin."""
    seconds = seconds.clip(1e-3)  # the clocks of workers differ
    bins = np.unique(np.floor(np.log2(seconds) * _BINS_PER_DOUBLING), return_inverse=True)[1]
    return np.bincount(bins, seconds) / np.bincount(bins), bins


def _pending_events(accrual: _Accrual, curves: list[DelayCurve], is_open: Bools) -> float:
    """About how many rewards are still to come for the open items."""
    age = accrual.now - accrual.start[is_open]
    return sum(curve.rows * curve.pending_share(age).sum() for curve in curves) / len(is_open)
