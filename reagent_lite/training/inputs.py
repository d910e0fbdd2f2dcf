"""The first layer of every network: the normalization of states and of actions."""

import numpy as np
import torch
from torch import Tensor, nn

from reagent_lite.arrays import Floats
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.module import Normalizer

_CHUNK = 8192  # rows normalized at once, which bounds the float64 intermediates


class Inputs(nn.Module):
    """It has no weights, so training applies it once to the rows in memory, not once an update."""

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        self.schema = normalization.inputs
        self.state = Normalizer(normalization.state)
        parametric = self.schema.action_kind == "parametric"
        self.candidate = Normalizer(normalization.action) if parametric else None

    @property
    def action_width(self) -> int:
        """The number of discrete actions, or of values that describe an action."""
        if self.candidate is not None:
            return self.candidate.width
        return len(self.schema.actions or self.schema.action_features)

    def normalize_states(self, states: Floats) -> Tensor:
        return _in_chunks(self.state, states)

    def normalize_candidates(self, candidates: Floats) -> Tensor:
        assert self.candidate is not None
        return _in_chunks(self.candidate, candidates)

    def unit_actions(self, actions: Floats) -> Tensor:
        """Continuous actions, from the user's range to [-1, 1]."""
        low, high = np.array([(f.low, f.high) for f in self.schema.action_features]).T
        return torch.from_numpy(2 * (actions - low) / (high - low) - 1).float()


def _in_chunks(normalizer: Normalizer, raw: Floats) -> Tensor:
    normalized = torch.empty(len(raw), normalizer.width)
    for start in range(0, len(raw), _CHUNK):
        normalized[start : start + _CHUNK] = normalizer(torch.tensor(raw[start : start + _CHUNK]))
    return normalized
