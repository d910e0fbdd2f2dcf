"""SQL that reads the values of one staged source, and notes each check that they can fail."""

from collections.abc import Mapping, Sequence

from reagent_lite.timeline.cells import Cell, Cells
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.plan import Plan
from reagent_lite.timeline.problems import Check, record
from reagent_lite.timeline.sql import case, finite, null, select
from reagent_lite.timeline.staging import Part

SQL_TYPES = {"number": "DOUBLE", "boolean": "BOOLEAN", "text": "STRING"}


class Reader:
    """Each method adds a typed column to `values`, and gives its name."""

    def __init__(self, plan: Plan, part: Part) -> None:
        self.plan, self.part, self.sql = plan, part, plan.sql
        self.cells = Cells(plan.sql)
        self.values: dict[str, str] = {}
        self._checks: list[tuple[str, str]] = []
        self.check("_malformed IS NOT NULL", "unreadable", part.source.first.format, "_malformed")
        for key, column in part.columns.items():
            if key.form == "broken":
                self.check(f"{column.sql} IS NOT NULL", "bad_json", key.role, column.sql)

    def check(self, fails: str, check: Check, column: str, value: str = "NULL") -> None:
        self._checks.append((fails, record(self.sql, check, column, value)))

    def problem(self) -> str:
        """The first check that the row fails, or null."""
        return case(*self._checks)

    def rows(self) -> str:
        return f"({select(self.values, self.part.view, keep=True)})"

    def add(self, value: str) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return name

    def torn(self, last_rows: Mapping[int, int]) -> str:
        """Whether this is the unfinished last line of a file that the service was writing."""
        source = self.part.source
        last = [str(last_rows[number]) for number in source.members if number in last_rows]
        if not source.first.file.service or not last:
            return "false"
        return f"(_malformed IS NOT NULL AND _position IN ({', '.join(last)}))"

    def identifier(self, role: str, *, needed: bool = False) -> str:
        cell = self.part.cell(role)
        value = self.add(self.cells.identifier(cell) if cell else null("STRING"))
        if needed:
            self.check(f"{value} IS NULL", "missing_value", role)
        return value

    def number(self, role: str, check: Check = "not_a_number") -> str:
        cell = self.part.cell(role)
        if cell is None:
            return null("DOUBLE")
        value = self.add(self._number(role, "", cell))
        self._check_read(cell, value, check, role)
        return value

    def integer(self, role: str, check: Check) -> str:
        cell = self.part.cell(role)
        if cell is None:
            return null("BIGINT")
        plain = self.plan.is_plain(self.part, role, "", cell)
        value = self.add(self.plan.cells(self.part, cell).integer(cell, plain=plain))
        self._check_read(cell, value, check, role)
        return value

    def boolean(self, role: str) -> str:
        cell = self.part.cell(role)
        if cell is None:
            return null("BOOLEAN")
        value = self.add(self.cells.boolean(cell))
        self._check_read(cell, value, "not_a_boolean", role)
        return value

    def time(self, role: str, *, checked: bool = True) -> str:
        cell = self.part.cell(role)
        if cell is None:
            return null("BIGINT")
        value = self.add(self.plan.micros(self.part, role, cell))
        if checked:
            self._check_read(cell, value, "bad_time", role)
        return value

    def reward(self, needed: str = "false") -> str:
        value, cell = self.number("reward"), self.part.cell("reward")
        shown = self.cells.text(cell) if cell else "NULL"
        fails = f"NOT {finite(value)} OR ({value} IS NULL AND {needed})"
        self.check(fails, "not_finite", "reward", shown)
        return value

    def metrics(self) -> dict[str, str]:
        types: dict[str, FeatureType] = dict.fromkeys(self.plan.metrics, "number")
        values = self.features("metrics", types, ["metrics"])
        for name in self.part.fields("metrics"):
            self.check(f"NOT {finite(values[name])}", "not_finite", f"metrics.{name}", values[name])
        return {f"_metric{index}": value for index, value in enumerate(values.values())}

    def features(
        self, role: str, types: Mapping[str, FeatureType], family: Sequence[str]
    ) -> dict[str, str]:
        fields, values = self.part.fields(role), {}
        for name, kind in types.items():
            if cell := fields.get(name):
                values[name] = self.add(self._feature(role, name, cell, kind, family))
                if check := self._feature_check(role, name, cell, kind):
                    self._check_read(cell, values[name], check, f"{role}.{name}")
            else:
                values[name] = null(SQL_TYPES[kind])
        return values

    def candidates(self, role: str, family: Sequence[str]) -> str:
        """A list of structs of the action's features; null if the source has none."""
        types = self.plan.action_features
        absent = {name: null(SQL_TYPES[kind]) for name, kind in types.items()}
        found = self.part.candidates(role)
        if found is None:
            return case(("false", self.sql.array([self.sql.struct(absent)])))
        offers, fields = found
        values = dict(absent)
        for name, cell in fields.items():
            if name not in types:
                continue
            values[name] = self._feature(role, name, cell, types[name], family)
            if check := self._feature_check(role, name, cell, types[name]):
                bad = self.sql.where(
                    offers, f"{values[name]} IS NULL AND {self.cells.is_given(cell)}"
                )
                first = self.sql.item(self.sql.each(bad, self.cells.text(cell)), "0")
                self.check(f"{self.sql.size(bad)} > 0", check, f"{role}.{name}", first)
        holes = self.sql.size(self.sql.where(offers, "x IS NULL"))
        self.check(f"{holes} > 0", "bad_possible_actions", role, "'a list of maps'")
        return self.add(self.sql.each(offers, self.sql.struct(values)))

    def _number(self, role: str, name: str, cell: Cell) -> str:
        plain = self.plan.is_plain(self.part, role, name, cell)
        return self.plan.cells(self.part, cell).number(cell, plain=plain)

    def _feature(
        self, role: str, name: str, cell: Cell, kind: FeatureType, family: Sequence[str]
    ) -> str:
        if kind == "number":
            return self._number(role, name, cell)
        if kind == "boolean":
            return self.cells.boolean(cell)
        return self.cells.category(cell, self.plan.missing_words(family, name))

    def _feature_check(self, role: str, name: str, cell: Cell, kind: FeatureType) -> Check | None:
        """The check that this feature can fail; most cannot, which keeps wide tables fast."""
        if kind == "boolean" and cell.kind != "boolean":
            words = self.plan.survey.looks(self.part, role, name) <= {"boolean", "missing", "na"}
            return None if cell.is_string and words else "not_a_boolean"
        if kind == "number" and not self.plan.is_plain(self.part, role, name, cell):
            return "not_a_number"
        return None

    def _check_read(self, cell: Cell, value: str, check: Check, column: str) -> None:
        unread = case((f"{value} IS NULL", self.cells.is_given(cell)), otherwise="false")
        self.check(unread, check, column, self.cells.text(cell))
