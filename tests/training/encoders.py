"""Encoders as users write them, in a module that other ranks can import."""

import torch
from torch import nn


class Regularized(nn.Module):
    """It has all that needs care: a frozen layer, batch norm, dropout and an infinite buffer."""

    def __init__(self, width, activation):
        super().__init__()
        self.frozen = nn.Linear(width, 32).requires_grad_(False)
        self.layers = nn.Sequential(
            nn.Linear(32, 32), nn.BatchNorm1d(32), activation, nn.Dropout(0.05)
        )
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, state):
        return self.layers(self.frozen(state)).maximum(self.floor)


def regularized(width):
    return Regularized(width, nn.Tanh())


def same_tensors_other_activation(width):
    return Regularized(width, nn.ReLU())


class Applying(nn.Linear):
    """A linear layer, followed by any function."""

    def __init__(self, width, function):
        super().__init__(width, 4)
        self.function = function

    def forward(self, state):
        return self.function(super().forward(state))


def returns_a_tuple(width):
    return Applying(width, lambda features: (features, features))
