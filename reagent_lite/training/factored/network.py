"""The factored learner's models, and the score by which its policy acts.

B is the number of states, K of discrete actions, C of candidates, M of ensemble members and S of
posterior draws. Values are in units of the returns' standard deviation.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reagent_lite.normalization.embedding import FOLDS
from reagent_lite.training.batch import Candidates
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.factored.terms import Basis, Products
from reagent_lite.training.layers import Inputs, ScalarHead
from reagent_lite.training.networks import DiscreteScorer, Network, ParametricScorer
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

MEMBERS = FOLDS
"""Member m never trains on the units of fold m, so its predictions there are out of sample."""
DRAWS = 32
PARTS = 3
REWARD, ENDING, NEXT_VALUE = range(PARTS)

_MAX_COEFFICIENTS = 600  # in each part's regression, whose sampler takes their number cubed
_MAX_CANDIDATE_TERMS = 24
_MAX_PRODUCTS = 16
_VALUE_CHANGE = 1 / 3  # a rough size of the value's change in one step, to scale that output
_PREFERENCE = 0.1  # standard errors for each nat of the behavior policy's log probability
_TIE_BREAK = 1e-4


class Ensemble(nn.Module):
    """M multilayer perceptrons, run as batched matrix products: [B, width] to [M, B, outputs]."""

    input_mask: Tensor

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.register_buffer("input_mask", torch.ones(widths[0]))
        self.first = nn.Linear(widths[0], MEMBERS * widths[1])
        shapes = list(pairwise(widths[1:]))
        weights = [(2 * torch.rand(MEMBERS, *shape) - 1) / shape[0] ** 0.5 for shape in shapes]
        weights[-1] *= 0.1  # outputs start near zero, which is each quantity's mean
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(MEMBERS, 1, shape[1]) for shape in shapes)

    def forward(self, inputs: Tensor) -> Tensor:
        first = self.first(inputs * self.input_mask)
        outputs: Tensor = first.unflatten(1, (MEMBERS, -1)).transpose(0, 1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            outputs = torch.baddbmm(bias, outputs.relu(), weight)
        return outputs

    def importance(self) -> Tensor:
        """[width]: the norm of each input's weights in the first layer, averaged over members."""
        squares = self.first.weight.square().unflatten(0, (MEMBERS, -1)).sum(1)
        norms: Tensor = (squares + 1e-12).sqrt()
        return norms.mean(0) * self.input_mask


