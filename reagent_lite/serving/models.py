"""A model that turns encoded requests into decisions."""

import math
import os
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.bundle.rare import read_keys
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.actions import Discrete
from reagent_lite.data.choices import Choices
from reagent_lite.errors import ModelError
from reagent_lite.serving.encoding import EncodedRequest, RequestEncoder
from reagent_lite.serving.history import HistoryEncoder
from reagent_lite.serving.items import ItemActions

Decision = dict[str, Any]
"""With the fields of `schemas.Decision`."""

CANDIDATES_PER_INFERENCE = 8_192  # bounds the memory of one inference
_LOG_DENSITY_LIMIT = 690.0  # a density is logged as neither 0 nor infinity


class Model:
    """A bundle with its request encoder and its random draws. It neither logs nor counts."""

    def __init__(self, bundle: Bundle, seed: int | Sequence[int] | None = None) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.version = bundle.manifest.model_version
        inputs, rare = bundle.manifest.inputs, read_keys(bundle)
        self.item_actions: ItemActions | None = None
        if bundle.items:
            self.item_actions = ItemActions(bundle.items, inputs.action_features, rare)
            self.encoder = RequestEncoder(
                inputs.state_features, self.item_actions, rare, by_id=True
            )
        else:
            self.encoder = RequestEncoder.for_model(inputs, rare)
        self.history = HistoryEncoder(inputs, self.item_actions) if inputs.history else None
        self._rng = np.random.default_rng(seed)
        self._uniform = random.Random(int(self._rng.integers(2**63))).random
        space = bundle.action_space
        self._sample = self._sample_candidates if space.finite else self._sample_continuous
        self._all_actions = space.all_actions(1) if isinstance(space, Discrete) else None

    def decide(self, requests: Sequence[EncodedRequest]) -> list[Decision]:
        """A decision for each request. Raises `ModelError` if any score is not finite."""
        if len(requests) == 1:
            return self._sample(requests)
        return [decision for chunk in _chunks(requests) for decision in self._sample(chunk)]

    def check_finite(self, sum_of_scores: float) -> None:
        if not math.isfinite(sum_of_scores):
            raise ModelError(
                f"Model {self.version} gave a score that is not finite, so no action was chosen."
            )

    def _sample_candidates(self, requests: Sequence[EncodedRequest]) -> list[Decision]:
        offsets, states = [0], []
        candidates: list[Any] = []
        for encoded in requests:
            states.append(encoded.state)
            candidates += encoded.candidates
            offsets.append(len(candidates))
        if self._all_actions is None:
            choices = Choices(np.array(offsets), np.array(candidates, np.float64))
        elif len(requests) == 1 and requests[0].request.possible_actions is None:
            choices = self._all_actions  # the commonest request needs no new arrays
        else:
            choices = Choices(np.array(offsets), np.array(candidates, np.int64))
        q_array, probability_array = self.bundle.score(np.array(states, np.float64), choices)
        q_values, all_probabilities = q_array.tolist(), probability_array.tolist()
        self.check_finite(sum(q_values) + sum(all_probabilities))

        ids = new_ids(len(requests))
        decisions = []
        for row, encoded in enumerate(requests):
            start, stop = offsets[row], offsets[row + 1]
            probabilities = all_probabilities[start:stop]
            index = draw_index(probabilities, self._uniform())
            # A discrete action is answered by name, and a parametric one as it was sent.
            actions: Any = encoded.logged_candidates
            if self._all_actions is None:
                actions = encoded.request.possible_actions or actions
            decisions.append(
                {
                    "decision_id": ids[row],
                    "action": actions[index],
                    "action_probability": probabilities[index],
                    "model_version": self.version,
                    "action_index": index,
                    "probabilities": probabilities,
                    "q_values": q_values[start:stop],
                }
            )
        return decisions

    def _sample_continuous(self, requests: Sequence[EncodedRequest]) -> list[Decision]:
        states = np.array([encoded.state for encoded in requests], np.float64)
        distribution = self.bundle.distribution(states)
        self.check_finite(distribution.mean.sum())
        actions = distribution.sample(self._rng)
        names = [feature.name for feature in self.bundle.action_space.features]
        return [
            {
                "decision_id": decision_id,
                "action": dict(zip(names, action, strict=True)),
                "action_probability": density,
                "model_version": self.version,
            }
            for decision_id, action, density in zip(
                new_ids(len(requests)),
                actions.tolist(),
                densities(distribution, actions),
                strict=True,
            )
        ]


def draw_index(probabilities: list[float], uniform: float) -> int:
    """Inverse transform sampling. It never picks an action whose probability is 0."""
    cumulative = list(accumulate(probabilities))
    return bisect_right(cumulative, uniform * cumulative[-1])


def densities(distribution: SquashedNormal, actions: Floats) -> list[float | None]:
    """The density to log for each action, or None if the distribution has no noise."""
    if not distribution.std:
        return [None] * len(actions)
    log_densities = distribution.log_density(actions)
    return list(np.exp(log_densities.clip(-_LOG_DENSITY_LIMIT, _LOG_DENSITY_LIMIT)).tolist())


def _chunks(requests: Sequence[EncodedRequest]) -> Iterator[Sequence[EncodedRequest]]:
    start = size = 0
    for stop, encoded in enumerate(requests, 1):
        size += len(encoded.candidates) or 1
        if size >= CANDIDATES_PER_INFERENCE or stop == len(requests):
            yield requests[start:stop]
            start, size = stop, 0


def new_ids(count: int) -> list[str]:
    """From the system, not the seed: ids must differ across restarts, workers and forks."""
    return os.urandom(16 * count).hex(" ", 16).split()
