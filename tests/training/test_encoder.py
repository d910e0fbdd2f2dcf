"""The user's own encoder: checked beforehand, trained, exported, and asked for when needed."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import reagent_lite as rl
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.exporting import export_checkpoint
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.launcher import local_group
from reagent_lite.training.loader import Loader
from reagent_lite.training.offline import make_trainer, train_main_rank
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.run import Run
from tests.training.encoders import (
    Applying,
    regularized,
    returns_a_tuple,
    same_tensors_other_activation,
)
from tests.training.problems import (
    BEHAVIOR,
    INVESTMENT_GAMMA,
    LEDGE,
    LEDGE_GAMMA,
    MDP,
    QUICK,
    create_run,
    first_investment,
    gap_closed,
    interrupt,
    last_checkpoint,
    last_weights,
    ledge_q_values,
    prepare,
    trained,
)

SETTINGS = QUICK | {"training.n_step": 1}
ALGORITHMS = {
    "dqn-cql": ("discrete", {"training.safeguard": "cql"}),
    "rainbow-bcq": ("discrete", {"algorithm": "rainbow", "training.safeguard": "bcq"}),
    "parametric-iqn": ("parametric", {"network.head": "iqn"}),
    "td3": ("continuous", {"algorithm": "td3"}),
    "sac": ("continuous", {"algorithm": "sac"}),
}


@pytest.fixture(scope="module")
def transitions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transitions")
    return folder, prepare(MDP.logs(BEHAVIOR, rows=6000), folder)


@pytest.fixture(scope="module")
def run(transitions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rl.train_offline(transitions[0], folder, settings=SETTINGS, encoder=regularized)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_and_exports_through_an_encoder(name, delayed_rewards, tmp_path):
    kind, settings = ALGORITHMS[name]
    gamma = INVESTMENT_GAMMA if kind == "continuous" else LEDGE_GAMMA
    settings = settings | {"gamma": gamma, "training.n_step": 1, "training.steps": 400}
    run = trained(tmp_path, delayed_rewards[kind], settings, encoder=regularized)
    if kind == "continuous":
        assert first_investment(run)[0] == pytest.approx(0.5, abs=0.12)
    else:
        assert ledge_q_values(run)[:2, 1] == pytest.approx([6.4, 8], abs=0.8)
    # The export compares ONNX Runtime with torch, and fails if they differ.
    greedy = Exploration(noise=0) if kind == "continuous" else Exploration(epsilon=0)
    export_checkpoint(run, last_checkpoint(run), tmp_path / "policy", greedy)
    graph = onnx.load(tmp_path / "policy" / "policy.onnx").graph
    assert "network.encoder.frozen.weight" in {each.name for each in graph.initializer}
    if kind != "continuous":
        assert LEDGE.policy_of(tmp_path).argmax(1).tolist() == [0, 1, 1]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_only_the_loss_runs_the_encoder_in_training_mode(name, delayed_rewards, tmp_path):
    kind, settings = ALGORITHMS[name]
    data, group = delayed_rewards[kind], ProcessGroup()
    settings = settings | {"training.target_rate": 0.5, "training.n_step": 1}
    plan = create_run(tmp_path, data, settings, group).plan
    trainer = make_trainer(plan, plan.recipes[0], group, encoder=regularized)
    online, target = trainer.algorithm.online.encoder, trainer.algorithm.target.encoder
    before = {key: value.clone() for key, value in online.state_dict().items()}
    table = Loader(data, plan, group).load(plan.recipes[0], 0)
    trainer.train(ReplayBuffer(table, prioritized=False), 2)

    assert online.layers[1].num_batches_tracked == 2  # and none for the Bellman targets
    assert not target.training
    for key in ("layers.0.weight", "layers.1.running_mean", "layers.1.running_var"):
        now = online.state_dict()[key]
        assert not torch.equal(now, before[key])
        expected = 0.25 * before[key] + 0.75 * now
        np.testing.assert_allclose(target.state_dict()[key], expected, atol=1e-6)
    for key in ("frozen.weight", "floor"):
        assert torch.equal(online.state_dict()[key], before[key])
        assert torch.equal(target.state_dict()[key], before[key])


def test_a_pretrained_module_is_the_start_and_is_not_changed(transitions, tmp_path):
    pretrained = nn.Linear(4, 8)
    weight = pretrained.weight.detach().clone()

    def make_encoder(width):
        return nn.Sequential(nn.LazyLinear(4), pretrained)

    settings = {"training.steps": 2, "training.learning_rate": 0.001}
    run = trained(tmp_path, transitions[1], settings, encoder=make_encoder)
    assert torch.equal(pretrained.weight, weight)
    learned = run.load_weights(last_checkpoint(run))["encoder.1.weight"]
    assert 0 < (learned - weight).abs().max() < 0.01


@pytest.mark.slow
def test_the_run_serves_and_exports_without_the_users_code(run, tmp_path):
    assert gap_closed(run) > 0.9
    script = """
