"""A JSON array, Feather, ORC, Excel, Vowpal Wabbit's dsjson and Minari; never a pickle."""

import gzip
import io
import json
import pickle
import sys
import zipfile
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from gymnasium import spaces
from pyarrow import feather, orc

from tests.timeline.logs import as_jsonl, as_table, column, endings, row, write

ROWS = [
    row("007", 0, "send", state_features={"x": 1.125, "city": "Zürich"}, reward=1.5),
    row("007", 1, "none", state_features={"x": -2.0, "city": 'a "},{" b'}, reward=0.0),
    row("7", 0, "send", state_features={"x": None, "city": None}, reward=-2.25),
]
BAD_THIRD_ROW = [
    each | {"action_probability": p} for each, p in zip(ROWS, [0.5, 1, 25], strict=True)
]


def assert_is_the_log(found):
    assert [{key: each[key] for key in ROWS[0]} for each in found] == ROWS


def saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def arrow_stream(table):
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return stream.getvalue()


SAVERS = {
    "compact.json": lambda rows: json.dumps(rows),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "powershell.json": lambda rows: (
        json.dumps(rows, indent=4, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")
    ),
    "array.json.gz": lambda rows: gzip.compress(b"\xef\xbb\xbf" + json.dumps(rows).encode()),
    "two arrays.json": lambda rows: json.dumps(rows[:1]) + "\n[]\n" + json.dumps(rows[1:]),
    "jq.json": lambda rows: "\n".join(json.dumps(each, indent=2) for each in rows),
    "logs.feather": lambda rows: saved(pd.DataFrame(rows).to_feather),
    "batches.arrow": lambda rows: saved(
        lambda out: feather.write_feather(as_table(rows), out, "zstd", chunksize=2)
    ),
    "stream.arrows": lambda rows: arrow_stream(as_table(rows)),
    "logs.orc": lambda rows: saved(lambda out: orc.write_table(as_table(rows), out)),
    "000000_0": lambda rows: saved(lambda out: orc.write_table(as_table(rows), out)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_the_rows_and_names_a_bad_one(build, refusal, tmp_path, name):
    folder = write(tmp_path / "logs" / name, SAVERS[name](ROWS)).parent
    assert_is_the_log(build(folder)[0])
    assert f"{name}, row 3" in refusal(SAVERS[name](BAD_THIRD_ROW), name=name)


@pytest.mark.parametrize("name", ["logs.feather", "stream.arrows", "logs.orc", "compact.json"])
def test_a_file_that_was_cut_short_is_named(refusal, name):
    content = SAVERS[name](ROWS)
    assert name in refusal(content[: len(content) - 30], name=name)


def test_a_file_only_named_like_another_format_is_read_as_what_it_is(build):
    assert_is_the_log(build(as_jsonl(ROWS), name="logs.json")[0])
    text = "ORCID,action,reward,state_features.x\n0000-1,a,2,1\n"
    assert column(build(text, {"one_step": True}, name="logs.csv")[0], "ORCID") == ["0000-1"]


def test_a_json_array_is_read_as_its_lines_would_be(build):
    rows = [
        row(2**64 + n, 0, state_features={"x": float("nan") if n else 1}, note="é" * 400_000)
        for n in range(4)  # longer than what is read at a time
    ]
    found, _ = build(json.dumps(rows, ensure_ascii=False), name="logs.json")
    assert column(found, "mdp_id") == [str(2**64 + n) for n in range(4)]
    assert found == build(rows)[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "is empty"),
        (f"[\n{json.dumps(ROWS[0])},\n[1]]", "logs.json, line 3: a row should start"),
        (f"[{json.dumps(ROWS[0])}\n{json.dumps(ROWS[1])}]", "logs.json, line 2: a comma"),
        (f"[{json.dumps(ROWS[0])},\n", "ends before its array is closed"),
        ('[\n\n{"mdp_id": oops}]', "logs.json, line 3: the JSON is not valid"),
        ('[{"a": ' + "[" * 100_000, "limit of 64"),
    ],
    ids=["empty", "no object", "no comma", "not closed", "not json", "deep"],
)
def test_a_broken_json_array_is_refused_by_line(refusal, text, words):
    assert words in refusal(text, name="logs.json")


@pytest.mark.parametrize("orient", ["columns", "split", "table"])
def test_pandas_other_json_layouts_are_told_the_right_one(refusal, orient):
    text = pd.json_normalize(ROWS).to_json(orient=orient)
    assert 'orient="records"' in refusal(text, name="logs.json")


def test_feedback_may_come_in_these_formats_too(build, tmp_path):
    rows = [row("e", step, decision_id=f"d{step}") for step in range(2)]
    write(tmp_path / "late" / "a.json", json.dumps([{"decision_id": "d0", "reward": 5}]))
    write(tmp_path / "late" / "b.orc", SAVERS["logs.orc"]([{"decision_id": "d1", "reward": 7}]))
    assert column(build(rows, feedback=tmp_path / "late")[0], "reward") == [5, 7]


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


PICKLERS = {
    "logs.pkl": lambda trap: pickle.dumps(trap, protocol=0),
    "logs.csv": pickle.dumps,
    "logs.pkl.gz": lambda trap: gzip.compress(pickle.dumps(trap)),
    "logs.npy": lambda trap: saved(lambda out: np.save(out, np.array([trap]))),
    "logs.npz": lambda trap: saved(lambda out: np.savez(out, np.array([trap]))),
}


@pytest.mark.parametrize("name", PICKLERS)
def test_a_pickle_is_never_loaded(refusal, tmp_path, name):
    message = refusal(PICKLERS[name](Trap(tmp_path / "loaded")), name=name)
    assert name in message and "pickle" in message and "to_parquet" in message
    assert not (tmp_path / "loaded").exists()


# Excel

HEADER = ["MDP ID", "Sequence Number", "state_features.x", "action", "reward"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for cells in rows:
            sheet.append(cells)
    return saved(book.save)


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_what_pandas_saves_as_a_workbook(build, engine):
    frame = pd.json_normalize(ROWS)
    for table in (frame, frame.set_index(["mdp_id", "sequence_number"])):  # an index merges cells
        stream = io.BytesIO()
        table.to_excel(stream, engine=engine)
        assert_is_the_log(build(stream.getvalue(), name="logs.xlsx")[0])


def test_titles_notes_and_a_sheet_for_each_month(build, refusal):
    sheets = {
        "Summary": [["action", "reward"], ["send", 99]],
        "January": [["Decisions"], [], [None, *HEADER], [None, "a", 0, 1, "send", 1], []],
        "February": [HEADER, ["a", 1, 2, "none", 2], HEADER, ["b", 0, 3, "send", 3]],
        "hidden": [HEADER, ["c", 0, 4, "send", 4]],
    }
    found, manifest = build(workbook(**sheets), name="logs.xlsx")
    assert column(found, "reward") == [1, 2, 3]
    assert any("'January', 'February'" in each for each in manifest.warnings)
    sheets["February"][3][4] = "#DIV/0!"
    message = refusal(workbook(**sheets), name="logs.xlsx")
    assert "logs.xlsx, sheet 'February', row 4" in message and "#DIV/0!" in message


def test_cells_keep_their_types(build):
    names = [f"state_features.{name}" for name in ("x", "on", "born", "at", "took", "city")]
    first = [1.125, True, datetime(1970, 1, 2), time(1, 30), timedelta(days=1), "Oslo"]
    second = [" 2.5", "no", "1970-01-03", None, timedelta(seconds=5), "N/A"]
    rows = [
        ["mdp_id", "sequence_number", "action", "reward", *names],
        [17, datetime(2024, 1, 31, 10), 1, 1.125, *first],
        ["17", "2024-01-31 10:30", "2", "3", *second],
    ]
    found, _ = build(workbook(logs=rows), name="logs.xlsx")
    assert [(each["mdp_id"], each["action"], each["reward"]) for each in found] == [
        ("17", "1", 1.125),
        ("17", "2", 3),
    ]
    assert found[0]["sequence_number"] == datetime(2024, 1, 31, 10, tzinfo=UTC)
    assert found[0]["time_diff"] == 1800
    assert column(found, "state_features") == [
        {"x": 1.125, "on": True, "born": 86400, "at": 5400, "took": 86400, "city": "Oslo"},
        {"x": 2.5, "on": False, "born": 172800, "at": None, "took": 5, "city": None},
    ]


def test_a_number_cell_is_never_read_with_a_decimal_comma(build):
    rows = [HEADER, ["a", 0, 1.125, "send", 1.125], ["a", 1, "3,7", "send", 2]]
    found, _ = build(workbook(logs=rows), {"logs.decimal": "comma"}, name="logs.xlsx")
    assert column(found, "state_features") == [{"x": 1.125}, {"x": 3.7}]
    assert column(found, "reward") == [1.125, 2]


def test_ids_that_the_spreadsheet_rounded_are_pointed_out(build):
    rows = [HEADER, [123456789012345678, 0, 2e15, "send", 1]]
    found, manifest = build(workbook(logs=rows), name="logs.xlsx")
    assert any("rounded the ids" in each for each in manifest.warnings)
    assert found[0]["state_features"] == {"x": 2e15}


def with_formulas(*results):
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        for step, result in enumerate(results):
            sheet.write_row(step + 1, 0, ["a", step, step, "send"])
            sheet.write_formula(step + 1, 4, f"=C{step + 2}*2", value=result)
    return stream.getvalue()


def test_a_formula_counts_by_its_result_and_must_have_one(build, refusal):
    assert column(build(with_formulas(0, 2), name="logs.xlsx")[0], "reward") == [0, 2]
    assert "E2 was never calculated" in refusal(with_formulas(0, 0), name="logs.xlsx")
    no_result = workbook(logs=[HEADER, ["a", 0, 1, "send", 1], ["a", 1, "=C2+1", "send", 1]])
    assert "C3 was never calculated" in refusal(no_result, name="logs.xlsx")


def test_workbooks_that_cannot_be_read(refusal):
    twice = workbook(logs=[[*HEADER, "reward"], ["a", 0, 1, "send", 1, 2]])
    assert "two columns named 'reward'" in refusal(twice, name="logs.xlsx")
    assert "is empty" in refusal(workbook(logs=[]), name="logs.xlsx")
    assert "logs.xlsx is a damaged Excel workbook" in refusal(twice[:-100], name="logs.xlsx")
    assert "Save it as .xlsx" in refusal(b"\xd0\xcf\x11\xe0" + bytes(500), name="logs.xls")
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook")
    assert "logs.xlsx is a damaged Excel workbook" in refusal(stream.getvalue(), name="logs.xlsx")


def test_a_workbook_beside_other_logs_is_listed_and_not_read(build, tmp_path):
    write(tmp_path / "logs" / "logs.xlsx", workbook(logs=[HEADER, ["a", 0, 1, "send", 1]]))
    assert len(build(tmp_path / "logs")[0]) == 1
    write(tmp_path / "logs" / "logs.csv", ROWS)
    found, manifest = build(tmp_path / "logs")
    assert_is_the_log(found)
    assert any("logs.xlsx" in each for each in manifest.warnings)


# Vowpal Wabbit

DRINKS = [{"_tag": name, "i": {"id": name}, "j": [{"hot": name == "tea"}]} for name in "abc"]


def event(name, ranking=(3, 1, 2), chances=(0.1, 0.7, 0.2), **others):
    return {
        "_label_cost": -2.0,
        "_label_probability": chances[0],
        "_label_Action": ranking[0],
        "_labelIndex": ranking[0] - 1,
        "Timestamp": "2021-02-04T16:31:29.2460000Z",
        "EventId": name,
        "a": ranking,
        "c": {"User": [{"age": 30}, {"taste": [0.5, 2]}], "_note": "x", "_multi": DRINKS},
        "p": chances,
        "VWState": {"m": "model-1"},
    } | others


def test_dsjson_needs_no_settings(build):
    events = [event("e1"), event("e2", (2, 3, 1), (0.5, 0.3, 0.2), _label_cost=1.5)]
    found, manifest = build(gzip.compress(as_jsonl(events).encode()), name="log.json.gz")
    assert column(found, "reward") == [2, -1.5]
    assert column(found, "action_index") == [2, 1]
    assert column(found, "action") == [{"i.id": name, "j.hot": False} for name in "cb"]
    assert column(found, "action_probability") == [0.1, 0.5]
    assert column(found, "action_probabilities") == [[0.7, 0.2, 0.1], [0.2, 0.5, 0.3]]
    assert found[0]["state_features"] == {"User.age": 30, "User.taste.0": 0.5, "User.taste.1": 2}
    assert found[0]["timestamp"] == datetime(2021, 2, 4, 16, 31, 29, 246000, tzinfo=UTC)
    assert (found[0]["decision_id"], found[0]["model_version"]) == ("e1", "model-1")
    assert endings(found) == {"e1": "terminal", "e2": "terminal"} and not manifest.table.weighted
    assert column(build(events, {"one_step": True})[0], "reward") == [2, -1.5]


def test_dsjson_weighs_down_sampled_events_and_leaves_out_skipped_ones(build):
    events = [
        event("kept"),
        event("never shown", _skipLearn=True),
        {"EventId": "kept", "RewardValue": 1},
        event("sampled", pdrop=0.75, _skipLearn=False),
    ]
    found, manifest = build(events, name="log.dsjson")
    assert {each["mdp_id"]: each["sample_weight"] for each in found} == {"kept": 1, "sampled": 4}
    assert any("2 lines are left out" in each for each in manifest.warnings)


def test_dsjson_without_candidates_or_with_a_continuous_action(build):
    (found,), _ = build([event("e", c={"x": 1, "_text": "to be"})])
    assert (found["action"], found["possible_actions"]) == ("3", ["1", "2", "3"])
    assert found["state_features"] == {"x": 1, "_text.to": 1, "_text.be": 1}
    label = {"cost": 0.5, "pdf_value": 2.5, "action": 185.5}
    (found,), _ = build([{"_label_ca": label, "EventId": "e", "c": {"x": 1}}])
    assert (found["action"], found["action_probability"]) == ({"action": 185.5}, 2.5)
    assert found["reward"] == -0.5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_labelIndex": 0}, "_label_Action is 3 and _labelIndex is 0"),
        ({"a": [3, 0, 1]}, "action 0 is not among the 3 candidates"),
        ({"p": [0.5]}, "`p` has 1 probabilities"),
        ({"pdrop": 1}, "pdrop is 1"),
        ({"pdrop": "half"}, "wrong type"),
        ({"_label_probability": 10}, "action_probability"),
    ],
)
def test_a_bad_event_is_named_by_line_or_set_aside(build, refusal, change, words):
    text = as_jsonl([event("good"), event("no", _skipLearn=True)]) + "\n"
    text += as_jsonl([event("bad", **change)])
    message = refusal(text)
    assert "logs.jsonl, line 4" in message and words in message
    found, manifest = build(text, {"logs.bad_episodes": "set_aside"})
    assert column(found, "mdp_id") == ["good"] and manifest.counts.not_kept == {"set_aside": 1}


