import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.cpe.report import read_report
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.schema import Feature
from reagent_lite.data.seen import find_seen, merge_seen
from reagent_lite.errors import InputError
from reagent_lite.pipeline.evaluate import evaluate, evaluate_bundle
from reagent_lite.settings import load_settings
from reagent_lite.timeline import open_transitions
from tests.cpe.cases import (
    BEHAVIOR,
    BETTER,
    GAMMA,
    MDP,
    WORSE,
    bundle_at,
    codes,
    logs_for,
    near,
    seen_in,
    trained_bundle,
)
from tests.envs.bundles import balancer, linear_bundle, schema

SETTINGS = {"gamma": GAMMA}


@pytest.mark.slow
def test_the_command_and_its_gate(cli, tmp_path):
    logs = logs_for(BETTER)
    pq.write_table(
        with_column(logs, "bad", MDP.column(WORSE, states_in(logs))), tmp_path / "l.parquet"
    )
    common = "evaluate", tmp_path / "l.parquet", "--output", tmp_path / "out", "--set", "gamma=0.9"
    good = cli(*common, "--target-column", "target", "--gate")
    assert good.returncode == 0 and "verdict: ship" in good.stdout
    stored = json.loads((tmp_path / "out/report.json").read_text())
    assert (stored["format_version"], stored["gamma"], stored["episodes"]) == (1, 0.9, 2000)
    assert list(stored["estimates"]) == [
        "dm",
        "ips",
        "wips",
        "dr",
        "wdr",
        "magic",
        "mdr",
        "mdr_memory",
    ]
    assert list(stored["one_step"]) == ["logged", "dm", "ips", "snips", "dr"]
    assert (stored["baseline"]["name"], stored["model_version"]) == ("logged", None)
    assert cli(*common, "--target-column", "bad", "--gate").returncode == 3
    assert read_report(tmp_path / "out").verdict == "reject"
    wrong = cli(*common, "--target-column", "targte")
    assert wrong.returncode == 2 and "Did you mean 'target'?" in wrong.stderr
    assert "Traceback" not in wrong.stderr and read_report(tmp_path / "out").verdict == "reject"


@pytest.mark.slow
def test_a_bundle_is_evaluated_as_served_against_a_baseline_and_by_its_own_gamma(tmp_path):
    policy, rival = bundle_at(tmp_path / "a"), bundle_at(tmp_path / "b", "210")
    logs = MDP.logs(BEHAVIOR, episodes=16_000, max_steps=12)
    report = evaluate(logs, tmp_path / "out", policy=policy, baseline=rival)
    truths = [MDP.value(MDP.policy_of(each), GAMMA) for each in (policy, rival)]
    assert report.gamma == GAMMA
    assert report.model_version == Bundle(policy).manifest.model_version
    assert report.baseline.name == Bundle(rival).manifest.model_version
    assert near(report.headline, truths[0], 0.1) and near(report.baseline, truths[1], 0.1)
    assert near(report.lift, truths[0] - truths[1], 0.12)
    assert abs(truths[0] - truths[1]) > 0.2
    assert report == read_report(tmp_path / "out/report.json")
    itself = evaluate(
        logs, tmp_path / "out", policy=policy, baseline=policy, settings={"gamma": 0.5}
    )
    assert (itself.gamma, itself.lift.value, itself.verdict) == (0.5, 0, "hold")


def test_actions_that_only_one_side_knows(tmp_path):
    logs = MDP.logs(BEHAVIOR, episodes=500)
    fewer = evaluate(logs, policy=bundle_at(tmp_path / "a", "01"))
    assert {shift.name: shift.policy for shift in fewer.action_shift}["2"] == 0
    unlisted = logs.select(
        ["mdp_id", "sequence_number", "state_features", "action", "action_probability", "reward"]
    )
    more = evaluate(unlisted, policy=bundle_at(tmp_path / "b", "0123"))
    assert "unsupported_actions" in codes(more)


@pytest.mark.slow
def test_parametric_actions(tmp_path):
    inputs = schema(["state"], "parametric", action_features=["id"])
    policy = linear_bundle(tmp_path / "a", inputs, [[1.0]], -2.5, gamma=GAMMA, epsilon=0.6)
    logs = MDP.logs(BEHAVIOR, episodes=12_000, parametric=True, max_steps=12)
    report = evaluate(logs, policy=policy)
    truth = MDP.value(MDP.policy_of(policy), GAMMA)
    assert all(near(each, truth, 0.14) for each in report.estimates.values())
    assert abs(MDP.value(BEHAVIOR, GAMMA) - truth) > 0.14


