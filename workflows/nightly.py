"""One step of the loop that retrains, gates, starts a canary and ramps. Run it on a schedule.

    reagent-lite serve deployment.yaml --log-dir served &
    python workflows/nightly.py served --deployment deployment.yaml --runs runs

The deployment file is all the state there is. While it has a candidate with a share, a run monitors
that test and applies the verdict. Otherwise it trains the next candidate.
"""

import argparse
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import reagent_lite as rl
from reagent_lite.locks import lock_file
from reagent_lite.serving.deployment import (
    Deployment,
    bundle_path,
    read_deployment,
    write_deployment,
)

FIRST_SHARE = 0.05
UNSOUND = ("sample_ratio_mismatch", "inconsistent_arms", "arms_differed_before", "split_episodes")
"""Reasons for `hold` that more traffic will not remove."""


def step(logs: Path, file: Path, runs: Path, settings: rl.Settings, max_days: float) -> str:
    """Do what is due, and say what that was."""
    deployment = read_deployment(file)
    if deployment.candidate_share > 0:
        return follow_canary(logs, file, runs, settings, deployment, max_days)
    return start_canary(logs, file, runs, settings, deployment)


def start_canary(
    logs: Path, file: Path, runs: Path, settings: rl.Settings, deployment: Deployment
) -> str:
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    run = runs / name
    rl.train_offline(logs, run, settings=settings)
    # The logs mix every model that has served. The one to beat is the control.
    control = deployment.arms.control.bundle
    baseline = bundle_path(file, control) if control else "logged"
    gate = rl.evaluate(
        logs, runs / f"{name}-gate", policy=run, baseline=baseline, settings=settings
    )
    assert gate.next_step is not None
    # `canary` is a promising policy on which only a live test can decide.
    if gate.next_step.code not in ("deploy", "canary"):
        return f"kept the control: {run} got {gate.verdict}. {gate.next_step.text}"
    share = next((share for share in deployment.ramp if share > 0), FIRST_SHARE)
    arms = {
        "control": deployment.arms.control,
        "candidate": {"bundle": os.path.relpath(run, file.resolve().parent), "share": share},
    }
    # A new name draws the arms afresh, so that the same units do not get every candidate first.
    replace(file, deployment, name, arms)
    return f"started a canary of {run} at a share of {share:g}"


def follow_canary(
    logs: Path,
    file: Path,
    runs: Path,
    settings: rl.Settings,
    deployment: Deployment,
    max_days: float,
) -> str:
    name, candidate = deployment.experiment, deployment.arms.candidate
    gate = runs / f"{name}-gate"
    report = rl.monitor(
        logs,
        runs / f"{name}-live",
        deployment=file,
        apply=True,
        predicted=gate if gate.is_dir() else None,
        settings=settings,
    )
    assert candidate is not None and report.next_step is not None
    if report.applied and report.verdict == "reject":
        return f"rolled back {candidate.bundle}. {report.reasons[0].text}"
    if report.applied:
        return f"raised the share of {candidate.bundle} to {report.applied.new_share:g}"
    if report.next_step.code == "discard" or report.next_step.reason in UNSOUND:
        replace(file, deployment, name, deployment.with_share(0).arms)
        return f"stopped {candidate.bundle}. {report.reasons[0].text}"
    # At a share of 1 no more evidence can come, so the verdict that earned that share stands.
    has_earned_it = any(change.new_share == 1 for change in report.changes)
    if report.share == 1 and (report.verdict == "ship" or has_earned_it):
        replace(
            file, deployment, f"{name}-full", {"control": candidate.model_dump(exclude={"share"})}
        )
        return f"promoted {candidate.bundle} to be the control"
    # A candidate that is as good as the control never gets a verdict, and would block the next.
    since = max((stage.since for stage in report.stages), default=report.as_of)
    if report.share < 1 and report.as_of - since > timedelta(days=max_days):
        replace(file, deployment, name, deployment.with_share(0).arms)
        undecided = f"is undecided after {max_days:g} days at a share of {report.share:g}"
        return f"stopped {candidate.bundle}, which {undecided}. {report.reasons[0].text}"
    return f"left the share at {report.share:g}. {report.reasons[0].text}"


def replace(file: Path, read: Deployment, experiment: str, arms: object) -> None:
    """Write the file with other arms, unless someone has changed it since it was read."""
    if read_deployment(file) != read:
        raise rl.InputError(
            f"{file} was changed meanwhile, so it is left as it is. Run this again."
        )
    fields = read.model_dump() | {"experiment": experiment, "arms": arms}
    write_deployment(file, Deployment.model_validate(fields))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logs", type=Path, help="the service's --log-dir")
    parser.add_argument("--deployment", type=Path, required=True, help="the file that is served")
    parser.add_argument("--runs", type=Path, required=True, help="a folder for runs and reports")
    parser.add_argument("--config", type=Path, help="a YAML file of settings")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--max-days", type=float, default=14, help="how long a test may be undecided at one share"
    )
    options = parser.parse_args(arguments)
    options.runs.mkdir(parents=True, exist_ok=True)
    try:
        settings = rl.load_settings(options.config, options.set)
        with lock_file(options.runs / ".nightly.lock"):
            print(step(options.logs, options.deployment, options.runs, settings, options.max_days))
    except BlockingIOError:
        print("error: the last run is still at work.", file=sys.stderr)
        return 2
    except (rl.InputError, rl.ModelError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, rl.InputError) else 1
    return 0


if __name__ == "__main__":
    rl.show_progress()
    sys.exit(main())
