"""Continuous actions: TD3 (Fujimoto et al. 2018), DDPG, and SAC (Haarnoja et al. 2018).

Actions are in [-1, 1]. The actor climbs the averaged critics, whose weights take no gradient, so
that one loss and one optimizer serve actor, critics and temperature.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reagent_lite.training.experience import Experience
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.layers import hidden_layers, last_layer
from reagent_lite.training.learner import Learner
from reagent_lite.training.recipes import Recipe

_SMOOTHING, _SMOOTHING_LIMIT = 0.2, 0.5  # TD3's noise on the next action
_CQL_SAMPLES = 4
_FIRST_TEMPERATURE = 0.002  # values are in units of the spread of whole returns, so this is small


def _mlp(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    return hidden_layers([inputs, *hidden]).append(last_layer(hidden[-1], outputs))


class ActorCritic(nn.Module):
    def __init__(self, inputs: Inputs, recipe: Recipe) -> None:
        super().__init__()
        state, self.actions = inputs.state.width, inputs.action_width
        self.stochastic = recipe.algorithm == "sac"
        self.actor = _mlp(state, recipe.hidden, self.actions * (2 if self.stochastic else 1))
        count = 1 if recipe.algorithm == "ddpg" else 2
        self.critics = nn.ModuleList(
            _mlp(state + self.actions, recipe.hidden, 1) for _ in range(count)
        )
        if self.stochastic:
            # Held relative to the first, which is thus where weight decay pulls it, and not to 1.
            self.log_warming = nn.Parameter(torch.zeros(()))

    def temperature(self) -> Tensor:
        return _FIRST_TEMPERATURE * self.log_warming.detach().exp()

    def mean(self, state: Tensor) -> Tensor:
        """[B, A], before squashing."""
        outputs: Tensor = self.actor(state)
        return outputs[:, : self.actions]

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """SAC's action [B, A], and its log density [B]."""
        mean, log_std = self.actor(state).chunk(2, dim=1)
        log_std = log_std.clamp(-5, 1)
        noise = torch.randn_like(mean)
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))  # of tanh, without cancellation
        log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_slope
        return raw.tanh(), log_density.sum(1)

    def q(self, state: Tensor, action: Tensor) -> Tensor:
        """[..., critics]"""
        pair = torch.cat([state, action], dim=-1)
        return torch.cat([critic(pair) for critic in self.critics], dim=-1)


class ActorCriticLearner(Learner[ActorCritic]):
    def targets(self, data: Experience, rows: Tensor) -> Tensor:
        state = data.situations.state[data.following[rows]]
        if self.recipe.algorithm == "sac":
            action, log_density = self.trained.sample(state)
            bonus = -self.trained.temperature() * log_density
            value = self.averaged.q(state, action).amin(1) + bonus
        else:
            action = self.averaged.mean(state).tanh()
            if self.recipe.algorithm == "td3":
                noise = _SMOOTHING * torch.randn_like(action)
                action = (action + noise.clamp(-_SMOOTHING_LIMIT, _SMOOTHING_LIMIT)).clamp(-1, 1)
            value = self.averaged.q(state, action).amin(1)
        return (data.reward[rows] + data.discount[rows] * value)[:, None]

    def loss(
        self, data: Experience, rows: Tensor, targets: Tensor, turn: int
    ) -> tuple[Tensor, Tensor]:
        source = data.source[rows]
        state, logged = data.situations.state[source], data.logged[source]
        values = self.trained.q(state, logged)
        loss = bellman = (values - targets).square().mean(1)
        if self.recipe.safeguard == "cql":
            loss = loss + self.recipe.cql_weight * self._conservative_gap(state, values)
        if self.recipe.algorithm != "td3" or turn % 2 == 0:  # TD3 delays its actor
            loss = loss + self._actor_loss(state, logged)
        return loss, bellman

    def _actor_loss(self, state: Tensor, logged: Tensor) -> Tensor:
        network = self.trained
        if network.stochastic:
            action, log_density = network.sample(state)
            loss = network.temperature() * log_density
            # The temperature moves until the entropy is -1 for each action feature.
            loss = loss - network.log_warming * (log_density.detach() - network.actions)
        else:
            raw = network.mean(state)
            action = raw.tanh()
            # Deep in tanh's flat ends no gradient, and no served noise, would move the action.
            loss = 0.01 * (raw.abs() - 2.5).relu().square().mean(1)
        if self.recipe.safeguard == "bc":  # TD3+BC (Fujimoto and Gu 2021)
            loss = loss + self.recipe.bc_weight * (action - logged).square().mean(1)
        return loss - self.averaged.q(state, action).amin(1)

    def _conservative_gap(self, state: Tensor, logged_values: Tensor) -> Tensor:
        """CQL (Kumar et al. 2020): a soft maximum over the logged action, the actor's and uniform
        ones, less the logged action's value. Counting the logged one keeps the gap above zero."""
        with torch.no_grad():
            own = self.trained.mean(state).tanh()
            uniform = 2 * torch.rand(_CQL_SAMPLES, *own.shape, device=own.device) - 1
            others = torch.cat([own[None], uniform])
        values = self.trained.q(state.expand(len(others), -1, -1), others)
        return (torch.cat([logged_values[None], values]).logsumexp(0) - logged_values).mean(1)

    def values(self, data: Experience, rows: Tensor) -> Tensor:
        state = data.situations.state[data.source[rows]]
        return self.averaged.q(state, self.averaged.mean(state).tanh()).amin(1)
