"""Logs that could be read wrongly without a word: each gives the right value, or says why not."""

import gzip
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.timeline.logs import as_csv, as_jsonl, as_table, column, endings, episode, row, write

FORMATS = ["logs.csv", "logs.jsonl", "logs.parquet"]
ONE_STEP = {"one_step": True}


def warned(manifest, *words):
    return any(all(word in warning for word in words) for warning in manifest.warnings)


def flat(**columns):
    """One-step rows with these columns. `x` and `y` are state features."""
    names = [f"state_features.{name}" if name in "xy" else name for name in columns]
    base = {"state_features.x": 1, "action": "a", "reward": 1}
    return [
        base | dict(zip(names, values, strict=True))
        for values in zip(*columns.values(), strict=True)
    ]


# Decimal marks


@pytest.mark.parametrize("name", FORMATS)
def test_a_comma_in_one_column_leaves_the_others_alone(build, name):
    rows = flat(x=["3,7", "4,25"], y=["2.500", "0.125"], reward=["1.125", "2.250"])
    found, _ = build(rows, ONE_STEP, name=name)
    assert column(found, "reward") == [1.125, 2.25]
    assert column(found, "state_features") == [{"x": 3.7, "y": 2.5}, {"x": 4.25, "y": 0.125}]


def test_a_comma_in_a_category_or_a_note_is_no_evidence(build):
    rows = flat(x=["3,7", "red", "blue"], note=["1,5"] * 3, reward=["1.125"] * 3)
    found, _ = build(rows, ONE_STEP, name="logs.csv")
    assert column(found, "reward") == [1.125] * 3 and found[0]["state_features"] == {"x": "3,7"}


def test_a_comma_in_the_feedback_leaves_the_decisions_alone(build, tmp_path):
    rows = [row("e", n, decision_id=f"d{n}", reward=1.125) for n in range(2)]
    late = write(tmp_path / "late.csv", "decision_id;reward\nd0;3,7\n")
    assert column(build(rows, name="logs.csv", feedback=late)[0], "reward") == [3.7, 1.125]


def test_a_comma_in_one_file_leaves_stored_numbers_of_another_alone(build, tmp_path):
    write(tmp_path / "logs" / "a.csv", flat(reward=["3,7"]))
    write(tmp_path / "logs" / "b.jsonl", flat(reward=[1.125]))
    write(tmp_path / "logs" / "c.parquet", flat(reward=[2.125]))
    assert column(build(tmp_path / "logs", ONE_STEP)[0], "reward") == [3.7, 1.125, 2.125]


@pytest.mark.parametrize("values", [["3,7", "1.5"], ["1,125", "2,250"]])
@pytest.mark.parametrize("name", ["reward", "x", "metrics.cost"])
def test_a_column_whose_mark_is_unclear_is_refused(refusal, name, values):
    assert name in refusal(flat(**{name: values}), ONE_STEP, name="logs.csv")


# Copies


@pytest.mark.parametrize("copy", ["logs.csv.gz", "logs (1).csv", "old/logs.csv"])
def test_a_copy_of_a_file_is_named_and_adds_no_rows(build, tmp_path, copy):
    text = as_csv(flat(x=[1, 1, 2])).encode()
    write(tmp_path / "logs" / "logs.csv", text)
    write(tmp_path / "logs" / copy, gzip.compress(text) if copy.endswith("gz") else text)
    found, manifest = build(tmp_path / "logs", ONE_STEP)
    assert len(found) == 3 and warned(manifest, copy, "logs/logs.csv")


def test_equal_files_of_different_days_are_no_copies(build, tmp_path):
    for day in ("2024-01-01", "2024-01-02"):
        write(tmp_path / "logs" / f"ds={day}" / "part-0.csv", flat(x=[1]))
    assert len(build(tmp_path / "logs", ONE_STEP)[0]) == 2


