"""Late rewards, and the folder that the action service writes."""

from datetime import UTC, datetime

import pytest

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
