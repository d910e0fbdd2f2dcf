import numpy as np
import pyarrow as pa
import pytest
import torch

from reagent_lite.data.convert import to_episodes
from reagent_lite.errors import InputError, ModelError
from reagent_lite.normalization import fit_normalization
from reagent_lite.settings import load_settings
from reagent_lite.training.batch import Batch
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.layers import Inputs
from reagent_lite.training.loader import Loader, shard
from reagent_lite.training.offline import make_trainer
from reagent_lite.training.plan import ValueScale, fit_scale, returns_to_go
from reagent_lite.training.recipes import Recipe, offline_recipes
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.transitions import concatenate, make_table, n_step_windows
from tests.training.problems import (
    GAMMA,
    MDP,
    create_run,
    last_checkpoint,
    last_weights,
    prepare,
    trained,
)

PLAIN = ValueScale(offset=0, spread=1, feasible=(-1, 1), support=(-1, 1))


def everything(data):
    chosen = np.ones(len(data.dataset), dtype=bool)
    normalization = fit_normalization(data.dataset, chosen)
    return to_episodes(data.dataset.read(chosen), normalization.inputs), Inputs(normalization)


@pytest.fixture(scope="module")
def three_endings(tmp_path_factory):
    """Rewards 1, 2, 4 at times 0, 1, 3: ended, cut off blind, and cut off with a final state."""
    rows = [
        {
            "mdp_id": name,
            "sequence_number": time,
            "state_features": {"x": float(time)},
            "next_state_features": {"x": 9.0} if (name, time) == ("c", 3) else None,
            "action": "ab"[time % 2],
            "reward": reward,
            "terminal": (name, time) == ("a", 3),
        }
        for name in "abc"
        for time, reward in [(0, 1.0), (1, 2.0), (3, 4.0)]
    ]
    episodes, inputs = everything(prepare(pa.Table.from_pylist(rows), tmp_path_factory.mktemp("t")))
    has_final = episodes.next_state[episodes.offsets[1:] - 1] >= 0
    return episodes.take(np.argsort(~episodes.terminal * 1 + has_final)), inputs


def test_n_step_windows_stop_at_termination_and_shorten_at_truncation(three_endings):
    episodes, _ = three_endings
    discount = episodes.discounts(0.5, None)
    start, end, reward, window_discount = n_step_windows(episodes, discount, episodes.complete, 3)
    assert start.tolist() == [0, 1, 2, 3, 4, 6, 7, 8]
    assert reward.tolist() == [3, 4, 4, 2, 2, 3, 4, 4]
    assert window_discount.tolist() == [0, 0, 0, 0.25, 0.5, 0.125, 0.25, 0.5]
    assert end[3:].tolist() == [5, 5, 9, 9, 9]


def test_time_gaps_drive_the_discount(three_endings):
    episodes, _ = three_endings
    discount = episodes.discounts(0.5, time_unit=1)
    assert discount[:3].tolist() == [0.5, 0.25, 0]
    assert returns_to_go(episodes, discount)[:3].tolist() == [2.5, 3, 4]


def test_sarsa_never_bootstraps_from_a_state_without_an_action(three_endings):
    episodes, inputs = three_endings
    recipe = Recipe(algorithm="dqn", target="sarsa")
    data = make_table(episodes, episodes.discounts(0.5, None), inputs, recipe, PLAIN)
    assert data.start.tolist() == [0, 1, 2, 3, 4, 6, 7]


def test_the_feasible_range_follows_rewards_and_horizon(three_endings):
    episodes, _ = three_endings
    discount = episodes.discounts(0.5, None)
    assert fit_scale(episodes, discount, (1, 4)).feasible == (1, 8)
    assert fit_scale(episodes, discount, (-3, -1)).feasible == (-6, -1)
    discount[0] = 1 - 1e-9  # one very short time gap
    assert fit_scale(episodes, discount, (1, 4)).feasible[1] < 100


