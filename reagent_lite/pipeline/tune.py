"""`reagent-lite tune`: an Optuna search, scored by the lower CPE bound on validation episodes."""

import csv
import json
import shutil
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from rich.table import Table

from reagent_lite.console import note, results
from reagent_lite.cpe.report import Candidate, Report
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError, ModelError, newer_format
from reagent_lite.output import (
    PathLike,
    atomic_file,
    atomic_folder,
    check_replaceable,
    exclusive_lock,
)
from reagent_lite.pipeline.choosing import in_order_of_preference, score_checkpoints
from reagent_lite.pipeline.evaluate import check_guardrails
from reagent_lite.pipeline.planning import Data, create_run, resumed_settings
from reagent_lite.pipeline.search_space import Space, draw, search_space
from reagent_lite.pipeline.train import conclude, lead
from reagent_lite.settings import Settings, SettingsLike, layered, load_settings
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.devices import Team, pick_device
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.recipes import choose_algorithm
from reagent_lite.training.run import Run

FORMAT_VERSION = 1
_SEARCH = Path("tuning", "search.json")
_FINALISTS = 5


def tune(
    data: LogSource, output: PathLike, trials: int, *, settings: SettingsLike = None
) -> Report:
    """Run trials until `output` holds this many, and make the best one an ordinary run there."""
    folder, settings = Path(output), load_settings(settings)
    if trials < 1:
        raise InputError(f"--trials is {trials}, but must be 1 or more.")
    check_replaceable(folder, _is_search)
    search = _read_search(folder) if _is_search(folder) else None
    if search:
        settings = resumed_settings(search["stated"], settings, folder)
    with open_transitions(data, settings) as transitions:
        manifest, dataset = transitions.manifest, Dataset(transitions)
        check_guardrails(settings, manifest.table.metrics)
        choose_algorithm(settings, manifest.table.action_kind)
        split = Data(dataset, split_episodes(dataset, settings.split))
        space = search_space(settings, manifest)
        if search is None:
            _begin(folder, settings, manifest.fingerprint)
        elif search["fingerprint"] != manifest.fingerprint:
            raise InputError(f"{folder} was started on other data. Give a new folder.")
        with exclusive_lock(folder / _SEARCH):
            study = _search(folder, split, settings, space, trials)
            return _crown(folder, study, split, [*space])


def _is_search(folder: Path) -> bool:
    return (folder / _SEARCH).is_file()


def _begin(folder: Path, settings: Settings, fingerprint: str) -> None:
    stated = settings.model_dump(mode="json", exclude_unset=True)
    search = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "stated": stated}
    with atomic_folder(folder, _is_search) as scratch:
        (scratch / _SEARCH).parent.mkdir()
        (scratch / _SEARCH).write_text(json.dumps(search, indent=2), encoding="utf-8")


def _read_search(folder: Path) -> dict[str, Any]:
    try:
        search: dict[str, Any] = json.loads((folder / _SEARCH).read_bytes())
        if search["format_version"] <= FORMAT_VERSION:
            return search
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _SEARCH} is damaged. Give a new folder.") from error
    raise newer_format(folder / _SEARCH, search["format_version"], FORMAT_VERSION)


def _trial_folder(folder: Path, number: int) -> Path:
    return folder / _SEARCH.parent / f"trial-{number}"


