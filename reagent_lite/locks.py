"""Lock files that end with their process, and are removed when they are released.

The `filelock` package leaves its files in place, which here would be among the user's outputs.
"""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

_log = logging.getLogger(__name__)


@contextmanager
def lock_file(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Hold an exclusive lock. If another holds it, wait, or else raise `BlockingIOError`.

    Yields False where the system has no locks, and so nothing is known of other holders.
    """
    if sys.platform == "win32":  # no flock, and an open file could not be removed
        yield False
        return
    while True:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with path.open("ab") as file:
            is_locked = _lock(file.fileno(), path, wait)
            # The last holder may have removed the file after it was opened here.
            if not _is_at(file.fileno(), path):
                continue
            try:
                yield is_locked
            finally:
                with suppress(OSError):
                    path.unlink()
            return


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Let `is_in_use` see that this process depends on a folder. Any number of processes may."""
    with ExitStack() as stack:
        with suppress(OSError):  # where a folder cannot be locked, its use goes unseen
            _lock_folder(folder, stack, shared=True)
        yield


def is_in_use(folder: Path) -> bool:
    """Whether a process on this machine is within `in_use` of the folder."""
    with ExitStack() as stack:
        try:
            _lock_folder(folder, stack, shared=False)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _lock_folder(folder: Path, stack: ExitStack, shared: bool) -> None:
    """The lock is on the folder itself, so it needs no write access and outlasts any file in it."""
    if sys.platform == "win32":
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _lock(descriptor: int, path: Path, wait: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        _warn_once(path.parent)
        return False
    return True


@cache
def _warn_once(folder: Path) -> None:
    _log.warning("%s cannot be locked, so run one command at a time there.", folder)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
