import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError
from reagent_lite.pipeline.collect import collect
from reagent_lite.pipeline.rollout import rollout
from reagent_lite.serving.policy import Policy
from reagent_lite.timeline import open_transitions
from tests.envs.bundles import BALANCE, balancer, linear_bundle, schema

TORQUE = schema("012", "continuous", action_features=[Feature(name="3", low=-2, high=2)])


def collected(folder, env, steps, **options):
    collect(env, steps, folder / "logs.parquet", **options)
    return pd.read_parquet(folder / "logs.parquet")


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ("reagent_lite/Notification-v0", "discrete"),
        ("reagent_lite/JoinOrder-v0", "parametric"),
        ("Pendulum-v1", "continuous"),
    ],
)
def test_every_format_holds_the_same_transitions(tmp_path, env, kind):
    tables = []
    for name in ("logs.parquet", "logs.jsonl.gz", "logs.csv"):
        collect(env, 333, tmp_path / name, seed=1)
        with open_transitions(tmp_path / name) as transitions:
            assert transitions.manifest.table.action_kind == kind
            assert transitions.manifest.counts.transitions == 333
            table = pd.read_parquet(transitions.path).sort_values(["mdp_id", "sequence_number"])
        tables.append(table.reset_index(drop=True).dropna(axis=1, how="all"))
    assert table[table.truncated].next_state_features.notna().all()
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], check_like=True)


@pytest.mark.parametrize("env", ["reagent_lite/Notification-v0", "reagent_lite/JoinOrder-v0"])
def test_without_an_output_the_logs_are_returned_and_the_timeline_takes_them(tmp_path, env):
    logs = collect(env, 200, seed=1)
    pd.testing.assert_frame_equal(logs, collected(tmp_path, env, 200, seed=1))
    with open_transitions(logs) as transitions:
        assert transitions.manifest.counts.transitions == 200


def test_a_time_out_and_the_unfinished_episode_are_not_terminal(tmp_path):
    logs = collected(tmp_path, "Pendulum-v1", 450)
    assert logs.groupby("mdp_id", sort=False).size().tolist() == [200, 200, 50]
    assert not logs.terminal.any()
    assert logs.index[logs.next_state_features.notna()].tolist() == [199, 399, 449]
    assert (logs.action_probability == 1 / 4).all()


def test_notification_logs_look_like_real_ones(tmp_path):
    logs = collected(tmp_path, "reagent_lite/Notification-v0", 4000)
    states, metrics = pd.json_normalize(logs.state_features), pd.json_normalize(logs.metrics)
    assert set(states.segment) == {"loyal", "casual", "new"}
    assert states.friends.skew() > 2
    assert states[["device", "account_days", "relevance"]].isna().any().all()
    assert (metrics.clicks == logs.reward).all()
    assert (metrics.sends == (logs.action == "send")).all()


def test_a_seed_repeats_its_logs_and_no_other_run_shares_its_ids(tmp_path):
    first = collected(tmp_path, "CartPole-v1", 100, seed=1)
    pd.testing.assert_frame_equal(first, collected(tmp_path, "CartPole-v1", 100, seed=1))
    other = collected(tmp_path, "CartPole-v1", 100, seed=2)
    assert not {str(each) for each in first.state_features} & set(map(str, other.state_features))
    served = collected(tmp_path, "CartPole-v1", 100, seed=1, policy=balancer(tmp_path / "b"))
    assert not set(first.mdp_id) & (set(other.mdp_id) | set(served.mdp_id))


def test_a_bundle_logs_the_probabilities_that_it_serves_and_draws_by_them(tmp_path):
    bundle = balancer(tmp_path / "b", temperature=1.0)
    logs = collected(tmp_path, "CartPole-v1", 6500, policy=bundle)
    assert len(logs) == 6500
    assert set(logs.model_version) == {Bundle(bundle).manifest.model_version}
    policy = Policy(bundle)
    for row in logs.head(20).itertuples():
        served = policy.act(row.state_features)["probabilities"]
        assert row.action_probabilities == pytest.approx(served)
        assert row.action_probability == pytest.approx(served[int(row.action)])
    likeliest = logs.action_probabilities.map(max)
    assert (logs.action_probability == likeliest).mean() == pytest.approx(
        likeliest.mean(), abs=0.02
    )


