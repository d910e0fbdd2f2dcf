"""SQL that reads one cell, of any source, as a number, a boolean or a name."""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from reagent_lite.timeline.sql import Dialect, case, double, null

Kind = Literal["integer", "number", "boolean", "time", "null", "text", "cell", "token"]
"""The last three are strings: typed as such, a CSV cell that may be anything, a JSON token."""

Mark = Literal["point", "comma"] | None

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N")
# Words that mean nothing is there in place of a number, but could well be a category or an action.
_NO_NUMBER = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")

_SIGN = "[-+\u2212]?"
_SPACE = " '\u00a0\u202f"
_DOTTED = r"^[-+]?[1-9]\d{0,2}\.\d{3}\z"
_EITHER = rf"^{_SIGN}[1-9]\d{{0,2}},\d{{3}}\z"
_WITH_COMMA = rf"^{_SIGN}(\d+|[1-9]\d{{0,2}}([.{_SPACE}]\d{{3}})+)(,\d+)?([eE][-+]?\d+)?\z"
_WITH_POINT = rf"^{_SIGN}(\d+|[1-9]\d{{0,2}}([,{_SPACE}]\d{{3}})+)(\.\d+)?([eE][-+]?\d+)?\z"
_DECORATED = r"^\(?[-+]?[$€£¥]? ?-?\d[\d.,]* ?[-%$€£¥)]\z|^-?[$€£¥] ?-?\d[\d.,]*\z"


@dataclass(frozen=True)
class Cell:
    sql: str
    kind: Kind

    @property
    def is_string(self) -> bool:
        return self.kind in ("text", "cell", "token")


def kind_of(arrow: pa.DataType, strings: Kind) -> Kind | None:
    """The kind of an Arrow type, or None if it is not a scalar that we read."""
    types = pa.types
    if types.is_dictionary(arrow):
        return kind_of(arrow.value_type, strings)
    if types.is_string(arrow) or types.is_large_string(arrow) or types.is_string_view(arrow):
        return strings
    if types.is_binary(arrow) or types.is_large_binary(arrow):
        return "text"
    if types.is_integer(arrow) or (types.is_decimal(arrow) and arrow.scale == 0):
        return "integer"
    if types.is_floating(arrow) or types.is_decimal(arrow):
        return "number"
    if types.is_timestamp(arrow) or types.is_date(arrow):
        return "time"
    if types.is_boolean(arrow):
        return "boolean"
    return "null" if types.is_null(arrow) else None


