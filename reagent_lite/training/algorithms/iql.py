"""Implicit Q-learning (Kostrikov, Nair and Levine 2022).

V is an upper expectile of the logged actions' Q-values, and Q bootstraps from V, so no action
outside the logs is ever valued. At an expectile of 0.5 they are the behavior policy's own values.
The policy is the behavior policy reweighted by exp(advantage / temperature).
"""

import math

import torch
from torch import Tensor

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import Algorithm, Loss
from reagent_lite.training.batch import Batch, Candidates, Observations
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs, ScalarHead, mlp
from reagent_lite.training.networks import ActorCritic, QNetwork
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

_MAX_ADVANTAGE_WEIGHT = 100


class FiniteNetwork(QNetwork):
    """Q, V and the behavior policy. The reweighted policy needs no network of its own."""

    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(inputs, recipe, scale, encoder)
        plain = Recipe(algorithm=recipe.algorithm, hidden=recipe.hidden)
        self.behavior = type(self.q)(self.feature_width, inputs.action_width, plain, ScalarHead())
        self.value = mlp(self.feature_width, recipe.hidden, 1)
        self._temperature = recipe.iql_temperature

    def scores(self, features: Tensor, candidates: Candidates) -> Tensor:
        """The reweighted policy's logits, times the temperature."""
        logits: Tensor = self.behavior(features, candidates)
        return super().scores(features, candidates) + self._temperature * logits


class ContinuousNetwork(ActorCritic):
    def __init__(self, inputs: Inputs, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__(inputs, recipe, encoder, critics=2)
        self.value = mlp(self.feature_width, recipe.hidden, 1)


class IQL(Algorithm[FiniteNetwork | ContinuousNetwork]):
    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        if inputs.space.finite:
            super().__init__(FiniteNetwork(inputs, recipe, scale, encoder), recipe)
        else:
            super().__init__(ContinuousNetwork(inputs, recipe, encoder), recipe)

    def bellman_target(self, batch: Batch) -> Tensor:
        """[B, 2]: reward + discount * V(next observation) for Q, and Q(logged action) for V."""
        next_value = self.state_value(batch.next_observations)
        observations = batch.observations
        features = self.target.encode(observations.state)
        logged_q = _q(self.target, features, observations.action_input(batch.action)).amin(1)
        return torch.stack([batch.reward + batch.discount * next_value, logged_q], dim=1)

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        network, observations, action = self.online, batch.observations, batch.action
        features = network.encode(observations.state, training=True)
        q_values = _q(network, features, observations.action_input(action))
        td = losses.squared_error(q_values, bellman_target[:, :1])
        advantage = bellman_target[:, 1] - network.value(features)[:, 0]
        total = td + losses.expectile_loss(advantage, self.recipe.expectile)
        if isinstance(network, FiniteNetwork):
            logits = network.behavior.masked(features, observations.candidates())
            return Loss(total + losses.imitation_loss(logits, action), td)
        log_weight = advantage.detach() / self.recipe.iql_temperature
        weight = log_weight.clamp(max=math.log(_MAX_ADVANTAGE_WEIGHT)).exp()
        # Only the critics train a custom encoder, as in SAC+AE (Yarats et al. 2021).
        distance = losses.behavior_cloning_loss(network.mean(features.detach()).tanh(), action)
        return Loss(total + weight * distance, td)

    def state_value(self, observations: Observations) -> Tensor:
        values: Tensor = self.target.value(self.target.encode(observations.state))
        return values[:, 0]


def _q(network: FiniteNetwork | ContinuousNetwork, features: Tensor, action: Tensor) -> Tensor:
    """[B, critics]"""
    if isinstance(network, FiniteNetwork):
        return network.q.of_action(features, action)
    return network.q(features, action)
