"""A rank's shard of the training episodes, held whole or streamed through a shuffle buffer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from reagent_lite.arrays import Bools, Ints
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.split import Splits
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.history import state_bytes
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import Plan
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.transitions import TransitionTable, concatenate, make_table

_MAX_BUFFER_ROWS = 1_000_000  # more would mix no better, and take longer to fill


@dataclass(frozen=True)
class SplitDataset:
    """Transitions, divided into training, validation and test episodes."""

    dataset: Dataset
    parts: Splits

    def training_episodes(self, settings: Settings) -> Bools:
        """The training part, without the episodes that `training.max_length_quantile` excludes."""
        quantile, train = settings.training.max_length_quantile, self.parts.train
        if quantile == 1:
            return train
        short: Bools = self.dataset.length <= np.quantile(self.dataset.length[train], quantile)
        return train & short


def shard(dataset: Dataset, train: Bools, rank: int, ranks: int) -> Bools:
    """Consecutive episodes, so that a rank opens only its own part of the files.

    The shards have about equal numbers of rows, and at least one episode each.
    """
    if ranks == 1:
        return train
    episodes = np.flatnonzero(train)
    ends = dataset.length[episodes].cumsum()
    cuts = [0]
    for part in range(1, ranks):
        even = int(np.searchsorted(ends, ends[-1] * part / ranks, side="right"))
        cuts.append(min(max(even, cuts[-1] + 1), len(episodes) - (ranks - part)))
    own = np.zeros_like(train)
    own[np.split(episodes, cuts[1:])[rank]] = True
    return own


def buffer_rows(
    dataset: Dataset,
    sample: Episodes,
    inputs: Inputs,
    rows: int,
    memory_gb: float,
    free_gpu_bytes: int | None,
) -> int | None:
    """How many of its `rows` a rank holds at a time; None if all of them fit."""
    row_bytes = state_bytes(inputs) + 40 + 4 * inputs.action_width
    if inputs.candidate is not None and sample.choices is not None:
        row_bytes += 4 * inputs.action_width * len(sample.choices.candidates) // sample.rows
    available = dataset.spare_bytes(memory_gb)
    if free_gpu_bytes is not None:
        available = 0.8 * free_gpu_bytes
    # Concatenating the blocks copies them, and reading the next one needs memory too.
    fitting = max(1, int(available / (3 * row_bytes)))
    return None if rows <= fitting else min(fitting, _MAX_BUFFER_ROWS)


class Loader:
    """A buffer's content depends only on the seed and its number, so resuming needs no state."""

    def __init__(self, data: SplitDataset, plan: Plan, group: ProcessGroup) -> None:
        self._dataset, self._plan, self._group = data.dataset, plan, group
        self._settings = plan.settings
        train = data.training_episodes(self._settings)
        self._shard = shard(data.dataset, train, group.rank, group.size)
        self._blocks = data.dataset.blocks_with(self._shard)
        self.inputs = Inputs(plan.normalization)
        rows = data.dataset.rows(train)
        self.data_share = data.dataset.rows(self._shard) / rows
        # One mean for all ranks and buffers, so that a row's weight is the same wherever it falls.
        self._mean_sample_weight = 1.0
        if data.dataset.manifest.table.weighted:
            tables = data.dataset.stream(self._shard, ["sample_weight"])
            total = sum(float(table["sample_weight"].to_numpy().sum()) for table in tables)
            self._mean_sample_weight = sum(group.all_gather(total)) / rows

    def steps_per_buffer(self, recipe: Recipe) -> int:
        """A buffer is used until as many rows were sampled as it can hold."""
        if self._plan.buffer_rows is None:
            return recipe.steps
        return max(1, self._plan.buffer_rows * self._group.size // recipe.batch_size)

    def load(self, recipe: Recipe, number: int) -> TransitionTable:
        """The buffer with this number. Every rank must call it, and all raise if one must."""
        try:
            table = self._read(recipe, number)
        except InputError as error:
            self._group.all_gather(str(error))
            raise
        for message in self._group.all_gather(""):
            if message:
                raise InputError(message)
        return table

    def epoch(self, recipe: Recipe, resident: TransitionTable) -> Iterable[TransitionTable]:
        """Each of this rank's rows once. Unless they stream, that is the `resident` table."""
        if self._plan.buffer_rows is None:
            return [resident]
        return filter(len, self._tables(recipe, self._shard, self._blocks))

    def _tables(self, recipe: Recipe, chosen: Bools, blocks: Ints) -> Iterator[TransitionTable]:
        for block in self._dataset.stream(chosen, blocks=blocks):
            episodes = to_episodes(block, self.inputs.schema)
            discount = episodes.discounts(self._settings.gamma, self._settings.time_unit)
            table = make_table(
                episodes, discount, self.inputs, recipe, self._plan.scale, self._mean_sample_weight
            )
            yield table.to(self._group.device)

    def _read(self, recipe: Recipe, number: int) -> TransitionTable:
        tables = list(self._tables(recipe, *self._contents(number)))
        if not any(len(table) for table in tables):
            fewer = ", or use fewer devices" if self._group.size > 1 else ""
            raise InputError(
                "A part of the training episodes has no row to learn from: each is truncated after "
                f"one action. Log longer episodes or next_state_features{fewer}."
            )
        return concatenate(tables)

    def _contents(self, number: int) -> tuple[Bools, Ints]:
        """A buffer's episodes and blocks. Each epoch shuffles the blocks into buffers anew."""
        if self._plan.buffer_rows is None:
            return self._shard, self._blocks
        rows, chosen = self._dataset.rows(self._shard), self._shard
        buffers = min(math.ceil(rows / self._plan.buffer_rows), len(self._blocks))
        epoch, index = divmod(number, buffers)
        order = np.random.default_rng([self._settings.seed, epoch]).permutation(self._blocks)
        blocks = np.array_split(order, buffers)[index]
        # Rows so wide that one block would fill several buffers take turns, by episode.
        episodes = self._dataset.episodes_in(blocks, self._shard)
        turns = int(self._dataset.length[episodes].sum()) // self._plan.buffer_rows
        if min(turns, len(episodes)) > 1 and buffers == len(self._blocks):
            turns = min(turns + 1, len(episodes))
            chosen = np.zeros_like(chosen)
            chosen[episodes[epoch % turns :: turns]] = True
        return chosen, blocks
