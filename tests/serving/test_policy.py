import math
import subprocess
import sys
from collections import Counter
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.data.encode import encode_features
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.encoding import FeatureMapEncoder
from reagent_lite.serving.policy import Policy
from tests.serving.bundles import continuous_bundle, discrete_bundle, parametric_bundle

STATE = {"age": 30, "member": True, "plan": "pro"}
ITEMS = [{"price": 1}, {"price": 2, "colour": "blue", "sku": "a7"}, {"price": 3, "colour": "red"}]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return Policy.load(discrete_bundle(tmp_path_factory.mktemp("bundle")), seed=0)


def test_epsilon_is_shared_among_the_actions_possible_now(policy):
    free = policy.act(STATE)
    assert free["q_values"] == [1, 3, 2]
    assert free["probabilities"] == pytest.approx([0.1, 0.8, 0.1])
    masked = policy.act(STATE, ["push", "wait"])
    assert masked["q_values"] == [2, 1]
    assert masked["probabilities"] == pytest.approx([0.85, 0.15])
    assert masked["action"] == ["push", "wait"][masked["action_index"]]
    assert policy.act(STATE, ["wait"])["action_probability"] == 1


def test_a_parametric_answer_is_the_candidate_as_it_was_sent(tmp_path):
    decision = Policy(parametric_bundle(tmp_path, epsilon=0)).act(STATE, ITEMS)
    assert decision["q_values"] == [2, 4, 0]
    assert (decision["action"], decision["action_index"]) == (ITEMS[1], 1)
    assert decision["probabilities"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("make", "possible", "exploration", "expected"),
    [
        (discrete_bundle, None, {"epsilon": 0.3}, [0.1, 0.8, 0.1]),
        (discrete_bundle, ["push", "wait"], {"epsilon": 0.1}, [0.95, 0.05]),
        (discrete_bundle, None, {"temperature": 1}, [0.09003, 0.66524, 0.24473]),
        (parametric_bundle, ITEMS, {"temperature": 2}, [0.24473, 0.66524, 0.09003]),
    ],
)
def test_actions_are_drawn_with_the_probabilities_reported(
    tmp_path, make, possible, exploration, expected
):
    policy = Policy(make(tmp_path, **exploration), seed=1)
    together = policy.act_batch([{"state_features": STATE, "possible_actions": possible}] * 20_000)
    for decisions in together, [policy.act(STATE, possible) for _ in range(3_000)]:
        reported = decisions[0]["probabilities"]
        assert reported == pytest.approx(expected, abs=1e-5)
        assert all(d["action_probability"] == reported[d["action_index"]] for d in decisions)
        counts = np.bincount([d["action_index"] for d in decisions])
        assert stats.chisquare(counts, np.array(reported) * len(decisions)).pvalue > 0.001


def test_an_action_whose_probability_underflows_is_never_drawn(tmp_path):
    policy = Policy(discrete_bundle(tmp_path, temperature=1e-6))
    decisions = policy.act_batch([{"state_features": STATE}] * 2_000)
    assert Counter((d["action"], d["action_probability"]) for d in decisions) == {
        ("email", 1): 2000
    }


def test_continuous_actions_have_the_density_reported(tmp_path):
    policy = Policy(continuous_bundle(tmp_path), seed=2)
    decisions = policy.act_batch([{"state_features": STATE}] * 5_000)
    bid, tilt = np.array([[d["action"]["bid"], d["action"]["tilt"]] for d in decisions]).T
    of_bid, of_tilt = stats.norm(0.3, 0.5), stats.norm(-1, 0.5)
    assert stats.kstest(np.arctanh(bid / 2 - 1), of_bid.cdf).pvalue > 0.001
    assert stats.kstest(np.arctanh(tilt), of_tilt.cdf).pvalue > 0.001
    density = of_bid.pdf(np.arctanh(bid / 2 - 1)) / (2 * (1 - (bid / 2 - 1) ** 2))
    density *= of_tilt.pdf(np.arctanh(tilt)) / (1 - tilt**2)
    assert [d["action_probability"] for d in decisions] == pytest.approx(density)
    with pytest.raises(InputError, match="possible_actions: must be left out"):
        policy.act(STATE, [{"bid": 1}])


def test_without_noise_there_is_no_density(tmp_path):
    decision = Policy(continuous_bundle(tmp_path, noise=0)).act(STATE)
    assert decision["action"] == pytest.approx(
        {"bid": 2 + 2 * math.tanh(0.3), "tilt": math.tanh(-1)}
    )
    assert decision["action_probability"] is None


def test_a_saturated_action_keeps_a_positive_density(tmp_path):
    decision = Policy(continuous_bundle(tmp_path, bias=1e3)).act(STATE)
    assert 0 < decision["action_probability"] < math.inf
    assert decision["action"]["bid"] <= 4


