"""The layers that networks are built from."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from reagent_lite.training.heads import midpoints


class NoisyLinear(nn.Linear):
    """Factorized Gaussian noise of learned size (Fortunato et al. 2018); none in eval mode."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_noise = nn.Parameter(torch.full((outputs, inputs), 0.5 / inputs**0.5))
        self.bias_noise = nn.Parameter(torch.full((outputs,), 0.5 / inputs**0.5))

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        noise = torch.randn(self.in_features + self.out_features, device=input.device)
        noise = noise.sign() * noise.abs().sqrt()
        incoming, outgoing = noise[: self.in_features], noise[self.in_features :]
        weight = torch.addcmul(self.weight, self.weight_noise, torch.outer(outgoing, incoming))
        return nn.functional.linear(input, weight, self.bias + self.bias_noise * outgoing)


def hidden_layers(widths: Sequence[int]) -> nn.Sequential:
    """A linear layer and a ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def last_layer(inputs: int, outputs: int, *, noisy: bool = False) -> nn.Linear:
    """It starts near zero, which in the networks' units is the mean logged return."""
    layer = (NoisyLinear if noisy else nn.Linear)(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


class Readout(nn.Module):
    """Features [B, H] to `atoms` outputs for each of `columns`: [B, columns, atoms]."""

    def __init__(self, width: int, columns: int, atoms: int, *, noisy: bool) -> None:
        super().__init__()
        self.shape = columns, atoms
        self.linear = last_layer(width, columns * atoms, noisy=noisy)

    def forward(self, features: Tensor, fractions: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.linear(features)
        return outputs.view(-1, *self.shape)


class ImplicitReadout(nn.Module):
    """IQN's: the quantiles at `fractions` [B, atoms], by default evenly spaced ones."""

    frequencies: Tensor
    midpoints: Tensor

    def __init__(self, width: int, columns: int, atoms: int, *, noisy: bool) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.pi * torch.arange(16), persistent=False)
        self.register_buffer("midpoints", midpoints(atoms), persistent=False)
        self.embedding = hidden_layers([len(self.frequencies), width])
        self.linear = last_layer(width, columns, noisy=noisy)

    def forward(self, features: Tensor, fractions: Tensor | None = None) -> Tensor:
        fractions = self.midpoints if fractions is None else fractions
        embedded = self.embedding((fractions[..., None] * self.frequencies).cos())
        outputs: Tensor = self.linear(features[:, None] * (1 + embedded))
        return outputs.transpose(1, 2)
