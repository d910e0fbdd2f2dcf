"""Down-sampled logs, flat target columns, logs without features, and repeated candidates."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

import reagent_lite as rl
from benchmarks.cpe_accuracy import as_arrays
from benchmarks.cpe_problems import with_column
from reagent_lite.cpe.selection import choose, score_policies
from tests.cpe.cases import BEHAVIOR, BETTER, GAMMA, MDP, codes, logs_for, near, report_on

ONE_STEP = {"one_step": True}


def clicks(rows, seed=0, noise=0.0):
    """Most of `old`'s rows without a click were dropped, so unweighted it looks the better arm.

    `old` is taken 3 times in 4 and clicks 10% of the time, and `new` clicks 30% of the time.
    """
    rng = np.random.default_rng(seed)
    is_new = rng.random(rows) < 0.25
    click = rng.random(rows) < np.where(is_new, 0.3, 0.1)
    weight = np.where(click | is_new, 1.0, 10.0)
    frame = pd.DataFrame(
        {
            "mdp_id": np.arange(rows).astype(str),
            "sequence_number": 0,
            "terminal": True,
            "state_features": [
                {"x": x} for x in rng.integers(2, size=rows) + noise * rng.random(rows)
            ],
            "action": np.where(is_new, "new", "old"),
            "action_probability": np.where(is_new, 0.25, 0.75),
            "possible_actions": [["new", "old"]] * rows,
            "reward": 1.0 * click,
            "metrics": [{"misses": 1.0 - each} for each in click],
            "target": [[0.8, 0.2]] * rows,
            "sample_weight": weight,
        }
    )
    return pa.Table.from_pandas(frame[rng.random(rows) < 1 / weight], preserve_index=False)


@pytest.mark.parametrize(
    ("noise", "model"), [(0, "table"), pytest.param(1, "trees", marks=pytest.mark.slow)]
)
def test_sampling_weights_reach_every_number(noise, model):
    report, truth = report_on(clicks(20_000, noise=noise)), 0.8 * 0.3 + 0.2 * 0.1
    assert (report.verdict, codes(report), report.diagnostics.value_model) == ("ship", set(), model)
    assert near(report.logged, 0.15, 0.012) and near(report.one_step.pop("logged"), 0.15, 0.012)
    for estimates in (report.estimates, report.one_step):
        assert all(near(each, truth, 0.03) for each in estimates.values())
    assert near(report.metrics["misses"].lift, 0.15 - truth, 0.02)
    assert report.diagnostics.mean_weight == approx(1, abs=0.04)
    shifts = {shift.name: (shift.logged, shift.policy) for shift in report.action_shift}
    assert shifts["new"] == approx((0.25, 0.8), abs=0.02)
    assert report.data.weighted and "sampling weight" in report.estimand.text


def test_the_same_logs_without_their_weights_are_held():
    assert "propensity_mismatch" in codes(report_on(clicks(5000).drop_columns("sample_weight")))


@pytest.mark.slow
def test_the_behavior_model_uses_the_weights():
    logs = clicks(20_000)
    report = report_on(with_column(logs, "action_probability", np.full(len(logs), np.nan)))
    assert report.diagnostics.mean_weight == approx(1, abs=0.05)
    assert report.estimates["ips"].value == approx(0.26, abs=0.03)


@pytest.mark.parametrize("has_propensities", [True, False], ids=["WDR", "marginalized DR"])
def test_checkpoint_selection_uses_the_weights(has_propensities):
    episodes, _, normalization = as_arrays(clicks(20_000))
    if not has_propensities:
        episodes = replace(episodes, propensity=np.full(episodes.rows, np.nan))
    old, new = (np.tile(each, len(episodes)) for each in ([0.0, 1], [1.0, 0]))
    validation = np.arange(len(episodes)) % 2 == 0
    scores = score_policies(episodes, validation, [old, new], normalization, rl.load_settings())
    assert [score.value for score in scores] == approx([0.1, 0.3], abs=0.03)
    assert choose(scores) == 1


def test_selection_corrects_for_drift_even_with_a_small_effective_sample():
    """`new` earns 0.1 more, but took over from `old` just as the base rate fell by 1."""
    rng, rows = np.random.default_rng(0), 4000
    is_late = np.arange(rows) >= rows / 2
    is_new = is_late == (rng.random(rows) < 0.9)
    logs = clicks(3 * rows).drop_columns("sample_weight").slice(0, rows)
    logs = with_column(logs, "action", np.where(is_new, "new", "old"))
    logs = with_column(logs, "action_probability", np.where(is_new == is_late, 0.9, 0.1))
    episodes, _, normalization = as_arrays(with_column(logs, "reward", 0.1 * is_new - is_late))
    old, new = (np.tile(each, len(episodes)) for each in ([0.0, 1], [1.0, 0]))
    settings = rl.load_settings({"gate.min_effective_sample_size": 1e9})
    validation = np.arange(len(episodes)) % 2 == 0
    assert choose(score_policies(episodes, validation, [new, old], normalization, settings)) == 0


def test_weighted_episodes_with_truncation_and_the_scale_of_the_weights():
    """Truncated episodes are thinned out, so FQE's transitions and endings need the weights."""
    mdp = replace(MDP, rewards=MDP.rewards + 2)
    logs = logs_for(BETTER, mdp=mdp, episodes=12_000, max_steps=6)
    episode = np.cumsum(logs["sequence_number"].to_numpy() == 0) - 1
    weight = np.where(np.bincount(episode, logs["terminal"].to_numpy()) > 0, 1.0, 4.0)
    kept = (np.random.default_rng(1).random(len(weight)) < 1 / weight)[episode]
    report, scaled = (
        report_on(with_column(logs, "sample_weight", scale * weight[episode]).filter(kept))
        for scale in (1, 1e-3)
    )
    assert near(report.logged, mdp.value(BEHAVIOR, GAMMA), 0.25)
    assert all(near(each, mdp.value(BETTER, GAMMA), 0.55) for each in report.estimates.values())
    assert dict(scaled.lift) == approx(dict(report.lift), rel=1e-4)


