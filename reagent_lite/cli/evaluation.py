"""Commands for evaluation."""

from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import Config, Data, Overrides, app


@app.command()
def evaluate(
    data: Data,
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report.")],
    policy: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="The bundle or run to evaluate.")
    ] = None,
    target_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Or a log column with a policy's probabilities."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="BUNDLE|logged", help="What to beat; by default the logs' return."),
    ] = None,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with status 3 unless the verdict is ship.")
    ] = False,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Estimate from logs how a policy would do, and say whether to ship it."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())

    from reagent_lite.console import note
    from reagent_lite.cpe.report import HTML_FILE, print_report
    from reagent_lite.pipeline import evaluate as stage

    report = stage.evaluate(
        data,
        output,
        policy=policy,
        target_column=target_column,
        baseline=baseline,
        settings=settings,
    )
    note(f"Wrote {output / HTML_FILE}")
    print_report(report)
    if gate and report.verdict != "ship":
        raise typer.Exit(3)
