"""Arrow lists, maps and types, handled without a Python loop over rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, copied only if it is in pieces."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def flags(booleans: pa.Array) -> NDArray[np.bool_]:
    """Booleans in NumPy, with false for null."""
    return np.asarray(booleans.fill_null(False).to_numpy(zero_copy_only=False))


def items(lists: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The offsets, from 0, and the items of a list or map array, which may be a slice."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0], lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def with_items(lists: pa.Array, new_items: pa.Array) -> pa.Array:
    """Lists of the same lengths as `lists`, of other items."""
    offsets = pa.array(items(lists)[0], pa.int32())
    return pa.ListArray.from_arrays(offsets, new_items, mask=lists.is_null())


def lengths(lists: pa.Array) -> NDArray[np.int64]:
    """How many items each list has; 0 for null."""
    return np.diff(items(lists)[0])


def item_rows(lists: pa.Array) -> NDArray[np.int64]:
    """For each item, the row of its list."""
    return np.repeat(np.arange(len(lists)), lengths(lists))


def item_indices(lists: pa.Array) -> NDArray[np.int64]:
    """For each item, its index within its list."""
    offsets = items(lists)[0]
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def any_item(lists: pa.Array, holds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each list, whether something holds for any of its items."""
    return np.bincount(item_rows(lists)[holds], minlength=len(lists)) > 0


def filter_items(lists: pa.Array, keep: NDArray[np.bool_]) -> pa.Array:
    """The lists with only the items that `keep` marks."""
    offsets, values = items(lists)
    kept = np.concatenate([[0], np.cumsum(keep)])[offsets]
    return pa.ListArray.from_arrays(
        pa.array(kept, pa.int32()), values.filter(keep), mask=lists.is_null()
    )


def named(column: pa.Array | pa.ChunkedArray, names: Sequence[str]) -> pa.Array:
    """Structs, or lists of them, with other names for their fields."""
    array = whole(column)
    if not pa.types.is_struct(array.type):
        return with_items(array, named(items(array)[1], names))
    mask = array.is_null() if array.null_count else None
    fields = [array.field(index) for index in range(len(names))]
    return pa.StructArray.from_arrays(fields, list(names), mask=mask)


def keys_of(containers: pa.Array) -> tuple[NDArray[np.integer], list[str], pa.Array]:
    """The entries of maps or lists: each one's index among the keys, the keys, and the values.

    The keys of a list are 0, 1, ...
    """
    entries = items(containers)[1]
    if not pa.types.is_map(containers.type):
        longest = lengths(containers).max(initial=0)
        return item_indices(containers), [str(index) for index in range(longest)], entries
    keys = entries.field(0)
    if not pa.types.is_dictionary(keys.type):
        keys = pc.dictionary_encode(keys)
    return keys.indices.to_numpy(), keys.dictionary.cast(pa.string()).to_pylist(), entries.field(1)


def spread(
    sizes: NDArray[np.int64], codes: NDArray[np.integer], values: pa.Array
) -> dict[int, pa.Array]:
    """A column for each key of `keys_of`, null where a row lacks it. `sizes` are by row."""
    if not len(values):
        return {}
    rows, width = len(sizes), int(sizes[0])
    if (sizes == width).all() and (codes.reshape(rows, width) == codes[:width]).all():
        # Every row has the same keys in the same order, so the values are already a matrix.
        return dict(zip(codes[:width].tolist(), _matrix_columns(values, width), strict=True))
    used = np.flatnonzero(np.bincount(codes))
    column = np.zeros(used[-1] + 1, np.int64)
    column[used] = np.arange(len(used))
    entry = np.full((len(used), rows), -1, np.int32)
    entry[column[codes], np.repeat(np.arange(rows), sizes)] = np.arange(len(codes))
    taken = values.take(pa.array(entry.ravel(), mask=entry.ravel() < 0))
    return {code: taken.slice(index * rows, rows) for index, code in enumerate(used.tolist())}


def _matrix_columns(values: pa.Array, width: int) -> list[pa.Array]:
    rows = len(values) // width
    if pa.types.is_floating(values.type) and not values.null_count:
        matrix = values.to_numpy().reshape(rows, width)
        columns = np.empty((width, rows), matrix.dtype)
        for start in range(0, rows, 512):  # in blocks that fit the cache
            columns[:, start : start + 512] = matrix[start : start + 512].T
        by_column = pa.array(columns.ravel())
    else:
        by_column = values.take(np.arange(len(values)).reshape(rows, width).T.ravel())
    return [by_column.slice(index * rows, rows) for index in range(width)]


def is_list(arrow: pa.DataType) -> bool:
    """Whether a type is any of Arrow's lists. A map is not one."""
    return isinstance(
        arrow,
        pa.ListType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType,
    ) and not pa.types.is_map(arrow)


_PLAIN_TYPES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time64("us"),
    pa.time32("ms"): pa.time64("us"),
    pa.time64("ns"): pa.time64("us"),
}
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def standard(array: pa.Array) -> pa.Array:
    """The same values in one of the few types that DuckDB, Spark and Parquet all have.

    A duration becomes seconds. What has no such type, as a UUID or a decimal256, becomes text.
    """
    arrow, types = array.type, pa.types
    if isinstance(arrow, pa.BaseExtensionType):
        return _as_text(array) if isinstance(arrow, pa.UuidType) else standard(array.storage)
    if types.is_nested(arrow):
        return _standard_nested(array)
    if types.is_dictionary(arrow):
        return standard(array.dictionary).take(array.indices)
    if types.is_timestamp(arrow):
        return array.cast(pa.timestamp("us", arrow.tz and "UTC"), safe=False)
    if types.is_duration(arrow):
        ticks = array.view(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, _PER_SECOND[arrow.unit])
    if types.is_decimal(arrow):
        fits = 0 <= arrow.scale <= arrow.precision <= 38
        return array.cast(pa.decimal128(arrow.precision, arrow.scale)) if fits else _as_text(array)
    if types.is_fixed_size_binary(arrow):
        return array.cast(pa.binary())
    if types.is_interval(arrow):
        return _as_text(array)
    return array.cast(_PLAIN_TYPES[arrow], safe=False) if arrow in _PLAIN_TYPES else array


def _standard_nested(array: pa.Array) -> pa.Array:
    arrow = array.type
    if pa.types.is_run_end_encoded(arrow):
        return standard(pc.run_end_decode(array))
    if pa.types.is_map(arrow):
        offsets, entries = items(array)
        keys, values = (standard(entries.field(index)) for index in range(2))
        offsets = pa.array(offsets, pa.int32())
        return pa.MapArray.from_arrays(offsets, keys, values, mask=array.is_null())
    if is_list(arrow):
        lists = plain_lists(array)
        return with_items(lists, standard(items(lists)[1]))
    if pa.types.is_struct(arrow) and arrow.num_fields:
        fields = [standard(field) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, arrow.names, mask=array.is_null())
    return _as_text(array)


def plain_lists(lists: pa.Array) -> pa.Array:
    """Lists of any of Arrow's layouts as a `ListArray`, in which a null has no items."""
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, lists.flatten(), mask=lists.is_null())


def _as_text(array: pa.Array) -> pa.Array:
    # Arrow's own cast has no UUIDs, and writes small decimals with an exponent.
    spec = "f" if pa.types.is_decimal(array.type) else ""
    texts = [None if value is None else format(value, spec) for value in array.to_pylist()]
    return pa.array(texts, pa.string())
