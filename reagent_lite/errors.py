"""The errors that users are meant to read."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """Bad data or settings. The message names the file, row or key, and the mend. Exit status 2.

    Example:
        >>> try:
        ...     rl.build_timeline("logs.csv", "transitions")
        ... except rl.InputError as error:
        ...     print(error)
    """


class ModelError(RuntimeError):
    """A model that must not be used: it diverged, or its export differs from it. Exit status 1.

    Example:
        >>> try:
        ...     rl.train_offline("logs.csv", "runs/first")
        ... except rl.ModelError as error:
        ...     print(error)
    """


def newer_format(what: object, version: object, known: int) -> InputError:
    return InputError(
        f"{what} has format version {version}, and this reagent-lite reads up to {known}. "
        "Upgrade reagent-lite."
    )


@contextmanager
def reporting_full_disk(path: object, mend: str = "choose another path") -> Iterator[None]:
    """Turn a full disk or quota into an `InputError` that names what was being written."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise InputError(
            f"Cannot write {path}: {os.strerror(error.errno)}. Free some space there, or {mend}."
        ) from error
