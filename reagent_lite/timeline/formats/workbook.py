"""Excel workbooks, read with openpyxl. A cell keeps its type, whatever its column holds."""

import datetime
import itertools
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import openpyxl
from openpyxl.utils import range_boundaries

from reagent_lite.errors import InputError
from reagent_lite.timeline.formats.converted import BLOCK_BYTES, Converted, in_blocks
from reagent_lite.timeline.ingest.files import LogFile

_TITLE_ROWS = 100
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_CALCULATE_ON_LOAD = re.compile(rb'fullCalcOnLoad="(1|true)"')
# openpyxl has no error of its own, and lets those of zip and XML through.
_DAMAGED = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    SyntaxError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class _Header:
    sheet: str
    row: int
    names: list[str]
    known: frozenset[str]
    """The names that are those of log columns."""


def convert(file: LogFile, is_known: Callable[[str], bool]) -> Converted:
    """The rows of the visible sheets that hold logs: those with the most log columns."""
    with _open(file) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        headers = [header for sheet in visible if (header := _find_header(sheet, is_known))]
        titles = [sheet.title for sheet in book.worksheets]
    best = max(headers, key=lambda header: len(header.known), default=None)
    # A sheet that lacks only an optional column holds logs too. A summary shares few columns.
    headers = [h for h in headers if best and (h is best or len(h.known) * 4 > len(best.known) * 3)]
    for header in headers:
        if twice := [name for name in header.names if name and header.names.count(name) > 1]:
            raise InputError(
                f"{_where(file, header, header.row)} has two columns named {twice[0]!r}. "
                "Rename one of them."
            )

    def rows() -> Iterator[tuple[_Header, int, dict[str, Any]]]:
        with _open(file) as book:
            for header in headers:
                for number, values in _values(file, book, header):
                    if any(value is not None for value in values) and values != header.names:
                        pairs = zip(header.names, values, strict=True)
                        yield header, number, {name: value for name, value in pairs if name}

    def lines() -> Iterator[bytes]:
        return in_blocks(json.dumps(row).encode() for _, _, row in rows())

    def locate(row: int) -> str:
        header, number, _ = next(itertools.islice(rows(), row - 1, None))
        return _where(file, header, number)

    notes = []
    if len(titles) > 1 and headers:
        read = ", ".join(repr(header.sheet) for header in headers)
        notes.append(f"{file.label} has {len(titles)} sheets. These are read as logs: {read}.")
    return Converted(locate, lines=lines, warnings=notes, spreadsheet=True)


def _where(file: LogFile, header: _Header, row: int) -> str:
    return f"{file.label}, sheet {header.sheet!r}, row {row}"


@contextmanager
def _open(file: LogFile, *, formulas: bool = False) -> Iterator[Any]:
    try:
        with file.reading() as stream:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = openpyxl.load_workbook(stream, read_only=True, data_only=not formulas)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state a size that would cut rows off
            with closing(book):
                yield book
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"{file.label} is a damaged Excel workbook ({error}). Save or copy it again."
        ) from error


def _find_header(sheet: Any, is_known: Callable[[str], bool]) -> _Header | None:
    """The first row with the most names of log columns or, failing that, with the most cells."""
    headers = []
    for number, values in enumerate(sheet.iter_rows(max_row=_TITLE_ROWS, values_only=True), 1):
        names = ["" if value is None else str(value).strip() for value in values]
        if any(names):
            known = frozenset(name for name in names if name and is_known(name))
            headers.append(_Header(sheet.title, number, names, known))
    return max(headers, key=lambda h: (len(h.known), sum(map(bool, h.names))), default=None)


def _values(file: LogFile, book: Any, header: _Header) -> Iterator[tuple[int, list[Any]]]:
    """The number and the values of each row below the header."""
    sheet = book[header.sheet]
    has_formulas, merged = _scan(sheet)
    if has_formulas:
        _check_formulas(file, book, header)
    # Cells that are merged down a column show one value, which is stored in the first of them.
    last_rows = {(top, left - 1): bottom for left, top, _, bottom in map(range_boundaries, merged)}
    spans: dict[int, tuple[int, Any]] = {}
    rows = sheet.iter_rows(min_row=header.row + 1, max_col=len(header.names), values_only=True)
    for number, cells in enumerate(rows, header.row + 1):
        values = [_json_value(cell) for cell in cells]
        for column, (last_row, value) in spans.items():
            if number <= last_row:
                values[column] = value
        if last_rows:
            for column, value in enumerate(values):
                if last_row := last_rows.get((number, column), 0):
                    spans[column] = (last_row, value)
        yield number, values


def _scan(sheet: Any) -> tuple[bool, set[str]]:
    """Whether the sheet has formulas, and its merged ranges. A streamed sheet tells neither."""
    has_formulas, merged, overlap = False, set(), b""
    with sheet._get_source() as xml:
        while block := xml.read(BLOCK_BYTES):
            block = overlap + block
            has_formulas = has_formulas or _FORMULA.search(block) is not None
            merged |= {cells.decode() for cells in _MERGED.findall(block)}
            overlap = block[-100:]
    return has_formulas, merged


def _check_formulas(file: LogFile, book: Any, header: _Header) -> None:
    """Refuse formulas without results, which would pass for empty cells or for zeros.

    Libraries do not calculate. openpyxl stores no result, and XlsxWriter stores 0 for every
    formula and asks the spreadsheet to calculate on loading.
    """
    area = {"min_row": header.row + 1, "max_col": len(header.names)}
    zeros_only, uncalculated, first = True, None, None
    with _open(file, formulas=True) as source:
        cells, results = (
            itertools.chain.from_iterable(each[header.sheet].iter_rows(**area))
            for each in (source, book)
        )
        for cell, result in zip(cells, results, strict=True):
            if cell.data_type == "f" and header.names[cell.column - 1]:
                first = first or cell
                zeros_only = zeros_only and result.value == 0
                if result.value is None and result.data_type == "n":
                    uncalculated = cell
                    break
    if zeros_only and _CALCULATE_ON_LOAD.search(book._archive.read("xl/workbook.xml")):
        uncalculated = first
    if uncalculated:
        raise InputError(
            f"{_where(file, header, uncalculated.row)}: the formula in {uncalculated.coordinate} "
            "was never calculated. Open the workbook in a spreadsheet, recalculate it and save it."
        )


def _json_value(cell: Any) -> Any:
    match cell:
        case str():
            text = cell.strip()
            return None if text in ("", "#N/A") else text
        case datetime.date():
            return cell.isoformat()
        case datetime.time():
            return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
        case datetime.timedelta():
            return cell.total_seconds()
        case int() | float() if abs(cell) >= 1e15:
            # A spreadsheet keeps 15 digits. Written as it shows them, rounded ids are recognized.
            return np.format_float_scientific(cell, trim="0").upper()
        case _:
            return cell
