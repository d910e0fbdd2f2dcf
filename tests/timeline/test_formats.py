"""Files as people save them give the result of the clean file, or a message with the cause."""

import bz2
import csv
import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from reagent_lite.timeline import build_timeline
from reagent_lite.timeline.ingest import text
from reagent_lite.timeline.ingest.files import local_file
from tests.timeline.logs import as_csv, as_jsonl, column, read, row, write

CLEAN = """\
mdp_id,sequence_number,state_features.x,state_features.city,state_features.vip,action,reward,terminal
007,2024-01-13 10:00:00,1234.5,Zürich,true,send,1.5,false
007,2024-02-01 15:30:00,-0.25,New York,false,none,0,true
NA,2024-02-02 09:00:00,,,true,send,-2,false
"""
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = (
    CLEAN.replace(",", ";")
    .replace("1234.5", "1.234,5")
    .replace("0.25", "0,25")
    .replace("1.5", "1,5")
)


def dated(*dates):
    result = CLEAN
    for old, new in zip(
        ("2024-01-13 10:00:00", "2024-02-01 15:30:00", "2024-02-02 09:00:00"), dates, strict=True
    ):
        result = result.replace(old, new)
    return result


SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": GERMAN,
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-0.25", "\u22120.25"),
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "title": "sep=,\nDecisions, by action\n\n" + CLEAN,
    "empty rows": f"{HEADER}\n\n  \n{BODY},,,,,,,\n",
    "header": HEADER.upper().replace("MDP_ID", " Mdp Id ") + "\n" + BODY,
    "spaces": CLEAN.replace(",", ", ").replace("New York", '"New York" '),
    "two files in one": CLEAN.replace("\nNA", f"\n{HEADER}\nNA"),
    "two files with marks": f"\ufeff{CLEAN}".replace("\nNA", f"\n\ufeff{HEADER}\nNA"),
    "words": CLEAN.replace("true,send", "YES,send")
    .replace("false\n", "0\n")
    .replace(",,,", ",NA,NA,"),
    "gzip": gzip.compress(CLEAN[:150].encode()) + gzip.compress(CLEAN[150:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "day first": dated("13/01/2024 10:00", "01/02/2024 15:30", "2/2/2024 9:00"),
    "month first": dated("1/13/24 10:00 AM", "2/1/24 3:30 PM", "2/2/24 9:00 am"),
    "other dates": dated("13.01.2024 10:00", "1 Feb 2024 15:30:00 UTC", '"February 2, 2024 09:00"'),
    "offsets": dated("2024-01-13T15:30:00+0530", "2024/02/01 10:30-05", "20240202T090000Z"),
    "spreadsheet days": dated("45304.416666667", "45323.645833333", "45324.375"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    build_timeline(write(folder / "logs.csv", CLEAN), folder / "out")
    return read(folder / "out")


def test_the_clean_file(clean):
    assert column(clean, "mdp_id") == ["007", "007", "NA"]
    assert column(clean, "action") == ["send", "none", "send"]
    assert clean[0]["state_features"] == {"city": "Zürich", "vip": True, "x": 1234.5}
    assert clean[2]["state_features"] == {"city": None, "vip": True, "x": None}
    assert clean[1]["sequence_number"] == datetime(2024, 2, 1, 15, 30, tzinfo=UTC)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_result_of_the_clean_one(build, clean, name):
    assert build(SAVED[name], name="Logs.CSV")[0] == clean


def test_blocks_may_end_anywhere(tmp_path):
    for encoding in ("utf-16", "utf-8"):
        path = write(tmp_path / "logs.csv", CLEAN.replace("\n", "\r\n").encode(encoding))
        for size in (3, 7, 16):
            blocks = text.blocks(local_file(path), encoding, size)
            assert b"".join(block.text for block in blocks).decode() == CLEAN


def test_ambiguous_dates_name_the_setting(build, refusal):
    unclear = dated("01/02/2024", "03/02/2024", "04/02/2024")
    assert "logs.date_order" in refusal(unclear, name="logs.csv")
    found, _ = build(unclear, {"logs.date_order": "day_first"}, name="logs.csv")
    assert found[0]["time_diff"] == 2 * 86400


def test_an_ambiguous_comma_names_the_setting(build, refusal):
    unclear = as_csv([{**row("a", 0), "state_features": {"x": 1}, "reward": "1,234"}])
    assert "logs.decimal" in refusal(unclear, name="logs.csv")
    assert build(unclear, {"logs.decimal": "comma"}, name="logs.csv")[0][0]["reward"] == 1.234
    assert build(unclear, {"logs.decimal": "point"}, name="logs.csv")[0][0]["reward"] == 1234


def flat(**features):
    length = len(next(iter(features.values())))
    return [
        {"mdp_id": "e", "sequence_number": n, "action": "a", "reward": 0}
        | {f"state_features.{name}": values[n] for name, values in features.items()}
        for n in range(length)
    ]


def test_a_type_is_decided_from_all_rows(build):
    late_text = ["1", "2.50"] * 500 + ["30d"] * 1500
    rows = flat(code=late_text, late_fraction=[1] * 2499 + [0.5], late=[None] * 2499 + ["x"])
    found, manifest = build(rows, name="logs.csv")
    assert manifest.table.state_features == {
        "code": "text",
        "late": "text",
        "late_fraction": "number",
    }
    assert found[1]["state_features"]["code"] == "2.50"
    assert found[-1]["state_features"]["late_fraction"] == 0.5


def test_codes_stay_text(build, refusal):
    rows = flat(
        zip=["02134", "10001", "94110"], region=["NA", "EU", "APAC"], rooms=["1", "2", "3+"]
    )
    assert "logs.feature_types.rooms=text" in refusal(rows, name="logs.csv")
    found, _ = build(rows, {"logs.feature_types.rooms": "text"}, name="logs.csv")
    assert found[0]["state_features"] == {"region": "NA", "rooms": "1", "zip": "02134"}


def test_quoted_numbers_are_never_read_in_silence(build):
    rows = flat(tier=["1", "2"], score=["0.5", "1.25"], mixed=[1, "2"], gone=[float("nan"), "a"])
    found, manifest = build(rows)
    assert found[0]["state_features"] == {"gone": None, "mixed": 1, "score": 0.5, "tier": "1"}
    assert ["'score'" in each or "'tier'" in each for each in manifest.warnings] == [True, True]


ODD_NAMES = [
    "a'b",
    'a"b',
    "a`b",
    "a.b",
    "a b",
    "A b",
    "<script>",
    "${env:HOME}",
    "a\\",
    "{rows}",
    "é",
]


def odd_rows():
    features = {name: float(n) for n, name in enumerate(ODD_NAMES)}
    return [row("it's", 0, "'; DROP", state_features=features, **{'b`;" c': "kept"})]


@pytest.mark.parametrize("name", ["logs.jsonl", "logs.csv", "logs.parquet"])
def test_users_names_stay_text(build, name):
    (found,), _ = build(odd_rows(), name=f"odd [1] {{x}}/{name}")
    assert {key: found[key] for key in odd_rows()[0]} == odd_rows()[0]


def test_other_columns_are_carried_and_never_features(build):
    target = {"z": 0.75, "a": 0.25}
    rows = [row("e", 0, target=target, outcome=3), row("e", 1, target={"b": 1}, outcome=4)]
    for logs, name in ((rows, "logs.jsonl"), (rows, "logs.csv"), (pd.DataFrame(rows), "")):
        found, manifest = build(logs, name=name)
        assert list(json.loads(found[0]["target"]).items()) == list(target.items())
        assert int(found[1]["outcome"]) == 4 and list(manifest.table.state_features) == ["x"]


def test_a_flat_table_with_its_own_names(build):
    rows = [
        {
            "User": 7,
            "t": 1,
            "age": 30,
            "f_a": 1,
            "next_age": 31,
            "item": 3.0,
            "action": "x",
            "paid": 2,
        }
    ]
    names = {"mdp_id": "user", "sequence_number": "t", "action": "item", "reward": "paid"}
    names |= {"state_features": ["age", "f_*"], "next_state_features": ["next_*"]}
    (found,), _ = build(rows, {"columns": names}, name="logs.csv")
    assert (found["mdp_id"], found["action"], found["log_action"]) == ("7", "3", "x")
    assert found["next_state_features"] == {"age": 31, "f_a": None}


def test_what_pandas_writes_and_holds(build):
    frame = pd.DataFrame(
        {
            "mdp_id": pd.Categorical(["e", "e", "e"]),
            "sequence_number": pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-03"]).as_unit(
                "ns"
            ),
            "state_features": [
                {"x": 1.5, "on": True, "c": "u"},
                {"x": np.nan, "on": False},
                {"c": None},
            ],
            "action": [1, 0, None],
            "possible_actions": [[0, 1], [0, 1], []],
            "reward": np.float32([1, 2, 0]),
        }
    )
    found, _ = build(frame)
    assert column(found, "action") == ["1", "0"] and found[0]["time_diff"] == 86400
    assert found[1]["state_features"] == {"c": None, "on": False, "x": None}
    assert build(frame.to_csv(), name="logs.csv")[0] == found
    assert build(frame.set_index("mdp_id"))[0] == found


def typed_table():
    maps = pa.array([[(10, 0.5), (2, float("nan"))], [(2, 1.0)]], pa.map_(pa.int64(), pa.float32()))
    return pa.table(
        {
            "mdp_id": pa.array([2**60 + 1] * 2, pa.int64()),
            "sequence_number": pa.array([10**18, 10**18 + 1000], pa.timestamp("ns", "Asia/Tokyo")),
            "state": maps,
            "action": pa.array(["a", "b"], pa.large_string()).dictionary_encode(),
            "reward": [Decimal("1.50"), Decimal("-2.25")],
            "propensity": pa.array([0.5, None], pa.float32()),
            "terminal": pa.array([0, 1], pa.int8()),
            "ds": [date(2024, 1, 31)] * 2,
            "target": pa.array([[("b", 1.0), ("a", 0.0)]] * 2, pa.map_(pa.string(), pa.float64())),
        }
    )


def test_arrow_types(build, tmp_path):
    found, _ = build(write(tmp_path / "logs.parquet", typed_table()))
    assert column(found, "state_features") == [{"10": 0.5, "2": None}, {"10": None, "2": 1}]
    first = found[0]
    assert (first["mdp_id"], first["reward"], first["time_diff"]) == (str(2**60 + 1), 1.5, 1e-6)
    assert (first["ds"], first["target"]) == ("2024-01-31", [("b", 1), ("a", 0)])
    assert build(typed_table().to_reader())[0] == found


def test_folders_and_globs_read_each_file_once(build, tmp_path):
    write(tmp_path / "logs" / "a.jsonl", [row("e", 0, propensity=0.5)])
    write(
        tmp_path / "logs" / "deep" / "b.csv",
        as_csv([row("e", 1, action_probability=0.25)], quoting=csv.QUOTE_ALL),
    )
    write(tmp_path / "logs" / "README.md", "# Logs")
    write(tmp_path / "logs" / "_SUCCESS", "")
    build_timeline(tmp_path / "logs", tmp_path / "logs" / "transitions")
    found, manifest = build((tmp_path / "logs", tmp_path / "logs" / "*.jsonl"))
    assert column(found, "action_probability") == [0.5, 0.25] and manifest.counts.rows_read == 2
    assert "README.md" in manifest.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("logs.csv", "", "is empty"),
        ("logs.csv", HEADER, "is empty"),
        ("logs.csv", CLEAN.replace("reward", "rewrad"), "Is it 'rewrad'? Set columns.reward"),
        ("logs.csv", CLEAN.replace("terminal", "action"), "two columns named 'action'"),
        ("logs.csv", CLEAN + "x,2024-02-03", "line 5"),
        ("logs.csv", CLEAN.replace(",true\n", ',"true\n'), "line 3: a quote is not closed"),
        ("logs.csv", ("üü" + CLEAN).encode() + b"\xff\n", "logs.encoding"),
        ("logs.csv.gz", gzip.compress(CLEAN.encode())[:-30], "Cannot read"),
        ("logs.parquet", b"PAR1 and then nothing", "Cannot read"),
        ("logs.xlsx", b"PK\x03\x04", "Excel"),
        ("logs.jsonl", as_jsonl([row("e", 0)]).strip() + as_jsonl([row("e", 1)]), "line 1"),
        ("logs.jsonl", [{"mdp_id": "e"}], "no column 'sequence_number'"),
        ("logs.jsonl", [row("e", 0, state_features={})], "state_features is empty"),
        ("logs.jsonl", [row("e", 0, None)], "no transitions"),
        ("logs.parquet", [row("e", 0, state_features=["a"])], "should hold a map"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused(refusal, name, content, words):
    assert words in refusal(content, name=name)


def test_a_table_that_is_no_log_is_refused_by_its_header_and_not_by_a_row(refusal, tmp_path):
    items = write(tmp_path / "items.csv", ",item,price\n0,0,1.5\n1,1,2.5\n")
    assert "'item', 'price'" in refusal(items)
