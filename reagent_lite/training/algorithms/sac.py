"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018).

The actor maximizes the target critics, whose weights take no gradient, so one loss and one
optimizer serve the actor, the critics and the temperature.
"""

from torch import Tensor

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import ActorCriticAlgorithm, Loss
from reagent_lite.training.batch import Batch
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs
from reagent_lite.training.networks import GaussianActorCritic
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe


class SAC(ActorCriticAlgorithm[GaussianActorCritic]):
    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(GaussianActorCritic(inputs, recipe, encoder), recipe)
        self._target_entropy = -inputs.action_width

    def bellman_target(self, batch: Batch) -> Tensor:
        """reward + discount * (min Q_target(next observation, a) - temperature * log density(a))"""
        state = batch.next_observations.state
        next_action, log_density = self.online.sample(self.online.encode(state))
        next_q = self.target.q(self.target.encode(state), next_action).amin(1)
        next_value = next_q - self.online.temperature() * log_density
        return (batch.reward + batch.discount * next_value)[:, None]

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        state, logged_action = batch.observations.state, batch.action
        features = self.online.encode(state, training=True)
        total, td = self.critic_loss(features, logged_action, bellman_target)
        # Only the critics train a custom encoder, as in SAC+AE (Yarats et al. 2021).
        return Loss(total + self._actor_loss(state, features.detach(), logged_action), td)

    def _actor_loss(self, state: Tensor, features: Tensor, logged_action: Tensor) -> Tensor:
        network = self.online
        action, log_density = network.sample(features)
        loss = network.temperature() * log_density
        loss = loss + losses.temperature_loss(
            network.log_warming, log_density, self._target_entropy
        )
        if self.recipe.safeguard == "bc":
            distance = losses.behavior_cloning_loss(action, logged_action)
            loss = loss + self.recipe.bc_weight * distance
        return loss - self.target.q(self.target.encode(state), action).amin(1)
