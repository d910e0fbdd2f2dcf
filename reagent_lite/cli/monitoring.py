"""The command that watches a live test."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import Config, Overrides, app
from reagent_lite.cli.evaluation import Output

_log = logging.getLogger(__name__)


@app.command()
def monitor(
    log_dir: Annotated[Path, typer.Argument(metavar="LOG_DIR", help="The service's --log-dir.")],
    deployment: Annotated[
        Path, typer.Option(metavar="FILE", help="The deployment, or the bundle, that is served.")
    ],
    output: Output,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with status 3 unless the verdict is ship.")
    ] = False,
    apply: Annotated[
        bool,
        typer.Option("--apply", help="Rewrite the file: the next share on ship, 0 on reject."),
    ] = False,
    predicted: Annotated[
        Path | None,
        typer.Option(metavar="REPORT", help="The candidate's evaluation; by default its run's."),
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Compare the candidate with the control on live traffic, and look for drift."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())

    from reagent_lite.cpe.report import HTML_FILE
    from reagent_lite.monitoring.report import print_live_report
    from reagent_lite.pipeline import monitor as stage

    report = stage.monitor(
        log_dir, output, deployment=deployment, apply=apply, predicted=predicted, settings=settings
    )
    _log.info("Wrote %s", output / HTML_FILE)
    print_live_report(report)
    if gate and report.verdict != "ship":
        raise typer.Exit(3)
