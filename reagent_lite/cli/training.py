"""Commands that train, tune and export."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import Config, Data, Overrides, app
from reagent_lite.errors import InputError

_log = logging.getLogger(__name__)

RunFolder = Annotated[Path, typer.Option("--output", metavar="RUN", help="The run's folder.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run.")]


@app.command()
def train(
    output: RunFolder,
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATA]...", help="Logs (files, folders, globs) or transitions."),
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Learn from DATA.")] = False,
    online: Annotated[bool, typer.Option("--online", help="Learn against --env.")] = False,
    env: Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium environment.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    overwrite: Overwrite = False,
    devices: Annotated[int, typer.Option(help="GPUs, or CPU processes where there are none.")] = 1,
    init: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Start from this run's weights.")
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Train a policy, choose its checkpoint, export it and evaluate it."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())
    if offline and data and not (online or env):
        from reagent_lite.pipeline.train import train_offline

        report = train_offline(
            data,
            output,
            settings=settings,
            resume=resume,
            overwrite=overwrite,
            devices=devices,
            init=init,
        )
    elif online and env and not (offline or data):
        if resume or devices != 1:
            raise InputError(
                "--online trains on one device and cannot --resume, since an environment's state "
                "is not saved. To continue from an earlier run, use --init."
            )
        from reagent_lite.pipeline.online import train_online

        report = train_online(env, output, settings=settings, overwrite=overwrite, init=init)
    else:
        raise InputError("Give either `--offline DATA` or `--online --env ID`.")
    if report:
        from reagent_lite.cpe.terminal import print_report

        print_report(report)


@app.command()
def tune(
    data: Data,
    output: RunFolder,
    trials: Annotated[int, typer.Option(help="Trials in all, with those of an earlier call.")] = 20,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Search settings, scored by CPE. The same command continues an interrupted search."""
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())

    from reagent_lite.cpe.terminal import print_report
    from reagent_lite.pipeline.tune import tune as search

    print_report(search(data, output, trials, settings=settings))


@app.command()
def demo(
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where it writes.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Run the whole pipeline on a built-in problem."""
    from reagent_lite.pipeline.demo import demo as run_demo

    run_demo(output)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    output: Annotated[Path, typer.Option("--output", metavar="BUNDLE", help="The new bundle.")],
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the one that the run chose.")
    ] = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Write a bundle from a checkpoint, or with other exploration."""
    from reagent_lite.pipeline.export import export as export_run
    from reagent_lite.settings import load_settings

    settings = load_settings(config, overrides or ())
    manifest = export_run(run, output, checkpoint=checkpoint, settings=settings)
    _log.info("Wrote model version %s to %s.", manifest.model_version, output)
    if checkpoint or settings.policy.model_dump(exclude_none=True):
        _log.info("The run's report is of the run's own policy. Use `evaluate` for this one.")
