"""Every algorithm solves its Bellman equation, finds a known optimum, resumes, and exports."""

import numpy as np
import pytest

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.exporting import export_checkpoint
from reagent_lite.serving.policy import Policy
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.run import Run
from tests.training.problems import (
    GAMMA,
    INVESTMENT_GAMMA,
    LEDGE,
    LEDGE_BEHAVIOR,
    LEDGE_GAMMA,
    MDP,
    best_dose,
    create_run,
    first_investment,
    gap_closed,
    interrupt,
    last_checkpoint,
    last_weights,
    ledge_q_values,
    trained,
)

ONE = {"training.n_step": 1}
ALGORITHMS = {
    "dqn": ("discrete", ONE | {"training.double": False, "network.dueling": False}),
    "rainbow": ("discrete", {"algorithm": "rainbow", "training.n_step": 2}),
    "qr": ("discrete", ONE | {"network.head": "qr"}),
    "iqn": ("discrete", ONE | {"network.head": "iqn"}),
    "sarsa": ("discrete", ONE | {"training.target": "sarsa"}),
    "cql": ("discrete", ONE | {"training.safeguard": "cql"}),
    "bcq": ("discrete", ONE | {"training.safeguard": "bcq"}),
    "bc": ("discrete", ONE | {"training.safeguard": "bc"}),
    "parametric": ("parametric", ONE),
    "parametric-c51-bcq": (
        "parametric",
        ONE | {"algorithm": "rainbow", "training.safeguard": "bcq"},
    ),
    "factored": ("discrete", {"algorithm": "factored"}),
    "parametric-factored": ("parametric", {"algorithm": "factored"}),
    "iql": ("discrete", {"algorithm": "iql", "training.expectile": 0.95}),
    "parametric-iql": ("parametric", {"algorithm": "iql", "training.expectile": 0.5}),
    "continuous-iql": ("continuous", {"algorithm": "iql", "training.expectile": 0.9}),
    "td3": ("continuous", {"algorithm": "td3"}),
    "ddpg": ("continuous", {"algorithm": "ddpg"}),
    "sac": ("continuous", {"algorithm": "sac"}),
}


# On the ledge, by hand: the Q-values of going on from the first two states. All others are rewards.
OPTIMAL = [0.8 * 0.8 * 10, 0.8 * 10]
LAST_STATE = 0.45 * 1 + 0.3 * 10 + 0.25 * -10  # the behavior policy's value there
NOT_OPTIMAL = {
    "sarsa": [0.8 * (0.6 * 5 + 0.4 * 0.8 * LAST_STATE), 0.8 * LAST_STATE],
    "bc": [0.8 * 5, 0.8 * 1],  # the values of always cashing out next
    "rainbow": [0.8 * (0.6 * 5 + 0.4 * 0.8 * 10), 0.8 * LAST_STATE],  # two logged steps, then max
    # The 0.95 expectiles of the next state's Q-values, under the behavior policy.
    "iql": [0.8 * 6.73, 0.8 * 8.59],
}
NOT_OPTIMAL |= dict.fromkeys(
    ["factored", "parametric-factored", "parametric-iql"], NOT_OPTIMAL["sarsa"]
)
FINITE = [name for name, (kind, _) in ALGORITHMS.items() if kind != "continuous"]


@pytest.mark.parametrize("name", FINITE)
def test_q_values_solve_the_bellman_equation(name, delayed_rewards, tmp_path):
    kind, settings = ALGORITHMS[name]
    settings = {"gamma": LEDGE_GAMMA, "training.safeguard": "none"} | settings
    q_values = ledge_q_values(trained(tmp_path, delayed_rewards[kind], settings))
    expected = np.where(LEDGE.mask, LEDGE.rewards, -np.inf)
    expected[:2, 1] = NOT_OPTIMAL.get(name, OPTIMAL)
    # The least that a wrong target changes is 1.6, by leaving out one discount.
    np.testing.assert_allclose(q_values, expected, atol=0.8)
    assert q_values.argmax(1).tolist() == expected.argmax(1).tolist()


def test_the_ledge_has_the_values_worked_out_by_hand():
    best = LEDGE.q_values(LEDGE.best_policy(LEDGE_GAMMA), LEDGE_GAMMA)
    assert best[:2, 1] == pytest.approx(OPTIMAL)
    assert LEDGE.q_values(LEDGE_BEHAVIOR, LEDGE_GAMMA)[:2, 1] == pytest.approx(NOT_OPTIMAL["sarsa"])


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in FINITE])
def test_an_actor_invests_for_a_later_reward(name, delayed_rewards, tmp_path):
    settings = ALGORITHMS[name][1] | {"gamma": INVESTMENT_GAMMA, "training.steps": 400}
    amount, value = first_investment(trained(tmp_path, delayed_rewards["continuous"], settings))
    assert amount == pytest.approx(0.5, abs=0.12)
    assert value == pytest.approx(1, abs=0.3)


@pytest.fixture(scope="module", params=ALGORITHMS)
def case(request, datasets, tmp_path_factory):
    kind, settings = ALGORITHMS[request.param]
    run = trained(tmp_path_factory.mktemp("run"), datasets[kind], settings)
    greedy = Exploration(noise=0) if kind == "continuous" else Exploration(epsilon=0)
    export_checkpoint(run, last_checkpoint(run), run.folder / "policy", greedy)
    return kind, run


@pytest.mark.slow
def test_the_served_policy_is_near_the_optimum(case):
    kind, run = case
    if kind != "continuous":
        assert gap_closed(run.folder) > 0.9
        return
    policy = Policy(run.folder)
    for need in (-0.8, 0.0, 0.8):
        dose = policy.act({"need": need, "step": 0})["action"]["dose"]
        assert dose == pytest.approx(best_dose(need), abs=0.6)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights(case, datasets, tmp_path):
    kind, unbroken = case
    if unbroken.plan.settings.algorithm == "factored":
        pytest.skip("it has no early checkpoint to be interrupted at; see test_factored.py")

    run = create_run(tmp_path, datasets[kind], unbroken.plan.settings, ProcessGroup())
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, datasets[kind], ProcessGroup(), interrupt)
    assert run.load_progress()[0].step == 80
    train_main_rank(Run(tmp_path), datasets[kind], ProcessGroup())
    assert np.array_equal(last_weights(run), last_weights(unbroken))
    assert run.load_progress()[0] == unbroken.load_progress()[0]


@pytest.mark.slow
def test_the_bundle_gives_what_torch_gives_at_any_batch_size(case):
    _, run = case
    states, choices = run.probe()
    for size in (1, 2, 97):
        part = states[:size], choices and choices.take(np.arange(size))
        wanted = run.policy(last_checkpoint(run)).outputs(*part)
        for got, each in zip(Bundle(run.folder).outputs(*part), wanted, strict=True):
            np.testing.assert_allclose(got, each, atol=1e-4)


@pytest.mark.parametrize("head", ["scalar", "c51", "qr"])
def test_q_values_are_the_optimal_ones_in_the_users_units(head, datasets, tmp_path):
    settings = ONE | {"network.head": head, "training.steps": 400, "training.block": 2}
    run = trained(tmp_path, datasets["discrete"], settings)
    states, actions = np.nonzero(MDP.mask)
    choices = Choices(np.arange(len(states) + 1), actions)
    [q_values] = run.policy(last_checkpoint(run)).outputs(states[:, None].astype(float), choices)
    truth = MDP.q_values(MDP.best_policy(GAMMA), GAMMA)[MDP.mask]
    assert np.abs(q_values - truth).mean() < 0.1 * truth.std() + 0.1
