"""`serve`: the listening socket, a worker under uvicorn, and the supervisor of several workers."""

import asyncio
import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from reagent_lite.console import is_shown, show_progress
from reagent_lite.errors import InputError
from reagent_lite.locks import in_use
from reagent_lite.output import PathLike
from reagent_lite.serving.app import make_app
from reagent_lite.serving.metrics import Metrics, new_block
from reagent_lite.serving.protocol import HttpProtocol
from reagent_lite.serving.service import TOKEN_VARIABLE, ServeOptions, Service, require_posix
from reagent_lite.serving.watcher import is_deployment

_log = logging.getLogger(__name__)
_uvicorn_log = logging.getLogger("uvicorn.error")

_FINISH_SECONDS = 20  # for requests still open after the drain
_KEEP_ALIVE_SECONDS = 75  # longer than the 60 s for which load balancers keep an idle connection
_RESTART_SECONDS = 1.0


def serve(
    bundle: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    log_dir: PathLike | None = None,
    fsync: bool = False,
    rotate_mb: float = 128,
    rotate_seconds: float = 3600,
    drain_seconds: int = 1,
    seed: int | None = None,
) -> None:
    """Serve a bundle or a deployment over HTTP, and follow its changes, until SIGTERM or SIGINT.

    If REAGENT_LITE_TOKEN is set, callers must send it as a bearer token.

    Args:
        bundle: A bundle's folder, a link to one, or the run that holds it. Or a deployment file,
            which splits the traffic between a control and a candidate.
        host: The address to listen on.
        port: The port. 0 takes a free one, which is reported through `logging`.
        workers: Processes that serve; at most one a core.
        log_dir: Where each decision and feedback is logged before it is answered.
        fsync: Answer only once the log is on the disk itself.
        rotate_mb: The size at which a log file is closed.
        rotate_seconds: The age at which a log file is closed.
        drain_seconds: How long the service goes on answering, though not ready, after a signal.
        seed: Fixes the exploratory draws, for tests.

    Example:
        >>> rl.show_progress()
        >>> rl.serve("runs/first", log_dir="logs")
        >>> rl.serve("deployment.yaml", log_dir="logs", workers=2)
    """
    require_posix()
    for name, is_valid, rule in (
        ("port", 0 <= port <= 65535, "from 0 to 65535"),
        ("workers", workers >= 1, "at least 1"),
        ("rotate-mb", 0 < rotate_mb <= 2**20, "above 0 and at most 1048576"),
        ("rotate-seconds", rotate_seconds > 0, "above 0"),
        ("drain-seconds", 0 <= drain_seconds <= 3600, "from 0 to 3600"),
        ("seed", seed is None or seed >= 0, "at least 0"),
        ("fsync", not fsync or log_dir is not None, "given with --log-dir"),
    ):
        if not is_valid:
            raise InputError(f"--{name} must be {rule}.")
    options = ServeOptions(
        bundle=Path(bundle).absolute(),  # not resolved: a link is followed anew when it changes
        log_dir=None if log_dir is None else Path(log_dir).absolute(),
        fsync=fsync,
        rotate_mb=rotate_mb,
        rotate_seconds=rotate_seconds,
        drain_seconds=drain_seconds,
        seed=seed,
        token=_token(),
    )
    # A report's folder holds a deployment file, and is not replaced while that is being served.
    path = options.bundle
    keeping = in_use(path.resolve().parent) if is_deployment(path) else nullcontext()
    with keeping, _bind(host, port) as listener:
        # Loaded here even for several workers, so that a bad bundle is refused once, and at once.
        service = Service(options, Metrics([new_block(shared=False)], 0))
        listener.listen(2048)
        address, port = listener.getsockname()[:2]
        if options.token is None and not ipaddress.ip_address(address).is_loopback:
            _log.warning(
                "Anyone who can reach this port can use the service. Set %s.", TOKEN_VARIABLE
            )
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        for problem in service.problems:
            _log.warning("%s", problem)
        if service.router.deployment is not None and log_dir is None:
            _log.warning("Without --log-dir nothing is logged, so the arms cannot be compared.")
        _log.info("Serving %s at %s", service.router.describe(), url)
        if workers == 1:
            _run_worker(service, listener)
        else:
            _supervise(options, workers, listener)


