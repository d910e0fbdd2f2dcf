"""Arms, the caller's own action, fallbacks and shadows, in a worker without its socket."""

import time

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.deployment import assign_arm
from reagent_lite.serving.schemas import RequestError
from tests.serving.bundles import (
    ACTIONS,
    STATE,
    continuous_bundle,
    discrete_bundle,
    parametric_bundle,
)
from tests.serving.deployments import InProcess, deploy
from tests.serving.services import REQUEST, rows

CALLER = {"caller": True}
ITEMS = [{"price": 1, "sku": "a"}, {"price": 2, "sku": "b"}, {"price": 3, "colour": "red"}]
KINDS = {
    "discrete": (discrete_bundle, {"default_action": "email"}),
    "parametric": (parametric_bundle, {"possible_actions": ITEMS, "default_action": ITEMS[1]}),
    "continuous": (continuous_bundle, {"default_action": {"bid": 1.5, "tilt": 0}}),
}
OVERFLOWS = {"state_features": {"age": 1e6, "member": 1, "plan": "pro"}}
quiet_overflow = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fragile_bundle(folder):
    """Its scores are not finite for the request `OVERFLOWS`."""
    return discrete_bundle(folder, weights=np.full((3, 3), 1e35))


def test_a_unit_gets_its_arms_policy_and_the_row_says_so(tmp_path):
    policies = {
        "control": rl.Policy(discrete_bundle(tmp_path / "old")),
        "candidate": rl.Policy(discrete_bundle(tmp_path / "new", bias=[5, 0, 0], epsilon=0.6)),
    }
    served = InProcess(deploy(tmp_path, "old", {"bundle": "new", "share": 0.3}))
    ids = [{"unit_id": n, "mdp_id": "shared"} for n in range(40)]
    ids += [{"mdp_id": n} for n in range(40)] + [{}] * 40
    answers = served.batch([REQUEST | one for one in ids])
    for sent, answer, row in zip(ids, answers, rows(served.logs), strict=True):
        unit = sent.get("unit_id", sent.get("mdp_id", answer["decision_id"]))
        assert answer["arm"] == row["arm"] == assign_arm("spring", unit, 0.3)
        expected = policies[row["arm"]].act(**REQUEST)
        assert row["model_version"] == row["arm_version"] == expected["model_version"]
        assert row["action_probability"] == expected["probabilities"][ACTIONS.index(row["action"])]
        assert (row["experiment"], row["candidate_share"], row["fallback"]) == ("spring", 0.3, None)
        assert row["decision_id"] == answer["decision_id"]
    assert {answer["arm"] for answer in answers} == policies.keys()


def test_arms_may_know_different_actions_and_features(tmp_path):
    discrete_bundle(tmp_path / "old")
    state = [STATE[0], Feature(name="zip", categories=["10115", "N1"])]
    discrete_bundle(tmp_path / "new", state=state, actions=["sms", "wait"], bias=[1, 0])
    served = InProcess(deploy(tmp_path, "old", {"bundle": "new", "share": 0.5}))
    features = REQUEST["state_features"] | {"zip": 10115}
    served.batch([{"state_features": features, "unit_id": n} for n in range(20)])
    expected = {"control": [0.1, 0.8, 0.1, 0], "candidate": [0.15, 0, 0, 0.85]}
    for row in rows(served.logs):
        assert row["possible_actions"] == [*ACTIONS, "sms"]
        assert row["action_probabilities"] == pytest.approx(expected[row["arm"]])
        assert row["action_probability"] == row["action_probabilities"][row["action_index"]]
        assert row["state_features"] == features | {"zip": "10115"}

    unit = next(n for n in range(99) if assign_arm("spring", n, 0.5) == "control")
    answer = served.act(unit_id=unit, possible_actions=["sms", "push"])
    assert (answer["action"], answer["action_index"], answer["q_values"]) == ("push", 1, [None, 2])
    answer = served.act(unit_id=unit, possible_actions=["sms"], default_action="sms")
    assert (answer["action"], answer["fallback"]) == ("sms", "unknown_actions")
    for possible, problem in (["sms"], "no action that model"), (["fax"], "not one of"):
        with pytest.raises(RequestError, match=problem):
            served.act(unit_id=unit, possible_actions=possible)
    assert 'arm_refusals_total{arm="control",status="422"} 2.0' in served.metrics()


