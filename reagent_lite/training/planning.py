"""From data and settings to the plan of a new run, and the checks for resuming an old one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reagent_lite.arrays import Bools, Floats
from reagent_lite.bundle.manifest import ITEMS_FILE, TrainedOn
from reagent_lite.data.actions import ACTION_SPACES, ActionSpace
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.seen import find_seen, merge_seen, record_seen
from reagent_lite.envs.actors import fitted_inputs
from reagent_lite.envs.adapter import Adapter
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike
from reagent_lite.settings import Settings, SettingsLike, layered
from reagent_lite.settings.load import dotted
from reagent_lite.timeline import open_transitions
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.embeddings import learn_embeddings
from reagent_lite.training.history import check_history, inherit_history
from reagent_lite.training.layers import Inputs
from reagent_lite.training.loader import SplitDataset, buffer_rows
from reagent_lite.training.plan import Checkpoint, Plan, exploration_of, fit_scale
from reagent_lite.training.recipes import (
    Recipe,
    asks_for_dqn,
    offline_recipes,
    online_recipe,
    size_defaults,
    states_recur,
    warm_start_recipe,
)
from reagent_lite.training.reference import sample_logs
from reagent_lite.training.run import Draft, Run

_log = logging.getLogger(__name__)
_SAMPLE_ROWS = 100_000


def plan_offline(
    data: SplitDataset, settings: Settings, group: ProcessGroup, earlier: Run | None = None
) -> Draft:
    """Plan a run on logs, from scratch or from the weights of the `earlier` run."""
    dataset, manifest = data.dataset, data.dataset.manifest
    space = logged_action_space(dataset)
    exploration_of(settings.policy, space)  # refuses now what the export would refuse later
    train = data.training_episodes(settings)
    if left_out := int(data.parts.train.sum() - train.sum()):
        _log.info("%s episodes of outlying length are left out of training.", f"{left_out:,}")
    if group.size > min(train.sum(), settings.training.batch_size):
        raise InputError(
            f"{group.size} devices need as many training episodes ({train.sum()}) and rows in "
            f"training.batch_size ({settings.training.batch_size}). Use fewer devices."
        )
    if earlier:
        _check_same_actions(space, earlier)
        _warn_of_other_features(dataset, earlier)
        settings = inherit_discount(settings, earlier)
        settings = inherit_history(settings, earlier.plan.normalization.inputs)
        _check_constraints_are_stated(settings, earlier)
        normalization = _with_items_of(dataset, earlier.plan.normalization)
    else:
        normalization = _with_action_ranges(fit_normalization(dataset, train, settings), settings)
        normalization = learn_embeddings(dataset, train, normalization, settings)
    sample = sample_episodes(dataset, train, normalization, settings)
    check_history(dataset, sample, normalization, settings)

    rows = dataset.rows(train)
    recipes = offline_recipes(settings, sample, rows)
    discount = sample.discounts(settings.gamma, settings.time_unit)
    _check_time_unit(sample, discount, settings, manifest.time_kind)
    scale = fit_scale(sample, discount, (manifest.reward_min, manifest.reward_max))
    seen, initial_weights = record_seen(dataset, ~data.parts.test), None
    if earlier:
        start = _starting_checkpoint(earlier, needs_q_network=asks_for_dqn(settings))
        recipe = earlier.plan.recipe(start.recipe)
        sized = size_defaults(settings, recipe, rows, states_recur(sample))
        recipes = [warm_start_recipe(recipe, settings, space, **sized)]
        scale = earlier.plan.scale.widened(scale)
        initial_weights = earlier.load_weights(start)
        if seen_earlier := earlier.seen():
            _check_test_is_unseen(data, seen_earlier, earlier)
            seen = merge_seen(seen, seen_earlier)
    inputs, rows_per_rank = Inputs(normalization), rows // group.size
    buffer = buffer_rows(dataset, sample, inputs, rows_per_rank, settings.memory_gb, group.device)
    if buffer is not None:
        recipes = _for_streaming(recipes, settings)
        _log.info(
            "The training rows exceed memory_gb, so they stream, %s at a time.", f"{buffer:,}"
        )
    versions = [normalization.format_version, *(each.format_version for each in recipes)]
    plan = Plan(
        format_version=max(*versions, 2 if settings.constraints else 1),
        stated=settings.model_dump(mode="json", exclude_unset=True),
        normalization=normalization,
        scale=scale,
        recipes=recipes,
        trained_on=TrainedOn(
            fingerprint=manifest.fingerprint,
            split=settings.split.model_dump(),
            episodes=data.parts.counts(),
        ),
        ranks=group.size,
        buffer_rows=buffer,
    )
    config, reference = (
        layered(manifest.settings, settings),
        sample_logs(dataset, normalization.inputs),
    )
    if dataset.items:
        reference[ITEMS_FILE] = dataset.items.content
    return Draft(plan, config, sample, seen, initial_weights, reference)


def plan_online(
    adapter: Adapter, settings: Settings, earlier: Run | None, warm_up: Callable[[PathLike], Path]
) -> Draft:
    """Plan a run in an environment. `warm_up(policy)` logs a policy's steps there, to a file.

    The draft's sample is the whole warm-up. It has random steps even when fine-tuning, since a good
    policy's own steps show no failures to learn from.
    """
    if settings.items.path or (earlier and earlier.plan.normalization.inputs.item_key):
        raise InputError(
            "An item table cannot be used in online training. Use `collect`, and train on its logs."
        )
    space = adapter.action_space
    exploration_of(settings.policy, space)
    if settings.constraints:
        raise InputError(
            "`constraints` are kept only by `train --offline`. Log the environment with `collect` "
            "and train on that, or give the metric a negative weight in the environment's reward."
        )
    earlier_recipe = weights = None
    if earlier:
        _check_constraints_are_stated(settings, earlier)
        start = _starting_checkpoint(earlier, needs_q_network=True)
        earlier_recipe, weights = earlier.plan.recipe(start.recipe), earlier.load_weights(start)
    recipe = online_recipe(settings, space, earlier_recipe)
    normalization = None
    if earlier:
        normalization = _inherited_normalization(earlier, adapter)
        settings = inherit_history(settings, normalization.inputs)
    logs = [warm_up("random")]
    if earlier:
        logs.append(warm_up(earlier.folder))
    with open_transitions(logs) as transitions:
        dataset = Dataset(transitions)
        normalization = normalization or _warm_up_normalization(dataset, space, settings)
        everything = np.ones(len(dataset), dtype=bool)
        sample = to_episodes(dataset.read(everything), normalization.inputs)
        check_history(dataset, sample, normalization, settings)
    rewards = dataset.manifest.reward_min, dataset.manifest.reward_max
    scale = fit_scale(sample, sample.discounts(settings.gamma, settings.time_unit), rewards)
    if earlier:
        scale = earlier.plan.scale.widened(scale)
    elif scale.feasible[0] < scale.feasible[1]:  # a policy may earn far more than random play
        scale = scale.model_copy(update={"support": scale.feasible})
    plan = Plan(
        format_version=normalization.format_version,
        stated=settings.model_dump(mode="json", exclude_unset=True),
        normalization=normalization,
        scale=scale,
        recipes=[recipe],
        trained_on=earlier.plan.trained_on if earlier else None,
    )
    return Draft(plan, settings, sample, earlier.seen() if earlier else None, weights)


def inherit_discount(settings: Settings, earlier: Run) -> Settings:
    """The earlier run's gamma and time unit, which its values are in, unless these are set."""
    stated = earlier.plan.stated
    return layered({key: stated[key] for key in ("gamma", "time_unit") if key in stated}, settings)


