"""Commands that look at features."""

from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import Config, Data, Overrides, app


@app.command()
def normalize(
    data: Data,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write the transforms here.")
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Fit and show the transform of each feature."""
    from rich.table import Table

    from reagent_lite.console import results
    from reagent_lite.pipeline.normalize import normalize
    from reagent_lite.settings import load_settings

    normalization = normalize(data, output, settings=load_settings(config, overrides or ()))
    table = Table(box=None, pad_edge=False)
    for heading in ("feature", "kind", "missing", "range", "why"):
        table.add_column(heading, overflow="fold")
    for row in normalization.rows():
        table.add_row(row.feature, row.kind, f"{row.missing:.1%}", row.range, row.why)
    results.print(table)


@app.command()
def inspect(
    data: Data,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a page and JSON here.")
    ] = None,
    trust: Annotated[
        list[str] | None,
        typer.Option(metavar="FEATURE", help="Known before the action: not a leak. Repeatable."),
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Say whether the logs suit reinforcement learning."""
    from reagent_lite.console import results
    from reagent_lite.pipeline.inspect import inspect
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())
    inspection = inspect(data, output, trust=trust or (), settings=settings)
    results.print(f"Verdict: {inspection.verdict}", style="bold")
    for reason in inspection.reasons:
        results.print(f"{'warning:' if reason.warning else '-'} {reason.text}", soft_wrap=True)
    if output is not None:
        results.print(f"See {output / 'inspect.html'}", soft_wrap=True)
        if inspection.memory is not None:
            results.print(f"Train with --config {output / 'settings.yaml'}", soft_wrap=True)
