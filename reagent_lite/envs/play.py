"""Playing whole episodes in several copies of an environment, so that an actor works in batches."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from reagent_lite.envs.actors import Actor, Decision
from reagent_lite.envs.adapter import Adapter, Env, Observation, make_env
from reagent_lite.errors import InputError


class Step(NamedTuple):
    observation: Observation
    decision: Decision
    reward: float
    metrics: dict[str, float] | None


@dataclass
class Episode:
    number: int
    observation: Observation
    """The latest one, in which no action has been taken yet."""
    steps: list[Step] = field(default_factory=list)
    terminal: bool = False
    """The environment terminated. An episode that is over but not terminal was truncated."""


def check_counts(seed: int, **counts: int) -> None:
    """Refuse a negative seed, or a count of steps or episodes below 1."""
    for name, number in counts.items():
        if number < 1:
            raise InputError(f"{name} is {number}, but must be 1 or more.")
    if seed < 0:
        raise InputError(f"seed is {seed}, but must be 0 or more.")


def play(
    env_id: str,
    adapter: Adapter,
    actor: Actor,
    *,
    copies: int,
    seed: int,
    episodes: float = np.inf,
    steps: float = np.inf,
    max_steps: float = np.inf,
) -> Iterator[Episode]:
    """Yield episodes as they end, and last those that `steps` left unfinished.

    Args:
        env_id: A Gymnasium id.
        adapter: The adapter of that environment.
        actor: What chooses the actions.
        copies: How many episodes run side by side.
        seed: Fixes the start of each episode, whatever the actor and the number of copies.
        episodes: Stop after this many episodes.
        steps: Stop after this many steps in all.
        max_steps: Truncate an episode at this length.
    """
    numbers = count()
    first_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    running: deque[tuple[Env, Episode]] = deque()

    def start_episode(env: Env) -> None:
        number = next(numbers)
        if number < episodes:
            observation, info = env.reset(seed=(first_seed + number) % 2**32)
            running.append((env, Episode(number, adapter.observe(observation, info))))

    with ExitStack() as stack:
        for _ in range(copies):
            start_episode(stack.enter_context(make_env(env_id)))
        while running and steps > 0:
            batch = [running.popleft() for _ in range(int(min(len(running), steps)))]
            steps -= len(batch)
            observations = [episode.observation for _, episode in batch]
            if any(observation.possible_actions == [] for observation in observations):
                raise InputError(
                    f"{adapter.name} has no possible action in a state that is not the last. Have "
                    "it end the episode there, or allow an action."
                )
            for (env, episode), decision in zip(batch, actor.decide(observations), strict=True):
                is_over = _step(env, adapter, episode, decision, actor.history_steps)
                if is_over or len(episode.steps) >= max_steps:
                    yield episode
                    start_episode(env)
                else:
                    running.append((env, episode))
        yield from (episode for _, episode in running if episode.steps)


def _step(
    env: Env, adapter: Adapter, episode: Episode, decision: Decision, history_steps: int
) -> bool:
    """Take the action and add the step to the episode. Returns whether the episode is over."""
    action = adapter.env_action(decision.action, decision.index)
    observation, reward, terminated, truncated, info = env.step(action)
    metrics = info.get("metrics")
    metrics = {name: float(value) for name, value in metrics.items()} if metrics else None
    episode.steps.append(Step(episode.observation, decision, float(reward), metrics))
    episode.observation = episode.observation.followed_by(
        adapter.observe(observation, info), decision.action, float(reward), history_steps
    )
    episode.terminal = bool(terminated)
    return bool(terminated or truncated)
