"""The Q-networks and the actor-critic. They compute values and actions, never targets or losses.

The names and the order of their attributes are those of the tensors in checkpoints and ONNX graphs.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reagent_lite.normalization.history import HistoryNormalizer
from reagent_lite.training.batch import Candidates
from reagent_lite.training.encoder import EncoderFactory, build_encoder
from reagent_lite.training.layers import (
    CategoricalHead,
    GatedStack,
    Head,
    ImplicitReadout,
    Inputs,
    QuantileHead,
    Readout,
    RecurrentEncoder,
    ScalarHead,
    hidden_layers,
    mlp,
)
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

_INITIAL_TEMPERATURE = 0.002  # small, since values are in units of the spread of whole returns
_CQL_UNIFORM_SAMPLES = 4


class Network(nn.Module):
    """Turns normalized states into the features that all of a subclass's parts take."""

    def __init__(self, inputs: Inputs, encoder: EncoderFactory | None) -> None:
        super().__init__()
        self.encoder: nn.Module | None = None
        self.feature_width = inputs.state.width
        self.history: GatedStack | RecurrentEncoder | None = None
        history = inputs.schema.history
        if history and (history.encoder == "gru" or encoder is None):
            assert isinstance(inputs.state, HistoryNormalizer)
            kind = RecurrentEncoder if history.encoder == "gru" else GatedStack
            self.history = kind(history, inputs.state.slot_width)
            self._first_slot = self.feature_width = inputs.state.first_slot
        if encoder is not None:
            self.encoder, self.feature_width = build_encoder(encoder, inputs.state.width)
        if self.history is not None:
            self.feature_width += self.history.width

    def encode(self, state: Tensor, *, training: bool = False) -> Tensor:
        """States [B, width] to features [B, feature_width]; unchanged if there is no encoder.

        Only the pass that the loss differentiates sets `training`. Dropout and batch statistics
        thus stay out of Bellman targets and of acting, even where noisy layers are active.
        """
        features = state if self.history is None else state[:, : self._first_slot]
        if self.encoder is not None:
            if self.encoder.training != training:
                self.encoder.train(training)
            features = self.encoder(state.clone())  # it may work in place
        if self.history is None:
            return features
        return torch.cat([features, self.history(state[:, self._first_slot :])], dim=1)


