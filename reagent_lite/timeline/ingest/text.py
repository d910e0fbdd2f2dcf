"""Splitting CSV and JSON Lines into rows of text. No value is interpreted here."""

import csv
import io
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.errors import InputError
from reagent_lite.timeline.ingest.arrays import flags, whole
from reagent_lite.timeline.ingest.cells import literal, query
from reagent_lite.timeline.ingest.files import MAX_LINE_BYTES, LogFile, decompressed

_TITLE_LINES = 50
_LONGEST_CELL = 2**20  # how far a block is extended in search of a closing quote


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: tuple[str, ...]
    lines: int
    """How many lines come before the data: any title, and the header itself."""


class Block(NamedTuple):
    text: bytes
    """Whole lines, in UTF-8 and with \\n at their ends."""
    line: int
    """The number of the first."""


def blocks(file: LogFile, encoding: str, size: int, skip: int = 0) -> Iterator[Block]:
    """A file after its first `skip` lines, about `size` characters at a time."""
    # A torn last line of the service's may stop inside a character. Elsewhere an invalid byte is
    # carried as a surrogate to `encode` below, where its line is known.
    errors = "replace" if file.service else "surrogateescape"
    line = 1 + skip
    with file.reading() as raw:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        stream = io.TextIOWrapper(decompressed(raw), codec, errors)
        try:
            for _ in range(skip):
                stream.readline()
            while text := stream.read(size):
                text += _rest_of_record(stream, text, f"{file.label}, line", line)
                # Files that were joined end to end each bring their byte order mark.
                text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff")
                yield Block(text.encode(), line)
                line += text.count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError):
                line += error.object.count("\n", 0, error.start)
            raise InputError(
                f"{file.label}, line {line}: the text is not valid {encoding}. "
                "Save the file as UTF-8, or give its real encoding as logs.encoding."
            ) from error


def _rest_of_record(stream: io.TextIOWrapper, text: str, where: str, line: int) -> str:
    """The rest of the last line of `text`, and of a quoted cell that is open at its end."""
    rest = [stream.readline(MAX_LINE_BYTES)]
    if len(text) - text.rfind("\n") + len(rest[0]) > MAX_LINE_BYTES:
        line += text.count("\n")
        raise InputError(
            f"{where} {line}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "Logs hold one decision a line."
        )
    quotes, added = text.count('"') + rest[0].count('"'), 0
    while quotes % 2 and rest[-1] and added < _LONGEST_CELL:
        rest.append(stream.readline(MAX_LINE_BYTES))
        quotes, added = quotes + rest[-1].count('"'), added + len(rest[-1])
    return "".join(rest)


