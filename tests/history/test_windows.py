"""What the window before each decision holds."""

import json

import numpy as np
import pytest
import torch
from numpy import nan
from numpy.testing import assert_array_equal

import reagent_lite as rl
from reagent_lite.normalization import fit_normalization
from reagent_lite.normalization.history import join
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


def test_the_summary_holds_the_mean_step_and_what_each_action_paid():
    # A feature, two actions and the flag. The oldest slot is empty and the last reward unknown.
    steps = torch.tensor([[[0.0, 0, 0, 0], [4, 1, 0, 1], [2, 0, 1, 1], [2, 1, 0, 1]]])
    rewards = torch.tensor([[[0.0, 0], [3, 1], [-1, 1], [0, 0]]])
    [joined] = join(torch.tensor([[7.0]]), steps, rewards).tolist()
    assert joined[:9] == [7, 2, 0.5, 0.25, 0.75, 0.5, 0.5, 1.5, -0.5]
    assert joined[9:] == [*[0] * 6, 4, 1, 0, 1, 3, 1, 2, 0, 1, 1, -1, 1, 2, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(("window", "zero_is_known"), [(None, [0, 0]), ("90m", [1, 0])])
def test_a_zero_is_missing_where_training_knew_only_clicks(tmp_path, window, zero_is_known):
    rows, clicks = [], []
    for unit in range(40):
        for step in range(4):
            name = f"{unit}-{step}"
            rows.append(row(str(unit), step, decision_id=name, timestamp=at(step)))
            del rows[-1]["reward"]
            if unit % 4 == step:
                clicks.append({"decision_id": name, "reward": 1, "timestamp": at(step + 0.5)})
    feedback = {"path": str(write(tmp_path / "late.jsonl", clicks)), "window": window}
    settings = {"feedback": feedback | {"as_of": at(9)}, "history.steps": 2}
    data = prepare(write(tmp_path / "logs.jsonl", rows), tmp_path / "transitions", settings)
    normalization = fit_normalization(data.dataset, np.ones(40, dtype=bool), settings)
    requests = torch.tensor([[0, 0], [1, 1]], dtype=torch.float64)
    zeros, ones = Inputs(normalization).state.normalize_rewards(requests)
    assert zeros[:, 1].tolist() == zero_is_known
    assert ones.flatten().tolist() == pytest.approx([3**0.5, 1] * 2)  # one decision in four clicks
