"""How often `inspect` gives the right verdict, and how long it takes.

    python -m benchmarks.inspect_verdicts [--seeds 20] [--rows 50000]

For each verdict, each seed takes the next of its problems, and draws the kind of action, the
behavior policy, whether propensities are logged, and whether a leak is planted.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.inspect_problems import NOISE, PROBLEMS, Logging, make_logs
from reagent_lite.pipeline.inspect import inspect

VERDICTS = ("sequential", "bandit", "no_signal")


def draw_logging(rng: np.random.Generator) -> Logging:
    return Logging(
        actions=("two", "five", "parametric", "continuous")[rng.integers(4)],
        follows=rng.random() < 0.75,
        propensities=rng.random() < 0.5,
        leak=(None, None, 0.0, 0.2)[rng.integers(4)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    lines = []
    for kind, verdict in enumerate(VERDICTS):
        names = [name for name, problem in PROBLEMS.items() if problem.verdict == verdict]
        counts: Counter[str] = Counter()
        seconds, noise = [], 0.0
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            name = names[seed % len(names)]
            logging = draw_logging(np.random.default_rng([kind, seed]))
            logs = make_logs(PROBLEMS[name], logging, options.rows, seed)
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                found = inspect(logs, Path(folder), settings={"seed": seed})
                seconds.append(time.process_time() - start)
            flagged = {feature for feature, each in found.features.items() if each.leaks}
            counts["right"] += found.verdict == verdict
            counts["planted"] += logging.leak is not None
            counts["flagged"] += "leak" in flagged
            counts["false"] += len(flagged - {"leak"})
            for each in map(found.features.__getitem__, NOISE):
                noise = max(noise, each.importance, each.action_sensitivity)
            print(
                f"{verdict} {seed}: {found.verdict} {sorted(flagged)} ({name}, {logging})",
                flush=True,
            )
        lines.append(
            f"| `{verdict}` | {counts['right']} of {options.seeds} "
            f"| {counts['flagged']} of {counts['planted']} | {counts['false']} | {noise:.4f} "
            f"| {np.median(seconds):.1f} | {max(seconds):.1f} |"
        )
    print(
        "\n| truth | right verdicts | leaks flagged | false leaks | highest score of noise "
        "| median CPU s | longest |"
    )
    print("| --- " * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
