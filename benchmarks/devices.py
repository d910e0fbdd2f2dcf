"""Training on several devices, and on a GPU, on 100,000 random steps.

python -m benchmarks.devices ranks    # two CPU ranks against one, each with one thread
python -m benchmarks.devices gpu      # updates a second on a GPU, beside the CPU
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

import reagent_lite as rl
from benchmarks.cpe_accuracy import show
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.timeline import open_transitions
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.launcher import local_group
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.run import Run

LARGE = {"network.hidden": [512, 512], "training.n_step": 4}


def train(transitions: Path, settings: dict, devices: int, kind: str) -> tuple[Run, float]:
    """The run, and its seconds from the ranks' joining to their last update."""
    with open_transitions(transitions) as opened:
        dataset = Dataset(opened)
        data = SplitDataset(dataset, split_episodes(dataset, rl.Settings().split))
        planned = ProcessGroup(0, devices, torch.device(kind, 0 if kind == "cuda" else None))
        draft = plan_offline(data, rl.load_settings(settings), planned)
        run = Run.create(transitions.with_name("run"), draft)
        with local_group(devices, kind, transitions) as group:
            began = time.perf_counter()
            train_main_rank(run, data, group)
            return run, time.perf_counter() - began


def greedy_return(run: Run) -> float:
    """Of the checkpoint that is preferred."""
    bundle = run.folder.with_name("bundle")
    rl.export(run.folder, bundle, checkpoint=run.checkpoints_by_preference()[0].name)
    return rl.rollout(bundle, "CartPole-v1", 20, seed=1000, greedy=True).mean_return


def ranks(folder: Path) -> None:
    rl.build_timeline(rl.collect("CartPole-v1", 100_000), folder / "logs")
    cases = [
        ("default", {}, 1),
        ("default", {}, 2),
        (
            "default, sharing batches of 256",
            {"training.parallel": "data", "training.batch_size": 256},
            2,
        ),
        ("2x512, one recipe", LARGE, 1),
        ("2x512, one recipe", LARGE, 2),
    ]

    def row(name: str, settings: dict, devices: int) -> list[object]:
        torch.set_num_threads(devices)
        run, seconds = train(folder / "logs", settings, devices, "cpu")
        recipe = run.plan.recipes[0]
        cells = [run.plan.parallel, recipe.batch_size, recipe.steps, f"{seconds:.1f}"]
        return [name, devices, *cells, f"{greedy_return(run):.0f}"]

    heading = ["settings", "ranks", "parallel", "batch", "updates", "seconds", "return"]
    show(heading, (row(*case) for case in cases))


def gpu(folder: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here, so there is nothing to check.")
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    problems = {"discrete": "CartPole-v1", "parametric": "reagent_lite/JoinOrder-v0"}
    for name, env in problems.items():
        rl.build_timeline(rl.collect(env, 20_000), folder / name)

    def rate(name: str, width: int, kind: str, graphs: bool) -> str:
        steps = 8000 if graphs else 1600
        training = {"steps": steps, "n_step": 4, "block": 16, "cuda_graphs": graphs}
        settings = {"training": training, "network.hidden": [width, width], "algorithm": "dqn"}
        return f"{steps / train(folder / name, settings, 1, kind)[1]:.0f}"

    rate("discrete", 64, "cuda", graphs=False)  # CUDA's libraries load on first use
    ways = [("cpu", False), ("cuda", False), ("cuda", True)]
    rows = (
        [name, f"2x{width}", *(rate(name, width, *way) for way in ways)]
        for name in problems
        for width in (64, 256)
    )
    show(["actions", "network", "CPU", "GPU", "GPU, CUDA graphs"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ranks", "gpu"])
    with tempfile.TemporaryDirectory() as folder:
        {"ranks": ranks, "gpu": gpu}[parser.parse_args().what](Path(folder))


if __name__ == "__main__":
    main()
