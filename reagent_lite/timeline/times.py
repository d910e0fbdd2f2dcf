"""SQL that reads the usual spellings of a time as microseconds since 1970, in UTC."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from reagent_lite.timeline.cells import Cell, Cells
from reagent_lite.timeline.sql import Dialect, case, double, null

DateOrder = Literal["day_first", "month_first"] | None

SERIAL_DAYS = (30_000, 60_000)
"""Spreadsheets count days from 1899-12-30; these are the years 1982 to 2064."""

_ISO = r"^\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?(Z|[-+]\d\d:\d\d)?)?\z"
_COMPACT = r"^((?:19|20)\d\d)([01]\d)([0-3]\d)(?:T?(\d\d)(\d\d)(\d\d)Z?)?\z"
_CLOCK = (
    r"(?:(?:T|,? +)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)? *([AP]M)?"
    r" *(?:Z|UTC|GMT)?([-+]\d\d(?::?\d\d)?)?)?\z"
)
_WEEKDAY = r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"
_MONTHS = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"
_MONTH = rf"({_MONTHS.replace(' ', '|')})[A-Z]*\.?"
_YEAR = r"(\d{4}|\d\d)"
_NUMERIC = rf"^(\d\d?)[-/](\d\d?)[-/]{_YEAR}"
# Each pattern with the groups of its year, month and day. Dates with dots are day first.
_DATES = {
    r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)": (1, 2, 3),
    rf"^(\d\d?)\.(\d\d?)\.{_YEAR}": (3, 2, 1),
    rf"{_WEEKDAY}(\d\d?)\.?[- ]{_MONTH}[- ]{_YEAR}": (3, 2, 1),
    rf"{_WEEKDAY}{_MONTH} (\d\d?),? {_YEAR}": (3, 1, 2),
}


def look(sql: Dialect, value: str) -> str:
    """What kind of date a text that is no number looks like, or null."""
    upper, numeric = f"upper({value})", _NUMERIC + _CLOCK
    first, second = (f"try_cast({sql.extract(upper, numeric, group)} AS INT)" for group in (1, 2))
    order = case(
        (f"{first} = {second}", "'date'"),
        (f"{first} > 12", "'day_first'"),
        (f"{second} > 12", "'month_first'"),
        otherwise="'either_order'",
    )
    others = "|".join([_COMPACT, *(pattern + _CLOCK for pattern in _DATES)])
    return case(
        (sql.matches(value, _ISO), "'iso'"),
        (sql.matches(upper, numeric), order),
        (sql.matches(upper, others), "'date'"),
    )


SPELLED = frozenset({"date", "day_first", "month_first", "either_order"})


@dataclass(frozen=True)
class Times:
    cells: Cells
    order: DateOrder

    def micros(self, cell: Cell, looks: Collection[str], numbers: str | None) -> str:
        """Null for what is no time. `numbers` says how a number counts: epoch, serial or not."""
        sql = self.cells.sql
        if cell.kind == "time":
            return sql.micros(cell.sql)
        value = f"trim({self.cells.text(cell)})"
        # Only the spellings that the survey saw are tried.
        branches = [(sql.matches(value, _ISO), sql.iso_micros(value))] * ("iso" in looks)
        if {"integer", "date"} & set(looks):
            iso = sql.replace(
                f"rpad({sql.replace(value, '[TZ]', '')}, 14, '0')", _COMPACT, "$1-$2-$3 $4:$5:$6"
            )
            branches.append((sql.matches(value, _COMPACT), sql.iso_micros(iso)))
        if SPELLED & set(looks):
            dates = _DATES | {_NUMERIC: (3, 1, 2) if self.order == "month_first" else (3, 2, 1)}
            for pattern, groups in dates.items():
                upper, whole = f"upper({value})", pattern + _CLOCK
                branches.append((sql.matches(upper, whole), self._spelled(upper, whole, groups)))
        counted = self._counted(cell, numbers) if numbers else null("BIGINT")
        return case(*branches, otherwise=counted)

    def _counted(self, cell: Cell, numbers: str) -> str:
        value = self.cells.number(cell)
        if numbers == "serial":
            return f"try_cast(round(({value} - 25569) * 86400000) * 1000 AS BIGINT)"
        # The size tells seconds, milliseconds, microseconds and nanoseconds apart.
        scale = case(
            *(
                (f"abs({value}) < 1e{digits}", double(10 ** (17 - digits)))
                for digits in (11, 14, 17)
            ),
            otherwise=double(1e-3),
        )
        return case((f"abs({value}) < 1e19", f"CAST(round({value} * {scale}) AS BIGINT)"))

    def _spelled(self, value: str, pattern: str, groups: tuple[int, int, int]) -> str:
        sql = self.cells.sql
        year, month, day = (sql.extract(value, pattern, group) for group in groups)
        hour, minute, second, fraction, half, zone = (
            sql.extract(value, pattern, group) for group in range(4, 10)
        )
        if "JAN" in pattern:
            month = f"CAST(CAST((instr('{_MONTHS}', {month}) + 3) / 4 AS INT) AS STRING)"
        hours = f"coalesce(try_cast({hour} AS INT), 0)"
        hours = case(
            (f"{half} = ''", f"nullif({hours}, 24)"),
            otherwise=f"{hours} % 12 + CASE WHEN {half} = 'PM' THEN 12 ELSE 0 END",
        )
        century = case((f"length({year}) = 4", "''"), (f"{year} < '70'", "'20'"), otherwise="'19'")
        parts = [century, year, "'-'", month, "'-'", day, "' '", f"CAST({hours} AS STRING)"]
        parts += ["':'", f"lpad({minute}, 2, '0')", "':'", f"lpad({second}, 2, '0')"]
        offset = f"rpad(coalesce(nullif(replace({zone}, ':', ''), ''), '+'), 5, '0')"
        parts += ["'.'", f"rpad({fraction}, 6, '0')", offset]
        return sql.iso_micros(f"({' || '.join(parts)})")