def test_events_with_slots_are_slates(refusal):
    outcomes = [{"_label_cost": 0, "_a": [1, 0], "_p": [0.5, 0.5]}]
    slate = {"EventId": "e", "c": {"_multi": DRINKS, "_slots": [{}]}, "_outcomes": outcomes}
    assert "Slates are not supported" in refusal([slate])


def test_vowpal_wabbits_own_sample(build, shared_data):
    found, _ = build(shared_data / "vowpal-wabbit" / "dsjson_cb.json")
    assert (len(found), sum(column(found, "reward"))) == (23, 12)
    for each in found:
        chance = each["action_probabilities"][each["action_index"]]
        assert each["action_probability"] == pytest.approx(chance)


# Minari


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    """Saves two episodes of two steps: the first terminates and the second is truncated."""
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def save(observation_space, observations, action_space, actions, data_format="hdf5"):
        episodes = [
            minari.data_collector.EpisodeBuffer(
                observations=observations,
                actions=actions,
                rewards=[1.0, -0.5],
                terminations=[False, ended],
                truncations=[False, not ended],
            )
            for ended in (True, False)
        ]
        with pytest.warns(UserWarning):  # of the missing author and the like
            minari.create_dataset_from_buffers(
                "toy/walk-v0",
                episodes,
                observation_space=observation_space,
                action_space=action_space,
                data_format=data_format,
            )
        return tmp_path / "minari" / "toy" / "walk-v0"

    return save


