"""The network that is exported: from raw features to values in the user's units."""

import numpy as np
import torch
from torch import Tensor, nn

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration, SquashedNormal, bcq_filter, probabilities
from reagent_lite.data.actions import Continuous
from reagent_lite.data.choices import Choices, take_choices
from reagent_lite.training.algorithms import make_algorithm
from reagent_lite.training.batch import Candidates
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.factored.network import FactoredNetwork
from reagent_lite.training.layers import Inputs
from reagent_lite.training.networks import ActorCritic, QNetwork
from reagent_lite.training.plan import Plan
from reagent_lite.training.pricing import Pricing
from reagent_lite.training.recipes import Recipe

_CHUNK = 16_384  # states or candidates scored at once
_VALUES_AT_ONCE = 1_000_000  # of the inputs and outputs


class PolicyNetwork(nn.Module):
    """The graph that `bundle.runtime` describes. Load trained weights into its `network`."""

    def __init__(self, plan: Plan, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__()
        self.recipe, self.scale = recipe, plan.scale
        self.inputs = Inputs(plan.normalization)
        algorithm = make_algorithm(self.inputs, recipe, plan.scale, encoder)
        self.network: QNetwork | FactoredNetwork | ActorCritic = algorithm.target
        self.pricing: Pricing | None = None
        """For a run whose `constraints` bind."""
        self.eval()

    @property
    def output_names(self) -> list[str]:
        if isinstance(self.network, ActorCritic):
            return ["mean"]
        return ["q_values"] if self.network.imitation is None else ["q_values", "imitation"]

    def forward(
        self, state: Tensor, candidates: Tensor | None = None, owner: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        features = self.network.encode(self.inputs.state(state))
        if isinstance(self.network, ActorCritic):
            mean = self.network.mean(features)
            if self.pricing is not None:
                mean = mean + self.pricing.mean_shift(features, self.pricing.multipliers)
            return (mean,)
        if self.inputs.candidate is not None:
            candidates = self.inputs.candidate(candidates)
        unmasked = Candidates(None, candidates, owner)
        q_values = self.network.scores(features, unmasked) * self.scale.spread + self.scale.offset
        if self.pricing is not None:
            q_values = q_values - self.pricing(features, unmasked)
        if self.network.imitation is None:
            return (q_values,)
        return q_values, self.network.imitation(features, unmasked)

    def arguments(self, states: Floats, choices: Choices | None) -> dict[str, Tensor]:
        """The graph's inputs, by name."""
        arrays = self.inputs.space.network_inputs(states, choices)
        return {name: torch.tensor(array) for name, array in arrays.items()}

    @torch.no_grad()
    def outputs(self, states: Floats, choices: Choices | None) -> list[Floats]:
        """Each output: ragged like `choices`, or one row a state for continuous actions."""
        width = self.inputs.state.width + self.inputs.action_width
        size = min(_CHUNK, max(_VALUES_AT_ONCE // width, 1))
        if self.inputs.candidate is not None and choices is not None:
            size = min(size, max(1, _CHUNK * len(states) // len(choices.candidates)))
        parts = []
        for start in range(0, len(states), size):
            chunk = np.arange(start, min(start + size, len(states)))
            chunk_choices = take_choices(choices, chunk)
            outputs = self(**self.arguments(states[chunk], chunk_choices))
            arrays = (output.double().numpy() for output in outputs)
            parts.append([self.inputs.space.select_outputs(each, chunk_choices) for each in arrays])
        return [np.concatenate(chunks) for chunks in zip(*parts, strict=True)]

    def action_probabilities(
        self, states: Floats, choices: Choices | None, exploration: Exploration
    ) -> Floats | SquashedNormal:
        """What a bundle of this network would serve in these states."""
        scores, *imitation = self.outputs(states, choices)
        space = self.inputs.space
        if isinstance(space, Continuous):
            return SquashedNormal(scores, exploration.noise or 0.0, space.low, space.high)
        assert choices is not None
        if self.recipe.filter_threshold is not None:
            threshold = self.recipe.filter_threshold
            scores = bcq_filter(scores, imitation[0], choices.offsets, threshold)
        return probabilities(scores, choices.offsets, exploration)
