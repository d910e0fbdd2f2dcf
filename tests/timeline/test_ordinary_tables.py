"""Tables as other tools write them load without a pass through pandas."""

import uuid
from datetime import time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import reagent_lite as rl
from tests.timeline.logs import as_table, column, read, row, write

FORMATS = ["logs.csv", "logs.jsonl", "logs.parquet"]
ONE_STEP = {"one_step": True}


def without(rows, *names):
    return [{key: value for key, value in each.items() if key not in names} for each in rows]


@pytest.mark.parametrize("name", FORMATS)
def test_lists_of_zeros_and_ones_beside_a_numbered_action_are_masks(build, name):
    masks = {0: [1, 0, 0], 2: [1, 0, 1], 1: [1, 1, 1]}
    rows = [row("e", n, action, possible_actions=masks[action]) for n, action in enumerate(masks)]
    found, manifest = build(rows, name=name)
    assert column(found, "possible_actions") == [["0"], ["0", "2"], ["0", "1", "2"]]
    assert found[0]["possible_next_actions"] == ["0", "2"]
    assert manifest.table.actions == ["0", "1", "2"]


@pytest.mark.parametrize("mask", [[1, 1], [True, True], [1.0, 1.0]], ids=str)
def test_masks_of_two_actions(build, mask):
    first = [mask[0], type(mask[0])(0)]
    rows = [row("e", 0, 0, possible_actions=first), row("e", 1, 1, possible_actions=mask)]
    assert column(build(rows)[0], "possible_actions") == [["0"], ["0", "1"]]


def test_the_actions_zero_and_one_are_no_mask(build):
    rows = [row("e", n, n, possible_actions=[0, 1]) for n in range(2)]
    assert column(build(rows)[0], "possible_actions") == [["0", "1"]] * 2


def test_a_distribution_over_all_actions_follows_the_mask(build):
    rows = [row("e", 0, 2, possible_actions=[1, 0, 1], action_probabilities=[0.25, 0, 0.75])]
    (found,), _ = build(rows)
    assert (found["action_probabilities"], found["action_probability"]) == ([0.25, 0.75], 0.75)


def test_an_action_that_its_mask_forbids_is_refused(refusal):
    rows = [row("e", n, action, possible_actions=[1, 0, 1]) for n, action in enumerate([0, 1])]
    assert "line 2" in refusal(rows)


def test_reagents_table_with_masks(build, shared_data):
    found, manifest = build(shared_data / "horizon" / "cartpole_masks.json.bz2")
    assert (len(found), manifest.counts.episodes, manifest.table.actions) == (3470, 29, ["0", "1"])


RLLIB = {
    "mdp_id": "eps_id",
    "sequence_number": "t",
    "state_features": "obs",
    "next_state_features": "new_obs",
    "action": "actions",
    "action_probability": "action_prob",
    "reward": "rewards",
    "terminal": "dones",
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("action", "read_as"), [(1, "1"), ([0.5, -1], {"0": 0.5, "1": -1})])
def test_rllibs_vectors(build, name, action, read_as):
    rows = [
        {"eps_id": 896748521681811801, "t": t, "obs": [t + n / 4 for n in range(12)]}
        | {"new_obs": [t + 1 + n / 4 for n in range(12)], "actions": action}
        | {"action_prob": 0.5, "rewards": 1.0, "dones": False}
        for t in range(2)
    ]
    found, manifest = build(rows, {"columns": RLLIB}, name=name)
    assert (found[0]["mdp_id"], found[0]["action"]) == ("896748521681811801", read_as)
    assert found[0]["state_features"] == {str(n): n / 4 for n in range(12)}
    assert found[1]["next_state_features"] == {str(n): 2 + n / 4 for n in range(12)}
    assert found[1]["truncated"] and not manifest.warnings


def test_numpy_arrays_in_a_data_frame(build):
    vectors = list(np.float32([[0.5, 1], [np.nan, 2]]))
    frame = pd.DataFrame({"state": vectors, "action": list(np.float32([[1], [2]])), "reward": 0})
    found, _ = build(frame, ONE_STEP)
    assert column(found, "state_features") == [{"0": 0.5, "1": 1}, {"0": None, "1": 2}]
    assert column(found, "action") == [{"0": 1}, {"0": 2}]


@pytest.mark.parametrize("name", FORMATS)
def test_nested_features_get_dotted_names(build, name):
    state = {"user": {"age": 30, "home": {"city": "Oslo"}}, "taste": [0.5, 2.0], "hour": 9}
    (found,), _ = build([row("e", 0, state_features=state)], name=name)
    assert found["state_features"] == {
        "hour": 9,
        "taste.0": 0.5,
        "taste.1": 2,
        "user.age": 30,
        "user.home.city": "Oslo",
    }


