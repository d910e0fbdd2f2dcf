"""Turning Arrow maps into a column for each key, without a Python loop over rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def items(lists: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The offsets, from 0, and the items of a list or map array, which may be a slice."""
    if pa.types.is_fixed_size_list(lists.type):
        lists = lists.cast(pa.list_(lists.type.value_type))
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0], lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def with_items(lists: pa.Array, new_items: pa.Array) -> pa.Array:
    """Lists of the same lengths as `lists`, of other items."""
    offsets = pa.array(items(lists)[0], pa.int32())
    return pa.ListArray.from_arrays(offsets, new_items, mask=lists.is_null())


def key_count(maps: pa.Array) -> int:
    """At most how many columns `spread` gives."""
    if pa.types.is_struct(maps.type):
        return int(maps.type.num_fields)
    return len(_keys(items(maps)[1].field(0))[1])


def spread(maps: pa.Array) -> dict[str, pa.Array]:
    """The values of each key of a map or struct array, null where a row lacks the key."""
    if pa.types.is_struct(maps.type):
        return dict(zip(maps.type.names, maps.flatten(), strict=True))
    offsets, entries = items(maps)
    if not len(entries):
        return {}
    (codes, names), values = _keys(entries.field(0)), entries.field(1)
    rows, width = len(maps), int(offsets[1])
    lengths = np.diff(offsets)
    if (lengths == width).all() and (codes.reshape(rows, width) == codes[:width]).all():
        # Every row has the same keys in the same order, so the values are already a matrix.
        return {
            names[code]: column
            for code, column in zip(codes[:width], _columns(values, width), strict=True)
        }
    used = np.flatnonzero(np.bincount(codes))
    place = np.zeros(len(names), np.int64)
    place[used] = np.arange(len(used))
    found = np.full((len(used), rows), -1, np.int32)
    found[place[codes], np.repeat(np.arange(rows), lengths)] = np.arange(len(codes))
    return {
        names[code]: values.take(pa.array(indices, mask=indices < 0))
        for code, indices in zip(used, found, strict=True)
    }


def _keys(keys: pa.Array) -> tuple[NDArray[np.int32], list[str]]:
    encoded = keys if pa.types.is_dictionary(keys.type) else pc.dictionary_encode(keys)
    return encoded.indices.to_numpy(), encoded.dictionary.cast(pa.string()).to_pylist()


def _columns(values: pa.Array, width: int) -> list[pa.Array]:
    if pa.types.is_floating(values.type) and not values.null_count:
        matrix = values.to_numpy().reshape(-1, width)
        columns = np.empty((width, len(matrix)), matrix.dtype)
        for start in range(0, len(matrix), 512):  # in blocks that fit the cache
            columns[:, start : start + 512] = matrix[start : start + 512].T
        return [pa.array(column) for column in columns]
    return [values.take(np.arange(start, len(values), width)) for start in range(width)]
