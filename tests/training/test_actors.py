"""Ape-X, on a real Ray."""

import os
import signal
import sys
from contextlib import closing

import gymnasium
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reagent_lite as rl
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.training.online.actor import RolloutActor
from reagent_lite.training.online.pool import open_pool, shares
from reagent_lite.training.replay import SlidingWindow
from reagent_lite.training.run import Run
from tests.training import environments

ray = pytest.importorskip("ray")

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
SHORT = {
    "gamma": 0.9,
    "training": {"steps": 300, "batch_size": 64, "learning_rate": 0.01},
    "online": {"actors": 2, "envs": 1, "warm_up_steps": 100, "report_steps": 100},
    "online.tests": 2,
    "online.test_episodes": 3,
    "cpe.trees": 4,
}


@pytest.fixture
def fatal(tmp_path):
    """An environment that only this process has registered, and its folder."""
    folder = tmp_path / "orders"
    folder.mkdir()
    # More steps than a share of the warm-up has, so that it strikes during training.
    arguments = {"folder": str(folder), "after": 200}
    gymnasium.register("tests/Fatal-v0", environments.Fatal, max_episode_steps=12, kwargs=arguments)
    yield "tests/Fatal-v0", folder
    del gymnasium.registry["tests/Fatal-v0"]


def test_a_killed_actor_is_replaced_and_the_replay_ratio_is_kept(fatal, tmp_path, caplog):
    env, folder = fatal
    (folder / "kill").touch()
    handler = signal.getsignal(signal.SIGTERM)
    report = rl.train_online(env, tmp_path / "run", settings=SHORT)
    assert not (folder / "kill").exists() and "was lost, and is replaced" in caplog.text
    assert report.training.curves["dqn-4step"]["greedy_return"][-1] == (300, -4)
    stepped = {int(file.name.removeprefix("process-")) for file in folder.iterdir()}
    assert len(stepped) == 3 and os.getpid() not in stepped
    assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == handler

    events = EventAccumulator(str(tmp_path / "run/tensorboard/dqn-4step")).Reload()
    for event in events.Scalars("environment_steps"):  # within the rollout of 32 steps under way
        assert 0 <= event.value - event.step / 0.25 < 32

    # An actor's first priorities are its TD errors, and not the greatest so far.
    run = Run(tmp_path / "run")
    with closing(RolloutActor(environments.CORRIDOR, run.plan, None, 0)) as actor:
        rollout = actor.rollout(run.load_weights(run.checkpoint()), Exploration(epsilon=1), 200)
    window = SlidingWindow(rollout.table, 1000, prioritized=True)
    window.add(rollout.table, rollout.td_losses)
    assert rollout.td_losses.std() > 0
    expected = (rollout.td_losses.sqrt() + 0.01).sqrt()
    assert torch.allclose(window.replay.priorities[200:], expected)


def test_it_joins_a_running_ray_and_leaves_it_running(fatal, tmp_path):
    env, folder = fatal
    # `open_pool` starts Ray as a user would have, but on loopback.
    with open_pool(env, rl.Settings(online={"actors": 1}).online):
        ppo = SHORT | {"algorithm": "ppo", "training.steps": 100, "ppo.rollout_steps": 64}
        report = rl.train_online(environments.CORRIDOR, settings=ppo)
        assert report.training.curves["ppo"]["served_return"][-1][1] > -6
        assert ray.is_initialized()

        (folder / "kill always").touch()
        always = SHORT | {"online.actors": 1, "online.warm_up_steps": 300}
        with pytest.raises(rl.ModelError, match="lost 3 times in a row"):
            rl.train_online(env, settings=always)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems hide a process's sockets")
def test_a_local_ray_keeps_to_loopback_with_usage_statistics_off():
    import psutil  # Ray brings its own

    before = set(psutil.Process().children(recursive=True))
    with open_pool("CartPole-v1", rl.Settings(online={"actors": 1}).online) as pool:
        assert pool.run([lambda: os.environ["RAY_USAGE_STATS_ENABLED"]]) == ["0"]
        started = set(psutil.Process().children(recursive=True)) - before
        # The process that would ask the clouds' metadata services.
        assert not any("dashboard/dashboard.py" in " ".join(each.cmdline()) for each in started)
        sockets = [each for process in started for each in process.net_connections("tcp")]
    assert sum(each.status == "LISTEN" for each in sockets) >= 3
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} <= {"127.0.0.1", "::1"}
    assert "RAY_USAGE_STATS_ENABLED" not in os.environ


def test_work_is_shared_evenly_and_no_share_is_empty():
    assert shares(20, 8) == [3, 3, 3, 3, 2, 2, 2, 2]
    assert shares(3, 8) == [1, 1, 1]
