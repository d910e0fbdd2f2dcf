"""Commands that look at features."""

from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import Config, Data, Overrides, app


@app.command()
def normalize(
    data: Data,
    output: Annotated[Path, typer.Option(metavar="FILE.json", help="The file to write.")],
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Derive and show the transform of each feature."""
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
