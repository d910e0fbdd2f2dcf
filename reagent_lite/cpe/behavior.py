"""The behavior policy's propensities: as logged, or estimated where the logs give none to use."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import kstest

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe import intervals
from reagent_lite.cpe.behavior_model import fit_behavior_model
from reagent_lite.cpe.estimators import row_mean
from reagent_lite.cpe.problem import Problem, Target
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.settings import Settings

_ROUNDING = 1e-3


@dataclass(frozen=True)
class Propensities:
    """The behavior policy's probability, or density, of the action in each scored row."""

    source: Literal["logged", "estimated", "none"]
    values: Floats | None
    fault: str | None = None
    """Why the logged column was not used as it stands."""


def find_propensities(problem: Problem, settings: Settings) -> Propensities:
    """The logged propensities. Those that are missing or impossible are estimated."""
    finite = problem.episodes.schema.action_space.finite
    forced = (problem.candidate_count[problem.rows] == 1) & finite
    logged = np.where(forced, 1.0, problem.episodes.propensity[problem.rows])
    usable = np.isfinite(logged) & (logged > 0)
    if finite:
        usable &= logged <= 1 + 1e-6
    all_ones = (usable & ~forced).any() and (logged[usable] == 1).all()
    if problem.duplicates:
        logged = np.where(forced, 1.0, _of_merged_action(problem, np.where(usable, logged, np.nan)))

    if all_ones and not _uniform_on_unit_volume(problem):
        fault, usable = "action_probability is 1 on every row", forced
    elif usable.all():
        return Propensities("logged", logged)
    elif np.isnan(logged[~forced]).all():
        fault = "the logs give no action_probability"
    else:
        fault = f"action_probability is missing or impossible on {(~usable).sum():,} rows"
    folds = problem.folds(settings.cpe.folds)
    if not finite or not folds:
        return Propensities("none", None, fault)
    estimated = np.empty(len(logged))
    for fold in folds:
        model = fit_behavior_model(problem, fold.fit_rows, settings.seed)
        estimated[fold.row_index] = model.predict(problem, fold.rows)
    return Propensities("estimated", np.where(usable, logged, estimated), fault)


def importance_weights(
    problem: Problem, target: Target, propensities: Propensities
) -> ImportanceWeights | None:
    """None if either policy has no probability or density."""
    policy, rows = target.distribution, problem.rows
    if propensities.values is None:
        return None
    if isinstance(policy, SquashedNormal):
        if policy.std == 0:
            return None
        assert problem.episodes.action_values is not None
        in_rows = SquashedNormal(policy.mean[rows], policy.std, policy.low, policy.high)
        log_target = in_rows.log_density(problem.episodes.action_values[rows])
    else:
        with np.errstate(divide="ignore"):
            log_target = np.log(policy[problem.logged_action[rows]])
    log_ratio = log_target - np.log(propensities.values)
    if np.abs(log_ratio).max() < _ROUNDING:
        log_ratio[:] = 0.0  # the behavior policy itself: rounded probabilities must not show a lift
    return ImportanceWeights(problem.trajectories, log_ratio)


def _of_merged_action(problem: Problem, logged: Floats) -> Floats:
    """The propensity of an action that is listed several times: that of one copy, times the copies.

    This gives unbiased weights even if the copies' probabilities differ. Some logs hold the sum
    already. They are recognized because the uniform policy's weights then average 1 as logged,
    and fall short of 1 when multiplied.
    """
    assert problem.duplicates is not None
    rows = problem.rows
    multiplied = logged * problem.duplicates.copies[rows]
    informative = problem.duplicates.in_row[rows] & np.isfinite(logged)

    def weights_average_one(propensity: Floats) -> bool:
        excess = np.where(informative, 1 / (problem.candidate_count[rows] * propensity) - 1, 0.0)
        return not intervals.excludes(row_mean(problem.trajectories, excess), problem.unit, 0, 1e-3)

    if weights_average_one(logged) and not weights_average_one(multiplied):
        return logged
    return multiplied


def _uniform_on_unit_volume(problem: Problem) -> bool:
    """Whether a density of 1 is right: in any state, the actions are uniform on a volume of 1."""
    actions = problem.episodes.action_values
    if actions is None or len(actions) < 200:
        return False
    spans = np.ptp(actions, axis=0)
    if abs(spans.prod() - 1) > 10 * len(spans) / len(actions):
        return False
    scaled = (actions - actions.min(axis=0)) / spans
    if any(kstest(column, "uniform").pvalue < 1e-4 for column in scaled.T):
        return False
    states = problem.features[: len(actions)]
    states = (states - states.mean(axis=0)) / states.std(axis=0).clip(1e-6)
    correlations = states.T @ (scaled - 0.5) * np.sqrt(12) / len(actions)
    return bool((np.abs(correlations) < 5 / np.sqrt(len(actions))).all())
