"""Arrow columns to the numbers that a model takes, by the rule in `schema`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.arrays import Floats
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError


def to_numpy(column: Any, dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """A column as a NumPy array. In floats, null is NaN."""
    typed = pc.cast(column, pa.from_numpy_dtype(dtype), safe=False)
    return np.asarray(typed.to_numpy(zero_copy_only=False))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def encode_features(structs: Any, features: Sequence[Feature]) -> Floats:
    """[rows, features] from a column of structs. A feature that it lacks is missing throughout."""
    fields = dict(zip(structs.type.names, structs.flatten(), strict=True))
    encoded = np.full((len(structs), len(features)), np.nan)
    for place, feature in enumerate(features):
        values = fields.get(feature.name)
        if values is not None and values.null_count < len(values):
            encoded[:, place] = _encode(values, feature)
    return encoded


def _encode(values: Any, feature: Feature) -> Floats:
    if feature.categories is None:
        if is_text(values.type):
            if feature.low is None:  # it had no value in training, so the model ignores it
                return np.full(len(values), np.nan)
            raise InputError(
                f"The feature {feature.name!r} is text in these logs, but the policy was trained "
                "on numbers. Log it as it was logged for training."
            )
        return to_numpy(values)
    if not is_text(values.type):
        # Logs in which every category happens to look like a number were read as numbers.
        values = pc.cast(values, pa.string())
    coded = pc.dictionary_encode(values)
    if isinstance(coded, pa.ChunkedArray):
        coded = coded.combine_chunks()
    codes = np.array([*map(feature.code, coded.dictionary.to_pylist()), np.nan])
    return codes.take(to_numpy(coded.indices.fill_null(-1), np.int64))
