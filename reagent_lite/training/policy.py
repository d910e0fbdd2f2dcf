"""The network that is exported: from raw features to values in the user's units."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration, SquashedNormal, bcq_filter, probabilities
from reagent_lite.data.actions import Continuous
from reagent_lite.data.choices import Choices, take_choices
from reagent_lite.training.algorithms import make_algorithm
from reagent_lite.training.algorithms.ppo import CategoricalPolicy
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

_OTHER_MEMBERS = "other_members."

AnyNetwork = QNetwork | FactoredNetwork | CategoricalPolicy | ActorCritic


def ensemble_weights(members: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """One checkpoint. The first member's tensors have the names of a network that is alone."""
    weights = dict(members[0])
    for number, member in enumerate(members[1:]):
        weights |= {f"{_OTHER_MEMBERS}{number}.{name}": each for name, each in member.items()}
    return weights


class PolicyNetwork(nn.Module):
    """The graph that `bundle.runtime` describes."""

    def __init__(self, plan: Plan, recipe: Recipe, encoder: EncoderFactory | None) -> None:
        super().__init__()
        self.recipe, self.scale = recipe, plan.scale
        self.inputs = Inputs(plan.normalization)
        first, *others = (
            make_algorithm(self.inputs, recipe, plan.scale, encoder).target
            for _ in range(recipe.members)
        )
        self.network: AnyNetwork = first
        self.other_members = nn.ModuleList(others)
        self.pricing: Pricing | None = None
        """For a run whose `constraints` bind."""
        self.eval()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Those of a checkpoint."""
        first, others = {}, {}
        for name, tensor in weights.items():
            if name.startswith(_OTHER_MEMBERS):
                others[name.removeprefix(_OTHER_MEMBERS)] = tensor
            else:
                first[name] = tensor
        self.network.load_state_dict(first)
        self.other_members.load_state_dict(others)

    @property
    def output_names(self) -> list[str]:
        if isinstance(self.network, ActorCritic):
            return ["mean"]
        return ["q_values"] if self.recipe.filter_threshold is None else ["q_values", "imitation"]

    @property
    def q_value_unit(self) -> float:
        """The usual size of the output `q_values`, which for PPO holds the policy's logits."""
        return 1.0 if isinstance(self.network, CategoricalPolicy) else self.scale.spread

    def forward(
        self, state: Tensor, candidates: Tensor | None = None, owner: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        normalized = self.inputs.state(state)
        features = self.network.encode(normalized)
        if self.inputs.candidate is not None:
            candidates = self.inputs.candidate(candidates)
        unmasked = Candidates(None, candidates, owner)
        outputs = self._outputs_of(self.network, features, unmasked)
        if self.recipe.members > 1:
            members = cast(Sequence[AnyNetwork], self.other_members)
            others = [self._outputs_of(each, each.encode(normalized), unmasked) for each in members]
            outputs = [torch.stack(each).mean(0) for each in zip(outputs, *others, strict=True)]
        if self.pricing is not None and isinstance(self.network, ActorCritic):
            outputs[0] = outputs[0] + self.pricing.mean_shift(features, self.pricing.multipliers)
        elif self.pricing is not None:
            outputs[0] = outputs[0] - self.pricing(features, unmasked)
        return tuple(outputs)

    def _outputs_of(
        self, network: AnyNetwork, features: Tensor, unmasked: Candidates
    ) -> list[Tensor]:
        if isinstance(network, ActorCritic):
            return [network.mean(features)]
        if isinstance(network, CategoricalPolicy):
            return [network.logits(features, unmasked)]
        q_values = network.scores(features, unmasked) * self.scale.spread + self.scale.offset
        if network.imitation is None:
            return [q_values]
        return [q_values, network.imitation(features, unmasked)]

    def arguments(self, states: Floats, choices: Choices | None) -> dict[str, Tensor]:
        """The graph's inputs, by name."""
        arrays = self.inputs.space.network_inputs(states, choices)
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}

    @torch.inference_mode()
    def outputs(self, states: Floats, choices: Choices | None) -> list[Floats]:
        """Each output: ragged like `choices`, or one row a state for continuous actions."""
        width = self.inputs.state.width + self.inputs.action_width
        size = min(_CHUNK, max(_VALUES_AT_ONCE // width, 1))
        if self.inputs.candidate is not None and choices is not None:
            size = min(size, max(1, _CHUNK * len(states) // len(choices.candidates)))
        if len(states) <= size:  # as in each step of an environment
            return self._outputs_at_once(states, choices)
        chunks = np.split(np.arange(len(states)), range(size, len(states), size))
        parts = [
            self._outputs_at_once(states[each], take_choices(choices, each)) for each in chunks
        ]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _outputs_at_once(self, states: Floats, choices: Choices | None) -> list[Floats]:
        arrays = (each.double().numpy() for each in self(**self.arguments(states, choices)))
        return [self.inputs.space.select_outputs(each, choices) for each in arrays]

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
