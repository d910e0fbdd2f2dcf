"""`reagent-lite train --online`: train or fine-tune in a Gymnasium environment."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from reagent_lite.bundle.manifest import find_bundle
from reagent_lite.cpe.deployment_file import Arms
from reagent_lite.cpe.next_step import live_test_without_baseline
from reagent_lite.cpe.report import Candidate, Report
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.output import PathLike, scratch_folder
from reagent_lite.pipeline.choosing import export_chosen, save_report
from reagent_lite.pipeline.collect import collect
from reagent_lite.pipeline.evaluate import check_guardrails, check_segments, evaluate
from reagent_lite.pipeline.train import check_output, create_run, open_for_training, run_folder
from reagent_lite.settings import SettingsLike, layered, load_settings
from reagent_lite.training.devices import pick_device
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.online.learner import train_in_environment
from reagent_lite.training.online.planning import plan_online
from reagent_lite.training.online.pool import Pool, open_pool, shares
from reagent_lite.training.run import Run

# Only these apply to the report. The others may describe the user's logs, not the environment's.
_REPORT_SETTINGS = {"seed", "memory_gb", "cpe", "gate"}


def train_online(
    env: str,
    output: PathLike | None = None,
    *,
    settings: SettingsLike = None,
    overwrite: bool = False,
    init: PathLike | None = None,
    encoder: EncoderFactory | None = None,
) -> Report:
    """Learn a policy by acting in an environment, export it, and evaluate it on fresh episodes.

    Args:
        env: A Gymnasium id, or `MODULE:ID` to import a module that registers it first.
        output: The run's folder. Without it only the report is returned, and the policy is not
            kept.
        settings: A YAML file, a mapping or `Settings`.
        overwrite: Replace the run in `output`, if there is one.
        init: An earlier run to fine-tune. Its policy is the report's baseline.
        encoder: Builds a custom state encoder, as in `train_offline`.

    Returns:
        The report, whose `logged` is the exported policy's measured return.

    Example:
        >>> report = rl.train_online("CartPole-v1", "runs/online", init="runs/offline")
        >>> report.logged.value
    """
    settings = load_settings(settings)
    with run_folder(output) as folder, scratch_folder() as scratch, ExitStack() as actors:
        check_output(folder, overwrite, "or replace it (--overwrite)")
        earlier = None if init is None else open_for_training(init, encoder)
        if earlier:
            settings = layered({"gamma": earlier.plan.settings.gamma}, settings)
        with make_env(env) as instance:
            adapter = Adapter(instance)
        group = ProcessGroup(device=pick_device(settings.training.device))
        options, seed = settings.online, settings.seed
        pool = actors.enter_context(open_pool(env, options))
        warm_up = partial(_collect_together, pool, env, scratch, options.warm_up_steps, seed)
        draft = plan_online(adapter, settings, earlier, warm_up)
        check_guardrails(settings, list(draft.sample.metrics))
        check_segments(settings, [each.logged_name for each in draft.sample.schema.state_features])
        run = create_run(folder, draft, encoder)
        returns = train_in_environment(run, env, pool, group, draft.sample)
        bundle = export_chosen(run)

        logs = _collect_together(pool, env, scratch, options.report_steps, seed + 2, folder)
        actors.close()
        baseline = _baseline(run, earlier)
        report = evaluate(
            logs,
            policy=folder,
            baseline=baseline,
            settings=settings.model_dump(include=_REPORT_SETTINGS),
        )
        if baseline is None:
            arms = Arms() if output is None else Arms(candidate=bundle.folder)
            report.next_step = live_test_without_baseline(arms)
        chosen = run.checkpoint()
        candidates = [
            Candidate(**checkpoint.model_dump(), value=value, low=None, chosen=checkpoint == chosen)
            for checkpoint, value in returns.items()
        ]
        return save_report(run, report, candidates)


def _collect_together(
    pool: Pool, env: str, folder: Path, steps: int, seed: int, policy: PathLike
) -> list[Path]:
    """`collect`, with the steps shared among the pool's processes. Returns each one's file."""
    bundle = None
    if policy != "random":  # the machines of a cluster need not share any folder
        files = filter(Path.is_file, find_bundle(policy).iterdir())
        bundle = {file.name: file.read_bytes() for file in files}
    # A run's warm-up, tests and report have three seeds in a row.
    parts = [
        partial(_collect_part, env, share, seed + 3 * index, bundle)
        for index, share in enumerate(shares(steps, pool.size))
    ]
    logs, first = [], len(list(folder.iterdir()))
    for number, content in enumerate(pool.run(parts), first):
        logs.append(folder / f"steps-{number}.parquet")
        logs[-1].write_bytes(content)
    return logs


def _collect_part(env: str, steps: int, seed: int, bundle: dict[str, bytes] | None) -> bytes:
    with scratch_folder() as scratch:
        for name, content in (bundle or {}).items():
            (scratch / name).write_bytes(content)
        file = scratch / "steps.parquet"
        collect(env, steps, file, policy=scratch if bundle else "random", seed=seed)
        return file.read_bytes()


def _baseline(run: Run, earlier: Run | None) -> Path | None:
    """The earlier run, unless it was overwritten or has other names for the features."""
    if earlier is None or earlier.folder.resolve() == run.folder.resolve():
        return None
    same_inputs = earlier.plan.normalization.inputs == run.plan.normalization.inputs
    return earlier.folder if same_inputs else None
