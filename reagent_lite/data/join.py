"""Putting each item's features in place of its id, in memory, as transitions are read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Ints, offsets_of, owners_of
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.items import NEW_ITEMS, ItemTable
from reagent_lite.data.values import to_text

JOINED_COLUMNS = ("action", "action_index", "possible_actions", "possible_next_actions")
"""These are read with `ID_COLUMNS`, and then hold what parametric transitions do."""
ID_COLUMNS = ("action", "possible_actions", NEW_ITEMS)

_ARROW_TYPES = {"number": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}


def item_structs(items: ItemTable, columns: Mapping[str, Sequence[Any]] | None = None) -> Any:
    """The table, or other columns of its features, as an array of structs."""
    columns = columns or items.columns
    fields = [pa.array(columns[name], _ARROW_TYPES[kind]) for name, kind in items.types.items()]
    return pa.StructArray.from_arrays(fields, list(items.types))


def described_items(cell: Any) -> list[dict[str, Any]]:
    """The maps in one row's `described_items`, which a text log gives as JSON."""
    return list(json.loads(cell) if isinstance(cell, str) else cell or ())


class ItemJoin:
    def __init__(self, items: ItemTable) -> None:
        self._items, self._structs = items, item_structs(items)

    def join(self, table: pa.Table, wanted: Sequence[str]) -> pa.Table:
        """The `wanted` columns, from a table that has those and the `ID_COLUMNS`."""
        structs, new_rows = self._with_new_items(table)
        action = self._rows(table["action"], np.arange(len(table) + 1), new_rows)
        offsets, candidates = self._candidates(table, new_rows)
        matches = np.flatnonzero(candidates == action.repeat(np.diff(offsets)))
        joined = {"action": structs.take(action), "action_index": matches - offsets[:-1]}
        if "possible_actions" in wanted:
            joined["possible_actions"] = _lists(offsets, structs.take(candidates))
        if "possible_next_actions" in wanted:
            # Only those of an episode's last row are ever used.
            ends = pc.or_(table["terminal"], table["truncated"])
            ids = pc.if_else(ends, table["possible_next_actions"], None)
            offsets = offsets_of(_lengths(ids))
            rows = self._rows(pc.list_flatten(ids), offsets, new_rows)
            joined["possible_next_actions"] = _lists(offsets, structs.take(rows))
        return pa.table({name: joined[name] if name in joined else table[name] for name in wanted})

    def _candidates(
        self, table: pa.Table, new_rows: Mapping[int, Mapping[str, int]]
    ) -> tuple[Ints, Ints]:
        """Each row's candidates. A row that lists none has every item."""
        count, lengths = len(self._structs), np.zeros(len(table), np.int64)
        if "possible_actions" in table.column_names:
            lengths = _lengths(table["possible_actions"])
        offsets = offsets_of(np.where(lengths > 0, lengths, count))
        is_listed = (lengths > 0)[owners_of(offsets)]
        candidates = np.empty(offsets[-1], np.int64)
        if lengths.any():
            ids = pc.list_flatten(table["possible_actions"])
            candidates[is_listed] = self._rows(ids, offsets_of(lengths), new_rows)
        candidates[~is_listed] = np.tile(np.arange(count), np.count_nonzero(lengths == 0))
        return offsets, candidates

    def _rows(self, ids: Any, offsets: Ints, new_rows: Mapping[int, Mapping[str, int]]) -> Ints:
        """The index of each id's features. A row's own description comes before the table's."""
        found = pc.index_in(ids, self._structs.field(self._items.key))
        rows = to_numpy(found.fill_null(len(self._structs)), np.int64).copy()
        for row, described in new_rows.items():
            for index in range(offsets[row], offsets[row + 1]):
                rows[index] = described.get(ids[index].as_py(), rows[index])
        return rows

    def _with_new_items(self, table: pa.Table) -> tuple[Any, dict[int, dict[str, int]]]:
        """The items, one with no features, and those that rows describe; and by row, their ids."""
        described: list[dict[str, Any]] = [{}]
        new_rows: dict[int, dict[str, int]] = {}
        cells = table[NEW_ITEMS].to_pylist() if NEW_ITEMS in table.column_names else []
        for row, cell in enumerate(cells):
            for item in described_items(cell):
                of_row = new_rows.setdefault(row, {})
                of_row[item["id"]] = len(self._structs) + len(described)
                described.append(item["features"] | {self._items.key: item["id"]})
        columns = {
            name: [_typed(item.get(name), kind) for item in described]
            for name, kind in self._items.types.items()
        }
        return pa.concat_arrays([self._structs, item_structs(self._items, columns)]), new_rows


def _typed(value: Any, kind: str) -> Any:
    """A logged value in the table's type. One that cannot be is missing."""
    if value is None:
        return None
    if kind == "text":
        return json.dumps(value) if isinstance(value, list) else to_text(value)
    if not isinstance(value, int | float):
        return None
    return bool(value) if kind == "boolean" else float(value)


def _lengths(lists: Any) -> Ints:
    return to_numpy(pc.list_value_length(lists).fill_null(0), np.int64)


def _lists(offsets: Ints, structs: Any) -> Any:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), structs)
