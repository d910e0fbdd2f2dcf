"""The Typer application and the options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Offline reinforcement learning: from logged decisions to a served policy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help="Logs (files, folders, globs) or transitions."),
]
BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle or a run folder.")]
Config = Annotated[Path | None, typer.Option("--config", help="A YAML file of settings.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, with a YAML value. Repeatable."),
]
