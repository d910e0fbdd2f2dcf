"""Updates a second through the real training loop, and returns, side by side with d3rlpy.

d3rlpy pins Gymnasium, so it needs an environment of its own:

    python -m venv .venv-d3rlpy && .venv-d3rlpy/bin/pip install torch==2.13.0 d3rlpy==2.8.1
    python -m benchmarks.training_speed .venv-d3rlpy/bin/python
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import reagent_lite as rl
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.timeline import open_transitions
from reagent_lite.training.devices import pick_device
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.run import Run

BATCH = 256


def d3rlpy(python: str, work: Path, algorithm: str, width: int, steps: int) -> dict[str, float]:
    script = Path(__file__).resolve().with_name("d3rlpy_side.py")
    command = [Path(python).absolute(), script, "arrays.npz", algorithm, str(width), str(steps)]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def our_rate(data: SplitDataset, work: Path, width: int, steps: int, block: int) -> float:
    """Reading the rows, checks, checkpoints and TensorBoard events are all inside the timing."""
    training = {"steps": steps, "n_step": 1, "block": block, "target_rate": 0.005}
    network = {"hidden": [width, width], "dueling": False}
    settings = rl.load_settings({"training": training, "network": network})
    group = ProcessGroup(device=pick_device("auto"))
    run = Run.create(work / "speed", plan_offline(data, settings, group))
    began = time.perf_counter()
    train_main_rank(run, data, group)
    seconds = time.perf_counter() - began
    assert not run.load_progress()[0].notes, "the run was stopped early"
    return steps / seconds


def product_limit(width: int) -> float:
    """Updates a second if an update were only its matrix products: three forward, one backward."""
    pairs = [(torch.randn(BATCH, a), torch.randn(b, a)) for a, b in pairwise([4, width, width, 2])]
    slopes = [torch.randn(BATCH, len(weight)) for _, weight in pairs]

    def products() -> None:
        for layer, ((rows, weight), slope) in enumerate(zip(pairs, slopes, strict=True)):
            for _ in range(3):
                rows @ weight.T
            slope.T @ rows
            if layer:
                slope @ weight

    return 200 / min(timeit.repeat(products, number=200, repeat=3))


def speeds(python: str, work: Path, repeats: int) -> None:
    print("| network | d3rlpy | ours | ratio | ours, block 1 | product limit | share |")
    with open_transitions(work / "logs.parquet") as transitions:
        dataset = Dataset(transitions)
        data = SplitDataset(dataset, split_episodes(dataset, rl.load_settings().split))
        for width, steps in [(64, 5000), (256, 3000)]:
            rounds = [
                (
                    500 / d3rlpy(python, work, "double_dqn", width, 500)["seconds"],
                    our_rate(data, work, width, steps, block=16),
                )
                for _ in range(repeats)
            ]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            textbook, limit = our_rate(data, work, width, 1500, block=1), product_limit(width)
            cells = (
                f"{theirs:.0f} | {ours:.0f} | {ours / theirs:.1f} | {textbook:.0f} | {limit:.0f}"
            )
            print(f"| 2x{width} | {cells} | {ours / limit:.0%} |", flush=True)


def returns(python: str, work: Path) -> None:
    print("| learner | return | seconds |")
    for algorithm in ("dqn", "cql"):
        result = d3rlpy(python, work, algorithm, 64, 10_000)
        print(
            f"| d3rlpy {algorithm} | {result['return']:.0f} | {result['seconds']:.0f} |", flush=True
        )
    began = time.perf_counter()
    command = ["train", "--offline", work / "logs.parquet", "--output", work / "run"]
    subprocess.run([sys.executable, "-m", "reagent_lite", *command], check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - began
    value = rl.rollout(work / "run", "CartPole-v1", 20, greedy=True).mean_return
    print(f"| train --offline, the whole process | {value:.0f} | {seconds:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of d3rlpy's environment")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["speeds", "returns"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        rl.collect("CartPole-v1", 100_000, work / "logs.parquet")
        logs = pd.read_parquet(work / "logs.parquet")
        np.savez(
            work / "arrays.npz",
            observations=pd.DataFrame(logs["state_features"].tolist()).to_numpy(np.float32),
            actions=logs["action_index"].to_numpy(),
            rewards=logs["reward"].to_numpy(),
            terminals=logs["terminal"].to_numpy(np.float32),
        )
        if options.only != "returns":
            speeds(options.python, work, options.repeats)
        if options.only != "speeds":
            returns(options.python, work)


if __name__ == "__main__":
    main()
