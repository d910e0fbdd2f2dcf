"""The real service in a child process, on a free loopback port: for `bench` and `demo`."""

import http.client
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.serving.service import TOKEN_VARIABLE

_START_SECONDS = 120


@contextmanager
def running_service(
    bundle: PathLike, *, log_dir: PathLike | None = None, workers: int = 1, seed: int | None = None
) -> Iterator[str]:
    """Yield the URL of a ready service, which asks for no token and stops when the block ends."""
    command = [sys.executable, "-m", "reagent_lite", "serve", str(Path(bundle).absolute())]
    options = {"port": 0, "drain-seconds": 0, "workers": workers, "log-dir": log_dir, "seed": seed}
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    with (
        tempfile.NamedTemporaryFile("ab") as stderr,
        subprocess.Popen(command, stderr=stderr, env=environment) as process,
    ):
        try:
            yield wait_until_ready(process, Path(stderr.name))
        finally:
            process.terminate()


def wait_until_ready(process: "subprocess.Popen[bytes]", stderr: Path) -> str:
    """The URL of a starting service, whose standard error goes to this file."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"^Serving .* at http://(\S+)\n", _read(stderr), re.MULTILINE):
            connection = http.client.HTTPConnection(found[1], timeout=_START_SECONDS)
            try:
                connection.request("GET", "/healthz")  # waits in the queue for the first worker
                connection.getresponse().read()
            finally:
                connection.close()
            return f"http://{found[1]}"
        time.sleep(0.02)
    if process.poll() == 2:
        raise InputError(_read(stderr).removeprefix("error: ").strip())
    raise RuntimeError(f"The service did not start. {_read(stderr)}")


def _read(file: Path) -> str:
    return file.read_text(errors="replace")
