"""Counting what the text in each column looks like, over all rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from reagent_lite.timeline import times
from reagent_lite.timeline.cells import Cell, Cells, Kind
from reagent_lite.timeline.engine import Engine
from reagent_lite.timeline.layout import MAP_ROLES
from reagent_lite.timeline.sql import Dialect, case, select
from reagent_lite.timeline.staging import Part

TIME_ROLES = ("sequence_number", "timestamp", "ds")
OFFER_ROLES = ("possible_actions", "possible_next_actions")
_NUMBER_ROLES = ("reward", "action_probability", "time_diff")


@dataclass(frozen=True)
class Seen:
    """The cells of one column, in one source, that look alike."""

    part: Part
    role: str
    name: str
    kind: Kind
    look: str
    quoted: bool
    count: int
    low: float | None
    high: float | None
    example: str


class Survey:
    def __init__(self, engine: Engine, parts: Iterable[Part]) -> None:
        self.all = [seen for part in parts for seen in _survey(engine, part)]
        self._by_column: dict[tuple[str, str], list[Seen]] = defaultdict(list)
        for seen in self.all:
            self._by_column[seen.role, seen.name].append(seen)

    def of(self, roles: Iterable[str], name: str = "") -> list[Seen]:
        return [seen for role in roles for seen in self._by_column.get((role, name), ())]

    def looks(self, part: Part, role: str, name: str = "") -> set[str]:
        return {seen.look for seen in self.of([role], name) if seen.part is part}


def count(seen: Iterable[Seen], *looks: str) -> int:
    return sum(each.count for each in seen if each.look in looks)


def _survey(engine: Engine, part: Part) -> Iterator[Seen]:
    sql = engine.sql
    # One query for the cells of each kind in each relation, however many columns there are.
    groups: dict[tuple[str, Kind, bool], list[tuple[str, str, Cell]]] = defaultdict(list)

    def add(rows: str, role: str, name: str, cell: Cell | None) -> None:
        if cell and role in TIME_ROLES and cell.kind in ("number", "integer"):
            if (role, cell.kind) == ("sequence_number", "integer"):
                return
            cell = Cell(Cells(sql).text(cell), "text")
        if cell and cell.is_string:
            groups[rows, cell.kind, role in TIME_ROLES].append((role, name, cell))

    for role in (*TIME_ROLES, *_NUMBER_ROLES):
        add(part.view, role, "", part.cell(role))
    for role in MAP_ROLES:
        for name, cell in part.fields(role).items():
            add(part.view, role, name, cell)
    for role in OFFER_ROLES:
        offers, fields = part.candidates(role) or ("", {})
        for name, cell in fields.items():
            add(f"(SELECT {sql.explode(offers)} AS x FROM {part.view})", role, name, cell)
    for (rows, kind, dated), columns in groups.items():
        query = _query(sql, rows, [cell for _, _, cell in columns], dated=dated)
        for index, *summary in sorted(engine.query(part, query), key=lambda row: row[:3]):
            role, name, _ = columns[index]
            yield Seen(part, role, name, kind, *summary)


def _query(sql: Dialect, rows: str, columns: list[Cell], *, dated: bool) -> str:
    cells, cell = Cells(sql), Cell("e.f1", columns[0].kind)
    pairs = (sql.struct({"f0": str(index), "f1": each.sql}) for index, each in enumerate(columns))
    long = select({"e": sql.explode(sql.array(pairs))}, rows)
    value = cells.text(cell) if cell.kind == "cell" else f"trim({cells.text(cell)})"
    texts = select(
        {"k": "e.f0", "t": value, "quoted": cells.quoted(cell)}, f"({long}) WHERE e.f1 IS NOT NULL"
    )
    numbers = select({"n": sql.plain_number("t")}, f"({texts})", keep=True)
    look = cells.look("t", "n")
    if dated:
        look = f"coalesce({case(('n IS NULL', times.look(sql, 't')))}, {look})"
    return (
        f"SELECT k, {look} AS look, quoted, count(*), min(n), max(n), substr(min(t), 1, 200) "
        f"FROM ({numbers}) GROUP BY 1, 2, 3"
    )
