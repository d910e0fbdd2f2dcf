import numpy as np
import pydantic
import pytest
from scipy import stats

from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization
from tests.normalization.tables import apply, columns_of, every_shape, fit


@pytest.mark.parametrize(("rows", "seed"), [(3_000, 1), (20_000, 2), (150_000, 3)])
def test_each_shape_gets_its_kind_whatever_the_number_of_rows(rows, seed):
    shapes = every_shape(rows, seed)
    kinds = {each.name: each.kind for each in fit(columns_of(shapes)).state}
    assert kinds == {name: kind for name, (_, kind) in shapes.items()}


def test_repeating_or_shuffling_the_rows_changes_nothing():
    columns = columns_of(every_shape(3_000))
    order = np.random.default_rng(0).permutation(9_000)
    assert fit({name: np.tile(each, 3)[order] for name, each in columns.items()}) == fit(columns)


@pytest.mark.parametrize(
    "name", ["bell", "tiny", "timestamp", "rate", "spend", "visits", "wild", "mostly_zero"]
)
def test_numbers_come_out_standardized_and_in_order(name):
    column = {name: np.sort(every_shape()[name][0])}
    column["other"] = np.linspace(0, 1, len(column[name]))
    normalization = fit(column, overrides={"other": {"kind": "dropped"}})
    (output,) = apply(normalization, column).T
    assert abs(output.mean()) < 0.05
    assert 0.8 < output.std() < 1.2
    assert (np.diff(output) >= 0).all()


def test_box_cox_finds_the_power_that_scipy_finds():
    values = 1 + np.random.default_rng(0).exponential(size=20_000)
    (transform,) = fit({"x": values}).state
    shifted = 1 + (values.clip(transform.low) - transform.low) / transform.shift
    expected, power = stats.boxcox(shifted)
    assert transform.power == pytest.approx(power, abs=0.02)
    output = apply(fit({"x": values}), {"x": values})[:, 0]
    assert output == pytest.approx(stats.zscore(expected), abs=0.1)


def test_a_bell_stays_linear_far_beyond_the_logged_range():
    normalization = fit({"x": np.random.default_rng(0).normal(3, 2, 50_000)})
    output = apply(normalization, {"x": [3.0, 11.0, 19.0, 1e9]})[:, 0]
    assert output == pytest.approx([0, 4, 8, 10], abs=0.1)


def test_one_wild_value_does_not_flatten_the_rest():
    values = np.append(np.random.default_rng(0).normal(size=20_000), [1e30, np.inf, -1e308])
    assert apply(fit({"x": values}), {"x": values[:-3]}).std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("named", [int, "s{}".format])
def test_each_state_of_a_finite_problem_gets_a_flag(named):
    # A chain: its far states are as rare as the tail of a count.
    visits = np.append(
        np.random.default_rng(0).geometric(0.02, 50_000).clip(max=300), range(1, 301)
    )
    normalization = fit({"state": [named(state) for state in visits]})
    output = apply(normalization, {"state": [named(state) for state in range(1, 301)]})
    flags = output[:, 1:] if named is int else output[:, :-1]
    assert (flags.sum(axis=0) == 1).all()
    assert (flags.sum(axis=1) == 1).all()


def test_a_state_id_beside_noise_gets_flags():
    rng = np.random.default_rng(0)
    columns = {"state": rng.integers(200, size=20_000), "noise": rng.normal(size=20_000)}
    assert [each.kind for each in fit(columns).state] == ["enum", "continuous"]


@pytest.mark.parametrize("users", [100, 500, 2_000])
def test_amounts_that_are_fixed_for_an_episode_are_not_taken_for_codes(users):
    rng = np.random.default_rng(users)
    amounts = {
        "friends": rng.lognormal(3, 1.4, users).astype(int),
        "age": rng.integers(18, 80, users),
        "orders": rng.poisson(8, users),
        "height": rng.normal(170, 9, users),
    }
    lengths = rng.geometric(0.1, users)
    normalization = fit({name: each.repeat(lengths) for name, each in amounts.items()})
    assert [each.kind for each in normalization.state] == ["boxcox", *["continuous"] * 3]


