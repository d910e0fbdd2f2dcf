"""Small problems with known optima, and training on them without evaluation."""

import numpy as np
import pyarrow as pa
import torch

from reagent_lite.arrays import offsets_of
from reagent_lite.data.choices import Choices
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import encode_features
from reagent_lite.data.split import split_episodes
from reagent_lite.envs.finite import FiniteMdp, random_mdp
from reagent_lite.settings import load_settings
from reagent_lite.timeline import Transitions, build_timeline
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.run import Run

GAMMA = 0.9
MDP = random_mdp(3, states=6, actions=4, mean_length=4, masked=0.25, reward_noise=0.1)
BEHAVIOR = MDP.best_policy(GAMMA, epsilon=0.7)  # so that cloning its favorite is optimal too
QUICK = {
    "gamma": GAMMA,
    "network.hidden": [32, 32],
    "training.steps": 240,
    "training.batch_size": 128,
    "training.learning_rate": 0.01,
    "training.block": 4,
    "training.candidates": 2,
    "training.checkpoint_every": 80,
}


def gap_closed(bundle, mdp=MDP, behavior=BEHAVIOR, gamma=GAMMA):
    logged = mdp.value(behavior, gamma)
    return (mdp.value(mdp.policy_of(bundle), gamma) - logged) / (mdp.optimum(gamma) - logged)


def best_dose(need):
    return 15 + 3 * need


def dose_logs(rows=4000):
    """Two-step episodes with a continuous action in [10, 20], best at `best_dose`."""
    rng = np.random.default_rng(0)
    need, dose = rng.uniform(-1, 1, rows), rng.uniform(10, 20, rows)
    return pa.table(
        {
            "mdp_id": (np.arange(rows) // 2).astype(str),
            "sequence_number": np.arange(rows) % 2,
            "state_features": [{"need": x, "step": i % 2} for i, x in enumerate(need)],
            "action": [{"dose": x} for x in dose],
            "action_probability": np.full(rows, 0.1),
            "reward": -np.abs(dose - best_dose(need)),
        }
    )


LEDGE_GAMMA = 0.8
LEDGE = FiniteMdp(
    transitions=np.eye(3)[[[0, 1, 0], [0, 2, 0], [0, 0, 0]]],
    rewards=np.array([[8.0, 0, -10], [5, 0, -10], [1, 10, -10]]),
    endings=np.array([[1.0, 0, 1], [1, 0, 1], [1, 1, 1]]),
    mask=np.array([[True, True, True], [True, True, False], [True, True, True]]),
    start=np.full(3, 1 / 3),
)
"""Three states in a row, with a prize at the end. The actions: 0 cash out, 1 go on, 2 fall.

The best actions are 0, 1, 1. Without bootstrapping, or by the behavior policy's values, they are
0, 0, 1; without discounting 1, 1, 1; and by cloning 0, 0, 0.
"""
LEDGE_BEHAVIOR = np.array([[0.45, 0.3, 0.25], [0.6, 0.4, 0], [0.45, 0.3, 0.25]])


def ledge_q_values(run):
    """[states, actions]: what the run's last checkpoint has learned; -inf where masked."""
    policy = run.policy(last_checkpoint(run))
    if policy.recipe.algorithm == "factored":  # the Q-values, and not their lower bounds
        policy.network.caution.zero_()
    schema = policy.inputs.schema
    _, actions = np.nonzero(LEDGE.mask)
    encoded = encode_features(pa.array([{"state": s} for s in range(3)]), schema.state_features)
    if schema.action_features:
        actions = encode_features(pa.array([{"id": a} for a in actions]), schema.action_features)
    q_values = np.full(LEDGE.mask.shape, -np.inf)
    choices = Choices(offsets_of(LEDGE.mask.sum(1)), actions)
    q_values[LEDGE.mask] = policy.outputs(encoded, choices)[0]
    return q_values


INVESTMENT_GAMMA = 0.5


def investment_logs(episodes=1500):
    """Invest x in [0, 1] at a cost of 4x^2, then choose y and get 8x - 12(y - 0.5)^2.

    So Q(x) = 4x - 4x^2, which is 1 at the best x, 0.5. Without bootstrapping the best x is 0, and
    without discounting 1. The behavior policy is uniform, and by its values Q is 0.5 lower.
    """
    x, y = np.random.default_rng(0).random((2, episodes))
    step = np.tile([0, 1], episodes)
    capital = np.column_stack([np.zeros(episodes), x]).ravel()
    return pa.table(
        {
            "mdp_id": np.arange(episodes).repeat(2).astype(str),
            "sequence_number": step,
            "state_features": pa.StructArray.from_arrays([capital, step], ["capital", "step"]),
            "action": pa.StructArray.from_arrays([np.column_stack([x, y]).ravel()], ["amount"]),
            "action_probability": np.full(2 * episodes, 1.001),  # 1 would be a placeholder
            "reward": np.column_stack([-4 * x**2, 8 * x - 12 * (y - 0.5) ** 2]).ravel(),
            "terminal": step == 1,
        }
    )


@torch.no_grad()
def first_investment(run):
    """The amount that the run's last checkpoint invests, and its value of that."""
    policy = run.policy(last_checkpoint(run))
    features = policy.network.encode(policy.inputs.normalize_states(np.zeros((1, 2))))
    amount = (policy.network.mean(features).tanh().item() + 1) / 2
    return amount, policy.network.greedy_value(
        features
    ).item() * run.plan.scale.spread + run.plan.scale.offset


def prepare(logs, folder, settings=None):
    settings = load_settings(settings)
    dataset = Dataset(Transitions(folder, build_timeline(logs, folder, settings=settings)))
    return SplitDataset(dataset, split_episodes(dataset, settings.split))


def create_run(folder, data, settings, group, encoder=None):
    return Run.create(
        folder, plan_offline(data, load_settings(settings), group, None, encoder), encoder
    )


def trained(folder, data, settings, group=None, encoder=None):
    group = group or ProcessGroup()
    run = create_run(folder, data, QUICK | settings, group, encoder)
    train_main_rank(run, data, group)
    return run


def interrupt(checkpoint):
    raise KeyboardInterrupt


def last_checkpoint(run):
    return run.load_progress()[0].checkpoints[-1]


def last_weights(run):
    weights = run.load_weights(last_checkpoint(run))
    return np.concatenate([weights[name].numpy().ravel() for name in sorted(weights)])
