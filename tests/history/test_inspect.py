"""The Markov check of `inspect`."""

import pytest

import reagent_lite as rl
from tests.history.problems import KINDS


def test_hidden_state_gives_a_settings_file_that_keeps_the_given_settings(tmp_path):
    logs = rl.collect(f"Recall-{KINDS[0]}-v0", 2000).rename(columns={"reward": "paid"})
    inspection = rl.inspect(logs, tmp_path / "out", settings={"columns.reward": "paid"})
    assert (inspection.memory.target, inspection.memory.history_steps) == ("the reward", 1)
    assert inspection.memory.explained == pytest.approx(1, abs=0.1)
    [reason] = [each for each in inspection.reasons if each.code == "hidden_state"]
    assert reason.warning and "Train with history.steps=1" in reason.text
    settings = rl.load_settings(tmp_path / "out" / "settings.yaml")
    assert (settings.columns.reward, settings.history.steps) == ("paid", 1)

    again = rl.inspect(logs, tmp_path / "out", settings=settings)
    assert not any(each.warning for each in again.reasons if each.code == "hidden_state")


def test_a_markov_state_passes(tmp_path):
    inspection = rl.inspect(rl.collect("CartPole-v1", 4000), tmp_path / "out")
    assert inspection.memory is None
    assert not (tmp_path / "out" / "settings.yaml").exists()
