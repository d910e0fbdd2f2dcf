"""Small logs with known truths, and the shortest ways to evaluate on them."""

import numpy as np

from benchmarks.cpe_accuracy import as_arrays
from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.cpe.assess import Context, assess
from reagent_lite.envs.finite import random_mdp
from reagent_lite.settings import load_settings

GAMMA = 0.9
MDP = random_mdp(1, states=6, actions=3, mean_length=5)
LOGGER = MDP.uniform_policy()
BEST = MDP.best_policy(GAMMA)
BETTER = 0.7 * LOGGER + 0.3 * BEST
WORSE = 1.3 * LOGGER - 0.3 * BEST


def logs_for(target, *, mdp=MDP, logger=LOGGER, episodes=2000, **options):
    """Logs with the target's probabilities in the column `target`."""
    logs = mdp.logs(logger, episodes=episodes, **options).drop_columns("action_probabilities")
    return with_column(logs, "target", mdp.column(target, states_in(logs)))


def report_on(logs, settings=None):
    """The report without the timeline and the page, for tests that are about neither."""
    episodes, target, normalization = as_arrays(logs)
    settings = load_settings({"gamma": GAMMA} | (settings or {}))
    everything = np.ones(len(episodes), dtype=bool)
    return assess(episodes, everything, [target], normalization, settings, Context())


def codes(report):
    """The reasons that force hold."""
    return {reason.code for reason in report.reasons if reason.blocks}


def near(interval, truth, errors=3.5):
    """Within so many standard errors: a seeded test must not hang on the one time in twenty."""
    return abs(interval.value - truth) <= errors * (interval.high - interval.low) / 3.92