def test_time_gaps_discount_by_the_clock():
    logs = logs_for(BETTER)
    logs = with_column(logs, "sequence_number", 30 * logs["sequence_number"].to_numpy())
    report = evaluate(logs, target_column="target", settings=SETTINGS | {"time_unit": 10})
    truth = MDP.value(BETTER, GAMMA**3)
    assert all(near(each, truth, 0.16) for each in report.estimates.values())
    assert abs(MDP.value(BETTER, GAMMA) - truth) > 0.2


@pytest.mark.parametrize(("density", "noise"), [(0.25, 0.5), (1.0, 0.5), (0.25, 0.0)])
@pytest.mark.slow
def test_continuous_actions(tmp_path, density, noise):
    """Two steps. The first action becomes the state; the reward is the state plus the action."""
    rng, episodes = np.random.default_rng(0), 2500
    action = rng.uniform(-2, 2, (episodes, 2))
    state = np.column_stack([rng.normal(size=episodes), action[:, 0]])
    logs = pa.table(
        {
            "mdp_id": np.arange(episodes).repeat(2),
            "sequence_number": np.tile([0, 1], episodes),
            "state_features": [{"x": x, "t": i % 2} for i, x in enumerate(state.ravel())],
            "action": [{"push": a} for a in action.ravel()],
            "action_probability": np.full(2 * episodes, density),
            "reward": (state + action).ravel(),
        }
    )
    inputs = schema(["x"], "continuous", action_features=[Feature(name="push", low=-2, high=2)])
    policy = linear_bundle(tmp_path / "a", inputs, [[0.0]], 0.5, gamma=1, noise=noise)
    report = evaluate(logs, policy=policy)
    truth = 3 * 2 * np.tanh(0.5 + noise * rng.normal(size=10**6)).mean()
    assert report.estimates["dm"].value == approx(truth, rel=0.08)
    if density != 1 and noise:
        assert report.verdict == "ship" and near(report.estimates["ips"], truth, 0.3)
    else:
        assert report.verdict == "hold" and report.estimates["wdr"] is None
        cause = "no_propensities" if density == 1 else "no_density"
        assert cause in {reason.code for reason in report.reasons}


@pytest.mark.parametrize(("power", "source"), [(1, "logged"), (2, "none")])
@pytest.mark.slow
def test_a_density_of_one_is_believed_of_a_uniform_behavior_policy_alone(tmp_path, power, source):
    x, bids = np.random.default_rng(0).random((2, 1000)) ** power
    logs = pa.table(
        {
            "state_features": [{"x": each} for each in x],
            "action": [{"bid": each} for each in bids],
            "action_probability": np.ones(1000),
            "reward": bids,
        }
    )
    inputs = schema(["x"], "continuous", action_features=[Feature(name="bid", low=0, high=1)])
    policy = linear_bundle(tmp_path / "a", inputs, [[0.0]], 0.5, noise=0.5)
    report = evaluate(logs, policy=policy, settings={"one_step": True})
    assert report.diagnostics.propensities == source


def test_a_deterministic_continuous_behavior_policy_holds_even_on_the_models_word(tmp_path):
    x = np.random.default_rng(0).normal(size=400)
    rows = [{"state_features": {"x": each}, "action": {"push": each}, "reward": each} for each in x]
    inputs = schema(["x"], "continuous", action_features=[Feature(name="push", low=-2, high=2)])
    policy = linear_bundle(tmp_path / "a", inputs, [[0.0]], 1.0, noise=0.1)
    settings = {"one_step": True, "gate.allow_model_only": True}
    report = evaluate(pa.Table.from_pylist(rows), policy=policy, settings=settings)
    assert "no_exploration" in codes(report)


def test_metrics_and_guardrails():
    logs = logs_for(BETTER)
    reward = logs["reward"].to_numpy()
    logs = with_column(logs, "metrics", [{"up": 2 * r, "down": -r} for r in reward])

    def guarded(limits):
        settings = SETTINGS | {"gate.guardrails": limits}
        return evaluate(logs, target_column="target", settings=settings)

    report = guarded({"up": 0, "down": 0.1})
    assert report.metrics["up"].lift.value == approx(2 * report.lift.value, rel=1e-4)
    assert report.metrics["down"].estimates["dm"].value == approx(
        -report.estimates["dm"].value, rel=1e-4
    )
    assert (report.verdict, codes(report)) == ("hold", {"guardrail"})
    assert guarded({"down": 10}).verdict == "ship"
    with pytest.raises(InputError, match="Did you mean 'down'"):
        guarded({"dwon": 1})


