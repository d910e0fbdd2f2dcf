"""A category with many values: what a run stores, and what serving it costs.

    python -m benchmarks.wide_categories --values 1000000

Each value occurs once in the training rows on average, and all are embedded, so this measures sizes
and not learning. Times are CPU time.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import reagent_lite as rl

SETTINGS = {
    "one_step": True,
    "columns.state_features": ["shop", "amount"],
    "normalization.overrides.shop": {"kind": "embedding"},
    "algorithm": "dqn",
    "training": {"safeguard": "none", "steps": 1000},
    "split": {"validation": 0.01, "test": 0.01},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=1_000_000)
    rows, rng = int(parser.parse_args().values * 1.03), np.random.default_rng(0)
    logs = pd.DataFrame(
        {
            "shop": [f"shop-{number}" for number in range(rows)],
            "amount": rng.normal(size=rows),
            "action": rng.choice(["a", "b"], rows),
            "action_probability": 0.5,
            "reward": rng.normal(size=rows),
        }
    )
    with tempfile.TemporaryDirectory() as scratch:
        run, start = Path(scratch, "run"), time.process_time()
        rl.train_offline(logs, run, settings=SETTINGS)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"training: {time.process_time() - start:.0f} s, {peak:.1f} GB at the peak")
        for file in sorted(file for file in run.rglob("*") if file.is_file()):
            print(f"{file.stat().st_size / 1e6:8.2f} MB  {file.relative_to(run)}")
        start = time.process_time()
        policy = rl.Policy(run)
        print(f"loading the bundle: {time.process_time() - start:.1f} s")
        print(f"values: {len(policy.manifest.inputs.state_features[1].categories):,}")
        states = logs[["shop", "amount"]].sample(5000, random_state=0).to_dict("records")
        start = time.process_time()
        for state in states:
            policy.act(state)
        print(f"Policy.act: {(time.process_time() - start) / len(states) * 1e6:.0f} microseconds")


if __name__ == "__main__":
    main()
