"""Networks that score finite sets of actions: named ones, or candidates described by features."""

import math

import torch
from torch import Tensor, nn

from reagent_lite.training.experience import Offer
from reagent_lite.training.heads import Scalar, make_head
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.layers import ImplicitReadout, Readout, hidden_layers
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.scale import ValueScale


def _readout(recipe: Recipe, columns: int) -> nn.Module:
    kind = ImplicitReadout if recipe.head == "iqn" else Readout
    return kind(recipe.hidden[-1], columns, recipe.atoms, noisy=recipe.noisy)


class DiscreteScorer(nn.Module):
    def __init__(self, inputs: Inputs, recipe: Recipe, head: Scalar) -> None:
        super().__init__()
        self.head, self.dueling = head, recipe.dueling
        self.body = hidden_layers([inputs.state.width, *recipe.hidden])
        self.readout = _readout(recipe, inputs.action_width + recipe.dueling)

    def _outputs(self, state: Tensor, fractions: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.readout(self.body(state), fractions)
        if not self.dueling:
            return outputs
        value, advantage = torch.split(outputs, [1, outputs.shape[1] - 1], dim=1)
        return advantage + (value - advantage.mean(1, keepdim=True))

    def taken(self, state: Tensor, action: Tensor, fractions: Tensor | None = None) -> Tensor:
        """[B, atoms]: the outputs for one action in each state."""
        outputs = self._outputs(state, fractions)
        return outputs.gather(1, action.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)

    def forward(self, state: Tensor, offer: Offer) -> Tensor:
        """[B, K]: the mean for every action, possible or not."""
        return self.head.mean(self._outputs(state))

    def offered(self, state: Tensor, offer: Offer) -> Tensor:
        """[B, K]: the mean for each action; -inf for one that is not on offer."""
        means = self.forward(state, offer)
        return means if offer.mask is None else means.where(offer.mask, -math.inf)


class ParametricScorer(nn.Module):
    """Each state passes the first layer once, however many candidates it has."""

    def __init__(self, inputs: Inputs, recipe: Recipe, head: Scalar) -> None:
        super().__init__()
        self.head = head
        self.from_state = nn.Linear(inputs.state.width, recipe.hidden[0])
        self.from_action = nn.Linear(inputs.action_width, recipe.hidden[0], bias=False)
        self.body = hidden_layers(recipe.hidden)
        self.readout = _readout(recipe, 1)

    def _outputs(self, context: Tensor, action: Tensor, fractions: Tensor | None = None) -> Tensor:
        first = torch.addmm(context, action, self.from_action.weight.t()).relu_()
        outputs: Tensor = self.readout(self.body(first), fractions)
        return outputs.squeeze(1)

    def taken(self, state: Tensor, action: Tensor, fractions: Tensor | None = None) -> Tensor:
        return self._outputs(self.from_state(state), action, fractions)

    def forward(self, state: Tensor, offer: Offer) -> Tensor:
        """[C]: the mean for each candidate."""
        assert offer.candidates is not None and offer.owner is not None
        context = self.from_state(state).index_select(0, offer.owner)
        return self.head.mean(self._outputs(context, offer.candidates))

    def offered(self, state: Tensor, offer: Offer) -> Tensor:
        assert offer.mask is not None
        padded = state.new_full(offer.mask.shape, -math.inf)
        return padded.masked_scatter(offer.mask, self.forward(state, offer))


class QNetwork(nn.Module):
    """The Q-values and, for BCQ and behaviour cloning, the logits of the logger's choice."""

    def __init__(self, inputs: Inputs, recipe: Recipe, scale: ValueScale) -> None:
        super().__init__()
        scorer = DiscreteScorer if inputs.candidate is None else ParametricScorer
        self.q = scorer(inputs, recipe, make_head(recipe, scale))
        self.log_threshold = math.log(recipe.filter_threshold or 1.0)
        self.imitation = None
        if recipe.filter_threshold is not None:
            plain = Recipe(algorithm=recipe.algorithm, hidden=recipe.hidden)
            self.imitation = scorer(inputs, plain, Scalar())

    def best(self, state: Tensor, offer: Offer) -> Tensor:
        """[B]: the column of the offer with the greatest value, of those that pass the filter."""
        values = self.q.offered(state, offer)
        if self.imitation is not None:
            logits = self.imitation.offered(state, offer)
            familiar = logits >= logits.amax(1, keepdim=True) + self.log_threshold
            values = values.where(familiar, -math.inf)
        return values.max(1).indices.clamp_(min=0)
