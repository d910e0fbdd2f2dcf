"""Runs with `constraints`, judged by what their bundles truly spend and return."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from benchmarks.budgets_problems import Funnel
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.cpe.terminal import print_report
from tests.features import test_items

pytestmark = pytest.mark.slow

QUICK = {"training.steps": 400, "training.candidates": 1, "cpe.trees": 2}
FUNNEL = Funnel()
FUNNEL.units = 1500
ON_FUNNEL = QUICK | {"training.steps": 1500, "training.n_step": 1, "constraints.spend": 0.3}


@pytest.fixture(scope="module")
def funnel(tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("funnel") / "run", FUNNEL.logs(0)
    return folder, logs, rl.train_offline(logs, folder, settings=ON_FUNNEL)


def truth_on_funnel(bundle):
    policy = rl.Policy(bundle)
    return FUNNEL.truth(lambda f: policy.probabilities(pd.DataFrame(f))[["a", "b"]].to_numpy())


def test_a_cost_that_comes_later_is_kept_within_its_limit(funnel):
    """No deterministic policy comes near this limit, and no action has a cost of its own."""
    folder, _, report = funnel
    value, means = truth_on_funnel(folder)
    assert 0.27 < means["spend"] < 0.33
    assert value > 0.9 * FUNNEL.best({"spend": 0.3})
    estimate = report.constraints["spend"].policy
    assert estimate.low < means["spend"] < estimate.high


def test_the_report_shows_the_limit_and_the_trade_off(funnel, capsys):
    folder, _, report = funnel
    curve = rl.read_report(folder).training.trade_offs["spend"]
    (chosen,) = [point for point in curve if point.chosen]
    assert chosen.per_decision == pytest.approx(0.3, abs=0.02)
    assert curve[0].per_decision < 0.1 and curve[0].gain.high < 0
    assert curve[-1].multiplier == 0 and curve[-1].per_decision > 0.7 and curve[-1].gain.low > 0
    assert "The trade-off between spend and the return" in (folder / "report.html").read_text()
    print_report(report)
    printed = capsys.readouterr().out
    assert "limit 0.3" in printed and "chosen" in printed


def test_evaluate_checks_the_limits_that_a_bundle_was_trained_with(funnel):
    folder, logs, _ = funnel
    assert json.loads((folder / "policy" / "manifest.json").read_text())["format_version"] == 2
    assert rl.evaluate(logs, policy=folder).constraints["spend"].limit == 0.3
    without = logs.drop_columns("metrics")
    with pytest.raises(rl.InputError, match=r"no such metric.*constraints=\{\}"):
        rl.evaluate(without, policy=folder)
    assert not rl.evaluate(without, policy=folder, settings={"constraints": {}}).constraints


def test_a_run_that_stopped_before_its_search_resumes_to_the_same_bundle(funnel, tmp_path):
    folder, logs, report = funnel
    copy = shutil.copytree(folder, tmp_path / "run")
    shutil.rmtree(copy / "policy")
    next((copy / "checkpoints").glob("*.pricing.safetensors")).unlink()
    with pytest.raises(rl.InputError, match="no multipliers"):
        rl.export(copy, tmp_path / "bundle")
    assert rl.train_offline(logs, copy, resume=True).model_version == report.model_version
    assert rl.export(copy, tmp_path / "bundle").model_version == report.model_version


def test_a_budget_is_never_dropped_unasked(funnel):
    folder, logs, _ = funnel
    with pytest.raises(rl.InputError, match="does not carry"):
        rl.train_offline(logs, init=folder)
    with pytest.raises(rl.InputError, match="only by `train --offline`"):
        rl.train_online("CartPole-v1", settings={"constraints.spend": 1})


def one_step_logs(action, reward, metrics, **columns):
    names = list(metrics)
    rows = [dict(zip(names, each, strict=True)) for each in zip(*metrics.values(), strict=True)]
    return pd.DataFrame({"action": action, "reward": reward, "metrics": rows} | columns)


def test_two_limits_on_candidates_are_met_by_a_mix_of_them(tmp_path):
    """The best mix takes `b` and `c` as often as their limits allow. The third limit is loose."""
    offers = [{"offer": name} for name in "abc"]
    index = np.random.default_rng(0).integers(3, size=4000)
    logs = one_step_logs(
        [offers[each] for each in index],
        reward=1.0 * index,
        metrics={"calls": 1.0 * (index == 1), "spend": 4.0 * (index == 2), "risk": 0.1 * index},
        state_features=[{"x": 1.0}] * len(index),
        possible_actions=[offers] * len(index),
        action_probability=1 / 3,
    )
    limits = {"calls": 0.3, "spend": 0.8, "risk": 1.0}
    rl.train_offline(logs, tmp_path, settings=QUICK | {"one_step": True, "constraints": limits})
    chances = rl.Policy(tmp_path).act({"x": 1.0}, possible_actions=offers)["probabilities"]
    assert chances == pytest.approx([0.5, 0.3, 0.2], abs=0.01)


def test_a_continuous_action_is_cut_where_it_earns_least(tmp_path):
    """A bid b earns x b - b² / 2 and costs b, so the best policy bids x less a constant."""
    rng = np.random.default_rng(0)
    x, bid = rng.uniform(0.4, 1, 4000), rng.uniform(0, 1, 4000)
    logs = one_step_logs(
        [{"bid": each} for each in bid],
        reward=x * bid - bid**2 / 2,
        metrics={"spend": bid},
        state_features=[{"x": each} for each in x],
    )
    settings = QUICK | {"one_step": True, "constraints.spend": 0.4, "training.steps": 800}
    rl.train_offline(logs, tmp_path, settings=settings)
    x = np.linspace(0.4, 1, 2000)
    bids = Bundle(tmp_path).distribution(x[:, None]).sample(rng)[:, 0]
    assert bids.mean() == pytest.approx(0.4, abs=0.02)
    assert np.mean(x * bids - bids**2 / 2) > 0.95 * np.mean(x**2 - 0.3**2) / 2


def gift_logs(chance):
    gift = np.random.default_rng(0).random(3000) < chance
    return one_step_logs(
        np.where(gift, "gift", "none"),
        reward=1.0 * gift,
        metrics={"spend": 1.0 + gift},
        state_features=[{"x": 1.0}] * len(gift),
    )


def chance_of_gift(bundle):
    return rl.Policy(bundle).probabilities(pd.DataFrame({"x": [1.0]}))["gift"][0]


def test_a_limit_that_no_policy_meets_gives_the_cheapest_and_says_so(tmp_path):
    settings = QUICK | {"one_step": True, "constraints.spend": 0.5, "logs.action_probability": 0.5}
    report = rl.train_offline(gift_logs(0.5), tmp_path, settings=settings)
    assert chance_of_gift(tmp_path) < 0.03
    assert report.verdict != "ship" and report.constraints["spend"].is_broken
    assert "No policy was found" in report.training.notes[0]


def test_a_limit_that_does_not_bind_changes_nothing(tmp_path):
    settings = QUICK | {"one_step": True, "constraints.spend": 3, "logs.action_probability": 0.5}
    report = rl.train_offline(gift_logs(0.5), tmp_path, settings=settings)
    assert report.verdict == "ship" and chance_of_gift(tmp_path) == pytest.approx(0.99)
    assert Bundle(tmp_path).manifest.exploration.tie_temperature is None
    assert report.training.trade_offs["spend"][-1].chosen


def test_a_checkpoint_whose_filter_keeps_it_overspending_gives_way(tmp_path):
    """On narrow logs BCQ is the preferred DQN, and here its filter leaves only the gift."""
    logs = gift_logs(0.9).assign(action_probability=lambda f: np.where(f["reward"], 0.9, 0.1))
    settings = QUICK | {"one_step": True, "constraints.spend": 1.5, "algorithm": "dqn"}
    report = rl.train_offline(logs, tmp_path, settings=settings)
    assert chance_of_gift(tmp_path) == pytest.approx(0.5, abs=0.03)
    (chosen,) = [each for each in report.training.candidates if each.chosen]
    assert "bcq" not in chosen.recipe and "too near" in report.training.notes[0]


def test_a_search_keeps_a_limit_with_an_item_table_and_a_history(tmp_path):
    """An item costs the square of its size. The best of four would cost about 0.45."""
    rows = np.arange(2400)
    logs = test_items.logs(len(rows)).sort_values("timestamp")
    cost = test_items.ITEMS.set_index("sku")["size"] ** 2
    spend = [{"spend": cost[sku]} for sku in logs["action"]]
    logs = logs.assign(
        mdp_id=rows // 3, sequence_number=rows, terminal=rows % 3 == 2, metrics=spend
    )
    settings = test_items.with_table(tmp_path) | QUICK | {"one_step": False, "history.steps": 1}
    settings |= {"constraints.spend": 0.2, "tune.space": {"training.n_step": [1]}}
    rl.tune(logs, tmp_path / "run", trials=1, settings=settings)

    policy, spent = rl.Policy(tmp_path / "run", seed=0), []
    requests = test_items.logs(900, seed=1).sort_values("timestamp")
    for number, request in enumerate(requests.itertuples()):
        if number % 3 == 0:
            history = []
        state, time = request.state_features, request.timestamp.isoformat()
        sku = policy.act(state, request.possible_actions, history=history, timestamp=time)["action"]
        history = [{"state_features": state, "action": sku, "reward": 0.0, "timestamp": time}]
        spent.append(cost[sku])
    assert np.mean(spent) == pytest.approx(0.2, abs=0.02)
