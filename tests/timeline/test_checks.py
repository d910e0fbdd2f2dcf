"""Rows that fail a check, and actions of each kind."""

import pandas as pd
import pytest

from tests.timeline.logs import as_csv, as_jsonl, column, episode, row

BAD_ROWS = {
    "conflict": ({"sequence_number": 0, "reward": 5}, "conflicting_rows", "a different row"),
    "zero": ({"action_probability": 0}, "bad_probability", "above 0"),
    "log": ({"action_probability": -0.69}, "bad_probability", "log-probabilities"),
    "percent": ({"action_probability": 25}, "bad_probability", "percentages"),
    "percent sign": ({"action_probability": "25%"}, "bad_probability", "percentages"),
    "not possible": ({"possible_actions": ["b"]}, "action_not_possible", "'a' is not among"),
    "none possible": ({"possible_actions": []}, "missing_value", "possible_actions is empty"),
    "twice possible": ({"possible_actions": ["a", "a"]}, "bad_possible_actions", "repeated"),
    "index": ({"possible_actions": ["a", "b"], "action_index": 1}, "bad_action_index", "from 0"),
    "distribution": ({"action_probabilities": [0.5, 0.2]}, "bad_distribution", "add up to 1"),
    "infinite": ({"reward": float("inf")}, "not_finite", "reward"),
    "nan": ({"reward": float("nan")}, "not_finite", "reward"),
    "no reward": ({"reward": None}, "not_finite", "reward is empty"),
    "text": ({"state_features": {"x": "oops"}}, "not_a_number", "state_features.x is 'oops'"),
    "nested": ({"state_features": {"x": [1, 2]}}, "not_a_number", "one value"),
    "no map": ({"state_features": "{oops"}, "bad_json", "state_features"),
    "metric": ({"metrics": {"m": "high"}}, "not_a_number", "metrics.m"),
    "no action": ({"action": None}, "missing_action", "last row"),
    "no step": ({"sequence_number": None}, "missing_value", "sequence_number is empty"),
    "half a step": ({"sequence_number": 1.5}, "bad_sequence_number", "integers"),
    "terminal": ({"terminal": "perhaps"}, "not_a_boolean", "true or false"),
    "time": ({"timestamp": "2024-02-30"}, "bad_time", "no date or time"),
}


def with_bad_row(name, change):
    rows = episode(name, 3)
    rows[1] |= change
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_by_file_line_and_episode(refusal, name):
    change, _, words = BAD_ROWS[name]
    message = refusal("\n" + as_jsonl([*episode("good", 2), *with_bad_row("bad", change)]))
    assert "logs.jsonl, line 5" in message and "episode 'bad'" in message and words in message


def test_whole_episodes_can_be_set_aside(build, tmp_path):
    rows = [each for name, (change, *_) in BAD_ROWS.items() for each in with_bad_row(name, change)]
    text = as_jsonl([*rows, *episode("good", 2)]) + "{not json\n"
    found, manifest = build(text, {"logs.bad_episodes": "set_aside"})
    assert column(found, "mdp_id") == ["good", "good"]
    assert manifest.counts.not_kept == {"set_aside": len(rows) + 1}
    assert sum(manifest.counts.set_aside.values()) == len(BAD_ROWS) + 1
    aside = pd.read_parquet(tmp_path / "0" / "out" / "_set_aside.parquet")
    assert sorted(aside["row"]) == [*range(1, len(rows) + 1), len(rows) + 3]
    reasons = aside.groupby("mdp_id")["reason"].agg(set).to_dict()
    assert reasons == {name: {reason} for name, (_, reason, _) in BAD_ROWS.items()}
    assert len(pd.read_parquet(tmp_path / "0" / "out")) == 2


def test_setting_everything_aside_is_an_error(refusal):
    rows = with_bad_row("bad", {"reward": None})
    assert "No episode is left" in refusal(rows, {"logs.bad_episodes": "set_aside"})


def test_a_row_after_a_terminal_one_is_refused(refusal):
    message = refusal(with_bad_row("bad", {"terminal": True}), name="logs.parquet")
    assert "logs.parquet, row 3" in message and "terminal is true" in message


def test_lines_are_counted_through_titles_blanks_and_quoted_breaks(refusal):
    rows = [row("a", 0, note="two\nlines"), row("a", 1, reward="much")]
    message = refusal("Export\n\n" + as_csv(rows), name="logs.csv")
    assert "logs.csv, line 6" in message and "reward is 'much'" in message


def test_rows_that_differ_only_in_where_a_value_is_missing_conflict(refusal):
    rows = [row("a", 0, state_features={"x": 1}), row("a", 0, state_features={"y": 1})]
    assert "a different row" in refusal(rows)


def test_a_parametric_action_is_found_among_the_candidates(build):
    candidates = [{"price": 1, "brand": "x"}, {"brand": "y", "price": 2.0}, {"price": 3}]
    rows = [row("a", n, candidates[n + 1], possible_actions=candidates) for n in range(2)]
    for name in ("logs.jsonl", "logs.csv", "logs.parquet"):
        found, manifest = build(rows, name=name)
        assert column(found, "action_index") == [1, 2]
        assert found[0]["next_action"] == {"brand": None, "price": 3}
        assert found[0]["possible_next_actions"] == found[1]["possible_actions"]
        assert manifest.table.action_kind == "parametric"
        assert manifest.table.action_features == {"brand": "text", "price": "number"}


def test_a_parametric_action_that_was_no_candidate_is_refused(refusal):
    rows = [row("a", 0, {"price": 4}, possible_actions=[{"price": 1}])]
    assert "price=4" in refusal(rows)
    rows = [row("a", 0, "buy", possible_actions=[{"price": 1}])]
    assert "either names or maps" in refusal(rows)


def test_a_density_may_pass_one(build):
    rows = [{**row("a", 0), "action": 0.25, "action_probability": 3.5}]
    found, manifest = build(rows, {"columns.action": ["action"]}, name="logs.csv")
    assert manifest.table.action_kind == "continuous"
    assert (found[0]["action"], found[0]["action_probability"]) == ({"action": 0.25}, 3.5)


def test_a_continuous_action_needs_every_feature(refusal):
    rows = [row("a", 0, {"bid": 1, "cap": 2}), row("a", 1, {"bid": 1})]
    assert "action.cap is empty" in refusal(rows)


def test_the_distribution_gives_a_missing_probability(build):
    candidates = {"possible_actions": ["b", "a"]}
    rows = [
        row("a", 0, action_probabilities=[0.75, 0.25], **candidates),
        row("a", 1, action_probabilities={"a": 1}, **candidates),
    ]
    found, _ = build(rows)
    assert column(found, "action_probabilities") == [[0.75, 0.25], [0, 1]]
    assert column(found, "action_probability") == [0.25, 1]


def test_a_column_of_ones_is_pointed_out(build):
    rows = [row("a", n, action, action_probability=1) for n, action in enumerate("ab")]
    assert "Every action_probability is 1" in build(rows)[1].warnings[0]


def test_limits_refuse_by_name(refusal):
    wide = [row("a", 0, state_features={f"f{n}": 1 for n in range(20_001)})]
    assert "limit of 20,000" in refusal(wide)
    assert "limit of 32 MiB" in refusal(b'{"a": "' + b"x" * 34_000_000)
    deep = as_jsonl([row("a", 0, note="DEEP")]).replace('"DEEP"', "[" * 100_000 + "]" * 100_000)
    assert "limit of 64" in refusal(deep)
