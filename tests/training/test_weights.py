"""Down-sampled logs: with `columns.weight`, training learns what the full logs would teach."""

import numpy as np
import pyarrow as pa
import pytest

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.data.choices import Choices
from reagent_lite.data.dataset import Dataset
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import Loader
from tests.training.problems import last_checkpoint, prepare, trained

UNWEIGHTED = {"one_step": True}
WEIGHTED = UNWEIGHTED | {"columns.weight": "stands_for"}
PLAIN = {"training.safeguard": "none", "training.steps": 160}


def down_sampled(action, propensity, reward, rng):
    """One in 20 of the rows without a reward is kept."""
    kept = (reward > 0) | (rng.random(len(reward)) < 1 / 20)
    columns = {
        "state_features": pa.StructArray.from_arrays([np.arange(len(reward)) % 2], ["x"]),
        "action": action,
        "action_probability": propensity,
        "reward": reward,
        "stands_for": np.where(reward > 0, 1.0, 20.0),
    }
    return pa.table(columns).filter(kept)


def lottery_logs(rows):
    """`gamble`, taken 70% of the time, pays 1 once in 10. `safe` always pays 0.3.

    Of the rows that are kept, `gamble` has only a quarter, and pays 0.1 / 0.145 = 0.69.
    """
    rng = np.random.default_rng(0)
    gambles = rng.random(rows) < 0.7
    reward = np.where(gambles, rng.random(rows) < 0.1, 0.3)
    action = np.where(gambles, "gamble", "safe")
    return down_sampled(action, np.where(gambles, 0.7, 0.3), reward, rng)


def both(logs, folder):
    return prepare(logs, folder / "weighted", WEIGHTED), prepare(logs, folder / "not", UNWEIGHTED)


@pytest.fixture(scope="module")
def lottery(tmp_path_factory):
    return both(lottery_logs(30_000), tmp_path_factory.mktemp("lottery"))


def outputs(run):
    """Each output of the network, for `gamble` and `safe`."""
    both_actions = Choices(np.array([0, 2]), np.array([0, 1]))
    return run.policy(last_checkpoint(run)).outputs(np.zeros((1, 1)), both_actions)


@pytest.mark.parametrize(
    "settings", [{}, {"network.head": "qr"}, {"algorithm": "rainbow"}], ids=["dqn", "qr", "rainbow"]
)
def test_weights_give_the_right_action_where_the_rows_alone_give_the_wrong_one(
    settings, lottery, tmp_path
):
    weighted, unweighted = (
        trained(tmp_path / str(n), lottery[n], PLAIN | settings) for n in (0, 1)
    )
    assert outputs(weighted)[0] == pytest.approx([0.1, 0.3], abs=0.05)
    assert outputs(unweighted)[0] == pytest.approx([0.69, 0.3], abs=0.05)


def test_the_value_scale_the_curves_and_the_imitation_model_are_those_of_the_full_logs(
    lottery, tmp_path
):
    run = trained(tmp_path, lottery[0], PLAIN | {"training.safeguard": "bcq"})
    # The mean is 0.07 + 0.3 * 0.3, and the mean square 0.07 + 0.3 * 0.09.
    assert run.plan.scale.offset == pytest.approx(0.16, abs=0.01)
    assert run.plan.scale.spread == pytest.approx((0.097 - 0.16**2) ** 0.5, abs=0.01)
    odds = np.exp(outputs(run)[1])
    assert odds / odds.sum() == pytest.approx([0.7, 0.3], abs=0.05)
    # What cannot be predicted is the gamble's variance, in units of the rewards'.
    _, loss = run.load_progress()[0].curves["dqn-1step-bcq"]["loss"][-1]
    assert loss == pytest.approx(0.7 * 0.09 / (0.097 - 0.16**2), abs=0.1)


def test_weights_reach_an_actor(tmp_path):
    """A stake x pays 1 + x with a chance of 0.9 - 0.8x. So a low stake is best."""
    rng = np.random.default_rng(0)
    stake = rng.random(20_000)
    reward = (rng.random(len(stake)) < 0.9 - 0.8 * stake) * (1 + stake)
    action = pa.StructArray.from_arrays([stake], ["stake"])
    logs, stakes = down_sampled(action, np.full(len(stake), 1.001), reward, rng), []
    for number, data in enumerate(both(logs, tmp_path)):
        run = trained(tmp_path / str(number), data, {"training.safeguard": "none"})
        policy = run.policy(last_checkpoint(run))
        served = policy.action_probabilities(np.zeros((1, 1)), None, Exploration(noise=0))
        stakes.append((np.tanh(served.mean.item()) + 1) / 2)
    assert stakes[0] < 0.3
    assert stakes[1] > 0.6


@pytest.mark.slow
def test_streamed_buffers_share_one_normalization_of_the_weights(tmp_path, monkeypatch):
    data = prepare(lottery_logs(400_000), tmp_path / "transitions", WEIGHTED)
    monkeypatch.setattr(Dataset, "spare_bytes", lambda *_: 12e6)
    run = trained(tmp_path / "run", data, PLAIN | {"training.batch_size": 1024})
    assert outputs(run)[0] == pytest.approx([0.1, 0.3], abs=0.05)
    loader = Loader(data, run.plan, ProcessGroup())
    buffers = -(-data.dataset.rows(data.parts.train) // run.plan.buffer_rows)
    weights = [loader.load(run.plan.recipes[0], n).sample_weight.numpy() for n in range(buffers)]
    assert buffers > 1
    light, heavy = np.unique(np.concatenate(weights))  # a mean for each buffer would give more
    assert heavy / light == pytest.approx(20)
    assert np.concatenate(weights).mean() == pytest.approx(1, abs=1e-3)
