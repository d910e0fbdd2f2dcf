"""A recipe's networks, and the policy that they make from raw features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reagent_lite.arrays import Floats, owners_of
from reagent_lite.bundle.exploration import (
    Exploration,
    SquashedNormal,
    bcq_filter,
    probabilities,
)
from reagent_lite.data.choices import Choices
from reagent_lite.training.actor_critic import ActorCritic, ActorCriticLearner
from reagent_lite.training.experience import Offer
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.learner import Learner
from reagent_lite.training.q_learning import QLearner
from reagent_lite.training.q_networks import QNetwork
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.scale import ValueScale

_CHUNK = 16_384  # candidates scored at once


def make_learner(inputs: Inputs, recipe: Recipe, scale: ValueScale) -> Learner[Any]:
    if recipe.continuous:
        return ActorCriticLearner(ActorCritic(inputs, recipe), recipe)
    return QLearner(QNetwork(inputs, recipe, scale), recipe)


class PolicyNetwork(nn.Module):
    """Raw features in, the user's units out: the graph that `bundle.runtime` describes."""

    def __init__(
        self, inputs: Inputs, network: QNetwork | ActorCritic, recipe: Recipe, scale: ValueScale
    ) -> None:
        super().__init__()
        self.inputs, self.network, self.recipe, self.scale = inputs, network, recipe, scale

    def forward(
        self, state: Tensor, candidates: Tensor | None = None, owner: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        state = self.inputs.state(state)
        if isinstance(self.network, ActorCritic):
            return (self.network.mean(state),)
        if self.inputs.candidate is not None:
            candidates = self.inputs.candidate(candidates)
        offer = Offer(None, candidates, owner)
        q_values = self.network.q(state, offer) * self.scale.spread + self.scale.offset
        if self.network.imitation is None:
            return (q_values,)
        return q_values, self.network.imitation(state, offer)

    def arguments(self, states: Floats, choices: Choices | None) -> dict[str, Tensor]:
        """The graph's inputs, by name."""
        arguments = {"state": torch.tensor(states)}
        if self.inputs.candidate is not None and choices is not None:
            arguments["candidates"] = torch.tensor(choices.candidates)
            arguments["owner"] = torch.from_numpy(owners_of(choices.offsets))
        return arguments

    @torch.no_grad()
    def outputs(self, states: Floats, choices: Choices | None) -> list[Floats]:
        """Each output: ragged like `choices`, or one row a state for continuous actions."""
        size = _CHUNK
        if self.inputs.candidate is not None and choices is not None:
            size = max(1, _CHUNK * len(states) // len(choices.candidates))
        parts = []
        for start in range(0, len(states), size):
            chunk = np.arange(start, min(start + size, len(states)))
            offered = None if choices is None else choices.take(chunk)
            outputs = [o.double().numpy() for o in self(**self.arguments(states[chunk], offered))]
            if offered is not None and self.inputs.candidate is None:
                outputs = [o[owners_of(offered.offsets), offered.candidates] for o in outputs]
            parts.append(outputs)
        return [np.concatenate(chunks) for chunks in zip(*parts, strict=True)]

    def action_probabilities(
        self, states: Floats, choices: Choices | None, exploration: Exploration
    ) -> Floats | SquashedNormal:
        """What a bundle of this network would serve in these states."""
        scores, *imitation = self.outputs(states, choices)
        if choices is None:
            low, high = np.array([(f.low, f.high) for f in self.inputs.schema.action_features]).T
            return SquashedNormal(scores, exploration.noise or 0.0, low, high)
        if self.recipe.filter_threshold is not None:
            threshold = self.recipe.filter_threshold
            scores = bcq_filter(scores, imitation[0], choices.offsets, threshold)
        return probabilities(scores, choices.offsets, exploration)
