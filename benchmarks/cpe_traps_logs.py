"""Honest logs that mislead an evaluation, each with its exact truth.

Every generator takes a seed and `trap`. With `trap` the candidate is no better than the behavior
policy, or breaks a limit, but looks good. Without it, the logs are the clean twin: the candidate
is really better, and should ship.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import reagent_lite as rl
from reagent_lite.arrays import Bools, Floats

DAY, HOUR = 86_400, 3_600
START = pd.Timestamp("2024-03-01", tz="UTC")
ONE_STEP = {"one_step": True}


@dataclass(frozen=True)
class Case:
    logs: pd.DataFrame
    true_lift: float
    settings: dict[str, Any] = field(default_factory=lambda: ONE_STEP)
    """Only what says how to read the logs, or what is asked of them."""
    feedback: pd.DataFrame | None = None
    training_logs: pd.DataFrame | None = None
    """If given, the candidate is trained on these. Otherwise it always takes the action `new`."""

    def evaluate(self, folder: Path, settings: dict[str, Any] | None = None) -> rl.Report:
        """The report, with any further settings. `folder` is for files, and must be empty."""
        settings = self.settings | (settings or {})
        if self.feedback is not None:
            self.feedback.to_parquet(folder / "feedback.parquet")
            settings |= {"feedback.path": str(folder / "feedback.parquet")}
        if self.training_logs is None:
            logs = self.logs.assign(candidate="new")
            return rl.evaluate(logs, target_column="candidate", settings=settings)
        quick = {"algorithm": "dqn", "training.steps": 600}
        rl.train_offline(self.training_logs, folder / "run", settings=settings | quick)
        return rl.evaluate(self.logs, policy=folder / "run", settings=settings)


def times(seconds: Floats) -> Any:
    return START + pd.to_timedelta(np.round(seconds), "s")


def table(new: Bools, reward: Any, segment: Any, chance: Any = 0.5, **others: Any) -> pd.DataFrame:
    """`chance` is the behavior policy's probability of the action `new`."""
    columns = {
        "state_features.segment": segment,
        "action": np.where(new, "new", "old"),
        "action_probability": np.where(new, chance, 1 - chance),
        "reward": reward,
    }
    return pd.DataFrame(columns | others)


def coin(rng: np.random.Generator, rows: int) -> tuple[Bools, Any]:
    """The actions of a behavior policy that tosses a coin, and a feature that means nothing."""
    return rng.random(rows) < 0.5, rng.integers(3, size=rows)


def late_feedback(seed: int, trap: bool, days: float = 14, fixed: bool = False) -> Case:
    """`new` converts within an hour, and `old` after a week, exactly or on average."""
    rng, rows = np.random.default_rng(seed), 20_000
    new, segment = coin(rng, rows)
    rate = 0.100 if trap else 0.190
    converts = rng.random(rows) < np.where(new, rate, 0.118)
    decided = rng.uniform(0, days * DAY, rows)
    slow = rng.normal(7 * DAY, 2 * HOUR, rows) if fixed else rng.exponential(7 * DAY, rows)
    came = decided + np.where(new, rng.uniform(0, HOUR, rows), slow)
    ids = np.arange(rows).astype(str)
    logs = table(new, None, segment, decision_id=ids, timestamp=times(decided))
    feedback = pd.DataFrame({"decision_id": ids, "timestamp": times(came), "reward": 1.0})
    feedback = feedback[converts & (came < days * DAY)]
    return Case(logs.drop(columns="reward"), (rate - 0.118) / 2, feedback=feedback)


def late_by_a_week(seed: int, trap: bool) -> Case:
    return late_feedback(seed, trap, fixed=True)


def late_just_begun(seed: int, trap: bool) -> Case:
    """The logs are hardly older than the slow action's delay. The twin's are twice as old."""
    return late_feedback(seed, trap, days=7.2 if trap else 14.4, fixed=True)


def short_window(seed: int, trap: bool) -> Case:
    case = late_feedback(seed, trap, days=40)
    return Case(case.logs, case.true_lift, ONE_STEP | {"feedback.window": "3d"}, case.feedback)


