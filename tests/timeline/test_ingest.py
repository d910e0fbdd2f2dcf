"""What goes wrong between batches, files and spellings, where one small file would not show it."""

import csv
from datetime import UTC, datetime

import pytest
from pyarrow import feather

from reagent_lite.timeline.ingest import reading, staging, typed_table
from tests.timeline.logs import as_csv, as_table, column, row, write

ONE_STEP = {"one_step": True}
HEADER = "state_features.x;state_features.y;action;reward\n"


@pytest.mark.parametrize("name", ["logs.csv", "logs.jsonl", "logs.parquet"])
def test_small_batches_on_disk_give_the_result_of_one_in_memory(build, monkeypatch, name):
    rows = [
        {
            "state_features": {f"f{step % 5}": step, "v": [step, 0.5]},
            "action": {"price": step % 2},
            "possible_actions": [{"price": 0}, {"price": 1}, {"price": 2}][: 2 + step % 2],
            "reward": step,
            "terminal": step % 7 == 6,
            "note": 'two\nlines, "quoted"',
        }
        for step in range(14)
    ]
    settings = {"episodes.from_flags": True}
    whole, manifest = build(rows, settings, name=name)
    monkeypatch.setattr(reading, "BATCH_BYTES", 2000)
    monkeypatch.setattr(typed_table, "_SHARE_IN_MEMORY", 0)
    pieces, other = build(rows, settings, name=name)
    assert pieces == whole and other.fingerprint == manifest.fingerprint
    assert column(whole, "sequence_number") == [*range(7)] * 2


def test_sparse_maps_are_spread_a_few_rows_at_a_time(build, refusal, monkeypatch):
    monkeypatch.setattr(staging, "MAX_CELLS", 30)
    rows = [row("e", step, state_features={f"f{step}": step}) for step in range(8)]
    found, _ = build(rows)
    assert [each["state_features"][f"f{n}"] for n, each in enumerate(found)] == [*range(8)]
    rows[6]["reward"] = "much"
    assert "line 7" in refusal(rows)


def test_a_narrow_file_beside_a_wide_one_is_converted_in_slices(build, monkeypatch, tmp_path):
    monkeypatch.setattr(typed_table, "MAX_CELLS", 30)
    write(tmp_path / "logs" / "a.csv", [row("e", step, reward=step) for step in range(7)])
    wide = row("e", 7, reward=7, state_features={f"f{n}": n for n in range(20)})
    write(tmp_path / "logs" / "b.jsonl", [wide])
    assert column(build(tmp_path / "logs")[0], "reward") == [*range(8)]


def test_a_feather_file_beside_the_logs_is_read_if_it_is_one_too(build, tmp_path):
    write(tmp_path / "logs" / "a.csv", [row("e", 0)])
    feather.write_feather(as_table([row("e", 1)]), tmp_path / "logs" / "b.feather")
    feather.write_feather(as_table([{"action": "a", "price": 1}]), tmp_path / "logs" / "c.feather")
    found, manifest = build(tmp_path / "logs")
    assert len(found) == 2 and "c.feather" in manifest.warnings[0]


def test_json_files_may_name_one_column_differently(build, tmp_path):
    write(tmp_path / "logs" / "a.jsonl", [row("e", 0, propensity=0.5)])
    write(tmp_path / "logs" / "b.jsonl", [row("e", 1, action_probability=0.25)])
    assert column(build(tmp_path / "logs")[0], "action_probability") == [0.5, 0.25]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1.234;1;a;0,5", (1234, 1, 0.5)),  # the reward shows the file's mark
        ("1,234;1;a;0.5", (1234, 1, 0.5)),
        ("3,7;1;a;1,125", (3.7, 1, 1.125)),
        ("3,7;0.5;a;1.125", (3.7, 0.5, 1.125)),
        ("1.234,5;1 234;a;\u22121", (1234.5, 1234, -1)),
    ],
)
def test_other_columns_settle_only_what_a_column_leaves_open(build, cells, values):
    (found,), _ = build(HEADER + cells, ONE_STEP, name="logs.csv")
    assert (*found["state_features"].values(), found["reward"]) == values


