"""Taking rows apart into one column for each role and each feature.

Maps, structs, vectors and the JSON in cells are all opened here. Values keep the type that their
source gave them, since how to read a column is decided only when all its rows have been seen.
"""

import fnmatch
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.data.values import MAX_DEPTH
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.ingest import arrays
from reagent_lite.timeline.ingest.cells import Cells, Strings, as_text, end_to_end, query
from reagent_lite.timeline.ingest.columns import (
    ACTION_ROLES,
    CANDIDATE_ROLES,
    MASK_ROLES,
    STATE_ROLES,
    Layout,
    check_column_count,
    check_width,
    loose,
    stated_names,
)
from reagent_lite.timeline.problems import SLATES

MAX_CELLS = 8_000_000
_LIST_OF_TEXT = r"""^\[\s*(null,\s*|None,\s*)*["']"""


class Key(NamedTuple):
    """What a staged column holds.

    The path is empty for the role's own value, ("age",) for a feature, and ("embedding", "0") for
    one inside another. The forms are:

        value    cells. In a role that holds lists, there is one for each item and not each row
        lists    for such a role, each row's list, with nulls for items
        length   where the cell is a vector, its length; where it is a map, 0
        broken   the start of the text that should have been a map or a list, and is not
        ids      true where the cell is a list that can only be of ids, and otherwise null
        extra    a column that is only carried along, with its name as the path
    """

    role: str
    path: tuple[str, ...] = ()
    form: Literal["value", "lists", "length", "broken", "ids", "extra"] = "value"

    @property
    def name(self) -> str:
        return ".".join(self.path)


MALFORMED = Key("", form="broken")
"""The text of each row that could not be split into columns."""


class TooSparse(Exception):
    """A column for each key would not fit in memory, so the rows must be staged in parts."""

    def __init__(self, parts: int) -> None:
        self.parts = parts


class _Parsed(NamedTuple):
    maps: pa.Array
    lists: pa.Array
    unparsed: pa.Array
    """The start of the cells that are neither, and are not missing."""


