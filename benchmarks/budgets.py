"""Whether a policy that is trained with `constraints` keeps them, and what it returns.

    python -m benchmarks.budgets [--seeds 0 1 2 3 4] [--only coupons ...] [--work FOLDER]

Training does not depend on the limits, so each seed is trained once, and the multipliers are then
searched for each set of limits as `train` does it. All other settings are the defaults.
"""

import argparse
import functools
import json
import tempfile
import time
from pathlib import Path

import pyarrow as pa

import reagent_lite as rl
from benchmarks.budgets_problems import Coupons, Funnel, Random, Reminders, Subscription
from reagent_lite.budgets.fitting import Budget
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import encode_features
from reagent_lite.data.split import split_episodes
from reagent_lite.pipeline.budgeting import read_for_search
from reagent_lite.pipeline.choosing import choose_checkpoint
from reagent_lite.timeline import open_transitions
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.run import Run, is_run

PROBLEMS = {
    "coupons": Coupons(),
    "reminders": Reminders(),
    "funnel": Funnel(),
    "subscription": Subscription(),
    "random": Random(),
}


def trained(data, settings, folder):
    """A run with its chosen checkpoint. One that is already in the folder is kept."""
    if is_run(folder) and Run(folder).load_progress()[0].chosen:
        return Run(folder)
    run = Run.create(folder, plan_offline(data, settings, ProcessGroup()))
    train_main_rank(run, data, ProcessGroup())
    choose_checkpoint(run, data)
    return run


def as_function(network, exploration, actions):
    schema = network.inputs.schema
    order = [schema.actions.index(name) for name in actions]

    def policy(features):
        table = pa.StructArray.from_arrays(features.values(), list(features))
        states = encode_features(table, schema.state_features)
        choices = schema.action_space.all_actions(len(states))
        served = network.action_probabilities(states, choices, exploration)
        return served.reshape(len(states), -1)[:, order]

    return policy


@functools.cache
def best_return(name, index):
    return PROBLEMS[name].best(PROBLEMS[name].limits[index])


def trials(name, seed, work):
    problem, settings = PROBLEMS[name], rl.load_settings({"seed": seed})
    with open_transitions(problem.logs(seed), settings) as transitions:
        dataset = Dataset(transitions)
        data = SplitDataset(dataset, split_episodes(dataset, settings.split))
        run = trained(data, settings, work / f"{name}-{seed}")
        episodes, validation = read_for_search(run.plan, data)
    for index, limits in enumerate(problem.limits):
        plan = run.plan.model_copy(update={"stated": run.plan.stated | {"constraints": limits}})
        network, began = run.policy(run.checkpoint()), time.process_time()
        budget = Budget(network, plan, episodes, validation)
        seconds, network.pricing = time.process_time() - began, budget.pricing
        exploration = budget.exploration if budget.pricing else plan.exploration
        value, means = problem.truth(as_function(network, exploration, problem.actions))
        yield {
            "limits": limits,
            "share_of_limit": [round(means[each] / limit, 3) for each, limit in limits.items()],
            "share_of_best_return": round(value / best_return(name, index), 3),
            "return": round(value, 3),
            "binds": budget.pricing is not None,
            "recipe": run.checkpoint().recipe,
            "cpu_seconds_of_search": round(seconds, 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--work", type=Path, help="keep the trained runs here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            for name in options.only:
                for result in trials(name, seed, options.work or Path(scratch)):
                    print(json.dumps({"problem": name, "seed": seed} | result), flush=True)


if __name__ == "__main__":
    main()
