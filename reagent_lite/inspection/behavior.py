"""The behavior policy, from logged propensities or estimated, and the treatment residual.

The treatment residual is the action less its expectation in that state. The state cannot predict
it, so a behavior policy that follows the state does not look like an effect of the action.
"""

from dataclasses import dataclass

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.design import Design
from reagent_lite.inspection.models import predict_from_state
from reagent_lite.inspection.statistics import Matrix, Sample, ridge, standardized
from reagent_lite.inspection.treatment import Treatment, policy_mean

_MIN_EFFECTIVE_SHARE = 0.2  # of the rows, under inverse propensity weights


@dataclass(frozen=True)
class Behavior:
    treatment_residual: Matrix
    """[N, D]. Times `weight`, its mean is zero in every state."""
    weight: Matrix
    """[N, 1]: inverse propensity weights, or ones."""
    exploration: float
    """The variance of the action given the state, relative to that under a uniform policy."""
    estimated: bool = False


def logged_behavior(
    episodes: Episodes, treatment: Treatment, sample: Sample, distribution: Floats | None
) -> Behavior | None:
    """The behavior policy by the logged propensities, or None if they are absent or implausible.

    `distribution` is the probability of each candidate of each row, where the logs have that.
    """
    propensity, rows = episodes.propensity, episodes.rows
    if episodes.choices is None or treatment.uniform_mean is None or np.isnan(propensity).any():
        return None
    offsets = episodes.choices.offsets[: rows + 1]
    sizes, randomized = np.diff(offsets), np.flatnonzero(propensity < 1)
    if len(randomized) < max(0.02 * np.count_nonzero(sizes > 1), 2) or sizes.max() == 1:
        return None  # a column of ones says nothing of what else might have been taken
    exploration = float(sample.mean(1 - propensity) / sample.mean(1 - 1 / sizes))
    if distribution is None and sizes.max() == 2:
        distribution = (1 - propensity).repeat(sizes)
        distribution[episodes.chosen] = propensity

    # The mean of a true inverse propensity is the number of actions with a probability above 0.
    support = sizes if distribution is None else np.add.reduceat(distribution > 0, offsets[:-1])
    ratio = (1 / (support * propensity))[randomized, None]
    check = Sample(randomized, sample.weight[randomized]).estimate(ratio)
    if abs(check.value - 1) > 0.03 + 4 * check.standard_error:
        return None
    if distribution is not None:
        expected = policy_mean(episodes, distribution, treatment.candidates)[:rows]
        return Behavior(treatment.taken - expected, np.ones((rows, 1), np.float32), exploration)

    # Only the logged action's propensity is known, so reweight the logs to a uniform policy.
    weight = (1 / (sizes * propensity)).astype(np.float32)
    mean = sample.mean(weight)
    if mean**2 / sample.mean(weight**2) < _MIN_EFFECTIVE_SHARE or abs(mean - 1) > 0.1:
        return None
    return Behavior(treatment.taken - treatment.uniform_mean[:rows], weight[:, None], exploration)


def estimate_behavior(design: Design, treatment: Treatment, seed: int) -> Behavior:
    """The behavior policy by a cross-fitted regression of the action on the state."""
    taken, sample = treatment.taken, design.sample
    if treatment.uniform_mean is None:
        uniform = sample.mean(taken)
    else:
        uniform = treatment.uniform_mean[: len(taken)]
    scale = np.sqrt(sample.mean(np.square(taken - uniform)).sum() + 1e-12)
    deviation = (taken - uniform) / scale
    residual = deviation - predict_from_state(design.inputs, deviation, sample, seed)
    exploration = min(float(sample.mean(np.square(residual)).sum()), 1.0)
    return Behavior(residual * scale, np.ones((len(taken), 1), np.float32), exploration, True)


def balance_test(design: Design, behavior: Behavior) -> int | None:
    """The group of inputs that best predicts the treatment residual, or None if none does.

    Under true propensities none can, just as covariates are balanced in a randomized trial.
    """
    sample, inputs = design.sample, standardized(design.inputs)
    residual = behavior.weight * behavior.treatment_residual
    predicted = sample.cross_predict(ridge(len(inputs), 10.0, intercept=False), inputs, residual)
    covariance = sample.estimate((predicted * residual).sum(axis=1, keepdims=True))
    variances = sample.mean(np.square(predicted)).sum() * sample.mean(np.square(residual)).sum()
    if covariance.z < 5 or covariance.value**2 < 1e-3 * variances:
        return None
    imbalance = np.square(inputs.T @ (sample.weight[:, None] * residual)).sum(axis=1)
    return int(np.maximum.reduceat(imbalance, design.edges[:-1]).argmax())
