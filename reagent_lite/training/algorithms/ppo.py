"""Proximal policy optimization (Schulman et al. 2017), with GAE (Schulman et al. 2016).

The target network is a plain copy of the online one: the policy that plays the next rollout. A
custom encoder stays in eval mode, since dropout would move the probability ratios away from 1.
"""

import math

import torch
from torch import Tensor, nn

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import Algorithm, Loss
from reagent_lite.training.batch import Batch, Observations
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs, ScalarHead, mlp
from reagent_lite.training.networks import ActorCritic, DiscreteScorer, Network, ParametricScorer
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.transitions import TransitionTable

# Until a sparse reward is found, advantages are the value's small errors. Scaled up to a deviation
# of 1 they would outweigh the entropy bonus, and end the exploration.
_LEAST_DEVIATION = 0.1
_EDGE = 1 - 1e-6  # keeps an action at the very end of its range from mapping to infinity


class CategoricalPolicy(Network):
    """A softmax over the possible actions, discrete or parametric, and the state's value."""

    def __init__(self, inputs: Inputs, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__(inputs, encoder)
        scorer = DiscreteScorer if inputs.candidate is None else ParametricScorer
        self.logits = scorer(self.feature_width, inputs.action_width, recipe, ScalarHead())
        self.value = mlp(self.feature_width, recipe.hidden, 1)

    def log_probabilities(self, features: Tensor, observations: Observations) -> Tensor:
        """[B, K]. An action that is not possible gets a finite number whose exponential is 0."""
        candidates = observations.candidates()
        logits = self.logits.masked(features, candidates)
        if candidates.action_mask is not None:  # 0 times -inf would make the entropy NaN
            logits = logits.clamp(min=-1e30)
        return logits.log_softmax(1)

    def log_probability_and_entropy(
        self, features: Tensor, observations: Observations, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B] each."""
        logs = self.log_probabilities(features, observations)
        return logs.gather(1, action[:, None])[:, 0], -(logs.exp() * logs).sum(1)


class GaussianPolicy(ActorCritic):
    """A normal distribution that tanh squashes into the range, and the state's value."""

    def __init__(self, inputs: Inputs, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__(inputs, recipe, encoder, critics=0)
        self.log_std = nn.Parameter(torch.zeros(inputs.action_width))
        self.value = mlp(self.feature_width, recipe.hidden, 1)

    def log_probability_and_entropy(
        self, features: Tensor, observations: Observations, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B] each, before squashing. The slope of tanh cancels in a ratio of densities."""
        z_scores = (action.clamp(-_EDGE, _EDGE).atanh() - self.mean(features)) / self.log_std.exp()
        log_normalizer = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        entropy = log_normalizer + self.action_width / 2
        return -0.5 * z_scores.square().sum(1) - log_normalizer, entropy.expand(len(action))


class PPO(Algorithm[CategoricalPolicy | GaussianPolicy]):
    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        policy = CategoricalPolicy if inputs.space.finite else GaussianPolicy
        network, step = policy(inputs, recipe, encoder), scale.step
        if step is not None and step.discount < 1:
            # Time-outs make the warm-up's returns fall short of their value. The errors of a value
            # that is still on its way there would pass for advantages.
            usual = scale.to_network_units(step.reward_mean / (1 - step.discount))
            nn.init.constant_(network.value[-1].get_parameter("bias"), usual)
        super().__init__(network, recipe)

    def bellman_target(self, batch: Batch) -> Tensor:
        """[B, 3]: reward + discount * V(next observation), V(observation), log π(action).

        `with_advantages` makes the targets of the loss from those of a whole rollout.
        """
        network, observations = self.target, batch.observations
        features = network.encode(observations.state)
        logged, _ = network.log_probability_and_entropy(features, observations, batch.action)
        td_target = batch.reward + batch.discount * self.state_value(batch.next_observations)
        return torch.stack([td_target, network.value(features)[:, 0], logged], dim=1)

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        network, observations, recipe = self.online, batch.observations, self.recipe
        returns, advantage, old = bellman_target.unbind(1)
        features = network.encode(observations.state)
        new, entropy = network.log_probability_and_entropy(features, observations, batch.action)
        td = (network.value(features)[:, 0] - returns).square()
        total = losses.clipped_surrogate_loss(new - old, advantage, recipe.clip_range)
        total = total.add(td, alpha=recipe.value_weight)
        if recipe.entropy_weight:
            total = total.sub(entropy, alpha=recipe.entropy_weight)
        return Loss(total, td)

    def state_value(self, observations: Observations) -> Tensor:
        values: Tensor = self.target.value(self.target.encode(observations.state))
        return values[:, 0]


def with_advantages(one_step: Tensor, table: TransitionTable, gae_lambda: float) -> Tensor:
    """[R, 3]: each row's λ-return, its standardized advantage, and its log probability.

    `one_step` is `PPO.bellman_target` of all the table's rows, in order. A time-out, like the end
    of a rollout, keeps its discount and so bootstraps from its final state. But no row starts in
    that state, so the next episode's errors do not reach it.
    """
    td_target, value, log_probability = one_step.unbind(1)
    continues = table.end == table.start.roll(-1)
    continues[-1:] = False
    decay = gae_lambda * table.discount * continues
    advantage = losses.generalized_advantage(td_target - value, decay)
    standardized = (advantage - advantage.mean()) / advantage.std(correction=0).clamp(
        min=_LEAST_DEVIATION
    )
    return torch.stack([value + advantage, standardized, log_probability], dim=1)
