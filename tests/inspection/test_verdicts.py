"""Small cases of each kind. benchmarks/inspect_verdicts.py runs many seeds at full size."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.inspect_problems import NOISE, PROBLEMS, Logging, Problem, make_logs
from reagent_lite.envs.finite import cliff_walk
from reagent_lite.pipeline.inspect import inspect

ROWS = 8_000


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


def one_step(**columns):
    return {"one_step": True, "columns": columns}


def codes(inspection):
    return {reason.code for reason in inspection.reasons}


def leaks(inspection):
    return {name: each.leaks for name, each in inspection.features.items() if each.leaks}


@pytest.mark.slow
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
        ("shared threshold", {"follows": True, "propensities": False}, "no_effect"),
    ],
)
def test_the_verdict_and_its_reason(name, logging, code):
    inspection = inspect(logs_of(name, **logging))
    assert inspection.verdict == PROBLEMS[name].verdict
    assert code in codes(inspection)
    assert leaks(inspection) == ({"leak": "the reward"} if "leak" in logging else {})
    assert not any(inspection.features[noise].moved for noise in NOISE)


def test_the_measures_match_their_true_values():
    inspection = inspect(logs_of("pushed state", rows=20_000))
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


def test_importance_is_the_share_of_variance_that_a_whole_feature_carries():
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=ROWS), rng.integers(3, size=ROWS)
    logs = {
        "x": x,
        "level": np.array(["low", "mid", "high"])[level],
        "action": rng.choice(["a", "b"], ROWS),
        "reward": x + np.sqrt(3) * level + rng.normal(size=ROWS),  # variances of 1, 2 and 1
    }
    features = inspect(pa.table(logs), settings=one_step(state_features=["x", "level"])).features
    assert features["x"].importance == pytest.approx(0.25, abs=0.03)
    assert features["level"].importance == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("propensities", [True, False])
def test_row_weights_undo_the_down_sampling_of_rows_without_a_click(propensities):
    rng, rows = np.random.default_rng(0), 60_000
    sent = rng.random(rows) < 0.5
    clicked = rng.random(rows) < np.where(sent, 0.09, 0.01)
    logs = {
        "x": rng.normal(size=rows),
        "action": np.where(sent, "send", "drop"),
        "reward": clicked.astype(float),
        "weight": np.where(clicked, 1.0, 20.0),
    }
    if propensities:
        logs["action_probability"] = np.full(rows, 0.5)
    kept = pa.table(logs).filter(clicked | (rng.random(rows) < 0.05))
    inspection = inspect(kept, settings=one_step(state_features=["x"], weight="weight"))
    assert inspection.verdict == "bandit"
    assert inspection.propensities == ("logged" if propensities else "estimated")
    # In the full logs the action explains 0.04 ** 2 of 0.05 * 0.95. In the kept rows it is 18%.
    assert inspection.effects["reward"].value == pytest.approx(0.0337, abs=0.007)
    assert inspection.fit["reward"].explained == pytest.approx(0.0337, abs=0.007)
    assert inspection.exploration > 0.98


@pytest.mark.parametrize(("effect", "verdict"), [(0.5, "bandit"), (0.0, "no_signal")])
@pytest.mark.parametrize("is_one_step", [True, False])
def test_logs_without_state_features_are_an_ab_test(effect, verdict, is_one_step):
    rng, rows = np.random.default_rng(0), np.arange(2_000)
    action = rng.integers(3, size=len(rows))
    logs = {"action": action.astype(str), "reward": rng.normal(effect * (action == 2))}
    if not is_one_step:
        logs |= {"mdp_id": rows // 5, "sequence_number": rows % 5}
    settings = {"one_step": is_one_step, "columns": {"state_features": []}}
    inspection = inspect(pa.table(logs), settings=settings)
    assert (inspection.verdict, inspection.features) == (verdict, {})
    assert "Features" not in inspection._repr_html_()


def test_a_candidate_without_features_is_an_action_like_any_other():
    rng, rows = np.random.default_rng(0), 1_000
    index = rng.integers(2, size=rows)
    candidates = [{"discount": None}, {"discount": 5.0}]
    logs = {
        "x": rng.normal(size=rows),
        "possible_actions": [candidates] * rows,
        "action": [candidates[each] for each in index],
        "reward": rng.normal(index),
    }
    assert inspect(pa.table(logs), settings=one_step(state_features=["x"])).verdict == "bandit"


def test_a_behavior_policy_that_repeats_itself_does_not_make_a_bandit_sequential():
    logs = logs_of("pure noise")
    rng, first = np.random.default_rng(0), logs["sequence_number"].to_numpy() == 0
    switches = rng.random(ROWS) < np.where(first, 0.5, 0.1)
    action = switches.cumsum() % 2
    inspection = inspect(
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
    (advice,) = (each.text for each in inspection.reasons if each.code == "no_later_effect")
    assert "one_step=true" in advice


@pytest.mark.slow
def test_leaks_of_each_outcome_are_named_and_do_not_change_the_verdict():
    logs = logs_of("contextual", follows=True)
    frame = logs.select(["mdp_id", "reward", "terminal"]).to_pandas()
    rewards = frame.groupby("mdp_id").reward
    planted = {
        "to_come": rewards.transform("sum") - rewards.cumsum() + frame.reward,
        "churned": frame.terminal,
        "status": np.where(frame.reward > 0, "paid", "unpaid"),
    }
    inspection = inspect(changed(logs, planted))
    assert leaks(inspection) == {
        "to_come": "the reward still to come",
        "churned": "the ending",
        "status": "the reward",
    }
    assert inspection.verdict == "bandit"


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_cause_of_the_reward_that_the_behavior_policy_follows_is_no_leak(noise):
    problem = Problem("no_signal", lambda m: m.x + m.noise(noise))
    inspection = inspect(make_logs(problem, Logging(follows=True, propensities=False), ROWS, 0))
    assert (inspection.verdict, leaks(inspection)) == ("no_signal", {})


@pytest.mark.slow
def test_an_effect_is_found_among_hundreds_of_noise_features():
    noise = np.random.default_rng(0).normal(size=(200, 3_000))
    logs = changed(
        logs_of("contextual", rows=3_000), {f"n{i}": each for i, each in enumerate(noise)}
    )
    assert inspect(logs).verdict == "bandit"


def test_a_trusted_feature_is_no_leak():
    logs = logs_of("pure noise", rows=500, leak=0.0)
    assert leaks(inspect(logs)) == {"leak": "the reward"}
    assert not leaks(inspect(logs, trust=["leak"]))


@pytest.mark.slow
def test_wrong_propensities_are_named_and_not_used():
    logs = changed(logs_of("curved state", follows=True), action_probability=np.full(ROWS, 0.5))
    inspection = inspect(logs)
    assert (inspection.verdict, inspection.propensities) == ("no_signal", "estimated")
    assert "propensities_contradicted" in codes(inspection)


@pytest.mark.slow
def test_a_behavior_policy_that_never_explores_shows_no_effect_and_gets_a_warning():
    logs = logs_of("shared threshold")
    states = logs["state_features"].combine_chunks()
    action = states.field("x").to_numpy() + states.field("y").to_numpy() / 2 > 0
    inspection = inspect(changed(logs, action=action.astype(str), action_probability=np.ones(ROWS)))
    assert inspection.verdict == "no_signal"
    assert "little_exploration" in codes(inspection)


def test_a_rare_action_is_named():
    mdp = cliff_walk()
    inspection = inspect(mdp.logs(np.tile([0.5, 0.2, 0.005, 0.295], (8, 1)), rows=3_000))
    assert (inspection.verdict, inspection.propensities) == ("sequential", "logged")
    assert [use.action for use in inspection.actions if use.rare] == ["2"]
    assert "rare_actions" in codes(inspection)
    assert not leaks(inspection)


def test_one_step_logs_are_at_most_a_bandit_and_a_seed_repeats():
    logs = logs_of("contextual", rows=2_000).drop_columns(["mdp_id", "sequence_number", "terminal"])
    inspection = inspect(logs, settings={"one_step": True})
    assert inspection.verdict == "bandit"
    assert list(inspection.effects) == ["reward"]
    assert inspection == inspect(logs, settings={"one_step": True})


@pytest.mark.parametrize(
    "columns",
    [
        {"reward": np.zeros(300)},
        {"action": ["only"] * 300, "action_probability": np.ones(300)},
        {"mdp_id": ["one"] * 300, "sequence_number": np.arange(300), "terminal": [False] * 300},
        {"features": dict.fromkeys(("x", "y", *NOISE), np.ones(300))},
    ],
)
def test_degenerate_logs_get_an_answer(columns):
    inspection = inspect(changed(logs_of("pure noise", rows=300), **columns))
    assert inspection.verdict == "no_signal"
    assert "few_rows" in codes(inspection)
    assert set(inspection.features) == {"x", "y", *NOISE}


@pytest.mark.slow
def test_cartpole_pushes_velocities_and_the_angle_matters(shared_data):
    inspection = inspect(shared_data / "horizon" / "cartpole_parametric.json.gz")
    assert inspection.verdict == "sequential"
    assert sorted(name for name, each in inspection.features.items() if each.moved) == ["1", "3"]
    assert inspection.features["2"].importance > 5 * inspection.features["0"].importance
