"""`--apply`: the change of the candidate's share, and the record of each change."""

import logging
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from reagent_lite.cpe.deployment_file import RAMP
from reagent_lite.cpe.report import Reason
from reagent_lite.errors import InputError
from reagent_lite.locks import lock_file
from reagent_lite.monitoring.experiment import Experiment, open_experiment
from reagent_lite.monitoring.report import Change, LiveReport
from reagent_lite.serving.deployment import write_deployment

_log = logging.getLogger(__name__)


def next_share(experiment: Experiment) -> float | None:
    """The lowest share of the ramp that is above the current one, if there is one."""
    ramp = experiment.deployment.ramp if experiment.deployment else ()
    return next((share for share in ramp or RAMP if share > experiment.share), None)


def record_path(experiment: Experiment) -> Path:
    """Beside the file. It is not named as a log, in case that is the log folder too."""
    file = experiment.path.resolve()
    return file.with_name(f"{file.name}.changes")


def check_applicable(experiment: Experiment) -> None:
    if experiment.deployment is None:
        raise InputError(
            f"{experiment.path} is a bundle, so it has no share to change. Leave out --apply, or "
            "give a deployment file."
        )


def apply(experiment: Experiment, report: LiveReport) -> None:
    """Act on the report's verdict, and say in the report what was done."""
    share = {"ship": next_share(experiment), "reject": 0.0, "hold": None}[report.verdict]
    if share is None or share == experiment.share:
        return
    file = experiment.path.resolve()
    try:
        with lock_file(file.with_name(f".{file.name}.apply.lock"), wait=True):
            report.applied = _change(experiment, report, share)
    except OSError as error:
        raise InputError(
            f"Cannot change {file}: {error.strerror}. The verdict is {report.verdict}, so set the "
            f"candidate's share to {share:g} yourself, or make its folder writable."
        ) from error
    assert report.next_step is not None
    if report.applied:
        done = f"The share was changed from {report.applied.old_share:g} to {share:g}."
        then = "Train another candidate." if share == 0 else "Monitor it again at that share."
        report.next_step.text = f"{done} {then}"
    else:
        text = f"{file} was changed while the log was read, so it is left as it is."
        _log.warning(text)
        report.reasons.append(Reason(code="not_applied", text=text))
        report.next_step.text = "Run `monitor` again, on the file as it is now."


def read_changes(experiment: Experiment) -> list[Change]:
    changes = []
    with suppress(FileNotFoundError):
        for line in record_path(experiment).read_bytes().splitlines():
            with suppress(ValidationError):  # a line that a crash tore
                changes.append(Change.model_validate_json(line))
    return [change for change in changes if change.experiment == experiment.name]


def _change(judged: Experiment, report: LiveReport, share: float) -> Change | None:
    """Under the lock. The file is read again, so that other edits to it are kept."""
    current = open_experiment(judged.path)
    if (current.name, current.versions) != (judged.name, judged.versions):
        return None
    # A harmful candidate is rolled back from any share. A step up holds only from the one judged.
    is_due = current.share > 0 if share == 0 else next_share(current) == share
    if not is_due or (share > 0 and current.share != judged.share):
        return None
    assert current.deployment is not None
    change = Change(
        time=datetime.now(UTC),
        experiment=current.deployment.experiment,
        model_versions=current.versions,
        old_share=current.share,
        new_share=share,
        verdict=report.verdict,
        lift=report.lift,
        metric_lifts={name: metric.lift for name, metric in report.metrics.items()},
        units={name: arm.units for name, arm in report.arms.items()},
        reasons=report.reasons,
        as_of=report.as_of,
    )
    # The record comes first, so that no change is ever without one.
    with record_path(judged).open("a+b", buffering=0) as record:
        size = record.seek(0, os.SEEK_END)
        record.seek(max(size - 1, 0))
        ends_torn = record.read(1) not in (b"", b"\n")
        try:
            record.write((b"\n" if ends_torn else b"") + change.model_dump_json().encode() + b"\n")
            os.fsync(record.fileno())
            write_deployment(judged.path, current.deployment.with_share(share))
        except (OSError, InputError):
            record.truncate(size)
            raise
    return change