def test_rows_with_one_decision_id_are_one_decision(build, tmp_path):
    rows = flat(decision_id=["a", "b", "c", "c"], reward=[1, 2, 3, 3])
    write(tmp_path / "logs" / "monday.csv", rows)
    write(tmp_path / "logs" / "overlap.parquet", rows[1:3])
    found, manifest = build(tmp_path / "logs", ONE_STEP)
    assert sorted(column(found, "reward")) == [1, 2, 3]
    assert manifest.counts.not_kept == {"repeat": 3}


def test_rows_without_a_decision_id_stay_apart(build):
    assert len(build(flat(decision_id=["a", None, None]), ONE_STEP)[0]) == 3


def test_different_rows_with_one_decision_id_are_refused(refusal):
    message = refusal(flat(decision_id=["a", "a"], reward=[1, 2]), ONE_STEP)
    assert "decision_id" in message and "line 2" in message


# Ids and actions


@pytest.mark.parametrize(
    "kind", [pa.decimal128(38, 9), pa.decimal128(38, 0), pa.decimal256(50, 9)], ids=str
)
def test_decimal_ids_keep_every_digit(build, kind):
    ids = [10**20 + 1, 10**20 + 2]
    table = as_table([row("", 0)] * 2).drop_columns(["mdp_id", "action"])
    for name in ("mdp_id", "unit_id", "decision_id", "action"):
        table = table.append_column(name, pa.array(map(Decimal, ids), kind))
    found, _ = build(table)
    for name in ("mdp_id", "unit_id", "decision_id", "action"):
        assert column(found, name) == [str(each) for each in ids]


def test_decimal_steps_keep_their_order(build):
    steps = pa.array([Decimal(2**60 + 1), Decimal(2**60)], pa.decimal128(38, 9))
    table = as_table([row("e", 0, "late"), row("e", 0, "early")])
    found, _ = build(table.set_column(1, "sequence_number", steps))
    assert column(found, "action") == ["early", "late"] and found[0]["time_diff"] == 1


@pytest.mark.parametrize("name", ["logs.csv", "logs.jsonl"])
def test_an_id_written_with_and_without_a_fraction_is_not_split_in_silence(build, name):
    found, manifest = build([row(17.0, 0), row(17, 1)], name=name)
    assert column(found, "mdp_id") == ["17", "17"] or warned(manifest, "17.0")


def test_feedback_finds_its_decision_when_pandas_made_the_id_a_float(build, tmp_path):
    late = write(tmp_path / "late.csv", "decision_id,reward\n17.0,5\n")
    found, manifest = build([row("e", 0, decision_id=17)], feedback=late)
    assert found[0]["reward"] == 5 or warned(manifest, "17.0")


@pytest.mark.parametrize("other", ["Send", "SEND", "send "])
def test_actions_that_differ_only_in_spelling_are_pointed_out(build, other):
    _, manifest = build([row("e", 0, "send"), row("e", 1, other)])
    assert manifest.table.actions == ["send"] or warned(manifest, "'send'", repr(other))


@pytest.mark.parametrize("name", FORMATS)
def test_a_list_of_one_number_is_a_continuous_action(build, name):
    found, manifest = build([row("e", 0, [0.87]), row("e", 1, [-1.0])], name=name)
    assert manifest.table.action_kind == "continuous"
    assert column(found, "action") == [{"0": 0.87}, {"0": -1}]


# Features


@pytest.mark.parametrize("cell", ["[0.1 0.2]", "[ 0.1  0.2 ]", "[1.e-01\n 2.e-01]", "[0.1, 0.2]"])
def test_a_vector_as_numpy_prints_it_is_numbers(build, cell):
    rows = [row("e", 0, cell, state_features=cell)]
    (found,), _ = build(rows, name="logs.csv")
    assert found["state_features"] == found["action"] == {"0": 0.1, "1": 0.2}
    (found,), _ = build(flat(x=[cell]), ONE_STEP, name="logs.csv")
    assert found["state_features"] == {"x.0": 0.1, "x.1": 0.2}


