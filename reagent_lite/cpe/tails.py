"""Rewards and metrics so uneven that a few episodes, logged or not, could decide the verdict."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import boxcox, gammaincinv

from reagent_lite.arrays import Floats
from reagent_lite.cpe import intervals
from reagent_lite.cpe.evidence import Claim, Evidence, blocking
from reagent_lite.cpe.report import Reason
from reagent_lite.cpe.subgroups import episode_scores
from reagent_lite.settings.evaluation import Gate

_FEWEST_IN_A_TAIL = 5


def outliers(evidence: Evidence) -> Iterator[Reason]:
    """A stray value, such as a timestamp sent as a reward, blocks a verdict that it could sway."""
    for signal, metric in enumerate([None, *evidence.problem.episodes.metrics]):
        values = evidence.problem.signal_values(signal)
        stray = _stray_values(values, evidence.gate)
        if len(stray) == 0:
            continue
        rest = values[np.abs(values) < np.abs(stray).min()]
        rows = "one row" if len(stray) == 1 else f"{len(stray):,} rows"
        subject = "the reward" if metric is None else f"the metric {metric!r}"
        text = (
            f"In {rows} {subject} is far outside the rest: {stray[0]:.4g}, where the others lie "
            f"between {rest.min():.4g} and {rest.max():.4g}. That distorts its estimates. If it is "
            "a mistake, correct it in the logs"
        )
        if metric is None:
            limits = [f"reward.high={rest.max():.6g}"] if stray.max() > 0 else []
            limits += [f"reward.low={rest.min():.6g}"] if stray.min() < 0 else []
            text += f", or set {' and '.join(limits)}"
        text += ". If it is real, gather logs with many more like it."
        is_harmless = all(
            _holds_without_largest(evidence, claim, len(stray))
            for claim in evidence.claims
            if claim.metric == metric
        )
        yield blocking("outlier", text, unless=is_harmless)


def heavy_tails(evidence: Evidence) -> Iterator[Reason]:
    """Most samples from a heavy tail lack its largest values, and understate its mean.

    The interval cannot show that, since it is narrowest in just those samples.
    """
    shown = evidence.shown_claims
    for claim in shown or evidence.claims[:1]:
        shift = _unseen_harm(evidence, claim)
        worst = min(evidence.bounds(claim.lift), key=claim.margin) - claim.side * shift
        if shown and claim.holds_for(worst):
            continue
        if not shown and shift <= intervals.standard_error(claim.lift, evidence.unit):
            continue
        yield blocking(
            "heavy_tail",
            f"The returns of {claim.subject} are heavy-tailed: a few large ones make up much of "
            "the mean, and logs of this size tend to lack the largest. If the tail goes on as it "
            f"begins, the lift could be {worst:.3g}. To tell, {evidence.gather_more(4)}. Capping "
            "the values would narrow the interval, but answers a different question: it ignores "
            "what the largest are worth.",
            unless=not shown,
        )


def _stray_values(values: Floats, gate: Gate) -> Floats:
    """The values above a gap in size that even a heavy tail does not leave, the largest first.

    Many large values are a kind of event, as purchases are among small costs, unless the gap is
    the square of `gate.outlier_ratio`. Zeros have no size to compare with.
    """
    sizes = np.sort(np.abs(values[values != 0]))[::-1]
    gap, above = sizes[:-1] / sizes[1:], np.arange(1, len(sizes))
    is_stray = (gap >= gate.outlier_ratio) & (above < gate.min_events)
    is_stray |= gap >= gate.outlier_ratio**2
    is_stray &= above * gate.min_events <= len(sizes) - above  # strays are the exception
    if not is_stray.any():
        return np.empty(0)
    stray: Floats = values[np.abs(values) >= sizes[np.flatnonzero(is_stray)[-1]]]
    return stray[np.argsort(-np.abs(stray))]


def _holds_without_largest(evidence: Evidence, claim: Claim, count: int) -> bool:
    """Whether the claim is shown, and also without the largest returns if those are only a few."""
    lifts, size = [claim.lift], np.abs(claim.estimates.logged.influence)
    if count < min(evidence.gate.min_events, len(size)):
        lifts.append(intervals.without(claim.lift, size >= np.sort(size)[-count]))
    return all(claim.holds_for(*evidence.bounds(lift)) for lift in lifts)


def _unseen_harm(evidence: Evidence, claim: Claim) -> float:
    """By how much the returns that the logs lack may move the lift against the claim.

    A large return raises the lift if the policy favors its actions, and lowers it otherwise. The
    two groups have a tail each. The one that harms the claim is taken to be one standard error
    heavier than it looks, and the other as it looks.
    """
    returns = episode_scores(claim.estimates.logged, evidence.sample_weight)
    effect, harm = claim.side * claim.lift.influence, 0.0
    for signed in (returns, -returns):  # large gains, then large losses
        size = signed - np.median(signed)
        is_large = size > max(size.mean(), 0.0)
        for group, caution in ((is_large & (effect < 0), 1.0), (is_large & (effect > 0), 0.0)):
            order = np.argsort(-size[group])
            count, unseen = _unseen_mass(size[group][order], caution, evidence.gate)
            if unseen:
                tail = order[:count]
                harm -= unseen * float(effect[group][tail].sum() / size[group][tail].sum())
    return max(harm, 0.0)


def _unseen_mass(descending: Floats, caution: float, gate: Gate) -> tuple[int, float]:
    """How many values are the tail, and by how much their sum falls short of a Pareto tail's."""
    count, index = _fit_tail(descending)
    if index <= gate.max_tail_index:
        return count, 0.0
    index *= 1 + caution / math.sqrt(count)
    # The integral of the Pareto quantiles, up to a value that comes once in `tail_reach` such logs.
    expected = count * descending[count] * boxcox(gate.tail_reach * count, index - 1)
    return count, max(float(expected - descending[:count].sum()), 0.0)


def _fit_tail(descending: Floats) -> tuple[int, float]:
    """How many values are the tail, and their extreme value index (Hill 1975).

    The tail is the longest, up to three times the square root of the count, that agrees with its
    own top. One that reached from purchases down to clicks would look far heavier than it is.
    """
    longest = int(min(3 * math.sqrt(len(descending)), len(descending) / 2))
    counts = [
        longest >> n for n in range(longest.bit_length()) if longest >> n >= _FEWEST_IN_A_TAIL
    ]
    found, most = (0, 0.0), math.inf
    for count in reversed(counts):
        index = float(np.log(descending[:count] / descending[count]).mean())
        if index > most:
            break
        found = count, index
        # In a Pareto tail, the estimate over the true index has a gamma distribution.
        most = min(most, index * count / gammaincinv(count, 1 - intervals.DIAGNOSTIC_LEVEL))
    return found
