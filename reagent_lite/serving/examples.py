"""Requests that suit a model, made from its manifest: for its docs, a trial run and `bench`."""

import random
from collections.abc import Sequence
from typing import Any

from reagent_lite.data.schema import Feature, Schema
from reagent_lite.serving.messages import MAX_NUMBER


def example_request(inputs: Schema, seed: int = 0, candidates: int = 2) -> dict[str, Any]:
    """The body of a `/v1/act`, with values within the ranges of training."""
    rng = random.Random(seed)
    request: dict[str, Any] = {"state_features": _example(inputs.state_features, rng)}
    if inputs.action_kind == "parametric":
        offered = [_example(inputs.action_features, rng) for _ in range(candidates)]
        request["possible_actions"] = offered
    return request


def _example(features: Sequence[Feature], rng: random.Random) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for feature in features:
        if feature.categories is not None:
            values[feature.name] = rng.choice(feature.categories or ["other"])
            continue
        low = max(feature.low or 0.0, -MAX_NUMBER)
        high = low + 1 if feature.high is None else feature.high
        value = float(f"{rng.uniform(low, high):.6g}")
        values[feature.name] = min(max(value, low), high, MAX_NUMBER)
    return values