def running_episodes(
    seed: int, trap: bool, timed: bool = True, flags: str | None = None, days: int = 16
) -> Case:
    """Eight daily steps. On the first, `new` earns 0.6 at once and costs more on the last.

    `flags` is what a terminal column says of other rows than endings: `null`, `false`, or absent.
    """
    rng, episodes, steps = np.random.default_rng(seed), 2_500, 8
    cost = 0.9 if trap else 0.2
    episode, step = np.divmod(np.arange(episodes * steps), steps)
    took = rng.random(episodes) < 0.5
    first, last = step == 0, step == steps - 1
    reward = took[episode] * (0.6 * first - cost * last) + rng.normal(0, 0.2, len(step))
    time = np.sort(rng.uniform(0, days * DAY, episodes))[episode] + step * DAY
    logs = table(~first | took[episode], reward, step, np.where(first, 0.5, 1.0))
    logs = logs.assign(mdp_id=rng.permutation(episodes)[episode], sequence_number=step)
    logs["state_features.took_new"] = took[episode] & ~first
    logs["possible_actions"] = np.where(first, '["new", "old"]', '["new"]')
    if timed:
        logs["timestamp"] = times(time)
    if flags:
        logs["terminal"] = pd.array(np.where(last, True, None if flags == "null" else False))
    return Case(logs[time < days * DAY], (0.6 - cost * 0.99 ** (steps - 1)) / 2, {})


def running_without_times(seed: int, trap: bool) -> Case:
    """Only the endings are flagged. The twin's episodes have all ended."""
    case = running_episodes(seed, trap, timed=False, flags="null")
    ended = case.logs.groupby("mdp_id").sequence_number.transform("max") == 7
    return case if trap else Case(case.logs[ended], case.true_lift, {})


def first_rows_only(seed: int, trap: bool) -> Case:
    """With `gamma=0`, sessions of five decisions. `new` is better on the first one alone."""
    rng, rows = np.random.default_rng(seed), 6_000
    session, step = np.divmod(np.arange(rows), 5)
    new, _ = coin(rng, rows)
    later = -0.24 if trap else 0.24
    reward = rng.random(rows) < 0.4 + new * np.where(step == 0, 0.24, later)
    logs = table(new, reward * 1.0, step, mdp_id=session, sequence_number=step)
    return Case(logs, (0.24 + 4 * later) / 5 / 2, {"gamma": 0})


def changing_lift(seed: int, trap: bool) -> Case:
    """The truth is the lift in the last third of the logs."""
    rng, rows = np.random.default_rng(seed), 6_000
    new, segment = coin(rng, rows)
    time = rng.uniform(0, 30 * DAY, rows)
    latest = -0.12 if trap else 0.2
    reward = rng.random(rows) < 0.4 + new * np.where(time < 20 * DAY, 0.2, latest)
    return Case(table(new, reward * 1.0, segment, timestamp=times(time)), latest / 2)


def recurring_users(seed: int, trap: bool, column: str = "user_id") -> Case:
    """Sixty users, who differ in how they take to `new`. The truth is over all users."""
    rng, rows = np.random.default_rng(seed), 6_000
    new, segment = coin(rng, rows)
    user, effect = rng.integers(60, size=rows), -0.01 if trap else 0.8
    reward = new * rng.normal(effect, 1, 60)[user] + rng.normal(0, 0.5, rows)
    return Case(table(new, reward, segment, **{column: [f"u{n}" for n in user]}), effect / 2)


def rounded_propensities(seed: int, trap: bool) -> Case:
    """The chance of `new` is 0.0251 or 0.0349, by something that is no feature, and is logged as
    0.03. It does well for those who get it more often.
    """
    rng, rows = np.random.default_rng(seed), 30_000
    often = rng.random(rows) < 0.5
    new = rng.random(rows) < np.where(often, 0.0349, 0.0251)
    effect = -0.01 if trap else 0.4
    reward = new * (effect + np.where(often, 1.0, -1.0)) + rng.normal(0, 0.2, rows)
    lift = effect * 0.97 - (0.0349 - 0.0251) / 2
    return Case(table(new, reward, rng.integers(3, size=rows), 0.03), lift)


