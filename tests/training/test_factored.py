"""The factored learner finds the gain in each part of Q, and departs only on evidence."""

import numpy as np
import pyarrow as pa
import pytest

import reagent_lite as rl
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import encode_features
from reagent_lite.envs.finite import FiniteMdp
from reagent_lite.settings import load_settings
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.factored.horseshoe import sample_posterior
from reagent_lite.training.factored.moments import Moments
from reagent_lite.training.offline import train_main_rank
from reagent_lite.training.planning import logged_action_space, plan_offline
from reagent_lite.training.recipes import offline_recipes
from reagent_lite.training.run import Run
from reagent_lite.training.search import search_space
from tests.history.problems import episodes_of
from tests.training.encoders import regularized
from tests.training.problems import QUICK, create_run, last_checkpoint, prepare, trained

FACTORED = {"algorithm": "factored", "training.steps": 120, "training.block": 2}
ONE_STEP = {"one_step": True}


def best_actions(run, **features):
    """The action that the run's last checkpoint ranks first, in each of these states."""
    policy = run.policy(last_checkpoint(run))
    schema = policy.inputs.schema
    records = pa.StructArray.from_arrays([pa.array(v) for v in features.values()], list(features))
    states = encode_features(records, schema.state_features)
    [scores] = policy.outputs(states, schema.action_space.all_actions(len(states)))
    return [schema.actions[index] for index in scores.reshape(len(states), -1).argmax(1)]


def one_step_logs(kind, names, probabilities, click_rates, rng):
    """`probabilities` and `click_rates` are [rows, actions]."""
    rows = np.arange(len(kind))
    action = (probabilities.cumsum(1)[:, :-1] < rng.random((len(kind), 1))).sum(1)
    return pa.table(
        {
            "state_features": pa.StructArray.from_arrays([kind], ["kind"]),
            "action": np.take(names, action),
            "action_probability": probabilities[rows, action],
            "reward": (rng.random(len(kind)) < click_rates[rows, action]).astype(float),
        }
    )


def exploring_logs(rows=30_000):
    """The usual action is best for x. For y the other one is, and it is tried 5% of the time."""
    rng = np.random.default_rng(0)
    kind = rng.choice(["x", "y"], rows)
    rates = np.where((kind == "y")[:, None], [0.1, 0.18], [0.1, 0.04])
    return one_step_logs(kind, ["usual", "other"], np.tile([0.95, 0.05], (rows, 1)), rates, rng)


@pytest.fixture(scope="module")
def exploring(tmp_path_factory):
    return prepare(exploring_logs(), tmp_path_factory.mktemp("exploring"), ONE_STEP)


def test_a_little_exploration_is_enough_to_depart_where_it_pays(exploring, tmp_path):
    run = trained(tmp_path, exploring, FACTORED)
    assert best_actions(run, kind=["x", "y"]) == ["usual", "other"]


@pytest.mark.parametrize(
    "before", [[0.85, 0.15], [0.9, 0.05, 0.025, 0.025]], ids=["two actions", "four actions"]
)
def test_propensities_correct_for_a_behavior_policy_that_drifted(before, tmp_path):
    """The base rate fell as `new` took over, so its plain mean is the lowest, though it is best."""
    rng, rows = np.random.default_rng(1), 40_000
    late = (np.arange(rows) >= rows / 2)[:, None]
    after = [before[1], before[0], *before[2:]]
    rates = np.where(late, 0.1, 0.6) + np.array([0, 0.08, 0, 0])[: len(before)]
    names = ["old", "new", "third", "fourth"][: len(before)]
    kind = rng.choice(["x", "y"], rows)
    logs = one_step_logs(kind, names, np.where(late, after, before), rates, rng)
    run = trained(tmp_path / "run", prepare(logs, tmp_path / "logs", ONE_STEP), FACTORED)
    assert best_actions(run, kind=["x", "y"]) == ["new", "new"]


