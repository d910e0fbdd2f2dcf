"""An index of the episodes in a folder of transitions, by which any subset of them is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.arrays import Bools, Hashes, Ints, offsets_of
from reagent_lite.data.convert import episode_offsets, unit_hashes
from reagent_lite.data.items import TRANSITIONS_FILE, ItemTable
from reagent_lite.data.join import ID_COLUMNS, JOINED_COLUMNS, ItemJoin
from reagent_lite.data.times import SERVED_TIME, TIME_COLUMNS, decision_times
from reagent_lite.data.windows import ARRIVALS, HISTORY_COLUMNS, served_steps
from reagent_lite.errors import InputError

if TYPE_CHECKING:
    from reagent_lite.timeline import Transitions

ARRAY_COLUMNS = (
    "mdp_id", "unit_id", "sequence_number", "terminal", "truncated", "began_earlier",
    "state_features", "next_state_features", "time_diff", "reward", "metrics", "sample_weight",
    "action", "action_index", "action_probability", "possible_actions", "possible_next_actions",
    *HISTORY_COLUMNS, SERVED_TIME,
)  # fmt: skip
"""What `to_episodes` reads, and so what is read unless other columns are named."""

_PROCESS_BYTES = 0.9e9  # torch, Arrow and the rest, before any data
_BYTES_PER_EPISODE = 30  # this index, and the masks over it
_BYTES_PER_VALUE = 100  # Arrow's copies, the encoded and normalized arrays, and working space
_BYTES_PER_EARLIER_VALUE = 25  # a value of an earlier step: raw, normalized, and a copy of that
_VALUES_AT_ONCE = 3_000_000
_NARROW_COLUMNS = frozenset(
    ["terminal", "truncated", "timestamp", "ds", "sequence_number", "mdp_id", "sample_weight"]
)
_VALUES_PER_LIST = 16  # ids that are encoded, and their text
_REBUILD = "Run `reagent-lite timeline` again."


@dataclass(frozen=True)
class _Block:
    """Consecutive row groups of one file, and the whole episodes that begin in the first."""

    file: Path
    row_groups: range
    first_row: int
    episodes: slice


class Dataset:
    """Holds a few bytes an episode. Subsets are boolean masks over the episodes, in file order."""

    def __init__(self, transitions: "Transitions") -> None:
        self.manifest = transitions.manifest
        self.columns: list[str] = []
        self._blocks: list[_Block] = []
        units: list[Hashes] = []
        lengths = []
        candidate_values = 0
        for file in transitions.files:
            with _opened(file) as parquet:
                self.columns = parquet.schema_arrow.names
                offsets = episode_offsets(parquet.read(["terminal", "truncated"]))
                units += self._index(file, parquet, offsets)
                lengths.append(np.diff(offsets).astype(np.int32))
                candidate_values += _candidate_values(parquet.metadata)
        table, counts = self.manifest.table, self.manifest.counts
        self.items: ItemTable | None = None
        """If there is one, the actions are read with its features in place of their ids."""
        self._join = None
        if table.item_key:
            self.items = ItemTable.read(transitions.path / TRANSITIONS_FILE)
            self._join = ItemJoin(self.items)
            if "possible_actions" not in self.columns:
                candidate_values = len(self.items.ids) * counts.transitions
            candidate_values *= len(table.action_features)
        self._stored_columns = self.columns
        if self.items:
            self.columns = list(dict.fromkeys([*self.columns, "possible_actions", "action_index"]))
        if not table.weighted and "sample_weight" in self.columns:
            self.columns.remove("sample_weight")  # a column of the user's, only carried along
        self.length: Ints = np.concatenate(lengths)
        """[E]: the rows of each episode."""
        if (len(self.length), self.length.sum()) != (counts.episodes, counts.transitions):
            raise InputError(
                f"{transitions.path} is damaged: its files hold {self.length.sum():,} rows in "
                f"{len(self.length):,} episodes, and its manifest says {counts.transitions:,} in "
                f"{counts.episodes:,}. {_REBUILD}"
            )
        self.unit: Hashes = np.concatenate(units)
        """[E]: a hash of each episode's `unit_id`, or else of its `mdp_id`."""
        action_values = max(candidate_values / self.length.sum(), len(table.actions) / 2)
        per_candidate = max(len(table.action_features), 1)
        listed = float(candidate_values / self.length.sum() / per_candidate)
        self.candidates_per_row = max(listed, len(table.actions))
        """At least the mean number of possible actions, if they are finite."""
        derived = 2 * len(table.times) + _VALUES_PER_LIST * len(table.id_lists)
        self._values_per_row = 8 + len(table.state_features) + derived + action_values

    def __len__(self) -> int:
        return len(self.unit)

    def rows(self, chosen: Bools) -> int:
        return int(self.length.sum(where=chosen, dtype=np.int64))

    def spare_bytes(self, memory_gb: float) -> float:
        """What a process that keeps to this budget has left for data."""
        return max(memory_gb * 1e9 - _PROCESS_BYTES - _BYTES_PER_EPISODE * len(self), 0.1e9)

    def rows_that_fit(self, memory_gb: float, history_steps: int = 0, further: float = 0) -> int:
        """How many rows can be worked on at once by a process that keeps to this budget.

        Each row takes `further` bytes besides those of reading and encoding it.
        """
        per_value = _BYTES_PER_VALUE + history_steps * _BYTES_PER_EARLIER_VALUE
        return int(self.spare_bytes(memory_gb) / (per_value * self._values_per_row + further))

    def has_decision_times(self) -> bool:
        """Whether any row says when it was decided."""
        tables = self.stream(np.ones(len(self), dtype=bool), TIME_COLUMNS)
        return any(np.isfinite(decision_times(table)).any() for table in tables)

    def lacks_reward_times(self, history_steps: int) -> bool:
        """Whether a history of this length would hold late rewards whose arrival is not known."""
        if ARRIVALS in self.columns or not self.manifest.counts.feedback:
            return False
        tables = self.stream(np.ones(len(self), dtype=bool), ["terminal", *HISTORY_COLUMNS])
        return any((served_steps(table) < history_steps).any() for table in tables)

    def sample(self, chosen: Bools, max_rows: int) -> Bools:
        """Whole units from `chosen`, of about `max_rows` rows at most; all of them if they fit.

        Each unit has the same probability whatever its size, so averages stay unbiased.
        """
        rows = self.rows(chosen)
        if rows <= max_rows:
            return chosen
        draw = self.unit.astype(np.uint32)  # the low bits: the split goes by the high ones
        smallest = int(draw.min(where=chosen, initial=2**32 - 1))  # at least one unit is kept
        return chosen & (draw <= max(int(2**32 * max_rows / rows), smallest))

    def read(self, chosen: Bools, columns: Sequence[str] = ARRAY_COLUMNS) -> pa.Table:
        """The chosen episodes, at least one. Columns that the transitions lack are left out."""
        return pa.concat_tables(self.stream(chosen, columns))

    def stream(
        self,
        chosen: Bools,
        columns: Sequence[str] = ARRAY_COLUMNS,
        blocks: Ints | None = None,
        *,
        as_ids: bool = False,
    ) -> Iterator[pa.Table]:
        """The chosen episodes, some whole ones at a time: of all blocks, or of those numbered.

        With `as_ids`, actions from an item table stay ids, and do not get their features.
        """
        names = wanted = self._present(columns)
        join = None if as_ids or set(wanted).isdisjoint(JOINED_COLUMNS) else self._join
        if join:
            needed = dict.fromkeys([*wanted, *ID_COLUMNS, "terminal", "truncated"])
            names = [name for name in needed if name in self._stored_columns]
        for number in self.blocks_with(chosen) if blocks is None else blocks:
            block = self._blocks[number]
            with _opened(block.file) as parquet:
                for table in self._read_block(parquet, block, chosen[block.episodes], names):
                    yield join.join(table, wanted) if join else table

    def chunks(self, chosen: Bools, columns: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """The chosen episodes in order, as tables of whole ones with about so many rows each."""
        count = math.ceil(self.rows(chosen) / rows)
        size, waiting = math.ceil(self.rows(chosen) / max(count, 1)), []
        for table in self.stream(chosen, columns):
            waiting.append(table)
            while sum(map(len, waiting)) >= size:
                joined = pa.concat_tables(waiting)
                offsets = episode_offsets(joined)
                end = offsets[np.searchsorted(offsets, size)]
                waiting = [joined.slice(end)]
                yield joined.slice(0, end)
        if sum(map(len, waiting)):
            yield pa.concat_tables(waiting)

    def _read_block(
        self, parquet: pq.ParquetFile, block: _Block, chosen: Bools, names: list[str]
    ) -> Iterator[pa.Table]:
        """All at once, unless the rows are so wide that it would take too much memory."""
        lengths = self.length[block.episodes]
        keep, offsets = chosen.repeat(lengths), offsets_of(lengths)
        rows = max(int(_VALUES_AT_ONCE / self._values_per_row), 1)
        if len(keep) <= rows or _NARROW_COLUMNS.issuperset(names):
            table = parquet.read_row_groups(block.row_groups, names)
            # Parquet also takes a name with a dot for a path into a struct, hence the `select`.
            yield table.select(names).slice(block.first_row, len(keep)).filter(keep)
            return
        waiting, read, done = [], -block.first_row, 0
        for batch in parquet.iter_batches(rows, block.row_groups, names):
            waiting.append(pa.table(batch).select(names).slice(max(-read, 0)))
            read += len(batch)
            end = offsets[max(int(np.searchsorted(offsets, read, side="right")) - 1, 0)]
            if end > done:
                joined = pa.concat_tables(waiting)
                if keep[done:end].any():
                    yield joined.slice(0, end - done).filter(keep[done:end])
                waiting, done = [joined.slice(end - done)], end
            if done == len(keep):
                break

    def blocks_with(self, chosen: Bools) -> Ints:
        """The numbers of the blocks that hold any chosen episode."""
        return np.flatnonzero([chosen[block.episodes].any() for block in self._blocks])

    def episodes_in(self, blocks: Ints, chosen: Bools) -> Ints:
        """The indexes of the chosen episodes that these blocks hold."""
        spans = [self._blocks[number].episodes for number in blocks]
        return np.concatenate([span.start + np.flatnonzero(chosen[span]) for span in spans])

    def _index(self, file: Path, parquet: pq.ParquetFile, offsets: Ints) -> list[Hashes]:
        """Add a block for each row group in which episodes begin, and give their units."""
        earlier = self._blocks[-1].episodes.stop if self._blocks else 0
        sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
        edges = np.cumsum([0, *sizes])
        units = []
        for group in range(len(sizes)):
            first, end = np.searchsorted(offsets[:-1], edges[group : group + 2])
            if first == end:
                continue
            starts = offsets[first:end] - edges[group]
            ids = parquet.read_row_group(group, self._present(["mdp_id", "unit_id"]))
            units.append(unit_hashes(ids, starts))
            groups = range(group, int(np.searchsorted(edges, offsets[end])))
            episodes = slice(earlier + first, earlier + end)
            self._blocks.append(_Block(file, groups, starts[0], episodes))
        return units

    def _present(self, columns: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(columns) if name in self.columns]


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            yield parquet
    except (OSError, ValueError, KeyError, pa.ArrowNotImplementedError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{file} is damaged ({cause}). {_REBUILD}") from error


def _candidate_values(metadata: pq.FileMetaData) -> int:
    """How many values the lists of possible actions hold, which can dwarf the rest of a row."""
    total = 0
    for index in range(metadata.num_columns):
        if metadata.schema.column(index).path.startswith("possible_actions."):
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            total += sum(group.column(index).num_values for group in groups)
    return total