@pytest.mark.parametrize(
    ("control", "more", "problem"),
    [
        ("items", {}, "arms.control are parametric, and those of arms.candidate are continuous"),
        ("absent", {}, "arms.control: .* is not a bundle"),
        (CALLER | {"epsilon": 0.1}, {}, "Give it noise instead"),
        (CALLER, {"action_ranges": {"bid": [0, 1]}}, r"continuous \(bid\), and"),
    ],
)
def test_arms_that_do_not_fit_together_are_refused(tmp_path, control, more, problem):
    parametric_bundle(tmp_path / "items")
    continuous_bundle(tmp_path / "bids")
    with pytest.raises(InputError, match=problem):
        InProcess(deploy(tmp_path, control, {"bundle": "bids", "share": 0.1}, **more))
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    ("rule", "epsilon", "states_all", "is_marginal"),
    [
        ([0, 1, 0], 0.3, False, True),
        ([0.8, 0.2], 0.3, False, True),
        ([0.6, 0.3, 0.1], 0, False, True),
        ([0.6, 0.4, 0], 0.3, True, True),
        ([0.6, 0.4, 0], 0.3, False, False),
    ],
    ids=["certain", "two actions", "no epsilon", "whole distribution", "given the default"],
)
def test_a_callers_propensities_give_unbiased_weights(
    tmp_path, rule, epsilon, states_all, is_marginal
):
    actions = ACTIONS[: len(rule)]
    served = InProcess(deploy(tmp_path, CALLER | {"epsilon": epsilon}, actions=actions))
    requests = [
        {"default_action": actions[index], "default_action_probability": rule[index]}
        | ({"default_action_probabilities": rule} if states_all else {})
        for index in np.random.default_rng(0).choice(len(rule), 6_000, p=rule)
    ]
    served.batch(requests)
    logged = pd.DataFrame(rows(served.logs))
    for action, own in zip(actions, rule, strict=True):
        truth, is_taken = (1 - epsilon) * own + epsilon / len(rule), logged["action"] == action
        assert abs(is_taken.mean() - truth) < 4 * is_taken.sem()
        weights = is_taken / logged["action_probability"]
        assert abs(weights.mean() - 1) < 4 * weights.sem()
        if is_marginal:
            np.testing.assert_allclose(logged["action_probability"][is_taken], truth)


def test_noise_around_a_continuous_action_has_its_true_density(tmp_path):
    file = deploy(tmp_path, CALLER | {"noise": 0.8}, action_ranges={"bid": [0, 4]})
    served = InProcess(file)
    answers = served.batch([{"default_action": 3}] * 3_000)
    bids = np.array([answer["action"]["bid"] for answer in answers])
    assert abs((bids < 3).mean() - 0.5) < 0.04
    # Weighted by the inverse density, the draws in an interval measure its length.
    weights = (abs(bids - 2.5) < 1) / pd.Series([a["action_probability"] for a in answers])
    assert abs(weights.mean() - 2) < 4 * weights.sem()
    with pytest.raises(RequestError, match="from 0 to 4"):
        served.act(default_action={"bid": 5})