def test_row_weights_undo_down_sampling(tmp_path):
    """Only `risky` has its failures down-sampled, so unweighted it looks the better by far."""
    rng, rows = np.random.default_rng(2), 12_000
    rates, halves = np.tile([0.4, 0.25], (rows, 1)), np.full((rows, 2), 0.5)
    logs = one_step_logs(rng.choice(["x", "y"], rows), ["safe", "risky"], halves, rates, rng)
    sampled = (logs["action"].to_numpy() == "risky") & (logs["reward"].to_numpy() == 0)
    logs = logs.append_column("weight", pa.array(np.where(sampled, 10.0, 1.0)))
    logs = logs.filter(~sampled | (rng.random(rows) < 0.1))
    data = prepare(logs, tmp_path / "logs", ONE_STEP | {"columns.weight": "weight"})
    assert best_actions(trained(tmp_path / "run", data, FACTORED), kind=["x", "y"]) == ["safe"] * 2


def test_without_evidence_the_policy_keeps_to_the_rule(tmp_path):
    """All actions are alike, and the third is possible but never taken."""
    rng, rows = np.random.default_rng(3), 6000
    kind = rng.choice(["x", "y"], rows)
    probabilities = np.where((kind == "x")[:, None], [0.95, 0.05], [0.05, 0.95])
    logs = one_step_logs(kind, ["a", "b"], probabilities, np.full((rows, 2), 0.3), rng)
    logs = logs.append_column("possible_actions", pa.array([["a", "b", "untried"]] * rows))
    run = trained(tmp_path / "run", prepare(logs, tmp_path / "logs", ONE_STEP), FACTORED)
    assert best_actions(run, kind=["x", "y"]) == ["a", "b"]


def noisy_logs(effect, rows=12_000):
    """`other` is tried 10% of the time, and its effect depends on two of four numbers."""
    rng = np.random.default_rng(5)
    x = rng.normal(size=(4, rows))
    tries = rng.random(rows) < 0.1
    return pa.table(
        {
            "state_features": pa.StructArray.from_arrays(x, list("wxyz")),
            "action": np.where(tries, "other", "usual"),
            "action_probability": np.where(tries, 0.1, 0.9),
            "reward": x[0] + tries * effect(x[1], x[2]) + rng.normal(size=rows),
        }
    )


def test_an_effect_that_only_two_features_together_show_is_found(tmp_path):
    data = prepare(noisy_logs(lambda x, y: 0.5 * x * y - 0.1), tmp_path / "logs", ONE_STEP)
    run = trained(tmp_path / "run", data, FACTORED | {"training.steps": 40})
    corners = {"x": [1.0, 1, -1, -1], "y": [1.0, -1, 1, -1], "w": [0.0] * 4, "z": [0.0] * 4}
    assert best_actions(run, **corners) == ["other", "usual", "usual", "other"]


def test_a_small_harm_in_much_noise_is_not_taken_for_a_gain_anywhere(tmp_path):
    data = prepare(noisy_logs(lambda x, y: -0.03), tmp_path / "logs", ONE_STEP)
    run = trained(tmp_path / "run", data, FACTORED)
    states = dict(zip("wxyz", np.random.default_rng(0).normal(size=(4, 500)), strict=True))
    assert best_actions(run, **states).count("other") < 10


def two_states(rewards, endings, next_state):
    """Each argument is [states, actions]. Episodes start in either state."""
    mask, start = np.ones((2, 2), dtype=bool), np.full(2, 0.5)
    return FiniteMdp(np.eye(2)[next_state], np.array(rewards), np.array(endings), mask, start)


STAY = [[0, 0], [1, 1]]
GAINS = {  # the rule takes action 0, and action 1 is better in state 0 alone
    "reward": two_states([[1, 1.5], [1, 0.5]], [[0.2, 0.2], [0.2, 0.2]], STAY),
    "ending": two_states([[1, 0.9], [1, 0.5]], [[0.3, 0.05], [0.2, 0.2]], STAY),
    "next value": two_states([[1, 0.5], [2, 1.5]], [[0.2, 0.2], [0.2, 0.2]], [[0, 1], [1, 1]]),
}


@pytest.mark.parametrize("gain", GAINS)
def test_the_gain_is_found_in_whichever_part_it_lies(gain, tmp_path):
    mdp = GAINS[gain]
    assert mdp.best_policy(0.9).argmax(1).tolist() == [1, 0]
    logs = mdp.logs(np.tile([0.95, 0.05], (2, 1)), rows=12_000)
    run = trained(tmp_path / "run", prepare(logs, tmp_path / "logs"), FACTORED)
    usual, other = run.plan.normalization.inputs.actions
    assert best_actions(run, state=[0, 1]) == [other, usual]