def find_header(start: bytes, known: Callable[[str], bool], delimiter: str | None) -> Header | None:
    """The line and the separator that give the most known column names, or else the most words.

    DuckDB's sniffer knows no names, so it can take a title that a spreadsheet padded with
    separators for the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    best, best_score = None, (0, 0)
    for number, line in enumerate(start.split(b"\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        for mark in delimiter or ",;\t|":
            cells = next(csv.reader([line.decode()], delimiter=mark, skipinitialspace=True), [])
            names = tuple(cell.strip() for cell in cells)
            hits = sum(map(known, set(names)))
            words = sum(any(map(str.isalpha, name)) for name in names)
            score = (hits, 0) if hits > 1 else (0, words or any(names))
            if score > best_score:
                best, best_score = Header(mark, names, number), score
        if best_score[0] > 2:
            break
    return best


def json_lines(text: bytes) -> pa.Array:
    """The lines that are not blank."""
    lines = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
    lines = pc.ascii_trim_whitespace(lines)
    return lines.filter(pc.not_equal(lines, ""))


def csv_rows(block: Block, header: Header, label: str, scratch: Path) -> pa.Table:
    """A block's trimmed cells, null where empty, and last the text of each malformed row.

    Empty rows and repeats of the header are left out.
    """
    width = len(header.names)
    text = block.text
    if header.delimiter == " ":  # columns that are lined up with runs of spaces
        text = re.sub(rb'(?m)("[^"]*")|^ +| +(?= |$)', rb"\1", text)
    elif b'  "' in text:  # DuckDB allows only one space before a quote
        delimiter = re.escape(header.delimiter.encode())
        text = re.sub(rb'(?m)(^|%b)  +"' % delimiter, rb'\1"', text)
    table = _read_csv(text, header.delimiter, width, scratch)
    if table is None:
        # Either a quote is not closed, which `_records` reports, or a row has too many cells.
        widest = max((len(cells) for _, cells in _records(block, header, label)), default=0)
        table = _read_csv(text, header.delimiter, max(width + 1, widest), scratch)
    if table is None:
        raise InputError(f"{label} is not valid CSV from line {block.line} on. Check its quotes.")

    # All cells as one array, so that a wide table costs no more than a long one.
    rows = table.num_rows
    cells = pc.ascii_trim(pa.concat_arrays([whole(column) for column in table.columns]), " ")
    filled = flags(pc.not_equal(cells, "")).reshape(table.num_columns, rows)
    last = max(index for index, name in enumerate(header.names) if name)
    malformed = flags(cells.slice(last * rows, rows).is_null()) | filled[width:].any(axis=0)
    keep, shown = np.asarray(filled.any(axis=0)), pa.nulls(rows, pa.string())
    if malformed.any():
        joined = pc.binary_join_element_wise(*table.columns, header.delimiter, null_handling="skip")
        shown = pc.if_else(malformed, whole(joined), None)
        keep &= ~flags(pc.utf8_is_space(shown))
    for row in np.flatnonzero(flags(pc.equal(cells.slice(last * rows, rows), header.names[last]))):
        keep[row] = cells[row::rows].to_pylist()[:width] != list(header.names)

    usable = (filled & ~malformed).ravel()
    cells = cells if usable.all() else pc.if_else(usable, cells, None)
    columns = [cells.slice(index * rows, rows) for index in range(width)]
    table = pa.Table.from_arrays([*columns, shown], [*header.names, ""])
    return table if keep.all() else table.filter(keep)


def _read_csv(text: bytes, delimiter: str, width: int, scratch: Path) -> pa.Table | None:
    """Every cell as text, with null for those that a short row lacks. None if DuckDB cannot."""
    # DuckDB drops all that follows a quote that is never closed, so a last line must come back.
    text += b"\nend\n"
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(width))
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".csv") as copy:
        copy.write(text)
        copy.flush()
        path = re.sub(r"[*?\[]", r"[\g<0>]", copy.name)  # DuckDB takes every path for a glob
        sql = f"""
            FROM read_csv(
                {literal(path)}, columns = {{{columns}}}, delim = {literal(delimiter)},
                quote = '"', escape = '"', new_line = '\\n', header = false, auto_detect = false,
                nullstr = chr(10), allow_quoted_nulls = false, null_padding = true,
                parallel = false, hive_partitioning = false,
                max_line_size = {len(text)}, buffer_size = {len(text) + 16}
            )
        """
        try:
            table = pa.table(query(sql))
        except duckdb.InvalidInputException:
            return None
    return table[:-1] if table["c0"][-1:].to_pylist() == ["end"] else None


def _records(block: Block, header: Header, label: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row of `csv_rows`, for messages: DuckDB counts no lines."""
    # Spaces after a closing quote are harmless, and `strict` is for quotes that never close.
    text = re.sub(f'" +(?=[\n{re.escape(header.delimiter)}]|$)', '"', block.text.decode())
    lines = io.StringIO(text, newline="\n")
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = block.line
    try:
        for cells in reader:
            if "".join(cells).strip() and tuple(c.strip(" ") for c in cells) != header.names:
                yield line, cells
            line = block.line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{label}, line {line}: a quote is not closed where its cell ends ({error}). "
            "Double each quote inside a quoted cell."
        ) from error


def line_of(file: LogFile, encoding: str, header: Header | None, row: int) -> int:
    """The line on which a row starts, counting both from 1."""
    content = blocks(file, encoding, 2**22, header.lines if header else 0)
    if header:
        numbers = (line for block in content for line, _ in _records(block, header, file.label))
    else:
        lines = (pair for text, first in content for pair in enumerate(io.BytesIO(text), first))
        numbers = (number for number, line in lines if line.strip())
    return next(itertools.islice(numbers, row - 1, None), row)
