"""TD3 (Fujimoto, van Hoof and Meger 2018) and DDPG (Lillicrap et al. 2016).

DDPG is TD3 without its twin critics, target policy smoothing and delayed actor. The actor maximizes
the target critics, whose weights take no gradient, so one loss and one optimizer serve both parts.
"""

import torch
from torch import Tensor

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import ActorCriticAlgorithm, Loss
from reagent_lite.training.batch import Batch
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs
from reagent_lite.training.networks import ActorCritic
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

_SMOOTHING_NOISE, _SMOOTHING_CLIP = 0.2, 0.5
_SATURATION_WEIGHT = 0.01


class TD3(ActorCriticAlgorithm[ActorCritic]):
    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        is_ddpg = recipe.algorithm == "ddpg"
        super().__init__(ActorCritic(inputs, recipe, encoder, critics=1 if is_ddpg else 2), recipe)
        self._smooths_target = not is_ddpg
        self._actor_interval = 1 if is_ddpg else 2

    def bellman_target(self, batch: Batch) -> Tensor:
        """reward + discount * min Q_target(next observation, the target actor's action + noise)"""
        features = self.target.encode(batch.next_observations.state)
        next_action = self.target.mean(features).tanh()
        if self._smooths_target:
            noise = _SMOOTHING_NOISE * torch.randn_like(next_action)
            noise = noise.clamp(-_SMOOTHING_CLIP, _SMOOTHING_CLIP)
            next_action = (next_action + noise).clamp(-1, 1)
        next_value = self.target.q(features, next_action).amin(1)
        return (batch.reward + batch.discount * next_value)[:, None]

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        state, logged_action = batch.observations.state, batch.action
        features = self.online.encode(state, training=True)
        total, td = self.critic_loss(features, logged_action, bellman_target)
        if step % self._actor_interval == 0:
            # Only the critics train a custom encoder, as in SAC+AE (Yarats et al. 2021).
            total = total + self._actor_loss(state, features.detach(), logged_action)
        return Loss(total, td)

    def _actor_loss(self, state: Tensor, features: Tensor, logged_action: Tensor) -> Tensor:
        pre_tanh = self.online.mean(features)
        action = pre_tanh.tanh()
        loss = _SATURATION_WEIGHT * losses.saturation_penalty(pre_tanh)
        if self.recipe.safeguard == "bc":
            distance = losses.behavior_cloning_loss(action, logged_action)
            loss = loss + self.recipe.bc_weight * distance
        return loss - self.target.q(self.target.encode(state), action).amin(1)
