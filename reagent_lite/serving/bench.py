"""`bench`: the latency and throughput of a user's own bundle."""

import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import msgspec
import numpy as np
from rich.table import Table

from reagent_lite.console import progress_bar
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.serving.child import running_service
from reagent_lite.serving.examples import example_request
from reagent_lite.serving.load import generate_load
from reagent_lite.serving.messages import (
    MAX_BATCH,
    MAX_BATCH_CANDIDATES,
    MAX_BODY_BYTES,
    MAX_CANDIDATES,
)
from reagent_lite.serving.policy import Policy

_Timing = tuple[list[float], int, float]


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
    """Time the bundle in process and over loopback HTTP, for `seconds` a measurement.

    Requests are made from the manifest, with `candidates` each for a parametric policy. The open
    loop offers `rate` requests a second, by default half of what the closed loop reached. With
    `log` the service logs to a temporary folder.
    """
    for name, is_valid, rule in (
        ("seconds", 0 < seconds <= 3600, "above 0 and at most 3600"),
        ("connections", 1 <= connections <= 500, "from 1 to 500"),
        ("rate", rate is None or 0 < rate <= 100_000, "above 0 and at most 100000"),
        ("batch-size", 1 <= batch_size <= MAX_BATCH, f"from 1 to {MAX_BATCH}"),
        ("candidates", 1 <= candidates <= MAX_CANDIDATES, f"from 1 to {MAX_CANDIDATES}"),
    ):
        if not is_valid:
            raise InputError(f"--{name} must be {rule}.")
    policy = Policy(bundle)
    requests = [example_request(policy.manifest.inputs, seed, candidates) for seed in range(32)]
    bodies = [msgspec.json.encode(request) for request in requests]
    fitting = MAX_BODY_BYTES // (max(map(len, bodies)) + 16), MAX_BATCH_CANDIDATES // candidates
    batch = list(islice(cycle(requests), max(min(batch_size, *fitting), 1)))
    singles = cycle(requests)
    found: list[Measurement] = []

    with (
        tempfile.TemporaryDirectory() as folder,
        running_service(bundle, log_dir=folder if log else None, workers=workers) as url,
        ThreadPoolExecutor(1) as thread,  # a notebook's own thread already runs an event loop
        progress_bar() as progress,
    ):
        task = progress.add_task("Timing", total=6)

        def measure(name: str, size: int, run: Callable[[float], _Timing]) -> Measurement:
            run(min(seconds / 5, 1))  # warms caches up
            found.append(_summarize(name, size, *run(seconds)))
            progress.advance(task)
            return found[-1]

        def post(
            path: str, sent: Sequence[bytes], connections: int, rate: float | None = None
        ) -> Callable[[float], _Timing]:
            return lambda seconds: thread.submit(
                generate_load, url + path, sent, connections=connections, seconds=seconds, rate=rate
            ).result()

        size = len(batch)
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
        whole = msgspec.json.encode({"requests": batch})
        measure(f"HTTP, batch of {size}", size, post("/v1/act/batch", [whole], workers))
    return found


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
    p50, p95, p99 = (
        (1000 * np.percentile(latencies, [50, 95, 99])).tolist() if latencies else [None] * 3
    )
    done = len(latencies)
    return Measurement(name, done + failures, failures, p50, p95, p99, done * size / elapsed)
