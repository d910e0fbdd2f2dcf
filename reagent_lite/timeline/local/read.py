"""Reading a source in chunks, and staging each chunk as an Arrow table."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.cells import Kind
from reagent_lite.timeline.layout import resolve
from reagent_lite.timeline.limits import MAX_FEATURES
from reagent_lite.timeline.local.spread import items, key_count, spread, whole, with_items
from reagent_lite.timeline.sources import Member, Source, map_keys
from reagent_lite.timeline.sql import Dialect, select
from reagent_lite.timeline.staging import Column, Key, check_width, standard_type, unpack
from reagent_lite.timeline.tables import strings_of

CHUNK_BYTES = 32 * 2**20
# Sparse maps grow when they are spread, so a chunk is cut to about this many cells first.
_MAX_CELLS = 8_000_000

Piece = tuple[int, int, pa.Table]
"""Rows of one file: its number, how many of its rows come before, and the rows."""


def column_name(key: Key, strings: Kind) -> str:
    return json.dumps([*key, strings])


def parse_name(name: str) -> tuple[Key, Kind]:
    role, form, inner, strings = json.loads(name)
    return Key(role, form, inner), strings


def tasks(source: Source) -> Iterator[Callable[[], Iterable[Piece]]]:
    """Jobs that can run side by side, each giving some of the source's rows."""
    batch: list[Callable[[], Iterable[Piece]]] = []
    size = 0

    def run_all(jobs: list[Callable[[], Iterable[Piece]]]) -> Iterator[Piece]:
        return (piece for job in jobs for piece in job())

    for number, member in source.members.items():
        jobs = _row_groups if member.format == "parquet" else _text_blocks
        for job, job_size in jobs(number, member):
            batch.append(job)
            size += job_size
            if size >= CHUNK_BYTES:
                yield partial(run_all, batch)
                batch, size = [], 0
    if batch:
        yield partial(run_all, batch)


def _text_blocks(
    number: int, member: Member
) -> Iterator[tuple[Callable[[], Iterable[Piece]], int]]:
    before = 0
    for table in member.text_tables():
        yield partial(list, [(number, before, table)]), table.nbytes
        before += table.num_rows


def _row_groups(number: int, member: Member) -> Iterator[tuple[Callable[[], Iterable[Piece]], int]]:
    with member.file.reading() as stream:
        footer = pq.read_metadata(stream)
    # As a dictionary, a map's keys cost a small integer each and not a string.
    keys = [
        path
        for index, path in map_keys(footer).items()
        if footer.schema.column(index).physical_type == "BYTE_ARRAY"
    ]

    def read(index: int, before: int) -> Iterator[Piece]:
        group = footer.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        row_bytes = max(group.total_byte_size, 4 * values) / group.num_rows
        with member.file.reading():
            file = pq.ParquetFile(
                member.file.path,
                metadata=footer,
                read_dictionary=keys,
                buffer_size=2**20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            )
            for batch in file.iter_batches(
                int(CHUNK_BYTES / row_bytes) + 1, [index], use_threads=False
            ):
                yield number, before, pa.table(batch)
                before += batch.num_rows

    before = 0
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        if group.num_rows:
            yield partial(read, index, before), max(group.total_byte_size, 200 * group.num_rows)
        before += group.num_rows


