"""The `rollout` command."""

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.special import stdtrit

from reagent_lite.arrays import Floats
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import progress_bar, warn
from reagent_lite.envs.actors import BundleActor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.play import check_counts, play
from reagent_lite.output import PathLike

_COPIES = 256
_MAX_STEPS = 10_000  # where the environment sets no limit, a policy may go round for ever


class Mean(BaseModel):
    """A mean over episodes, with its 95% interval. One episode gives no interval."""

    value: float
    low: float | None
    high: float | None


class Rollout(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    format_version: int = 1
    env: str
    model_version: str
    greedy: bool
    episodes: int
    truncated: int
    """The episodes that were cut off, and whose returns stop there."""
    mean_length: float
    mean_return: float
    """The value of `undiscounted`."""
    undiscounted: Mean
    gamma: float
    discounted: Mean
    """At the bundle's gamma: what the estimates of a report are estimates of."""


def rollout(
    bundle: PathLike, env: str, episodes: int, *, seed: int = 0, greedy: bool = False
) -> Rollout:
    """The true return of a bundle in an environment: as it is served, or without exploration."""
    check_counts(seed, episodes=episodes)
    policy = Bundle(bundle)
    with make_env(env) as sample:
        adapter = Adapter(sample)
        limit = sample.spec.max_episode_steps if sample.spec else None
    actor = BundleActor(policy, adapter, seed, greedy=greedy)
    copies, gamma = min(episodes, _COPIES), policy.manifest.gamma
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
    totals, discounted_totals, lengths, cut = np.array(results).T
    if limit is None and (endless := np.count_nonzero(cut * lengths == _MAX_STEPS)):
        warn(
            f"{endless} episodes had not ended after {_MAX_STEPS:,} steps, and were cut off there."
        )
    return Rollout(
        env=adapter.name,
        model_version=policy.manifest.model_version,
        greedy=greedy,
        episodes=episodes,
        truncated=int(cut.sum()),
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
