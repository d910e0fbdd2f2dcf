"""A batch of transitions: what an algorithm is given.

Fields are gathered from the table when they are read, so an algorithm pays only for those it uses.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from reagent_lite.training.transitions import ObservationTable, TransitionTable


class Candidates(NamedTuple):
    """The actions that can be chosen in B states. K is the greatest number in any of them."""

    action_mask: Tensor | None
    """[B, K]; None if every action is possible."""
    features: Tensor | None = None
    """Parametric: [C, width], one row for each true cell of the mask, in row order. If they
    are padded: [B, K, width], with no `owner`."""
    owner: Tensor | None = None
    """Parametric: [C], the state that each candidate belongs to."""


class Observations:
    """B normalized states, with their possible actions."""

    def __init__(self, table: ObservationTable, indices: Tensor) -> None:
        self._table, self._indices = table, indices
        self.state = table.gather(indices)
        """[B, width]"""

    def candidates(self) -> Candidates:
        """For a scorer's `masked`. They are padded if the table says so."""
        table = self._table.candidates
        if table is None or table.padded_count is None:
            return self.ragged_candidates()
        counts = table.counts[self._indices, None]
        action = torch.arange(table.padded_count, device=counts.device)
        mask = action < counts
        positions = table.starts[self._indices, None] + action * mask  # the first fills the rest
        return Candidates(mask, table.features[positions])

    def ragged_candidates(self) -> Candidates:
        """With parametric actions on a GPU, this waits for the GPU to count them."""
        table = self._table
        if table.candidates is None:
            if table.action_mask is None:
                return Candidates(None)
            return Candidates(table.action_mask[self._indices])
        counts = table.candidates.counts[self._indices]
        mask = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
        owner, action = mask.nonzero(as_tuple=True)
        positions = table.candidates.starts[self._indices][owner] + action
        return Candidates(mask, table.candidates.features.index_select(0, positions), owner)

    def action_input(self, action: Tensor) -> Tensor:
        """Action indices [B] as a Q-network takes them: unchanged, or as features [B, width]."""
        candidates = self._table.candidates
        if candidates is None:
            return action
        return candidates.features[candidates.starts[self._indices] + action]


class Batch:
    """B transitions of up to n steps each."""

    def __init__(self, table: TransitionTable, rows: Tensor) -> None:
        self._table, self._rows = table, rows
        self._start = self._gather(table.start)

    @property
    def observations(self) -> Observations:
        return Observations(self._table.observations, self._start)

    @property
    def action(self) -> Tensor:
        """[B]: the index of the logged action. If it is continuous: [B, A], in [-1, 1]."""
        return self._table.action.index_select(0, self._start)

    @property
    def reward(self) -> Tensor:
        """[B]: the discounted sum of the steps' rewards, in the networks' units."""
        return self._gather(self._table.reward)

    @property
    def discount(self) -> Tensor:
        """[B]: the factor of the next observation's value; 0 if the episode ended."""
        return self._gather(self._table.discount)

    @property
    def propensity(self) -> Tensor:
        """[B]: the behavior policy's probability of the logged action; NaN where unknown."""
        assert self._table.propensity is not None
        return self._gather(self._table.propensity)

    @property
    def fold(self) -> Tensor:
        """[B]: the cross-fitting fold of the row's unit."""
        assert self._table.fold is not None
        return self._gather(self._table.fold).long()

    @property
    def next_observations(self) -> Observations:
        return Observations(self._table.observations, self._gather(self._table.end))

    @property
    def next_action(self) -> Tensor:
        """The action that was logged at the next observation, for SARSA."""
        return self._table.action.index_select(0, self._gather(self._table.end))

    def _gather(self, column: Tensor) -> Tensor:
        return column.index_select(0, self._rows)
