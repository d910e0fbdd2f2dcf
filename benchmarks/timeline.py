"""Times the timeline, each job as a whole process, and prints Markdown tables.

    python benchmarks/timeline.py                  # all parts but `memory`
    python benchmarks/timeline.py memory           # the local engine on 20M rows
    python benchmarks/timeline.py engines --repeats 3

engines   both engines beside a plain Spark window query
feedback  the local engine with and without late feedback
growth    ten times the features, the files or the feedback rows
wide      the same cells in 2,000 columns and in 20; one wide CSV row; a row past the limit
memory    the local engine's peak on ten times the rows
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[1]
EPISODE_LENGTH, ROWS_PER_FILE = 50, 250_000


def write_logs(folder: Path, rows: int, features: int, files: int, ids: bool) -> None:
    """Shuffled rows with their features in a map."""
    rng = np.random.default_rng(0)
    names = pa.array([f"feature_{index}" for index in range(features)])
    for number, order in enumerate(np.array_split(rng.permutation(rows), files)):
        episode, step = np.divmod(order, EPISODE_LENGTH)
        count = len(step)
        table = {
            "mdp_id": pa.array(episode).cast(pa.string()),
            "sequence_number": step,
            "state_features": pa.MapArray.from_arrays(
                np.arange(count + 1, dtype=np.int32) * features,
                names.take(np.tile(np.arange(features), count)),
                rng.normal(size=count * features),
            ),
            "action": pa.array(["a", "b", "c", "d"]).take(rng.integers(4, size=count)),
            "reward": rng.normal(size=count),
            "action_probability": rng.uniform(0.1, 0.9, count),
        }
        if ids:
            table["decision_id"] = pa.array(order).cast(pa.string())
            del table["reward"]
        pq.write_table(pa.table(table), folder / f"part-{number:05}.parquet")


def write_feedback(folder: Path, rows: int, decisions: int) -> None:
    """Rewards for random decisions, some of which get several."""
    rng = np.random.default_rng(1)
    table = {
        "decision_id": pa.array(rng.integers(decisions, size=rows)).cast(pa.string()),
        "feedback_id": pa.array(["click", "purchase"]).take(rng.integers(2, size=rows)),
        "reward": rng.normal(size=rows),
    }
    pq.write_table(pa.table(table), folder / "part-0.parquet", row_group_size=ROWS_PER_FILE)


def write_csv_row(folder: Path, features: int) -> None:
    header = [f"state_features.f{index}" for index in range(features)]
    values = [str(value) for value in np.random.default_rng(0).normal(size=features)]
    lines = [["mdp_id,sequence_number,action,reward", *header], ["e,0,a,1", *values]]
    (folder / "logs.csv").write_text("".join(",".join(line) + "\n" for line in lines))


@dataclass(frozen=True)
class Job:
    logs: Path
    transitions: int | None
    """How many it must write, or None if it must refuse the logs for a limit."""
    engine: str = "local"
    feedback: Path | None = None

    def command(self, output: Path) -> list[str | Path]:
        arguments: list[str | Path] = [self.logs, "--output", output]
        if self.feedback:
            arguments += ["--feedback", self.feedback]
        if self.engine == "local":
            return [sys.executable, "-m", "reagent_lite", "timeline", *arguments]
        import pyspark

        submit = Path(pyspark.__file__).parent / "bin" / "spark-submit"
        options = [submit, "--master", "local[2]", "--driver-memory", "4g"]
        if self.engine == "plain":
            return [*options, ROOT / "benchmarks" / "timeline_plain_spark.py", self.logs, output]
        return [*options, ROOT / "workflows" / "timeline.py", *arguments]

    def measure(self, output: Path) -> tuple[float, float, float]:
        """Seconds, CPU seconds, and the peak resident memory in GB."""
        environment = os.environ | {"PYSPARK_PYTHON": sys.executable}
        with tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            child = subprocess.Popen(self.command(output), env=environment, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - started
            log.seek(0)
            said = log.read()
        if self.transitions is None:
            is_right = os.waitstatus_to_exitcode(status) == 2 and "limit" in said
        else:
            is_right = (
                not status and pyarrow.dataset.dataset(output).count_rows() == self.transitions
            )
        if not is_right:
            sys.exit(f"{self} went wrong:\n{said[-3000:]}")
        shutil.rmtree(output, ignore_errors=True)
        return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


class Benchmark:
    def __init__(self, folder: Path, rows: int, repeats: int) -> None:
        self.folder, self.rows, self.repeats = folder, rows, repeats

    def data(self, write: Callable[..., None], *sizes: int) -> Path:
        """A folder that `write` has filled, now or in an earlier run."""
        folder = self.folder / "-".join([write.__name__.removeprefix("write_"), *map(str, sizes)])
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(parents=True, exist_ok=True)
            # In a process of its own, since a job's peak memory starts from this one's.
            if not (child := os.fork()):
                write(partial, *sizes)
                os._exit(0)
            if os.waitpid(child, 0)[1]:
                sys.exit(f"Could not write {folder}.")
            partial.rename(folder)
        return folder

    def logs(self, rows: int, features: int = 20, files: int = 0, *, ids: bool = False) -> Path:
        return self.data(write_logs, rows, features, files or -(-rows // ROWS_PER_FILE), ids)

    def compare(self, title: str, jobs: dict[str, Job]) -> None:
        """Print a table in which each job is set against the first."""
        # In turns, so that a slow minute of the machine is shared.
        output = self.folder / "output"
        turns = [[job.measure(output) for job in jobs.values()] for _ in range(self.repeats)]
        print(
            f"\n| {title} | seconds | each run | CPU seconds | peak GB | time ratio | speed ratio |"
        )
        print("| --- " * 7 + "|")
        first = statistics.median(turn[0][0] for turn in turns)
        for name, runs in zip(jobs, zip(*turns, strict=True), strict=True):
            times, cpu, peaks = zip(*runs, strict=True)
            median, each = statistics.median(times), ", ".join(f"{t:.1f}" for t in times)
            print(
                f"| {name} | {median:.1f} | {each} | {statistics.median(cpu):.1f} "
                f"| {max(peaks):.2f} | {median / first:.2f} | {first / median:.2f} |",
                flush=True,
            )

    def engines(self) -> None:
        logs, rows = self.logs(self.rows), self.rows
        names = {"plain Spark query": "plain", "Spark engine": "spark", "local engine": "local"}
        self.compare(f"{rows:,} rows", {name: Job(logs, rows, job) for name, job in names.items()})

    def feedback(self) -> None:
        rows = self.rows
        late = Job(self.logs(rows, ids=True), rows, feedback=self.data(write_feedback, rows, rows))
        jobs = {"rewards in the logs": Job(self.logs(rows), rows), f"{rows:,} of feedback": late}
        self.compare(f"{rows:,} rows", jobs)

    def growth(self) -> None:
        rows = self.rows // 100
        jobs = {f"{n:,}": Job(self.logs(rows, n), rows) for n in (200, 2000)}
        self.compare(f"features, in {rows:,} rows", jobs)
        jobs = {f"{n:,}": Job(self.logs(10 * n, files=n), 10 * n) for n in (50, 500, 5000)}
        self.compare("files of 10 rows", jobs)
        rows = self.rows // 10
        jobs = {
            f"{n:,}": Job(
                self.logs(rows, ids=True), rows, feedback=self.data(write_feedback, n, rows)
            )
            for n in (rows, 10 * rows)
        }
        self.compare(f"rows of feedback, for {rows:,} decisions", jobs)

    def wide(self) -> None:
        rows, few = self.rows, self.rows // 100
        jobs = {
            f"{rows:,} x 20": Job(self.logs(rows), rows),
            f"{few:,} x 2,000": Job(self.logs(few, 2000), few),
            "one CSV row of 2,000": Job(self.data(write_csv_row, 2000), 1),
            "one CSV row of 20,001, refused": Job(self.data(write_csv_row, 20_001), None),
            "one Parquet row of 20,001, refused": Job(self.logs(1, 20_001), None),
        }
        self.compare("rows x features", jobs)

    def memory(self) -> None:
        jobs = {f"{n:,}": Job(self.logs(n), n) for n in (self.rows, 10 * self.rows)}
        self.compare("rows, on the local engine", jobs)


def main() -> None:
    parts = ["engines", "feedback", "growth", "wide", "memory"]
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=parts[:-1])
    parser.add_argument("--rows", type=int, default=2_000_000, help="the other sizes follow it")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where to keep the logs between runs")
    options = parser.parse_args()
    if not set(options.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options.folder or Path(scratch), options.rows, options.repeats)
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
