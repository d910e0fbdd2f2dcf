"""Spark gives what the local engine gives. A job takes seconds, so each case holds many things."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from reagent_lite.errors import InputError
from reagent_lite.timeline import build_timeline
from tests.timeline.logs import as_csv, as_jsonl, as_table, episode, read, row, write
from tests.timeline.test_checks import BAD_ROWS, with_bad_row
from tests.timeline.test_feedback import service_folder
from tests.timeline.test_formats import SAVED, odd_rows, typed_table

WORKFLOW = Path(__file__).resolve().parents[2] / "workflows" / "timeline.py"

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")


def assert_same(local, other):
    assert read(other) == read(local)
    manifests = [(folder / "_manifest.json").read_text() for folder in (local, other)]
    assert manifests[1].partition('"files"')[0] == manifests[0].partition('"files"')[0]


@pytest.fixture
def both(spark, tmp_path):
    def run(logs, settings=None, *, spark_logs=None, scheme=""):
        build_timeline(logs, tmp_path / "local", settings=settings)
        output = f"{scheme}{tmp_path / 'spark'}"
        manifest = build_timeline(spark_logs or logs, output, engine="spark", settings=settings)
        assert_same(tmp_path / "local", tmp_path / "spark")
        assert spark.conf.get("spark.sql.session.timeZone") == "America/New_York"
        assert not spark.catalog.listTables("default", "reagent_lite*")
        return manifest

    return run


def test_every_check_sets_the_same_episodes_aside(both, tmp_path):
    rows = [each for name, (change, *_) in BAD_ROWS.items() for each in with_bad_row(name, change)]
    rows += [*with_bad_row("after", {"terminal": True}), *episode("good", 3, action=None)]
    rows += [*odd_rows() * 2, row("n", 0, 1.0, state_features={"x": float("nan"), "d": "30d"})]
    glued = as_jsonl([row("glued", 0)]).strip() + as_jsonl([row("glued", 1)])
    logs = write(tmp_path / "odd [1] %41" / "logs.jsonl", f"\n{as_jsonl(rows)}{glued}")
    counts = both(logs, {"logs.bad_episodes": "set_aside"}).counts
    assert sum(counts.set_aside.values()) == len(BAD_ROWS) + 2 and counts.not_kept["repeat"] == 1
    local, other = (
        pd.read_parquet(tmp_path / name / "_set_aside.parquet").sort_values("row")
        for name in ("local", "spark")
    )
    for name in ("file", "row", "reason", "mdp_id"):
        assert other[name].fillna("").tolist() == local[name].fillna("").tolist()
    # Of two rows that conflict, either may be the one that names the column.
    named = [each[["reason", "column"]].value_counts().to_dict() for each in (local, other)]
    assert named[1] == named[0]


def test_saved_files_are_read_alike(both, tmp_path):
    names = ["bzip2", "zstd", "windows-1252", "title", "words", "bom and crlf", "two files in one"]
    names += ["month first", "other dates", "offsets", "thousands", "semicolons and decimal commas"]
    for number, name in enumerate(names):
        suffix = {"bzip2": ".bz2", "zstd": ".zst"}.get(name, "")
        write(tmp_path / "logs" / f"{number}.csv{suffix}", SAVED[name])
    counts = both(tmp_path / "logs").counts
    assert (counts.transitions, counts.not_kept) == (3, {"repeat": 3 * len(names) - 3})


def test_the_services_folder_through_uris(both, tmp_path):
    logs = service_folder(tmp_path / "log")
    settings = {"feedback.window": "1m", "episodes.idle_timeout": "1m"}
    counts = both(logs, settings, spark_logs=f"file://{logs}", scheme="file://").counts
    assert counts.not_kept["held_back"] == 2 and counts.feedback["used"] == 2
    with pytest.raises(InputError, match="did not write"):
        build_timeline(logs, f"file://{logs}", engine="spark")


def test_one_step_rows_with_candidates_get_the_same_ids(both, tmp_path):
    offers = [{"price": 1.5, "brand": "x"}, {"price": 2}]
    rows = [
        {
            "state_features.n": n % 9,
            "action": offers[n % 2],
            "possible_actions": offers,
            "reward": n,
        }
        for n in range(90)
    ]
    write(tmp_path / "logs" / "a.csv", rows)
    write(tmp_path / "logs" / "b.csv.gz", gzip.compress(as_csv(rows[:5]).encode()))
    assert both(tmp_path / "logs", {"one_step": True}).counts.episodes == 95


def test_a_catalog_table(both, spark, tmp_path):
    table = typed_table().set_column(1, "sequence_number", pa.array([3, 5]))
    logs = write(tmp_path / "logs.parquet", table)
    spark.read.parquet(str(logs)).createOrReplaceTempView("decisions")
    both(logs, spark_logs="decisions")
    assert spark.table("decisions").count() == 2


def map_table(rows):
    maps = [list(each["state_features"].items()) for each in rows]
    return as_table(rows).set_column(
        2, "state_features", pa.array(maps, pa.map_(pa.string(), pa.float64()))
    )


def test_a_wide_map_whose_first_rows_mislead(both, tmp_path):
    times = pd.date_range("2024-01-01", periods=120, freq="s", unit="ns")
    rows = [row("e", 0, state_features={f"f{n}": n for n in range(101)}) for _ in times]
    rows[-1]["state_features"] = {f"f{n}": -n for n in range(1, 102)}
    table = map_table(rows).set_column(1, "sequence_number", pa.array(times))
    assert len(both(write(tmp_path / "logs.parquet", table)).table.state_features) == 102


def submit(pyspark, master, *arguments):
    home = Path(pyspark.__file__).parent
    environment = {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    # The executors' Python does not exist: the job must not need one.
    environment |= {"PYSPARK_DRIVER_PYTHON": sys.executable, "PYSPARK_PYTHON": "/no/python"}
    command = [
        home / "bin" / "spark-submit",
        "--master",
        master,
        "--conf",
        "spark.ui.enabled=false",
    ]
    for process in ("driver", "executor"):  # short jobs gain nothing from the slow compiler
        command += ["--conf", f"spark.{process}.extraJavaOptions=-XX:TieredStopAtLevel=1"]
    command += ["--conf", "spark.sql.shuffle.partitions=4", WORKFLOW, *arguments]
    return subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def test_spark_submit_refuses_a_bad_row_by_its_place(pyspark, tmp_path):
    logs = write(tmp_path / "logs.parquet", with_bad_row("bad", {"action_probability": 25}))
    done = submit(pyspark, "local[2]", logs, "--output", tmp_path / "out")
    said = done.stdout + done.stderr
    assert done.returncode == 2 and "Traceback" not in said
    assert "logs.parquet, row 2 (episode 'bad', sequence_number 1): action_probability" in said
    assert [path.name for path in tmp_path.iterdir()] == ["logs.parquet"]


def test_spark_submit_with_separate_executors(pyspark, tmp_path):
    for day in range(3):
        rows = [
            row(f"e{n}", day, state_features={"x": n, "y": day}) for n in range(40) if n % 4 != day
        ]
        write(tmp_path / "logs" / f"ds=2024-01-0{day + 1}" / "part-0.parquet", map_table(rows))
    limit = "logs.ds_start=2024-01-02"
    master = "local-cluster[2,1,1024]"
    done = submit(
        pyspark, master, tmp_path / "logs", "--output", tmp_path / "spark", "--set", limit
    )
    assert done.returncode == 0, done.stdout + done.stderr
    manifest = build_timeline(
        tmp_path / "logs", tmp_path / "local", settings={"logs.ds_start": "2024-01-02"}
    )
    assert_same(tmp_path / "local", tmp_path / "spark")
    assert (manifest.counts.transitions, manifest.counts.began_earlier) == (60, 30)
