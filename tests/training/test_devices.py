import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from reagent_lite import read_report
from reagent_lite.errors import InputError, ModelError
from reagent_lite.settings import load_settings
from reagent_lite.training.distributed import ProcessGroup, pick_device
from reagent_lite.training.launcher import local_group
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.run import Run, is_run
from tests.training import two_ranks
from tests.training.problems import (
    BEHAVIOR,
    MDP,
    QUICK,
    create_run,
    gap_closed,
    last_weights,
    prepare,
    trained,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
# An odd batch and priorities, so that the ranks differ in all that they can.
SETTINGS = {"training.n_step": 1, "training.batch_size": 127, "training.prioritized": True}


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transitions")
    return folder, prepare(MDP.logs(BEHAVIOR, rows=6000), folder)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_two_ranks_end_equal_and_update_as_one_process_on_the_joined_batch(on_disk, tmp_path):
    transitions, data = on_disk
    run = create_run(tmp_path, data, load_settings(QUICK), ProcessGroup())
    torchrun(two_ranks.__file__, tmp_path, transitions)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    alone = two_ranks.weights_after_fixed_batches(run, transitions, ProcessGroup())
    np.testing.assert_allclose(first, alone, atol=2e-5)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_resuming_gives_what_torchrun_gives(
    on_disk, tmp_path, monkeypatch
):
    transitions, data = on_disk
    settings = QUICK | SETTINGS | {"training.device": "cpu"}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    unbroken = tmp_path / "torchrun"
    done = torchrun(
        "-m", "reagent_lite", "train", "--offline", transitions, "--output", unbroken, *options
    )
    assert done.stdout.count("verdict:") == 1
    assert read_report(unbroken).episodes == data.parts.test.sum()
    assert gap_closed(unbroken) > 0.85

    children, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )
    run = create_run(tmp_path / "broken", data, load_settings(settings), ProcessGroup(0, 2))
    with (
        pytest.raises(ModelError, match="lost another rank"),
        local_group(2, "cpu", transitions) as group,
    ):
        train_main_rank(run, data, group, lambda checkpoint: children[-1].kill())
    assert run.load_progress()[0].step == 120
    with local_group(2, "cpu", transitions) as group:
        train_main_rank(run, data, group)
    assert np.array_equal(last_weights(run), last_weights(Run(unbroken)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the child processes in /proc")
def test_sigterm_ends_every_rank_quietly_and_leaves_a_run_to_resume(on_disk, tmp_path):
    settings = QUICK | SETTINGS | {"training.device": "cpu", "training.steps": 1_000_000}
    folder = tmp_path / "run"
    command = [sys.executable, "-m", "reagent_lite", "train", "--offline", on_disk[0]]
    command += ["--output", folder, "--devices=2", *(f"--set={k}={v}" for k, v in settings.items())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (is_run(folder) and Run(folder).load_progress()[0].step):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            [child] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            process.terminate()
            _, printed = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in printed
    assert not Path(f"/proc/{child}").exists()
    assert not list(tmp_path.rglob(".*"))
    assert Run(folder).load_progress()[1]


def test_more_gpus_than_there_are_is_refused():
    with pytest.raises(InputError, match="99 GPU"):
        pick_device("cuda", 0, 99)


@needs_gpu
@pytest.mark.parametrize("algorithm", ["dqn", "rainbow"])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_gpu_learns_with_and_without_cuda_graphs(algorithm, graphs, datasets, tmp_path):
    from reagent_lite.pipeline.export import export
    from tests.training.problems import last_checkpoint

    settings = {"algorithm": algorithm, "training.n_step": 1, "training.cuda_graphs": graphs}
    run = trained(
        tmp_path / "run", datasets["discrete"], settings, ProcessGroup(device=pick_device("cuda"))
    )
    export(run.folder, tmp_path / "bundle", checkpoint=last_checkpoint(run).name)
    assert gap_closed(tmp_path / "bundle") > 0.85


@needs_gpu
@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_a_block_of_updates_never_waits_for_the_gpu(kind, datasets, tmp_path):
    from reagent_lite.training.loader import Loader
    from reagent_lite.training.offline import make_trainer
    from reagent_lite.training.replay import ReplayBuffer

    group, data = ProcessGroup(device=pick_device("cuda")), datasets[kind]
    plan = create_run(tmp_path, data, load_settings(QUICK), group).plan
    loader = Loader(data, plan, group)
    trainer = make_trainer(plan, plan.recipes[0], group)
    replay = ReplayBuffer(loader.load(plan.recipes[0], 0), prioritized=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train(replay, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.state_dict()["count"].item() == 4