def test_a_skewed_count_is_no_code_even_as_the_whole_state():
    friends = np.random.default_rng(0).lognormal(3, 1, 20_000).astype(int)
    assert fit({"friends": friends}).state[0].kind == "boxcox"


def test_large_ids_and_nearby_timestamps_stay_apart():
    ids = {"id": 2**52 + np.arange(1000) % 4, "time": 1.7e9 + np.arange(1000) / 10}
    output = apply(fit(ids), ids)
    assert len(np.unique(output[:, 0])) == 4
    assert len(np.unique(output[:, 1])) == 1000
    assert (output[:, 2:] == np.eye(4)[np.arange(1000) % 4]).all()


def test_missing_is_not_the_mean():
    normalization = fit({"x": [-1.5, 0.0, 1.5, None] * 100})
    assert normalization.state[0].missing == 0.25
    mean, missing = apply(normalization, {"x": [0.0, None]})
    assert (mean != missing).any()


def test_the_vocabulary_is_capped_and_unseen_values_share_a_slot():
    texts = [f"v{rank}" for rank in range(30) for _ in range(100 - 3 * rank)]
    normalization = fit({"x": [*texts, None]}, max_categories=3)
    assert normalization.inputs.state_features[0].categories == ["v0", "v1", "v2"]
    output = apply(normalization, {"x": ["v1", "v29", "new", None]})
    assert output.tolist() == np.eye(5)[[1, 3, 3, 4]].tolist()


def test_what_is_not_used_is_still_an_input_and_the_table_says_so():
    columns = {"same": [7.0] * 100, "id": [f"u{row}" for row in range(100)], "word": ["a"] * 100}
    normalization = fit(columns)
    assert [feature.name for feature in normalization.inputs.state_features] == list(columns)
    assert all(row.why.endswith("so it is not used") for row in normalization.rows())
    assert apply(normalization, columns).tolist() == [[0.0]] * 100


def test_a_constant_that_is_sometimes_absent_keeps_its_flag():
    column = {"x": [1.0, None] * 10}
    assert apply(fit(column), column)[:2].tolist() == [[0], [1]]


def test_a_rare_flag_that_the_sample_misses_is_kept():
    values = np.arange(100_000) == 123
    normalization = fit({"x": values}, sample_rows=100)
    assert normalization.state[0].kind == "binary"
    assert apply(normalization, {"x": [False, True]}).tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    "kind", ["binary", "probability", "enum", "continuous", "boxcox", "quantile"]
)
def test_any_kind_can_be_set_by_hand(kind):
    column = {"x": np.sort(np.random.default_rng(0).random(500).round(1))}
    normalization = fit(column, overrides={"x": {"kind": kind}})
    assert normalization.state[0].kind == kind
    assert len(np.unique(apply(normalization, column)[:, 0])) == 11


def test_an_override_clips_raw_values():
    normalization = fit({"x": np.linspace(0, 100, 999)}, overrides={"x": {"low": 10, "high": 90}})
    output = apply(normalization, {"x": [-5.0, 10.0, 11.0, 90.0, 500.0]})[:, 0]
    assert output[0] == output[1] < output[2] < output[3] == output[4]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"spent": {"kind": "enum"}}, "Did you mean 'spend'"),
        ({"spend": {"kind": "probability"}}, "cannot have the kind `probability`"),
        ({"country": {"kind": "boxcox"}}, "'country' is text"),
        ({"spend": {"low": 2, "high": 1}}, "low must be less than high"),
    ],
)
def test_a_wrong_override_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        fit(columns_of(every_shape(200)), overrides=overrides)


def test_it_round_trips_through_json_and_a_newer_format_is_refused():
    normalization = fit(columns_of(every_shape(2_000)))
    assert Normalization.model_validate_json(normalization.model_dump_json()) == normalization
    with pytest.raises(pydantic.ValidationError, match="format version 99"):
        Normalization.model_validate(normalization.model_dump() | {"format_version": 99})
