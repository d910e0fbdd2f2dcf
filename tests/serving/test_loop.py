"""From the service's log folder back to a better policy in service."""

import json
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reagent_lite as rl
from reagent_lite.data.encode import encode_features
from reagent_lite.data.schema import Feature
from reagent_lite.envs import notification
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.serving.encoding import FeatureMapEncoder
from reagent_lite.timeline import build_timeline
from tests.serving.bundles import STATE, continuous_bundle, discrete_bundle, parametric_bundle
from tests.serving.services import eventually, point, started

NOTIFICATION = "reagent_lite/Notification-v0"


def play(service, episodes, seed):
    """Each episode's return, and the feedback that is due: only for clicks and for leaving."""
    adapter = Adapter(make_env(NOTIFICATION))
    envs = {f"user-{seed + n}": make_env(NOTIFICATION) for n in range(episodes)}
    seen = {user: env.reset(seed=seed + n)[0] for n, (user, env) in enumerate(envs.items())}
    returns, due = dict.fromkeys(envs, 0.0), []
    while seen:
        users = list(seen)[:1000]
        requests = [{"mdp_id": u, "state_features": adapter.state_features(seen[u])} for u in users]
        answer = service.http.post("/v1/act/batch", json={"requests": requests})
        for user, decision in zip(users, answer.json()["decisions"], strict=True):
            seen[user], reward, left, _, _ = envs[user].step(adapter.env_action(decision["action"]))
            returns[user] += reward
            if reward or left:
                due.append((decision, {"reward": reward, "terminal": bool(left)}))
            if left:
                del seen[user]
    return np.array(list(returns.values())), due


def report_late(service, due):
    """With the standard library's client, which is much quicker than httpx."""
    with closing(HTTPConnection(service.url.removeprefix("http://"))) as connection:
        for decision, outcome in due:
            body = json.dumps({"decision_id": decision["decision_id"], **outcome}).encode()
            connection.request("POST", "/v1/feedback", body)
            assert json.load(connection.getresponse()) == {"status": "logged"}


@pytest.mark.slow
def test_a_weak_policy_is_replaced_by_one_learned_from_its_logs(tmp_path, cli):
    weak = discrete_bundle(  # a rule of thumb that knows one feature, and often ignores it
        tmp_path / "weak",
        state=[Feature(name="relevance", low=0, high=1)],
        actions=list(notification.ACTIONS),
        weights=[[0, 1]],
        bias=[0.5, 0],
        epsilon=0.5,
    )
    current, logs, run = tmp_path / "current", tmp_path / "logs", tmp_path / "run"
    point(current, weak)
    with started(current, "--log-dir", logs, "--seed=0") as service:

        def a_day(episodes, seed):
            returns, due = play(service, episodes, seed)
            report_late(service, [*reversed(due), *due[:50]])  # out of order, and some of it twice
            return returns

        before = a_day(2_500, seed=0)
        settings = {
            "gamma": 0.9,
            "network": {"hidden": [32, 32]},
            "training": {"steps": 1_500, "n_step": 1, "candidates": 1},
            "policy": {"epsilon": 0.2},
        }
        rl.train_offline(logs, run, settings=settings)
        a_day(1_500, seed=10_000)
        # Over whole episodes, these few logs would leave too few effective ones for a verdict.
        options = "--policy", run, "--output", tmp_path / "gate", "--set", "cpe.horizon=8"
        gate = cli("evaluate", logs, *options, "--gate")
        assert gate.returncode == 0, gate.stdout + gate.stderr
        report = json.loads((tmp_path / "gate" / "report.json").read_text())
        assert 1_500 < report["episodes"] < 2_200  # the second day, and the first's test split

        point(current, run)
        eventually(lambda: service.metric("model_workers", model_version=report["model_version"]))
        after, _ = play(service, 1_000, seed=20_000)
    error = np.sqrt(before.var() / len(before) + after.var() / len(after))
    assert after.mean() - before.mean() > 4 * error


def transitions_of(logs, folder):
    manifest = build_timeline(logs, folder)
    return manifest, {row["decision_id"]: row for row in pq.read_table(folder).to_pylist()}


