"""What reaches the terminal.

The library reports through `logging`, under the name `reagent_lite`, and prints nothing until
`show_progress` is called, as the command line does. Markup is off, so users' text stays text.
"""

import logging

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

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
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=messages,
        disable=not (visible and is_shown()),
        refresh_per_second=2,
    )
