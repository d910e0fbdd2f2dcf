"""Translating between a Gymnasium environment's observations and actions and those of logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pyarrow as pa
from gymnasium import spaces

from reagent_lite.arrays import Floats
from reagent_lite.data.actions import ActionSpace, Continuous, Discrete, Parametric
from reagent_lite.data.encode import encode_features
from reagent_lite.data.history import PastStep
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError
from reagent_lite.timeline.manifest import FeatureType

Env = gymnasium.Env[Any, Any]
Record = dict[str, Any]
"""Raw features by name, as in a log. None is a missing value."""

_MAX_FEATURES = 10_000
MISSING = -1.0


class Named(spaces.Discrete[np.int64]):
    """A `Discrete` space whose values are logged by name. A name of None is a missing value."""

    def __init__(self, *names: str | None) -> None:
        super().__init__(len(names))
        self.names = names


class Amount(spaces.Box):
    """One number from 0 to `high`, or `MISSING`."""

    def __init__(self, high: float) -> None:
        super().__init__(MISSING, high, shape=(1,), dtype=np.float64)


class Observation(NamedTuple):
    """All that a policy is given for one decision, in the form that logs hold it."""

    state_features: Record
    possible_actions: list[Any] | None
    """The names of discrete actions, or the features of candidates. None if continuous."""
    history: tuple[PastStep, ...] = ()
    """The latest earlier steps, as many as the actor sees."""

    def followed_by(
        self, later: "Observation", action: Any, reward: float, steps: int
    ) -> "Observation":
        """The next observation, with this step at the end of a history of at most `steps`."""
        if not steps:
            return later
        history = (*self.history, PastStep(self.state_features, action, reward))
        return later._replace(history=history[-steps:])


def make_env(env_id: str) -> Env:
    """The environment with this Gymnasium id. `MODULE:ID` imports the module first."""
    try:
        return gymnasium.make(env_id, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise InputError(
            f"Cannot make the environment {env_id!r}: {error} Give a Gymnasium id such as "
            "CartPole-v1 or reagent_lite/Notification-v0, or MODULE:ID for one of your own."
        ) from error


def encode(records: Sequence[Record], features: Sequence[Feature]) -> Floats:
    """Raw features as the [records, features] matrix that a model takes."""
    return encode_features(pa.array(records), features)


class Adapter:
    """Translates for every copy of one environment. It holds no state of an episode.

    Creating it may reset `env`, since only `info` shows whether the actions are parametric.
    """

    def __init__(self, env: Env) -> None:
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.state_types: dict[str, FeatureType] = {}
        """The state features, in the order of the observation."""
        self._flatten = self._add_features(env.observation_space, "")
        self.action_space = self._describe_actions(env)
        """Discrete names are in the environment's order. Continuous features have its bounds."""
        self._gym_actions: Any = env.action_space
        self._lists_names = isinstance(env.action_space, Named)
        self._number_of = {name: number for number, name in enumerate(self.action_space.names)}

    def observe(self, observation: Any, info: Mapping[str, Any]) -> Observation:
        """Translate the observation and `info` that `env.reset` or `env.step` returned."""
        return Observation(self.state_features(observation), self.possible_actions(info))

    def state_features(self, observation: Any) -> Record:
        return dict(zip(self.state_types, self._flatten(observation), strict=True))

    def possible_actions(self, info: Mapping[str, Any]) -> list[Any] | None:
        match self.action_space:
            case Discrete(names=names):
                mask = info.get("action_mask")
                if mask is None and self._lists_names:
                    return list(info.get("possible_actions", names))
                if mask is None:
                    return list(names)
                return [name for name, allowed in zip(names, mask, strict=True) if allowed]
            case Parametric():
                return list(info.get("possible_actions", ()))
            case _:
                return None

    def env_action(self, action: Any, index: int | None = None) -> Any:
        """What `env.step` takes for a logged action. `index` is its index among the candidates."""
        space = self._gym_actions
        match self.action_space:
            case Discrete():
                return int(space.start) + self._number_of[action]
            case Parametric():
                assert index is not None
                return int(space.start) + index
            case _:
                values = [action[feature.name] for feature in self.action_space.features]
                shaped = np.reshape(values, space.shape).astype(space.dtype)
                return shaped.clip(space.low, space.high)

    def _describe_actions(self, env: Env) -> ActionSpace:
        space = env.action_space
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            bounds = enumerate(zip(space.low.flat, space.high.flat, strict=True))
            features = [Feature(name=str(i), low=low, high=high) for i, (low, high) in bounds]
            return Continuous(features=features)
        if not isinstance(space, spaces.Discrete):
            raise InputError(
                f"{self.name} has the action space {space}, and only Discrete or a Box of floats "
                "is supported. Wrap it so that it has one of those."
            )
        _, info = env.reset(seed=0)
        candidates = info.get("possible_actions")
        if (
            isinstance(candidates, list | tuple)
            and candidates
            and isinstance(candidates[0], Mapping)
        ):
            names = dict.fromkeys(name for candidate in candidates for name in candidate)
            return Parametric(features=[Feature(name=name) for name in names])
        if isinstance(space, Named):
            return Discrete([str(name) for name in space.names])
        return Discrete([str(number) for number in range(space.start, space.start + space.n)])

    def _add_features(self, space: spaces.Space[Any], path: str) -> Callable[[Any], list[Any]]:
        """Add a subspace's features to `state_types`. Returns a function that reads them."""
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            readers = [(key, self._add_features(part, _dotted(path, key))) for key, part in parts]
            return lambda whole: [value for key, read in readers for value in read(whole[key])]
        arrays = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary
        size = math.prod(space.shape or ())
        if not isinstance(space, arrays | spaces.Discrete | spaces.Text) or size > _MAX_FEATURES:
            raise InputError(
                f"{self.name} observes a {type(space).__name__} of shape {space.shape}, which "
                f"cannot be logged as features. Wrap it to give up to {_MAX_FEATURES:,} numbers."
            )
        names = [path or "0"] if size == 1 else [_dotted(path, index) for index in range(size)]
        is_text = isinstance(space, Named | spaces.Text)
        self.state_types |= dict.fromkeys(names, "text" if is_text else "number")
        if isinstance(space, Named):
            return lambda code: [space.names[code]]
        if isinstance(space, Amount):
            return lambda box: [None if box[0] == MISSING else float(box[0])]
        if isinstance(space, arrays):
            return lambda array: np.asarray(array).ravel().tolist()
        return lambda value: [value if is_text else int(value)]


def _dotted(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
