"""The difference between the arms, within strata, with its confidence sequence."""

from dataclasses import dataclass

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.report import Interval
from reagent_lite.monitoring.sequences import ALPHA, critical_value
from reagent_lite.monitoring.trials import Trials


@dataclass(frozen=True)
class Contrast:
    """Each arm's mean outcome, and the candidate's less the control's."""

    control: Interval
    candidate: Interval
    lift: Interval


class Design:
    """What every outcome of the same trials shares.

    A stratum counts by n p (1 - p), the inverse of its variance, in both arms alike. So the lift is
    the coefficient of the arm in a regression with an intercept for each stratum.
    """

    def __init__(self, trials: Trials, decisions: Floats) -> None:
        """`decisions` is the number that each trial's outcome adds up."""
        self.trials = trials
        self._stratum, treated = trials.stratum, trials.is_candidate
        self._size = np.bincount(self._stratum)[self._stratum]
        self._fraction = self._mean(treated.astype(np.float64))
        self.weight: Floats = self._fraction * (1 - self._fraction)
        """[T]: p (1 - p), with the stratum's observed p. It is 0 where a stratum has one arm."""
        # The same units may go on earning for ever, so the sequence's clock counts decisions.
        self._information = float(self.weight @ decisions)

    @property
    def units(self) -> tuple[int, int]:
        """In the control and in the candidate: those with some in the other to be compared with."""
        unit, treated, compared = self.trials.unit, self.trials.is_candidate, self.weight > 0
        control, candidate = (np.bincount(unit[compared & arm]) for arm in (~treated, treated))
        return int(np.count_nonzero(control)), int(np.count_nonzero(candidate))

    def centered(self, values: Floats) -> Floats:
        return values - self._mean(values)

    def contrast(
        self, outcome: Floats, predicted: Floats | None = None, alpha: float = ALPHA
    ) -> Contrast:
        """Some stratum must have both arms. `predicted` must not depend on the trial's own arm."""
        explained = np.zeros(len(outcome)) if predicted is None else self.centered(predicted)
        adjusted, treated = outcome - explained, self.trials.is_candidate
        total = self.weight.sum()
        # The coefficient of each trial in the mean of its own arm.
        coefficient = np.where(treated, 1 - self._fraction, self._fraction) / total
        values = [float(coefficient[arm] @ adjusted[arm]) for arm in (~treated, treated)]
        lift = values[1] - values[0]

        degrees = np.sqrt(self._size / np.maximum(self._size - 1, 1))
        residual = self.centered(adjusted - lift * treated) * degrees
        critical = critical_value(self._information, alpha)

        def interval(value: float, influence: Floats, squared_coefficient: Floats) -> Interval:
            # A small arm may not yet have met the rare or large rewards that make its variance,
            # and look precise. The pooled variance stands in for them, and the arm's own counts
            # once it is larger, as it is right after a lucky run.
            own = np.square(np.bincount(self.trials.unit, influence)).sum()
            pooled = squared_coefficient @ np.square(residual)
            margin = critical * np.sqrt(max(own, pooled)) + 1e-12 * max(map(abs, values))
            return Interval(value=value, low=value - margin, high=value + margin)

        shared = self.weight / total * explained
        own = coefficient * residual
        of_control = self.weight * self._fraction / total**2
        of_candidate = self.weight * (1 - self._fraction) / total**2
        return Contrast(
            control=interval(values[0], own * ~treated + shared, of_control),
            candidate=interval(values[1], own * treated + shared, of_candidate),
            lift=interval(lift, np.where(treated, own, -own), of_control + of_candidate),
        )

    def _mean(self, values: Floats) -> Floats:
        """[T]: the mean of the trial's stratum."""
        return np.bincount(self._stratum, values)[self._stratum] / self._size
