"""CPU time and peak memory on logs that are large in one way each, and what streaming gains.

python -m benchmarks.size speed
python -m benchmarks.size memory [CASE ...] [--quick] [--then evaluate compare]
python -m benchmarks.size streaming [--trials 20] [FAMILY ...]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

import reagent_lite as rl
from benchmarks import size_problems
from benchmarks.cpe_accuracy import covers, median, share, show
from benchmarks.cpe_problems import Trial, finite
from benchmarks.cpe_worlds import learned, regulator
from reagent_lite.data.dataset import Dataset

MEMORY_CASES: dict[str, Callable[[], pa.Table]] = {
    "actions": size_problems.many_actions,
    "listed": partial(size_problems.many_actions, listed=True),
    "candidates": size_problems.many_candidates,
    "numbers": size_problems.wide_states,
    "categories": partial(size_problems.wide_states, 100_000, numbers=4, categories=20),
    "rows": partial(size_problems.wide_states, 2_000_000, numbers=20),
}
QUICK = "training.steps=64", "cpe.trees=1"
"""Fewer updates and trees, which save time and leave the peak much as it is."""

SAMPLE_ROWS = 10_000
STREAMED: dict[str, Callable[[int, int], Trial]] = {
    "near": lambda seed, rows: finite(
        seed, "better", cut=15, mean_length=40.0, gamma=0.9, episodes=rows // 12
    ),
    "far": lambda seed, rows: learned(regulator, seed, rows),
}


def measure(*arguments: object, settings: Sequence[str] = ()) -> list[str]:
    """A command's CPU seconds and its peak resident memory."""
    options = [part for setting in settings for part in ("--set", setting)]
    # A child starts with the peak of the process that forks it, so a small one comes between.
    between = "import subprocess, sys, resource; subprocess.run(sys.argv[1:], stdout=2, check=True)"
    between += "; used = resource.getrusage(resource.RUSAGE_CHILDREN); print(*used[:3])"
    command = [sys.executable, "-c", between, sys.executable, "-m", "reagent_lite"]
    printed = subprocess.check_output([*command, *map(str, arguments), *options], text=True)
    user, system, kibibytes = map(float, printed.split())
    return [f"{user + system:.0f} s", f"{kibibytes * 1024 / 1e9:.2f} GB"]


def speed(folder: Path) -> None:
    retention = size_problems.retention()
    retention.to_parquet(folder / "retention.parquet")
    features = f"columns.state_features=[{','.join(retention.columns[2:26])}]"
    train = "train", "--offline", folder / "retention.parquet", "--output", folder / "run"
    rows = [[f"`train`, retention, {len(retention):,} rows", *measure(*train, settings=[features])]]
    wide = finite(0, "better", actions=25, states=500, episodes=10_000).logs
    pq.write_table(wide, folder / "wide.parquet")
    evaluate = "evaluate", folder / "wide.parquet", "--target-column", "target"
    cost = measure(*evaluate, "--output", folder / "report")
    rows.append([f"`evaluate`, 500 states, 25 actions, {len(wide):,} rows", *cost])
    show(["command", "CPU", "peak"], rows)


def memory(folder: Path, cases: Sequence[str], commands: Sequence[str], quick: bool) -> None:
    """`evaluate` and `compare` take the trained policy, on logs of the same size."""
    settings, rows = ["memory_gb=2", *(QUICK if quick else ())], []
    for case in cases:
        logs, newer, run = (folder / name for name in ("logs.parquet", "newer.parquet", case))
        table, report = MEMORY_CASES[case](), ("--output", folder / "report")
        pq.write_table(table, logs, row_group_size=10_000)
        if commands:
            pq.write_table(size_problems.as_if_new(table), newer, row_group_size=10_000)
        candidates = "--policy", f"a={run}", "--policy", f"b={run}"
        arguments = {
            "train": ("--offline", logs, "--output", run),
            "evaluate": (newer, "--policy", run, *report),
            "compare": (newer, *candidates, "--baseline", run, *report),
        }
        for command in ("train", *commands):
            cost = measure(command, *arguments[command], settings=settings)
            rows.append([case, f"{len(table):,}", f"`{command}`", *cost])
            print(*rows[-1], file=sys.stderr)
    show(["case", "rows", "command", "CPU", "peak"], rows)


def streaming(families: Sequence[str], trials: int, factor: int) -> None:
    """The models see the same number of rows, however many are streamed."""

    def evaluate(trial: Trial) -> rl.Report:
        with patch.object(Dataset, "rows_that_fit", lambda *_: SAMPLE_ROWS):
            return rl.evaluate(trial.logs, target_column="target", settings=trial.settings)

    rows = []
    for family in families:
        for size in (SAMPLE_ROWS * 9 // 10, SAMPLE_ROWS * factor):
            found = [(t := STREAMED[family](seed, size), evaluate(t)) for seed in range(trials)]
            lifts = [(report.lift, trial.truth - trial.logged_truth) for trial, report in found]
            cells = [median((lift.high - lift.low) / abs(true) for lift, true in lifts if lift)]
            cells.append(share(covers(*each) for each in lifts))
            for name in ("dm", "wdr", "mdr"):
                cells.append(share(covers(r.estimates[name], t.truth) for t, r in found))
            rows.append([family, f"{size:,}", trials, *cells])
            print(*rows[-1], file=sys.stderr)
    show(["policy", "rows", "trials", "width / lift", "lift covered", "DM", "WDR", "MDR"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "streaming"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--quick", action="store_true", help=f"set {' and '.join(QUICK)}")
    parser.add_argument("--then", nargs="+", default=[], choices=["evaluate", "compare"])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--factor", type=int, default=10, help="the rows, over those of the sample")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "speed":
            speed(Path(folder))
        elif options.what == "memory":
            memory(Path(folder), options.names or list(MEMORY_CASES), options.then, options.quick)
        else:
            streaming(options.names or list(STREAMED), options.trials, options.factor)


if __name__ == "__main__":
    main()