def test_importance_weights_correct_for_prioritized_sampling(three_endings):
    episodes, inputs = three_endings
    data = make_table(episodes, episodes.discounts(1, None), inputs, Recipe(algorithm=""), PLAIN)
    replay = ReplayBuffer(data, prioritized=True)
    replay.update_priorities(torch.tensor([0, 0, 1]), torch.tensor([1.0, 256.0, 0.0]))
    torch.manual_seed(0)
    rows, weights = replay.sample(400, 500, progress=torch.tensor(1.0))
    drawn = torch.bincount(rows.flatten()) / rows.numel()
    np.testing.assert_allclose(drawn, np.array([4, 0.1, 1, 1, 1, 1, 1, 1]) / 10.1, atol=0.005)
    undone = torch.bincount(rows.flatten(), weights.flatten()) / rows.numel()
    np.testing.assert_allclose(undone, 1 / 8, atol=0.01)


@pytest.mark.parametrize("kind", ["discrete", "parametric"])
def test_the_target_is_double_q_over_the_possible_actions(kind, datasets, tmp_path):
    run = trained(tmp_path, datasets[kind], {"training.steps": 1, "training.n_step": 1})
    recipe = run.plan.recipes[0]
    table = concatenate([Loader(datasets[kind], run.plan, ProcessGroup()).load(recipe, 0)] * 2)
    trainer = make_trainer(run.plan, recipe, ProcessGroup())
    trainer.state_dict()["averaged"].normal_(0, 0.3)
    online, target = trainer.algorithm.online.q, trainer.algorithm.target.q
    rows = torch.arange(len(table) - 60, len(table))
    for row, got in zip(rows, trainer.bellman_targets(table, rows), strict=True):
        observation = Batch(table, row[None]).next_observations
        possible = observation.candidates().action_mask[0].nonzero()
        actions = [observation.action_input(index) for index in possible]
        best = max(actions, key=lambda action: online.of_action(observation.state, action))
        wanted = table.reward[row] + table.discount[row] * target.of_action(observation.state, best)
        assert got.item() == pytest.approx(wanted.item(), abs=1e-5)


def constant(network, outputs):
    """Make a stack of layers give these outputs for every input."""
    network[-1].weight.data.zero_()
    network[-1].bias.data.copy_(torch.tensor(outputs))


@pytest.mark.parametrize(
    ("algorithm", "next_value"),
    # SAC's actor is given a deviation of 0.1: an entropy of log(0.1 * sqrt(2 pi e)) = -0.884, less
    # 0.01 for tanh. Its temperature is set to 1.
    [("ddpg", 3), ("td3", 2), ("sac", 2 - 0.894)],
)
def test_the_continuous_target_is_the_lower_target_critic(
    algorithm, next_value, datasets, tmp_path
):
    data, group = datasets["continuous"], ProcessGroup()
    plan = create_run(tmp_path, data, {"algorithm": algorithm, "gamma": 0.5}, group).plan
    trainer = make_trainer(plan, plan.recipes[0], group)
    for critic, value in zip(trainer.algorithm.target.critics, [3.0, 2.0], strict=False):
        constant(critic, [value])
    if algorithm == "sac":
        constant(trainer.algorithm.online.actor, [0.0, np.log(0.1)])
        trainer.algorithm.online.log_warming.data.fill_(np.log(500))
    table = Loader(data, plan, group).load(plan.recipes[0], 0)
    future = trainer.bellman_targets(table, torch.arange(len(table)))[:, 0] - table.reward
    assert table.discount[:2].tolist() == [0.5, 0]
    assert future[0::2].mean() == pytest.approx(0.5 * next_value, abs=0.03)
    assert not future[1::2].any()


def test_the_target_network_moves_as_far_as_single_steps_would(datasets, tmp_path):
    data, group = datasets["discrete"], ProcessGroup()
    plan = create_run(tmp_path, data, {"training.target_rate": 0.5}, group).plan
    trainer = make_trainer(plan, plan.recipes[0], group)
    state = trainer.state_dict()
    state["averaged"].zero_()
    table = Loader(data, plan, group).load(plan.recipes[0], 0)
    trainer.train(ReplayBuffer(table, prioritized=False), 3)
    np.testing.assert_allclose(state["averaged"], 0.875 * state["trained"], atol=1e-6)


