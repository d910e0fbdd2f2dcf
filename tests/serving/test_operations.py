"""Swaps, workers, signals, full disks and tokens, on real processes."""

import json
import os
import resource
import shutil
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest

from reagent_lite.bundle.manifest import is_bundle, read_manifest
from reagent_lite.errors import InputError
from reagent_lite.output import atomic_folder
from reagent_lite.serving.child import running_service
from reagent_lite.serving.server import serve
from tests.serving.bundles import discrete_bundle, parametric_bundle
from tests.serving.services import (
    PATIENCE,
    REQUEST,
    answered,
    eventually,
    point,
    rows,
    started,
    traffic,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or prlimit")


def version(bundle):
    return read_manifest(bundle).model_version


def workers_of(service):
    pid = service.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(c) for c in children if b"spawn_main" in Path(f"/proc/{c}/cmdline").read_bytes()]


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


@pytest.mark.slow
def test_bundles_swap_under_load_on_every_worker_and_bad_ones_are_refused(tmp_path):
    old, new = discrete_bundle(tmp_path / "old"), discrete_bundle(tmp_path / "new", epsilon=0.6)
    corrupt, newer = (discrete_bundle(tmp_path / name, epsilon=0.9) for name in ("torn", "newer"))
    (corrupt / "policy.onnx").write_bytes((corrupt / "policy.onnx").read_bytes()[:-1])
    (newer / "manifest.json").write_text('{"format_version": 99}')
    bad = {
        corrupt: "fails its checksum",
        newer: "has format version 99",
        discrete_bundle(tmp_path / "nan", bias=[np.nan] * 3): "not finite",
        parametric_bundle(tmp_path / "other"): "logs discrete actions",
        tmp_path / "absent": "is not a bundle",
    }
    link, logs = tmp_path / "current", tmp_path / "logs"
    point(link, old)
    with started(link, "--workers=2", "--log-dir", logs) as service:

        def everywhere(bundle):
            eventually(lambda: service.metric("model_workers", model_version=version(bundle)) == 2)
            assert service.act()["model_version"] == version(bundle)

        with traffic(service.url, keep_alive=False) as outcomes:
            everywhere(old)
            point(link, new)
            everywhere(new)
            for number, (bundle, reason) in enumerate(bad.items(), 1):
                point(link, bundle)
                refusals = 2 * number
                eventually(
                    lambda n=refusals: (
                        service.metric("bundle_refused_workers") == 2
                        and service.stderr.read_text().count("refused") == n
                    )
                )
                assert reason in service.stderr.read_text()
                everywhere(new)
            point(link, old)
            everywhere(old)
            with atomic_folder(old, is_bundle) as scratch:  # as `export` replaces a folder
                discrete_bundle(scratch, epsilon=0.15)
            everywhere(old)
            eventually(lambda: len(list(logs.glob("decisions-*"))) == 2)
        assert service.metric("bundle_refused_workers") == 0
        assert service.metric("bundle_swaps_total", result="refused") == 10
        assert len(answered(outcomes)) == len(outcomes) > 50

        logged = rows(logs)
        assert {d["decision_id"] for d in answered(outcomes)} <= {r["decision_id"] for r in logged}
        best = {(r["model_version"], round(max(r["action_probabilities"]), 6)) for r in logged}
        assert sorted(chance for _, chance in best) == [0.6, 0.8, 0.9]
        assert service.metric("request_seconds_count") == len(logged)
        for action, count in Counter(row["action"] for row in logged).items():
            assert service.metric("actions_total", action=action) == count


@pytest.mark.slow
@linux_only
def test_a_dead_worker_is_replaced_and_none_outlives_the_supervisor(tmp_path):
    with started(discrete_bundle(tmp_path), "--workers=2") as service:
        eventually(lambda: service.metric("model_workers") == 2)
        for _ in range(5):
            service.act()
        service.http.headers["connection"] = "close"
        service.http.get("/healthz")
        for worker in workers_of(service):
            os.kill(worker, signal.SIGKILL)
        eventually(lambda: service.stderr.read_text().count("starting another") == 2)
        service.act()
        assert service.metric("decisions_total") == 6
        service.process.kill()
        eventually(lambda: refuses_connections(service.url))


