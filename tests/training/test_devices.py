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

import reagent_lite as rl
from reagent_lite import read_report
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.errors import InputError, ModelError
from reagent_lite.settings import load_settings
from reagent_lite.training.devices import CPU, pick_device
from reagent_lite.training.distributed import ProcessGroup, process_group
from reagent_lite.training.launcher import local_group
from reagent_lite.training.layers import Inputs
from reagent_lite.training.loader import Loader
from reagent_lite.training.offline import make_trainer, train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.recipes import Recipe, offline_recipes
from reagent_lite.training.run import Run, is_run
from reagent_lite.training.scaling import default_batch_size, with_members
from tests.history.problems import episodes_of
from tests.training import slow_main_rank, two_ranks
from tests.training.problems import (
    BEHAVIOR,
    MDP,
    QUICK,
    create_run,
    gap_closed,
    interrupt,
    last_weights,
    prepare,
    trained,
)

# An odd batch and priorities, so that the ranks differ in all that they can.
SETTINGS = {"training.n_step": 1, "training.batch_size": 127, "training.prioritized": True}
SETTINGS["training.parallel"] = "data"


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


def weights_of(run):
    """Every checkpoint's, by its name."""
    checkpoints = run.load_progress()[0].checkpoints
    return {each.name: run.load_weights(each) for each in checkpoints}


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_with_a_recipe_each_give_one_devices_weights_also_when_resumed(on_disk, tmp_path):
    transitions, data = on_disk
    settings = QUICK | {"training.device": "cpu", "training.checkpoint_every": 50}
    alone = trained(tmp_path / "alone", data, settings)
    run = create_run(tmp_path / "apart", data, settings, ProcessGroup(0, 2))
    assert run.plan.parallel == "recipes" and len(run.plan.recipes) == 2
    with pytest.raises(KeyboardInterrupt), local_group(2, "cpu", transitions) as group:
        train_main_rank(run, data, group, interrupt)
    assert run.load_progress()[0].step == 100
    with local_group(2, "cpu", transitions) as group:
        train_main_rank(run, data, group)
    assert_same_weights(run, alone)
    assert run.load_progress()[0].curves == alone.load_progress()[0].curves


@pytest.mark.slow
def test_a_spare_rank_trains_an_ensemble_member_that_the_bundle_averages(on_disk, tmp_path):
    transitions, data = on_disk
    settings = QUICK | {"training.device": "cpu", "training.n_step": 1}
    rl.train_offline(transitions, tmp_path / "two", settings=settings, devices=2)
    run, alone = Run(tmp_path / "two"), trained(tmp_path / "alone", data, settings)
    assert gap_closed(run.folder) > 0.85

    probe, policy = run.probe(), alone.policy(run.checkpoint())
    [first] = policy.outputs(*probe)
    policy.network = run.policy(run.checkpoint()).other_members[0]
    [second] = policy.outputs(*probe)
    assert np.abs(first - second).max() > 0.01
    np.testing.assert_allclose(
        Bundle(run.folder).outputs(*probe)[0], (first + second) / 2, atol=1e-4
    )
    rl.train_offline(transitions, settings=settings | {"training.steps": 2}, init=run.folder)


@pytest.mark.parametrize(
    ("recipes", "devices", "members"),
    [(2, 2, [1, 1]), (3, 2, [1, 1, 2]), (3, 8, [3, 3, 2]), (1, 64, [8]), (4, 2, [1, 1, 1, 1])],
)
def test_spare_devices_of_the_last_round_are_shared_among_its_recipes(recipes, devices, members):
    found = with_members([Recipe(algorithm="dqn")] * recipes, devices)
    assert [each.members for each in found] == members


def test_a_large_model_shares_a_batch_that_grows_with_the_devices(tmp_path):
    data = prepare(MDP.logs(BEHAVIOR, rows=100_000), tmp_path)
    large = {"network.hidden": [512, 512], "training.n_step": 1}

    def plan(settings, devices):
        found = plan_offline(data, load_settings(settings), ProcessGroup(0, devices)).plan
        return found.parallel, found.recipes[0].batch_size

    assert plan(large, 1) == ("data", 256)
    assert plan(large, 2) == ("data", 512)
    assert plan(large, 8) == ("data", 1024)  # 2,048 would leave 40 epochs under 2,000 updates
    assert plan(large | {"training.batch_size": 256}, 8) == ("data", 256)
    assert plan({"network.hidden": [512, 512]}, 2) == ("recipes", 256)  # there are two
    assert plan({"training.n_step": 1}, 8) == ("recipes", 256)


