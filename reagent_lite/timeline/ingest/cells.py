"""Reading cells as numbers, booleans, times and names, with DuckDB.

Columns that are read in the same way are laid end to end and go through one query, so the cost
follows the number of cells and not the number of columns.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.data.values import BOOLEAN_WORDS, MISSING_NUMBER_WORDS
from reagent_lite.timeline.ingest.arrays import is_list, standard, whole

Strings = Literal["string", "csv", "json"]
"""What a source's strings are: typed as such, CSV cells that may be anything, or JSON values."""
Kind = Literal["integer", "float", "decimal", "boolean", "time", "null", "nested"] | Strings
DecimalMark = Literal["point", "comma", "plain", "unclear"]
"""With "plain", 1,234 is refused and 1.234 is a fraction. With "unclear", both are refused."""
NumberOfTime = Literal["epoch", "spreadsheet_days", "nothing"]
DateOrder = Literal["day_first", "month_first"]

Group = TypeVar("Group", bound=Hashable)


@dataclass(frozen=True)
class Cells:
    """A column as its source gave it."""

    array: pa.Array
    kind: Kind

    @classmethod
    def of(cls, array: pa.Array, strings: Strings) -> "Cells":
        """Classify an array of any Arrow type, whose strings are of the given kind."""
        arrow, types = array.type, pa.types
        if isinstance(arrow, pa.JsonType):
            text = pc.utf8_trim_whitespace(standard(array))
            return cls(pc.if_else(pc.equal(text, "null"), None, text), "json")
        if isinstance(arrow, pa.FixedShapeTensorType):
            return cls(array.storage, "nested")
        if is_list(arrow) or types.is_map(arrow) or types.is_struct(arrow):
            return cls(array, "nested")
        array = standard(array)
        if types.is_decimal(arrow) and types.is_string(array.type):
            return cls(array, "json")  # too many digits for DuckDB, but numbers all the same
        return cls(array, _kind_of(array.type, strings))

    @property
    def is_text(self) -> bool:
        return self.kind in ("string", "csv", "json")


def _kind_of(arrow: pa.DataType, strings: Strings) -> Kind:
    types = pa.types
    if types.is_floating(arrow):
        return "float"
    if types.is_string(arrow):
        return strings
    if types.is_integer(arrow):
        return "integer"
    if types.is_decimal(arrow):
        return "decimal" if arrow.scale else "integer"
    if types.is_temporal(arrow):
        return "time"
    if types.is_boolean(arrow):
        return "boolean"
    if types.is_nested(arrow):
        return "nested"
    return "null" if types.is_null(arrow) else "string"


@dataclass(frozen=True)
class Reading:
    """How the cells of one column become values."""

    type: Literal["number", "integer", "boolean", "time", "seconds", "name", "text", "ids"]
    """A name is an id, an action or a category, while text is the cell as it was written.
    Seconds are a number that may be written as a date. Ids are a list of names, as JSON."""
    mark: DecimalMark = "plain"
    date_order: DateOrder = "day_first"
    counts: NumberOfTime = "nothing"
    """What a number stands for in a column of times."""
    missing: tuple[str, ...] = ()
    """The cells that stand for a missing value, beside those that do for any number."""
    whole_numbers: bool = False
    """Whether the name 17.0 is 17 even where it is written as text."""


ARROW_TYPES = {
    "number": pa.float64(),
    "seconds": pa.float64(),
    "integer": pa.int64(),
    "time": pa.int64(),
    "boolean": pa.bool_(),
    "name": pa.string(),
    "text": pa.string(),
    "ids": pa.string(),
}


class Values(NamedTuple):
    array: pa.Array
    unread: pa.Array | None = None
    """The text of the cells that hold something else than what was expected, if any do."""


