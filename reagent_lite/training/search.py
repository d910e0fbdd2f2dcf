"""A hyperparameter search: what it may vary, its Optuna study, and a run for each trial."""

import csv
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from rich.table import Table

from reagent_lite.console import is_shown, results
from reagent_lite.data.actions import ActionSpace
from reagent_lite.errors import InputError, ModelError, newer_format
from reagent_lite.output import atomic_file, atomic_folder
from reagent_lite.settings import Settings, layered
from reagent_lite.settings.load import dotted
from reagent_lite.settings.training import Range
from reagent_lite.timeline import Manifest
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.run import Run

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_SEARCH_FILE = Path("tuning", "search.json")

Objective = Callable[[optuna.Trial, Path, Settings], float]
"""Trains a trial with these settings in this folder, and returns its score."""
Space = dict[str, Range | list[Any]]

_SEARCHABLE = ("gamma", "algorithm", "network.", "training.", "policy.")
_CHANGES_THE_DATA = ("training.max_length_quantile", "training.action_ranges")


def search_space(
    settings: Settings, actions: ActionSpace, manifest: Manifest, preferred: Recipe
) -> Space:
    """The user's, or else that of the preferred learner, without the keys that the settings fix."""
    if not settings.tune.space:
        fixed = dict(dotted(settings.model_dump(exclude_none=True)))
        del fixed["algorithm"]  # a space names one only where that is `auto`, or the same
        default = _default_space(preferred.algorithm, actions, manifest)
        return {key: values for key, values in default.items() if key not in fixed}
    for key, values in settings.tune.space.items():
        for value in values if isinstance(values, list) else [values.low, values.high]:
            layered(settings, {key: value})  # names an unknown key or an impossible value
        if not key.startswith(_SEARCHABLE) or key.startswith(_CHANGES_THE_DATA):
            raise InputError(
                f"tune.space cannot vary {key}: all trials must be scored on the same data and "
                "the same quantity. It can vary gamma, algorithm, network, training and policy."
            )
    return settings.tune.space


def _default_space(algorithm: str, actions: ActionSpace, manifest: Manifest) -> Space:
    space: Space = {
        "training.learning_rate": Range(low=3e-4, high=4e-3, log=True),
        "training.weight_decay": Range(low=0.01, high=3.0, log=True),
        "network.hidden": [[64, 64], [32, 32], [128, 128]],
    }
    if algorithm == "iql":
        return space | {
            "training.expectile": Range(low=0.5, high=0.9),
            "training.iql_temperature": Range(low=0.003, high=0.3, log=True),
        }
    if algorithm == "factored":
        return space | {"algorithm": ["factored"]}
    if not actions.finite:
        weight = "training.cql_weight" if algorithm == "sac" else "training.bc_weight"
        return space | {weight: Range(low=0.003, high=1.0, log=True)}
    if manifest.counts.transitions > manifest.counts.terminal:  # some episodes have several steps
        space["training.n_step"] = [1, 2, 4, 8]
    return space | {"training.safeguard": ["none", "bcq", "cql"]}


def _draw(trial: optuna.Trial, space: Space) -> dict[str, Any]:
    drawn: dict[str, Any] = {}
    for key, values in space.items():
        if isinstance(values, list):  # as JSON, since Optuna stores only plain values
            drawn[key] = json.loads(trial.suggest_categorical(key, [*map(json.dumps, values)]))
        elif isinstance(values.low, int) and isinstance(values.high, int):
            drawn[key] = trial.suggest_int(key, values.low, values.high, log=values.log)
        else:
            drawn[key] = trial.suggest_float(key, values.low, values.high, log=values.log)
    return drawn


def is_search(folder: Path) -> bool:
    return (folder / _SEARCH_FILE).is_file()


def create_search(folder: Path, settings: Settings, fingerprint: str) -> None:
    stated = settings.model_dump(mode="json", exclude_unset=True)
    stored = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "stated": stated}
    with atomic_folder(folder, is_search) as scratch:
        (scratch / _SEARCH_FILE).parent.mkdir()
        (scratch / _SEARCH_FILE).write_text(json.dumps(stored, indent=2), encoding="utf-8")