def spread(
    containers: pa.Array, strings: Strings, where: str, role: str | None = None
) -> dict[str, Cells]:
    """The fields of structs, the values of maps by key, or the items of lists by index."""
    if pa.types.is_struct(containers.type):
        fields = zip(containers.type.names, containers.flatten(), strict=True)
        return {name: Cells.of(field, strings) for name, field in fields}
    if arrays.is_list(containers.type):
        containers = arrays.plain_lists(containers)
    codes, names, values = arrays.keys_of(containers)
    if role:
        check_width(len(names), role, where)
    check_column_count(len(names), where)
    cells = len(names) * len(containers)
    if cells > max(MAX_CELLS, 2 * len(values)):
        raise TooSparse(cells // MAX_CELLS + 1)
    inner = Cells.of(values, strings)
    columns = arrays.spread(arrays.lengths(containers), codes, inner.array)
    return {names[code]: Cells(column, inner.kind) for code, column in columns.items()}


class Stager:
    """Stages one batch of rows into `columns`."""

    def __init__(self, settings: Settings, where: str, *, served: bool) -> None:
        self._settings, self._where = settings, where
        # What a client sent the service as text, it will send as text again.
        self._served = served
        self._others: set[str] = set()
        self.columns: dict[Key, Cells] = {}

    def nested_fields(self, raw: dict[str, Cells]) -> dict[str, Cells]:
        """The fields inside columns that the settings ask for by a dotted name."""
        patterns = [name for name in stated_names(self._settings) if "." in name]
        by_loose = {loose(name): name for name in raw} if patterns else {}
        found: dict[str, Cells] = {}
        for pattern in (name for name in patterns if name not in raw):
            head, *steps = pattern.split(".")
            column = head if head in raw else by_loose.get(loose(head))
            level = {head: raw[column]} if column else {}
            for step in steps:
                level = {
                    f"{name}.{key}": inner
                    for name, cells in level.items()
                    for key, inner in self._inside(cells)
                    if fnmatch.fnmatchcase(key, step)
                }
            found |= level
        return found

    def _inside(self, cells: Cells) -> Iterator[tuple[str, Cells]]:
        if cells.is_text:
            parsed = self._parse(cells)
            for containers in (parsed.maps, parsed.lists):
                yield from spread(containers, "json", self._where).items()
        elif cells.kind == "nested":
            yield from spread(cells.array, _strings_in(cells.array), self._where).items()

    def stage(self, raw: dict[str, Cells], layout: Layout) -> None:
        self._others = set(layout.single.values())
        # Candidates show whether an action in brackets is a name, and the action shows a slate.
        first = (*CANDIDATE_ROLES, *ACTION_ROLES)
        for role in sorted(layout.single, key=lambda role: (*first, role).index(role)):
            self._single(role, layout.single[role], raw[layout.single[role]])
        for role, features in layout.flat.items():
            found = [(Key(role, (name,)), column, raw[column]) for name, column in features.items()]
            self._each_feature(found)
        for name, column in layout.extras.items():
            cells = raw[column]
            if cells.kind == "nested":
                cells = Cells.of(arrays.standard(cells.array), "string")
            self.columns[Key("", (name,), "extra")] = cells

    def _single(self, role: str, column: str, cells: Cells) -> None:
        if role in (*CANDIDATE_ROLES, *MASK_ROLES, "action_probabilities"):
            self._lists(role, column, cells)
        elif role in ACTION_ROLES:
            self._action(role, column, cells)
        elif role in (*STATE_ROLES, "metrics"):
            self._features(role, column, cells)
        elif cells.kind == "nested":
            raise self._wrong_type(column, cells, "one value a row")
        else:
            self.columns[Key(role)] = cells

    def _features(self, role: str, column: str, cells: Cells) -> None:
        """A column that holds all of a row's features, as a map or a vector."""
        if cells.is_text:
            parsed = self._parse(cells, only_vectors=True)
            self.columns[Key(role, form="broken")] = Cells(parsed.unparsed, "string")
            self._open(Key(role), column, [parsed.maps, parsed.lists], "json")
        elif cells.kind == "nested":
            self._open_typed(Key(role), column, cells)
        elif cells.kind != "null" and role == "next_state_features":
            raise self._wrong_type(column, cells, "a map or a list of features")
        elif cells.kind != "null":
            self.columns[Key(role, (column,))] = cells

    def _each_feature(self, features: list[tuple[Key, str, Cells]]) -> None:
        """Stage features, given with their columns' names. Any may be a map or a vector."""
        with_json = []
        for key, column, cells in features:
            if self._stage_ids(key, cells):
                continue
            if cells.kind == "nested":
                self._open_typed(key, column, cells)
                continue
            self.columns[key] = cells
            if not cells.is_text or self._served or len(key.path) >= MAX_DEPTH:
                continue
            if _starts_with(cells, "[") or (cells.kind != "string" and _starts_with(cells, "{")):
                with_json.append((key, column, cells))
        for _, indices, joined in end_to_end([cells for *_, cells in with_json], lambda _: "all"):
            parsed = self._parse(joined, only_vectors=True, only_bare_maps=True)
            rows = len(joined.array) // len(indices)
            for number, index in enumerate(indices):
                containers = [
                    each.slice(number * rows, rows) for each in (parsed.maps, parsed.lists)
                ]
                self._open(*with_json[index][:2], containers, "json")

    def _stage_ids(self, key: Key, cells: Cells) -> bool:
        """Mark the cells that are lists of ids. Gives whether the column needs nothing more."""
        if key.role not in (*STATE_ROLES, *CANDIDATE_ROLES, *ACTION_ROLES):
            return False
        arrow, marks = cells.array.type, key._replace(form="ids")
        is_stated = self._settings.logs.feature_types.get(key.name) == "ids"
        if arrays.is_list(arrow):
            if not is_stated and Cells.of(pa.nulls(0, arrow.value_type), "string").kind != "string":
                return False
            lists = query(
                "SELECT to_json(x)::VARCHAR AS x FROM cells", x=arrays.standard(cells.array)
            )
            self.columns[key] = Cells(lists["x"], "json")
            self.columns[marks] = Cells(pc.if_else(cells.array.is_valid(), True, None), "boolean")
            return True
        if is_stated and cells.kind != "nested":
            self.columns[key] = cells
            return True
        # A string that JSON or Parquet types as such is a category, whatever it spells.
        if cells.kind in ("csv", "json") and _starts_with(cells, "["):
            is_ids = pc.match_substring_regex(
                cells.array, r"^\[" if self._served else _LIST_OF_TEXT
            )
            if is_ids.true_count:
                self.columns[marks] = Cells(pc.if_else(is_ids, True, None), "boolean")
        return False

    def _action(self, role: str, column: str, cells: Cells) -> None:
        """Names, maps of features, or vectors."""
        if cells.kind == "nested":
            if arrays.is_list(cells.array.type) and not _is_vector(cells.array.type):
                raise InputError(f"{self._where}: {column!r} holds {cells.array.type}. {SLATES}")
            self._open_typed(Key(role), column, cells)
            return
        vectors = cells.is_text and self._action_may_be_a_list() and _starts_with(cells, "[")
        if vectors or (cells.is_text and _starts_with(cells, "{")):
            parsed = self._parse(cells)
            containers = [parsed.maps, parsed.lists] if vectors else [parsed.maps]
            if vectors and pc.match_substring_regex(parsed.lists.flatten(), '^["{]').true_count:
                raise InputError(f"{self._where}: {column!r} holds lists of items. {SLATES}")
            opened = self._open(Key(role), column, containers, "json")
            is_broken = arrays.flags(pc.starts_with(parsed.unparsed, "{"))
            broken = pc.if_else(is_broken, parsed.unparsed, None)
            self.columns[Key(role, form="broken")] = Cells(broken, "string")
            cells = Cells(pc.if_else(opened | is_broken, None, cells.array), cells.kind)
        self.columns[Key(role)] = cells

    def _action_may_be_a_list(self) -> bool:
        """An action such as "[0, 10]" is a name if the candidates or the settings say so."""
        names = self.columns.get(Key("possible_actions"))
        if self._served or self._settings.logs.feature_types.get("action") == "text":
            return False
        return not (names and names.is_text and _starts_with(names, "["))

    def _lists(self, role: str, column: str, cells: Cells) -> None:
        """A list a row: candidates, a mask, or probabilities, which may also be a map by action."""
        by_action = role == "action_probabilities"
        strings: Strings = "json" if cells.is_text else "string"
        if cells.is_text:
            lists, maps, unparsed = self._parse_lists(cells, by_action)
            self.columns[Key(role, form="broken")] = Cells(unparsed, "string")
        elif cells.kind == "null":
            return
        elif arrays.is_list(cells.array.type):
            lists, maps = arrays.plain_lists(cells.array), None
        elif cells.kind == "nested" and by_action:
            lists, maps, strings = None, cells.array, _strings_in(cells.array)
        else:
            raise self._wrong_type(column, cells, "a list")
        if maps is not None:
            for name, chances in spread(maps, strings, self._where).items():
                self.columns[Key(role, (name,))] = chances
        if lists is None:
            return
        items = Cells.of(arrays.items(lists)[1], strings)
        shape = arrays.with_items(lists, pa.nulls(len(items.array)))
        self.columns[Key(role, form="lists")] = Cells(shape, "nested")
        if role in CANDIDATE_ROLES:
            self._candidates(role, column, items)
        elif items.kind == "nested":
            raise self._wrong_type(column, cells, "a list of numbers")
        else:
            self.columns[Key(role)] = items

    def _parse_lists(
        self, cells: Cells, with_maps: bool
    ) -> tuple[pa.Array, pa.Array | None, pa.Array]:
        parsed = self._parse(cells)
        if with_maps:
            return parsed.lists, parsed.maps, parsed.unparsed
        misplaced = pc.if_else(parsed.maps.is_valid(), "{...}", None)
        return parsed.lists, None, pc.coalesce(parsed.unparsed, misplaced)

    def _candidates(self, role: str, column: str, items: Cells) -> None:
        if items.kind == "nested":
            self._open_typed(Key(role), column, items)
            return
        if items.kind == "json" and pc.match_substring_regex(items.array, r"^[\[{]").true_count:
            found = query("SELECT json_map(x) m, json_list(x) l FROM cells", x=items.array)
            opened = self._open(Key(role), column, list(found.values()), "json")
            items = Cells(pc.if_else(opened, None, items.array), "json")
        self.columns[Key(role)] = items

    def _open_typed(self, key: Key, column: str, cells: Cells) -> None:
        arrow = cells.array.type
        if arrays.is_list(arrow) and not _is_vector(arrow):
            raise self._wrong_type(column, cells, "a map of features, or a list of numbers")
        self._open(key, column, [cells.array], _strings_in(cells.array))

    def _open(
        self, key: Key, column: str, containers: list[pa.Array], strings: Strings
    ) -> np.ndarray:
        """Stage what is inside maps and vectors, of which a row has one at most. Gives which do."""
        length = pa.nulls(len(containers[0]), pa.int32())
        inner: dict[str, Cells] = {}
        for array in (array for array in containers if array.null_count < len(array)):
            sizes = pc.list_value_length(array) if arrays.is_list(array.type) else 0
            length = pc.if_else(array.is_valid(), sizes, length).cast(pa.int32())
            for name, cells in spread(array, strings, self._where, key.role).items():
                if name in inner:  # {"0": 1} in some rows and [1] in others
                    inner[name] = Cells(pc.coalesce(inner[name].array, cells.array), cells.kind)
                else:
                    inner[name] = cells
        if not inner and pa.types.is_struct(containers[0].type):
            inner = spread(containers[0], strings, self._where, key.role)
        self.columns[key._replace(form="length")] = Cells(length, "integer")
        features = [(Key(key.role, (*key.path, n)), f"{column}.{n}", inner[n]) for n in inner]
        # A field with a role of its own, such as a reward beside the features, is none of them.
        self._each_feature([each for each in features if each[1] not in self._others])
        return arrays.flags(length.is_valid())

    def _parse(
        self, cells: Cells, *, only_vectors: bool = False, only_bare_maps: bool = False
    ) -> _Parsed:
        """The JSON in text. A vector is a list that holds no text and no maps."""
        is_list = """NOT regexp_matches(j, '["{]')""" if only_vectors else "true"
        is_map = "NOT quoted" if only_bare_maps else "true"
        sql = f"""
            WITH mended AS (SELECT t, quoted, as_json(t) AS j FROM {as_text(cells.kind)}),
                 parsed AS (
                    SELECT t, CASE WHEN {is_map} THEN json_map(j) END AS maps,
                           CASE WHEN j LIKE '[%' AND {is_list} THEN json_list(j) END AS lists
                    FROM mended)
            SELECT maps, lists, CASE WHEN maps IS NOT NULL OR lists IS NOT NULL THEN NULL
                                     WHEN NOT is_missing(t) THEN ltrim(t)[:100] END AS unparsed
            FROM parsed
        """
        return _Parsed(**query(sql, x=cells.array))

    def _wrong_type(self, column: str, cells: Cells, wanted: str) -> InputError:
        return InputError(
            f"{self._where}: the column {column!r} holds {cells.array.type}, but should hold "
            f"{wanted}. Convert it, or name the fields that you need by their dotted names."
        )


def _starts_with(cells: Cells, bracket: str) -> bool:
    """Whether any cell's text does."""
    if cells.array.type != pa.string():
        return False
    starts = [bracket, f'"{bracket}'] if cells.kind == "json" else [bracket]
    return any(pc.starts_with(cells.array, start).true_count for start in starts)


def _strings_in(containers: pa.Array) -> Strings:
    # A map of strings is how a typed table mixes numbers and categories.
    return "csv" if pa.types.is_map(containers.type) else "string"


def _is_vector(arrow: pa.DataType) -> bool:
    """Whether a type is a list of numbers or booleans, or of such lists."""
    while arrays.is_list(arrow):
        arrow = arrow.value_type
    return Cells.of(pa.nulls(0, arrow), "string").kind not in ("string", "json", "nested")
