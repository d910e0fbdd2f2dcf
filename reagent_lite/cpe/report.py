"""`report.json`, and the same report as a page and in the terminal."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from rich.table import Table

from reagent_lite.console import results
from reagent_lite.errors import InputError, newer_format
from reagent_lite.output import PathLike
from reagent_lite.pages import format_together, render

FORMAT_VERSION = 1
JSON_FILE, HTML_FILE = "report.json", "report.html"

Verdict = Literal["ship", "hold", "reject"]


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Interval(_Part):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Baseline(Interval):
    name: str
    """`logged`, or a model version."""


class Headline(Interval):
    estimator: str


class Reason(_Part):
    code: str
    text: str
    blocks: bool = False
    """It forces `hold`."""


class Estimand(_Part):
    """The one quantity that `logged`, the estimates and the lift are of."""

    text: str
    gamma: float
    time_unit: float | None
    horizon: int | None
    cut_off_episodes: int
    """Those that a value model continues, for the logger and the policy alike."""


class Histogram(_Part):
    """Of the episodes' weights, scaled to a mean of 1."""

    log10_edges: list[float]
    episodes: list[float]
    weight: list[float]
    """The share of the episodes in each bin, and of the total weight."""
    zero: float
    """The share of episodes with no weight."""


class Diagnostics(_Part):
    effective_sample_size: float | None
    propensities: Literal["logged", "estimated", "none"]
    baseline_effective_sample_size: float | None
    mean_weight: float | None
    mean_step_ratio: float | None
    largest_weight_share: float | None
    top_percent_weight_share: float | None
    weights: Histogram | None
    unsupported: float
    """The share of the policy's episodes with an action that the logger is known never to take."""
    past_cuts: float
    """The share of the value that rests on bootstrapping past a cut."""
    value_model: str | None
    value_model_uses_step: bool
    value_model_converged: bool
    allowed_range: tuple[float | None, float | None]
    out_of_range: list[str]
    opted_in: list[str]
    """The `gate.allow_*` settings that lifted a `hold`."""


class Outcome(_Part):
    """The estimates of the reward, or of one metric."""

    logged: Interval
    baseline: Baseline | None
    estimates: dict[str, Interval | None]
    headline: Headline | None
    lift: Interval | None


class Metric(Outcome):
    guardrail: float | None
    guardrail_met: bool | None


class Shift(_Part):
    """A discrete action's share of the decisions, or the mean of one feature of the action."""

    name: str
    logged: float
    policy: float


class FeatureRow(_Part):
    name: str
    kind: str
    missing: float
    range: str


class DataSummary(_Part):
    action_kind: str
    rows: int
    units: int
    left_out: dict[str, int]
    """Episodes that were not scored, by reason."""
    model_versions: dict[str, int]
    """The rows that each logging policy decided."""
    features: list[FeatureRow]
    warnings: list[str]


class Candidate(_Part):
    recipe: str
    step: int
    value: float | None
    low: float | None
    chosen: bool


class TrainingSummary(_Part):
    algorithm: str
    curves: dict[str, dict[str, list[tuple[int, float]]]]
    """(step, value) by recipe and quantity."""
    candidates: list[Candidate]
    notes: list[str]


class _Heading(_Part):
    format_version: int = FORMAT_VERSION
    verdict: Verdict
    gamma: float
    episodes: int
    estimand: Estimand
    model_version: str | None


class Report(Outcome, _Heading):
    reasons: list[Reason]
    caveats: dict[str, str]
    """By estimator: why its interval must not be taken at face value."""
    one_step: dict[str, Interval | None]
    metrics: dict[str, Metric]
    min_lift: float
    diagnostics: Diagnostics
    action_shift: list[Shift]
    data: DataSummary
    training: TrainingSummary | None = None


def read_report(path: PathLike) -> Report:
    """From a `report.json`, or the folder that holds one."""
    file = Path(path) / JSON_FILE if Path(path).is_dir() else Path(path)
    try:
        stored = json.loads(file.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            return Report.model_validate(stored)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a report. Run `reagent-lite evaluate` again.") from error
    raise newer_format(file, stored["format_version"], FORMAT_VERSION)


def is_report(folder: Path) -> bool:
    """Whether the folder holds a report and nothing else."""
    try:
        read_report(folder)
    except InputError:
        return False
    return {file.name for file in folder.iterdir()} <= {JSON_FILE, HTML_FILE}


def write_report(folder: PathLike, report: Report) -> None:
    """Write `report.json` and `report.html` into an existing folder."""
    from reagent_lite.cpe import plots  # matplotlib, which readers of a report do not need

    page = render("report.html", report=report, plots=plots)
    (Path(folder) / JSON_FILE).write_text(report.model_dump_json(indent=2), encoding="utf-8")
    (Path(folder) / HTML_FILE).write_text(page, encoding="utf-8")


def print_report(report: Report) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("", "value", "95% interval", ""):
        table.add_column(heading, justify="right" if heading else "left", no_wrap=bool(heading))

    def add(name: str, interval: Interval | None, remark: str = "", style: str = "") -> None:
        if interval is None:
            table.add_row(name, "none", "", "")
        else:
            value, low, high = format_together(interval.value, interval.low, interval.high)
            table.add_row(name, value, f"{low} to {high}", remark, style=style)

    add("logged", report.logged)
    if report.baseline and report.baseline.name != "logged":
        add("baseline", report.baseline, report.baseline.name)
    for name, interval in report.estimates.items():
        leads = report.headline is not None and report.headline.estimator == name
        remarks = filter(None, ["headline" if leads else None, report.caveats.get(name)])
        add(name, interval, "; ".join(remarks), "bold" if leads else "")
    caveat = report.caveats.get(report.headline.estimator, "") if report.headline else ""
    add("lift", report.lift, caveat, "bold")
    source = report.diagnostics.propensities
    about = "no propensities" if source == "none" else f"{source} propensities"
    results.print(f"Return of {report.episodes:,} episodes, gamma {report.gamma:g}, {about}")
    results.print(table)
    colour = {"ship": "green", "hold": "yellow", "reject": "red"}[report.verdict]
    results.print(f"verdict: {report.verdict}", style=f"bold {colour}")
    for reason in report.reasons:
        results.print(f"- {reason.text}", soft_wrap=True)
