"""From settings and data to the few fully stated recipes that are trained.

No single recipe holds on all logs. Multi-step returns keep DQN stable far from the data but lean
toward the logger; one-step returns do not lean; a safeguard matters only where the logger was
narrow. So whatever the settings leave open is tried, and CPE on the validation episodes chooses.
"""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from reagent_lite.data.actions import ActionKind
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings

ALGORITHMS: dict[ActionKind, tuple[str, ...]] = {
    "discrete": ("dqn", "rainbow"),
    "parametric": ("parametric_dqn", "dqn", "rainbow"),
    "continuous": ("td3", "sac", "ddpg"),
}
"""What each kind of action can be trained with; the first is the default."""

_ARCHITECTURE = ("algorithm", "hidden", "dueling", "head", "atoms")
_MULTI_STEP = 4


class Recipe(BaseModel, frozen=True):
    """The settings of one learner, with nothing left open. See `settings.training`."""

    algorithm: str
    hidden: list[int] = [64, 64]
    dueling: bool = False
    head: Literal["scalar", "c51", "qr", "iqn"] = "scalar"
    atoms: int = 1
    noisy: bool = False
    steps: int = 10_000
    batch_size: int = 256
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    target_rate: float = 0.005
    block: int = 16
    n_step: int = 1
    double: bool = True
    target: Literal["max", "sarsa"] = "max"
    prioritized: bool = False
    safeguard: Literal["none", "cql", "bcq", "bc"] = "none"
    cql_weight: float = 0.1
    bcq_threshold: float = 0.3
    bc_weight: float = 0.02

    @property
    def name(self) -> str:
        guard = "" if self.safeguard == "none" else f"-{self.safeguard}"
        if self.continuous and guard:
            guard += f"{self.bc_weight if self.safeguard == 'bc' else self.cql_weight:g}"
        return f"{self.algorithm}-{self.n_step}step{guard}"

    @property
    def continuous(self) -> bool:
        return self.algorithm in ALGORITHMS["continuous"]

    @property
    def filter_threshold(self) -> float | None:
        """Behaviour cloning is the filter that leaves only the logger's favourite."""
        thresholds = {"bcq": self.bcq_threshold, "bc": 1.0}
        return None if self.continuous else thresholds.get(self.safeguard)


def stated(settings: Settings) -> dict[str, Any]:
    """The parts of a recipe that the settings fix."""
    given = settings.network.model_dump() | settings.training.model_dump()
    return {k: v for k, v in given.items() if v is not None and k in Recipe.model_fields}


def choose_algorithm(settings: Settings, kind: ActionKind) -> str:
    allowed = ALGORITHMS[kind]
    if settings.algorithm == "auto":
        return allowed[0]
    if settings.algorithm not in allowed:
        raise InputError(
            f"algorithm={settings.algorithm} cannot learn {kind} actions. "
            f"Use auto, or one of: {', '.join(allowed)}."
        )
    return settings.algorithm


