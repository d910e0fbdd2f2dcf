"""The whole command when the disk fills, a signal comes or another command has the output."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import reagent_lite as rl
from tests.timeline.logs import column, episode, read, row, write

# The command, which stops just before it writes its manifest until its input is closed.
PAUSING = """
import sys
from reagent_lite.cli import main

def pause(event, arguments):
    if event == "open" and "_manifest.json" in str(arguments[0]) and "w" in str(arguments[1]):
        print("paused", flush=True)
        sys.stdin.read()

sys.addaudithook(pause)
main()
"""


@pytest.fixture
def logs(tmp_path):
    return write(tmp_path / "logs.jsonl", episode("e", 3))


@pytest.fixture
def paused(logs, tmp_path):
    """A command that is about to replace an output of one row by one of three."""
    rl.build_timeline(pd.DataFrame(episode("old", 1)), tmp_path / "out")
    (tmp_path / "temp").mkdir()
    command = [sys.executable, "-c", PAUSING, "timeline", logs, "--output", tmp_path / "out"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        assert process.stdout.readline() == "paused\n"
        yield process
        process.kill()


def leftovers(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*"))
    return [p for p in paths if any(part.startswith(".") for part in p.parts) or "temp/" in str(p)]


@pytest.mark.slow
def test_a_second_command_is_refused_and_sigterm_cleans_up(paused, logs, tmp_path):
    with pytest.raises(rl.InputError, match="Another command"):
        rl.build_timeline(logs, tmp_path / "out")
    paused.send_signal(signal.SIGTERM)
    assert paused.wait(60) != 0 and "Traceback" not in paused.stderr.read()
    assert column(read(tmp_path / "out"), "mdp_id") == ["old"] and not leftovers(tmp_path)


@pytest.mark.slow
def test_a_rerun_removes_what_a_kill_left(paused, logs, tmp_path):
    paused.kill()
    paused.wait(60)
    assert column(read(tmp_path / "out"), "mdp_id") == ["old"] and leftovers(tmp_path)
    rl.build_timeline(logs, tmp_path / "out")
    assert len(read(tmp_path / "out")) == 3 and not leftovers(tmp_path)


def test_the_output_may_be_the_working_directory(logs, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    for _ in range(2):
        rl.build_timeline(logs, ".")
    assert len(read(".")) == 3 and not leftovers(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "status"), [("16k", 2), ("64m", 0)])
def test_a_mount_point_with_and_without_room(tmp_path, size, status):
    if subprocess.run(["sh", "-c", "unshare -m true"], capture_output=True).returncode:
        pytest.skip("mounting needs privileges")
    rows = [row(f"e{n}", 0, state_features={"x": n**0.5, "y": n**0.3}) for n in range(3000)]
    logs, out = write(tmp_path / "logs.csv", rows), tmp_path / "out"
    out.mkdir()
    script = (
        f'mount -t tmpfs -o size={size} tmpfs "$0" && "$@"; status=$?; ls -A "$0"; exit $status'
    )
    command = [sys.executable, "-m", "reagent_lite", "timeline", logs, "--output", out]
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script, out, *command], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    if status:
        (line,) = done.stderr.splitlines()
        assert str(out) in line and "space" in line and done.stdout == ""
    else:
        assert "_manifest.json" in done.stdout.split()


@pytest.mark.slow
def test_the_callers_spark_session_survives_a_job_in_another_thread(spark, logs, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rl.build_timeline, logs, tmp_path / "out", engine="spark").result()
    assert spark.range(3).count() == len(read(tmp_path / "out")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_rows_keep_their_file_and_day_when_sparks_parallelism_changes(
    spark, tmp_path, monkeypatch, suffix
):
    for day in range(1, 7):
        rows = [{"state.x": n, "action": "a", "reward": day} for n in range(40 * day)]
        write(tmp_path / "logs" / f"ds=2024-01-0{day}" / f"part-0.{suffix}", rows)
    settings = {"one_step": True, "columns.state_features": ["state.x"]}
    rl.build_timeline(tmp_path / "logs", tmp_path / "local", settings=settings)

    # Spark splits files by the number of cores, which changes as executors join and leave.
    cores, sql = itertools.cycle([1, 12, 3]), type(spark).sql

    def sql_on_other_cores(session, *arguments, **options):
        session.conf.set("spark.sql.leafNodeDefaultParallelism", next(cores))
        return sql(session, *arguments, **options)

    monkeypatch.setattr(type(spark), "sql", sql_on_other_cores)
    before = spark.conf.get("spark.sql.files.maxPartitionBytes")
    spark.conf.set("spark.sql.files.maxPartitionBytes", "128m")
    try:
        rl.build_timeline(tmp_path / "logs", tmp_path / "spark", engine="spark", settings=settings)
    finally:
        spark.conf.set("spark.sql.files.maxPartitionBytes", before)
        spark.conf.unset("spark.sql.leafNodeDefaultParallelism")
    found = read(tmp_path / "spark")
    assert all(each["ds"] == f"2024-01-0{each['reward']:.0f}" for each in found)
    assert found == read(tmp_path / "local")