def heavy_tail(seed: int, trap: bool) -> Case:
    """Revenue is lognormal. `old` sells less often, but its tail is far heavier."""
    rng, rows = np.random.default_rng(seed), 6_000
    new, segment = coin(rng, rows)
    spread = 2.8 if trap else 1.0
    mean = 3.2 if trap else 1.5
    of_old = mean * rng.lognormal(-(spread**2) / 2, spread, rows)
    of_new = 1.5 * rng.lognormal(-0.5, 1.0, rows)
    buys = rng.random(rows) < np.where(new, 0.2, 0.1)
    return Case(table(new, buys * np.where(new, of_new, of_old), segment), (0.3 - 0.1 * mean) / 2)


def stray_reward(seed: int, trap: bool) -> Case:
    """A timestamp was sent as one reward, of either action."""
    rng, rows = np.random.default_rng(seed), 4_000
    new, segment = coin(rng, rows)
    effect = -0.05 if trap else 0.1
    reward = (rng.random(rows) < 0.3 + effect * new) * 1.0
    if trap:
        reward[rng.integers(rows)] = 1.7e9
    return Case(table(new, reward, segment), effect / 2)


def guardrail_without_events(seed: int, trap: bool) -> Case:
    """`new` is better, but cuts renewals. In the trap they were never logged."""
    rng, rows = np.random.default_rng(seed), 4_000
    new, segment = coin(rng, rows)
    reward = (rng.random(rows) < 0.3 + 0.1 * new) * 1.0
    renewals = np.zeros(rows) if trap else (rng.random(rows) < 0.2) * 1.0
    logs = table(new, reward, segment, **{"metrics.renewals": renewals})
    return Case(logs, 0.05, ONE_STEP | {"gate.guardrails": {"renewals": 0.04}})


def training_logs_again(seed: int, trap: bool) -> Case:
    """A policy is evaluated on its training logs with a constant feature added.

    In the trap no action is better, whatever the policy learned. The twin has fresh logs, in
    which `new` is better by 1; its truth is that of a policy that has learned so.
    """
    rng, rows = np.random.default_rng(seed), 1_000

    def logs() -> pd.DataFrame:
        new, segment = coin(rng, rows)
        noise = {f"state_features.x{n}": rng.normal(size=rows) for n in range(10)}
        return table(new, rng.normal(size=rows) + (0.0 if trap else 1.0) * new, segment, **noise)

    trained_on = logs()
    later = (trained_on if trap else logs()).assign(**{"state_features.version": 2})
    return Case(later, 0.0 if trap else np.nan, training_logs=trained_on)


def no_propensities(seed: int, trap: bool) -> Case:
    """Small logs, in which `new` went more often to those who earn more anyway."""
    rng, rows = np.random.default_rng(seed), 1_500
    features = rng.normal(size=(rows, 9))
    chance = expit(features[:, 0] - 0.8)
    new, effect = rng.random(rows) < chance, -0.1 if trap else 1.0
    reward = 2 + features[:, 0] + effect * new + rng.normal(size=rows)
    columns = {f"state_features.x{n}": column for n, column in enumerate(features.T)}
    logs = table(new, reward, 0, **columns).drop(columns="action_probability")
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    share = np.average(expit(nodes - 0.8), weights=weights)
    return Case(logs, effect * (1 - share), ONE_STEP | {"gate.allow_estimated_propensities": True})


TRAPS: dict[str, Callable[[int, bool], Case]] = {
    "late_feedback": late_feedback,
    "late_by_a_week": late_by_a_week,
    "late_just_begun": late_just_begun,
    "short_window": short_window,
    "running_episodes": running_episodes,
    "running_without_times": running_without_times,
    "first_rows_only": first_rows_only,
    "changing_lift": changing_lift,
    "recurring_users": recurring_users,
    "rounded_propensities": rounded_propensities,
    "heavy_tail": heavy_tail,
    "stray_reward": stray_reward,
    "training_logs_again": training_logs_again,
    "guardrail_without_events": guardrail_without_events,
    "no_propensities": no_propensities,
}
