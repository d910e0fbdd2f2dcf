from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reagent_lite.data.convert import stable_hashes, to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import encode_features
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.errors import InputError
from reagent_lite.timeline import Transitions
from tests.training.problems import BEHAVIOR, MDP, prepare


def customers(count):
    """Two episodes a customer, the first on the day of their number."""
    rows = [
        {
            "mdp_id": f"{unit}-{visit}",
            "unit_id": f"u{unit}",
            "sequence_number": 0,
            "timestamp": datetime(2024, 1, 1) + timedelta(days=unit + 500 * visit),
            "state_features": {"x": unit},
            "action": "a",
            "reward": 1.0,
        }
        for unit in range(count)
        for visit in range(2)
    ]
    return pa.Table.from_pylist(rows)


def units_by_part(data):
    return {
        name: {int(unit[1:]) for unit in data.dataset.read(mask)["unit_id"].to_pylist()}
        for name, mask in vars(data.parts).items()
    }


def test_the_hash_is_blake2b_so_that_no_release_moves_a_unit():
    assert stable_hashes(pa.array(["abc"])).tobytes().hex() == "d8bb14d833d59559"


def test_a_unit_stays_whole_and_keeps_its_part_as_the_logs_grow(tmp_path):
    small, large = (units_by_part(prepare(customers(n), tmp_path / str(n))) for n in (300, 3000))
    assert all(small[part] < large[part] for part in small)
    assert sum(map(len, large.values())) == 3000
    assert [len(each) / 3000 for each in large.values()] == pytest.approx([0.7, 0.1, 0.2], abs=0.03)


def test_by_time_the_latest_units_are_the_test(tmp_path):
    parts = units_by_part(prepare(customers(100), tmp_path, {"split.by": "time"}))
    assert list(parts.values()) == [set(range(70)), set(range(70, 80)), set(range(80, 100))]
    with pytest.raises(InputError, match=r"columns\.timestamp"):
        prepare(customers(9).drop_columns("timestamp"), tmp_path, {"split.by": "time"})


@pytest.mark.parametrize("count", [3, 4, 5, 6])
def test_a_handful_of_units_still_fills_each_part(count, tmp_path):
    assert all(units_by_part(prepare(customers(count), tmp_path)).values())


def test_any_subset_is_read_whole_though_episodes_span_row_groups(tmp_path):
    transitions = Transitions(
        tmp_path, prepare(MDP.logs(BEHAVIOR, rows=500), tmp_path).dataset.manifest
    )
    whole = pa.concat_tables(map(pq.read_table, transitions.files))
    for file in transitions.files:
        pq.write_table(pq.read_table(file), file, row_group_size=3)
    dataset = Dataset(transitions)
    chosen = dataset.sample(np.ones(len(dataset), dtype=bool), 200)
    assert 100 < dataset.rows(chosen) < 300
    assert dataset.read(chosen, whole.column_names) == whole.filter(chosen.repeat(dataset.length))


def test_features_are_encoded_without_loss():
    features = [
        Feature(name="id", low=0, high=9),
        Feature(name="os", categories=["a", "7"]),
        Feature(name="gone"),
    ]
    structs = pa.array([{"id": 2**53 - 1, "os": "7"}, {"id": None, "os": "new"}, {"id": 0}, None])
    wanted = [[2**53 - 1, 1, np.nan], [np.nan, 2, np.nan], [0, np.nan, np.nan], [np.nan] * 3]
    np.testing.assert_array_equal(encode_features(structs, features), wanted)
    assert np.isnan(encode_features(pa.array([{"gone": "back"}]), features)).all()
    with pytest.raises(InputError, match="'id' is text"):
        encode_features(pa.array([{"id": "x"}]), features)


def test_a_final_state_is_used_only_where_its_possible_actions_are_known(tmp_path):
    def episode(name, masks, **last):
        rows = [
            {"mdp_id": name, "sequence_number": n, "state_features": {"x": n}, "action": "b"}
            | {"possible_actions": mask, "reward": 1, "terminal": False}
            | {"next_state_features": None, "possible_next_actions": None}
            for n, mask in enumerate(masks)
        ]
        rows[-1] |= {"next_state_features": {"x": 10 + len(name)}} | last
        return rows

    rows = episode("i", [["b", "a"], ["b", "a"]]) + episode("ii", [["a", "b"], ["b"]])
    rows += episode("iii", [["a", "b"], ["b"]], possible_next_actions=["c"])
    dataset = prepare(pa.Table.from_pylist(rows), tmp_path).dataset
    schema = Schema(state_features=[Feature(name="x")], action_kind="discrete", actions=[*"abc"])
    episodes = to_episodes(dataset.read(np.ones(3, dtype=bool)), schema)
    masks = np.split(episodes.choices.candidates, episodes.choices.offsets[1:-1])
    finals = {episodes.states[s, 0]: masks[s].tolist() for s in range(6, len(episodes.states))}
    assert finals == {11: [1, 0], 13: [2]}
    assert episodes.complete.sum() == 5
    assert (episodes.choices.candidates[episodes.chosen] == 1).all()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def zeroed(file):
    content = file.read_bytes()
    file.write_bytes(content[:4] + bytes(400) + content[404:])


def half_of_the_rows(file):
    table = pq.read_table(file)
    pq.write_table(table.slice(len(table) // 2), file)


def another_table(file):
    pq.write_table(pa.table({"x": [1]}), file)


@pytest.mark.parametrize("damage", [cut_short, zeroed, half_of_the_rows, another_table])
def test_damaged_transitions_get_one_line_that_names_them(damage, tmp_path):
    transitions = Transitions(tmp_path, prepare(customers(100), tmp_path).dataset.manifest)
    damage(transitions.files[0])
    with pytest.raises(InputError, match=r"is damaged.*timeline") as refused:
        Dataset(transitions).read(np.ones(200, dtype=bool))
    assert str(tmp_path) in str(refused.value)
    assert "\n" not in str(refused.value)
