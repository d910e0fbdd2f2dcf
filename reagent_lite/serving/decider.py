"""Requests to decisions: check and encode each one, then score many together and draw."""

import math
import os
import random
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.errors import ModelError
from reagent_lite.serving.features import Encoder, Features, Oddity, as_text
from reagent_lite.serving.messages import (
    MAX_CANDIDATES,
    NO_TEXT,
    ActRequest,
    RequestError,
    check_ids,
    shown,
)

Decision = dict[str, Any]

_CANDIDATES_AT_ONCE = 8_192  # bounds the memory of one inference
_LOG_DENSITY_LIMIT = 690.0  # a density is logged as neither 0 nor infinity


@dataclass(slots=True)
class Prepared:
    """A request that passed its checks."""

    request: ActRequest
    state: list[float]
    state_features: Features
    candidates: list[Any]
    """Places in the manifest's actions, or encoded rows; none for a continuous action."""
    possible_actions: list[Any]
    """Like `state_features`, as the model read them."""
    oddities: list[Oddity]


class Decider:
    def __init__(self, bundle: Bundle, seed: int | Sequence[int] | None = None) -> None:
        self.manifest = bundle.manifest
        self._bundle = bundle
        self._inputs = inputs = bundle.manifest.inputs
        self._states = Encoder("state_features", inputs.state_features)
        self._candidates = Encoder("possible_actions", inputs.action_features)
        self._places = {name: place for place, name in enumerate(inputs.actions)}
        self._every_place = list(self._places.values())
        self._every_action = Choices(np.array([0, len(self._places)]), np.arange(len(self._places)))
        self._noise = np.random.default_rng(seed)
        self._uniform = random.Random(int(self._noise.integers(2**63))).random

    def prepare(self, request: ActRequest) -> Prepared:
        """Raises `RequestError` for a request that cannot be served."""
        if request.mdp_id in NO_TEXT or request.unit_id in NO_TEXT:
            check_ids(mdp_id=request.mdp_id, unit_id=request.unit_id)
        oddities: list[Oddity] = []
        try:
            state, features = self._states.encode(_as_map(request.state_features), oddities)
        except RequestError as error:
            raise error.within("state_features") from None
        offered, kind = request.possible_actions, self._inputs.action_kind
        if offered is None:
            if kind == "parametric":
                raise RequestError("possible_actions", "is required: a list of feature maps.")
            candidates, read = self._every_place, self._inputs.actions
        elif kind == "continuous":
            raise RequestError("possible_actions", "must be left out: the action is continuous.")
        elif not 0 < len(offered) <= MAX_CANDIDATES:
            problem = f"must hold from 1 to {MAX_CANDIDATES:,} actions, not {len(offered):,}."
            raise RequestError("possible_actions", problem)
        elif kind == "discrete":
            candidates = self._find_actions(offered)
            read = [self._inputs.actions[place] for place in candidates]
        else:
            candidates, read = self._encode_candidates(offered, oddities)
        return Prepared(request, state, features, candidates, read, oddities)

    def prepare_all(self, requests: Sequence[ActRequest]) -> list[Prepared]:
        prepared: list[Prepared] = []
        try:
            prepared.extend(map(self.prepare, requests))
        except RequestError as error:
            raise error.within(f"requests[{len(prepared)}]") from None
        return prepared

    def decide(self, prepared: Sequence[Prepared]) -> list[Decision]:
        draw = self._draw_values if self._inputs.action_kind == "continuous" else self._draw_choices
        if len(prepared) == 1:
            return draw(prepared)
        return [decision for piece in _pieces(prepared) for decision in draw(piece)]

    def _find_actions(self, offered: list[Any]) -> list[int]:
        places: dict[int, None] = {}
        for index, action in enumerate(offered):
            name = action if type(action) is str else as_text(action)
            place = None if name is None else self._places.get(name)
            if place is None:
                names = ", ".join(map(repr, self._inputs.actions[:10]))
                problem = f"{shown(action)} is not one of the model's actions, such as {names}."
                raise RequestError(f"possible_actions[{index}]", problem)
            if place in places:
                raise RequestError(f"possible_actions[{index}]", f"repeats {shown(action)}.")
            places[place] = None
        return list(places)

    def _encode_candidates(
        self, offered: list[Any], oddities: list[Oddity]
    ) -> tuple[list[Any], list[Any]]:
        rows, maps = [], []
        for index, candidate in enumerate(offered):
            try:
                row, read = self._candidates.encode(_as_map(candidate), oddities)
                if all(map(math.isnan, row)):  # in a log, that would read as no action at all
                    raise RequestError("", "has no value for any feature that the model knows.")
            except RequestError as error:
                raise error.within(f"possible_actions[{index}]") from None
            rows.append(row)
            maps.append(read)
        return rows, maps

    def _draw_choices(self, prepared: Sequence[Prepared]) -> list[Decision]:
        parametric = self._inputs.action_kind == "parametric"
        offsets, states = [0], []
        candidates: list[Any] = []
        for one in prepared:
            states.append(one.state)
            candidates += one.candidates
            offsets.append(len(candidates))
        if len(prepared) == 1 and prepared[0].candidates is self._every_place:
            choices = self._every_action
        else:
            kind = np.float64 if parametric else np.int64
            choices = Choices(np.array(offsets, np.int64), np.array(candidates, kind))
        q_array, chance_array = self._bundle.score(np.array(states, np.float64), choices)
        q_values, all_chances = q_array.tolist(), chance_array.tolist()
        self._check_finite(sum(q_values) + sum(all_chances))
        ids, version = _new_ids(len(prepared)), self.manifest.model_version
        decisions = []
        for row, one in enumerate(prepared):
            start, stop = offsets[row], offsets[row + 1]
            chances = all_chances[start:stop]
            # The draw is below the last sum, and never lands on a step of height 0.
            sums = list(accumulate(chances))
            index = bisect_right(sums, self._uniform() * sums[-1])
            offered: Any = one.request.possible_actions if parametric else one.possible_actions
            decisions.append(
                {
                    "decision_id": ids[row],
                    "action": offered[index],
                    "action_probability": chances[index],
                    "model_version": version,
                    "action_index": index,
                    "probabilities": chances,
                    "q_values": q_values[start:stop],
                }
            )
        return decisions

    def _draw_values(self, prepared: Sequence[Prepared]) -> list[Decision]:
        distribution = self._bundle.distribution(
            np.array([one.state for one in prepared], np.float64)
        )
        self._check_finite(distribution.mean.sum())
        actions = distribution.sample(self._noise)
        densities = [None] * len(prepared)
        if distribution.std:
            logs = distribution.log_density(actions).clip(-_LOG_DENSITY_LIMIT, _LOG_DENSITY_LIMIT)
            densities = np.exp(logs).tolist()
        names = [feature.name for feature in self._inputs.action_features]
        return [
            {
                "decision_id": decision_id,
                "action": dict(zip(names, action, strict=True)),
                "action_probability": density,
                "model_version": self.manifest.model_version,
            }
            for decision_id, action, density in zip(
                _new_ids(len(prepared)), actions.tolist(), densities, strict=True
            )
        ]

    def _check_finite(self, total: float) -> None:
        if not math.isfinite(total):
            raise ModelError(
                f"Model {self.manifest.model_version} gave a score that is not finite, "
                "so no action was chosen."
            )


def _as_map(features: object) -> Features:
    if type(features) is dict:
        return features
    if isinstance(features, Mapping):
        return dict(features)
    raise RequestError("", f"must be a map from name to value, not {shown(features)}.")


def _pieces(prepared: Sequence[Prepared]) -> Iterator[Sequence[Prepared]]:
    start = size = 0
    for stop, one in enumerate(prepared, 1):
        size += len(one.candidates) or 1
        if size >= _CANDIDATES_AT_ONCE or stop == len(prepared):
            yield prepared[start:stop]
            start, size = stop, 0


def _new_ids(count: int) -> list[str]:
    """From the system, not the seed: ids must differ across restarts, workers and forks."""
    return os.urandom(16 * count).hex(" ", 16).split()
