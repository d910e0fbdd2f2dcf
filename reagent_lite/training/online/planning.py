"""From an environment and settings to the plan of a new run."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from reagent_lite.data.actions import ActionSpace
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.envs.actors import fitted_inputs
from reagent_lite.envs.adapter import Adapter
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike
from reagent_lite.settings import Settings
from reagent_lite.timeline import open_transitions
from reagent_lite.training.embeddings import learn_embeddings
from reagent_lite.training.history import check_history, inherit_history
from reagent_lite.training.online.distillation import distill
from reagent_lite.training.online.recipes import online_recipe
from reagent_lite.training.plan import Plan, exploration_of, fit_scale
from reagent_lite.training.planning import (
    check_constraints_are_stated,
    check_same_actions,
    starting_checkpoint,
    with_action_ranges,
)
from reagent_lite.training.run import Draft, Run


def plan_online(
    adapter: Adapter,
    settings: Settings,
    earlier: Run | None,
    warm_up: Callable[[PathLike], list[Path]],
) -> Draft:
    """Plan a run in an environment. `warm_up(policy)` logs a policy's steps there, to files.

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
        check_constraints_are_stated(settings, earlier)
        start = starting_checkpoint(earlier, needs_q_network=settings.algorithm != "ppo")
        earlier_recipe, weights = earlier.plan.recipe(start.recipe), earlier.load_weights(start)
    recipe = online_recipe(settings, space, earlier_recipe)
    normalization = None
    if earlier:
        normalization = _inherited_normalization(earlier, adapter)
        settings = inherit_history(settings, normalization.inputs)
    logs = warm_up("random")
    if earlier:
        logs += warm_up(earlier.folder)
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
        format_version=max(normalization.format_version, recipe.format_version),
        stated=settings.model_dump(mode="json", exclude_unset=True),
        normalization=normalization,
        scale=scale,
        recipes=[recipe],
        trained_on=earlier.plan.trained_on if earlier else None,
    )
    if earlier and recipe.algorithm == "ppo" and earlier.chosen_recipe().algorithm != "ppo":
        weights = distill(earlier, plan, sample)
    return Draft(plan, settings, sample, earlier.seen() if earlier else None, weights)


def _inherited_normalization(earlier: Run, adapter: Adapter) -> Normalization:
    inputs = fitted_inputs(earlier.plan.normalization.inputs, adapter)
    check_same_actions(adapter.action_space, earlier)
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
    return with_action_ranges(fitted, settings)
