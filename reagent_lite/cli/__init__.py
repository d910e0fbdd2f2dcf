"""The command line. Each command only parses its options and calls one function.

Commands import their stage when they run, so that `--help` and `serve` load no torch.
"""

import sys

from reagent_lite.cli import environments, evaluation, features, logs, serving, training
from reagent_lite.cli.app import app
from reagent_lite.console import show_progress
from reagent_lite.errors import InputError, ModelError

__all__ = ["environments", "evaluation", "features", "logs", "main", "serving", "training"]


def main() -> None:
    show_progress()
    try:
        app(prog_name="reagent-lite")
    except (InputError, ModelError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
