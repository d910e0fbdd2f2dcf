"""From a trained policy to the best one within the limits, by policy iteration on the Lagrangian.

With multipliers m, the Lagrangian's Q-value is the trained one, less m times the metrics of this
and later decisions, less the Q-value that those later decisions give up. The first round prices
only the decision itself. Each further round adds what follows under the policy of the one before.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from reagent_lite.arrays import Bools, Floats
from reagent_lite.budgets import multipliers as dual
from reagent_lite.budgets.occupancy import Forecast, Occupancy
from reagent_lite.budgets.policies import ContinuousPolicies, FinitePolicies, PricedPolicies
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.cpe import intervals
from reagent_lite.cpe.problem import Distribution, Problem, build_problem
from reagent_lite.cpe.report import TradeOff
from reagent_lite.cpe.selection import score_policies
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.plan import Plan
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.pricing import Pricing

CURVE_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
"""Where a trade-off curve has points, from the least that a metric can be to the most."""

_MAX_ROUNDS = 4
_CLEARLY_LESS = 0.98
_MARGIN_COST = 0.02  # of the return
_PARTITIONS = 4
_MAX_FORECASTS = 8  # in one round
_PRECISION = 0.01  # of a limit, or of the metric's standard deviation if that is less
_SAMPLED_CANDIDATES, _MIN_SAMPLED_STATES, _MAX_SAMPLED_STATES = 100_000, 4000, 20_000


@dataclass(frozen=True)
class _Trial:
    multipliers: Floats
    forecast: Forecast


class Budget:
    """Construction does the search. The episodes must not include the test episodes."""

    def __init__(
        self, policy: PolicyNetwork, plan: Plan, episodes: Episodes, validation: Bools
    ) -> None:
        self._plan, self._settings, self._validation = plan, plan.settings, validation
        limits = self._settings.constraints
        self._episodes = replace(
            episodes, metrics={name: episodes.metrics[name] for name in limits}
        )
        self._limits = self._aims = np.array(list(limits.values()))
        spread = np.array([values.std() or 1.0 for values in self._episodes.metrics.values()])
        self._precision = _PRECISION * np.abs(self._limits).clip(_PRECISION * spread, spread)
        self._rng = np.random.default_rng(self._settings.seed)
        with torch.random.fork_rng([]):
            torch.manual_seed(self._settings.seed)
            kind = FinitePolicies if policy.inputs.space.finite else ContinuousPolicies
            self._policies: PricedPolicies = kind(
                policy, self._episodes, validation, plan.exploration
            )
            self._chosen = self._iterate()

    @property
    def pricing(self) -> Pricing | None:
        """None if the trained policy keeps the limits as it is."""
        if not self._chosen.multipliers.any():
            return None
        self._policies.pricing.multipliers.copy_(torch.from_numpy(self._chosen.multipliers))
        return self._policies.pricing

    @property
    def exploration(self) -> Exploration:
        return self._policies.exploration

    @cached_property
    def broken(self) -> dict[str, float]:
        """The estimated mean of each metric that no multipliers kept within its limit."""
        means = self._chosen.forecast.means
        found = zip(self._episodes.metrics, means, self._limits + self._precision, strict=True)
        return {name: float(mean) for name, mean, most in found if mean > most}

    def trade_offs(self) -> dict[str, list[TradeOff]]:
        """For each metric, the policies that differ from the chosen one in its multiplier."""
        return {name: self._curve(index) for index, name in enumerate(self._episodes.metrics)}

    def _iterate(self) -> _Trial:
        episodes, policies = self._episodes, self._policies
        is_sequential = bool((episodes.next_state >= 0).any())
        # Cells are grown for a first guess, which meets the limits in the logged states.
        weights = np.ones(episodes.rows) if episodes.row_weight is None else episodes.row_weight
        multipliers = self._solve(self._means_in(weights), self._aims, np.zeros_like(self._aims))
        guide = policies.predict(multipliers)
        future = np.hstack([guide.metrics, self._logged_metrics()])
        if is_sequential:
            self._grow_cells(multipliers, future, 1)
            future = self._model.values(self._model.forecast(guide))[:, :-1]
        self._grow_cells(multipliers, future, _PARTITIONS)

        trial = self._meet_aims(self._try(multipliers))
        if is_sequential:
            trial = self._look_ahead(trial)
        self._aims = self._limits - self._margins(trial)
        return self._meet_aims(trial)

    def _look_ahead(self, trial: _Trial) -> _Trial:
        """Further rounds, for as long as each is clearly better than the one before."""
        policies, model = self._policies, self._model
        for _ in range(_MAX_ROUNDS - 1):
            if not trial.multipliers.any() and self._excess(trial) <= 1:
                break
            weights = copy.deepcopy(policies.pricing.state_dict())
            effects = model.later_effects(trial.forecast, model.values(trial.forecast))
            fitted_at = trial.multipliers if trial.multipliers.any() else policies.usual_multipliers
            policies.look_ahead(effects, self._episodes.complete, fitted_at)
            later = self._meet_aims(self._try(trial.multipliers))
            if not self._is_better(later, trial):
                policies.restore(weights)
                break
            trial = later
        return trial

    def _is_better(self, trial: _Trial, other: _Trial) -> bool:
        """Nearer to the limits, or as near with less regret."""
        own, others = (max(self._excess(each), 1) for each in (trial, other))
        if min(own, others) < _CLEARLY_LESS * max(own, others):
            return own < others
        return trial.forecast.regret < _CLEARLY_LESS * other.forecast.regret

    def _margins(self, trial: _Trial) -> Floats:
        """How far below its limit each metric is aimed: one standard error of its estimate.

        It is no more than the limit's tolerance, and costs no more than a small part of the return.
        """
        forecast = trial.forecast
        errors = self._model.standard_errors(forecast, self._model.values(forecast))
        tolerance = self._settings.gate.constraint_tolerance * np.abs(self._limits)
        affordable = _MARGIN_COST * abs(forecast.mean_reward) / trial.multipliers.clip(1e-100)
        return np.asarray(np.min([errors, tolerance, affordable], axis=0))

    def _meet_aims(self, trial: _Trial) -> _Trial:
        """Newton's method, with the states that the last policy visits standing in for the next's.

        Its steps are scaled by how far the last one fell short or overshot.
        """
        trials, gain = [trial], np.ones_like(self._aims)
        while len(trials) < _MAX_FORECASTS and self._miss(trial) > 1:
            means = self._means_in(trial.forecast.visits)
            before = means(trial.multipliers)
            aims = before + gain * (self._aims - trial.forecast.means)
            multipliers = self._solve(means, aims, trial.multipliers)
            expected = means(multipliers) - before
            if (np.abs(expected) < 0.1 * gain * self._precision).all():
                break  # the metrics can go no lower
            trials.append(trial := self._try(multipliers))
            actual = trial.forecast.means - trials[-2].forecast.means
            informative = (np.abs(actual) > self._precision) & (expected * actual > 0)
            gain[informative] = (expected[informative] / actual[informative]).clip(0.2, 5)
        return min(trials, key=lambda each: (max(self._excess(each), 1), self._miss(each)))

    def _excess(self, trial: _Trial) -> float:
        """How far a metric is above its aim, in units of the search's precision."""
        return float(((trial.forecast.means - self._aims) / self._precision).max())

    def _miss(self, trial: _Trial) -> float:
        """The same, or how far one is below its aim though it has a price."""
        errors = (trial.forecast.means - self._aims) / self._precision
        return float(np.where(trial.multipliers > 0, np.abs(errors), errors).max())

    def _try(self, multipliers: Floats) -> _Trial:
        return _Trial(multipliers, self._model.forecast(self._policies.predict(multipliers)))

    def _solve(self, means: dual.Means, aims: Floats, start: Floats) -> Floats:
        usual = self._policies.usual_multipliers
        return dual.solve(means, aims, usual, start, self._precision / 10)

    def _means_in(self, visits: Floats) -> dual.Means:
        choices, count = self._episodes.choices, _MIN_SAMPLED_STATES
        if choices is not None:
            fitting = _SAMPLED_CANDIDATES * len(self._episodes.states) // len(choices.candidates)
            count = int(np.clip(fitting, _MIN_SAMPLED_STATES, _MAX_SAMPLED_STATES))
        return self._policies.metrics_in(dual.systematic_sample(visits, count))

    def _logged_metrics(self) -> Floats:
        """[S, M], with each final state standing in for the row that led to it."""
        episodes = self._episodes
        rows = np.append(np.arange(episodes.rows), episodes.previous_row[episodes.rows :])
        return np.column_stack([values[rows] for values in episodes.metrics.values()])

    def _grow_cells(self, multipliers: Floats, future: Floats, partitions: int) -> None:
        policies, everything = self._policies, np.ones(len(self._episodes), dtype=bool)

        def problem_of(policy: Distribution) -> Problem:
            normalization = self._plan.normalization
            return build_problem(
                self._episodes, everything, [policy], normalization, self._settings
            )

        guide = policies.predict(multipliers)
        self._model = Occupancy(
            problem_of, guide, policies.of_logged_actions, future, partitions, self._rng
        )

    def _curve(self, index: int) -> list[TradeOff]:
        chosen, usual = self._chosen, self._policies.usual_multipliers[index]
        means = self._means_in(chosen.forecast.visits)
        least, most = dual.mean_range(means, chosen.multipliers, index, usual)
        aims = (least + share * (most - least) for share in CURVE_SHARES[:-1])
        others = {
            0.0,
            *(dual.solve_one(means, chosen.multipliers, index, aim, usual) for aim in aims),
        }
        is_own = np.arange(len(self._limits)) == index
        own = float(chosen.multipliers[index])
        points = {own: (chosen.forecast.prediction.distribution, chosen.forecast.means[index])}
        for multiplier in sorted(others - {own}):
            forecast = self._try(np.where(is_own, multiplier, chosen.multipliers)).forecast
            points[multiplier] = forecast.prediction.distribution, forecast.means[index]

        policies = [policy for policy, _ in points.values()]
        normalization = self._plan.normalization
        scores = score_policies(
            self._episodes, self._validation, policies, normalization, self._settings
        )
        curve = []
        for (multiplier, (_, mean)), score in zip(points.items(), scores, strict=True):
            gain = None
            if score.paired and scores[0].paired:
                gap = intervals.difference(score.paired[0], scores[0].paired[0])
                gain = intervals.interval(gap, score.paired[1], (-np.inf, np.inf))
            curve.append(
                TradeOff(
                    multiplier=multiplier,
                    per_decision=mean,
                    value=score.value,
                    gain=gain,
                    chosen=multiplier == own,
                )
            )
        return sorted(curve, key=lambda point: -point.multiplier)
