"""Small problems with known optima, and training on them without evaluation."""

import numpy as np
import pyarrow as pa

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.envs.finite import random_mdp
from reagent_lite.pipeline.planning import Data, create_run
from reagent_lite.pipeline.train import lead
from reagent_lite.settings import load_settings
from reagent_lite.timeline import Transitions, build_timeline
from reagent_lite.training.devices import Team

GAMMA = 0.9
MDP = random_mdp(3, states=6, actions=4, mean_length=4, masked=0.25, reward_noise=0.1)
LOGGER = MDP.best_policy(GAMMA, epsilon=0.7)  # so that cloning its favourite is optimal too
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


def gap_closed(bundle, mdp=MDP, logger=LOGGER, gamma=GAMMA):
    logged = mdp.value(logger, gamma)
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


def prepare(logs, folder, settings=None):
    settings = load_settings(settings)
    dataset = Dataset(Transitions(folder, build_timeline(logs, folder, settings=settings)))
    return Data(dataset, split_episodes(dataset, settings.split))


def trained(folder, data, settings, team=None):
    team = team or Team()
    run = create_run(folder, data, load_settings(QUICK | settings), team)
    lead(run, data, team)
    return run


def last_checkpoint(run):
    return run.load_progress()[0].checkpoints[-1]


def last_weights(run):
    weights = run.load_weights(last_checkpoint(run))
    return np.concatenate([weights[name].numpy().ravel() for name in sorted(weights)])