def _check_constraints_are_stated(settings: Settings, earlier: Run) -> None:
    """--init takes the weights without their prices, which must not drop a budget unnoticed."""
    limits = earlier.plan.settings.constraints
    if limits and "constraints" not in settings.model_fields_set:
        raise InputError(
            f"{earlier.folder} was trained with constraints={limits}, and --init does not carry "
            "those over. Set them again, or set constraints={} to train without."
        )


def _starting_checkpoint(earlier: Run, *, needs_q_network: bool) -> Checkpoint:
    """The chosen checkpoint. Q-learning cannot continue a factored one, so it takes another."""
    chosen = earlier.checkpoint()
    if not needs_q_network or earlier.chosen_recipe().algorithm != "factored":
        return chosen
    for checkpoint in earlier.checkpoints_by_preference():
        if earlier.plan.recipe(checkpoint.recipe).algorithm != "factored":
            _log.warning(
                "Q-learning cannot continue %s, so it starts from that run's %s.",
                chosen.name,
                checkpoint.name,
            )
            return checkpoint
    raise InputError(
        f"{earlier.folder} has only the factored learner, which Q-learning cannot continue. Train "
        "without --init, or start from a run with algorithm=dqn."
    )


def logged_action_space(dataset: Dataset) -> ActionSpace:
    """The kind of the logs' actions and their names. Their features need a normalization."""
    table = dataset.manifest.table
    return ACTION_SPACES[table.action_kind](table.actions)


