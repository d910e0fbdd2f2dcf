"""Output that appears whole or not at all, has one writer, and never replaces what is not ours.

A command writes under a hidden name beside its output, such as `.run.reagent-lite.partial`, and
renames that into place. A folder that cannot be renamed, such as a mount point, holds the hidden
files itself, and its entries are moved instead. Whatever a killed command left is cleared by the
next one that claims the path.
"""

import ctypes
import os
import re
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from reagent_lite.errors import InputError, reporting_full_disk
from reagent_lite.locks import lock_file

PathLike = str | os.PathLike[str]

_WORKING_FILE = re.compile(r"(?:\.(?P<target>.+))?\.reagent-lite\.(lock|partial|old|new)")
_SCRATCH_PREFIX = "reagent-lite-scratch-"


@dataclass(frozen=True)
class _Staging:
    """The hidden files through which one output is written: inside it, or else beside it."""

    target: Path
    inside: bool

    def path(self, role: str) -> Path:
        if self.inside:
            return self.target / f".reagent-lite.{role}"
        return self.target.with_name(f".{self.target.name}.reagent-lite.{role}")

    def commit(self) -> None:
        """Put the finished folder in place, in steps that `recover` can finish or undo."""
        partial, old = self.path("partial"), self.path("old")
        if self.inside:
            old.mkdir()
            for name in sorted(contents(self.target), reverse=True):
                (self.target / name).rename(old / name)
            partial.rename(self.path("new"))
            self.recover()
        elif not self.target.exists():
            partial.rename(self.target)
        elif not _exchange(partial, self.target):
            self.target.rename(old)
            partial.rename(self.target)

    def recover(self) -> None:
        """Leave the old output or the new one, whole, and no other file but the lock."""
        old, new = self.path("old"), self.path("new")
        if self.inside:
            source = new if new.exists() else old
            # Sorted, so that a manifest arrives first and a reader can tell that files are missing.
            for entry in sorted(source.glob("*")):
                entry.rename(self.target / entry.name)
        elif old.exists() and not self.target.exists():
            old.rename(self.target)
        for path in (old, new, self.path("partial")):
            _remove(path)


_claims: dict[tuple[int, Path], _Staging] = {}
"""By thread and output, so that a command may claim again what it holds, and no other thread."""


@contextmanager
def claim(path: PathLike) -> Iterator[_Staging]:
    """Be the only writer of a file or folder, whether or not it exists yet."""
    target = Path(path).resolve()
    key = (threading.get_ident(), target)
    with reporting_full_disk(path), ExitStack() as stack:
        if key not in _claims:
            try:
                _claims[key] = _lock(target, stack)
            except BlockingIOError:
                raise InputError(
                    f"Another command is writing {path}. Wait for it, or choose another path."
                ) from None
            except OSError as error:
                raise InputError(
                    f"Cannot write to {path}: {error.strerror}. Choose another path."
                ) from error
            stack.callback(_claims.pop, key)
        yield _claims[key]


def contents(folder: Path) -> set[str]:
    """The names in a folder, without the hidden files of a command that is or was at work."""
    names = {entry.name for entry in folder.iterdir() if not _WORKING_FILE.fullmatch(entry.name)}
    if os.path.ismount(folder.resolve()):
        names.discard("lost+found")  # a new ext4 volume has it
    return names


def check_replaceable(folder: Path, is_ours: Callable[[Path], bool]) -> None:
    """Refuse an output folder unless it is absent, empty, or an earlier output of the same kind."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, but the output is a folder. Choose another path.")
    if contents(folder) and not is_ours(folder):
        raise InputError(
            f"{folder} holds files that this command did not write, so it is left as it is. "
            "Choose a new or empty folder."
        )


@contextmanager
def atomic_folder(path: PathLike, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` if the block succeeds."""
    with claim(path) as staging:
        check_replaceable(staging.target, is_ours)
        try:
            staging.path("partial").mkdir()
            yield staging.path("partial")
            check_replaceable(staging.target, is_ours)
            staging.commit()
        finally:
            staging.recover()


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a path whose file, once written and flushed to disk, takes the place of `path`."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder, but the output is a file. Choose another path.")
    with claim(path) as staging:
        partial = staging.path("partial")
        try:
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            partial.replace(staging.target)
        finally:
            staging.recover()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If its process is killed, the next call on this machine removes it."""
    root = Path(tempfile.gettempdir())
    for lock in root.glob(f".{_SCRATCH_PREFIX}*.lock"):
        # It may be in use, or be another user's.
        with suppress(OSError), lock_file(lock) as is_abandoned:
            if is_abandoned:
                _remove(root / lock.stem.removeprefix("."))
    folder = root / f"{_SCRATCH_PREFIX}{secrets.token_hex(8)}"
    with (
        reporting_full_disk(folder, "set TMPDIR to a folder on a larger disk"),
        lock_file(root / f".{folder.name}.lock", wait=True),
    ):
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            _remove(folder)


def is_scratch(path: Path) -> bool:
    """Whether the path is within a `scratch_folder`, and so will not last."""
    return any(part.startswith(_SCRATCH_PREFIX) for part in path.parts)


def remove_leftovers(folder: Path) -> None:
    """Clear what killed commands left of the outputs directly within a folder."""
    for entry in list(folder.iterdir()):
        found = _WORKING_FILE.fullmatch(entry.name)
        if found and found["target"]:
            with suppress(InputError), claim(folder / found["target"]):  # unless still at work
                pass


def _lock(target: Path, stack: ExitStack) -> _Staging:
    """Take the locks of an output, until `stack` closes, and clear what a killed writer left."""
    for parent in reversed(target.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, parent)
    beside, inside = _Staging(target, inside=False), _Staging(target, inside=True)
    parent_is_writable = os.access(target.parent, os.W_OK) and target != target.parent
    if parent_is_writable or not target.is_dir():
        stack.enter_context(lock_file(beside.path("lock")))
        beside.recover()
    if not target.is_dir():
        return beside
    # A command in a container may know the folder as a mount point, and hold only the inner lock.
    with ExitStack() as inner:
        inner.enter_context(lock_file(inside.path("lock")))
        inside.recover()
        if parent_is_writable and _can_be_renamed(beside, inside):
            return beside
        stack.push(inner.pop_all())
        return inside


def _can_be_renamed(beside: _Staging, inside: _Staging) -> bool:
    if Path.cwd().is_relative_to(beside.target):
        return False  # the user's shell would be left in a deleted folder
    # `os.path.ismount` misses a bind mount, but no file can be renamed across one.
    beside.path("partial").touch()
    try:
        beside.path("partial").rename(inside.path("partial"))
    except OSError:
        beside.path("partial").unlink()
        return False
    inside.path("partial").unlink()
    return True


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step where Linux can, so that a reader never finds neither."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(renameat2 and renameat2(here, bytes(first), here, bytes(second), exchange) == 0)
