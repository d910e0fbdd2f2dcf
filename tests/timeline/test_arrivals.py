"""When a reward becomes known to the later decisions of its episode."""

import pyarrow.parquet as pq
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import reagent_lite as rl
from tests.history.problems import at, episodes_of
from tests.timeline.logs import row, write


def late(hours, **values):
    return {"decision_id": "0", "timestamp": at(hours)} | values


ARRIVALS = {
    "in time": ([late(0.5, reward=3)], None, {}, [3, 3, 3]),
    "late": ([late(1.5, reward=3)], None, {}, [nan, 3, 3]),
    "at the very time of a decision": ([late(1, reward=3)], None, {}, [nan, 3, 3]),
    "never": ([], None, {}, [nan, nan, nan]),
    "never, in a window": ([late(2.7, reward=3)], None, {"feedback.window": "90m"}, [nan, 0, 0]),
    "without a time": ([{"decision_id": "0", "reward": 3}], None, {}, [nan, nan, nan]),
    "in parts": (
        [late(0.5, reward=1, feedback_id="a"), late(2.5, reward=2, feedback_id="b")],
        None,
        {},
        [1, 1, 3],
    ),
    "corrected": (
        [late(0.5, reward=5), late(1.2, metrics={"seen": 1}), late(2.5, reward=2)],
        None,
        {},
        [5, 5, 2],
    ),
    "on its own row": ([], 7, {}, [7, 7, 7]),
    "on its own row, then replaced": ([late(1.5, reward=3)], 7, {}, [7, 3, 3]),
    "weighted and clipped": (
        [late(0.5, metrics={"cost": 1}), late(1.5, metrics={"click": 9})],
        None,
        {"reward": {"weights": {"click": 2, "cost": -1}, "high": 10}},
        [-1, 10, 10],
    ),
}


def check_arrivals(name, folder, engine):
    """Four decisions, an hour apart. What do the last three know of the first one's reward?"""
    feedback, own_reward, settings, expected = ARRIVALS[name]
    rows = [
        row("a", step, decision_id=str(step), timestamp=at(step), reward=own_reward)
        for step in range(4)
    ]
    other = {"decision_id": "3", "timestamp": at(9), "reward": 1}
    logs = write(folder / "logs.jsonl", rows)
    options = {"feedback": write(folder / "late.jsonl", [*feedback, other]), "engine": engine}
    settings = settings | {"history.steps": 3}
    manifest = rl.build_timeline(logs, folder / "out", settings=settings, **options)
    rewards = episodes_of(folder / "out", settings).windows.reward
    assert_array_equal([rewards[1, 2], rewards[2, 1], rewards[3, 0]], expected)
    return manifest


@pytest.mark.parametrize("name", ARRIVALS)
def test_a_window_holds_of_a_reward_what_had_arrived(name, tmp_path):
    check_arrivals(name, tmp_path, "local")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in parts", "never, in a window"])
def test_spark_gives_the_same_arrivals(spark, name, tmp_path):
    check_arrivals(name, tmp_path, "spark")


def test_arrival_times_add_a_column_and_change_nothing_else(tmp_path):
    manifest = check_arrivals("in parts", tmp_path, "local")
    plain = rl.build_timeline(
        tmp_path / "logs.jsonl", tmp_path / "plain", feedback=tmp_path / "late.jsonl"
    )
    assert manifest == plain
    with_times = pq.read_table(tmp_path / "out")
    assert with_times.drop_columns("reward_arrivals") == pq.read_table(tmp_path / "plain")
