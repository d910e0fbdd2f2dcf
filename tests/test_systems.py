"""What is said or done on systems that the tests do not run on."""

import subprocess
import sys
from importlib import metadata
from pathlib import PureWindowsPath

import pytest
from packaging.version import Version

from reagent_lite.timeline.ingest import files
from tools import check_system, install_torch, lowest_versions


def test_a_windows_path_shows_its_partitions_and_the_services_files(monkeypatch):
    monkeypatch.setattr(files, "PurePath", PureWindowsPath)
    file = files.LogFile(r"C:\logs\ds=2024-01-31\hour=07\decisions-1.jsonl", "", None)
    assert file.partitions == {"ds": "2024-01-31", "hour": "07"}
    assert file.service == "decisions"


@pytest.mark.slow
def test_without_fcntl_every_command_loads_and_the_service_says_why_it_cannot_run(tmp_path):
    script = """
import sys
import reagent_lite as rl
import torch, duckdb, uvicorn, fastapi  # they ask for the system when they are imported
sys.modules["fcntl"] = None
functions = [getattr(rl, name) for name in rl.__all__]
sys.platform = "win32"
rl.collect("CartPole-v1", 10, "logs.csv")
for command in (rl.serve, rl.bench):
    try:
        command("bundle")
    except rl.InputError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.count("does not run on Windows") == 2, done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["logs.csv"]


@pytest.mark.parametrize(
    ("version", "system", "machine", "message"),
    [
        ((3, 10, 9), "Linux", "x86_64", "Python 3.11 to 3.14"),
        ((3, 15, 0), "Linux", "x86_64", "Python 3.11 to 3.14"),
        ((3, 12, 1), "Darwin", "x86_64", "Intel Macs"),
    ],
)
def test_a_system_that_the_pins_do_not_suit_is_named(version, system, machine, message):
    assert message in check_system.obstacle(version, system, machine)
    assert not check_system.obstacle((3, 14, 2), system, "arm64")


@pytest.mark.parametrize(
    ("has_driver", "works", "tried", "said"),
    [
        (True, "", [], "about 3 GB"),
        (False, "+cpu", ["+cpu"], "for CPUs"),
        (False, "--torch-backend", ["+cpu", "--torch-backend"], "for CPUs"),
        (False, "neither", ["+cpu", "--torch-backend"], "cannot be had here"),
    ],
)
def test_the_cpu_build_is_sought_only_without_a_gpu_and_its_absence_stops_nothing(
    has_driver, works, tried, said, monkeypatch, tmp_path, capsys
):
    attempts = []

    def succeeds(*command, **_):
        way = next(
            (each for each in ("+cpu", "--torch-backend") if each in " ".join(command)), None
        )
        attempts.append(way)
        return way in (None, works)

    monkeypatch.setattr(install_torch, "succeeds", succeeds)
    monkeypatch.setattr(install_torch.shutil, "which", lambda name: has_driver)
    monkeypatch.setattr(install_torch.sys, "platform", "linux")
    (tmp_path / "pins").write_text("numpy==1\ntorch==0.0.1\n")
    install_torch.main(tmp_path / "pins")
    assert list(filter(None, attempts)) == tried
    assert said in capsys.readouterr().out.splitlines()[-1]


def test_every_dependency_has_a_lower_bound_that_the_installed_version_meets():
    for pin in lowest_versions.lowest_pins():
        name, lowest = pin.split("==")
        for installed in metadata.distributions(name=name):
            assert Version(installed.version) >= Version(lowest)
