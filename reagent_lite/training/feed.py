"""A rank's share of the training episodes, held whole or streamed through a shuffle buffer."""

import numpy as np
import torch

from reagent_lite.arrays import Bools, Ints
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.training.devices import Team
from reagent_lite.training.experience import Experience, join, to_experience
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.plan import Plan
from reagent_lite.training.recipes import Recipe

_BUFFER_ROWS = 1_000_000  # more would mix no better, and take longer to fill


def without_outliers(dataset: Dataset, train: Bools, settings: Settings) -> Bools:
    quantile = settings.training.max_length_quantile
    if quantile == 1:
        return train
    short: Bools = dataset.length <= np.quantile(dataset.length[train], quantile)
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
    dataset: Dataset, sample: Episodes, inputs: Inputs, rows: int, settings: Settings, team: Team
) -> int | None:
    """How many of its `rows` a rank holds at a time; None if all of them fit."""
    size = 4 * inputs.state.width + 40 + 4 * inputs.action_width
    if inputs.candidate is not None and sample.choices is not None:
        size += 4 * inputs.action_width * len(sample.choices.candidates) // sample.rows
    room = dataset.spare_bytes(settings.memory_gb)
    if team.device.type == "cuda":
        room = 0.8 * torch.cuda.get_device_properties(team.device).total_memory
    # Joining the blocks copies them, and reading the next needs room too.
    fitting = max(1, int(room / (3 * size)))
    return None if rows <= fitting else min(fitting, _BUFFER_ROWS)


class Feed:
    """The buffer's content depends only on the seed and the step, so resuming needs no state."""

    def __init__(self, dataset: Dataset, train: Bools, plan: Plan, team: Team) -> None:
        self._catalog, self._plan, self._team = dataset, plan, team
        self._settings = plan.settings
        self._own = shard(dataset, train, team.rank, team.size)
        self._blocks = dataset.blocks_with(self._own)
        self.inputs = Inputs(plan.normalization)
        self.share = dataset.rows(self._own) / dataset.rows(train)

    def steps_per_fill(self, recipe: Recipe) -> int:
        """A full buffer lasts for as many draws as it has rows."""
        if self._plan.buffer_rows is None:
            return recipe.steps
        return max(1, self._plan.buffer_rows * self._team.size // recipe.batch_size)

    def fill(self, recipe: Recipe, number: int) -> Experience:
        parts = []
        for table in self._catalog.stream(self._own, blocks=self._blocks_of(number)):
            episodes = to_episodes(table, self.inputs.schema)
            discount = episodes.discounts(self._settings.gamma, self._settings.time_unit)
            part = to_experience(episodes, discount, self.inputs, recipe, self._plan.scale)
            parts.append(part.to(self._team.device))
        data = join(parts)
        if not all(self._team.gather(len(data))):
            raise InputError(
                "A share of the training episodes has no row to learn from: each is cut off after "
                "one action. Log next_state_features, set one_step=true, or use fewer devices."
            )
        return data

    def _blocks_of(self, number: int) -> Ints:
        """Each pass over the data deals the blocks into buffers afresh."""
        if self._plan.buffer_rows is None:
            return self._blocks
        fills = min(-(-self._catalog.rows(self._own) // self._plan.buffer_rows), len(self._blocks))
        turn, place = divmod(number, fills)
        order = np.random.default_rng([self._settings.seed, turn]).permutation(self._blocks)
        return np.array_split(order, fills)[place]