def test_what_was_acknowledged_survives_kill_9(tmp_path):
    with (
        started(
            discrete_bundle(tmp_path / "b"), "--log-dir", tmp_path, "--rotate-mb=0.01"
        ) as service,
        traffic(service.url) as outcomes,
    ):
        eventually(lambda: len(outcomes) > 200)
        decision = service.act()
        service.feedback(decision, reward=2)
        service.process.kill()
        eventually(lambda: any(isinstance(each, httpx.TransportError) for each in outcomes))
    files = list(tmp_path.glob("decisions-*"))
    whole = [line for file in files for line in file.read_bytes().split(b"\n")[:-1]]
    logged = {json.loads(line)["decision_id"] for line in whole}
    assert {d["decision_id"] for d in answered(outcomes)} <= logged
    assert len(files) > 3
    assert rows(tmp_path, "feedback")[0]["decision_id"] == decision["decision_id"]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_drains(tmp_path, workers):
    options = f"--workers={workers}", "--drain-seconds=3", "--log-dir", tmp_path
    with started(discrete_bundle(tmp_path / "b"), *options) as service:
        eventually(lambda: service.metric("model_workers") == workers)
        body = json.dumps(REQUEST).encode()
        with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), PATIENCE) as slow:
            head = b"POST /v1/act HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
            slow.sendall(head % len(body))
            assert slow.recv(100).startswith(b"HTTP/1.1 100")
            service.process.terminate()
            eventually(lambda: service.http.get("/readyz").status_code == 503)
            service.act()
            eventually(lambda: refuses_connections(service.url))
            slow.sendall(body)
            assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert service.process.wait(PATIENCE) == 0
        assert "Traceback" not in service.stderr.read_text()
    assert len(rows(tmp_path)) == 2


@linux_only
def test_a_full_disk_fails_readiness_and_acknowledges_nothing(tmp_path):
    logs = tmp_path / "logs"
    with started(discrete_bundle(tmp_path / "b"), "--log-dir", logs, "--fsync") as service:

        def allow(size):  # as a full disk does, the limit cuts one write short and fails the next
            resource.prlimit(
                service.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)
            )

        allow(3000)
        outcomes = [service.http.post("/v1/act", json=REQUEST) for _ in range(20)]
        assert {outcome.status_code for outcome in outcomes} == {200, 503}
        for answer in outcomes[-1], service.http.get("/readyz"):
            assert answer.status_code == 503
            assert answer.json()["detail"] == "The log cannot be written: File too large."
        assert "cannot be written" in service.stderr.read_text()
        assert service.metric("log_failing_workers") == 1
        assert service.http.get("/healthz").status_code == 200
        allow(1)  # now standard error is full too
        refused = service.http.post("/v1/feedback", json={"decision_id": "a", "reward": 1})
        assert refused.status_code == 503

        allow(resource.RLIM_INFINITY)
        eventually(lambda: service.http.get("/readyz").status_code == 200)
        acknowledged = [*answered(outcomes), service.act()]
        assert service.metric("decisions_total") == len(acknowledged)
    assert [row["decision_id"] for row in rows(logs)] == [d["decision_id"] for d in acknowledged]
    assert not list(logs.glob("feedback-*"))


def test_a_token_guards_every_route_that_describes_the_model(tmp_path):
    with started(discrete_bundle(tmp_path), env={"REAGENT_LITE_TOKEN": "s3cret\n"}) as service:
        for sent in {}, {"authorization": "Bearer s3cre"}, {"authorization": "Basic s3cret"}:
            for path in "/v1/act", "/v1/act/batch", "/v1/feedback":
                assert service.http.post(path, json=REQUEST, headers=sent).status_code == 401
            for path in "/v1/model", "/metrics":
                assert service.http.get(path, headers=sent).status_code == 401
        for path in "/healthz", "/readyz", "/openapi.json":
            answer = service.http.get(path)
            assert answer.status_code == 200
            assert "member" not in answer.text
        service.http.headers["authorization"] = "Bearer s3cret"
        decision = service.act()
        assert service.metric("errors_total", status="401") == 15
        assert service.url.startswith("http://127.0.0.1:")

        unlogged = {"decision_id": decision["decision_id"], "reward": 1}
        answer = service.http.post("/v1/feedback", json=unlogged)
        assert answer.status_code == 409
        assert "--log-dir" in answer.text


def test_a_service_that_cannot_start_says_why(tmp_path, monkeypatch, cli):
    bundle = discrete_bundle(tmp_path / "bundle")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        serve(bundle, port=taken.getsockname()[1])
    with pytest.raises(InputError, match="--log-dir"):
        serve(bundle, port=0, log_dir=bundle / "policy.onnx")
    with pytest.raises(InputError, match="--workers"):
        serve(bundle, port=0, workers=0)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="REAGENT_LITE_TOKEN"):
        patch.setenv("REAGENT_LITE_TOKEN", "")
        serve(bundle, port=0)
    shutil.rmtree(bundle)
    with pytest.raises(InputError, match="is not a bundle"), running_service(bundle, workers=2):
        pass
    result = cli("serve", bundle, "--port=0", "--log-dir", tmp_path / "logs")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "logs").exists()