def _token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    token = token.strip()
    # An empty token is more likely a secret that failed to load than a wish for an open service.
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII, not empty. Fix or unset it.")
    return token


def _bind(host: str, port: int) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        cause = getattr(error, "strerror", None) or "not a host name"
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service = service
        config = uvicorn.Config(
            make_app(service),
            http=HttpProtocol,
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_lame_duck=service.options.drain_seconds,
            timeout_graceful_shutdown=_FINISH_SECONDS + 2,  # after `_close_connections`
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would cancel each request that outlasts its patience, and print a traceback."""
        seconds = self._service.options.drain_seconds + _FINISH_SECONDS
        timer = asyncio.get_running_loop().call_later(seconds, self._close_connections)
        try:
            await super().shutdown(sockets)
            if self.force_exit:  # a second Ctrl+C, after which uvicorn waits for nothing
                self._close_connections()
                await asyncio.sleep(0.1)
                await self.lifespan.shutdown()
        finally:
            timer.cancel()
            _uvicorn_log.disabled = False

    def _close_connections(self) -> None:
        if connections := list(self.server_state.connections):
            _log.warning("Closing connections that have not finished: %d.", len(connections))
            _uvicorn_log.disabled = True  # a response that was being written now fails
            for connection in connections:
                connection.transport.abort()


def _run_worker(service: Service, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    server = _Server(service)
    gc.freeze()  # a full collection would otherwise stall requests to visit every imported module
    # uvicorn raises the signal again once it has drained, which is an orderly end here.
    with _handling_stop_signals(server.handle_exit):
        server.run([listener])
    gc.unfreeze()


def _supervise(options: ServeOptions, workers: int, listener: socket.socket) -> None:
    """Keep this many workers running until SIGTERM or SIGINT.

    This takes the place of uvicorn's `--workers`. In a trial of uvicorn 0.58, its workers went on
    serving, and held the port, after `kill -9` of their supervisor. It also has no way to hand a
    replacement its predecessor's counters, or to fail `/readyz` while draining.
    """
    memory = [new_block(shared=True) for _ in range(workers)]
    stop_signals: list[int] = []
    started = 0

    def start(number: int) -> BaseProcess:
        nonlocal started
        # With one seed, workers would all draw the same sequence.
        own = options if options.seed is None else replace(options, seed=options.seed + started)
        started += 1
        process = multiprocessing.get_context("spawn").Process(
            target=_worker_main, args=(own, memory, number, listener, is_shown())
        )
        process.start()
        return process

    processes: list[BaseProcess] = []
    with _handling_stop_signals(lambda sig, _: stop_signals.append(sig)):
        try:
            processes.extend(map(start, range(workers)))
            while not stop_signals:
                for number, process in enumerate(processes):
                    if process.is_alive():
                        continue
                    time.sleep(_RESTART_SECONDS)
                    if not stop_signals:
                        status = process.exitcode
                        _log.warning("A worker ended with status %s; starting another.", status)
                        processes[number] = start(number)
                time.sleep(0.1)
        finally:
            listener.close()
            for process in processes:
                process.terminate()
            deadline = time.monotonic() + options.drain_seconds + _FINISH_SECONDS + 5
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()


def _worker_main(
    options: ServeOptions,
    memory: Sequence[Any],
    number: int,
    listener: socket.socket,
    is_verbose: bool,
) -> None:
    show_progress(is_verbose)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for Ctrl+C while loading
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        service = Service(options, Metrics(memory, number))
    except InputError as error:
        _log.warning("A worker cannot start. %s", error)
        sys.exit(2)
    _run_worker(service, listener)


def _end_with_parent() -> None:
    """A supervisor that is killed outright must not leave workers that hold its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def _handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    signals = [signal.SIGINT, signal.SIGTERM]
    in_main = threading.current_thread() is threading.main_thread()
    previous = {sig: signal.signal(sig, handler) for sig in signals if in_main}
    try:
        yield
    finally:
        for sig, before in previous.items():
            signal.signal(sig, before)
