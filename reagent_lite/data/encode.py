"""Arrow columns to the numbers that a model takes, by the rule in `values`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.derived import IdListEncoder, read_ids, time_part
from reagent_lite.data.schema import Feature, logged_features
from reagent_lite.data.values import BadValueError, FeatureEncoder
from reagent_lite.errors import InputError

_CACHED_FROM = 1_000  # values in a vocabulary


def to_numpy(column: Any, dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """A column as a NumPy array. In floats, null is NaN."""
    typed = pc.cast(column, pa.from_numpy_dtype(dtype), safe=False)
    return np.asarray(typed.to_numpy(zero_copy_only=False))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def encode_features(
    structs: Any, features: Sequence[Feature], decided: Floats | float = np.nan
) -> Floats:
    """[rows, features] from a column of structs. A feature that it lacks is missing throughout.

    `decided` is the time of each row's decision, in seconds. Without it, ages are missing.
    """
    encoded = np.full((len(structs), len(features)), np.nan)
    if pa.types.is_null(structs.type):  # logs without features: Parquet has no empty struct
        return encoded
    columns = dict(zip(structs.type.names, structs.flatten(), strict=True))
    for index, feature in enumerate(features):
        column = columns.get(feature.logged_name)
        if column is None or column.null_count == len(column) or feature.part == "id":
            continue
        if feature.source is None:
            encoded[:, index] = _encode_column(column, feature)
        elif feature.part == "length":
            slots = sum(each.part == "id" for each in features if each.source == feature.source)
            lists, of_row = distinct_id_lists(column, feature.source)
            encoder = _encoder_of(_Identity(feature))
            values = np.array([encoder.encode(ids)[: 1 + slots] for ids in lists])
            encoded[:, index : index + 1 + slots] = values[of_row]
        else:
            time = _encode_column(column, logged_features([feature])[0])
            with np.errstate(invalid="ignore"):  # an infinite time has no hour
                encoded[:, index] = time_part(feature, time, decided)
    return encoded


def distinct_id_lists(column: Any, name: str) -> tuple[list[list[str] | None], Ints]:
    """The distinct lists in a column of their JSON, and each row's index among them."""
    values, indices = _distinct(column)
    try:
        return [read_ids(value) for value in values], indices
    except BadValueError as error:
        raise InputError(
            f"The feature {name!r} {error.problem} Log it as it was logged for training."
        ) from None


def _distinct(column: Any) -> tuple[list[Any], Ints]:
    """The distinct values, with None last, and each row's index among them."""
    distinct = pc.dictionary_encode(column)
    if isinstance(distinct, pa.ChunkedArray):
        distinct = distinct.combine_chunks()
    values = distinct.dictionary.to_pylist()
    return [*values, None], to_numpy(distinct.indices.fill_null(len(values)), np.int64)


@dataclass(frozen=True, eq=False)
class _Identity:
    """A feature as the key of a cache. Its vocabulary is too long to hash or compare."""

    feature: Feature

    def __hash__(self) -> int:
        return id(self.feature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.feature is self.feature


@lru_cache(32)
def _encoder_of(key: _Identity) -> Any:
    """Indexing a million values takes longer than encoding a block of rows."""
    feature = key.feature
    return IdListEncoder(feature) if feature.part == "length" else FeatureEncoder(feature)


def _encode_column(column: Any, feature: Feature) -> Floats:
    kind = column.type
    is_numeric = pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_()
    if is_numeric and feature.categories is None:
        return to_numpy(column)
    # Each distinct value goes through the encoder that the service uses.
    values, indices = _distinct(column)
    is_wide = len(feature.categories or ()) > _CACHED_FROM
    encoder = _encoder_of(_Identity(feature)) if is_wide else FeatureEncoder(feature)
    try:
        inputs = [encoder.encode(value)[0] for value in values]
    except BadValueError as error:
        if not is_text(kind):
            raise BadValueError(error.problem, f"The feature {feature.name!r}") from None
        raise InputError(
            f"The feature {feature.name!r} is text in these logs, but the policy was trained on "
            f"numbers: a value {error.problem} Log it as it was logged for training."
        ) from None
    return np.array(inputs, dtype=np.float64).take(indices)
