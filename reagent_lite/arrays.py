"""Array types, and arithmetic on ragged arrays.

A ragged array is a flat array with `offsets`: group `i` is `flat[offsets[i]:offsets[i + 1]]`.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Codes = NDArray[np.uint8]


def offsets_of(lengths: Ints) -> Ints:
    """The offsets of groups with these lengths."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def owners_of(offsets: Ints) -> Ints:
    """The group that each flat position belongs to."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def take_groups(offsets: Ints, groups: Ints) -> tuple[Ints, Ints]:
    """The flat positions of these groups, in their order, and the offsets that they then have."""
    lengths = offsets[groups + 1] - offsets[groups]
    taken = offsets_of(lengths)
    return np.arange(taken[-1]) + np.repeat(offsets[groups] - taken[:-1], lengths), taken
