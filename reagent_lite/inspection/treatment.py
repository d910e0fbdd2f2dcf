"""Actions of any space as vectors, the treatment whose effects are measured, and their coverage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.kernel_approximation import RBFSampler

from reagent_lite.arrays import Floats, Ints, owners_of
from reagent_lite.data.actions import Continuous, Discrete
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.findings import ActionUse
from reagent_lite.inspection.statistics import Matrix
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.module import Normalizer

_MAX_COLUMNS = 256


@dataclass(frozen=True)
class Treatment:
    taken: Matrix
    """[N, D]: the logged action. One-hot if discrete; otherwise its features, with a few more."""
    usage: list[ActionUse]
    candidates: Any = None
    """[C, D], dense or sparse: the same for every candidate. None for continuous actions."""
    uniform_mean: Matrix | None = None
    """[S, D]: the mean over each state's candidates."""


def make_treatment(episodes: Episodes, normalization: Normalization, seed: int) -> Treatment:
    match episodes.schema.action_space:
        case Continuous():
            assert episodes.action_values is not None
            taken = _embed(episodes.action_values, normalization, seed)
            return Treatment(taken, _usage_of_ranges(episodes))
        case Discrete(names=names):
            assert episodes.choices is not None
            indices = episodes.choices.candidates
            # Beyond the limit, the rarest actions share a column.
            counts = np.bincount(indices[episodes.chosen], minlength=len(names))
            column = np.minimum(np.argsort(np.argsort(-counts)), _MAX_COLUMNS - 1)[indices]
            ones = np.ones(len(indices), np.float32)
            candidates = sparse.csr_array((ones, (np.arange(len(indices)), column)))
            usage = _usage(episodes, names, indices)
        case _:
            assert episodes.choices is not None
            candidates = _embed(episodes.choices.candidates, normalization, seed)
            usage = _usage_of_categories(episodes, normalization)
    uniform_mean = policy_mean(episodes, _uniform_policy(episodes), candidates)
    return Treatment(_dense(candidates[episodes.chosen]), usage, candidates, uniform_mean)


def policy_mean(episodes: Episodes, probabilities: Floats, candidates: Any) -> Matrix:
    """[S, D]: the expected action. `probabilities` may end before the final states."""
    assert episodes.choices is not None
    offsets = episodes.choices.offsets
    entries = owners_of(offsets)[: len(probabilities)], np.arange(len(probabilities))
    policy = sparse.csr_array((probabilities, entries), (len(offsets) - 1, offsets[-1]), np.float32)
    return _dense(policy @ candidates)


def _dense(matrix: Any) -> Matrix:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def _embed(actions: Floats, normalization: Normalization, seed: int) -> Matrix:
    """Normalized features, and random Fourier features by which a linear effect can be curved."""
    features = Normalizer(normalization.action)(torch.from_numpy(actions)).numpy()
    features = features[:, np.argsort(-features.var(axis=0), kind="stable")[:_MAX_COLUMNS]]
    count = min(5 * features.shape[1], 24)
    fourier = RBFSampler(gamma="scale", n_components=count, random_state=seed)
    return np.hstack([features, fourier.fit_transform(features)])


def _uniform_policy(episodes: Episodes) -> Floats:
    assert episodes.choices is not None
    sizes = np.diff(episodes.choices.offsets)
    return (1 / sizes).repeat(sizes)


def _usage(episodes: Episodes, names: Sequence[str], indices: Ints) -> list[ActionUse]:
    """How often each name was taken. `indices` gives each candidate's; len(names) is none."""
    assert episodes.choices is not None
    end = episodes.choices.offsets[episodes.rows]
    taken = np.bincount(indices[episodes.chosen], minlength=len(names) + 1)
    expected = np.bincount(indices[:end], _uniform_policy(episodes)[:end], len(names) + 1)
    rare = (expected > 0) & (taken < np.maximum(30, expected / 10))
    return [
        ActionUse(action=name, taken=taken[i], if_uniform=expected[i], rare=bool(rare[i]))
        for i, name in enumerate(names)
    ]


def _usage_of_categories(episodes: Episodes, normalization: Normalization) -> list[ActionUse]:
    """The usage of each value of the candidates' binary and categorical features."""
    assert episodes.choices is not None
    usage = []
    features = zip(normalization.inputs.action_features, normalization.action, strict=True)
    for column, (feature, transform) in enumerate(features):
        codes: Any = [feature.low, feature.high] if transform.kind == "binary" else transform.values
        if codes and feature.part != "id":
            labels = feature.categories or [f"{code:.16g}" for code in codes]
            labels = labels[: len(codes)]  # only an embedding's commonest values have flags
            indices = pd.Index(codes).get_indexer(episodes.choices.candidates[:, column])
            indices[indices < 0] = len(labels)
            usage += _usage(episodes, [f"{feature.name}={label}" for label in labels], indices)
    return usage


def _usage_of_ranges(episodes: Episodes) -> list[ActionUse]:
    """The usage of each fifth of the range of each feature of a continuous action."""
    assert episodes.action_values is not None
    usage, expected = [], episodes.rows / 5
    for column, feature in enumerate(episodes.schema.action_features):
        values = episodes.action_values[:, column]
        counts, edges = np.histogram(values[np.isfinite(values)], 5)
        for count, low, high in zip(counts.tolist(), edges[:-1], edges[1:], strict=True):
            name = f"{feature.name}: {low:.3g} to {high:.3g}"
            usage.append(ActionUse(action=name, taken=count, if_uniform=expected, rare=False))
    return usage
