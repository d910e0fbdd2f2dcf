"""The `report.json` of `monitor`, and the same report as a page and in the terminal."""

from datetime import datetime

from pydantic import BaseModel, Field

from reagent_lite.console import results
from reagent_lite.cpe.report import (
    Interval,
    Reason,
    Report,
    Verdict,
)
from reagent_lite.cpe.terminal import print_next_step, print_table, print_verdict
from reagent_lite.data.reference import Role
from reagent_lite.pages import render

_DRIFTED_SHOWN = 8


class ArmSummary(BaseModel):
    model_version: str
    units: int
    """Those that the test first assigned to this arm, and are old enough to be counted."""
    value: Interval | None
    """The reward of a unit. Both arms weigh the shares of a ramp alike."""
    young_units: int
    """Those whose feedback is not due yet, or whose episodes are still running."""
    decisions: int
    with_feedback: int
    """The decisions on which any feedback has come."""
    fallbacks: int
    """The decisions that the caller's default action answered. They count for this arm."""


class Stage(BaseModel):
    """The units that were randomized at one share."""

    share: float
    since: datetime
    """When the first of them came."""
    control_units: int
    candidate_units: int
    expected_candidate_units: float
    lift: Interval | None


class Drift(BaseModel):
    """One feature, action or the reward, in the latest requests against the training logs."""

    distance: float | None = None
    """The total variation over the bins, from 0 to 1. None with too few units to compare."""
    drifted: bool = False
    p_value: float | None = None
    """Corrected for the number of all the tests."""
    role: Role = "feature"
    requests: int = 0
    first_steps_only: bool = False
    """The policy's own actions move it, so only the first steps of episodes are compared."""
    bins: list[str] = []
    training: list[float] = []
    live: list[float] = []
    """The share of the rows in each bin."""


class Prediction(BaseModel):
    """The lift that off-policy evaluation predicted, and the live lift in the same quantity."""

    lift: Interval
    live: Interval | None
    estimand: str
    agrees: bool | None
    """Whether the two intervals overlap; None if they cannot be compared."""
    caveat: str | None
    """Why they cannot."""


class Change(BaseModel):
    """What `--apply` did to the deployment file, and on what evidence."""

    time: datetime
    experiment: str
    model_versions: dict[str, str]
    old_share: float
    new_share: float
    verdict: Verdict
    lift: Interval | None
    metric_lifts: dict[str, Interval | None]
    units: dict[str, int]
    reasons: list[Reason]
    as_of: datetime


class LiveReport(Report):
    """The result of `monitor`: a `Report` on the candidate against the control, with more fields.

    Example:
        >>> report = rl.monitor("served", deployment="deployment.yaml")
        >>> report.lift.low, report.arms["candidate"].units, report.drift["age"].drifted
    """

    logged: Interval | None  # type: ignore[assignment]
    """The control's value; None while it has too few units."""
    experiment: str | None
    share: float
    """The candidate's, in the file as it was read."""
    as_of: datetime
    """When the log ends."""
    arms: dict[str, ArmSummary]
    stages: list[Stage]
    moved_units: int
    """Those that have had both arms."""
    sample_ratio_p_value: float
    variance_reduction: float | None
    """The share of the lift's variance that was removed."""
    predicted: Prediction | None
    drift: dict[str, Drift]
    applied: Change | None = None
    changes: list[Change] = Field(default_factory=list)
    """The record of this experiment, oldest first."""

    @property
    def drifted(self) -> list[str]:
        """The names in `drift` that have drifted, the farthest first."""
        names = [name for name, each in self.drift.items() if each.drifted]
        return sorted(names, key=lambda name: -(self.drift[name].distance or 0.0))

    def __repr__(self) -> str:
        units = sum(arm.units for arm in self.arms.values())
        return f"<LiveReport on {units:,} units: {self._verdict_and_lift()}>"

    def _page(self) -> str:
        from reagent_lite.monitoring import plots  # matplotlib, which readers do not need

        return render("live.html", report=self, plots=plots)


def list_names(names: list[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_DRIFTED_SHOWN])), len(names) - _DRIFTED_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown


def print_live_report(report: LiveReport) -> None:
    """Print the arms, the lift, the verdict with its reasons, and what `--apply` did."""
    about = f"Experiment {report.experiment!r}" if report.experiment else "One bundle"
    results.print(f"{about}: reward of a unit, as of {report.as_of:%Y-%m-%d %H:%M:%S} UTC")
    rows = [
        (name, arm.value, f"{arm.model_version}, units: {arm.units:,}", False)
        for name, arm in report.arms.items()
    ]
    if "candidate" in report.arms:
        rows.append(("lift", report.lift, f"at a share of {report.share:g}", True))
        rows += [(f"lift in {name}", each.lift, "", False) for name, each in report.metrics.items()]
    for name, each in report.constraints.items():
        rows.append(
            (f"{name} a decision", each.policy, f"limit {each.limit:g}, {each.status}", False)
        )
    if predicted := report.predicted:
        rows.append(("predicted lift", predicted.lift, "of an episode's return, by CPE", False))
        remark = "of the same" if predicted.caveat is None else "not comparable: see the page"
        rows.append(("live lift", predicted.live, remark, False))
    print_table("value", report, rows)
    if checked := sum(each.distance is not None for each in report.drift.values()):
        results.print(f"drift: {len(report.drifted)} of {checked} checked")
    print_verdict("verdict", report)
    print_next_step("next step", report)
