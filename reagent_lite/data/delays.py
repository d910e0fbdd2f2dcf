"""How long feedback takes to come, allowing for the decisions that are too young to show it.

Only decisions that are at least a day old can show a delay of a day. So the amount that came at
each delay is divided by the decisions that were that old, as in the Nelson-Aalen estimator. Delays
longer than the logs can show are extrapolated by an exponential tail.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from pydantic import BaseModel

from reagent_lite.arrays import Floats

REWARD, ANY_ACTION = "reward", "*"

_OLDEST = 0.1  # a delay that under this share of the decisions can show is left to the tail
_MIN_TAIL_ROWS = 5
_TAIL_STEPS = np.arange(0.125, 8, 0.25)  # in units of the tail's mean
_STORED_SHARES = np.append(np.arange(0.04, 0.97, 0.04), [0.98, 0.99, 0.995])
_LOG_LIKELIHOOD_RATIO = 3.0
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}


class DelayCurve(BaseModel):
    """When the feedback on one action comes, as parts in the order of their delays."""

    seconds: list[float]
    """Each part's mean delay."""
    amount: list[float]
    """What it adds to the mean reward of a decision."""
    share: list[float]
    """Its share of all the feedback, in absolute terms."""
    rows: int
    """The rows of feedback that were measured."""
    relative_error: float
    """The standard error of what is pending, over that amount."""

    def pending(self, age: Floats) -> Floats:
        """The mean amount that is still to come for decisions of these ages, in seconds."""
        return self._after(self.amount, age)

    def pending_share(self, age: Floats) -> Floats:
        return self._after(self.share, age)

    def quantile(self, share: float) -> float:
        """The delay by which this share of the feedback has come."""
        index = np.searchsorted(np.cumsum(self.share), share)
        return self.seconds[min(int(index), len(self.seconds) - 1)]

    def _after(self, parts: list[float], age: Floats) -> Floats:
        remaining = np.append(np.cumsum(parts[::-1])[::-1], 0.0)
        return remaining[np.searchsorted(self.seconds, age, side="right")]


class FeedbackDelays(BaseModel):
    """The delays of the feedback that the timeline joined."""

    as_of: datetime
    """The time at which the decisions' ages were taken."""
    curves: dict[str, dict[str, DelayCurve]]
    """By signal, which is `reward` or `metrics.NAME`, and then by action. Actions that have no
    names, or are too many, share the key `*`. An action without feedback has no curve."""

    @property
    def window(self) -> float:
        """The seconds within which 99% of the feedback on every action has come."""
        curves = (curve for by_action in self.curves.values() for curve in by_action.values())
        return max((curve.quantile(0.99) for curve in curves), default=0.0)

    def describe(self, signal: str = REWARD) -> str:
        """The delays of the slowest and the fastest action, as part of a sentence."""
        ranked = sorted(self.curves[signal].items(), key=lambda pair: -pair[1].quantile(0.9))
        phrases = []
        for action, curve in ranked[:1] + ranked[1:][-1:]:
            half, most = (format_duration(curve.quantile(share)) for share in (0.5, 0.9))
            after = "" if action == ANY_ACTION else f"after {action!r}, "
            phrases.append(f"{after}half comes within {half} and 90% within {most}")
        return "; ".join(phrases)


@dataclass(frozen=True)
class Arrivals:
    """One action's feedback, in bins of rising delay."""

    delay: Floats
    rows: Floats
    amount: Floats
    size: Floats
    """The sum of the absolute amounts."""


@dataclass(frozen=True)
class Cohorts:
    """One action's decisions, in bins of rising age."""

    age: Floats
    decisions: Floats
    feedback_rows: Floats

    def at_least(self, ages: Floats) -> Floats:
        """How many decisions are at least as old as each of these ages."""
        older = np.cumsum(self.decisions[::-1])[::-1] - self.decisions / 2
        found: Floats = np.interp(ages, self.age, older, left=self.decisions.sum())
        return found

    def quantile(self, share: float) -> float:
        return _quantile(self.age, self.decisions, share)


