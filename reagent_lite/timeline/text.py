"""CSV and JSON Lines as people save them: encodings, line ends, separators and titles."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from reagent_lite.errors import InputError
from reagent_lite.timeline.files import LogFile, decompressed
from reagent_lite.timeline.limits import MAX_LINE_BYTES

BLOCK_BYTES = 8 * 2**20
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8"}
_TITLE_LINES = 50


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: tuple[str, ...]
    lines: int
    """How many lines come before the data: any title, and the header itself."""


def detect_encoding(head: bytes) -> str:
    for mark, encoding in _BOMS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:200:2].count(0), head[1:200:2].count(0)
    if max(even, odd) > len(head[:200]) / 4 and min(even, odd) < 5:
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.isascii():
        return "utf-8"
    # One damaged byte among sound UTF-8 is damage, which `blocks` reports, not another encoding.
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    damaged = text.count("\ufffd") - head.count("\ufffd".encode())
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return "cp1252" if damaged > sound else "utf-8"


def blocks(file: LogFile, encoding: str, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The file as UTF-8 with \\n line ends, in blocks of whole lines."""
    # The service writes UTF-8, but a torn last line may stop inside a character.
    decoder = codecs.getincrementaldecoder(encoding)("replace" if file.service else "strict")
    rest, lines, first = b"", 0, True
    with file.reading() as raw:
        stream = decompressed(raw)
        while True:
            read = stream.read(size)
            try:
                unchanged = encoding == "utf-8" and read.isascii() and not decoder.getstate()[0]
                data = rest + (read if unchanged else decoder.decode(read, not read).encode())
            except UnicodeError as error:
                line = lines + read[: getattr(error, "start", 0)].count(b"\n") + 1
                raise InputError(
                    f"{file.label}, line {line}: the text is not valid {encoding}. "
                    "Save the file as UTF-8, or set logs.encoding."
                ) from error
            if first:
                data, first = data.removeprefix(codecs.BOM_UTF8), False
            # A last \r may be half of a \r\n.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if read else len(data)
            block, rest = data[:end], data[end:]
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if max(len(rest), block.find(b"\n")) > MAX_LINE_BYTES:
                raise InputError(
                    f"{file.label}, line {lines + 1}: the line is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MiB. Logs hold one decision a line."
                )
            if block:
                lines += block.count(b"\n")
                yield block
            if not read:
                return


