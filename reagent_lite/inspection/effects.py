"""What the action changes.

For each target, a guess at the effect of the action's surprise is fitted on one fold. On the
other, it must covary with what a model of the state alone left unexplained. That product has
mean zero when the action does nothing, if either the logger or the state's model is right, and
otherwise errs only by the product of their errors (Robinson 1988; Shah and Peters 2020).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from reagent_lite.arrays import Bools, Floats
from reagent_lite.inspection.actions import Actions, Logger
from reagent_lite.inspection.design import (
    LATER_REWARDS,
    NEXT_REWARD,
    OUTCOMES,
    REWARD,
    Design,
    later,
)
from reagent_lite.inspection.model import HeldOut
from reagent_lite.inspection.statistics import (
    Matrix,
    centered,
    products,
    ridge,
    standardized,
    unexplained,
    z_needed,
)

_LATER = slice(NEXT_REWARD, LATER_REWARDS + 1)
_GUESSES = 3
_MOST_PRODUCTS, _MOST_PROMISING = 300, 8
_MOST_SHARPENED = 300
_LEAST_SHARE = 1e-4
_BIAS = 0.004  # the most that two models' errors may fake, as a share of what the state explains


@dataclass(frozen=True)
class Effects:
    """One entry for each outcome, then one for each block of inputs."""

    share: Floats
    """Of the target's variance that the action explains."""
    low: Floats
    high: Floats
    found: Bools


def estimate_logger(design: Design, actions: Actions) -> Logger:
    """The logger as a model of its actions describes it."""
    taken, rows = actions.taken, len(actions.taken)
    offered = taken.mean(axis=0) if actions.offered is None else actions.offered[:rows]
    spread = np.sqrt(np.square(taken - offered).mean(axis=0).sum() + 1e-12)
    leaning = HeldOut(design.inputs, (taken - offered) / spread, design.clusters).mean()
    expected = offered + spread * leaning
    _sharpen(expected, taken, design)
    exploration = float(np.square(taken - expected).mean(axis=0).sum() / spread**2)
    return Logger(expected, np.ones((rows, 1), np.float32), min(exploration, 1.0), True)


def _sharpen(predicted: Matrix, actual: Matrix, design: Design) -> None:
    """A network rounds off thresholds, in a logger and in a reward alike, and the two errors
    together would look like an effect. A monotone fit to each column restores them, in place."""
    for column in range(min(actual.shape[1], _MOST_SHARPENED)):
        for fold in (0, 1):
            (rows,) = np.nonzero((design.clusters.fold == fold) & ~np.isnan(actual[:, column]))
            if len(rows):
                _, level, sizes = np.unique(predicted[rows, column], False, True, True)
                means = np.bincount(level, actual[rows, column]) / sizes
                predicted[rows, column] = isotonic_regression(means, weights=sizes).x[level]


def foreteller(design: Design, actions: Actions, logger: Logger) -> int | None:
    """The block that best predicts the surprise, if any does: then the propensities are wrong."""
    surprise = logger.weight * (actions.taken - logger.expected)
    inputs = design.inputs / np.maximum(design.inputs.std(axis=0), 1e-6)
    guess = _cross_fitted(design, inputs, surprise)
    covariance = design.clusters.means((guess * surprise).sum(axis=1, keepdims=True))
    scale = np.square(guess).sum(axis=1).mean() * np.square(surprise).sum(axis=1).mean()
    if covariance.z[0] < 5 or covariance.value[0] ** 2 < 1e-3 * scale:
        return None
    strength = np.square(inputs.T @ surprise).sum(axis=1)
    return int(np.maximum.reduceat(strength, design.edges[:-1]).argmax())


