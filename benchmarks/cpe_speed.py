"""How long the estimators, a whole `evaluate` and the choice of a checkpoint take.

python -m benchmarks.cpe_speed
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.cpe_accuracy import as_arrays
from benchmarks.cpe_problems import cartpole_logs, finite, notifications, pushes
from reagent_lite.cpe import estimators
from reagent_lite.cpe.intervals import bounds
from reagent_lite.cpe.samples import Bootstrap, Sample, Values
from reagent_lite.cpe.selection import score_policies
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories
from reagent_lite.settings import load_settings


@contextmanager
def timed(work: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"| {work} | {time.perf_counter() - began:.1f} s |", flush=True)


def all_estimators(episodes: int = 10_000, length: int = 100) -> None:
    rng = np.random.default_rng(0)
    reward, q, v, log_ratio, density_ratio = rng.normal(size=(5, episodes * length))
    truncated, density_ratio = np.ones(episodes, dtype=bool), np.abs(density_ratio)
    bootstrap = Bootstrap(truncated, rng.normal(size=episodes), density_ratio, aggregated=True)
    with timed(f"all estimators with intervals, {episodes:,} episodes of {length} steps"):
        layout = Trajectories.of(length * np.arange(episodes + 1), np.full(len(reward), 0.99))
        weights = ImportanceWeights(layout, 0.1 * log_ratio)
        sample = Sample(layout, reward, weights, Values(q, v, density_ratio, bootstrap))
        for estimate in (
            estimators.logged(Sample(layout, reward, None, sample.values)),
            *estimators.estimate_all(sample).values(),
            *estimators.estimate_one_step(Sample(layout, reward, weights, Values(q, v))).values(),
        ):
            assert estimate is not None
            bounds(estimate, layout.unit)


def whole_command() -> None:
    notification = notifications(0, "equal", episodes=10_000).logs
    unknown = notification.drop_columns("action_probability")
    many = finite(0, "better", actions=25, states=500, episodes=10_000).logs
    for name, logs in {
        "notification": notification,
        "notification, propensities estimated": unknown,
        "CartPole": cartpole_logs(0, "better", far=True, episodes=4500),
        "500 states, 25 actions": many,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "logs.parquet"
            pq.write_table(logs, file)
            command = [sys.executable, "-m", "reagent_lite", "evaluate", str(file)]
            command += ["--target-column", "target", "--output", f"{folder}/report"]
            with timed(f"`reagent-lite evaluate`, {name}, {len(logs):,} rows"):
                subprocess.run(command, check=True, capture_output=True)


def selection() -> None:
    episodes, _, normalization = as_arrays(cartpole_logs(0, "better", far=True, episodes=3600))
    rights = [pushes(episodes.states, skill) for skill in np.linspace(0.4, 0.95, 12)]
    policies = [np.column_stack([1 - right, right]).ravel() for right in rights]
    validation = np.arange(len(episodes)) % 8 == 0
    with timed(f"scoring 12 checkpoints, CartPole, {episodes.rows:,} rows"):
        score_policies(episodes, validation, policies, normalization, load_settings())


if __name__ == "__main__":
    print("| work | time |\n| --- | --- |")
    all_estimators()
    whole_command()
    selection()
