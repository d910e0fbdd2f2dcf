"""Looking at the start of each file, and grouping the files that can be read in one way."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline import text
from reagent_lite.timeline.files import LogFile, decompressed
from reagent_lite.timeline.layout import (
    FEEDBACK_ROLES,
    KEY_ROLES,
    LOG_ROLES,
    known_names,
    loose,
    resolve,
)

# Encodings are judged from this much of the text, shared between the files.
_LOOK_BYTES = 128 * 2**20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"ARROW1": "an Arrow file",
    b"Obj\x01": "an Avro file",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
}


@dataclass(frozen=True)
class Member:
    """A file, or a catalog table, and what a first look at it showed."""

    file: LogFile
    format: Literal["parquet", "csv", "json", "catalog"]
    columns: tuple[str, ...]
    """For JSON Lines, the keys of the first line only."""
    schema: pa.Schema | None = None
    encoding: str = "utf-8"
    header: text.Header | None = None
    entries_a_row: dict[str, float] = field(default_factory=dict)
    """For Parquet, the mean size of each map."""

    def text_tables(self) -> Iterator[pa.Table]:
        """The rows of a text file, a block at a time, before any value is interpreted."""
        content = text.blocks(self.file, self.encoding)
        if self.header:
            return text.csv_tables(self.file, content, self.header)
        return map(text.json_lines, content)

    def locate(self, row: int) -> str:
        """Where to find a row, counted from 1: text has lines, and tables have rows."""
        if self.format in ("csv", "json"):
            line = text.line_of(self.file, self.encoding, self.header, row)
            return f"{self.file.label}, line {line}"
        return f"{self.file.label}, row {row}"


@dataclass
class Source:
    """Files of one format and layout, by their number among all the files."""

    roles: tuple[str, ...]
    members: dict[int, Member] = field(default_factory=dict)

    @property
    def first(self) -> Member:
        return next(iter(self.members.values()))

    @property
    def is_feedback(self) -> bool:
        return self.roles is FEEDBACK_ROLES

    def partition_names(self, columns: Sequence[str]) -> list[str]:
        """The partition columns, less those that the files hold themselves."""
        return [name for name in self.first.file.partitions if name not in columns]


def look_at(files: Sequence[LogFile], roles: tuple[str, ...], settings: Settings) -> list[Member]:
    """What each file is. Files with nothing in them are left out."""
    known = known_names(roles, settings)
    size = max(2**18, _LOOK_BYTES // max(2, len(files)))
    with ThreadPoolExecutor(8) as pool:
        members = pool.map(lambda file: _look(file, size, known, settings), files)
        return [member for member in members if member]


def _look(file: LogFile, size: int, known: set[str], settings: Settings) -> Member | None:
    with file.reading() as stream:
        if stream.read(4) == b"PAR1" or file.path.lower().endswith(".parquet"):
            footer = pq.ParquetFile(stream)
            if not footer.metadata.num_rows:
                return None
            schema, entries = footer.schema_arrow, _entries_a_row(footer.metadata)
            return Member(file, "parquet", tuple(schema.names), schema, entries_a_row=entries)
        stream.seek(0)
        head = decompressed(stream).read(2**12 if file.service else size)
    encoding = "utf-8" if file.service else settings.logs.encoding or text.detect_encoding(head)
    other = next((name for magic, name in _OTHER_FORMATS.items() if head.startswith(magic)), None)
    if other or (not file.service and "\0" in head[:100].decode(encoding, "ignore")):
        raise InputError(
            f"{file.label} is {other or 'not text'}. Save the logs as Parquet, JSON Lines or CSV."
        )
    block = next((block for block in text.blocks(file, encoding, 2**18) if block.strip()), b"")
    if not block:
        return None
    start = block.lstrip()
    if re.match(rb"\[\s*[{\]]|\{\s*\n", start) and not file.service:
        raise InputError(
            f"{file.label} is one JSON document, but logs are JSON Lines: one object a line. "
            "Convert it with `jq -c '.[]'`, or save it with pandas' to_json(lines=True)."
        )
    if start.startswith(b"{") or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", file.path.lower()):
        # Only to tell layouts apart, so keys of inner objects do no harm.
        keys = re.findall(r'"([^"\\]{1,200})"\s*:', start.split(b"\n", 1)[0].decode())
        return Member(file, "json", tuple(keys), encoding=encoding)
    block = next(text.blocks(file, encoding))
    header = text.find_header(block, lambda name: loose(name) in known, settings.logs.delimiter)
    return Member(file, "csv", header.names, encoding=encoding, header=header) if header else None


def map_keys(footer: pq.FileMetaData) -> dict[int, str]:
    """The place and the path of each Parquet column that holds the keys of a map."""
    paths = (footer.schema.column(index).path for index in range(footer.num_columns))
    ends = (".key_value.key", ".entries.key", ".map.key")
    return {index: path for index, path in enumerate(paths) if path.endswith(ends)}


def _entries_a_row(footer: pq.FileMetaData) -> dict[str, float]:
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    return {
        path.rsplit(".", 2)[0]: sum(g.column(index).num_values for g in groups) / footer.num_rows
        for index, path in map_keys(footer).items()
    }


def group(logs: Sequence[Member], feedback: Sequence[Member], settings: Settings) -> list[Source]:
    sources: dict[object, Source] = {}
    for number, member in enumerate([*logs, *feedback]):
        roles = _roles(member, settings) if number < len(logs) else FEEDBACK_ROLES
        shape: object = member.columns
        if member.format == "json":
            shape = tuple(resolve(member.columns, roles, settings).single.items())
        elif member.schema is not None:
            shape = member.schema.to_string(False, True, False) + repr(member.schema.types)
        delimiter = member.header and member.header.delimiter
        table = member.format == "catalog" and number
        file = member.file
        key = (roles, member.format, shape, delimiter, tuple(file.partitions), file.service, table)
        sources.setdefault(key, Source(roles)).members[number] = member
    return list(sources.values())


def _roles(member: Member, settings: Settings) -> tuple[str, ...]:
    """Of a partition outside the range only the keys are read, to see which episodes cross it."""
    day = member.file.partitions.get(settings.columns.ds or "ds") or ""
    start, end = settings.logs.ds_start, settings.logs.ds_end
    outside = (start and day < start.isoformat()) or (end and day > end.isoformat())
    return KEY_ROLES if outside and re.fullmatch(r"\d{4}-\d\d-\d\d", day) else LOG_ROLES