class Search:
    def __init__(self, folder: Path) -> None:
        """Open a search, whose folder must be claimed."""
        self.folder = folder
        file = folder / _SEARCH_FILE
        try:
            stored = json.loads(file.read_bytes())
            is_newer = stored["format_version"] > FORMAT_VERSION
            if not is_newer:
                self.fingerprint: str = stored["fingerprint"]
                self.stated: dict[str, Any] = stored["stated"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged. Give a new folder.") from error
        if is_newer:
            raise newer_format(file, stored["format_version"], FORMAT_VERSION)
        self._study = _open_study(file.with_name("study.log"))

    def trial_folder(self, number: int) -> Path:
        return self.folder / _SEARCH_FILE.parent / f"trial-{number}"

    def best_trials(self) -> list[FrozenTrial]:
        """The trials that finished, the best first."""
        complete = self._study.get_trials(states=[TrialState.COMPLETE])
        return sorted(complete, key=lambda trial: -(trial.value or 0.0))

    def run(self, objective: Objective, settings: Settings, space: Space, trials: int) -> None:
        """Run trials until there are this many, not counting those that were interrupted."""
        study = self._study
        prune = settings.tune.prune
        study.pruner = optuna.pruners.MedianPruner(3) if prune else optuna.pruners.NopPruner()
        for interrupted in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(interrupted.number, state=TrialState.FAIL)
            shutil.rmtree(self.trial_folder(interrupted.number), ignore_errors=True)
        # Whatever gamma a trial learns with, all are scored on one quantity.
        scored_gamma = settings.gamma if settings.cpe.gamma is None else settings.cpe.gamma
        base = layered(layered({"training.candidates": 2}, settings), {"cpe.gamma": scored_gamma})
        while (done := sum("outcome" in trial.user_attrs for trial in study.trials)) < trials:
            seed = (settings.seed + len(study.trials)) % 2**32
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
            trial = study.ask()
            drawn = _draw(trial, space)
            _log.info("Trial %d of %d: %s", done + 1, trials, json.dumps(drawn))
            trial.set_user_attr("settings", drawn)
            folder, score, state = self.trial_folder(trial.number), None, TrialState.FAIL
            try:
                score = objective(trial, folder, layered(base, drawn))
                outcome, state = "complete", TrialState.COMPLETE
            except optuna.TrialPruned:
                outcome, state = "pruned", TrialState.PRUNED
            except (InputError, ModelError) as error:
                if isinstance(error.__cause__, OSError):  # a full disk is not the trial's fault
                    raise
                outcome = f"failed: {error}"
            trial.set_user_attr("outcome", outcome)
            study.tell(trial, score, state)
            if state != TrialState.COMPLETE:
                shutil.rmtree(folder, ignore_errors=True)
        if not self.best_trials():
            last = study.trials[-1].user_attrs.get("outcome")
            raise ModelError(f"No trial finished, so no policy was exported. The last one: {last}")

    def promote(self, winner: int) -> None:
        """Make the search's folder an ordinary run: a copy of the winning trial's."""
        tested = sorted({*self._study.user_attrs.get("tested", []), winner})
        self._study.set_user_attr("tested", tested)
        source = self.trial_folder(winner)
        for name in ("checkpoints", "tensorboard"):
            with atomic_folder(self.folder / name, lambda _: True) as scratch:
                _copy_files(source / name, scratch)
        with atomic_file(self.folder / "config.yaml") as scratch:
            shutil.copyfile(source / "config.yaml", scratch)
        if len(tested) > 1:
            run = Run(self.folder)
            progress, _ = run.load_progress()
            progress.notes.append(
                "The search was continued after a report, so the test episodes have judged "
                f"{len(tested)} winners. Confirm this one on new logs."
            )
            run.save_progress(progress)

    def write_table(self, keys: list[str], winner: int) -> None:
        """Write `trials.csv`, with a column for each of these settings, and show it."""
        header = ["trial", "outcome", "lower_bound", *keys]
        rows = []
        for trial in self._study.trials:
            outcome = trial.user_attrs.get("outcome", "broken off")
            if trial.number == winner:
                outcome = "winner"
            drawn = trial.user_attrs.get("settings", {})
            rows.append([trial.number, outcome, trial.value, *(drawn.get(key) for key in keys)])
        with (
            atomic_file(self.folder / "trials.csv") as scratch,
            scratch.open("w", newline="", encoding="utf-8") as text,
        ):
            csv.writer(text).writerows([header, *rows])
        if is_shown():
            table = Table(*(name.rpartition(".")[2] for name in header), box=None, pad_edge=False)
            for row in rows:
                table.add_row(*map(_format_cell, row))
            results.print(table)


def _open_study(journal: Path) -> optuna.Study:
    # After a kill or a full disk, Optuna's lock and half a line may remain. It would wait for the
    # first, and append to the second.
    Path(f"{journal}.lock").unlink(missing_ok=True)
    if journal.exists():
        with journal.open("r+b") as file:
            file.truncate(file.read().rfind(b"\n") + 1)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each study on stderr
    try:
        return optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal))),
            study_name="tune",
            direction="maximize",
            load_if_exists=True,
        )
    except (ValueError, KeyError) as error:
        raise InputError(f"{journal} is damaged. Give a new folder.") from error
    finally:
        optuna.logging.set_verbosity(verbosity)


def _copy_files(source: Path, destination: Path) -> None:
    """`shutil.copytree` would hide a full disk in an error of its own."""
    for path in sorted(source.rglob("*")):
        copy = destination / path.relative_to(source)
        if path.is_dir():
            copy.mkdir()
        else:
            shutil.copyfile(path, copy)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
