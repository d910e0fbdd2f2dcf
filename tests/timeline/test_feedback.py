"""Late rewards, and the folder that the action service writes."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from reagent_lite.timeline.local import buckets
from tests.timeline.logs import as_jsonl, column, endings, row, write


def at(minute):
    return f"2024-01-01T00:{minute:02}:00.000000+00:00"


def decision(name, episode, step, minute=0, **others):
    logged = row(episode, step, decision_id=name, timestamp=at(minute), terminal=False)
    del logged["reward"]
    return logged | {"model_version": "v1", "action_probability": 0.5} | others


def paid(name, reward, minute=1, **others):
    return {"decision_id": name, "reward": reward, "timestamp": at(minute)} | others


DECISIONS = [
    decision(name, "e", step) for step, name in enumerate(["sum", "resent", "latest", "none"])
]
FEEDBACK = [
    paid("sum", 1, feedback_id="click"),
    paid("sum", 10, feedback_id="purchase"),
    paid("resent", 2, feedback_id="click"),
    paid("resent", 2, feedback_id="click"),
    paid("latest", 4, minute=9),
    paid("latest", 3, minute=2),
    paid("stranger", 100),
]


def test_different_ids_add_up_and_otherwise_the_latest_counts(build):
    found, manifest = build(DECISIONS, feedback=FEEDBACK)
    assert column(found, "reward") == [11, 2, 4, 0]
    counts = manifest.counts
    assert counts.feedback == {"rows_read": 7, "used": 4, "superseded": 2, "without_decision": 1}
    assert counts.without_feedback == 1
    assert (
        build(DECISIONS, {"feedback.default_reward": -1}, feedback=FEEDBACK)[0][3]["reward"] == -1
    )


def test_a_window_holds_young_decisions_back_and_ignores_late_feedback(build):
    rows = [decision(f"d{minute}", "e", minute, minute) for minute in (0, 20, 25)]
    late = [paid("d0", 1, 5), paid("d0", 7, 11), paid("d20", 2, 30), paid("d25", 3, 26)]
    found, manifest = build(rows, {"feedback.window": "10m"}, feedback=late)
    assert column(found, "reward") == [1, 2] and endings(found) == {"e": "truncated"}
    assert manifest.as_of == datetime(2024, 1, 1, 0, 30, tzinfo=UTC)
    assert manifest.counts.not_kept == {"held_back": 1}
    assert manifest.counts.endings == {"past_window": 1}
    assert manifest.counts.feedback["too_late"] == 1
    later = {"feedback": {"window": "10m", "as_of": "2024-01-01T01:00:00"}}
    assert column(build(rows, later, feedback=late)[0], "reward") == [1, 2, 3]


def test_the_reward_can_weigh_metrics(build):
    weights = {"reward.weights": {"click": 1, "cost": -0.5}}
    late = [{"decision_id": "sum", "metrics": {"click": 1, "cost": 4}}]
    found, _ = build(DECISIONS[:2], weights, feedback=late)
    assert column(found, "reward") == [-1, 0]
    assert found[1]["metrics"] == {"click": 0, "cost": 0}  # not missing: nothing happened
    rows = [{**row("e", 0), "reward": None, "metrics.click": 3, "metrics.cost": None}]
    assert build(rows, weights, name="logs.csv")[0][0]["reward"] == 3


def test_mistakes_about_rewards_are_named(refusal):
    late = [{"decision_id": "sum", "metrics": {"click": 1}}]
    assert "reward.weights.click" in refusal(DECISIONS, feedback=late)
    assert "'clik'" in refusal(DECISIONS, {"reward.weights.clik": 1}, feedback=late)
    assert "late.jsonl, line 2: reward" in refusal(
        DECISIONS, feedback=[paid("a", 1), paid("b", "x")]
    )
    assert "'decision_id'" in refusal([row("e", 0)], feedback=FEEDBACK)
    shared = [decision("same", "e", 0), decision("same", "f", 0)]
    assert "more than once" in refusal(shared, feedback=[paid("same", 1)])
    assert "'timestamp'" in refusal([row("e", 0)], {"feedback.window": 60})


def service_folder(folder):
    first = [
        decision("answered", "e", 0, 0, action="b"),
        decision("older", "e", 1, 2),
        decision("ends", "f", 0, 0),
        decision("afterwards", "f", 1, 1),
    ]
    second = [decision("unanswered", "e", 0, 1), decision("newer", "e", 1, 3, action="c")]
    write(folder / "decisions-1-0.jsonl", (as_jsonl(first) + '{"mdp_id": "é').encode()[:-1])
    write(folder / "decisions-2-0.jsonl", second)
    write(folder / "decisions-2-1.jsonl", "")
    late = [paid("answered", 5), paid("ends", 1, terminal=True)]
    write(folder / "feedback-2-0.jsonl", as_jsonl(late) + '{"decision_id": "newer", "rew')
    write(folder / ".lock", "not a log")
    write(folder / "_metrics" / "counter.json", "not a log")
    return folder


def test_the_services_folder_needs_no_settings(build, tmp_path):
    found, manifest = build(service_folder(tmp_path / "log"))
    assert column(found, "decision_id") == ["answered", "newer", "ends"]
    assert column(found, "reward") == [5, 0, 1]
    assert endings(found) == {"e": "truncated", "f": "terminal"}
    assert manifest.counts.not_kept == {"torn_line": 1, "after_the_end": 1, "retry": 2}
    assert manifest.counts.feedback == {"rows_read": 3, "used": 2, "torn_line": 1}


@pytest.mark.parametrize("word", ["NA", "none"])
def test_a_served_category_that_looks_like_a_gap_is_kept(build, tmp_path, word):
    rows = [each | {"state_features": {"x": 1, "region": word}} for each in DECISIONS]
    found, _ = build(write(tmp_path / "log" / "decisions-1.jsonl", rows).parent)
    assert {each["state_features"]["region"] for each in found} == {word}


def test_only_a_last_line_may_be_torn(refusal, tmp_path):
    write(tmp_path / "log" / "decisions-1.jsonl", '{"mdp\n' + as_jsonl(DECISIONS))
    assert "decisions-1.jsonl, line 1" in refusal(tmp_path / "log")
    assert "logs.jsonl, line 2" in refusal(as_jsonl([row("e", 0)]) + '{"mdp')


def test_served_steps_that_are_times_give_seconds(build, tmp_path):
    rows = [decision(f"d{n}", "e", 1_704_067_200_000_000 + n * 60_000_000, n) for n in range(2)]
    found, manifest = build(write(tmp_path / "log" / "decisions-1.jsonl", rows).parent)
    assert (found[0]["time_diff"], manifest.time_kind) == (60, "seconds")
    assert "No decision has feedback" in manifest.warnings[0]


def test_feedback_finds_its_decision_in_any_bucket(build, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 5_000)
    rows = [decision(f"d{n}", f"e{n // 2}", n % 2) for n in range(200)]
    late = [paid(f"d{n}", n) for n in range(0, 220, 2)]
    found, manifest = build(rows + rows[:9], feedback=late)
    assert len(manifest.files) > 2
    assert {each["decision_id"]: each["reward"] for each in found} == {
        f"d{n}": 0 if n % 2 else n for n in range(200)
    }
    assert manifest.counts.feedback == {"rows_read": 110, "used": 100, "without_decision": 10}


def test_a_window_needs_the_time_of_each_row_of_feedback(build, refusal):
    window = {"feedback.window": "1m", "feedback.as_of": "2024-06-01T00:00:00"}
    late = [paid("sum", 1), paid("none", 2, timestamp=None)]
    assert "late.jsonl, line 2: timestamp is empty" in refusal(DECISIONS, window, feedback=late)
    late = [{"decision_id": "sum", "reward": 1, "seen": at(5)}]
    assert "feedback.timestamp" in refusal(DECISIONS, window, feedback=late)
    found, _ = build(DECISIONS, window | {"feedback.timestamp": "seen"}, feedback=late)
    assert column(found, "reward") == [0] * 4


def test_the_latest_value_of_each_column_counts(build):
    late = [
        paid("sum", 1, 1, metrics={"a": 1, "b": 1}, terminal=True),
        paid("sum", 2, 2),
        paid("sum", 3, 3),
        paid("sum", None, 4, metrics={"b": 2}),
    ]
    (found,), manifest = build(DECISIONS[:1], feedback=late)
    assert (found["reward"], found["metrics"], found["terminal"]) == (3, {"a": 1, "b": 2}, True)
    assert manifest.counts.feedback == {"rows_read": 4, "used": 3, "superseded": 1}


@pytest.mark.parametrize("mistakes", [[], [-99_999_999.0], [1.7e12] * 30])
def test_a_heavy_tail_is_no_outlier_and_does_not_hide_one(build, mistakes):
    rng = np.random.default_rng(0)
    rewards = [*(rng.pareto(1.1, 3000) * rng.integers(2, size=3000)), *mistakes]
    table = pa.table({"action": ["a"] * len(rewards), "reward": rewards})
    warnings = build(table, {"one_step": True, "columns.state_features": []})[1].warnings
    assert len(warnings) == bool(mistakes) and all("row 3001:" in text for text in warnings)


def test_bad_feedback_that_sets_an_episode_aside_is_named(build, refusal):
    rows, late = [decision("a", "e", 0), decision("b", "f", 0)], [paid("b", 1), paid("a", "x")]
    settings = {"logs.bad_episodes": "set_aside"}
    found, manifest = build(rows, settings, feedback=late)
    assert column(found, "mdp_id") == ["f"] and "late.jsonl, line 2" in manifest.warnings[0]
    assert "late.jsonl, line 2: reward is 'x'" in refusal(rows[:1], settings, feedback=late)