def test_a_vector_that_numpy_shortened_is_refused(refusal):
    assert "line 2" in refusal(flat(x=["[0.1 0.2 ... 0.8 0.9]"]), ONE_STEP, name="logs.csv")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("logs.parquet", [date(2024, 1, 31), None]),
        ("logs.parquet", [datetime(2024, 1, 31, tzinfo=UTC), None]),
        ("logs.parquet", ["2024-01-31", None]),
        ("logs.jsonl", ["2024-01-31T01:00:00+01:00", None]),
        ("logs.csv", ["2024-01-31", ""]),
        ("logs.csv", ["31.01.2024", "NA"]),
        ("logs.csv", ["1/31/24 12:00 AM", ""]),
    ],
)
def test_a_date_feature_is_epoch_seconds_in_every_format(build, name, values):
    found, manifest = build(flat(y=values), ONE_STEP, name=name)
    assert [each["state_features"]["y"] for each in found] == [1_706_659_200, None]
    assert manifest.table.state_features["y"] == "number"


def test_versions_and_codes_are_no_dates(build):
    rows = flat(x=["1.2.10", "1.10.12"], y=["10-12", "3-4"])
    assert build(rows, ONE_STEP, name="logs.csv")[0][0]["state_features"] == {
        "x": "1.2.10",
        "y": "10-12",
    }


# Feedback and endings


def decisions(count, **last):
    rows = [
        row("e", n, decision_id=f"d{n}", timestamp="2024-01-01T00:00:00Z") for n in range(count)
    ]
    rows[-1] |= last
    return rows


@pytest.mark.parametrize("time", [{}, {"clicked_at": "2024-03-01"}, {"timestamp": None}])
def test_a_window_needs_the_time_of_the_feedback(refusal, time):
    late = [{"decision_id": "d0", "reward": 5} | time]
    window = {"feedback": {"window": "1h", "as_of": "2024-06-01T00:00:00"}}
    message = refusal(decisions(1), window, feedback=late)
    assert "late.jsonl" in message and "timestamp" in message


@pytest.mark.parametrize("no", [False, "no", 0])
def test_feedback_that_says_the_episode_goes_on_is_believed(build, no):
    late = [{"decision_id": "d1", "reward": 1, "terminal": no}]
    found, manifest = build(decisions(2), feedback=late)
    assert endings(found) == {"e": "truncated"}
    assert manifest.counts.endings == {"said_not_terminal": 1}


def test_feedback_on_an_earlier_step_does_not_say_how_the_episode_ends(build):
    late = [{"decision_id": "d0", "reward": 1, "terminal": False}]
    assert build(decisions(2), feedback=late)[1].counts.endings == {"assumed": 1}


@pytest.mark.parametrize("clock", ["sequence_number", "timestamp"])
def test_an_episode_that_was_not_idle_has_not_ended(build, clock):
    ends = {"idle": "2024-01-01T00:00", "recent": "2024-01-01T01:30", "last": "2024-01-01T02:00"}
    rows = [row(name, 0) | {clock: time} for name, time in ends.items()]
    rows.append(row("said", 0, terminal=True) | {clock: ends["last"]})
    assert endings(build(rows, {"episodes.idle_timeout": "1h"})[0]) == {
        "idle": "terminal",
        "recent": "truncated",
        "last": "truncated",
        "said": "terminal",
    }


@pytest.mark.parametrize("same_id", [{}, {"feedback_id": "f"}])
def test_feedback_with_only_metrics_keeps_the_reward(build, same_id):
    late = [
        {"decision_id": "d0", "reward": 5, "timestamp": "2024-01-01T00:01:00Z"},
        {"decision_id": "d0", "metrics": {"views": 2}, "timestamp": "2024-01-01T00:02:00Z"},
        {"decision_id": "d1", "metrics": {"views": 3}, "timestamp": "2024-01-01T00:02:00Z"},
    ]
    found, _ = build(decisions(2, reward=7), feedback=[each | same_id for each in late])
    assert column(found, "reward") == [5, 7]
    assert column(found, "metrics") == [{"views": 2}, {"views": 3}]


