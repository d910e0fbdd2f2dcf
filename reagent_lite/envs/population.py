"""Simulating many units side by side under a hand-written rule: their logs, and true values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Ints

Columns = dict[str, NDArray[Any]]
"""Arrays by name, with an entry for each unit."""
BatchPolicy = Callable[[Columns], Floats]
"""From the units' features to their action probabilities, [units, actions]."""


class Outcome(NamedTuple):
    """What one step brings each unit."""

    reward: Floats
    expected_reward: Floats
    ending_probability: Floats


class Population(ABC):
    """A problem whose steps are array operations, so that a policy's true value is cheap."""

    actions: ClassVar[tuple[str, ...]]
    horizon: int
    """The steps over which a value is summed. Little of it lies beyond them."""

    @abstractmethod
    def start(self, units: int, rng: np.random.Generator) -> Columns:
        """The state of new units, hidden parts included."""

    @abstractmethod
    def observe(self, state: Columns) -> Columns:
        """The features that a policy sees."""

    @abstractmethod
    def rule(self, features: Columns) -> Ints:
        """The hand-written rule's action."""

    @abstractmethod
    def step(self, state: Columns, action: Ints, rng: np.random.Generator) -> Outcome:
        """Put new arrays into `state`. What is drawn from `rng` must not depend on the actions."""

    def exploring(self, choose: Callable[[Columns], Ints], epsilon: float) -> BatchPolicy:
        """The policy that takes the chosen action, or with probability `epsilon` a uniform one."""
        count = len(self.actions)
        return lambda features: epsilon / count + (1 - epsilon) * np.eye(count)[choose(features)]

    def returns(
        self, state: Columns, policy: BatchPolicy, rng: np.random.Generator, gamma: float
    ) -> Floats:
        """Each unit's discounted return from this state.

        Rewards are averaged and endings become discounts, so neither adds noise.
        """
        state, total, weight = dict(state), np.zeros(1), np.ones(1)
        for _ in range(self.horizon):
            outcome = self.step(state, _sample(policy(self.observe(state)), rng), rng)
            total = total + weight * outcome.expected_reward
            weight = weight * gamma * (1 - outcome.ending_probability)
        return total

    def value(self, policy: BatchPolicy, units: int = 2000, gamma: float = 0.99) -> float:
        """The mean return of new units. Every policy meets the same units and the same luck."""
        rng = np.random.default_rng(2**31)
        return float(self.returns(self.start(units, rng), policy, rng, gamma).mean())

    def logs(self, policy: BatchPolicy, units: int, window: int, seed: int = 0) -> pa.Table:
        """The decisions of `window` steps, whose end truncates every episode that is still going.

        Of the units, 40% arrive during the window. `sequence_number` counts from its start.
        """
        rng = np.random.default_rng(seed)
        state, steps = self.start(units, rng), []
        arrival = np.where(rng.random(units) < 0.4, rng.integers(window, size=units), 0)
        active = np.ones(units, dtype=bool)
        for step in range(window):
            features = self.observe(state)
            probabilities = policy(features)
            action = _sample(probabilities, rng)
            outcome = self.step(state, action, rng)
            ended = rng.random(units) < outcome.ending_probability
            columns = {
                "mdp_id": np.arange(units).astype(str),
                "sequence_number": arrival + step,
                "state_features": pa.StructArray.from_arrays(features.values(), list(features)),
                "action": np.take(self.actions, action),
                "action_probability": probabilities[np.arange(units), action],
                "reward": outcome.reward,
                "terminal": ended,
            }
            steps.append(pa.table(columns).filter(active))
            active = active & ~ended & (arrival + step + 1 < window)
        return pa.concat_tables(steps)


def _sample(probabilities: Floats, rng: np.random.Generator) -> Ints:
    below = probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))
    return np.asarray(below.sum(axis=1))
