"""`reagent-lite train --online`: train or fine-tune against a Gymnasium environment."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from reagent_lite.cpe.report import Candidate, Report
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.envs.actors import fitted_inputs
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.errors import ModelError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike
from reagent_lite.pipeline.collect import collect
from reagent_lite.pipeline.evaluate import check_guardrails, evaluate
from reagent_lite.pipeline.planning import (
    check_fits,
    earlier_recipe,
    lay_out_run,
    with_action_ranges,
)
from reagent_lite.pipeline.train import check_output, export_chosen, finish_report
from reagent_lite.settings import Settings, SettingsLike, layered, load_settings
from reagent_lite.timeline import open_transitions
from reagent_lite.training.devices import Team, pick_device
from reagent_lite.training.journal import Journal
from reagent_lite.training.loop import own_torch_state
from reagent_lite.training.online import OnlineLoop
from reagent_lite.training.plan import Plan, exploration_of
from reagent_lite.training.recipes import online_recipe
from reagent_lite.training.run import Run
from reagent_lite.training.scale import fit_scale

_REPORT_SETTINGS = {
    "seed",
    "memory_gb",
    "cpe",
    "gate",
}  # those of logs are not for an environment's


def train_online(
    env: str,
    output: PathLike,
    *,
    settings: SettingsLike = None,
    overwrite: bool = False,
    init: PathLike | None = None,
) -> Report:
    """Learn by acting in `env`, from scratch or from the run `init`; write a run to `output`."""
    folder, settings = Path(output), load_settings(settings)
    check_output(folder, overwrite)
    earlier = None if init is None else Run(init)
    if earlier:
        settings = layered({"gamma": earlier.plan.settings.gamma}, settings)
    with make_env(env) as sample:
        adapter = Adapter(sample)
    exploration_of(settings.policy, adapter.action_kind)
    team = Team(device=pick_device(settings.training.device))
    with tempfile.TemporaryDirectory(prefix="reagent-lite-") as name:
        scratch = Path(name)
        plan, warm_up = _plan(env, adapter, settings, earlier, scratch)
        baseline = None
        if earlier and earlier.plan.normalization.inputs == plan.normalization.inputs:
            baseline = None if earlier.folder.resolve() == folder.resolve() else earlier.folder
        seen = earlier.seen() if earlier else None
        run = lay_out_run(folder, plan, warm_up, seen, earlier, settings)
        with run.writing():
            candidates = _learn(run, env, adapter, team, warm_up)
            export_chosen(run)
            logs = scratch / "fresh.parquet"
            collect(env, settings.online.report_steps, logs, policy=folder, seed=settings.seed + 2)
            kept = settings.model_dump(include=_REPORT_SETTINGS)
            report = evaluate(
                logs, scratch / "report", policy=folder, baseline=baseline, settings=kept
            )
            return finish_report(run, report, candidates)


def _plan(
    env: str, adapter: Adapter, settings: Settings, earlier: Run | None, scratch: Path
) -> tuple[Plan, Episodes]:
    """Log the warm-up, and decide from it. Random steps show a fine-tuned policy what fails."""
    before = earlier_recipe(earlier) if earlier else None
    recipe = online_recipe(settings, adapter.action_kind, before)
    normalization = _inherited(earlier, adapter) if earlier else None
    policies: list[PathLike] = ["random", earlier.folder] if earlier else ["random"]
    logs = [scratch / f"warm-up-{number}.parquet" for number in range(len(policies))]
    for policy, file in zip(policies, logs, strict=True):
        collect(env, settings.online.warm_up_steps, file, policy=policy, seed=settings.seed)
    with open_transitions(logs) as transitions:
        dataset = Dataset(transitions)
        check_guardrails(settings, dataset.manifest.table.metrics)
        everything = np.ones(len(dataset), dtype=bool)
        normalization = normalization or _fitted(dataset, adapter, settings)
        warm_up = to_episodes(dataset.read(everything), normalization.inputs)
    rewards = dataset.manifest.reward_min, dataset.manifest.reward_max
    scale = fit_scale(warm_up, warm_up.discounts(settings.gamma, settings.time_unit), rewards)
    if earlier:
        scale = earlier.plan.scale.widened(scale)
    elif scale.feasible[0] < scale.feasible[1]:  # random play says little of what a policy can earn
        scale = scale.model_copy(update={"support": scale.feasible})
    plan = Plan(
        stated=settings.model_dump(mode="json", exclude_unset=True),
        normalization=normalization,
        scale=scale,
        recipes=[recipe],
        trained_on=earlier.plan.trained_on if earlier else None,
    )
    return plan, warm_up


def _inherited(earlier: Run, adapter: Adapter) -> Normalization:
    inputs = fitted_inputs(earlier.plan.normalization.inputs, adapter)
    check_fits(inputs, adapter.action_kind, adapter.actions, earlier)
    return earlier.plan.normalization.model_copy(update={"inputs": inputs})


def _fitted(dataset: Dataset, adapter: Adapter, settings: Settings) -> Normalization:
    """From the warm-up, but with every action of the environment, and its whole range."""
    fitted = fit_normalization(dataset, np.ones(len(dataset), dtype=bool), settings)
    known: dict[str, object] = {"actions": sorted(adapter.actions)}
    if adapter.action_kind == "continuous":
        known["action_features"] = adapter.action_features
    fitted = fitted.model_copy(update={"inputs": fitted.inputs.model_copy(update=known)})
    return with_action_ranges(fitted, settings)


def _learn(run: Run, env: str, adapter: Adapter, team: Team, warm_up: Episodes) -> list[Candidate]:
    with closing(Journal(run)) as journal, own_torch_state(run.plan.recipes[0], team):
        loop = OnlineLoop(journal, env, adapter, team)
        loop.run(warm_up)
    progress, returns = journal.progress, loop.returns
    if not returns:
        raise ModelError(f"No policy was exported. {' '.join(progress.notes)}")
    progress.chosen = max(returns, key=lambda each: (returns[each].mean(), each.step))
    progress.notes.append(
        "The checkpoints were tried in the environment. This report is of fresh episodes under the "
        "exported policy itself, so `logged` is its measured return."
    )
    journal.save(1, 0)
    return [
        Candidate(
            **each.model_dump(), value=values.mean(), low=None, chosen=each == progress.chosen
        )
        for each, values in returns.items()
    ]