def sample_episodes(
    dataset: Dataset, train: Bools, normalization: Normalization, settings: Settings
) -> Episodes:
    """As many training episodes as the choice of defaults needs."""
    rows = min(_SAMPLE_ROWS, dataset.rows_that_fit(settings.memory_gb, settings.history.steps))
    sample = to_episodes(dataset.read(dataset.sample(train, rows)), normalization.inputs)
    if not sample.complete.any():
        raise InputError(
            "No training row can be learned from: each episode is truncated after one action. Log "
            "next_state_features, or set one_step=true if each decision stands alone."
        )
    return sample


def resumed_settings(stored: dict[str, Any], given: SettingsLike, folder: Path) -> Settings:
    """The stored settings. Those given again must be the same."""
    settings = layered(stored, None)
    before = dict(dotted(settings.model_dump()))
    for key, value in dotted(layered(stored, given).model_dump()):
        if before.get(key) != value:
            raise InputError(
                f"{folder} was started with {key}={before.get(key)!r}, not {value!r}. Resume with "
                "the same settings, or start a new run, from these weights if you like (--init)."
            )
    return settings


def check_resumable(run: Run, dataset: Dataset, ranks: int) -> None:
    plan = run.plan
    if plan.trained_on is None or plan.trained_on.fingerprint != dataset.manifest.fingerprint:
        raise InputError(
            f"{run.folder} was started on other data. Resume with the same logs, or start a new "
            "run, from these weights if you like (--init)."
        )
    if plan.ranks != ranks:
        raise InputError(f"{run.folder} was started on {plan.ranks} device(s). Resume on as many.")


def _inherited_normalization(earlier: Run, adapter: Adapter) -> Normalization:
    inputs = fitted_inputs(earlier.plan.normalization.inputs, adapter)
    _check_same_actions(adapter.action_space, earlier)
    return earlier.plan.normalization.model_copy(update={"inputs": inputs})


def _warm_up_normalization(
    dataset: Dataset, space: ActionSpace, settings: Settings
) -> Normalization:
    """Fitted on the warm-up, but with every action of the environment, or its whole range."""
    everything = np.ones(len(dataset), dtype=bool)
    fitted = fit_normalization(dataset, everything, settings)
    fitted = learn_embeddings(dataset, everything, fitted, settings)
    known: dict[str, object] = {"actions": sorted(space.names)}
    if not space.finite:
        known["action_features"] = list(space.features)
    fitted = fitted.model_copy(update={"inputs": fitted.inputs.model_copy(update=known)})
    return _with_action_ranges(fitted, settings)