@pytest.mark.parametrize("name", FORMATS)
def test_columns_may_name_nested_fields(build, name):
    event = {
        "context": {"session": "s", "step": 4, "user": {"age": 30, "city": "Oslo"}, "debug": 1},
        "decision": {"arm": "b", "p": 0.25},
        "outcome": {"value": 2.5},
    }
    names = {"mdp_id": "context.session", "sequence_number": "context.step"}
    names |= {"action": "decision.arm", "action_probability": "decision.p"}
    names |= {"reward": "outcome.value"}
    for state, expected in [
        ("context.user", {"age": 30, "city": "Oslo"}),
        (["context.user.age"], {"context.user.age": 30}),
        (["context.user.*"], {"context.user.age": 30, "context.user.city": "Oslo"}),
    ]:
        (found,), _ = build([event], {"columns": names | {"state_features": state}}, name=name)
        assert [found[role] for role in names] == ["s", 4, "b", 0.25, 2.5]
        assert found["state_features"] == expected


FROM_FLAGS = {"episodes.from_flags": True}


def flagged(**flags):
    steps = enumerate(zip(*flags.values(), strict=True))
    return [
        {"state": {"x": n}, "action": "a", "reward": n} | dict(zip(flags, values, strict=True))
        for n, values in steps
    ]


def episodes_of(found):
    """Each episode's rewards, and whether it is terminal."""
    frame = pd.DataFrame(found).groupby("mdp_id")
    return sorted((part["reward"].tolist(), part["terminal"].any()) for _, part in frame)


@pytest.mark.parametrize("name", FORMATS)
def test_episodes_are_cut_at_their_flags(build, name):
    rows = flagged(done=[0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0], truncated=[0, 0, 0, 0, 1, 0, 0])
    found, _ = build(rows, FROM_FLAGS | {"columns.terminal": "done"}, name=name)
    assert episodes_of(found) == [([0, 1], True), ([2], True), ([3, 4], False), ([5, 6], False)]
    following = {each["reward"]: each["next_state_features"] for each in found}
    assert (following[0], following[1], following[4]) == ({"x": 1}, None, None)


