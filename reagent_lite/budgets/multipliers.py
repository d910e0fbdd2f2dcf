"""The search for the least multipliers at which M metrics are within their aims."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq

from reagent_lite.arrays import Floats, Ints

Means = Callable[[Floats], Floats]
"""From multipliers [M] to the metrics' means [M]. Each mean falls as its own multiplier rises."""

_SMALL, _LARGEST = 0.01, 1000.0  # in units of the usual multiplier
_NEARLY_ALL = 0.99
_MAX_ROUNDS = 16


def solve(means: Means, aims: Floats, usual: Floats, start: Floats, tolerance: Floats) -> Floats:
    """Coordinate descent on the dual. A multiplier is 0 if its metric is within its aim."""

    def sweep(multipliers: Floats) -> Floats:
        multipliers = multipliers.copy()
        for index, aim in enumerate(aims):
            multipliers[index] = solve_one(means, multipliers, index, aim, usual[index])
        return multipliers

    current = sweep(start)
    for _ in range(_MAX_ROUNDS if len(aims) > 1 else 0):
        errors = means(current) - aims
        if (np.where(current > 0, np.abs(errors), errors) <= tolerance).all():
            break
        following = sweep(current)
        if np.allclose(following, current, rtol=1e-4, atol=0):  # some aim is out of reach
            break
        current = sweep(_along(means, aims, usual, following, following - current))
    return current


def _along(means: Means, aims: Floats, usual: Floats, start: Floats, direction: Floats) -> Floats:
    """The dual's minimum on a line.

    Where several actions tie, the dual has a narrow valley, down which each sweep only creeps.
    """

    def descent(distance: float) -> float:
        return float(direction @ (means((start + distance * direction).clip(0)) - aims))

    moves = direction != 0
    room = np.where(direction > 0, _LARGEST * usual - start, start)
    furthest = float((room[moves] / np.abs(direction[moves])).min())
    if descent(0) <= 0:
        return start
    distance = furthest if descent(furthest) >= 0 else brentq(descent, 0, furthest, xtol=1e-2)
    return (start + distance * direction).clip(0)


def solve_one(means: Means, multipliers: Floats, index: int, aim: float, usual: float) -> float:
    """One multiplier, with the others fixed.

    If none meets the aim, it is the one that gets nearly all of the possible fall. A larger one
    would only let the regression's errors choose among the cheapest actions.
    """
    trial = multipliers.copy()

    def mean(position: float) -> float:
        trial[index] = _SMALL * usual * np.expm1(position)  # linear near 0, then logarithmic
        return float(means(trial)[index])

    end = float(np.log1p(_LARGEST / _SMALL))
    if (most := mean(0.0)) <= aim:
        return 0.0
    if (least := mean(end)) >= most:
        return 0.0
    if least >= aim:
        aim = most - _NEARLY_ALL * (most - least)
    mean(brentq(lambda position: mean(position) - aim, 0.0, end, xtol=1e-6))
    return float(trial[index])


def mean_range(means: Means, multipliers: Floats, index: int, usual: float) -> tuple[float, float]:
    """The least and the most of one metric, as its multiplier varies."""
    is_own = np.arange(len(multipliers)) == index
    least, most = (means(np.where(is_own, m, multipliers))[index] for m in (_LARGEST * usual, 0))
    return float(least), float(most)


def systematic_sample(weights: Floats, count: int) -> Ints:
    """Indexes in proportion to the weights, with less noise than independent draws have."""
    ends = weights.cumsum()
    return np.asarray(np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / count)))
