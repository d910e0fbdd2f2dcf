"""What the loop needs of an algorithm."""

import copy
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor, nn

from reagent_lite.training.experience import Experience
from reagent_lite.training.recipes import Recipe

Net = TypeVar("Net", bound=nn.Module)


class Learner(nn.Module, ABC, Generic[Net]):
    """The network that is trained, and the running average of its weights.

    The average is both the target network and the policy that is exported.
    """

    def __init__(self, network: Net, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.trained = network
        self.averaged = copy.deepcopy(network).requires_grad_(False).eval()

    @abstractmethod
    def targets(self, data: Experience, rows: Tensor) -> Tensor:
        """The Bellman target of each row. Called without gradients, once for a block of batches."""

    @abstractmethod
    def loss(
        self, data: Experience, rows: Tensor, targets: Tensor, turn: int
    ) -> tuple[Tensor, Tensor]:
        """[B] each: the whole loss, and its Bellman part. `turn` counts the updates."""

    @abstractmethod
    def values(self, data: Experience, rows: Tensor) -> Tensor:
        """[B]: the averaged network's value of its own choice in each row's state."""