class DiscreteModel(nn.Module):
    """Predictions and effects for named actions. A number for each action has the shape [B, K]."""

    def __init__(self, width: int, actions: int, hidden: list[int]) -> None:
        super().__init__()
        self.terms = actions
        # A state's value and parts, then what all actions' parts share, then each action's own.
        self.ensemble = Ensemble([width, *hidden, 1 + PARTS + PARTS + actions * PARTS])

    def of_state(self, features: Tensor) -> Tensor:
        """[M, B, 1 + parts]: the value, and each part's mean under the behavior policy."""
        outputs: Tensor = self.ensemble(features)
        return outputs[..., : 1 + PARTS]

    def of_all_actions(self, features: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """`of_state`, and each action's parts [M, B, K, parts]."""
        sizes = [1 + PARTS, PARTS, self.terms * PARTS]
        state, shared, own = self.ensemble(features).split(sizes, dim=2)
        return state, shared[:, :, None] + own.reshape(MEMBERS, -1, self.terms, PARTS)

    def of_action(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """`of_state`, and the parts [M, B, parts] of one action in each state."""
        state, parts = self.of_all_actions(features, Candidates(None))
        index = action.view(1, -1, 1, 1).expand(MEMBERS, -1, 1, PARTS)
        return state, parts.gather(2, index).squeeze(2)

    def state_importance(self) -> Tensor:
        return self.ensemble.importance()

    def fit_terms(self, candidates: Candidates) -> None:
        """Named actions are their own terms."""

    def combine_terms(self, weight: Tensor, candidates: Candidates, states: int) -> Tensor:
        """[B, terms]: the weighted sum of the terms of each state's actions."""
        return weight

    def apply_terms(self, coefficients: Tensor, candidates: Candidates) -> Tensor:
        """Each action's effect, from each state's coefficients [B, terms, 1 + S]."""
        return coefficients

    def to_actions(self, of_states: Tensor, candidates: Candidates) -> Tensor:
        """What belongs to each state, in a shape that broadcasts against its actions."""
        return of_states[:, None]

    def total(self, of_actions: Tensor, candidates: Candidates, states: int) -> Tensor:
        """The sum over each state's actions."""
        return of_actions.sum(1)

    def padded(self, of_actions: Tensor, candidates: Candidates) -> Tensor:
        """[B, K], with 0 for an action that is not possible."""
        mask = candidates.action_mask
        return of_actions if mask is None else of_actions * mask

    def unpadded(self, padded: Tensor, candidates: Candidates) -> Tensor:
        return padded


class ParametricModel(nn.Module):
    """The methods of `DiscreteModel` for candidates. A number for each has the shape [C]."""

    def __init__(self, width: int, action_width: int, hidden: list[int]) -> None:
        super().__init__()
        self._width = width
        self.ensemble = Ensemble([width, *hidden, 1 + PARTS])
        self.pairs = Ensemble([width + action_width, *hidden, PARTS])
        self.basis = Basis(action_width, _MAX_CANDIDATE_TERMS)
        self.terms = self.basis.size

    def of_state(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.ensemble(features)
        return outputs

    def of_all_actions(self, features: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
        assert candidates.features is not None
        pairs = torch.cat([self.to_actions(features, candidates), candidates.features], dim=1)
        return self.ensemble(features), self.pairs(pairs)

    def of_action(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.ensemble(features), self.pairs(torch.cat([features, action], dim=1))

    def state_importance(self) -> Tensor:
        return self.ensemble.importance() + self.pairs.importance()[: self._width]

    def fit_terms(self, candidates: Candidates) -> None:
        assert candidates.features is not None
        self.basis.fit(candidates.features, self.pairs.importance()[self._width :])

    def combine_terms(self, weight: Tensor, candidates: Candidates, states: int) -> Tensor:
        return self.total(weight[:, None] * self.basis(candidates.features), candidates, states)

    def apply_terms(self, coefficients: Tensor, candidates: Candidates) -> Tensor:
        terms: Tensor = self.basis(candidates.features)
        return torch.bmm(terms[:, None], self.to_actions(coefficients, candidates)).squeeze(1)

    def to_actions(self, of_states: Tensor, candidates: Candidates) -> Tensor:
        assert candidates.owner is not None
        return of_states.index_select(0, candidates.owner)

    def total(self, of_actions: Tensor, candidates: Candidates, states: int) -> Tensor:
        assert candidates.owner is not None
        owner = candidates.owner if of_actions.dim() == 1 else candidates.owner[:, None]
        zeros = of_actions.new_zeros((states, *of_actions.shape[1:]))
        return zeros.scatter_add(0, owner.expand_as(of_actions), of_actions)

    def padded(self, of_actions: Tensor, candidates: Candidates) -> Tensor:
        mask = candidates.action_mask
        assert mask is not None
        return of_actions.new_zeros(mask.shape).masked_scatter(mask, of_actions)

    def unpadded(self, padded: Tensor, candidates: Candidates) -> Tensor:
        assert candidates.action_mask is not None
        return padded[candidates.action_mask]


class Usual(NamedTuple):
    """What follows a state under the behavior policy."""

    value: Tensor
    reward: Tensor
    ending: Tensor
    """One minus the discount: the chance of ending, with discounting counted as such a chance."""
    next_value: Tensor

    def exchange_rates(self) -> Tensor:
        """[B, parts]: the change in Q for a unit effect on each part. The ending's is a logit."""
        survival = 1 - self.ending
        ending = -self.next_value * self.ending * survival
        return torch.stack([torch.ones_like(survival), ending, survival], dim=1)


class Advantages(NamedTuple):
    """Of each action, over the behavior policy's mix of actions."""

    value: Tensor
    """[B]: the state's."""
    draws: Tensor
    """The posterior mean and the draws, along a last axis of 1 + S."""
    behavior: Tensor
    """The behavior policy's estimated probability."""


class FactoredNetwork(Network):
    """Gradient descent trains `model` and `behavior`. The regressions then fill the buffers."""

    imitation = None  # the scores already hold what BCQ's filter would add when serving

    coefficients: Tensor
    """[parts, state terms, action terms, 1 + S]"""
    slopes: Tensor
    """[2, parts, 1 + S]: on the behavior policy's probability, and on the ensemble's prediction."""
    caution: Tensor
    """How many standard errors are subtracted from an advantage."""
    least_probability: Tensor
    """An action that the behavior policy takes less often than this is unsupported."""

    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(inputs, encoder)
        is_discrete = inputs.candidate is None
        model = DiscreteModel if is_discrete else ParametricModel
        scorer = DiscreteScorer if is_discrete else ParametricScorer
        plain = Recipe(algorithm=recipe.algorithm, hidden=recipe.hidden)
        self.model = model(self.feature_width, inputs.action_width, recipe.hidden)
        self.behavior = scorer(self.feature_width, inputs.action_width, plain, ScalarHead())
        state_terms = max(2, _MAX_COEFFICIENTS // self.model.terms - 1)
        self.products = Products(max(1, min(_MAX_PRODUCTS, state_terms // 4)))
        self.basis = Basis(PARTS + self.feature_width, state_terms - self.products.size)
        shape = PARTS, 1 + self.products.size + self.basis.size, self.model.terms, 1 + DRAWS
        self.register_buffer("coefficients", torch.zeros(shape))
        self.register_buffer("slopes", torch.zeros(2, PARTS, 1 + DRAWS))
        self.register_buffer("caution", torch.ones(()))
        self.register_buffer("least_probability", torch.ones(()))

        step = scale.step
        assert step is not None
        self.offset = scale.offset / scale.spread
        self.is_sequential = step.discount > 0
        self.reward_mean = step.reward_mean * recipe.n_step / scale.spread
        self.reward_size = step.reward_deviation * recipe.n_step**0.5 / scale.spread
        ending = min(max(1 - step.discount**recipe.n_step, 1e-4), 1 - 1e-4)
        self.ending_logit = math.log(ending / (1 - ending))
        # Truncation makes the logged returns fall short, so the value starts from its fixed point.
        self.value_mean = self.offset
        if step.discount < 1:
            self.value_mean = step.reward_mean / (1 - step.discount) / scale.spread

    @property
    def part_sizes(self) -> tuple[float, float, float]:
        """What a unit of the ensemble's output is, for each part."""
        return self.reward_size, 1.0, _VALUE_CHANGE

    def usual(self, outputs: Tensor) -> Usual:
        """Decode the outputs [..., 1 + parts] of `model.of_state`."""
        value, reward, ending, change = outputs.unbind(-1)
        value = value + self.value_mean
        return Usual(
            value,
            reward * self.reward_size + self.reward_mean,
            (ending + self.ending_logit).sigmoid().clamp(1e-4, 1 - 1e-4),
            value + change * _VALUE_CHANGE,
        )

    def modifiers(self, features: Tensor, outputs: Tensor) -> Tensor:
        """What an effect may vary with: the usual value, reward and ending, and the features."""
        return torch.cat([outputs[:, :PARTS], features], dim=1)

    def modifier_importance(self) -> Tensor:
        """The predictions come first, then the features by their weights. 0 leaves one out."""
        importance = self.model.state_importance()
        predictions = importance.new_full((PARTS,), torch.inf)
        if not self.is_sequential:  # the value is then the reward, and the ending is certain
            predictions[[0, 2]] = 0
        return torch.cat([predictions, importance])

    def state_terms(self, modifiers: Tensor) -> Tensor:
        """[B, state terms], of which the first is a constant."""
        constant = torch.ones_like(modifiers[:, :1])
        return torch.cat([constant, self.products(modifiers), self.basis(modifiers)], dim=1)

    @property
    def used_terms(self) -> int:
        """The state terms after so many are always zero."""
        return 1 + self.products.size + self.basis.used

    def behavior_probabilities(self, features: Tensor, candidates: Candidates) -> Tensor:
        """Over all discrete actions, since the exported graph is not told which are possible."""
        odds: Tensor = self.behavior(features, candidates).clamp(-30, 30).exp()
        total = self.model.total(odds, candidates, features.shape[0])
        return odds / self.model.to_actions(total, candidates)

    def advantages(self, features: Tensor, candidates: Candidates) -> Advantages:
        model, states = self.model, features.shape[0]
        outputs, predicted = (each.mean(0) for each in model.of_all_actions(features, candidates))
        usual = self.usual(outputs)
        rates = usual.exchange_rates()
        terms = rates[:, :, None] * self.state_terms(self.modifiers(features, outputs))[:, None]
        coefficients = terms.flatten(1) @ self.coefficients.flatten(0, 1).flatten(1)
        effects = model.apply_terms(coefficients.view(-1, model.terms, 1 + DRAWS), candidates)

        behavior = self.behavior_probabilities(features, candidates)
        rates = model.to_actions(rates, candidates)
        effects = effects + (rates * behavior[..., None]) @ self.slopes[0]
        effects = effects + (rates * predicted) @ self.slopes[1]
        mix = model.total(behavior[..., None] * effects, candidates, states)
        return Advantages(usual.value, effects - model.to_actions(mix, candidates), behavior)

    def lower_bounds(
        self, advantages: Advantages, candidates: Candidates, caution: Tensor | float
    ) -> Tensor:
        """Each advantage minus `caution` standard errors, and far lower for unsupported actions.

        The behavior policy's usual action is nearly its whole mix, so that advantage has almost no
        error, and the policy departs from it only on evidence.
        """
        model, states = self.model, advantages.value.shape[0]
        mean = advantages.draws[..., 0]
        error = (advantages.draws[..., 1:] - mean[..., None]).square().mean(-1).sqrt()
        count = model.total(torch.ones_like(error), candidates, states)
        mean_error = model.to_actions(model.total(error, candidates, states) / count, candidates)
        log_behavior = advantages.behavior.log()
        # Where a mask removes the usual action, this favors the behavior policy's next choice.
        preference = (_PREFERENCE * caution * mean_error + _TIE_BREAK) * log_behavior
        unsupported = (self.least_probability.log() - log_behavior).relu()
        return mean - caution * error + preference - unsupported

    def scores(self, features: Tensor, candidates: Candidates) -> Tensor:
        """A lower bound on each action's Q-value under the behavior policy."""
        advantages = self.advantages(features, candidates)
        value = self.model.to_actions(advantages.value - self.offset, candidates)
        return value + self.lower_bounds(advantages, candidates, self.caution)
