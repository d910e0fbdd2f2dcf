"""Learning, exporting and evaluating a policy that sees earlier steps."""

import json

import numpy as np
import pytest
import torch

import reagent_lite as rl
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.schema import History
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.layers import RecurrentEncoder
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import plan_offline
from reagent_lite.training.recipes import offline_recipes
from reagent_lite.training.run import Run
from tests.history.problems import LENGTH, QUICK, episodes_of, late_reward_logs
from tests.timeline.logs import write
from tests.training.problems import (
    create_run,
    interrupt,
    last_checkpoint,
    last_weights,
    prepare,
    trained,
)

BEST = LENGTH - 1


@pytest.mark.slow
def test_a_bundle_recalls_the_earlier_step_and_the_report_gives_its_true_value(recall):
    env, folder, report = recall
    assert rl.rollout(folder, env, 50, greedy=True).mean_return > 0.85 * BEST
    # The logs are truncated after LENGTH steps, and the report continues them at gamma 0.5.
    truth = rl.rollout(folder, env, 300).mean_return / BEST
    assert report.estimates["dm"].value == pytest.approx(truth, abs=0.15)
    assert report.lift.low > 0.3
    for file in ("policy/manifest.json", "checkpoints/plan.json"):
        assert json.loads((folder / file).read_bytes())["format_version"] == 2


@pytest.mark.slow
def test_its_own_logs_give_back_its_probabilities_also_as_a_baseline(recall):
    env, folder, _ = recall
    logs = rl.collect(env, 600, policy=folder, seed=1)
    report = rl.evaluate(logs, policy=folder, baseline=folder, settings={"cpe.trees": 2})
    assert report.diagnostics.mean_weight == pytest.approx(1, abs=1e-3)
    assert report.diagnostics.effective_sample_size == pytest.approx(report.episodes, rel=1e-3)
    assert report.lift.value == pytest.approx(0, abs=0.05)


def late_logs(folder, delay_hours):
    decisions, feedback = late_reward_logs(delay_hours)
    settings = {"feedback.path": str(write(folder / "late.jsonl", feedback)), "history.steps": 1}
    return write(folder / "logs.jsonl", decisions), settings


def second_step_value(run, logs, settings):
    """The true mean reward of the greedy policy's second decision, given these logs' windows."""
    episodes = episodes_of(logs, settings)
    probabilities = run.policy(last_checkpoint(run)).action_probabilities(
        episodes.observations(), episodes.choices, Exploration(epsilon=0)
    )
    is_bold = probabilities.reshape(-1, 2)[episodes.step == 1, 0]
    return np.mean(is_bold * np.where(episodes.reward[episodes.step == 0] == 1, 2, -3))


@pytest.mark.parametrize(("delay_hours", "value"), [(0.5, 1), (2, 0)])
def test_a_reward_is_profited_from_only_if_it_arrived_in_time(tmp_path, delay_hours, value):
    logs, settings = late_logs(tmp_path, delay_hours)
    run = trained(tmp_path / "run", prepare(logs, tmp_path / "transitions", settings), settings)
    assert second_step_value(run, logs, settings) == pytest.approx(value, abs=0.08)
    assert run.plan.normalization.inputs.history.sees_rewards == (value == 1)


def test_transitions_without_arrival_times_hide_all_rewards_and_say_so(tmp_path, caplog):
    logs, settings = late_logs(tmp_path, 2)
    data = prepare(logs, tmp_path / "transitions", settings | {"history.steps": 0})
    run = trained(tmp_path / "run", data, settings)
    assert second_step_value(run, tmp_path / "transitions", settings) == 0
    assert "timeline` again with history.steps=1" in caplog.text


@pytest.mark.slow
def test_evaluation_does_not_credit_a_policy_with_rewards_that_came_late(tmp_path):
    logs, settings = late_logs(tmp_path / "prompt", 0.5)
    rl.train_offline(logs, tmp_path / "run", settings=QUICK | settings | {"gamma": 1})
    decisions, feedback = late_reward_logs(2)
    logs = write(tmp_path / "logs.jsonl", [d | {"mdp_id": f"new{d['mdp_id']}"} for d in decisions])
    late = {"feedback.path": str(write(tmp_path / "late.jsonl", feedback))}
    # The first step pays 0.5. Seeing its reward would add 1; blind, the policy plays safe.
    report = rl.evaluate(logs, policy=tmp_path / "run", settings=late)
    assert report.headline.value == pytest.approx(0.5, abs=0.1)
    rl.build_timeline(logs, tmp_path / "untimed", settings=late)
    with pytest.raises(rl.InputError, match="do not say when their feedback arrived"):
        rl.evaluate(tmp_path / "untimed", policy=tmp_path / "run")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepare(rl.collect("Recall-discrete-v0", 1200), tmp_path_factory.mktemp("recall"))


def small_encoder(width):
    return torch.nn.Linear(width, 4)