def test_the_default_batch_and_network_grow_with_the_rows(on_disk):
    draft = plan_offline(on_disk[1], load_settings(), ProcessGroup())
    inputs, settings = Inputs(draft.plan.normalization), load_settings()
    sizes = [default_batch_size(settings, draft.sample, inputs, 10**n, 1) for n in (5, 6, 7, 9)]
    assert sizes == [256, 256, 1024, 4096]
    sample = episodes_of(rl.collect("CartPole-v1", 200), settings)
    for rows, on_gpu, width in [(10**5, True, 64), (10**7, False, 128), (10**7, True, 256)]:
        assert offline_recipes(settings, sample, rows, on_gpu=on_gpu)[0].hidden == [width, width]


@pytest.mark.slow
def test_under_torchrun_the_others_outwait_the_time_limit_and_stay_for_the_report(
    on_disk, tmp_path
):
    torchrun(slow_main_rank.__file__, on_disk[0], tmp_path / "run")
    assert (tmp_path / "rank 1 saw the report").exists()


@pytest.mark.slow
def test_a_failure_aborts_the_group_and_only_success_destroys_it(tmp_path, monkeypatch):
    destroyed, destroy = [], torch.distributed.destroy_process_group
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setattr(
        torch.distributed, "destroy_process_group", lambda: destroyed.append(destroy())
    )
    with pytest.raises(ZeroDivisionError), process_group(0, 1, CPU, (tmp_path / "a").as_uri()):
        raise ZeroDivisionError
    assert not destroyed and not torch.distributed.is_initialized()
    with process_group(0, 1, CPU, (tmp_path / "b").as_uri()):
        pass
    assert len(destroyed) == 1


@pytest.fixture
def gpus(monkeypatch):
    """Describes GPUs of these compute capabilities to a torch built for 8.0 and 9.0."""

    def describe(*capabilities, built_for=("sm_80", "sm_90")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built_for))

    return describe


def test_auto_falls_back_with_a_notice_where_cuda_is_refused(gpus, caplog):
    gpus((8, 6), (6, 1))
    assert pick_device("auto") == torch.device("cuda", 0) and not caplog.text
    for ranks, cause in [(2, "compute capability is 6.1"), (3, "finds 2. Use --devices 2")]:
        assert pick_device("auto", 0, ranks) == CPU and cause in caplog.text
        with pytest.raises(InputError, match=cause):
            pick_device("cuda", 0, ranks)
    gpus((12, 0))
    assert pick_device("auto") == CPU
    gpus((12, 0), built_for=("sm_90", "compute_90"))  # the driver compiles PTX for it
    assert pick_device("auto").type == "cuda"


def test_the_rows_stream_if_the_fullest_gpu_has_no_room_for_them(on_disk, monkeypatch):
    free = [80e9, 80e9]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[index], 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index: 0)
    group = ProcessGroup(0, 2, torch.device("cuda", 0))
    assert plan_offline(on_disk[1], load_settings(), group).plan.buffer_rows is None
    free[1] = 100_000
    assert plan_offline(on_disk[1], load_settings(), group).plan.buffer_rows < 1000


@pytest.mark.parametrize(
    "settings",
    [{}, {"algorithm": "rainbow", "training.safeguard": "bcq"}, {"algorithm": "factored"}],
    ids=["dqn", "rainbow-bcq", "factored"],
)
def test_padded_candidates_give_the_same_updates_and_read_no_value(settings, datasets, tmp_path):
    """A tensor on the meta device has no values, so what would wait for a GPU fails there."""
    data = datasets["parametric"]
    plan = create_run(tmp_path, data, QUICK | settings, ProcessGroup()).plan
    recipe, rows = plan.recipes[0], torch.arange(4 * 64).view(4, 64)
    table = Loader(data, plan, ProcessGroup()).load(recipe, 0)
    assert table.observations.candidates.counts.unique().numel() > 1

    def momentum_after_a_block(table, device):
        trainer = make_trainer(plan, recipe, ProcessGroup(device=device))
        trainer._adamw_step = trainer._momentum.add_  # fused AdamW has no kernel for meta tensors
        trainer.update(table.to(device), rows.to(device), torch.ones(rows.shape, device=device))
        return trainer.state_dict()["momentum"]

    ragged, padded = (momentum_after_a_block(each, CPU) for each in (table, table.padded()))
    assert ragged.abs().max() > 0.01
    torch.testing.assert_close(padded, ragged)
    momentum_after_a_block(table.padded(), torch.device("meta"))
    with pytest.raises(RuntimeError, match="meta"):
        momentum_after_a_block(table, torch.device("meta"))
