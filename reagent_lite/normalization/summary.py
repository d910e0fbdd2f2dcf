"""What one pass over the rows keeps of each feature: exact totals and a bounded sample."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.encode import distinct_id_lists, encode_features, to_numpy
from reagent_lite.data.schema import Feature
from reagent_lite.normalization.vocabulary import ValueCounts

_HUGE = 1e150  # larger values are treated as infinite, so that squares do not overflow


@dataclass
class Summary:
    """The statistics of one feature. Read the properties only after the last `add`."""

    name: str
    is_text: bool
    derived: Feature | None = None
    """What it is, if it is derived from a time or a list of ids."""
    rows: int = 0
    absent: int = 0
    runs: int = 0
    """How many runs of equal numbers there are in consecutive rows."""
    low: float = np.inf
    high: float = -np.inf
    texts: Counter[str] = field(default_factory=Counter)
    """In the sample."""
    all_texts: ValueCounts = field(default_factory=ValueCounts)
    """In all rows. For the length of a list, these are its ids."""
    _sampled: list[Floats] = field(default_factory=list)

    def add(self, column: Any, sampled: Ints) -> None:
        """Add an Arrow column to the totals, and its rows `sampled` to the sample."""
        self.rows += len(column)
        if self.is_text:
            self.absent += column.null_count
            self.all_texts.add(column)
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

    def add_derived(self, source: Any, decided: Floats | float, sampled: Ints) -> None:
        """Add the column that it is derived from, with the times of those rows' decisions."""
        assert self.derived is not None
        name = self.derived.logged_name
        if self.derived.part == "length":
            distinct, of_row = distinct_id_lists(source, name)
            lists = pa.array(distinct, pa.list_(pa.string())).take(of_row)
            self.all_texts.add(lists.flatten())
            self.add(pc.list_value_length(lists), sampled)
        else:
            structs = pa.table({name: source}).to_struct_array()
            self.add(pa.array(encode_features(structs, [self.derived], decided)[:, 0]), sampled)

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
