"""`reagent-lite train --offline`: train, choose, export, evaluate."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import note
from reagent_lite.cpe.report import (
    HTML_FILE,
    JSON_FILE,
    Candidate,
    Report,
    TrainingSummary,
    write_report,
)
from reagent_lite.cpe.selection import choose
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError, ModelError
from reagent_lite.exporting import export_checkpoint
from reagent_lite.output import PathLike, check_replaceable
from reagent_lite.pipeline.choosing import in_order_of_preference, score_checkpoints
from reagent_lite.pipeline.evaluate import check_guardrails, evaluate_bundle
from reagent_lite.pipeline.planning import Data, check_resumable, create_run, resumed_settings
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training import loop
from reagent_lite.training.devices import Team, launched_by_torchrun, pick_device, torchrun_team
from reagent_lite.training.feed import Feed, without_outliers
from reagent_lite.training.journal import Journal
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.ranks import follow, local_team
from reagent_lite.training.run import Run, is_run

DEMO_LOGS = "demo-logs.parquet"
_OURS = {"checkpoints", "config.yaml", "policy", "tensorboard", JSON_FILE, HTML_FILE, DEMO_LOGS}


def train_offline(
    data: LogSource,
    output: PathLike,
    *,
    settings: SettingsLike = None,
    resume: bool = False,
    overwrite: bool = False,
    devices: int = 1,
    init: PathLike | None = None,
) -> Report | None:
    """Learn a policy from logs, and write the run with its bundle and its report to `output`.

    `init` is an earlier run whose weights and normalization to start from. Under `torchrun` every
    rank calls this; rank 0 returns the report and the others return None.
    """
    folder, given = Path(output), load_settings(settings)
    if devices < 1 or (devices > 1 and launched_by_torchrun()):
        raise InputError("--devices must be at least 1, and under torchrun it must be left out.")
    with ExitStack() as whole, ExitStack() as together:
        team = None
        if launched_by_torchrun():
            team = together.enter_context(torchrun_team(given.training.device))
            if not team.leads:
                follow(team, data)
                return None
        run = Run(folder) if resume and is_run(folder) else None
        if run:
            given = resumed_settings(run.plan.stated, given, folder)
        else:
            check_output(folder, overwrite)
        earlier = Run(init) if init is not None and not run else None
        transitions = whole.enter_context(open_transitions(data, given))
        dataset = Dataset(transitions)
        check_guardrails(given, dataset.manifest.table.metrics)
        split = Data(dataset, split_episodes(dataset, given.split))
        intended = team or Team(0, devices, pick_device(given.training.device, 0, devices))
        if run:
            check_resumable(run.plan, dataset.manifest.fingerprint, intended.size, folder)
        else:
            run = create_run(folder, split, given, intended, earlier)
        whole.enter_context(run.writing())
        if team is None:
            team = together.enter_context(
                local_team(devices, given.training.device, transitions.path)
            )
        counts = ", ".join(f"{count:,} {part}" for part, count in split.parts.counts().items())
        note(f"Training on {team.size} x {team.device.type}. Episodes: {counts}.")
        lead(run, split, team)
        together.close()
        return conclude(run, split, choose_checkpoint(run, split))


def check_output(folder: Path, overwrite: bool) -> None:
    check_replaceable(folder, is_run)
    if is_run(folder):
        if not overwrite:
            raise InputError(
                f"{folder} already holds a run. Choose another folder, go on with it (--resume), "
                "or replace it (--overwrite)."
            )
        with Run(folder).writing():  # refuses a run that is still training
            check_replaceable(folder, lambda _: {each.name for each in folder.iterdir()} <= _OURS)


def lead(
    run: Run, data: Data, team: Team, on_checkpoint: Callable[[Checkpoint], None] | None = None
) -> None:
    """Rank 0's part in training."""
    team.from_leader(run.plan.model_dump_json())
    train = without_outliers(data.dataset, data.parts.train, run.plan.settings)
    with closing(Journal(run, on_checkpoint)) as journal:
        loop.train(run.plan, Feed(data.dataset, train, run.plan, team), team, journal)
    if not journal.progress.checkpoints:
        raise ModelError(f"No policy was exported. {' '.join(journal.progress.notes)}")


def choose_checkpoint(run: Run, data: Data) -> list[Candidate]:
    progress, _ = run.load_progress()
    checkpoints = in_order_of_preference(run, progress)
    note(f"Choosing among {len(checkpoints)} checkpoints on the validation episodes.")
    scores = score_checkpoints([(run, checkpoint) for checkpoint in checkpoints], data)
    progress.chosen = checkpoints[choose(scores)]
    run.save_progress(progress)
    return [
        Candidate(
            **each.model_dump(), value=score.value, low=score.low, chosen=each == progress.chosen
        )
        for each, score in zip(checkpoints, scores, strict=True)
    ]


def conclude(run: Run, data: Data, candidates: list[Candidate]) -> Report:
    """Export the chosen checkpoint, and evaluate that very bundle on the test episodes."""
    bundle = export_chosen(run)
    note("Evaluating it on the test episodes.")
    # A value model of the training episodes would share the noise that the policy has learnt.
    report = evaluate_bundle(
        data.dataset, data.parts.test, bundle, run.plan.settings, fit_on=data.parts.validation
    )
    return finish_report(run, report, candidates)


def export_chosen(run: Run) -> Bundle:
    checkpoint = run.checkpoint()
    note(f"Exporting {checkpoint.name}.")
    export_checkpoint(run, checkpoint, run.folder / "policy", run.plan.exploration)
    return Bundle(run.folder)


def finish_report(run: Run, report: Report, candidates: list[Candidate]) -> Report:
    """Add how the policy was trained, and put the report into the run."""
    progress, _ = run.load_progress()
    summary = TrainingSummary(
        algorithm=run.plan.recipes[0].algorithm,
        curves=progress.curves,
        candidates=candidates,
        notes=progress.notes,
    )
    report = report.model_copy(update={"training": summary})
    with tempfile.TemporaryDirectory(suffix=".partial", prefix=".", dir=run.folder) as scratch:
        write_report(scratch, report)
        for file in Path(scratch).iterdir():
            file.replace(run.folder / file.name)
    return report
