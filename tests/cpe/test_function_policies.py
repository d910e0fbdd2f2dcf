"""A Python function as the policy: every answer gives the right number or a clear error."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from sklearn.tree import DecisionTreeClassifier

import reagent_lite as rl
from benchmarks.cpe_problems import states_in
from reagent_lite.envs.finite import random_mdp
from tests.cpe.cases import BEHAVIOR, BEST, BETTER, GAMMA, MDP, WORSE, bundle_at, near

SETTINGS = {"gamma": GAMMA}
LOGS = MDP.logs(BEHAVIOR, episodes=200, max_steps=1000)
CHOICE = BEST.argmax(axis=1)


def refused(message):
    return pytest.raises(rl.InputError, match=message)


@pytest.fixture(scope="module")
def transitions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transitions")
    rl.build_timeline(LOGS, folder)
    return folder


def state(frame):
    return frame["state"].to_numpy().astype(int)


def table(policy):
    return lambda frame: pd.DataFrame(policy[state(frame)])


def ips_by_hand(policy):
    rows = LOGS.select(["mdp_id", "sequence_number", "reward"]).to_pandas()
    rows["ratio"] = 3 * policy[states_in(LOGS), LOGS["action"].cast(pa.int64()).to_numpy()]
    weight = rows.groupby("mdp_id")["ratio"].cumprod()
    return (weight * GAMMA ** rows["sequence_number"] * rows["reward"]).sum() / 200


def mutating(frame):
    answer = CHOICE[state(frame)]
    frame["state"] = 0
    frame.index = frame.index[::-1]
    del frame["state"]
    return answer


def sorting(frame):
    frame = frame.sort_values("state")
    return pd.Series(CHOICE[state(frame)], index=frame.index)


DETERMINISTIC = {
    "integers": lambda frame: CHOICE[state(frame)],
    "list of text": lambda frame: [str(action) for action in CHOICE[state(frame)]],
    "floats": lambda frame: frame["state"].map(dict(enumerate(CHOICE))).astype(float),
    "categorical": lambda frame: pd.Categorical(CHOICE[state(frame)]),
    "mutates its frame": mutating,
    "sorted, with the index": sorting,
    "one-hot": lambda frame: pd.get_dummies(CHOICE[state(frame)]),
    "scikit-learn": DecisionTreeClassifier().fit(pd.DataFrame({"state": range(6)}), CHOICE).predict,
}
STOCHASTIC = {
    "columns in another order": lambda frame: (
        table(BETTER)(frame).rename(columns=str).iloc[:, ::-1]
    ),
    "rows in another order": lambda frame: table(BETTER)(frame).sample(frac=1, random_state=1),
    "a lookup's own index": lambda frame: pd.DataFrame(BETTER).loc[state(frame)],
    "an unknown action with no mass": lambda frame: table(BETTER)(frame).assign(other=0.0),
    "rounded": lambda frame: 0.99 * table(BETTER)(frame),
}


@pytest.mark.parametrize("form", [*DETERMINISTIC, *STOCHASTIC])
def test_every_form_of_answer_gives_the_same_number(transitions, form):
    function, policy = (DETERMINISTIC | STOCHASTIC)[form], BEST if form in DETERMINISTIC else BETTER
    report = rl.evaluate(transitions, policy=function, settings=SETTINGS)
    assert report.estimates["ips"].value == approx(ips_by_hand(policy))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: None, "returned a NoneType"),
        (lambda frame: "1", "returned a str"),
        (lambda frame: ["1"] * 7, "returned 7 answers for"),
        (lambda frame: BETTER[state(frame)], r"array of shape \(\d+, 3\).*classes_"),
        (lambda frame: [{"1": 1.0}] * len(frame), "a dict for each row"),
        (lambda frame: frame.assign(action="a")[["action"]], "other than numbers"),
        (lambda frame: np.where(state(frame) == 2, "send", "1"), "'send', which the logs never"),
        (lambda frame: np.full(len(frame), 0.37), "'0.37', which the logs never"),
        (lambda frame: frame["state"].map({0: "1"}), "mdp_id .* NaN or no action"),
        (lambda frame: table(BETTER)(frame).mask(frame["state"] == 1), "NaN or no action"),
        (table(100 * BETTER), "add up to 100"),
        (table(BETTER + np.array([1, -1, 0])), "least value of -"),
        (lambda frame: table(BETTER)(frame).set_axis([0, 1, "1"], axis=1), "two columns for"),
        (lambda frame: sorting(frame).to_numpy(), "rows came in another order"),
        (lambda frame: CHOICE[states_in(LOGS)], "rows came in another order"),
    ],
)
def test_a_bad_answer_is_named(transitions, function, message):
    with refused(message):
        rl.evaluate(transitions, policy=function)


def test_an_error_in_the_function_is_its_own(transitions):
    with pytest.raises(KeyError, match="age") as caught:
        rl.evaluate(transitions, policy=lambda frame: frame["age"])
    assert "the columns ['state']" in caught.value.__notes__[0]


def test_what_is_no_policy(transitions):
    with refused("not a DecisionTreeClassifier.*model.predict"):
        rl.evaluate(transitions, policy=DecisionTreeClassifier())
    with refused("pass it by keyword"):
        rl.evaluate(transitions, table(BEST), target_column="x")


def test_functions_as_policy_and_baseline_on_truncated_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mdp = replace(MDP, rewards=MDP.rewards + 2)
    logs, sizes = mdp.logs(BEHAVIOR, episodes=4000, max_steps=8), []

    def better(frame):
        sizes.append(len(frame))
        return table(BETTER)(frame)

    report = rl.evaluate(logs, policy=better, baseline=table(WORSE), settings=SETTINGS)
    assert set(sizes) == {len(logs) + report.estimand.cut_off_episodes}
    assert near(report.headline, mdp.value(BETTER, GAMMA), 0.4)
    assert near(report.lift, mdp.value(BETTER, GAMMA) - mdp.value(WORSE, GAMMA), 0.5)
    assert (report.verdict, report.policy_name, report.baseline.name) == (
        "ship",
        "better()",
        "lambda()",
    )
    assert [reason.code for reason in report.reasons].count("training_data_unknown") == 2
    assert not list(tmp_path.iterdir())


def test_the_action_mask():
    mdp = random_mdp(2, states=8, actions=4, mean_length=3, masked=0.3)
    logs = mdp.logs(mdp.uniform_policy(), episodes=200, max_steps=4)
    with refused("not among the row's possible_actions. Give the function a parameter"):
        rl.evaluate(logs, policy=table(np.full((8, 4), 0.25)))

    def uniform(frame, possible_actions):
        assert (possible_actions.to_numpy() == mdp.mask[state(frame)]).all()
        return possible_actions.div(possible_actions.sum(axis=1), axis=0)

    assert rl.evaluate(logs, policy=uniform).lift.high == 0


def test_the_frame_holds_raw_features_in_the_order_that_the_settings_give():
    logs = pd.DataFrame(
        {
            "spend": [1.5, None, 3e6, 0.0],
            "city": ["Oslo", "Lima", None, "Oslo"],
            "member": [True, False, True, True],
            "action": [True, False, True, False],
            "action_probability": 0.5,
            "reward": [1.0, 2, 4, 8],
        }
    )
    features, frames = ["spend", "city", "member"], []

    def rule(frame):
        frames.append(frame)
        return frame["city"] == "Oslo"

    settings = {"one_step": True, "columns.state_features": features}
    report = rl.evaluate(logs, policy=rule, settings=settings)
    pd.testing.assert_frame_equal(frames[0], logs[features])
    assert report.estimates["ips"].value == approx(2 * (1 + 2) / 4)


def test_actions_without_names_are_refused():
    with refused("parametric actions.*target_column"):
        rl.evaluate(MDP.logs(BEHAVIOR, episodes=5, parametric=True), policy=table(BEST))
    bids = pa.Table.from_pylist([{"state": {"x": 1}, "action": {"bid": 0.5}, "reward": 1}])
    with refused("continuous actions.*Evaluate a bundle"):
        rl.evaluate(bids, policy=table(BEST), settings={"one_step": True})


def test_a_loaded_policy_and_its_probabilities_equal_its_path(transitions, tmp_path):
    path = bundle_at(tmp_path / "a")
    by_path = rl.evaluate(transitions, policy=path, baseline=path)
    loaded = rl.Policy(path)
    assert rl.evaluate(transitions, policy=loaded, baseline=loaded) == by_path
    assert rl.evaluate(transitions, policy=loaded.probabilities, baseline=loaded) == by_path
    as_function = rl.evaluate(
        transitions, policy=lambda frame: loaded.probabilities(frame), settings=SETTINGS
    )
    assert as_function.estimates["dr"].value == approx(by_path.estimates["dr"].value)

    class Overridden(rl.Policy):
        def probabilities(self, frame):
            return pd.DataFrame(BEHAVIOR[frame["state"]])  # whole numbers arrive as integers

    own = rl.evaluate(transitions, policy=Overridden(path).probabilities, settings=SETTINGS)
    assert own.lift.value == approx(0, abs=1e-9) and own.model_version is None
