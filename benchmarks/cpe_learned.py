"""Verdicts on the policies that `train` learns with default settings, by its own report.

python -m benchmarks.cpe_learned runs/learned [--group NAME] [--seeds 0 1]

The runs and their verdicts are kept in that folder. Delete its verdicts.jsonl to judge the runs
again: each is then resumed, which chooses a checkpoint and evaluates it, and does not train.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

import reagent_lite as rl
from benchmarks import cpe_held_out, cpe_worlds
from benchmarks.cpe_accuracy import Result
from benchmarks.cpe_verdicts import run_trials, show_verdicts
from benchmarks.cpe_worlds import Policy, World, logs_of, true_value
from reagent_lite.arrays import Floats

ROWS = 100_000

GROUPS: dict[str, dict[str, Callable[[Generator], World]]] = {
    "held-out": cpe_held_out.MARKOV,
    "tuned": {
        "regulator": cpe_worlds.regulator,
        "regulator, truncated": partial(cpe_worlds.regulator, truncates=True),
        "recommender": cpe_worlds.recommender,
        "inventory": cpe_worlds.inventory,
        "table, clicks and endings": partial(cpe_worlds.table, clicks=True, ending=0.04),
    },
    "narrow": {
        f"{name}, actions from 2%": partial(make, floor=0.02)
        for name, make in cpe_held_out.MARKOV.items()
    },
}
FAMILIES = {name: make for group in GROUPS.values() for name, make in group.items()}


def served(world: World, run: Path) -> Policy:
    """The run's policy as it is served, exploration included."""
    policy = rl.Policy.load(run)
    features = [f"x{column}" for column in range(world.visible)]
    actions = [str(action) for action in range(world.actions)]

    def probabilities(state: Floats) -> Floats:
        frame = pd.DataFrame(state[:, : world.visible], columns=features)
        return policy.probabilities(frame)[actions].to_numpy()

    return probabilities


def trial(folder: Path, family: str, seed: int) -> Result:
    world = FAMILIES[family](np.random.default_rng([seed, 7]))
    transitions, run = (folder / f"{family}-{seed}" / name for name in ("transitions", "run"))
    if not transitions.exists():
        logs = logs_of(world, world.behavior, ROWS, seed).drop_columns("target")
        rl.build_timeline(logs, transitions)
    report = rl.train_offline(transitions, run, settings={"gamma": world.gamma}, resume=True)
    assert report is not None
    truth = true_value(world, served(world, run))
    return Result(report, truth, truth - true_value(world, world.behavior))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    options = parser.parse_args()
    trials = [
        (group, family, seed)
        for seed in options.seeds
        for group in options.group
        for family in GROUPS[group]
    ]
    file = options.folder / "verdicts.jsonl"
    show_verdicts(run_trials(file, trials, partial(trial, options.folder)))


if __name__ == "__main__":
    main()
