"""The caller's own action: reading it from a request, exploring around it, and its propensity."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.data.actions import ActionSpace, Continuous, Discrete, Parametric
from reagent_lite.data.items import ItemTable
from reagent_lite.data.schema import Feature
from reagent_lite.data.values import is_list
from reagent_lite.serving.deployment import CALLER
from reagent_lite.serving.encoding import (
    DefaultAction,
    DiscreteActions,
    EncodedRequest,
    FeatureMapEncoder,
    Features,
)
from reagent_lite.serving.items import ItemActions
from reagent_lite.serving.models import Decision, densities, draw_index, new_ids
from reagent_lite.serving.schemas import MAX_NAME, ActRequest, RequestError, describe

_ROUNDING = 0.02  # so that three probabilities of 0.33 add up to 1
_EDGE = 0.99  # nearer the end of its range, tanh would leave a default action almost no noise


class SharedActions:
    """The actions of a service, on which all its arms agree. Methods raise `RequestError`."""

    def __init__(
        self, space: ActionSpace | None, *, any_name: bool = False, items: ItemTable | None = None
    ) -> None:
        """
        Args:
            space: None if only requests can tell, as when no arm has a bundle.
            any_name: Whether a request may hold discrete actions that the space does not name.
            items: A bundle's item table, if the space has one.
        """
        self.item_actions = None
        if space is not None and items is not None:
            self.item_actions = ItemActions(items, space.features, any_id=True)
        self.space = space
        self.discrete = DiscreteActions(list(space.names) if space else [], any_name=any_name)
        self._any_features = FeatureMapEncoder("default_action", [])

    def space_of(self, request: ActRequest) -> ActionSpace:
        """The service's action space, or else the one that the request's default action shows."""
        if self.space is not None:
            return self.space
        if not _has_parts(request.default_action):
            return Discrete()
        if request.possible_actions is not None:
            return Parametric()
        names = sorted(self._flatten(request.default_action))
        return Continuous(features=[Feature(name=n, low=-math.inf, high=math.inf) for n in names])

    def read_default(self, request: ActRequest, candidates: list[Any]) -> DefaultAction:
        """The request's default action. `candidates` are its possible actions, as logged."""
        match self.space_of(request):
            case Continuous(features=features):
                if request.default_action_probabilities is not None:
                    problem = "must be left out: the action is continuous."
                    raise RequestError("default_action_probabilities", problem)
                action = self._continuous(request.default_action, features)
                # An action that is certain has no density, and 1 would be read as one.
                return DefaultAction(action, None, request.default_action_probability, None)
            case Parametric():
                index = self._find_candidate(request, candidates)
                return _with_probabilities(request, candidates[index], index, len(candidates))
            case _:
                name = self.discrete.name_of(request.default_action, "default_action")
                if name in candidates:
                    index = candidates.index(name)
                    return _with_probabilities(request, name, index, len(candidates))
                if request.possible_actions is not None:
                    problem = f"{describe(name)} is not one of the request's possible_actions."
                    raise RequestError("default_action", problem)
                return _with_probabilities(request, name, None, 0)

    def _find_candidate(self, request: ActRequest, candidates: list[Any]) -> int:
        if self.item_actions:
            try:
                return candidates.index(self.item_actions.id_of(request.default_action))
            except (RequestError, ValueError):
                problem = "must be one of the request's possible_actions."
                raise RequestError("default_action", problem) from None
        sent = request.possible_actions or []
        if _has_parts(request.default_action):
            try:
                return sent.index(request.default_action)
            except ValueError:  # it may be nested differently, or hold NaN or an array
                wanted = self._flatten(request.default_action)
                for index, candidate in enumerate(sent):
                    if len(candidates[index]) == len(wanted) and self._flatten(candidate) == wanted:
                        return index
        problem = "must be one of the request's possible_actions, with the same features."
        raise RequestError("default_action", problem)

    def _continuous(self, raw: object, features: Sequence[Feature]) -> Features:
        names = [feature.name for feature in features]
        if _has_parts(raw):
            values = self._flatten(raw)
        else:
            values = dict.fromkeys(names[:1], raw)  # an action of one part may be a bare number
            values = self._flatten(values)
        if values.keys() != set(names):
            problem = f"must be a map with exactly the keys {', '.join(map(repr, names[:10]))}."
            raise RequestError("default_action", problem)
        if not names or not all(0 < len(n) <= MAX_NAME and n.isprintable() for n in names):
            problem = f"must have keys of 1 to {MAX_NAME} printable characters."
            raise RequestError("default_action", problem)
        for name, value in values.items():
            if type(value) not in (int, float):
                problem = (
                    f"must be a number, not {describe(value)}. "
                    "If the action is a candidate, send possible_actions too."
                )
                raise RequestError(f"default_action.{name}", problem)
        return {name: float(values[name]) for name in names}

    def _flatten(self, raw: object) -> Features:
        try:
            return self._any_features.encode(raw, [])[1]
        except RequestError as error:
            raise error.within("default_action") from None


