"""Sampling transitions: uniformly, or by priority (Schaul et al. 2016)."""

from collections import deque

import torch
from torch import Tensor

from reagent_lite.training.transitions import TransitionTable, concatenate

_ALPHA = 0.5  # the exponent of the priorities
_INITIAL_BETA = 0.4  # the exponent of the importance weights, which rises to 1
_MIN_ERROR = 1e-2  # keeps every row's probability above zero


class ReplayBuffer:
    def __init__(self, table: TransitionTable, *, prioritized: bool) -> None:
        self.table = table
        self.priorities = torch.ones_like(table.reward) if prioritized else None

    def sample(self, batches: int, batch_size: int, progress: Tensor) -> tuple[Tensor, Tensor]:
        """Row indices and the weights of their losses, both [batches, batch_size].

        A weight is the row's sample weight times its importance weight. As `progress` goes from 0
        to 1, the importance weights come to correct fully for the priorities.
        """
        shape, device = (batches, batch_size), self.table.reward.device
        if self.priorities is None:
            rows = torch.randint(len(self.table), shape, device=device)
            weights = torch.ones(shape, device=device)
        else:
            cumulative = self.priorities.cumsum(0, dtype=torch.float64)
            points = cumulative[-1] * torch.rand(shape, dtype=torch.float64, device=device)
            rows = torch.searchsorted(cumulative, points).clamp_(max=len(self.table) - 1)
            beta = _INITIAL_BETA + (1 - _INITIAL_BETA) * progress
            weights = self.priorities[rows] ** -beta
            weights = weights / weights.mean()
        if self.table.sample_weight is not None:
            weights = weights * self.table.sample_weight[rows]
        return rows, weights

    def update_priorities(self, rows: Tensor, td_losses: Tensor) -> None:
        """A row that was sampled twice keeps the greater of its two priorities."""
        if self.priorities is not None:
            priorities = _priorities(td_losses)
            self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)


class SlidingWindow:
    """A replay buffer of the latest transitions, in chunks, of which the oldest is dropped."""

    def __init__(self, first: TransitionTable, capacity: int, *, prioritized: bool) -> None:
        self._chunks, self._capacity = deque([first]), capacity
        self.replay = ReplayBuffer(first, prioritized=prioritized)

    def add(self, table: TransitionTable, td_losses: Tensor | None = None) -> None:
        """Without their TD losses, the new rows get the greatest priority so far."""
        added, replay = len(table), self.replay
        if len(self._chunks[-1]) < self._capacity / 8:
            table = concatenate([self._chunks.pop(), table])
        self._chunks.append(table)
        dropped = 0
        while len(self._chunks) > 1 and sum(map(len, self._chunks)) > self._capacity:
            dropped += len(self._chunks.popleft())
        replay.table = concatenate(self._chunks)
        if replay.priorities is not None:
            new = replay.priorities.max().expand(added)
            if td_losses is not None:
                new = _priorities(td_losses.to(new.device))
            replay.priorities = torch.cat([replay.priorities[dropped:], new])


def _priorities(td_losses: Tensor) -> Tensor:
    error = td_losses.nan_to_num(0, 0).clamp(min=0).sqrt()
    return (error + _MIN_ERROR) ** _ALPHA
