"""Named numbers in memory that workers share. Each writes its own block and reads them all.

prometheus-client's multiprocess mode takes a lock for every addition and keeps its files on a disk
that may be the full one. A block also outlives its worker, so no counter falls on a restart.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.sharedctypes import RawArray
from typing import Any

from reagent_lite.console import warn

Series = tuple[str, ...]
"""A metric's name, then the values of its labels."""

_SLOTS = 32_768
_NAME_BYTES = 2 * 2**20
_NAMES_USED, _SPILL, _FIRST = 0, 1, 2  # slots


def new_block(*, shared: bool) -> Any:
    size = 8 * _SLOTS + _NAME_BYTES
    return RawArray("B", size) if shared else bytearray(size)


class Block:
    """Slots of float64, and one line of JSON for each that says which series it is."""

    def __init__(self, memory: Any) -> None:
        whole = memoryview(memory).cast("B")
        self.values = whole[: 8 * _SLOTS].cast("d")
        self._names = whole[8 * _SLOTS :]
        self._slots: dict[Series, int] = {}
        self._read = 0
        self._full = False

    def slots(self) -> dict[Series, int]:
        used = int(self.values[_NAMES_USED])
        for line in bytes(self._names[self._read : used]).splitlines():
            self._slots[tuple(json.loads(line))] = _FIRST + len(self._slots)
        self._read = used
        return self._slots

    def slot(self, series: Series) -> int:
        """Where the series is counted. Only the block's own worker may call this."""
        return self._slots.get(series) or self.slots().get(series) or self._add(series)

    def _add(self, series: Series) -> int:
        line = json.dumps(series).encode() + b"\n"
        end = self._read + len(line)
        if end > _NAME_BYTES or _FIRST + len(self._slots) == _SLOTS:
            if not self._full:
                warn("/metrics has no room for more series; new ones are left out until a restart.")
            self._full = True
            return _SPILL
        self._names[self._read : end] = line
        self.values[_NAMES_USED] = end  # last, so that a reader never sees half a line
        return self.slots()[series]


def totals(blocks: Sequence[Block]) -> dict[str, dict[Series, float]]:
    """The sum over workers, by metric and then by labels."""
    sums: dict[str, dict[Series, float]] = defaultdict(lambda: defaultdict(float))
    for block in blocks:
        for series, slot in block.slots().items():
            sums[series[0]][series[1:]] += block.values[slot]
    return sums