def test_one_comma_in_a_feature_does_not_settle_the_reward(refusal):
    assert "logs.decimal" in refusal(HEADER + "3,7;1;a;1.125", ONE_STEP, name="logs.csv")


def test_other_columns_of_a_comma_separated_file_never_make_a_point_a_thousands_mark(
    build, refusal
):
    header = HEADER.replace(";", ",")
    (found,), manifest = build(header + '1.125,1,a,"3,7"', ONE_STEP, name="logs.csv")
    assert found["state_features"]["x"] == 1.125 and "'1.125'" in manifest.warnings[0]
    assert "logs.decimal" in refusal(header + '"3,7","0,5",a,1.125', ONE_STEP, name="logs.csv")


@pytest.mark.parametrize("word", ["TBD", "unknown", "no"])
def test_a_word_among_dates_is_pointed_out(build, word):
    cells = ["2024-01-01", "2024-01-02", word]
    _, manifest = build([row("e", n, state_features={"x": cell}) for n, cell in enumerate(cells)])
    assert manifest.table.state_features == {"x": "text"} and repr(word) in manifest.warnings[0]


def test_spellings_of_one_time(build):
    spellings = [
        "2024-02-01T15:30:00.25Z",
        "2024-02-01 16:30:00,25+01",
        "2024/2/1 10:30:00.250000001 -0500",
        "Thu, 01 Feb 2024 15:30:00.25 GMT",
        "February 1, 2024 3:30:00.25 pm",
        "1-Feb-24 21:00:00.25+05:30",
        "01.02.24 15:30:00.25",
        "1706801400250",
    ]
    found, _ = build([row("e", n, timestamp=each) for n, each in enumerate(spellings)])
    assert set(column(found, "timestamp")) == {datetime(2024, 2, 1, 15, 30, 0, 250_000, UTC)}


def test_rows_with_too_few_or_too_many_cells_are_set_aside_alone(build):
    lines = ["1;1;a;1", "1;1", "1;1;a;2;;;", "1;1;a;3;;;x", '1;1;  "a;b" ;4']
    settings = ONE_STEP | {"logs.bad_episodes": "set_aside"}
    found, manifest = build(HEADER + "\n".join(lines), settings, name="logs.csv")
    assert [(each["action"], each["reward"]) for each in found] == [("a", 1), ("a", 2), ("a;b", 4)]
    assert manifest.counts.set_aside == {"unreadable": 2}


def test_an_open_quote_never_swallows_the_rows_after_it(refusal):
    settings = ONE_STEP | {"logs.bad_episodes": "set_aside"}
    for line in ('1;1;"a;1', '1;1;a;"1', '"1;1;a;1', '1;1;a;1;"'):
        text = f"{HEADER}1;1;a;1\n{line}\n1;1;a;1\n"
        assert "line 3: a quote is not closed" in refusal(text, settings, name="logs.csv")


def test_columns_lined_up_with_spaces(build):
    text = 'state_features.x  action  reward\n   1     "a  b"   2 \n'
    (found,), _ = build(text, ONE_STEP | {"logs.delimiter": " "}, name="logs.csv")
    assert (found["action"], found["reward"]) == ("a  b", 2)


def test_a_stated_propensity_must_agree_with_a_logged_distribution(refusal):
    rows = [row("e", 0, possible_actions=["a", "b"], action_probabilities=[0.9, 0.1])]
    assert "logs.action_probability" in refusal(rows, {"logs.action_probability": 0.5})


