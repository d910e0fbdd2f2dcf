"""Segments, drivers, the imitation tree and agreement, on problems whose answers are known."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import reagent_lite as rl
from reagent_lite.cpe import intervals
from reagent_lite.cpe.segments import Population, lift_by_segment
from reagent_lite.cpe.terminal import print_report
from reagent_lite.data.schema import Feature

FEATURES = ["region", "x", "twin", "noise"]
SETTINGS = {"one_step": True, "columns.state_features": FEATURES}
GAIN = {"east": 1.0, "north": -0.6, "south": 1.0}  # of action b over a


def logs_of(count, seed=0):
    rng = np.random.default_rng(seed)
    x, region = rng.random(count), rng.choice(list(GAIN), count)
    action = rng.choice(["a", "b"], count, p=[0.75, 0.25])
    gain = pd.Series(region).map(GAIN).to_numpy()
    return pd.DataFrame(
        {
            "region": region,
            "x": x,
            "twin": x + rng.normal(0, 0.1, count),
            "noise": rng.normal(size=count),
            "action": action,
            "action_probability": np.where(action == "a", 0.75, 0.25),
            "reward": gain * (action == "b") + rng.normal(0, 0.3, count),
        }
    )


def rule(states):
    return np.where(states["x"] > 0.2, "b", "a")


def leaves(node):
    return [node] if node.condition is None else leaves(node.yes) + leaves(node.no)


@pytest.fixture(scope="module")
def report():
    return rl.evaluate(logs_of(3000), policy=rule, settings=SETTINGS)


def test_a_harmed_segment_is_found_though_the_policy_does_not_use_its_feature(report):
    assert report.verdict == "ship" and "segment_harmed" in {each.code for each in report.reasons}
    assert list(dict.fromkeys(each.feature for each in report.segments))[:2] in (
        ["region", "x"],
        ["x", "region"],
    )
    regions = {each.value: each for each in report.segments if each.feature == "region"}
    assert sum(each.episodes for each in regions.values()) == 3000
    for name, gain in GAIN.items():
        lift = regions[name].lift
        assert lift.low < gain * (0.8 - 0.25) < lift.high and lift.high - lift.low < 0.3


def test_the_rule_is_recovered(report, capsys):
    explanation = report.explanation
    assert explanation.agreement == approx(0.8 * 0.25 + 0.2 * 0.75, abs=0.03)
    assert [(each.feature, each.importance) for each in explanation.drivers] == [("x", 1.0)]
    tree = explanation.tree
    assert (tree.condition, tree.yes.action, tree.no.action) == ("x <= 0.2", "a", "b")
    assert tree.yes.share == approx(0.2, abs=0.03) and explanation.fidelity > 0.995
    print_report(report)
    assert (
        f"agrees with the behavior policy on {explanation.agreement:.1%}" in capsys.readouterr().out
    )


def test_categories_missing_values_and_named_segments():
    logs = logs_of(900)
    logs.loc[::3, "x"] = None
    logs.loc[:4, "region"] = "west"

    def policy(states):
        return np.where((states["region"] == "north") | states["x"].isna(), "a", "b")

    settings = SETTINGS | {"cpe.segments": ["x", "region"]}
    report = rl.evaluate(logs, policy=policy, settings=settings)
    tree = report.explanation.tree
    inner = tree.no if tree.no.condition else tree.yes
    assert {tree.condition, inner.condition} == {"region is north", "x is missing"}
    assert report.explanation.fidelity > 0.99 and len(leaves(tree)) == 3
    assert [each.feature for each in report.segments] == ["x"] * 5 + ["region"] * 4
    assert (report.segments[4].value, report.segments[4].episodes) == ("(missing)", 300)
    assert (report.segments[-1].episodes, report.segments[-1].lift) == (5, None)


def test_fidelity_is_judged_on_other_episodes():
    logs = logs_of(600)
    logs["region"] = [f"r{each}" for each in np.arange(600) // 2]
    logs["coin"] = np.random.default_rng(1).choice(["a", "b"], 600)
    explanation = rl.evaluate(logs, target_column="coin", settings=SETTINGS).explanation
    assert explanation.drivers == [] and explanation.fidelity == approx(0.5, abs=0.12)


def test_parametric_actions_are_explained_by_their_own_features():
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(400):
        prices = rng.permutation([rng.random(), 2 + rng.random(), 2 + rng.random()])
        candidates = [{"price": price, "size": rng.random()} for price in prices]
        rows.append(
            {
                "state_features": {"x": rng.random()},
                "possible_actions": candidates,
                "action": candidates[rng.integers(3)],
                "action_probability": 1 / 3,
                "reward": rng.random(),
                "target": [float(price < 1) for price in prices],
            }
        )
    report = rl.evaluate(pd.DataFrame(rows), target_column="target", settings={"one_step": True})
    explanation = report.explanation
    assert [each.feature for each in explanation.drivers] == ["candidate.price"]
    assert explanation.tree.yes.action == "take the candidate 100% of the time"
    assert explanation.fidelity == 1 and explanation.agreement == approx(1 / 3, abs=0.07)


def test_a_segment_that_is_no_feature_is_refused():
    with pytest.raises(rl.InputError, match=r"cpe\.segments names 'regoin'.*Did you mean 'region'"):
        rl.evaluate(logs_of(50), policy=rule, settings=SETTINGS | {"cpe.segments": ["regoin"]})


@pytest.mark.parametrize("rate", [0.5, 0.02])
def test_the_intervals_hold_at_once_though_the_features_are_chosen_by_them(rate):
    rng, count, missed = np.random.default_rng(0), 1000, 0
    features = [Feature(name=f"f{each}") for each in range(12)]
    for _ in range(100):
        scores = (rng.random(count) < rate) - rate  # no lift in any segment
        states = rng.integers(6, size=(count, len(features))).astype(float)
        population = Population(features, states.T.__getitem__, np.ones(count), np.arange(count))
        lift = intervals.mean(scores, np.ones(count))
        segments = lift_by_segment(lift, population, [], rl.Settings(), 1)
        assert len(segments) == 18
        missed += any(not each.lift.low <= 0 <= each.lift.high for each in segments)
    assert missed <= 9  # 5 are expected at most