def measure_effects(
    design: Design, actions: Actions, logger: Logger, baseline: Matrix, world: HeldOut
) -> Effects:
    """`baseline` is the held-out prediction of the targets from the state alone."""
    known = ~np.isnan(design.targets)
    if logger.estimated:
        _sharpen(baseline, design.targets, design)
    left = np.where(known, design.targets - baseline, 0)
    by_later_actions = _by_later_actions(design, actions, world)
    left[:, _LATER] -= by_later_actions
    coverage = np.maximum(
        design.totals(known.mean(axis=0)) / design.totals(np.ones(len(known.T))), 1e-9
    )
    least = np.full(len(coverage), _LEAST_SHARE)
    if logger.estimated:
        variance = design.totals(np.nan_to_num(design.targets).var(axis=0))
        explained = (variance - design.totals(left.var(axis=0))).clip(0) / coverage
        # A logger that ignores the state is modelled without error. For one that all but obeys
        # it, the error is most of the surprise.
        chance = max(logger.exploration, 1e-3)
        least += _BIAS * min(4 * (1 - chance), 1) * max(0.25 / chance, 1) * explained
    needed = np.full(len(least), z_needed(_GUESSES * design.blocks))
    needed[:OUTCOMES] = z_needed(_GUESSES)

    best_z, shares = np.full(len(least), -np.inf), np.zeros((3, len(least)))
    found = np.zeros(len(least), dtype=bool)
    for guess, freedom in _guesses(design, actions, logger, left, world):
        guess *= known
        weighted = logger.weight * guess
        covariance = design.clusters.means(design.totals(weighted * left))
        size = np.maximum(design.totals((weighted * guess).mean(axis=0)), 1e-20) * coverage
        bounds = covariance.value + np.outer([0, -1.96, 1.96], covariance.error)
        share = np.minimum(bounds.clip(0) ** 2 / size, 1)
        # Each fold scores a guess that the other made, so their luck is shared. With no effect,
        # that up to doubles the variance of z, the more so the freer the guess.
        passes = (covariance.z > needed * np.sqrt(2 - 1 / freedom)) & (share[0] > least)
        # What was taken off for later actions is only an estimate, and its error is no effect.
        taken_off = np.abs((weighted[:, _LATER] * by_later_actions).mean(axis=0))
        passes[_LATER] &= covariance.value[_LATER] > 0.3 * taken_off
        better = covariance.z > best_z
        best_z[better], shares[:, better] = covariance.z[better], share[:, better]
        found |= passes
    return Effects(shares[0], shares[1], shares[2], found)


def _guesses(
    design: Design, actions: Actions, logger: Logger, left: Matrix, world: HeldOut
) -> Iterator[tuple[Matrix, float]]:
    """Ever freer guesses at the effects, each with its degrees of freedom. The plainest that is
    true needs the fewest rows."""
    surprise = actions.taken - logger.expected
    root = np.sqrt(logger.weight)
    yield _cross_fitted(design, root * surprise, root * left) / root, max(len(surprise.T) - 1, 1)
    yield _by_state(design, root * surprise, root * left) / root, np.inf
    usual = actions.taken.mean(axis=0)
    yield world.mean(trusting=True) - world.mean(logger.expected - usual, trusting=True), np.inf


def _by_state(design: Design, surprise: Matrix, left: Matrix) -> Matrix:
    """Effects that are linear in the inputs. Of too many, each fold keeps its most promising."""
    guess, room = np.empty_like(left), _MOST_PRODUCTS // surprise.shape[1]
    for fold in (0, 1):
        held, inputs = design.clusters.fold == fold, design.inputs
        if inputs.shape[1] > room:
            seen = standardized(inputs[~held])
            promise = sum(
                np.square(seen.T @ (surprise[~held] * outcome[:, None])).sum(axis=1)
                for outcome in standardized(left[~held, :OUTCOMES]).T
            )
            inputs = inputs[:, np.argsort(promise)[::-1][: min(room, _MOST_PROMISING)]]
        crossed = np.hstack([surprise, products(surprise, inputs)])
        guess[held] = crossed[held] @ ridge(crossed[~held], left[~held], 10.0)
    return guess


def _cross_fitted(design: Design, inputs: Matrix, targets: Matrix) -> Matrix:
    guess = np.empty_like(targets)
    for fold in (0, 1):
        held = design.clusters.fold == fold
        guess[held] = inputs[held] @ ridge(inputs[~held], targets[~held], 10.0)
    return guess


def _by_later_actions(design: Design, actions: Actions, world: HeldOut) -> Matrix:
    """[N, 2]: the part of the later rewards that the later actions earned, on the targets' scale.

    A logger that repeats itself makes one action foretell later rewards, though it caused none.
    """
    earned = (world.mean() - world.mean(np.zeros_like(actions.taken)))[:, REWARD]
    scale = design.outcome_scale
    relative = scale[REWARD] / np.where(scale[_LATER] > 0, scale[_LATER], np.inf)
    return unexplained(centered(later(earned, design.offsets) * relative), design.inputs)
