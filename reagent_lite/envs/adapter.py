"""The one place where a Gymnasium environment's observations and actions meet those of logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
from gymnasium import spaces

from reagent_lite.arrays import Floats
from reagent_lite.data.actions import ActionKind
from reagent_lite.data.encode import encode_features
from reagent_lite.data.schema import Feature
from reagent_lite.envs.spaces import MISSING, Amount, Named
from reagent_lite.errors import InputError
from reagent_lite.timeline.manifest import FeatureType

Env = gymnasium.Env[Any, Any]
Record = dict[str, Any]
"""Features by name, as in a log. None is a missing value."""

_MOST_FEATURES = 10_000


def make_env(env_id: str) -> Env:
    try:
        return gymnasium.make(env_id, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise InputError(
            f"Cannot make the environment {env_id!r}: {error} Give a Gymnasium id such as "
            "CartPole-v1 or reagent_lite/Notification-v0, or MODULE:ID for one of your own."
        ) from error


def encode(records: Sequence[Record], features: Sequence[Feature]) -> Floats:
    """[records, features], as a model takes them."""
    return encode_features(pa.array(records), features)


class Adapter:
    """Translates for one kind of environment. Making it resets `env`, to see what it offers."""

    def __init__(self, env: Env) -> None:
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.state_types: dict[str, FeatureType] = {}
        """The state features, in the order of the observation."""
        self._read = self._reader(env.observation_space, "")
        self.action_kind: ActionKind
        self.actions: list[str] = []
        """The names of discrete actions, in the environment's order."""
        self.action_features: list[Feature] = []
        """Of a continuous action, with the environment's range; of candidates, as first seen."""
        self._action_space = space = env.action_space
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.action_kind = "continuous"
            ranges = enumerate(zip(space.low.flat, space.high.flat, strict=True))
            self.action_features = [Feature(name=str(i), low=a, high=b) for i, (a, b) in ranges]
        elif not isinstance(space, spaces.Discrete):
            raise InputError(
                f"{self.name} has the action space {space}, and only Discrete or a Box of floats "
                "can be played. Wrap it so that it has one of those."
            )
        elif _lists_candidates(offered := env.reset(seed=0)[1].get("possible_actions")):
            self.action_kind = "parametric"
            names = dict.fromkeys(name for candidate in offered or () for name in candidate)
            self.action_features = [Feature(name=name) for name in names]
        else:
            self.action_kind = "discrete"
            numbers = range(space.start, space.start + space.n)
            self.actions = [*map(str, space.names if isinstance(space, Named) else numbers)]

    def state_features(self, observation: Any) -> Record:
        return dict(zip(self.state_types, self._read(observation), strict=True))

    def possible_actions(self, info: Mapping[str, Any]) -> list[Any] | None:
        """The names or the feature maps on offer; None for a continuous action."""
        if self.action_kind == "continuous":
            return None
        if self.action_kind == "parametric":
            return list(info.get("possible_actions", ()))
        mask = info.get("action_mask")
        if mask is None:
            return self.actions
        return [name for name, allowed in zip(self.actions, mask, strict=True) if allowed]

    def env_action(self, action: Any, index: int | None = None) -> Any:
        """What `env.step` takes for a log's action. A candidate goes by its place in the offer."""
        space = self._action_space
        if isinstance(space, spaces.Box):
            values = np.reshape([action[each.name] for each in self.action_features], space.shape)
            return values.astype(space.dtype).clip(space.low, space.high)
        assert isinstance(space, spaces.Discrete)
        place = self.actions.index(action) if self.action_kind == "discrete" else index
        assert place is not None
        return int(space.start) + place

    def _reader(self, space: spaces.Space[Any], path: str) -> Callable[[Any], list[Any]]:
        """Add the features of this part of the observation, and return what reads their values."""
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            readers = [(key, self._reader(part, _below(path, key))) for key, part in parts]
            return lambda whole: [value for key, read in readers for value in read(whole[key])]
        arrays = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary
        size = math.prod(space.shape or ())
        if not isinstance(space, arrays | spaces.Discrete | spaces.Text) or size > _MOST_FEATURES:
            raise InputError(
                f"{self.name} observes a {type(space).__name__} of shape {space.shape}, which "
                f"cannot be logged as features. Wrap it to give up to {_MOST_FEATURES:,} numbers."
            )
        names = [path or "0"] if size == 1 else [_below(path, place) for place in range(size)]
        is_text = isinstance(space, Named | spaces.Text)
        self.state_types |= dict.fromkeys(names, "text" if is_text else "number")
        if isinstance(space, Named):
            return lambda code: [space.names[code]]
        if isinstance(space, Amount):
            return lambda box: [None if box[0] == MISSING else float(box[0])]
        if isinstance(space, arrays):
            return lambda array: np.asarray(array).ravel().tolist()
        return lambda value: [value if is_text else int(value)]


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _lists_candidates(offered: Any) -> bool:
    return isinstance(offered, list | tuple) and bool(offered) and isinstance(offered[0], Mapping)
