"""The action service beside a plain FastAPI route, under wrk on loopback. Needs Linux and wrk.

    python benchmarks/serving.py FOLDER [--only train|process|http|arms|batch|memory] [--seconds 3]

The bundle is trained once into FOLDER: 20 features of mixed kinds, 2x256, 4 actions.
"""

import argparse
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from reagent_lite.serving.policy import Policy

ROUNDS = 3
SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = io.open(os.getenv("BODY")):read("*a")
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("RESULT %d %d %d %d %d\\n", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status))
end
"""


def states(count: int, seed: int) -> list[dict[str, Any]]:
    """12 normal features, 3 skewed, 2 probabilities, a count, a flag and a category."""
    rng = np.random.default_rng(seed)
    columns: dict[str, Any] = {f"normal_{n}": rng.normal(n, 1 + n, count) for n in range(12)}
    columns |= {f"amount_{n}": rng.lognormal(n, 1.5, count) for n in range(3)}
    columns |= {f"rate_{n}": rng.beta(1, 8, count) for n in range(2)}
    columns |= {"visits": rng.geometric(0.05, count), "member": rng.random(count) < 0.3}
    columns["country"] = rng.choice(["de", "fr", "jp", "uk", "us"], count)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def train(run: Path) -> None:
    import pyarrow as pa

    from reagent_lite.pipeline.train import train_offline

    rng = np.random.default_rng(0)
    logs = [
        {
            "mdp_id": str(row // 5),
            "sequence_number": row,
            "state_features": state,
            "action": "abcd"[action],
            "action_probability": 0.25,
            "reward": state[f"normal_{action}"] - action,
        }
        for row, (state, action) in enumerate(
            zip(states(5_000, 0), rng.integers(4, size=5_000), strict=True)
        )
    ]
    settings = {"network": {"hidden": [256, 256]}, "training": {"steps": 200}}
    train_offline(pa.Table.from_pylist(logs), run, settings=settings)


@contextmanager
def server(*arguments: object) -> Iterator[tuple[str, int]]:
    """Run Python with these arguments and then a free port. Yields the URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, arguments), str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()


@contextmanager
def service(path: Path, *options: str) -> Iterator[tuple[str, int]]:
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as logs,
        server("-m", "reagent_lite", "serve", path, "--log-dir", logs, *options, "--port") as found,
    ):
        yield found


def wrk(url: str, body: object, connections: int, seconds: int) -> tuple[int, float, float, float]:
    """Requests, requests a second, and the p50 and p99 in milliseconds. Any failure is an error."""
    with tempfile.TemporaryDirectory() as folder:
        file, script = Path(folder, "body.json"), Path(folder, "post.lua")
        file.write_text(json.dumps(body))
        script.write_text(SCRIPT)
        command = ["env", f"BODY={file}", "wrk", "-t1", f"-c{connections}", f"-d{seconds}s"]
        output = subprocess.check_output([*command, "-s", str(script), url], text=True)
    requests, microseconds, p50, p99, failures = map(int, output.split("RESULT")[1].split())
    if failures or not requests:
        raise RuntimeError(output)
    return requests, requests / microseconds * 1e6, p50 / 1e3, p99 / 1e3


def in_process(run: Path, seconds: int) -> None:
    policy, sample = Policy(run), states(1_000, 1)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for state in sample:
            start = time.perf_counter()
            policy.act(state)
            times.append(1e6 * (time.perf_counter() - start))
    p50, p99 = np.percentile(times, [50, 99])
    print(f"Policy.act: mean {np.mean(times):.0f} µs, p50 {p50:.0f} µs, p99 {p99:.0f} µs")


def over_http(run: Path, seconds: int) -> None:
    body = {"state_features": states(1, 1)[0]}
    with (
        server(Path(__file__).with_name("serving_plain.py"), run) as (plain, _),
        service(run) as (ours, _),
        service(run, "--fsync") as (synced, _),
    ):
        urls = {"plain route": plain, "service": ours, "service --fsync": synced}
        for url in urls.values():
            wrk(f"{url}/v1/act", body, 32, 1)
        for connections in 1, 32:
            rounds = [
                [wrk(f"{url}/v1/act", body, connections, seconds) for url in urls.values()]
                for _ in range(ROUNDS)
            ]
            for name, (_, rate, p50, p99) in zip(urls, np.median(rounds, axis=0), strict=True):
                print(f"{connections:2} connections, {name:16}", end="")
                print(f"{rate:7,.0f} requests/s, p50 {p50:.2f} ms, p99 {p99:.2f} ms")


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def arms(run: Path, seconds: int) -> None:
    """Each role loads its own copy of the bundle. An even split is the worst for micro-batching."""
    bundle, candidate = {"bundle": run.name}, {"bundle": run.name, "share": 0.5}
    deployments = {
        "two arms": {"arms": {"control": bundle, "candidate": candidate}},
        "caller and bundle": {"arms": {"control": {"caller": True}, "candidate": candidate}},
        "two arms and a shadow": {
            "arms": {"control": bundle, "candidate": candidate},
            "shadow": [run.name],
        },
    }
    paths = {"one bundle": run}
    for name, fields in deployments.items():
        paths[name] = run.with_name(f"{name}.yaml")
        paths[name].write_text(json.dumps({"experiment": "benchmark", **fields}))

    def measure(name: str, url: str, pid: int, seconds: int) -> tuple[float, float]:
        # Without an id each decision is its own unit, so that one body reaches both arms.
        body: dict[str, Any] = {"state_features": states(1, 1)[0]}
        if "caller" in name:
            body["default_action"] = "a"
        before = cpu_seconds(pid)
        requests, rate, _, _ = wrk(f"{url}/v1/act", body, 32, seconds)
        return rate, 1e6 * (cpu_seconds(pid) - before) / requests

    with ExitStack() as stack:
        services = {name: stack.enter_context(service(path)) for name, path in paths.items()}
        for name, found in services.items():
            measure(name, *found, 1)
        rounds = [
            [measure(name, *found, seconds) for name, found in services.items()]
            for _ in range(ROUNDS)
        ]
    medians = np.median(rounds, axis=0)
    for name, (rate, cpu) in zip(services, medians, strict=True):
        print(f"{name:22}{rate:7,.0f} requests/s ({rate / medians[0, 0]:.0%}), ", end="")
        print(f"{cpu:.0f} µs of CPU a request")


def batches(run: Path, seconds: int) -> None:
    with service(run) as (url, _):
        for size in 100, 1_000:
            body = {"requests": [{"state_features": state} for state in states(size, 1)]}
            rates = [wrk(f"{url}/v1/act/batch", body, 1, seconds)[1] for _ in range(ROUNDS)]
            print(f"Batches of {size:,}: {size * statistics.median(rates):,.0f} decisions/s")


def memory(run: Path, seconds: int) -> None:
    body, served = {"state_features": states(1, 1)[0]}, 0
    with service(run) as (url, pid):
        while served < 1_000_000:
            served += wrk(f"{url}/v1/act", body, 32, 3 * seconds)[0]
            resident = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
            print(f"After {served:9,} requests: {int(resident) / 1024:.1f} MiB resident")


def main() -> None:
    parts = {
        "process": in_process,
        "http": over_http,
        "arms": arms,
        "batch": batches,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=["train", *parts])
    parser.add_argument("--seconds", type=int, default=3)
    arguments = parser.parse_args()
    run = arguments.folder / "run"
    if not (run / "policy").exists():
        train(run)
    for name, part in parts.items():
        if name in (arguments.only or parts):
            part(run, arguments.seconds)


if __name__ == "__main__":
    main()