def test_a_batch_agrees_with_single_calls_and_with_what_evaluation_computes(tmp_path):
    bundle = Bundle(parametric_bundle(tmp_path, temperature=3))
    rng = np.random.default_rng(0)
    ages, sizes = rng.uniform(0, 100, 60), rng.integers(1, 400, 60)  # more than one inference
    prices = [rng.uniform(0, 10, size) for size in sizes]
    requests = [
        {"state_features": {"age": age}, "possible_actions": [{"price": p} for p in possible]}
        for age, possible in zip(ages, prices, strict=True)
    ]
    states = np.column_stack([ages, np.full((60, 2), np.nan)])
    items = np.column_stack([np.concatenate(prices), np.full(sizes.sum(), np.nan)])
    _, evaluated = bundle.score(states, Choices(np.r_[0, sizes.cumsum()], items))
    policy = Policy(tmp_path)
    for decisions in policy.act_batch(requests), [policy.act(**request) for request in requests]:
        served = np.concatenate([decision["probabilities"] for decision in decisions])
        assert served == pytest.approx(evaluated, rel=1e-12)


def test_a_seed_repeats_the_actions_but_not_the_ids(tmp_path):
    discrete_bundle(tmp_path, epsilon=1)
    first, second, other = (
        Policy(tmp_path, seed=seed).act_batch([{"state_features": STATE}] * 50)
        for seed in (3, 3, 4)
    )
    actions = [[d["action"] for d in decisions] for decisions in (first, second, other)]
    assert actions[0] == actions[1] != actions[2]
    assert len({d["decision_id"] for d in first + second}) == 100


COLUMNS = {
    "x": (Feature(name="x", low=-1, high=1), st.floats(-1e30, 1e30)),
    "n": (Feature(name="n", low=0, high=9), st.integers(-(2**63), 2**63 - 1)),
    "on": (Feature(name="on"), st.booleans()),
    "a.b": (Feature(name="a.b", categories=["", "é", "7"]), st.sampled_from(["", "é", "07", "7"])),
    "code": (Feature(name="code", categories=["3", "1"]), st.integers(0, 4)),
    "flag": (Feature(name="flag", categories=["true", "?", "false"]), st.booleans()),
}


@given(
    st.lists(
        st.fixed_dictionaries(
            {"x": st.none() | COLUMNS["x"][1]},
            optional={name: st.none() | kind for name, (_, kind) in COLUMNS.items() if name != "x"}
            | {"other": st.text(max_size=2)},
        ),
        min_size=1,
        max_size=6,
    )
)
def test_requests_are_encoded_as_training_encodes_logs(states):
    features = [feature for feature, _ in COLUMNS.values()]
    encoder = FeatureMapEncoder("state_features", features)
    served, logged = zip(*(encoder.encode(state, []) for state in states), strict=True)
    served = np.array(served, np.float64)
    np.testing.assert_array_equal(served, encode_features(pa.array(states), features))
    assert np.array_equal(served, [encoder.encode(row, [])[0] for row in logged], equal_nan=True)


def test_numpy_values_and_other_containers_are_taken(policy):
    state = {"age": np.float32(30), "member": np.True_, "plan": np.str_("pro")}
    assert policy.act(MappingProxyType(state), np.array(["push", "email"]))["q_values"] == [2, 3]
    request = {"state_features": state, "possible_actions": ("push",)}
    assert policy.act_batch(iter([request]))[0]["action"] == "push"
    assert policy.act_batch([]) == []


def test_actions_named_by_numbers_may_be_sent_as_numbers(tmp_path):
    policy = Policy(discrete_bundle(tmp_path, actions=["0", "1", "2"], epsilon=0))
    assert policy.act(STATE, [2, 0])["action"] == "2"


def test_a_model_without_features_takes_an_empty_state(tmp_path):
    policy = Policy(discrete_bundle(tmp_path, state=[], bias=[0, 0, 1], epsilon=0))
    assert (
        policy.act()["action"]
        == policy.act({})["action"]
        == policy.act({"any": 1})["action"]
        == "push"
    )


@pytest.mark.parametrize(
    ("state", "possible", "field"),
    [
        ({"age": math.inf}, None, "state_features.age"),
        ({"age": 10**5000}, None, "state_features.age"),
        ({"age": np.zeros(2)}, None, "state_features.age"),
        ([30, 1, 0], None, "state_features"),
        (STATE, "push", "possible_actions"),
    ],
    ids=["infinite", "huge", "array", "list", "name"],
)
def test_bad_arguments_are_named(policy, state, possible, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        policy.act(state, possible)


@pytest.mark.parametrize("possible", [None, ["red"], [{"sku": 1}], [{"price": "low"}], [None]])
def test_bad_candidates_are_named(tmp_path, possible):
    with pytest.raises(InputError, match=r"^possible_actions"):
        Policy(parametric_bundle(tmp_path)).act(STATE, possible)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_score_that_is_not_finite_chooses_nothing(tmp_path):
    policy = Policy(discrete_bundle(tmp_path, weights=np.full((3, 3), 1e38)))
    with pytest.raises(ModelError, match="not finite"):
        policy.act(STATE)


def test_serving_imports_nothing_heavy():
    code = "import sys, reagent_lite.cli, reagent_lite.serving.server, reagent_lite.serving.bench\n"
    code += "print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "onnxruntime" in loaded
    assert not loaded & {"torch", "pyspark", "pandas", "pyarrow", "scipy", "duckdb", "onnx"}
