"""From a trained run to its policy: choose a checkpoint, export it, and report on it."""

import logging
import shutil
from collections.abc import Sequence

import numpy as np

from reagent_lite.bundle.manifest import GRAPH_FILE
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import stage
from reagent_lite.cpe.budget import release_memory, rows_for_models
from reagent_lite.cpe.deployment_file import DEPLOYMENT_FILE, why_it_must_stay
from reagent_lite.cpe.report import Candidate, Report, TrainingSummary, write_report
from reagent_lite.cpe.selection import Score, choose, score_policies
from reagent_lite.data.convert import to_episodes
from reagent_lite.exporting import export_checkpoint
from reagent_lite.output import atomic_file, scratch_folder
from reagent_lite.pipeline.budgeting import Budgeting, keep_limits
from reagent_lite.pipeline.evaluate import evaluate_bundle
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.run import Run

_log = logging.getLogger(__name__)
_MAX_ROWS = 200_000  # the choice gains little from more, and each policy is scored on them all


def choose_checkpoint(run: Run, data: SplitDataset) -> list[Candidate]:
    """Choose by off-policy evaluation on the validation episodes, and record the choice."""
    checkpoints = run.checkpoints_by_preference()
    _log.info("Choosing among %d checkpoints on the validation episodes.", len(checkpoints))
    with stage("Choosing"):
        scores = score_checkpoints([(run, checkpoint) for checkpoint in checkpoints], data)
    chosen = checkpoints[choose(scores)]
    run.save_choice(chosen)
    return [
        Candidate(**each.model_dump(), value=score.value, low=score.low, chosen=each == chosen)
        for each, score in zip(checkpoints, scores, strict=True)
    ]


def score_checkpoints(
    checkpoints: Sequence[tuple[Run, Checkpoint]], data: SplitDataset
) -> list[Score]:
    """The runs must share their inputs and what is estimated. The test episodes play no part."""
    plan = checkpoints[0][0].plan
    dataset, settings, normalization = data.dataset, plan.settings, plan.normalization
    release_memory()
    fitting = rows_for_models(dataset, normalization, len(checkpoints), settings.memory_gb)
    rows = min(_MAX_ROWS, fitting)
    scored = dataset.sample(data.parts.validation, rows // 2)
    used = scored | dataset.sample(data.parts.train, max(rows - dataset.rows(scored), 1))
    episodes = to_episodes(dataset.read(used), normalization.inputs)
    observations = episodes.observations()
    policies = [
        run.policy(checkpoint).action_probabilities(
            observations, episodes.choices, run.plan.exploration
        )
        for run, checkpoint in checkpoints
    ]
    return score_policies(episodes, np.asarray(scored[used]), policies, normalization, settings)


def export_and_evaluate(run: Run, data: SplitDataset, candidates: list[Candidate]) -> Report:
    """Export the chosen checkpoint, and evaluate that very bundle on the test episodes."""
    preferred, budgeting = run.checkpoint(), keep_limits(run, data)
    if (chosen := run.checkpoint()) != preferred:
        candidates = [
            each.model_copy(
                update={"chosen": (each.recipe, each.step) == (chosen.recipe, chosen.step)}
            )
            for each in candidates
        ]
    release_memory()
    bundle = export_chosen(run)
    _log.info("Evaluating it on the test episodes.")
    # A value model fitted on the training episodes would share the noise that the policy learned.
    report = evaluate_bundle(
        data.dataset, data.parts.test, bundle, run.plan.settings, fit_on=data.parts.validation
    )
    return save_report(run, report, candidates, budgeting)


def export_chosen(run: Run) -> Bundle:
    checkpoint = run.checkpoint()
    _log.info("Exporting %s.", checkpoint.name)
    with stage("Export"):
        export_checkpoint(run, checkpoint, run.folder / "policy", run.plan.exploration)
    bundle = Bundle(run.folder)
    if run.has_encoder:
        run.save_graph(checkpoint, bundle.read(GRAPH_FILE))
    return bundle


def save_report(
    run: Run, report: Report, candidates: list[Candidate], budgeting: Budgeting | None = None
) -> Report:
    """Add how the policy was trained, and write the report into the run."""
    progress, _ = run.load_progress()
    budgeting = budgeting or Budgeting()
    summary = TrainingSummary(
        algorithm=run.chosen_recipe().algorithm,
        curves=progress.curves,
        candidates=candidates,
        notes=progress.notes + budgeting.notes,
        trade_offs=budgeting.trade_offs,
    )
    report = report.model_copy(update={"training": summary})
    with scratch_folder() as scratch:
        write_report(scratch, report, destination=run.folder)
        if why := why_it_must_stay(run.folder):  # a finished run was resumed
            _log.warning("%s %s, so it is left as it is.", run.folder / DEPLOYMENT_FILE, why)
            (scratch / DEPLOYMENT_FILE).unlink(missing_ok=True)
        elif not (scratch / DEPLOYMENT_FILE).exists():
            (run.folder / DEPLOYMENT_FILE).unlink(missing_ok=True)
        for file in sorted(scratch.iterdir()):
            with atomic_file(run.folder / file.name) as partial:
                shutil.copyfile(file, partial)
    return report
