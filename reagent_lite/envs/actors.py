"""Actors choose actions for a batch of observations: uniformly, or by a model's probabilities."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of
from reagent_lite.bundle.exploration import Exploration, SquashedNormal, probabilities
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.actions import Continuous, Discrete, Parametric
from reagent_lite.data.choices import Choices
from reagent_lite.data.encode import encode_features
from reagent_lite.data.history import PastStep, encode_windows
from reagent_lite.data.items import ItemTable
from reagent_lite.data.join import item_structs
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.envs.adapter import Adapter, Observation, encode
from reagent_lite.errors import InputError

ActionProbabilities = Callable[[Floats, Choices | None], Floats | SquashedNormal]
"""A policy: from encoded states and candidates to their probabilities, or to a density."""


@dataclass(slots=True)
class Decision:
    """An action, with what a log records of how it was chosen."""

    action: Any
    probability: float | None
    """The propensity. For a continuous action it is a density, or None without noise."""
    index: int | None = None
    """The action's index in `possible_actions`."""
    probabilities: list[float] | None = None
    """The probability of each of `possible_actions`."""


class Actor(Protocol):
    history_steps: int
    """How many earlier steps its observations must hold."""

    def decide(self, observations: Sequence[Observation]) -> list[Decision]:
        """A decision for each observation."""


class RandomActor:
    """Uniform over the possible actions, or over the bounds of a continuous action."""

    history_steps = 0

    def __init__(self, adapter: Adapter, seed: int) -> None:
        self._random = random.Random(seed)
        self._space = space = adapter.action_space
        self._sample = self._sample_candidate
        if isinstance(space, Continuous):
            self._sample = self._sample_continuous
            self._volume = float(np.prod(space.high - space.low))
            if not 0 < self._volume < np.inf:
                raise InputError(
                    f"The actions of {adapter.name} have no finite range, so there is no uniform "
                    "policy. Give its action space bounds, or collect with a bundle as the policy."
                )

    def decide(self, observations: Sequence[Observation]) -> list[Decision]:
        return [self._sample(observation) for observation in observations]

    def _sample_candidate(self, observation: Observation) -> Decision:
        candidates = observation.possible_actions
        assert candidates is not None
        index, probability = self._random.randrange(len(candidates)), 1 / len(candidates)
        return Decision(candidates[index], probability, index, [probability] * len(candidates))

    def _sample_continuous(self, observation: Observation) -> Decision:
        action = {}
        for feature in self._space.features:
            assert feature.low is not None and feature.high is not None
            action[feature.name] = self._random.uniform(feature.low, feature.high)
        return Decision(action, 1 / self._volume)


