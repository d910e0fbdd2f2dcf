"""Actions of any kind as vectors, and what the logger was expected to do in each state.

An action's effect is only ever measured on its surprise, the vector less its expectation. The
state cannot predict the surprise, so a logger that follows the state does not look like an effect.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from reagent_lite.arrays import Floats, owners_of
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.statistics import Matrix
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.module import Normalizer

_MOST_COLUMNS = 256


class Usage(NamedTuple):
    """How often an action, or a kind of action, was taken."""

    action: str
    taken: int
    if_uniform: float


@dataclass(frozen=True)
class Actions:
    taken: Matrix
    """[N, D]: flags for discrete actions; else their features, and hinges that bend them."""
    offered: Matrix | None
    """[S, D]: the mean over each state's candidates. None for continuous actions."""
    usage: list[Usage]
    candidates: Any = None
    """[C, D], dense or sparse."""


@dataclass(frozen=True)
class Logger:
    """Under `weight`, the mean of `Actions.taken` in each row's state is `expected`."""

    expected: Matrix
    weight: Matrix
    """[N, 1]"""
    exploration: float
    """How much of the action is left to chance: 1 if it is uniform, 0 if the state decides it."""
    estimated: bool


def describe_actions(
    episodes: Episodes, normalization: Normalization, rng: np.random.Generator
) -> Actions:
    if episodes.choices is None:
        assert episodes.action_values is not None
        features = Normalizer(normalization.action)(torch.from_numpy(episodes.action_values))
        return Actions(_with_hinges(features.numpy(), rng), None, _ranges_used(episodes))
    if episodes.schema.action_kind == "discrete":
        codes, names = episodes.choices.candidates, episodes.schema.actions
        # Beyond the limit, the rarest actions share a column.
        counts = np.bincount(codes[episodes.chosen], minlength=len(names))
        column = np.minimum(np.argsort(np.argsort(-counts)), _MOST_COLUMNS - 1)[codes]
        places = np.arange(len(codes))
        candidates = sparse.csr_array((np.ones(len(codes), np.float32), (places, column)))
        taken = candidates[episodes.chosen].toarray()
        flags = sparse.csr_array((np.ones(len(codes)), (places, codes)), (len(codes), len(names)))
    else:
        normalizer = Normalizer(normalization.action)
        features = normalizer(torch.from_numpy(episodes.choices.candidates)).numpy()
        names, flags = _kinds_of_candidate(episodes, normalization)
        varied = np.argsort(-features.var(axis=0), kind="stable")[:_MOST_COLUMNS]
        candidates = _with_hinges(features[:, varied], rng)
        taken = candidates[episodes.chosen]
    sizes = np.diff(episodes.choices.offsets)
    uniform = (1 / sizes).repeat(sizes)
    in_rows = episodes.choices.offsets[episodes.rows]
    counts, fair = flags[episodes.chosen].sum(axis=0), uniform[:in_rows] @ flags[:in_rows]
    usage = [Usage(*each) for each in zip(names, map(int, counts), fair.tolist(), strict=True)]
    return Actions(taken, _mean_over_offers(episodes, uniform, candidates), usage, candidates)


