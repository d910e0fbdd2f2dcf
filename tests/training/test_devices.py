import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from reagent_lite import read_report
from reagent_lite.errors import InputError, ModelError
from reagent_lite.pipeline.planning import create_run
from reagent_lite.pipeline.train import lead
from reagent_lite.settings import load_settings
from reagent_lite.training.devices import Team, pick_device
from reagent_lite.training.ranks import local_team
from reagent_lite.training.run import Run
from tests.training import two_ranks
from tests.training.problems import (
    LOGGER,
    MDP,
    QUICK,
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
    return folder, prepare(MDP.logs(LOGGER, rows=6000), folder)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    return done


def test_two_ranks_end_equal_and_update_as_one_process_on_the_joined_batch(on_disk, tmp_path):
    transitions, data = on_disk
    run = create_run(tmp_path, data, load_settings(QUICK), Team())
    torchrun(two_ranks.__file__, tmp_path, transitions)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    alone = two_ranks.weights_after_fixed_batches(run, transitions, Team())
    np.testing.assert_allclose(first, alone, atol=2e-5)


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
    run = create_run(tmp_path / "broken", data, load_settings(settings), Team(0, 2))
    with (
        pytest.raises(ModelError, match="lost another rank"),
        local_team(2, "cpu", transitions) as team,
    ):
        lead(run, data, team, lambda checkpoint: children[-1].kill())
    assert run.load_progress()[0].step == 120
    with local_team(2, "cpu", transitions) as team:
        lead(run, data, team)
    assert np.array_equal(last_weights(run), last_weights(Run(unbroken)))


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
        tmp_path / "run", datasets["discrete"], settings, Team(device=pick_device("cuda"))
    )
    export(run.folder, tmp_path / "bundle", checkpoint=last_checkpoint(run).name)
    assert gap_closed(tmp_path / "bundle") > 0.85


@needs_gpu
@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_a_block_of_updates_never_waits_for_the_gpu(kind, datasets, tmp_path):
    from reagent_lite.training.feed import Feed
    from reagent_lite.training.loop import new_updater
    from reagent_lite.training.replay import Replay

    team, data = Team(device=pick_device("cuda")), datasets[kind]
    plan = create_run(tmp_path, data, load_settings(QUICK), team).plan
    feed = Feed(data.dataset, data.parts.train, plan, team)
    updater = new_updater(plan, plan.recipes[0], feed.inputs, team, 1.0, None)
    replay = Replay(feed.fill(plan.recipes[0], 0), prioritized=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        updater.run(replay, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert updater.tensors["count"].item() == 4
