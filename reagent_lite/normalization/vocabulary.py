"""Which values of a wide category, or of a list of ids, get a learned vector."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_FLAGS = 32
"""An embedded feature's commonest values also get a flag each, up to this many."""
_FLAGGED_SHARE = 0.01
_MAX_COUNTED = 8_000_000  # distinct values in memory; beyond that the rarest are forgotten


class ValueCounts:
    """How often each text occurs in all the rows, in Arrow, since there may be millions."""

    def __init__(self) -> None:
        self.total = 0
        self._tables = [
            pa.table({"value": pa.array([], pa.string()), "count": pa.array([], pa.int64())})
        ]

    def add(self, texts: Any) -> None:
        self.total += len(texts) - texts.null_count
        values, counts = pc.value_counts(texts.drop_null()).flatten()
        self._tables.append(pa.table({"value": values.cast(pa.string()), "count": counts}))
        if sum(map(len, self._tables)) > _MAX_COUNTED:
            self._tables = [self.by_count().slice(0, _MAX_COUNTED // 2)]

    def by_count(self) -> pa.Table:
        """The columns `value` and `count`, the commonest first."""
        summed = pa.concat_tables(self._tables).group_by("value").aggregate([("count", "sum")])
        summed = pa.table({"value": summed["value"], "count": summed["count_sum"]})
        return summed.sort_by([("count", "descending"), ("value", "ascending")])


def embedded_values(counts: ValueCounts, min_count: int, most: int) -> tuple[list[str], Any]:
    """The vocabulary, the commonest first, and each value's share of all occurrences."""
    table = counts.by_count()
    table = table.filter(pc.greater_equal(table["count"], min_count)).slice(0, most)
    return table["value"].to_pylist(), table["count"].to_numpy() / max(counts.total, 1)


def flagged_codes(shares: Any) -> list[int]:
    """The values that are common enough for a network to learn about each by itself."""
    return list(range(np.count_nonzero(shares[:MAX_FLAGS] >= _FLAGGED_SHARE)))
