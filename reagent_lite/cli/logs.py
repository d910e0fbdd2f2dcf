"""Commands for logs."""

from typing import Annotated, Literal

import typer

from reagent_lite.cli.app import Config, Overrides, app


@app.command()
def timeline(
    logs: Annotated[list[str], typer.Argument(metavar="LOGS...", help="Files, folders, globs.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder of transitions to write.")],
    engine: Annotated[Literal["local", "spark"], typer.Option(help="Spark needs Java.")] = "local",
    feedback: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Late rewards, joined on decision_id. Repeatable."),
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Turn logged decisions into transitions."""
    from reagent_lite.settings import load_settings
    from reagent_lite.timeline import build_timeline

    settings = load_settings(config, overrides or ())
    build_timeline(logs, output, engine=engine, feedback=feedback, settings=settings)
