"""`train --online` with default settings: each algorithm from scratch, and from an offline run.

python -m benchmarks.online [--seeds 0 1 2 3 4] [--only dqn ppo ...] [--envs CartPole-v1 ...]
"""

import argparse
import json
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reagent_lite as rl
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.training.online.learner import _Learner
from reagent_lite.training.recorder import Recorder

ENVS = ["CartPole-v1", "reagent_lite/JoinOrder-v0"]
KINDS = {
    "dqn": {},
    "rainbow": {"algorithm": "rainbow"},
    "iqn": {"network.head": "iqn"},
    "ppo": {"algorithm": "ppo"},
    "fine-tune": {},
    "fine-tune-ppo": {"algorithm": "ppo"},
}


def last_event(run: Path, name: str) -> float:
    [folder] = (run / "tensorboard").iterdir()
    return EventAccumulator(str(folder)).Reload().Scalars(name)[-1].value


@contextmanager
def timed(owner: type, method: str) -> Iterator[list[float]]:
    """Yields the CPU seconds that each call of the method takes."""
    seconds, original = [], getattr(owner, method)

    def timing(*arguments, **options):
        began = time.process_time()
        original(*arguments, **options)
        seconds.append(time.process_time() - began)

    with patch.object(owner, method, timing):
        yield seconds


def inference_microseconds(run: Path, env: str) -> float:
    """Of `Policy.act`, in the first states of 200 episodes."""
    policy = rl.Policy(run)
    with make_env(env) as instance:
        adapter = Adapter(instance)
        starts = [adapter.observe(*instance.reset(seed=seed)) for seed in range(200)]

    def decide() -> None:
        for each in starts:
            policy.act(each.state_features, possible_actions=each.possible_actions)

    return (
        1e6 * min(timeit.repeat(decide, timer=time.process_time, number=1, repeat=5)) / len(starts)
    )


def trial(env: str, kind: str, seed: int, work: Path) -> dict[str, object]:
    init, run = None, work / "run"
    if kind.startswith("fine-tune"):
        init = work / "offline"
        logs = rl.collect(env, 5000, seed=seed)  # few, to leave something to learn
        rl.train_offline(logs, init, settings={"seed": seed})
    with (
        timed(_Learner, "train") as training,
        timed(_Learner, "_test_policy") as checkpoints,
        timed(Recorder, "save_checkpoint") as writes,
    ):
        report = rl.train_online(env, run, settings={"seed": seed} | KINDS[kind], init=init)
    [curves] = report.training.curves.values()
    tests = curves.get("greedy_return") or curves["served_return"]
    episodes = 100 if env == "CartPole-v1" else 1000
    return {
        "return": rl.rollout(run, env, episodes, seed=1000, greedy=True).mean_return,
        "steps": last_event(run, "environment_steps"),
        "training seconds": sum(training) - sum(checkpoints),
        "seconds to test and save a checkpoint": sum(checkpoints) / len(checkpoints),
        "milliseconds to save one": 1000 * sum(writes) / len(writes),
        "microseconds a decision": inference_microseconds(run, env),
        "tests": [value for _, value in tests],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--envs", nargs="+", default=ENVS)
    options = parser.parse_args()
    for seed in options.seeds:
        for env in options.envs:
            for kind in options.only:
                with tempfile.TemporaryDirectory() as work:
                    result = trial(env, kind, seed, Path(work))
                text = json.dumps({"env": env, "kind": kind, "seed": seed} | result)
                rounded = json.loads(text, parse_float=lambda text: round(float(text), 3))
                print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
