"""The true value of what `train --offline` exports with default settings.

    python -m benchmarks.learning [--seeds 0 1 2 3 4] [--only cartpole ...]

Each seed has its own logs, and for the random families its own MDP. No environment is used in
training or in the choice of the checkpoint.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import reagent_lite as rl
from reagent_lite.arrays import Floats
from reagent_lite.envs import notification
from reagent_lite.envs.finite import FiniteMdp, cliff_walk, random_mdp

ROWS, GAMMA = 100_000, 0.99


@dataclass
class Problem:
    logs: Any
    truth: Callable[[Path], float]
    """Of a bundle: as served where it is exact, and greedy where it is rolled out."""
    behavior: float | None = None
    """The behavior policy's value, where the logs' own mean return is not used."""
    optimum: float | None = None


def finite(mdp: FiniteMdp, behavior: Floats, seed: int, *, parametric: bool = False) -> Problem:
    return Problem(
        mdp.logs(behavior, rows=ROWS, seed=seed, parametric=parametric),
        lambda bundle: mdp.value(mdp.policy_of(bundle), GAMMA),
        mdp.value(behavior, GAMMA),
        mdp.optimum(GAMMA),
    )


def near_uniform(mdp: FiniteMdp, seed: int) -> Floats:
    weights = mdp.mask * np.random.default_rng(seed).uniform(0.7, 1.3, mdp.mask.shape)
    return weights / weights.sum(axis=1, keepdims=True)


def random_family(seed: int, _: Path, *, parametric: bool) -> Problem:
    mdp = random_mdp(100 + seed, 20 + 5 * seed, 3 + seed % 3, mean_length=15, masked=0.15)
    return finite(mdp, near_uniform(mdp, seed), seed, parametric=parametric)


def cliff(seed: int, _: Path, *, parametric: bool) -> Problem:
    mdp = cliff_walk(8 + seed)
    return finite(mdp, near_uniform(mdp, seed), seed, parametric=parametric)


def narrow_mdp(seed: int, _: Path) -> Problem:
    mdp = random_mdp(200 + seed, 30, 5, mean_length=15)
    return finite(mdp, mdp.best_policy(GAMMA, epsilon=0.05), seed)


def simulated(
    env: str, episodes: int, seed: int, work: Path, *, rows: int = ROWS, policy: Any = "random"
) -> Problem:
    logs = work / "logs.parquet"
    rl.collect(env, rows, logs, policy=policy, seed=seed)
    return Problem(
        logs, lambda bundle: rl.rollout(bundle, env, episodes, seed=1000, greedy=True).mean_return
    )


def notifications(seed: int, work: Path) -> Problem:
    logs = simulated("reagent_lite/Notification-v0", 0, seed, work).logs
    best = notification.optimum()
    return Problem(logs, notification.bundle_value, notification.fixed_value(0.5), best)


def narrow_cartpole(seed: int, work: Path) -> Problem:
    """The behavior policy is learned from random steps, with an epsilon of 0.05."""
    random = simulated("CartPole-v1", 0, 50 + seed, work, rows=30_000).logs
    quick = {"training": {"n_step": 4, "steps": 2000, "candidates": 1}, "policy.epsilon": 0.05}
    rl.train_offline(random, work / "expert", settings=quick)
    problem = simulated("CartPole-v1", 100, seed, work, policy=work / "expert")
    problem.behavior = rl.rollout(work / "expert", "CartPole-v1", 100, seed=1000).mean_return
    return problem


PROBLEMS: dict[str, Callable[[int, Path], Problem]] = {
    "cartpole": partial(simulated, "CartPole-v1", 100),
    "notification": notifications,
    "mdp": partial(random_family, parametric=False),
    "mdp-parametric": partial(random_family, parametric=True),
    "cliff": partial(cliff, parametric=False),
    "cliff-parametric": partial(cliff, parametric=True),
    "narrow-mdp": narrow_mdp,
    "narrow-cartpole": narrow_cartpole,
    "join-order": partial(simulated, "reagent_lite/JoinOrder-v0", 1000, rows=30_000),
    "pendulum": partial(simulated, "Pendulum-v1", 100),
}


def logged_return(logs: Path) -> float:
    return float(
        pd.read_parquet(logs, columns=["mdp_id", "reward"]).groupby("mdp_id").sum().mean().item()
    )


def trial(name: str, seed: int, overrides: list[str], every_checkpoint: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        problem = PROBLEMS[name](seed, work)
        began = time.perf_counter()
        settings = rl.load_settings({"seed": seed}, overrides)
        report = rl.train_offline(problem.logs, work / "run", settings=settings)
        seconds = time.perf_counter() - began
        assert report and report.training
        behavior = logged_return(problem.logs) if problem.behavior is None else problem.behavior
        value = problem.truth(work / "run")
        result = {"problem": name, "seed": seed, "behavior": behavior, "value": value}
        if problem.optimum is not None:
            result["gap_closed"] = (value - behavior) / (problem.optimum - behavior)
        values = {}
        for each in report.training.candidates:
            checkpoint = f"{each.recipe}-{each.step}"
            if each.chosen:
                result["chosen"], values[checkpoint] = checkpoint, value
            elif every_checkpoint:
                rl.export(work / "run", work / "other", checkpoint=checkpoint)
                values[checkpoint] = problem.truth(work / "other")
        if every_checkpoint:
            best = max(values.values())
            result |= {"short_of_best": (best - value) / abs(best), "checkpoints": values}
        return result | {"seconds": seconds, "stopped": len(report.training.notes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--set", action="append", default=[], help="a setting, as for `train`")
    parser.add_argument(
        "--every-checkpoint", action="store_true", help="also value those that were not chosen"
    )
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.only:
            result = trial(name, seed, options.set, options.every_checkpoint)
            rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
            print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
