"""Deployments on real processes: swaps, workers, kills, and the loop from day one."""

import json
import shutil
from collections import Counter

import httpx
import numpy as np
import pytest

import reagent_lite as rl
from reagent_lite.bundle.manifest import read_manifest
from reagent_lite.serving.deployment import assign_arm
from tests.serving.bundles import discrete_bundle
from tests.serving.deployments import deploy
from tests.serving.services import answered, eventually, rows, started, traffic

pytestmark = pytest.mark.slow


def test_a_deployment_is_swapped_under_load_and_a_bad_one_is_refused(tmp_path):
    discrete_bundle(tmp_path / "old")
    run = discrete_bundle(tmp_path / "run" / "policy", epsilon=0.6)
    logs = tmp_path / "logs"

    def ramp(share, **more):
        return deploy(tmp_path, "old", {"bundle": "run", "share": share}, **more)

    with started(ramp(0.2), "--workers=2", "--log-dir", logs) as service:

        def everywhere(metric, **labels):
            eventually(lambda: service.metric(metric, **labels) == 2)
            count = len(outcomes)
            eventually(lambda: len(outcomes) > count + 10)

        def said_by_both(reason):
            eventually(lambda: service.stderr.read_text().count(reason) >= 2)

        with traffic(service.url, callers=2, keep_alive=False) as outcomes:
            everywhere("deployment_workers", candidate_share="0.2")
            file = ramp(0.5, shadow=["old"])
            everywhere("deployment_workers", candidate_share="0.5")

            file.write_text("experiment: spring\narms: {control: {bund")
            said_by_both("is not valid YAML")
            file.unlink()
            said_by_both("No such file")
            deploy(tmp_path, "old", {"bundle": "absent", "share": 0.9})
            said_by_both("is not a bundle")
            everywhere("bundle_refused_workers")
            assert service.http.get("/v1/deployment").json()["arms"]["candidate"]["share"] == 0.5
            ramp(0.7)
            everywhere("deployment_workers", candidate_share="0.7")
            assert service.metric("bundle_refused_workers") == 0

            shutil.rmtree(run)  # the run is trained again
            said_by_both("goes on serving as the candidate")
            retrained = read_manifest(discrete_bundle(run, epsilon=0.9)).model_version
            everywhere("model_workers", arm="candidate", model_version=retrained)
            said_by_both("Give the experiment a new name")
            assert service.http.get("/v1/model?arm=candidate").json()["model_version"] == retrained

            shutil.rmtree(run)  # a rollback must not need the bundle that it rolls back
            ramp(0)
            everywhere("deployment_workers", candidate_share="0.0")

        assert len(answered(outcomes)) == len(outcomes)
        logged = rows(logs)
        assert {d["decision_id"] for d in answered(outcomes)} == {r["decision_id"] for r in logged}
        assert {row["candidate_share"] for row in logged} == {0, 0.2, 0.5, 0.7}
        for row in logged:
            assert row["arm"] == assign_arm("spring", row["mdp_id"], row["candidate_share"])
        for arm, count in Counter(row["arm"] for row in logged).items():
            assert service.metric("decisions_total", arm=arm) == count
            assert service.metric("actions_total", arm=arm) == count
    with started(file) as restarted:
        assert restarted.act()["arm"] == "control"


def test_what_two_arms_acknowledged_survives_kill_9(tmp_path):
    discrete_bundle(tmp_path / "old")
    discrete_bundle(tmp_path / "new", epsilon=0.6)
    file = deploy(tmp_path, "old", {"bundle": "new", "share": 0.5}, shadow=["new"])
    with started(file, "--log-dir", tmp_path) as service, traffic(service.url) as outcomes:
        eventually(lambda: len(outcomes) > 150)
        service.process.kill()
        eventually(lambda: any(isinstance(each, httpx.TransportError) for each in outcomes))
    files = tmp_path.glob("decisions-*")
    whole = [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]
    acknowledged = {(d["decision_id"], d["arm"]) for d in answered(outcomes)}
    assert acknowledged <= {(row["decision_id"], row["arm"]) for row in whole}
    assert {arm for _, arm in acknowledged} == {"control", "candidate"}


def test_a_team_with_only_a_rule_collects_logs_and_puts_a_model_beside_it(tmp_path):
    """The rule never sends. Sending earns `interest` - 0.5, so the best policy earns 0.125."""
    file = deploy(tmp_path, {"caller": True, "epsilon": 0.4}, actions=["drop", "send"])
    logs, rng = tmp_path / "logs", np.random.default_rng(0)
    with started(file, "--log-dir", logs, "--seed=0") as service:

        def decide(count):
            states = [{"interest": value, "plan": "pro"} for value in rng.random(count).tolist()]
            requests = [{"state_features": state, "default_action": "drop"} for state in states]
            answer = service.http.post("/v1/act/batch", json={"requests": requests})
            return zip(states, answer.json()["decisions"], strict=True)

        assert service.http.get("/v1/model").status_code == 404
        for state, decision in [*decide(1_000), *decide(1_000)]:
            if decision["action"] == "send":
                service.feedback(decision, reward=state["interest"] - 0.5)
        settings = {"network": {"hidden": [16]}, "training": {"steps": 300, "candidates": 1}}
        rl.train_offline(logs, tmp_path / "run", settings=settings)
        report = rl.evaluate(logs, policy=lambda s: np.where(s["interest"] > 0.5, "send", "drop"))
        assert report.headline.low < 0.125 < report.headline.high
        assert report.verdict == "ship"

        deploy(tmp_path, {"caller": True}, {"bundle": "run", "share": 0.5})
        eventually(lambda: service.metric("model_workers", arm="candidate"))
        earned = {"control": [], "candidate": []}
        for state, decision in decide(1_000):
            is_sent = decision["action"] == "send"
            earned[decision["arm"]].append(state["interest"] - 0.5 if is_sent else 0)
    assert np.mean(earned["control"]) == 0
    assert np.mean(earned["candidate"]) > 0.08


def test_bench_times_a_deployment(tmp_path):
    discrete_bundle(tmp_path / "new")
    file = deploy(tmp_path, {"caller": True, "epsilon": 0.1}, {"bundle": "new", "share": 0.5})
    measurements = rl.bench(file, seconds=0.05, connections=2, rate=100, batch_size=8)
    assert [(one.name[:4], one.failures) for one in measurements] == [("HTTP", 0)] * 4