def test_flagged_episodes_keep_the_order_of_a_long_file(build):
    rows = flagged(terminal=[n % 1000 == 999 for n in range(3000)])
    assert episodes_of(build(rows, FROM_FLAGS, name="logs.csv")[0]) == [
        (list(range(start, start + 1000)), True) for start in (0, 1000, 2000)
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_a_stated_propensity_is_every_rows(build, name):
    rows = [row("e", 0), row("e", 1, "b")]
    found, _ = build(rows, {"logs.action_probability": 0.5}, name=name)
    assert column(found, "action_probability") == [0.5, 0.5]


def test_a_stated_propensity_does_not_overrule_the_logs_in_silence(build, refusal):
    stated = {"logs.action_probability": 0.5}
    assert "logs.action_probability" in refusal([row("e", 0, action_probability=0.1)], stated)
    assert "logs.action_probability" in refusal([row("e", 0)], {"logs.action_probability": 50})


@pytest.mark.parametrize("name", FORMATS)
def test_weights_count_only_when_their_column_is_named(build, name):
    rows = [row("e", 0, weight=10), row("f", 0, weight=1)]
    found, manifest = build(rows, {"columns.weight": "weight"}, name=name)
    assert column(found, "sample_weight") == [10, 1] and manifest.table.weighted
    assert not build(rows, name=name)[1].table.weighted


@pytest.mark.parametrize("weight", [-1, 0, None, float("inf"), "heavy", 3])
def test_a_weight_is_positive_and_the_same_throughout_its_episode(refusal, weight):
    rows = [row("e", 0, w=2), row("e", 1, w=weight)]
    message = refusal(rows, {"columns.weight": "w"})
    assert "weight" in message and "episode 'e'" in message


def test_the_fingerprint_follows_the_weights(build):
    fingerprints = {
        build([row("e", 0, w=weight)], {"columns.weight": "w"})[1].fingerprint for weight in (1, 2)
    }
    assert len(fingerprints) == 2


@pytest.mark.parametrize("name", FORMATS)
def test_a_test_without_features(build, name):
    rows = [{"action": n % 2, "action_probability": 0.5, "reward": n} for n in range(3)]
    found, manifest = build(rows, ONE_STEP | {"columns.state_features": []}, name=name)
    assert column(found, "reward") == [0, 1, 2] and manifest.table.state_features == {}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("index", [{}, {"action_index": 0}])
def test_a_candidate_may_have_no_features(build, name, index):
    candidates = [{}, {"dish": "steak"}]
    rows = [row("e", 0, {}, **index), row("f", 0, {"dish": "steak"})]
    found, _ = build([each | {"possible_actions": candidates} for each in rows], name=name)
    assert column(found, "action_index") == [0, 1] and found[0]["action"] == {"dish": None}


@pytest.mark.parametrize("name", FORMATS)
def test_two_columns_make_one_discrete_action(build, name):
    parts = [("mail", 9), ("mail", 18), ("push", 9), ("mail", 9)]
    rows = without([row("e", n, channel=a, hour=b) for n, (a, b) in enumerate(parts)], "action")
    found, manifest = build(rows, {"columns.action": ["channel", "hour"]}, name=name)
    assert manifest.table.action_kind == "discrete"
    assert column(found, "action") == ["mail|9", "mail|18", "push|9", "mail|9"]


def test_the_parts_of_an_action_do_not_run_together(build, refusal):
    names = {"columns.action": ["p", "q"]}
    rows = without([row("e", 0, p="a|b", q="c"), row("e", 1, p="a", q="b|c")], "action")
    assert len(build(rows, names)[1].table.actions) == 2
    assert "line 1" in refusal([rows[0] | {"q": None}, rows[1]], names)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("slate", [["a", "b"], [{"price": 1}, {"price": 2}]], ids=str)
def test_a_slate_is_said_to_be_unsupported(refusal, name, slate):
    assert "slates are not supported" in refusal([row("e", 0, slate)], name=name).lower()


def test_a_ranking_of_item_numbers_is_a_slate_and_no_continuous_action(refusal):
    rows = [row("e", 0, [31, 7], possible_actions=[7, 12, 31])]
    assert "slates are not supported" in refusal(rows).lower()


ID = uuid.UUID(int=2**127 + 5)
TYPES = {
    "duration": (pa.array([timedelta(minutes=1.5)], pa.duration("ms")), 90),
    "time": (pa.array([time(1, 30)]), 5400),
    "decimal256": (pa.array([Decimal("1.125")], pa.decimal256(50, 3)), 1.125),
    "float16": (pa.array(np.float16([1.5])), 1.5),
    "binary_view": (pa.array([b"red"], pa.binary_view()), "red"),
    "string_view": (pa.array(["red"], pa.string_view()), "red"),
    "uuid": (pa.array([ID.bytes], pa.uuid()), str(ID)),
}


def with_columns(**columns):
    table = as_table(without([row("e", 0)], *columns))
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def test_parquets_rarer_types_as_features(build, tmp_path):
    arrays = {name: array for name, (array, _) in TYPES.items()}
    struct = pa.StructArray.from_arrays(list(arrays.values()), list(arrays))
    for table, settings in [
        (with_columns(state_features=struct), {}),
        (with_columns(**arrays), {"columns.state_features": list(arrays)}),
    ]:
        (found,), _ = build(write(tmp_path / "logs.parquet", table), settings)
        assert found["state_features"] == {name: value for name, (_, value) in TYPES.items()}


def test_parquets_rarer_types_in_other_roles(build, tmp_path):
    table = with_columns(
        mdp_id=TYPES["uuid"][0],
        state_features=pa.array(['{"x": 1.5}'], pa.json_()),
        action=TYPES["binary_view"][0],
        possible_actions=pa.array(['["red", "blue"]'], pa.json_()),
        reward=TYPES["decimal256"][0],
        **{"metrics.watched": TYPES["duration"][0]},
    )
    (found,), _ = build(write(tmp_path / "logs.parquet", table))
    assert (found["mdp_id"], found["action"], found["reward"]) == (str(ID), "red", 1.125)
    assert (found["state_features"], found["metrics"]) == ({"x": 1.5}, {"watched": 90})


def test_a_column_with_no_role_never_stops_the_job(build, tmp_path):
    others = {name: array for name, (array, _) in TYPES.items()} | {
        "json": pa.array(["{not json"], pa.json_()),
        "bytes": pa.array([b"\xff\x00"]),
        "nothing": pa.nulls(1),
        "far": pa.array([2**62], pa.timestamp("us")),
        "inside": pa.array([[{"took": timedelta(1), "A": 1, "a": 2}]]),
        "Note": pa.array(["x"]),
        "note": pa.array(["y"]),
        "_position": pa.array(["mine"]),
    }
    rl.build_timeline(write(tmp_path / "a.parquet", with_columns(**others)), tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out", columns=["reward"])["reward"].tolist() == [1]
    for number, value in enumerate([1, "text", {"a": 1}, [1.5]]):  # its type differs by file
        write(tmp_path / "mixed" / f"{number}.parquet", [row("e", number, other=value)])
    assert len(build(tmp_path / "mixed")[0]) == 4
    text = "mdp_id,sequence_number,state.x,action,reward,note,note,\ne,0,1,a,1,x,y,z\n"
    assert len(build(text, {"columns.state_features": ["state.x"]}, name="logs.csv")[0]) == 1
    frame = pd.DataFrame([row("e", 0, other=object()), row("e", 1, other={1, 2})])
    assert len(build(frame)[0]) == 2


@pytest.mark.parametrize("name", FORMATS)
def test_too_many_features_are_refused_by_the_limit(refusal, name):
    wide = {f"state_features.f{n}": 1 for n in range(20_001)}
    assert "limit of 20,000" in refusal([wide | {"action": "a", "reward": 1}], ONE_STEP, name=name)


def test_flat_columns_of_a_target_policy_reach_the_transitions(tmp_path):
    rows = [row("e", 0, **{"new.a": 0.2, "new.b": 0.8, "choice": "b"})]
    rl.build_timeline(write(tmp_path / "logs.csv", rows), tmp_path / "out")
    (found,) = read(tmp_path / "out")
    assert (float(found["new.a"]), float(found["new.b"]), found["choice"]) == (0.2, 0.8, "b")
