"""The algorithms, one to a file. Each gives a Bellman target and a loss for a `Batch`."""

from collections.abc import Callable
from typing import Any

from reagent_lite.training.algorithms.base import Algorithm
from reagent_lite.training.algorithms.dqn import DQN
from reagent_lite.training.algorithms.factored import Factored
from reagent_lite.training.algorithms.iql import IQL
from reagent_lite.training.algorithms.ppo import PPO
from reagent_lite.training.algorithms.sac import SAC
from reagent_lite.training.algorithms.td3 import TD3
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

__all__ = ["Algorithm", "make_algorithm"]

_CLASSES: dict[str, Callable[..., Algorithm[Any]]] = {
    "dqn": DQN,
    "parametric_dqn": DQN,
    "rainbow": DQN,
    "td3": TD3,
    "ddpg": TD3,
    "sac": SAC,
    "iql": IQL,
    "factored": Factored,
    "ppo": PPO,
}


def make_algorithm(
    inputs: Inputs, recipe: Recipe, scale: ValueScale, encoder: EncoderFactory | None = None
) -> Algorithm[Any]:
    return _CLASSES[recipe.algorithm](inputs, recipe, scale, encoder)
