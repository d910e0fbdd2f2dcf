"""Whole episodes as arrays: what training, evaluation and inspection work on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Bools, Floats, Hashes, Ints, owners_of, take_groups
from reagent_lite.data.choices import Choices, take_choices
from reagent_lite.data.hashing import hash_rows, mix
from reagent_lite.data.history import Arrivals, Windows
from reagent_lite.data.schema import Schema


@dataclass(frozen=True)
class Episodes:
    """E episodes of N rows in all. Row `i` was decided in `states[i]`.

    After those N states come the final states of truncated episodes, where the logs give them.
    """

    schema: Schema
    offsets: Ints
    """[E + 1]: the rows of each episode."""
    unit: Hashes
    """[E]: equal for the episodes of one unit."""
    from_start: Bools
    """[E]: the first row is the episode's real start."""
    terminal: Bools
    """[E]: the episode really ended. Otherwise it was truncated."""
    states: Floats
    """[S, features], encoded but not normalized."""
    next_state: Ints
    """[N]: an index into `states`; -1 if the row is terminal, or its next state is unknown."""
    time_diff: Floats
    """[N]; NaN where unknown."""
    reward: Floats
    """[N]"""
    metrics: dict[str, Floats]
    """[N] each; an absent value is 0."""
    propensity: Floats
    """[N]: the behavior policy's probability of the logged action; NaN where unknown."""
    choices: Choices | None
    """The possible actions in each of the S states; None for continuous actions."""
    action_index: Ints | None
    """[N]: the logged action's index among its state's choices."""
    action_values: Floats | None
    """[N, action features]: the logged continuous action."""
    sample_weight: Floats | None = None
    """[E]: how many episodes each stands for in down-sampled logs; None if they are not."""
    arrivals: Arrivals | None = None
    """When the rewards became known; None if each was known before the next decision."""
    windows: Windows | None = None
    """The earlier steps of each of the S states, if the schema has a history."""

    def __len__(self) -> int:
        return len(self.unit)

    @property
    def rows(self) -> int:
        return len(self.reward)

    @cached_property
    def episode_of_row(self) -> Ints:
        return owners_of(self.offsets)

    @property
    def row_weight(self) -> Floats | None:
        """[N]: the sample weight of each row's episode; None if the logs have no weights."""
        return None if self.sample_weight is None else self.sample_weight[self.episode_of_row]

    @cached_property
    def step(self) -> Ints:
        """[N]: the row's index in its episode, from 0."""
        return np.arange(self.rows) - self.offsets[self.episode_of_row]

    @cached_property
    def complete(self) -> Bools:
        """[N]: what follows the row is known. Any other row is only a state to bootstrap from."""
        return (self.next_state >= 0) | self.terminal[self.episode_of_row]

    @cached_property
    def chosen(self) -> Ints:
        """[N]: the logged action's position in `choices.candidates`."""
        assert self.choices is not None and self.action_index is not None
        return self.choices.offsets[: self.rows] + self.action_index

    @cached_property
    def previous_row(self) -> Ints:
        """[S]: the row that led to each state; -1 for an episode's first."""
        previous = np.full(len(self.states), -1)
        rows = np.flatnonzero(self.next_state >= 0)
        previous[self.next_state[rows]] = rows
        return previous

    @cached_property
    def episode_of_state(self) -> Ints:
        """[S]"""
        of_final = self.episode_of_row[self.previous_row[self.rows :]]
        return np.concatenate([self.episode_of_row, of_final])

    def earlier_row(self, lag: int) -> Ints:
        """[S]: the row `lag` steps before each state, from 1; -1 if its episode has none."""
        previous = self.previous_row
        return np.where((previous >= 0) & (self.step[previous] >= lag - 1), previous - lag + 1, -1)

    def known_reward(self, lag: int) -> Floats:
        """[S]: what was known in each state of the reward of `earlier_row(lag)`; NaN if nothing."""
        earlier = self.earlier_row(lag)
        states = np.flatnonzero(earlier >= 0)
        rows, known = earlier[states], np.full(len(self.states), np.nan)
        known[states] = self.arrivals.known(rows, states) if self.arrivals else self.reward[rows]
        return known

    def observations(self, states: Ints | slice = slice(None)) -> Floats:
        """What a policy takes in these states: their features, then any earlier steps."""
        if self.windows is None:
            return self.states[states]
        return np.hstack([self.states[states], self.windows.slots(states)])

    @cached_property
    def observation_keys(self) -> Hashes:
        """[S]: equal for the states whose observations are equal."""
        keys = hash_rows(self.states)
        if self.windows is not None:
            of_step = hash_rows(self.windows.steps)
            for index in self.windows.index.T:
                keys = mix(keys) + of_step[index]
            keys = mix(keys) + hash_rows(self.windows.reward)
        return keys

    def discounts(self, gamma: float, time_unit: float | None) -> Floats:
        """[N]: what the next state's value is multiplied by; 0 where there is no next state."""
        steps = np.ones(self.rows)
        if time_unit is not None:
            known = np.isfinite(self.time_diff)
            median = np.median(self.time_diff[known]) if known.any() else time_unit
            steps = np.where(known, self.time_diff, median) / time_unit
            steps = steps.clip(0)  # a clock that was set back must not give a discount above 1
        return np.where(self.next_state >= 0, gamma**steps, 0.0)

    def states_of(self, episodes: Ints) -> Ints:
        """The indices into `states` that `take(episodes)` keeps, in its order."""
        rows, _ = take_groups(self.offsets, episodes)
        final = self.next_state[self.offsets[episodes + 1] - 1]
        return np.concatenate([rows, final[final >= 0]])

    def take(self, episodes: Ints) -> "Episodes":
        """These episodes, each at most once."""
        rows, offsets = take_groups(self.offsets, episodes)
        states = self.states_of(episodes)
        moved = np.full(len(self.states) + 1, -1)  # the extra entry maps -1 to itself
        moved[states] = np.arange(len(states))
        return Episodes(
            schema=self.schema,
            offsets=offsets,
            unit=self.unit[episodes],
            from_start=self.from_start[episodes],
            terminal=self.terminal[episodes],
            states=self.states[states],
            next_state=moved[self.next_state[rows]],
            time_diff=self.time_diff[rows],
            reward=self.reward[rows],
            metrics={name: values[rows] for name, values in self.metrics.items()},
            propensity=self.propensity[rows],
            choices=take_choices(self.choices, states),
            action_index=None if self.action_index is None else self.action_index[rows],
            action_values=None if self.action_values is None else self.action_values[rows],
            sample_weight=None if self.sample_weight is None else self.sample_weight[episodes],
            arrivals=self.arrivals and self.arrivals.take(rows, states),
            windows=self.windows and self.windows.take(states),
        )
