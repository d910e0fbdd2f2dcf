"""Every kind of feature at once, with an item table and a history, round the loop of a service."""

import json

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from tests.features.logs import QUICK, states
from tests.features.test_encoding import encoded
from tests.features.test_items import ITEMS
from tests.features.test_items import logs as item_logs
from tests.serving.services import started

pytestmark = pytest.mark.slow
STEPS, FEATURES = 3, ["signup", "shop", "tags", "taste"]
COLUMNS = {"columns.state_features": FEATURES, "items.key": "sku"}


def sessions(count, seed=0):
    rows = count * STEPS
    frame = item_logs(rows, seed).drop(columns="state_features")
    frame[FEATURES] = states(rows, seed)[0][FEATURES]
    step = np.arange(rows) % STEPS
    frame["timestamp"] = frame["timestamp"].sort_values().to_numpy()
    return frame.assign(mdp_id=np.arange(rows) // STEPS, sequence_number=step, terminal=step == 2)


def write(frame, file):
    if file.suffix == ".csv":
        frame.to_csv(file, index=False)
    elif file.suffix == ".jsonl":
        frame.to_json(file, orient="records", lines=True, date_format="iso")
    else:
        frame.to_parquet(file)
    return file


def requests(frame):
    """As a caller would send them, with each session's earlier steps."""
    history = []
    for row in json.loads(frame.to_json(orient="records", date_format="iso")):
        history = history if row["sequence_number"] else []
        step = {"state_features": {name: row[name] for name in FEATURES}}
        step["timestamp"] = row["timestamp"]
        ids = {name: row[name] for name in ("mdp_id", "sequence_number", "possible_actions")}
        yield step | ids | {"history": history}
        history = [*history, step | {"action": row["action"], "reward": row["reward"]}]


def q_values(policy, logs, settings):
    _, episodes = encoded(logs, settings, policy.manifest.inputs)
    scores = policy.bundle.score(episodes.observations(), episodes.choices)[0]
    return scores[: episodes.choices.offsets[episodes.rows]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    settings = COLUMNS | QUICK | {"items.path": write(ITEMS, folder / "items.jsonl")}
    settings |= {"history.steps": 2, "training.steps": 30, "training.candidates": 1}
    settings |= {"training.n_step": 1, "normalization.overrides.shop": {"kind": "embedding"}}
    rl.train_offline(write(sessions(150), folder / "logs.csv"), folder / "run", settings=settings)
    rl.export(folder / "run", folder / "bundle")
    return folder / "run"


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_logs_in_any_format_and_requests_give_one_answer(run, form, tmp_path):
    frame, policy = sessions(3, seed=1), rl.Policy(run.with_name("bundle"))
    settings = COLUMNS | {"items.path": write(ITEMS, tmp_path / f"items.{form}")}
    from_logs = q_values(policy, write(frame, tmp_path / f"logs.{form}"), settings)
    served = [each["q_values"] for each in policy.act_batch(list(requests(frame)))]
    assert np.ptp(from_logs) > 1e-3
    assert np.allclose(np.ravel(served), from_logs, atol=1e-6)


def test_the_services_log_holds_what_was_served_and_trains_the_next_policy(run, tmp_path):
    new = {"sku": "new", "size": 0.3, "added": "2024-02-01", "tags": ["b", "c"]}
    sent = list(requests(sessions(10, seed=2)))
    for request in sent:
        request["possible_actions"] = [*request["possible_actions"], new]
    sent[1]["history"][0] |= {"action": new}
    sent[4]["history"][0] |= {"action": "withdrawn"}
    with started(run, "--log-dir", tmp_path / "log") as service:
        decisions = [service.act(**request) for request in sent]
        for number, decision in enumerate(decisions):
            service.feedback(decision, reward=number % 2, terminal=number % STEPS == STEPS - 1)
        refused = service.http.post("/v1/act", json=sent[0] | {"possible_actions": [100, 7]})
        assert refused.status_code == 422 and "possible_actions[1]" in refused.text
    served = np.ravel([decision["q_values"] for decision in decisions])
    from_log = q_values(rl.Policy(run), tmp_path / "log", {"history.steps": 2})
    assert np.allclose(from_log, served, atol=1e-6)
    assert "days_since(signup)" in rl.monitor(tmp_path / "log", deployment=run).drift
    rl.train_offline(tmp_path / "log", tmp_path / "next", init=run, settings={"training.steps": 5})
    frame = pd.DataFrame(sent[:2])
    assert rl.Policy(tmp_path / "next").probabilities(frame).shape == (2, 5)
