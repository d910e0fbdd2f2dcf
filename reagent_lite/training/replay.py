"""Sampling transitions: uniformly, or by priority (Schaul et al. 2016)."""

import torch
from torch import Tensor

from reagent_lite.training.transitions import TransitionTable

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
            error = td_losses.nan_to_num(0, 0).clamp(min=0).sqrt()
            priorities = (error + _MIN_ERROR) ** _ALPHA
            self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)

    def replace_table(self, table: TransitionTable, dropped: int) -> None:
        """Take a table with the same rows, except for the first `dropped`, and then new ones."""
        self.table = table
        if self.priorities is not None:
            kept = self.priorities[dropped:]
            new = self.priorities.max().expand(len(table) - len(kept))
            self.priorities = torch.cat([kept, new])