def _search(
    folder: Path, data: Data, settings: Settings, space: Space, trials: int
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(folder / _SEARCH.with_name("study.log")))),
        study_name="tune",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(3)
        if settings.tune.prune
        else optuna.pruners.NopPruner(),
        load_if_exists=True,
    )
    for broken_off in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(broken_off.number, state=TrialState.FAIL)
    # Whatever gamma a trial learns with, all are scored on one quantity.
    scored = settings.gamma if settings.cpe.gamma is None else settings.cpe.gamma
    base = layered(layered({"training.candidates": 2}, settings), {"cpe.gamma": scored})
    while (done := sum("outcome" in each.user_attrs for each in study.trials)) < trials:
        seed = (settings.seed + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
        trial = study.ask()
        drawn = draw(trial, space)
        note(f"Trial {done + 1} of {trials}: {json.dumps(drawn)}")
        trial.set_user_attr("settings", drawn)
        own, bound, state = _trial_folder(folder, trial.number), None, TrialState.FAIL
        try:
            bound = _run_trial(trial, own, data, layered(base, drawn))
            outcome, state = "complete", TrialState.COMPLETE
        except optuna.TrialPruned:
            outcome, state = "pruned", TrialState.PRUNED
        except (InputError, ModelError) as error:
            outcome = f"failed: {error}"
        trial.set_user_attr("outcome", outcome)
        study.tell(trial, bound, state)
        if state != TrialState.COMPLETE:
            shutil.rmtree(own, ignore_errors=True)
    return study


def _run_trial(trial: optuna.Trial, folder: Path, data: Data, settings: Settings) -> float:
    team = Team(device=pick_device(settings.training.device))
    run = create_run(folder, data, settings, team)
    bounds: dict[Checkpoint, float] = {}

    def score(checkpoint: Checkpoint) -> None:
        low = score_checkpoints([(run, checkpoint)], data)[0].low
        if low is None:
            return
        bounds[checkpoint] = low
        trial.report(low, len(bounds))
        if checkpoint.step < run.plan.recipe(checkpoint.recipe).steps and trial.should_prune():
            raise optuna.TrialPruned

    lead(run, data, team, score)
    progress, _ = run.load_progress()
    scored = [each for each in in_order_of_preference(run, progress) if each in bounds]
    if not scored:
        raise ModelError(
            "the validation episodes give no lower bound: they are too few, or the policy leaves "
            "the states of these narrow logs. Gather more episodes, or set training.safeguard"
        )
    progress.chosen = max(scored, key=bounds.__getitem__)
    run.save_progress(progress)
    return bounds[progress.chosen]


def _crown(folder: Path, study: optuna.Study, data: Data, keys: list[str]) -> Report:
    """Score the best trials again side by side, by one estimator, and evaluate the winner once."""
    complete = study.get_trials(states=[TrialState.COMPLETE])
    if not complete:
        last = study.trials[-1].user_attrs.get("outcome")
        raise ModelError(f"No trial finished, so no policy was exported. The last one {last}")
    finalists = sorted(complete, key=lambda trial: -(trial.value or 0.0))[:_FINALISTS]
    runs = [Run(_trial_folder(folder, trial.number)) for trial in finalists]
    scores = score_checkpoints([(run, run.checkpoint()) for run in runs], data)
    best = max(range(len(runs)), key=lambda i: (scores[i].low is not None, scores[i].low or 0.0))
    winner = finalists[best].number
    looks = sorted({*study.user_attrs.get("tested", []), winner})
    study.set_user_attr("tested", looks)
    for name in ("checkpoints", "tensorboard"):
        with atomic_folder(folder / name, lambda _: True) as scratch:
            shutil.copytree(runs[best].folder / name, scratch, dirs_exist_ok=True)
    with atomic_file(folder / "config.yaml") as scratch:
        shutil.copyfile(runs[best].folder / "config.yaml", scratch)
    run = Run(folder)
    if len(looks) > 1:
        progress, _ = run.load_progress()
        progress.notes.append(
            f"The search went on after a report, so the test episodes have judged {len(looks)} "
            "winners. Confirm this one on new logs."
        )
        run.save_progress(progress)
    _tabulate(folder / "trials.csv", study.trials, keys, winner)
    candidates = [
        Candidate(
            recipe=f"trial {trial.number}: {own.checkpoint().recipe}",
            step=own.checkpoint().step,
            value=score.value,
            low=score.low,
            chosen=trial.number == winner,
        )
        for trial, own, score in zip(finalists, runs, scores, strict=True)
    ]
    return conclude(run, data, candidates)


def _tabulate(file: Path, trials: list[FrozenTrial], keys: list[str], winner: int) -> None:
    header = ["trial", "outcome", "lower_bound", *keys]
    rows = [
        [
            trial.number,
            "winner" if trial.number == winner else trial.user_attrs.get("outcome", "broken off"),
            trial.value,
            *(trial.user_attrs.get("settings", {}).get(key) for key in keys),
        ]
        for trial in trials
    ]
    with atomic_file(file) as scratch, scratch.open("w", newline="", encoding="utf-8") as text:
        csv.writer(text).writerows([header, *rows])
    table = Table(*(name.rpartition(".")[2] for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    results.print(table)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
