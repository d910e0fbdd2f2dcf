"""PPO's starting weights from a run of another algorithm, by policy distillation.

Q-values would not serve as logits: their differences are so small that, scaled up to a policy as
decided as the earlier one, a single gradient step would undo it.
"""

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Floats, owners_of
from reagent_lite.bundle.exploration import Exploration, SquashedNormal
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.algorithms.ppo import PPO, CategoricalPolicy, with_advantages
from reagent_lite.training.batch import Batch
from reagent_lite.training.layers import Inputs
from reagent_lite.training.offline import seed_torch
from reagent_lite.training.plan import Plan
from reagent_lite.training.run import Run, Tensors
from reagent_lite.training.transitions import make_table

_ROUNDS, _UPDATES_PER_ROUND, _BATCH_SIZE, _LEARNING_RATE = 15, 100, 256, 3e-3
_EPSILON, _NOISE = 0.1, 0.3  # PPO learns only of actions that its policy still tries


def distill(earlier: Run, plan: Plan, warm_up: Episodes) -> Tensors:
    """Fit the policy to the earlier one's in these states, and the value to their returns."""
    settings, recipe, inputs = plan.settings, plan.recipes[0], Inputs(plan.normalization)
    discount = warm_up.discounts(settings.gamma, settings.time_unit)
    table = make_table(warm_up, discount, inputs, recipe, plan.scale)
    teacher = earlier.policy(earlier.checkpoint())
    start = settings.online.epsilon_start
    exploration = Exploration(epsilon=_EPSILON if start is None else start)
    taught = teacher.action_probabilities(warm_up.observations(), warm_up.choices, exploration)
    labels = _as_labels(taught, warm_up, inputs)[table.start]
    with torch.random.fork_rng([]):
        seed_torch(settings.seed)
        algorithm = PPO(inputs, recipe, plan.scale, earlier.encoder)
        network = algorithm.online
        if network.encoder is not None and teacher.network.encoder is not None:
            network.encoder.load_state_dict(teacher.network.encoder.state_dict())
        optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ROUNDS)
        for _ in range(_ROUNDS):
            algorithm.target.load_state_dict(network.state_dict())
            with torch.no_grad():
                chunks = torch.arange(len(table)).split(_BATCH_SIZE)
                one_step = torch.cat([algorithm.bellman_target(Batch(table, c)) for c in chunks])
            returns = with_advantages(one_step, table, settings.ppo.gae_lambda)[:, 0]
            for rows in torch.randint(len(table), (_UPDATES_PER_ROUND, _BATCH_SIZE)):
                observations = Batch(table, rows).observations
                features = network.encode(observations.state)
                if isinstance(network, CategoricalPolicy):
                    logs = network.log_probabilities(features, observations)
                    loss = -(labels[rows, : logs.shape[1]] * logs).sum(1)
                else:
                    loss = (network.mean(features) - labels[rows]).square().sum(1)
                loss = loss + (network.value(features)[:, 0] - returns[rows]).square()
                optimizer.zero_grad()
                loss.mean().backward()
                optimizer.step()
            schedule.step()
    weights = network.state_dict()
    if "log_std" in weights:
        weights["log_std"].fill_(np.log(start or _NOISE))
    return weights


def _as_labels(taught: Floats | SquashedNormal, episodes: Episodes, inputs: Inputs) -> Tensor:
    """[S, K], the probabilities by action index; or [S, A], the means before squashing."""
    if isinstance(taught, SquashedNormal):
        return torch.from_numpy(taught.mean).float()
    choices = episodes.choices
    assert choices is not None
    owner = owners_of(choices.offsets)
    if inputs.candidate is None:
        index, width = choices.candidates, inputs.action_width
    else:
        index = np.arange(len(owner)) - choices.offsets[owner]
        width = int(index.max()) + 1
    labels = np.zeros((len(episodes.states), width), dtype=np.float32)
    labels[owner, index] = taught
    return torch.from_numpy(labels)