def test_a_feature_that_only_marks_past_treatment_is_not_taken_for_a_harm(tmp_path):
    """The rule treats the sick, so `treated` predicts a low value. Treatment itself pays."""
    rng, units, steps = np.random.default_rng(4), 3000, 8
    sick, treated, tables = rng.random(units) < 0.5, np.zeros(units), []
    for step in range(steps):
        symptom = rng.random(units) < np.where(sick, 0.7, 0.3)
        probability = np.where(symptom, 0.9, 0.1)
        treats = rng.random(units) < probability
        columns = {
            "mdp_id": np.arange(units).astype(str),
            "sequence_number": np.full(units, step),
            "state_features": pa.StructArray.from_arrays(
                [symptom, treated], ["symptom", "treated"]
            ),
            "action": np.where(treats, "treat", "wait"),
            "action_probability": np.where(treats, probability, 1 - probability),
            "reward": 3 - 2 * sick + 0.5 * treats,
            "terminal": np.zeros(units, dtype=bool),
        }
        tables.append(pa.table(columns))
        treated = 0.6 * treated + treats
    data = prepare(pa.concat_tables(tables), tmp_path / "logs")
    run = trained(tmp_path / "run", data, FACTORED | {"training.steps": 240})
    assert best_actions(run, symptom=[False, True], treated=[1.0, 1.0]) == ["treat", "treat"]


def test_the_horseshoe_keeps_a_clear_effect_and_shrinks_noise():
    """Each estimate has a standard error of 1, and only the first effect is not zero."""
    rng, size = np.random.default_rng(0), 100
    estimates = rng.normal(size=size)
    estimates[0] = 10
    everywhere = np.ones(size, dtype=bool)
    mean, *draws = sample_posterior(
        np.eye(size),
        estimates,
        prior_scale=np.ones(size),
        sparse=everywhere,
        pooled=everywhere,
        draws=200,
        rng=rng,
    )
    assert mean[0] == pytest.approx(10, abs=0.5)
    assert np.std(draws, axis=0)[0] == pytest.approx(1, abs=0.25)
    assert np.std(mean[1:]) < 0.25 * np.std(estimates[1:])


def test_an_interrupted_run_resumes_to_the_same_policy(exploring, tmp_path, monkeypatch):
    unbroken = trained(tmp_path / "unbroken", exploring, FACTORED)
    run = create_run(tmp_path / "run", exploring, QUICK | FACTORED, ProcessGroup())

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("reagent_lite.training.algorithms.factored.fit_effects", stop)
        train_main_rank(run, exploring, ProcessGroup())
    assert run.load_progress()[0].step == 80
    train_main_rank(Run(run.folder), exploring, ProcessGroup())
    wanted = unbroken.load_weights(last_checkpoint(unbroken))
    for name, tensor in run.load_weights(last_checkpoint(run)).items():
        assert tensor.equal(wanted[name]), name


def test_streamed_logs_are_all_read_by_the_regressions(tmp_path, monkeypatch):
    data = prepare(exploring_logs(), tmp_path / "logs", ONE_STEP)
    monkeypatch.setattr(Dataset, "spare_bytes", lambda *_: 1e6)
    read, add = [], Moments.add

    def count(moments, rows, contrast):
        read.append((moments, len(rows.terms)))
        add(moments, rows, contrast)

    monkeypatch.setattr(Moments, "add", count)
    run = trained(tmp_path / "run", data, FACTORED | {"training.steps": 40})
    rows = data.dataset.rows(data.parts.train)
    assert run.plan.buffer_rows < rows / 2
    assert sum(size for moments, size in read if moments is read[-1][0]) == rows
    assert best_actions(run, kind=["x", "y"]) == ["usual", "other"]


def test_it_learns_through_a_custom_encoder(exploring, tmp_path):
    run = trained(tmp_path, exploring, FACTORED | {"training.steps": 40}, encoder=regularized)
    assert best_actions(run, kind=["x", "y"]) == ["usual", "other"]


