import csv

import pytest

import reagent_lite as rl
from reagent_lite.pipeline import tune as tuning
from tests.training.problems import LOGGER, MDP, QUICK, gap_closed

LOGS = MDP.logs(LOGGER, rows=5000)


def test_a_broken_off_search_goes_on_and_the_test_episodes_judge_only_the_winner(
    tmp_path, monkeypatch
):
    space = {"gamma": {"low": 0.8, "high": 0.95}, "training.learning_rate": [1e30, 0.01, 0.02]}
    settings = QUICK | {"training.n_step": 1, "training.steps": 120, "tune.space": space}
    score, calls = tuning.score_checkpoints, []

    def break_off(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(tuning, "score_checkpoints", break_off)
    with pytest.raises(KeyboardInterrupt):
        rl.tune(LOGS, tmp_path, 6, settings=settings)
    assert not (tmp_path / "report.json").exists()
    with pytest.raises(rl.InputError, match="other data"):
        rl.tune(LOGS.slice(0, 999), tmp_path, 6)

    report = rl.tune(LOGS, tmp_path, 6)
    with (tmp_path / "trials.csv").open() as file:
        trials = list(csv.DictReader(file))
    outcomes = [trial["outcome"].partition(":")[0] for trial in trials]
    assert (len(trials), outcomes.count("broken off"), outcomes.count("winner")) == (7, 1, 1)
    assert "failed" in outcomes
    assert rl.load_settings(tmp_path / "config.yaml").gamma == float(
        trials[outcomes.index("winner")]["gamma"]
    )
    assert report.gamma == 0.9
    assert list(tmp_path.rglob("report.json")) == [tmp_path / "report.json"]
    assert gap_closed(tmp_path) > 0.8
    assert rl.export(tmp_path, tmp_path / "again").model_version == report.model_version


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
