"""The guard against evaluating on training episodes, when the logs come back in another form."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.seen import doubt_about_seen, find_seen, record_seen
from reagent_lite.normalization import fit_normalization
from reagent_lite.timeline import open_transitions
from tests.cpe.cases import BEHAVIOR, MDP, codes, seen_in, trained_bundle

ROWS = 300
FORMS = {"one step": {"one_step": True}, "episodes": {}}


def logs(seed=0):
    rng = np.random.default_rng(seed)
    episode, step = np.divmod(np.arange(ROWS), 3)
    features = {"x": rng.normal(size=ROWS), "y": rng.normal(size=ROWS)}
    features |= {"size": rng.integers(4, size=ROWS), "code": rng.choice(["1", "2"], ROWS)}
    columns = {f"state_features.{name}": values for name, values in features.items()}
    columns |= {"action": rng.choice(["a", "b"], ROWS), "reward": 0.0, "action_probability": 0.5}
    return pd.DataFrame(columns | {"mdp_id": episode, "sequence_number": step})


@pytest.fixture(scope="module")
def trained():
    """By form, the list of seen episodes and the policy's inputs."""
    found = {}
    for form, settings in FORMS.items():
        with open_transitions(logs(), settings) as transitions:
            dataset = Dataset(transitions)
            chosen = np.ones(len(dataset), dtype=bool)
            found[form] = record_seen(dataset, chosen), fit_normalization(dataset, chosen).inputs
    return found


def outcome(frame, stored, inputs, settings):
    with open_transitions(frame, settings) as transitions:
        dataset = Dataset(transitions)
        seen, _ = find_seen(dataset, stored, inputs)
        if doubt_about_seen(dataset, stored, inputs, seen):
            return "doubt"
    return {0: "new", len(seen): "seen"}[seen.sum()]


def retyped(frame):
    return frame.astype({"state_features.size": str, "state_features.code": int})


CHANGES = {
    "added": (lambda frame: frame.assign(**{"state_features.version": 2}), "seen", "new"),
    "retyped": (retyped, "seen", "new"),
    "stamped": (lambda frame: frame.assign(timestamp="2024-01-01"), "seen", "new"),
    "renamed": (
        lambda f: f.rename(columns={"state_features.x": "state_features.z"}),
        "doubt",
        None,
    ),
    "rounded": (lambda frame: frame.round(3), "doubt", "new"),
    "recoded": (lambda frame: frame.assign(action=frame.action.str.upper()), "doubt", "new"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", CHANGES)
def test_changed_logs_are_found_or_doubted_and_fresh_ones_are_not(trained, form, change):
    changed, of_old, of_fresh = CHANGES[change]
    assert outcome(changed(logs()), *trained[form], FORMS[form]) == of_old
    if of_fresh:
        assert outcome(changed(logs(seed=1)), *trained[form], FORMS[form]) == of_fresh


def test_rows_that_repeat_are_doubted_in_another_order():
    def coarse(seed):
        frame = logs(seed).drop(columns=["mdp_id", "sequence_number", "state_features.y"])
        return frame.round({"state_features.x": 0})

    settings = FORMS["one step"]
    with open_transitions(coarse(0), settings) as transitions:
        dataset, chosen = Dataset(transitions), np.arange(ROWS) < 250
        policy = record_seen(dataset, chosen), fit_normalization(dataset, chosen).inputs
    assert outcome(coarse(0)[::-1], *policy, settings) == "doubt"
    assert outcome(coarse(1), *policy, settings) == "new"


def test_switching_one_step_does_not_hide_the_rows(trained):
    assert outcome(logs(), *trained["one step"], {}) == "seen"
    assert outcome(logs(), *trained["episodes"], {"one_step": True}) == "doubt"


def test_episodes_whose_features_were_computed_anew_are_known_by_their_lengths(tmp_path):
    old = MDP.logs(BEHAVIOR, episodes=300).to_pandas()
    policy = trained_bundle(tmp_path / "a", seen_in(old))
    old["state_features"] = [{"state": each["state"] + 0.5} for each in old.state_features]
    with pytest.raises(rl.InputError, match="All 300 episodes"):
        rl.evaluate(old, policy=policy)


def test_doubt_holds_until_it_is_accepted(tmp_path):
    old = MDP.logs(BEHAVIOR, episodes=100).to_pandas()
    policy, settings = trained_bundle(tmp_path / "a", seen_in(old)), {"one_step": True}
    assert "possibly_seen" in codes(rl.evaluate(old, policy=policy, settings=settings))
    settings["gate.accept"] = ["possibly_seen"]
    assert "possibly_seen" not in codes(rl.evaluate(old, policy=policy, settings=settings))
