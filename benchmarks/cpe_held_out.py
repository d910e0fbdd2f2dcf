"""Verdicts on policies far from the behavior policy, on held-out problems.

python -m benchmarks.cpe_held_out [hidden] [clean] [narrow]
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks.cpe_accuracy import Result, covers, run, show
from benchmarks.cpe_held_out_problems import CLEAN, HIDDEN, NARROW, trial

PARTS = {"hidden": HIDDEN, "clean": CLEAN, "narrow": NARROW}
HEADING = [
    "trials",
    "truly worse",
    "of those, ship",
    "no check fails",
    "of those, headline covers",
    "true lift of 20% or more",
    "of those, ship",
]


def count(results: Sequence[Result], test: Callable[[Result], bool]) -> str:
    found = sum(map(test, results))
    return f"{found} ({found / len(results):.1%})" if results else "-"


def ships(result: Result) -> bool:
    return result.report.verdict == "ship"


def summary(results: Sequence[Result]) -> list[object]:
    worse = [each for each in results if each.true_lift < 0]
    sound = [each for each in results if each.passes]
    good = [each for each in results if each.true_lift >= 0.2 * abs(each.truth - each.true_lift)]
    return [
        len(results),
        len(worse),
        count(worse, ships),
        len(sound),
        count(sound, lambda each: covers(each.report.headline, each.truth)),
        len(good),
        count(good, ships),
    ]


def table(families: Sequence[str], options: argparse.Namespace) -> Iterator[list[object]]:
    def result(name: str, seed: int) -> Result:
        problem = trial(name, seed, options.rows)
        if options.no_refit:
            problem.settings["cpe"] = {"max_history_steps": 0}
        return run(problem)

    everything = []
    for name in families:
        # Continuous features need trees in place of a table, which take twenty times as long.
        trials = math.ceil(options.trials / 4) if "continuous" in name else options.trials
        results = [result(name, options.seed + number) for number in range(trials)]
        everything += results
        yield [name, *summary(results)]
    yield ["all", *summary(everything)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--trials", type=int, default=60, help="of each family")
    parser.add_argument("--rows", type=int, default=100_000, help="of each trial's logs")
    parser.add_argument("--seed", type=int, default=1000, help="that of the first trial")
    parser.add_argument(
        "--no-refit",
        action="store_true",
        help="hold if the Markov check fails, and skip the slow refit with history",
    )
    options, began = parser.parse_args(), time.process_time()
    for part in options.parts:
        show([part, *HEADING], table(list(PARTS[part]), options))
    print(f"\n{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
