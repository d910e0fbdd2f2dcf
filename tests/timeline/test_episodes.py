"""How rows become transitions, and how an episode ends."""

import random
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reagent_lite.timeline import build_timeline, open_transitions
from reagent_lite.timeline.ingest import reading
from reagent_lite.timeline.local import buckets
from tests.timeline import logs
from tests.timeline.logs import column, endings, episode, row, write


@pytest.mark.parametrize("name", ["logs.jsonl", "logs.csv", "logs.parquet"])
def test_each_row_is_joined_to_the_next(build, name):
    rows = [
        row("7", 10, "b", state_features={"x": 2.0, "on": False}, possible_actions=["b", "c"]),
        row("007", 1, state_features={"city": "Oslo"}, action_probability=0.25, reward=-3.0),
        row("7", 9, state_features={"x": 1.0, "on": True}, possible_actions=["a", "b"]),
    ]
    (alone, first, second), manifest = build(rows, name=name)
    assert first == {
        "mdp_id": "7",
        "sequence_number": 9,
        "sequence_number_ordinal": 1,
        "state_features": {"city": None, "on": True, "x": 1.0},
        "action": "a",
        "reward": 1.0,
        "action_probability": None,
        "next_state_features": {"city": None, "on": False, "x": 2.0},
        "next_action": "b",
        "time_diff": 1.0,
        "terminal": False,
        "truncated": False,
        "began_earlier": False,
        "possible_actions": ["a", "b"],
        "possible_next_actions": ["b", "c"],
    }
    assert second["terminal"] and second["next_state_features"] is second["time_diff"] is None
    assert (alone["mdp_id"], alone["terminal"], alone["action_probability"]) == ("007", True, 0.25)
    assert manifest.table.state_features == {"city": "text", "on": "boolean", "x": "number"}
    assert manifest.table.actions == ["a", "b", "c"]
    assert (manifest.reward_min, manifest.reward_max, manifest.time_kind) == (-3, 1, "steps")


def test_the_first_rule_that_applies_decides(build):
    rows = [
        *episode("terminal wins over the time-out", 4, terminal=True),
        *episode("time-out", 4),
        *episode("idle", 2, terminal=False),
        *episode("still going", 2, terminal=False, sequence_number=95),
        *episode("unsaid", 2, sequence_number=100),
    ]
    found, manifest = build(rows, {"episodes": {"max_steps": 4, "idle_timeout": 50}})
    assert endings(found) == {
        "terminal wins over the time-out": "terminal",
        "time-out": "truncated",
        "idle": "terminal",
        "still going": "truncated",
        "unsaid": "truncated",
    }
    rules = ["said_terminal", "max_steps", "idle_timeout", "said_not_terminal", "not_idle"]
    assert manifest.counts.endings == dict.fromkeys(rules, 1)


def test_idleness_is_measured_by_timestamp(build):
    rows = [
        row("old", 0, terminal=False, timestamp="2024-01-01T00:00:00Z"),
        row("recent", 0, terminal=False, timestamp="2024-01-01T00:00:01Z"),
        row("last", 0, terminal=False, timestamp="2024-01-01T01:00:00Z"),
    ]
    found, _ = build(rows, {"episodes.idle_timeout": "1h"})
    assert endings(found) == {"old": "terminal", "recent": "truncated", "last": "truncated"}


def test_a_shared_greatest_length_warns_of_a_time_out(build):
    rows = [*episode("a", 5), *episode("b", 5), *episode("c", 5), *episode("d", 2)]
    assert "episodes.max_steps=5" in build(rows)[1].warnings[0]
    found, manifest = build(rows, {"episodes.end": "truncated"})
    assert set(endings(found).values()) == {"truncated"} and not manifest.warnings
    assert not build([*episode("a", 5), *episode("b", 3), *episode("c", 3)])[1].warnings


def test_a_last_row_without_an_action_carries_the_final_state(build):
    rows = [
        *episode("cut", 3, action=None, reward=None, terminal=False),
        *episode("over", 2, action=None, reward=0, terminal=True),
        *episode("own", 1, terminal=False, next_state_features={"x": 9}),
        *episode("no action at all", 1, action=None, reward=0),
    ]
    found, manifest = build(rows, {"episodes.max_steps": 3})
    assert column(found, "next_state_features") == [{"x": 1}, {"x": 2}, {"x": 1}, {"x": 9}]
    assert column(found, "next_action") == ["a", None, None, None]
    assert manifest.counts.endings == {"said_terminal": 1, "said_not_terminal": 2}
    assert manifest.counts.not_kept == {"final_state": 3}


