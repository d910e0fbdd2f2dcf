"""Ape-X on CartPole whose every step waits 20 ms.

python -m benchmarks.actors speed [--actors 1 8]
python -m benchmarks.actors return [--seeds 0]

The speed is of a short run's second half, after the actors have started. The return is of a run
with 8 actors and default settings, in 100 fresh greedy episodes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reagent_lite as rl

ENV = "SlowCartPole-v0"


class SlowCartPole(CartPoleEnv):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def steps_per_second(actors: int, run: Path) -> float:
    online = {"actors": actors, "tests": 2, "test_episodes": 1, "report_steps": 100}
    online["warm_up_steps"] = 200
    rl.train_online(ENV, run, settings={"online": online, "training.steps": 512 * actors})
    events = EventAccumulator(str(run / "tensorboard" / "dqn-4step")).Reload()
    steps, rates = (events.Scalars(f"environment_steps{end}") for end in ("", "_per_second"))
    seconds = [count.value / rate.value for count, rate in zip(steps, rates, strict=True)]
    return (steps[1].value - steps[0].value) / (seconds[1] - seconds[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "return"])
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--no-wait", action="store_true", help="the return on plain CartPole")
    options = parser.parse_args()
    gymnasium.register(ENV, SlowCartPole, max_episode_steps=500)
    for number in options.actors if options.what == "speed" else options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            if options.what == "speed":
                rate = steps_per_second(number, Path(folder))
                print(f"{number} actors: {rate:.1f} steps a second", flush=True)
                continue
            began, env = time.perf_counter(), "CartPole-v1" if options.no_wait else ENV
            rl.train_online(env, folder, settings={"online.actors": 8, "seed": number})
            seconds = time.perf_counter() - began
            value = rl.rollout(folder, "CartPole-v1", 100, seed=1000, greedy=True).mean_return
            print(f"seed {number}: a return of {value:.0f}, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