def logged_logger(
    episodes: Episodes, actions: Actions, distribution: Floats | None
) -> Logger | None:
    """The logger as its propensities describe it, if they are there and could be true.

    `distribution` is its chance of each candidate of each row, where the logs have that.
    """
    chance = episodes.propensity
    if episodes.choices is None or actions.offered is None or np.isnan(chance).any():
        return None
    sizes = np.diff(episodes.choices.offsets)[: episodes.rows]
    weight = 1 / (sizes * chance)
    free = chance < 1
    if free.sum() < max(0.02 * np.count_nonzero(sizes > 1), 2):
        return None  # a column of ones, which says nothing of what else might have happened
    exploration = float((1 - chance).sum() / (1 - 1 / sizes).sum())
    if distribution is None and sizes.max() <= 2:
        distribution = (1 - chance).repeat(sizes)
        distribution[episodes.chosen] = chance
    # True inverse propensities add up to the number of actions that had any chance.
    possible = sizes
    if distribution is not None:
        possible = np.add.reduceat(distribution > 0, episodes.choices.offsets[: episodes.rows])
    ratio = (1 / (possible * chance))[free]
    if abs(ratio.mean() - 1) > 0.03 + 4 * ratio.std() / np.sqrt(len(ratio)):
        return None
    if distribution is not None:
        expected = _mean_over_offers(episodes, distribution, actions.candidates)[: episodes.rows]
        return Logger(expected, np.ones((episodes.rows, 1), np.float32), exploration, False)
    # Only the chance of the action taken is known. Weighting by it makes the logger uniform,
    # which is worth its noise while a fifth of the rows still count.
    if weight.mean() ** 2 < 0.2 * np.square(weight).mean() or abs(weight.mean() - 1) > 0.1:
        return None
    weights = weight[:, None].astype(np.float32)
    return Logger(actions.offered[: episodes.rows], weights, exploration, False)


def _mean_over_offers(episodes: Episodes, chances: Floats, candidates: Any) -> Matrix:
    assert episodes.choices is not None
    offsets = episodes.choices.offsets
    places = owners_of(offsets)[: len(chances)], np.arange(len(chances))
    mixing = sparse.csr_array((chances, places), (len(offsets) - 1, offsets[-1]), np.float32)
    mean = mixing @ candidates
    return np.asarray(mean.toarray() if sparse.issparse(mean) else mean)


def _with_hinges(features: Matrix, rng: np.random.Generator) -> Matrix:
    """Add bends along random directions, so that a linear effect of these can be a curved one."""
    count = min(5 * features.shape[1], 24)
    along = features @ rng.standard_normal((features.shape[1], count), dtype=np.float32)
    along *= np.sign(along[:, :1].T @ along)  # with one feature, each bend is then a new one
    ordered = np.sort(along[:: len(along) // 5000 + 1], axis=0)
    bends = ordered[(np.arange(count) + 1) * len(ordered) // (count + 1), np.arange(count)]
    along = np.maximum(along - bends, 0) / np.maximum(ordered.std(axis=0), 1e-6)
    return np.hstack([features, along])


def _kinds_of_candidate(episodes: Episodes, normalization: Normalization) -> tuple[list[str], Any]:
    """A name and a sparse column of flags for each value of the candidates' coded features."""
    assert episodes.choices is not None
    values = episodes.choices.candidates
    names, flags = [], [sparse.csr_array((len(values), 0))]
    pairs = zip(normalization.inputs.action_features, normalization.action, strict=True)
    for column, (feature, transform) in enumerate(pairs):
        coded: Any = [feature.low, feature.high] if transform.kind == "binary" else transform.values
        labels = feature.categories or [f"{value:.16g}" for value in coded]
        if coded:
            names += [f"{feature.name}={label}" for label in labels]
            place = np.searchsorted(coded[: len(labels)], values[:, column]) % len(labels)
            (rows,) = np.nonzero(np.take(coded, place) == values[:, column])
            shape = len(values), len(labels)
            flags.append(sparse.csr_array((np.ones(len(rows)), (rows, place[rows])), shape))
    return names, sparse.hstack(flags, format="csr")


def _ranges_used(episodes: Episodes) -> list[Usage]:
    assert episodes.action_values is not None
    usage = []
    for feature, values in zip(
        episodes.schema.action_features, episodes.action_values.T, strict=True
    ):
        counts, edges = np.histogram(values[np.isfinite(values)], 5)
        for count, low, high in zip(counts.tolist(), edges, edges[1:], strict=False):
            usage.append(
                Usage(f"{feature.name}: {low:.3g} to {high:.3g}", count, episodes.rows / 5)
            )
    return usage
