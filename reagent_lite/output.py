"""Output that appears whole or not at all, and never replaces what is not ours."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reagent_lite.errors import InputError

PathLike = str | os.PathLike[str]


def check_replaceable(folder: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse an output folder unless it is absent, empty, or an earlier output of the same kind."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, but the output is a folder. Choose another path.")
    if any(folder.iterdir()) and not is_ours(folder):
        raise InputError(
            f"{folder} holds files that this command did not write, so it is left as it is. "
            "Choose a new or empty folder."
        )


@contextmanager
def atomic_folder(path: PathLike, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds."""
    folder = Path(path).resolve()
    check_replaceable(folder, is_ours)
    with _scratch_beside(folder) as scratch:
        scratch.mkdir()
        yield scratch
        check_replaceable(folder, is_ours)
        if not folder.exists():
            scratch.rename(folder)
        elif not _exchange(scratch, folder):
            old = scratch.with_suffix(".old")
            folder.rename(old)
            scratch.rename(folder)
            shutil.rmtree(old)


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that, once written and flushed to disk, takes the place of `path`."""
    file = Path(path).resolve()
    if file.is_dir():
        raise InputError(f"{path} is a folder, but the output is a file. Choose another path.")
    with _scratch_beside(file) as scratch:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(file)


@contextmanager
def exclusive_lock(marker: Path) -> Iterator[None]:
    """Hold a lock on an existing file for its folder's sake. It ends with the process."""
    with marker.open("rb") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another process is writing {marker.parent}. Wait for it, or end it."
                ) from None
        yield


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """A hidden name on the target's file system, where a rename is atomic."""
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    made = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write to {target}: {error.strerror}. Choose another path."
        ) from error
    try:
        yield scratch
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)
        for parent in made:
            with suppress(OSError):  # not empty: the output arrived
                parent.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step where Linux can, so that a reader never finds neither."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(renameat2 and renameat2(here, bytes(first), here, bytes(second), exchange) == 0)
