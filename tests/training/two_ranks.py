"""Run by torchrun. Each rank updates on its half of fixed batches, then the product trains."""

import sys
from pathlib import Path

import torch

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.timeline import open_transitions
from reagent_lite.training.devices import Team, torchrun_team
from reagent_lite.training.feed import Feed
from reagent_lite.training.loop import new_updater
from reagent_lite.training.run import Run


def weights_after_fixed_batches(run, transitions, team):
    with open_transitions(transitions) as opened:
        dataset = Dataset(opened)
    plan, recipe = run.plan, run.plan.recipes[0]
    feed = Feed(dataset, split_episodes(dataset, plan.settings.split).train, plan, Team())
    updater = new_updater(plan, recipe, feed.inputs, team, 1 / team.size, None)
    data = feed.fill(recipe, 0)
    for block in torch.arange(3 * 4 * 64).view(3, 4, 64):
        updater.schedule()
        updater.learn(data, block.chunk(team.size, dim=1)[team.rank])
    return torch.stack([updater.tensors[name] for name in ("trained", "averaged", "momentum")])


if __name__ == "__main__":
    folder, transitions = map(Path, sys.argv[1:])
    with torchrun_team("cpu") as team:
        weights = weights_after_fixed_batches(Run(folder), transitions, team)
        torch.save(weights, folder / f"rank-{team.rank}.pt")
