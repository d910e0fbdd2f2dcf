"""A run's files: damaged, written by the first release, or on a full disk."""

import re
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import reagent_lite as rl
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.timeline import open_transitions
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.run import Run
from tests.training.problems import (
    QUICK,
    create_run,
    interrupt,
    last_checkpoint,
    last_weights,
    trained,
)

SHORT = {"training.n_step": 1, "training.steps": 16, "training.checkpoint_every": 4}
UNFINISHED = Path(__file__).with_name("unfinished-runs.zip")
"""Version 0.1.0 wrote these: transitions, a run that was interrupted after 8 of its 16 updates,
and the final weights of the same run without the interruption. Never write them anew."""


@pytest.fixture(scope="module")
def finished(datasets, tmp_path_factory):
    run = trained(tmp_path_factory.mktemp("run"), datasets["discrete"], SHORT)
    run.save_choice(last_checkpoint(run))
    return run


def zero_a_few(content):
    return content[:-40] + bytes(16) + content[-24:]


DAMAGE = {
    "zeroed": zero_a_few,
    "all zeroed": lambda content: bytes(len(content)),
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "deleted": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    [
        "dqn-1step-16.safetensors",
        "progress.safetensors",
        "probe.safetensors",
        "plan.json",
        "seen_episodes.npy",
    ],
)
def test_a_damaged_file_is_named_in_one_line_and_never_exported(name, damage, finished, tmp_path):
    file = shutil.copytree(finished.folder, tmp_path / "run") / "checkpoints" / name
    if DAMAGE[damage]:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(rl.InputError, match=f"^{re.escape(str(file))} is damaged [^\n]*$"):
        rl.export(tmp_path / "run", tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_changed_number_in_the_plan_is_noticed_and_other_line_endings_are_not(finished, tmp_path):
    file = shutil.copytree(finished.folder, tmp_path / "run") / "checkpoints" / "plan.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert Run(tmp_path / "run").plan == finished.plan
    file.write_bytes(file.read_bytes().replace(b'"spread": ', b'"spread": 1'))
    with pytest.raises(rl.InputError, match=r"plan\.json is damaged"):
        rl.train_offline("logs", tmp_path / "run", resume=True)


def test_a_damaged_optimizer_state_is_not_resumed_from(datasets, tmp_path):
    data = datasets["discrete"]
    run = create_run(tmp_path, data, QUICK | SHORT, ProcessGroup())
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, data, ProcessGroup(), interrupt)
    file = tmp_path / "checkpoints" / "progress.safetensors"
    file.write_bytes(zero_a_few(file.read_bytes()))
    with pytest.raises(rl.InputError, match=r"progress\.safetensors is damaged"):
        train_main_rank(run, data, ProcessGroup())


@contextmanager
def largest_file(size):
    """The kernel refuses to write beyond this, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("size", "file"), [(60, "tfevents"), (2000, "dqn-1step-8"), (15_000, "progress")]
)
def test_a_full_disk_gets_one_line_and_loses_nothing(size, file, finished, datasets, tmp_path):
    data = datasets["discrete"]
    run = create_run(tmp_path, data, finished.plan.settings, ProcessGroup())
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, data, ProcessGroup(), interrupt)
    message = f"^Cannot write [^ ]*{file}[^\n]*--resume.$"
    with pytest.raises(rl.InputError, match=message), largest_file(size):
        train_main_rank(run, data, ProcessGroup())
    assert run.load_progress()[0].step == 4
    assert not list(tmp_path.rglob(".*"))
    train_main_rank(run, data, ProcessGroup())
    assert np.array_equal(last_weights(run), last_weights(finished))


def assert_ends_as_the_release_did(folder):
    run = Run(folder / "run")
    weights, expected = run.load_weights(last_checkpoint(run)), folder / "unbroken.safetensors"
    assert weights.keys() == load_file(expected).keys()
    for name, tensor in load_file(expected).items():
        # Machines round differently. One update moves a weight by about 0.005.
        np.testing.assert_allclose(weights[name], tensor, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["rainbow", "sac"])
def test_a_run_that_the_first_release_left_unfinished_resumes(algorithm, tmp_path):
    shutil.unpack_archive(UNFINISHED, tmp_path)
    run = Run(tmp_path / algorithm / "run")
    with open_transitions(tmp_path / algorithm / "transitions") as transitions:
        dataset = Dataset(transitions)
    data = SplitDataset(dataset, split_episodes(dataset, run.plan.settings.split))
    assert run.load_progress()[0].step == 8
    train_main_rank(run, data, ProcessGroup())
    assert_ends_as_the_release_did(tmp_path / algorithm)


@pytest.mark.slow
def test_resume_finishes_such_a_run_and_removes_what_a_kill_left(tmp_path):
    shutil.unpack_archive(UNFINISHED, tmp_path)
    folder = tmp_path / "rainbow"
    (folder / "run" / ".policy.0badc0de.partial").mkdir()
    (folder / "run" / "checkpoints" / ".progress.safetensors.reagent-lite.partial").touch()
    report = rl.train_offline(folder / "transitions", folder / "run", resume=True)
    assert [step for step, _ in report.training.curves["rainbow-1step-bcq"]["loss"]] == [8, 16]
    assert not list(tmp_path.rglob(".*"))
    assert_ends_as_the_release_did(folder)
