"""64-bit hashes of numbers, the same on every machine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Hashes


def mix(values: Hashes) -> Hashes:
    """The finalizer of SplitMix64: one-to-one, and each input bit affects every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_rows(matrix: NDArray[Any]) -> Hashes:
    """Equal for equal rows, in which NaN equals NaN."""
    hashes = np.ones(len(matrix), dtype=np.uint64)
    for column in matrix.T:
        numbers = np.where(np.isnan(column), np.nan, column.astype(np.float64) + 0.0)  # -0.0 is 0
        hashes = mix(hashes + mix(numbers.view(np.uint64)))
    return hashes
