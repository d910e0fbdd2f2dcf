"""One worker's rotating JSON Lines files, to which a write is added whole or not at all."""

import errno
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

_HEADROOM = 64 * 1024  # bytes that must fit, beyond a failed write, before the log is healthy again


class LogFile:
    def __init__(
        self, folder: Path, prefix: str, *, fsync: bool, max_bytes: int, max_seconds: float
    ) -> None:
        self.problem: str | None = None
        """Why the log cannot be written, until `maintain` finds that it can."""
        self._folder, self._prefix, self._fsync = folder, prefix, fsync
        self._max_bytes, self._max_seconds = max_bytes, max_seconds
        self._file: int | None = None
        self._path = folder
        self._size = self._failed_bytes = 0
        self._opened = 0.0

    def append(self, lines: bytes) -> None:
        """Once this returns, the kernel has the lines: they outlive the process."""
        try:
            self._write(lines)
        except OSError as error:
            self.problem, self._failed_bytes = error.strerror or str(error), len(lines)
            self._roll_back()
            raise
        self._size += len(lines)
        if self._size >= self._max_bytes:
            self.close()

    def maintain(self) -> None:
        """Between writes: close a file that is old or was removed, and check for disk space."""
        if self._file is not None and (
            time.monotonic() - self._opened > self._max_seconds or not self._path.exists()
        ):
            self.close()
        if self.problem is not None:
            # A service that is not ready gets no traffic, so it must try a write of its own.
            with suppress(OSError):
                self._write(b" " * (self._failed_bytes + _HEADROOM))
                self.problem = None
            self._roll_back()
        if self._disk_is_full():
            self.problem = os.strerror(errno.ENOSPC)

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            with suppress(OSError):
                os.close(file)
                if not self._size:
                    self._path.unlink()

    def _write(self, lines: bytes) -> None:
        file = self._open() if self._file is None else self._file
        written = os.write(file, lines)
        while written < len(lines):
            written += os.write(file, lines[written:])
        if self._fsync:
            os.fsync(file)

    def _open(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._path = self._folder / f"{self._prefix}-{stamp}-{secrets.token_hex(6)}.jsonl"
        self._file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
        self._size, self._opened = 0, time.monotonic()
        if self._fsync:  # the file's name must outlive a power cut too
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return self._file

    def _roll_back(self) -> None:
        """Remove what was not acknowledged, so that a later line does not continue a torn one."""
        if self._file is not None and self._size:
            with suppress(OSError):
                os.ftruncate(self._file, self._size)
                return
        self.close()

    def _disk_is_full(self) -> bool:
        try:
            disk = os.statvfs(self._folder)
        except OSError:
            return False  # the next write makes the folder again, or says why it cannot
        free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        # Some network file systems report no size at all.
        return disk.f_blocks > 0 and free * disk.f_frsize < _HEADROOM
