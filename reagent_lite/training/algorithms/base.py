"""What the trainer needs of an algorithm."""

import copy
from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from reagent_lite.training.batch import Batch, Observations
from reagent_lite.training.networks import Network
from reagent_lite.training.recipes import Recipe

NetworkT = TypeVar("NetworkT", bound=Network)


class Loss(NamedTuple):
    total: Tensor
    """[B]: what is minimized."""
    td: Tensor
    """[B]: its temporal-difference part, which gives the priorities and the loss curve."""


class Algorithm(nn.Module, ABC, Generic[NetworkT]):
    """An online network, which is trained, and a target network, its exponential moving average.

    The target network is also the policy that is exported.
    """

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
