"""Normalizing an observation that holds earlier steps. `data.history` has its layout."""

import torch
from torch import Tensor, nn

from reagent_lite.data.history import step_width
from reagent_lite.normalization.module import Normalizer
from reagent_lite.normalization.transforms import Normalization, Transform


class HistoryNormalizer(nn.Module):
    """Maps raw observations to the normalized state, followed by each of the K slots.

    A slot's features take the state's transforms, and its action the candidates' or a one-hot
    code. Padding is all zeros. `forward` is `join` of the three parts, so that training can
    normalize each step once and still give the network what the exported graph gives it.

    Attributes:
        width: The number of outputs.
        slot_width: The number of outputs for each earlier step.
    """

    hidden_rewards: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        schema = normalization.inputs
        assert schema.history is not None and normalization.reward is not None
        self._features, self._steps = len(schema.state_features), schema.history.steps
        self._step_width = step_width(schema)
        self.state = Normalizer(normalization.state)
        self.step = Normalizer(step_transforms(normalization))
        self.reward = Normalizer([normalization.reward])
        self.slot_width = self.step.width + 1 + self.reward.width
        self.width = self.state.width + self._steps * self.slot_width
        lags = torch.arange(self._steps, 0, -1)
        hidden = lags <= schema.history.reward_delay
        self.register_buffer("hidden_rewards", hidden, persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        slots = raw[:, self._features :].reshape(-1, self._step_width + 1)
        steps = self.normalize_steps(slots[:, :-1]).view(-1, self._steps, self.step.width + 1)
        rewards = self.normalize_rewards(slots[:, -1].reshape(-1, self._steps))
        return join(self.state(raw[:, : self._features]), steps, rewards)

    def normalize_steps(self, steps: Tensor, fold: Tensor | None = None) -> Tensor:
        """[T, raw step width] to [T, width of a slot without its reward]."""
        is_step = steps[:, -1:].float()
        return torch.cat([self.step(steps[:, :-1], fold) * is_step, is_step], dim=1)

    def normalize_rewards(self, rewards: Tensor) -> Tensor:
        """[B, K] to [B, K, 2]: the reward, and 1 if it is known. Both are 0 if it is not."""
        rewards = torch.where(self.hidden_rewards, torch.nan, rewards)
        number, is_missing = self.reward(rewards.reshape(-1, 1)).split(1, dim=1)
        return torch.cat([number, 1 - is_missing], dim=1).view(-1, self._steps, 2)


def step_transforms(normalization: Normalization) -> list[Transform]:
    """For the features and the action of an earlier step."""
    codes = list(range(len(normalization.inputs.actions)))
    one_hot = Transform(name="action", kind="category", why="a discrete action", values=codes)
    return [*normalization.state, *(normalization.action or [one_hot])]


def join(state: Tensor, steps: Tensor, rewards: Tensor) -> Tensor:
    """[B, width] from the normalized state [B, W], steps [B, K, S] and rewards [B, K, 2]."""
    return torch.cat([state, torch.cat([steps, rewards], dim=2).flatten(1)], dim=1)


def observation_normalizer(normalization: Normalization) -> Normalizer | HistoryNormalizer:
    """The module that normalizes what `Episodes.observations` gives."""
    if normalization.inputs.history is None:
        return Normalizer(normalization.state)
    return HistoryNormalizer(normalization)
