"""What only a GPU can show. `make gpu-check` runs these, and without one they skip."""

import numpy as np
import pytest
import torch

import reagent_lite as rl
from reagent_lite.training.cuda_graphs import CapturedBlock
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import Loader
from reagent_lite.training.offline import make_trainer, train_main_rank
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.run import Run
from tests.training import environments
from tests.training.problems import (
    BEHAVIOR,
    MDP,
    QUICK,
    best_dose,
    create_run,
    dose_logs,
    gap_closed,
    interrupt,
    last_weights,
    trained,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
GPU = ProcessGroup(device=torch.device("cuda", 0))
ON_GPU = QUICK | {"training.device": "cuda", "training.n_step": 1, "cpe.trees": 4}
CASES = {
    "dqn": ("discrete", {}),
    "rainbow": ("discrete", {"algorithm": "rainbow"}),
    "factored": ("discrete", {"algorithm": "factored"}),
    "parametric": ("parametric", {}),
    "parametric-bcq": ("parametric", {"training.safeguard": "bcq"}),
    "td3": ("continuous", {}),
    "sac": ("continuous", {"algorithm": "sac"}),
}


@pytest.fixture(params=CASES)
def make_parts(request, datasets, tmp_path):
    """A function that gives a new trainer and replay buffer, always the same."""
    kind, settings = CASES[request.param]
    plan = create_run(tmp_path, datasets[kind], ON_GPU | settings | {"training.block": 4}, GPU).plan
    recipe = plan.recipes[0]
    table = Loader(datasets[kind], plan, GPU).load(recipe, 0)
    return lambda: (
        make_trainer(plan, recipe, GPU),
        ReplayBuffer(table, prioritized=recipe.prioritized),
    )


def test_a_cuda_graph_gives_the_weights_of_eager_updates(make_parts):
    (eager, eager_replay), (captured, replay) = make_parts(), make_parts()
    start = eager.state_dict()["trained"].clone()
    graph = CapturedBlock(captured, replay)
    for seed in range(3):
        torch.manual_seed(seed)
        eager.train(eager_replay, 4)
        torch.manual_seed(seed)
        graph.train()
    moved, apart = (
        eager.state_dict()["trained"] - each for each in (start, captured.state_dict()["trained"])
    )
    # Other batches, or a block that was skipped, would differ by about as much as they moved.
    assert apart.norm() < 0.01 * moved.norm()


def test_a_block_of_updates_never_waits_for_the_gpu(make_parts):
    trainer, replay = make_parts()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train(replay, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.state_dict()["count"].item() == 4


@pytest.mark.parametrize("kind", ["discrete", "parametric", "continuous"])
def test_a_resumed_run_ends_within_rounding_of_an_unbroken_one(kind, datasets, tmp_path):
    unbroken = trained(tmp_path / "unbroken", datasets[kind], ON_GPU, GPU)
    run = create_run(tmp_path / "broken", datasets[kind], ON_GPU, GPU)
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, datasets[kind], GPU, interrupt)
    train_main_rank(Run(run.folder), datasets[kind], GPU)
    weights = last_weights(unbroken)
    assert np.linalg.norm(last_weights(run) - weights) < 0.01 * np.linalg.norm(weights)


@pytest.mark.parametrize("parametric", [False, True])
@pytest.mark.parametrize("algorithm", ["dqn", "factored"])
def test_finite_actions_are_learned(algorithm, parametric, tmp_path):
    logs = MDP.logs(BEHAVIOR, rows=6000, parametric=parametric)
    rl.train_offline(logs, tmp_path, settings=ON_GPU | {"algorithm": algorithm})
    assert gap_closed(tmp_path) > 0.85


def test_continuous_actions_are_learned(tmp_path):
    rl.train_offline(dose_logs(), tmp_path, settings=ON_GPU | {"policy.noise": 0})
    dose = rl.Policy(tmp_path).act({"need": 0.8, "step": 0})["action"]["dose"]
    assert dose == pytest.approx(best_dose(0.8), abs=0.6)


@pytest.mark.parametrize("algorithm", ["rainbow", "ppo"])
def test_an_environment_is_learned(algorithm, tmp_path):
    training = {"steps": 240, "batch_size": 64, "learning_rate": 0.005, "device": "cuda"}
    online = {"warm_up_steps": 300, "tests": 2, "test_episodes": 4, "report_steps": 300}
    settings = {"algorithm": algorithm, "gamma": 0.9, "training": training, "online": online}
    settings["ppo"] = {"rollout_steps": 32, "epochs": 4}
    rl.train_online(environments.CORRIDOR, tmp_path, settings=settings)
    assert rl.rollout(tmp_path, environments.CORRIDOR, 3, greedy=True).mean_return == -4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("parallel", ["data", "recipes"])
def test_two_gpus_learn(parallel, tmp_path):
    settings = ON_GPU | {"training.parallel": parallel}
    rl.train_offline(MDP.logs(BEHAVIOR, rows=6000), tmp_path, settings=settings, devices=2)
    assert gap_closed(tmp_path) > 0.85
