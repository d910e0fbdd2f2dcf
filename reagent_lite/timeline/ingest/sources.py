"""The inputs of a job: what each file is, and which files can be read in one way."""

import hashlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.settings import Settings
from reagent_lite.text import detect_encoding
from reagent_lite.timeline import formats
from reagent_lite.timeline.formats.converted import by_row_number, in_tables
from reagent_lite.timeline.ingest import text
from reagent_lite.timeline.ingest.columns import (
    FEEDBACK_ROLES,
    KEY_ROLES,
    LOG_ROLES,
    known_names,
    loose,
    resolve,
    stated_names,
)
from reagent_lite.timeline.ingest.files import LogFile, decompressed, find_local
from reagent_lite.timeline.ingest.tables import Table, to_arrow

LogSource = PathLike | Sequence[PathLike] | Table
"""A file, folder or glob; several of them; or a pandas or Arrow table."""

_ENCODING_BYTES = 128 * 2**20  # encodings are judged from this much text, shared between files
_START_BYTES = 2**18


@dataclass(frozen=True)
class Member:
    """A file or a table, and what a first look at it showed."""

    file: LogFile
    format: Literal["parquet", "arrow", "csv", "json"]
    columns: tuple[str, ...] = ()
    """For JSON only the keys of the first line, since any line may add a column."""
    schema: pa.Schema | None = None
    rows: int | None = None
    """How many there are, if the file says so."""
    encoding: str = "utf-8"
    header: text.Header | None = None
    converted: formats.Converted | None = None
    """The rows of a table in memory, or of a file in a foreign format."""
    start: bytes = b""
    """A hash of the first rows, to find copies without reading whole files."""

    def locate(self, row: int) -> str:
        """Where to find a row, counted from 1: text has lines, and tables have rows."""
        if self.converted:
            return self.converted.locate(row)
        if self.format == "parquet":
            return f"{self.file.label}, row {row}"
        return f"{self.file.label}, line {text.line_of(self.file, self.encoding, self.header, row)}"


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

    @property
    def is_spreadsheet(self) -> bool:
        return bool(self.first.converted and self.first.converted.spreadsheet)


@dataclass(frozen=True)
class Inputs:
    members: list[Member]
    """The decisions in the order of their paths, and then the feedback."""
    sources: list[Source]
    late_rewards: bool
    """Whether rewards come as feedback, even if none has arrived yet."""
    label: str
    warnings: list[str]

    @property
    def decisions(self) -> list[Member]:
        logs = (source for source in self.sources if not source.is_feedback)
        return self.members[: sum(len(source.members) for source in logs)]


Find = Callable[[str, list[str]], list[LogFile] | Member | None]
"""`find_local`, or an engine's own, which may also know URIs and catalog tables."""


def find_inputs(
    logs: LogSource, feedback: LogSource | None, settings: Settings, find: Find = find_local
) -> Inputs:
    """Find the decisions and the feedback. The service's folder holds both, told apart by name."""
    feedback = settings.feedback.path if feedback is None else feedback
    skipped: list[str] = []
    files, tables = _find_all(logs, "the table", find, skipped)
    given, late_tables = _find_all(
        [] if feedback is None else feedback, "the feedback table", find, skipped
    )
    late_files = {path: file for path, file in given.items() if file.service != "decisions"}
    late_files |= {path: file for path, file in files.items() if file.service == "feedback"}
    own_files = [file for path, file in files.items() if path not in late_files]

    warnings = []
    if skipped:
        warnings.append(f"Not read, since they are not named as logs are: {_some(skipped)}.")
    decisions = _look_at(own_files, LOG_ROLES, settings, warnings) + tables
    label = "The table" if _is_table(logs) else ", ".join(_paths(logs)) or "The list of logs"
    if not decisions:
        raise no_rows(label, warnings)
    decisions = _without_copies(decisions, settings, warnings)
    late = _look_at(list(late_files.values()), FEEDBACK_ROLES, settings, warnings) + late_tables
    late_rewards = feedback is not None or bool(late) or any(m.file.service for m in decisions)
    sources = _group(decisions, late, settings)
    return Inputs([*decisions, *late], sources, late_rewards, label, warnings)