def test_mixed_model_versions_hold_until_a_baseline_is_named():
    parts = [logs_for(BETTER, episodes=1000, seed=seed) for seed in (0, 1)]
    logs = pa.concat_tables(
        with_column(t, "model_version", [f"v{i}"] * len(t)) for i, t in enumerate(parts)
    )
    options = {"target_column": "target", "settings": SETTINGS}
    assert codes(evaluate(logs, **options)) == {"mixed_loggers"}
    assert evaluate(logs, baseline="logged", **options).verdict == "ship"


@pytest.mark.slow
def test_the_forms_of_a_target_column_agree():
    logs = logs_for(np.array([[0.5, 0.5, 0], [0.2, 0.3, 0.5]] * 3), episodes=100)
    lists = logs["target"].to_pylist()
    maps = [{str(a): p for a, p in reversed(list(enumerate(each))) if p} for each in lists]
    forms = [lists, maps, pa.array(maps, pa.map_(pa.string(), pa.float64()))]
    forms += [list(map(json.dumps, lists)), list(map(json.dumps, maps)), list(map(str, maps))]
    values = [
        evaluate(with_column(logs, "a.b", form), target_column="a.b").estimates["ips"].value
        for form in forms
    ]
    assert values == approx([values[0]] * len(forms))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "is empty"),
        ("0.5", "holds '0.5'"),
        ("[0.5, 0.5]", "2 probabilities for 3"),
        ("[50, 30, 20]", "adds up to 100"),
        ("[1.5, -0.5, 0]", "least value of -0.5"),
        ('{"7": 1}', "'7', which is not among"),
    ],
)
def test_a_bad_target_cell_is_named(tmp_path, cell, message):
    logs = logs_for(BETTER, episodes=5)
    logs = with_column(logs, "target", [cell] + ["[1, 0, 0]"] * (len(logs) - 1))
    with pytest.raises(InputError, match=f"mdp_id '0-1' and sequence_number 0.*{message}"):
        evaluate(logs, tmp_path / "out", target_column="target")
    assert not list(tmp_path.iterdir())


