"""What one pass over the rows keeps of each feature: exact totals and a bounded sample."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.encode import to_numpy

_HUGE = 1e150  # larger values are treated as infinite, so that squares do not overflow


@dataclass
class Summary:
    """The statistics of one feature. Read the properties only after the last `add`."""

    name: str
    is_text: bool
    rows: int = 0
    absent: int = 0
    runs: int = 0
    """How many runs of equal numbers there are in consecutive rows."""
    low: float = np.inf
    high: float = -np.inf
    texts: Counter[str] = field(default_factory=Counter)
    _sampled: list[Floats] = field(default_factory=list)

    def add(self, column: Any, sampled: Ints) -> None:
        """Add an Arrow column to the totals, and its rows `sampled` to the sample."""
        self.rows += len(column)
        if self.is_text:
            self.absent += column.null_count
            counted = pc.value_counts(column.take(sampled).drop_null())
            texts, counts = counted.flatten()
            self.texts.update(dict(zip(texts.to_pylist(), counts.to_pylist(), strict=True)))
            return
        values = to_numpy(column)
        usable = np.abs(values) < _HUGE
        self.absent += int(np.isnan(values).sum())
        self.runs += int(np.count_nonzero(np.diff(values[usable], prepend=np.inf)))
        self.low = float(values.min(where=usable, initial=self.low))
        self.high = float(values.max(where=usable, initial=self.high))
        self._sampled.append(values[sampled[usable[sampled]]])

    @property
    def missing(self) -> float:
        return self.absent / max(self.rows, 1)

    @property
    def has_numbers(self) -> bool:
        return self.low <= self.high

    @property
    def varies(self) -> bool:
        return len(self.texts) > 1 or self.low < self.high

    @cached_property
    def values(self) -> Floats:
        """The sampled numbers, sorted."""
        values = np.sort(np.concatenate([np.empty(0), *self._sampled]))
        self._sampled.clear()
        if self.varies and not self.is_text and (not len(values) or values[0] == values[-1]):
            # The sample missed the few rows that differ.
            return np.concatenate([[self.low], values, [self.high]])
        return values

    @property
    def is_integer(self) -> bool:
        return bool((self.values == np.round(self.values)).all())