@pytest.mark.parametrize("kind", KINDS)
def test_day_one_needs_no_bundle_and_a_model_can_join_its_log(tmp_path, kind):
    make, fields = KINDS[kind]
    first = InProcess(deploy(tmp_path, CALLER))
    answer = first.act(**fields)
    assert (answer["action"], answer["model_version"]) == (fields["default_action"], "caller")
    assert answer["action_probability"] == (None if kind == "continuous" else 1)
    for other in KINDS.keys() - {kind}:
        with pytest.raises(RequestError, match=f"this service logs {kind}"):
            first.act(**KINDS[other][1])
    assert "unknown_features_total{" not in first.metrics()

    make(tmp_path / "new")
    make(tmp_path / "next", state=STATE[::-1])
    file = deploy(tmp_path, CALLER, {"bundle": "new", "share": 0.5}, shadow=["next"])
    later = InProcess(file)
    example = later.service.router.example_request()
    answers = later.batch([REQUEST | fields | {"mdp_id": n} for n in range(20)] + [example])
    assert all((a["model_version"] == "caller") == (a["arm"] == "control") for a in answers)
    plain = InProcess(tmp_path / "new")
    plain.act(possible_actions=fields.get("possible_actions"))

    manifest = rl.build_timeline(first.logs, tmp_path / "transitions")
    table = pd.read_parquet(tmp_path / "transitions")
    assert (manifest.table.action_kind, manifest.table.state_features.keys()) == (
        kind,
        {"age", "member", "plan"},
    )
    assert (len(table), table["arm"].count(), table["shadow"].count()) == (23, 22, 21)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({}, "default_action"),
        ({"default_action": "a"}, "possible_actions"),
        ({"default_action": {"bid": 1}}, "possible_actions"),
        ({"default_action": {"bid": "high"}}, "default_action.bid"),
        ({"default_action": {}}, "default_action"),
        ({"default_action": "", "possible_actions": ["a"]}, "default_action"),
        ({"default_action": "c", "possible_actions": ["a", "b"]}, "default_action"),
        ({"default_action": {"price": 9}, "possible_actions": ITEMS}, "default_action"),
        ({"default_action": 1, "possible_actions": ITEMS}, "possible_actions[0]"),
        ({"default_action_probability": 0}, "default_action_probability"),
        ({"default_action_probability": 50}, "default_action_probability"),
        ({"default_action_probabilities": [1]}, "default_action_probabilities"),
        ({"default_action_probabilities": [0.5, 0.2]}, "default_action_probabilities"),
        ({"default_action_probabilities": [0, 1]}, "default_action_probabilities"),
    ],
)
def test_a_bad_default_is_named_and_settles_nothing(tmp_path, fields, field):
    served = InProcess(deploy(tmp_path, CALLER | {"epsilon": 0.1}))
    if field.startswith("default_action_"):
        fields |= {"default_action": "a", "possible_actions": ["a", "b"]}
    with pytest.raises(RequestError) as refusal:
        served.act(**fields)
    assert refusal.value.field.removeprefix("requests[0].") == field
    assert not rows(served.logs)
    answer = served.act(possible_actions=[{"a": {"b": 1}}, {"a.b": 2}], default_action={"a.b": 1})
    assert answer["probabilities"] == pytest.approx([0.95, 0.05])


def test_a_default_is_asked_of_both_arms_while_the_caller_has_a_share(tmp_path):
    discrete_bundle(tmp_path / "new")
    served = InProcess(deploy(tmp_path, CALLER, {"bundle": "new", "share": 0.99}))
    with pytest.raises(RequestError, match="default_action: is required"):
        served.act(unit_id=1)
    served = InProcess(deploy(tmp_path, CALLER, {"bundle": "new", "share": 1}))
    assert served.act(unit_id=1)["arm"] == "candidate"


@pytest.mark.parametrize("kind", KINDS)
def test_too_many_missing_features_leave_the_decision_to_the_default(tmp_path, kind):
    make, fields = KINDS[kind]
    version = rl.Policy(make(tmp_path / "model")).manifest.model_version
    served = InProcess(deploy(tmp_path, "model"))
    fields = fields | {"default_action_probability": 0.25}
    states = [{"age": 1, "plan": "pro"}, {"age": 1, "plan": None}, {}, {"Age": 1}]
    answers = served.batch([fields | {"state_features": state} for state in states])
    assert [a.get("fallback") for a in answers] == [None, *["missing_features"] * 3]
    for answer, row in zip(answers[1:], rows(served.logs)[1:], strict=True):
        assert answer["action"] == row["action"] == fields["default_action"]
        assert answer["action_probability"] == row["action_probability"] == 0.25
        assert (row["model_version"], row["arm_version"]) == ("caller", version)
        assert (row["arm"], row["fallback"]) == ("control", "missing_features")
    assert 'fallbacks_total{arm="control",cause="missing_features"} 3.0' in served.metrics()

    sparse = {"state_features": states[1], "possible_actions": fields.get("possible_actions")}
    assert "fallback" not in served.act(**sparse)  # there is nothing to fall back on
    lenient = InProcess(deploy(tmp_path, "model", max_missing=0.7))
    assert "fallback" not in lenient.act(**fields | sparse)