def test_other_bad_input(tmp_path):
    logs, out = logs_for(BETTER, episodes=5), tmp_path / "out"
    with pytest.raises(InputError, match="Name one policy"):
        evaluate(logs, out)
    with pytest.raises(InputError, match="knows none of the logged actions"):
        evaluate(logs, out, policy=bundle_at(tmp_path / "a", "xy"))
    stranger = linear_bundle(tmp_path / "b", schema(["age"], actions="012"), [[0, 1, 2]])
    with pytest.raises(InputError, match="features that the logs lack, such as 'age'"):
        evaluate(logs, out, policy=stranger)
    with pytest.raises(InputError, match="did not write"):
        evaluate(logs, stranger, target_column="target")
    (tmp_path / "report.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        read_report(tmp_path)


def test_seen_episodes_are_left_out_and_counted(tmp_path):
    old, new = (MDP.logs(BEHAVIOR, episodes=300, seed=seed) for seed in (0, 1))
    policy = trained_bundle(tmp_path / "a", seen_in(old))
    report = evaluate(pa.concat_tables([old, new]), policy=policy)
    assert (report.episodes, report.data.left_out) == (300, {"seen_in_training": 300})
    assert report.logged == evaluate(new, policy=policy).logged
    with pytest.raises(InputError, match="All 300 episodes"):
        evaluate(old, policy=bundle_at(tmp_path / "b"), baseline=policy)
    unlisted = evaluate(new, policy=trained_bundle(tmp_path / "c", None))
    assert "seen_unknown" in codes(unlisted)


@pytest.mark.slow
def test_seen_goes_by_id_but_only_where_the_content_bears_it_out():
    def renumbered(logs):
        return with_column(logs, "mdp_id", np.cumsum(logs["sequence_number"].to_numpy() == 0))

    def found(logs, stored):
        with open_transitions(logs) as transitions:
            seen, namesakes = find_seen(Dataset(transitions), stored)
        return int(seen.sum()), namesakes

    old, fresh = (renumbered(MDP.logs(BEHAVIOR, episodes=600, seed=seed)) for seed in (0, 1))
    stored = seen_in(old.filter(old["sequence_number"].to_numpy() < 2))
    assert len(stored) < 600 * 8 + 200
    assert found(fresh, stored) == (0, 600)
    grown = with_column(old, "reward", old["reward"].to_numpy() + 1)
    assert found(grown, stored) == (600, 0)
    assert found(fresh, merge_seen(stored, seen_in(fresh))) == (600, 0)
    halves = [
        old.filter(old["mdp_id"].to_numpy() <= 300),
        fresh.filter(fresh["mdp_id"].to_numpy() > 300),
    ]
    assert 300 <= found(pa.concat_tables(halves), stored)[0] < 320


def test_one_step_rows_are_found_wherever_they_stand():
    rows = [{"state_features": {"x": i / 7}, "action": "a", "reward": 0.0} for i in range(400)]
    settings = {"one_step": True}
    stored = seen_in(pa.Table.from_pylist(rows[:300]), settings)
    with open_transitions(pa.Table.from_pylist(rows[::-1]), settings) as transitions:
        seen, _ = find_seen(Dataset(transitions), stored)
    assert seen.tolist() == [False] * 100 + [True] * 300


def test_a_run_is_reported_on_its_test_episodes_even_if_they_exceed_memory(tmp_path, monkeypatch):
    policy, settings = Bundle(bundle_at(tmp_path / "a")), load_settings()
    with open_transitions(MDP.logs(BEHAVIOR, episodes=3000)) as transitions:
        dataset = Dataset(transitions)
        test = np.arange(3000) < 900
        report = evaluate_bundle(dataset, test, policy, settings, fit_on=~test)
        monkeypatch.setattr(dataset, "rows_that_fit", lambda *_: 2000)
        sampled = evaluate_bundle(dataset, test, policy, settings, fit_on=~test)
    assert (report.episodes, report.data.rows) == (900, dataset.rows(test))
    assert near(report.headline, MDP.value(MDP.policy_of(tmp_path / "a"), GAMMA), 0.35)
    assert (sampled.episodes, sampled.data.rows) == (900, dataset.rows(test))
    assert "streamed" in {reason.code for reason in sampled.reasons}
    assert sampled.estimates["wips"].value == pytest.approx(report.estimates["wips"].value)


def test_intervals_widen_when_episodes_share_a_customer():
    logs = logs_for(BETTER, mdp=replace(MDP, endings=np.ones((6, 3))))
    customer = np.arange(2000) % 50
    logs = with_column(logs, "reward", logs["reward"].to_numpy() + customer / 5)
    apart = evaluate(logs, target_column="target").logged
    together = evaluate(
        with_column(logs, "unit_id", customer.astype(str)), target_column="target"
    ).logged
    assert together.high - together.low > 4 * (apart.high - apart.low)


@pytest.mark.slow
def test_open_bandit(shared_data, tmp_path):
    frame = pd.read_csv(shared_data / "open-bandit/men_bts.csv.gz")
    frame["uniform"] = json.dumps({str(item): 1 / 34 for item in range(34)})
    frame.to_csv(tmp_path / "logs.csv", index=False)
    columns = {"action": "item_id", "reward": "click", "action_probability": "propensity_score"}
    settings = {
        "one_step": True,
        "columns": columns | {"state_features": ["position", "user_feature_*"]},
    }
    report = evaluate(tmp_path / "logs.csv", target_column="uniform", settings=settings)
    for ips, snips in (
        (report.one_step["ips"], report.one_step["snips"]),
        (report.estimates["ips"], report.estimates["wips"]),
    ):
        assert (ips.value, snips.value) == approx((0.0030086, 0.0031894), abs=1e-7)
        assert snips.low < 0.0046 < snips.high  # what the uniform policy earned in the A/B test
    assert report.diagnostics.effective_sample_size == approx(655.7, abs=0.05)
    assert codes(report) <= {"lift_uncertain"}


@pytest.mark.slow
def test_horizons_cartpole_has_no_propensities(shared_data, tmp_path):
    logs, policy = (
        shared_data / "horizon/cartpole_discrete.json.gz",
        balancer(tmp_path / "a", epsilon=0.1),
    )
    report = evaluate(logs, policy=policy, settings={"episodes.max_steps": 200})
    assert (report.verdict, report.diagnostics.propensities) == ("hold", "estimated")
    assert (report.episodes, report.estimand.cut_off_episodes) == (101, 53)
    assert 50 < report.estimates["dm"].value <= 100


@pytest.mark.parametrize("cheapest", [False, True])
@pytest.mark.slow
def test_listing_the_taken_candidate_first_neither_fakes_nor_hides_a_mismatch(cheapest):
    rng = np.random.default_rng(0)
    prices = rng.random((2000, 3))
    candidates = [[{"price": p} for p in row] for row in (np.sort(prices) if cheapest else prices)]
    logs = pa.table(
        {
            "state_features": [{"budget": budget} for budget in rng.random(len(candidates))],
            "possible_actions": candidates,
            "action": [row[0] for row in candidates],
            "action_probability": [1 / 3] * len(candidates),
            "reward": rng.random(len(candidates)),
            "target": [[1 / 3] * 3] * len(candidates),
        }
    )
    report = evaluate(logs, target_column="target", settings={"one_step": True})
    assert ("propensity_mismatch" in codes(report)) == cheapest
