"""Small cases of each kind. benchmarks/inspect_verdicts.py runs many seeds at full size."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.inspect_problems import NOISE, PROBLEMS, Logging, Problem, make_logs
from reagent_lite.envs.finite import cliff_walk
from reagent_lite.pipeline.inspect import inspect

ROWS = 8_000


@pytest.fixture
def look(tmp_path, monkeypatch):
    # The page has tests of its own, and takes as long to draw as these take to fit.
    monkeypatch.setattr("reagent_lite.pipeline.inspect.write_inspection", lambda *_: None)
    return lambda logs, **options: inspect(logs, tmp_path / "out", **options)


def logs_of(name, rows=ROWS, **logging):
    return make_logs(PROBLEMS[name], Logging(**logging), rows, seed=0)


def changed(logs, features=None, **columns):
    states = logs["state_features"].combine_chunks()
    fields = dict(zip(states.type.names, states.flatten(), strict=True)) | (features or {})
    states = pa.StructArray.from_arrays(list(map(pa.array, fields.values())), list(fields))
    return pa.table(
        dict(zip(logs.column_names, logs.columns, strict=True))
        | columns
        | {"state_features": states}
    )


def codes(inspection):
    return {reason.code for reason in inspection.reasons}


def leaks(inspection):
    return {name: each.leaks for name, each in inspection.features.items() if each.leaks}


@pytest.mark.parametrize(
    ("name", "logging", "code"),
    [
        ("two-step chain", {"actions": "five", "follows": True}, "state_effect"),
        ("state times action", {"actions": "parametric"}, "state_effect"),
        ("ending only", {"leak": 0.0}, "ending_effect"),
        ("unlogged fatigue", {}, "later_reward_effect"),
        ("contextual", {"actions": "continuous", "follows": True, "leak": 0.2}, "reward_effect"),
        ("moves what is unused", {"follows": True}, "state_effect_unused"),
        ("last reward as a feature", {}, "state_only_a_sign"),
        ("moves nothing that pays", {"follows": True}, "state_effect_unused"),
        ("the logger's threshold", {"follows": True, "propensities": False}, "no_effect"),
    ],
)
def test_the_verdict_and_its_ground(look, name, logging, code):
    inspection = look(logs_of(name, **logging))
    assert inspection.verdict == PROBLEMS[name].verdict
    assert code in codes(inspection)
    assert leaks(inspection) == ({"leak": "the reward"} if "leak" in logging else {})
    assert not any(inspection.features[noise].moved for noise in NOISE)


def test_the_measures_match_their_true_values(look):
    inspection = look(logs_of("pushed state", rows=20_000))
    x = inspection.features["x"]
    assert inspection.verdict == "sequential"
    assert not any(reason.warning for reason in inspection.reasons)
    # The push adds a variance of 0.3 ** 2 to a change whose noise has one of 0.6 ** 2.
    assert x.action_sensitivity == pytest.approx(0.09 / 0.45, abs=0.02)
    assert x.action_sensitivity_low < x.action_sensitivity < x.action_sensitivity_high < 0.25
    assert 0.2 < x.importance_low < x.importance < x.importance_high
    for other in (inspection.features[name] for name in ("y", *NOISE)):
        assert max(other.importance, other.action_sensitivity) < 0.005
    # x has a variance of about 1.2, beside a noise of 1.
    assert inspection.fit["reward"].explained == pytest.approx(1.2 / 2.2, abs=0.03)
    assert inspection.fit["reward"].log_likelihood_gain == pytest.approx(np.log(2.2) / 2, abs=0.04)


def test_a_logger_that_repeats_itself_does_not_make_a_bandit_sequential(look):
    logs = logs_of("pure noise")
    rng, first = np.random.default_rng(0), logs["sequence_number"].to_numpy() == 0
    switches = rng.random(ROWS) < np.where(first, 0.5, 0.1)
    action = switches.cumsum() % 2
    inspection = look(
        changed(
            logs,
            {"last_action": np.where(first, np.nan, np.roll(action, 1))},
            action=action.astype(str),
            action_probability=np.where(first, 0.5, np.where(switches, 0.1, 0.9)),
            reward=logs["reward"].to_numpy() + action,
        )
    )
    assert inspection.features["last_action"].moved
    assert inspection.verdict == "bandit"


def test_leaks_of_each_outcome_are_named_and_do_not_change_the_verdict(look):
    logs = logs_of("contextual", follows=True)
    frame = logs.select(["mdp_id", "reward", "terminal"]).to_pandas()
    rewards = frame.groupby("mdp_id").reward
    planted = {
        "to_come": rewards.transform("sum") - rewards.cumsum() + frame.reward,
        "churned": frame.terminal,
        "status": np.where(frame.reward > 0, "paid", "unpaid"),
    }
    inspection = look(changed(logs, planted))
    assert leaks(inspection) == {
        "to_come": "the reward still to come",
        "churned": "the ending",
        "status": "the reward",
    }
    assert inspection.verdict == "bandit"


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_cause_of_the_reward_that_the_logger_follows_is_no_leak(look, noise):
    problem = Problem("no_signal", lambda m: m.x + m.noise(noise))
    inspection = look(make_logs(problem, Logging(follows=True, propensities=False), ROWS, 0))
    assert (inspection.verdict, leaks(inspection)) == ("no_signal", {})


def test_an_effect_is_found_among_hundreds_of_noise_features(look):
    noise = np.random.default_rng(0).normal(size=(200, 3_000))
    logs = changed(
        logs_of("contextual", rows=3_000), {f"n{i}": each for i, each in enumerate(noise)}
    )
    assert look(logs).verdict == "bandit"


def test_a_trusted_feature_is_no_leak(look):
    assert not leaks(look(logs_of("pure noise", rows=1_000, leak=0.0), trust=["leak"]))


def test_wrong_propensities_are_named_and_not_used(look):
    logs = changed(logs_of("curved state", follows=True), action_probability=np.full(ROWS, 0.5))
    inspection = look(logs)
    assert (inspection.verdict, inspection.propensities) == ("no_signal", "estimated")
    assert "propensities_contradicted" in codes(inspection)


def test_a_logger_that_never_explores_shows_no_effect_and_gets_a_warning(look):
    logs = logs_of("the logger's threshold")
    states = logs["state_features"].combine_chunks()
    action = states.field("x").to_numpy() + states.field("y").to_numpy() / 2 > 0
    inspection = look(changed(logs, action=action.astype(str), action_probability=np.ones(ROWS)))
    assert inspection.verdict == "no_signal"
    assert "little_exploration" in codes(inspection)


def test_a_rare_action_is_named(look):
    mdp = cliff_walk()
    inspection = look(mdp.logs(np.tile([0.5, 0.2, 0.005, 0.295], (8, 1)), rows=3_000))
    assert (inspection.verdict, inspection.propensities) == ("sequential", "logged")
    assert [use.action for use in inspection.actions if use.rare] == ["2"]
    assert "rare_actions" in codes(inspection)
    assert not leaks(inspection)


def test_one_step_logs_are_at_most_a_bandit_and_a_seed_repeats(look):
    logs = logs_of("contextual", rows=2_000).drop_columns(["mdp_id", "sequence_number", "terminal"])
    inspection = look(logs, settings={"one_step": True})
    assert inspection.verdict == "bandit"
    assert list(inspection.effects) == ["reward"]
    assert inspection == look(logs, settings={"one_step": True})


@pytest.mark.parametrize(
    "columns",
    [
        {"reward": np.zeros(300)},
        {"action": ["only"] * 300, "action_probability": np.ones(300)},
        {"mdp_id": ["one"] * 300, "sequence_number": np.arange(300), "terminal": [False] * 300},
        {"features": dict.fromkeys(("x", "y", *NOISE), np.ones(300))},
    ],
)
def test_degenerate_logs_get_an_answer(look, columns):
    inspection = look(changed(logs_of("pure noise", rows=300), **columns))
    assert inspection.verdict == "no_signal"
    assert "few_rows" in codes(inspection)
    assert set(inspection.features) == {"x", "y", *NOISE}


def test_cartpole_pushes_velocities_and_the_angle_matters(look, shared_data):
    inspection = look(shared_data / "horizon" / "cartpole_parametric.json.gz")
    assert inspection.verdict == "sequential"
    assert sorted(name for name, each in inspection.features.items() if each.moved) == ["1", "3"]
    assert inspection.features["2"].importance > 5 * inspection.features["0"].importance
