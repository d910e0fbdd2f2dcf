"""Progress and notices, on standard error. Markup is off, so users' text stays text."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    messages.print(text)


def warn(text: str) -> None:
    messages.print(f"warning: {text}", style="yellow")


def progress_bar(*, visible: bool = True) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=messages,
        disable=not visible,
        refresh_per_second=2,
    )
