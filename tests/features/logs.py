"""One-step logs in which the best action shows only in a time, a wide category or a list."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-03-01", tz="UTC")
SHOPS, TAGS = 700, 200
ONE_STEP = {"one_step": True, "columns.state_features": ["signup", "shop", "tags", "taste"]}
QUICK = {"algorithm": "dqn", "training.safeguard": "none", "training.steps": 1000}


def signals(age, shop, tags):
    """Each feature's vote for the action `yes`, as -1 or 1."""
    likes = np.array([sum(int(tag[1:]) % 2 * 2 - 1 for tag in row) for row in tags])
    return np.column_stack([np.where(age < 10, 1, -1), shop % 2 * 2 - 1, np.sign(likes)])


def states(rows, seed=0, start=START):
    """The states, and their `signals`."""
    rng = np.random.default_rng(seed)
    decided = start + pd.to_timedelta(rng.integers(0, 28 * 86_400, rows), "s")
    age, shop = rng.integers(0, 20 * 86_400, rows), rng.integers(SHOPS, size=rows)
    tags = [[f"t{tag}" for tag in rng.integers(TAGS, size=n)] for n in rng.choice([1, 3], rows)]
    frame = pd.DataFrame(
        {
            "timestamp": decided,
            "signup": decided - pd.to_timedelta(age, "s"),
            "shop": [f"s{number}" for number in shop],
            "tags": tags,
            "taste": rng.normal(size=(rows, 2)).round(3).tolist(),
        }
    )
    return frame, signals(age / 86_400, shop, tags)


def logs(rows, seed=0):
    frame, votes = states(rows, seed)
    rng = np.random.default_rng(seed + 1)
    says_yes = rng.random(rows) < 0.5
    reward = np.where(says_yes, 1, -1) * votes.sum(axis=1) + rng.normal(size=rows)
    action = np.where(says_yes, "yes", "no")
    return frame.assign(action=action, action_probability=0.5, reward=reward.round(3))
