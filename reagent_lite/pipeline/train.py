"""`reagent-lite train --offline`: train, choose, export, evaluate."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reagent_lite.console import stage
from reagent_lite.cpe.deployment_file import DEPLOYMENT_FILE, check_not_deployed
from reagent_lite.cpe.report import HTML_FILE, JSON_FILE, Report
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError
from reagent_lite.exporting import check_encoder
from reagent_lite.output import PathLike, check_replaceable, claim, contents, scratch_folder
from reagent_lite.pipeline.choosing import choose_checkpoint, export_and_evaluate
from reagent_lite.pipeline.evaluate import check_guardrails, check_segments
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.devices import pick_device
from reagent_lite.training.distributed import ProcessGroup, launched_by_torchrun, torchrun_group
from reagent_lite.training.encoder import EncoderFactory, import_path
from reagent_lite.training.launcher import local_group
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank, train_worker_rank
from reagent_lite.training.planning import check_resumable, plan_offline, resumed_settings
from reagent_lite.training.run import Draft, Run, is_run, remove_partial_files

DEMO_LOGS = "demo-logs.parquet"

_log = logging.getLogger(__name__)
_OURS = {"checkpoints", "config.yaml", "policy", "tensorboard", JSON_FILE, HTML_FILE, DEMO_LOGS}


def train_offline(
    data: LogSource,
    output: PathLike | None = None,
    *,
    settings: SettingsLike = None,
    resume: bool = False,
    overwrite: bool = False,
    devices: int = 1,
    init: PathLike | None = None,
    encoder: EncoderFactory | None = None,
) -> Report | None:
    """Learn a policy from logs, export it, and evaluate it on held-out episodes.

    Args:
        data: Logs (files, folders, globs or a DataFrame), or transitions from `build_timeline`.
        output: The run's folder, which gets the bundle, the report and the checkpoints. Without it
            only the report is returned, and the policy is not kept.
        settings: A YAML file, a mapping or `Settings`.
        resume: Continue the run in `output`, if there is one.
        overwrite: Replace the run in `output`, if there is one.
        devices: How many GPUs to train on, or CPU processes where there are none.
        init: An earlier run whose weights and normalization to start from.
        encoder: A function that takes the width of the normalized state, and returns a torch
            module from [batch, width] to [batch, features]. It is trained and exported with the
            networks. Pass it again to resume the run, or to use it as `init`.

    Returns:
        The report. Under `torchrun` every rank calls this, and all but rank 0 get None.

    Example:
        >>> def make_encoder(width):
        ...     return torch.nn.Sequential(torch.nn.Linear(width, 128), torch.nn.GELU())
        >>> report = rl.train_offline("logs.parquet", "runs/first", encoder=make_encoder)
        >>> report.verdict
        'ship'
    """
    settings = load_settings(settings)
    _check_arguments(output, resume, devices, encoder)
    with ExitStack() as stack, ExitStack() as ranks:
        group = None
        if launched_by_torchrun():
            group = stack.enter_context(torchrun_group(settings.training.device))
            if not group.is_main:
                train_worker_rank(data, group, encoder)
                return None
        folder = stack.enter_context(run_folder(output))
        run = earlier = None
        if resume and is_run(folder):
            run = open_for_training(folder, encoder)
            settings = resumed_settings(run.plan.stated, settings, folder)
        else:
            check_output(folder, overwrite, "continue it (--resume), or replace it (--overwrite)")
            earlier = None if init is None else open_for_training(init, encoder)

        transitions = stack.enter_context(open_transitions(data, settings))
        dataset = Dataset(transitions)
        check_guardrails(settings, dataset.manifest.table.metrics)
        check_segments(settings, dataset.manifest.table.state_features)
        split = SplitDataset(dataset, split_episodes(dataset, settings.split))
        choice = settings.training.device
        planned_group = group or ProcessGroup(0, devices, pick_device(choice, 0, devices))
        if run:
            check_resumable(run, dataset, planned_group.size)
        else:
            with stage("Normalization"):
                draft = plan_offline(split, settings, planned_group, earlier, encoder)
                run = create_run(folder, draft, encoder)
            del draft  # its sample of the episodes would stay in memory for the whole run

        group = group or ranks.enter_context(
            local_group(devices, planned_group.device.type, transitions.path, encoder)
        )
        counts = ", ".join(f"{count:,} {part}" for part, count in split.parts.counts().items())
        _log.info("Training on %d x %s. Episodes: %s.", group.size, group.device.type, counts)
        train_main_rank(run, split, group)
        ranks.close()
        return export_and_evaluate(run, split, choose_checkpoint(run, split))


@contextmanager
def run_folder(output: PathLike | None) -> Iterator[Path]:
    """The output, locked against other commands; or a temporary folder if there is none."""
    if output is None:
        with scratch_folder() as scratch:
            yield scratch / "run"
        return
    with claim(output):
        if is_run(Path(output)):
            remove_partial_files(Path(output))
        yield Path(output)


def check_output(folder: Path, overwrite: bool, advice: str) -> None:
    """Refuse a folder that holds other files, or a run unless it may be overwritten.

    `advice` is what the calling command can do with an existing run.
    """
    check_replaceable(folder, is_run)
    if is_run(folder):
        if not overwrite:
            raise InputError(f"{folder} already holds a run. Choose another folder, {advice}.")
        check_not_deployed(folder)
        check_replaceable(folder, lambda _: contents(folder) <= {*_OURS, DEPLOYMENT_FILE})


def open_for_training(folder: PathLike, encoder: EncoderFactory | None) -> Run:
    run = Run(folder, encoder)
    run.require_encoder()
    return run


def create_run(folder: Path, draft: Draft, encoder: EncoderFactory | None) -> Run:
    if encoder is not None:
        smallest_batch = draft.plan.recipes[0].batch_size // draft.plan.ranks_per_batch
        check_encoder(encoder, draft.plan.normalization, draft.sample, smallest_batch)
    return Run.create(folder, draft, encoder)


def _check_arguments(
    output: PathLike | None, resume: bool, devices: int, encoder: EncoderFactory | None
) -> None:
    if devices < 1 or (devices > 1 and launched_by_torchrun()):
        raise InputError("--devices must be at least 1, and under torchrun it must be left out.")
    if resume and output is None:
        raise InputError("resume needs `output`, the folder of the run to continue.")
    if devices > 1 and encoder is not None:
        import_path(encoder)  # refuses a factory that the other ranks could not import
