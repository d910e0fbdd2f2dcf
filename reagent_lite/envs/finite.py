"""Finite MDPs, whose exact values are the truth that learners and estimators are tested against.

A policy is an array [S, A] of probabilities. In logs the state is `{"state": s}`, and an action
is its number as text or, if parametric, `{"id": a}`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.actions import Parametric
from reagent_lite.data.choices import Choices
from reagent_lite.data.encode import encode_features
from reagent_lite.output import PathLike


@dataclass(frozen=True)
class FiniteMdp:
    """An MDP of S states and A actions, given by its arrays."""

    transitions: Floats
    """[S, A, S]: the distribution of the next state, given that the episode goes on."""
    rewards: Floats
    """[S, A]: the mean reward."""
    endings: Floats
    """[S, A]: the probability that the episode terminates."""
    mask: Bools
    """[S, A]: the action mask."""
    start: Floats
    """[S]: the distribution of the first state."""
    reward_noise: float = 0.0
    """The standard deviation of a logged reward about its mean."""

    def uniform_policy(self) -> Floats:
        policy: Floats = self.mask / self.mask.sum(axis=1, keepdims=True)
        return policy

    def q_values(self, policy: Floats, gamma: float) -> Floats:
        """[S, A]: the expected discounted return of each action, with `policy` after it."""
        discounted = self._discounted_transitions(gamma)
        moves = np.einsum("sa,sat->st", policy, discounted)
        values = np.linalg.solve(np.eye(len(moves)) - moves, (policy * self.rewards).sum(axis=1))
        q_values: Floats = self.rewards + discounted @ values
        return q_values

    def value(self, policy: Floats, gamma: float, horizon: int | None = None) -> float:
        """The expected discounted return from the start, of all steps or of the first `horizon`."""
        if horizon is None:
            return float(self.start @ (policy * self.q_values(policy, gamma)).sum(axis=1))
        discounted, values = self._discounted_transitions(gamma), np.zeros(len(self.start))
        for _ in range(horizon):
            values = (policy * (self.rewards + discounted @ values)).sum(axis=1)
        return float(self.start @ values)

    def best_policy(self, gamma: float, epsilon: float = 0.0) -> Floats:
        """The optimal policy, by policy iteration, with this share of uniform exploration."""
        policy = self.uniform_policy()
        while True:
            q_values = self.q_values(policy, gamma)
            allowed = np.where(self.mask, q_values, -np.inf)
            gains = allowed.max(axis=1) - (policy * q_values).sum(axis=1)
            better = gains > 1e-10 * (1 + np.abs(q_values).max())
            if not better.any():
                return (1 - epsilon) * policy + epsilon * self.uniform_policy()
            policy[better] = np.eye(policy.shape[1])[allowed.argmax(axis=1)[better]]

    def optimum(self, gamma: float, horizon: int | None = None) -> float:
        """The greatest `value`. With a horizon, the best policy may depend on the step."""
        if horizon is None:
            return self.value(self.best_policy(gamma), gamma)
        discounted, values = self._discounted_transitions(gamma), np.zeros(len(self.start))
        for _ in range(horizon):
            values = np.where(self.mask, self.rewards + discounted @ values, -np.inf).max(axis=1)
        return float(self.start @ values)

    def policy_of(self, bundle: PathLike) -> Floats:
        """The probabilities that a bundle, trained on `logs`, serves in each state."""
        loaded = Bundle(bundle)
        inputs = loaded.manifest.inputs
        _, actions = np.nonzero(self.mask)
        if isinstance(inputs.action_space, Parametric):
            candidates = encode_features(_structs("id", actions), inputs.action_features)
        else:
            candidates = np.array([inputs.actions.index(str(action)) for action in actions])
        states = encode_features(
            _structs("state", np.arange(len(self.start))), inputs.state_features
        )
        policy = np.zeros(self.mask.shape)
        choices = Choices(offsets_of(self.mask.sum(axis=1)), candidates)
        policy[self.mask] = loaded.score(states, choices)[1]
        return policy

    def logs(
        self,
        policy: Floats,
        *,
        rows: int | None = None,
        episodes: int | None = None,
        seed: int = 0,
        max_steps: int = 1000,
        parametric: bool = False,
    ) -> pa.Table:
        """Simulate logs under a behavior policy.

        Args:
            policy: [S, A] probabilities.
            rows: How many rows to log. Give this or `episodes`.
            episodes: How many episodes to log.
            seed: Seeds the simulation.
            max_steps: Truncate an episode at this length. Its last row holds the final state.
            parametric: Log actions as candidates with the feature `id`, rather than as names.

        Example:
            >>> mdp = random_mdp(seed=0)
            >>> logs = mdp.logs(mdp.uniform_policy(), rows=10_000)
        """
        if (rows is None) == (episodes is None):
            raise ValueError("give either rows or episodes")
        rng = np.random.default_rng(seed)
        batches = [self._simulate(policy, episodes or 16, max_steps, rng)]
        while rows is not None and (logged := sum(batch.shape[1] for batch in batches)) < rows:
            started = sum(np.count_nonzero(batch[0] == 0) for batch in batches)
            more = int((rows - logged) * started / logged) + 16  # by the mean length so far
            batches.append(self._simulate(policy, more, max_steps, rng))
        step, state, action, next_state = np.concatenate(batches, axis=1)[:, :rows]
        terminal = next_state < 0
        truncated = np.append(step[1:] == 0, True) & ~terminal
        noise = self.reward_noise * rng.standard_normal(len(step))

        def named(actions: Ints) -> pa.Array:
            return _structs("id", actions) if parametric else pa.array(actions).cast(pa.string())

        offsets, possible = offsets_of(self.mask.sum(axis=1)), np.nonzero(self.mask)[1]
        possible_actions = pa.ListArray.from_arrays(offsets, named(possible))
        final = pa.array(next_state, mask=~truncated)
        return pa.table(
            {
                "mdp_id": [f"{seed}-{number}" for number in np.cumsum(step == 0).tolist()],
                "sequence_number": step,
                "state_features": _structs("state", state),
                "action": named(action),
                "action_probability": policy[state, action],
                "possible_actions": possible_actions.take(state),
                "action_index": self.mask.cumsum(axis=1)[state, action] - 1,
                "action_probabilities": self.column(policy, state),
                "reward": self.rewards[state, action] + noise,
                "terminal": terminal,
                "next_state_features": _structs("state", np.arange(len(self.start))).take(final),
                "possible_next_actions": possible_actions.take(final),
            }
        )

    def column(self, policy: Floats, states: Ints) -> pa.Array:
        """A policy's probabilities in these states, as lists in the order of `possible_actions`."""
        offsets = offsets_of(self.mask.sum(axis=1))
        return pa.ListArray.from_arrays(offsets, policy[self.mask]).take(states)

    def _discounted_transitions(self, gamma: float) -> Floats:
        """[S, A, S]: gamma times the probability of going on to each next state."""
        discounted: Floats = gamma * (1 - self.endings)[:, :, None] * self.transitions
        return discounted

    def _simulate(
        self, policy: Floats, episodes: int, max_steps: int, rng: np.random.Generator
    ) -> Ints:
        """[4, rows], episode by episode: step, state, action, and next state or -1."""

        def sample(probabilities: Floats) -> Any:
            totals = probabilities.cumsum(axis=1)
            return (totals <= rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1)

        episode, state = np.arange(episodes), rng.choice(len(self.start), episodes, p=self.start)
        steps = []
        for step in range(max_steps):
            action = sample(policy[state])
            continues = rng.random(len(state)) >= self.endings[state, action]
            next_state = np.where(continues, sample(self.transitions[state, action]), -1)
            steps.append(np.stack([episode, np.full_like(state, step), state, action, next_state]))
            episode, state = episode[continues], next_state[continues]
            if not continues.any():
                break
        joined = np.concatenate(steps, axis=1)
        return joined[1:, np.argsort(joined[0], kind="stable")]


