"""The scripts in examples/ run as they are, and reach the known answers."""

import runpy
from pathlib import Path

import pytest

import reagent_lite as rl
from reagent_lite.envs import notification

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_sklearn_model_ships_with_its_true_lift(run, capfd):
    report = run("evaluate_sklearn_model.py")["report"]
    # Either action earns 0.4 on average. The better one of each visitor earns 0.475.
    assert report.verdict == "ship"
    assert report.lift.value == pytest.approx(0.075, abs=0.02)
    assert capfd.readouterr() == (f"{report}\n", "")
    assert not any(Path().iterdir())


def test_the_comparison_ships_a_better_candidate_and_not_the_worse_one(run):
    comparison = run("compare_candidates.py")["comparison"]
    assert notification.fixed_value(1.0) < notification.fixed_value(0.5)
    assert comparison.candidates["always"].verdict != "ship"
    assert comparison.candidates["relevant"].verdict == "ship"
    assert rl.read_report("runs/comparison").candidates.keys() == {"always", "relevant", "model"}


def test_the_policy_with_an_encoder_sends_only_what_is_relevant(run):
    probabilities = run("train_with_encoder.py")["probabilities"]
    assert probabilities["send"].tolist() == pytest.approx([0.99, 0.01])
    assert notification.bundle_value("runs/encoder") > 2 * notification.fixed_value(0.5)