class CallerPolicy:
    """Answers with a request's default action, or explores around it."""

    def __init__(
        self,
        space: ActionSpace | None = None,
        *,
        epsilon: float = 0,
        noise: float = 0,
        seed: Sequence[int] | None = None,
    ) -> None:
        """`noise` needs a continuous `space`, whose ranges it keeps to."""
        self._space, self._epsilon, self._noise = space, epsilon, noise
        self._rng = np.random.default_rng(seed)
        self._uniform = random.Random(int(self._rng.integers(2**63))).random

    def check(self, default: DefaultAction) -> None:
        """Raises `RequestError` if this policy cannot explore around the action."""
        if self._epsilon and default.index is None:
            problem = (
                "is required, since the caller's arm explores among them with epsilon. "
                "Or list every action under `actions` in the deployment."
            )
            if not isinstance(default.action, str):
                problem = (
                    "is required, since the caller's arm explores among them with epsilon. For a "
                    "continuous action, give the deployment noise and action_ranges instead."
                )
            raise RequestError("possible_actions", problem)
        if self._noise:
            assert isinstance(self._space, Continuous) and isinstance(default.action, dict)
            for part in self._space.features:
                assert part.low is not None and part.high is not None
                if not part.low <= default.action[part.name] <= part.high:
                    problem = f"must be from {part.low:g} to {part.high:g}, as action_ranges says."
                    raise RequestError(f"default_action.{part.name}", problem)

    def decide(self, encoded: EncodedRequest) -> Decision:
        default = encoded.default
        assert default is not None
        if self._noise:
            default = self._add_noise(default)
        decision: Decision = {
            "decision_id": new_ids(1)[0],
            "action": default.action,
            "action_probability": default.probability,
            "model_version": CALLER,
        }
        if default.index is None:
            return decision
        index, probabilities = default.index, default.probabilities
        if self._epsilon:
            index, probabilities = self._explore(default, len(encoded.logged_candidates))
        # A discrete action is answered by name, and a parametric one as it was sent.
        actions: Any = encoded.logged_candidates
        if not isinstance(default.action, str) or encoded.new_items is not None:
            actions = encoded.request.possible_actions or actions
        decision |= {"action": actions[index], "action_index": index}
        if probabilities is not None:
            decision |= {"action_probability": probabilities[index], "probabilities": probabilities}
        return decision

    def _explore(self, default: DefaultAction, count: int) -> tuple[int, list[float]]:
        """The index of the chosen action, and the propensity of each.

        An action's propensity is (1 - epsilon) times the caller's probability of it, plus
        epsilon / count. A random caller that states only its default action's probability leaves
        that unknown for the others. Then every row gets the probability given the default action.
        Importance weights are unbiased under either rule, but not if the rule depends on which
        action was chosen.
        """
        assert default.index is not None
        given_default = [self._epsilon / count] * count
        given_default[default.index] += 1 - self._epsilon
        index = draw_index(given_default, self._uniform())
        if default.probabilities is None:
            return index, given_default
        return index, [
            (1 - self._epsilon) * probability + self._epsilon / count
            for probability in default.probabilities
        ]

    def _add_noise(self, default: DefaultAction) -> DefaultAction:
        """The noisy action, with its density given the default action."""
        space = self._space
        assert isinstance(space, Continuous) and isinstance(default.action, dict)
        low, high = space.low, space.high
        values = np.array([list(default.action.values())])
        unit = 2 * (values - low) / np.where(high > low, high - low, 1) - 1
        distribution = SquashedNormal(np.arctanh(unit.clip(-_EDGE, _EDGE)), self._noise, low, high)
        drawn = distribution.sample(self._rng)
        action = dict(zip(default.action, drawn[0].tolist(), strict=True))
        return replace(default, action=action, probability=densities(distribution, drawn)[0])


def _has_parts(action: object) -> bool:
    return isinstance(action, Mapping) or is_list(action)


def _with_probabilities(
    request: ActRequest, action: str | Features, index: int | None, count: int
) -> DefaultAction:
    """One of `count` candidates, with the caller's whole distribution if that can be known."""
    stated = request.default_action_probability
    probability = 1.0 if stated is None else stated
    if probability > 1:
        raise RequestError("default_action_probability", f"must be at most 1, not {probability:g}.")
    listed = request.default_action_probabilities
    if listed is not None:
        total = sum(listed)
        if index is None or len(listed) != count or abs(total - 1) > _ROUNDING:
            problem = "must give each of possible_actions a probability, and add up to 1."
            raise RequestError("default_action_probabilities", problem)
        if not listed[index] or abs(listed[index] - (stated or listed[index])) > _ROUNDING:
            problem = f"gives default_action {listed[index]:g}, which is not its probability."
            raise RequestError("default_action_probabilities", problem)
        return DefaultAction(action, index, listed[index] / total, [p / total for p in listed])
    if count == 1:
        probability = 1.0
    if index is None or (probability < 1 and count > 2):
        return DefaultAction(action, index, probability, None)
    probabilities = [1 - probability] * count
    probabilities[index] = probability
    return DefaultAction(action, index, probability, probabilities)
