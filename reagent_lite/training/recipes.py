"""Default hyperparameters: from the settings and the data to the few recipes that are trained.

A recipe is a complete set of hyperparameters. No single one suits all logs. Multi-step returns keep
DQN stable far from the data, but are biased toward the behavior policy; one-step returns are
unbiased; the factored learner makes the most of a little exploration, but improves by one step
only. So whatever the settings leave open is tried, and off-policy evaluation on the validation
episodes chooses.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from reagent_lite.data.actions import ActionKind, ActionSpace, Continuous
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings

_ARCHITECTURE = ("algorithm", "hidden", "dueling", "head", "atoms")
_DEFAULT_ATOMS = {"scalar": 1, "c51": 51, "qr": 16, "iqn": 8}
MULTI_STEP = 4
_PRODUCTS = 32
OFFLINE_ONLY = ("iql", "factored")
DQN_SWITCHES = (
    *("dueling", "head", "atoms", "double", "target", "prioritized"),
    *("safeguard", "cql_weight", "bcq_threshold"),
)
_MAX_FACTORED_ACTIONS = 200  # with more, its regressions have no room for the state's features


class _Defaults(NamedTuple):
    """What depends on the action space alone."""

    algorithms: tuple[str, ...]
    """Those that can learn such actions. The first is the default."""
    dueling: bool
    """It needs a fixed set of actions, so where it is not the default it cannot be set."""


_BY_SPACE: dict[ActionKind, _Defaults] = {
    "discrete": _Defaults(("dqn", "rainbow", "iql", "factored", "ppo"), dueling=True),
    "parametric": _Defaults(
        ("parametric_dqn", "dqn", "rainbow", "iql", "factored", "ppo"), dueling=False
    ),
    "continuous": _Defaults(("td3", "sac", "ddpg", "iql", "ppo"), dueling=False),
}


class Recipe(BaseModel, frozen=True):
    """The settings of one training, with nothing left open. See `settings.training`."""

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
    expectile: float = 0.7
    iql_temperature: float = 0.03
    group_lasso: float = 0.0
    products: int = 0
    """For parametric actions: the length of a dot product that is added to the Q-value."""
    members: int = 1
    """Networks that are trained apart, from their own seeds. The policy averages their outputs."""
    clip_range: float = 0.2
    entropy_weight: float = 0.0
    value_weight: float = 0.5
    max_gradient_norm: float | None = None

    @property
    def name(self) -> str:
        """Such as `dqn-4step-bcq`. It names the recipe's checkpoints."""
        if self.algorithm == "ppo":
            return "ppo"
        name = f"{self.algorithm}-{self.n_step}step"
        if self.products:
            name += "-products"
        if self.safeguard == "none":
            return name
        if not self._is_actor_critic:
            return f"{name}-{self.safeguard}"
        weight = self.bc_weight if self.safeguard == "bc" else self.cql_weight
        return f"{name}-{self.safeguard}{weight:g}"

    @property
    def filter_threshold(self) -> float | None:
        """BCQ's threshold. At 1 only the behavior policy's likeliest action is left: cloning."""
        if self._is_actor_critic:
            return None
        return {"bcq": self.bcq_threshold, "bc": 1.0}.get(self.safeguard)

    @property
    def format_version(self) -> int:
        """The oldest version of a run that can hold this recipe."""
        return 2 if self.algorithm in (*OFFLINE_ONLY, "ppo") or self.products else 1

    @property
    def _is_actor_critic(self) -> bool:
        return self.algorithm in ("td3", "sac", "ddpg")


def default_algorithm(space: ActionSpace) -> str:
    return _BY_SPACE[space.kind].algorithms[0]


def choose_algorithm(settings: Settings, space: ActionSpace) -> str:
    allowed = _BY_SPACE[space.kind].algorithms
    if settings.algorithm == "auto":
        return default_algorithm(space)
    if settings.algorithm not in allowed:
        raise InputError(
            f"algorithm={settings.algorithm} cannot learn {space.kind} actions. "
            f"Use auto, or one of: {', '.join(allowed)}."
        )
    return settings.algorithm


