"""The form in which both engines hand a source to the shared SQL: one column for each value.

An engine reads a source, parses the JSON in its cells with the SQL of `unpack`, and spreads each
map into a column for each key. Values keep the type that the source gave them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import pyarrow as pa

from reagent_lite.errors import InputError
from reagent_lite.timeline.cells import Cell, Cells, Kind, kind_of
from reagent_lite.timeline.layout import MAP_ROLES, Layout
from reagent_lite.timeline.limits import MAX_FEATURES
from reagent_lite.timeline.sources import Source
from reagent_lite.timeline.sql import Dialect, case, select

LIST_ROLES = ("possible_actions", "possible_next_actions", "action_probabilities")
ACTION_ROLES = ("action", "next_action")
_PYTHON = r"""^[\[{]{1,2}'[^"]*\z"""
_TOKENS = pa.map_(pa.string(), pa.string())

Form = Literal["cell", "map", "field", "list", "maps", "broken", "extra"]
"""A scalar; a map, and one value of it once it is spread; a list of scalars; a list of maps; text
that should have been JSON and is not; a column that is only carried along."""


class Key(NamedTuple):
    role: str
    form: Form
    name: str = ""


@dataclass(frozen=True)
class Column:
    sql: str
    type: pa.DataType
    strings: Kind = "text"
    """The kind of any string in it."""

    def cell(self, sql: str, arrow: pa.DataType) -> Cell:
        return Cell(sql, kind_of(arrow, self.strings) or "text")


@dataclass
class Part:
    """A staged source. Its view also has `_file`, `_row`, `_position` and `_malformed`.

    Rows count from 1 in each file, and positions from 0 across all the files. The fields of a
    list of maps are f0, f1, ...
    """

    source: Source
    view: str
    names: list[str]
    """The source's own column names."""
    columns: dict[Key, Column] = field(default_factory=dict)

    def cell(self, role: str) -> Cell | None:
        column = self.columns.get(Key(role, "cell"))
        return column.cell(column.sql, column.type) if column else None

    def fields(self, role: str) -> dict[str, Cell]:
        return {
            key.name: column.cell(column.sql, column.type)
            for key, column in self.columns.items()
            if key[:2] == (role, "field")
        }

    def items(self, role: str) -> tuple[str, Cell] | None:
        """A list of scalars, and its item as `x`."""
        column = self.columns.get(Key(role, "list"))
        return (column.sql, column.cell("x", column.type.value_type)) if column else None

    def candidates(self, role: str) -> tuple[str, dict[str, Cell]] | None:
        """A list of maps, and the fields of its item `x`."""
        column = self.columns.get(Key(role, "maps"))
        if column is None:
            return None
        return column.sql, {
            inner.name: column.cell(f"x.f{index}", inner.type)
            for index, inner in enumerate(column.type.value_type)
        }

    def has(self, role: str) -> bool:
        return any(key.role == role and key.form != "broken" for key in self.columns)


def is_list(arrow: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_list(arrow) or types.is_large_list(arrow) or types.is_fixed_size_list(arrow)
    )


def is_mapping(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_map(arrow) or pa.types.is_struct(arrow))


def standard_type(arrow: pa.DataType) -> pa.DataType:
    """One type for the several ways in which Arrow can hold the same values."""
    if pa.types.is_dictionary(arrow):
        return standard_type(arrow.value_type)
    if pa.types.is_map(arrow):
        return pa.map_(standard_type(arrow.key_type), standard_type(arrow.item_type))
    if is_list(arrow):
        return pa.list_(standard_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(inner.name, standard_type(inner.type)) for inner in arrow])
    if pa.types.is_timestamp(arrow):
        return pa.timestamp("us", arrow.tz and "UTC")
    if pa.types.is_float16(arrow):
        return pa.float32()
    binary = pa.types.is_binary(arrow) or pa.types.is_large_binary(arrow)
    return pa.string() if kind_of(arrow, "text") == "text" and not binary else arrow


def check_width(count: int, role: str, where: str) -> None:
    if count > MAX_FEATURES:
        raise InputError(
            f"{where}: {role} has more than the limit of {MAX_FEATURES:,} different keys. "
            "If the keys are ids, log the id as the value of one feature instead."
        )


@dataclass
class Unpacked:
    """A source's columns by role. Their SQL is the name of a raw column, or needs `select`."""

    columns: dict[Key, Column] = field(default_factory=dict)
    inputs: set[str] = field(default_factory=set)
    """The raw columns that hold JSON."""
    texts: dict[str, str] = field(default_factory=dict)
    parsed: dict[str, str] = field(default_factory=dict)

    def select(self, columns: Mapping[str, str], raw: str) -> str:
        for level in (self.texts, self.parsed):
            raw = f"({select(level, raw, keep=True)})"
        return select(columns, raw)


def unpack(layout: Layout, raw: Mapping[str, Column], sql: Dialect, where: str) -> Unpacked:
    result = Unpacked()
    for role, features in layout.flat.items():
        for name, title in features.items():
            _check_scalar(raw[title].type, title, where)
            result.columns[Key(role, "field", name)] = raw[title]
    for name, title in layout.extras.items():
        result.columns[Key("", "extra", name)] = raw[title]
    for role, name in layout.single.items():
        column = raw[name]
        kind = kind_of(column.type, column.strings)
        if role not in (*MAP_ROLES, *LIST_ROLES) or (kind and role in ACTION_ROLES):
            _check_scalar(column.type, name, where)
            result.columns[Key(role, "cell")] = column
        if role not in (*MAP_ROLES, *LIST_ROLES) or kind == "null":
            continue
        if kind in ("text", "cell", "token"):
            _parse(result, role, Cell(column.sql, kind), sql)
        elif kind is None:
            # A map of strings is how a typed table mixes numbers and categories.
            inner = column.type.value_type if is_list(column.type) else column.type
            column = replace(column, strings="cell" if pa.types.is_map(inner) else "text")
            result.columns[Key(role, _typed_form(role, column.type, name, where))] = column
        elif role in ("state_features", "metrics"):
            result.columns[Key(role, "field", name)] = column
        elif role not in ACTION_ROLES:
            raise InputError(f"{where}: the column {name!r} holds {column.type}, not {role}.")
    return result


def _typed_form(role: str, arrow: pa.DataType, name: str, where: str) -> Form:
    form: Form = "map"
    if role in LIST_ROLES and is_list(arrow):
        arrow = arrow.value_type
        form = "maps" if is_mapping(arrow) else "list"
    elif not is_mapping(arrow) or role.startswith("possible"):
        wanted = "a list" if role in LIST_ROLES else "a map from each feature's name to its value"
        raise InputError(f"{where}: the column {name!r} holds {arrow}, but should hold {wanted}.")
    if pa.types.is_struct(arrow):
        for inner in arrow:
            _check_scalar(inner.type, f"{name}.{inner.name}", where)
    else:
        _check_scalar(arrow.item_type if pa.types.is_map(arrow) else arrow, name, where)
    return form


def _check_scalar(arrow: pa.DataType, name: str, where: str) -> None:
    if kind_of(arrow, "text") is None:
        raise InputError(
            f"{where}: {name!r} holds {arrow}, where a number, a boolean or a text is needed. "
            "Convert it, with a feature for each item of a list."
        )


def _parse(result: Unpacked, role: str, cell: Cell, sql: Dialect) -> None:
    """Add the JSON in a string, in each form that its role allows."""
    cells = Cells(sql)
    value = f"{role}_json"
    result.inputs.add(cell.sql)
    result.texts[value] = _from_python(cells.text(cell), sql)
    is_map, is_maps = f"{value} LIKE '{{%'", sql.matches(value, r"^\[\s*\{")
    forms: dict[Form, tuple[str, str, pa.DataType]] = {}
    if role in MAP_ROLES or role == "action_probabilities":
        forms["map"] = (is_map, sql.json_map(value), _TOKENS)
    if role in LIST_ROLES:
        is_flat = f"{value} LIKE '[%' AND NOT {is_maps}"
        forms["list"] = (is_flat, sql.json_list(value), pa.list_(pa.string()))
    if role.startswith("possible"):
        forms["maps"] = (is_maps, sql.json_maps(value), pa.list_(_TOKENS))
    for form, (applies, parsed, arrow) in forms.items():
        result.parsed[f"{role}_{form}"] = case((applies, parsed))
        result.columns[Key(role, form)] = Column(f"{role}_{form}", arrow, "token")
    expected = is_map if role in ACTION_ROLES else cells.is_given(Cell(value, "cell"))
    unread = " AND ".join(f"{role}_{form} IS NULL" for form in forms)
    broken = case((unread, case((expected, f"substr({value}, 1, 100)"))))
    result.columns[Key(role, "broken")] = Column(broken, pa.string())
    if role in ACTION_ROLES:
        name = case((f"NOT {is_map}", cell.sql))
        result.columns[Key(role, "cell")] = Column(name, pa.string(), cell.kind)


def _from_python(value: str, sql: Dialect) -> str:
    """pandas writes a dict into a CSV cell as Python prints it; turn that into JSON."""
    mended = f"replace({value}, chr(39), chr(34))"
    for python, json in {"True": "true", "False": "false", "None|nan": "null"}.items():
        mended = sql.replace(mended, f'(": )(?:{python})([,}}])', f"$1{json}$2")
    is_python = f"contains({value}, chr(39)) AND {sql.matches(value, _PYTHON)}"
    return case((is_python, mended), otherwise=f"ltrim({value})")