POSITIONS = (spaces.Box(-9, 9, (2,)), np.float32([[0, 0.5], [1, 1.5], [2, 2.5]]))
CHOICES = (spaces.Discrete(3, start=-1), np.array([1, -1]))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_minari_data_set(build, minari_dataset, data_format):
    folder = minari_dataset(*POSITIONS, *CHOICES, data_format)
    found, manifest = build(folder)
    assert endings(found) == {"toy/walk-v0/0": "terminal", "toy/walk-v0/1": "truncated"}
    assert column(found, "action") == ["1", "-1"] * 2 and column(found, "reward") == [1, -0.5] * 2
    assert column(found[2:], "state_features") == [{"0": 0, "1": 0.5}, {"0": 1, "1": 1.5}]
    assert found[3]["next_state_features"] == {"0": 2, "1": 2.5}
    assert manifest.table.actions == ["-1", "0", "1"]
    assert build(folder / "data")[0] == build(folder.parents[1])[0] == found


def test_minari_spaces_inside_spaces_and_continuous_actions(build, minari_dataset):
    space = spaces.Dict(at=POSITIONS[0], parts=spaces.Tuple([spaces.Discrete(4), spaces.Text(5)]))
    observations = {"at": POSITIONS[1], "parts": (np.array([3, 2, 1]), ["red", "blue", "red"])}
    torques = np.float32([[0.25], [-1]])
    found, manifest = build(minari_dataset(space, observations, spaces.Box(-1, 1, (1,)), torques))
    assert found[0]["state_features"] == {"at.0": 0, "at.1": 0.5, "parts.0": 3, "parts.1": "red"}
    assert (found[0]["action"], manifest.table.action_kind) == ({"0": 0.25}, "continuous")


