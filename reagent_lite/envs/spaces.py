"""Gymnasium spaces that also carry what logs need: the names of categories, and missing values."""

import numpy as np
from gymnasium import spaces

MISSING = -1.0


class Named(spaces.Discrete[np.int64]):
    """A `Discrete` space whose values are logged by name. A name of None is a missing value."""

    def __init__(self, *names: str | None) -> None:
        super().__init__(len(names))
        self.names = names


class Amount(spaces.Box):
    """One number from 0 to `high`, or `MISSING`."""

    def __init__(self, high: float) -> None:
        super().__init__(MISSING, high, shape=(1,), dtype=np.float64)
