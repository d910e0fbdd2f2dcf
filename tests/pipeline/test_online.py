from itertools import pairwise

import pytest

import reagent_lite as rl
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.envs.actors import RandomActor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.vector import VectorPlayer
from reagent_lite.training.run import Run
from tests.training.encoders import regularized
from tests.training.environments import CORRIDOR

SHORT = {
    "gamma": 0.9,
    "training.steps": 200,
    "training.batch_size": 64,
    "training.learning_rate": 0.01,
    "online": {"warm_up_steps": 300, "tests": 2, "test_episodes": 2, "report_steps": 300},
}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_vector_keeps_final_states_apart_from_fresh_starts(asynchronous):
    adapter = Adapter(make_env(CORRIDOR))
    player = VectorPlayer(CORRIDOR, adapter, 2, 0, asynchronous=asynchronous)
    rows = player.play(RandomActor(adapter, 0), 100).to_pylist()
    player.close()
    assert any(row["terminal"] for row in rows)
    assert sum(row["truncated"] for row in rows) > 2
    for row, following in pairwise(rows[:100]):
        assert row["terminal"] == (row["next_state_features"] == {"0": 4})
        ended = row["terminal"] or row["truncated"]
        assert following["state_features"] == ({"0": 0} if ended else row["next_state_features"])


@pytest.mark.slow
def test_noisy_rainbow_learns_from_scratch_and_fine_tuning_keeps_it(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    report = rl.train_online(CORRIDOR, first, settings=SHORT | {"algorithm": "rainbow"})
    assert report.next_step.code == "canary" and (first / "deployment.yaml").is_file()
    assert Run(first).plan.recipes[0].noisy
    assert report.training.curves["rainbow-4step"]["greedy_return"][-1] == (200, -4)
    assert report.logged.value == pytest.approx(-3.439, abs=0.15)

    ruinous = SHORT | {"training.learning_rate": 1e30, "training.steps": 20}
    report = rl.train_online(CORRIDOR, second, settings=ruinous, init=first)
    assert [each.step for each in report.training.candidates if each.chosen] == [0]
    assert report.baseline.name == Bundle(first).manifest.model_version
    assert any("stopped being finite" in note for note in report.training.notes)


@pytest.mark.slow
def test_a_custom_encoder_learns_online_and_is_needed_for_fine_tuning(tmp_path):
    first, settings = tmp_path / "first", SHORT | {"algorithm": "rainbow"}
    report = rl.train_online(CORRIDOR, first, settings=settings, encoder=regularized)
    assert report.training.curves["rainbow-4step"]["greedy_return"][-1] == (200, -4)
    with pytest.raises(rl.InputError, match="pass the same function"):
        rl.train_online(CORRIDOR, init=first)
    brief = SHORT | {"training.steps": 2}
    report = rl.train_online(CORRIDOR, settings=brief, init=first, encoder=regularized)
    assert report.training.curves["rainbow-4step"]["greedy_return"][0] == (0, -4)


@pytest.mark.slow
def test_continuous_actions_take_the_environments_range(tmp_path):
    rl.train_online("Pendulum-v1", tmp_path, settings=SHORT | {"training.steps": 20})
    [torque] = Bundle(tmp_path).manifest.inputs.action_features
    assert (torque.low, torque.high) == (-2, 2)