def test_a_weight_column_from_the_file_to_the_report(tmp_path):
    frame = clicks(5000).to_pandas().rename(columns={"sample_weight": "w"})
    frame = frame[["action", "action_probability", "reward", "w"]].assign(x=1, choice="new")
    frame.to_csv(tmp_path / "logs.csv", index=False)
    settings = ONE_STEP | {"columns.weight": "w", "columns.state_features": ["x"]}
    report = rl.evaluate(tmp_path / "logs.csv", target_column="choice", settings=settings)
    assert report.logged.value == approx(np.average(frame["reward"], weights=frame["w"]))
    assert near(report.headline, 0.3, 0.05)


def bandit(actions, rows=400):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "state_features.x": rng.integers(2, size=rows),
            "action": rng.choice(actions, rows),
            "action_probability": 1 / len(actions),
            "reward": rng.normal(size=rows),
        }
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("actions", [["a", "b.c"], [3, 10]])
def test_flat_columns_and_a_column_of_names(tmp_path, actions, suffix):
    logs, (first, second) = bandit(actions), actions
    x = logs["state_features.x"]
    logs[f"new.{first}"], logs[f"new.{second}"] = np.where(x, 0.2, np.nan), np.where(x, 0.8, 1)
    logs["choice"] = np.where(x, first, second)
    logs["shadow"] = [json.dumps({"best": {"action": each}}) for each in logs["choice"]]
    options = {"sep": ";", "decimal": ","} if suffix == "csv" else {}
    getattr(logs, f"to_{suffix}")(tmp_path / f"logs.{suffix}", index=False, **options)
    report = rl.compare(
        tmp_path / f"logs.{suffix}",
        target_columns=["new", "choice", "shadow.best.action"],
        settings=ONE_STEP,
    )
    of_second = logs[f"new.{second}"]
    for name, probability in {
        "new": np.where(logs["action"] == second, of_second, 1 - of_second),
        "choice": logs["action"] == logs["choice"],
        "shadow.best.action": logs["action"] == logs["choice"],
    }.items():
        by_hand = np.mean(2 * probability * logs["reward"])
        assert report.candidates[name].estimates["ips"].value == approx(by_hand)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"new": "B"}, r"holds 'B'. Give every row an action's name \('a', 'b'\)"),
        ({"new": 0.8}, "holds '0.8'"),
        ({"new.a": 0.5, "new.b": 0.2}, "adds up to 0.7"),
        ({"new.a": "half", "new.b": 0.5}, "something other than numbers"),
        ({"new.x": 0.5, "new.y": 0.5}, "none of the logged ones"),
        ({"news.a": 1}, "Did you mean 'news'"),
    ],
)
def test_a_bad_flat_or_named_target(columns, message):
    with pytest.raises(rl.InputError, match=message):
        rl.evaluate(
            bandit(["a", "b"], 20).assign(**columns), target_column="new", settings=ONE_STEP
        )


