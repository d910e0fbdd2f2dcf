"""The Dockerfile's `serve` target, without Docker."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from reagent_lite.serving.child import wait_until_ready
from tests.serving.bundles import discrete_bundle
from tests.serving.deployments import deploy
from tests.serving.services import PATIENCE, REQUEST, client, rows

ROOT = Path(__file__).resolve().parents[2]


def test_the_slim_requirements_are_the_projects_own():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (ROOT / "requirements-serve.txt").read_text().splitlines()
    assert {line for line in lines if not line.startswith("#")} < set(declared)


@pytest.mark.skipif(not os.environ.get("TEST_IMAGE"), reason="installs packages: set TEST_IMAGE=1")
def test_the_serve_target_installs_and_starts_in_a_clean_environment(tmp_path):
    target = (ROOT / "Dockerfile").read_text().replace("\\\n", "").split("AS serve\n")[1]
    steps = [line.split(" ", 1) for line in target.splitlines()]
    app, venv = tmp_path / "app", tmp_path / "venv"
    app.mkdir()
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    env = os.environ | {"PATH": f"{venv / 'bin'}:{os.defpath}", "PYTHONPATH": ""}
    for instruction, arguments in steps:
        if instruction == "RUN":
            subprocess.run(arguments, shell=True, cwd=app, env=env, check=True)
        elif instruction == "COPY":
            for name in arguments.split()[:-1]:
                assert f"!{name}\n" in (ROOT / ".dockerignore").read_text()
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                    ROOT / name, app / name
                )
    shutil.rmtree(app)
    installed = subprocess.check_output(["pip", "freeze"], env=env, text=True)
    assert not re.search("torch|spark|pandas|pyarrow", installed)

    last = dict(steps)
    discrete_bundle(tmp_path / "bundle")
    (tmp_path / "current").symlink_to(deploy(tmp_path, "bundle"))
    here = {"/models/current": tmp_path / "current", "/logs": tmp_path / "logs"}
    here |= {"0.0.0.0": "127.0.0.1", "8000": "0"}
    command = [
        here.get(word, word) for word in json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    ]
    with (
        (tmp_path / "stderr").open("ab") as said,
        subprocess.Popen(command, cwd=tmp_path, env=env, stderr=said) as process,
    ):
        try:
            url = wait_until_ready(process, tmp_path / "stderr")
            check = last["HEALTHCHECK"].partition("CMD ")[2].replace("8000", url.rpartition(":")[2])
            subprocess.run(json.loads(check), env=env, check=True)
            with client(url) as http:
                decision = http.post("/v1/act", json=REQUEST).json()
                assert http.get("/openapi.json").is_success
                assert "reagent_lite_decisions_total" in http.get("/metrics").text
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
    assert subprocess.run(json.loads(check), env=env, capture_output=True).returncode == 1
    assert rows(tmp_path / "logs")[0]["decision_id"] == decision["decision_id"]
    bench = ["reagent-lite", "bench", tmp_path / "bundle", "--seconds=0.1"]
    assert "open loop" in subprocess.check_output(bench, cwd=tmp_path, env=env, text=True)