@quiet_overflow
def test_a_model_that_fails_falls_back_only_where_it_fails(tmp_path, monkeypatch, caplog):
    served = InProcess(fragile_bundle(tmp_path / "model"))
    default = {"default_action": "wait"}
    answers = served.batch([REQUEST | default, OVERFLOWS | default, REQUEST])
    assert [answer.get("fallback") for answer in answers] == [None, "model_error", None]
    assert answers[1]["probabilities"] == [1, 0, 0]
    assert "arm" not in answers[1]
    assert rows(served.logs)[1]["fallback"] == "model_error"
    with pytest.raises(ModelError, match="not finite"):
        served.batch([REQUEST, OVERFLOWS])
    assert len(rows(served.logs)) == 3

    monkeypatch.setattr(served.service.router.models[0].bundle, "outputs", lambda *_: 1 / 0)
    assert served.act(**default)["fallback"] == "model_error"
    assert 'fallbacks_total{cause="model_error"} 2.0' in served.metrics()
    assert caplog.text.count("failed on a request") == 1

    answer = rl.Policy(tmp_path / "model").act(
        **OVERFLOWS, **default, default_action_probability=np.float32(0.5)
    )
    assert (answer["fallback"], answer["action_probability"]) == ("model_error", 0.5)


@quiet_overflow
def test_shadows_are_logged_and_change_no_answer(tmp_path):
    discrete_bundle(tmp_path / "model")
    shadows = {
        "fragile": fragile_bundle(tmp_path / "fragile"),
        "narrow": discrete_bundle(tmp_path / "narrow", actions=["sms", "push"], bias=[1, 0]),
        "other": discrete_bundle(tmp_path / "other", state=[Feature(name="x", low=0)], bias=0),
    }
    parametric_bundle(tmp_path / "items")
    requests = [REQUEST] * 30 + [OVERFLOWS]
    alone = InProcess(tmp_path / "model")
    expected = [answer["action"] for answer in alone.batch(requests)]
    served = InProcess(deploy(tmp_path, "model", shadow=[*shadows, "items", "absent"]))
    assert len(served.service.problems) == 2
    assert [answer["action"] for answer in served.batch(requests)] == expected

    fragile, narrow, other = (rl.Policy(path).manifest.model_version for path in shadows.values())
    *_, ordinary, last = (row["shadow"] for row in rows(served.logs) if "shadow" in row)
    assert ordinary[fragile]["action_probabilities"] == pytest.approx([1 / 3] * 3)
    assert last == {
        fragile: {"error": "model_error"},
        narrow: {
            "action": "push",
            "action_index": 2,
            "action_probability": 1,
            "action_probabilities": [0, 0, 1],
        },
        other: {"error": "refused", "field": "state_features"},
    }
    assert f'total{{model_version="{fragile}",result="decided"}} 30.0' in served.metrics()


def test_a_slow_shadow_rests(tmp_path, monkeypatch):
    discrete_bundle(tmp_path / "model")
    served = InProcess(deploy(tmp_path, "model", shadow=["model"]))
    clock = iter(range(0, 10_000, 1_000))
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    served.act()
    served.act()
    first, second = (next(iter(row["shadow"].values())) for row in rows(served.logs))
    assert ("action" in first, second) == (True, {"error": "skipped"})
