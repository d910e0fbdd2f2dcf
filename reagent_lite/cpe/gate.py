"""From estimates and diagnostics to `ship`, `hold` or `reject`, with the reasons in plain words.

A check is a function from `Evidence` to reasons. `judge` runs all those in `_CHECKS`, among
them those of `overlap`, which ask whether the logs cover the policy.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from reagent_lite.cpe import constraints, discounting, intervals, metrics, over_time, overlap, tails
from reagent_lite.cpe.estimators import ESTIMATORS
from reagent_lite.cpe.evidence import SHORTER_HORIZON, Evidence, blocking
from reagent_lite.cpe.report import Interval, Reason, Verdict

_OPT_INS = {
    "estimated_propensities": "gate.allow_estimated_propensities",
    "model_only": "gate.allow_model_only",
    "assumed_markov": "gate.assume_markov",
}


def judge(evidence: Evidence, earlier: list[Reason]) -> tuple[Verdict, list[Reason]]:
    """The verdict and its reasons, among them those found `earlier`, while reading the inputs."""
    reasons = [reason for check in _CHECKS for reason in check(evidence)] + earlier
    reasons.sort(key=lambda reason: not reason.blocks)
    lift, least = evidence.outcome.lift, evidence.gate.min_lift
    breaches = [*metrics.broken_limits(evidence), *constraints.broken_constraints(evidence)]
    if lift is None or any(reason.blocks for reason in reasons):
        return "hold", breaches + reasons
    if lift.low > least:
        if breaches:
            return "hold", breaches + reasons
        text = f"The lift's whole interval is above {least:g}, and no check fails."
        return "ship", [Reason(code="lift_above_minimum", text=text), *reasons]
    of_baseline = list(constraints.baseline_over_limit(evidence, lift))
    if any(reason.blocks for reason in of_baseline):
        return "hold", [*of_baseline, *breaches, *reasons]
    if lift.high < evidence.reject_below:
        bar = f"{least:g}" if least < 0 else "zero"
        text = f"The lift's whole interval is below {bar}: the policy is worse than the baseline."
        return "reject", [Reason(code="lift_below_zero", text=text), *reasons]
    return "hold", [_undecided(evidence, lift), *breaches, *of_baseline, *reasons]


def caveats(evidence: Evidence) -> dict[str, str]:
    """By estimator, why its interval must not be taken at face value."""
    support, least = evidence.supports[0], evidence.gate.min_effective_sample_size
    of_kind = {"model": ["omits model bias"], "importance_weights": [], "marginal_weights": []}
    if support.fitted.effective_sample_size < least:
        of_kind["importance_weights"].append("too few effective episodes")
    marginal_size = support.fitted.reward_rows.marginal_sample_size
    if marginal_size is not None and marginal_size < least:
        of_kind["marginal_weights"].append("too few effective rows")
    if evidence.markov and not evidence.markov.passed:
        of_kind["marginal_weights"].append("hidden state")
    estimated = evidence.behavior.propensities.source == "estimated"
    found = {}
    for name in evidence.estimates.policy:
        remarks = ["out of range"] if name in evidence.out_of_range else []
        remarks += of_kind[ESTIMATORS[name].evidence]
        if name == "mdr" and evidence.markov:
            remarks.append("assumes a Markov state")
        if estimated and ESTIMATORS[name].needs_weights:
            remarks.append("estimated propensities")
        if remarks:
            found[name] = "; ".join(remarks)
    return found


def opted_in(reasons: list[Reason]) -> list[str]:
    """The settings that kept one of these reasons from blocking."""
    return [_OPT_INS[each.code] for each in reasons if each.code in _OPT_INS and not each.blocks]


def _undecided(evidence: Evidence, lift: Interval) -> Reason:
    least = evidence.gate.min_lift
    if lift.low == lift.high == 0:
        text = "The policy and the baseline do equally well on these logs. Try another policy."
    elif lift.value <= least:
        text = (
            f"The estimated lift, {lift.value:.3g}, is not above {least:g}, and the logs do not "
            f"show it to be below {evidence.reject_below:g} either. Keep the baseline, or try "
            "another policy."
        )
    else:
        quantile = ndtri((1 + intervals.bonferroni(intervals.LEVEL, evidence.comparisons)) / 2)
        error = (lift.value - lift.low) / quantile
        factor = ((quantile + ndtri(intervals.POWER)) * error / (lift.value - least)) ** 2
        text = (
            f"The lift's interval includes {least:g}, so the logs cannot tell. To confirm a lift "
            f"of this size, {evidence.gather_more(factor)}."
        )
    return blocking("lift_uncertain", text)


def _sample_size(evidence: Evidence) -> Iterator[Reason]:
    gate = evidence.gate
    unit_shares = np.bincount(evidence.unit, evidence.sample_weight) / len(evidence.unit)
    if len(unit_shares) < gate.min_units:
        yield blocking(
            "few_units",
            f"Intervals need {gate.min_units} independent units (episodes, unless unit_id is "
            f"given) and these logs have {len(unit_shares)}. Gather more.",
        )
    elif unit_shares.max() > gate.max_unit_share:
        yield blocking(
            "dominant_unit",
            f"One unit counts for {unit_shares.max():.0%} of the episodes, so the estimates rest "
            "on it and their intervals cannot show how it differs. If its unit_id stands for many "
            "customers, such as everyone who is not signed in, leave unit_id empty on those rows. "
            "Otherwise leave the unit out.",
        )
    events = len(metrics.events(evidence.logged, 0))
    if events < gate.min_events <= len(unit_shares):
        yield blocking(
            "rare_reward",
            f"All but {events} of the episodes earned the same, which is too few to compare "
            "policies by. Check the reward column and its feedback, or gather more episodes.",
        )


def _behavior_policy(evidence: Evidence) -> Iterator[Reason]:
    behavior, propensities = evidence.behavior, evidence.behavior.propensities
    if evidence.mixed_versions > 1:
        yield blocking(
            "mixed_loggers",
            f"The logs mix {evidence.mixed_versions} model versions, and beating their average "
            "is not beating the one now deployed. Name that one with `--baseline BUNDLE`, "
            "or accept the average with `--baseline logged`.",
        )
    if not behavior.explores:
        yield blocking(
            "no_exploration",
            "The behavior policy almost always takes the same action in a given state, so the "
            "logs do not show what another action would have earned. Log with exploration, such "
            "as an epsilon of 0.1.",
        )
    if propensities.source == "estimated":
        accepted = evidence.gate.allow_estimated_propensities
        advice = "Log action_probability, or set gate.allow_estimated_propensities=true."
        if accepted:
            advice = "You accepted this risk."
        yield blocking(
            "estimated_propensities",
            f"The propensities were estimated from the features, since {propensities.fault}. If "
            "the behavior policy used anything else that affects the reward, every estimate is "
            f"biased, and no check can show it. {advice}",
            unless=accepted,
        )
    elif propensities.source == "none":
        yield Reason(
            code="no_propensities",
            text=f"No estimator with importance weights has a value, since {propensities.fault}. "
            "Log the probability, or the density, of each action.",
        )
    if behavior.propensity_excess is not None:
        yield blocking(
            "propensity_mismatch",
            "The logged propensities do not match how often the actions were taken: weighted by "
            f"them, the rows count {behavior.propensity_excess:.1%} too much. Check that "
            "action_probability is the probability of the action that was really taken, after any "
            "override or filter.",
        )


def _value_model(evidence: Evidence) -> Iterator[Reason]:
    gate = evidence.gate
    if evidence.supports[0].fitted.model is None:
        yield blocking(
            "no_value_model",
            "A value model must be fitted on other units than it scores. So only IPS and WIPS "
            "have a value, and a truncated episode is not continued. Gather more episodes.",
        )
    if evidence.kind == "model":
        advice = "Confirm it with a small live test, or set gate.allow_model_only=true."
        yield blocking(
            "model_only",
            "The headline rests on the value model alone, and its interval does not cover that "
            f"model's bias. {'You accepted this risk.' if gate.allow_model_only else advice}",
            unless=gate.allow_model_only,
        )
    if not evidence.converged:
        yield blocking(
            "not_converged",
            "The value model did not converge: some episodes would never end, and their return "
            "grows without limit. Bound the return with a lower cpe.gamma or cpe.horizon, which "
            f"{SHORTER_HORIZON}.",
            unless=evidence.kind == "importance_weights"
            and evidence.bootstrapped_share < gate.max_unconverged_share,
        )


def _impossible_estimates(evidence: Evidence) -> Iterator[Reason]:
    policy, headline = evidence.supports[0].fitted, evidence.outcome.headline
    missing = [name for name in ESTIMATORS if name not in evidence.estimates.policy]
    if policy.weights and policy.model and missing:
        cause = "the weights overflow" if policy.effective_sample_size else "every weight is zero"
        yield Reason(code="no_estimate", text=f"There is no {_listed(missing)}, since {cause}.")
    if evidence.out_of_range:
        low, high = evidence.problem.possible_returns()
        yield blocking(
            "out_of_range",
            f"An episode can return {low:.4g} to {high:.4g} at the logged rewards, and "
            f"{_listed(evidence.out_of_range)} lies outside that. Do not quote it.",
            unless=headline is None or (headline.low <= high and headline.high >= low),
        )


def _agreement(evidence: Evidence) -> Iterator[Reason]:
    """WIPS and WDR agree if the weights are right. DM matters only where WDR bootstraps."""
    found, unit = evidence.estimates.policy, evidence.unit
    if evidence.kind != "importance_weights" or not {"dm", "wips", "wdr"} <= set(found):
        return
    wdr = found["wdr"]
    # If the model is as wrong after truncation as before, this gap moves WDR by half its error.
    tolerable = intervals.standard_error(wdr, unit) / 2 / max(evidence.bootstrapped_share, 1e-12)
    for name, margin, advice in (
        ("wips", evidence.gate.agreement_tolerance * abs(wdr.value), evidence.propensity_advice),
        ("dm", tolerable, "That model also continues the truncated episodes. Log longer ones."),
    ):
        if intervals.excludes(found[name] - wdr, unit, 0.0, margin):
            yield blocking(
                "estimators_disagree",
                f"{name.upper()} ({found[name].value:.4g}) and WDR ({wdr.value:.4g}) differ by "
                f"more than chance. {advice}",
            )


def _listed(names: list[str]) -> str:
    return " or ".join(name.upper() for name in names)


_CHECKS = (
    _sample_size,
    _behavior_policy,
    *overlap.CHECKS,
    _value_model,
    _impossible_estimates,
    _agreement,
    tails.outliers,
    tails.heavy_tails,
    over_time.recent_lift,
    discounting.uncounted_decisions,
    constraints.uncounted_spending,
)
