"""A raw value that trains as x is served as x, and is logged so that the next timeline reads x.

Each generator draws a value, and gives what it means and one of the ways in which a log writes it.
"""

import csv
import json
import math
import random
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reagent_lite as rl
from reagent_lite.data.encode import encode_features
from reagent_lite.serving.encoding import FeatureMapEncoder
from tests.serving.bundles import discrete_bundle, parametric_bundle
from tests.serving.services import rows, started

ROWS = 80
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def amount(rng, form):
    cents = rng.randrange(-(10**7), 10**7)
    number = cents / 100
    spellings = {
        "csv": [f"{number}", f" {number} ", f"{number:,.2f}", f"{number:.8e}"],
        "jsonl": [number, f"{number}"],
        "parquet": [Decimal(cents).scaleb(-2)],
    }
    return number, rng.choice(spellings[form])


def member(rng, form):
    truth = rng.random() < 0.5
    words = ["true", "True", "TRUE", "yes", " Yes"] if truth else ["false", "False", "no", "NO"]
    return float(truth), rng.choice(words) if form == "csv" else truth


def plan(rng, form):
    name = rng.choice(["free", "pro", "None", "7", "007", "true", "é"])
    if form == "csv":
        return name, rng.choice([name, f" {name}"])
    if form == "jsonl":
        return name, rng.choice({"7": ["7", 7, 7.0], "true": ["true", True]}.get(name, [name]))
    return name, name


def region(rng, form):
    """NA is North America, wherever the log can say so."""
    name = rng.choice(["EU", "US"] if form == "csv" else ["EU", "NA", "NULL"])
    return name, name


def last_seen(rng, form):
    moment = EPOCH + timedelta(microseconds=rng.randrange(16 * 10**14, 17 * 10**14))
    elsewhere = moment.astimezone(timezone(timedelta(hours=-5)))
    spellings = [moment.isoformat(), elsewhere.isoformat(), f"{moment:%Y-%m-%d %H:%M:%S.%f}"]
    return moment.timestamp(), moment if form == "parquet" else rng.choice(spellings)


def joined(rng, form):
    day = EPOCH + timedelta(days=rng.randrange(10_000, 20_000))
    return day.timestamp(), day.date() if form == "parquet" else f"{day:%Y-%m-%d}"


GENERATORS = [amount, member, plan, region, last_seen, joined]
MISSING = {"csv": ["", "NULL", "N/A", "NaN", "\\N"], "jsonl": [None, math.nan], "parquet": [None]}


def draw_state(rng, form):
    """What each feature means, by its flat name, and the raw state."""
    meaning, raw = {}, {}
    for generate in GENERATORS:
        drawn = generate(rng, form) if rng.random() < 0.8 else (None, rng.choice(MISSING[form]))
        meaning[generate.__name__], raw[generate.__name__] = drawn
    if form != "csv":
        age, x, y = rng.randrange(99), rng.random(), rng.random()
        meaning |= {"user.age": age, "user.embedding.0": x, "user.embedding.1": y}
        raw["user"] = {"age": age, "embedding": [x, y]}
    return meaning, raw


def write_logs(path, states):
    def decision(number):
        return {"decision_id": f"d{number}", "action": "ab"[number % 2], "reward": number % 3}

    logs = [decision(n) | {"state_features": state} for n, state in enumerate(states)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(logs), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in logs))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow([*decision(0), *(f"state_features.{name}" for name in states[0])])
            writer.writerows([*decision(n).values(), *s.values()] for n, s in enumerate(states))


def encoded_transitions(folder, decision_ids, features):
    table = pq.read_table(folder)
    position = {key: row for row, key in enumerate(table["decision_id"].to_pylist())}
    order = [position[key] for key in decision_ids]
    return encode_features(table["state_features"].take(order), features)


