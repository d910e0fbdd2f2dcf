"""Serving a policy that sees earlier steps, and learning from what the service logged."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import reagent_lite as rl
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.cpe.policies import BundleSource
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.serving.schemas import MAX_HISTORY, example_request
from reagent_lite.timeline import open_transitions
from tests.serving.services import started

pytestmark = pytest.mark.slow
SIDES = [{"side": -1.0}, {"side": 1.0}]
ACTIONS = {"discrete": "1", "parametric": SIDES[1], "continuous": {"0": 0.5}}
only_discrete = pytest.mark.parametrize("recall", ["discrete"], indirect=True)


def request(kind, cues, **fields):
    """A request whose earlier steps showed these cues."""
    steps = [{"state_features": [cue], "action": ACTIONS[kind], "reward": None} for cue in cues]
    candidates = {"possible_actions": SIDES} if kind == "parametric" else {}
    return {"state_features": [1.0], "history": steps} | candidates | fields


def side(decision):
    """From -1 to 1: the action that the policy prefers."""
    if "probabilities" in decision:
        return decision["probabilities"][1] - decision["probabilities"][0]
    return decision["action"]["0"]


def test_a_policy_acts_on_the_latest_steps_and_requires_them(recall):
    policy = rl.Policy(recall[1], seed=0)
    kind = policy.manifest.inputs.action_kind
    assert side(policy.act(**request(kind, [1, -1]))) < -0.7
    assert side(policy.act(**request(kind, [-1] * 50 + [1]))) > 0.7
    assert len(policy.act_batch([request(kind, []), example_request(policy.manifest.inputs)])) == 2
    with pytest.raises(rl.InputError, match=r"history: is required.*\[\] on its first step"):
        policy.act(**request(kind, [], history=None))


@only_discrete
def test_a_frame_holds_each_rows_history(recall):
    policy = rl.Policy(recall[1])
    requests = [request("discrete", cues) for cues in ([], [1], [1, 1, -1])]
    expected = [decision["probabilities"] for decision in policy.act_batch(requests)]
    frame = pd.DataFrame(requests)
    assert policy.probabilities(frame).to_numpy().tolist() == expected
    with pytest.raises(rl.InputError, match="needs a column `history`"):
        policy.probabilities(frame.drop(columns="history"))


STEP = {"state_features": [1.0], "action": "1"}


@only_discrete
@pytest.mark.parametrize(
    ("history", "message"),
    [
        (STEP, "history: must be a list"),
        ([STEP] * (MAX_HISTORY + 1), "Send only the last 2"),
        ([STEP, 3], r"history\[1\]: must be a map"),
        ([{"action": "1"}], r"history\[0\].state_features: is required"),
        ([STEP | {"action": None}], r"history\[0\].action: is required"),
        ([STEP | {"action": ["1"]}], r"history\[0\].action: must be"),
        ([STEP | {"state_features": {"0": "high"}}], r"history\[0\].state_features.0: must be"),
        ([STEP | {"reward": "1"}], r"history\[0\].reward: must be a number"),
        ([STEP | {"rewards": 1}], r"history\[0\].rewards: is not a field"),
    ],
)
def test_a_bad_history_is_refused_by_its_field(recall, history, message):
    with pytest.raises(rl.InputError, match=message):
        rl.Policy(recall[1]).act([1.0], history=history)


def replayed(log, bundle):
    """The log's episodes, and what evaluation finds that the bundle would do in them."""
    with open_transitions(log) as transitions:
        dataset = Dataset(transitions)
        table = dataset.read(np.ones(len(dataset), dtype=bool))
    episodes = to_episodes(table, bundle.manifest.inputs)
    return episodes, BundleSource(bundle).distribution(table, episodes)


def test_the_log_gives_back_the_inputs_that_were_served(recall, tmp_path):
    bundle = Bundle(recall[1])
    kind = bundle.manifest.inputs.action_kind
    # None of these steps is in the log, and one has an action that the model does not know.
    histories = [request(kind, cues)["history"] for cues in ([], [-1], [1, -1, 1])]
    histories[2][1] |= {"reward": 0.25, "state_features": {"0": -1, "new": "text"}}
    if kind == "discrete":
        histories[2][2]["action"] = "retired"
    with started(recall[1], "--log-dir", tmp_path) as service:
        answers = [
            service.act(**request(kind, [], history=history, mdp_id="a", sequence_number=number))
            for number, history in enumerate(histories)
        ]
        service.feedback(answers[1], reward=1)
        refused = service.http.post("/v1/act", json=request(kind, [], history=None))
        assert (refused.status_code, refused.json()["field"]) == (422, "history")
        if kind == "discrete":
            assert service.metric("unseen_categories_total", field="history") == 1
    episodes, distribution = replayed(tmp_path, bundle)
    first_cues = episodes.windows.steps[episodes.windows.index[:, 0], 0]
    np.testing.assert_array_equal(first_cues, [np.nan, np.nan, -1])
    np.testing.assert_array_equal(episodes.windows.reward[2], [0.25, np.nan])
    if kind == "continuous":
        densities = np.exp(distribution.log_density(episodes.action_values))
        assert densities == pytest.approx([each["action_probability"] for each in answers], 1e-3)
    else:
        assert distribution.reshape(3, 2).tolist() == [each["probabilities"] for each in answers]


@only_discrete
def test_all_arms_require_and_log_the_history_that_one_of_them_sees(recall, tmp_path):
    arms = {"control": {"caller": True}, "candidate": {"bundle": str(recall[1]), "share": 0.5}}
    deployment = tmp_path / "deployment.yaml"
    deployment.write_text(yaml.safe_dump({"experiment": "recall", "arms": arms}))
    with started(deployment, "--log-dir", tmp_path / "log") as service:
        for unit in range(12):
            body = request("discrete", [1, 1, -1], unit_id=unit, default_action="1")
            service.act(**body)
            assert service.http.post("/v1/act", json=body | {"history": None}).status_code == 422
        operation = service.http.get("/openapi.json").json()["paths"]["/v1/act"]["post"]
        service.act(**operation["requestBody"]["content"]["application/json"]["example"])
    [file] = (tmp_path / "log").glob("decisions-*")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert {row["arm"] for row in rows} == {"control", "candidate"}
    assert {(len(row["history"]), row["history_steps"]) for row in rows} == {(2, 2)}
