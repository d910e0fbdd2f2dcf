import inspect
import signal
import subprocess
import sys
import time

import pytest

import reagent_lite as rl
from reagent_lite.cli import main
from reagent_lite.envs import notification
from reagent_lite.pipeline import demo

HEADER = "mdp_id,sequence_number,state_features.x,action,reward\n"
ROWS = "".join(f"{n},0,{n},a,1\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "options", "named"),
    [
        (None, [], "logs.csv"),
        ("", [], "logs.csv"),
        (HEADER, [], "logs.csv"),
        ("\x00\x01\x02PAR1\x00", [], "logs.csv"),
        (HEADER.replace("action", "choice") + ROWS, [], "columns.action"),
        (HEADER + ROWS, ["--set", "training.step=5"], "training.steps"),
        (HEADER + ROWS, ["--set", "gamma=1.5"], "gamma"),
        (HEADER + ROWS, ["--set", "gate.guardrails.clicks=0"], "clicks"),
        (HEADER + ROWS, ["--config", "absent.yaml"], "absent.yaml"),
        (HEADER + ROWS, ["--devices", "0"], "--devices"),
        (HEADER + ROWS, ["--online"], "--env"),
        (HEADER + ROWS, ["--set", "episodes.end=truncated"], "next_state_features"),
        (HEADER + "1,0,1,a,1\n1,1,1,a,1\n", [], "one_step"),
    ],
)
def test_bad_input_is_status_2_with_one_message_and_no_output(
    content, options, named, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "logs.csv").write_text(content)
    arguments = ["train", "--offline", "logs.csv", "--output", "runs/run", *options]
    monkeypatch.setattr(sys, "argv", ["reagent-lite", *arguments])
    with pytest.raises(SystemExit) as exited:
        main()
    [message] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert exited.value.code == 2
    assert named in message
    assert {path.name for path in tmp_path.iterdir()} <= {"logs.csv"}


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "reagent_lite", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "pyspark", "pyarrow", "onnxruntime", "numpy"}
    commands = "demo collect timeline normalize inspect train tune evaluate compare export"
    commands += " rollout serve bench"
    assert all(f"\n  {command} " in done.stdout for command in commands.split())


@pytest.mark.parametrize("name", rl.__all__)
def test_each_public_name_is_callable_and_documented(name):
    public = getattr(rl, name)
    assert callable(public)
    assert public.__doc__
    if inspect.isfunction(public):
        assert "Example:" in public.__doc__
        for argument in inspect.signature(public).parameters:
            assert f"{argument}:" in public.__doc__


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_leaves_nothing_behind(number, tmp_path):
    """After `kill -9` it is the next command that cleans up."""
    command = ["collect", "--env", "CartPole-v1", "--output", "logs.jsonl", "--steps"]
    with subprocess.Popen(
        [sys.executable, "-m", "reagent_lite", *command, "100000000"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        deadline = time.monotonic() + 120
        while not any(tmp_path.glob("*.partial")) and time.monotonic() < deadline:
            time.sleep(0.05)
        started = any(tmp_path.glob("*.partial"))
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert started
    if number == signal.SIGKILL:
        rl.collect("CartPole-v1", 10, tmp_path / "logs.jsonl")
        assert list(tmp_path.iterdir()) == [tmp_path / "logs.jsonl"]
    else:
        assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])


@pytest.mark.slow
def test_the_demo_ends_in_the_truth_and_a_served_request(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_ROWS", 10_000)
    report = rl.demo(tmp_path / "demo")
    printed, truth = capsys.readouterr().out, notification.bundle_value(tmp_path / "demo")
    assert truth > 2 * notification.fixed_value(0.5)
    assert f"true value {truth:.2f}   estimate {report.headline.value:.2f}" in printed
    assert f'"model_version": "{report.model_version}"' in printed