def test_feedback_with_only_a_reward_or_an_ending_keeps_what_came_before(build):
    late = [
        {"decision_id": "d0", "metrics": {"views": 2}, "timestamp": "2024-01-01T00:01:00Z"},
        {"decision_id": "d0", "reward": 5, "timestamp": "2024-01-01T00:02:00Z"},
        {"decision_id": "d0", "terminal": True, "timestamp": "2024-01-01T00:03:00Z"},
    ]
    (found,), _ = build(decisions(1, terminal=False), feedback=late)
    assert (found["reward"], found["metrics"], found["terminal"]) == (5, {"views": 2}, True)


@pytest.mark.parametrize("name", FORMATS)
def test_gymnasiums_two_flags_are_both_read(build, name):
    flags = {"ended": (True, False), "cut": (False, True), "both": (True, True)}
    flags["going"] = (False, False)
    rows = [row(id_, 0, terminated=a, truncated=b) for id_, (a, b) in flags.items()]
    found, _ = build(rows, {"episodes.end": "truncated"}, name=name)
    assert endings(found) == {
        "ended": "terminal",
        "cut": "truncated",
        "both": "terminal",
        "going": "truncated",
    }


# What is not read


@pytest.mark.parametrize(
    "pattern", ["*.parquet", "**/*.parquet", "ds=2024-01-01", "*/part-*", "old.parquet"]
)
@pytest.mark.parametrize("log", ["_delta_log", ".hoodie"])
def test_no_path_inside_a_delta_table_reads_its_removed_files(refusal, tmp_path, log, pattern):
    write(tmp_path / "table" / log / "00000000000000000000.json", "{}")
    write(tmp_path / "table" / "old.parquet", episode("e", 1))
    write(tmp_path / "table" / "ds=2024-01-01" / "part-0.parquet", episode("f", 1))
    assert "Delta" in refusal(tmp_path / "table" / pattern)


@pytest.mark.parametrize("name", FORMATS)
def test_reagents_mask_of_named_actions_is_used_or_pointed_out(build, name):
    rows = [row("e", 0, possible_actions=["a", "b", "c"], possible_actions_mask=[1, 0, 1])]
    (found,), manifest = build(rows, name=name)
    assert found["possible_actions"] == ["a", "c"] or warned(manifest, "possible_actions_mask")


def test_reagents_mask_of_numbered_actions_is_used(build):
    rows = [row("e", 0, 2, possible_actions_mask=[1, 0, 1])]
    assert build(rows)[0][0]["possible_actions"] == ["0", "2"]


@pytest.mark.parametrize("name", ["state_id_list_features", "state_id_score_list_features"])
def test_reagents_sparse_features_are_pointed_out(build, name):
    assert warned(build([row("e", 0, **{name: {"7": [11, 12]}})])[1], name)


# A reward far from the rest


def rewards(*last):
    usual = [n % 7 - 2.0 for n in range(200)]
    return flat(reward=[*usual, *last])


@pytest.mark.parametrize(("mistake", "setting"), [(1.7e9, "reward.high"), (-1e7, "reward.low")])
def test_a_reward_far_from_the_rest_is_named_and_can_be_bounded(build, mistake, setting):
    _, manifest = build(rewards(mistake), ONE_STEP, name="logs.csv")
    assert warned(manifest, "logs.csv, line 202", setting)
    _, manifest = build(rewards(mistake), ONE_STEP | {"reward": {"low": -1, "high": 3}})
    assert (manifest.reward_min, manifest.reward_max) == (-1, 3)
    assert not warned(manifest, f"set {setting}") and not warned(manifest, f"Set {setting}")


def test_a_far_reward_in_feedback_is_named_too(build):
    late = [{"decision_id": f"d{n}", "reward": n % 2} for n in range(200)]
    late[150]["reward"] = 1.7e9
    _, manifest = build(decisions(200), feedback=as_jsonl(late))
    assert warned(manifest, "line 151", "reward.high")


@pytest.mark.parametrize(
    "values", [[0] * 999 + [1], [0] * 990 + [20, 35, 49.99, 120, 15] * 2, [-1] * 999 + [100]]
)
def test_rare_rewards_are_not_taken_for_mistakes(build, values):
    assert not warned(build(flat(reward=values), ONE_STEP)[1], "reward.high")
