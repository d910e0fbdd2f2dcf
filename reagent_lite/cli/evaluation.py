"""Commands for evaluation."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reagent_lite.cli.app import Config, Data, Overrides, app

if TYPE_CHECKING:
    from reagent_lite.cpe.report import Report

_log = logging.getLogger(__name__)

Output = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report.")]
Baseline = Annotated[
    str | None,
    typer.Option(metavar="BUNDLE|logged", help="What to beat; by default the logs' return."),
]


@app.command()
def evaluate(
    data: Data,
    output: Output,
    policy: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="The bundle or run to evaluate.")
    ] = None,
    target_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Or a log column with a policy's probabilities or actions."
        ),
    ] = None,
    baseline: Baseline = None,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with status 3 unless the verdict is ship.")
    ] = False,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Estimate from logs how a policy would do, and say whether to ship it."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())

    from reagent_lite.pipeline import evaluate as stage

    report = stage.evaluate(
        data,
        output,
        policy=policy,
        target_column=target_column,
        baseline=baseline,
        settings=settings,
    )
    _finish(report, output, gate)


@app.command()
def compare(
    data: Data,
    output: Output,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]BUNDLE", help="A bundle or run to compare. Repeatable."),
    ] = None,
    target_column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A log column with a policy's probabilities or actions. Repeatable.",
        ),
    ] = None,
    baseline: Baseline = None,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with status 3 unless some candidate gets ship.")
    ] = False,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Evaluate several policies on the same episodes, and rank them in one report."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())

    from reagent_lite.pipeline import evaluate as stage

    bundles, columns = [_name_and_path(each) for each in policy or ()], target_column or []
    stage.check_candidate_names([name for name, _ in bundles] + columns)
    comparison = stage.compare(
        data, dict(bundles), output, target_columns=columns, baseline=baseline, settings=settings
    )
    _finish(comparison, output, gate)


def _name_and_path(option: str) -> tuple[str, str]:
    """A path such as `runs/lr=0.1` may itself hold an equals sign."""
    name, _, path = option.partition("=")
    return (name, path) if name and path and not Path(option).exists() else (option, option)


def _finish(report: "Report", output: Path, gate: bool) -> None:
    from reagent_lite.cpe.report import HTML_FILE
    from reagent_lite.cpe.terminal import print_report

    _log.info("Wrote %s", output / HTML_FILE)
    print_report(report)
    if gate and report.verdict != "ship":
        raise typer.Exit(3)
