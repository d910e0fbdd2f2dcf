"""`train --online` on CartPole-v1 with default settings: from scratch, and from an offline run.

python -m benchmarks.online [--seeds 0 1 2 3 4] [--only dqn rainbow fine-tune]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import reagent_lite as rl

ENV = "CartPole-v1"
KINDS = ("dqn", "rainbow", "fine-tune")


def trial(kind: str, seed: int, work: Path) -> dict[str, object]:
    settings, init = {"seed": seed, "algorithm": kind}, None
    if kind == "fine-tune":
        settings["algorithm"], init = "auto", work / "offline"
        rl.collect(ENV, 5000, work / "logs.parquet", seed=seed)  # few, to leave something to learn
        rl.train_offline(work / "logs.parquet", init, settings=settings)
    began = time.perf_counter()
    report = rl.train_online(ENV, work / "run", settings=settings, init=init)
    seconds = time.perf_counter() - began
    assert report.training
    [curves] = report.training.curves.values()
    fresh = rl.rollout(work / "run", ENV, 100, seed=1000, greedy=True)
    result = {"kind": kind, "seed": seed, "return": fresh.mean_return, "seconds": round(seconds)}
    returns = {name: curve for name, curve in curves.items() if "return" in name}
    return result | {name: [round(value) for _, value in curve] for name, curve in returns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    for seed in options.seeds:
        for kind in options.only:
            with tempfile.TemporaryDirectory() as work:
                print(json.dumps(trial(kind, seed, Path(work))), flush=True)


if __name__ == "__main__":
    main()
