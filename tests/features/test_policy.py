"""Learning from times, wide categories and lists, serving them, and reading the service's log."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.serving.schemas import example_request
from tests.features.logs import ONE_STEP, START, logs, states
from tests.features.test_encoding import encoded
from tests.serving.services import started

pytestmark = pytest.mark.slow
YEAR_LATER = START + pd.Timedelta(days=365)


def requests(frame):
    return [
        {
            "timestamp": row.pop("timestamp").isoformat(),
            "state_features": row | {"signup": row["signup"].isoformat()},
        }
        for row in frame.to_dict("records")
    ]


def test_the_policy_learns_from_each_feature_and_still_does_a_year_later(run):
    frame, votes = states(2000, seed=5, start=YEAR_LATER)
    says_yes = rl.Policy(run[0]).probabilities(frame)["yes"].to_numpy() > 0.5
    # The best policy follows the majority, and earns 1.5. From two of the features, 1.
    assert np.mean(np.where(says_yes, 1, -1) * votes.sum(axis=1)) > 1.25
    assert {each.feature for each in run[1].segments} == {
        f"{part}(signup)" for part in ("days_since", "hour", "weekday")
    }


def test_requests_frames_and_logs_give_one_answer(run):
    policy, frame = rl.Policy(run[0]), logs(60, seed=7)
    frame.loc[0, ["shop", "signup"]] = "new shop", pd.NaT
    frame["tags"] = [None, [], ["new tag"] * 40, *frame["tags"][3:]]
    inputs, episodes = encoded(frame, ONE_STEP, policy.manifest.inputs)
    from_logs = policy.bundle.score(episodes.states, episodes.choices)
    features = frame[["timestamp", *ONE_STEP["columns.state_features"]]]
    decisions = policy.act_batch(requests(features))
    assert np.allclose([each["q_values"] for each in decisions], from_logs[0].reshape(-1, 2))
    assert np.allclose(policy.probabilities(frame), from_logs[1].reshape(-1, 2))
    assert policy.act(**example_request(inputs))["action"] in ("yes", "no")
    with pytest.raises(rl.InputError, match=r"state_features\.tags: must be a list of ids"):
        policy.act({"tags": "t1"})


def test_the_clock_is_the_time_of_a_request_that_gives_none(run):
    policy, now = rl.Policy(run[0]), pd.Timestamp.now("UTC")
    state = {"signup": now - pd.Timedelta(days=3), "shop": "s1", "tags": ["t2"]}
    by_clock = policy.act(state)["q_values"]
    assert by_clock == pytest.approx(policy.act(state, timestamp=now)["q_values"], abs=0.01)
    assert policy.act(state, timestamp=now + pd.Timedelta(days=14))["q_values"][1] < by_clock[1] - 1


def test_the_services_log_holds_what_was_served_and_shows_no_drift(run, tmp_path):
    frame, _ = states(400, seed=9, start=YEAR_LATER)
    with started(run[0], "--log-dir", tmp_path / "log") as service:
        answer = service.http.post("/v1/act/batch", json={"requests": requests(frame)})
        assert answer.status_code == 200, answer.text
        assert service.metric("out_of_range_features_total", feature="signup") < 4
    policy = rl.Policy(run[0])
    _, episodes = encoded(tmp_path / "log", {}, policy.manifest.inputs)
    served = [each["q_values"] for each in answer.json()["decisions"]]
    from_log = policy.bundle.score(episodes.states, episodes.choices)[0]
    assert np.allclose(np.sort(from_log), np.sort(np.ravel(served)), atol=1e-5)
    table = rl.build_timeline(tmp_path / "log").table
    assert (table.times, table.id_lists) == (["signup"], ["tags"])
    drift = rl.monitor(tmp_path / "log", deployment=run[0]).drift
    assert not drift["days_since(signup)"].drifted and not drift["length(tags)"].drifted
    assert "hour(signup)" not in drift


def test_evaluation_needs_the_times_of_the_decisions(run):
    with pytest.raises(rl.InputError, match=r"columns\.timestamp"):
        rl.evaluate(logs(300, 3).drop(columns="timestamp"), policy=run[0], settings=ONE_STEP)


def test_inspect_reads_them():
    assert rl.inspect(logs(1500), settings=ONE_STEP).verdict
