"""What a live test has measured so far. `verdict` judges it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Bools, Codes, Floats
from reagent_lite.cpe.report import Interval
from reagent_lite.monitoring import adjustment
from reagent_lite.monitoring.lift import Contrast, Design
from reagent_lite.monitoring.maturity import Maturity, Waits, find_mature
from reagent_lite.monitoring.sequences import sample_ratio_p_value
from reagent_lite.monitoring.traffic import Traffic
from reagent_lite.monitoring.trials import find_trials
from reagent_lite.settings import Settings

CHECK_ALPHA = 0.001
"""The chance that a check of the assignment ever fails in a sound test."""


@dataclass(frozen=True)
class Earlier:
    """What the log shows from before the test."""

    waits: Waits = field(default_factory=Waits)
    reward: Floats | None = None
    """[units]: what each unit had earned."""


@dataclass(frozen=True)
class Measurement:
    """The reward, or a metric, added up for each trial that is counted."""

    values: Floats
    """[N]: for each decision, and 0 for those that are not counted."""
    outcome: Floats
    predicted: Floats
    contrast: Contrast

    @property
    def events(self) -> int:
        """The trials whose outcome is not the commonest one."""
        rounded = np.round(self.outcome / (np.abs(self.outcome).max() or 1.0), 9)
        return len(rounded) - int(np.unique(rounded, return_counts=True)[1].max())


class Analysis:
    def __init__(
        self, traffic: Traffic, settings: Settings, earlier: Earlier | None = None
    ) -> None:
        self.traffic, self.settings, self.gate = traffic, settings, settings.gate
        self._earlier = earlier or Earlier()
        self.assigned = find_trials(traffic)
        """Every trial, also those that are too young to be counted."""
        self.maturity = Maturity(np.ones(len(traffic), dtype=bool))
        self.signals, self.window = limited_signals(traffic, settings), settings.feedback.window
        if len(traffic):
            self.maturity = find_mature(traffic, self.signals, self.window, self._earlier.waits)
        self.trials = self.assigned.take(self.maturity.counted[self.assigned.first_row])
        self._decisions = self.trials.totals(self.maturity.counted.astype(np.float64))
        self.design = Design(self.trials, self._decisions)
        self._metrics: dict[str, Measurement | None] = {}

    @cached_property
    def reward(self) -> Measurement | None:
        """None until some stratum has both arms."""
        return self.measure(self.traffic.reward)

    def metric(self, name: str) -> Measurement | None:
        if name not in self._metrics:
            values = self.traffic.metrics.get(name)
            self._metrics[name] = None if values is None else self.measure(values)
        return self._metrics[name]

    def measure(self, values: Floats) -> Measurement | None:
        """Compare the arms by the sum of any value that each decision has."""
        if not self.design.weight.any():
            return None
        values = values * self.maturity.counted
        outcome = self.trials.totals(values)
        # Without the arm's own effect, which no covariate should be fitted to.
        plain_lift = self.design.contrast(outcome).lift.value
        target = self.design.centered(outcome - plain_lift * self.trials.is_candidate)
        predicted = adjustment.predict(target, self._covariates, self.trials.unit)
        return Measurement(values, outcome, predicted, self.design.contrast(outcome, predicted))

    def at_share(self, share: float) -> tuple[Design, Contrast | None]:
        """The trials at one share alone, and the arms' rewards in them."""
        kept = self.trials.share == share
        design = Design(self.trials.take(kept), self._decisions[kept])
        if self.reward is None or not design.weight.any():
            return design, None
        return design, design.contrast(self.reward.outcome[kept], self.reward.predicted[kept])

    def part_of(self, measurement: Measurement, decisions: Bools) -> Contrast:
        """The arms in only the amounts of these decisions."""
        return self.design.contrast(self.trials.totals(measurement.values * decisions))

    @cached_property
    def episodes_per_unit(self) -> float:
        """In the control. The gate's limits are for an episode, so they are multiplied by this."""
        control = ~self.trials.is_candidate
        begins = np.zeros(len(self.traffic))
        begins[self.traffic.first_rows] = 1
        begins[self.trials.first_row] = 1
        counted = (begins * self.maturity.counted)[self.trials.rows]
        at_own_share = (
            self.traffic.share[self.trials.rows] == self.trials.share[self.trials.trial_of_row]
        )
        episodes = np.bincount(self.trials.trial_of_row, counted * at_own_share, len(self.trials))
        weight = self.design.weight * control
        return round(float(np.average(episodes, weights=weight)), 6) if weight.any() else 1.0

    @cached_property
    def sample_ratio_p_value(self) -> float:
        stratum = self.assigned.stratum
        units = np.bincount(stratum)
        candidates = np.bincount(stratum[self.assigned.is_candidate], minlength=len(units))
        probability = np.bincount(stratum, self.assigned.probability) / units
        return sample_ratio_p_value(units, candidates, probability)

    @cached_property
    def imbalance(self) -> Interval | None:
        """How the arms differ in the reward that was predicted before assignment: 0 if sound."""
        if self.reward is None:
            return None
        return self.design.contrast(self.reward.predicted, alpha=CHECK_ALPHA).lift

    @cached_property
    def _covariates(self) -> Codes:
        return adjustment.covariates_of(self.traffic, self.trials, self._earlier.reward)


def limited_signals(traffic: Traffic, settings: Settings) -> list[Floats]:
    """What the verdict rests on: the reward, and each metric that has a limit of any kind."""
    limited = settings.limited_metrics
    return [traffic.reward, *(each for name, each in traffic.metrics.items() if name in limited)]
