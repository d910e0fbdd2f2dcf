"""From data and settings to the plan of a new run, and the checks for resuming an old one."""

import logging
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
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.settings import Settings, SettingsLike, layered
from reagent_lite.settings.load import dotted
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.embeddings import learn_embeddings
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.history import check_history, inherit_history
from reagent_lite.training.layers import Inputs
from reagent_lite.training.loader import SplitDataset, buffer_rows
from reagent_lite.training.plan import Checkpoint, Plan, exploration_of, fit_scale
from reagent_lite.training.recipes import (
    Recipe,
    asks_for_dqn,
    offline_recipes,
    size_defaults,
    states_recur,
    warm_start_recipe,
)
from reagent_lite.training.reference import sample_logs
from reagent_lite.training.run import Draft, Run
from reagent_lite.training.scaling import default_batch_size, trains_recipes_apart, with_members

_log = logging.getLogger(__name__)
_SAMPLE_ROWS = 100_000


def plan_offline(
    data: SplitDataset,
    settings: Settings,
    group: ProcessGroup,
    earlier: Run | None = None,
    encoder: EncoderFactory | None = None,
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
        check_same_actions(space, earlier)
        _warn_of_other_features(dataset, earlier)
        settings = inherit_discount(settings, earlier)
        settings = inherit_history(settings, earlier.plan.normalization.inputs)
        check_constraints_are_stated(settings, earlier)
        normalization = _with_items_of(dataset, earlier.plan.normalization)
    else:
        normalization = with_action_ranges(fit_normalization(dataset, train, settings), settings)
        normalization = learn_embeddings(dataset, train, normalization, settings)
    sample = sample_episodes(dataset, train, normalization, settings)
    check_history(dataset, sample, normalization, settings)

    rows = dataset.rows(train)
    discount = sample.discounts(settings.gamma, settings.time_unit)
    _check_time_unit(sample, discount, settings, manifest.time_kind)
    scale = fit_scale(sample, discount, (manifest.reward_min, manifest.reward_max))
    seen, initial_weights, continued = record_seen(dataset, ~data.parts.test), None, None
    if earlier:
        if earlier.chosen_recipe().algorithm == "ppo":
            raise InputError(
                f"{earlier.folder} was trained by PPO, which has no Q-values to continue. Train "
                "without --init, or continue it with `train --online`."
            )
        start = starting_checkpoint(earlier, needs_q_network=asks_for_dqn(settings))
        continued = earlier.plan.recipe(start.recipe)
        scale = earlier.plan.scale.widened(scale)
        initial_weights = earlier.load_weights(start)
        if seen_earlier := earlier.seen():
            _check_test_is_unseen(data, seen_earlier, earlier)
            seen = merge_seen(seen, seen_earlier)
    inputs, free = Inputs(normalization), group.free_gpu_bytes()

    def sized_for(ranks_per_batch: int) -> tuple[Settings, list[Recipe], int | None]:
        """The settings with their batch size, the recipes, and the rows of a rank's buffer."""
        sized = settings
        batch_size = default_batch_size(settings, sample, inputs, rows, ranks_per_batch)
        if batch_size != settings.training.batch_size:
            sized = layered(settings, {"training.batch_size": batch_size})
        recipes = offline_recipes(sized, sample, rows, on_gpu=free is not None)
        if continued:
            defaults = size_defaults(sized, continued, rows, states_recur(sample))
            recipes = [warm_start_recipe(continued, sized, space, **defaults)]
        own_rows = rows // ranks_per_batch
        return sized, recipes, buffer_rows(dataset, sample, inputs, own_rows, sized.memory_gb, free)

    sized, recipes, buffer = sized_for(1)
    apart = trains_recipes_apart(
        settings, recipes, inputs, group, streams=buffer is not None, has_encoder=bool(encoder)
    )
    if apart:
        recipes = with_members(recipes, group.size)
    elif group.size > 1:
        sized, recipes, buffer = sized_for(group.size)
    settings = sized
    if buffer is not None:
        recipes = _for_streaming(recipes, settings)
        _log.info(
            "The training rows exceed memory_gb, so they stream, %s at a time.", f"{buffer:,}"
        )
    versions = [normalization.format_version, *(each.format_version for each in recipes)]
    plan = Plan(
        format_version=max(*versions, 2 if settings.constraints or apart else 1),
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
        parallel="recipes" if apart else "data",
        buffer_rows=buffer,
    )
    config, reference = (
        layered(manifest.settings, settings),
        sample_logs(dataset, normalization.inputs),
    )
    if dataset.items:
        reference[ITEMS_FILE] = dataset.items.content
    return Draft(plan, config, sample, seen, initial_weights, reference)


def inherit_discount(settings: Settings, earlier: Run) -> Settings:
    """The earlier run's gamma and time unit, which its values are in, unless these are set."""
    stated = earlier.plan.stated
    return layered({key: stated[key] for key in ("gamma", "time_unit") if key in stated}, settings)


def check_constraints_are_stated(settings: Settings, earlier: Run) -> None:
    """--init takes the weights without their prices, which must not drop a budget unnoticed."""
    limits = earlier.plan.settings.constraints
    if limits and "constraints" not in settings.model_fields_set:
        raise InputError(
            f"{earlier.folder} was trained with constraints={limits}, and --init does not carry "
            "those over. Set them again, or set constraints={} to train without."
        )


def starting_checkpoint(earlier: Run, *, needs_q_network: bool) -> Checkpoint:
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


def with_action_ranges(normalization: Normalization, settings: Settings) -> Normalization:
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


def check_same_actions(space: ActionSpace, earlier: Run) -> None:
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