def test_another_seed_gives_other_weights_and_the_callers_generator_is_untouched(
    datasets, tmp_path
):
    before = torch.get_rng_state()
    short = {"training.steps": 4, "training.n_step": 1}
    runs = [trained(tmp_path / str(s), datasets["discrete"], short | {"seed": s}) for s in (0, 1)]
    assert torch.equal(before, torch.get_rng_state())
    assert not np.allclose(*map(last_weights, runs))


@pytest.mark.parametrize(
    ("rate", "cause"), [(1e30, "stopped being finite"), (30.0, "the rewards allow only")]
)
def test_divergence_is_explained_and_leaves_no_checkpoint(rate, cause, datasets, tmp_path):
    with pytest.raises(ModelError, match=cause):
        trained(
            tmp_path, datasets["discrete"], {"training.learning_rate": rate, "training.steps": 6}
        )
    assert not list(tmp_path.glob("checkpoints/dqn*"))


def test_weight_decay_does_not_raise_sacs_temperature(datasets, tmp_path):
    settings = {"algorithm": "sac", "training.weight_decay": 3, "training.steps": 80}
    run = trained(tmp_path, datasets["continuous"], settings)
    assert run.policy(last_checkpoint(run)).network.temperature() < 0.01


def test_recipes_cover_what_the_settings_leave_open(datasets, tmp_path):
    def names(data, **settings):
        recipes = offline_recipes(load_settings({"training": settings}), everything(data)[0], 1000)
        return [recipe.name for recipe in recipes]

    assert names(datasets["discrete"]) == ["dqn-1step", "dqn-4step"]
    assert names(datasets["discrete"], n_step=2) == ["dqn-2step"]
    narrow = prepare(MDP.logs(MDP.best_policy(GAMMA, 0.1), rows=2000), tmp_path)
    assert names(narrow) == ["factored-1step", "dqn-1step", "dqn-4step"]
    assert names(narrow, double=False) == ["dqn-1step-bcq", "dqn-1step", "dqn-4step"]
    assert names(narrow, safeguard="cql", n_step=3) == ["dqn-3step-cql"]


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("discrete", {"algorithm": "sac"}, "algorithm=sac cannot learn discrete"),
        ("discrete", {"algorithm": "parametric_dqn"}, "cannot learn discrete"),
        ("discrete", {"network.noisy": True}, "network.noisy"),
        ("discrete", {"network.atoms": 5}, "network.atoms"),
        ("discrete", {"time_unit": 0.001}, "discounts the future to nothing"),
        ("discrete", {"policy.noise": 0.1}, "policy.noise"),
        ("parametric", {"network.dueling": True}, "network.dueling"),
        ("continuous", {"training.safeguard": "bcq"}, "safeguard=bcq"),
        ("continuous", {"policy.epsilon": 0.1}, "policy.epsilon"),
        ("continuous", {"training.action_ranges.doze": [0, 1]}, "'doze'.*dose"),
    ],
)
def test_what_cannot_work_is_refused_by_name(kind, settings, named, datasets, tmp_path):
    with pytest.raises(InputError, match=named):
        trained(tmp_path / "run", datasets[kind], settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_shards_divide_the_training_episodes_evenly(ranks, datasets):
    dataset, train = datasets["discrete"].dataset, datasets["discrete"].parts.train
    shards = [shard(dataset, train, rank, ranks) for rank in range(ranks)]
    assert np.array_equal(np.sum(shards, axis=0), train)
    assert np.ptp([dataset.rows(each) for each in shards]) <= 2 * dataset.length.max()
    few = train & (train.cumsum() <= ranks)
    assert [shard(dataset, few, rank, ranks).sum() for rank in range(ranks)] == [1] * ranks


def test_outlying_lengths_leave_only_training(datasets):
    dataset, train = datasets["discrete"].dataset, datasets["discrete"].parts.train
    kept = datasets["discrete"].training_episodes(
        load_settings({"training.max_length_quantile": 0.9})
    )
    assert 0.9 <= kept.sum() / train.sum() < 1
    assert dataset.length[kept].max() < dataset.length[train & ~kept].min()
