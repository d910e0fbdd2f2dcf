"""Target leakage: features that seem to have been recorded after the outcome that they predict.

A strong predictor need not be a leak, so a conditional independence test tells the two apart. A
leak is the outcome plus noise: given the outcome, it is independent of everything else. A cause is
not, because given the outcome it is correlated with the outcome's other causes.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.design import Design
from reagent_lite.inspection.statistics import Matrix, interactions, residuals, standardized

_COPY_R2, _STRONG_R2, _MIN_R2 = 0.998, 0.8, 0.2
_MAX_SUSPECTS = 6  # tested for each outcome, besides exact copies
_MAX_COVARIATES = 30
_KNOTS = 12


class Leak(NamedTuple):
    group: int
    outcome: str
    share: float
    """The share of the outcome's variance that the feature alone explains."""
    may_be_a_cause: bool
    """Whether its strength is the only evidence, so that it could be a dominant cause instead."""


class _Outcome(NamedTuple):
    name: str
    values: Floats
    knots: int
    same_step: bool


def find_leaks(
    design: Design, episodes: Episodes, actions: Matrix, trusted: Collection[str]
) -> list[Leak]:
    leaks: dict[int, Leak] = {}
    variance = design.inputs.var(axis=0) + 1e-12
    actions = standardized(actions[:, :_MAX_COVARIATES])
    for outcome in _outcomes(episodes):
        # The R squared of each input on a curve of the outcome, by column and by feature.
        unexplained = residuals(design.inputs, _spline(outcome.values, outcome.knots)).var(axis=0)
        column_r2 = 1 - unexplained / variance
        column_r2[variance < 10 / episodes.rows] = 0  # a rare indicator can match by chance
        starts = design.edges[:-1]
        group_r2 = 1 - np.add.reduceat(unexplained, starts) / np.add.reduceat(variance, starts)
        best_r2 = np.maximum.reduceat(column_r2, starts)[: len(design.features)]
        for rank, group in enumerate(np.argsort(-best_r2).tolist()):
            if group in leaks or design.features[group] in trusted or best_r2[group] < _MIN_R2:
                continue
            if rank < _MAX_SUSPECTS or group_r2[group] > _COPY_R2:
                leak = _test_feature(design, group, outcome, actions, column_r2, group_r2[group])
                if leak is not None:
                    leaks[group] = leak
    return list(leaks.values())


def _test_feature(
    design: Design, group: int, outcome: _Outcome, actions: Matrix, column_r2: Floats, r2: float
) -> Leak | None:
    """Decide whether a feature that predicts the outcome well is a leak or a cause."""
    columns, sample = design.columns(group), design.sample
    best = columns[column_r2[columns].argmax()]
    target, curve = standardized(outcome.values[:, None]), _spline(design.inputs[:, best], _KNOTS)
    error = residuals(target, curve, sample.weight)
    share = float(1 - sample.variance(error)[0] / sample.variance(target)[0])
    feature = design.inputs[:, columns]
    feature = feature[:, np.argsort(-feature.var(axis=0))[:_MAX_COVARIATES]]
    covariates, lagged = _covariates(design, group, target), design.previous(feature)

    if r2 > _COPY_R2:
        # Nothing is left of a copy to test. But if the behavior policy follows it, it was known
        # before the action. Even its last value then predicts the action, as no last reward does.
        by_lagged, significant = _partial_r2(actions, lagged, covariates)
        by_current, _ = _partial_r2(actions, feature, covariates)
        if outcome.same_step and significant and by_lagged > max(0.005, 0.2 * by_current):
            return None
        return Leak(group, outcome.name, share, outcome.same_step)

    crossed = interactions(covariates[:, :10], actions[:, :3])
    others = np.hstack([covariates, actions, crossed, lagged, design.previous(actions)])
    terms = np.hstack([others, actions * target])
    on_feature, significant = _partial_r2(feature, terms, _spline(outcome.values, outcome.knots))
    on_outcome, _ = _partial_r2(target, others, curve)
    if significant and on_feature > 0.1 * on_outcome:
        return None
    # A cause would have shown about this much dependence. Could the test have seen it?
    had_power = _is_significant(on_outcome * column_r2[best], *terms.shape)
    if had_power or max(share, r2) > _STRONG_R2:
        return Leak(group, outcome.name, share, outcome.same_step and not had_power)
    return None


def _outcomes(episodes: Episodes) -> list[_Outcome]:
    """The outcomes that vary, and that a feature could not legitimately tell."""
    episode, step, reward = episodes.episode_of_row, episodes.step, episodes.reward
    length = np.diff(episodes.offsets)[episode].astype(np.float64)
    outcomes = [_Outcome("the reward", reward, _KNOTS, True)]
    if len(episodes) >= 20 and length.max() > 1:
        ending = (step == length - 1) & episodes.terminal[episode]
        total = np.add.reduceat(reward, episodes.offsets[:-1])[episode]
        before = reward.cumsum() - reward
        earned = before - before[episodes.offsets[episode]]
        knots = min(_KNOTS, len(episodes) // 10)
        # What follows from the step number or the number of candidates is known in advance.
        known = _spline(step.astype(np.float64), _KNOTS)
        if episodes.choices is not None:
            sizes = np.diff(episodes.choices.offsets)[: episodes.rows].astype(np.float64)
            known = np.hstack([known, _spline(sizes, 30)])
        for outcome in (
            _Outcome("the ending", ending.astype(np.float64), 2, True),
            _Outcome("the reward still to come", total - earned, knots, False),
            _Outcome("the episode's total reward", total, knots, False),
            _Outcome("the number of steps left", length - step, knots, False),
            _Outcome("the episode's length", length, knots, False),
        ):
            if residuals(standardized(outcome.values[:, None]), known).var() > 0.05:
                outcomes.append(outcome)
    return [each for each in outcomes if each.values.std() > 1e-9 * np.abs(each.values).max()]


def _spline(values: Floats, knots: int) -> Matrix:
    """A piecewise linear basis, with knots at quantiles and in the tails."""
    points = np.unique(values)
    if len(points) > knots:
        levels = np.linspace(0, 1, knots)
        tails = [0.002, 0.02, 0.98, 0.998][: knots - 2]
        points = np.union1d(
            np.quantile(values, [*levels, *tails]), np.quantile(points, levels[::3])
        )
    return np.asarray(((values[:, None] - points[:-1]) / np.diff(points)).clip(0, 1), np.float32)


def _covariates(design: Design, group: int, outcome: Matrix) -> Matrix:
    """The other inputs most correlated with the outcome, their squares, and some products."""
    others = standardized(np.delete(design.inputs, design.columns(group), axis=1))
    others = others[:, np.argsort(-np.abs(outcome.T @ others)[0])[:_MAX_COVARIATES]]
    first, second = np.triu_indices(min(others.shape[1], 8), 1)
    return np.hstack([others, standardized(others**2), others[:, first] * others[:, second]])


def _partial_r2(targets: Matrix, inputs: Matrix, given: Matrix) -> tuple[float, bool]:
    """The adjusted partial R squared of the inputs, and whether it is significant."""
    before = residuals(targets, given)
    after = residuals(before, residuals(inputs, given))
    rows, terms = inputs.shape
    r2 = float(1 - after.var(axis=0).sum() / (before.var(axis=0).sum() + 1e-12)) - terms / rows
    return r2, _is_significant(r2, rows, terms)


def _is_significant(r2: float, rows: int, terms: int) -> bool:
    """A chi-squared test, with a wide margin for dependent and heteroskedastic rows."""
    return bool(r2 * rows > 15 + 7 * np.sqrt(2 * terms))
