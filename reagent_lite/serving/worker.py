"""One worker under uvicorn, and the supervisor of several."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import uvicorn

from reagent_lite.console import warn
from reagent_lite.errors import InputError
from reagent_lite.serving.app import make_app
from reagent_lite.serving.counters import new_block
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.options import ServeOptions
from reagent_lite.serving.service import Service

_FINISH_SECONDS = 20  # for requests still open after the drain
_KEEP_ALIVE_SECONDS = 75  # longer than the 60 s for which load balancers keep an idle connection
_RESTART_SECONDS = 1.0


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service = service
        config = uvicorn.Config(
            make_app(service),
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_lame_duck=service.options.drain_seconds,
            timeout_graceful_shutdown=_FINISH_SECONDS,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        super().handle_exit(sig, frame)


def run_worker(service: Service, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    server = _Server(service)
    gc.freeze()  # a full collection would otherwise stall requests to visit every imported module
    # uvicorn raises the signal again once it has drained, which is an orderly end here.
    with _on_stop(server.handle_exit):
        server.run([listener])
    gc.unfreeze()


def supervise(options: ServeOptions, workers: int, listener: socket.socket) -> None:
    """Keep this many workers running until SIGTERM or SIGINT."""
    memory = [new_block(shared=True) for _ in range(workers)]
    stops: list[int] = []
    started = 0

    def start(number: int) -> BaseProcess:
        nonlocal started
        # With one seed, workers would all draw the same sequence.
        own = options if options.seed is None else replace(options, seed=options.seed + started)
        started += 1
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_supervised, args=(own, memory, number, listener))
        process.start()
        return process

    processes: list[BaseProcess] = []
    with _on_stop(lambda sig, _: stops.append(sig)):
        try:
            processes.extend(map(start, range(workers)))
            while not stops:
                for number, process in enumerate(processes):
                    if not process.is_alive():
                        time.sleep(_RESTART_SECONDS)
                        if not stops:
                            warn(
                                f"A worker ended with status {process.exitcode}; starting another."
                            )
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


def _supervised(
    options: ServeOptions, memory: Sequence[Any], number: int, listener: socket.socket
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for Ctrl+C while loading
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        service = Service(options, Metrics(memory, number))
    except InputError as error:
        warn(f"A worker cannot start. {error}")
        sys.exit(2)
    run_worker(service, listener)


def _end_with_parent() -> None:
    """A supervisor that is killed outright must not leave workers that hold its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def _on_stop(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    signals = [signal.SIGINT, signal.SIGTERM]
    in_main = threading.current_thread() is threading.main_thread()
    previous = {sig: signal.signal(sig, handler) for sig in signals if in_main}
    try:
        yield
    finally:
        for sig, before in previous.items():
            signal.signal(sig, before)
