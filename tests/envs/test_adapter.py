import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from reagent_lite.data.actions import Discrete
from reagent_lite.envs.actors import RandomActor
from reagent_lite.envs.adapter import MISSING, Adapter, Amount, Named
from reagent_lite.errors import InputError


def adapter_of(observation_space=None, action_space=None):
    env = gymnasium.Env()
    env.observation_space = observation_space or spaces.Discrete(2)
    env.action_space = action_space or spaces.Discrete(2)
    env.reset = lambda seed: (env.observation_space.sample(), {})
    return Adapter(env)


@pytest.mark.parametrize(
    ("space", "observation", "features"),
    [
        (spaces.Box(0, 9, (2, 2)), np.arange(4.0).reshape(2, 2), {"0": 0, "1": 1, "2": 2, "3": 3}),
        (spaces.Discrete(5, start=3), np.int64(7), {"0": 7}),
        (spaces.MultiDiscrete([3, 4]), np.array([2, 3]), {"0": 2, "1": 3}),
        (spaces.Tuple([spaces.Discrete(9), spaces.Discrete(2)]), (8, True), {"0": 8, "1": 1}),
        (
            spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Dict(c=Named("x", "y"), d=Amount(5))),
            {"b": {"d": np.array([MISSING]), "c": 1}, "a": np.array([1, 0])},
            {"a.0": 1, "a.1": 0, "b.c": "y", "b.d": None},
        ),
    ],
)
def test_observations_become_named_features(space, observation, features):
    assert adapter_of(space).state_features(observation) == features


def test_discrete_actions_keep_their_numbers_and_honor_a_mask():
    adapter = adapter_of(action_space=spaces.Discrete(3, start=-1))
    assert adapter.action_space == Discrete(["-1", "0", "1"])
    assert adapter.possible_actions({}) == ["-1", "0", "1"]
    assert adapter.possible_actions({"action_mask": np.array([1, 0, 1])}) == ["-1", "1"]
    assert adapter.env_action("1", 1) == 1


def test_a_continuous_action_takes_the_spaces_shape_and_range():
    space = spaces.Box(-1, 1, (2, 1))
    action = adapter_of(action_space=space).env_action({"1": 7.0, "0": 0.5})
    assert action in space
    assert action.tolist() == [[0.5], [1.0]]


def test_what_cannot_be_logged_is_refused():
    with pytest.raises(InputError, match="cannot be logged as features"):
        adapter_of(spaces.Box(0, 255, (210, 160, 3)))
    with pytest.raises(InputError, match="only Discrete or a Box"):
        adapter_of(action_space=spaces.MultiDiscrete([2, 2]))
    with pytest.raises(InputError, match="no finite range"):
        RandomActor(adapter_of(action_space=spaces.Box(0, np.inf, (1,))), seed=0)
