"""The layers that networks are built from, starting with the normalization of their inputs."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from reagent_lite.arrays import Floats, owners_of
from reagent_lite.data.actions import Parametric
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import History
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.history import HistoryNormalizer, observation_normalizer
from reagent_lite.normalization.module import Normalizer
from reagent_lite.training.embeddings import state_folds

_CHUNK = 8192  # rows normalized at once, which bounds the float64 intermediates


class Inputs(nn.Module):
    """Normalizes states and candidates. It has no weights, so each row passes it only once."""

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        self.schema = normalization.inputs
        self.space = self.schema.action_space
        self.state = observation_normalizer(normalization)
        """With a history, a state is the whole observation: the features, then earlier steps."""
        self.candidate = None
        self.action_width = len(self.space.names or self.space.features)
        """The number of discrete actions, or of values that describe an action."""
        if isinstance(self.space, Parametric):
            self.candidate = Normalizer(normalization.action)
            self.action_width = self.candidate.width

    def normalize_states(self, states: Floats) -> Tensor:
        return in_chunks(self.state, states)

    def normalize_candidates(self, episodes: Episodes) -> Tensor:
        """The candidates of training episodes."""
        assert self.candidate is not None and episodes.choices is not None
        fold = state_folds(episodes)[owners_of(episodes.choices.offsets)]
        return in_chunks(self.candidate, episodes.choices.candidates, fold)


def in_chunks(
    normalizer: Normalizer | HistoryNormalizer, raw: Floats, fold: Tensor | None = None
) -> Tensor:
    """`fold` is for a `Normalizer`, as its `forward` takes it."""
    normalized = torch.empty(len(raw), normalizer.width)
    for start in range(0, len(raw), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        of_fold = [] if fold is None else [fold[chunk]]
        normalized[chunk] = normalizer(torch.tensor(raw[chunk]), *of_fold)
    return normalized


class GatedStack(nn.Module):
    """An observation's earlier steps side by side. All but the latest share a gate for each column.

    Most of those inputs are noise, by which a network can tell the training rows apart. So together
    they start with the weight of one input, and weight decay closes the gates of useless ones.
    """

    def __init__(self, history: History, slot_width: int) -> None:
        super().__init__()
        self._older, self.width = history.steps - 1, history.steps * slot_width
        self.gate = nn.Parameter(torch.full((slot_width,), self.width**-0.5))

    def forward(self, slots: Tensor) -> Tensor:
        """[B, K * slot width] to the same shape."""
        return slots * torch.cat([*[self.gate] * self._older, torch.ones_like(self.gate)])


class RecurrentEncoder(nn.Module):
    """A GRU over an observation's earlier steps, with burn-in (Kapturowski et al. 2019, R2D2).

    The service keeps no state, so the GRU starts from zeros at the oldest step, in training too.
    The steps of the burn-in only bring that state up to date, and take no gradient.
    """

    width = 32

    def __init__(self, history: History, slot_width: int) -> None:
        super().__init__()
        self._shape, self._burn_in = (history.steps, slot_width), history.burn_in
        self.embedding = hidden_layers([slot_width, self.width])
        self.gru = nn.GRU(self.width, self.width, batch_first=True)

    def forward(self, slots: Tensor) -> Tensor:
        """[B, K * slot width] to the GRU's last state, [B, width]."""
        steps, hidden = slots.reshape(-1, *self._shape), None
        if self._burn_in:
            with torch.no_grad():
                _, hidden = self.gru(self.embedding(steps[:, : self._burn_in]))
        last: Tensor = self.gru(self.embedding(steps[:, self._burn_in :]), hidden)[1]
        return last[0]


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
    """Its output starts near zero, which in the networks' units is the mean logged return."""
    layer = NoisyLinear(inputs, outputs) if noisy else nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.1)
        layer.bias.zero_()
    return layer


def mlp(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    return hidden_layers([inputs, *hidden]).append(last_layer(hidden[-1], outputs))


def midpoints(count: int) -> Tensor:
    """[count]: the evenly spaced fractions of QR-DQN's quantiles."""
    return (torch.arange(count) + 0.5) / count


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
    """IQN's readout: the quantiles at `fractions` [B, atoms], by default evenly spaced ones."""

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


class ScalarHead(nn.Module):
    """A head says what an action's outputs [..., atoms] mean. Here there is one: the Q-value."""

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)


class CategoricalHead(nn.Module):
    """C51: the outputs are the logits of evenly spaced returns from `low` to `high`."""

    support: Tensor

    def __init__(self, low: float, high: float, atoms: int) -> None:
        super().__init__()
        self.low, self.high = low, high
        self.register_buffer("support", torch.linspace(low, high, atoms), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)


class QuantileHead(nn.Module):
    """QR-DQN and IQN: the outputs are quantiles of the return."""

    midpoints: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("midpoints", midpoints(count), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)


Head = ScalarHead | CategoricalHead | QuantileHead
