"""The command line. Each command only parses its options and calls one function.

Commands import their stage when they run, so that `--help` and `serve` load no torch.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from reagent_lite.cli import environments, evaluation, features, logs, monitoring, serving, training
from reagent_lite.cli.app import app
from reagent_lite.console import show_progress
from reagent_lite.errors import InputError, ModelError

__all__ = [
    "environments",
    "evaluation",
    "features",
    "logs",
    "main",
    "monitoring",
    "serving",
    "training",
]


def main() -> None:
    show_progress()
    try:
        with _stopping_on_signals():
            app(prog_name="reagent-lite")
    except (InputError, ModelError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        show_progress(False)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl+C does, so that unfinished files are removed."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    # A signal that the caller ignores, as a shell does for a background job, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except BaseException:
        # DuckDB and others turn an interruption into an error of their own.
        if received:
            sys.exit(128 + received[0])
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
