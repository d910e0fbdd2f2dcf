"""An index of the episodes in a folder of transitions, by which any subset of them is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.arrays import Bools, Hashes, Ints
from reagent_lite.data.convert import episode_offsets, unit_hashes

if TYPE_CHECKING:
    from reagent_lite.timeline import Transitions

ARRAY_COLUMNS = (
    *("mdp_id", "unit_id", "sequence_number", "terminal", "truncated", "began_earlier"),
    *("state_features", "next_state_features", "time_diff", "reward", "metrics"),
    *("action", "action_index", "action_probability", "possible_actions", "possible_next_actions"),
    "sample_weight",
)
"""What `to_episodes` reads, and so what is read unless other columns are named."""

_PROCESS_BYTES = 0.85e9  # torch, Arrow and the rest, before any data
_BYTES_PER_VALUE = 100  # Arrow's copies, the encoded and normalized arrays, and working space


@dataclass(frozen=True)
class _Block:
    """Consecutive row groups of one file, and the whole episodes that begin in them."""

    file: Path
    row_groups: range
    skip: int
    episodes: slice


class Dataset:
    """Holds a few bytes an episode. Subsets are boolean masks over the episodes, in file order."""

    def __init__(self, transitions: "Transitions") -> None:
        self.manifest = transitions.manifest
        self._blocks: list[_Block] = []
        units, lengths = [], []
        counted = candidates = 0
        for file in transitions.files:
            parquet = pq.ParquetFile(file)
            self.columns: list[str] = parquet.schema_arrow.names
            if not self.manifest.table.weighted and "sample_weight" in self.columns:
                self.columns.remove("sample_weight")  # a column of the user's, only carried along
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            edges = np.cumsum([0, *(group.num_rows for group in groups)])
            offsets = episode_offsets(parquet.read(["terminal", "truncated"]))
            lengths.append(np.diff(offsets).astype(np.int32))
            for number, group in enumerate(groups):
                candidates += _candidate_values(group)
                low, high = np.searchsorted(offsets[:-1], edges[number : number + 2])
                if high == low:
                    continue
                ids = parquet.read_row_group(number, self._present(["mdp_id", "unit_id"]))
                units.append(unit_hashes(ids, offsets[low:high] - edges[number]))
                spanned = range(number, int(np.searchsorted(edges, offsets[high])))
                episodes = slice(counted + low, counted + high)
                self._blocks.append(_Block(file, spanned, offsets[low] - edges[number], episodes))
            counted += len(offsets) - 1
        self.unit: Hashes = np.concatenate(units)
        self.length: Ints = np.concatenate(lengths)
        table = self.manifest.table
        offered = max(candidates / self.length.sum(), len(table.actions) / 2)
        self._values_per_row = 8 + len(table.state_features) + offered

    def __len__(self) -> int:
        return len(self.unit)

    def rows(self, chosen: Bools) -> int:
        return int(self.length.sum(where=chosen, dtype=np.int64))

    def spare_bytes(self, memory_gb: float) -> float:
        """What a process that keeps to this budget has left for data."""
        return max(memory_gb * 1e9 - _PROCESS_BYTES - 30 * len(self), 0.1e9)

    def rows_that_fit(self, memory_gb: float) -> int:
        """How many rows can be worked on at once by a process that keeps to this budget."""
        return int(self.spare_bytes(memory_gb) / (_BYTES_PER_VALUE * self._values_per_row))

    def sample(self, chosen: Bools, max_rows: int) -> Bools:
        """Whole units from `chosen`, of about `max_rows` rows at most; all of them if they fit.

        Each unit has the same chance whatever its size, so averages stay unbiased.
        """
        rows = self.rows(chosen)
        if rows <= max_rows:
            return chosen
        draw = self.unit.astype(np.uint32)  # the low bits: the split goes by the high ones
        least = int(draw.min(where=chosen, initial=2**32 - 1))
        return chosen & (draw <= max(int(2**32 * max_rows / rows), least))

    def read(self, chosen: Bools, columns: Sequence[str] = ARRAY_COLUMNS) -> pa.Table:
        """The chosen episodes, at least one. Columns that the transitions lack are left out."""
        return pa.concat_tables(self.stream(chosen, columns))

    def stream(
        self, chosen: Bools, columns: Sequence[str] = ARRAY_COLUMNS, blocks: Ints | None = None
    ) -> Iterator[pa.Table]:
        """The chosen episodes, a block of whole ones at a time: all blocks, or those numbered."""
        names = self._present(columns)
        for number in self.blocks_with(chosen) if blocks is None else blocks:
            block = self._blocks[number]
            keep = chosen[block.episodes].repeat(self.length[block.episodes])
            # Whole columns only: Parquet would also take a name for a path into a struct.
            table = pq.ParquetFile(block.file).read_row_groups(block.row_groups, names)
            yield table.select(names).slice(block.skip, len(keep)).filter(keep)

    def blocks_with(self, chosen: Bools) -> Ints:
        return np.flatnonzero([chosen[block.episodes].any() for block in self._blocks])

    def _present(self, columns: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(columns) if name in self.columns]


def _candidate_values(group: pq.RowGroupMetaData) -> int:
    columns = (group.column(i) for i in range(group.num_columns))
    return sum(c.num_values for c in columns if c.path_in_schema.startswith("possible_actions."))
