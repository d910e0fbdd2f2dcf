"""What the window before each decision holds."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from numpy import nan
from numpy.testing import assert_array_equal

import reagent_lite as rl
from reagent_lite.training.layers import Inputs
from reagent_lite.training.run import Run
from reagent_lite.training.transitions import concatenate, make_table
from tests.history.problems import at, episodes_of
from tests.timeline.logs import episode, row, write
from tests.training.problems import prepare, trained

PADDING = [nan, nan, 0, nan]


def test_a_window_holds_the_earlier_steps_of_its_own_episode(tmp_path):
    rows = episode("a", 3, terminal=False, next_state_features={"x": 9.0}) + episode("b", 1)
    for number, each in enumerate(rows):
        each |= {"reward": 10.0 + number, "action": "pq"[number % 2]}
    episodes = episodes_of(write(tmp_path / "logs.jsonl", rows), {"history.steps": 2})
    first, second, third = [0, 0, 1, 10], [1, 1, 1, 11], [2, 0, 1, 12]
    expected = [
        [0, *PADDING, *PADDING],
        [1, *PADDING, *first],
        [2, *first, *second],
        [0, *PADDING, *PADDING],
        [9, *second, *third],  # the final state of the truncated episode
    ]
    assert_array_equal(episodes.observations(), expected)
    assert_array_equal(episodes.take(np.array([1])).observations(), expected[3:4])


def test_steps_before_the_logs_are_not_taken_for_an_episodes_start(tmp_path):
    rows = [row("a", step, sequence_number_ordinal=5 + step) for step in range(2)]
    episodes = episodes_of(write(tmp_path / "logs.jsonl", rows), {"history.steps": 2})
    unlogged = [nan, nan, 1, nan]
    assert_array_equal(episodes.observations()[1], [0.5, *unlogged, 0.5, 0, 1, 1])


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


def served(x, reward):
    return {"state_features": {"x": x}, "action": "a", "reward": reward}


def test_a_logged_history_is_used_as_it_was_served_and_older_steps_come_from_the_rows(tmp_path):
    rows = episode("a", 4)
    rows[0] |= {"history": [served(-1, 5.0)], "history_steps": 2}
    rows[2] |= {"history": [served(1.0, None)], "history_steps": 1}
    rows[3] |= {"history": [], "history_steps": 1}
    episodes = episodes_of(write(tmp_path / "logs.jsonl", rows), {"history.steps": 2})
    expected = [
        [0, *PADDING, -1, 0, 1, 5],
        [1, *PADDING, 0, 0, 1, 1],
        [2, 0, 0, 1, 1, 1, 0, 1, nan],
        [3, *PADDING, *PADDING],
    ]
    assert_array_equal(episodes.observations(), expected)


def test_a_damaged_logged_history_is_refused(tmp_path):
    rows = episode("a", 2, history=json.dumps([{"action": "a"}]), history_steps=1)
    with pytest.raises(rl.InputError, match="column `history`"):
        episodes_of(write(tmp_path / "logs.jsonl", rows), {"history.steps": 1})


def test_a_batch_gathers_what_the_exported_graph_computes(tmp_path):
    logs = rl.collect("reagent_lite/Notification-v0", 400)
    data = prepare(logs, tmp_path / "transitions")
    settings = {"history": {"steps": 3, "reward_delay": 1}}
    plan = Run(trained(tmp_path / "run", data, settings | {"training.steps": 1}).folder).plan
    inputs, episodes = Inputs(plan.normalization), episodes_of(logs, settings)
    halves = [episodes.take(part) for part in np.array_split(np.arange(len(episodes)), 2)]
    tables = [
        make_table(half, half.discounts(0.9, None), inputs, plan.recipes[0], plan.scale)
        for half in halves
    ]
    observations = concatenate(tables).observations
    gathered = observations.gather(torch.arange(len(observations.state)))
    raw = np.concatenate([half.observations() for half in halves])
    assert torch.equal(gathered, inputs.normalize_states(raw))
    assert not gathered[:, -2:].any()  # the latest reward is hidden
    assert gathered[:, -inputs.state.slot_width - 1].any()
