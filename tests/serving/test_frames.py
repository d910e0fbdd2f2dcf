"""`Policy.probabilities`."""

import numpy as np
import pandas as pd
import pytest

from reagent_lite import InputError, ModelError, Policy
from reagent_lite.data.schema import Feature
from tests.serving.bundles import ACTIONS, continuous_bundle, discrete_bundle, parametric_bundle

STATE = {"age": 30, "member": True, "plan": "pro"}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return Policy(discrete_bundle(tmp_path_factory.mktemp("bundle")))


def test_the_index_is_kept_and_other_columns_are_ignored(policy):
    frame = pd.DataFrame({"note": [[], object()], "plan": "pro", "age": [30, 0]}, index=["a", "a"])
    expected = pd.DataFrame([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8]], ["a", "a"], ACTIONS)
    pd.testing.assert_frame_equal(policy.probabilities(frame), expected)
    pd.testing.assert_frame_equal(policy.probabilities(frame[:0]), expected[:0])


def test_every_dtype_gives_what_act_draws_from(tmp_path):
    rng, rows = np.random.default_rng(0), 3_000  # more than one inference
    times = pd.to_datetime(rng.integers(0, 10**9, rows))
    columns = {
        "float": rng.normal(size=rows).astype(np.float32),
        "nullable": pd.array(rng.integers(0, 3, rows), "Int64"),
        "arrow": pd.array(rng.random(rows), "float64[pyarrow]"),
        "flag": pd.array(rng.random(rows) < 0.5, "boolean"),
        "text": rng.choice(["yes", "0.5", "NULL"], rows),
        "time": times,
        "zoned": times.tz_localize("Asia/Tokyo") + pd.Timedelta("9h"),
        "duration": pd.to_timedelta(rng.integers(0, 10**9, rows)),
    }
    categorical = {
        "category": pd.Categorical(rng.choice(["a", "1", "new"], rows)),
        "code": rng.integers(0, 3, rows).astype(float),
        "mixed": rng.choice(np.array([True, 1, "a", " a"], object), rows),
    }
    frame = pd.DataFrame(columns | categorical)
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    features = [Feature(name=name, low=0, high=2) for name in columns]
    features += [Feature(name=name, categories=["a", "1", "true"]) for name in categorical]
    weights = rng.normal(size=(len(features), 3))
    policy = Policy(discrete_bundle(tmp_path, state=features, weights=weights, temperature=2))
    decisions = policy.act_batch({"state_features": row} for row in frame.to_dict("records"))
    expected = [decision["probabilities"] for decision in decisions]
    np.testing.assert_allclose(policy.probabilities(frame), expected, rtol=1e-5)
    np.testing.assert_allclose(policy.act(frame.iloc[5])["probabilities"], expected[5], rtol=1e-5)


def test_features_may_be_nested_or_named_as_in_a_log(tmp_path):
    features = [Feature(name=name, low=0, high=9) for name in ("0", "user.age", "user.at.1")]
    policy = Policy(discrete_bundle(tmp_path, state=features, weights=np.eye(3), temperature=1))
    user = {"age": 2, "at": [0, 3]}
    for frame in (
        {0: [1], "user": [user]},
        {"state_features": [{"0": 1, "user": user}]},
        {"state_features.0": [1], "user.age": [2], "user.at": [np.array([0, 3])]},
    ):
        probabilities = policy.probabilities(pd.DataFrame(frame)).iloc[0]
        assert list(probabilities) == pytest.approx([0.09003, 0.24473, 0.66524], abs=1e-5)
    with pytest.raises(InputError, match=r"Row 0 .* user: must be a list or a map"):
        policy.probabilities(pd.DataFrame({"0": [1], "user": ['{"age": 2}']}))


def test_an_action_that_is_not_possible_has_no_probability(policy):
    frame = pd.DataFrame([STATE] * 3, index=[5, 3, 1])
    shared = policy.probabilities(frame, ["push", "wait"])
    np.testing.assert_allclose(shared, [[0.15, 0, 0.85]] * 3)
    masks = pd.Series([np.array(["wait"]), None, ["push", "email"]], frame.index)
    expected = [[1, 0, 0], [0.1, 0.8, 0.1], [0, 0.85, 0.15]]
    np.testing.assert_allclose(policy.probabilities(frame, masks), expected)
    table = {"push": [0, 1, 1], "wait": [1, 1, 0], "email": [0, 1, 1], "fax": 0}
    booleans = pd.DataFrame(table, frame.index).astype(bool)
    np.testing.assert_allclose(policy.probabilities(frame, booleans), expected)
    np.testing.assert_allclose(policy.probabilities(frame.assign(possible_actions=masks)), expected)


def test_a_parametric_policy_has_a_column_for_each_candidate(tmp_path):
    policy, frame = Policy(parametric_bundle(tmp_path)), pd.DataFrame([STATE] * 2)
    items = [{"price": 3}, {"price": 1}, {"price": 2}]
    ragged = policy.probabilities(frame, pd.Series([items, items[1:]]))
    pd.testing.assert_frame_equal(ragged, pd.DataFrame([[0.1, 0.8, 0.1], [0.85, 0.15, 0]]))
    shared = policy.probabilities(frame, pd.DataFrame(items))
    np.testing.assert_allclose(shared, [[0.1, 0.8, 0.1]] * 2)
    with pytest.raises(InputError, match="possible_actions: is required"):
        policy.probabilities(frame)


def test_a_model_without_features_needs_only_an_index(tmp_path):
    policy = Policy(discrete_bundle(tmp_path, state=[], bias=[0, 0, 1]))
    np.testing.assert_allclose(policy.probabilities(pd.DataFrame(index=[7])), [[0.1, 0.1, 0.8]])


def test_an_absent_column_is_named_in_a_warning(policy, caplog):
    policy.probabilities(pd.DataFrame({"age": [1], "Plan": ["pro"]}))
    assert "'member', 'plan'" in caplog.text


@pytest.mark.parametrize(
    ("frame", "actions", "message"),
    [
        (STATE, None, "takes a pandas DataFrame, not a dict"),
        (pd.DataFrame({"Age": [1]}), None, "no feature that the model knows, such as 'age'"),
        (pd.DataFrame([[1, 2]], columns=["age", "age"]), None, "two columns for the feature 'age'"),
        (pd.DataFrame({"age": ["1", "old"]}, ["a", "b"]), None, "Row b .* age: must be a number"),
        (pd.DataFrame({"age": [1, 1, np.inf]}), None, "Row 2 .* age: must be finite"),
        (pd.DataFrame([STATE]), pd.Series([["fax"]]), "Row 0 .* 'fax' is not one of"),
        (pd.DataFrame([STATE]), pd.DataFrame({"push": [False]}), "Row 0 .* must hold from 1"),
        (pd.DataFrame([STATE]), pd.DataFrame({"push": [0.5]}), "only True and False"),
        (pd.DataFrame([STATE]), pd.Series([["push"]], [4]), "must have the frame's index"),
    ],
)
def test_a_bad_frame_is_named(policy, frame, actions, message):
    with pytest.raises(InputError, match=message):
        policy.probabilities(frame, actions)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_there_is_no_table_for_a_density_or_for_scores_that_are_not_finite(tmp_path):
    frame = pd.DataFrame([STATE])
    with pytest.raises(InputError, match="continuous"):
        Policy(continuous_bundle(tmp_path / "a")).probabilities(frame)
    with pytest.raises(ModelError, match="not finite"):
        Policy(discrete_bundle(tmp_path / "b", weights=np.full((3, 3), 1e38))).probabilities(frame)
