"""An item table: logs and requests hold ids, and every stage sees the items' features."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import reagent_lite as rl
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.seen import find_seen
from reagent_lite.envs.catalog import Catalog
from reagent_lite.timeline import open_transitions
from tests.features.logs import QUICK, START
from tests.features.test_encoding import encoded
from tests.serving.services import started

COUNT = 60
ITEMS = pd.DataFrame(
    {
        "sku": range(100, 100 + COUNT),
        "size": np.linspace(-1, 1, COUNT).round(2),
        "added": START - pd.to_timedelta(np.arange(COUNT) * 7 % COUNT, "D"),
        "tags": [["a", "b"][: 1 + number % 2] for number in range(COUNT)],
    }
)


def logs(rows, seed=0):
    """The reward is high where the item's size has the sign of the state's `side`."""
    rng = np.random.default_rng(seed)
    lists = np.argsort(rng.random((rows, COUNT)), axis=1)[:, :4]
    side, taken = rng.choice([-1.0, 1.0], rows), lists[np.arange(rows), rng.integers(4, size=rows)]
    return pd.DataFrame(
        {
            "timestamp": START + pd.to_timedelta(rng.integers(86_400, size=rows), "s"),
            "state_features": [{"side": each} for each in side],
            "possible_actions": (lists + 100).tolist(),
            "action": taken + 100,
            "action_probability": 0.25,
            "reward": side * ITEMS["size"].to_numpy()[taken] + rng.normal(0, 0.3, rows),
        }
    )


def with_table(folder, items=ITEMS, name="items.csv"):
    items.to_csv(folder / name, index=False) if "csv" in name else items.to_parquet(folder / name)
    return {"one_step": True, "items.path": folder / name, "items.key": "sku"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    rl.train_offline(logs(2500), folder / "run", settings=with_table(folder) | QUICK)
    (folder / "items.csv").unlink()
    return folder / "run"


@pytest.mark.parametrize("name", ["items.csv", "items.parquet"])
def test_ids_are_read_as_logs_with_the_features_joined_out_are(name, tmp_path):
    frame, settings = logs(80), with_table(tmp_path, name=name)
    by_id = {row["sku"]: row | {"sku": str(row["sku"])} for row in ITEMS.to_dict("records")}
    joined = frame.assign(
        action=frame["action"].map(by_id),
        possible_actions=[[by_id[id] for id in ids] for ids in frame["possible_actions"]],
    )
    inputs, episodes = encoded(frame, settings)
    _, expected = encoded(joined, {"one_step": True}, inputs)
    np.testing.assert_array_equal(episodes.choices.candidates, expected.choices.candidates)
    assert episodes.action_index.tolist() == expected.action_index.tolist()
    assert {"days_since(added)", "tags[1]", "sku"} < {f.name for f in inputs.action_features}

    manifest = rl.build_timeline(frame, tmp_path / "out", settings=settings)
    stored = pq.read_schema(tmp_path / "out" / manifest.files[0])
    assert stored.field("possible_actions").type.value_type == pa.string()
    assert manifest.format_version == 2


def test_without_candidates_every_item_is_one(tmp_path):
    frame = logs(30).drop(columns="possible_actions")
    _, episodes = encoded(frame, with_table(tmp_path))
    assert np.diff(episodes.choices.offsets).tolist() == [COUNT] * 30
    assert (episodes.action_index + 100).tolist() == frame["action"].tolist()


def test_the_final_state_of_a_truncated_episode_has_its_own_candidates(tmp_path):
    frame = logs(40).assign(mdp_id=np.arange(40) // 2, sequence_number=range(40), terminal=False)
    frame = frame.assign(next_state_features=frame["state_features"])
    frame["possible_next_actions"] = [[100, 159]] * 40
    inputs, episodes = encoded(frame, with_table(tmp_path) | {"one_step": False})
    size = [feature.name for feature in inputs.action_features].index("size")
    assert episodes.choices.take(np.array([40])).candidates[:, size].tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("items", "more", "message"),
    [
        (ITEMS[1:], {}, r"1 of the 60 ids in the logs, such as '100', are not in"),
        (pd.concat([ITEMS, ITEMS[:1]]), {}, r"sku '100' is in both .*line 2 and .*line 62"),
        (ITEMS.assign(sku=[None, *ITEMS["sku"][1:]]), {}, r"line 2 has no sku"),
        (ITEMS, {"items.key": "id"}, r"no column 'id'; it has 'sku'.*Set items\.key"),
        (ITEMS.assign(size=["big", *ITEMS["size"][1:]]), {}, r"line 2: size is 'big'"),
        (ITEMS, {"logs.feature_types.sise": "text"}, r"names 'sise'.*'size'"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(items, more, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.build_timeline(logs(200), settings=with_table(tmp_path, items) | more)


def test_prices_that_are_read_as_categories_get_a_warning(tmp_path):
    items = ITEMS.assign(size=[f"${number}" for number in range(COUNT)])
    manifest = rl.build_timeline(logs(20), settings=with_table(tmp_path, items))
    assert any("'size' has values such as '$" in warning for warning in manifest.warnings)


@pytest.mark.slow
def test_a_bundle_answers_ids_as_it_answers_their_features(run):
    policy, state = rl.Policy(run), {"side": 1}
    by_id = policy.act(state, [100, "130", 159.0], timestamp=START)
    assert np.argmax(by_id["probabilities"]) == 2
    described = policy.act(state, ITEMS.loc[[0, 30, 59]], timestamp=START)
    assert described["q_values"] == by_id["q_values"]
    new = {"size": 0.9, "added": START, "tags": ["a"]}
    assert np.argmax(policy.act(state, [120, new], timestamp=START)["probabilities"]) == 1
    assert len(policy.act(state)["probabilities"]) == COUNT
    frame = pd.DataFrame({"side": [1], "timestamp": [START]})
    found = policy.probabilities(frame, [100, 130, 159]).loc[0].to_dict()
    assert found == dict(zip([100, 130, 159], by_id["probabilities"], strict=True))
    assert policy.probabilities(frame).columns.tolist() == [str(id) for id in ITEMS["sku"]]
    assert policy.act({}, [100, 130], default_action=130)["action"] == 130
    with pytest.raises(rl.InputError, match=r"possible_actions\[1\]: 7 is not in the bundle's"):
        policy.act(state, [100, 7])
    with pytest.raises(rl.InputError, match=r"possible_actions\[1\]: repeats the item '100'"):
        policy.act(state, [100, {"sku": 100, "size": 0}])


@pytest.mark.slow
def test_evaluation_takes_the_bundles_table(run):
    report = rl.evaluate(logs(1500, seed=1), policy=run, settings={"one_step": True})
    assert report.lift.low < 0.61 < report.lift.high  # the mean of the largest of 4 sizes


@pytest.mark.slow
def test_training_rows_are_recognized_with_another_table(run, tmp_path):
    settings = with_table(tmp_path, ITEMS.assign(size=ITEMS["size"] * 2))
    with open_transitions(logs(2500), settings) as transitions:
        bundle = rl.Policy(run).bundle
        seen, _ = find_seen(Dataset(transitions), bundle.read(SEEN_FILE), bundle.manifest.inputs)
    assert 0.75 < seen.mean() < 0.85  # all but the test split


@pytest.mark.slow
def test_the_log_of_both_arms_reads_with_no_settings_and_retrains(run, tmp_path):
    arms = {"control": {"caller": True}, "candidate": {"bundle": str(run), "share": 0.5}}
    (tmp_path / "live.yaml").write_text(yaml.safe_dump({"experiment": "a", "arms": arms}))
    requests = [
        {
            "state_features": row["state_features"],
            "possible_actions": [*row["possible_actions"], {"sku": "new", "size": number / 300}],
            "default_action": row["action"],
        }
        for number, row in enumerate(logs(300, seed=2).to_dict("records"))
    ]
    with started(tmp_path / "live.yaml", "--log-dir", tmp_path / "log") as service:
        answer = service.http.post("/v1/act/batch", json={"requests": requests})
        assert answer.status_code == 200, answer.text
        for number, decision in enumerate(answer.json()["decisions"][:40]):
            service.feedback(decision, reward=number % 2)
    [file] = (tmp_path / "log").glob("decisions-*")
    logged = json.loads(file.read_text().partition("\n")[0])
    assert logged["possible_actions"] == [*map(str, requests[0]["possible_actions"][:4]), "new"]
    inputs, episodes = encoded(tmp_path / "log", {})
    size = [feature.name for feature in inputs.action_features].index("size")
    assert sorted(episodes.choices.candidates[4::5, size]) == [n / 300 for n in range(300)]
    assert "action.size" in rl.monitor(tmp_path / "log", deployment=tmp_path / "live.yaml").drift
    settings = {"training.steps": 20}
    rl.train_offline(tmp_path / "log", tmp_path / "next", init=run, settings=settings)
    assert rl.Policy(tmp_path / "next").act({"side": 1}, [101])["action"] == 101


@pytest.mark.slow
def test_the_catalog_is_logged_by_ids_and_a_bundle_plays_it(tmp_path):
    env = "reagent_lite/Catalog-v0"
    Catalog().items.to_parquet(tmp_path / "items.parquet")
    frame = rl.collect(env, 400)
    assert {len(set(ids)) for ids in frame["possible_actions"]} == {50}
    settings = QUICK | {"items.path": tmp_path / "items.parquet", "training.steps": 20}
    rl.train_offline(frame, tmp_path / "run", settings=settings)
    played = rl.collect(env, 5, policy=tmp_path / "run")
    row, policy = played.iloc[0], rl.Policy(tmp_path / "run")
    served = policy.act(row["state_features"], row["possible_actions"])["probabilities"]
    assert served == pytest.approx(list(row["action_probabilities"]))