def find_header(block: bytes, known: Callable[[str], bool], delimiter: str | None) -> Header | None:
    """The line and separator that give the most known column names; failing that, words."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    best, best_score = None, (0, 0)
    for number, line in enumerate(block.split(b"\n", _TITLE_LINES)[:_TITLE_LINES], 1):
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


def json_lines(block: bytes) -> pa.Table:
    """The lines that are not blank, in a column `line`."""
    lines = pc.split_pattern(pa.array([block], pa.string()), "\n").flatten()
    lines = pc.ascii_trim_whitespace(lines)
    return pa.table({"line": lines.filter(pc.not_equal(lines, ""))})


def csv_tables(file: LogFile, content: Iterator[bytes], header: Header) -> Iterator[pa.Table]:
    """The rows that are not empty, as trimmed text in c0, c1, ..., and `malformed`."""
    line = header.lines
    for block in (rest := after_header(content, header)):
        table = parse_plain(block, header)
        if table is None:
            yield _from_records([], header)  # there is a first table even if no row follows
            records = _records(file, itertools.chain([block], rest), header, line)
            while batch := list(itertools.islice(records, 1 + 500_000 // len(header.names))):
                yield _from_records([cells for _, cells in batch], header)
            return
        line += block.count(b"\n")
        yield table


def after_header(content: Iterator[bytes], header: Header) -> Iterator[bytes]:
    yield b"".join(next(content).split(b"\n", header.lines)[header.lines :])
    yield from content


def parse_plain(block: bytes, header: Header) -> pa.Table | None:
    """Parse a block fast, or give None if it has anything on which CSV parsers disagree."""
    if not block.strip():
        return _from_records([], header)
    if b"\0" in block or (b'"' in block and _has_loose_quotes(block, header)):
        return None
    names = [f"c{index}" for index in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return _tidied(table.columns, pa.nulls(table.num_rows, pa.string()), header)


def _has_loose_quotes(block: bytes, header: Header) -> bool:
    """Whether a quote spans lines, or does not touch the edge of its cell."""
    data = np.frombuffer(b"\n" + block + b"\n", np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    if (np.searchsorted(quotes, np.flatnonzero(data == ord("\n"))) % 2).any():
        return True
    outside = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]])
    return not np.isin(outside, list(f'\n"{header.delimiter}'.encode())).all()


def _records(
    file: LogFile, content: Iterable[bytes], header: Header, before: int
) -> Iterator[tuple[int, list[str]]]:
    lines = (line for block in content for line in io.StringIO(block.decode(), newline="\n"))
    # Spaces after a closing quote are harmless, and `strict` is for quotes that never close.
    padding = re.compile(f'" +(?=[\n{re.escape(header.delimiter)}]|$)')
    lines = (_unpadded(line, padding) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    start = before + 1
    try:
        for cells in reader:
            trimmed = tuple(cell.strip(" ") for cell in cells)
            if "".join(cells).strip() and trimmed != header.names:
                yield start, cells
            start = before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.label}, line {start}: a quote is not closed where its cell ends ({error}). "
            "Double each quote inside a quoted cell."
        ) from error


def _unpadded(line: str, padding: re.Pattern[str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        closes = line.count('"', 0, match.start()) % 2 == 1
        return '"' if closes else match[0]

    return padding.sub(replacement, line)


def _from_records(records: list[list[str]], header: Header) -> pa.Table:
    width = len(header.names)
    named = max(index for index, name in enumerate(header.names) if name) + 1
    sound = [len(cells) >= named and not "".join(cells[width:]).strip() for cells in records]
    malformed = [
        None if ok else header.delimiter.join(cells)
        for ok, cells in zip(sound, records, strict=True)
    ]
    rows = [(cells * ok + [""] * width)[:width] for ok, cells in zip(sound, records, strict=True)]
    columns = list(zip(*rows, strict=True)) or [()] * width
    arrays = [pa.array(column, pa.string()) for column in columns]
    return _tidied(arrays, pa.array(malformed, pa.string()), header)


def _tidied(columns: list[pa.Array], malformed: pa.Array, header: Header) -> pa.Table:
    """Trim cells, make empty ones null, and drop empty rows and repeats of the header."""
    cells, filled, differs = {}, malformed.is_valid(), malformed.is_valid()
    for index, (column, name) in enumerate(zip(columns, header.names, strict=True)):
        column = pc.ascii_trim(column, " ")
        has_text = pc.not_equal(column, "")
        filled = pc.or_(filled, has_text)
        if not pc.all(differs).as_py():
            differs = pc.or_(differs, pc.not_equal(column, name))
        cells[f"c{index}"] = (
            column if pc.all(has_text).as_py() else pc.if_else(has_text, column, None)
        )
    table, keep = pa.table(cells | {"malformed": malformed}), pc.and_(filled, differs)
    return table if pc.all(keep).as_py() else table.filter(keep)


def line_of(file: LogFile, encoding: str, header: Header | None, row: int) -> int:
    """The line on which the `row`th row starts, counting both from 1."""
    content = blocks(file, encoding)
    if header:
        records = _records(file, after_header(content, header), header, header.lines)
        numbers = (number for number, _ in records)
    else:
        lines = (line for block in content for line in io.BytesIO(block))
        numbers = (number for number, line in enumerate(lines, 1) if line.strip())
    return next(itertools.islice(numbers, row - 1, None), row)
