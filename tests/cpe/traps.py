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
