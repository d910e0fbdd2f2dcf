import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reagent_lite.arrays import offsets_of
from reagent_lite.bundle.exploration import (
    Exploration,
    SquashedNormal,
    bcq_filter,
    probabilities,
)

SCORES, OFFSETS = np.array([1.0, 3, 2, -5, -5, 7]), np.array([0, 3, 5, 6])


@pytest.mark.parametrize(
    ("exploration", "expected"),
    [
        ({"epsilon": 0}, [0, 1, 0, 0.5, 0.5, 1]),
        ({"epsilon": 0.3}, [0.1, 0.8, 0.1, 0.5, 0.5, 1]),
        ({"temperature": 1 / np.log(2)}, [1 / 7, 4 / 7, 2 / 7, 0.5, 0.5, 1]),
    ],
)
def test_hand_worked_probabilities(exploration, expected):
    assert probabilities(SCORES, OFFSETS, Exploration(**exploration)) == pytest.approx(expected)


@given(
    st.lists(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=9), min_size=1, max_size=4),
    st.builds(Exploration, epsilon=st.floats(0, 1))
    | st.builds(Exploration, temperature=st.floats(1e-9, 1e9)),
)
def test_a_states_distribution_does_not_depend_on_its_batch(states, exploration):
    offsets = offsets_of(np.array([len(scores) for scores in states]))
    together = probabilities(np.concatenate(states), offsets, exploration)
    for scores, chances in zip(states, np.split(together, offsets[1:-1]), strict=True):
        assert chances.sum() == pytest.approx(1)
        assert 0 <= chances.min() <= chances.max() <= 1
        alone = probabilities(np.array(scores), np.array([0, len(scores)]), exploration)
        assert alone == pytest.approx(chances, rel=1e-12)


def test_bcq_masks_actions_relative_to_the_likeliest_candidate():
    imitation = np.log([0.6, 0.1, 0.3, 0.01, 0.001, 1e-9])
    kept = bcq_filter(SCORES, imitation, OFFSETS, 0.3)
    assert kept.tolist() == [1, -np.inf, 2, -5, -np.inf, 7]
    assert probabilities(kept, OFFSETS, Exploration(epsilon=0.3))[:3] == pytest.approx(
        [0.1, 0.1, 0.8]
    )


def test_a_density_integrates_to_one_and_is_zero_outside_the_range():
    grid = np.linspace(-3, 7, 20_001)[:, None]
    normal = SquashedNormal(np.array([[0.4]]), 0.5, low=np.array([-2.0]), high=np.array([6.0]))
    density = np.exp(normal.log_density(grid))
    assert np.trapezoid(density, grid[:, 0]) == pytest.approx(1)
    assert density[0] == density[-1] == 0


def test_an_action_feature_with_one_value_adds_nothing_to_the_density():
    both = SquashedNormal(np.array([[0.4, 0]]), 0.5, np.array([-2.0, 3]), np.array([6.0, 3]))
    first = SquashedNormal(np.array([[0.4]]), 0.5, np.array([-2.0]), np.array([6.0]))
    action = both.sample(np.random.default_rng(0))
    assert action[0, 1] == 3
    assert both.log_density(action) == first.log_density(action[:, :1])
    assert both.log_density(action + np.array([0, 1])) == -np.inf
