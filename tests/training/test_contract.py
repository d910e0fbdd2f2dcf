"""Every algorithm learns a known optimum, is deterministic, resumes, and exports faithfully."""

import numpy as np
import pytest

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.exporting import export_checkpoint
from reagent_lite.pipeline.planning import create_run
from reagent_lite.pipeline.train import lead
from reagent_lite.serving.policy import Policy
from reagent_lite.training.devices import Team
from reagent_lite.training.run import Run
from tests.training.problems import (
    GAMMA,
    MDP,
    best_dose,
    gap_closed,
    last_checkpoint,
    last_weights,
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
    "td3": ("continuous", {"algorithm": "td3"}),
    "ddpg": ("continuous", {"algorithm": "ddpg"}),
    "sac": ("continuous", {"algorithm": "sac"}),
}


@pytest.fixture(scope="module", params=ALGORITHMS)
def case(request, datasets, tmp_path_factory):
    kind, settings = ALGORITHMS[request.param]
    run = trained(tmp_path_factory.mktemp("run"), datasets[kind], settings)
    greedy = Exploration(noise=0) if kind == "continuous" else Exploration(epsilon=0)
    export_checkpoint(run, last_checkpoint(run), run.folder / "policy", greedy)
    return kind, run


def test_the_served_policy_is_near_the_optimum(case):
    kind, run = case
    if kind != "continuous":
        assert gap_closed(run.folder) > 0.9
        return
    policy = Policy(run.folder)
    for need in (-0.8, 0.0, 0.8):
        dose = policy.act({"need": need, "step": 0})["action"]["dose"]
        assert dose == pytest.approx(best_dose(need), abs=0.6)


def test_a_resumed_run_ends_with_the_same_weights(case, datasets, tmp_path):
    kind, unbroken = case

    def fail(checkpoint):
        raise KeyboardInterrupt

    run = create_run(tmp_path, datasets[kind], unbroken.plan.settings, Team())
    with pytest.raises(KeyboardInterrupt):
        lead(run, datasets[kind], Team(), fail)
    assert run.load_progress()[0].step == 80
    lead(Run(tmp_path), datasets[kind], Team())
    assert np.array_equal(last_weights(run), last_weights(unbroken))
    assert run.load_progress()[0] == unbroken.load_progress()[0]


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
