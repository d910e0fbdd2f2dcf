"""The logger's probabilities: as logged, or estimated where the logs give none that can be used."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import kstest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier

from reagent_lite.arrays import Floats, Ints, take_groups
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe.problem import Policy, Problem
from reagent_lite.cpe.weights import Weights
from reagent_lite.settings import Settings

_MOST_PAIRS = 200_000
_LEAST_ODDS = 1e-3  # no estimate may make a logged action look impossible
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Propensities:
    """The logger's probability, or density, of the action in each scored row."""

    source: Literal["logged", "estimated", "none"]
    values: Floats | None
    fault: str | None = None
    """Why the logged column was not used as it stands."""


def find_propensities(problem: Problem, settings: Settings) -> Propensities:
    episodes, rows = problem.episodes, problem.rows
    logged = episodes.propensity[rows]
    finite_choice = episodes.choices is not None
    forced = (np.diff(problem.choices.offsets)[rows] == 1) & finite_choice
    logged = np.where(forced, 1.0, logged)
    usable = np.isfinite(logged) & (logged > 0) & ((logged <= 1 + 1e-6) | (not finite_choice))
    if (usable & ~forced).any() and (logged[usable] == 1).all() and not _fills_unit_box(problem):
        fault, usable = "action_probability is 1 on every row", forced
    elif usable.all():
        return Propensities("logged", logged)
    elif np.isnan(logged[~forced]).all():
        fault = "the logs give no action_probability"
    else:
        fault = f"action_probability is missing or impossible on {(~usable).sum():,} rows"
    folds = problem.folds(settings.cpe.folds)
    if not finite_choice or not folds:
        return Propensities("none", None, fault)
    estimated = np.empty(len(rows))
    for places, fit_rows in folds:
        own = problem.rows_of(problem.scored[places])
        estimated[np.searchsorted(rows, own)] = _estimate(problem, fit_rows, own, settings.seed)
    return Propensities("estimated", np.where(usable, logged, estimated), fault)


def weigh(problem: Problem, policy: Policy, propensities: Propensities) -> Weights | None:
    """None where either side has no probability or density."""
    episodes, rows = problem.episodes, problem.rows
    if propensities.values is None:
        return None
    if isinstance(policy, SquashedNormal):
        if policy.std == 0:
            return None
        assert episodes.action_values is not None
        here = SquashedNormal(policy.mean[rows], policy.std, policy.low, policy.high)
        log_chance = here.log_density(episodes.action_values[rows])
    else:
        with np.errstate(divide="ignore"):
            log_chance = np.log(policy[problem.chosen[rows]])
    log_ratio = log_chance - np.log(propensities.values)
    if np.abs(log_ratio).max() < _ROUNDING:
        log_ratio[:] = 0.0  # the logger itself, whose rounded probabilities must not make a lift
    return Weights(problem.steps, log_ratio)


def _fills_unit_box(problem: Problem) -> bool:
    """Whether a density of 1 is right: in any state, the actions are uniform on a volume of 1."""
    actions = problem.episodes.action_values
    if actions is None or len(actions) < 200:
        return False
    spans = np.ptp(actions, axis=0)
    if abs(spans.prod() - 1) > 10 * len(spans) / len(actions):
        return False
    placed = (actions - actions.min(axis=0)) / spans
    if any(kstest(column, "uniform").pvalue < 1e-4 for column in placed.T):
        return False
    states = problem.features[: len(actions)]
    states = (states - states.mean(axis=0)) / states.std(axis=0).clip(1e-6)
    correlations = states.T @ (placed - 0.5) * np.sqrt(12) / len(actions)
    return bool((np.abs(correlations) < 5 / np.sqrt(len(actions))).all())


def _estimate(problem: Problem, fit_rows: Ints, rows: Ints, seed: int) -> Floats:
    """A calibrated classifier says of each candidate whether it was the one taken."""
    offsets = problem.choices.offsets
    offered = np.diff(offsets)
    fit_rows = np.random.default_rng(seed).permutation(fit_rows[offered[fit_rows] > 1])
    fit_rows = fit_rows[np.cumsum(offered[fit_rows]) <= _MOST_PAIRS]
    if len(fit_rows) < 30:
        return 1 / offered[rows]
    candidates, _ = take_groups(offsets, fit_rows)
    taken = problem.chosen[problem.owner[candidates]] == candidates
    trees = HistGradientBoostingClassifier(
        max_iter=60, learning_rate=0.2, max_leaf_nodes=16, early_stopping=False, random_state=seed
    )
    # Isotonic calibration is closer to the truth, but overfits a small sample.
    method = "isotonic" if len(fit_rows) >= 2000 else "sigmoid"
    model = CalibratedClassifierCV(trees, method=method, cv=2)
    model.fit(_pairs(problem, candidates), taken)
    estimates = []
    for piece in np.array_split(rows, 1 + offered[rows].sum() // _MOST_PAIRS):
        candidates, groups = take_groups(offsets, piece)
        odds = model.predict_proba(_pairs(problem, candidates))[:, 1] + _LEAST_ODDS
        mine = groups[:-1] + problem.chosen[piece] - offsets[piece]
        estimates.append(odds[mine] / np.add.reduceat(odds, groups[:-1]))
    return np.concatenate(estimates)


def _pairs(problem: Problem, candidates: Ints) -> NDArray[Any]:
    """The state, the candidate, and the number of candidates that it competes with."""
    owner, actions = problem.owner[candidates], problem.choices.candidates[candidates]
    offered = np.diff(problem.choices.offsets)[owner]
    return np.column_stack([problem.features[owner], actions, offered])
