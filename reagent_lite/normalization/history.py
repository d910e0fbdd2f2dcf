"""Normalizing an observation that holds earlier steps. `data.history` has its layout."""

import torch
from torch import Tensor, nn

from reagent_lite.data.history import step_width
from reagent_lite.normalization.module import Normalizer
from reagent_lite.normalization.transforms import Normalization, Transform


class HistoryNormalizer(nn.Module):
    """Maps raw observations to the normalized state, a summary of the window, and its K slots.

    A slot's features take the state's transforms, and its action the candidates' or a one-hot
    code. Padding is all zeros. `forward` is `join` of the three parts, so that training can
    normalize each step once and still give the network what the exported graph gives it.

    Attributes:
        width: The number of outputs.
        slot_width: The number of outputs for each earlier step.
        first_slot: The index of the oldest step's first output.
    """

    hidden_rewards: Tensor
    hidden_defaults: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        schema, history = normalization.inputs, normalization.inputs.history
        assert history is not None and normalization.reward is not None
        self._features, self._steps = len(schema.state_features), history.steps
        self._step_width = step_width(schema)
        self.state = Normalizer(normalization.state)
        self.action = Normalizer(action_transforms(normalization))
        self.reward = Normalizer([normalization.reward])
        self.slot_width = self.state.width + self.action.width + 1 + self.reward.width
        self.first_slot = self.state.width + self.slot_width + self.action.width
        self.width = self.first_slot + self._steps * self.slot_width
        lags = torch.arange(self._steps, 0, -1)
        defaults = torch.full((self._steps,), history.default_reward, dtype=torch.float64)
        defaults[lags > history.default_delay] = torch.nan  # which equals no reward
        self.register_buffer("hidden_rewards", lags <= history.reward_delay, persistent=False)
        self.register_buffer("hidden_defaults", defaults, persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        slots = raw[:, self._features :].reshape(-1, self._step_width + 1)
        steps = self.normalize_steps(slots[:, :-1])
        steps = steps.view(-1, self._steps, self.slot_width - self.reward.width)
        rewards = self.normalize_rewards(slots[:, -1].reshape(-1, self._steps))
        return join(self.state(raw[:, : self._features]), steps, rewards)

    def normalize_steps(self, steps: Tensor, fold: Tensor | None = None) -> Tensor:
        """[T, raw step width] to [T, width of a slot without its reward]."""
        state = self.state(steps[:, : self._features], fold)
        action = self.action(steps[:, self._features : -1], fold)
        is_step = steps[:, -1:].float()
        return torch.cat([state * is_step, action * is_step, is_step], dim=1)

    def normalize_rewards(self, rewards: Tensor) -> Tensor:
        """[B, K] to [B, K, 2]: the reward, and 1 if it is known. Both are 0 if it is not."""
        is_hidden = self.hidden_rewards | (rewards == self.hidden_defaults)
        rewards = torch.where(is_hidden, torch.nan, rewards)
        number, is_missing = self.reward(rewards.reshape(-1, 1)).split(1, dim=1)
        return torch.cat([number, 1 - is_missing], dim=1).view(-1, self._steps, 2)


def action_transforms(normalization: Normalization) -> list[Transform]:
    """For the action of an earlier step."""
    codes = list(range(len(normalization.inputs.actions)))
    one_hot = Transform(name="action", kind="category", why="a discrete action", values=codes)
    return normalization.action or [one_hot]


def join(state: Tensor, steps: Tensor, rewards: Tensor) -> Tensor:
    """[B, width] from the normalized state [B, W], steps [B, K, W + A + 1] and rewards [B, K, 2].

    The summary is the mean of the slots, and the sum of action times reward. From the slots alone
    a network would have to find that product anew at each lag, and on noisy logs it does not.
    """
    slots = torch.cat([steps, rewards], dim=2)
    actions = steps[:, :, state.shape[1] : -1]
    paid = (actions * rewards[:, :, :1]).sum(1) / steps.shape[1] ** 0.5
    return torch.cat([state, slots.mean(1), paid, slots.flatten(1)], dim=1)


def observation_normalizer(normalization: Normalization) -> Normalizer | HistoryNormalizer:
    """The module that normalizes what `Episodes.observations` gives."""
    if normalization.inputs.history is None:
        return Normalizer(normalization.state)
    return HistoryNormalizer(normalization)
