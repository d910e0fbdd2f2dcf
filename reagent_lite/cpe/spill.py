"""Arrays that wait on disk between passes over logs that exceed memory."""

import tempfile
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reagent_lite.errors import InputError


class Spill:
    """Arrays by key, in a temporary file that has no name, so that not even a crash leaves it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)
        self._index: dict[Hashable, tuple[int, int, np.dtype[Any]]] = {}

    def __setitem__(self, key: Hashable, values: NDArray[Any]) -> None:
        self._index[key] = self._file.seek(0, 2), len(values), values.dtype
        try:
            np.ascontiguousarray(values).tofile(self._file)
        except OSError as error:
            raise InputError(
                f"The logs exceed memory_gb, and their scores do not fit in {tempfile.gettempdir()}"
                ". Free some space there, or set TMPDIR to a folder on a larger disk."
            ) from error

    def __getitem__(self, key: Hashable) -> NDArray[Any]:
        position, count, dtype = self._index[key]
        self._file.seek(position)
        return np.fromfile(self._file, dtype, count)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._index
