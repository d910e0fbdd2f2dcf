"""Decisions on disk, read back in buckets of whole episodes that fit in memory.

DuckDB could sort and spill whole rows itself, but for 500,000 rows of 20 features that took 3.8
CPU seconds, against 1.3 this way: SQL sees only a row number in place of each wide value, and Arrow
then gathers the values that those numbers stand for.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.timeline.dialect import select
from reagent_lite.timeline.engine import Output, Transform
from reagent_lite.timeline.episodes import NEXT
from reagent_lite.timeline.ingest.arrays import whole

SLOTS = 8192
"""Each episode hashes to a slot, and a bucket is a range of slots."""
BUCKET_BYTES = 48 * 2**20

_WIDE = {name for pair in NEXT.values() for name in pair}
_ONLY_CARRIED = ("_extra", "action_probabilities", "unit_id", "model_version", "ds", "_file")


@dataclass(frozen=True)
class Chunk:
    """A batch of `decisions` in an Arrow file, sorted by its column `_slot`."""

    path: Path
    bounds: NDArray[np.int32]
    """Where the rows of each slot start, and where the last ends."""
    size: int

    @classmethod
    def write(cls, table: pa.Table, path: Path) -> "Chunk":
        slots = table["_slot"].to_numpy()
        table = table.take(np.argsort(slots, kind="stable"))
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        bounds = np.concatenate([[0], np.cumsum(np.bincount(slots, minlength=SLOTS))])
        return cls(path, bounds.astype(np.int32), table.get_total_buffer_size())

    def read(self, slots: range) -> pa.Table:
        """The rows of a range of slots."""
        start, stop = self.bounds[slots.start], self.bounds[slots.stop]
        with pa.memory_map(str(self.path)) as mapped:
            table = pa.ipc.open_file(mapped).read_all()
        # A copy, so that the file is unmapped at once. The kernel maps far more than the pages
        # that are touched, and a bucket's share of every chunk would then take gigabytes.
        return table.take(np.arange(start, stop))


def split(chunks: Sequence[Chunk]) -> list[range]:
    """Ranges of slots that hold about the same number of bytes, and at least one row."""
    by_slot = np.zeros(SLOTS)
    for chunk in chunks:
        by_slot += np.diff(chunk.bounds) * (chunk.size / chunk.bounds[-1])
    filled = np.cumsum(by_slot)
    count = int(filled[-1] // BUCKET_BYTES) + 1
    cuts = np.searchsorted(filled, filled[-1] * np.arange(1, count) / count)
    pairs = itertools.pairwise(sorted({0, *cuts.tolist(), SLOTS}))
    return [range(start, stop) for start, stop in pairs if by_slot[start:stop].any()]


def is_narrow(column: str) -> bool:
    """Whether the episode rules look at the values in a column of `decisions`."""
    return column not in _WIDE and not column.startswith(_ONLY_CARRIED)


def narrow(rows: pa.Table) -> pa.Table:
    """What SQL sees of a bucket. A row's own next values are numbered after all the logged ones."""
    columns = {name: rows[name] for name in rows.column_names if is_narrow(name)}
    numbers = np.arange(len(rows), dtype=np.int32)
    for logged, own in NEXT.values():
        for name, first in ((logged, 0), (own, len(rows))):
            if name in rows.column_names:
                columns[name] = pa.array(numbers + first, mask=rows[name].is_null().to_numpy())
    # Integers sort faster than ids do. Episodes are written in the order of their ids.
    columns["_episode"] = pc.dictionary_encode(whole(rows["_episode"])).indices
    ids = pc.dictionary_encode(whole(rows["mdp_id"]))
    columns["mdp_id"] = pc.rank(ids.dictionary).cast(pa.int32()).take(ids.indices).fill_null(0)
    return pa.table(columns | {"_number": numbers})


def used(transform: Transform) -> list[str]:
    """Every name that the outputs and the tallies mention."""
    texts = ["_number", *transform.tallies.values()]
    for output in filter(None, [transform.transitions, transform.set_aside]):
        texts += [output.where, *output.columns.values()]
    return sorted(set(re.findall(r"\w+", " ".join(texts))))


def gather(db: duckdb.DuckDBPyConnection, output: Output, rows: pa.Table) -> dict[str, pa.Array]:
    """The columns of an output, from the table `result` and the bucket that it was made of."""
    logged = set(rows.column_names)
    computed = {name: sql for name, sql in output.columns.items() if sql not in logged}
    aliases = {name: f"c{index}" for index, name in enumerate(computed)}
    selected = {aliases[name]: sql for name, sql in computed.items()}
    selected["_number"] = "_number"
    selected["_order"] = "(CAST(mdp_id AS BIGINT) << 32) + sequence_number_ordinal"
    found = db.sql(select(selected, f"result WHERE {output.where}")).to_arrow_table()
    found = found.take(np.argsort(found["_order"].to_numpy())).combine_chunks()
    columns = {}
    for name, sql in output.columns.items():
        if sql == "NULL":
            columns[name] = pa.nulls(len(found))
        elif name not in computed:
            columns[name] = rows[sql].take(found["_number"])
        elif name in NEXT:
            parts = [whole(rows[source]) for source in NEXT[name] if source in logged]
            columns[name] = pa.chunked_array(parts).take(found[aliases[name]])
        else:
            columns[name] = found[aliases[name]]
    return columns


def merge(tallies: Mapping[str, str], by_bucket: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The tallies of all buckets as one, given the SQL of each."""
    merged: dict[str, Any] = {}
    for name, sql in tallies.items():
        values = [found[name] for found in by_bucket if found[name] is not None]
        if sql.startswith("min("):
            merged[name] = min(values, default=None)
        elif sql.startswith("max("):
            merged[name] = max(values, default=None)
        else:
            merged[name] = sum(values)
    return merged
