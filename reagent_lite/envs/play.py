"""Stepping several copies of an environment side by side, so that a policy decides in batches."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from reagent_lite.envs.actors import Actor, Decision
from reagent_lite.envs.adapter import Adapter, Env, Record, make_env
from reagent_lite.errors import InputError


class Step(NamedTuple):
    state: Record
    offer: list[Any] | None
    decision: Decision
    reward: float
    metrics: dict[str, float] | None


@dataclass
class Episode:
    number: int
    state: Record
    """The latest state, in which no action has been taken."""
    offer: list[Any] | None
    steps: list[Step] = field(default_factory=list)
    terminal: bool = False


def check_counts(seed: int, **counts: int) -> None:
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
    """Yield episodes as they end, until this many have, or this many steps were taken in all.

    The same seed gives each episode the same start, whatever the actor and the number of copies.
    """
    numbers = count()
    first_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])

    def begin(env: Env) -> list[tuple[Env, Episode]]:
        number = next(numbers)
        if number >= episodes:
            return []
        observation, info = env.reset(seed=(first_seed + number) % 2**32)
        state, offer = adapter.state_features(observation), adapter.possible_actions(info)
        return [(env, Episode(number, state, offer))]

    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env_id)) for _ in range(copies)]
        running = [pair for env in envs for pair in begin(env)]
        while running and steps > 0:
            due = int(min(len(running), steps))
            moving, running, steps = running[:due], running[due:], steps - due
            offers = [episode.offer for _, episode in moving]
            if [] in offers:
                raise InputError(
                    f"{adapter.name} offers no action in a state that is not the last. Have it "
                    "end the episode there, or allow an action."
                )
            decisions = actor.decide([episode.state for _, episode in moving], offers)
            for (env, episode), decision in zip(moving, decisions, strict=True):
                cut = _step(env, adapter, episode, decision)
                if episode.terminal or cut or len(episode.steps) >= max_steps:
                    yield episode
                    running += begin(env)
                else:
                    running.append((env, episode))
        yield from (episode for _, episode in running if episode.steps)


def _step(env: Env, adapter: Adapter, episode: Episode, decision: Decision) -> bool:
    """Take the action, and say whether the environment cut the episode off."""
    action = adapter.env_action(decision.action, decision.index)
    observation, reward, terminated, truncated, info = env.step(action)
    metrics = info.get("metrics")
    metrics = {name: float(value) for name, value in metrics.items()} if metrics else None
    episode.steps.append(Step(episode.state, episode.offer, decision, float(reward), metrics))
    episode.state = adapter.state_features(observation)
    episode.offer = adapter.possible_actions(info)
    episode.terminal = bool(terminated)
    return bool(truncated)