import sys
import reagent_lite as rl
rl.Policy(sys.argv[1]).act({"state": 0})
assert "torch" not in sys.modules
rl.export(sys.argv[1], sys.argv[2], settings={"policy.epsilon": 0.5})
assert "tests.training.encoders" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, run, tmp_path], check=True)
    assert (tmp_path / "policy.onnx").read_bytes() == (run / "policy" / "policy.onnx").read_bytes()
    assert min(rl.Policy(tmp_path).act({"state": 0})["probabilities"]) == pytest.approx(0.125)


@pytest.mark.slow
def test_another_checkpoint_is_exported_with_the_factory(run, tmp_path):
    other = next(each for each in rl.read_report(run).training.candidates if not each.chosen)
    name = f"{other.recipe}-{other.step}"
    with pytest.raises(rl.InputError, match=r"built by regularized.*`encoder=`"):
        rl.export(run, tmp_path, checkpoint=name)
    manifest = rl.export(run, tmp_path, checkpoint=name, encoder=regularized)
    assert manifest.model_version != rl.read_report(run).model_version


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (None, "pass the same function as `encoder=`"),
        (lambda width: nn.Linear(width, 32), "not the one that the run"),
        (same_tensors_other_activation, "not the one that the run"),
    ],
)
def test_resume_and_init_need_the_same_encoder(encoder, message, run, transitions, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.train_offline(transitions[0], run, resume=True, encoder=encoder)
    with pytest.raises(rl.InputError, match=message):
        rl.train_offline(transitions[0], tmp_path / "new", init=run, encoder=encoder)
    assert not list(tmp_path.iterdir())


def test_a_run_without_an_encoder_cannot_be_given_one(transitions, tmp_path):
    create_run(tmp_path, transitions[1], SETTINGS, ProcessGroup())
    with pytest.raises(rl.InputError, match="started without a custom encoder"):
        rl.train_offline(transitions[0], tmp_path, resume=True, encoder=regularized)


@pytest.mark.slow
def test_init_starts_from_the_trained_encoder(run, transitions, tmp_path):
    settings = {"gamma": 0.9, "training.steps": 1, "training.learning_rate": 1e-6, "seed": 5}
    rl.train_offline(transitions[0], tmp_path, settings=settings, init=run, encoder=regularized)
    assert gap_closed(tmp_path) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_ends_with_the_same_weights_and_statistics(ranks, transitions, tmp_path):
    folder, data = transitions
    settings = SETTINGS | {"training.steps": 40, "training.checkpoint_every": 8}
    unbroken, broken = (
        create_run(tmp_path / name, data, settings, ProcessGroup(0, ranks), regularized)
        for name in ("unbroken", "broken")
    )
    with local_group(ranks, "cpu", folder, regularized) as group:
        train_main_rank(unbroken, data, group)
    with pytest.raises(KeyboardInterrupt), local_group(ranks, "cpu", folder, regularized) as group:
        train_main_rank(broken, data, group, interrupt)
    assert broken.load_progress()[0].step == 16
    with local_group(ranks, "cpu", folder, regularized) as group:
        train_main_rank(Run(broken.folder, regularized), data, group)
    assert np.array_equal(last_weights(broken), last_weights(unbroken))


def test_several_devices_need_a_factory_that_can_be_imported(tmp_path):
    with pytest.raises(rl.InputError, match=r"<lambda> cannot be imported.*torchrun"):
        rl.train_offline("logs", tmp_path, devices=2, encoder=lambda width: nn.Linear(width, 2))


def applying(function):
    return lambda width: Applying(width, function)


def with_unregistered_randomness(width):
    projection = torch.randn(4, 4)
    return Applying(width, lambda features: features @ projection)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (nn.Linear(3, 3), "must be a function that builds a torch module, not a Linear"),
        (lambda: nn.Linear(3, 3), "failed when called with the width"),
        (lambda width: None, "must return a torch.nn.Module, not a NoneType"),
        (lambda width: nn.Linear(width + 1, 3), "failed on a float32 input of shape"),
        (returns_a_tuple, "returned a tuple"),
        (applying(lambda x: x.sum(1)), r"returned the shape \[2\]"),
        (applying(lambda x: x[:, None]), r"returned the shape \[2, 1, 4\]"),
        (applying(lambda x: x @ x.T), "returned 128 features, and 2 for another batch"),
        (applying(lambda x: x.double()), "torch.float64"),
        (applying(lambda x: x.detach()), "no gradient"),
        (applying(lambda x: (-x.abs() - 1).log()), "NaN or infinity"),
        (applying(lambda x: x - x.mean(0)), "depends on the other states"),
        (applying(lambda x: x + torch.randn_like(x)), "is random"),
        (with_unregistered_randomness, "register_buffer"),
        slow(applying(lambda x: x if x.max() < 1e9 else -x), "cannot be exported to ONNX"),
        slow(applying(lambda x: x.reshape(len(x), -1)), r"cannot be exported.*x\.shape\[0\]"),
        slow(applying(lambda x: x + torch.compiler.is_exporting()), "other outputs in ONNX"),
    ],
)
def test_an_unusable_encoder_is_refused_before_anything_is_written(
    encoder, message, transitions, tmp_path, capfd
):
    with pytest.raises(rl.InputError, match=message) as refusal:
        rl.train_offline(transitions[0], tmp_path / "run", settings=SETTINGS, encoder=encoder)
    assert "\n" not in str(refusal.value)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
