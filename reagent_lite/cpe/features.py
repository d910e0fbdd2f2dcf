"""Features as the models of an evaluation see them: normalized, with wide categories kept narrow.

One-hot columns for a category of 500 values make trees twenty times slower, and they gain little
from splitting off one rare value at a time. So such a feature is given as an index, for the models
that can fit an effect to each value, and as a few random numbers, by which any other model can
still tell the values apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization, Transform
from reagent_lite.normalization.history import HistoryNormalizer, action_transforms, join
from reagent_lite.normalization.module import Normalizer

_MAX_ONE_HOT = 32
_RANDOM_COLUMNS = 4
_STATES_AT_ONCE = 4096
_MAX_INDEXES = 8192  # of an embedded category; rarer values share them


@dataclass(frozen=True)
class Features:
    numbers: NDArray[np.float32]
    """[rows, width]"""
    categories: NDArray[np.int32]
    """[rows, wide categories]: the index of each one's value. No two features share an index."""
    category_count: int
    """One more than the largest possible index."""


def normalize(raw: Floats, transforms: Sequence[Transform], first_index: int = 0) -> Features:
    """The features of encoded states or candidates. Each row's depend on that row alone."""
    narrow = [_without_one_hot(each) for each in transforms]
    with torch.no_grad():
        parts = [Normalizer(narrow)(torch.tensor(raw)).numpy()]
    wide = [column for column, each in enumerate(transforms) if _is_wide(each)]
    categories = np.empty((len(raw), len(wide)), dtype=np.int32)
    for number, column in enumerate(wide):
        values = np.array(transforms[column].values)
        index = np.searchsorted(values, raw[:, column]).clip(max=len(values) - 1)
        index[values[index] != raw[:, column]] = len(values)  # missing, or some other value
        rng = np.random.default_rng(column)
        parts.append(rng.standard_normal((len(values) + 1, _RANDOM_COLUMNS), np.float32)[index])
        categories[:, number] = first_index + index
        first_index += len(values) + 1
    for column, each in enumerate(transforms):
        if each.kind == "embedding" and each.slots == 1:
            count = min(each.vocabulary + 2, _MAX_INDEXES)
            index = np.nan_to_num(raw[:, column], nan=each.vocabulary + 1).astype(np.int32) % count
            categories = np.column_stack([categories, first_index + index])
            first_index += count
    return Features(np.hstack(parts) if wide else parts[0], categories, first_index)


def normalize_observations(episodes: Episodes, normalization: Normalization) -> Features:
    """The features of each state, followed by those of its earlier steps if it has a window."""
    states, windows = normalize(episodes.states, normalization.state), episodes.windows
    if windows is None:
        return states
    # The episodes may list more discrete actions than the normalization was fitted on.
    normalization = normalization.model_copy(update={"inputs": episodes.schema})
    features, actions, is_step = np.hsplit(windows.steps, [episodes.states.shape[1], -1])
    parts = [
        normalize(features, normalization.state).numbers,
        normalize(actions, action_transforms(normalization)).numbers,
        np.ones_like(is_step, np.float32),
    ]
    steps = np.hstack(parts) * is_step.astype(np.float32)
    rewards = HistoryNormalizer(normalization).normalize_rewards(torch.tensor(windows.reward))
    chunks = []
    for start in range(0, len(rewards), _STATES_AT_ONCE):
        chunk = slice(start, start + _STATES_AT_ONCE)
        own, earlier = states.numbers[chunk], steps[windows.index[chunk]]
        chunks.append(join(torch.from_numpy(own), torch.from_numpy(earlier), rewards[chunk]))
    return replace(states, numbers=torch.cat(chunks).numpy())


def normalized_width(transforms: Sequence[Transform]) -> int:
    """The columns of `Features.numbers`."""
    wide = sum(map(_is_wide, transforms))
    return max(sum(_without_one_hot(each).width for each in transforms), 1) + wide * _RANDOM_COLUMNS


def _is_wide(transform: Transform) -> bool:
    return len(transform.values) > _MAX_ONE_HOT


def _without_one_hot(transform: Transform) -> Transform:
    if transform.kind == "embedding":  # learned vectors would leak the rewards of their own rows
        return transform.model_copy(update={"dimensions": _RANDOM_COLUMNS, "vectors": None})
    return transform.model_copy(update={"values": []}) if _is_wide(transform) else transform
