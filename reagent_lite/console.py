"""What reaches the terminal.

The library reports through `logging`, under the name `reagent_lite`, and prints nothing until
`show_progress` is called, as the command line does. Markup is off, so users' text stays text.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import ClassVar

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

_SECONDS_BETWEEN_LINES = 10.0

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False)

_library = logging.getLogger("reagent_lite")


class _TerminalHandler(logging.Handler):
    """Prints through the console that draws the progress bars, so that neither cuts the other."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            messages.print(f"warning: {self.format(record)}", style="yellow")
        else:
            messages.print(self.format(record))


_terminal = _TerminalHandler(logging.INFO)


def show_progress(enabled: bool = True) -> None:
    """Print messages, warnings and progress bars on standard error, as the command line does.

    Args:
        enabled: False makes the library silent again.

    Example:
        >>> rl.show_progress()
        >>> rl.train_offline("logs.csv", "runs/first")
    """
    if enabled:
        _library.addHandler(_terminal)
        _library.setLevel(logging.INFO)
    elif is_shown():
        _library.removeHandler(_terminal)
        _library.setLevel(logging.NOTSET)


def is_shown() -> bool:
    """Whether `show_progress` is in force."""
    return _terminal in _library.handlers


def progress_bar(*, visible: bool = True) -> Progress:
    return _Bars(visible and is_shown())


@contextmanager
def stage(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A bar for one stage of the work. It gives a function that advances the bar, by default by 1.

    Without a `total` the bar only shows the time. One within another goes away when it is done.
    """
    with progress_bar() as bars:
        task = bars.add_task(description, total=total)
        try:
            yield partial(bars.advance, task)
        except BaseException:
            bars.remove_task(task)  # so that the error's message stands alone
            raise
        bars.update(task, total=total or 1, completed=total or 1)


class _Bars(Progress):
    """Where a bar cannot be redrawn, as in a file or a pipe, it is printed every few seconds."""

    running: ClassVar[list["_Bars"]] = []

    def __init__(self, visible: bool) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            _CountAndTime(),
            console=messages,
            transient=bool(self.running),
            disable=not visible,
            refresh_per_second=2,
        )
        self._stopped = threading.Event()

    def start(self) -> None:
        if self.disable:
            return
        if not self.running:
            # Some libraries replace sys.stderr while they work, which would hide the bar.
            messages.file = messages.file
            if not (messages.is_interactive or messages.is_jupyter):
                threading.Thread(target=self._print_until_stopped, daemon=True).start()
        self.running.append(self)
        self.live.start(refresh=True)

    def stop(self) -> None:
        if self.disable:
            return
        self._stopped.set()
        self.running.remove(self)
        self.live.stop()
        if not self.running:
            messages.file = None  # type: ignore[assignment]  # it follows sys.stderr again
        if self.tasks and not (self.live.transient or messages.is_terminal or messages.is_jupyter):
            messages.line()

    def _print_until_stopped(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_LINES):
            tasks = [task for bars in self.running for task in bars.tasks]
            messages.print(self.make_tasks_table(tasks))


class _CountAndTime(ProgressColumn):
    def render(self, task: Task) -> Text:
        text = str(timedelta(seconds=int(task.finished_time or task.elapsed or 0)))
        if task.total is not None and task.total > 1:
            text = f"{task.completed:.0f}/{task.total:.0f} {text}"
        if task.time_remaining:
            text += f", {timedelta(seconds=int(task.time_remaining))} left"
        return Text(text)
