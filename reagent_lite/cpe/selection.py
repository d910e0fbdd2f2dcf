"""Choosing among policies by their estimated value on validation episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe import estimators, intervals
from reagent_lite.cpe.behavior import find_propensities, importance_weights
from reagent_lite.cpe.fqe import ValueModel, fit_value_models
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.outcomes import Fitted
from reagent_lite.cpe.problem import Distribution, Problem, Target, build_problem
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings
from reagent_lite.training.plan import returns_to_go
from reagent_lite.training.recipes import behavior_policy_is_narrow

_LEVEL = 0.9  # of the paired interval that must lie above zero
_ONE_STANDARD_ERROR = 0.68
_ROUNDING = 1e-4  # of the value: the Bellman equation is solved no more closely


@dataclass(frozen=True)
class Score:
    value: float | None
    low: float | None
    """The lower end of the 95% interval."""
    paired: tuple[Estimate, Ints] | None = field(default=None, repr=False, compare=False)
    """The estimate by episode, and the episodes' units."""
    allowance: float = 0.0
    """For the model's bias. It is already subtracted from `low`."""
    confirmation: Estimate | None = field(default=None, repr=False, compare=False)
    """A second estimate, which must show a gain too."""


def score_policies(
    episodes: Episodes,
    scored: Bools,
    policies: Sequence[Distribution],
    normalization: Normalization,
    settings: Settings,
) -> list[Score]:
    """Each policy's value on the `scored` episodes, with value models fitted on the others.

    All get one estimator, so that they can be compared: WDR if the importance weights suffice for
    all, and otherwise marginalized DR. DM alone would favor the policy that has best learned the
    noise of the episodes on which both it and the model were fitted.

    Within a tree's leaf, a narrow behavior policy gives each action to different states. That
    confounding favors a learner which shares it. MDR undoes it with the logged propensities, but is
    too noisy to rank by, so it only has to confirm a gain.

    On such logs trees also extrapolate. A policy's failures outside the logs were never logged, so
    it would look flawless. Its lower bound therefore assumes that the share of its decisions which
    the logs do not cover is one standard deviation of the returns worse.
    And a failure that none of n episodes shows may still hit 3 / n of them (the rule of three), so
    that share of its value is at risk wherever it departs from the logged action.
    """
    unscored = [Score(None, None)] * len(policies)
    if not (scored & episodes.from_start).any():
        return unscored
    episodes = replace(episodes, metrics={})
    problem = build_problem(episodes, scored, policies, normalization, settings)
    weights = _logged_weights(problem, settings)
    suffice = _suffice(weights, episodes, settings)
    to_fit = [
        (target.matrix, each if suffice else None)
        for target, each in zip(problem.targets, weights, strict=True)
    ]
    narrow = not suffice and behavior_policy_is_narrow(episodes)
    if narrow:
        to_fit.append((problem.behavior_matrix, None))
    models = [model for model in fit_value_models(problem, to_fit, settings) if model]
    if not models:
        return unscored

    extrapolates = narrow and models[-1].kind == "trees"
    scores = []
    for target, weight, model in zip(problem.targets, weights, models, strict=False):
        sample = Fitted(problem, weight if suffice else None, model).sample()
        estimate = estimators.wdr(sample) if suffice else estimators.corrected_dm(sample)
        allowance, confirmation = 0.0, None
        if extrapolates:
            if weight:
                confirmation = estimators.mdr(Fitted(problem, weight, model).sample())
            coverage = _coverage(problem, model) / (_coverage(problem, models[-1]) or 1.0)
            unseen_failures = min(3 / scored.sum(), 1) * _disagreement(problem, target)
            allowance = max(1 - coverage, 0.0) * _return_deviation(problem)
            allowance += unseen_failures * abs(estimate.value)
        low = intervals.bounds(estimate, problem.unit)[0] - allowance
        low = min(max(low, problem.possible_returns()[0]), estimate.value)
        paired = estimate, problem.unit
        bound = low if np.isfinite(low) else None
        scores.append(Score(estimate.value, bound, paired, allowance, confirmation))
    return scores


def choose(scores: Sequence[Score]) -> int:
    """The index of the best policy, of those that have a score.

    It is the first of them, unless the same episodes show others to be better, even allowing for
    how many were tried. Then it is the one with the greatest gain less one standard error. If the
    episodes could score no policy at all, it is the first.
    """
    scored = {index: score.paired for index, score in enumerate(scores) if score.paired}
    if not scored:
        return 0
    first = min(scored)
    preferred, units = scored.pop(first)

    def least_gain(index: int, level: float, comparisons: int) -> float:
        estimate, score = scored[index][0], scores[index]
        gain = intervals.bounds(estimate - preferred, units, level, comparisons)[0]
        if score.confirmation and (others := scores[first].confirmation):
            confirmed = intervals.bounds(score.confirmation - others, units, level, comparisons)[0]
            gain = min(gain, confirmed)
        return gain - score.allowance - _ROUNDING * abs(preferred.value)

    if not any(least_gain(index, _LEVEL, len(scored)) > 0 for index in scored):
        return first
    # The strictest bound would favor whichever policy is most like the one that has just lost.
    return max(scored, key=lambda index: least_gain(index, _ONE_STANDARD_ERROR, 1))


def _return_deviation(problem: Problem) -> float:
    """The standard deviation of the logged discounted returns, from every row on."""
    episodes = problem.episodes
    returns = returns_to_go(episodes, problem.discount)
    mean = np.average(returns, weights=episodes.row_weight)
    return float(np.sqrt(np.average((returns - mean) ** 2, weights=episodes.row_weight)))


def _logged_weights(problem: Problem, settings: Settings) -> list[ImportanceWeights | None]:
    """Each target's. Estimating propensities that were not logged is not worth its time."""
    logged = problem.episodes.propensity[problem.rows]
    if not np.isfinite(logged).all() or (logged == 1).all():
        return [None] * len(problem.targets)
    propensities = find_propensities(problem, settings)
    return [importance_weights(problem, each, propensities) for each in problem.targets]


def _suffice(
    weights: list[ImportanceWeights | None], episodes: Episodes, settings: Settings
) -> bool:
    """Whether all targets' weights suffice for WDR.

    In one-step logs they always do. No product makes them collapse, and an estimator without them
    would be sure of whatever a drifting behavior policy has confounded.
    """
    is_sequential = (episodes.next_state >= 0).any()
    least = settings.gate.min_effective_sample_size if is_sequential else 1
    return all(each and each.effective_sample_size >= least for each in weights)


def _disagreement(problem: Problem, target: Target) -> float:
    """The mean probability that the policy takes another action than the logged one."""
    agreement = target.matrix.multiply(problem.behavior_matrix).sum(axis=1)
    return float(1 - np.average(agreement[: problem.episodes.rows], weights=problem.row_weight))


def _coverage(problem: Problem, model: ValueModel) -> float:
    """The effective rows behind the policy's value, over those behind its next action.

    The first count falls with rare actions and with rare states, the second only with actions.
    """

    def effective_rows(density_ratio: Floats | None) -> float:
        assert density_ratio is not None
        weight = density_ratio * problem.trajectories.row_weight
        return float(weight.sum() ** 2 / ((weight @ weight) or 1.0))

    immediate = effective_rows(model.immediate_values().density_ratio)
    return effective_rows(model.values().density_ratio) / (immediate or 1.0)
