"""Variance reduction: each trial's outcome, predicted from what was known before its assignment.

The model adds up an effect for each bin of each covariate. It never sees the arm, and no unit is
predicted by a model that was fitted on it, so a poor model costs precision and biases nothing.
It changes little as logs grow, whereas the noise of refitting trees would be a new chance to cross
the bar at every look.
"""

import numpy as np

from reagent_lite.arrays import Bools, Codes, Floats, Ints
from reagent_lite.monitoring.traffic import Traffic, first_of_each
from reagent_lite.monitoring.trials import Trials

_FOLDS, _SWEEPS, _BINS = 5, 2, 12
_MIN_TRIALS = 100


def covariates_of(traffic: Traffic, trials: Trials, earlier_reward: Floats | None) -> Codes:
    """[T, covariates], in bins: the state that the assigning request carried, its time, and the
    reward that the unit was known to have earned by then.

    `earlier_reward` is each unit's from before the test.
    """
    start = traffic.time[trials.first_row]
    earned = np.zeros(len(trials)) if earlier_reward is None else earlier_reward[trials.unit]
    known_at = np.fmax(traffic.time, traffic.feedback_time)
    has_past = first_of_each(traffic.unit)[trials.unit] < trials.first_row
    for share in np.unique(trials.share[has_past]):
        returning = trials.share == share
        assigned_at = np.full(traffic.units, -np.inf)
        assigned_at[trials.unit[returning]] = start[returning]
        known = traffic.reward * (known_at < assigned_at[traffic.unit])
        earned[returning] += np.bincount(traffic.unit, known)[trials.unit[returning]]
    return np.column_stack([traffic.features[trials.first_row], _binned(start), _binned(earned)])


def predict(outcome: Floats, covariates: Codes, unit: Ints) -> Floats:
    """[T]: cross-fitted predictions of an outcome that is centered within its strata."""
    predicted = np.zeros(len(outcome))
    if len(outcome) < _MIN_TRIALS or not outcome.any():
        return predicted
    varying = [column.astype(np.intp) for column in covariates.T if column.min() < column.max()]
    fold = unit % _FOLDS
    for held_out in (fold == each for each in range(_FOLDS)):
        if not held_out.all():
            predicted[held_out] = _backfit(outcome, varying, ~held_out)[held_out]
    # Predictions that are mostly noise are scaled down, to nothing if they do not help.
    slope = (predicted @ outcome) / ((predicted @ predicted) or 1.0)
    return predicted * float(np.clip(slope, 0, 1))


def _backfit(outcome: Floats, covariates: list[Ints], training: Bools) -> Floats:
    """Fit on the `training` trials, one covariate at a time, and predict all of them."""
    residual = outcome[training]
    predicted = np.zeros(len(outcome))
    fitted = [(column[training], np.zeros(column.max() + 1)) for column in covariates]
    for _ in range(_SWEEPS):
        for bins, effects in fitted:
            residual = residual + effects[bins]
            effects[:] = _shrunk_means(residual, bins, len(effects))
            residual -= effects[bins]
    for column, (_, effects) in zip(covariates, fitted, strict=True):
        predicted += effects[column]
    return predicted


def _shrunk_means(values: Floats, bins: Ints, size: int) -> Floats:
    """Each bin's mean, shrunk as in a random-effects model: to 0 if the bins differ by chance."""
    counts, sums = np.bincount(bins, minlength=size), np.bincount(bins, values, size)
    noise = (values @ values) / len(values)
    between = sums @ (sums / np.maximum(counts, 1)) - noise * np.count_nonzero(counts)
    if between <= 0:
        return np.zeros(size)
    return np.asarray(sums / (counts + noise * len(values) / between))


def _binned(values: Floats) -> Codes:
    """By quantile, with 0 apart, since most units may have earned nothing."""
    others = np.sort(values[values != 0])
    edges = others[:: len(others) // _BINS + 1]
    return np.where(values == 0, 0, 1 + np.searchsorted(edges, values)).astype(np.uint8)
