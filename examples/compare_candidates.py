"""Compare two hand-written rules and a trained policy on the same logs."""

import numpy as np
import pandas as pd

import reagent_lite as rl

ENV = "reagent_lite/Notification-v0"


def always_send(states: pd.DataFrame) -> list[str]:
    """A deterministic policy returns the name of an action for each row."""
    return ["send"] * len(states)


def send_if_relevant(states: pd.DataFrame) -> pd.DataFrame:
    """A stochastic policy returns a column of probabilities for each action."""
    send = np.where(states["relevance"] > 0.5, 0.7, 0.3)
    return pd.DataFrame({"send": send, "drop": 1 - send}, index=states.index)


rl.train_offline(
    rl.collect(ENV, 10_000), "runs/model", settings={"training.steps": 500}, overwrite=True
)
comparison = rl.compare(
    rl.collect(ENV, 20_000, seed=1),
    {"always": always_send, "relevant": send_if_relevant, "model": "runs/model"},
    "runs/comparison",
)
print(comparison)