@dataclass
class Stager:
    """Stages the chunks of one source. It is shared between threads."""

    source: Source
    settings: Settings
    names: dict[str, None] = field(default_factory=dict)
    """The source's column names, as far as they were seen."""

    def chunks(self, pieces: Iterable[Piece], db: duckdb.DuckDBPyConnection) -> Iterator[pa.Table]:
        """Staged tables, with `_file` as a number, `_row` and `_malformed`."""
        batch: list[Piece] = []
        for piece in pieces:
            batch += [piece] * (piece[2].num_rows > 0)
            if sum(table.nbytes for _, _, table in batch) >= CHUNK_BYTES / 2:
                yield from self._stage(batch, db)
                batch = []
        if batch:
            yield from self._stage(batch, db)

    def _stage(self, batch: list[Piece], db: duckdb.DuckDBPyConnection) -> Iterator[pa.Table]:
        table = pa.concat_tables(table for _, _, table in batch)
        files = np.concatenate([np.full(t.num_rows, number, np.int32) for number, _, t in batch])
        rows = np.concatenate([np.arange(t.num_rows) + before + 1 for _, before, t in batch])
        raw, malformed = self._raw(table, db)
        names = list(raw)
        for name in self.source.partition_names(names):
            numbers, inverse = np.unique(files, return_inverse=True)
            values = [self.source.members[number].file.partitions[name] for number in numbers]
            raw[name] = (pa.array(values, pa.string()).take(inverse), "cell")
        self.names |= dict.fromkeys(raw if names else ())
        columns = self._unpacked(raw, db)
        marks = {"_file": pa.array(files), "_row": pa.array(rows), "_malformed": malformed}
        yield from self._spread(columns, pa.table(marks))

    def _raw(
        self, table: pa.Table, db: duckdb.DuckDBPyConnection
    ) -> tuple[dict[str, tuple[pa.Array, Kind]], pa.Array]:
        """Each column by its own name, and the text of each row that could not be read."""
        first = self.source.first
        if first.format == "parquet":
            raw = {
                f.name: (whole(c), strings_of(f))
                for f, c in zip(table.schema, table.columns, strict=True)
            }
            return raw, pa.nulls(table.num_rows, pa.string())
        if first.format == "csv":
            cells = zip(first.columns, table.columns, strict=False)
            return {name: (whole(column), "cell") for name, column in cells}, whole(
                table["malformed"]
            )
        parsed = query(db, table, select({"m": Dialect().json_map("line")}, "chunk"))
        maps = whole(parsed["m"])
        if (width := key_count(maps)) > 3 * MAX_FEATURES:
            raise InputError(
                f"{first.file.label} has {width:,} keys; the limit is {3 * MAX_FEATURES:,}."
            )
        starts = pc.utf8_slice_codeunits(table["line"], 0, 100)
        malformed = whole(pc.if_else(maps.is_null(), starts, None))
        return {name: (column, "token") for name, column in spread(maps).items()}, malformed

    def _unpacked(
        self, raw: dict[str, tuple[pa.Array, Kind]], db: duckdb.DuckDBPyConnection
    ) -> dict[Key, tuple[pa.Array, Kind]]:
        arrays = {f"r{index}": array for index, (array, _) in enumerate(raw.values())}
        described = {
            name: Column(f"r{index}", array.type, strings)
            for index, (name, (array, strings)) in enumerate(raw.items())
        }
        layout = resolve(list(raw), self.source.roles, self.settings)
        unpacked = unpack(layout, described, Dialect(), self.source.first.file.label)
        wanted = {column.sql for column in unpacked.columns.values()} - set(arrays)
        if wanted:
            aliases = {f"p{index}": sql for index, sql in enumerate(wanted)}
            strings = {
                name: _standard(array) for name, array in arrays.items() if name in unpacked.inputs
            }
            parsed = query(db, pa.table(strings), unpacked.select(aliases, "chunk"))
            arrays |= {sql: whole(parsed[alias]) for alias, sql in aliases.items()}
        return {
            key: (arrays[column.sql], column.strings) for key, column in unpacked.columns.items()
        }

    def _spread(
        self, columns: dict[Key, tuple[pa.Array, Kind]], marks: pa.Table
    ) -> Iterator[pa.Table]:
        cells = 0
        for key, (array, _) in columns.items():
            if key.form in ("map", "maps"):
                maps = array if key.form == "map" else items(array)[1]
                width = key_count(maps)
                check_width(width, key.role, self.source.first.file.label)
                cells += width * len(maps)
        step = max(1, marks.num_rows // (1 + cells // _MAX_CELLS))
        for start in range(0, marks.num_rows, step):
            staged = dict(zip(marks.column_names, marks.slice(start, step).columns, strict=True))
            for key, (array, strings) in columns.items():
                for found, column in _spread_column(key, array.slice(start, step)):
                    staged[column_name(found, strings)] = column
            yield pa.table(staged)


def _spread_column(key: Key, array: pa.Array) -> Iterator[tuple[Key, pa.Array]]:
    if key.form == "map":
        for name, column in spread(array).items():
            yield Key(key.role, "field", name), _standard(column)
    elif key.form == "maps":
        maps = items(array)[1]
        if fields := spread(maps):
            arrays = [_standard(column) for column in fields.values()]
            structs = pa.StructArray.from_arrays(arrays, list(fields), mask=maps.is_null())
            yield key, with_items(array, structs)
    else:
        yield key, _standard(array)


def _standard(array: pa.Array) -> pa.Array:
    """The same values in a type that DuckDB reads, and that is the same in every chunk."""
    wanted = standard_type(array.type)
    return array if wanted == array.type else array.cast(wanted, safe=False)


def query(db: duckdb.DuckDBPyConnection, table: pa.Table, sql: str) -> pa.Table:
    """Run SQL on a table as `chunk`. The rows keep their order."""
    db.register("chunk", table)
    try:
        return db.sql(sql).to_arrow_table()
    finally:
        db.unregister("chunk")
