"""The item table: the features of each candidate, for logs and requests that hold only ids.

Transitions, runs, bundles and the service's log folder each carry it as one JSON file.
"""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from reagent_lite.errors import InputError

MAX_ITEMS = 1_000_000
MAX_UNLISTED = 5_000
"""A row or a request without `possible_actions` has every item as a candidate, up to this many."""

BUNDLE_FILE = "items.json"
TRANSITIONS_FILE = "_items.json"  # readers of a folder of Parquet files skip such a name
LOG_FILE = ".items.json"  # hidden, so that `LOG_DIR/*` names only logs
NEW_ITEMS = "described_items"
"""The column in which the service logs the candidates that a request described by features."""


class ItemTable(msgspec.Struct, dict=True):
    """Values are typed as in transitions: a time is a number, and a list of ids is JSON text."""

    key: str
    """The column of ids, which is also a text feature."""
    types: dict[str, Literal["number", "boolean", "text"]]
    columns: dict[str, list[Any]]
    times: list[str] = []
    id_lists: list[str] = []

    @property
    def ids(self) -> list[str]:
        return self.columns[self.key]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    def features(self, row: int) -> dict[str, Any]:
        return {name: values[row] for name, values in self.columns.items()}

    @cached_property
    def content(self) -> bytes:
        """What its file holds."""
        return msgspec.json.encode(self)

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return msgspec.json.decode(content, type=cls)

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.from_bytes(file.read_bytes())
        except (OSError, msgspec.MsgspecError) as error:
            raise InputError(
                f"Cannot read the item table {file}: {error}. Restore it from a copy, or give the "
                "raw logs and set items.path."
            ) from error

    def updated(self, newer: "ItemTable") -> "ItemTable":
        """The newer table, followed by the items that only this one has."""
        dropped = [row for row, id in enumerate(self.ids) if id not in newer.row_of]
        own: Mapping[str, list[Any]] = self.columns | {newer.key: self.ids}
        columns = {}
        for name, values in newer.columns.items():
            is_known = name == newer.key or self.types.get(name) == newer.types[name]
            columns[name] = values + [own[name][row] if is_known else None for row in dropped]
        return ItemTable(newer.key, newer.types, columns, newer.times, newer.id_lists)