def no_rows(label: str, warnings: Iterable[str]) -> InputError:
    cause = f"{label} is empty: no rows of decisions."
    mend = "Logs are tables, such as Parquet, JSON Lines or CSV, with one row a decision."
    return InputError(" ".join([cause, mend, *warnings]))


def table_member(label: str, table: pa.Table) -> Member:
    """A table in memory, as one more file."""
    rows = formats.Converted(
        by_row_number(label), table.schema, lambda: in_tables(table.to_batches())
    )
    file = LogFile(label, label, io.BytesIO)
    return Member(file, "arrow", tuple(table.schema.names), table.schema, converted=rows)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def _is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__")


def _paths(source: LogSource) -> list[str]:
    paths: Any = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise InputError(
            f"Logs are paths, or a pandas or Arrow table, but this is a {type(source).__name__}."
        )
    return [os.fspath(path) for path in paths]


def _find_all(
    source: LogSource, table_label: str, find: Find, skipped: list[str]
) -> tuple[dict[str, LogFile], list[Member]]:
    """The files by path, so that none is read twice, and the tables."""
    if _is_table(source):
        return {}, [table_member(table_label, to_arrow(source))]
    files: dict[str, LogFile] = {}
    tables = []
    for pattern in _paths(source):
        found = find(pattern, skipped) if pattern else None
        if found is None:
            raise InputError(f"There is no file, folder or match for {pattern!r}.")
        if isinstance(found, Member):
            tables.append(found)
        else:
            files |= {file.path: file for file in found}
    return dict(sorted(files.items())), tables


