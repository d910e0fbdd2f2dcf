"""What each uncited adjustment in `cpe/intervals.py` is for: the same trials with and without it.

python -m benchmarks.cpe_ablation
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks import cpe_pressure_worlds
from benchmarks.cpe_accuracy import as_arrays, covers, share, show
from benchmarks.cpe_problems import FAMILIES, KINDS, Kind, Trial, cartpole_under, finite
from benchmarks.cpe_worlds import HIDDEN
from reagent_lite.cpe import intervals, outcomes
from reagent_lite.cpe.behavior import find_propensities
from reagent_lite.cpe.markov import check_and_refit
from reagent_lite.cpe.problem import build_problem
from reagent_lite.cpe.selection import choose, score_policies
from reagent_lite.settings import load_settings


@dataclass(frozen=True)
class Study:
    make: Callable[[int, Kind], Trial]
    trials: int
    adjustments: dict[str, str]
    """For each adjustment, the estimator whose interval is checked."""


STUDIES = {
    "rare clicks": Study(
        FAMILIES["rare clicks, 34 actions"],
        200,
        {"rare_event_variance": "wdr", "residual_bias_variance": "dm"},
    ),
    "hidden state": Study(FAMILIES["hidden state"], 100, {"covering": "magic"}),
    "hidden state, truncated": Study(
        partial(finite, hidden=True, cut=8, mean_length=40.0, gamma=0.85),
        100,
        {"bootstrap_drift_variance": "wdr"},
    ),
    "hidden stock that ends episodes": Study(
        lambda seed, _: HIDDEN["stock that ends episodes"](seed),
        60,
        {"memory_remainder_variance": "mdr_memory"},
    ),
    "hidden type that actions change": Study(
        lambda seed, _: cpe_pressure_worlds.trial("lasting type, changed by actions", seed, 20_000),
        40,
        {"stress_range": "mdr_memory"},
    ),
    "CartPole, truncated": Study(
        FAMILIES["CartPole, truncated"],
        15,
        {"aggregation_error": "wdr", "residual_bias_variance": "dm"},
    ),
    "CartPole, far from the behavior policy": Study(
        FAMILIES["CartPole, far from the behavior policy"], 15, {"residual_bias_variance": "dm"}
    ),
}


def switched_off(adjustment: str) -> Callable[..., object]:
    if adjustment in ("covering", "stress_range"):
        return lambda interval, *_: interval
    return lambda *_: 0.0


def run(study: Study, trial: Trial) -> Iterator[tuple[bool, bool, float]]:
    """For each adjustment: the truth is covered with it, and without, and the ratio of widths."""
    episodes, target, normalization = as_arrays(trial.logs)
    settings, scored = load_settings(trial.settings), np.ones(len(episodes), dtype=bool)
    problem = build_problem(episodes, scored, [target], normalization, settings)
    propensities = find_propensities(problem, settings)
    fitted = outcomes.fit_policies(problem, propensities, settings)
    checked = check_and_refit(*fitted, propensities, settings, may_refit=False)

    def estimates() -> dict:
        found = outcomes.estimate_signal(checked.targets, checked.behavior)
        return outcomes.outcome(problem, found, None, "", 1).estimates

    with_all = estimates()
    for adjustment, estimator in study.adjustments.items():
        with patch.object(intervals, adjustment, switched_off(adjustment)):
            on, off = with_all[estimator], estimates()[estimator]
        ratio = (on.high - on.low) / (off.high - off.low)
        yield covers(on, trial.truth), covers(off, trial.truth), ratio


def coverage_rows(name: str, first_seed: int) -> Iterator[list[object]]:
    study = STUDIES[name]
    seeds = range(first_seed, first_seed + study.trials)
    results = np.array([list(run(study, study.make(seed, KINDS[seed % 3]))) for seed in seeds])
    for index, (adjustment, estimator) in enumerate(study.adjustments.items()):
        on, off, ratio = results[:, index].T
        labels = [f"`{adjustment}`", f"{estimator.upper()}, {name}", study.trials]
        yield [*labels, share(on), share(off), f"{np.median(ratio):.2f}"]


def selection_row(seeds: range) -> list[object]:
    """An expert's logs, and a rival that always pushes right, and so falls within ten steps."""
    on, off = [], []
    for seed in seeds:
        logs = cartpole_under((0.95, 0), (0.99, 0), 100, seed, 300)
        episodes, expert, normalization = as_arrays(logs)
        policies = [expert, np.tile([0.0, 1.0], len(episodes.states))]
        validation = np.arange(len(episodes)) % 4 == 0
        scores = score_policies(episodes, validation, policies, normalization, load_settings())
        without = [replace(s, allowance=0.0, low=s.low and s.low + s.allowance) for s in scores]
        for right, (first, rival) in ((on, scores), (off, without)):
            right.append(choose([first, rival]) == 0 and (rival.low or 0) < (first.low or 0))
    return [
        "the allowance for coverage",
        "CartPole, by an expert",
        len(seeds),
        share(on),
        share(off),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=[*STUDIES, "selection"])
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial")
    options, began = parser.parse_args(), time.process_time()
    names = [name for name in options.studies if name != "selection"]
    heading = ["adjustment", "estimator and problem", "trials", "covers with it", "without"]
    rows = (row for name in names for row in coverage_rows(name, options.seed))
    show([*heading, "median ratio of widths"], rows)
    if "selection" in options.studies:
        heading = ["adjustment", "logs", "trials", "the expert ranks first with it", "without"]
        show(heading, [selection_row(range(options.seed, options.seed + 8))])
    print(f"\n{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
