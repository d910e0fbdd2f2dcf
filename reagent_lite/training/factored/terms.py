"""The terms of the state, and of a candidate, with which an action's effect may vary."""

import torch
from torch import Tensor, nn


class Basis(nn.Module):
    """Standardized terms for a regression: features, and their distances from their means.

    A feature and that distance together make a line with one bend.
    """

    column: Tensor
    is_bent: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, width: int, most: int) -> None:
        super().__init__()
        self.size = min(2 * width, most)
        self.register_buffer("column", torch.zeros(self.size, dtype=torch.long))
        self.register_buffer("is_bent", torch.zeros(self.size, dtype=torch.bool))
        # One row for the features, and one for the terms that are made of them.
        self.register_buffer("center", torch.zeros(2, self.size))
        self.register_buffer("scale", torch.ones(2, self.size))

    def forward(self, features: Tensor) -> Tensor:
        return (self._terms(features) - self.center[1]) * self.scale[1]

    def fit(self, features: Tensor, importance: Tensor) -> None:
        """Choose the terms of the most important features, and standardize them on this sample."""
        width = features.shape[1]
        is_binary = ((features == features.amin(0)) | (features == features.amax(0))).all(0)
        deviation = features.std(0, correction=0)
        importance = torch.where((importance > 0) & (deviation > 0), importance * deviation, -1)
        # A bend in a binary feature adds nothing.
        priority = torch.cat([importance, (importance / 2).masked_fill(is_binary, -1)])
        chosen = priority.argsort(descending=True, stable=True)[: self.size]
        self.column.copy_(chosen % width)
        self.is_bent.copy_(chosen >= width)
        self._standardize(0, features.index_select(1, self.column))
        self._standardize(1, self._terms(features))
        self.scale[1] *= priority[chosen] >= 0

    @property
    def used(self) -> int:
        """How many terms are in use. Any after those are always zero."""
        nonzero = self.scale[1].nonzero()
        return int(nonzero.max()) + 1 if len(nonzero) else 0

    def _terms(self, features: Tensor) -> Tensor:
        standard = (features.index_select(1, self.column) - self.center[0]) * self.scale[0]
        # Bounded, so that an effect is not extrapolated to outliers.
        return torch.where(self.is_bent, standard.abs().clamp(max=2), standard.clamp(-4, 4))

    def _standardize(self, row: int, values: Tensor) -> None:
        deviation = values.std(0, correction=0)
        self.center[row] = values.mean(0)
        self.scale[row] = torch.where(deviation > 1e-5, 1 / deviation, 0)


class Products(nn.Module):
    """Terms for thresholds and interactions, as in MARS (Friedman 1991). `search` chooses them.

    Each is a product of two factors `clamp(slope * feature + intercept, -1, 1)`. A gentle slope
    makes a factor a line, a steep one a step, and none a constant. An unused term is always zero.
    """

    column: Tensor
    slope: Tensor
    intercept: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("column", torch.zeros(2 * size, dtype=torch.long))
        self.register_buffer("slope", torch.zeros(2 * size))
        self.register_buffer("intercept", torch.zeros(2 * size))
        self.register_buffer("center", torch.zeros(size))
        self.register_buffer("scale", torch.zeros(size))

    def forward(self, features: Tensor) -> Tensor:
        factors = ramps(features, self.column, self.slope, self.intercept)
        return (factors[:, : self.size] * factors[:, self.size :] - self.center) * self.scale


def ramps(features: Tensor, column: Tensor, slope: Tensor, intercept: Tensor) -> Tensor:
    """[B, factors]. They are continuous, so rounding cannot make torch and ONNX disagree."""
    return (features.index_select(1, column) * slope + intercept).clamp(-1, 1)