def test_time_diff_is_in_seconds_for_timestamps(build):
    rows = [row("a", "2024-03-31T02:00:00.5+02:00"), row("a", "2024-03-31T00:30:00+01:00")]
    found, manifest = build(rows)
    assert found[0]["sequence_number"] == datetime(2024, 3, 30, 23, 30, tzinfo=UTC)
    assert (found[0]["time_diff"], manifest.time_kind) == (1800.5, "seconds")
    found, manifest = build([row("a", 1_700_000_000.25), row("a", 1_700_000_002.5)])
    assert (found[0]["time_diff"], manifest.time_kind) == (2.25, "seconds")


def test_time_diff_can_follow_the_timestamp(build):
    rows = [row("a", 0, timestamp=1_700_000_000_000), row("a", 1, timestamp=1_700_000_060_000)]
    assert build(rows)[0][0]["time_diff"] == 1
    assert build(rows, {"logs.time_diff_from": "timestamp"})[0][0]["time_diff"] == 60


def test_large_integers_keep_their_order(build):
    found, _ = build([row("a", 2**60 + 1, "late"), row("a", 2**60, "early")], name="logs.csv")
    assert column(found, "action") == ["early", "late"] and found[0]["time_diff"] == 1


def test_one_step_keeps_equal_rows_apart(build):
    rows = [{"age": 30, "user": "u", "item": 5, "click": 0}] * 3
    columns = {"state_features": ["*"], "action": "item", "reward": "click", "mdp_id": "user"}
    found, manifest = build(rows, {"one_step": True, "columns": columns}, name="logs.csv")
    assert len(set(column(found, "mdp_id"))) == 3 and all(column(found, "terminal"))
    assert column(found, "unit_id") == ["u"] * 3 and manifest.table.actions == ["5"]
    assert list(manifest.table.state_features) == ["age"]  # the glob took no outcome


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_ds_range_marks_what_it_cuts(build, tmp_path, partitioned):
    days = {"early": [1, 2, 3], "late": [3, 4], "inside": [2], "long": [1, 1, 1, 2], "out": [1]}
    rows = [
        row(name, step, ds=f"2024-01-0{day}", reward=None if day == 4 else 1)
        for name, spread in days.items()
        for step, day in enumerate(spread)
    ]
    if partitioned:
        for day in set(column(rows, "ds")):
            part = [
                {k: v for k, v in each.items() if k != "ds"} for each in rows if each["ds"] == day
            ]
            write(tmp_path / "logs" / f"ds={day}" / "part-0.parquet", part)
    limits = {"logs.ds_start": "2024-01-02", "logs.ds_end": "2024-01-03", "episodes.max_steps": 4}
    found, manifest = build(tmp_path / "logs" if partitioned else rows, limits)
    assert column(found, "mdp_id") == ["early", "early", "inside", "late", "long"]
    assert column(found, "began_earlier") == [True, True, False, False, True]
    assert column(found, "ds")[:2] == ["2024-01-02", "2024-01-03"]
    assert manifest.counts.endings == {"assumed": 2, "past_ds_range": 1, "max_steps": 1}
    assert manifest.counts.not_kept == {"outside_ds_range": 6}


def test_transitions_can_be_read_as_logs_again(build, tmp_path):
    rows = [*episode("a", 3, terminal=True), *episode("b", 3, action=None, terminal=False)]
    first = build_timeline(write(tmp_path / "logs.jsonl", rows), tmp_path / "first")
    found, second = build(pq.read_table(tmp_path / "first").to_pandas())
    assert found == logs.read(tmp_path / "first") and second.fingerprint == first.fingerprint


def test_a_gap_in_an_earlier_timeline_is_pointed_out(build):
    rows = [row("a", n, state_features={"x": n}, next_state_features={"x": n + 1}) for n in (0, 2)]
    assert "rows missing" in build(rows)[1].warnings[0]