def as_json(value):
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def check_round_trip(folder, form, states, meanings, settings=None):
    write_logs(folder / f"logs.{form}", states)
    settings = {"one_step": True} | (settings or {})
    first = rl.build_timeline(folder / f"logs.{form}", folder / "first", settings=settings)
    # A time stays one number here. Its age, hour and weekday are tested in tests/features.
    as_numbers = {name: {"kind": "continuous"} for name in first.table.times}
    fitted = rl.normalize(folder / "first", settings={"normalization.overrides": as_numbers})
    features = fitted.inputs.state_features
    assert {feature.name for feature in features} == meanings[0].keys()

    def expected_input(feature, meaning):
        return feature.categories.index(meaning) if isinstance(meaning, str) else meaning

    expected = np.array([[expected_input(f, row[f.name]) for f in features] for row in meanings])
    expected = expected.astype(np.float64)
    trained = encoded_transitions(folder / "first", [f"d{n}" for n in range(len(states))], features)
    np.testing.assert_array_equal(trained, expected)
    encoder = FeatureMapEncoder("state_features", features)
    np.testing.assert_array_equal([encoder.encode(state, [])[0] for state in states], expected)

    # Each action's Q-value is one input: clipped, in float32, and 0 if it is missing.
    names = [feature.name for feature in features]
    bundle = discrete_bundle(
        folder / "bundle", state=features, actions=names, weights=np.eye(len(names))
    )
    with started(bundle, "--log-dir", folder / "served") as service:
        body = json.dumps({"requests": [{"state_features": s} for s in states]}, default=as_json)
        response = service.http.post("/v1/act/batch", content=body)
        assert response.status_code == 200, response.text
        assert service.metric("unseen_categories_total") == 0
    decisions = response.json()["decisions"]
    q_values = np.nan_to_num(expected).clip(-1e6, 1e6).astype(np.float32)
    np.testing.assert_array_equal([decision["q_values"] for decision in decisions], q_values)
    np.testing.assert_allclose(
        rl.Policy(bundle).probabilities(pd.DataFrame(states)),
        [decision["probabilities"] for decision in decisions],
    )

    second = rl.build_timeline(folder / "served", folder / "second")
    ids = [decision["decision_id"] for decision in decisions]
    np.testing.assert_array_equal(encoded_transitions(folder / "second", ids, features), expected)
    assert second.table.state_features == first.table.state_features


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "form"), [(0, "csv"), (1, "jsonl"), (2, "parquet")])
def test_values_train_serve_and_retrain_alike(tmp_path, seed, form):
    rng = random.Random(seed)
    meanings, states = zip(*(draw_state(rng, form) for _ in range(ROWS)), strict=True)
    check_round_trip(tmp_path, form, states, meanings)


@pytest.mark.slow
def test_a_bundle_reads_text_by_the_settings_of_its_logs(tmp_path):
    cases = [
        ({"plan": "pro", "price": "1,234", "day": "01/02/1970"}, ["pro", 1.234, 31 * 86400]),
        ({"plan": "?", "price": "2.000", "day": "02/01/1970"}, [None, 2000, 86400]),
        ({"plan": "NULL", "price": "0,5", "day": ""}, ["NULL", 0.5, None]),
    ]
    states = [state for state, _ in cases] * 4
    meanings = [dict(zip(state, meaning, strict=True)) for state, meaning in cases] * 4
    logs = {"missing": ["?"], "decimal": "comma", "date_order": "day_first"}
    check_round_trip(tmp_path, "csv", states, meanings, {"logs": logs})


@pytest.mark.slow
def test_a_bundle_remembers_the_decimal_comma_that_its_logs_showed(tmp_path):
    prices = {"1.234,5": 1234.5, "2.000": 2000, "0,25": 0.25}
    states = [{"price": text} for text in prices] * 4
    check_round_trip(tmp_path, "csv", states, [{"price": prices[s["price"]]} for s in states])


@pytest.mark.slow
def test_a_vector_is_served_as_it_trains(tmp_path):
    states = np.random.default_rng(0).normal(size=(12, 3)).tolist()
    check_round_trip(tmp_path, "jsonl", states, [dict(zip("012", s, strict=True)) for s in states])


def test_a_model_without_features_serves_and_its_log_loads(tmp_path):
    bundle = discrete_bundle(tmp_path / "bundle", state=[], bias=[0, 0, 1])
    with started(bundle, "--log-dir", tmp_path / "served") as service:
        for body in {}, {"state_features": {}}, {"state_features": None}:
            decision = service.http.post("/v1/act", json=body).json()
            assert decision["probabilities"] == pytest.approx([0.1, 0.1, 0.8])
            service.feedback(decision, reward=1)
    manifest = rl.build_timeline(tmp_path / "served", tmp_path / "transitions")
    assert (manifest.counts.transitions, manifest.table.state_features) == (3, {})


def test_a_candidate_without_features_is_served_and_its_log_loads(tmp_path):
    with started(parametric_bundle(tmp_path / "b", epsilon=0), "--log-dir", tmp_path) as service:
        for nothing in {}, {"price": None}:
            decision = service.act(possible_actions=[{"price": 2}, nothing])
            assert (decision["action"], decision["q_values"]) == (nothing, [1, 3])
    assert len(rows(tmp_path)) == 2
    rl.build_timeline(list(tmp_path.glob("decisions-*")), tmp_path / "transitions")
    assert pq.read_table(tmp_path / "transitions")["action_index"].to_pylist() == [1, 1]
