"""Logs of a fair coin between two actions, for a target that always takes the second."""

import numpy as np
import pandas as pd


def bandit_logs(rows, lift, *, seed=0, days=None, actions="ab", noise=1.0):
    """`lift`, a number or one for each row, is what the target gains over the coin."""
    rng = np.random.default_rng(seed)
    second = rng.random(rows) < 0.5
    logs = pd.DataFrame(
        {
            "state_features": [{"kind": kind} for kind in rng.integers(2, size=rows).tolist()],
            "action": np.where(second, actions[1], actions[0]),
            "action_probability": 0.5,
            "reward": 2 * lift * second + noise * rng.normal(size=rows),
            "target": actions[1],
        }
    )
    if days:
        seconds = np.linspace(0, days * 86_400, rows)
        logs["timestamp"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds.round(), "s")
    return logs


def episode_logs(episodes, steps, lift, *, seed=0, start_day=None, noise=1.0):
    """`lift(step, day)` is what always taking the second action gains over the coin on a row.

    An episode makes one decision a day, from its `start_day`. Without those there are no times.
    """
    logs = bandit_logs(episodes * steps, 0, seed=seed + 1, noise=noise)
    step, second = np.tile(np.arange(steps), episodes), (logs["action"] == "b").to_numpy()
    day = step + np.repeat(np.zeros(episodes) if start_day is None else start_day, steps)
    logs["reward"] += 2 * lift(step, day) * second
    logs["mdp_id"], logs["sequence_number"] = np.arange(episodes).repeat(steps), step
    logs["terminal"] = step == steps - 1
    # The target leans to the second action, so that its weights stay even over the steps.
    logs["target"] = [{"a": 0.35, "b": 0.65}] * len(logs)
    if start_day is not None:
        logs["timestamp"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(day, "D")
    return logs
