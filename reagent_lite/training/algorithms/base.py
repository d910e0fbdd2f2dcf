"""What the trainer needs of an algorithm."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from reagent_lite.training import losses
from reagent_lite.training.batch import Batch, Observations
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.networks import ActorCritic, Network
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.transitions import TransitionTable

NetworkT = TypeVar("NetworkT", bound=Network)
ActorCriticT = TypeVar("ActorCriticT", bound=ActorCritic)


class Loss(NamedTuple):
    total: Tensor
    """[B]: what is minimized."""
    td: Tensor
    """[B]: its temporal-difference part, which gives the priorities and the loss curve."""


class Algorithm(nn.Module, ABC, Generic[NetworkT]):
    """An online network, which is trained, and a target network, its exponential moving average.

    The target network is also the policy that is exported.
    """

    has_early_checkpoints = True
    """Whether the target network is a policy before the last update."""

    def __init__(self, network: NetworkT, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.online = network
        self.target = copy.deepcopy(network).requires_grad_(False).eval()

    @abstractmethod
    def bellman_target(self, batch: Batch) -> Tensor:
        """[B, N]. It is called without gradients, for several batches at once."""

    @abstractmethod
    def loss(self, batch: Batch, bellman_target: Tensor, step: int) -> Loss:
        """The loss of each row. `step` is the number of updates before this one."""

    @abstractmethod
    def state_value(self, observations: Observations) -> Tensor:
        """[B]: the target network's value of its own action, for the divergence check."""

    def weight_decay_share(self, name: str) -> float:
        """How much of the recipe's weight decay the network's parameter of this name gets."""
        return 1.0

    def start(self, table: TransitionTable, group: ProcessGroup) -> None:
        """Look at the first rows before the first update. Most algorithms have no need to."""

    def finish(
        self, resident: TransitionTable, tables: Iterable[TransitionTable], group: ProcessGroup
    ) -> None:
        """Complete the target network after the last update. Most algorithms have nothing to do.

        Args:
            resident: The rows that are in memory.
            tables: All of this rank's rows, read as they are asked for.
            group: The ranks, all of which make this call.
        """


class ActorCriticAlgorithm(Algorithm[ActorCriticT]):
    """What TD3 and SAC share: the critics' loss, and the actor's value."""

    def critic_loss(self, features: Tensor, logged_action: Tensor, bellman_target: Tensor) -> Loss:
        q_values = self.online.q(features, logged_action)
        td = losses.squared_error(q_values, bellman_target)
        if self.recipe.safeguard != "cql":
            return Loss(td, td)
        penalty = losses.sampled_cql_penalty(q_values, self.online.q_of_sampled_actions(features))
        return Loss(td + self.recipe.cql_weight * penalty, td)

    def state_value(self, observations: Observations) -> Tensor:
        return self.target.greedy_value(self.target.encode(observations.state))
