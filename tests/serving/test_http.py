"""The routes, on one real service."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import httpx
import pytest

from reagent_lite.serving.schemas import MAX_BATCH, MAX_BODY_BYTES, MAX_CANDIDATES
from tests.serving.bundles import discrete_bundle
from tests.serving.services import PATIENCE, REQUEST, rows, started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def service(folder):
    with started(discrete_bundle(folder / "run" / "policy").parent, "--log-dir", folder) as running:
        yield running


def test_a_decision_is_answered_and_logged(service, folder):
    decision = service.act(
        mdp_id="007", sequence_number=4, unit_id=9, possible_actions=["push", "wait"]
    )
    manifest = service.http.get("/v1/model").json()
    assert manifest == json.loads((folder / "run/policy/manifest.json").read_text())
    assert decision["probabilities"] == pytest.approx([0.85, 0.15])
    row = rows(folder)[-1]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", row.pop("timestamp"))
    assert row == {
        "format_version": 1,
        "decision_id": decision["decision_id"],
        "mdp_id": "007",
        "sequence_number": 4,
        "unit_id": "9",
        "terminal": False,
        "state_features": REQUEST["state_features"],
        "possible_actions": ["push", "wait"],
        "action": decision["action"],
        "action_index": decision["action_index"],
        "action_probability": decision["action_probability"],
        "action_probabilities": decision["probabilities"],
        "model_version": manifest["model_version"],
    }


def test_a_request_without_an_episode_is_its_own(service, folder):
    decision = service.act()
    row = rows(folder)[-1]
    assert (row["mdp_id"], row["terminal"]) == (decision["decision_id"], True)
    assert row["possible_actions"] == ["wait", "email", "push"]
    assert row["sequence_number"] / 1e6 == datetime.fromisoformat(row["timestamp"]).timestamp()


def test_a_time_orders_an_episode(service, folder):
    service.act(mdp_id="a", sequence_number="1970-01-01T01:00:01.5+01:00")
    assert rows(folder)[-1]["sequence_number"] == 1_500_000


def test_a_full_batch_keeps_its_order_in_the_answer_and_the_log(service, folder):
    requests = [{"state_features": {"age": 10 * n}, "mdp_id": "b"} for n in range(MAX_BATCH)]
    decisions = service.http.post("/v1/act/batch", json={"requests": requests}).json()["decisions"]
    assert [decision["q_values"][1] for decision in decisions] == list(range(MAX_BATCH))
    logged = rows(folder)[-MAX_BATCH:]
    assert [row["decision_id"] for row in logged] == [d["decision_id"] for d in decisions]
    order = [row["sequence_number"] for row in logged]
    assert order == sorted(set(order))


def test_callers_decided_together_each_get_their_own_answer(service):
    def call(number):
        age = "old" if number % 5 == 0 else 10 * number
        return service.http.post("/v1/act", json={"state_features": {"age": age}})

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(call, range(200)))
    got = [a.json()["q_values"][1] if a.is_success else a.status_code for a in answers]
    assert got == [422 if number % 5 == 0 else number for number in range(200)]


def state(text):
    return '{"state_features": {"member": 1, ' + text + "}}"


def act(text):
    return '{"state_features": {"age": 1}, ' + text + "}"


def batch(*requests):
    return '{"requests": [' + ",".join(requests) + "]}"


REFUSED = [
    ("act", state('"age": "1,234"'), "state_features.age"),
    ("act", state('"age": "01/02/2024"'), "state_features.age"),
    ("act", state('"age": "thirty"'), "state_features.age"),
    ("act", state('"age": "inf"'), "state_features.age"),
    ("act", state('"age": "1e300"'), "state_features.age"),
    ("act", state('"age": {"years": 1}'), "state_features.age"),
    ("act", state('"age": ["x"]'), "state_features.age"),
    ("act", state('"age": -Infinity'), "state_features.age"),
    ("act", state('"age": 1e999'), "state_features.age"),
    ("act", state('"age": 1e300'), "state_features.age"),
    ("act", state('"age": ' + "9" * 60), "state_features.age"),
    ("act", state('"age": ' + "9" * 5000), "state_features.age"),
    ("act", state('"age": [1]'), "state_features.age"),
    ("act", state('"plan": 1'), "state_features.plan"),
    ("act", state('"plan": "\\ud800"'), "state_features.plan"),
    ("act", state('"\\ud800": 1'), "state_features.\\ud800"),
    ("act", state('"extra": {"a": 1}, "extra.a": 2'), "state_features.extra.a"),
    ("act", state('"extra": ' + "[" * 70 + "]" * 70), "state_features.extra"),
    ("act", state(f'"extra": {[0] * 20_000}'), "state_features.extra"),
    ("act", state(f'"extra": {{"{"n" * 300}": [1]}}'), "state_features.extra"),
    ("act", '{"state_features": "age"}', "state_features"),
    ("act", state(f'"extra": "{"x" * 5000}"'), "state_features.extra"),
    ("act", state('"extra": ' + "[" * 100_000), "body"),
    ("act", '{"state_features": {"Age": 1}}', "state_features"),
    ("act", '{"state_features": {}}', "state_features"),
    ("act", '{"state_features": [1]}', "state_features"),
    ("act", "{}", "state_features"),
    ("act", "[]", "body"),
    ("act", "", "body"),
    ("act", b'{"state_features": {"plan": "\xff"}}', "body"),
    ("act", act('"possible_actions": []'), "possible_actions"),
    ("act", act('"possible_actions": ["wait", "fax"]'), "possible_actions[1]"),
    ("act", act('"possible_actions": ["wait", "wait"]'), "possible_actions[1]"),
    ("act", act('"possible_actions": [{"a": 1}]'), "possible_actions[0]"),
    ("act", act(f'"possible_actions": {[0] * (MAX_CANDIDATES + 1)}'), "possible_actions"),
    ("act", act('"possible_action": ["wait"]'), "possible_action"),
    ("act", act('"mdp_id": ""'), "mdp_id"),
    ("act", act('"mdp_id": 1.5'), "mdp_id"),
    ("act", act('"mdp_id": "NaN"'), "mdp_id"),
    ("act", act(f'"sequence_number": {2**63}'), "sequence_number"),
    ("act", act('"sequence_number": "soon"'), "sequence_number"),
    ("act/batch", batch(), "requests"),
    ("act/batch", batch(*[state('"age": 1')] * (MAX_BATCH + 1)), "requests"),
    ("act/batch", batch(*[act(f'"possible_actions": {[0] * 5000}')] * 21), "requests"),
    ("act/batch", batch(state('"age": 1'), state('"age": "x"')), "requests[1].state_features.age"),
    (
        "act/batch",
        batch(state('"age": 1'), state('"age": 1e999')),
        "requests[1].state_features.age",
    ),
    ("act/batch", batch("{}"), "requests[0].state_features"),
    ("feedback", '{"reward": 1}', "decision_id"),
    ("feedback", '{"decision_id": "NaN", "reward": 1}', "decision_id"),
    ("feedback", '{"decision_id": "a"}', "reward"),
    ("feedback", '{"decision_id": "a", "reward": NaN}', "reward"),
    ("feedback", '{"decision_id": "a", "reward": 1e300}', "reward"),
    ("feedback", '{"decision_id": "a", "reward": "1"}', "reward"),
    ("feedback", '{"decision_id": "a", "metrics": {"m": "x"}}', "metrics.m"),
    ("feedback", '{"decision_id": "a", "metrics": {"m": NaN}}', "metrics.m"),
    ("feedback", '{"decision_id": "a", "metrics": {"m": 1, "M": 1}}', "metrics.M"),
    ("feedback", '{"decision_id": "a", "reward": 1, "terminal": "yes"}', "terminal"),
]


@pytest.mark.parametrize(
    ("route", "body", "field"), REFUSED, ids=[f"{r}-{f}" for r, _, f in REFUSED]
)
def test_a_bad_request_is_named_and_not_logged(service, folder, route, body, field):
    sizes = {file: file.stat().st_size for file in folder.glob("*.jsonl")}
    answer = service.http.post(f"/v1/{route}", content=body)
    assert answer.status_code in (400, 422)
    assert answer.json()["field"] == field
    assert answer.json()["detail"].startswith(field)
    assert sizes == {file: file.stat().st_size for file in folder.glob("*.jsonl")}


def test_a_large_body_is_refused_before_it_is_sent(service):
    url = httpx.URL(service.url)
    with socket.create_connection((url.host, url.port), PATIENCE) as caller:
        caller.sendall(
            b"POST /v1/act HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
        )
        assert caller.recv(100).startswith(b"HTTP/1.1 413")
    of_unstated_length = iter([b" " * 2**20] * 9)
    assert service.http.post("/v1/act", content=of_unstated_length).status_code == 413


def test_metrics_count_what_was_served_and_refused(service):
    wanted = [
        ("missing_features_total", {"feature": "member"}, 2),
        ("missing_features_total", {"feature": "age"}, 1),
        ("unseen_categories_total", {"feature": "plan"}, 1),
        ("out_of_range_features_total", {"feature": "age"}, 1),
        ("unknown_features_total", {}, 1),
        ("actions_total", {"action": "push"}, 2),
        ("decisions_total", {}, 2),
        ("inference_seconds_count", {}, 2),
        ("request_seconds_count", {"route": "/v1/act"}, 3),
        ("errors_total", {"route": "/v1/act", "status": "422"}, 1),
        ("errors_total", {"route": "/v1/act", "status": "405"}, 1),
        ("errors_total", {"route": "other", "status": "404"}, 1),
    ]
    before = [service.metric(name, **labels) for name, labels, _ in wanted]
    service.act(state_features={"age": 101, "plan": "gold", "new": 1}, possible_actions=["push"])
    service.act(state_features={"age": None, "plan": "pro"}, possible_actions=["push"])
    service.http.post("/v1/act", json={"state_features": {"age": 200, "plan": 5}})
    service.http.get("/v1/act")
    service.http.get("/elsewhere")
    for (name, labels, rise), earlier in zip(wanted, before, strict=True):
        assert service.metric(name, **labels) - earlier == rise, name


def test_the_examples_in_the_docs_work(service):
    assert "openapi.json" in service.http.get("/docs").text
    paths = service.http.get("/openapi.json").json()["paths"]
    for path in "/v1/act", "/v1/act/batch", "/v1/feedback":
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert service.http.post(path, json=example).status_code == 200


@pytest.mark.slow
def test_schemathesis_finds_no_5xx_and_no_undocumented_answer(service, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
    command += ["--checks", checks + "response_schema_conformance", "--max-examples=25", "--seed=0"]
    command += ["--phases=examples,coverage,fuzzing", "--suppress-health-check=all"]
    before = service.metric("errors_total")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:]
    assert service.metric("errors_total") > before + 100
    assert "Traceback" not in service.stderr.read_text()
