"""The command, its output folder, and the sample logs."""

import json
import subprocess
import sys

import pandas as pd
import pytest

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline import build_timeline, open_transitions
from tests.timeline.logs import episode, write


@pytest.fixture
def logs(tmp_path):
    return write(tmp_path / "logs.jsonl", episode("e", 3))


def test_the_command_writes_a_folder_that_pandas_opens(cli, logs, tmp_path):
    done = cli("timeline", logs, "--output", tmp_path / "out", "--set", "episodes.max_steps=3")
    assert done.returncode == 0 and "3 transitions in 1 episodes" in done.stderr
    assert pd.read_parquet(tmp_path / "out")["truncated"].tolist() == [False, False, True]
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    assert manifest["format_version"] == 1 and manifest["schema"]["actions"] == ["a"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "_manifest.json",
        *manifest["files"],
    }


def test_bad_input_is_one_message_and_leaves_the_old_output(cli, logs, tmp_path):
    build_timeline(logs, tmp_path / "out")
    done = cli("timeline", logs, "--output", tmp_path / "out", "--set", "columns.reward=paid")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "logs.jsonl has no column 'paid'" in done.stderr
    assert len(pd.read_parquet(tmp_path / "out")) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs.jsonl", "out"]


def test_only_our_own_folder_is_replaced(logs, tmp_path):
    build_timeline(logs, tmp_path / "out")
    assert build_timeline(logs, tmp_path / "out", settings={"one_step": True}).counts.episodes == 3
    theirs = write(tmp_path / "theirs" / "_manifest.json", '{"format_version": 1}')
    with pytest.raises(InputError, match="did not write"):
        build_timeline(logs, theirs.parent)
    assert theirs.exists()


@pytest.mark.parametrize(
    ("path", "words"), [("nowhere/*.csv", "no file"), ("s3://b/logs", "--engine spark")]
)
def test_a_path_that_leads_nowhere(tmp_path, path, words):
    with pytest.raises(InputError, match=words):
        build_timeline(path, tmp_path / "out")


def test_transitions_are_opened_as_they_are(logs, tmp_path):
    built = build_timeline(logs, tmp_path / "out", settings={"episodes.max_steps": 3})
    with open_transitions([tmp_path / "out"], {"gamma": 0.5, "episodes.max_steps": 3}) as opened:
        assert opened.manifest == built and opened.path == tmp_path / "out"
    with pytest.raises(InputError, match=r"episodes\.max_steps=3"):
        open_transitions(tmp_path / "out", {"episodes.max_steps": 2}).__enter__()
    with open_transitions(tmp_path / "out", Settings().model_dump()) as opened:
        assert opened.manifest == built
    with pytest.raises(InputError, match="cannot be joined"):
        open_transitions([tmp_path / "out", logs]).__enter__()
    write(
        tmp_path / "out" / "_manifest.json",
        built.model_copy(update={"format_version": 3}).model_dump_json(),
    )
    with pytest.raises(InputError, match="format version 3"):
        open_transitions(tmp_path / "out").__enter__()


def test_raw_logs_are_opened_through_a_folder_that_goes_away(logs):
    with open_transitions(logs) as opened:
        assert opened.files[0].is_file()
    assert not opened.path.exists()


def test_the_local_engine_imports_neither_torch_nor_spark(logs, tmp_path):
    code = (
        "import sys; from reagent_lite.timeline import build_timeline;"
        "build_timeline(*sys.argv[1:]);"
        "print({'torch', 'pyspark'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, logs, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_horizons_cartpole(build, shared_data):
    path = shared_data / "horizon" / "cartpole_discrete.json.gz"
    found, manifest = build(path)
    assert (len(found), manifest.counts.terminal) == (15_949, 101)
    assert "time-out" in manifest.warnings[0]
    counts = build(path, {"episodes.max_steps": 200})[1].counts
    assert (counts.terminal, counts.truncated) == (48, 53)


@pytest.mark.parametrize(
    ("name", "rows", "kind"),
    [
        ("cartpole_parametric.json.gz", 4111, "parametric"),
        ("cartpole_parametric_transitions.json.bz2", 3925, "parametric"),
        ("pendulum.json.gz", 6000, "continuous"),
    ],
)
def test_horizons_other_samples(build, shared_data, name, rows, kind):
    found, manifest = build(shared_data / "horizon" / name)
    assert (len(found), manifest.table.action_kind) == (rows, kind)
    if kind == "parametric":
        assert all(
            each["possible_actions"][each["action_index"]] == each["action"] for each in found
        )


@pytest.mark.parametrize(("name", "clicks"), [("men_bts.csv.gz", 69), ("men_random.csv.gz", 46)])
def test_the_open_bandit_samples(build, shared_data, name, clicks):
    columns = {"action": "item_id", "reward": "click", "action_probability": "propensity_score"}
    columns["state_features"] = ["position", "user*"]
    found, manifest = build(
        shared_data / "open-bandit" / name, {"one_step": True, "columns": columns}
    )
    assert (len(found), sum(each["reward"] for each in found)) == (10_000, clicks)
    assert len(manifest.table.actions) == 34
    assert list(manifest.table.state_features.values()).count("text") == 4