class ModelActor:
    """Samples from a model's policy. `action_probabilities` may be replaced as the model learns."""

    def __init__(
        self,
        inputs: Schema,
        action_probabilities: ActionProbabilities,
        adapter: Adapter,
        seed: int,
        items: ItemTable | None = None,
    ) -> None:
        self.action_probabilities = action_probabilities
        self.inputs = fitted_inputs(inputs, adapter)
        self.history_steps = inputs.history_steps
        self._adapter, self._items = adapter, items
        self._rng = np.random.default_rng(seed)
        self._number_names = None
        """The state features, if all of them are numbers that are taken as they are."""
        if all(feature.categories is None for feature in self.inputs.state_features):
            self._number_names = [feature.name for feature in self.inputs.state_features]
        features = self.inputs.action_features
        self._sample = self._sample_candidates
        self._encodings: Floats | Ints
        match self.inputs.action_space, adapter.action_space:
            case Continuous(), _:
                self._sample = self._sample_continuous
            case Parametric(), Parametric():
                self._encode_candidates = self._encode_features
            case Parametric(), Discrete() if items:
                self._encode_candidates, self._index_of = self._encode_names, items.row_of
                self._encodings = encode_features(item_structs(items), features)
            case Parametric(), Discrete():
                self._encode_candidates = self._encode_names
                self._index_of = {feature.name: i for i, feature in enumerate(features)}
                self._encodings = _one_hot_actions(features)
            case _:
                self._encode_candidates = self._encode_names
                self._index_of = {name: i for i, name in enumerate(self.inputs.actions)}
                self._encodings = np.arange(len(self.inputs.actions))

    def decide(self, observations: Sequence[Observation]) -> list[Decision]:
        records = [each.state_features for each in observations]
        if self._number_names is None:
            states = encode(records, self.inputs.state_features)
        else:  # for a few rows, building Arrow columns would take as long as the network does
            states = np.array(
                [[*map(each.get, self._number_names)] for each in records], np.float64
            )
        if self.history_steps:
            histories = [self._history(each) for each in observations]
            states = np.hstack([states, encode_windows(histories, self.inputs).slots()])
        return self._sample(states, observations)

    def _history(self, observation: Observation) -> Sequence[PastStep]:
        """Its earlier steps, with their actions in the form that the model takes."""
        if self.inputs.actions or not self._adapter.action_space.names:
            return observation.history
        if items := self._items:
            return [
                step._replace(action=items.features(items.row_of[step.action]))
                for step in observation.history
            ]
        steps = []
        for step in observation.history:  # a parametric model takes named actions as one-hot
            one_hot = self._encodings[self._index_of[step.action]]
            steps.append(step._replace(action=dict(zip(self._index_of, one_hot, strict=True))))
        return steps

    def _sample_candidates(
        self, states: Floats, observations: Sequence[Observation]
    ) -> list[Decision]:
        lists = [observation.possible_actions or [] for observation in observations]
        offsets = np.array([0, *accumulate(map(len, lists))])
        candidates = [candidate for each in lists for candidate in each]
        encoded, known = self._encode_candidates(candidates)
        choices = Choices(offsets, encoded)
        if not (known.all() and all(lists)):
            choices = Choices(offsets_of(known.astype(np.int64))[offsets], encoded)
            if not np.diff(choices.offsets).all():
                raise _mismatch(self._adapter, "in one state, the bundle knows no possible action")
        policy = np.zeros(len(candidates))
        policy[known] = np.asarray(self.action_probabilities(states, choices))
        # The Gumbel-max trick: the largest probability / Exp(1) of a state is a sample from it.
        keys = (policy / self._rng.exponential(size=len(policy))).tolist()
        propensities, decisions = policy.tolist(), []
        for start, end in pairwise(offsets.tolist()):
            best = max(range(start, end), key=keys.__getitem__)
            of_state = propensities[start:end]
            decisions.append(Decision(candidates[best], propensities[best], best - start, of_state))
        return decisions

    def _encode_features(self, candidates: list[Any]) -> tuple[Any, Bools]:
        return encode(candidates, self.inputs.action_features), np.ones(len(candidates), dtype=bool)

    def _encode_names(self, candidates: list[Any]) -> tuple[Any, Bools]:
        """Encode the actions that the model knows, and say which they are. It takes no other."""
        indices = np.array([self._index_of.get(name, -1) for name in candidates], dtype=np.int64)
        known = indices >= 0
        return self._encodings[indices[known]], known

    def _sample_continuous(
        self, states: Floats, observations: Sequence[Observation]
    ) -> list[Decision]:
        policy = self.action_probabilities(states, None)
        assert isinstance(policy, SquashedNormal)
        actions = policy.sample(self._rng)
        densities = [None] * len(actions)
        if np.any(policy.std):
            densities = np.exp(policy.log_density(actions)).tolist()
        names = [feature.name for feature in self.inputs.action_features]
        return [
            Decision(dict(zip(names, action, strict=True)), density)
            for action, density in zip(actions.tolist(), densities, strict=True)
        ]