def literal(value: str) -> str:
    """Text as a DuckDB constant."""
    return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def _listed(words: Iterable[str]) -> str:
    return ", ".join(map(literal, words))


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """An empty database that knows the macros of cells.sql.

    It has no threads of its own, since batches are already converted side by side.
    """
    true = _listed(word for word, value in BOOLEAN_WORDS.items() if value)
    false = _listed(word for word, value in BOOLEAN_WORDS.items() if not value)
    config: dict[str, Any] = {"threads": 1, "temp_directory": "", "autoinstall_known_extensions": 0}
    database = duckdb.connect(config=config)
    database.execute(f"""
        SET GLOBAL TimeZone = 'UTC';
        CREATE MACRO is_missing(t) AS lower(trim(t)) IN ({_listed(MISSING_NUMBER_WORDS)});
        CREATE MACRO boolean_word(t) AS
            CASE WHEN lower(t) IN ({true}) THEN true WHEN lower(t) IN ({false}) THEN false END;
        {Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")}
    """)
    return database


def query(sql: str, **columns: pa.Array) -> dict[str, pa.Array]:
    """Run SQL on arrays as the table `cells`. The rows keep their order."""
    with _database().cursor() as cursor:
        if columns:
            cursor.register("cells", pa.table(columns))
        result = cursor.sql(sql).to_arrow_table()
    return dict(zip(result.column_names, map(whole, result.columns), strict=True))


_TEXT = {
    "json": "unquote(x)",
    # pandas turns a column of integers into floats as soon as one is missing.
    "float": (
        "CASE WHEN x = try_cast(x AS BIGINT) THEN try_cast(x AS BIGINT)::VARCHAR "
        "WHEN NOT isnan(x) THEN x::VARCHAR END"
    ),
    "time": "epoch_us(x)::VARCHAR",
}
_QUOTED = {"json": """x LIKE '"%'""", "string": "true"}


def as_text(kind: Kind) -> str:
    """A subquery on `cells`: the text `t` of the cell `x`, and whether it was typed as a string."""
    text, quoted = _TEXT.get(kind, "x::VARCHAR"), _QUOTED.get(kind, "false")
    return f"(SELECT *, {text} AS t, {quoted} AS quoted FROM cells)"


def end_to_end(
    columns: Sequence[Cells], group_of: Callable[[int], Group | None]
) -> Iterator[tuple[Group, list[int], Cells]]:
    """Each group of columns of one type, their indices, and their cells as one column."""
    groups: dict[tuple[Group, Kind, pa.DataType], list[int]] = defaultdict(list)
    for index, cells in enumerate(columns):
        if (group := group_of(index)) is not None:
            groups[group, cells.kind, cells.array.type].append(index)
    for (group, kind, _), indices in groups.items():
        yield group, indices, Cells(pa.concat_arrays([columns[i].array for i in indices]), kind)


def read(columns: Sequence[Cells], readings: Sequence[Reading]) -> list[Values]:
    """The values of each column."""
    found = {
        index: Values(array)
        for index, (cells, reading) in enumerate(zip(columns, readings, strict=True))
        if (array := _cast(cells, reading)) is not None
    }
    groups = end_to_end(columns, lambda index: None if index in found else readings[index])
    for reading, indices, cells in groups:
        result = query(_conversion(cells.kind, reading), x=cells.array)
        start = 0
        for index in indices:
            size = len(columns[index].array)
            unread = result["unread"].slice(start, size)
            values = result["value"].slice(start, size)
            found[index] = Values(values, unread if unread.null_count < size else None)
            start += size
    return [found[index] for index in range(len(columns))]


