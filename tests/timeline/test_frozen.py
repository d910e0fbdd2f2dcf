"""Logs that a release loaded still give the same transitions, on both engines.

frozen.tar.xz has a folder for each case: the files in `input`, the arguments in `call.json`, and
what the release wrote in `expected`. tools/freeze_transitions.py makes it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import reagent_lite as rl

ARCHIVE = Path(__file__).with_name("frozen.tar.xz")
WRONG_IN_THE_RELEASE = {
    # It took an episode as ended although it had not been idle for episodes.idle_timeout.
    "the first rule that applies decides",
}
ON_SPARK = [
    "every column in csv",
    "every column in json lines",
    "every column in parquet",
    "feedback in a window",
    "one step by position across files",
]

with tarfile.open(ARCHIVE) as archive:
    CASES = sorted({name.split("/")[0] for name in archive.getnames()} - WRONG_IN_THE_RELEASE)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return folder


def contents(folder):
    """Everything in a folder of transitions that may not change."""
    table = pq.read_table(folder)
    manifest = json.loads((folder / "_manifest.json").read_bytes())
    set_aside = []
    if (folder / "_set_aside.parquet").exists():
        set_aside = pq.read_table(folder / "_set_aside.parquet").to_pylist()
    return {
        "types": [f"{field.name}: {field.type}" for field in table.schema],
        "rows": sorted(
            table.to_pylist(), key=lambda row: (row["mdp_id"], row["sequence_number_ordinal"])
        ),
        "set_aside": sorted((row["row"], row["reason"]) for row in set_aside),
        **{key: value for key, value in manifest.items() if key not in ("settings", "files")},
    }


def check(case, output, engine):
    call = json.loads((case / "call.json").read_bytes())
    logs = [case / "input" / path for path in call["logs"]]
    feedback = call["feedback"] and [case / "input" / path for path in call["feedback"]]
    rl.build_timeline(logs, output, engine=engine, feedback=feedback, settings=call["settings"])
    found, expected = contents(output), contents(case / "expected")
    del expected["warnings"]
    for key in ("schema", "counts"):  # a later version may add keys to these
        found[key] = {name: found[key].get(name) for name in expected[key]}
    for key in expected:
        assert found[key] == expected[key], key


@pytest.mark.parametrize("name", CASES)
def test_the_local_engine_gives_what_the_release_gave(cases, name, tmp_path):
    check(cases / name, tmp_path / "out", "local")


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_SPARK)
def test_spark_gives_what_the_release_gave(spark, cases, name, tmp_path):
    check(cases / name, tmp_path / "out", "spark")
