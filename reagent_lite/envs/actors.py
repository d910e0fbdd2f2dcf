"""What chooses the actions in an environment: chance, or a model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from reagent_lite.arrays import Floats, offsets_of
from reagent_lite.bundle.exploration import Exploration, SquashedNormal, probabilities
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.envs.adapter import Adapter, Record, encode
from reagent_lite.errors import InputError


@dataclass(slots=True)
class Decision:
    action: Any
    """As it is logged."""
    probability: float | None
    """A density for a continuous action; None if that is deterministic."""
    index: int | None = None
    """Its place in the offer."""
    probabilities: list[float] | None = None


class Actor(Protocol):
    def decide(self, states: list[Record], offers: list[Any]) -> list[Decision]:
        """A decision for each state, among what `Adapter.possible_actions` gave for it."""


class RandomActor:
    """Uniform over what is possible."""

    def __init__(self, adapter: Adapter, seed: int) -> None:
        self._random = random.Random(seed)
        self._ranges: dict[str, Any] = {}
        if adapter.action_kind == "continuous":
            self._ranges = {each.name: (each.low, each.high) for each in adapter.action_features}
        volume = float(np.prod([high - low for low, high in self._ranges.values()]))
        if not 0 < volume < np.inf:
            raise InputError(
                f"The actions of {adapter.name} have no finite range, so there is no uniform "
                "policy. Give its action space bounds, or collect with a bundle as the policy."
            )
        self._density = 1 / volume

    def decide(self, states: list[Record], offers: list[Any]) -> list[Decision]:
        return [self._one(offer) for offer in offers]

    def _one(self, offer: list[Any] | None) -> Decision:
        if offer is None:
            action = {name: self._random.uniform(*ends) for name, ends in self._ranges.items()}
            return Decision(action, self._density)
        index, chance = self._random.randrange(len(offer)), 1 / len(offer)
        return Decision(offer[index], chance, index, [chance] * len(offer))


ActionProbabilities = Callable[[Floats, Choices | None], Floats | SquashedNormal]
"""From encoded states and their choices: each candidate's chance, or a continuous distribution."""


class ModelActor:
    """Draws actions from what a model with these inputs would serve."""

    def __init__(
        self, inputs: Schema, action_probabilities: ActionProbabilities, adapter: Adapter, seed: int
    ) -> None:
        self.action_probabilities, self._adapter = action_probabilities, adapter
        self._rng = np.random.default_rng(seed)
        self.inputs = inputs = fitted_inputs(inputs, adapter)
        # Horizon describes the discrete actions of a parametric policy by one flag each. A flag
        # that was never logged as 0 was left out when it was off.
        flags = inputs.action_features if adapter.action_kind == "discrete" else []
        off = np.array([np.nan if feature.low == 1 else 0.0 for feature in flags])
        self._one_hot = np.where(np.eye(len(flags), dtype=bool), 1.0, off)
        names = [feature.name for feature in flags] or inputs.actions
        self._codes = {name: code for code, name in enumerate(names)}

    def decide(self, states: list[Record], offers: list[Any]) -> list[Decision]:
        encoded = encode(states, self.inputs.state_features)
        if self.inputs.action_kind == "continuous":
            served = self.action_probabilities(encoded, None)
            assert isinstance(served, SquashedNormal)
            return self._continuous(served)
        offsets = offsets_of(np.array([len(offer) for offer in offers]))
        offered = [candidate for offer in offers for candidate in offer]
        if self._adapter.action_kind == "parametric":
            candidates = encode(offered, self.inputs.action_features)
            known = np.ones(len(offered), dtype=bool)
        else:
            # An action that the policy never saw in its logs is one that it never takes.
            codes = np.array([self._codes.get(name, -1) for name in offered])
            known = codes >= 0
            candidates = self._one_hot[codes[known]] if len(self._one_hot) else codes[known]
        choices = Choices(np.append(0, known.cumsum())[offsets], candidates)
        if not np.diff(choices.offsets).all():
            raise _misfit(self._adapter, "a state offers no action that the bundle knows")
        chances = np.zeros(len(offered))
        chances[known] = np.asarray(self.action_probabilities(encoded, choices))
        # The winner of a race of exponential clocks is a draw from each state's distribution.
        speeds = (chances / self._rng.exponential(size=len(chances))).tolist()
        listed, decisions = chances.tolist(), []
        for offer, start, end in zip(offers, offsets.tolist(), offsets[1:].tolist(), strict=False):
            race = speeds[start:end]
            index = race.index(max(race))
            decisions.append(
                Decision(offer[index], listed[start + index], index, listed[start:end])
            )
        return decisions

    def _continuous(self, served: SquashedNormal) -> list[Decision]:
        actions = served.sample(self._rng)
        densities = [None] * len(actions)
        if served.std:
            densities = np.exp(served.log_density(actions)).tolist()
        names = [feature.name for feature in self.inputs.action_features]
        return [
            Decision(dict(zip(names, action, strict=True)), density)
            for action, density in zip(actions.tolist(), densities, strict=True)
        ]


