"""Arrow columns to the numbers that a model takes, by the rule in `values`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.arrays import Floats
from reagent_lite.data.schema import Feature
from reagent_lite.data.values import BadValueError, FeatureEncoder
from reagent_lite.errors import InputError


def to_numpy(column: Any, dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """A column as a NumPy array. In floats, null is NaN."""
    typed = pc.cast(column, pa.from_numpy_dtype(dtype), safe=False)
    return np.asarray(typed.to_numpy(zero_copy_only=False))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def encode_features(structs: Any, features: Sequence[Feature]) -> Floats:
    """[rows, features] from a column of structs. A feature that it lacks is missing throughout."""
    encoded = np.full((len(structs), len(features)), np.nan)
    if pa.types.is_null(structs.type):  # logs without features: Parquet has no empty struct
        return encoded
    columns = dict(zip(structs.type.names, structs.flatten(), strict=True))
    for index, feature in enumerate(features):
        column = columns.get(feature.name)
        if column is not None and column.null_count < len(column):
            encoded[:, index] = _encode_column(column, feature)
    return encoded


def _encode_column(column: Any, feature: Feature) -> Floats:
    kind = column.type
    is_numeric = pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_()
    if is_numeric and feature.categories is None:
        return to_numpy(column)
    # Each distinct value goes through the encoder that the service uses.
    distinct = pc.dictionary_encode(column)
    if isinstance(distinct, pa.ChunkedArray):
        distinct = distinct.combine_chunks()
    encoder = FeatureEncoder(feature)
    try:
        inputs = [encoder.encode(value)[0] for value in distinct.dictionary.to_pylist()]
    except BadValueError as error:
        if not is_text(kind):
            raise BadValueError(error.problem, f"The feature {feature.name!r}") from None
        raise InputError(
            f"The feature {feature.name!r} is text in these logs, but the policy was trained on "
            f"numbers: a value {error.problem} Log it as it was logged for training."
        ) from None
    null_index = len(inputs)
    indices = to_numpy(distinct.indices.fill_null(null_index), np.int64)
    return np.array([*inputs, np.nan]).take(indices)
