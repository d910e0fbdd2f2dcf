"""Verdicts on learned policies, which are too far from the logs for per-decision weights.

python -m benchmarks.cpe_far_policies [markov] [narrow] [hidden]
"""

import argparse
import time
from collections.abc import Callable, Iterator

from benchmarks.cpe_accuracy import Result, covers, run, share, show
from benchmarks.cpe_problems import Trial
from benchmarks.cpe_worlds import HIDDEN, MARKOV, NARROW

PARTS = {"markov": MARKOV, "narrow": NARROW, "hidden": HIDDEN}
HEADING = [
    "family",
    "trials",
    "lift of 20% or more",
    "of those, ship",
    "truly worse",
    "of those, ship",
    "refitted",
    "no check fails",
    "of those, headline covers",
]


def row(name: str, results: list[Result]) -> list[object]:
    better = [r for r in results if r.true_lift >= 0.2 * abs(r.truth - r.true_lift)]
    worse = [r for r in results if r.true_lift < 0]
    sound = [r for r in results if r.passes]
    checks = [r.report.diagnostics.markov for r in results]
    return [
        name,
        len(results),
        len(better),
        share(r.report.verdict == "ship" for r in better),
        len(worse),
        sum(r.report.verdict == "ship" for r in worse),
        share(check.history_steps > 0 for check in checks if check),
        len(sound),
        share(covers(r.report.headline, r.truth) for r in sound),
    ]


def rows(families: dict[str, Callable[[int], Trial]], seeds: range) -> Iterator[list[object]]:
    everything = []
    for name, make in families.items():
        results = [run(make(seed)) for seed in seeds]
        everything += results
        yield row(name, results)
    yield row("all", everything)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--family", action="append", choices=[*MARKOV, *NARROW, *HIDDEN])
    parser.add_argument("--trials", type=int, default=20, help="of each family")
    parser.add_argument("--seed", type=int, default=1000, help="those below 100 were tuned on")
    options, began = parser.parse_args(), time.process_time()
    for part in options.parts:
        families = {n: f for n, f in PARTS[part].items() if n in (options.family or PARTS[part])}
        if families:
            show(HEADING, rows(families, range(options.seed, options.seed + options.trials)))
    print(f"\n{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