class BundleActor(ModelActor):
    """A bundle, with the exploration that it is served with unless `greedy`."""

    def __init__(self, bundle: Bundle, adapter: Adapter, seed: int, *, greedy: bool) -> None:
        def action_probabilities(
            states: Floats, choices: Choices | None
        ) -> Floats | SquashedNormal:
            if choices is None:
                distribution = bundle.distribution(states)
                return replace(distribution, std=0.0) if greedy else distribution
            q_values, served = bundle.score(states, choices)
            if not greedy:
                return served
            # The likeliest actions, since a filter may rule out the highest Q.
            scores = q_values if bundle.manifest.exploration.epsilon == 1 else served
            return probabilities(scores, choices.offsets, Exploration(epsilon=0))

        super().__init__(bundle.manifest.inputs, action_probabilities, adapter, seed)


def fitted_inputs(inputs: Schema, adapter: Adapter) -> Schema:
    """A model's inputs under the environment's names for them, if the two fit each other."""
    state = _renamed(inputs.state_features, list(adapter.state_types), adapter, "state features")
    for feature in state:
        if feature.categories is None and adapter.state_types[feature.name] == "text":
            raise _misfit(adapter, f"its feature {feature.name!r} is text, not a number")
    kinds = inputs.action_kind, adapter.action_kind
    names = [feature.name for feature in adapter.action_features]
    if kinds == ("parametric", "discrete") and len(inputs.action_features) == len(adapter.actions):
        names = adapter.actions
    elif kinds[0] != kinds[1]:
        raise _misfit(adapter, f"its actions are {kinds[1]}, and the bundle's are {kinds[0]}")
    if not set(inputs.actions) <= set(adapter.actions):
        mine, its = _some(inputs.actions), _some(adapter.actions)
        raise _misfit(adapter, f"its actions are {its}, and the bundle's are {mine}")
    action = inputs.action_features
    if adapter.action_kind != "parametric" or not {each.name for each in action} & set(names):
        action = _renamed(action, names, adapter, "action features")
    if kinds[0] == "continuous" and len(action) != len(names):
        raise _misfit(adapter, f"an action has {len(names)} numbers, the bundle's {len(action)}")
    return inputs.model_copy(update={"state_features": state, "action_features": action})


def _renamed(
    features: list[Feature], names: list[str], adapter: Adapter, what: str
) -> list[Feature]:
    """Features that bear these names. Mere numbers, and a lone feature, are matched by position."""
    own = [feature.name for feature in features]
    positional = all(name.isdecimal() for name in names)
    if set(own) == set(names) or (set(own) < set(names) and not positional):
        return features
    numbered = all(name.isdecimal() for name in own)
    if len(own) == len(names) and positional and (numbered or len(own) == 1):
        place = dict(zip(sorted(own, key=lambda name: (len(name), name)), names, strict=True))
        return [feature.model_copy(update={"name": place[feature.name]}) for feature in features]
    raise _misfit(adapter, f"its {what} are {_some(names)}, and the bundle's are {_some(own)}")


def _some(names: Sequence[str]) -> str:
    return str(list(names)) if len(names) <= 8 else f"{list(names[:8])} and {len(names) - 8} more"


def _misfit(adapter: Adapter, why: str) -> InputError:
    return InputError(
        f"{adapter.name} does not fit the bundle: {why}. "
        "Give the environment whose logs the policy was trained on."
    )
