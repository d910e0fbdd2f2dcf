"""Whether the decisions that a low gamma or a short horizon leaves out tell another story.

The value model is only of the discounted return, so this check has its own estimate, which needs
no model. It is the lift to first order in the difference between the policies: each decision's
importance ratio, less 1, times the rewards that follow it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe import intervals
from reagent_lite.cpe.behavior import find_propensities, importance_weights
from reagent_lite.cpe.evidence import Claim, Evidence, blocking
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Reason
from reagent_lite.cpe.weights import Trajectories

_LAGS = (0, 1, 3, 7, 15, 31, 63)


def uncounted_decisions(evidence: Evidence) -> Iterator[Reason]:
    problem, least = evidence.problem, evidence.gate.min_counted_share
    whole = replace(problem, horizon=None) if problem.horizon else problem
    layout = whole.trajectories
    if layout.lengths.max() == 1:
        return
    counts = layout.cumulative_discount * problem.in_horizon[whole.rows]
    share = float(np.average(counts, weights=layout.row_weight))
    only_first = bool(counts[layout.step == 1].mean() < least)
    if share >= least and not only_first:
        return

    scored = f"At {_setting(problem)} the logged decisions count for {share:.0%} on average"
    if not counts[layout.step > 0].any():
        scored = (
            f"At {_setting(problem)} only the first decision of each episode is scored: "
            f"{share:.0%} of those logged"
        )
    ratio = _ratio_difference(evidence, whole)
    for claim in evidence.shown_claims or evidence.claims[:1]:
        if ratio is None:
            break
        reward = whole.signals[whole.rows, claim.estimates.signal]
        lags, left_out = _left_out_lift(claim, layout, ratio, reward, counts)
        error = intervals.standard_error(claim.lift, evidence.unit)
        total = replace(left_out, value=claim.lift.value + left_out.value, shared_error=error)
        # On the scale of the headline, so that the same bar applies.
        scale = Estimate(1 / share, np.zeros(len(layout)))
        lift = intervals.interval(intervals.ratio(total, scale), layout.unit, (-np.inf, np.inf))
        # Hardly anyone means to judge first decisions alone, so then all must confirm the verdict.
        is_unconfirmed = bool(evidence.shown_claims) and not claim.holds_for(lift.low, lift.high)
        if evidence.is_overturned(claim, lift, left_out, layout.unit) or (
            only_first and is_unconfirmed
        ):
            yield blocking(
                "decisions_not_counted",
                f"{scored}, and the rest do not bear the result out. The lift of {claim.subject} "
                f"is {claim.lift.value:.3g}, but with all decisions counted alike it is about "
                f"{lift.value:.3g} ({lift.low:.3g} to {lift.high:.3g}). "
                f"{_mend(problem, only_first and lags == 0)} If you do mean to ignore the later "
                "rewards, set gate.min_counted_share=0.",
            )
            return
    if only_first:
        yield Reason(code="decisions_not_counted", text=f"{scored}. {_mend(problem, True)}")


def _setting(problem: Problem) -> str:
    horizon = f" and cpe.horizon={problem.horizon}" if problem.horizon else ""
    return f"gamma={problem.gamma:g}{horizon}"


def _mend(problem: Problem, is_bandit: bool) -> str:
    changes = ["remove cpe.horizon"] if problem.horizon else []
    if problem.gamma < 1:
        changes.append("set cpe.gamma nearer to 1")
    whole_episodes = " and ".join(changes)
    if is_bandit:
        return (
            "To score every decision by its own reward, set one_step=true. To score whole "
            f"episodes, {whole_episodes}."
        )
    return f"To count the later rewards, {whole_episodes}."


def _ratio_difference(evidence: Evidence, whole: Problem) -> Floats | None:
    """[N]: the policy's importance ratio less the baseline's; None if either has none."""
    propensities = evidence.behavior.propensities
    if len(whole.rows) > len(evidence.problem.rows):
        propensities = find_propensities(whole, evidence.settings)
    ratios = []
    for target in whole.targets:
        if (weights := importance_weights(whole, target, propensities)) is None:
            return None
        ratios.append(weights.step_ratio)
    return ratios[0] - (ratios[1] if len(ratios) == 2 else 1.0)


def _left_out_lift(
    claim: Claim, layout: Trajectories, ratio: Floats, reward: Floats, counts: Floats
) -> tuple[int, Estimate]:
    """The lift in the part of each reward that does not count, and the lags that it allows for.

    Each lag adds noise. So this takes the fewest that agree with all longer ones, and that account
    for the lift in what does count: a policy that invests would otherwise show only its costs.
    """
    ladder = [lags for lags in _LAGS if lags // 2 < layout.lengths.max()]
    counted = {n: _first_order(layout, ratio, counts * reward, n) for n in ladder}
    left_out = {n: _first_order(layout, ratio, (1 - counts) * reward, n) for n in ladder}
    total = {n: counted[n] + left_out[n] for n in ladder}
    for lags in ladder:
        accounts = claim.metric is not None or counted[lags].value * claim.lift.value >= 0
        longer = (total[n] - total[lags] for n in ladder if n > lags)
        if accounts and not any(intervals.excludes(gap, layout.unit, 0.0) for gap in longer):
            break
    return lags, left_out[lags]


def _first_order(layout: Trajectories, ratio: Floats, reward: Floats, lags: int) -> Estimate:
    """The effect of each decision on its own reward and the next `lags`, summed by episode."""
    rows, sums = np.arange(len(reward)), np.append(0.0, np.cumsum(reward - reward.mean()))
    end = np.minimum(rows + lags + 1, layout.offsets[1:][layout.episode])
    ahead = sums[end] - sums[rows] + (end - rows) * reward.mean()
    weight, step = layout.row_weight, layout.step
    ahead -= (np.bincount(step, weight * ahead) / np.bincount(step, weight))[step]
    return intervals.mean(layout.sum_by_episode(ratio * ahead), layout.sample_weight)
