"""The one rule by which a graph's outputs become action probabilities, for CPE and for serving."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from reagent_lite.arrays import Floats, Ints

_EDGE = 1e-7  # keeps an action at the very end of its range from mapping to infinity


class Exploration(BaseModel):
    """Exactly one of the first three is set. Greedy is an epsilon of 0."""

    model_config = ConfigDict(frozen=True)

    epsilon: float | None = None
    temperature: float | None = None
    noise: float | None = None
    tie_temperature: float | None = None
    """With `epsilon`, for a budget: the greedy choice is a softmax at this low temperature."""


def bcq_filter(q_values: Floats, imitation: Floats, offsets: Ints, threshold: float) -> Floats:
    """Discrete BCQ (Fujimoto et al. 2019): -inf for actions that the behavior policy rarely takes.

    Those are less than `threshold` times as likely as the likeliest, by the `imitation` logits.
    """
    supported = imitation >= _state_max(imitation, offsets) + np.log(threshold)
    return np.where(supported, q_values, -np.inf)


def probabilities(scores: Floats, offsets: Ints, exploration: Exploration) -> Floats:
    """The probability of each candidate, ragged like `scores`. Tied best scores share equally."""
    if exploration.temperature is not None:
        weights = np.exp((scores - _state_max(scores, offsets)) / exploration.temperature)
        result = weights / _state_sum(weights, offsets)
    else:
        epsilon = exploration.epsilon or 0.0
        if exploration.tie_temperature is None:
            best = (scores == _state_max(scores, offsets)).astype(np.float64)
        else:
            best = np.exp((scores - _state_max(scores, offsets)) / exploration.tie_temperature)
        greedy = best * ((1 - epsilon) / _state_sum(best, offsets))
        result = greedy + epsilon / _state_count(offsets)
    return np.asarray(result)


# Reductions over each state's candidates, repeated for each candidate. A single state, as in most
# requests, gets a scalar: array calls on a handful of numbers would cost as much as the network.


def _state_max(values: Floats, offsets: Ints) -> Any:
    if len(offsets) == 2:
        return values[values.argmax()]
    return np.maximum.reduceat(values, offsets[:-1]).repeat(offsets[1:] - offsets[:-1])


def _state_sum(values: Floats, offsets: Ints) -> Any:
    if len(offsets) == 2:
        return np.float64(sum(values.tolist()))
    return np.add.reduceat(values, offsets[:-1]).repeat(offsets[1:] - offsets[:-1])


def _state_count(offsets: Ints) -> Any:
    if len(offsets) == 2:
        return offsets.item(1)
    counts = offsets[1:] - offsets[:-1]
    return counts.repeat(counts)


@dataclass(frozen=True)
class SquashedNormal:
    """Continuous actions: tanh of a normal variable, stretched over [low, high]."""

    mean: Floats
    """[states, action features], before squashing."""
    std: float | Floats
    """For all action features, or for each. 0 is a deterministic policy, which has no density."""
    low: Floats
    high: Floats

    def sample(self, rng: np.random.Generator) -> Floats:
        """One action a state, in the user's units."""
        unit = np.tanh(self.mean + self.std * rng.standard_normal(self.mean.shape))
        fraction = (unit.clip(_EDGE - 1, 1 - _EDGE) + 1) / 2
        return np.asarray(self.low + fraction * (self.high - self.low))

    def log_density(self, actions: Floats) -> Floats:
        """[states]: the log density of one action a state, in the user's units."""
        varies = self.high > self.low  # a feature with one value is certain to take it
        half_width = np.where(varies, (self.high - self.low) / 2, 1)
        unit = ((actions - self.low) / half_width - 1).clip(_EDGE - 1, 1 - _EDGE)
        normal = -0.5 * ((np.arctanh(unit) - self.mean) / self.std) ** 2
        by_feature = normal - np.log(self.std * np.sqrt(2 * np.pi) * half_width * (1 - unit**2))
        by_feature = np.where(varies, by_feature, 0.0)
        inside = (actions >= self.low) & (actions <= self.high)
        total: Floats = np.where(inside, by_feature, -np.inf).sum(axis=1)
        return total
