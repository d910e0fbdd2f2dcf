"""How often the evaluation's intervals cover the truth, and how often its verdict is right.

python -m benchmarks.cpe_accuracy [coverage] [null] [power]
"""

import argparse
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.cpe_problems import FAMILIES, KINDS, Trial, finite, four_errors_better, with_column
from reagent_lite.arrays import Floats
from reagent_lite.cpe.assess import Logs, TargetPolicy, assess
from reagent_lite.cpe.clock import Clock
from reagent_lite.cpe.estimators import ESTIMATORS
from reagent_lite.cpe.report import Interval, Report
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.encode import is_text
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization, fit_table
from reagent_lite.pipeline.evaluate import evaluate
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import TableSchema


@dataclass(frozen=True)
class Result:
    report: Report
    truth: float
    true_lift: float

    @property
    def passes(self) -> bool:
        """No diagnostic fails. A lift too small to tell is no failed diagnostic."""
        return not any(r.blocks and r.code != "lift_uncertain" for r in self.report.reasons)

    @property
    def wrong(self) -> bool:
        tie = 1e-9 * abs(self.truth)
        return {"ship": self.true_lift <= tie, "reject": self.true_lift >= -tie}.get(
            self.report.verdict, False
        )


def as_arrays(logs: pa.Table) -> tuple[Episodes, Floats, Normalization]:
    """The episodes and the target, without the timeline: these logs are already in order."""
    last = np.append(logs["sequence_number"].to_numpy()[1:] == 0, True)
    states = logs["state_features"].type
    logs = with_column(logs, "truncated", last & ~logs["terminal"].to_numpy())
    logs = with_column(logs, "began_earlier", np.zeros(len(logs), dtype=bool))
    logs = with_column(logs, "time_diff", np.ones(len(logs)))
    logs = with_column(logs, "next_state_features", pa.nulls(len(logs), states))
    schema = TableSchema(
        action_kind="discrete",
        state_features={f.name: "text" if is_text(f.type) else "number" for f in states},
        actions=sorted(pc.unique(pc.list_flatten(logs["possible_actions"])).to_pylist()),
    )
    normalization = fit_table(logs, schema)
    target = pc.list_flatten(logs["target"]).to_numpy()
    return to_episodes(logs, normalization.inputs), target, normalization


def report_on_arrays(logs: pa.Table, settings: SettingsLike) -> Report:
    """The report on the column `target`, without the timeline."""
    episodes, target, normalization = as_arrays(logs)
    order = np.arange(len(episodes), dtype=np.float64)  # as `evaluate` finds it in mdp_id
    clock = Clock("mdp_id", False, order, order[episodes.episode_of_row], None)
    everything = Logs(episodes, np.ones(len(episodes), dtype=bool), normalization, clock=clock)
    return next(assess(everything, [TargetPolicy(target)], None, load_settings(settings))).report


def run(trial: Trial, *, whole_command: bool = False) -> Result:
    if whole_command:
        report = evaluate(
            trial.logs, target_column="target", baseline="logged", settings=trial.settings
        )
    else:
        report = report_on_arrays(trial.logs, trial.settings)
    return Result(report, trial.truth, trial.truth - trial.logged_truth)


def covers(interval: Interval | None, truth: float) -> bool:
    slack = 1e-9 * max(abs(truth), 1)
    return interval is not None and interval.low - slack <= truth <= interval.high + slack


def error(interval: Interval | None, truth: float) -> float:
    return abs(interval.value / truth - 1) if interval else np.inf


def share(flags: Iterable[bool]) -> str:
    counted = list(flags)
    return f"{np.mean(counted):.0%}" if counted else "-"


def median(numbers: Iterable[float]) -> str:
    listed = list(numbers)
    return f"{np.median(listed):.1%}" if listed else "-"


def show(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(heading)} |\n|{' --- |' * len(heading)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def coverage(families: Sequence[str], seeds: range, whole_commands: int) -> None:
    found: dict[str, list[Result]] = {}

    def headline_row(name: str) -> list[object]:
        slow = name.startswith(("notification", "CartPole"))
        results = found[name] = [
            run(FAMILIES[name](seed, KINDS[seed % 3]), whole_command=number < whole_commands)
            for number, seed in enumerate(seeds[: len(seeds) // (5 if slow else 1)])
        ]
        sound = [each for each in results if each.passes]
        headlines = [(each.report.headline, each.truth) for each in sound]
        return [
            name,
            len(results),
            len(sound),
            share(covers(*each) for each in headlines),
            share(covers(each.report.lift, each.true_lift) for each in sound),
            median((each.high - each.low) / abs(truth) for each, truth in headlines if each),
            share(each.report.verdict == "hold" for each in results),
            sum(each.wrong for each in results),
        ]

    heading = ["family", "trials", "no diagnostic fails", "of those, headline covers"]
    heading += ["lift covers", "median width", "hold, of all", "wrong verdicts"]
    show(heading, map(headline_row, families))

    def cell(results: list[Result], estimator: str) -> str:
        pairs = [(each.report.estimates[estimator], each.truth) for each in results]
        return (
            f"{median(error(*pair) for pair in pairs)} ({share(covers(*pair) for pair in pairs)})"
        )

    rows = (
        [name, *(cell(results, each) for each in ESTIMATORS)] for name, results in found.items()
    )
    show(["median error (coverage), all trials", *map(str.upper, ESTIMATORS)], rows)


def null(seeds: range) -> None:
    """Another policy with the behavior policy's true value, on logs small enough to be hard."""
    kinds = [{}, {"end_only": True}, {"shift": -3.0}, {"evenness": 0.5}, {"cut": 12, "gamma": 0.85}]
    results = [
        run(
            finite(
                seed,
                "equal",
                episodes=800,
                mean_length=6.0,
                distances=(0.05, 0.3),
                **kinds[seed % 5],
            )
        )
        for seed in seeds
    ]
    verdicts = [each.report.verdict for each in results]
    rates = [f"{verdicts.count(name) / len(results):.1%}" for name in ("ship", "reject")]
    row = [len(results), sum(each.passes for each in results), *rates]
    show(["equal value: trials", "no diagnostic fails", "ship", "reject"], [row])


def power(seeds: range) -> None:
    results = [run(four_errors_better(seed)) for seed in seeds]
    sized = [(each.report.diagnostics.effective_sample_size or 0, each) for each in results]
    rows = []
    for least, most in ((500, 1500), (1500, 5001), (500, 5001)):
        chosen = [each for size, each in sized if least <= size < most]
        errors = median(error(each.report.headline, each.truth) for each in chosen)
        ships = share(each.report.verdict == "ship" for each in chosen)
        rows.append([f"{least:,} to {min(most, 5000):,}", len(chosen), errors, ships])
    show(["effective sample size", "trials", "median error", "ship, at four errors"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["coverage", "null", "power"])
    parser.add_argument("--family", action="append", choices=list(FAMILIES))
    parser.add_argument("--trials", type=int, default=120, help="of each finite family")
    parser.add_argument("--whole", type=int, default=5, help="of those, through `evaluate`")
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial")
    options = parser.parse_args()
    first, began = options.seed, time.process_time()
    if "coverage" in options.parts:
        coverage(
            options.family or list(FAMILIES), range(first, first + options.trials), options.whole
        )
    if "null" in options.parts:
        null(range(first, first + 1000))
    if "power" in options.parts:
        power(range(first, first + 150))
    print(f"\n{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
