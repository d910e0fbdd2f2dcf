"""Spark SQL that reads plainly written values, and flags every other.

The rules for reading messy values live once, in the DuckDB ingest. A flagged row sends its source
there, so each method here accepts only what the ingest would read in the same way.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from reagent_lite.data.values import BOOLEAN_WORDS, MISSING_NUMBER_WORDS
from reagent_lite.timeline.dialect import SparkDialect, case, double, join_all
from reagent_lite.timeline.ingest.arrays import is_list

SQL = SparkDialect()
_NUMBER = r"^[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?\z"
_INTEGER = r"^-?\d{1,18}(\.0+)?\z"
_FLOAT_AS_NAME = r"^-?\d+\.(0+|\d+[eE]\+\d+)\z"
_FRACTION = r"^\s*[-+]?[\d ]*[.,][\d.,]*([eE][-+]?\d+)?\s*\z"
_ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?(Z|[-+]\d\d:\d\d)?)?\z"
_COMPACT_DAY = r"^(19|20)\d{6}\z"
_JSON_NAME = r'^("|-?\d+\z)'
_LETTER = r"\p{L}"
_WIDE_MAP = 100  # Spark finds a key by walking the map; past this width a variant is faster


@dataclass(frozen=True)
class Value:
    sql: str
    type: pa.DataType | Literal["csv", "json"]
    """Its type in Parquet; or a CSV cell, as text; or a JSON value, as a variant."""

    def is_a(self, *tests: str) -> bool:
        """Whether it has any of these Arrow types, named as in `pyarrow.types.is_*`."""
        if isinstance(self.type, str):
            return False
        return any(getattr(pa.types, f"is_{test}")(self.type) for test in tests)

    @property
    def is_string(self) -> bool:
        return self.is_a("string", "large_string", "string_view")

    @property
    def is_csv(self) -> bool:
        return isinstance(self.type, str) and self.type == "csv"

    @property
    def is_json(self) -> bool:
        return isinstance(self.type, str) and self.type == "json"


def typed(sql: str, arrow: pa.DataType) -> Value:
    return Value(sql, arrow.value_type if pa.types.is_dictionary(arrow) else arrow)


def rlike(value: str, pattern: str) -> str:
    return f"regexp_like({value}, {SQL.text(pattern)})"


def one_of(value: str, words: Collection[str]) -> str:
    return f"{value} IN ({', '.join(map(SQL.text, words))})"


def any_of(conditions: Sequence[str]) -> str:
    return join_all("OR", conditions or ["false"])


@dataclass
class Reader:
    """Each method gives SQL, and adds to `flags` the condition under which it would be wrong."""

    in_lambda: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    """Values that are used more than once. Each may use those before it."""
    flags: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """A list of keys for each map that was opened."""

    def named(self, sql: str) -> str:
        if self.in_lambda or sql.isidentifier():
            return sql
        name = f"v{len(self.columns)}"
        self.columns[name] = sql
        return name

    def text(self, value: Value) -> str:
        """A CSV cell as it is, and a JSON value as it would be written, with its quotes."""
        return self.named(f"nullif(to_json({value.sql}), 'null')") if value.is_json else value.sql

    def only(self, value: Value, read: str, gaps: Collection[str] = ()) -> str:
        """`read`, which must not be null unless the value is missing or one of the `gaps`."""
        read, text = self.named(read), self.text(value)
        unless_gap = f" AND NOT {one_of(f'lower({text})', gaps)}" if gaps else ""
        self.flags.append(f"({read} IS NULL AND {text} IS NOT NULL{unless_gap})")
        return read

    def absent(self, value: Value, sql_type: str = "STRING") -> str:
        return self.only(value, f"CAST(NULL AS {sql_type})")

    def number(self, value: Value) -> str:
        if value.is_a("floating"):
            return self.named(f"nanvl(CAST({value.sql} AS DOUBLE), NULL)")
        if value.is_a("integer", "decimal", "boolean"):
            return f"CAST({value.sql} AS DOUBLE)"
        if value.is_a("timestamp", "date"):
            return f"({self.time(value)} / {double(1e6)})"
        if value.is_json:
            return self.only(value, f"try_cast({self.text(value)} AS DOUBLE)")
        if value.is_csv:
            read = case((rlike(value.sql, _NUMBER), f"try_cast({value.sql} AS DOUBLE)"))
            return self.only(value, read, MISSING_NUMBER_WORDS)
        return self.absent(value, "DOUBLE")

    def integer(self, value: Value) -> str:
        if value.is_a("integer"):
            return self.only(value, f"try_cast({value.sql} AS BIGINT)")
        if value.is_a("floating"):
            number = self.number(value)
            whole = case((f"{number} % 1 = 0", f"try_cast({number} AS BIGINT)"))
            return self.only(Value(number, pa.float64()), whole)
        if value.is_a("decimal"):
            return self.only(
                value, case((f"{value.sql} % 1 = 0", f"try_cast({value.sql} AS BIGINT)"))
            )
        if not (value.is_json or value.is_csv or value.is_string):
            return self.absent(value, "BIGINT")
        text = self.text(value)
        digits = f"try_cast(substring_index({text}, '.', 1) AS BIGINT)"
        return self.only(value, case((rlike(text, _INTEGER), digits)))

    def boolean(self, value: Value, *, or_bit: bool) -> str:
        if value.is_a("boolean"):
            return value.sql
        word = f"lower(CAST({self.text(value)} AS STRING))"
        yes, no = (["true", "1", "1.0"], ["false", "0", "0.0"]) if or_bit else (["true"], ["false"])
        return self.only(value, case((one_of(word, yes), "true"), (one_of(word, no), "false")))

    def time(self, value: Value, *, or_epoch: bool = False, or_compact: bool = False) -> str:
        """Microseconds since 1970."""
        if value.is_a("timestamp") and value.type.unit == "ns":  # type: ignore[union-attr]
            # Spark gives an integer for nanoseconds, unless they were stored in the old INT96.
            as_text = f"CAST({value.sql} AS STRING)"
            as_time = f"unix_micros(try_cast({as_text} AS TIMESTAMP))"
            return self.named(f"coalesce(try_cast({as_text} AS BIGINT) DIV 1000, {as_time})")
        if value.is_a("timestamp", "date"):
            return self.named(f"unix_micros(CAST({value.sql} AS TIMESTAMP))")
        text = self.named(f"CAST({value.sql} AS STRING)")
        spellings = [(rlike(text, _ISO_TIME), f"unix_micros(try_cast({text} AS TIMESTAMP))")]
        if or_compact:
            day = f"unix_micros(try_to_timestamp({text}, 'yyyyMMdd'))"
            spellings.append((rlike(text, _COMPACT_DAY), day))
        if or_epoch:
            # Its size tells seconds from milliseconds, microseconds and nanoseconds. A smaller
            # number may count a spreadsheet's days, and one of 14 digits may be a date.
            count = self.named(case((rlike(text, _NUMBER), f"try_cast({text} AS DOUBLE)")))
            for low, high, scale in (
                (1e8, 1e11, 1e6),
                (1e11, 1e13, 1e3),
                (1e14, 1e17, 1),
                (1e17, 1e19, 1e-3),
            ):
                within = f"{count} >= {double(low)} AND {count} < {double(high)}"
                spellings.append((within, f"CAST(round({count} * {double(scale)}) AS BIGINT)"))
        return self.only(value, case(*spellings))

    def name(self, value: Value, missing: Collection[str] = ()) -> str:
        """An id, an action or a category. `missing` are the words that may mark a gap in CSV."""
        if value.is_a("integer", "boolean"):
            return f"CAST({value.sql} AS STRING)"
        if value.is_a("floating", "decimal"):
            return f"CAST({self.integer(value)} AS STRING)"
        if value.is_json:
            token = self.text(value)
            is_name = f"""{token} <> '"NaN"' AND {rlike(token, _JSON_NAME)}"""
            name = self.only(value, case((is_name, f"CAST({value.sql} AS STRING)")))
        elif value.is_csv or value.is_string:
            name = value.sql
        else:
            return self.absent(value)
        self.flags.append(f"(contains({name}, '.') AND {rlike(name, _FLOAT_AS_NAME)})")
        if value.is_csv and missing:
            self.flags.append(one_of(name, missing))
        return self.named(f"nullif({name}, '')")

    def category(self, value: Value, missing: Collection[str], *, inferred: bool) -> str:
        """A text feature. If the type was `inferred`, values that suggest another are flagged."""
        name = self.name(value, missing)
        self.flags.append(f"left({name}, 1) IN ('[', '{{')")
        if inferred and value.is_csv:
            words = one_of(f"lower({name})", [*BOOLEAN_WORDS, "inf", "-inf", "infinity"])
            self.flags += [f"NOT {rlike(name, _LETTER)}", rlike(name, _NUMBER), words]
        elif inferred:
            self.flags.append(rlike(name, _FRACTION))
            if value.is_json:
                self.flags.append(f"""left({self.text(value)}, 1) <> '"'""")
        return name

    def json(self, value: Value) -> Value:
        """The JSON in a cell."""
        if not (value.is_csv or value.is_string):
            return value
        return Value(self.only(value, parse_json(value.sql)), "json")

    def items(self, value: Value) -> tuple[str, Value]:
        """A list, and its item `x`."""
        value = self.json(value)
        if not isinstance(value.type, str) and is_list(value.type):
            return value.sql, typed("x", value.type.value_type)
        if value.is_json:
            return self.only(value, f"try_cast({value.sql} AS ARRAY<VARIANT>)"), Value("x", "json")
        return self.absent(value, "ARRAY<VARIANT>"), Value("x", "json")

    def entries(self, value: Value, keys: Sequence[str]) -> Mapping[str, Value]:
        """The values of a map or a JSON object. Any other key is flagged."""
        if value.is_json:
            as_map = self.only(value, f"try_cast({value.sql} AS MAP<STRING, VARIANT>)")
            present = f"map_keys({as_map})"
        else:
            present = f"CAST(map_keys({value.sql}) AS ARRAY<STRING>)"
        self.keys.append(present)
        known = f"CAST({SQL.array(map(SQL.text, keys))} AS ARRAY<STRING>)"
        self.flags.append(f"array_size(array_except({present}, {known})) > 0")
        if not keys:
            return {}
        if isinstance(value.type, str):
            return {
                key: Value(sql, "json") for key, sql in self._fields(value.sql, keys, "VARIANT")
            }
        if len(keys) > _WIDE_MAP and value.type == pa.map_(pa.string(), pa.float64()):
            found = list(self._fields(f"to_variant_object({value.sql})", keys, "DOUBLE"))
        elif typed("", value.type.key_type).is_string:
            found = [(key, f"{value.sql}[{SQL.text(key)}]") for key in keys]
        else:
            found = [(key, f"{value.sql}[try_cast({SQL.text(key)} AS BIGINT)]") for key in keys]
        return {key: map_value(sql, value.type) for key, sql in found}

    def _fields(self, variant: str, keys: Sequence[str], of: str) -> Iterator[tuple[str, str]]:
        fields = ", ".join(f"{SQL.identifier(key)}: {of}" for key in keys)
        struct = self.named(f"try_cast({variant} AS STRUCT<{fields}>)")
        return ((key, f"{struct}.{SQL.identifier(key)}") for key in keys)


def map_value(sql: str, arrow: pa.MapType) -> Value:
    """A map of strings is how a typed table mixes numbers and categories, as CSV does."""
    value = typed(sql, arrow.item_type)
    return Value(f"nullif({sql}, '')", "csv") if value.is_string else value


def parse_json(text: str) -> str:
    """A variant, or null. Spark stops at the end of the first value; in brackets it reads on."""
    values = f"try_cast(try_parse_json('[' || {text} || ']') AS ARRAY<VARIANT>)"
    return f"transform(array({values}), p -> CASE WHEN array_size(p) = 1 THEN p[0] END)[0]"
