"""The loop of workflows/nightly.py: for three generations, and where a test cannot decide."""

import numpy as np
import pytest

import reagent_lite as rl
from reagent_lite.serving.deployment import read_deployment
from tests.monitoring.logs import Log
from tests.serving.bundles import discrete_bundle
from tests.serving.deployments import deploy
from tests.serving.services import eventually, started
from workflows import nightly

SETTINGS = ["training.steps=150", "policy.epsilon=0.4", "one_step=true", "cpe.segments=[]"]


class Shop:
    """Customers of three kinds. Each buys mostly if the action is the one that its kind likes."""

    def __init__(self, service, file):
        self.service, self.file, self.rng = service, file, np.random.default_rng(0)
        self.customers = 0

    def trade(self, count, mostly, likes_offer):
        eventually(self.serves_the_file)
        kinds = np.where(self.rng.random(count) < 0.7, mostly, self.rng.choice([*"abc"], count))
        requests = [
            {"state_features": {"kind": kind}, "unit_id": unit, "default_action": "none"}
            for unit, kind in enumerate(kinds.tolist(), start=self.customers)
        ]
        self.customers += count
        answer = self.service.http.post("/v1/act/batch", json={"requests": requests})
        for kind, decision in zip(kinds, answer.json()["decisions"], strict=True):
            is_liked = (decision["action"] == "offer") == (kind in likes_offer)
            self.service.feedback(decision, reward=is_liked + self.rng.normal(0, 0.1))

    def serves_the_file(self):
        wanted = read_deployment(self.file)
        served = self.service.http.get("/v1/deployment").json()
        share = (served["arms"].get("candidate") or {}).get("share", 0)
        return (served["experiment"], share) == (wanted.experiment, wanted.candidate_share)


@pytest.mark.slow
def test_three_generations_of_which_one_is_rolled_back(tmp_path, capsys):
    logs, runs = tmp_path / "served", tmp_path / "runs"
    rule = {"caller": True, "epsilon": 0.6}
    file = deploy(tmp_path, rule, actions=["none", "offer"], ramp=[0.25, 0.5, 1])

    def night():
        options = [logs, "--deployment", file, "--runs", runs, *(f"--set={s}" for s in SETTINGS)]
        assert nightly.main(list(map(str, options))) == 0
        return capsys.readouterr().out

    def ramp_up(mostly, likes_offer):
        for share in (0.5, 1):
            shop.trade(700, mostly, likes_offer)
            assert night().startswith("raised") and read_deployment(file).candidate_share == share
        candidate = read_deployment(file).arms.candidate.bundle
        assert night().startswith("promoted")
        assert read_deployment(file).arms.control.bundle == candidate
        return candidate

    with started(file, "--log-dir", logs, "--seed=0") as service:
        shop = Shop(service, file)
        shop.trade(1000, "a", likes_offer="a")
        shop.trade(500, "a", likes_offer="a")
        assert night().startswith("started a canary")
        first = ramp_up("a", likes_offer="a")

        # During a campaign the kind b likes offers. It is over when the next model goes live.
        for _ in range(2):
            shop.trade(1000, "b", likes_offer="ab")
        assert night().startswith("started a canary")
        second = read_deployment(file).experiment
        shop.trade(700, "b", likes_offer="a")
        assert night().startswith("rolled back")
        deployment = read_deployment(file)
        assert (deployment.arms.control.bundle, deployment.candidate_share) == (first, 0)

        for _ in range(2):
            shop.trade(1000, "c", likes_offer="ac")
        assert night().startswith("started a canary")
        third = ramp_up("c", likes_offer="ac")
        eventually(shop.serves_the_file)
        served = service.act(state_features={"kind": "c"})["model_version"]

    assert served == rl.read_report(tmp_path / third).model_version
    gate, live = (rl.read_report(runs / f"{second}-{kind}") for kind in ("gate", "live"))
    assert len(gate.data.model_versions) == 2
    assert gate.baseline.name == live.arms["control"].model_version
    assert live.predicted.lift.low > 0 > live.predicted.live.high and not live.predicted.agrees
    assert [(change.old_share, change.new_share) for change in live.changes] == [(0.25, 0)]
    assert len((tmp_path / "deployment.yaml.changes").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("max_days", "loses_rows", "share"), [(14, False, 0.5), (0.25, False, 0), (14, True, 0)]
)
def test_a_test_that_will_not_decide_makes_room_for_the_next(tmp_path, max_days, loses_rows, share):
    """Ten hours of two arms that earn the same."""
    for name, epsilon in (("old", 0.3), ("new", 0.2)):
        discrete_bundle(tmp_path / name, epsilon=epsilon)
    file = deploy(tmp_path, "old", {"bundle": "new", "share": 0.5})
    log, rng = Log(file), np.random.default_rng(0)
    for unit in range(600):
        if log.decide(unit) and loses_rows and unit % 2:
            log.decisions.pop()
        else:
            log.pay(rng.normal())
    said = nightly.step(log.write(), file, tmp_path / "runs", rl.Settings(), max_days)
    assert read_deployment(file).candidate_share == share
    assert said.startswith("left the share" if share else "stopped new")
