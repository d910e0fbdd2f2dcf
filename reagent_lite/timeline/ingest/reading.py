"""Reading a source's files in batches of raw columns, as jobs that can run side by side."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from reagent_lite.timeline.ingest import text
from reagent_lite.timeline.ingest.arrays import whole
from reagent_lite.timeline.ingest.cells import Cells, query
from reagent_lite.timeline.ingest.columns import distinct
from reagent_lite.timeline.ingest.files import is_uri
from reagent_lite.timeline.ingest.sources import Member, Source
from reagent_lite.timeline.ingest.staging import spread

BATCH_BYTES = 32 * 2**20
_WIDE = 500  # each column of a batch has a fixed cost, so wider tables get larger batches


class Piece(NamedTuple):
    """Consecutive rows of one file."""

    file: int
    rows: pa.Table


Read = Callable[[], Iterable[Piece]]


def read_jobs(source: Source, scratch: Path) -> Iterator[Callable[[], Iterator[list[Piece]]]]:
    """Jobs that each give batches of rows, in order. Small files share a batch."""
    reads: list[Read] = []
    size = 0
    for number, member in source.members.items():
        for read, read_size in _reads(number, member, scratch):
            reads.append(read)
            size += read_size
            if size >= BATCH_BYTES / 4:
                yield partial(_batches, reads)
                reads, size = [], 0
    if reads:
        yield partial(_batches, reads)


def _batches(reads: list[Read]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in (piece for read in reads for piece in read() if piece.rows.num_rows):
        batch.append(piece)
        size += piece.rows.get_total_buffer_size()
        if size >= BATCH_BYTES / 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _batch_bytes(width: float) -> int:
    return int(BATCH_BYTES * min(max(1, width / _WIDE), 4))


def _reads(number: int, member: Member, scratch: Path) -> Iterator[tuple[Read, int]]:
    """Ways to read each part of a file, with about how many bytes it has."""

    def ready(table: pa.Table) -> tuple[Read, int]:
        return (lambda: [Piece(number, table)]), table.nbytes

    def split(header: text.Header, block: text.Block) -> list[Piece]:
        return [Piece(number, text.csv_rows(block, header, member.file.label, scratch))]

    if member.format == "parquet":
        yield from _row_groups(number, member)
    elif member.converted and member.format == "arrow":
        yield from map(ready, member.converted.tables())
    elif header := member.header:
        size = _batch_bytes(len(header.names)) // 4
        for block in text.blocks(member.file, member.encoding, size, header.lines):
            yield partial(split, header, block), len(block.text)
    else:
        own = (block.text for block in text.blocks(member.file, member.encoding, BATCH_BYTES // 4))
        for lines in member.converted.lines() if member.converted else own:
            yield ready(pa.table({"line": text.json_lines(lines)}))


def _row_groups(number: int, member: Member) -> Iterator[tuple[Read, int]]:
    file = member.file
    with file.reading() as stream:
        footer = pq.read_metadata(stream)
    # As a dictionary, a map's keys cost a small integer each and not a string.
    leaves = map(footer.schema.column, range(footer.num_columns))
    ends = (".key_value.key", ".entries.key", ".map.key")
    keys = [c.path for c in leaves if c.path.endswith(ends) and c.physical_type == "BYTE_ARRAY"]

    def read(index: int) -> Iterator[Piece]:
        group = footer.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        row_bytes = max(group.total_byte_size, 4 * values) / group.num_rows
        rows = int(_batch_bytes(values / group.num_rows) / row_bytes) + 1
        with file.reading() as stream:
            parquet = pq.ParquetFile(
                stream if is_uri(file.path) else file.path,
                metadata=footer,
                read_dictionary=keys,
                buffer_size=2**20 if footer.num_columns < _WIDE else 2**16,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            )
            for batch in parquet.iter_batches(rows, [index], use_threads=False):
                yield Piece(number, pa.table(batch))

    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        if group.num_rows:
            yield partial(read, index), max(group.total_byte_size, 200 * group.num_rows)


def raw_columns(source: Source, pieces: list[Piece]) -> tuple[dict[str, Cells], pa.Array]:
    """Each column of a batch by its own name, and the text of each row that could not be split."""
    first, table = source.first, pa.concat_tables(piece.rows for piece in pieces)
    columns = [whole(column) for column in table.columns]
    if first.format == "json":
        maps = query("SELECT json_map(x) AS maps FROM cells", x=columns[0])["maps"]
        raw = spread(maps, "json", first.file.label)
        malformed = pc.if_else(maps.is_null(), columns[0], None)
    elif first.format == "csv":
        *columns, malformed = columns
        raw = dict(zip(distinct(first.columns), (Cells(c, "csv") for c in columns), strict=True))
    else:
        typed = (Cells.of(column, "string") for column in columns)
        raw = dict(zip(distinct(first.columns), typed, strict=True))
        malformed = pa.nulls(table.num_rows, pa.string())
    for name in (name for name in first.file.partitions if name not in raw):
        values = (source.members[piece.file].file.partitions[name] for piece in pieces)
        repeated = (
            pa.repeat(pa.scalar(value, pa.string()), piece.rows.num_rows)
            for value, piece in zip(values, pieces, strict=True)
        )
        raw[name] = Cells(pa.concat_arrays(list(repeated)), "csv")
    return raw, malformed
