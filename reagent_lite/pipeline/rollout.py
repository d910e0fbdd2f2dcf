"""The `rollout` command."""

import logging

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.special import stdtrit

from reagent_lite.arrays import Floats
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import progress_bar
from reagent_lite.envs.actors import bundle_actor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.play import check_counts, play
from reagent_lite.output import PathLike

_log = logging.getLogger(__name__)

_MAX_COPIES = 256
_MAX_STEPS = 10_000  # where the environment sets no time limit, a policy may loop forever


class Mean(BaseModel):
    """A mean over episodes, with its 95% interval. One episode gives no interval."""

    value: float
    low: float | None
    high: float | None


class Rollout(BaseModel):
    """A policy's return, measured in an environment."""

    model_config = ConfigDict(protected_namespaces=())

    format_version: int = 1
    env: str
    model_version: str
    greedy: bool
    episodes: int
    truncated: int
    """How many episodes were truncated. Their returns count the rewards up to that point."""
    mean_length: float
    mean_return: float
    """The value of `undiscounted`."""
    undiscounted: Mean
    gamma: float
    discounted: Mean
    """The return at the bundle's gamma, which is what off-policy evaluation estimates."""


def rollout(
    bundle: PathLike, env: str, episodes: int, *, seed: int = 0, greedy: bool = False
) -> Rollout:
    """Measure a policy's true return by playing it in a Gymnasium environment.

    Args:
        bundle: The path of a bundle or a run.
        env: A Gymnasium id, or `MODULE:ID` to import a module that registers it first.
        episodes: How many episodes to play.
        seed: Seeds the environment and the policy. One seed gives every policy the same starts.
        greedy: Play without exploration. By default the policy explores as it does when served.

    Returns:
        The mean return, undiscounted and discounted, each with a 95% interval.

    Example:
        >>> result = rl.rollout("runs/first", "reagent_lite/Notification-v0", 2_000)
        >>> print(result.discounted.low, result.discounted.high)
    """
    check_counts(seed, episodes=episodes)
    policy = Bundle(bundle)
    with make_env(env) as sample:
        adapter = Adapter(sample)
        limit = sample.spec.max_episode_steps if sample.spec else None
    actor = bundle_actor(policy, adapter, seed, greedy=greedy)
    copies, gamma = min(episodes, _MAX_COPIES), policy.manifest.gamma
    played = play(
        env,
        adapter,
        actor,
        copies=copies,
        seed=seed,
        episodes=episodes,
        max_steps=limit or _MAX_STEPS,
    )
    results = []
    with progress_bar() as progress:
        for episode in progress.track(played, total=episodes, description="Playing"):
            rewards = np.array([step.reward for step in episode.steps])
            discounted = rewards @ gamma ** np.arange(len(rewards))
            results.append((rewards.sum(), discounted, len(rewards), not episode.terminal))
    totals, discounted_totals, lengths, truncated = np.array(results).T
    endless = np.count_nonzero(truncated[lengths == _MAX_STEPS])
    if limit is None and endless:
        _log.warning(
            f"{endless} episodes were truncated, not having ended in {_MAX_STEPS:,} steps."
        )
    return Rollout(
        env=adapter.name,
        model_version=policy.manifest.model_version,
        greedy=greedy,
        episodes=episodes,
        truncated=int(truncated.sum()),
        mean_length=lengths.mean(),
        mean_return=totals.mean(),
        undiscounted=_mean(totals),
        gamma=gamma,
        discounted=_mean(discounted_totals),
    )


def _mean(values: Floats) -> Mean:
    mean, count = values.mean(), len(values)
    if count == 1:
        return Mean(value=mean, low=None, high=None)
    margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count)
    return Mean(value=mean, low=mean - margin, high=mean + margin)
