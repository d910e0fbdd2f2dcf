"""How often honest but misleading logs get `ship`, and how often their clean twins do.

python -m benchmarks.cpe_traps [TRAP ...]
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import reagent_lite as rl
from benchmarks.cpe_accuracy import covers, share, show
from benchmarks.cpe_traps_logs import TRAPS, Case

HEADING = [
    "trap",
    "true lift",
    "reported",
    "ship",
    "commonest reason",
    "twin: true lift",
    "reported",
    "ship",
    "covers",
]


def report_on(case: Case) -> rl.Report:
    with tempfile.TemporaryDirectory() as folder:
        return case.evaluate(Path(folder))


def columns(name: str, trap: bool, seeds: range) -> list[object]:
    truth = TRAPS[name](seeds[0], trap).true_lift
    reports = [report_on(TRAPS[name](seed, trap)) for seed in seeds]
    lifts = [report.lift.value for report in reports if report.lift]
    shipped = sum(report.verdict == "ship" for report in reports)
    cells = ["-" if np.isnan(truth) else f"{truth:+.3f}", f"{np.median(lifts):+.3f}"]
    cells.append(f"{shipped} of {len(seeds)}")
    if trap:
        codes = Counter(each.code for report in reports for each in report.reasons)
        causes = [code for code, _ in codes.most_common() if not code.startswith("lift_un")]
        return [*cells, f"`{causes[0]}`" if causes else "-"]
    return [*cells, "-" if np.isnan(truth) else share(covers(r.lift, truth) for r in reports)]


def row(name: str, seed: int, trials: int) -> list[object]:
    if TRAPS[name](seed, True).training_logs is not None:
        trials //= 4  # each one trains a policy
    of_trap, of_twin = (range(seed, seed + max(count, 1)) for count in (trials, trials // 2))
    return [f"`{name}`", *columns(name, True, of_trap), *columns(name, False, of_twin)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traps", nargs="*", default=list(TRAPS))
    parser.add_argument("--trials", type=int, default=40, help="of a trap; its twin gets half")
    parser.add_argument("--seed", type=int, default=1000, help="those below 100 were tuned on")
    options, began = parser.parse_args(), time.process_time()
    logging.getLogger("reagent_lite").setLevel(logging.ERROR)
    show(HEADING, (row(name, options.seed, options.trials) for name in options.traps))
    print(f"\n{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
