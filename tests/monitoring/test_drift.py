"""Drift against a trained bundle's sample of its logs, and the service's count of categories."""

import asyncio
import re

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.serving.schemas import Feedback
from tests.serving.deployments import InProcess

pytestmark = pytest.mark.slow

STEPS = 10


def play(rng, episodes, steps, act, shift=0.0, bonus=0.0):
    """`tired` follows the actions, `clock` the steps, and `age` and `shop` the unit."""
    age, shop = rng.normal(40, 10, episodes), rng.zipf(1.2, episodes) % 900
    tired, rows = np.zeros(episodes), []
    for step in range(steps):
        mood = rng.normal(shift, 1, episodes)
        states = [
            {"age": a, "shop": f"s{s}", "tired": t, "clock": step, "mood": m}
            for a, s, t, m in zip(age.tolist(), shop, tired.tolist(), mood.tolist(), strict=True)
        ]
        actions = act(step, states)
        sent = np.array(actions) == "send"
        rewards = 2 * sent + bonus + rng.normal(size=episodes)
        tired = 0.5 * tired + sent
        rows += zip(range(episodes), [step] * episodes, states, actions, rewards, strict=True)
    columns = ["mdp_id", "sequence_number", "state_features", "action", "reward"]
    return pd.DataFrame(rows, columns=columns)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rng, run = np.random.default_rng(0), tmp_path_factory.mktemp("drift") / "run"
    logs = play(rng, 800, STEPS, lambda _, states: rng.choice(["send", "drop"], len(states)))
    settings = {"training.steps": 100, "gamma": 0.5, "normalization.max_categories": 20}
    rl.train_offline(logs.assign(action_probability=0.5), run, settings=settings)
    return run, logs


def served(run, folder, episodes, steps, **changes):
    (folder / "current").symlink_to(run)
    worker, decisions = InProcess(folder / "current"), []

    def act(step, states):
        requests = [
            {"mdp_id": f"live{number}", "sequence_number": step, "state_features": state}
            for number, state in enumerate(states)
        ]
        decisions.extend(worker.batch(requests))
        return [decision["action"] for decision in decisions[-len(states) :]]

    async def pay(rewards):
        pairs = zip(decisions, rewards, strict=True)
        sent = [Feedback(decision_id=each["decision_id"], reward=reward) for each, reward in pairs]
        await asyncio.gather(*map(worker.service.feedback, sent))

    asyncio.run(pay(play(np.random.default_rng(1), episodes, steps, act, **changes).reward))
    return rl.monitor(worker.logs, folder / "live", deployment=folder / "current")


@pytest.mark.parametrize("steps", [2, STEPS])
def test_young_episodes_and_the_policys_own_effects_are_no_drift(trained, tmp_path, steps):
    report = served(trained[0], tmp_path, 300, steps)
    assert set(report.drift) == {"age", "shop", "tired", "clock", "mood", "action", "reward"}
    assert all(each.distance is not None for each in report.drift.values())
    assert not report.drifted
    assert [name for name, each in report.drift.items() if each.first_steps_only] == ["tired"]


def test_half_a_deviation_is_found_within_a_thousand_requests(trained, tmp_path):
    report = served(trained[0], tmp_path, 100, STEPS, shift=0.5, bonus=-0.6)
    assert {"mood", "reward"} <= set(report.drifted) <= {"mood", "reward", "action"}
    assert report.drift["mood"].distance == pytest.approx(0.197, abs=0.05)  # 2 Phi(1/4) - 1
    assert "The distribution of mood" in (tmp_path / "live" / "report.html").read_text()


def test_requests_without_episodes_may_be_at_any_step(trained, tmp_path):
    run, logs = trained
    (tmp_path / "current").symlink_to(run)
    worker = InProcess(tmp_path / "current")
    states = logs.state_features.sample(1000, random_state=0)
    worker.batch([{"state_features": state | {"age": None}} for state in states])
    assert rl.monitor(worker.logs, deployment=tmp_path / "current").drifted == ["age"]


def test_a_rare_category_is_not_counted_as_unseen(trained, tmp_path):
    run, logs = trained
    (tmp_path / "current").symlink_to(run)
    worker = InProcess(tmp_path / "current")
    worker.batch([{"state_features": state} for state in logs.state_features[:800]])
    worker.batch([{"state_features": {"shop": "opened today"}}])
    counts = dict(re.findall(r"lite_(\w+)_categories_total\{.*shop.*\} (\S+)", worker.metrics()))
    [shop] = [each for each in rl.Policy(run).manifest.inputs.state_features if each.name == "shop"]
    rare = sum(state["shop"] not in shop.categories for state in logs.state_features[:800])
    assert float(counts["unseen"]) == 1 and float(counts["rare"]) == rare > 0
