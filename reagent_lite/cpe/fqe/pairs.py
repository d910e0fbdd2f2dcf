"""A problem's state-action pairs, as an aggregation sees them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Hashes, Ints
from reagent_lite.cpe.problem import Problem
from reagent_lite.data.hashing import hash_rows, mix


@dataclass(frozen=True)
class Pairs:
    problem: Problem
    history: Floats | None = None
    """[S, width]: further features of each state."""
    step_scale: tuple[float, float] | None = None
    """If the step is a feature too, the mean and the standard deviation that standardize it."""

    @cached_property
    def step(self) -> Ints:
        """[S]"""
        episodes = self.problem.episodes
        step = np.zeros(len(episodes.states), dtype=np.int64)
        has_next = episodes.next_state >= 0
        step[episodes.next_state[has_next]] = episodes.step[has_next] + 1
        return step

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """[S, width]"""
        features = self.problem.features
        if self.history is not None:
            features = np.hstack([features, self.history.astype(np.float32)])
        if self.step_scale:
            mean, deviation = self.step_scale
            scaled = (self.step - mean) / deviation
            features = np.column_stack([features, scaled.astype(np.float32)])
        return features

    @cached_property
    def state_keys(self) -> Hashes:
        """[S]: equal for equal states."""
        keys = self.problem.episodes.observation_keys
        if self.history is not None:
            keys = mix(keys) + hash_rows(self.history)
        if self.step_scale:
            keys = mix(keys + self.step.astype(np.uint64))
        return keys

    def keys(self, candidates: Ints | slice) -> Hashes:
        """Equal for equal pairs. The actions must not be continuous."""
        assert self.problem.episodes.choices is not None
        actions = self.problem.episodes.choices.candidates[candidates]
        states = self.state_keys[self.problem.candidate_state[candidates]]
        return mix(states) + hash_rows(actions.reshape(len(actions), -1))
