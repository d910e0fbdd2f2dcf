"""Spark gives what the local engine gives. A job takes seconds, so each case holds many things."""

import gzip
import itertools
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import time, timedelta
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

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
]


def assert_same(local, other):
    assert read(other) == read(local)
    manifests = [(folder / "_manifest.json").read_text() for folder in (local, other)]
    assert manifests[1].partition('"files"')[0] == manifests[0].partition('"files"')[0]


@pytest.fixture
def both(spark, tmp_path, caplog):
    """Builds on both engines and compares. `on_driver` counts the sources that Spark may leave."""

    def run(logs, settings=None, *, spark_logs=None, root=tmp_path, on_driver=0):
        caplog.set_level(logging.INFO, "reagent_lite")
        build_timeline(logs, tmp_path / "local", settings=settings)
        output = f"{root}/spark"
        manifest = build_timeline(spark_logs or logs, output, engine="spark", settings=settings)
        assert_same(tmp_path / "local", tmp_path / "spark")
        assert spark.conf.get("spark.sql.session.timeZone") == "America/New_York"
        assert not spark.catalog.listTables("default", "reagent_lite*")
        left = [message for message in caplog.messages if message.startswith("The driver reads")]
        assert on_driver is None or len(left) == on_driver, left
        return manifest

    return run


def test_every_check_sets_the_same_episodes_aside(both, tmp_path):
    rows = [each for name, (change, *_) in BAD_ROWS.items() for each in with_bad_row(name, change)]
    rows += [*with_bad_row("after", {"terminal": True}), *episode("good", 3, action=None)]
    rows += [*odd_rows() * 2, row("n", 0, 1.0, state_features={"x": float("nan"), "d": "30d"})]
    glued = as_jsonl([row("glued", 0)]).strip() + as_jsonl([row("glued", 1)])
    logs = write(tmp_path / "odd [1] %41" / "logs.jsonl", f"\n{as_jsonl(rows)}{glued}")
    counts = both(logs, {"logs.bad_episodes": "set_aside"}, on_driver=1).counts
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
    counts = both(tmp_path / "logs", on_driver=None).counts
    assert (counts.transitions, counts.not_kept) == (3, {"repeat": 3 * len(names) - 3})


def test_the_services_folder_through_uris(both, spark, tmp_path):
    spark.conf.set("fs.viewfs.mounttable.cluster.link./data", tmp_path.as_uri())
    root = "viewfs://cluster/data"  # a file system that only Hadoop's client knows
    logs = service_folder(tmp_path / "log")
    settings = {"feedback.window": "1m", "episodes.idle_timeout": "1m"}
    counts = both(logs, settings, spark_logs=f"{root}/lo{{g,x}}", root=root).counts
    assert counts.not_kept["held_back"] == 2 and counts.feedback["used"] == 2
    with pytest.raises(InputError, match="did not write"):
        build_timeline(logs, f"{root}/log", engine="spark")


