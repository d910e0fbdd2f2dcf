"""Logs that exceed memory: the models see a sample, and the estimators every row."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

import reagent_lite as rl
from benchmarks.cpe_problems import with_column
from benchmarks.cpe_worlds import HIDDEN
from reagent_lite.arrays import offsets_of, take_groups
from reagent_lite.cpe import estimators, intervals
from reagent_lite.cpe.fqe import SampleModels
from reagent_lite.cpe.samples import Bootstrap, Chunks, Sample, Values
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories
from reagent_lite.data import dataset as dataset_module
from reagent_lite.data.dataset import Dataset
from reagent_lite.timeline import open_transitions
from tests.cpe.cases import BEHAVIOR, BETTER, GAMMA, MDP, bundle_at, codes, logs_for


@pytest.fixture
def hold_only(monkeypatch):
    return lambda rows: monkeypatch.setattr(Dataset, "rows_that_fit", lambda *_: rows)


def evaluate(logs, settings=None, **policy):
    policy = policy or {"target_column": "target"}
    return rl.evaluate(logs, settings={"gamma": GAMMA} | (settings or {}), **policy)


def ends(interval):
    return interval.value, interval.low, interval.high


def width(interval):
    return interval.high - interval.low


def test_every_estimate_is_the_same_however_the_rows_are_divided():
    rng = np.random.default_rng(0)
    lengths = np.concatenate([np.ones(40, dtype=int), rng.integers(1, 9, size=260)])
    offsets, rows = offsets_of(lengths), lengths.sum()
    reward, q, v, log_ratio = rng.normal(size=(4, rows))
    log_ratio[::17] = -np.inf
    ratios, truncated = rng.random((3, rows)), rng.random(300) < 0.4
    tail, weight, unit = rng.normal(size=300) * truncated, 1 + rng.random(300), np.arange(300) % 70

    def part(episodes):
        row, own = take_groups(offsets, episodes)
        layout = Trajectories.of(own, np.full(len(row), 0.9), weight[episodes], unit[episodes])
        bootstrap = Bootstrap(truncated[episodes], tail[episodes], ratios[0, row], True, 1.0, 2.0)
        values = Values(q[row], v[row], ratios[1, row], bootstrap, ratios[2, row])
        return Sample(layout, reward[row], ImportanceWeights(layout, log_ratio[row] / 2), values)

    whole = part(np.arange(300))
    groups = [np.arange(41, 300, 2), np.arange(40), np.arange(40, 300, 2)]
    divided = Chunks(lambda: ((part(group), group) for group in groups), whole.episodes)

    def all_of(rows):
        found = estimators.estimate_all(rows) | {"logged": estimators.logged(rows)}
        del found["mdr_memory"]  # it keeps the total weight of each chunk, not only that of all
        return found

    expected, found = all_of(whole), all_of(divided)
    assert len(expected) == 8 and found.keys() == expected.keys()
    for name, estimate in expected.items():
        assert found[name].value == approx(estimate.value), name
        assert found[name].influence == approx(estimate.influence), name
        assert intervals.bounds(found[name], unit) == approx(intervals.bounds(estimate, unit)), name
    assert divided.effective_sample_size == approx(whole.weights.effective_sample_size)


@pytest.fixture(scope="module")
def logs():
    logs = logs_for(BETTER, episodes=4000)
    episode = np.cumsum(logs["sequence_number"].to_numpy() == 0) - 1
    cost = (logs["action"].to_numpy(zero_copy_only=False) == "0") * 1.0
    logs = with_column(logs, "metrics", pa.StructArray.from_arrays([cost], ["cost"]))
    logs = with_column(logs, "weight", 1.0 + episode % 3)
    return with_column(logs, "unit_id", (episode % 1500).astype(str))


@pytest.mark.slow
def test_a_streamed_report_agrees_with_one_from_memory(logs, hold_only, monkeypatch):
    settings = {"columns": {"weight": "weight"}, "gate": {"ceilings": {"cost": 5}}}
    whole = evaluate(logs, settings)
    hold_only(4000)
    units, predict, fit = {"scored": set()}, SampleModels.predict, SampleModels.__init__

    def fit_and_note(self, problem, *rest):
        units["fitted"] = set(problem.episodes.unit)
        fit(self, problem, *rest)

    def predict_and_note(self, problem, *rest):
        units["scored"] |= set(problem.episodes.unit)
        return predict(self, problem, *rest)

    monkeypatch.setattr(SampleModels, "__init__", fit_and_note)
    monkeypatch.setattr(SampleModels, "predict", predict_and_note)
    streamed = evaluate(logs, settings)

    assert len(units["fitted"]) + len(units["scored"]) == 1500 > 4 * len(units["fitted"])
    assert "streamed" in {reason.code for reason in streamed.reasons}
    assert (streamed.verdict, streamed.episodes) == ("ship", 4000)
    assert (streamed.data.rows, streamed.data.units, streamed.data.left_out) == (
        len(logs),
        1500,
        {},
    )
    for first, second in ((streamed, whole), (streamed.metrics["cost"], whole.metrics["cost"])):
        assert ends(first.logged) == approx(ends(second.logged))
        for name in ("ips", "wips"):
            assert ends(first.estimates[name]) == approx(ends(second.estimates[name]))
        for name in ("dr", "wdr", "magic", "mdr", "mdr_memory"):
            assert first.estimates[name].value == approx(second.estimates[name].value, abs=0.1)
    for name in ("logged", "ips", "snips"):
        assert ends(streamed.one_step[name]) == approx(ends(whole.one_step[name]))
    assert width(streamed.lift) == approx(width(whole.lift), rel=0.1)
    assert width(streamed.estimates["dm"]) > 1.5 * width(whole.estimates["dm"])
    for name in ("effective_sample_size", "mean_weight", "mean_step_ratio", "allowed_range"):
        assert getattr(streamed.diagnostics, name) == approx(getattr(whole.diagnostics, name))
    assert streamed.metrics["cost"].events == whole.metrics["cost"].events
    assert [each.episodes for each in streamed.segments] == [e.episodes for e in whole.segments]
    for first, second in zip(streamed.segments, whole.segments, strict=True):
        assert first.lift.value == approx(second.lift.value, abs=0.25)


@pytest.mark.slow
def test_functions_and_bundles_stream_in_a_comparison_with_a_baseline(tmp_path, hold_only):
    logs = logs_for(BETTER, episodes=1500, max_steps=6)

    def rule(states):
        return pd.DataFrame(BETTER[states["state"]], columns=["0", "1", "2"])

    def compare():
        candidates, baseline = {"rule": rule, "bundle": bundle_at(tmp_path / "a")}, tmp_path / "b"
        bundle_at(baseline, epsilon=0.9)
        settings = {"gamma": GAMMA}
        return rl.compare(
            logs, candidates, target_columns=["target"], baseline=baseline, settings=settings
        )

    whole = compare()
    hold_only(2500)
    streamed = compare()
    assert streamed.estimand.cut_off_episodes == whole.estimand.cut_off_episodes > 300
    for name, report in streamed.candidates.items():
        assert report.episodes == 1500
        assert report.lift.value == approx(whole.candidates[name].lift.value, abs=0.25)
    assert ends(streamed.candidates["rule"].lift) == approx(
        ends(streamed.candidates["target"].lift), rel=0.01
    )


@pytest.mark.slow
def test_faults_outside_the_sample_are_found(hold_only):
    hold_only(1500)
    logs = logs_for(BETTER, episodes=1500)
    with open_transitions(logs) as transitions:
        dataset = Dataset(transitions)
        outside = dataset.read(~dataset.sample(np.ones(1500, dtype=bool), 1500))["mdp_id"][0]
    row = np.arange(len(logs)) == logs["mdp_id"].to_pylist().index(outside.as_py())
    stray = with_column(logs, "reward", np.where(row, 1.7e9, logs["reward"]))
    assert "outlier" in codes(evaluate(stray))
    propensity = np.where(row, np.nan, logs["action_probability"])
    report = evaluate(with_column(logs, "action_probability", propensity))
    assert "estimated_propensities" in codes(report)
    assert report.headline.value == approx(MDP.value(BETTER, GAMMA), abs=0.6)


def test_episodes_beyond_what_even_their_scores_allow_are_sampled(hold_only, monkeypatch):
    hold_only(1000)
    monkeypatch.setattr("reagent_lite.cpe.loading._ALWAYS_SCORED", 600)
    monkeypatch.setattr(Dataset, "spare_bytes", lambda *_: 1000)
    report = evaluate(logs_for(BETTER, episodes=1200))
    assert 500 < report.episodes == 1200 - report.data.left_out["beyond_memory"] < 700
    assert {"sampled", "streamed"} <= {reason.code for reason in report.reasons}


@pytest.mark.slow
def test_more_logs_narrow_the_intervals_and_they_still_cover(hold_only):
    hold_only(9000)
    mdp = replace(MDP, endings=MDP.endings / 2)
    truth, widths, misses = mdp.value(BETTER, GAMMA), {300: [], 4800: []}, 0
    for episodes, seeds in ((300, 1), (4800, 2)):
        for seed in range(seeds):
            logs = logs_for(BETTER, mdp=mdp, episodes=episodes, seed=seed, max_steps=30)
            report = evaluate(logs, {"gate.min_effective_sample_size": 20})
            assert report.headline.estimator == "wdr"  # so that the widths are of one estimator
            widths[episodes].append(width(report.lift))
            misses += sum(not e.low <= truth <= e.high for e in report.estimates.values())
            lift = truth - mdp.value(BEHAVIOR, GAMMA)
            assert report.lift.value == approx(lift, abs=15 / np.sqrt(episodes))
    assert max(widths[4800]) < widths[300][0] / 3  # ideally a quarter
    assert misses <= 4  # of 24 intervals, which are correlated


@pytest.mark.slow
def test_the_markov_check_and_the_refit_with_history_see_the_streamed_rows(hold_only):
    trial = HIDDEN["stock that ends episodes"](0, rows=30_000)
    hold_only(8000)
    streamed = rl.evaluate(trial.logs, target_column="target", settings=trial.settings)
    assert streamed.diagnostics.markov.p_value_without_history < 0.01
    assert streamed.diagnostics.markov.history_steps > 0
    assert (streamed.data.rows, streamed.evidence) == (len(trial.logs), "marginal_weights")


@pytest.mark.parametrize("values_at_once", [1, 300, 10**9])
def test_wide_rows_are_read_in_pieces_of_whole_episodes(values_at_once, monkeypatch):
    monkeypatch.setattr("reagent_lite.timeline.local.engine.ROW_GROUP_ROWS", 97)
    with open_transitions(MDP.logs(BEHAVIOR, episodes=120)) as transitions:
        dataset, chosen = Dataset(transitions), np.arange(120) % 3 > 0
        whole = dataset.read(chosen)
        monkeypatch.setattr(dataset_module, "_VALUES_AT_ONCE", values_at_once)
        pieces = list(dataset.stream(chosen))
        chunks = list(dataset.chunks(chosen, dataset_module.ARRAY_COLUMNS, 100))
    assert len(pieces) == 80 if values_at_once == 1 else len(pieces) < 80
    assert max(map(len, chunks)) < 100 + dataset.length.max()
    for tables in (pieces, chunks):
        assert pa.concat_tables(tables).equals(whole)
        assert all(table["terminal"][-1].as_py() for table in tables)
