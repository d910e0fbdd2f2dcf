"""Small logs with known truths, and the shortest ways to evaluate on them."""

import numpy as np

from benchmarks.cpe_accuracy import report_on_arrays
from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.bundle.manifest import TrainedOn, write_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.seen import record_seen
from reagent_lite.envs.finite import random_mdp
from reagent_lite.timeline import open_transitions
from tests.envs.bundles import linear_bundle, schema

GAMMA = 0.9
MDP = random_mdp(1, states=6, actions=3, mean_length=5)
BEHAVIOR = MDP.uniform_policy()
BEST = MDP.best_policy(GAMMA)
BETTER = 0.7 * BEHAVIOR + 0.3 * BEST
WORSE = 1.3 * BEHAVIOR - 0.3 * BEST


def logs_for(target, *, mdp=MDP, behavior=BEHAVIOR, episodes=2000, **options):
    """Logs with the target's probabilities in the column `target`."""
    logs = mdp.logs(behavior, episodes=episodes, **options).drop_columns("action_probabilities")
    return with_column(logs, "target", mdp.column(target, states_in(logs)))


def report_on(logs, settings=None):
    """The report without the timeline and the page, for tests that are about neither."""
    return report_on_arrays(logs, {"gamma": GAMMA} | (settings or {}))


def bundle_at(folder, actions="012", epsilon=0.6):
    """Prefers its first action in the low states and its last in the high ones."""
    weights, bias = [np.arange(len(actions))], -2.5 * np.arange(len(actions))
    inputs = schema(["state"], actions=actions)
    return linear_bundle(folder, inputs, weights, bias, gamma=GAMMA, epsilon=epsilon)


def seen_in(logs, settings=None):
    with open_transitions(logs, settings) as transitions:
        dataset = Dataset(transitions)
        return record_seen(dataset, np.ones(len(dataset), dtype=bool))


def trained_bundle(folder, seen):
    plain = Bundle(bundle_at(folder))
    write_bundle(
        folder,
        plain.read("policy.onnx"),
        **{
            key: getattr(plain.manifest, key)
            for key in ("inputs", "exploration", "algorithm", "gamma")
        },
        trained_on=TrainedOn(fingerprint="f", split={}, episodes={}),
        seen=seen,
    )
    return folder


def codes(report):
    """The reasons that force hold."""
    return {reason.code for reason in report.reasons if reason.blocks}


def near(interval, truth, tolerance):
    """The value is within the tolerance, and the interval no wider than the range that allows.

    A test states its own tolerance: about 3.5 standard errors of a sound estimate on its logs.
    """
    width = interval.high - interval.low
    return abs(interval.value - truth) <= tolerance and width <= 2 * tolerance