@pytest.mark.slow
def test_retries_resent_feedback_and_torn_lines_are_resolved(tmp_path):
    logs = tmp_path / "logs"
    with started(discrete_bundle(tmp_path / "bundle"), "--log-dir", logs) as service:
        paid, _ = (service.act(mdp_id="a", sequence_number=1) for _ in range(2))
        summed, silent = (service.act(mdp_id="a", sequence_number=n) for n in (2, 3))
        ended, alone = service.act(mdp_id="b"), service.act()
        assert build_timeline(logs, tmp_path / "unrewarded").counts.transitions == 5
        for reward in 5, 1, 1:
            service.feedback(paid, reward=reward)
        for part in "click", "sale", "click":
            service.feedback(summed, reward=2, feedback_id=part)
        service.feedback(ended, reward=-1, terminal=True)
        service.feedback({"decision_id": "never made"}, reward=9)
    for file in logs.glob("*.jsonl"):
        file.write_bytes(file.read_bytes() + file.read_bytes()[:40])
    (logs / "decisions-killed-after-opening.jsonl").touch()

    manifest, found = transitions_of(logs, tmp_path / "transitions")
    outcomes = {key: (r["reward"], r["terminal"], r["truncated"]) for key, r in found.items()}
    assert outcomes == {
        paid["decision_id"]: (1, False, False),
        summed["decision_id"]: (4, False, False),
        silent["decision_id"]: (0, False, True),
        ended["decision_id"]: (-1, True, False),
        alone["decision_id"]: (0, True, False),
    }
    assert sorted(manifest.counts.not_kept.values()) == [1, 1]  # the retry and the torn line


AWKWARD_STATES = [
    {"age": 1, "new": "text first", "other": 1.5, "flag": True},
    {"age": 2.5, "new": 7, "other": "a number first", "flag": 3},
    {"age": True, "member": 0.5, "plan": "7"},
    {"age": 10**30, "member": False, "plan": "NA", "big": 2**64},
    {"age": -1e38, "plan": "", "tiny": 5e-324},
    {"age": None, "never": None, "plan": "NaN"},
    {"age": 3, "AGE": 4, "": 5, "a.b`c d": "\u2028\n\x00\U0001f600", "\n": 1, "n" * 300: 1},
    {"age": 4, "zip": "007", "plan": "free"},
]
AWKWARD_IDS = ["007", 7, "NA", "null", " ", "a\nb", "1e5", 10**30]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "action_lists"),
    [
        (discrete_bundle, [None, ["push"], ["email", "wait"]]),
        (
            parametric_bundle,
            [[{"price": 1}] * 3, [{"colour": "red", "sku": 1}, {"price": True, "sku": "a"}]],
        ),
        (continuous_bundle, [None]),
    ],
    ids=["discrete", "parametric", "continuous"],
)
def test_the_timeline_reads_whatever_the_service_took(tmp_path, make, action_lists):
    logs, decisions = tmp_path / "logs", []
    with started(make(tmp_path / "bundle"), "--log-dir", logs) as service:
        for possible in action_lists:
            for state, episode in zip(AWKWARD_STATES, AWKWARD_IDS, strict=True):
                fields = {"state_features": state, "possible_actions": possible}
                decisions += [service.act(**fields), service.act(**fields, mdp_id=episode)]
        for order, unit in (1 - 2**62, None), (0, "one"), (2**62 - 1, "another"):
            decisions.append(
                service.act(
                    mdp_id="far", sequence_number=order, unit_id=unit, possible_actions=possible
                )
            )
        service.feedback(decisions[0], reward=1e38, metrics={"a b": True})
        service.feedback(decisions[1], metrics={"a b": 2, "c": 10**30}, feedback_id=1)
        assert service.metric("unlogged_features_total") > 0

    manifest, found = transitions_of(logs, tmp_path / "transitions")
    assert found.keys() == {decision["decision_id"] for decision in decisions}
    assert manifest.counts.episodes == len(AWKWARD_IDS) * (len(action_lists) + 1) + 1
    types = manifest.table.state_features
    assert [types[name] for name in ("age", "plan", "new", "other", "zip")] == [
        *("number", "text", "text", "number", "text")
    ]
    first = decisions[: 2 * len(AWKWARD_STATES) : 2]
    logged = [found[decision["decision_id"]] for decision in first]
    assert [r["action_probability"] for r in logged] == [d["action_probability"] for d in first]
    # Training sees the very numbers that the served model saw.
    served = [FeatureMapEncoder("", STATE).encode(state, [])[0] for state in AWKWARD_STATES]
    trained = encode_features(pa.array([row["state_features"] for row in logged]), STATE)
    np.testing.assert_array_equal(trained, np.array(served, np.float64))


def test_a_client_that_goes_on_after_the_end_does_not_spoil_the_folder(tmp_path):
    logs = tmp_path / "logs"
    with started(discrete_bundle(tmp_path / "bundle"), "--log-dir", logs) as service:
        first, _ = service.act(mdp_id="returns"), service.act(mdp_id="returns")
        service.feedback(first, reward=1, terminal=True)
        service.act()
    counts = build_timeline(logs, tmp_path / "transitions").counts
    assert (counts.transitions, counts.not_kept) == (2, {"after_the_end": 1})