def test_a_continuous_bundle_logs_true_densities(tmp_path):
    bundle = linear_bundle(tmp_path / "b", TORQUE, np.zeros((3, 1)), noise=0.5)
    logs = collected(tmp_path, "Pendulum-v1", 3000, policy=bundle)
    inside = logs.action.map(lambda action: abs(action["0"]) < 1)
    assert (inside / logs.action_probability).mean() == pytest.approx(2, rel=0.05)


def test_rollout_explores_as_served_unless_greedy(tmp_path):
    bundle = balancer(tmp_path, epsilon=0.9)
    served = rollout(bundle, "CartPole-v1", 20)
    assert served.undiscounted.low < served.mean_return < served.undiscounted.high < 100
    assert served == rollout(bundle, "CartPole-v1", 20)
    assert served != rollout(bundle, "CartPole-v1", 20, seed=1)
    greedy = rollout(bundle, "CartPole-v1", 3, greedy=True)
    assert (greedy.mean_return, greedy.truncated) == (500, 3)
    assert greedy.discounted.value == pytest.approx((1 - 0.99**500) / 0.01)


class Scripted(gymnasium.Env):
    """Episodes of one step, which pay whatever `rewards` returns next."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, rewards):
        self._rewards = rewards

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self._rewards(), True, False, {}


def test_rollout_gives_students_interval_and_takes_a_bundle_with_no_features(tmp_path):
    rewards = [1.0, 2.0, 6.0]
    gymnasium.register("tests/Scripted-v0", lambda: Scripted(rewards.pop))
    bundle = linear_bundle(tmp_path, schema([], actions="01"), np.zeros((0, 2)))
    result = rollout(bundle, "tests/Scripted-v0", 3).undiscounted
    expected = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (result.value, result.low, result.high) == pytest.approx((3, *expected))


@pytest.mark.parametrize(("names", "low"), [("01", 0), ("45", 1)])
def test_horizons_parametric_cartpole_has_a_flag_for_each_action(tmp_path, names, low):
    flags = [Feature(name=name, low=low, high=1) for name in names]
    bundle = linear_bundle(tmp_path, schema("0123", "parametric", action_features=flags), BALANCE)
    assert rollout(bundle, "CartPole-v1", 1).mean_return == 500


def test_a_lone_feature_is_matched_by_position(tmp_path):
    bundle = linear_bundle(tmp_path / "torque", TORQUE, np.zeros((3, 1)), noise=0.0)
    assert rollout(bundle, "Pendulum-v1", 2).mean_length == 200
    down = linear_bundle(tmp_path / "down", schema(["state"], actions="12"), [[0, 0]], [1, 0])
    logs = collected(tmp_path, "FrozenLake-v1", 20, policy=down)
    assert logs.action_probabilities.map(list).tolist() == [[0, 1, 0, 0]] * 20


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "Cannot make the environment"),
        ("no_such_module:Thing-v0", "Cannot make the environment"),
        ("Acrobot-v1", "does not fit the bundle: its state features"),
        ("reagent_lite/Notification-v0", "does not fit the bundle"),
    ],
)
def test_an_environment_that_is_unknown_or_does_not_fit_is_refused(tmp_path, env, message):
    with pytest.raises(InputError, match=message):
        collect(env, 10, tmp_path / "out" / "logs.csv", policy=balancer(tmp_path / "b"))
    assert not (tmp_path / "out").exists()


def test_other_actions_or_an_unknown_format_are_refused(tmp_path):
    bundle = linear_bundle(tmp_path, schema("0123", actions=["left", "right"]), BALANCE)
    with pytest.raises(InputError, match="its actions are"):
        rollout(bundle, "CartPole-v1", 1)
    with pytest.raises(InputError, match="which format"):
        collect("CartPole-v1", 10, tmp_path / "logs.xlsx")


@pytest.mark.slow
def test_the_commands(cli, tmp_path):
    bundle = balancer(tmp_path / "b", epsilon=0.9)
    done = cli("rollout", bundle, "--env", "CartPole-v1", "--episodes", 1, "--greedy")
    assert json.loads(done.stdout)["undiscounted"] == {"value": 500, "low": None, "high": None}
    done = cli("collect", "--env", "CartPole-v1", "--steps", 0, "--output", tmp_path / "x.csv")
    assert (done.returncode, done.stderr) == (2, "error: steps is 0, but must be 1 or more.\n")
