"""Files on any file system that Spark can reach, through the driver's Hadoop client."""

import io
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from reagent_lite.errors import InputError
from reagent_lite.output import atomic_folder
from reagent_lite.timeline.files import (
    LogFile,
    is_hidden,
    is_log_name,
    is_uri,
    refuse_table_formats,
)
from reagent_lite.timeline.manifest import FILE_NAME, FORMAT, is_transitions


class Storage:
    def __init__(self, spark: SparkSession) -> None:
        self._jvm: Any = spark._jvm
        self._configuration = spark._jsparkSession.sessionState().newHadoopConf()

    def _at(self, path: str) -> tuple[Any, Any]:
        """The file system of a path, and the path in Hadoop's form."""
        hadoop_path = self._jvm.org.apache.hadoop.fs.Path(path)
        return hadoop_path.getFileSystem(self._configuration), hadoop_path

    def is_local(self, path: str) -> bool:
        """Whether a path without a scheme means this machine's disk, and not, say, HDFS."""
        return not is_uri(path) and self._at("/")[0].getScheme() == "file"

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | None:
        with _explained(f"Cannot list {pattern}"):
            system, path = self._at(pattern)
            if system.exists(path):
                found = [system.getFileStatus(path)]
            else:
                found = [
                    s for s in system.globStatus(path) or [] if not is_hidden(s.getPath().getName())
                ]
            return (
                [file for status in found for file in self._walk(system, status, skipped)]
                if found
                else None
            )

    def _walk(self, system: Any, status: Any, skipped: list[str]) -> Iterator[LogFile]:
        uri = status.getPath().toString()
        if status.isFile():
            yield LogFile(uri, uri, partial(self._open, uri, status.getLen()))
            return
        entries = {
            entry.getPath().getName(): entry for entry in system.listStatus(status.getPath())
        }
        refuse_table_formats(uri, entries)
        for name, entry in entries.items():
            if is_hidden(name):
                continue
            if is_log_name(name) if entry.isFile() else not self._is_transitions(f"{uri}/{name}"):
                yield from self._walk(system, entry, skipped)
            elif entry.isFile():
                skipped.append(f"{uri}/{name}")

    def _open(self, uri: str, size: int) -> IO[bytes]:
        system, path = self._at(uri)
        try:
            return io.BufferedReader(_Stream(system.open(path), size), 2**16)
        except Py4JJavaError as error:
            raise OSError(_cause(error)) from error

    def _is_transitions(self, folder: str) -> bool:
        system, path = self._at(f"{folder}/{FILE_NAME}")
        if not system.exists(path):
            return False
        try:
            with self._open(path.toString(), system.getFileStatus(path).getLen()) as stream:
                return bool(json.load(stream)["format"] == FORMAT)
        except (ValueError, KeyError, TypeError):
            return False

    def as_log_file(self, uri: str) -> LogFile:
        system, path = self._at(uri)
        return next(self._walk(system, system.getFileStatus(path), []))

    def names(self, folder: str) -> list[str]:
        system, path = self._at(folder)
        return sorted(entry.getPath().getName() for entry in system.listStatus(path))

    def upload(self, file: Path, uri: str) -> None:
        system, path = self._at(uri)
        system.copyFromLocalFile(self._at(f"file:{file}")[1], path)

    def rename(self, old: str, new: str) -> None:
        system, path = self._at(old)
        if not system.rename(path, self._at(new)[1]):
            raise OSError(f"Could not rename {old} to {new}.")

    def delete(self, uri: str) -> None:
        system, path = self._at(uri)
        system.delete(path, True)

    @contextmanager
    def atomic_folder(self, output: str) -> Iterator[str]:
        """Yield the URI of a scratch folder that takes the place of `output` on success."""
        if self.is_local(output):
            with atomic_folder(output, is_transitions) as folder:
                yield f"file:{folder}"
                for checksum in folder.glob(".*.crc"):
                    checksum.unlink()
            return
        with _explained(f"Cannot write to {output}"):
            system, path = self._at(output)
            target = system.makeQualified(path).toString()
            self._check_replaceable(target)
            parent, _, name = target.rpartition("/")
            scratch = f"{parent}/.{name}.{secrets.token_hex(4)}.partial"
            system.mkdirs(self._at(scratch)[1])
        try:
            yield scratch
            self._check_replaceable(target)
            if system.exists(path):
                self.rename(target, f"{scratch}.old")
            self.rename(scratch, target)
            self.delete(f"{scratch}.old")
        finally:
            self.delete(scratch)

    def _check_replaceable(self, folder: str) -> None:
        system, path = self._at(folder)
        if system.exists(path) and self.names(folder) and not self._is_transitions(folder):
            raise InputError(
                f"{folder} holds files that this command did not write, so it is left as it is. "
                "Choose a new or empty folder."
            )


class _Stream(io.RawIOBase):
    """A Hadoop input stream as a Python file. Only headers and footers come this way."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size, self._at = stream, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._at, 2**20)
        if wanted <= 0:
            return 0
        try:
            self._stream.seek(self._at)
            data = self._stream.readNBytes(wanted)
        except Py4JJavaError as error:
            raise OSError(_cause(error)) from error
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._stream.close()
        super().close()


def _cause(error: Py4JJavaError) -> str:
    return str(error.java_exception.toString()).splitlines()[0].rstrip(".")


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Py4JJavaError as error:
        raise InputError(f"{failure}: {_cause(error)}.") from error
    except PySparkException as error:
        raise InputError(f"{failure}: {str(error).splitlines()[0].rstrip('.')}.") from error
