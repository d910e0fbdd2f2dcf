"""The subscription problem's logs and its simulator tell the same story."""

import numpy as np
import pytest

import reagent_lite as rl
from reagent_lite.envs import subscription


def test_the_value_is_the_mean_return_of_long_logs():
    customers = subscription.Subscribers()
    policy = customers.exploring(customers.rule, epsilon=0.1)
    logs = customers.logs(policy, units=3000, window=60).to_pandas()
    first = logs.groupby("mdp_id")["sequence_number"].transform("min")
    logs["discounted"] = logs["reward"] * 0.9 ** logs["sequence_number"]
    returns = logs[first == 0].groupby("mdp_id")["discounted"].sum()
    assert customers.value(policy, gamma=0.9) == pytest.approx(returns.mean(), rel=0.04)
    assert 0.01 < logs["terminal"].mean() < 0.03
    assert logs["action_probability"].lt(0.5).mean() == pytest.approx(0.08, abs=0.005)


def test_payments_come_late_and_the_latest_are_missing():
    decisions, feedback = (each.to_pandas() for each in subscription.export(300, weeks=8))
    joined = decisions.merge(feedback, on="decision_id", how="left", suffixes=("", "_paid"))
    days = (joined["timestamp_paid"] - joined["timestamp"]) / np.timedelta64(1, "D")
    assert days.min() >= 0 and 13 < days.max() <= 14
    assert set(joined.loc[days.isna(), "sequence_number"]) == {7}


def test_the_environment_logs_the_same_features_and_the_offers_cost():
    logs = rl.collect("reagent_lite/Subscription-v0", 200)
    exported = subscription.export(5, weeks=1).decisions["state_features"].type
    assert set(logs["state_features"][0]) == {field.name for field in exported}
    spend = logs["metrics"].map(lambda metrics: metrics["spend"]).groupby(logs["action"]).mean()
    assert (spend["none"], spend["call"]) == (0, 3)