@dataclass(frozen=True)
class Cells:
    sql: Dialect
    mark: Mark = None
    """The decimal mark of the source's text, where it is known."""

    def quoted(self, cell: Cell) -> str:
        """Whether the source itself says that the value is a string."""
        if cell.kind == "token":
            return f"""{cell.sql} LIKE '"%'"""
        return "true" if cell.kind == "text" else "false"

    def text(self, cell: Cell) -> str:
        value = cell.sql
        if cell.kind == "token":
            return case(
                (f"NOT {self.quoted(cell)}", value),
                (f"contains({value}, chr(92))", self.sql.json_string(value)),
                otherwise=f"substr({value}, 2, length({value}) - 2)",
            )
        return value if cell.kind == "cell" else f"CAST({value} AS STRING)"

    def one_of(self, value: str, words: tuple[str, ...]) -> str:
        return f"{value} IN ({', '.join(map(self.sql.text, words))})" if words else "false"

    def is_given(self, cell: Cell) -> str:
        """Whether a cell that should hold a number, a boolean or a time holds anything."""
        if cell.is_string:
            return f"NOT {self.one_of(f'lower(trim({self.text(cell)}))', _NO_NUMBER)}"
        if cell.kind == "number":
            # Spark's isnan of null is false, where DuckDB's is null.
            return f"{self.number(cell)} IS NOT NULL"
        return f"{cell.sql} IS NOT NULL"

    def number(self, cell: Cell, *, plain: bool = False) -> str:
        """Null for what is missing or no number. `plain`: no cell has separators or is a word."""
        if cell.kind == "null":
            return null("DOUBLE")
        if cell.kind == "time":
            return f"({self.sql.micros(cell.sql)} / {double(1e6)})"
        if not cell.is_string:
            value = f"CAST({cell.sql} AS DOUBLE)"
            return case((f"NOT isnan({value})", value)) if cell.kind == "number" else value
        sql, value = self.sql, self.text(cell)
        if plain:
            return sql.plain_number(f"trim({value})" if cell.kind != "cell" else value)
        value = f"trim({value})"
        signed = f"replace({value}, '\u2212', '-')"
        point = sql.replace(signed, f"[,{_SPACE}]", "")
        comma = f"replace({sql.replace(signed, f'[.{_SPACE}]', '')}, ',', '.')"
        with_point, with_comma = sql.matches(value, _WITH_POINT), sql.matches(value, _WITH_COMMA)
        if self.mark == "comma":
            bare = [(f"NOT {self.quoted(cell)}", value)] * (cell.kind == "token")
            spelled = case(*bare, (with_comma, comma), (f"NOT contains({value}, '.')", value))
        else:
            unsure = [] if self.mark else [(sql.matches(value, _EITHER), null("STRING"))]
            spelled = case(*unsure, (with_point, point), otherwise=value)
        word = case((f"lower({value}) IN ('true', 'yes')", "1"), (self._is_word(value), "0"))
        return f"coalesce({sql.plain_number(f'({spelled})')}, CAST({word} AS DOUBLE))"

    def integer(self, cell: Cell, *, plain: bool = False) -> str:
        if cell.kind == "integer":
            return f"try_cast({cell.sql} AS BIGINT)"
        value = self.number(cell, plain=plain)
        whole = f"try_cast({value} AS BIGINT)"
        if cell.is_string and plain:  # exact beyond 2**53
            whole = f"coalesce(try_cast({self.text(cell)} AS BIGINT), {whole})"
        return case((f"{value} % 1 = 0", whole))

    def boolean(self, cell: Cell) -> str:
        if cell.kind == "boolean":
            return cell.sql
        value = f"lower(trim({self.text(cell)}))"
        yes = self.one_of(value, ("true", "t", "yes", "y", "1", "1.0", "1,0"))
        no = self.one_of(value, ("false", "f", "no", "n", "0", "0.0", "0,0"))
        return case((yes, "true"), (no, "false"))

    def identifier(self, cell: Cell) -> str:
        """Text as it stands: 007 and 7 differ, and NA is a name."""
        if cell.kind == "time":
            return f"CAST({self.sql.micros(cell.sql)} AS STRING)"
        if cell.kind == "number":
            # pandas turns a column of integers into floats as soon as one is missing.
            whole = f"CAST({self.integer(cell)} AS STRING)"
            return case((self.is_given(cell), f"coalesce({whole}, {self.text(cell)})"))
        if cell.kind == "token":
            return case(
                (self.one_of(cell.sql, ("NaN", '"NaN"', '""')), null("STRING")),
                (self.quoted(cell), self.text(cell)),
                otherwise=self._without_point_zero(cell.sql),
            )
        return f"nullif({self.text(cell)}, '')"

    def category(self, cell: Cell, missing: tuple[str, ...]) -> str:
        """The value of a text feature. Only CSV has words for a missing one."""
        value = self.identifier(cell)
        if cell.kind != "cell":
            return value
        return case((f"NOT ({self.one_of(cell.sql, missing)})", value))

    def action(self, cell: Cell, missing: tuple[str, ...]) -> str:
        value = self.category(cell, missing)
        return self._without_point_zero(value) if cell.kind == "cell" else value

    def _without_point_zero(self, value: str) -> str:
        stripped = self.sql.replace(value, r"^(-?\d+)\.0+\z", "$1")
        return case((f"{value} LIKE '%.%0'", stripped), otherwise=value)

    def _is_word(self, value: str) -> str:
        return f"lower({value}) IN ('true', 'false', 'yes', 'no')"

    def look(self, value: str, number: str) -> str:
        """What a text looks like, given its plain number. The survey counts these."""
        sql = self.sql
        is_whole = f"{number} = CAST(try_cast({number} AS BIGINT) AS DOUBLE)"
        numeric = case(
            (f"{value} LIKE '%.___' AND {sql.matches(value, _DOTTED)}", "'dotted'"),
            (f"abs({number}) > 1e308", "'infinite'"),
            (
                f"contains({value}, '.') AND {is_whole}",
                "'whole'",
            ),
            (
                f"contains({value}, '.') OR contains({value}, '-0') OR {number} % 1 <> 0",
                "'decimal'",
            ),
            (f"{value} LIKE '0_%'", "'zero_led'"),
            otherwise="'integer'",
        )
        with_comma, with_point = sql.matches(value, _WITH_COMMA), sql.matches(value, _WITH_POINT)
        return case(
            (f"{number} IS NOT NULL", numeric),
            (f"{value} = 'NA'", "'na'"),
            (self.one_of(f"lower({value})", _NO_NUMBER), "'missing'"),
            (self._is_word(value), "'boolean'"),
            (f"{value} LIKE '[%' OR {value} LIKE '{{%'", "'nested'"),
            (sql.matches(value, r"^[A-Z]{2,5}\z"), "'capitals'"),
            (sql.matches(value, "^[A-Za-z]"), "'text'"),
            (sql.matches(value, _EITHER), "'either'"),
            (f"{with_comma} AND {with_point}", "'spaced'"),
            (f"{with_comma} AND contains({value}, ',')", "'comma'"),
            (with_point, "'grouped'"),
            (f"{with_comma} OR {sql.matches(value, _DECORATED)}", "'decorated'"),
            otherwise="'text'",
        )
