"""Improving on a hand-written rule with 5% or 10% exploration, with default settings.

    python -m benchmarks.learning_narrow [--seeds 0 1 2 3 4] [--only subscription ...] [--best]

Values come from the simulator, and all policies but the behavior policy explore 2% of the time.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

import reagent_lite as rl
from benchmarks.learning_baselines import best_with_simulator, boosted_trees
from benchmarks.learning_narrow_problems import Lending, Offers, OneStep, Pacing, Wandering
from reagent_lite.envs import subscription

SERVED_EPSILON = 0.02
PROBLEMS = {  # each with its units, and the steps in its window
    "subscription": (subscription.Subscribers(), 15_000, 26),
    "reward": (Wandering("reward"), 7000, 20),
    "next-value": (Wandering("next value"), 7000, 20),
    "optimal-rule": (Wandering("none"), 7000, 20),
    "pacing": (Pacing(), 5000, 30),
    "clicks": (OneStep("clicks"), 40_000, 1),
    "spend": (OneStep("spend"), 40_000, 1),
    # No default was chosen with these two in view.
    "lending": (Lending(), 8000, 24),
    "offers": (Offers(), 60_000, 1),
}


def true_value(population, policy):
    return population.value(policy, 20_000 if population.horizon == 1 else 500)


def bundle_policy(population, bundle):
    policy, actions = rl.Policy(bundle), list(population.actions)
    return lambda features: policy.probabilities(pd.DataFrame(features))[actions].to_numpy()


def trial(name, epsilon, seed, options, work):
    population, units, window = PROBLEMS[name]
    behavior = population.exploring(population.rule, epsilon)
    logs = data = population.logs(behavior, units, window, seed)
    settings = {"seed": seed}
    if name == "subscription":  # the same logs, but the payments come late
        data, feedback = subscription.export(units, window, epsilon, seed)
        pq.write_table(feedback, work / "feedback.parquet")
        settings["feedback.path"] = str(work / "feedback.parquet")
        settings["feedback.window"] = subscription.FEEDBACK_WINDOW
    began = time.process_time()
    report = rl.train_offline(data, work / "run", settings=rl.load_settings(settings, options.set))
    result = {
        "rows": len(logs),
        "cpu_seconds": round(time.process_time() - began),
        "chosen": next(each.recipe for each in report.training.candidates if each.chosen),
        "verdict": report.verdict,
        "behavior": true_value(population, behavior),
        "learned": true_value(population, bundle_policy(population, work / "run")),
    }
    if not options.no_trees:
        for kind, choose in boosted_trees(population, logs).items():
            policy = population.exploring(choose, SERVED_EPSILON)
            result[f"trees, {kind}"] = true_value(population, policy)
    return result


def show(result):
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=range(5))
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.05, 0.1])
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--set", action="append", default=[], help="a setting, as for `train`")
    parser.add_argument("--no-trees", action="store_true", help="leave out the boosted trees")
    parser.add_argument("--best", action="store_true", help="search the simulator for a policy")
    options = parser.parse_args()
    for name in options.only if options.best else []:
        population = PROBLEMS[name][0]
        best = population.exploring(best_with_simulator(population), SERVED_EPSILON)
        show({"problem": name, "best": true_value(population, best)})
    for seed in options.seeds:
        for name in options.only:
            for epsilon in options.epsilons:
                with tempfile.TemporaryDirectory() as work:
                    result = trial(name, epsilon, seed, options, Path(work))
                show({"problem": name, "epsilon": epsilon, "seed": seed} | result)


if __name__ == "__main__":
    main()
