import csv
import errno
import logging

import optuna
import pytest

import reagent_lite as rl
from reagent_lite.pipeline import tune as tuning
from reagent_lite.training import run
from tests.training.encoders import regularized, returns_a_tuple
from tests.training.problems import BEHAVIOR, MDP, QUICK, gap_closed

LOGS = MDP.logs(BEHAVIOR, rows=5000)


@pytest.mark.slow
def test_an_interrupted_search_continues_and_the_test_episodes_judge_only_the_winner(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    space = {"gamma": {"low": 0.8, "high": 0.95}, "training.learning_rate": [1e30, 0.01, 0.02]}
    settings = QUICK | {"training.n_step": 1, "training.steps": 120, "tune.space": space}
    score, calls = tuning.score_checkpoints, []

    def interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(tuning, "score_checkpoints", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rl.tune(LOGS, tmp_path, 6, settings=settings)
    assert not (tmp_path / "report.json").exists()
    with pytest.raises(rl.InputError, match="other data"):
        rl.tune(LOGS.slice(0, 999), tmp_path, 6)

    with (tmp_path / "tuning" / "study.log").open("a") as journal:
        journal.write('{"op_code": 8, "wor')  # as a full disk leaves it
    report = rl.tune(LOGS, tmp_path, 6)
    with (tmp_path / "trials.csv").open() as file:
        trials = list(csv.DictReader(file))
    outcomes = [trial["outcome"].partition(":")[0] for trial in trials]
    assert (len(trials), outcomes.count("broken off"), outcomes.count("winner")) == (7, 1, 1)
    assert "failed" in outcomes
    assert not [record for record in caplog.records if record.name.startswith("optuna")]
    assert optuna.logging.get_verbosity() == optuna.logging.INFO  # the user's studies still report
    assert rl.load_settings(tmp_path / "config.yaml").gamma == float(
        trials[outcomes.index("winner")]["gamma"]
    )
    assert report.gamma == 0.9
    assert list(tmp_path.rglob("report.json")) == [tmp_path / "report.json"]
    assert gap_closed(tmp_path) > 0.8
    assert rl.export(tmp_path, tmp_path / "again").model_version == report.model_version


@pytest.mark.slow
def test_every_trial_has_the_custom_encoder(tmp_path):
    settings = QUICK | {"training.n_step": 1, "tune.space": {"training.weight_decay": [0.01, 0.1]}}
    with pytest.raises(rl.InputError, match="returned a tuple"):
        rl.tune(LOGS, tmp_path, 2, settings=settings, encoder=returns_a_tuple)
    assert not list(tmp_path.iterdir())
    report = rl.tune(LOGS, tmp_path, 2, settings=settings, encoder=regularized)
    assert gap_closed(tmp_path) > 0.8
    assert rl.export(tmp_path, tmp_path / "again").model_version == report.model_version
    with pytest.raises(rl.InputError, match="pass the same function"):
        rl.tune(LOGS, tmp_path, 3)


def test_a_full_disk_stops_the_search_and_a_damaged_study_is_named(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(run, "atomic_file", full_disk)
    with pytest.raises(rl.InputError, match="No space left"):
        rl.tune(LOGS, tmp_path, 3, settings={"training.steps": 2})
    journal = tmp_path / "tuning" / "study.log"
    assert "outcome" not in journal.read_text()
    journal.write_bytes(bytes(20) + journal.read_bytes()[20:])
    with pytest.raises(rl.InputError, match=r"study\.log is damaged"):
        rl.tune(LOGS, tmp_path, 3)


@pytest.mark.parametrize(
    ("space", "named"),
    [
        ({"cpe.gamma": [0.5]}, "cannot vary cpe.gamma"),
        ({"training.n_steps": [1]}, "Did you mean 'training.n_step'"),
        ({"gamma": {"low": 0.5, "high": 2}}, "gamma cannot be 2"),
    ],
)
def test_a_space_that_cannot_be_searched_is_refused(space, named, tmp_path):
    with pytest.raises(rl.InputError, match=named):
        rl.tune(LOGS, tmp_path / "run", 2, settings={"tune.space": space})
    assert not list(tmp_path.iterdir())
