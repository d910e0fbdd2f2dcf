"""Other people's logs, with the ready settings in workflows/."""

from pathlib import Path

import httpx
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.serving.child import running_service
from reagent_lite.settings import layered

WORKFLOWS = Path(__file__).parents[2] / "workflows"


def short(name):
    return layered(WORKFLOWS / name, {"training.steps": 100, "training.candidates": 1})


@pytest.mark.parametrize("file", sorted(WORKFLOWS.glob("*.yaml")), ids=lambda file: file.name)
def test_ready_settings_load(file):
    assert rl.load_settings(file).model_fields_set


@pytest.mark.slow
def test_open_bandit_goes_from_csv_to_an_answered_request(shared_data, tmp_path):
    logs = shared_data / "open-bandit" / "men_bts.csv.gz"
    report = rl.train_offline(logs, tmp_path, settings=short("open_bandit.yaml"))
    assert report.verdict == "hold"  # 69 clicks prove nothing
    features = pd.read_csv(logs, nrows=1).filter(regex="^user|^position").to_dict("records")[0]
    with running_service(tmp_path) as url:
        answer = httpx.post(f"{url}/v1/act", json={"state_features": features}, trust_env=False)
    assert int(answer.json()["action"]) in range(34)
    assert sum(answer.json()["probabilities"]) == pytest.approx(1)


@pytest.mark.slow
def test_cartpole_trains_and_the_report_explains_its_null_propensities(shared_data, tmp_path):
    logs = shared_data / "horizon" / "cartpole_discrete.json.gz"
    report = rl.train_offline(logs, tmp_path, settings=short("cartpole.yaml"))
    assert (report.verdict, report.diagnostics.propensities) == ("hold", "estimated")
    assert any("propensit" in reason.code for reason in report.reasons)


@pytest.mark.slow
def test_pendulum_trains_and_is_served_in_its_own_range(shared_data, tmp_path):
    logs = shared_data / "horizon" / "pendulum.json.gz"
    report = rl.train_offline(logs, tmp_path, settings=short("pendulum.yaml"))
    assert report.estimates["dm"] is not None
    assert report.estimates["ips"] is None
    assert -2 <= rl.Policy(tmp_path).act({"0": 1.0, "1": 0.0, "2": 0.5})["action"]["3"] <= 2
