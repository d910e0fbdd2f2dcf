"""What `tune` may vary, and drawing one trial's settings from it."""

import json
from typing import Any

import optuna

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings, layered
from reagent_lite.settings.load import dotted
from reagent_lite.settings.training import Range
from reagent_lite.timeline import Manifest

Space = dict[str, Range | list[Any]]

_SEARCHABLE = ("gamma", "algorithm", "network.", "training.", "policy.")
_SHAPES_THE_INPUTS = ("training.max_length_quantile", "training.action_ranges")


def search_space(settings: Settings, manifest: Manifest) -> Space:
    """The user's, or else the default one less the keys that the settings fix."""
    if not settings.tune.space:
        fixed = dict(dotted(settings.model_dump(exclude_none=True)))
        return {k: v for k, v in _default_space(settings, manifest).items() if k not in fixed}
    for key, values in settings.tune.space.items():
        for value in values if isinstance(values, list) else [values.low, values.high]:
            layered(settings, {key: value})  # names an unknown key or an impossible value
        if not key.startswith(_SEARCHABLE) or key.startswith(_SHAPES_THE_INPUTS):
            raise InputError(
                f"tune.space cannot vary {key}: all trials must be scored on the same data and "
                "the same quantity. It can vary gamma, algorithm, network, training and policy."
            )
    return settings.tune.space


def _default_space(settings: Settings, manifest: Manifest) -> Space:
    space: Space = {
        "training.learning_rate": Range(low=3e-4, high=4e-3, log=True),
        "training.weight_decay": Range(low=0.01, high=3.0, log=True),
        "network.hidden": [[64, 64], [32, 32], [128, 128]],
    }
    if manifest.table.action_kind == "continuous":
        weight = "training.cql_weight" if settings.algorithm == "sac" else "training.bc_weight"
        return space | {weight: Range(low=0.003, high=1.0, log=True)}
    sequential = manifest.counts.transitions > manifest.counts.terminal
    windows: Space = {"training.n_step": [1, 2, 4, 8]} if sequential else {}
    return space | windows | {"training.safeguard": ["none", "bcq", "cql"]}


def draw(trial: optuna.Trial, space: Space) -> dict[str, Any]:
    drawn: dict[str, Any] = {}
    for key, values in space.items():
        if isinstance(values, list):  # as JSON, since Optuna stores only plain values
            drawn[key] = json.loads(trial.suggest_categorical(key, [*map(json.dumps, values)]))
        elif isinstance(values.low, int) and isinstance(values.high, int):
            drawn[key] = trial.suggest_int(key, values.low, values.high, log=values.log)
        else:
            drawn[key] = trial.suggest_float(key, values.low, values.high, log=values.log)
    return drawn
