"""Staged chunks on disk, each sorted by a hash of its episodes, so that any range can be read."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reagent_lite.timeline.local.read import parse_name
from reagent_lite.timeline.local.spread import items, whole, with_items
from reagent_lite.timeline.staging import Column, Key

SLOTS = 8192


@dataclass(frozen=True)
class Chunk:
    path: Path
    schema: pa.Schema
    bounds: NDArray[np.int32]
    """Where the rows of each slot start, and where the last ends."""
    size: int
    rows_by_file: dict[int, int]

    @classmethod
    def write(cls, table: pa.Table, slots: NDArray[np.uint16], folder: Path) -> "Chunk":
        table = table.take(np.argsort(slots, kind="stable"))
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".arrow", delete=False) as reserved:
            path = Path(reserved.name)
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        bounds = np.concatenate([[0], np.cumsum(np.bincount(slots, minlength=SLOTS))])
        numbers, counts = np.unique(table["_file"].to_numpy(), return_counts=True)
        by_file = dict(zip(numbers.tolist(), counts.tolist(), strict=True))
        return cls(path, table.schema, bounds.astype(np.int32), table.nbytes, by_file)

    def read(self, slots: range) -> pa.Table:
        """The rows of a range of slots, mapped and not copied."""
        start, stop = self.bounds[slots.start], self.bounds[slots.stop]
        with pa.memory_map(str(self.path)) as mapped:
            return pa.ipc.open_file(mapped).read_all().slice(start, stop - start)


@dataclass
class Spilled:
    """One source, as a view with the columns c0, c1, ... of all its chunks."""

    chunks: list[Chunk]
    labels: pa.Array
    starts: NDArray[np.int64]
    """The label, and the position of the first row, of each file."""
    schema: pa.Schema = field(init=False)

    def __post_init__(self) -> None:
        self.schema = pa.unify_schemas([chunk.schema for chunk in self.chunks])
        self._staged = [each for each in self.schema if not each.name.startswith("_")]

    def columns(self) -> dict[Key, Column]:
        named = ((parse_name(each.name), each.type) for each in self._staged)
        return {
            key: Column(f"c{index}", arrow, strings)
            for index, ((key, strings), arrow) in enumerate(named)
        }

    def bytes_by_slot(self) -> NDArray[np.float64]:
        """What each slot takes in memory, where a missing value takes as much as a number."""
        sizes = (
            np.diff(chunk.bounds) * max(chunk.size / chunk.bounds[-1], 8.0 * len(self.schema))
            for chunk in self.chunks
        )
        return sum(sizes, np.zeros(SLOTS))

    def read(self, slots: range) -> pa.Table:
        found = (
            chunk for chunk in self.chunks if chunk.bounds[slots.start] < chunk.bounds[slots.stop]
        )
        return self._view([chunk.read(slots) for chunk in found])

    def stream(self) -> pa.RecordBatchReader:
        def batches() -> Iterator[pa.RecordBatch]:
            for chunk in self.chunks:
                yield from self._view([chunk.read(range(SLOTS))]).to_batches(16_384)

        return pa.RecordBatchReader.from_batches(self._view([]).schema, batches())

    def _view(self, tables: Sequence[pa.Table]) -> pa.Table:
        table = pa.concat_tables([self.schema.empty_table(), *tables], promote_options="default")
        files, rows = table["_file"].to_numpy(), table["_row"].to_numpy()
        columns = {
            "_file": pa.DictionaryArray.from_arrays(files, self.labels),
            "_row": rows,
            "_position": self.starts[files] + rows - 1,
            "_malformed": table["_malformed"],
        }
        for index, each in enumerate(self._staged):
            column = table[each.name]
            if parse_name(each.name)[0].form == "maps":
                column = named(column, [f"f{n}" for n in range(each.type.value_type.num_fields)])
            columns[f"c{index}"] = column
        return pa.table(columns)


def named(column: pa.Array | pa.ChunkedArray, names: Sequence[str]) -> pa.Array:
    """Structs, or lists of them, with other names for their fields."""
    array = whole(column)
    if not pa.types.is_struct(array.type):
        return with_items(array, named(items(array)[1], names))
    mask = array.is_null() if array.null_count else None
    return pa.StructArray.from_arrays(
        [array.field(n) for n in range(len(names))], list(names), mask=mask
    )
