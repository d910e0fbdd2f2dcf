"""Telling formats apart by how a file starts, and refusing those that cannot be logs."""

import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.text import detect_encoding
from reagent_lite.timeline.formats import columnar, dsjson, json_array, minari_dataset
from reagent_lite.timeline.formats.converted import Converted, by_row_number
from reagent_lite.timeline.ingest.files import LogFile, decompressed

SUFFIXES = ("feather", "arrow", "arrows", "ipc", "orc", "xlsx", "xlsm", "dsjson")

_HEAD_BYTES = 2**16
_PICKLE = (
    "a pickle, which is never loaded, since loading one can run any code. If you trust it, load "
    "it yourself and save the table with pandas' to_parquet"
)
_NUMPY = (
    "NumPy's format, which has no column names and may hold a pickle, so it is never loaded. Put "
    "the arrays in a pandas DataFrame, with one row a decision, and save it with to_parquet"
)
_SAVE = "Save the logs as Parquet, JSON Lines or CSV"
_REFUSED = {
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"\x93NUMPY": f"in {_NUMPY}",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as .xlsx, with no password",
    rb"\xfd7zXZ": "compressed with xz. Unpack it, or compress it with gzip, bzip2 or zstd",
    rb"Obj\x01": f"an Avro file. {_SAVE}, or give a catalog table with --engine spark",
    rb"\x89HDF": f"an HDF5 file, but not in a Minari data set. {_SAVE}",
    # These are met only inside a compressed file.
    rb"ARROW1|FEA1|\xff{4}|PK\x03\x04": "a binary file that was compressed as a whole. Unpack it",
}
# What pandas' to_json writes by default, and with orient="split" or "table".
_PANDAS_LAYOUT = re.compile(
    rb'\{"[^"]*":\{"\d+":.*"reward":\{"\d+":|\{"columns":\[|\{"schema":\{"fields":'
)


def convert(file: LogFile, settings: Settings, is_known: Callable[[str], bool]) -> Converted | None:
    """The rows of a file in a foreign format, or None if it is JSON Lines or CSV.

    `is_known` tells whether a name is that of a log column, to find the header of a sheet.
    """
    with file.reading() as stream:
        magic = stream.read(8)
        size = stream.seek(0, io.SEEK_END)
        stream.seek(max(0, size - 4))
        tail = stream.read()
        stream.seek(0)
        head = decompressed(stream).read(_HEAD_BYTES)
    if magic.startswith((b"ARROW1", b"FEA1", b"\xff\xff\xff\xff")):
        return columnar.convert_arrow(file, magic)
    # A CSV header may start with these letters too, but an ORC file also ends with them.
    is_orc = tail.startswith(b"ORC") or file.path.lower().endswith(".orc")
    if magic.startswith(b"ORC") and is_orc:
        return columnar.convert_orc(file)
    if magic.startswith(b"PK\x03\x04"):
        return _convert_zip(file, is_known)
    path = Path(file.path)
    if path.name in minari_dataset.FILE_NAMES and minari_dataset.minari_metadata(path.parent):
        return minari_dataset.convert(path.parent)
    if path.name == minari_dataset.NAMESPACE_FILE:
        return Converted(by_row_number(file.label))
    if re.search(r"\.(pkl|pickle|joblib)(\.\w+)?$", path.name, re.IGNORECASE):
        raise InputError(f"{file.label} is {_PICKLE}.")
    for start, what in _REFUSED.items():
        if re.match(start, head):
            raise InputError(f"{file.label} is {what}.")
    return _convert_json(file, head, settings)


def _convert_zip(file: LogFile, is_known: Callable[[str], bool]) -> Converted:
    try:
        with file.reading() as stream, zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(
            f"{file.label} is a damaged Excel workbook or zip archive. Save or copy it again."
        ) from error
    if "xl/workbook.xml" in names:
        from reagent_lite.timeline.formats import workbook  # openpyxl is slow to import

        return workbook.convert(file, is_known)
    if any(name.endswith(".npy") for name in names):
        raise InputError(f"{file.label} is in {_NUMPY}.")
    if any(name.endswith(".pkl") for name in names):
        raise InputError(f"{file.label} holds {_PICKLE}.")
    raise InputError(
        f"{file.label} is a zip archive. Unpack it or, if it is a spreadsheet, save it as .xlsx."
    )


def _convert_json(file: LogFile, head: bytes, settings: Settings) -> Converted | None:
    # Without the marks and zero bytes of UTF-16, the first characters are the same in any encoding.
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if re.match(rb"\[\s*[{\]]|\{[ \t]*[\r\n]", start):
        encoding = settings.logs.encoding or detect_encoding(_whole_characters(head))
        return json_array.convert(file, encoding)
    if b"\n" not in start.rstrip() and _PANDAS_LAYOUT.match(start):
        raise InputError(
            f'{file.label} is a table in one JSON object. Save it with to_json(orient="records").'
        )
    # Someone who names the action's column reads the events as JSON Lines, in their own way.
    if dsjson.is_dsjson(start) and settings.columns.action is None:
        if b"\0" in head[:4]:
            raise InputError(f"{file.label} is dsjson in UTF-16. Save the file as UTF-8.")
        return dsjson.convert(file, settings)
    return None


def _whole_characters(head: bytes) -> bytes:
    """The head of a file, cut after an ASCII character."""
    if len(head) < _HEAD_BYTES:
        return head
    end = next((end for end in range(len(head), 0, -4) if head[end - 2 : end].isascii()), 0)
    return head[:end]
