"""A pandas or Arrow table from Python, as an Arrow table."""

import sys
from typing import Any, Protocol

import orjson
import pyarrow as pa


class Table(Protocol):
    """A pandas or Arrow table, or any other that speaks the Arrow stream protocol."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def to_arrow(table: Any) -> pa.Table:
    """The table's columns, with those of mixed Python objects in Arrow's JSON type."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(table, pandas.DataFrame):
        return pa.table(table).replace_schema_metadata()
    if named := [name for name in table.index.names if name and name not in table.columns]:
        table = table.reset_index(named)
    arrays = []
    for _, column in table.items():
        array = _typed(column)
        if array is None:
            array = pa.array(map(_as_json, column), pa.large_string())
            array = array.cast(pa.json_(pa.large_string()))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, [str(name) for name in table.columns])


def _typed(column: Any) -> pa.Array | None:
    """None for Python objects other than plain scalars of one type.

    Arrow would give every dict of a column the keys of all the others, and refuses mixed values.
    """
    try:
        if column.dtype == object and not _scalars(column):
            return None
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return None


def _scalars(column: Any) -> bool:
    return not any(
        hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in column
    )


def _as_json(value: object) -> str:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    try:
        return orjson.dumps(_plain(value), _from_library, options).decode()
    except (orjson.JSONEncodeError, RecursionError):
        # If the column has a role, the row then fails a check. If not, it does no harm.
        return orjson.dumps(ascii(value)).decode()


def _plain(value: Any) -> Any:
    """Keep an infinity, which JSON would turn into null, and make dicts of pandas' maps."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        pairs = value and all(isinstance(item, tuple) and len(item) == 2 for item in value)
        return _plain(dict(value)) if pairs else [_plain(item) for item in value]
    if isinstance(value, float) and abs(value) == float("inf"):
        return orjson.Fragment("Infinity" if value > 0 else "-Infinity")
    return value


def _from_library(value: Any) -> object:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    return value.isoformat() if hasattr(value, "isoformat") else float(value)
