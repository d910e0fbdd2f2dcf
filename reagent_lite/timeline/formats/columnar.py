"""Feather, Arrow IPC and ORC, which Arrow reads by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
from pyarrow import feather, orc

from reagent_lite.errors import InputError
from reagent_lite.timeline.formats.converted import Converted, by_row_number, in_tables
from reagent_lite.timeline.ingest.files import LogFile


def convert_arrow(file: LogFile, magic: bytes) -> Converted:
    def open_reader(stream: IO[bytes]) -> pa.RecordBatchReader:
        if magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            return pa.RecordBatchReader.from_batches(reader.schema, batches)
        if magic.startswith(b"FEA1"):  # Feather's first version has no batches
            return feather.read_table(stream).to_reader()
        return pa.ipc.open_stream(stream)

    def tables() -> Iterator[pa.Table]:
        with _reading(file) as stream:
            for table in in_tables(open_reader(stream)):
                # The buffers are used as they are stored, and a bad offset would crash the process.
                table.validate(full=True)
                yield table

    with _reading(file) as stream:
        return Converted(by_row_number(file.label), open_reader(stream).schema, tables)


def convert_orc(file: LogFile) -> Converted:
    def tables() -> Iterator[pa.Table]:
        with _reading(file) as stream:
            reader = orc.ORCFile(stream)
            yield from in_tables(map(reader.read_stripe, range(reader.nstripes)))

    with _reading(file) as stream:
        return Converted(by_row_number(file.label), orc.ORCFile(stream).schema, tables)


@contextmanager
def _reading(file: LogFile) -> Iterator[IO[bytes]]:
    try:
        with file.reading() as stream:
            yield stream
    except UnicodeError as error:  # in a column's name
        raise InputError(f"{file.label} is damaged. Save or copy it again.") from error
