"""Times both timeline engines beside a plain Spark window query, each as a whole process.

python benchmarks/timeline.py --rows 2000000 20000000
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pyspark

ROOT = Path(__file__).resolve().parents[1]
FEATURES, EPISODE_LENGTH, ROWS_A_FILE = 20, 50, 250_000
JOBS = ("plain", "spark", "local")


def write_logs(folder: Path, rows: int) -> None:
    """Shuffled rows with their features in a map."""
    rng = np.random.default_rng(0)
    order = rng.permutation(rows)
    names = pa.array([f"feature_{index}" for index in range(FEATURES)])
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for start in range(0, rows, ROWS_A_FILE):
        episode, step = np.divmod(order[start : start + ROWS_A_FILE], EPISODE_LENGTH)
        count = len(step)
        table = {
            "mdp_id": pa.array(episode).cast(pa.string()),
            "sequence_number": step,
            "state_features": pa.MapArray.from_arrays(
                np.arange(count + 1, dtype=np.int32) * FEATURES,
                names.take(np.tile(np.arange(FEATURES), count)),
                rng.normal(size=count * FEATURES),
            ),
            "action": pa.array(["a", "b", "c", "d"]).take(rng.integers(4, size=count)),
            "reward": rng.normal(size=count),
            "action_probability": rng.uniform(0.1, 0.9, count),
        }
        pq.write_table(pa.table(table), partial / f"part-{start // ROWS_A_FILE:05}.parquet")
    partial.rename(folder)


def command(job: str, logs: Path, output: Path) -> list[str | Path]:
    if job == "local":
        return [sys.executable, "-m", "reagent_lite", "timeline", logs, "--output", output]
    submit = Path(pyspark.__file__).parent / "bin" / "spark-submit"
    options = [submit, "--master", "local[2]", "--driver-memory", "4g"]
    if job == "plain":
        return [*options, ROOT / "benchmarks" / "timeline_plain_spark.py", logs, output]
    return [*options, ROOT / "workflows" / "timeline.py", logs, "--output", output]


def measure(job: str, logs: Path, rows: int) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""
    output = logs.with_name("output")
    shutil.rmtree(output, ignore_errors=True)
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable}
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        child = subprocess.Popen(command(job, logs, output), env=environment, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        if status or pyarrow.dataset.dataset(output).count_rows() != rows:
            sys.exit(f"{job} failed:\n{log.read()[-3000:]}")
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000])
    parser.add_argument("--jobs", choices=JOBS, nargs="*", default=JOBS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where to keep the logs between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("| rows | job | seconds (median) | each run | peak GB |\n" + "| --- " * 5 + "|")
        for rows in options.rows:
            logs = (options.folder or Path(scratch)) / f"logs-{rows}"
            if not logs.exists():
                write_logs(logs, rows)
            # In turns, so that a slow minute of the machine is shared.
            turns = [
                [measure(job, logs, rows) for job in options.jobs] for _ in range(options.repeats)
            ]
            for job, runs in zip(options.jobs, zip(*turns, strict=True), strict=True):
                times, peaks = zip(*runs, strict=True)
                each = ", ".join(f"{seconds:.1f}" for seconds in times)
                median = statistics.median(times)
                print(
                    f"| {rows:,} | {job} | {median:.1f} | {each} | {max(peaks):.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