def test_the_fingerprint_follows_content_and_not_order(build):
    rows = [*episode("a", 3), *episode("b", 2)]
    fingerprint = build(rows)[1].fingerprint
    assert build(rows[::-1], name="logs.csv")[1].fingerprint == fingerprint
    for change in ({"reward": 2}, {"state_features": {"x": 1e-4}}, {"action_probability": 0.5}):
        assert build([rows[0] | change, *rows[1:]])[1].fingerprint != fingerprint


def test_episodes_stay_whole_across_chunks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 30_000)
    monkeypatch.setattr(reading, "BATCH_BYTES", 20_000)
    rows = [
        row(f"e{name}", step, state_features={"x": step, f"rare{name % 7}": name})
        for name in range(150)
        for step in range(6)
    ]
    random.Random(0).shuffle(rows)
    for number, suffix in enumerate(["jsonl", "jsonl", "jsonl", "jsonl", "csv", "parquet"]):
        write(tmp_path / "logs" / f"{number}.{suffix}", rows[number::6])
    orders = []
    for _ in range(2):
        with open_transitions(tmp_path / "logs") as transitions:
            orders.append([pq.read_table(file).to_pylist() for file in transitions.files])
    assert orders[0] == orders[1] and len(orders[0]) > 2 and sum(map(len, orders[0])) == 900
    for file in orders[0]:
        assert column(file, "sequence_number") == list(range(6)) * (len(file) // 6)
        for each in file:
            name = int(each["mdp_id"][1:])
            after = each["state_features"] | {"x": each["sequence_number"] + 1}
            assert each["next_state_features"] == (None if each["terminal"] else after)
            assert each["state_features"][f"rare{name % 7}"] == name


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([True, False, None]), st.booleans()),
        min_size=1,
        max_size=12,
    ),
    st.randoms(use_true_random=False),
)
def test_any_shuffle_with_repeats_gives_the_same_episodes(tmp_path_factory, shapes, rng):
    rows, expected = [], {}
    for name, (length, said, final) in enumerate(shapes):
        last = {"terminal": said} | ({"action": None, "reward": 0} if final else {})
        rows += episode(str(name), length + final, **last)
        ends = said or (length < 4 and said is None)
        expected[str(name)] = "terminal" if ends else "truncated"
    rows += rng.choices(rows, k=3)
    rng.shuffle(rows)
    folder = tmp_path_factory.mktemp("shuffled")
    path = write(folder / "logs.jsonl", rows)
    counts = build_timeline(path, folder / "out", settings={"episodes.max_steps": 4}).counts
    assert endings(logs.read(folder / "out")) == expected
    assert counts.transitions == sum(shape[0] for shape in shapes)
    assert counts.not_kept["repeat"] == 3


def test_a_decision_that_is_logged_again_as_the_next_step_counts_once(build):
    rows = [row("e", step, decision_id=name) for step, name in enumerate("aab")]
    found, manifest = build([*rows, row("f", 0, decision_id="b")])
    assert column(found, "sequence_number") == [0, 2, 0]
    assert manifest.counts.not_kept == {"repeat": 1}
    assert "'e' and 'f' have the decision_id 'b'" in manifest.warnings[0]


def test_weights_belong_to_episodes_and_to_the_fingerprint(build, refusal):
    def weighted(*weights):
        return [each | {"w": w} for each, w in zip(episode("e", 2), weights, strict=True)]

    named = {"columns.weight": "w"}
    found, manifest = build(weighted(10, 10), named)
    assert column(found, "sample_weight") == [10, 10]
    assert manifest.table.weighted and manifest.format_version == 2
    assert build(weighted(5, 5), named)[1].fingerprint != manifest.fingerprint
    assert "line 2" in refusal(weighted(10, 5), named)


def test_a_damaged_page_is_noticed(tmp_path):
    logs = write(tmp_path / "logs.jsonl", episode("e", 50))
    file = tmp_path / "out" / build_timeline(logs, tmp_path / "out").files[0]
    page = pq.read_metadata(file).row_group(0).column(3)
    content = bytearray(file.read_bytes())
    content[page.data_page_offset + page.total_compressed_size - 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(file, page_checksum_verification=True)
