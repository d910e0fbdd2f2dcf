"""What every converter gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Converted:
    """A file's rows, which can be read more than once.

    A format with typed columns has a `schema` and gives `tables`. A format in which each value
    has a type of its own gives `lines`, so that it is typed and checked just as JSON Lines is.
    """

    locate: Callable[[int], str]
    """Where the user finds a row, counted from 1."""
    schema: pa.Schema | None = None
    tables: Callable[[], Iterator[pa.Table]] = lambda: iter(())
    lines: Callable[[], Iterator[bytes]] = lambda: iter(())
    """JSON Lines in UTF-8, in blocks of whole lines."""
    warnings: list[str] = field(default_factory=list)
    weight: str | None = None
    """The column of sampling weights, if the format says that the rows were down-sampled."""
    spreadsheet: bool = False
    """Whether people typed the cells, so that words such as N/A mark missing values."""


def by_row_number(label: str) -> Callable[[int], str]:
    return lambda row: f"{label}, row {row}"


def in_blocks(lines: Iterable[bytes]) -> Iterator[bytes]:
    block = bytearray()
    for line in lines:
        block += line + b"\n"
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def in_tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Tables of about `BLOCK_BYTES`, however small or large the batches are."""
    pending, size = [], 0
    for batch in batches:
        rows = max(1, batch.num_rows * BLOCK_BYTES // max(1, batch.nbytes))
        for start in range(0, batch.num_rows, rows):
            pending.append(batch.slice(start, rows))
            size += pending[-1].nbytes
            if size >= BLOCK_BYTES // 2:
                yield pa.Table.from_batches(pending)
                pending, size = [], 0
    if pending:
        yield pa.Table.from_batches(pending)
