"""Times and lists of ids, from files to a model's columns."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import reagent_lite as rl
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.derived import RowDeriver, time_features
from reagent_lite.data.encode import encode_features
from reagent_lite.normalization import Transform
from reagent_lite.normalization.embedding import pack_vectors
from reagent_lite.normalization.module import Normalizer
from reagent_lite.serving.history import HistoryEncoder
from reagent_lite.timeline import open_transitions
from tests.features.logs import ONE_STEP, logs


def encoded(data, settings, inputs=None):
    inputs = inputs or rl.normalize(data, settings=settings).inputs
    with open_transitions(data, settings) as transitions:
        dataset = Dataset(transitions)
        episodes = to_episodes(dataset.read(np.ones(len(dataset), bool)), inputs)
    return inputs, episodes


def columns(inputs, episodes):
    return pd.DataFrame(episodes.states, columns=[each.name for each in inputs.state_features])


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kathmandu"])
def test_a_time_is_its_age_hour_and_weekday_as_pandas_computes_them(zone):
    frame = logs(300)  # in March, when New York's clocks change
    found = columns(*encoded(frame, ONE_STEP | {"normalization.time_zone": zone}))
    local = frame["signup"].dt.tz_convert(zone).dt
    age = (frame["timestamp"] - frame["signup"]) / pd.Timedelta(days=1)
    assert np.allclose(found["days_since(signup)"], age)
    assert found["hour(signup)"].tolist() == local.hour.tolist()
    assert found["weekday(signup)"].tolist() == local.day_of_week.tolist()


@pytest.mark.parametrize("unit", [1, 1e3, 1e6, 1e9])
def test_an_epoch_in_any_unit_is_one_time_for_a_column_and_for_a_row(unit):
    features = time_features("t", "Europe/Berlin", has_clock=True)
    sunday_noon = 1_704_628_800  # 2024-01-07 12:00 UTC
    structs = pa.array([{"t": sunday_noon * float(unit)}, {"t": None}])
    found = encode_features(structs, features, sunday_noon + 43_200.0)
    assert found[0].tolist() == [0.5, 13, 6] and np.isnan(found[1]).all()
    deriver = RowDeriver(features)
    assert deriver.derive([sunday_noon * unit], {}, sunday_noon + 43_200) == [0.5, 13, 6]
    assert np.isnan(deriver.derive([np.nan], {}, 0.0)).all()


def test_without_decision_times_there_is_no_age_and_a_warning(caplog):
    frame = logs(200).drop(columns="timestamp")
    fitted = rl.normalize(frame, settings=ONE_STEP)
    parts = [f.part for f in fitted.inputs.state_features if f.source == "signup"]
    assert parts == ["epoch", "hour", "weekday"]
    [epoch] = [each for each in fitted.state if each.name == "epoch(signup)"]
    first, last = frame["signup"].min().timestamp(), frame["signup"].max().timestamp()
    times = torch.tensor([[first], [last], [last + 3e7]], dtype=torch.float64)
    at_first, at_last, a_year_later = Normalizer([epoch])(times)[:, 0].tolist()
    assert at_first < at_last == a_year_later
    assert "columns.timestamp" in caplog.text


def test_settings_say_which_numbers_are_times():
    frame = logs(200)
    as_number = rl.normalize(frame, settings=ONE_STEP | {"logs.feature_types.signup": "number"})
    assert as_number.inputs.times == []
    frame["signup"] = frame["signup"].map(pd.Timestamp.timestamp)
    [row] = [r for r in rl.normalize(frame, settings=ONE_STEP).rows() if r.feature == "signup"]
    assert "logs.feature_types.signup=time" in row.why
    as_time = rl.normalize(frame, settings=ONE_STEP | {"logs.feature_types.signup": "time"})
    assert as_time.inputs.times == ["signup"] and as_time.format_version == 2


@pytest.mark.parametrize("form", ["parquet", "jsonl", "csv", "json cells"])
def test_every_format_gives_the_columns_of_the_table(form, tmp_path):
    frame = logs(300)
    frame["tags"] = [None, *([[]] * 170), *frame["tags"][171:]]
    inputs, expected = encoded(frame, ONE_STEP)
    file = tmp_path / f"logs.{form.replace('json cells', 'csv')}"
    if form == "parquet":
        frame.to_parquet(file)
    elif form == "jsonl":
        frame.to_json(file, orient="records", lines=True, date_format="iso")
    elif form == "csv":
        frame.to_csv(file, index=False)
    else:
        frame.assign(tags=frame["tags"].map(json.dumps)).to_csv(file, index=False)
    from_file, episodes = encoded(file, ONE_STEP)
    assert from_file == inputs
    np.testing.assert_array_equal(episodes.states, expected.states)
    lengths = columns(inputs, episodes)["length(tags)"]
    assert np.isnan(lengths[0]) and lengths[1:].tolist() == frame["tags"][1:].map(len).tolist()


def test_lists_of_numbers_are_ids_only_if_the_settings_say_so():
    frame = logs(300)
    frame["tags"] = [[int(tag[1:]) % 5 for tag in row] for row in frame["tags"]]
    with pytest.raises(rl.InputError, match=r"logs\.feature_types\.tags=ids"):
        rl.build_timeline(frame, settings=ONE_STEP)
    settings = ONE_STEP | {"logs.feature_types.tags": "ids", "normalization.max_list_length": 2}
    assert rl.build_timeline(frame, settings=settings).format_version == 2
    inputs, episodes = encoded(frame, settings)
    [ids] = [feature.ids for feature in inputs.state_features if feature.ids]
    slots = columns(inputs, episodes)[["tags[0]", "tags[1]"]].to_numpy()
    decoded = [[int(ids[int(code)]) for code in row if code == code] for row in slots]
    assert decoded == [row[-2:] for row in frame["tags"]]


def test_a_cell_that_is_no_list_is_named(tmp_path):
    frame = logs(20)
    frame["tags"] = ["sale", *frame["tags"][1:].map(json.dumps)]
    frame.to_csv(tmp_path / "logs.csv", index=False)
    with pytest.raises(rl.InputError, match=r"line 2.*'sale', but should be a list of ids"):
        rl.build_timeline(tmp_path / "logs.csv", settings=ONE_STEP)


def test_vectors_are_pooled_and_training_rows_take_their_folds_table():
    tables = torch.tensor([[1.0, 2, 0], [1, 3, 0], [1, 1, -3]])[:, :, None]
    fields = {"vocabulary": 2, "dimensions": 1, "slots": 4, "vectors": pack_vectors(tables)}
    first = Transform(name="a", kind="embedding", why="", values=[1], **fields)
    normalizer = Normalizer([first, *[Transform(name="b", kind="pooled", why="")] * 3])
    nan = torch.nan
    raw = torch.tensor([[1, nan, nan, nan], [0, 0, 1, 2], [2, nan, nan, nan], [nan] * 4]).double()
    assert normalizer(raw).tolist() == [[1, 2], [1, 1.5], [0, -1], [0, 0]]
    assert normalizer(raw, torch.tensor([1, 0, 2, 2])).tolist() == [[1, 3], [1, 2], [0, -3], [0, 0]]


def test_only_wide_categories_that_recur_are_embedded():
    frame = logs(4000).assign(order=[f"o{number}" for number in range(4000)])
    settings = ONE_STEP | {"columns.state_features": ["shop", "order"]}
    settings["normalization.max_categories"] = 100
    fitted = rl.normalize(frame, settings=settings)
    assert [row.kind for row in fitted.rows()] == ["dropped", "embedding"]
    assert fitted.format_version == 2
    without = rl.normalize(frame, settings=settings | {"normalization.max_embedded": 0})
    assert without.rows()[1].kind == "category" and without.format_version == 1


def test_a_requests_history_is_encoded_as_the_logs_earlier_rows():
    frame = logs(120).sort_values("timestamp", ignore_index=True)
    frame = frame.assign(mdp_id=frame.index // 3, sequence_number=frame.index)
    settings = ONE_STEP | {"one_step": False, "history.steps": 2}
    inputs, episodes = encoded(frame, settings)
    steps = [
        {"state_features": row[ONE_STEP["columns.state_features"]].to_dict()}
        | row[["action", "reward", "timestamp"]].to_dict()
        for _, row in frame[:2].iterrows()
    ]
    third = int(np.flatnonzero((episodes.reward == frame["reward"][2]) & (episodes.step == 2))[0])
    encoder = HistoryEncoder(inputs)
    np.testing.assert_array_equal(encoder.encode(steps).values, episodes.windows.slots()[third])
    with pytest.raises(rl.InputError, match=r"history\[0\]\.timestamp: is required"):
        encoder.encode([steps[0] | {"timestamp": None}])
