"""Fits the behavior policy, its value, and the three parts of its Q-values. See `factored`."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from reagent_lite.training import losses
from reagent_lite.training.algorithms.base import Algorithm, Loss
from reagent_lite.training.batch import Batch, Observations
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.factored.effects import fit_effects
from reagent_lite.training.factored.moments import chunks
from reagent_lite.training.factored.network import (
    ENDING,
    MEMBERS,
    NEXT_VALUE,
    REWARD,
    Ensemble,
    FactoredNetwork,
)
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.transitions import TransitionTable

_VALUE_WEIGHT = 10  # a TD error is a fraction of the returns' deviation, and other errors are not
_UNMASKED_WEIGHT = 0.05
_RARE_SHARE, _FEW_EPISODES = 0.01, 100


class Factored(Algorithm[FactoredNetwork]):
    has_early_checkpoints = False  # there is no policy until `finish`

    def __init__(
        self, inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None
    ) -> None:
        super().__init__(FactoredNetwork(inputs, recipe, scale, encoder), recipe)

    def weight_decay_share(self, name: str) -> float:
        """A rule has sharp edges and little noise. Blurred, it would be left with no evidence."""
        return 0.1 if name.startswith("behavior.") else 1.0

    @torch.no_grad()
    def start(self, table: TransitionTable, group: ProcessGroup) -> None:
        """Hide from the ensembles each feature that is zero in all but a few episodes.

        Such a feature, like one postcode among thousands, would only let them learn the luck of
        those episodes. The model of the behavior policy still sees it.
        """
        counts = table.reward.new_zeros(3, self.target.feature_width)
        for rows in chunks(table):
            is_set = self.target.encode(Batch(table, rows).observations.state) != 0
            counts[0] += len(rows)
            counts[1] += is_set.sum(0)
            counts[2] += (is_set[1:] & ~is_set[:-1]).sum(0)  # an episode's rows are consecutive
        group.all_reduce(counts)
        all_rows, rows_set, stretches = counts
        is_kept = (rows_set >= _RARE_SHARE * all_rows) | (stretches >= _FEW_EPISODES)
        for module in self.modules():
            if isinstance(module, Ensemble):
                module.input_mask[: len(is_kept)] = is_kept

    def bellman_target(self, batch: Batch) -> Tensor:
        """[B, M]: each member's value of the next observation."""
        network = self.target
        if not network.is_sequential:
            return batch.reward.new_zeros(len(batch.reward), MEMBERS)
        outputs = network.model.of_state(network.encode(batch.next_observations.state))
        return network.usual(outputs).value.T

    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        network, observations = self.online, batch.observations
        features = network.encode(observations.state, training=True)
        action = observations.action_input(batch.action)
        of_state, of_action = network.model.of_action(features, action)
        discount, next_value = batch.discount, bellman_target.T
        reward = batch.reward + network.offset * (1 - discount)
        value = of_state[..., 0] + network.value_mean
        td = (value - reward - discount * next_value).square()

        # The same targets serve the state's parts and the action's, as [2, M, B, parts].
        parts = torch.stack([of_state[..., 1:], of_action]).unbind(-1)
        error = (parts[REWARD] - (reward - network.reward_mean) / network.reward_size).square()
        if network.is_sequential:
            logit = parts[ENDING] + network.ending_logit
            ended = (1 - discount).expand_as(logit)
            error = error + 2 * binary_cross_entropy_with_logits(logit, ended, reduction="none")
            change = (next_value - value.detach()) / network.part_sizes[NEXT_VALUE]
            error = error + discount * (parts[NEXT_VALUE] - change).square()
        # Rare actions count for more. Full inverse propensities would leave too few effective rows.
        rarity = batch.propensity.nan_to_num(1.0).clamp(min=1e-3).rsqrt()
        total = error[0] + error[1] * (rarity / rarity.mean())
        if network.is_sequential:
            total = total + _VALUE_WEIGHT * td
        else:
            td = error[0] * network.reward_size**2

        members = torch.arange(MEMBERS, device=td.device)[:, None]
        share = (members != batch.fold) / (MEMBERS - 1)
        imitation = self._imitation_loss(features, observations, batch.action)
        # Switches off useless inputs, by which it would tell units apart and learn their luck.
        first_layer = next(network.behavior.parameters())
        norms = network.model.state_importance() + first_layer.norm(dim=0)
        penalty = self.recipe.group_lasso * norms.sum()
        return Loss((share * total).sum(0) + imitation + penalty, (share * td).sum(0))

    def _imitation_loss(
        self, features: Tensor, observations: Observations, action: Tensor
    ) -> Tensor:
        candidates, behavior = observations.candidates(), self.online.behavior
        if candidates.action_mask is None or candidates.features is not None:
            return losses.imitation_loss(behavior.masked(features, candidates), action)
        # The exported graph has no mask, so an action that is never possible needs a low logit.
        logits = behavior(features, candidates)
        masked = losses.imitation_loss(logits.where(candidates.action_mask, -torch.inf), action)
        return masked + _UNMASKED_WEIGHT * losses.imitation_loss(logits, action)

    def state_value(self, observations: Observations) -> Tensor:
        network = self.target
        usual = network.usual(network.model.of_state(network.encode(observations.state)).mean(0))
        return (usual.value if network.is_sequential else usual.reward) - network.offset

    def finish(
        self, resident: TransitionTable, tables: Iterable[TransitionTable], group: ProcessGroup
    ) -> None:
        fit_effects(self.target, resident, tables, group)
