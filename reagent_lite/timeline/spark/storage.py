"""Finding logs and replacing the output, on any file system that Spark can reach."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pyspark.sql import SparkSession

from reagent_lite import output
from reagent_lite.errors import InputError
from reagent_lite.timeline.ingest.files import (
    LogFile,
    find_local,
    is_hidden,
    is_log_name,
    is_uri,
    refuse_table_formats,
)
from reagent_lite.timeline.manifest import FILE_NAME, FORMAT, is_transitions
from reagent_lite.timeline.spark.filesystems import ArrowFiles, Entry, HadoopFiles


class Storage:
    def __init__(self, spark: SparkSession) -> None:
        is_classic = isinstance(spark, SparkSession)
        self.files = HadoopFiles(spark) if is_classic else ArrowFiles()

    def _is_local(self, path: str) -> bool:
        return not is_uri(path) and self.files.default_is_local

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | None:
        """What `find_local` does, also for URIs and for paths on the cluster's file system."""
        found = None if is_uri(pattern) else find_local(pattern, skipped)
        if found is not None or self._is_local(pattern):
            return found
        with _explained(f"Cannot list {pattern}"):
            if exact := self.files.entry(pattern):
                entries = [exact]
            else:
                entries = [entry for entry in self.files.glob(pattern) if not is_hidden(entry.name)]
            for folder in sorted({folder for entry in entries for folder in _parents(entry.uri)}):
                markers = ("_delta_log", ".hoodie")
                refuse_table_formats(folder, (n for n in markers if self._exists(f"{folder}/{n}")))
            logs = [file for entry in entries for file in self._walk(entry, skipped)]
        return logs if entries else None

    def _exists(self, uri: str) -> bool:
        try:
            return self.files.entry(uri) is not None
        except OSError:  # the user may have no rights above their own folder
            return False

    def _walk(self, start: Entry, skipped: list[str]) -> Iterator[LogFile]:
        if start.is_file:
            yield self.log_file(start.uri, start.uri)
            return
        entries = sorted(self.files.entries(start.uri))
        refuse_table_formats(start.uri, (entry.name for entry in entries))
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_file and not is_log_name(entry.name):
                skipped.append(entry.uri)
            elif entry.is_file or not self._is_transitions(entry.uri):
                yield from self._walk(entry, skipped)

    def log_file(self, uri: str, label: str) -> LogFile:
        return LogFile(uri, label, partial(self.files.open, uri))

    def parts(self, folder: str) -> list[str]:
        """The URIs of the files that Spark wrote into a folder, in the order of their tasks."""
        parts = (entry for entry in self.files.entries(folder) if entry.name.startswith("part-"))
        return [part.uri for part in sorted(parts, key=lambda part: int(part.name.split("-")[1]))]

    def _is_transitions(self, folder: str) -> bool:
        try:
            with self.files.open(f"{folder}/{FILE_NAME}") as stream:
                return bool(json.load(stream)["format"] == FORMAT)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    @contextmanager
    def atomic_folder(self, target: str) -> Iterator[str]:
        """Yield the URI of an empty folder that takes the place of `target` on success."""
        if self._is_local(target) or target.startswith("file:/"):
            path = re.sub("^file:(//[^/]*)?", "", target)
            with output.atomic_folder(path, is_transitions) as folder:
                yield f"file://{folder}"
                for checksum in folder.glob(".*.crc"):
                    checksum.unlink()
            return
        target = target.rstrip("/")
        parent, slash, name = target.rpartition("/")
        hidden = f"{parent}{slash}.{name}.{secrets.token_hex(4)}"
        with _explained(f"Cannot write to {target}"):
            self._check_replaceable(target)
            self.files.make_folder(f"{hidden}.partial")
            staging = self.files.entry(f"{hidden}.partial")
            assert staging is not None
        try:
            yield staging.uri
            with _explained(f"Cannot write to {target}"):
                if earlier := self._check_replaceable(target):
                    self.files.rename(earlier, f"{hidden}.old")
                self.files.rename(staging, target)
                self.files.delete(f"{hidden}.old")
        finally:
            self.files.delete(staging.uri)

    def _check_replaceable(self, target: str) -> Entry | None:
        found = self.files.entry(target)
        in_use = found and (found.is_file or self.files.entries(found.uri))
        if in_use and not self._is_transitions(target):
            raise InputError(
                f"{target} holds files that this command did not write, so it is left as it is. "
                "Choose a new or empty folder."
            )
        return found


def _parents(uri: str) -> Iterator[str]:
    while (uri := uri.rpartition("/")[0]) and not uri.endswith((":", "/")):
        yield uri


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {str(error).rstrip('.')}.") from error