def _structs(name: str, values: Ints) -> pa.StructArray:
    return pa.StructArray.from_arrays([values], [name])


def random_mdp(
    seed: int,
    states: int = 20,
    actions: int = 4,
    *,
    mean_length: float = 10.0,
    masked: float = 0.0,
    reward_noise: float = 0.5,
) -> FiniteMdp:
    """An MDP in which each action leads to three random states, and some states pay more.

    Args:
        seed: Seeds the MDP's arrays.
        states: The number of states.
        actions: The number of actions.
        mean_length: Roughly the mean length of an episode.
        masked: The share of state-action pairs that are not possible.
        reward_noise: The standard deviation of a logged reward about its mean.

    Example:
        >>> mdp = random_mdp(seed=0, states=20, actions=4)
        >>> mdp.optimum(gamma=0.99) > mdp.value(mdp.uniform_policy(), gamma=0.99)
        True
    """
    rng = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    targets = rng.random(transitions.shape).argsort(axis=2)[:, :, :3]
    probabilities = rng.dirichlet(np.ones(targets.shape[2]), (states, actions))
    np.put_along_axis(transitions, targets, probabilities, axis=2)
    mask = rng.random((states, actions)) >= masked
    mask[np.arange(states), rng.integers(actions, size=states)] = True
    return FiniteMdp(
        transitions=transitions,
        rewards=rng.normal(size=(states, 1)) + 0.5 * rng.normal(size=(states, actions)),
        endings=np.minimum(rng.uniform(0.5, 1.5, (states, actions)) / mean_length, 1),
        mask=mask,
        start=np.full(states, 1 / states),
        reward_noise=reward_noise,
    )


def cliff_walk(length: int = 8) -> FiniteMdp:
    """A ledge with a prize of 10 at its end. The actions are: 0 forward, 1 back, 2 over the cliff
    (-10), and 3 down a safe path (1); the last two end the episode. It starts anywhere.

    A uniform behavior policy soon falls, so uncorrected n-step returns favor the safe path.
    """
    cells = np.arange(length)
    moves = [np.minimum(cells + 1, length - 1), np.maximum(cells - 1, 0), cells, cells]
    rewards = np.tile([0.0, 0.0, -10.0, 1.0], (length, 1))
    rewards[-1, 0] = 10.0
    return FiniteMdp(
        transitions=np.eye(length)[np.stack(moves, axis=1)],
        rewards=rewards,
        endings=(rewards != 0).astype(np.float64),
        mask=np.ones((length, 4), dtype=bool),
        start=np.full(length, 1 / length),
    )