def make_recipe(settings: Settings, kind: ActionKind, **defaults: Any) -> Recipe:
    """The algorithm's defaults, then the caller's, then what the settings state."""
    algorithm = choose_algorithm(settings, kind)
    parts: dict[str, Any] = {"algorithm": algorithm, "dueling": kind == "discrete"}
    if algorithm == "rainbow":
        parts |= {"head": "c51", "prioritized": True}
    parts |= defaults | stated(settings)
    steps = parts.get("steps", 10_000)
    # A value travels one window back each time that the target network catches up, so short runs
    # and short windows need it to catch up faster.
    backups = 200 if parts.get("n_step", 1) == 1 else 50
    if kind == "continuous":  # an actor finds a critic's errors, and each backup adds them up
        backups = 80
    parts.setdefault("target_rate", min(1.0, backups / min(steps, 10_000)))
    parts.setdefault("block", int(np.clip(steps // 400, 1, 16)))
    parts.setdefault("atoms", {"c51": 51, "qr": 16, "iqn": 8}.get(parts.get("head", ""), 1))
    recipe = Recipe(**parts)
    _refuse_impossible(recipe, kind)
    return recipe


def continued(earlier: Recipe, settings: Settings, kind: ActionKind, **defaults: Any) -> Recipe:
    """A recipe that starts from the earlier one's weights, and so has its networks."""
    given = stated(settings)
    if settings.algorithm != "auto":
        given["algorithm"] = settings.algorithm
    for key in _ARCHITECTURE:
        if given.get(key, getattr(earlier, key)) != getattr(earlier, key):
            raise InputError(
                f"--init keeps the earlier run's networks, where {key} is {getattr(earlier, key)}, "
                f"not {given[key]}. Remove that setting, or train without --init."
            )
    kept = earlier.model_dump(exclude={"steps", "target_rate", "block", "noisy"})
    return make_recipe(settings, kind, **kept | defaults)


def offline_recipes(settings: Settings, sample: Episodes, rows: int) -> list[Recipe]:
    """The recipes to try on `rows` training rows, the one preferred without evidence first."""
    if settings.network.noisy:
        raise InputError("network.noisy explores an environment, so it needs `train --online`.")
    kind = sample.schema.action_kind
    steps = int(np.clip(40 * rows // settings.training.batch_size, 2000, 10_000))
    common: dict[str, Any] = {"steps": steps}
    tabular = states_recur(sample)
    if not tabular:  # the fewer the rows, the sooner a network learns their noise by heart
        common["weight_decay"] = float(np.clip(20_000 / rows, 0.05, 3.0))
    sequential = bool((sample.next_state >= 0).any())
    tries: list[dict[str, Any]]
    if kind == "continuous":
        guard = "cql" if settings.algorithm == "sac" else "bc"
        light = {"safeguard": guard, "cql_weight": 0.02, "bc_weight": 0.02}
        tries = [light]
        guarded = light | {"cql_weight": 1.0, "bc_weight": 1.0}
    else:
        windows = [_MULTI_STEP, 1] if sequential else [1]
        tries = [{"n_step": window} for window in windows]
        if tabular:
            tries.reverse()
        elif sequential:  # this recipe is for leaving the logged states, where smoothness pays
            tries[0]["weight_decay"] = float(np.clip(80_000 / rows, 0.05, 3.0))
        guarded = tries[0] | {"safeguard": "bcq"}
    narrow = behavior_policy_is_narrow(sample)
    if narrow is not False:
        tries = [guarded, *tries] if narrow else [*tries, guarded]
    recipes = (make_recipe(settings, kind, **common | defaults) for defaults in tries)
    return list({recipe.name: recipe for recipe in recipes}.values())


def online_recipe(settings: Settings, kind: ActionKind, earlier: Recipe | None) -> Recipe:
    """Recent logs come from the policy itself, so multi-step returns hardly lean."""
    window = 1 if kind == "continuous" else _MULTI_STEP
    defaults = {"steps": 20_000, "n_step": window, "weight_decay": 0.05}
    if earlier:
        return continued(earlier, settings, kind, **defaults, learning_rate=3e-4)
    return make_recipe(settings, kind, **defaults, noisy=settings.algorithm == "rainbow")


def states_recur(sample: Episodes) -> bool:
    """Whether the logs visit the same states again and again, so that nothing is extrapolated."""
    as_bytes = np.ascontiguousarray(sample.states).view(f"V{sample.states[0].nbytes}")
    return len(np.unique(as_bytes)) < len(as_bytes) / 10


def behavior_policy_is_narrow(sample: Episodes) -> bool | None:
    """Whether the logger kept to few of the possible actions; None if the logs do not say."""
    if sample.choices is None:
        densities = sample.propensity[np.isfinite(sample.propensity)]
        if (densities == 1).all():  # none, or placeholders
            return None
        volume = np.prod([(f.high or 0) - (f.low or 0) for f in sample.schema.action_features])
        return bool(np.median(densities) * volume > 2)
    offered = np.diff(sample.choices.offsets)[: sample.rows]
    known = np.isfinite(sample.propensity) & (offered > 1)
    if not known.any():
        return None
    uniform = 1 / offered[known]
    # 0 for a uniform logger and 1 for a deterministic one.
    return bool(np.mean((sample.propensity[known] - uniform) / (1 - uniform)) > 0.5)


def _refuse_impossible(recipe: Recipe, kind: ActionKind) -> None:
    impossible = {
        "network.dueling": recipe.dueling and kind != "discrete",
        "network.head": recipe.head != "scalar" and kind == "continuous",
        "network.noisy": recipe.noisy and kind == "continuous",
        "training.safeguard=bcq": recipe.safeguard == "bcq" and kind == "continuous",
        "training.target=sarsa": recipe.target == "sarsa" and kind == "continuous",
    }
    for key, clashes in impossible.items():
        if clashes:
            raise InputError(f"The setting {key} does not apply to {kind} actions. Remove it.")
    if recipe.head == "scalar" and recipe.atoms != 1:
        raise InputError("network.atoms needs a distributional network.head: c51, qr or iqn.")
