"""A pandas or Arrow table from Python, as an Arrow table that Parquet can hold."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.timeline.cells import Kind

_TOKENS = {b"reagent_lite.strings": b"token"}


class Table(Protocol):
    """A pandas or Arrow table, or any other that speaks the Arrow stream protocol."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def strings_of(column: pa.Field) -> Kind:
    """Whether a column's strings are text, or the JSON that `to_arrow` made of Python objects."""
    return "token" if _TOKENS.items() <= (column.metadata or {}).items() else "text"


def to_arrow(table: Any) -> pa.Table:
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(table, pandas.DataFrame):
        return pa.table(table).replace_schema_metadata()
    if named := [name for name in table.index.names if name and name not in table.columns]:
        table = table.reset_index(named)
    fields, arrays = [], []
    for name, column in table.items():
        array = _typed(column)
        tokens = array is None
        if array is None:
            array = pa.array([_token(value, str(name)) for value in column], pa.large_string())
        fields.append(pa.field(str(name), array.type, metadata=_TOKENS if tokens else None))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def write_parquet(tables: Iterable[pa.Table], path: Path) -> None:
    """Write one or more tables of one schema, in row groups that can be read side by side."""
    tables = iter(tables)
    first = next(tables)
    options = {"coerce_timestamps": "us", "allow_truncated_timestamps": True}
    try:
        with pq.ParquetWriter(path, first.schema, **options) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table, row_group_size=100_000)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"The table cannot be read: {error}. Convert or drop that column."
        ) from error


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


def _token(value: object, name: str) -> str | None:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    try:
        token = orjson.dumps(_plain(value), _from_library, options).decode()
    except (orjson.JSONEncodeError, RecursionError) as error:
        raise InputError(
            f"The table's column {name!r} holds {value!r:.80}, which is no number, boolean, text, "
            "map or list. Convert the column, or drop it."
        ) from error
    return None if token == "null" else token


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
    return value.isoformat() if hasattr(value, "isoformat") else float(value)
