"""Finding the files that paths, folders and globs stand for."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from reagent_lite.errors import InputError
from reagent_lite.timeline.manifest import is_transitions

_LOG_NAME = re.compile(
    r"(.*\.(parquet|pq|parq|jsonl?|ndjson|csv|tsv)|(part|\d)[^.]*(\.c\d+|\.txt)?)"
    r"(\.(gz|gzip|bz2|zst|zstd))?",
    re.IGNORECASE,
)
_SERVICE_NAME = re.compile(r"(decisions|feedback)-.*\.jsonl(\.\w+)?")
_MAGIC = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY|BZh\d\x17rE": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class LogFile:
    path: str
    """Absolute, or a URI."""
    label: str
    """What messages call it."""
    open: Callable[[], IO[bytes]]

    @property
    def service(self) -> str | None:
        """ "decisions" or "feedback" for a file that the action service wrote."""
        match = _SERVICE_NAME.fullmatch(PurePosixPath(self.path).name)
        return match[1] if match else None

    @property
    def partitions(self) -> dict[str, str | None]:
        """The values of the Hive folders, such as ds=2024-01-31, directly above the file."""
        values: dict[str, str | None] = {}
        for folder in reversed(PurePosixPath(self.path).parts[:-1]):
            if not (match := re.fullmatch(r"(\w+)=(.*)", folder)):
                break
            absent = match[2] in ("", "__HIVE_DEFAULT_PARTITION__")
            values.setdefault(match[1], None if absent else unquote(match[2]))
        return values

    @contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        """The open file, with any failure to read it turned into a message that names it."""
        try:
            with self.open() as stream:
                yield stream
        except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"Cannot read {self.label}: {cause}. Mend the file, or leave it out."
            ) from error


def compression(start: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if re.match(magic, start)), None)


def decompressed(stream: IO[bytes]) -> IO[bytes]:
    codec = compression(stream.read(10))
    stream.seek(0)
    return io.BufferedReader(pa.CompressedInputStream(stream, codec)) if codec else stream


def is_uri(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+:/", path) is not None


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def is_log_name(name: str) -> bool:
    """Whether a file that was found in a folder is a log, rather than a README or the like."""
    return not is_hidden(name) and _LOG_NAME.fullmatch(name) is not None


def refuse_table_formats(folder: str, names: Iterable[str]) -> None:
    if {"_delta_log", ".hoodie"} & set(names):
        raise InputError(
            f"{folder} is a Delta or Hudi table, whose files also hold deleted rows. "
            "Give its name in the catalog, with --engine spark."
        )


def local_file(path: Path, label: str | None = None) -> LogFile:
    # Not resolved: a link's own name and folders carry the partition values.
    absolute = os.path.normpath(path.absolute())
    return LogFile(absolute, label or str(path), lambda: path.open("rb"))


def find_local(pattern: str, skipped: list[str]) -> list[LogFile] | None:
    """The files of a path, folder or glob, or None if nothing is there."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111  (Path would drop a trailing slash)
    if os.path.lexists(pattern):
        paths = [Path(pattern)]
    else:
        matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
        paths = [path for path in matches if not is_hidden(path.name)]
    if not paths:
        return None
    for path in paths:
        if path.exists() and not path.is_dir() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the logs to a file first.")
    found = (_walk(path, skipped, set()) if path.is_dir() else [path] for path in paths)
    return [local_file(file) for files in found for file in files]


def _walk(folder: Path, skipped: list[str], above: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    refuse_table_formats(str(folder), (entry.name for entry in entries))
    above = above | {folder.resolve()}
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if not entry.is_dir():
            if is_log_name(entry.name):
                yield entry
            else:
                skipped.append(str(entry))
        elif entry.resolve() not in above and not is_transitions(entry):
            yield from _walk(entry, skipped, above)
