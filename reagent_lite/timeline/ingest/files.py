"""Finding the files that paths, folders and globs stand for."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from reagent_lite.errors import InputError
from reagent_lite.timeline.manifest import is_transitions

MAX_LINE_BYTES = 32 * 2**20

_SUFFIXES = "parquet|pq|parq|jsonl?|ndjson|dsjson|csv|tsv|feather|arrows?|ipc|orc"
_LOG_NAME = re.compile(
    rf"(.*\.({_SUFFIXES})|(part|\d)[^.]*(\.c\d+|\.txt)?)(\.(gz|gzip|bz2|zst|zstd))?", re.IGNORECASE
)
_SERVICE_NAME = re.compile(r"(decisions|feedback)-.*\.jsonl(\.\w+)?")
_MAGIC = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY|BZh\d\x17rE": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_TABLE_MARKERS = {"_delta_log", ".hoodie"}


@dataclass(frozen=True)
class LogFile:
    path: str
    """Absolute, or a URI."""
    label: str
    """What messages call it."""
    open: Callable[[], IO[bytes]]

    @cached_property
    def service(self) -> str | None:
        """For a file that the service wrote, whether it holds "decisions" or "feedback"."""
        match = _SERVICE_NAME.fullmatch(PurePath(self.path).name)
        return match[1] if match else None

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The values of the Hive folders, such as ds=2024-01-31, directly above the file."""
        values: dict[str, str | None] = {}
        for folder in reversed(PurePath(self.path).parts[:-1]):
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
    """The codec that the first bytes of a file show, whatever the file is called."""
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
    """Refuse a folder, given the names in it, if only a table's log knows which files count."""
    if _TABLE_MARKERS & set(names):
        raise InputError(
            f"{folder} is a Delta or Hudi table, whose files also hold deleted rows. "
            "Give its name in the catalog, with --engine spark, or export its rows as Parquet."
        )


def local_file(path: Path, label: str | None = None) -> LogFile:
    # Not resolved: a link's own name and folders carry the partition values.
    absolute = os.path.normpath(path.absolute())
    return LogFile(absolute, label or str(path), lambda: path.open("rb"))


def find_local(pattern: str, skipped: list[str]) -> list[LogFile] | None:
    """The files of a path, folder or glob, or None if nothing is there.

    Files in a folder that are not named as logs are added to `skipped`.
    """
    if is_uri(pattern) and not os.path.lexists(pattern):
        raise InputError(f"{pattern} is a URI. Give a local path, or use --engine spark.")
    pattern = os.path.expanduser(pattern)  # noqa: PTH111  (Path would drop a trailing slash)
    if os.path.lexists(pattern):
        paths = [Path(pattern)]
    else:
        matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
        paths = [path for path in matches if not is_hidden(path.name)]
    if not paths:
        return None
    for folder in sorted({folder for path in paths for folder in path.resolve().parents}):
        markers = [name for name in _TABLE_MARKERS if os.path.lexists(folder / name)]
        refuse_table_formats(str(folder), markers)
    files = []
    for path in paths:
        if path.is_dir():
            files += _logs_in(path, skipped)
        elif path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the logs to a file first.")
        else:
            files.append(path)
    return [local_file(file) for file in files]


def _logs_in(folder: Path, skipped: list[str]) -> list[Path]:
    files = list(_walk(folder, set()))
    logs = [file for file in files if is_log_name(file.name)]
    # Beside other logs, a workbook is most likely notes, or what a CSV was saved from.
    logs = logs or [file for file in files if file.suffix.lower() in (".xlsx", ".xlsm")]
    skipped += map(str, sorted(set(files) - set(logs)))
    return logs


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    from reagent_lite.timeline.formats import minari_metadata  # which imports this module

    if marker := minari_metadata(folder):
        yield marker
        return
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
            yield entry
        elif entry.resolve() not in above and not is_transitions(entry):
            yield from _walk(entry, above)
