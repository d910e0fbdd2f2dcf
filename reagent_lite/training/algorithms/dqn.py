"""DQN (Mnih et al. 2015), for discrete and for parametric actions.

Its variants are switches of the recipe, as in Rainbow (Hessel et al. 2018): double Q-learning,
SARSA, the distributional heads C51, QR-DQN and IQN, and for offline data CQL and discrete BCQ.
"""

import torch
from torch import Tensor

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import Algorithm, Loss
from reagent_lite.training.batch import Batch, Observations
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import CategoricalHead, Inputs, QuantileHead
from reagent_lite.training.networks import ParametricScorer, QNetwork
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe


class DQN(Algorithm[QNetwork]):
    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(QNetwork(inputs, recipe, scale, encoder), recipe)
        self.has_early_checkpoints = not recipe.products  # its penalty replaces early stopping

    def bellman_target(self, batch: Batch) -> Tensor:
        """reward + discount * Q_target(next observation, next action)"""
        observations = batch.next_observations
        features = self.target.encode(observations.state)
        if self.recipe.target == "sarsa":
            next_action = batch.next_action
        elif features.is_cpu and not batch.discount.any():  # on a GPU, asking would wait for it
            next_action = torch.zeros_like(batch.action)  # no next value counts, so any serves
        elif self.recipe.double:  # van Hasselt, Guez and Silver 2016
            online_features = self.online.encode(observations.state)
            next_action = self.online.greedy_action(online_features, observations.candidates())
        else:
            next_action = self.target.greedy_action(features, observations.candidates())
        next_q = self.target.q.of_action(features, observations.action_input(next_action))

        head = self.target.q.head
        if isinstance(head, CategoricalHead):  # the atoms move, and keep their probabilities
            atoms = losses.td_target(batch.reward, batch.discount, head.support)
            return losses.categorical_projection(atoms, next_q.softmax(-1), head.low, head.high)
        return losses.td_target(batch.reward, batch.discount, next_q)

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        network, observations, action = self.online, batch.observations, batch.action
        features = network.encode(observations.state, training=True)
        td = self._td_loss(features, observations.action_input(action), bellman_target)
        total = td
        if self.recipe.safeguard == "cql":
            q_values = network.q.masked(features, observations.candidates())
            total = td + self.recipe.cql_weight * losses.cql_penalty(q_values, action)
        elif network.imitation is not None:
            logits = network.imitation.masked(features, observations.candidates())
            total = td + losses.imitation_loss(logits, action)
        if self.recipe.products:  # the hidden layers keep an input only if it adds to the products
            assert isinstance(network.q, ParametricScorer)
            total = total + self.recipe.group_lasso * network.q.input_norms().sum()
        return Loss(total, td)

    def _td_loss(self, features: Tensor, action: Tensor, bellman_target: Tensor) -> Tensor:
        q = self.online.q
        match q.head:
            case CategoricalHead():
                return losses.categorical_loss(q.of_action(features, action), bellman_target)
            case QuantileHead():
                fractions = q.head.midpoints
                if self.recipe.head == "iqn":
                    fractions = torch.rand_like(bellman_target)
                quantiles = q.of_action(features, action, fractions)
                return losses.quantile_loss(quantiles, bellman_target, fractions)
            case _:
                return losses.squared_error(q.of_action(features, action), bellman_target)

    def state_value(self, observations: Observations) -> Tensor:
        network = self.target
        features = network.encode(observations.state)
        action = network.greedy_action(features, observations.candidates())
        return network.q.head.mean(network.q.of_action(features, observations.action_input(action)))