def test_a_streamed_run_with_a_gru_and_a_custom_encoder_resumes_exactly(
    data, tmp_path, monkeypatch
):
    monkeypatch.setattr(Dataset, "spare_bytes", lambda *_: 1e5)
    settings = {"history": {"steps": 3, "burn_in": 1}, "training.steps": 12}
    unbroken = trained(tmp_path / "unbroken", data, settings, encoder=small_encoder)
    assert unbroken.plan.buffer_rows is not None
    run = create_run(tmp_path / "run", data, unbroken.plan.settings, ProcessGroup(), small_encoder)
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, data, ProcessGroup(), interrupt)
    train_main_rank(Run(run.folder, small_encoder), data, ProcessGroup())
    assert np.array_equal(last_weights(run), last_weights(unbroken))
    assert "history.gru.weight_hh_l0" in run.load_weights(last_checkpoint(run))


def test_the_burn_in_sets_the_state_and_takes_no_gradient():
    torch.manual_seed(0)
    encoder = RecurrentEncoder(History(steps=3, encoder="gru", burn_in=2), slot_width=1)
    slots = torch.ones(1, 3, requires_grad=True)
    encoder(slots).sum().backward()
    assert (slots.grad[0] != 0).tolist() == [False, False, True]
    assert not torch.allclose(encoder(slots), encoder(torch.tensor([[-5.0, 1, 1]])))


def test_init_keeps_the_history_and_refuses_another(data, tmp_path):
    earlier = trained(tmp_path / "run", data, {"history.steps": 2, "training.steps": 1})
    earlier.save_choice(last_checkpoint(earlier))
    plan = plan_offline(data, rl.Settings(), ProcessGroup(), earlier).plan
    assert (plan.settings.history.steps, plan.format_version) == (2, 2)
    with pytest.raises(rl.InputError, match=r"history\.steps is 2, not 3"):
        plan_offline(data, rl.Settings(history={"steps": 3}), ProcessGroup(), earlier)


def test_a_run_without_history_is_stored_as_before(data):
    plan = plan_offline(data, rl.Settings(), ProcessGroup()).plan
    assert plan.format_version == plan.normalization.format_version == 1
    assert '"history"' not in plan.model_dump_json()
    assert "reward" not in plan.normalization.model_dump()


@pytest.mark.parametrize("noise", [0, 1])
def test_with_a_history_the_factored_learner_is_tried_and_preferred_if_rewards_vary(
    noise, tmp_path
):
    logs = rl.collect("CartPole-v1", 1000)
    logs["reward"] += noise * np.random.default_rng(0).normal(size=len(logs))
    data = prepare(logs, tmp_path / "transitions")

    def algorithms(**settings):
        plan = plan_offline(data, rl.Settings(**settings), ProcessGroup()).plan
        return [recipe.algorithm for recipe in plan.recipes]

    assert algorithms() == ["dqn", "dqn"]
    expected = ["factored", "dqn", "dqn"] if noise else ["dqn", "dqn", "factored"]
    assert algorithms(history={"steps": 2}) == expected
    assert algorithms(history={"steps": 2}, algorithm="dqn") == ["dqn", "dqn"]


@pytest.mark.parametrize(("rows", "steps"), [(1000, 2000), (70_000, 5000), (2_560_000, 20_000)])
def test_a_stack_trains_for_fewer_steps_but_still_sees_all_rows(rows, steps):
    settings = rl.Settings(algorithm="dqn", history={"steps": 2})
    sample = episodes_of(rl.collect("CartPole-v1", 200), settings)
    assert {recipe.steps for recipe in offline_recipes(settings, sample, rows)} == {steps}


def test_logs_without_earlier_steps_are_refused():
    logs = rl.collect("Recall-discrete-v0", 200).drop(columns="next_state_features")
    with pytest.raises(rl.InputError, match="no training episode has an earlier step"):
        rl.train_offline(logs, settings={"one_step": True, "history.steps": 2})


@pytest.mark.slow
def test_online_training_keeps_the_history_from_one_rollout_to_the_next(tmp_path):
    online = {"warm_up_steps": 200, "tests": 1, "report_steps": 200, "envs": 2}
    settings = QUICK | {"history.steps": 2, "online": online}
    rl.train_online("Recall-discrete-v0", tmp_path / "run", settings=settings)
    assert rl.rollout(tmp_path / "run", "Recall-discrete-v0", 50, greedy=True).mean_return == BEST


@pytest.mark.slow
def test_two_ranks_train_on_a_history(tmp_path):
    logs = rl.collect("Recall-discrete-v0", 2000)
    settings = QUICK | {"history.steps": 1, "training.device": "cpu"}
    rl.train_offline(logs, tmp_path / "run", settings=settings, devices=2)
    assert rl.rollout(tmp_path / "run", "Recall-discrete-v0", 50, greedy=True).mean_return == BEST
