"""The driver's access to files by URI. Every failure is an OSError.

A classic session lends its Hadoop client, which has the cluster's schemes and credentials. Spark
Connect has no JVM on the client, so there Arrow's file systems are used.
"""

import fnmatch
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.fs
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession


class Entry(NamedTuple):
    uri: str
    is_file: bool

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]


class ArrowFiles:
    default_is_local = True
    """Whether a path without a scheme means this machine's disk, and not, say, HDFS."""

    def _at(self, uri: str) -> tuple[Any, str]:
        root, path = _split(uri)
        try:
            system, base = pyarrow.fs.FileSystem.from_uri(re.sub("^s3[an]:", "s3:", root) + "/")
        except pa.ArrowException as error:
            raise OSError(str(error)) from error
        return system, base.rstrip("/") + path

    def entry(self, uri: str) -> Entry | None:
        system, path = self._at(uri)
        found = system.get_file_info(path)
        exists = found.type != pyarrow.fs.FileType.NotFound
        return Entry("".join(_split(uri)).rstrip("/"), found.is_file) if exists else None

    def entries(self, folder: str) -> list[Entry]:
        system, path = self._at(folder)
        found = system.get_file_info(pyarrow.fs.FileSelector(path or "/"))
        return [Entry(f"{folder}/{info.base_name}", info.is_file) for info in found]

    def glob(self, pattern: str) -> list[Entry]:
        root, path = _split(pattern)
        found = [Entry(root, is_file=False)]
        for part in filter(None, path.split("/")):
            folders = [entry.uri for entry in found if not entry.is_file]
            if re.search(r"[*?\[]", part):
                inside = (entry for folder in folders for entry in self.entries(folder))
                found = [entry for entry in inside if fnmatch.fnmatchcase(entry.name, part)]
            else:
                found = list(filter(None, (self.entry(f"{folder}/{part}") for folder in folders)))
        return found

    def open(self, uri: str) -> IO[bytes]:
        system, path = self._at(uri)
        return io.BufferedReader(system.open_input_file(path))

    def make_folder(self, uri: str) -> None:
        system, path = self._at(uri)
        system.create_dir(path)

    def upload(self, file: Path, uri: str) -> None:
        system, path = self._at(uri)
        pyarrow.fs.copy_files(str(file), path, destination_filesystem=system)

    def rename(self, old: Entry, new: str) -> None:
        if old.is_file:
            system, path = self._at(old.uri)
            system.move(path, self._at(new)[1])
            return
        self.make_folder(new)  # an object store cannot move a folder
        for entry in sorted(self.entries(old.uri)):
            self.rename(entry, f"{new}/{entry.name}")
        self.delete(old.uri)

    def delete(self, uri: str) -> None:
        system, path = self._at(uri)
        if entry := self.entry(uri):
            (system.delete_file if entry.is_file else system.delete_dir)(path)


def _split(uri: str) -> tuple[str, str]:
    """The scheme with the host, and the path."""
    parts = re.fullmatch(r"([^:]+:)(?://([^/]*))?(.*)", uri, re.DOTALL)
    assert parts is not None
    return f"{parts[1]}//{parts[2] or ''}", parts[3]


class HadoopFiles:
    def __init__(self, spark: SparkSession) -> None:
        jvm: Any = spark._jvm
        self._path = jvm.org.apache.hadoop.fs.Path
        self._configuration = spark._jsparkSession.sessionState().newHadoopConf()
        with self._at("/") as (system, _):
            self.default_is_local: bool = system.getScheme() == "file"

    @contextmanager
    def _at(self, uri: str) -> Iterator[tuple[Any, Any]]:
        with _as_os_error():
            path = self._path(uri)
            yield path.getFileSystem(self._configuration), path

    def entry(self, uri: str) -> Entry | None:
        with self._at(uri) as (system, path):
            return _entry(system.getFileStatus(path)) if system.exists(path) else None

    def entries(self, folder: str) -> list[Entry]:
        with self._at(folder) as (system, path):
            return [_entry(status) for status in system.listStatus(path)]

    def glob(self, pattern: str) -> list[Entry]:
        with self._at(pattern) as (system, path):
            return [_entry(status) for status in system.globStatus(path) or []]

    def open(self, uri: str) -> IO[bytes]:
        with self._at(uri) as (system, path):
            stream = _HadoopStream(system.open(path), system.getFileStatus(path).getLen())
            return io.BufferedReader(stream, 2**16)

    def make_folder(self, uri: str) -> None:
        with self._at(uri) as (system, path):
            system.mkdirs(path)

    def upload(self, file: Path, uri: str) -> None:
        with self._at(uri) as (system, path):
            system.copyFromLocalFile(self._path(f"file:{file}"), path)

    def rename(self, old: Entry, new: str) -> None:
        with self._at(old.uri) as (system, path):
            if not system.rename(path, self._path(new)):
                raise OSError(f"Could not rename {old.uri} to {new}")

    def delete(self, uri: str) -> None:
        with self._at(uri) as (system, path):
            system.delete(path, True)


def _entry(status: Any) -> Entry:
    return Entry(status.getPath().toString(), status.isFile())


@contextmanager
def _as_os_error() -> Iterator[None]:
    from py4j.protocol import Py4JJavaError  # which a client of Spark Connect may lack

    try:
        yield
    except Py4JJavaError as error:
        raise OSError(error.java_exception.toString().splitlines()[0].rstrip(".")) from error
    except PySparkException as error:
        raise OSError(str(error).splitlines()[0].rstrip(".")) from error


class _HadoopStream(io.RawIOBase):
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
        with _as_os_error():
            self._stream.seek(self._at)
            data = self._stream.readNBytes(wanted)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._stream.close()
        super().close()
