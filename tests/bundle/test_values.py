"""The rule for a raw value, on literal cases. tests/serving/test_raw_values.py goes end to end."""

import enum
import json
import math
import time as clock
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import model_version
from reagent_lite.data.encode import encode_features
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.data.values import FeatureEncoder, flatten
from reagent_lite.errors import InputError

NUMBER = Feature(name="x", low=0, high=9)
JAN_31 = 1_706_659_200  # 2024-01-31 in UTC, by `date -ud 2024-01-31 +%s`
Plan = enum.Enum("Plan", {"PRO": "pro"}, type=str)

NUMBERS = {
    None: [
        *(None, math.nan, np.float32("nan"), Decimal("NaN"), pd.NA, pd.NaT, np.datetime64("NaT")),
        *(np.timedelta64("NaT"), np.ma.masked, "", "  ", "NULL", " n/a ", "None", "\\N"),
    ],
    1: [True, np.True_, "yes", " TRUE ", "1", "+1.", Decimal("1.0"), np.array(1), b"1"],
    0: [False, "No", "0,0"],
    -0.5: ["-.5", "\u22120,5", "-5E-1", Decimal("-0.5"), np.float16(-0.5), np.longdouble(-0.5)],
    1234.5: ["1,234.5", "1.234,5", "1 234,5", "1'234.5", "1\u00a0234.50"],
    1.234: ["1.234"],
    1_234_567: ["1,234,567", "1.234.567", np.int32(1_234_567)],
    90: [timedelta(seconds=90), pd.Timedelta("90s"), np.timedelta64(90 * 10**9, "ns")],
    45_000: [time(12, 30), "12:30:00"],
    JAN_31: [
        *(date(2024, 1, 31), datetime(2024, 1, 31), datetime(2024, 1, 31, tzinfo=UTC)),
        *(pd.Timestamp("2024-01-31 09:00", tz="Asia/Tokyo"), np.datetime64("2024-01-31")),
        *(np.datetime64("2024-01-31", "ns"), "2024-01-31", "2024-01-31T01:00:00+01:00"),
        *("2024/1/31", "31.01.2024", "31/01/2024", "1/31/24 12:00 AM", "31 Jan 2024"),
        *("January 31, 2024", "Wed, 31 Jan 2024 00:00:00 GMT", "30-Jan-24 7:00 PM -05:00"),
    ],
    JAN_31 + 0.123456: ["2024-01-31 00:00:00.123456789Z", pd.Timestamp(JAN_31 * 10**9 + 123456789)],
}


@pytest.fixture
def far_from_utc(monkeypatch):
    monkeypatch.setenv("TZ", "XXX-11")
    clock.tzset()
    yield
    monkeypatch.undo()
    clock.tzset()


@pytest.mark.parametrize("number", NUMBERS)
def test_the_spellings_of_a_number(number, far_from_utc):
    for raw in NUMBERS[number]:
        encoded, logged = FeatureEncoder(NUMBER).encode(raw)
        assert json.loads(json.dumps(logged)) == number, raw
        assert math.isnan(encoded) if number is None else encoded == number, raw


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ("1,234", "thousands or decimals"),
        ("01/02/2024", "day first or month first"),
        *((text, "must be a number") for text in ("1_0", "5%", "n", "2024-02-30", "1,2,3", "1/2")),
        (1j, "not a complex"),
    ],
)
def test_what_is_no_clear_number_is_refused(raw, problem):
    with pytest.raises(InputError, match=problem):
        FeatureEncoder(NUMBER).encode(raw)


def test_a_boolean_may_be_a_letter():
    encoder = FeatureEncoder(Feature(name="x", low=0, high=1))
    assert [encoder.encode(letter)[0] for letter in "YnTf"] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("categories", "raw", "logged"),
    [
        *((["pro"], raw, "pro") for raw in ("pro", " pro\t", np.str_("pro"), b"pro", Plan.PRO)),
        ([" pro", "pro"], " pro", " pro"),
        *((["7"], raw, "7") for raw in (7, 7.0, "7.0", np.int8(7), Decimal("7.00"))),
        (["7", "7.0"], "7.0", "7.0"),
        (["7.0", "x"], 7, "7.0"),
        (["007"], 7, "7"),
        (["1.5"], 1.5, "1.5"),
        ([str(2**63 + 1)], Decimal(2**63 + 1), str(2**63 + 1)),
        (["true", "1"], True, "true"),
        (["true", "1"], 1, "1"),
        (["True", "maybe"], np.True_, "True"),
        (["no", "maybe"], False, "no"),
        (["2024-01-31"], date(2024, 1, 31), "2024-01-31"),
        ([str(UUID(int=5))], UUID(int=5), str(UUID(int=5))),
        (["NA", "EU"], "NA", "NA"),
        (["EU"], "None", "None"),
        (["EU"], " new ", "new"),
        *((["EU"], raw, None) for raw in ("NA", " NULL", "", " ", math.nan, pd.NA)),
    ],
)
def test_the_spellings_of_a_category(categories, raw, logged):
    code = categories.index(logged) if logged in categories else len(categories)
    encoded = FeatureEncoder(Feature(name="x", categories=categories)).encode(raw)
    np.testing.assert_equal(encoded, (math.nan if logged is None else code, logged))


def test_arrow_columns_follow_the_same_rule():
    day = Feature(name="x", categories=["2024-01-30", "2024-01-31"])
    cases = [
        (NUMBER, ["yes", "2.5", "NULL", None], [1, 2.5, np.nan, np.nan]),
        (NUMBER, [datetime(2024, 1, 31), None], [JAN_31, np.nan]),
        (day, [float(JAN_31), math.nan, 5.0], [1, np.nan, 2]),
        (Feature(name="x", categories=["no", "maybe", "yes"]), [True, False], [2, 0]),
    ]
    for feature, values, expected in cases:
        column = pa.chunked_array([pa.array([{"x": value} for value in values])] * 2)
        np.testing.assert_array_equal(encode_features(column, [feature])[:, 0], expected * 2)
    assert encode_features(pa.nulls(3), []).shape == (3, 0)


def test_nested_features_have_dotted_names():
    nested = {"user": {"age": 3, "tags": ["a"], "at": np.array([[1, 2]])}, 7: (None, True)}
    assert flatten(nested) == {
        **{"user.age": 3, "user.tags": ["a"], "user.at.0.0": 1, "user.at.0.1": 2},
        **{"7.0": None, "7.1": True},
    }
    assert flatten([0.5, 2]) == {"0": 0.5, "1": 2}


def test_the_text_format_is_stored_only_when_set_and_is_not_in_the_version():
    plain = Schema(state_features=[Feature(name="x", categories=["a"])], action_kind="discrete")
    unset = plain.with_text_format({"logs.missing": None, "logs.encoding": "utf-8"})
    assert json.loads(unset.model_dump_json())["state_features"] == [
        {"name": "x", "categories": ["a"], "low": None, "high": None}
    ]
    stored = plain.with_text_format({"logs.missing": ["?"]}).model_dump_json()
    stated = Schema.model_validate_json(stored)
    encoder = FeatureEncoder(stated.state_features[0])
    assert [encoder.encode(word)[1] for word in ("?", "NULL", "")] == [None, "NULL", None]
    versions = {model_version(b"", one, Exploration(epsilon=0), None) for one in (plain, stated)}
    assert len(versions) == 1


def test_a_manifests_feature_gives_the_graphs_input_for_a_category():
    feature = Feature(name="plan", categories=["pro", "free"])
    assert [feature.code(name) for name in ("pro", "free", "other")] == [0, 1, 2]
    assert feature.unseen_code == 2
