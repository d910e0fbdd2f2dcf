"""An actor: copies of the environment, and a copy of the policy that plays in them on the CPU."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration, SquashedNormal
from reagent_lite.data.choices import Choices
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.episodes import Episodes
from reagent_lite.envs.actors import ModelActor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.play import play
from reagent_lite.envs.vector import VectorPlayer
from reagent_lite.training.algorithms import make_algorithm
from reagent_lite.training.algorithms.ppo import GaussianPolicy
from reagent_lite.training.batch import Batch
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import Plan, ValueScale, fit_scale
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.run import Tensors
from reagent_lite.training.transitions import TransitionTable, make_table

_MAX_TEST_STEPS = 10_000  # ends a test episode in an environment that has no time limit
_SOFTMAX = Exploration(temperature=1)


@dataclass(frozen=True)
class Rollout:
    """Some steps of each copy of the environment, ready to learn from."""

    table: TransitionTable
    steps: int
    scale: ValueScale
    """The plan's, with a range that covers these rewards."""
    returns: list[float]
    """Of the episodes that ended."""
    td_losses: Tensor | None = None
    """Each row's, by the weights that played it, for its first priority."""


def to_rollout(episodes: Episodes, plan: Plan, inputs: Inputs, discount: Floats) -> Rollout:
    rewards = float(episodes.reward.min()), float(episodes.reward.max())
    scale = plan.scale.widened(fit_scale(episodes, discount, rewards))
    table = make_table(episodes, discount, inputs, plan.recipes[0], scale)
    return Rollout(table, episodes.rows, scale, [])


class RolloutActor:
    """Its episodes carry on from one rollout to the next."""

    def __init__(self, env: str, plan: Plan, encoder: EncoderFactory | None, number: int) -> None:
        """`number` is different for every actor of a run, and sets its random numbers apart."""
        self._env, self._plan, self._settings = env, plan, plan.settings
        with make_env(env) as instance:
            self._adapter = Adapter(instance)
        options, recipe = self._settings.online, plan.recipes[0]
        seed = self._settings.seed + number * options.envs
        self._policy = PolicyNetwork(plan, recipe, encoder)
        self._inputs = self._policy.inputs
        self._algorithm = None
        if options.actors and recipe.prioritized:
            self._algorithm = make_algorithm(self._inputs, recipe, plan.scale, encoder)
        self._model = self._model_actor(None, seed)
        self._player = VectorPlayer(
            env, self._adapter, options.envs, seed, asynchronous=options.asynchronous
        )

    def close(self) -> None:
        self._player.close()

    def rollout(self, weights: Tensors, exploration: Exploration | None, steps: int) -> Rollout:
        """Take `steps` steps in each copy. With no `exploration`, PPO samples its own policy."""
        self._policy.load_weights(weights)
        self._policy.train(self._policy.recipe.noisy)  # noisy layers add noise in training mode
        self._model.action_probabilities = partial(self._probabilities, exploration)
        episodes = to_episodes(self._player.play(self._model, steps), self._inputs.schema)
        discount = episodes.discounts(self._settings.gamma, self._settings.time_unit)
        rollout = to_rollout(episodes, self._plan, self._inputs, discount)
        returns, self._player.finished = self._player.finished, []
        return replace(rollout, returns=returns, td_losses=self._td_losses(rollout.table, weights))

    def test(
        self, weights: Tensors, exploration: Exploration, episodes: int, seed: int
    ) -> list[Floats]:
        """The rewards of each of some fresh episodes, whose starts depend only on the seed."""
        self._policy.load_weights(weights)
        self._policy.eval()
        played = play(
            self._env,
            self._adapter,
            self._model_actor(exploration, seed),
            copies=min(episodes, 64),
            seed=seed,
            episodes=episodes,
            max_steps=_MAX_TEST_STEPS,
        )
        return [np.array([step.reward for step in episode.steps]) for episode in played]

    def _model_actor(self, exploration: Exploration | None, seed: int) -> ModelActor:
        policy = partial(self._probabilities, exploration)
        return ModelActor(self._inputs.schema, policy, self._adapter, seed)

    def _probabilities(
        self, exploration: Exploration | None, states: Floats, choices: Choices | None
    ) -> Floats | SquashedNormal:
        if exploration is not None:
            return self._policy.action_probabilities(states, choices, exploration)
        policy = self._policy.action_probabilities(states, choices, _SOFTMAX)
        if not isinstance(policy, SquashedNormal):
            return policy
        assert isinstance(self._policy.network, GaussianPolicy)
        return replace(policy, std=self._policy.network.log_std.double().exp().numpy())

    @torch.no_grad()
    def _td_losses(self, table: TransitionTable, weights: Tensors) -> Tensor | None:
        algorithm = self._algorithm
        if algorithm is None:
            return None
        for network in (algorithm.online, algorithm.target):
            network.load_state_dict(weights)
        batch = Batch(table, torch.arange(len(table)))
        return algorithm.loss(batch, algorithm.bellman_target(batch), step=0).td
