import json

import numpy as np
import pyarrow as pa
import pytest

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization
from reagent_lite.pipeline.normalize import normalize
from reagent_lite.settings import Settings
from reagent_lite.timeline import open_transitions


def logs(rows=600, **columns):
    plain = {
        "mdp_id": [str(row) for row in range(rows)],
        "sequence_number": [0] * rows,
        "state_features": [{"x": row / 7} for row in range(rows)],
        "action": ["a", "b"] * (rows // 2),
        "reward": [1.0] * rows,
    }
    return pa.table(plain | columns)


@pytest.mark.slow
def test_the_command_shows_a_table_and_writes_the_file(cli, tmp_path):
    states = [{"[bold]x": row / 7, "k": 1, "c": "ab"[row % 2]} for row in range(600)]
    file, output = tmp_path / "logs.jsonl", tmp_path / "features.json"
    file.write_text("\n".join(map(json.dumps, logs(state_features=states).to_pylist())))
    done = cli("normalize", file, "--output", output)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[:5] == ["feature", "kind", "missing", "range", "why"]
    assert "[bold]x" in done.stdout
    stored = Normalization.model_validate_json(output.read_text())
    kinds = {each.name: each.kind for each in stored.state}
    assert kinds == {"[bold]x": "continuous", "k": "constant", "c": "category"}


def test_only_training_episodes_count():
    with open_transitions(logs()) as transitions:
        dataset = Dataset(transitions)
        held_out = dataset.read(~split_episodes(dataset, Settings().split).train)["mdp_id"]
    held_out = set(held_out.to_pylist())
    states = [{"x": 1e6 if str(row) in held_out else row / 7} for row in range(600)]
    normalization = normalize(logs(state_features=states))
    assert normalization.inputs.state_features[0].high < 100


def test_a_continuous_action_keeps_its_whole_range_however_small_the_sample(tmp_path):
    doses = np.random.default_rng(0).lognormal(size=600)
    table = logs(action=[{"dose": dose} for dose in doses])
    whole = normalize(table, tmp_path / "n.json")
    sampled = normalize(
        table, tmp_path / "n.json", settings={"normalization": {"sample_rows": 100}}
    )
    (feature,), (transform,) = sampled.inputs.action_features, sampled.action
    assert feature == whole.inputs.action_features[0]
    assert transform.center - transform.scale == pytest.approx(feature.low)
    assert transform.center + transform.scale == pytest.approx(feature.high)


def test_candidates_that_were_never_chosen_count_too(tmp_path):
    candidates = [{"x": 1.0, "color": "red"}, {"x": 9.0, "color": "blue"}]
    table = logs(action=[candidates[0]] * 600, possible_actions=[candidates] * 600)
    settings = {"normalization": {"action_overrides": {"x": {"kind": "enum"}}}}
    rows = {row.feature: row for row in normalize(table, tmp_path / "n", settings=settings).rows()}
    assert (rows["action.x"].kind, rows["action.x"].range) == ("enum", "1 to 9")
    assert rows["action.color"].range == "2 categories"
    assert rows["x"].kind == "continuous"


def test_the_file_holds_what_is_returned_without_one(tmp_path):
    normalize(logs(), tmp_path / "n.json")
    assert Normalization.model_validate_json((tmp_path / "n.json").read_text()) == normalize(logs())


def test_a_failure_leaves_no_file(tmp_path):
    with pytest.raises(InputError):
        normalize(logs(), tmp_path / "n.json", settings={"normalization": {"overrides": {"y": {}}}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cartpole_discrete", "cartpole_parametric", "pendulum"])
def test_control_problems_stay_linear(shared_data, tmp_path, name):
    normalization = normalize(shared_data / "horizon" / f"{name}.json.gz", tmp_path / "n.json")
    assert {each.kind for each in normalization.state} == {"continuous"}


def test_open_bandit_has_categories_and_spiky_affinities(shared_data, tmp_path):
    columns = {"action": "item_id", "reward": "click", "state_features": ["user*"]}
    file = shared_data / "open-bandit" / "men_bts.csv.gz"
    normalization = normalize(file, tmp_path / "n", settings={"one_step": True, "columns": columns})
    kinds = {each.name: each.kind for each in normalization.state}
    assert {kinds.pop(f"user_feature_{number}") for number in range(4)} == {"category"}
    assert set(kinds.values()) <= {"binary", "enum", "constant"}
