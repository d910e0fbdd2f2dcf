"""Commands for serving."""

from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import app

Served = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A bundle, a run folder or a deployment file.")
]
Workers = Annotated[int, typer.Option(help="Processes that serve; at most one a core.")]


@app.command()
def serve(
    bundle: Served,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    workers: Workers = 1,
    log_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Log decisions and feedback here.")
    ] = None,
    fsync: Annotated[
        bool, typer.Option("--fsync", help="Answer only once the log is on the disk itself.")
    ] = False,
    rotate_mb: Annotated[float, typer.Option(help="Close a log file at this size.")] = 128,
    rotate_seconds: Annotated[float, typer.Option(help="Close a log file at this age.")] = 3600,
    drain_seconds: Annotated[
        int, typer.Option(help="After SIGTERM, fail /readyz but go on answering for this long.")
    ] = 1,
    seed: Annotated[int | None, typer.Option(help="Fix the exploratory draws, for tests.")] = None,
) -> None:
    """Serve a policy over HTTP, and follow BUNDLE when it is replaced.

    A deployment file (YAML) splits the traffic between a control and a candidate, can let the
    caller's own rule be either, and runs shadow models.

    If REAGENT_LITE_TOKEN is set, callers must send it as a bearer token.
    """
    from reagent_lite.serving import server

    server.serve(
        bundle,
        host=host,
        port=port,
        workers=workers,
        log_dir=log_dir,
        fsync=fsync,
        rotate_mb=rotate_mb,
        rotate_seconds=rotate_seconds,
        drain_seconds=drain_seconds,
        seed=seed,
    )


@app.command()
def bench(
    bundle: Served,
    seconds: Annotated[float, typer.Option(help="The length of each measurement.")] = 2,
    connections: Annotated[int, typer.Option(help="For the closed and the open loop.")] = 32,
    rate: Annotated[
        float | None,
        typer.Option(help="Requests a second in the open loop; by default half the closed loop's."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Requests in a batch.")] = 256,
    candidates: Annotated[int, typer.Option(help="In a request to a parametric policy.")] = 10,
    workers: Workers = 1,
    log: Annotated[bool, typer.Option(help="Log decisions, to a temporary folder.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure a policy's latency and throughput, in process and over HTTP."""
    import msgspec

    from reagent_lite.console import results
    from reagent_lite.serving import bench as benchmark

    measurements = benchmark.bench(
        bundle,
        seconds=seconds,
        connections=connections,
        rate=rate,
        batch_size=batch_size,
        candidates=candidates,
        workers=workers,
        log=log,
    )
    if as_json:
        print(msgspec.json.encode({"format_version": 1, "measurements": measurements}).decode())
    else:
        results.print(benchmark.as_table(measurements))