def _with_action_ranges(normalization: Normalization, settings: Settings) -> Normalization:
    schema, ranges = normalization.inputs, settings.training.action_ranges
    known = [] if schema.action_space.finite else [each.name for each in schema.action_features]
    if unknown := sorted(ranges.keys() - known):
        raise InputError(
            f"training.action_ranges names {unknown[0]!r}, which is not a feature of a continuous "
            f"action. These logs have: {', '.join(known) or 'none'}."
        )
    features = []
    for feature in schema.action_features:
        low, high = ranges.get(feature.name, (feature.low, feature.high))
        features.append(feature.model_copy(update={"low": low, "high": high}))
    inputs = schema.model_copy(update={"action_features": features})
    return normalization.model_copy(update={"inputs": inputs})


def _with_items_of(dataset: Dataset, normalization: Normalization) -> Normalization:
    """The earlier run's normalization, for a bundle that carries these logs' item table."""
    items = dataset.manifest.table.model_dump(include={"item_key", "items_checksum"})
    inputs = normalization.inputs.model_copy(update=items)
    return normalization.model_copy(update={"inputs": inputs}).with_version()


def _check_same_actions(space: ActionSpace, earlier: Run) -> None:
    known = earlier.plan.normalization.inputs.action_space
    if type(space) is not type(known):
        unknown = f"{space.kind} actions"
    elif new_names := sorted(set(space.names) - set(known.names)):
        unknown = f"the action {new_names[0]!r}"
    else:
        return
    raise InputError(
        f"The run {earlier.folder} was not trained with {unknown}. Train without --init."
    )


def _warn_of_other_features(dataset: Dataset, earlier: Run) -> None:
    known = {feature.logged_name for feature in earlier.plan.normalization.inputs.state_features}
    if differing := sorted(known ^ dataset.manifest.table.state_features.keys()):
        _log.warning(
            "--init keeps the earlier run's features, and %d differ from these logs', such as %r. "
            "New ones are ignored, and absent ones are treated as missing.",
            len(differing),
            differing[0],
        )


def _check_test_is_unseen(data: SplitDataset, seen: bytes, earlier: Run) -> None:
    found, _ = find_seen(data.dataset, seen, earlier.plan.normalization.inputs)
    if leaked := int((found & data.parts.test).sum()):
        split = earlier.plan.settings.split
        raise InputError(
            f"{earlier.folder} was trained or chosen on {leaked:,} of the episodes that would be "
            "the test, which would bias the report. Give only newer logs, or keep its split "
            f"(split.by={split.by}, split.test={split.test}) and its units."
        )


def _check_time_unit(sample: Episodes, discount: Floats, settings: Settings, kind: str) -> None:
    has_next = sample.next_state >= 0
    if not settings.time_unit or not has_next.any():
        return
    if np.median(discount[has_next]) < 1e-6 < settings.gamma:
        unit = "seconds" if kind == "seconds" else "units of sequence_number"
        raise InputError(
            f"With time_unit={settings.time_unit:g}, the usual gap between decisions, "
            f"{np.nanmedian(sample.time_diff):g} {unit}, discounts the future to nothing. Give "
            f"time_unit in {unit}."
        )


def _for_streaming(recipes: list[Recipe], settings: Settings) -> list[Recipe]:
    """Priorities would be forgotten with each buffer, before most rows had been sampled once."""
    if settings.training.prioritized:
        raise InputError(
            "training.prioritized needs all training rows in memory, and these exceed memory_gb. "
            "Raise memory_gb, or remove the setting."
        )
    if any(recipe.prioritized for recipe in recipes):
        _log.warning("Prioritized replay is off, since the training rows stream.")
    return [recipe.model_copy(update={"prioritized": False}) for recipe in recipes]