def test_one_step_rows_with_candidates_get_the_same_ids(both, tmp_path):
    offers = [{"price": 1.5, "brand": "x"}, {"price": 2}]
    rows = [
        {
            "state_features.n": n % 9,
            "state_features.city": ["Oslo", "NULL", "none"][n % 3],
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


def test_a_wide_map_whose_first_rows_mislead(both, tmp_path, monkeypatch):
    monkeypatch.setattr("reagent_lite.timeline.spark.scan.SAMPLE_ROWS", 100)
    times = pd.date_range("2024-01-01", periods=120, freq="s", unit="ns")
    rows = [row("e", 0, state_features={f"f{n}": n for n in range(101)}) for _ in times]
    rows[-1]["state_features"] = {f"f{n}": -n for n in range(1, 102)}
    table = map_table(rows).set_column(1, "sequence_number", pa.array(times))
    assert len(both(write(tmp_path / "logs.parquet", table)).table.state_features) == 102


def test_plain_and_messy_sources_together_while_the_parallelism_changes(
    both, spark, tmp_path, monkeypatch
):
    monkeypatch.setattr("reagent_lite.timeline.spark.scan.SAMPLE_BYTES", 200)
    monkeypatch.setattr("reagent_lite.timeline.spark.scan._FEW_FILES", 1)
    for day, suffix in enumerate(["jsonl", "csv", "parquet", "jsonl", "parquet"], 1):
        rows = [
            row("u", 0, state_features={"x": n}, reward=day, action_probability=0.5)
            for n in range(20 * day)
        ]
        if suffix == "csv":  # only its last row shows that it needs the driver
            rows[-1]["reward"] = "2,0"
        elif suffix == "jsonl":
            rows[-1]["state_features"]["late"] = "key"
        rows[5]["action_probability"] = 7
        write(tmp_path / "logs [1] %41" / f"ds=2024-01-0{day}" / f"part-0.{suffix}", rows)

    # Spark packs files into tasks by the number of cores, which changes as executors come and go.
    cores, sql = itertools.cycle([1, 12, 3]), type(spark).sql

    def sql_on_other_cores(session, query):
        session.conf.set("spark.sql.leafNodeDefaultParallelism", next(cores))
        return sql(session, query)

    monkeypatch.setattr(type(spark), "sql", sql_on_other_cores)
    settings = {"one_step": True, "logs.bad_episodes": "set_aside"}
    try:
        both(tmp_path / "logs [1] %41", settings, on_driver=1)
    finally:
        spark.conf.unset("spark.sql.leafNodeDefaultParallelism")
    assert all(each["ds"] == f"2024-01-0{each['reward']:.0f}" for each in read(tmp_path / "spark"))
    local, other = (
        pd.read_parquet(tmp_path / name / "_set_aside.parquet", columns=["file", "row"])
        for name in ("local", "spark")
    )
    assert sorted(other.to_numpy().tolist()) == sorted(local.to_numpy().tolist())
    assert len(other) == 5


def test_weights_copies_and_a_far_reward_without_features(both, tmp_path):
    rows = [
        {"decision_id": f"d{n}", "arm": n % 2, "reward": n % 3, "kept_one_in": 1 + n % 4}
        for n in range(40)
    ]
    rows[7]["reward"] = 1.7e9
    columns = {"state_features": [], "action": "arm", "weight": "kept_one_in"}
    settings = {"one_step": True, "columns": columns, "logs.action_probability": 0.5}
    manifest = both(write(tmp_path / "logs.parquet", rows + rows[:3]), settings)
    assert manifest.counts.not_kept == {"repeat": 3} and manifest.format_version == 2
    assert "logs.parquet, row 8" in manifest.warnings[0]


def test_vectors_and_structs_in_parquet(both, tmp_path):
    rows = [
        row("e", n, [0.5 * n, 1.0], state_features={"user": {"age": n, "city": "a`b"}, "v": [n, 2]})
        for n in range(3)
    ]
    table = both(write(tmp_path / "logs.parquet", rows)).table
    assert list(table.state_features) == ["user.age", "user.city", "v.0", "v.1"]
    assert table.action_kind == "continuous"


def test_a_carried_column_of_a_type_that_spark_lacks_does_not_stop_it(spark, tmp_path):
    carried = {"opens": [time(9, 30)], "wait": timedelta(seconds=2), "nothing": [None]}
    table = as_table([row("e", 0, shop=carried)])
    table = table.append_column("count", pa.array([2**63], pa.uint64()))
    build_timeline(write(tmp_path / "logs.parquet", table), tmp_path / "out", engine="spark")
    (found,) = read(tmp_path / "out")
    assert found["shop"] == {"opens": ["09:30:00.000000"], "wait": 2, "nothing": [None]}
    assert found["count"] == 2**63


def test_another_thread_leaves_the_callers_session_running(spark, tmp_path):
    logs = write(tmp_path / "logs.parquet", [{"no": "logs"}])
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="no column"):
        pool.submit(build_timeline, logs, tmp_path / "out", engine="spark").result()
    assert spark.sql("SELECT 1").first()[0] == 1


def test_an_old_version_is_refused_by_name(pyspark, spark, tmp_path, monkeypatch):
    logs = write(tmp_path / "logs.parquet", episode("e", 1))
    monkeypatch.setattr(spark, "version", "3.5.1")
    with pytest.raises(InputError, match=r"needs Spark 4\.0 or later, and this is Spark 3\.5\.1"):
        build_timeline(logs, tmp_path / "out", engine="spark")
    monkeypatch.setattr(pyspark, "__version__", "3.4.0")
    with pytest.raises(InputError, match=r"this is pyspark 3\.4\.0"):
        build_timeline(logs, tmp_path / "out", engine="spark")


CONNECT_CLIENT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pyspark import SparkContext
from pyspark.sql import SparkSession
from reagent_lite import build_timeline

address, logs, feedback, output = sys.argv[1:]
spark = SparkSession.builder.remote(address).getOrCreate()
spark.read.parquet(logs).createTempView("decisions")
with ThreadPoolExecutor(1) as pool:
    pool.submit(build_timeline, "decisions", output, engine="spark", feedback=feedback).result()
assert spark.table("decisions").count() == 3
assert SparkContext._jvm is None
"""


def test_spark_connect(spark, tmp_path):
    rows = [each | {"decision_id": str(n)} for n, each in enumerate(episode("e", 3))]
    logs = write(tmp_path / "logs.parquet", rows)
    late = write(tmp_path / "late" / "a.csv", [{"decision_id": "1", "reward": 5}])
    build_timeline(logs, tmp_path / "local", feedback=late)
    build_timeline(logs, tmp_path / "spark")  # to be replaced
    address = f"sc://127.0.0.1:{spark.conf.get('spark.connect.grpc.binding.port')}"
    arguments = [address, logs, f"file://{tmp_path}/l*e/*.csv", f"file://{tmp_path}/spark"]
    command = [sys.executable, "-c", CONNECT_CLIENT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    assert_same(tmp_path / "local", tmp_path / "spark")
    assert not list(tmp_path.glob(".*")) and not list(tmp_path.glob("spark/_scratch"))


def test_a_client_without_a_jvm_replaces_a_folder_by_its_uri(pyspark, tmp_path):
    from reagent_lite.timeline.spark.storage import Storage

    build_timeline(write(tmp_path / "logs.jsonl", episode("e", 1)), tmp_path / "out")
    storage, target = Storage(spark=None), f"local://{tmp_path}/out"  # Arrow's own scheme
    with storage.atomic_folder(target) as folder:
        storage.files.upload(tmp_path / "logs.jsonl", f"{folder}/new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["logs.jsonl", "new", "out"]
    with pytest.raises(InputError, match="did not write"):
        storage.atomic_folder(target).__enter__()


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


def test_times_lists_of_ids_and_an_item_table(both, tmp_path):
    pd.DataFrame({"item_id": ["a", "b"], "price": [1.5, 2]}).to_csv(tmp_path / "items.csv")
    state = {"seen": pd.Timestamp("2024-01-31 10:00", tz="UTC"), "tags": ["x", "y"]}
    rows = {"state_features": [state, state | {"tags": []}], "action": ["a", "b"], "reward": 1.0}
    pd.DataFrame(rows | {"possible_actions": [["a", "b"]] * 2}).to_parquet(
        tmp_path / "logs.parquet"
    )
    settings = {"one_step": True, "items.path": tmp_path / "items.csv"}
    table = both(tmp_path / "logs.parquet", settings, on_driver=1).table
    assert (table.times, table.id_lists, table.item_key) == (["seen"], ["tags"], "item_id")
    assert (tmp_path / "spark/_items.json").read_text() == (
        tmp_path / "local/_items.json"
    ).read_text()
