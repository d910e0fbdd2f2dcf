"""Simulated live tests with a known lift, as the arrays that `monitor` makes of a log."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from reagent_lite.monitoring.traffic import Traffic

DAY = 86400.0
Rewards = Callable[[np.random.Generator, np.ndarray], np.ndarray]
"""From each decision's mean to its reward."""


def normal(rng, mean):
    return mean + rng.normal(size=len(mean))


def clicks(rng, mean):
    return (rng.random(len(mean)) < mean).astype(float)


def revenue(rng, mean):
    """One decision in ten pays, and the amounts are log-normal with a sigma of 2."""
    return mean * 10 * (rng.random(len(mean)) < 0.1) * rng.lognormal(-2, 2, len(mean))


def losses(rng, mean):
    return -revenue(rng, mean)


@dataclass(frozen=True)
class World:
    """`episodes` begin at a steady rate over `days`. The arms differ only as the fields say."""

    episodes: int = 4000
    days: float = 30.0
    rewards: Rewards = normal
    mean: float = 1.0
    lift: float = 0.0
    """In the mean reward of a decision."""
    trend: float = 0.0
    """How much the mean grows from the first day to the last."""
    users: int | None = None
    """If set, these users recur. Otherwise each episode has a new one."""
    user_spread: float = 0.0
    """The standard deviation of the users' own means, which a feature shows."""
    delay_days: tuple[float, float] = (0.0, 0.0)
    """The mean delay of the feedback in the control and the candidate. A reward of 0 gets none."""
    lost: float = 0.0
    """The share of the control's feedback that never comes."""
    steps: int = 1
    """In an episode, half a day apart."""
    advance: float = 0.0
    """What the candidate earns more at an episode's first step, and pays back at its last."""


class LiveTest:
    """One world's users and luck, under a share that may be changed as the test goes on."""

    def __init__(self, world: World, seed: int, share: float) -> None:
        self.world, self._seed = world, seed
        rng = np.random.default_rng([seed, 0])
        start = np.sort(rng.uniform(0, world.days * DAY, world.episodes))
        user = np.arange(world.episodes)
        if world.users:
            user = _by_first_appearance(rng.integers(world.users, size=world.episodes))
        step = np.tile(np.arange(world.steps), world.episodes)
        time = start.repeat(world.steps) + step * DAY / 2
        order = np.argsort(time, kind="stable")
        self._time, self._step = time[order], step[order]
        self._episode = np.arange(world.episodes).repeat(world.steps)[order]
        self._unit = user[self._episode]
        self._hash = rng.random(world.episodes)[self._unit]
        self._level = rng.normal(size=world.episodes)[self._unit]
        self._delay = rng.exponential(DAY, len(time))
        self._is_lost = rng.random(len(time)) < world.lost
        self._share = np.zeros(len(time))
        self.set_share(share, 0.0)

    def set_share(self, share: float, now: float) -> None:
        world, self.share = self.world, share
        self._share[self._time > now] = share
        treated = self._hash < self._share
        mean = world.mean + world.trend * self._time / (world.days * DAY) + world.lift * treated
        mean += world.user_spread * self._level
        mean += world.advance * treated * (self._step == 0)
        # An advance is paid back by whoever took it, whichever arm the unit is in by then.
        took_advance = np.bincount(self._episode, treated & (self._step == 0))[self._episode]
        mean -= world.advance * took_advance * (self._step == world.steps - 1)
        reward = world.rewards(np.random.default_rng([self._seed, 1]), mean)
        delay = self._delay * np.where(treated, world.delay_days[1], world.delay_days[0])
        is_sent = (reward != 0) & (treated | ~self._is_lost)
        self._all = Traffic(
            now=np.inf,
            time=self._time,
            unit=self._unit,
            episode=self._episode,
            is_candidate=treated,
            share=self._share.copy(),
            reward=reward,
            ends_episode=self._step == world.steps - 1,
            feedback_time=np.where(is_sent, self._time + delay, np.nan),
            features=np.digitize(self._level, np.linspace(-2, 2, 11)).astype(np.uint8)[:, None],
        )

    def traffic(self, now: float) -> Traffic:
        """What the log holds at this time."""
        rows = np.searchsorted(self._time, now)
        arrays = vars(self._all).items()
        seen = {name: array[:rows] for name, array in arrays if isinstance(array, np.ndarray)}
        has_come = seen["feedback_time"] <= now
        seen["reward"] = seen["reward"] * has_come
        seen["feedback_time"] = np.where(has_come, seen["feedback_time"], np.nan)
        return replace(self._all, now=now, **seen)


def _by_first_appearance(users: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(users, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
