"""Trials' verdicts, kept in a file as they come, and the table that sums them up."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from benchmarks.cpe_accuracy import Result, covers, show


class Record(BaseModel):
    group: str
    family: str
    seed: int
    result: Result
    cpu_seconds: float


def run_trials(
    file: Path, trials: Iterable[tuple[str, str, int]], run: Callable[[str, int], Result]
) -> list[Record]:
    """Run each (group, family, seed) that the file lacks, and return all that it then holds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    records = [Record.model_validate_json(line) for line in file.read_text().splitlines()]
    done = {(each.group, each.family, each.seed) for each in records}
    for group, family, seed in trials:
        if (group, family, seed) in done:
            continue
        began = time.process_time()
        result = run(family, seed)
        seconds = time.process_time() - began
        record = Record(group=group, family=family, seed=seed, result=result, cpu_seconds=seconds)
        records.append(record)
        with file.open("a") as lines:
            print(record.model_dump_json(), file=lines)
    return records


def show_verdicts(records: Sequence[Record]) -> None:
    """A table for each group, with a row for each family."""
    heading = [
        "trials",
        "`ship`, of true lifts of 20% or more",
        "`ship`, of truly worse policies",
        "the same by plain MDR",
        "headline covers, where no check fails",
        "of those, after a refit",
    ]
    for group in dict.fromkeys(each.group for each in records):
        families: dict[str, list[Result]] = {}
        for each in records:
            if each.group == group:
                families.setdefault(each.family, []).append(each.result)
        families["all"] = [result for results in families.values() for result in results]
        show([group, *heading], ([name, *_row(results)] for name, results in families.items()))
    print(f"\n{sum(each.cpu_seconds for each in records):.0f} CPU seconds")


def _row(results: Sequence[Result]) -> list[object]:
    better = [r for r in results if r.true_lift >= 0.2 * abs(r.truth - r.true_lift)]
    worse = [r for r in results if r.true_lift < 0]
    sound = [r for r in results if r.passes]
    refitted = [r for r in sound if (check := r.report.diagnostics.markov) and check.history_steps]
    return [
        len(results),
        _count(r.report.verdict == "ship" for r in better),
        _count(r.report.verdict == "ship" for r in worse),
        _count(map(_plain_mdr_would_ship, worse)),
        _count(covers(r.report.headline, r.truth) for r in sound),
        _count(covers(r.report.headline, r.truth) for r in refitted),
    ]


def _plain_mdr_would_ship(result: Result) -> bool:
    """Its interval is above the logged return's. After a refit it has the history features too."""
    plain = result.report.estimates["mdr"]
    return plain is not None and plain.low > result.report.logged.high


def _count(flags: Iterable[bool]) -> str:
    counted = list(flags)
    return f"{sum(counted)} of {len(counted)}" if counted else "-"
