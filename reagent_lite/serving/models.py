"""A model that turns encoded requests into decisions, and a watcher that swaps in new bundles."""

import asyncio
import math
import os
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np

from reagent_lite.bundle.manifest import GRAPH_FILE, MANIFEST_FILE, find_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.actions import Discrete
from reagent_lite.data.choices import Choices
from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.encoding import EncodedRequest, RequestEncoder
from reagent_lite.serving.schemas import example_request, to_request

Decision = dict[str, Any]
"""With the fields of `schemas.Decision`."""

CANDIDATES_PER_INFERENCE = 8_192  # bounds the memory of one inference
_LOG_DENSITY_LIMIT = 690.0  # a density is logged as neither 0 nor infinity
_POLL_SECONDS = 0.1
_POLLS_PER_RETRY = 100  # a bundle may be refused for a passing cause, such as a full disk


class Model:
    """A bundle with its request encoder and its random draws. It neither logs nor counts."""

    def __init__(self, bundle: Bundle, seed: int | Sequence[int] | None = None) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.version = bundle.manifest.model_version
        self.encoder = RequestEncoder(bundle.manifest.inputs)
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

        ids = _new_ids(len(requests))
        decisions = []
        for row, encoded in enumerate(requests):
            start, stop = offsets[row], offsets[row + 1]
            probabilities = all_probabilities[start:stop]
            # Inverse transform sampling. It never picks an action whose probability is 0.
            cumulative = list(accumulate(probabilities))
            index = bisect_right(cumulative, self._uniform() * cumulative[-1])
            # A discrete action is answered by name, and a parametric one as it was sent.
            actions: Any = encoded.logged_candidates
            if self._all_actions is None:
                actions = encoded.request.possible_actions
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
        densities = [None] * len(requests)
        if distribution.std:
            log_densities = distribution.log_density(actions)
            densities = np.exp(log_densities.clip(-_LOG_DENSITY_LIMIT, _LOG_DENSITY_LIMIT)).tolist()
        names = [feature.name for feature in self.bundle.action_space.features]
        return [
            {
                "decision_id": decision_id,
                "action": dict(zip(names, action, strict=True)),
                "action_probability": density,
                "model_version": self.version,
            }
            for decision_id, action, density in zip(
                _new_ids(len(requests)), actions.tolist(), densities, strict=True
            )
        ]


class ModelWatcher:
    """Holds the model at one path, and replaces it when the files there change."""

    def __init__(self, path: Path, seed: int | None, admit: Callable[[Schema], None]) -> None:
        """`admit` raises `InputError` for a model that must not be served."""
        self._path, self._seed, self._admit = path, seed, admit
        self._loads = 0
        self._first_signature = _file_signature(path)
        self.model = self._load()

    async def watch(self, on_swap: Callable[[Exception | None], None]) -> None:
        """Poll until canceled. `on_swap` gets None for a new model, or why it was refused."""
        tried = previous = self._first_signature
        is_refused = False
        for poll in count():
            await asyncio.sleep(_POLL_SECONDS)
            signature = await asyncio.to_thread(_file_signature, self._path)
            # Files that changed since the last poll may still be being copied.
            is_settled, previous = signature == previous, signature
            is_new = signature != tried
            if not (is_settled and (is_new or (is_refused and poll % _POLLS_PER_RETRY == 0))):
                continue
            tried = signature
            try:
                self.model = await asyncio.to_thread(self._load)
            except Exception as error:  # whatever is wrong with it, the old model goes on serving
                is_refused = True
                if is_new:
                    on_swap(error)
            else:
                is_refused = False
                on_swap(None)

    def _load(self) -> Model:
        seed = None if self._seed is None else [self._seed, self._loads]
        model = Model(Bundle(self._path), seed)
        try:  # a trial decision, which also warms the session up for the first caller
            model.decide([model.encoder.encode(to_request(example_request(model.manifest.inputs)))])
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise InputError(
                f"{self._path} cannot make a decision ({error}). Export the policy again."
            ) from error
        self._admit(model.manifest.inputs)
        self._loads += 1
        return model


def _chunks(requests: Sequence[EncodedRequest]) -> Iterator[Sequence[EncodedRequest]]:
    start = size = 0
    for stop, encoded in enumerate(requests, 1):
        size += len(encoded.candidates) or 1
        if size >= CANDIDATES_PER_INFERENCE or stop == len(requests):
            yield requests[start:stop]
            start, size = stop, 0


def _new_ids(count: int) -> list[str]:
    """From the system, not the seed: ids must differ across restarts, workers and forks."""
    return os.urandom(16 * count).hex(" ", 16).split()


def _file_signature(path: Path) -> object:
    """Changes when the path leads to other files, or when they are written to."""
    try:
        folder = find_bundle(path)
        files = [(folder / name).stat() for name in (MANIFEST_FILE, GRAPH_FILE)]
    except (InputError, OSError):
        return None
    return [(file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns) for file in files]
