"""`bench`: the latency and throughput of a user's own bundle or deployment."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from rich.table import Table

from reagent_lite.console import progress_bar
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, scratch_folder
from reagent_lite.serving.child import running_service
from reagent_lite.serving.load import generate_load
from reagent_lite.serving.policy import Policy
from reagent_lite.serving.schemas import (
    MAX_BATCH,
    MAX_BATCH_CANDIDATES,
    MAX_BODY_BYTES,
    MAX_CANDIDATES,
)
from reagent_lite.serving.service import require_posix
from reagent_lite.serving.watcher import Watcher

_log = logging.getLogger(__name__)

_Timing = tuple[list[float], int, float]
"""The latency of each successful call, the number of failures, and the seconds elapsed."""


@dataclass(frozen=True)
class Measurement:
    """Latencies are of one call, which for a batch is many decisions; None if none succeeded."""

    name: str
    calls: int
    failures: int
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    decisions_per_second: float


def bench(
    bundle: PathLike,
    *,
    seconds: float = 2,
    connections: int = 32,
    rate: float | None = None,
    batch_size: int = 256,
    candidates: int = 10,
    workers: int = 1,
    log: bool = True,
) -> list[Measurement]:
    """Time a bundle in process and over loopback HTTP, on requests made from its manifest.

    Args:
        bundle: A bundle's folder, or the run that holds it. Or a deployment file, which is timed
            only over HTTP.
        seconds: The length of each measurement.
        connections: Concurrent connections, in the closed and the open loop.
        rate: Requests a second in the open loop; by default half of what the closed loop reached.
        batch_size: Requests in a batch.
        candidates: Candidates in each request to a parametric policy.
        workers: Processes that serve.
        log: Whether the service logs its decisions, to a temporary folder.

    Returns:
        A `Measurement` for each way of calling the policy.

    Example:
        >>> for measured in rl.bench("runs/first", seconds=1):
        ...     print(measured.name, measured.p99_ms, measured.decisions_per_second)
    """
    require_posix()
    for name, is_valid, rule in (
        ("seconds", 0 < seconds <= 3600, "above 0 and at most 3600"),
        ("connections", 1 <= connections <= 500, "from 1 to 500"),
        ("rate", rate is None or 0 < rate <= 100_000, "above 0 and at most 100000"),
        ("batch-size", 1 <= batch_size <= MAX_BATCH, f"from 1 to {MAX_BATCH}"),
        ("candidates", 1 <= candidates <= MAX_CANDIDATES, f"from 1 to {MAX_CANDIDATES}"),
    ):
        if not is_valid:
            raise InputError(f"--{name} must be {rule}.")
    router = Watcher(Path(bundle), seed=None, log=None).loaded.router
    policy = Policy(bundle) if router.deployment is None else None
    requests = [router.example_request(seed, candidates) for seed in range(32)]
    bodies = [msgspec.json.encode(request) for request in requests]
    most_in_body = MAX_BODY_BYTES // (max(map(len, bodies)) + 16)
    size = max(min(batch_size, most_in_body, MAX_BATCH_CANDIDATES // candidates), 1)
    if size < batch_size:
        _log.info("Batches hold %d requests, the most that the service's limits allow.", size)
    batch = list(islice(cycle(requests), size))
    singles = cycle(requests)
    measurements: list[Measurement] = []

    with (
        scratch_folder() as folder,
        running_service(bundle, log_dir=folder if log else None, workers=workers) as url,
        ThreadPoolExecutor(1) as thread,  # a notebook's own thread already runs an event loop
        progress_bar() as progress,
    ):
        task = progress.add_task("Timing", total=4 if policy is None else 6)

        def measure(name: str, size: int, run: Callable[[float], _Timing]) -> Measurement:
            run(min(seconds / 5, 1))  # a warm-up
            measurements.append(_summarize(name, size, *run(seconds)))
            progress.advance(task)
            return measurements[-1]

        def post(
            path: str, sent: Sequence[bytes], connections: int, rate: float | None = None
        ) -> Callable[[float], _Timing]:
            return lambda seconds: thread.submit(
                generate_load, url + path, sent, connections=connections, seconds=seconds, rate=rate
            ).result()

        if policy is not None:
            measure("in process", 1, lambda s: _repeat(lambda: policy.act(**next(singles)), s))
            measure(
                f"in process, batch of {size}",
                size,
                lambda s: _repeat(lambda: policy.act_batch(batch), s),
            )
        measure("HTTP, 1 connection", 1, post("/v1/act", bodies, 1))
        closed = measure(
            f"HTTP, closed loop of {connections}", 1, post("/v1/act", bodies, connections)
        )
        rate = rate or max(closed.decisions_per_second / 2, 1)
        measure(f"HTTP, open loop at {rate:,.0f}/s", 1, post("/v1/act", bodies, connections, rate))
        batch_body = msgspec.json.encode({"requests": batch})
        measure(f"HTTP, batch of {size}", size, post("/v1/act/batch", [batch_body], workers))
    return measurements


def as_table(measurements: Sequence[Measurement]) -> Table:
    table = Table(box=None)
    table.add_column("")
    for heading in ("p50 ms", "p95 ms", "p99 ms", "decisions/s", "failed"):
        table.add_column(heading, justify="right")
    for one in measurements:
        times = ["-" if ms is None else f"{ms:.3f}" for ms in (one.p50_ms, one.p95_ms, one.p99_ms)]
        table.add_row(one.name, *times, f"{one.decisions_per_second:,.0f}", str(one.failures))
    return table


def _repeat(call: Callable[[], Any], seconds: float) -> _Timing:
    latencies = []
    start = now = time.perf_counter()
    while now < start + seconds:
        before = now
        call()
        now = time.perf_counter()
        latencies.append(now - before)
    return latencies, 0, now - start


def _summarize(
    name: str, size: int, latencies: list[float], failures: int, elapsed: float
) -> Measurement:
    p50 = p95 = p99 = None
    if latencies:
        p50, p95, p99 = (1000 * np.percentile(latencies, [50, 95, 99])).tolist()
    done = len(latencies)
    return Measurement(name, done + failures, failures, p50, p95, p99, done * size / elapsed)
