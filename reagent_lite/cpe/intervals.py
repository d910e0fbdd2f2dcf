"""Estimates that know what each episode did to them, and their intervals over whole units."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from reagent_lite.arrays import Floats, Ints


@dataclass(frozen=True)
class Estimate:
    """A value with its sampling error. Sums and differences are paired by episode."""

    value: float
    influence: Floats
    """[E]: how far each episode pulls the value, to first order."""
    unseen_variance: float = 0.0
    """What the sample hides when its heaviest weights happen to meet no surprise."""
    shared_error: float = 0.0
    """The standard deviation of an error that all estimates make together, with its sign here."""

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value + other.value,
            self.influence + other.influence,
            self.unseen_variance + other.unseen_variance,
            self.shared_error + other.shared_error,
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(
            -other.value, -other.influence, other.unseen_variance, -other.shared_error
        )


def mean(values: Floats) -> Estimate:
    """The average of one number an episode."""
    value = float(values.mean())
    return Estimate(value, (values - value) / len(values))


def standard_error(estimate: Estimate, units: Ints) -> float:
    """`units` numbers each episode's unit from 0, without gaps. One unit gives infinity."""
    pulls = np.bincount(units, estimate.influence)
    if len(pulls) < 2:
        return np.inf
    sampling = pulls @ pulls * len(pulls) / (len(pulls) - 1)
    return float(np.sqrt(sampling + estimate.unseen_variance + estimate.shared_error**2))


def bounds(estimate: Estimate, units: Ints, level: float = 0.95) -> tuple[float, float]:
    """The interval that resampling whole units would give, in closed form.

    Rare rewards and heavy weights make a normal interval too short, in two ways. The variance
    rests on a few units, so Student's t gets Satterthwaite's degrees of freedom. And the mean is
    skewed, so its long side gets the Cornish-Fisher term of a studentized mean (Hall 1992).
    """
    error = standard_error(estimate, units)
    if error == 0 or not np.isfinite(error):
        return estimate.value - error, estimate.value + error
    pulls = np.bincount(units, estimate.influence) / error
    squares = pulls * pulls
    unsteadiness = float(squares @ squares - squares.sum() ** 2 / len(pulls))
    freedom = min(len(pulls) - 1, 2 / max(unsteadiness, 1e-12))
    reach = float(stdtrit(freedom, (1 + level) / 2))
    skew = float(squares @ pulls) * (2 * min(reach, 2.0) ** 2 + 1) / 6
    return (
        estimate.value - (reach + max(-skew, 0)) * error,
        estimate.value + (reach + max(skew, 0)) * error,
    )
