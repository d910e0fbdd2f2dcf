"""Real clients' habits: offers to upgrade, HEAD, floods of features, and stalling."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from reagent_lite.serving.child import wait_until_ready
from reagent_lite.serving.log_types import MAX_EXTRA_NAMES, MAX_RECURRING_NAMES, FeatureTypes
from tests.serving.bundles import discrete_bundle, parametric_bundle
from tests.serving.deployments import InProcess
from tests.serving.services import PATIENCE, REQUEST, client, eventually, started

BODY = json.dumps(REQUEST)
JAVA = """
import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;

public class Client {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var whole = BodyPublishers.ofString(args[1]);
        var chunked = BodyPublishers.ofInputStream(
            () -> new ByteArrayInputStream(args[1].getBytes()));
        for (var body : java.util.List.of(whole, chunked, whole)) {
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


def needs(program):
    is_absent = not shutil.which(program) and not os.environ.get("CI")
    return pytest.mark.skipif(is_absent, reason=f"needs {program}")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with started(discrete_bundle(folder / "bundle"), "--log-dir", folder) as running:
        yield running


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE)


@pytest.mark.slow
@needs("javac")
def test_javas_standard_client_is_answered(service, tmp_path):
    (tmp_path / "Client.java").write_text(JAVA)
    command = ["java", tmp_path / "Client.java", f"{service.url}/v1/act", BODY]
    answers = subprocess.check_output(command, text=True).splitlines()
    assert [json.loads(answer)["q_values"] for answer in answers] == [[1, 3, 2]] * 3
    assert "pgrade" not in service.stderr.read_text()


@needs("curl")
def test_curl_may_offer_http2(service):
    command = ["curl", "-sf", "--noproxy", "*", "--http2", f"{service.url}/v1/act", "-d", BODY]
    assert json.loads(subprocess.check_output(command))["q_values"] == [1, 3, 2]


@pytest.mark.parametrize("piece", [7, 10_000])
def test_offers_to_upgrade_may_be_split_pipelined_and_last(service, piece):
    head = "POST /v1/act HTTP/1.1\r\nUpgrade: h2c\r\nContent-Length: {}\r\nConnection: {}\r\n\r\n"
    sent = "".join(head.format(len(BODY), how) + BODY for how in ("Upgrade", "Upgrade, close"))
    with connect(service.url) as caller:
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece):
            caller.sendall(sent[start : start + piece].encode())
        with caller.makefile("rb") as answers:
            assert answers.read().count(b'"q_values":[1.0,3.0,2.0]') == 2


def test_head_is_answered_as_get_without_the_body(service):
    for path in "/healthz", "/readyz", "/v1/model":
        head, get = service.http.head(path), service.http.get(path)
        assert (head.status_code, head.content) == (200, b"")
        assert head.headers["content-length"] == str(len(get.content))
    assert service.http.head("/v1/act").status_code == 405


@pytest.mark.parametrize("age", [1, float("nan")], ids=["fast parser", "lenient parser"])
def test_a_flood_of_features_is_refused(service, age):
    state = {"age": age} | {f"f{number}": 1 for number in range(20_000)}
    answer = service.http.post("/v1/act", content=json.dumps({"state_features": state}))
    assert (answer.status_code, answer.json()["field"]) == (422, "state_features")
    assert "20,000" in answer.text


def test_a_flood_is_refused_however_it_is_spread(tmp_path):
    served = InProcess(parametric_bundle(tmp_path / "bundle"))
    junk = {f"f{number}": 1 for number in range(15_000)}
    with pytest.raises(ValueError, match="possible_actions: hold over 200,000"):
        served.act(possible_actions=[junk | {"price": 1}] * 30)
    with pytest.raises(ValueError, match="requests: hold over 200,000"):
        served.batch([{"state_features": junk | {"age": 1}, "possible_actions": [{}]}] * 30)


def test_junk_names_leave_room_for_a_feature_that_recurs(tmp_path):
    junk = {f"id{number}": 1 for number in range(2 * MAX_RECURRING_NAMES)}
    assert len(FeatureTypes(tmp_path).admit("state_features", junk)) == MAX_EXTRA_NAMES
    types = FeatureTypes(tmp_path)
    kept = [types.admit("state_features", {"tenure": n, f"visit{n}": 1}) for n in range(4)]
    assert kept == [{}, {}, {"tenure": 2}, {"tenure": 3}]
    assert FeatureTypes(tmp_path).admit("state_features", {"tenure": 4}) == {"tenure": 4}
    counts = [len(types.admit("state_features", junk)) for _ in range(4)]
    assert counts[-1] == MAX_RECURRING_NAMES - 1


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 2], ids=["term", "twice"])
def test_stalled_clients_cost_one_line_at_shutdown(tmp_path, signals):
    patience = 0.3 if len(signals) == 1 else PATIENCE
    code = "import sys, reagent_lite as rl, reagent_lite.serving.server as server\n"
    code += f"server._FINISH_SECONDS = {patience}\n"
    code += "rl.show_progress(); rl.serve(sys.argv[1], port=0, drain_seconds=0)"
    command, said = [sys.executable, "-c", code, discrete_bundle(tmp_path / "b")], tmp_path / "said"
    with ExitStack() as stack:
        process = subprocess.Popen(command, stderr=stack.enter_context(said.open("ab")))
        stack.callback(process.kill)
        url = wait_until_ready(process, said)
        for _ in range(20):
            caller = stack.enter_context(connect(url))
            caller.sendall(b"POST /v1/act HTTP/1.1\r\ncontent-length: 99\r\n\r\n{")
        with client(url) as http:
            http.get("/healthz")

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0

        for number in signals:
            process.send_signal(number)
            eventually(is_closed)
        assert process.wait(PATIENCE) == 0
    assert said.read_text().splitlines()[1:] == [
        "warning: Closing connections that have not finished: 20."
    ]


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_before_onnx_runtime_loads_unless_the_user_chose(given, expected):
    # The process ends as the import begins, so ONNX Runtime never starts with telemetry on.
    code = """
import os, sys
def stop(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop)
import reagent_lite.bundle.runtime
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    if given is not None:
        env["ORT_DISABLE_TELEMETRY"] = given
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{expected}\n"
    )
