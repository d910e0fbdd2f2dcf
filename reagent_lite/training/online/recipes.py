"""Default hyperparameters in an environment."""

from typing import Any

from reagent_lite.data.actions import ActionSpace
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.training.recipes import (
    DQN_SWITCHES,
    MULTI_STEP,
    OFFLINE_ONLY,
    Recipe,
    default_algorithm,
    fixed_by,
    make_recipe,
    warm_start_recipe,
)

_FINE_TUNING_RATE = 3e-4
_NOT_OF_PPO = (*DQN_SWITCHES, "noisy", "n_step", "target_rate", "bc_weight")


def online_recipe(settings: Settings, space: ActionSpace, earlier: Recipe | None) -> Recipe:
    """Recent transitions come from the policy itself, so multi-step returns have little bias."""
    if settings.algorithm in OFFLINE_ONLY:
        raise InputError(
            f"algorithm={settings.algorithm} learns only from logs. Remove that setting, or use "
            "`train --offline`."
        )
    if settings.algorithm == "ppo" or (earlier and earlier.algorithm == "ppo"):
        return _ppo_recipe(settings, space, earlier)
    defaults: dict[str, Any] = {"steps": 20_000, "weight_decay": 0.05}
    defaults["n_step"] = MULTI_STEP if space.finite else 1
    if settings.online.actors:
        defaults["prioritized"] = True
    if earlier is None:
        return make_recipe(settings, space, **defaults, noisy=settings.algorithm == "rainbow")
    if earlier.algorithm == "iql":  # its Q-network, or actor and critics, are those of the default
        earlier = earlier.model_copy(update={"algorithm": default_algorithm(space)})
    return warm_start_recipe(earlier, settings, space, **defaults, learning_rate=_FINE_TUNING_RATE)


def _ppo_recipe(settings: Settings, space: ActionSpace, earlier: Recipe | None) -> Recipe:
    for key, value in fixed_by(settings).items():
        if key in _NOT_OF_PPO and value not in (False, "none", "scalar"):
            section = "network" if key in type(settings.network).model_fields else "training"
            raise InputError(f"The setting {section}.{key} does not apply to PPO. Remove it.")
    defaults = settings.ppo.model_dump(include=set(Recipe.model_fields))
    defaults |= {"algorithm": "ppo", "steps": 8000, "weight_decay": 0.0, "target_rate": 1.0}
    defaults["block"] = 16
    if earlier is None:
        return make_recipe(settings, space, **defaults)
    defaults["learning_rate"] = _FINE_TUNING_RATE
    if earlier.algorithm == "ppo":
        return warm_start_recipe(earlier, settings, space, **defaults)
    return make_recipe(settings, space, **defaults, hidden=earlier.hidden)  # it is distilled
