import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx
from typer.testing import CliRunner

import reagent_lite as rl
from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.cli.evaluation import app
from tests.cpe.cases import (
    BEHAVIOR,
    BEST,
    BETTER,
    GAMMA,
    MDP,
    WORSE,
    bundle_at,
    logs_for,
    near,
    seen_in,
    trained_bundle,
)
from tests.envs.bundles import linear_bundle, schema

SETTINGS = {"gamma": GAMMA}


def table(policy):
    return lambda frame: pd.DataFrame(policy[frame["state"].astype(int)])


def width(interval):
    return interval.high - interval.low


@pytest.fixture(scope="module")
def transitions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transitions")
    rl.build_timeline(logs_for(BETTER, episodes=3000), folder)
    return folder


def test_one_report_ranks_the_candidates(transitions, tmp_path):
    candidates = {"worse": table(WORSE), "same": table(BEHAVIOR), "greedy": table(BEST)}
    settings = SETTINGS | {"gate.min_effective_sample_size": 500}
    report = rl.compare(
        transitions, candidates, tmp_path, target_columns=["target"], settings=settings
    )
    verdicts = [(name, each.verdict) for name, each in report.candidates.items()]
    assert verdicts == [
        ("greedy", "ship"),
        ("target", "ship"),
        ("same", "hold"),
        ("worse", "reject"),
    ]
    assert (report.best, report.verdict) == ("greedy", "ship")
    assert report.lift == report.candidates["greedy"].lift and report.confidence == approx(0.9875)
    truth = MDP.value(WORSE, GAMMA) - MDP.value(BEST, GAMMA)
    assert near(report.against_best["worse"], truth, 1.0)
    assert rl.read_report(tmp_path) == report and isinstance(report, rl.Report)
    assert repr(report).splitlines()[1].startswith("  greedy: ship, lift ")


def test_a_candidate_that_only_the_value_model_vouches_for_ranks_below_a_sound_one(transitions):
    settings = SETTINGS | {"cpe.horizon": 1, "gate.min_effective_sample_size": 1500}
    candidates = {"greedy": table(BEST), "same": table(BEHAVIOR)}
    report = rl.compare(transitions, candidates, settings=settings)
    assert list(report.candidates) == ["same", "greedy"] and report.against_best["greedy"] is None


def test_intervals_and_verdicts_are_corrected_for_the_number_of_candidates(transitions):
    alone = rl.evaluate(transitions, target_column="target", settings=SETTINGS)
    assert rl.compare(transitions, target_columns=["target"], settings=SETTINGS).lift == alone.lift
    barely = SETTINGS | {"gate.min_lift": alone.lift.low - 1e-6}
    assert rl.evaluate(transitions, target_column="target", settings=barely).verdict == "ship"
    among_five = rl.compare(transitions, dict.fromkeys("abcde", table(BETTER)), settings=barely)
    assert among_five.verdict == "hold" and among_five.lift.value == approx(alone.lift.value)
    assert width(among_five.lift) / width(alone.lift) == approx(2.576 / 1.96, rel=0.1)
    assert width(among_five.against_best["b"]) == 0


def test_episodes_that_any_bundle_saw_are_left_out_for_all(tmp_path):
    old, new = (MDP.logs(BEHAVIOR, episodes=100, seed=seed) for seed in (0, 1))
    model = rl.Policy(trained_bundle(tmp_path / "a", seen_in(old)))
    report = rl.compare(pa.concat_tables([old, new]), {"rule": table(BETTER), "model": model})
    rule, model = report.candidates["rule"], report.candidates["model"]
    assert (rule.episodes, rule.gamma, rule.logged) == (100, GAMMA, model.logged)
    assert "training_data_unknown" in {reason.code for reason in rule.reasons}
    assert "training_data_unknown" not in {reason.code for reason in model.reasons}


def test_bad_candidates(transitions, tmp_path):
    other = linear_bundle(tmp_path / "b", schema(["state"], actions="012"), [[0, 1, 2]], gamma=0.5)
    for candidates, options, message in [
        ({}, {}, "at least one candidate"),
        ([table(BEST)], {}, "by name"),
        ({"a": 3}, {}, "candidate 'a' must be"),
        ({"target": table(BEST)}, {"target_columns": ["target"]}, "Two candidates are named"),
        ({"a": table(BEST), "b": table(2 * BEST)}, {}, "the policy 'b' gives numbers"),
        ({"a": bundle_at(tmp_path / "a"), "b": other}, {}, r"gamma \(0.5, 0.9\).*Set gamma"),
    ]:
        with pytest.raises(rl.InputError, match=message):
            rl.compare(transitions, candidates, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_output_is_held_from_the_start(transitions, tmp_path):
    def policy(frame):
        with ThreadPoolExecutor(1) as pool:
            rival = pool.submit(rl.evaluate, transitions, tmp_path / "out", target_column="target")
        raise rival.exception()

    with pytest.raises(rl.InputError, match="Another command is writing"):
        rl.compare(transitions, {"a": policy}, tmp_path / "out")


def test_the_command(tmp_path):
    logs = logs_for(WORSE, episodes=500)
    logs = with_column(logs, "same", MDP.column(BEHAVIOR, states_in(logs)))
    pq.write_table(logs, tmp_path / "logs.parquet")
    bundle = bundle_at(tmp_path / "lr=0.1", epsilon=1.0)
    arguments = ["compare", tmp_path / "logs.parquet", "--output", tmp_path / "out", "--gate"]
    arguments += ["--policy", bundle, "--policy", f"model={bundle}"]
    arguments += ["--target-column", "target", "--target-column", "same"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 3
    assert "98.75% interval" in result.stdout and "same: hold" in result.stdout
    stored = json.loads((tmp_path / "out/report.json").read_text())
    assert set(stored["candidates"]) == {str(bundle), "model", "target", "same"}
    assert np.isclose(stored["candidates"]["model"]["lift"]["value"], 0)
