"""`train --offline` and `export`, from logs to a bundle and its report."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reagent_lite as rl
from reagent_lite import exporting
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.envs.finite import cliff_walk
from reagent_lite.output import claim
from reagent_lite.serving.child import running_service
from reagent_lite.serving.deployment import read_deployment, write_deployment
from reagent_lite.settings import to_yaml
from reagent_lite.training.run import Run, is_run
from tests.training.problems import BEHAVIOR, MDP, QUICK, gap_closed, last_weights

pytestmark = pytest.mark.slow
CLIFF = cliff_walk(5)
SETTINGS = QUICK | {"policy.epsilon": 0.01, "training.checkpoint_every": 20}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    file = tmp_path_factory.mktemp("logs") / "cliff.parquet"
    pq.write_table(CLIFF.logs(CLIFF.uniform_policy(), rows=10_000), file)
    return file


@pytest.fixture(scope="module")
def run(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    rl.train_offline(logs, folder, settings=SETTINGS)
    return folder


def test_the_run_holds_a_good_policy_and_a_report_of_that_very_bundle(run):
    assert {path.name for path in run.iterdir()} == {
        *("checkpoints", "config.yaml", "policy", "report.html", "report.json", "tensorboard"),
        "deployment.yaml",
    }
    assert gap_closed(run, CLIFF, CLIFF.uniform_policy()) > 0.95
    report, manifest = rl.read_report(run), Bundle(run).manifest
    assert report.model_version == manifest.model_version
    assert report.episodes == manifest.trained_on.episodes["test"]
    assert report.headline.value == pytest.approx(CLIFF.value(CLIFF.policy_of(run), 0.9), rel=0.05)
    assert {each.recipe for each in report.training.candidates} == {"dqn-1step", "dqn-4step"}
    assert [each.recipe for each in report.training.candidates if each.chosen] == ["dqn-1step"]
    assert rl.load_settings(run / "config.yaml").training.steps == 240
    events = EventAccumulator(str(run / "tensorboard" / "dqn-1step")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(20, 241, 20))


def test_after_kill_9_resume_gives_the_same_bundle_and_report(logs, run, tmp_path):
    (tmp_path / "settings.yaml").write_text(to_yaml(rl.load_settings(SETTINGS)))
    folder = tmp_path / "run"
    arguments = [
        "train",
        "--offline",
        logs,
        "--output",
        folder,
        "--config",
        tmp_path / "settings.yaml",
    ]
    with subprocess.Popen([sys.executable, "-m", "reagent_lite", *arguments]) as process:
        while process.poll() is None and not (
            is_run(folder) and Run(folder).load_progress()[0].step
        ):
            time.sleep(0.01)
        try:
            for second_command in ({"resume": True}, {"overwrite": True}):
                with pytest.raises(rl.InputError, match="Another command is writing"):
                    rl.train_offline(logs, folder, **second_command)
        finally:
            process.kill()
    assert not (folder / "policy").exists()
    rl.train_offline(logs, folder, resume=True)
    assert not list(tmp_path.rglob(".*"))
    assert np.array_equal(last_weights(Run(folder)), last_weights(Run(run)))
    assert Bundle(folder).manifest == Bundle(run).manifest
    assert rl.read_report(folder) == rl.read_report(run)


def test_resuming_on_other_data_settings_or_devices_is_refused_by_name(logs, run):
    with pytest.raises(rl.InputError, match=r"training\.steps=240, not 500"):
        rl.train_offline(logs, run, settings={"training.steps": 500}, resume=True)
    with pytest.raises(rl.InputError, match="other data"):
        rl.train_offline(pq.read_table(logs).slice(0, 5000), run, resume=True)
    with pytest.raises(rl.InputError, match="started on 1 device"):
        rl.train_offline(logs, run, settings={}, resume=True, devices=2)


def test_neither_a_run_nor_another_folder_is_replaced_unasked(logs, run, tmp_path):
    with pytest.raises(rl.InputError, match="--overwrite"):
        rl.train_offline(logs, run)
    with pytest.raises(rl.InputError, match=r"another folder, or replace it \(--overwrite\)"):
        rl.train_online("CartPole-v1", run)  # which cannot resume
    with pytest.raises(rl.InputError, match="another folder, or remove it"):
        rl.demo(run)  # which has neither flag
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(rl.InputError, match="did not write"):
        rl.train_offline(logs, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    with pytest.raises(rl.InputError, match="did not write"):
        rl.train_offline(logs, tmp_path, overwrite=True)


def test_a_moved_run_serves_its_own_deployment_and_is_then_left_alone(logs, run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    file = moved / "deployment.yaml"
    deployment = read_deployment(file)
    assert deployment.arms.control.caller and deployment.arms.candidate.bundle == "policy"
    with running_service(file), pytest.raises(rl.InputError, match="is being served"):
        rl.train_offline(logs, moved, overwrite=True)
    write_deployment(file, deployment.with_share(0.5))
    with pytest.raises(rl.InputError, match="was ramped or edited"):
        rl.train_offline(logs, moved, overwrite=True)
    rl.train_offline(logs, moved, resume=True)
    assert read_deployment(file).candidate_share == 0.5


def test_a_new_run_starts_from_an_earlier_ones_weights_and_normalization(logs, run, tmp_path):
    fresh = CLIFF.logs(CLIFF.uniform_policy(), rows=2000, seed=1)
    settings = {"gamma": 0.9, "training.steps": 1, "training.learning_rate": 1e-6}
    rl.train_offline(fresh, tmp_path / "warm", settings=settings, init=run)
    assert gap_closed(tmp_path / "warm", CLIFF, CLIFF.uniform_policy()) > 0.9
    assert Run(tmp_path / "warm").plan.normalization == Run(run).plan.normalization
    report = rl.evaluate(logs, tmp_path / "report", policy=tmp_path / "warm")
    assert report.episodes == rl.read_report(run).episodes  # what the first run saw stays out
    with pytest.raises(rl.InputError, match="would be the test"):
        rl.train_offline(logs, tmp_path / "leak", settings={"split.test": 0.5}, init=run)
    with pytest.raises(rl.InputError, match="hidden"):
        rl.train_offline(fresh, tmp_path / "wide", settings={"network.hidden": [8]}, init=run)
    with pytest.raises(rl.InputError, match="was not trained with parametric actions"):
        rl.train_offline(
            MDP.logs(BEHAVIOR, rows=200, parametric=True), tmp_path / "other", init=run
        )


def test_export_changes_the_exploration_and_so_the_version(run, tmp_path):
    manifest = rl.export(run, tmp_path / "soft", settings={"policy.temperature": 2.0})
    assert manifest.model_version != Bundle(run).manifest.model_version
    answer = rl.Policy(tmp_path / "soft").act({"state": 2})
    weights = np.exp(np.array(answer["q_values"]) / 2)
    np.testing.assert_allclose(answer["probabilities"], weights / weights.sum(), rtol=1e-5)
    with pytest.raises(rl.InputError, match="dqn-1step-240"):
        rl.export(run, tmp_path / "none", checkpoint="best")


def test_an_export_that_differs_from_torch_fails_and_writes_nothing(run, tmp_path, monkeypatch):
    other_graph = (run / "policy" / "policy.onnx").read_bytes()
    monkeypatch.setattr(exporting, "to_onnx", lambda policy: other_graph)
    with pytest.raises(rl.ModelError, match="differs"):
        rl.export(run, tmp_path / "bundle", checkpoint="dqn-4step-120")
    assert not list(tmp_path.iterdir())


def test_a_run_of_a_newer_format_is_refused(run, tmp_path):
    plan = shutil.copytree(run, tmp_path / "run") / "checkpoints" / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format_version": 99}))
    with pytest.raises(rl.InputError, match="format version 99"):
        rl.export(tmp_path / "run", tmp_path / "bundle")


def test_a_parametric_policy_scores_candidates_that_it_never_saw(tmp_path):
    rng = np.random.default_rng(0)
    lists = [[{"price": p} for p in rng.random(rng.integers(1, 9))] for _ in range(3000)]
    budgets = rng.random(len(lists))
    logs = pa.table(
        {
            "state_features": [{"budget": budget} for budget in budgets],
            "possible_actions": lists,
            "action": [candidates[0] for candidates in lists],
            "action_probability": [1 / len(candidates) for candidates in lists],
            "reward": [-abs(o[0]["price"] - b) for o, b in zip(lists, budgets, strict=True)],
        }
    )
    report = rl.train_offline(
        logs, tmp_path, settings=QUICK | {"one_step": True, "policy.epsilon": 0}
    )
    assert report.verdict == "ship"
    many = [{"price": price} for price in np.linspace(0, 1, 300).tolist()]
    assert rl.Policy(tmp_path).act({"budget": 0.3}, many)["action"]["price"] == pytest.approx(
        0.3, abs=0.1
    )


def test_an_ab_test_with_no_state_features_trains_and_serves(tmp_path):
    rng = np.random.default_rng(0)
    arm = rng.integers(3, size=6000)
    logs = pa.table(
        {
            "action": np.array(["a", "b", "c"])[arm],
            "action_probability": np.full(len(arm), 1 / 3),
            "reward": rng.binomial(1, np.array([0.2, 0.5, 0.3])[arm]),
        }
    )
    settings = QUICK | {"one_step": True, "columns.state_features": [], "policy.epsilon": 0}
    assert rl.train_offline(logs, tmp_path, settings=settings).verdict == "ship"
    answer = rl.Policy(tmp_path).act({})
    assert answer["action"] == "b"
    assert answer["q_values"] == pytest.approx([0.2, 0.5, 0.3], abs=0.05)


def test_without_an_output_the_same_report_is_returned_and_nothing_is_left_or_printed(
    logs, run, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    report, kept = rl.train_offline(logs, settings=SETTINGS), rl.read_report(run)
    assert "There is no bundle to serve" in report.next_step.text
    assert report.model_copy(update={"next_step": kept.next_step}) == kept
    assert not list(tmp_path.glob("*reagent*"))
    assert capfd.readouterr() == ("", "")
    with pytest.raises(rl.InputError, match="resume needs `output`"):
        rl.train_offline(logs, resume=True)


@pytest.mark.parametrize(
    ("command", "source"),
    [("train_offline", "logs"), ("train_online", "CartPole-v1"), ("tune", "logs")],
)
def test_a_command_holds_its_output_from_the_start(command, source, tmp_path):
    with claim(tmp_path / "run"), ThreadPoolExecutor() as other_thread:
        second = other_thread.submit(getattr(rl, command), source, tmp_path / "run")
        with pytest.raises(rl.InputError, match="Another command is writing"):
            second.result()


def test_noise_that_the_policy_has_learned_is_no_lift_to_the_value_model(tmp_path):
    rng, rows = np.random.default_rng(0), 20_000
    logs = pa.table(
        {
            "state_features": [{"group": f"g{n}"} for n in rng.integers(30, size=rows)],
            "action": rng.integers(10, size=rows).astype(str),
            "action_probability": np.full(rows, 1 / 10),
            "reward": rng.normal(size=rows),
        }
    )
    settings = {"one_step": True, "training": {"steps": 1000, "candidates": 1, "weight_decay": 0}}
    trained = rl.train_offline(logs, tmp_path / "run", settings=settings)
    again = rl.evaluate(logs, tmp_path / "again", policy=tmp_path / "run", settings=settings)
    for report in trained, again:
        assert report.estimates["dm"].value < 0.1  # the truth is 0; the training rows say 0.15
