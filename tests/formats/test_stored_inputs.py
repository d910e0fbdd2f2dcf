"""Stored models with a history, times, lists and an item table. See `tools/freeze_inputs.py`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import reagent_lite as rl
from reagent_lite.normalization import Normalization
from reagent_lite.training.run import Run
from tests.features.test_encoding import encoded
from tests.formats.test_stored import close, holds

pytestmark = pytest.mark.parametrize("stored", ["version-2"], indirect=True)
each_run = pytest.mark.parametrize("run", ["history", "items"])


@pytest.fixture
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("inputs") / f"{request.param}.zip", tmp_path)
    return tmp_path


def decided_then(stored, run):
    then = json.loads((stored / "decisions.json").read_bytes())
    return then["requests"][run], then["q_values"][run]


@each_run
def test_a_bundle_gives_the_same_values(stored, run):
    requests, q_values = decided_then(stored, run)
    policy = rl.Policy(stored / run)
    assert [each["q_values"] for each in policy.act_batch(requests)] == close(q_values)
    assert policy.manifest.format_version == 2


@each_run
def test_the_services_log_and_the_checkpoint_give_what_was_served(stored, run):
    opened = Run(stored / run)
    _, episodes = encoded(stored / f"served-{run}", {}, opened.plan.normalization.inputs)
    network = opened.policy(opened.checkpoint())
    found = network.outputs(episodes.observations(), episodes.choices)[0]
    served = np.ravel(decided_then(stored, run)[1])
    assert sorted(found.tolist()) == close(sorted(served.tolist()))


@each_run
def test_a_normalization_opens_whole(stored, run):
    written = json.loads((stored / f"{run}.json").read_bytes())
    assert holds(Normalization.model_validate(written).model_dump(mode="json"), written)
    assert written["format_version"] == 2


def test_transitions_still_join_their_items(stored):
    """Item n has the price n / 4, and the reward n % 2."""
    inputs, episodes = encoded(stored / "item-transitions", {})
    price = [feature.name for feature in inputs.action_features].index("price")
    prices = episodes.choices.candidates[episodes.chosen, price]
    assert (prices * 4 % 2).tolist() == episodes.reward.tolist()
    assert episodes.rows == 300