def _cast(cells: Cells, reading: Reading) -> pa.Array | None:
    """The values of a column that a cast can read, which is much faster; otherwise None."""
    array, wanted = cells.array, ARROW_TYPES[reading.type]
    if array.null_count == len(array):
        return pa.nulls(len(array), wanted)
    match reading.type, cells.kind:
        case "number" | "seconds", "float":
            array = array if array.type == wanted else array.cast(wanted)
            is_nan = pc.is_nan(array)
            return pc.if_else(is_nan, None, array) if is_nan.true_count else array
        case "number", "csv" | "json" if reading.mark in ("plain", "point"):
            with suppress(pa.ArrowInvalid):
                return _cast(Cells(array.cast(wanted), "float"), reading)
        case ("number" | "seconds", "integer" | "boolean") | ("boolean", "boolean"):
            return array.cast(wanted, safe=False)
        case "number" | "seconds" | "time", "time":
            # Since 1970 or, for a time of day, since midnight.
            moments = array.cast(pa.timestamp("us")) if pa.types.is_date(array.type) else array
            micros = moments.cast(pa.int64())
            if reading.type == "time":
                return micros
            return pc.divide(micros.cast(wanted, safe=False), 1e6)
        case "integer" | "name", "integer" if pa.types.is_signed_integer(array.type):
            return array.cast(wanted)
        case "name", "string" | "csv" if array.type == wanted and not reading.whole_numbers:
            is_missing = pc.is_in(array, pa.array(["", *reading.missing]))
            return pc.if_else(is_missing, None, array) if is_missing.true_count else array
        case "text", "string" | "csv" if array.type == wanted:
            return array
    return None


def _conversion(kind: Kind, reading: Reading) -> str:
    """A query of `value` and `unread` for each cell."""
    source = as_text(kind)
    if reading.type == "text":
        value = "t" if kind == "json" else "CAST(x AS VARCHAR)"
        if kind == "nested":
            value = "CAST(to_json(x) AS VARCHAR)"
        return f"SELECT {value} AS value, NULL AS unread FROM {source}"
    if reading.type == "name":
        return f"SELECT {_name(kind, reading)} AS value, NULL AS unread FROM {source}"
    missing = _listed(["", *reading.missing])
    if reading.type == "ids":
        return f"""
            WITH parsed AS (SELECT t, json_list(as_json(t)) AS items FROM {source}),
                 checked AS (
                    SELECT t, CASE WHEN len(list_filter(items, lambda i: i[1] IN ('[', '{{'))) = 0
                                   THEN list_filter(items, lambda i: i <> 'null') END AS ids
                    FROM parsed)
            SELECT to_json(list_transform(ids, lambda i: unquote(without_point_zero(i))))::VARCHAR
                       AS value,
                   CASE WHEN ids IS NULL AND NOT is_missing(t) AND t NOT IN ({missing}) THEN t END
                       AS unread
            FROM checked
        """
    number = f"to_number(t, '{reading.mark}')"
    if kind != "csv" and reading.mark in ("comma", "unclear"):
        # Only text has a decimal comma. A JSON number never does.
        number = f"CASE WHEN quoted THEN {number} ELSE to_number(t, 'point') END"
    date = f"date_micros(t, '{reading.date_order}')"
    counted = {
        "epoch": "epoch_micros(n)",
        "spreadsheet_days": "spreadsheet_micros(n)",
        "nothing": "NULL",
    }[reading.counts]
    value = {
        "number": "n",
        "seconds": f"coalesce(n, {date} / 1e6)",
        "integer": "CASE WHEN n % 1 = 0 THEN whole_number(t, n) END",
        "boolean": "to_boolean(t)",
        "time": f"coalesce({date}, {counted})",
    }[reading.type]
    return f"""
        WITH trimmed AS (SELECT unpadded(t) AS t, quoted FROM {source}),
             numbers AS (SELECT t, {"NULL" if reading.type == "boolean" else number} AS n
                         FROM trimmed),
             parsed AS (SELECT t, {value} AS value FROM numbers)
        SELECT value, CASE WHEN value IS NOT NULL THEN NULL
                           WHEN NOT is_missing(t) AND t NOT IN ({missing}) THEN t END AS unread
        FROM parsed
    """


def _name(kind: Kind, reading: Reading) -> str:
    """A name is text as it stands: 007 and 7 differ. Only a number loses its ".0"."""
    # JSON's NaN is how Python writes a missing value of any type.
    missing = ("NaN", *reading.missing) if kind == "json" else reading.missing
    as_written = "true" if kind == "csv" else "quoted"
    if reading.whole_numbers:
        as_written = "false"
    return f"""
        CASE WHEN t IN ({_listed(["", *missing])}) THEN NULL
             WHEN {as_written} THEN t ELSE without_point_zero(t) END
    """