def test_what_python_prints_into_a_cell(build):
    cells = {
        "state_features": "{'x': np.float64(1.5), 'on': np.True_, 'v': [1, None], 'c': 'None'}",
        "possible_actions": "['a' 'b']",
    }
    (found,), _ = build(as_csv([row("e", 0, **cells)], quoting=csv.QUOTE_ALL), name="logs.csv")
    assert found["state_features"] == {"c": "None", "on": True, "v.0": 1, "v.1": None, "x": 1.5}
    assert found["possible_actions"] == ["a", "b"]
    cells = ["(14, 0.5)", "{'0': 14, '1': array(0.5, dtype=float32)}"]
    found, _ = build([row("e", n, state_features=c) for n, c in enumerate(cells)], name="logs.csv")
    assert column(found, "state_features") == [{"0": 14, "1": 0.5}] * 2


def test_the_users_words_for_missing_hold_among_numbers_too(build):
    text = HEADER + "1;1;a;1\n-;1;a;1\n-;1;a;1\n"
    found, _ = build(text, ONE_STEP | {"logs.missing": ["-"]}, name="logs.csv")
    assert [each["state_features"]["x"] for each in found] == [1, None, None]
    rows = [row("e", n, state_features={"x": x}) for n, x in enumerate([1, "?"])]
    assert build(rows, {"logs.missing": ["?"]})[0][1]["state_features"] == {"x": None}


@pytest.mark.parametrize(("last", "words"), [([7, 8, 9], "lists of ids"), (7, "not the map")])
def test_a_vector_has_one_shape(refusal, last, words):
    rows = [row("e", n, state_features={"v": v}) for n, v in enumerate([[1, 2], [3, 4], last])]
    message = refusal(rows)
    assert "line 3" in message and "state_features.v" in message and words in message


def test_brackets_may_be_part_of_a_name(build):
    listed = row("e", 0, "[0, 10]", possible_actions=["[0, 10]", "[10, 20]"])
    assert build([listed], name="logs.csv")[0][0]["action"] == "[0, 10]"
    rows = [row("e", 0, "[0, 10]", state_features={"band": "[0, 10]"})]
    (found,), _ = build(rows, {"logs.feature_types": {"action": "text", "band": "text"}})
    assert (found["action"], found["state_features"]) == ("[0, 10]", {"band": "[0, 10]"})


def test_a_mask_moves_the_index_and_may_already_have_been_applied(build):
    mask = {"possible_actions_mask": [0, 1, 1]}
    rows = [
        row("e", 0, "c", possible_actions=["a", "b", "c"], action_index=2, **mask),
        row("e", 1, "c", possible_actions=["b", "c"], action_index=1, **mask),
    ]
    found, _ = build(rows)
    assert column(found, "possible_actions") == [["b", "c"]] * 2
    assert column(found, "action_index") == [1, 1]


def test_a_mask_counts_beside_an_empty_column_of_candidates(build):
    rows = [row("e", 0, 2, possible_actions=None, possible_actions_mask=[1, 0, 1])]
    assert build(rows)[0][0]["possible_actions"] == ["0", "2"]


def test_a_nested_reward_is_no_feature(build):
    rows = [{"event": {"age": 30, "paid": 5}, "action": "a"}]
    for state, features in (("event", {"age": 30}), (["event.*"], {"event.age": 30})):
        columns = {"state_features": state, "reward": "event.paid"}
        (found,), _ = build(rows, ONE_STEP | {"columns": columns})
        assert (found["state_features"], found["reward"]) == (features, 5)


def test_ids_lose_their_point_zero_only_beside_whole_numbers(build):
    for ids, episodes in (["17.0", "17"], 1), (["17.0", "17", "17.1"], 3):
        rows = [row(name, step) for step, name in enumerate(ids)]
        assert build(rows, name="logs.csv")[1].counts.episodes == episodes


def test_next_candidates_alone_say_that_an_episode_goes_on(build):
    (found,), _ = build([row("e", 0, possible_next_actions=["a"])])
    assert found["truncated"]
