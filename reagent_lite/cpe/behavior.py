"""The behavior policy's propensities: as logged, or estimated where the logs give none to use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.stats import kstest

from reagent_lite.arrays import Bools, Floats
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe import intervals
from reagent_lite.cpe.behavior_model import fit_behavior_model
from reagent_lite.cpe.estimators import row_mean
from reagent_lite.cpe.problem import Problem, Target
from reagent_lite.cpe.survey import possible_propensities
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
    elsewhere: Callable[[Problem], Floats] | None = None
    """It gives the values for other episodes of the same logs, by the same rules and model."""

    def of(self, other: Problem) -> "Propensities":
        return replace(self, values=self.elsewhere(other)) if self.elsewhere else self


def find_propensities(problem: Problem, settings: Settings) -> Propensities:
    """The logged propensities. Those that are missing or impossible are estimated."""
    holds_sums = _holds_sums(problem)
    logged, forced = _as_logged(problem, holds_sums)
    unusable = int(np.isnan(logged).sum())
    if problem.survey:
        unusable += problem.survey.unusable_propensities
    given = problem.episodes.propensity[problem.rows][~forced]
    usable = given[~np.isnan(logged[~forced])]
    all_ones = len(usable) > 0 and (usable == 1).all() and not _uniform_on_unit_volume(problem)
    if all_ones:
        fault = "action_probability is 1 on every row"
    elif unusable == 0:
        return Propensities("logged", logged, None, lambda other: _as_logged(other, holds_sums)[0])
    elif len(given) and np.isnan(given).all():
        fault = "the logs give no action_probability"
    else:
        fault = f"action_probability is missing or impossible on {unusable:,} rows"
    folds = problem.folds(settings.cpe.folds)
    if not problem.episodes.schema.action_space.finite or not folds:
        return Propensities("none", None, fault)

    def filled(some: Problem, estimated: Floats) -> Floats:
        logged, forced = _as_logged(some, holds_sums)
        return np.where(~forced if all_ones else np.isnan(logged), estimated, logged)

    estimated = np.empty(len(logged))
    for fold in folds:
        model = fit_behavior_model(problem, fold.fit_rows, settings.seed)
        estimated[fold.row_index] = model.predict(problem, fold.rows)

    def elsewhere(other: Problem) -> Floats:
        return filled(other, model.predict(other, other.rows))

    return Propensities("estimated", filled(problem, estimated), fault, elsewhere)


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
    return ImportanceWeights(problem.trajectories, log_ratio, propensities.source == "estimated")


def _as_logged(problem: Problem, holds_sums: bool) -> tuple[Floats, Bools]:
    """The scored rows' propensities, NaN where none is usable, and the rows that had no choice.

    An action that is listed several times gets the propensity of one copy, times the copies. This
    gives unbiased weights even if the copies' probabilities differ.
    """
    finite = problem.episodes.schema.action_space.finite
    forced = (problem.candidate_count[problem.rows] == 1) & finite
    logged = problem.episodes.propensity[problem.rows]
    logged = np.where(possible_propensities(logged, finite=finite), logged, np.nan)
    if problem.duplicates and not holds_sums:
        logged *= problem.duplicates.copies[problem.rows]
    return np.where(forced, 1.0, logged), forced


def _holds_sums(problem: Problem) -> bool:
    """Whether the logs give an action that is listed several times the sum of its copies already.

    The uniform policy's weights then average 1 as logged, and fall short of 1 when multiplied.
    """
    if problem.duplicates is None:
        return False
    rows, has_copies = problem.rows, problem.duplicates.in_row[problem.rows]

    def weights_average_one(holds_sums: bool) -> bool:
        propensity, forced = _as_logged(problem, holds_sums)
        informative = has_copies & ~forced & np.isfinite(propensity)
        excess = np.where(informative, 1 / (problem.candidate_count[rows] * propensity) - 1, 0.0)
        return not intervals.excludes(row_mean(problem.trajectories, excess), problem.unit, 0, 1e-3)

    return weights_average_one(True) and not weights_average_one(False)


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
