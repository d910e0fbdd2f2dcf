"""Ape-X on CartPole whose every step waits 20 ms.

python -m benchmarks.actors speed [--actors 1 8]
python -m benchmarks.actors return [--seeds 0]

The speed is by the environment's own clock, from 40% to 80% of the way through a short run.
The return is of a run with 8 actors and default settings, in 100 fresh greedy episodes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

import reagent_lite as rl

ENV = "SlowCartPole-v0"


class SlowCartPole(CartPoleEnv):
    def __init__(self, clock: Path):
        super().__init__()
        self.clock = clock

    def step(self, action):
        time.sleep(0.02)
        with self.clock.open("a") as file:
            file.write(f"{time.time()}\n")
        return super().step(action)


def steps_per_second(actors: int, clock: Path) -> float:
    online = {"actors": actors, "tests": 1, "test_episodes": 1, "report_steps": 100}
    online["warm_up_steps"] = 200
    rl.train_online(ENV, settings={"online": online, "training.steps": 512 * actors})
    times = np.sort(np.loadtxt(clock))
    middle = times[2 * len(times) // 5 : 4 * len(times) // 5]
    return (len(middle) - 1) / (middle[-1] - middle[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "return"])
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    for number in options.actors if options.what == "speed" else options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            clock, run = Path(folder, "clock"), Path(folder, "run")
            gymnasium.registry.pop(ENV, None)
            gymnasium.register(ENV, SlowCartPole, max_episode_steps=500, kwargs={"clock": clock})
            if options.what == "speed":
                rate = steps_per_second(number, clock)
                print(f"{number} actors: {rate:.1f} steps a second", flush=True)
                continue
            began = time.perf_counter()
            rl.train_online(ENV, run, settings={"online.actors": 8, "seed": number})
            seconds = time.perf_counter() - began
            value = rl.rollout(run, "CartPole-v1", 100, seed=1000, greedy=True).mean_return
            print(f"seed {number}: a return of {value:.0f}, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