def bundle_actor(bundle: Bundle, adapter: Adapter, seed: int, *, greedy: bool) -> ModelActor:
    """An actor that explores as the bundle does when it is served, or not at all if `greedy`."""

    def continuous_policy(states: Floats, choices: Choices | None) -> SquashedNormal:
        served = bundle.distribution(states)
        return replace(served, std=0.0) if greedy else served

    def finite_policy(states: Floats, choices: Choices | None) -> Floats:
        assert choices is not None
        q_values, served = bundle.score(states, choices)
        if not greedy:
            return served
        # BCQ's filter may rule out the highest Q-value, so go by the served probabilities,
        # unless they are uniform.
        scores = q_values if bundle.manifest.exploration.epsilon == 1 else served
        return probabilities(scores, choices.offsets, Exploration(epsilon=0))

    policy = finite_policy if bundle.action_space.finite else continuous_policy
    return ModelActor(bundle.manifest.inputs, policy, adapter, seed, bundle.items)


def fitted_inputs(inputs: Schema, adapter: Adapter) -> Schema:
    """A model's inputs under the environment's names for them. Refuses one that does not fit."""
    if any(feature.source for feature in inputs.state_features):
        raise _mismatch(adapter, "the bundle takes times or lists of ids, which it cannot observe")
    state = _match(inputs.state_features, list(adapter.state_types), adapter, "state features")
    for feature in state:
        if feature.categories is None and adapter.state_types[feature.name] == "text":
            raise _mismatch(adapter, f"its feature {feature.name!r} is text, not a number")

    model, env = inputs.action_space, adapter.action_space
    action, names = inputs.action_features, [feature.name for feature in env.features]
    match model, env:
        case Discrete(), Discrete():
            if not set(model.names) <= set(env.names):
                its, ours = _abridged(env.names), _abridged(model.names)
                raise _mismatch(adapter, f"its actions are {its}, and the bundle's are {ours}")
        case Parametric(), Discrete() if model.item_key:
            pass  # it takes the actions that are in its item table
        case Parametric(), Discrete() if len(action) == len(env.names):
            action = _match(action, env.names, adapter, "action features")
        case Parametric(), Parametric():
            # The adapter saw only the first state's candidates, which may lack some features.
            if not any(feature.name in names for feature in action):
                action = _match(action, names, adapter, "action features")
        case Continuous(), Continuous():
            action = _match(action, names, adapter, "action features")
        case _:
            why = f"its actions are {env.kind}, and the bundle's are {model.kind}"
            raise _mismatch(adapter, why)
    return inputs.model_copy(update={"state_features": state, "action_features": action})


def _match(
    features: list[Feature], names: Sequence[str], adapter: Adapter, what: str
) -> list[Feature]:
    """Match a model's features to the environment's `names`: by name, or else by position."""
    own = [feature.name for feature in features]
    if not own or set(own) == set(names):
        return features
    if not all(name.isdecimal() for name in names):
        if set(own) < set(names):
            return features
    elif len(own) == len(names) and (len(own) == 1 or all(name.isdecimal() for name in own)):
        in_numeric_order = sorted(own, key=lambda name: (len(name), name))
        renamed = dict(zip(in_numeric_order, names, strict=True))
        return [feature.model_copy(update={"name": renamed[feature.name]}) for feature in features]
    why = f"its {what} are {_abridged(names)}, and the bundle's are {_abridged(own)}"
    raise _mismatch(adapter, why)


def _one_hot_actions(features: Sequence[Feature]) -> Any:
    """[actions, features]: discrete actions as one-hot candidates, which is how Horizon logs them.

    Sparse logs leave the zeros out, so a feature that was only ever 1 is missing rather than 0.
    """
    off = np.array([np.nan if feature.low == 1 else 0.0 for feature in features])
    return np.where(np.eye(len(features), dtype=bool), 1.0, off)


def _abridged(names: Sequence[str]) -> str:
    if len(names) <= 8:
        return str(list(names))
    return f"{list(names[:8])} and {len(names) - 8} more"


def _mismatch(adapter: Adapter, why: str) -> InputError:
    return InputError(
        f"{adapter.name} does not fit the bundle: {why}. "
        "Give the environment whose logs the policy was trained on."
    )
