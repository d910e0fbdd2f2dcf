"""Stable-Baselines3's half of `ppo.py`, which runs it with the Python of that environment.

Arguments: the environment, the seed, and the settings as JSON. Prints one JSON object.
"""

import json
import math
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main(env: str, seed: str, settings_json: str) -> None:
    torch.set_num_threads(1)
    settings = json.loads(settings_json)
    rate, steps = settings.pop("learning_rate"), settings.pop("steps")
    envs = make_vec_env(env, settings.pop("envs"), seed=int(seed))
    hidden = settings.pop("hidden")
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=lambda remaining: rate * (1 - math.cos(math.pi * remaining)) / 2,
        policy_kwargs={"net_arch": {"pi": hidden, "vf": hidden}, "activation_fn": torch.nn.ReLU},
        seed=int(seed),
        device="cpu",
        **settings,
    )
    began = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - began
    fresh = make_vec_env(env, 50, seed=1000)
    score, _ = evaluate_policy(model, fresh, n_eval_episodes=100, deterministic=False)
    print(json.dumps({"return": score, "steps_per_second": model.num_timesteps / seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