def make_recipe(settings: Settings, space: ActionSpace, **defaults: Any) -> Recipe:
    """The algorithm's defaults, overridden by the caller's, overridden by the settings."""
    algorithm = defaults.get("algorithm") or choose_algorithm(settings, space)
    dueling = _BY_SPACE[space.kind].dueling and algorithm not in ("factored", "ppo")
    values: dict[str, Any] = {"algorithm": algorithm, "dueling": dueling}
    if algorithm == "rainbow":
        values |= {"head": "c51", "prioritized": True}
    values |= defaults | fixed_by(settings)
    steps = values.get("steps", 10_000)
    # A reward propagates one n-step window back each time that the target network catches up, so
    # short runs and short windows need it to catch up more often.
    if not space.finite:  # an actor exploits a critic's errors, and each backup compounds them
        backups = 80
    elif values.get("n_step", 1) == 1:
        backups = 200
    else:
        backups = 50
    values.setdefault("target_rate", min(1.0, backups / min(steps, 10_000)))
    values.setdefault("block", int(np.clip(steps // 400, 1, 16)))
    values.setdefault("atoms", _DEFAULT_ATOMS[values.get("head", "scalar")])
    recipe = Recipe(**values)
    _check_compatible(recipe, space)
    return recipe


def warm_start_recipe(
    earlier: Recipe, settings: Settings, space: ActionSpace, **defaults: Any
) -> Recipe:
    """A recipe that starts from the earlier one's weights, and so has its architecture."""
    given = fixed_by(settings)
    if settings.algorithm != "auto":
        given["algorithm"] = settings.algorithm
    for key in _ARCHITECTURE:
        if given.get(key, getattr(earlier, key)) != getattr(earlier, key):
            raise InputError(
                f"--init keeps the earlier run's networks, where {key} is {getattr(earlier, key)}, "
                f"not {given[key]}. Remove that setting, or train without --init."
            )
    kept = earlier.model_dump(exclude={"steps", "target_rate", "block", "noisy", "members"})
    return make_recipe(settings, space, **kept | defaults)


def offline_recipes(
    settings: Settings, sample: Episodes, rows: int, *, on_gpu: bool = False
) -> list[Recipe]:
    """The recipes to try on `rows` training rows. Without evidence, the first is preferred."""
    if settings.network.noisy:
        raise InputError("network.noisy explores an environment, so it needs `train --online`.")
    if settings.algorithm == "ppo":
        raise InputError(
            "algorithm=ppo learns from its own steps, so it needs `train --online`. Train on the "
            "logs without that setting, and give the run to PPO as --init."
        )
    space, tabular = sample.schema.action_space, states_recur(sample)
    algorithm = choose_algorithm(settings, space)
    history = sample.schema.history
    is_stacked = history is not None and history.encoder == "stack" and space.finite and not tabular
    recipes = {}
    variants = _variants(settings, sample, algorithm, tabular, rows)
    for variant in variants:
        variant = {"algorithm": algorithm, "n_step": 1} | variant
        sized = size_defaults(settings, Recipe(**variant), rows, tabular)
        if is_stacked and not _is_specialized(variant):  # its many inputs overfit sooner
            two_epochs = 2 * rows // settings.training.batch_size
            sized["steps"] = max(2000, sized["steps"] // 2, two_epochs)
        elif _is_specialized(variants[0]) and not _is_specialized(variant):
            # Q-learning wins here only by a gain that a short run shows too.
            sized["steps"] = max(2000, sized["steps"] // 4)
        if rows >= 1_000_000 and not (tabular or _is_specialized(variant)):
            sized["hidden"] = [256, 256] if on_gpu and rows >= 10_000_000 else [128, 128]
        recipe = make_recipe(settings, space, **sized | variant)
        recipes[recipe.name] = recipe
    return list(recipes.values())


def _is_specialized(variant: dict[str, Any]) -> bool:
    return variant.get("algorithm") == "factored" or "products" in variant


def _variants(
    settings: Settings, sample: Episodes, algorithm: str, tabular: bool, rows: int
) -> list[dict[str, Any]]:
    """How the recipes differ, the preferred one first."""
    factored = {"algorithm": "factored", "learning_rate": 3e-3}
    if algorithm in OFFLINE_ONLY:  # neither needs a safeguard
        return [factored] if algorithm == "factored" else [{}]
    sequential = bool((sample.next_state >= 0).any())
    variants: list[dict[str, Any]]
    if sample.schema.action_space.finite:
        if not sequential:
            variants = [{"n_step": 1}]
        elif tabular:
            variants = [{"n_step": 1}, {"n_step": MULTI_STEP}]
        else:
            variants = [{"n_step": MULTI_STEP}, {"n_step": 1}]
        if _allows_factored(settings, sample) and not _has_few_long_episodes(sample, rows):
            if _explores_unevenly(sample, sequential):
                return [factored, *variants]
            if sample.schema.history and not tabular:
                # It best tells the few useful inputs from the noise in the rewards. With one reward
                # for all steps, the task is control, where one step of improvement is too little.
                variants.insert(0 if np.ptp(sample.reward) > 0 else len(variants), factored)
        conservative = variants[0] | {"safeguard": "bcq"}
        is_ranking = sample.schema.action_kind == "parametric" and not (sequential or tabular)
        if is_ranking and not asks_for_dqn(settings):
            variants.insert(0, {"products": _PRODUCTS, "learning_rate": 3e-3})
    else:
        safeguard = "cql" if algorithm == "sac" else "bc"
        variants = [{"safeguard": safeguard, "cql_weight": 0.02, "bc_weight": 0.02}]
        conservative = {"safeguard": safeguard, "cql_weight": 1.0, "bc_weight": 1.0}
    narrow = behavior_policy_is_narrow(sample)
    if narrow is None:
        return [*variants, conservative]
    return [conservative, *variants] if narrow else variants


def _allows_factored(settings: Settings, sample: Episodes) -> bool:
    """Whether the settings leave the learner open, and the logs record some exploration."""
    if asks_for_dqn(settings) or len(sample.schema.actions) > _MAX_FACTORED_ACTIONS:
        return False
    return bool(np.isfinite(sample.propensity).mean() >= 0.5 and (sample.propensity < 1).any())


def _has_few_long_episodes(sample: Episodes, rows: int) -> bool:
    """Then one step of policy improvement is not safe.

    Its value model has few outcomes to learn from, and departures that each gain a little add up,
    over so many steps, to states that the logs never reach.
    """
    length = sample.rows / len(sample)
    return length > 100 and rows / length < 1000


def _explores_unevenly(sample: Episodes, sequential: bool) -> bool:
    """Whether the exploration is scarce or, in one-step logs, not uniform."""
    if sequential:
        return bool(behavior_policy_is_narrow(sample))
    assert sample.choices is not None
    candidates = np.diff(sample.choices.offsets)[: sample.rows]
    return not np.allclose((sample.propensity * candidates)[sample.propensity < 1], 1, atol=0.05)


def asks_for_dqn(settings: Settings) -> bool:
    """Whether the settings name another algorithm than the factored one, or a switch of DQN."""
    if settings.algorithm != "auto":
        return settings.algorithm != "factored"
    return not fixed_by(settings).keys().isdisjoint(DQN_SWITCHES)


def size_defaults(settings: Settings, recipe: Recipe, rows: int, tabular: bool) -> dict[str, Any]:
    """The steps and the weight decay that suit this algorithm and n-step window on so many rows."""
    epoch = rows / settings.training.batch_size
    if recipe.algorithm == "factored":  # its regressions do the rest, and read every row
        steps, overfitting_rows = max(np.clip(8 * epoch, 1000, 2500), epoch), 150_000
    elif recipe.products:
        steps, overfitting_rows = max(np.clip(15 * epoch, 1000, 4000), 2 * epoch), 20_000
    else:
        steps, overfitting_rows = max(np.clip(40 * epoch, 2000, 10_000), 2 * epoch), 20_000
        is_finite = recipe.algorithm not in _BY_SPACE["continuous"].algorithms
        # A multi-step policy leaves the logged states, where a smoother network errs less.
        if is_finite and (settings.training.n_step or recipe.n_step) > 1:
            overfitting_rows = 80_000
    weight_decay = 0.05 if tabular else float(np.clip(overfitting_rows / rows, 0.05, 3.0))
    sized = {"steps": int(steps), "weight_decay": weight_decay}
    if (recipe.algorithm == "factored" or recipe.products) and not tabular:
        sized["group_lasso"] = rows**-0.5  # as large as the noise in a gradient
    return sized


def states_recur(sample: Episodes) -> bool:
    """Whether the logs visit the same states again and again, so that nothing is extrapolated."""
    states = sample.observations()
    if states.shape[1] == 0:
        return True
    as_bytes = np.ascontiguousarray(states).view(f"V{states[0].nbytes}")
    return len(np.unique(as_bytes)) < len(as_bytes) / 10


def behavior_policy_is_narrow(sample: Episodes) -> bool | None:
    """Whether it kept to few of the possible actions; None if the propensities do not say."""
    space, known = sample.schema.action_space, np.isfinite(sample.propensity)
    weights = sample.row_weight
    if isinstance(space, Continuous):
        densities = sample.propensity[known]
        if (densities == 1).all():  # none, or placeholders
            return None
        if weights is None:
            median = np.median(densities)
        else:
            median = np.quantile(densities, 0.5, weights=weights[known], method="inverted_cdf")
        times_uniform_density = median * np.prod(space.high - space.low)
        return bool(times_uniform_density > 2)
    assert sample.choices is not None
    candidates = np.diff(sample.choices.offsets)[: sample.rows]
    known &= candidates > 1
    if not known.any():
        return None
    uniform = 1 / candidates[known]
    # 0 for a uniform behavior policy, and 1 for a deterministic one.
    determinism = (sample.propensity[known] - uniform) / (1 - uniform)
    return bool(np.average(determinism, weights=None if weights is None else weights[known]) > 0.5)


def fixed_by(settings: Settings) -> dict[str, Any]:
    """The fields of a recipe that the settings fix."""
    given = settings.network.model_dump(exclude_none=True)
    given |= settings.training.model_dump(exclude_none=True)
    return {key: value for key, value in given.items() if key in Recipe.model_fields}


def _check_compatible(recipe: Recipe, space: ActionSpace) -> None:
    is_misapplied = {"network.dueling": recipe.dueling and not _BY_SPACE[space.kind].dueling}
    if not space.finite:
        is_misapplied |= {
            "network.head": recipe.head != "scalar",
            "network.noisy": recipe.noisy,
            "training.safeguard=bcq": recipe.safeguard == "bcq",
            "training.target=sarsa": recipe.target == "sarsa",
        }
    for key, misapplied in is_misapplied.items():
        if misapplied:
            raise InputError(
                f"The setting {key} does not apply to {space.kind} actions. Remove it."
            )
    if recipe.algorithm in OFFLINE_ONLY:
        is_set = {
            "network.dueling": recipe.dueling and recipe.algorithm == "factored",
            "network.head": recipe.head != "scalar",
            "training.safeguard": recipe.safeguard != "none",
            "training.target": recipe.target != "max",
            "training.prioritized": recipe.prioritized and recipe.algorithm == "factored",
        }
        if key := next((key for key, misapplied in is_set.items() if misapplied), ""):
            raise InputError(
                f"The setting {key} does not apply to algorithm={recipe.algorithm}. Remove it."
            )
    if recipe.head == "scalar" and recipe.atoms != 1:
        raise InputError("network.atoms needs a distributional network.head: c51, qr or iqn.")