def test_a_bad_minari_step_is_named(refusal, minari_dataset):
    torques = np.float32([[0.25], [np.inf]])
    folder = minari_dataset(*POSITIONS, spaces.Box(-1, 1, (1,)), torques)
    assert "episode 0, step 1" in refusal(folder)
    write(folder / "data" / "main_data.hdf5", bytes(1000))
    assert "Cannot read the Minari data set" in refusal(folder)


def test_code_that_a_minari_data_set_names_is_not_run(
    build, refusal, minari_dataset, tmp_path, monkeypatch
):
    write(tmp_path / "named_by_data.py", "raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    path = minari_dataset(*POSITIONS, *CHOICES) / "data" / "metadata.json"
    spec = {"id": "Walk-v0", "entry_point": "named_by_data:Walk", "additional_wrappers": []}
    metadata = json.loads(path.read_text()) | {"env_spec": json.dumps(spec)}
    write(path, json.dumps(metadata))
    assert len(build(path.parent)[0]) == 4
    del metadata["action_space"]
    write(path, json.dumps(metadata))
    assert "does not state its spaces" in refusal(path.parent)


def test_without_minari_the_extra_is_named(refusal, minari_dataset, monkeypatch):
    folder = minari_dataset(*POSITIONS, *CHOICES)
    monkeypatch.setitem(sys.modules, "minari", None)
    assert "pip install 'reagent-lite[minari]'" in refusal(folder)
