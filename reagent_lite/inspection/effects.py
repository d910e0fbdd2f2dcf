"""Testing whether the action has an effect on each target, by double machine learning.

The outcome residual is a target less its prediction from the state. A model of the effect is
fitted on one fold, and on the other its prediction must covary with the outcome residual. With no
effect that covariance is zero if either the behavior policy or the outcome model is right, and
otherwise errs only by the product of their errors (Robinson 1988; Shah and Peters 2020).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reagent_lite.arrays import Bools, Floats
from reagent_lite.inspection.behavior import Behavior
from reagent_lite.inspection.design import LATER_REWARDS, NEXT_REWARD, REWARD, Design, later_sums
from reagent_lite.inspection.models import ActionModel, predict_from_state
from reagent_lite.inspection.statistics import (
    Matrix,
    Sample,
    critical_z,
    interactions,
    residuals,
    ridge,
    standardized,
)

_EFFECT_MODELS = 3
_MAX_INTERACTIONS, _MAX_SCREENED = 300, 8
_MIN_SHARE = 1e-4
_MAX_BIAS = 0.004  # the spurious effect allowed for, as a share of what the state explains


@dataclass(frozen=True)
class Effects:
    shares: Floats
    """[3, groups]: the share of variance that the action explains, and its 95% interval."""
    found: Bools
    """[groups]"""


def outcome_effects(design: Design, model: ActionModel, behavior: Behavior, seed: int) -> Effects:
    """The effects on the outcomes, with later rewards net of what later actions earned.

    Under a behavior policy that repeats itself, an action predicts later rewards by predicting
    later actions. That is no reason to plan ahead.
    """
    later, scale = [NEXT_REWARD, LATER_REWARDS], design.outcomes.scale
    adjustment = np.zeros_like(model.prediction)
    if np.isfinite(scale[REWARD]):
        advantage = (model.prediction - model.baseline)[:, REWARD] * scale[REWARD]
        earned = later_sums(advantage, design.steps_left)
        adjustment[:, later] = residuals(earned / scale[later], design.inputs, design.sample.weight)
    return estimate_effects(design, model, behavior, seed, tests=1, adjustment=adjustment)


def estimate_effects(
    design: Design,
    model: ActionModel,
    behavior: Behavior,
    seed: int,
    *,
    tests: int,
    adjustment: Matrix | float = 0.0,
) -> Effects:
    """The effect on each group of the model's targets, less `adjustment`.

    `tests` is how many groups share one allowance for false discoveries.
    """
    targets, sample = model.targets, model.targets.sample
    inputs, weight = design.inputs[targets.rows], behavior.weight[targets.rows]
    baseline, min_share = model.baseline, _MIN_SHARE
    if behavior.estimated:
        # Then the test also relies on the baseline, which is safer if it never saw the action.
        baseline = predict_from_state(inputs, targets.values, sample, seed)
        gain = sample.variance(targets.values) - sample.variance(targets.values - baseline)
        min_share += _bias_allowance(behavior.exploration) * targets.by_group(gain).clip(0)
    residual = targets.values - baseline - adjustment

    widths = np.diff(targets.edges)
    groups = len(widths)
    best_z, shares, found = np.full(groups, -np.inf), np.zeros((3, groups)), np.zeros(groups, bool)
    for effect, parameters in _predicted_effects(inputs, residual, model, behavior):
        weighted = weight * effect
        covariance = sample.estimate(targets.by_group(weighted * residual))
        variance = np.maximum(targets.by_group(sample.mean(weighted * effect)), 1e-20)
        share = np.minimum(covariance.with_interval().clip(0) ** 2 / variance, 1)
        # Each fold tests the model that the other fitted, so their errors are correlated. That
        # inflates the variance of z, up to twofold for a flexible model.
        critical = critical_z(_EFFECT_MODELS * tests) * np.sqrt(2 - 1 / (parameters * widths))
        # The adjustment is an estimate too, and its error must not pass for an effect.
        adjusted_by = np.abs(targets.by_group(sample.mean(weighted * adjustment)))
        is_large = (share[0] > min_share) & (covariance.value > 0.3 * adjusted_by)
        found |= (covariance.z > critical) & is_large
        better = covariance.z > best_z
        best_z[better], shares[:, better] = covariance.z[better], share[:, better]
    return Effects(shares, found)


def _bias_allowance(exploration: float) -> float:
    """How large an effect an estimated behavior policy's errors could produce.

    A policy that ignores the state is estimated without error. For a nearly deterministic one, the
    error is most of the treatment residual.
    """
    return _MAX_BIAS * min(4 * (1 - exploration), 1) * max(0.25 / max(exploration, 1e-3), 1)


def _predicted_effects(
    inputs: Matrix, residual: Matrix, model: ActionModel, behavior: Behavior
) -> Iterator[tuple[Matrix, float]]:
    """Three cross-fitted models of the effect, each with its number of parameters per column.

    The effect is constant, linear in the state, or what the S-learner predicts. The simplest model
    that is true needs the fewest rows.
    """
    rows, sample = model.targets.rows, model.targets.sample
    treatment = behavior.treatment_residual[rows]
    sample = Sample(sample.cluster, sample.weight * behavior.weight[rows, 0])
    constant = sample.cross_predict(ridge(len(rows), 10.0, intercept=False), treatment, residual)
    yield constant, max(treatment.shape[1] - 1, 1)
    yield _linear_r_learner(inputs, treatment, residual, sample), np.inf
    yield model.effect, np.inf


def _linear_r_learner(
    inputs: Matrix, treatment: Matrix, residual: Matrix, sample: Sample
) -> Matrix:
    """Regress the outcome residual on the treatment residual times the state (Nie and Wager 2021).

    Where those products are too many, each fold keeps the inputs that look most like effect
    modifiers of the first few targets.
    """
    effect, room = np.empty_like(residual), _MAX_INTERACTIONS // treatment.shape[1]
    # Effects are small, and the test ignores their scale. So shrink hard, which spends the rows on
    # the directions in which the action varies most.
    penalty = 0.25 * sample.weight.sum() * sample.variance(treatment).sum()
    for train, test in sample.folds.split():
        modifiers = inputs
        if inputs.shape[1] > room:
            products = interactions(treatment[train], standardized(residual[train, :4]))
            scores = standardized(inputs[train]).T @ (sample.weight[train, None] * products)
            best = np.argsort(-np.square(scores).sum(axis=1))[: min(room, _MAX_SCREENED)]
            modifiers = inputs[:, best]
        terms = np.hstack([treatment, interactions(treatment, modifiers)])
        model = ridge(len(train), penalty, intercept=False)
        model.fit(terms[train], residual[train], sample.weight[train])
        effect[test] = model.predict(terms[test]).reshape(len(test), -1)
    return effect
