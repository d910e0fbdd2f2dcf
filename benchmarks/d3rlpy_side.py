"""d3rlpy's half of `training_speed.py`, which runs it with the Python of d3rlpy's environment.

Arguments: arrays.npz, the algorithm, the layer width, the updates. Prints one JSON object.
"""

import json
import sys
import time

import d3rlpy
import gymnasium
import numpy as np
from d3rlpy.algos import DiscreteCQLConfig, DoubleDQNConfig, DQNConfig

CONFIGS = {"double_dqn": DoubleDQNConfig, "dqn": DQNConfig, "cql": DiscreteCQLConfig}


def main(arrays: str, algorithm: str, width: str, steps: str) -> None:
    d3rlpy.seed(0)
    dataset = d3rlpy.dataset.MDPDataset(**np.load(arrays))
    learner = CONFIGS[algorithm](
        batch_size=256,
        learning_rate=1e-3,
        target_update_interval=200,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([int(width)] * 2),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
    ).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    learner.fit(dataset, n_steps=20, n_steps_per_epoch=20, **quiet)  # set-up is not timed
    began = time.perf_counter()
    learner.fit(dataset, n_steps=int(steps), n_steps_per_epoch=int(steps), **quiet)
    seconds = time.perf_counter() - began
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    score = d3rlpy.metrics.EnvironmentEvaluator(env, n_trials=20)(learner, dataset)
    print(json.dumps({"seconds": seconds, "return": score}))


if __name__ == "__main__":
    main(*sys.argv[1:])
