"""The lift over time, and whether the recent logs bear the verdict out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe import intervals, subgroups
from reagent_lite.cpe.clock import Clock
from reagent_lite.cpe.evidence import Claim, Evidence, blocking
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.report import Interval, OverTime, Period, Reason

_PERIODS = 6
_WINDOWS = (1, 1 / 2, 1 / 4)  # of `gate.recent_share`, for a change that came only lately


@dataclass(frozen=True)
class _Series:
    """A lift as the weighted mean of items that each have a time: episodes, or decisions."""

    by: Literal["episode_start", "decision"]
    lift: Estimate
    age_adjusted: Estimate
    """The same, without what differs between the early and the late steps of all episodes."""
    time: Floats
    weight: Floats
    unit: Ints
    step: Ints | None = None
    """Each decision's step in its episode."""
    min_per_step: int = 0
    """The fewest decisions from which a step's usual lift is known."""

    def latest(self, share: float) -> Bools:
        """About this share of the weight. Items of one time stay together."""
        times, cumulative = self._cumulative_weight()
        return self.time > float(times[np.abs(cumulative - (1 - share)).argmin()])

    def periods(self, count: int) -> list[Bools]:
        """Up to `count` periods of about equal weight."""
        later = [np.isfinite(self.time), *(self.latest(n / count) for n in range(count)[::-1])]
        periods = [first & ~second for first, second in pairwise(later)]
        return [members for members in periods if members.any()]

    def units(self, members: Bools) -> int:
        return int(np.count_nonzero(np.bincount(self.unit[members])))

    def interval(self, members: Bools, comparisons: int = 1) -> Interval:
        lift, unit = subgroups.within(self.lift, members, self.weight, self.unit)
        if self.step is not None and not members.all():
            of_age = self._effect_of_age(members, self.step)
            variance = intervals.standard_error(of_age, self.unit) ** 2
            lift = intervals.widened(replace(lift, value=lift.value - of_age.value), variance)
        return intervals.interval(lift, unit, (-np.inf, np.inf), comparisons)

    def change(self, recent: Bools, earlier: Bools) -> Estimate:
        """The recent lift less the earlier one. A unit may have a part in both."""
        parts = []
        for members in (recent, earlier):
            lift, _ = subgroups.within(self.age_adjusted, members, self.weight, self.unit)
            influence = np.zeros(len(members))
            influence[members] = lift.influence
            parts.append(replace(lift, influence=influence))
        return parts[0] - parts[1]

    def _effect_of_age(self, members: Bools, step: Ints) -> Estimate:
        """How far a period's lift is from the mean just because of the steps that it holds.

        Logs of whole episodes begin with early steps alone, and end with late ones. What a step
        adds is measured in the other periods, and is taken as 0 if they have too few such steps.
        """
        inside, outside = self.weight * members, self.weight * ~members
        is_known = np.bincount(step, ~members) >= self.min_per_step
        share = np.bincount(step, inside) * is_known / inside.sum()
        # The other periods' decisions, reweighted to this period's steps, less the same unweighted.
        matched = outside * (share / np.bincount(step, outside).clip(1e-300))[step]
        contrast = matched - share.sum() * outside / outside.sum()
        scores = subgroups.episode_scores(self.lift, self.weight)
        influence = contrast * (scores - np.average(scores, weights=outside))
        influence *= outside.sum() / self.weight.sum()
        return Estimate(float(influence.sum()), influence)

    def _cumulative_weight(self) -> tuple[Floats, Floats]:
        known = np.isfinite(self.time)
        times, index = np.unique(self.time[known], return_inverse=True)
        cumulative = np.cumsum(np.bincount(index, self.weight[known]))
        return times, cumulative / cumulative[-1]