def _look_at(
    files: Sequence[LogFile], roles: tuple[str, ...], settings: Settings, warnings: list[str]
) -> list[Member]:
    """What each file is. Files with nothing in them are left out."""
    known = known_names(roles, settings)
    size = max(_START_BYTES, _ENCODING_BYTES // max(2, len(files)))
    looks = (_look(file, size, lambda name: loose(name) in known, settings) for file in files)
    members = [member for member in looks if member]
    # Beside logs, a Feather or ORC file with hardly any of their columns is another table.
    heads = {loose(name.partition(".")[0]) for name in stated_names(settings)} | known
    others = [
        member
        for member in members
        if member.format == "arrow"
        and sum(loose(name.partition(".")[0]) in heads for name in member.columns) < 2
    ]
    if others and len(others) < len(members):
        labels = _some([member.file.label for member in others])
        warnings.append(f"Not read, since they do not have the columns of logs: {labels}.")
        members = [member for member in members if member not in others]
    for member in members:
        warnings += member.converted.warnings if member.converted else []
        if member.encoding == "cp1252" and not settings.logs.encoding:
            warnings.append(
                f"{member.file.label} is not UTF-8, and is read as Windows-1252. If that is wrong, "
                "set logs.encoding."
            )
    return members


def _look(
    file: LogFile, size: int, is_known: Callable[[str], bool], settings: Settings
) -> Member | None:
    with file.reading() as stream:
        if stream.read(4) == b"PAR1" or file.path.lower().endswith(".parquet"):
            footer = pq.ParquetFile(stream)
            schema, rows = footer.schema_arrow, footer.metadata.num_rows
            stream.seek(0)
            start = _hash([stream.read(2**14)])
            member = Member(file, "parquet", tuple(schema.names), schema, rows, start=start)
            return member if rows else None
        if file.service:
            return Member(file, "json") if stream.seek(0, io.SEEK_END) else None
        stream.seek(0)
        head = decompressed(stream).read(size)
    if converted := formats.convert(file, settings, is_known):
        start = _hash([head[: 2**14]])
        if (schema := converted.schema) is None:
            return Member(file, "json", converted=converted, start=start)
        return Member(file, "arrow", tuple(schema.names), schema, converted=converted, start=start)

    if len(head) == size:  # the sample must end with a whole character, in any encoding
        head = head[
            : next((n for n in range(size // 4 * 4, 0, -4) if head[n - 2 : n].isascii()), 0)
        ]
    encoding = settings.logs.encoding or detect_encoding(head)
    if "\0" in head[:100].decode(encoding, "ignore"):
        raise InputError(f"{file.label} is not text. Save the logs as Parquet, JSON Lines or CSV.")
    blocks = (block.text for block in text.blocks(file, encoding, _START_BYTES))
    first = next(filter(bytes.strip, blocks), b"")
    if not first:
        return None
    start = _hash([first.strip()])
    if first.lstrip().startswith(b"{") or re.search(r"(?i)\.(jsonl?|ndjson)(\.\w+)?$", file.path):
        # Only to tell layouts apart, so the keys of inner objects do no harm.
        keys = re.findall(r'"([^"\\]{1,200})"\s*:', first.lstrip().partition(b"\n")[0].decode())
        return Member(file, "json", tuple(keys), encoding=encoding, start=start)
    header = text.find_header(first, is_known, settings.logs.delimiter)
    if header is None:
        return None
    if first.strip().count(b"\n") < header.lines:  # files with no rows are no copies
        start = b""
    return Member(file, "csv", header.names, encoding=encoding, header=header, start=start)


def _hash(pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.blake2b()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _content(member: Member) -> Iterator[bytes]:
    """A file without what an encoding or line ends make of it."""
    if member.converted or member.format == "parquet":
        with member.file.reading() as raw:
            stream = decompressed(raw)
            yield from iter(lambda: stream.read(2**22), b"")
    else:
        yield from (
            block.text.strip() for block in text.blocks(member.file, member.encoding, 2**22)
        )


def _without_copies(members: list[Member], settings: Settings, warnings: list[str]) -> list[Member]:
    """Name the files with equal content. Rows that have no ids to show it are read only once."""
    alike: dict[object, list[Member]] = defaultdict(list)
    for member in (member for member in members if member.start):
        alike[member.start, tuple(member.file.partitions.items())].append(member)
    equal: dict[object, list[LogFile]] = defaultdict(list)
    for key, group in alike.items():
        for member in group if len(group) > 1 else []:
            equal[key, _hash(_content(member))].append(member.file)
    without_ids = settings.one_step or settings.episodes.from_flags
    copies: set[str] = set()
    for files in (files for files in equal.values() if len(files) > 1):
        outcome = "Only the first is read" if without_ids else "Their rows count once"
        labels = _some([file.label for file in files])
        warnings.append(f"These files have the same content: {labels}. {outcome}.")
        copies.update(file.path for file in files[1:])
    if not without_ids:
        return members
    members = [member for member in members if member.file.path not in copies]
    by_stem: dict[object, dict[str, str]] = defaultdict(dict)
    for member in members:
        stem = re.sub(r"(?i)\.\w+(\.(gz|gzip|bz2|zst|zstd))?$", "", member.file.path)
        by_stem[stem][PurePath(member.file.path).name] = member.file.label
    for twins in (list(labels.values()) for labels in by_stem.values() if len(labels) > 1):
        warnings.append(
            f"These files differ in name only by their format: {_some(twins)}. All are read, so if "
            "they hold the same rows, each counts twice: give only one."
        )
    return members


def _group(logs: Sequence[Member], feedback: Sequence[Member], settings: Settings) -> list[Source]:
    sources: dict[object, Source] = {}
    for number, member in enumerate([*logs, *feedback]):
        roles = _roles(member, settings) if number < len(logs) else FEEDBACK_ROLES
        file, converted = member.file, member.converted
        # What must be equal in the files of one source.
        shape: object = member.columns
        if member.format == "json":
            shape = tuple(resolve(member.columns, roles, settings).single.items())
        elif member.schema is not None:
            shape = member.schema.remove_metadata()
        spelling = (member.header and member.header.delimiter, converted and converted.spreadsheet)
        origin = (file.service, tuple(file.partitions), converted and (converted.weight,))
        source = sources.setdefault((roles, member.format, shape, spelling, origin), Source(roles))
        source.members[number] = member
    return list(sources.values())


def _roles(member: Member, settings: Settings) -> tuple[str, ...]:
    """Of a partition outside the range only the keys are read, to see which episodes cross it."""
    day = member.file.partitions.get(settings.columns.ds or "ds") or ""
    start, end = settings.logs.ds_start, settings.logs.ds_end
    outside = (start and day < start.isoformat()) or (end and day > end.isoformat())
    has_ids = not settings.episodes.from_flags
    return KEY_ROLES if outside and has_ids and re.fullmatch(r"\d{4}-\d\d-\d\d", day) else LOG_ROLES
