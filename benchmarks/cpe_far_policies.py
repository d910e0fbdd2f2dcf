"""Verdicts on greedy policies from fitted Q iteration, which are far cheaper than training runs.

python -m benchmarks.cpe_far_policies runs/far.jsonl [--group NAME] [--trials 10] [--rows 20000]

Each trial's report is added to that file, and those that it already holds are not run again.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import cpe_held_out, cpe_pressure_worlds, cpe_worlds
from benchmarks.cpe_accuracy import Result, run
from benchmarks.cpe_problems import Trial
from benchmarks.cpe_verdicts import run_trials, show_verdicts
from reagent_lite.cpe import markov

Families = dict[str, Callable[..., Trial]]
"""Each takes a seed and `rows`."""


def _pressure(names: dict[str, cpe_pressure_worlds.Family]) -> Families:
    return {f"pressure: {name}": partial(cpe_pressure_worlds.trial, name) for name in names}


def _held_out_markov(suffix: str, floor: float) -> Families:
    return {
        name + suffix: partial(cpe_worlds.learned, partial(make, floor=floor))
        for name, make in cpe_held_out.MARKOV.items()
    }


GROUPS: dict[str, Families] = {
    "hidden-held-out": cpe_held_out.HIDDEN,
    "hidden-tuned": cpe_worlds.HIDDEN | _pressure(cpe_pressure_worlds.HIDDEN),
    "markov-held-out": _held_out_markov("", floor=0.1),
    "markov-tuned": cpe_worlds.MARKOV | _pressure(cpe_pressure_worlds.CLEAN),
    "narrow": cpe_worlds.NARROW | _pressure(cpe_pressure_worlds.NARROW),
}
FAMILIES = {name: make for group in GROUPS.values() for name, make in group.items()}
SLOW = {"states that the logs never reach", "pressure: stock, continuous features"}
"""These need trees in place of a table even before a refit, and get a third of the trials."""


def run_unless_ruled_out(trial: Trial) -> Result:
    """As `run`, but with the slow refit only where it could end in a wrong `ship`.

    It cannot if the policy is truly better, or if the first check has an estimate of the bias that
    lowers the lift to 0 or less. Either that estimate stays in the stress test, or the refitted
    model's own lift is lower still, and enters it. So the count of wrong `ship` is exact, but power
    and coverage are not those of the default settings.
    """
    examine, findings = markov._examine, []

    def spy(*arguments: Any) -> markov.Findings:
        findings.append(examine(*arguments))
        return findings[-1]

    with patch.object(markov, "_examine", spy):
        result = run(replace(trial, settings=trial.settings | {"cpe.max_history_steps": 0}))
    check = result.report.diagnostics.markov
    if check is None or check.passed or result.true_lift >= 0:
        return result
    lowest = markov._lift(findings[0].measured).min()
    return result if lowest <= 0 and lowest < markov._lift(findings[0].plain) else run(trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--trials", type=int, default=10, help="of each family")
    parser.add_argument("--rows", type=int, default=cpe_worlds.TEST_ROWS, help="of each trial")
    parser.add_argument("--seed", type=int, default=2000, help="lower ones were tuned on")
    parser.add_argument(
        "--skip-ruled-out",
        action="store_true",
        help="skip the refits that cannot end in a wrong `ship`; measures only those",
    )
    options = parser.parse_args()
    judge = run_unless_ruled_out if options.skip_ruled_out else run

    def trial(family: str, seed: int) -> Result:
        return judge(FAMILIES[family](seed, rows=options.rows))

    # Families that share a seed would share their visible world, and so not be independent.
    trials = [
        (group, family, options.seed + 1001 * index + number)
        for number in range(options.trials)
        for group in options.group
        for index, family in enumerate(GROUPS[group])
        if family not in SLOW or 3 * number < options.trials
    ]
    show_verdicts(run_trials(options.file, trials, trial))


if __name__ == "__main__":
    main()
