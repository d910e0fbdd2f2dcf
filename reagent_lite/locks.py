"""Lock files that end with their process, and are removed when they are released.

The `filelock` package leaves its files in place, which here would be among the user's outputs.
"""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_log = logging.getLogger(__name__)


@contextmanager
def lock_file(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Hold an exclusive lock. If another holds it, wait, or else raise `BlockingIOError`.

    Yields False where the system has no locks, and so nothing is known of other holders.
    """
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


def _lock(descriptor: int, path: Path, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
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