class DiscreteScorer(nn.Module):
    """Scores all K named actions in one pass, optionally dueling (Wang et al. 2016)."""

    def __init__(self, width: int, action_width: int, recipe: Recipe, head: Head) -> None:
        super().__init__()
        self.head, self.dueling = head, recipe.dueling
        self.body = hidden_layers([width, *recipe.hidden])
        self.readout = _readout(recipe, action_width + 1 if recipe.dueling else action_width)

    def forward(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[B, K]: the mean for every action, possible or not."""
        return self.head.mean(self._outputs(features))

    def masked(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[B, K]: the mean for each action; -inf for one that is not possible."""
        means = self.forward(features, candidates)
        if candidates.action_mask is None:
            return means
        return means.where(candidates.action_mask, -math.inf)

    def of_action(
        self, features: Tensor, action: Tensor, fractions: Tensor | None = None
    ) -> Tensor:
        """[B, atoms]: the outputs for one action index [B] in each state."""
        outputs = self._outputs(features, fractions)
        return outputs.gather(1, action.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)

    def _outputs(self, features: Tensor, fractions: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.readout(self.body(features), fractions)
        if not self.dueling:
            return outputs
        value, advantage = torch.split(outputs, [1, outputs.shape[1] - 1], dim=1)
        return advantage + (value - advantage.mean(1, keepdim=True))


class ParametricScorer(nn.Module):
    """Scores pairs of state and candidate. Each state passes the first layer only once.

    With `recipe.products` it adds a dot product of state and candidate terms, as a factorization
    machine does. Hidden layers need many rows to learn how well a candidate matches a state.
    """

    def __init__(self, width: int, action_width: int, recipe: Recipe, head: Head) -> None:
        super().__init__()
        self.head = head
        self._units, self._products = recipe.hidden[0], recipe.products
        self.from_state = nn.Linear(width, self._units + self._products)
        self.from_action = nn.Linear(action_width, self._units + self._products, bias=False)
        with torch.no_grad():  # the dot product starts near zero, as the readout does
            self.from_state.weight[self._units :] *= 0.1
            self.from_state.bias[self._units :] *= 0.1
        self.body = hidden_layers(recipe.hidden)
        self.readout = _readout(recipe, 1)

    def forward(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[C]: the mean for each candidate."""
        assert candidates.features is not None and candidates.owner is not None
        context = self.from_state(features).index_select(0, candidates.owner)
        return self.head.mean(self._outputs(context, candidates.features))

    def masked(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[B, K]: the mean for each candidate, padded with -inf."""
        assert candidates.action_mask is not None and candidates.features is not None
        if candidates.owner is None:  # they are padded already
            mask = candidates.action_mask
            context = self.from_state(features)[:, None].expand(-1, mask.shape[1], -1)
            outputs = self._outputs(context.flatten(0, 1), candidates.features.flatten(0, 1))
            return self.head.mean(outputs).view(mask.shape).where(mask, -math.inf)
        padded = features.new_full(candidates.action_mask.shape, -math.inf)
        return padded.masked_scatter(candidates.action_mask, self.forward(features, candidates))

    def of_action(
        self, features: Tensor, action: Tensor, fractions: Tensor | None = None
    ) -> Tensor:
        """[B, atoms]: the outputs for one candidate [B, action_width] in each state."""
        return self._outputs(self.from_state(features), action, fractions)

    def input_norms(self) -> Tensor:
        """[width + action_width]: the norm of each input's weights into the hidden layers."""
        weights = torch.cat([self.from_state.weight, self.from_action.weight], dim=1)
        return (weights[: self._units].square().sum(0) + 1e-12).sqrt()

    def _outputs(self, context: Tensor, action: Tensor, fractions: Tensor | None = None) -> Tensor:
        if not self._products:
            first = torch.addmm(context, action, self.from_action.weight.t()).relu_()
            return self._read_out(first, fractions)
        sizes = [self._units, self._products]
        state_units, state_terms = context.split(sizes, dim=1)
        action_units, action_terms = self.from_action(action).split(sizes, dim=1)
        product: Tensor = (state_terms * action_terms).sum(1, keepdim=True)
        return self._read_out((state_units + action_units).relu_(), fractions) + product

    def _read_out(self, first: Tensor, fractions: Tensor | None) -> Tensor:
        outputs: Tensor = self.readout(self.body(first), fractions)
        return outputs.squeeze(1)


def _readout(recipe: Recipe, columns: int) -> nn.Module:
    kind = ImplicitReadout if recipe.head == "iqn" else Readout
    return kind(recipe.hidden[-1], columns, recipe.atoms, noisy=recipe.noisy)


def _head(recipe: Recipe, scale: ValueScale) -> Head:
    if recipe.head == "scalar":
        return ScalarHead()
    if recipe.head == "c51":
        low, high = map(scale.to_network_units, scale.support)
        return CategoricalHead(low, high, recipe.atoms)
    return QuantileHead(recipe.atoms)


class QNetwork(Network):
    """The Q-values and, for BCQ and behavior cloning, the logits of the behavior policy."""

    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(inputs, encoder)
        scorer = DiscreteScorer if inputs.candidate is None else ParametricScorer
        self.q = scorer(self.feature_width, inputs.action_width, recipe, _head(recipe, scale))
        self.log_threshold = math.log(recipe.filter_threshold or 1.0)
        self.imitation = None
        if recipe.filter_threshold is not None:
            plain = Recipe(algorithm=recipe.algorithm, hidden=recipe.hidden)
            self.imitation = scorer(self.feature_width, inputs.action_width, plain, ScalarHead())

    def scores(self, features: Tensor, candidates: Candidates) -> Tensor:
        """What the exported policy ranks the actions by, possible or not."""
        q_values: Tensor = self.q(features, candidates)
        return q_values

    def greedy_action(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[B]: the index of the best possible action, among those that pass BCQ's filter."""
        q_values = self.q.masked(features, candidates)
        if self.imitation is not None:
            logits = self.imitation.masked(features, candidates)
            supported = logits >= logits.amax(1, keepdim=True) + self.log_threshold
            q_values = q_values.where(supported, -math.inf)
        return q_values.max(1).indices.clamp_(min=0)


class ActorCritic(Network):
    """An actor, whose actions are squashed into [-1, 1] by tanh, and M critics."""

    def __init__(
        self, inputs: Inputs, recipe: Recipe, encoder: EncoderFactory | None, critics: int
    ) -> None:
        super().__init__(inputs, encoder)
        self.action_width = inputs.action_width
        self.actor = mlp(self.feature_width, recipe.hidden, self._actor_outputs())
        self.critics = nn.ModuleList(
            mlp(self.feature_width + self.action_width, recipe.hidden, 1) for _ in range(critics)
        )

    def mean(self, features: Tensor) -> Tensor:
        """[B, A]: the actor's action, before squashing."""
        outputs: Tensor = self.actor(features)
        return outputs[:, : self.action_width]

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """[..., M]: each critic's value."""
        pair = torch.cat([features, action], dim=-1)
        return torch.cat([critic(pair) for critic in self.critics], dim=-1)

    def q_of_sampled_actions(self, features: Tensor) -> Tensor:
        """[samples, B, M]: the values of the actor's action and of uniform ones, for CQL."""
        with torch.no_grad():
            own = self.mean(features).tanh()
            uniform = 2 * torch.rand(_CQL_UNIFORM_SAMPLES, *own.shape, device=own.device) - 1
            actions = torch.cat([own[None], uniform])
        return self.q(features.expand(len(actions), -1, -1), actions)

    def greedy_value(self, features: Tensor) -> Tensor:
        """[B]: the lowest critic's value of the actor's action."""
        return self.q(features, self.mean(features).tanh()).amin(1)

    def _actor_outputs(self) -> int:
        return self.action_width


class GaussianActorCritic(ActorCritic):
    """SAC's networks: the actor also gives a standard deviation, and there is a temperature."""

    def __init__(self, inputs: Inputs, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__(inputs, recipe, encoder, critics=2)
        self.log_warming = nn.Parameter(torch.zeros(()))
        """log(temperature / initial temperature), so weight decay pulls toward the initial one."""

    def temperature(self) -> Tensor:
        return _INITIAL_TEMPERATURE * self.log_warming.detach().exp()

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterized action [B, A], and its log density [B]."""
        mean, log_std = self.actor(features).chunk(2, dim=1)
        log_std = log_std.clamp(-5, 1)
        noise = torch.randn_like(mean)
        pre_tanh = mean + log_std.exp() * noise
        # log(1 - tanh(x)^2), in a form that does not cancel for large x.
        log_slope = 2 * (math.log(2) - pre_tanh - softplus(-2 * pre_tanh))
        log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_slope
        return pre_tanh.tanh(), log_density.sum(1)

    def _actor_outputs(self) -> int:
        return 2 * self.action_width