def lift_over_time(evidence: Evidence) -> list[OverTime]:
    """The reward's lift by period: by when episodes began, and by when decisions were made."""
    found, clock, gate = [], evidence.clock, evidence.gate
    for series in _series(evidence, evidence.claims[0]) if evidence.claims else ():
        assert clock is not None
        count = min(_PERIODS, series.units(np.isfinite(series.time)) // gate.min_units)
        periods = [each for each in series.periods(count) if series.units(each) > 1]
        recent = series.latest(gate.recent_share)
        if count > 1 and len(periods) > 1:
            found.append(
                OverTime(
                    by=series.by,
                    column=clock.column,
                    periods=[_period(series, members, clock) for members in periods],
                    recent=_period(series, recent, clock) if series.units(recent) > 1 else None,
                )
            )
    return found


def recent_lift(evidence: Evidence) -> Iterator[Reason]:
    """A verdict is about the future, so the latest logs must not contradict it."""
    for claim in evidence.shown_claims or evidence.claims[:1]:
        for series in _series(evidence, claim):
            if (recent := _contradicting_window(evidence, claim, series)) is not None:
                yield blocking("lift_changed", _describe(evidence, claim, series, recent))
                break


def _contradicting_window(evidence: Evidence, claim: Claim, series: _Series) -> Bools | None:
    assert evidence.clock is not None
    for fraction in _WINDOWS:
        recent = series.latest(fraction * evidence.gate.recent_share)
        earlier = np.isfinite(series.time) & ~recent
        if min(series.units(recent), series.units(earlier)) < evidence.gate.min_units:
            return None
        lift = series.interval(recent)
        # An order may be that of customer groups, so there a lift that only fades is let pass.
        if fraction == 1 and (evidence.clock.is_time or claim.margin(lift.value) < 0):
            change = series.change(recent, earlier)
            if evidence.is_overturned(claim, lift, change, series.unit):
                return recent
        # Where all episodes begin together, age and time cannot be told apart, and the test above
        # finds nothing. A lift of the opposite sign is reason enough.
        if claim.metric is None and claim.side * claim.lift.value > 0:
            lift = series.interval(recent, comparisons=len(_WINDOWS))
            ends = lift.low, lift.high
            if all(claim.side * end < 0 and claim.margin(end) < 0 for end in ends):
                return recent
    return None


def _describe(evidence: Evidence, claim: Claim, series: _Series, recent: Bools) -> str:
    clock = evidence.clock
    assert clock is not None
    period = _period(series, recent, clock)
    lift, before = period.lift, series.interval(np.isfinite(series.time) & ~recent)
    items = "decisions" if series.by == "decision" else "episodes"
    if isinstance(period.start, datetime):
        when = f"from {period.start:%Y-%m-%d %H:%M} UTC on"
        otherwise = "If the change is known to pass, as a season does, set gate.recent_share=0."
    else:
        when = f"in the last {period.share:.0%} of the logs"
        otherwise = (
            f"The logs have no times, so they were taken in the order of {clock.column} (with "
            "one_step, of the rows). If that is not the order of time, set columns.timestamp, or "
            "else gate.recent_share=0."
        )
    return (
        f"The lift of {claim.subject} has changed over time: for the {items} {when} it is "
        f"{lift.value:.3g} ({lift.low:.3g} to {lift.high:.3g}), and before that "
        f"{before.value:.3g}. The average over all the logs does not say what comes next. Train "
        f"and evaluate on the logs since the change. {otherwise}"
    )


def _period(series: _Series, members: Bools, clock: Clock) -> Period:
    start, end = (
        datetime.fromtimestamp(time, UTC) if clock.is_time else float(time)
        for time in (series.time[members].min(), series.time[members].max())
    )
    share = series.weight[members].sum() / series.weight.sum()
    lift = series.interval(members)
    return Period(start=start, end=end, share=share, units=series.units(members), lift=lift)


def _series(evidence: Evidence, claim: Claim) -> Iterator[_Series]:
    clock = evidence.clock
    if clock is None or not np.isfinite(clock.episode_start).any():
        return
    weight, unit = evidence.sample_weight, evidence.unit
    by_start = _Series("episode_start", claim.lift, claim.lift, clock.episode_start, weight, unit)
    if not clock.is_time and _is_sorted_by_outcome(evidence, clock):
        return
    yield by_start
    if by_decision := _by_decision(evidence, claim, clock):
        yield by_decision


def _by_decision(evidence: Evidence, claim: Claim, clock: Clock) -> _Series | None:
    """Long episodes overlap in time, so a change shows in their late decisions, not their starts.

    By the performance difference lemma (Kakade and Langford 2002), the lift is the discounted sum,
    over the logged decisions, of V(s) - Q(s, a) under the policy's own values. Each term here is
    doubly robust. They give how the lift varies, and the headline gives its level.
    """
    layout, time = evidence.problem.trajectories, clock.row_time[evidence.problem.rows]
    weight = layout.row_weight * layout.cumulative_discount
    kept = (weight > 0) & np.isfinite(time)
    if not (time != time[layout.first][layout.episode])[kept].any():
        return None
    gain = np.zeros(len(time))
    for sign, support in zip((1, -1), evidence.supports, strict=False):
        sample = support.fitted.sample(claim.estimates.signal)
        if sample.values is None or sample.weights is None:
            return None
        correction = (sample.weights.step_ratio - 1) * sample.residual
        gain += sign * (sample.values.v - sample.values.q + correction)
    # To the scale of a return: as if every decision of an episode, logged or not, were like this.
    gain *= weight.sum() / len(layout) / max(1 - evidence.bootstrapped_share, 0.01)
    gain, weight, step = gain[kept], weight[kept], layout.step[kept]
    unit = layout.unit[layout.episode][kept]

    step_mean = np.bincount(step, weight * gain)[step] / np.bincount(step, weight)[step]
    lift = intervals.mean(gain, weight)
    headline_error = intervals.standard_error(claim.lift, evidence.unit)
    excess = max(headline_error**2 - intervals.standard_error(lift, unit) ** 2, 0.0)
    # The terms miss effects that the state does not show. The headline has those, but does not say
    # in which period they lie, so each period's interval must reach its own terms' mean.
    unplaced = (claim.lift.value - lift.value) / 2
    lift = replace(lift, value=claim.lift.value, shared_error=(excess + unplaced**2) ** 0.5)
    age_adjusted = intervals.mean(gain - step_mean, weight)
    least = evidence.gate.min_units
    return _Series("decision", lift, age_adjusted, time[kept], weight, unit, step, least)


def _is_sorted_by_outcome(evidence: Evidence, clock: Clock) -> bool:
    """Whether the logs are in the order of their rewards or actions, which is not that of time."""
    problem, layout = evidence.problem, evidence.problem.trajectories
    start = clock.row_time[problem.rows[layout.first]]
    late = start > np.nanmedian(start)
    if not late.any():
        return False
    returns = layout.returns(problem.signals[problem.rows, 0])
    if returns[late].min() >= returns[~late].max() or returns[late].max() <= returns[~late].min():
        return True
    weights = evidence.supports[0].fitted.weights
    if weights is None:
        return False
    ratio = intervals.mean(weights.step_ratio[layout.first][late], layout.sample_weight[late])
    return intervals.excludes(ratio, layout.unit[late], 1.0, evidence.gate.mean_ratio_tolerance)
