"""Run by torchrun. Each rank updates on its half of fixed batches."""

import sys
from pathlib import Path

import torch

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.timeline import open_transitions
from reagent_lite.training.distributed import ProcessGroup, torchrun_group
from reagent_lite.training.loader import Loader, SplitDataset
from reagent_lite.training.offline import make_trainer
from reagent_lite.training.run import Run


def weights_after_fixed_batches(run, transitions, group):
    with open_transitions(transitions) as opened:
        dataset = Dataset(opened)
    plan, recipe = run.plan, run.plan.recipes[0]
    data = SplitDataset(dataset, split_episodes(dataset, plan.settings.split))
    trainer = make_trainer(plan, recipe, group, data_share=1 / group.size)
    table = Loader(data, plan, ProcessGroup()).load(recipe, 0)
    for block in torch.arange(3 * 4 * 64).view(3, 4, 64):
        trainer.apply_schedule()
        rows = block.chunk(group.size, dim=1)[group.rank]
        trainer.update(table, rows, torch.ones(rows.shape))
    return torch.stack([trainer.state_dict()[name] for name in ("trained", "averaged", "momentum")])


if __name__ == "__main__":
    folder, transitions = map(Path, sys.argv[1:])
    with torchrun_group("cpu") as group:
        weights = weights_after_fixed_batches(Run(folder), transitions, group)
        torch.save(weights, folder / f"rank-{group.rank}.pt")
