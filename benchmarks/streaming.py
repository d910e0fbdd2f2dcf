"""The peak memory of `train --offline` on 20M transitions of 20 features, with `memory_gb=2`.

    python -m benchmarks.streaming [--rows 20000000]

The first feature's sign says which of two actions pays, so the best policy earns 1 a step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES, LENGTH, FILE_ROWS = 20, 50, 250_000
NAMES = [f"f{number}" for number in range(FEATURES)]


def write_logs(folder: Path, rows: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for start in range(0, rows, FILE_ROWS):
        row = np.arange(start, min(start + FILE_ROWS, rows))
        features = rng.standard_normal((FEATURES, len(row)), dtype=np.float32)
        action = rng.integers(2, size=len(row))
        columns = {
            "mdp_id": pa.array(row // LENGTH).cast(pa.string()),
            "sequence_number": row % LENGTH,
            "state_features": pa.StructArray.from_arrays(list(features), NAMES),
            "action": pa.array(action).cast(pa.string()),
            "action_probability": np.full(len(row), 0.5),
            "reward": (action == (features[0] > 0)).astype(float),
        }
        pq.write_table(pa.table(columns), folder / f"{start}.parquet", use_dictionary=False)


def measure(*arguments: object) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "reagent_lite", *map(str, arguments), "--set", "memory_gb=2"]
    child = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    seconds, peak = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
    print(f"{arguments[0]}: {seconds:.0f} s, {peak:.2f} GB at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--work", type=Path, help="a folder that keeps the transitions for reuse")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, run = options.work or Path(scratch), Path(scratch) / "run"
        if not (work / "transitions").exists():
            write_logs(Path(scratch) / "logs", options.rows)
            measure("timeline", Path(scratch) / "logs", "--output", work / "transitions")
        measure("train", "--offline", work / "transitions", "--output", run)

        from reagent_lite import Policy

        policy, states = Policy(run), np.random.default_rng(1).normal(size=(2000, FEATURES))
        answers = [policy.act(dict(zip(NAMES, state, strict=True))) for state in states.tolist()]
        right = [
            np.argmax(a["q_values"]) == (s[0] > 0) for a, s in zip(answers, states, strict=True)
        ]
        print(f"the greedy action pays in {np.mean(right):.1%} of fresh states")


if __name__ == "__main__":
    main()