def test_a_warm_start_inherits_gamma_and_q_learning_starts_from_a_q_network(exploring, tmp_path):
    earlier = trained(tmp_path / "a", exploring, {"training.steps": 8, "gamma": 0.7})
    earlier.save_choice(earlier.checkpoints_by_preference()[0])

    def warm_start(**settings):
        return plan_offline(exploring, load_settings(settings), ProcessGroup(), earlier).plan

    plan = warm_start()
    assert (plan.settings.gamma, plan.recipes[0].name) == (0.7, "factored-1step")
    assert plan.format_version == 2
    settings = load_settings({"training.steps": 8})
    continued = Run.create(
        tmp_path / "b", plan_offline(exploring, settings, ProcessGroup(), earlier)
    )
    train_main_rank(continued, exploring, ProcessGroup())
    assert best_actions(continued, kind=["x", "y"]) == ["usual", "other"]
    plan = warm_start(gamma=0.5, training={"safeguard": "cql"})
    assert (plan.settings.gamma, plan.recipes[0].name) == (0.5, "dqn-1step-cql")


@pytest.mark.parametrize(
    ("settings", "algorithm"), [({}, ["factored"]), ({"training.double": False}, None)]
)
def test_a_search_varies_the_learner_that_training_would_prefer(settings, algorithm, exploring):
    settings, dataset = load_settings(settings), exploring.dataset
    preferred = plan_offline(exploring, settings, ProcessGroup()).plan.recipes[0]
    space = search_space(settings, logged_action_space(dataset), dataset.manifest, preferred)
    assert space.get("algorithm") == algorithm
    assert ("training.safeguard" in space) == (algorithm is None)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Sequential logs whose states never recur, from a uniform behavior policy."""
    data = prepare(rl.collect("CartPole-v1", 600), tmp_path_factory.mktemp("cartpole"))
    return plan_offline(data, load_settings(), ProcessGroup()).sample


@pytest.mark.parametrize(
    ("length", "rows", "preferred"),
    [(300, 70_000, "dqn-4step-bcq"), (30, 7000, "factored-1step"), (300, 10**6, "factored-1step")],
)
def test_few_long_episodes_of_a_rule_get_a_safeguard_in_its_place(length, rows, preferred):
    rng, steps = np.random.default_rng(0), np.arange(3000)
    explores = rng.random(3000) < 0.05
    logs = {
        "mdp_id": (steps // length).astype(str),
        "sequence_number": steps,
        "state_features": pa.StructArray.from_arrays([rng.normal(size=3000)], ["x"]),
        "action": np.where(explores, "other", "usual"),
        "action_probability": np.where(explores, 0.05, 0.95),
        "reward": rng.normal(size=3000),
    }
    sample = episodes_of(pa.table(logs), load_settings())
    assert offline_recipes(load_settings(), sample, rows)[0].name == preferred


def test_setting_a_recipes_n_step_gives_that_recipe(sample):
    tried = offline_recipes(load_settings(), sample, 70_000)
    assert tried[0].weight_decay != tried[1].weight_decay
    for recipe in tried:
        settings = load_settings({"training.n_step": recipe.n_step})
        assert offline_recipes(settings, sample, 70_000) == [recipe]


@pytest.mark.parametrize("algorithm", ["auto", "iql", "factored"])
def test_default_steps_sample_large_logs_at_least_once_over(algorithm, sample):
    for recipe in offline_recipes(load_settings({"algorithm": algorithm}), sample, 14_000_000):
        assert recipe.steps >= 14_000_000 // recipe.batch_size


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_default_settings_serve_the_departure(devices, tmp_path):
    settings = ONE_STEP | {"training.steps": 100, "training.candidates": 1}
    report = rl.train_offline(exploring_logs(), tmp_path, settings=settings, devices=devices)
    assert [each.recipe for each in report.training.candidates if each.chosen] == ["factored-1step"]
    served = rl.Policy(tmp_path).probabilities(pa.table({"kind": ["x", "y"]}).to_pandas())
    assert served.idxmax(axis=1).tolist() == ["usual", "other"]
