"""What a value model says of one policy, and what its residuals say of the model."""

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.estimators import Values, residuals, row_mean
from reagent_lite.cpe.intervals import Estimate, mean
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.weights import Weights

_TREE_ERROR = 0.05  # of the value past the cuts, as a standard deviation


class Predictions:
    """A model's view of one policy on the scored rows. The last axis is that of the signals.

    The model's error in a value is estimated by its residuals on these rows, each counted by how
    much more the policy visits its cell than the logs do (Kallus and Uehara 2020).
    """

    def __init__(self, problem: Problem, *, exact: bool) -> None:
        self._problem, self._exact = problem, exact
        rows, signals = len(problem.rows), problem.signals.shape[1]
        self.q, self.v = np.zeros((2, rows, signals))
        self.tail = np.zeros((len(problem.scored), signals))
        self.action_reward, self.policy_reward = np.zeros((2, rows))
        self.visits_now, self.visits_from_start, self.visits_past_cuts = np.zeros((3, rows))
        self.converged = True

    def values(self, signal: int = 0) -> Values:
        q, v, tail = (np.ascontiguousarray(x[:, signal]) for x in (self.q, self.v, self.tail))
        return Values(q, v, tail, self._error(self.visits_past_cuts, signal))

    def start_error(self, signal: int = 0) -> Estimate:
        """What must be added to DM."""
        return mean(self._error(self.visits_from_start, signal))

    def reward_error(self) -> Estimate:
        """What must be added to the mean of `policy_reward`."""
        reward = self._problem.signals[self._problem.rows, 0]
        return row_mean(self._problem.steps, self.visits_now * (reward - self.action_reward))

    def tail_bias(self, weights: Weights | None, signal: int = 0) -> Estimate:
        """Zero, with the variance of a bias that no weight corrects: the model's, past the cuts.

        The model is taken to go on erring there as it does on the last steps before them. Trees
        also blur the states, and so are granted no more than a fixed precision there.
        """
        problem, steps = self._problem, self._problem.steps
        nothing = np.zeros(len(steps))
        if not problem.cut.any():
            return Estimate(0.0, nothing)
        late = steps.step >= 2 * int(np.median(steps.lengths[problem.cut])) // 3
        mass = late * steps.worth * (weights.shares if weights else 1.0)
        visits = self.visits_past_cuts.sum() / len(steps)
        drift = self._error(mass * visits / (mass.sum() or 1.0), signal)
        reached = weights.shares[steps.last] if weights else 1 / len(steps)
        tails = float((reached * steps.worth[steps.last]) @ self.tail[:, signal])
        beyond_noise = max(float(drift.sum() ** 2 - drift @ drift), 0.0)
        return Estimate(0.0, nothing, beyond_noise, 0.0 if self._exact else _TREE_ERROR * tails)

    def _error(self, visits: Floats, signal: int) -> Floats:
        steps, reward = self._problem.steps, self._problem.signals[self._problem.rows, signal]
        q, v, tail = (x[:, signal] for x in (self.q, self.v, self.tail))
        return steps.total(visits * residuals(steps, reward, Values(q, v, tail, 0 * tail)))
