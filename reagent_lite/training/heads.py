"""What a network learns of the return: its mean, or its distribution.

A head turns N outputs an action into a mean, a Bellman target and a loss. Shapes: outputs and
targets [B, N]; reward, discount and losses [B].
"""

import torch
from torch import Tensor, nn

from reagent_lite.training.recipes import Recipe
from reagent_lite.training.scale import ValueScale


class Scalar(nn.Module):
    """The mean, by squared error. Huber's loss would pull it toward the median of rare rewards."""

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return torch.addcmul(reward[:, None], discount[:, None], following)

    def loss(self, outputs: Tensor, target: Tensor, fractions: Tensor | None = None) -> Tensor:
        return nn.functional.mse_loss(outputs, target, reduction="none").squeeze(1)


class Categorical(Scalar):
    """C51 (Bellemare, Dabney and Munos 2017): the logits of fixed, evenly spaced returns."""

    support: Tensor

    def __init__(self, low: float, high: float, atoms: int) -> None:
        super().__init__()
        self.low, self.gap = low, (high - low) / (atoms - 1)
        self.register_buffer("support", torch.linspace(low, high, atoms), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def target(self, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Each shifted atom's mass is split between its two neighbours, which keeps the mean."""
        top = len(self.support) - 1
        shifted = super().target(self.support, reward, discount)
        position = ((shifted - self.low) / self.gap).clamp(0, top)
        below = position.floor().clamp(max=top - 1)
        mass = following.softmax(-1)
        upper = mass * (position - below)
        index = below.long().clamp(0, top - 1)  # NaN must reach the loss, not index out of range
        projected = torch.zeros_like(mass).scatter_add_(1, index, mass - upper)
        return projected.scatter_add_(1, index + 1, upper)

    def loss(self, outputs: Tensor, target: Tensor, fractions: Tensor | None = None) -> Tensor:
        return -(target * outputs.log_softmax(-1)).sum(-1)


class Quantiles(Scalar):
    """QR-DQN and IQN (Dabney et al. 2018): quantiles, at fixed or at drawn fractions."""

    midpoints: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("midpoints", midpoints(count), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def loss(self, outputs: Tensor, target: Tensor, fractions: Tensor | None = None) -> Tensor:
        fractions = self.midpoints if fractions is None else fractions
        predicted, wanted = torch.broadcast_tensors(outputs[:, :, None], target[:, None, :])
        weight = (fractions[..., None] - (wanted < predicted).float()).abs()
        pinball: Tensor = weight * nn.functional.smooth_l1_loss(
            predicted, wanted, reduction="none", beta=0.1
        )
        # A few quantiles miss a reward that comes once in a hundred rows, and the policy acts on
        # their mean. So the mean is also held to the target's.
        return pinball.mean((1, 2)) + (outputs.mean(1) - target.mean(1)).square()


def midpoints(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def make_head(recipe: Recipe, scale: ValueScale) -> Scalar:
    if recipe.head == "c51":
        low, high = scale.support
        return Categorical(scale.inner(low), scale.inner(high), recipe.atoms)
    return Scalar() if recipe.head == "scalar" else Quantiles(recipe.atoms)
