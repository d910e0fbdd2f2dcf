"""`reagent-lite tune`: a search, scored by the lower confidence bound on validation episodes."""

from functools import partial
from pathlib import Path

import optuna

from reagent_lite.cpe.deployment_file import check_not_deployed
from reagent_lite.cpe.report import Candidate, Report
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError, ModelError
from reagent_lite.exporting import check_encoder
from reagent_lite.normalization import fit_normalization
from reagent_lite.output import PathLike, check_replaceable
from reagent_lite.pipeline.choosing import export_and_evaluate, score_checkpoints
from reagent_lite.pipeline.evaluate import check_guardrails, check_segments
from reagent_lite.pipeline.train import open_for_training, run_folder
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.devices import pick_device
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.planning import (
    logged_action_space,
    plan_offline,
    resumed_settings,
    sample_episodes,
)
from reagent_lite.training.recipes import Recipe, choose_algorithm, offline_recipes
from reagent_lite.training.run import Run
from reagent_lite.training.search import Search, create_search, is_search, search_space

_FINALISTS = 5


def tune(
    data: LogSource,
    output: PathLike | None = None,
    trials: int = 20,
    *,
    settings: SettingsLike = None,
    encoder: EncoderFactory | None = None,
) -> Report:
    """Search the hyperparameters, then export and evaluate the best trial.

    Args:
        data: Logs (files, folders, globs or a DataFrame), or transitions from `build_timeline`.
        output: The folder of the search, which becomes an ordinary run of the best trial. If it
            holds a search, that is continued. Without it only the report is returned.
        trials: How many trials there are to be, with those of an earlier call.
        settings: A YAML file, a mapping or `Settings`. `tune.space` says what is varied.
        encoder: Builds a custom state encoder for every trial, as in `train_offline`.

    Returns:
        The report of the best trial on the test episodes.

    Example:
        >>> space = {"training.n_step": [1, 2, 4]}
        >>> rl.tune("logs.parquet", "runs/search", 6, settings={"tune.space": space}).verdict
        'ship'
    """
    settings = load_settings(settings)
    if trials < 1:
        raise InputError(f"--trials is {trials}, but must be 1 or more.")
    with run_folder(output) as folder:
        check_replaceable(folder, is_search)
        check_not_deployed(folder)  # another winner would take the place of the served bundle
        search = Search(folder) if is_search(folder) else None
        if search:
            settings = resumed_settings(search.stated, settings, folder)
            if finished := search.best_trials():  # all trials must have the same encoder
                open_for_training(search.trial_folder(finished[0].number), encoder)
        with open_transitions(data, settings) as transitions:
            manifest, dataset = transitions.manifest, Dataset(transitions)
            if search and search.fingerprint != manifest.fingerprint:
                raise InputError(f"{folder} was started on other data. Give a new folder.")
            split = SplitDataset(dataset, split_episodes(dataset, settings.split))
            preferred = _plan_trials(split, settings, encoder)
            space = search_space(settings, logged_action_space(dataset), manifest, preferred)
            if search is None:
                create_search(folder, settings, manifest.fingerprint)
                search = Search(folder)
            search.run(partial(_run_trial, data=split, encoder=encoder), settings, space, trials)
            winner, candidates = _choose_winner(search, split, encoder)
            search.promote(winner)
            search.write_table(list(space), winner)
            return export_and_evaluate(Run(folder, encoder), split, candidates)


def _plan_trials(data: SplitDataset, settings: Settings, encoder: EncoderFactory | None) -> Recipe:
    """The recipe that `train` would prefer. What would make every trial fail is refused at once."""
    check_guardrails(settings, data.dataset.manifest.table.metrics)
    check_segments(settings, data.dataset.manifest.table.state_features)
    choose_algorithm(settings, logged_action_space(data.dataset))
    train = data.training_episodes(settings)
    normalization = fit_normalization(data.dataset, train, settings)
    sample = sample_episodes(data.dataset, train, normalization, settings)
    if encoder is not None:
        check_encoder(encoder, normalization, sample, settings.training.batch_size)
    return offline_recipes(settings, sample, data.dataset.rows(train))[0]


def _run_trial(
    trial: optuna.Trial,
    folder: Path,
    settings: Settings,
    *,
    data: SplitDataset,
    encoder: EncoderFactory | None,
) -> float:
    group = ProcessGroup(device=pick_device(settings.training.device))
    run = Run.create(folder, plan_offline(data, settings, group), encoder)
    lower_bounds: dict[Checkpoint, float] = {}

    def score(checkpoint: Checkpoint) -> None:
        low = score_checkpoints([(run, checkpoint)], data)[0].low
        if low is None:
            return
        lower_bounds[checkpoint] = low
        trial.report(low, len(lower_bounds))
        if checkpoint.step < run.plan.recipe(checkpoint.recipe).steps and trial.should_prune():
            raise optuna.TrialPruned

    train_main_rank(run, data, group, score)
    scored = [each for each in run.checkpoints_by_preference() if each in lower_bounds]
    if not scored:
        raise ModelError(
            "the validation episodes give no lower bound: they are too few. Gather more episodes"
        )
    best = max(scored, key=lambda checkpoint: lower_bounds[checkpoint])
    run.save_choice(best)
    return lower_bounds[best]


def _choose_winner(
    search: Search, data: SplitDataset, encoder: EncoderFactory | None
) -> tuple[int, list[Candidate]]:
    """Score the best trials again side by side, by one estimator. Returns the winner's number."""
    numbers = [trial.number for trial in search.best_trials()[:_FINALISTS]]
    runs = [Run(search.trial_folder(number), encoder) for number in numbers]
    checkpoints = [run.checkpoint() for run in runs]
    scores = score_checkpoints(list(zip(runs, checkpoints, strict=True)), data)
    bounds = [-float("inf") if score.low is None else score.low for score in scores]
    winner = numbers[bounds.index(max(bounds))]
    return winner, [
        Candidate(
            recipe=f"trial {number}: {checkpoint.recipe}",
            step=checkpoint.step,
            value=score.value,
            low=score.low,
            chosen=number == winner,
        )
        for number, checkpoint, score in zip(numbers, checkpoints, scores, strict=True)
    ]