def fit_delay_curve(arrivals: Arrivals, cohorts: Cohorts) -> DelayCurve:
    """Estimate when an action's feedback comes. There must be some."""
    total, reach = cohorts.decisions.sum(), cohorts.quantile(1 - _OLDEST)
    exposed = cohorts.at_least(arrivals.delay).clip(_OLDEST * total)
    delay, amount, size = arrivals.delay, arrivals.amount / exposed, arrivals.size / exposed
    if _is_complete(arrivals.delay, arrivals.rows / exposed, cohorts):
        # The delays then only tell when the feedback was uploaded, which was for all at once.
        delay = np.minimum(delay, cohorts.age[0] / 2)
        amount, size = arrivals.amount / total, arrivals.size / total
    elif tail := _tail(arrivals, cohorts, reach):
        shown = delay <= reach
        delay = np.append(delay[shown], tail.delay)
        amount, size = np.append(amount[shown], tail.amount), np.append(size[shown], tail.size)
        matters = size > 1e-6 * size.sum()
        delay, amount, size = delay[matters], amount[matters], size[matters]

    pending = size * (1 - cohorts.at_least(delay) / total)
    share_of_pending = pending / (pending.sum() or 1.0)
    # The measured delays count as Poisson events, and the tail may be off by half.
    sampling = np.interp(delay, arrivals.delay, 1 / arrivals.rows) @ share_of_pending**2
    extrapolation = share_of_pending[delay > reach].sum() / 2

    part = np.searchsorted(_STORED_SHARES, (np.cumsum(size) - size / 2) / size.sum())
    part = np.unique(part, return_inverse=True)[1]
    return DelayCurve(
        seconds=_rounded(np.bincount(part, size * delay) / np.bincount(part, size)),
        amount=_rounded(np.bincount(part, amount)),
        share=_rounded(np.bincount(part, size) / size.sum()),
        rows=int(arrivals.rows.sum()),
        relative_error=round(math.sqrt(sampling + extrapolation**2), 3),
    )


def format_duration(seconds: float) -> str:
    """As a setting takes it, such as `7.5d`, rounded up to two digits."""
    unit = next((name for name, size in _UNITS.items() if seconds >= size), "ms")
    count = max(seconds / _UNITS[unit], 1.0)
    if count >= 10:
        return f"{math.ceil(count)}{unit}"
    return f"{math.ceil(round(count * 10, 6)) / 10:g}{unit}"


def _is_complete(delay: Floats, rate: Floats, cohorts: Cohorts) -> bool:
    """Whether the younger decisions have their full share of the feedback, despite the delays."""
    arrived = np.append(0.0, np.cumsum(rate))[np.searchsorted(delay, cohorts.age, side="right")]
    expected = cohorts.decisions * (arrived + 0.01 * rate.sum())
    young = cohorts.age <= cohorts.quantile(0.5)
    if young.all():
        return False

    def log_likelihood(rows: Floats) -> float:
        shares = np.array([rows[young].sum(), rows[~young].sum()]) / rows.sum()
        found = cohorts.feedback_rows
        return float(np.log(shares) @ [found[young].sum(), found[~young].sum()])

    return log_likelihood(cohorts.decisions) - log_likelihood(expected) > _LOG_LIKELIHOOD_RATIO


def _tail(arrivals: Arrivals, cohorts: Cohorts, reach: float) -> Arrivals | None:
    """The feedback per decision with delays beyond `reach`, by maximum likelihood.

    The fit leaves out the early feedback, so that quick clicks do not hide slow purchases.
    """
    late = arrivals.delay >= arrivals.delay[-1] / 4
    start = _quantile(arrivals.delay[late], arrivals.rows[late], 0.25)
    used = arrivals.delay >= start
    rows = arrivals.rows[used]
    # Feedback that shows no sign of slowing gets the longest mean, which is the logs' own span.
    means = np.geomspace(1e-3, 1, 70) * cohorts.age[-1]
    if start >= reach:
        # It has only begun to come, on the oldest decisions, so nothing says when it will slow.
        is_most = rows.sum() > arrivals.rows.sum() / 2
        if reach == cohorts.age[-1] or not (is_most or rows.sum() >= _MIN_TAIL_ROWS):
            return None
        start, means = min(start, cohorts.age[-2]), means[-1:]
    elif rows.sum() < _MIN_TAIL_ROWS:
        return None
    watched = (cohorts.age - start).clip(0)
    exposure = -np.expm1(-watched / means[:, None]) @ cohorts.decisions
    waited = rows @ (arrivals.delay[used] - start)
    best = np.argmax(-waited / means - rows.sum() * np.log(means * exposure))
    steps = np.exp(-_TAIL_STEPS)
    share = steps / steps.sum() * np.exp(-(reach - start) / means[best]) / exposure[best]
    return Arrivals(
        delay=reach + means[best] * _TAIL_STEPS,
        rows=share * rows.sum(),
        amount=share * arrivals.amount[used].sum(),
        size=share * arrivals.size[used].sum(),
    )


def _quantile(rising: Floats, counts: Floats, share: float) -> float:
    return float(rising[np.searchsorted(np.cumsum(counts), share * counts.sum())])


def _rounded(values: Iterable[float]) -> list[float]:
    """To four digits, so that the manifest is short and both engines write the same."""
    return [float(f"{value:.4g}") for value in values]
