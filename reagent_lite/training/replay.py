"""Drawing rows from experience: uniformly, or by priority (Schaul et al. 2016)."""

import torch
from torch import Tensor

from reagent_lite.training.experience import Experience

_ALPHA, _FIRST_BETA, _FLOOR = 0.5, 0.4, 1e-2


class Replay:
    def __init__(self, data: Experience, *, prioritized: bool) -> None:
        self.data = data
        self.priorities = torch.ones_like(data.reward) if prioritized else None

    def draw(self, batches: int, size: int, progress: Tensor) -> tuple[Tensor, Tensor | None]:
        """Rows [batches, size], and their importance weights unless they are all equal.

        As `progress` goes from 0 to 1 the weights come to undo the priorities in full.
        """
        device = self.data.source.device
        if self.priorities is None:
            return torch.randint(len(self.data), (batches, size), device=device), None
        edges = self.priorities.cumsum(0, dtype=torch.float64)
        points = edges[-1] * torch.rand(batches, size, dtype=torch.float64, device=device)
        rows = torch.searchsorted(edges, points).clamp_(max=len(self.data) - 1)
        weights = self.priorities[rows] ** -(_FIRST_BETA + (1 - _FIRST_BETA) * progress)
        return rows, weights / weights.mean()

    def reprioritize(self, rows: Tensor, losses: Tensor) -> None:
        if self.priorities is not None:
            # A loss is a squared error. A row that was drawn twice keeps the greater one.
            fresh = (losses.nan_to_num(0, 0).clamp(min=0).sqrt() + _FLOOR) ** _ALPHA
            self.priorities.scatter_reduce_(0, rows, fresh, "amax", include_self=False)

    def slide(self, data: Experience, dropped: int) -> None:
        """Go on with `data`: the same rows less the first `dropped`, then new ones."""
        self.data = data
        if self.priorities is not None:
            kept = self.priorities[dropped:]
            new = self.priorities.max().expand(len(data) - len(kept))
            self.priorities = torch.cat([kept, new])
