"""The recipe for ranking: a dot product of state and candidate terms beside the hidden layers."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.settings import load_settings
from reagent_lite.training.recipes import offline_recipes
from tests.features.test_encoding import encoded

WIDTH = 12


def logs(rows, seed=0):
    """The reward is the dot product of a taste and the chosen one of two styles, in much noise."""
    rng = np.random.default_rng(seed)
    taste, styles = rng.normal(size=(rows, WIDTH)), rng.normal(size=(rows, 2, WIDTH))
    means = (styles * taste[:, None]).sum(axis=2) / WIDTH**0.5
    lists = [[{"style": style} for style in pair] for pair in styles.round(3).tolist()]
    taken = rng.integers(2, size=rows)
    frame = pd.DataFrame(
        {
            "state_features": [{"taste": each} for each in taste.round(3).tolist()],
            "possible_actions": lists,
            "action": [pair[index] for pair, index in zip(lists, taken, strict=True)],
            "action_probability": 0.5,
            "reward": means[np.arange(rows), taken] + rng.normal(size=rows),
        }
    )
    return frame, means


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["parametric_dqn-1step-products", "parametric_dqn-1step"]),
        ({"algorithm": "parametric_dqn"}, ["parametric_dqn-1step"]),
        ({"network.head": "qr"}, ["parametric_dqn-1step"]),
    ],
)
def test_it_is_preferred_on_one_step_logs_unless_the_settings_ask_for_dqn(settings, names):
    _, episodes = encoded(logs(50)[0], {"one_step": True})
    recipes = offline_recipes(load_settings(settings), episodes, 50)
    assert [recipe.name for recipe in recipes] == names


@pytest.mark.slow
def test_it_learns_a_match_from_few_rows(tmp_path):
    rl.train_offline(logs(3000)[0], tmp_path, settings={"one_step": True, "training.steps": 400})
    frame, means = logs(1000, seed=1)
    chosen = rl.Policy(tmp_path).probabilities(frame).to_numpy().argmax(axis=1)
    # Least squares on all 144 products would reach 96% of the best policy's gain with these rows.
    assert means[np.arange(1000), chosen].mean() > 0.9 * means.max(axis=1).mean()
