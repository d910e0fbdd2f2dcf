"""Writing rows of logs in the format that a file's name asks for."""

import csv
import io
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, atomic_file

Rows = list[dict[str, Any]]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def write_logs(chunks: Iterable[Rows], output: PathLike) -> None:
    """Write rows that all have the same keys. The name is checked before a chunk is asked for."""
    name = Path(Path(output).name.lower())
    compression = _COMPRESSIONS.get(name.suffix)
    suffix = Path(name.stem).suffix if compression else name.suffix
    is_parquet = suffix in (".parquet", ".pq") and not compression
    if not is_parquet and suffix not in (".csv", ".jsonl", ".ndjson", ".json"):
        raise InputError(
            f"The name {output} does not say which format to write. End it in .parquet, .jsonl or "
            ".csv; the last two may be followed by .gz, .bz2 or .zst."
        )
    with atomic_file(output) as file:
        if is_parquet:
            return _write_parquet(chunks, file)
        with pa.output_stream(file, compression=compression) as stream:
            for number, rows in enumerate(chunks):
                stream.write(_csv(rows, header=number == 0) if suffix == ".csv" else _lines(rows))
    return None


def _write_parquet(chunks: Iterable[Rows], file: Path) -> None:
    # A column's type is known only at the end: a rare feature may be null in every early chunk.
    tables = [pa.Table.from_pylist(rows) for rows in chunks]
    table = pa.concat_tables(tables, promote_options="permissive")
    empty = [column.name for column in table.schema if pa.types.is_null(column.type)]
    pq.write_table(table.drop_columns(empty), file, row_group_size=100_000)


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _lines(rows: Rows) -> bytes:
    filled = ({key: value for key, value in row.items() if value is not None} for row in rows)
    return b"\n".join(map(_json, filled)) + b"\n"


def _csv(rows: Rows, *, header: bool) -> bytes:
    text = io.StringIO()
    cells = ([_cell(value) for value in row.values()] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(chain([list(rows[0])] * header, cells))
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    return _json(value).decode() if isinstance(value, dict | list | bool) else value
