import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from reagent_lite import InputError, estimate

ARRAYS = {
    "episode": ["b", "b", "a"],
    "reward": [1, 4, 2],
    "behavior_probability": [0.5, 0.5, 0.5],
    "target_probability": [1.0, 0.25, 0.25],
    "gamma": 0.5,
}
MODEL = {"q": [2, 3, 1], "v": [1, 2, 3]}


def values(found):
    return {name: each.value for name, each in found.items()}


def test_by_hand():
    """The weights are (2, 1) and (0.5), and the residuals (0, 1) and (1)."""
    wips = (2 * 1 + 0.5 * 2) / 2.5 + 0.5 * 4 / 1.5
    assert values(estimate(**ARRAYS)) == approx({"ips": 2.5, "wips": wips})
    found = values(estimate(**ARRAYS, **MODEL))
    assert list(found) == ["dm", "ips", "wips", "dr", "wdr", "magic"]
    assert (found["dm"], found["dr"], found["wdr"]) == approx((2, 2.5, 2 + 0.2 + 0.5 / 1.5))


def test_interleaved_episodes_in_a_frame_with_any_index():
    frame = pd.DataFrame(ARRAYS | MODEL).drop(columns="gamma").iloc[[0, 2, 1]]
    assert estimate(**frame, gamma=0.5) == estimate(**ARRAYS, **MODEL)


def test_densities_and_weights_that_give_no_estimate():
    doubled = {"behavior_probability": [1, 1, 1], "target_probability": [2, 0.5, 0.5]}
    assert estimate(**ARRAYS | doubled, densities=True)["ips"].value == approx(2.5)
    never = estimate(**ARRAYS | {"target_probability": [0, 0, 0]})
    assert never["wips"] is None and never["ips"].value == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, 2]}, "reward has 2 entries and episode has 3"),
        ({"episode": []}, "episode is empty"),
        ({"episode": ["a", None, "b"]}, r"episode\[1\] is None"),
        ({"episode": ["a", np.nan, "b"]}, r"episode\[1\] is nan"),
        ({"reward": [1, np.nan, 2]}, r"reward\[1\] is nan"),
        ({"reward": ["a", "b", "c"]}, "reward must hold one number a row"),
        ({"reward": [[1, 2], [3], [4]]}, "reward must hold one number a row"),
        ({"target_probability": np.eye(3)}, r"one-dimensional.*\(3, 3\)"),
        ({"behavior_probability": 0.5}, "one-dimensional"),
        ({"behavior_probability": [0.5, 0, 0.5]}, r"above 0.*\[1\] is 0"),
        ({"behavior_probability": [50, 50, 50]}, "at most 1.*densities=True"),
        ({"target_probability": [-0.7, 0, 0]}, "not a logarithm"),
        ({"q": [1, 2, 3]}, "both q and v"),
        ({"q": [1, 2, 3], "v": [1, np.inf, 3]}, r"v\[1\] is inf"),
        ({"gamma": 99}, "gamma must be"),
        ({"gamma": np.nan}, "gamma must be"),
        ({"weight": [1, 2, 2]}, r"same throughout an episode, but weight\[1\]"),
        ({"weight": [1, 1, 0]}, "weight must be above 0"),
        ({"unit": [1, 2, 2]}, "same throughout an episode"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(InputError, match=message):
        estimate(**ARRAYS | change)


@pytest.mark.parametrize("design", ["plain", "down-sampled", "clustered"])
def test_intervals_cover_and_are_as_wide_as_the_estimates_vary(design):
    """A fair coin logs; the target takes heads four times in five, and heads click more often."""
    rng, rows, truth = np.random.default_rng(0), 3000, 0.8 * 0.3 + 0.2 * 0.1
    found = []
    for _ in range(200):
        heads, unit = (
            rng.random(rows) < 0.5,
            np.arange(rows) // (30 if design == "clustered" else 1),
        )
        mood = rng.uniform(0, 2, rows)[unit]
        click = rng.random(rows) < np.where(heads, 0.3, 0.1) * mood
        weight = np.where(click | (design != "down-sampled"), 1.0, 8.0)
        kept = np.flatnonzero(rng.random(rows) < 1 / weight)
        arrays = kept, click[kept], np.full(len(kept), 0.5), np.where(heads, 0.8, 0.2)[kept]
        found.append(estimate(*arrays, weight=weight[kept], unit=unit[kept]))
    for name in ("ips", "wips"):
        value, low, high = np.array([list(dict(each[name]).values()) for each in found]).T
        assert value.mean() == approx(truth, abs=0.005)
        assert np.mean((low <= truth) & (truth <= high)) >= 0.91
        assert np.mean(high - low) == approx(3.92 * value.std(), rel=0.2)


@pytest.mark.slow
def test_it_imports_no_torch():
    program = (
        "import sys; from reagent_lite import estimate;"
        "estimate([0, 1], [1, 0], [0.5, 0.5], [1, 0]); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