@pytest.mark.parametrize("rows", [30, 2000], ids=["trees", "table"])
def test_logs_with_no_state_features(rows, tmp_path):
    logs = bandit(["a", "b"], rows).drop(columns="state_features.x")
    logs["reward"] += logs["action"] == "b"
    settings = ONE_STEP | {"columns.state_features": []}
    report = rl.evaluate(logs, tmp_path, policy=lambda frame: ["b"] * len(frame), settings=settings)
    mean_of_b = logs["reward"][logs["action"] == "b"].mean()
    assert report.estimates["wips"].value == approx(mean_of_b)
    assert report.estimates["dm"].value == approx(mean_of_b, abs=0.3 if rows < 100 else 0.01)
    assert report.verdict == ("hold" if rows < 100 else "ship")


def menu(target, propensity="of the slot", slot_probability=(0.25,) * 4, indexed=False):
    """The two middle slots hold the same dish, which earns 1. Logs without an index omit which."""
    rng, dishes, rows = np.random.default_rng(0), ["soup", "steak", "steak", "salad"], 2000
    slots = rng.choice(4, rows, p=slot_probability)
    is_steak = np.isin(slots, [1, 2])
    logs = {
        "state_features": [{"u": u} for u in rng.integers(2, size=rows)],
        "action": [{"dish": dishes[slot]} for slot in slots],
        "possible_actions": [[{"dish": dish} for dish in dishes]] * rows,
        "action_probability": {
            "of the slot": np.take(slot_probability, slots),
            "of the dish": np.where(is_steak, 0.5, 0.25),
            "wrong": np.where(is_steak, 0.1, 0.4),
        }[propensity],
        "reward": 1.0 * (slots == 2 if indexed else is_steak),
        "target": [target] * rows,
    }
    logs |= {"action_index": slots} if indexed else {}
    return rl.evaluate(pa.table(logs), target_column="target", settings=ONE_STEP)


@pytest.mark.parametrize(
    "options", [{}, {"propensity": "of the dish"}, {"slot_probability": (0.1, 0.6, 0.2, 0.1)}]
)
@pytest.mark.parametrize("target", [[0.0, 0.9, 0, 0.1], [0.0, 0, 0.9, 0.1]])
def test_duplicate_candidates_are_one_action(target, options):
    report = menu(target, **options)
    assert (report.verdict, codes(report)) == ("ship", set())
    assert near(report.estimates["ips"], 0.9, 0.08)


def test_duplicates_hide_neither_wrong_propensities_nor_what_an_index_tells_apart():
    assert "propensity_mismatch" in codes(menu([0.25] * 4, propensity="wrong"))
    by_slot = menu([0.0, 0, 0.9, 0.1], indexed=True)
    assert by_slot.verdict == "ship" and near(by_slot.estimates["ips"], 0.9, 0.12)
