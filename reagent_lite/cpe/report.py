"""`report.json`, and the same report as a page and in a notebook."""

import json
import logging
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError

from reagent_lite.cpe import deployment_file
from reagent_lite.cpe.deployment_file import DEPLOYMENT_FILE, Arms
from reagent_lite.errors import InputError, newer_format
from reagent_lite.output import PathLike, atomic_folder, contents
from reagent_lite.pages import embed, format_together, render

FORMAT_VERSION = 1
JSON_FILE, HTML_FILE = "report.json", "report.html"

Verdict = Literal["ship", "hold", "reject"]
EvidenceKind = Literal["importance_weights", "marginal_weights", "model", "live"]
StepCode = Literal[
    "deploy", "canary", "add_history", "explore_more", "gather_more", "fix_logs", "discard"
]

_log = logging.getLogger(__name__)


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Interval(_Part):
    """A value with its confidence interval, which is 95% unless `Report.confidence` is higher."""

    value: float
    low: float
    high: float


class Baseline(Interval):
    name: str
    """`logged`, a model version, or the name of a function."""


class Headline(Interval):
    estimator: str


class Reason(_Part):
    code: str
    text: str
    blocks: bool = False
    """It forces `hold`."""


class Canary(_Part):
    """A live test of the policy against the baseline."""

    share: float
    """Of the units, for the policy."""
    units: int | None
    """About how many both arms need together; None if there is no estimate of the lift."""
    days: int | None
    """At the traffic of the logs; None if they have no times."""


class NextStep(_Part):
    """The one thing to do about the verdict."""

    code: StepCode
    text: str
    reason: str | None = None
    """The code of the reason that calls for it, if one does."""
    canary: Canary | None = None
    """For `canary` and `deploy`."""
    deployment: str | None = None
    """The file beside the saved report that starts that live test."""
    history_steps: int | None = None
    """For `add_history`: the value to give `history.steps`."""
    _arms: Arms = PrivateAttr(Arms())


class Estimand(_Part):
    """The one quantity that `logged`, the estimates and the lift are of."""

    text: str
    gamma: float
    time_unit: float | None
    horizon: int | None
    cut_off_episodes: int
    """The truncated episodes, which a value model continues for every policy alike."""


class Histogram(_Part):
    """Of the episodes' importance weights, scaled to a mean of 1."""

    log10_edges: list[float]
    episodes: list[float]
    weight: list[float]
    """The share of the episodes in each bin, and of the total weight."""
    zero: float
    """The share of episodes with no weight."""


class MarkovCheck(_Part):
    """The test of whether earlier steps matter in ways that the value model does not see."""

    p_value: float
    passed: bool
    history_steps: int
    """The earlier steps that the value model saw. It is refitted with some if the check fails."""
    p_value_without_history: float
    memory_lags: int
    """The earlier steps that `mdr_memory` corrects for."""
    stressed_lift: tuple[float, float]
    """The least and the most that the lift comes to, if faint signs of hidden state are real."""
    stressed_metrics: dict[str, tuple[float, float]] = {}
    """The same for each metric that has a guardrail or a ceiling."""
    longest_run: int
    """The most actions of the policy in a row whose joint effect the logs show; 16 at most."""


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
    """The share of the policy's episodes with an action that the behavior policy never takes."""
    past_cuts: float
    """The share of the value that the value model supplies after truncated episodes."""
    value_model: str | None
    value_model_uses_step: bool
    value_model_converged: bool
    allowed_range: tuple[float | None, float | None]
    out_of_range: list[str]
    opted_in: list[str]
    """The `gate.allow_*` and `gate.assume_markov` settings that the verdict relied on."""
    markov: MarkovCheck | None = None
    """None without marginal weights, and if no episode has a second step."""
    marginal_effective_sample_size: float | None = None
    """In rows."""
    edge_share: float | None = None
    """The share of the policy's steps at which some feature is at an extreme of the logs."""


class Outcome(_Part):
    """The estimates of the reward, or of one metric."""

    logged: Interval
    baseline: Baseline | None
    estimates: dict[str, Interval | None]
    headline: Headline | None
    lift: Interval | None


class PerDecision(_Part):
    """A metric's mean over a policy's own decisions, each counted by its discount."""

    policy: Interval | None
    baseline: Interval | None


class Metric(Outcome):
    guardrail: float | None
    guardrail_met: bool | None
    ceiling: float | None = None
    ceiling_met: bool | None = None
    events: int | None = None
    """The episodes in which its return is not the commonest one."""
    per_decision: PerDecision | None = None


class Constraint(_Part):
    """A metric's mean per decision, against its limit in `constraints`."""

    limit: float
    allowed: float
    """The limit with `gate.constraint_tolerance`."""
    policy: Interval | None
    baseline: Interval | None
    met: bool
    """The logs show that the policy's mean is no more than is allowed."""

    @property
    def is_broken(self) -> bool:
        """They show that it is more."""
        return self.policy is not None and self.policy.low > self.allowed

    @property
    def status(self) -> str:
        return "met" if self.met else "broken" if self.is_broken else "not shown"


class Period(_Part):
    start: datetime | float
    end: datetime | float
    """The first and the last time in it; numbers of the column's own if the logs have no times."""
    share: float
    """Of the episodes, or of the discounted decisions."""
    units: int
    lift: Interval
    """Its interval is 95%, also in a comparison."""


class OverTime(_Part):
    """The reward's lift by period."""

    by: Literal["episode_start", "decision"]
    column: str
    """The column of the transitions that gives the time, or the order."""
    periods: list[Period]
    recent: Period | None
    """The latest `gate.recent_share` of the logs."""

    @property
    def is_time(self) -> bool:
        return isinstance(self.periods[0].start, datetime)

    def label(self, moment: datetime | float) -> str:
        """A time, with its hour only if some period begins and ends on one day."""
        if not isinstance(moment, datetime):
            return f"{moment:,.0f}"
        is_short = any(str(each.start)[:10] == str(each.end)[:10] for each in self.periods)
        return (
            f"{moment:%Y-%m-%d %H:%M}" if is_short and self.column != "ds" else f"{moment:%Y-%m-%d}"
        )


class Shift(_Part):
    """A discrete action's share of the decisions, or the mean of one feature of the action."""

    name: str
    logged: float
    policy: float


class Segment(_Part):
    """The episodes whose first state has this value, or range of values, of a feature."""

    feature: str
    value: str
    episodes: int
    lift: Interval | None
    """The intervals of all segments hold at once. None with fewer units than `gate.min_units`."""


class Driver(_Part):
    feature: str
    importance: float
    """Its share of the permutation importance, in a deep tree that imitates the policy."""


class TreeNode(_Part):
    """A leaf with an `action`, or a split with a `condition` and its two branches."""

    share: float
    """Of the decisions, or of the candidates of parametric actions."""
    action: str | None = None
    condition: str | None = None
    yes: "TreeNode | None" = None
    no: "TreeNode | None" = None


class Explanation(_Part):
    """What the policy does in the logged states."""

    agreement: float | None
    """Its mean probability of the logged action; None for continuous actions."""
    drivers: list[Driver] = []
    tree: TreeNode | None = None
    fidelity: float | None = None
    """How often the tree picks the policy's likeliest action, or R squared for continuous ones."""


class FeatureRow(_Part):
    name: str
    kind: str
    missing: float
    range: str


class DataSummary(_Part):
    action_kind: str
    rows: int
    units: int
    weighted: bool = False
    """Whether the episodes count by `columns.weight`."""
    left_out: dict[str, int]
    """Episodes that were not scored, by reason."""
    model_versions: dict[str, int]
    """The rows that each behavior policy decided."""
    features: list[FeatureRow]
    warnings: list[str]


class Candidate(_Part):
    """A checkpoint of a training run, with its score on the validation episodes."""

    recipe: str
    step: int
    value: float | None
    low: float | None
    chosen: bool


class TradeOff(_Part):
    """The policy at one multiplier of a constrained metric."""

    multiplier: float
    per_decision: float
    """The metric's mean, as the search estimated it."""
    value: float | None
    """The return, on the validation episodes."""
    gain: Interval | None
    """That return less the chosen policy's."""
    chosen: bool


class TrainingSummary(_Part):
    algorithm: str
    curves: dict[str, dict[str, list[tuple[int, float]]]]
    """(step, value) by recipe and quantity."""
    candidates: list[Candidate]
    notes: list[str]
    trade_offs: dict[str, list[TradeOff]] = {}
    """By metric of `constraints`, from the greatest multiplier to 0."""


class _Heading(_Part):
    """The keys that come first in the file."""

    format_version: int = FORMAT_VERSION
    verdict: Verdict
    evidence: EvidenceKind | None = None
    """What the headline rests on; None if there is none, or in a report from before this key."""
    gamma: float
    episodes: int
    estimand: Estimand
    model_version: str | None
    policy_name: str | None = None
    """A model version, a column, a function, or the name of a candidate in a comparison."""
    confidence: float = 0.95
    """The level of each interval."""


class Report(Outcome, _Heading):
    """The result of an evaluation. Its fields are the keys of `report.json`.

    Example:
        >>> report = rl.evaluate("logs.parquet", policy="runs/a")
        >>> report.verdict, report.lift.low, report.estimates["wdr"].value
    """

    reasons: list[Reason]
    caveats: dict[str, str]
    """By estimator: why its interval must not be taken at face value."""
    one_step: dict[str, Interval | None]
    metrics: dict[str, Metric]
    constraints: dict[str, Constraint] = {}
    min_lift: float
    diagnostics: Diagnostics
    action_shift: list[Shift]
    segments: list[Segment] = []
    explanation: Explanation | None = None
    data: DataSummary
    training: TrainingSummary | None = None
    over_time: list[OverTime] = []
    """By when episodes began, and by decision if they last. Empty if the logs have no order."""
    next_step: NextStep | None = None
    """None only in a report from before this key."""

    def save(self, output: PathLike) -> None:
        """Write `report.json`, `report.html` and, if the next step has one, `deployment.yaml`.

        Args:
            output: A folder that is new, is empty, or holds an earlier report. One whose
                `deployment.yaml` is being served, or was changed, is refused.

        Example:
            >>> rl.evaluate("logs.parquet", policy=rule).save("runs/check")
        """
        with atomic_folder(output, is_replaceable_report) as folder:
            write_report(folder, self, destination=Path(output))

    def __repr__(self) -> str:
        return f"<Report on {self.episodes:,} episodes: {self._verdict_and_lift()}>"

    def __str__(self) -> str:
        return repr(self)

    def _verdict_and_lift(self) -> str:
        if self.lift is None:
            return f"{self.verdict}, with no estimate of the lift"
        value, low, high = format_together(self.lift.value, self.lift.low, self.lift.high)
        return f"{self.verdict}, lift {value} ({low} to {high})"

    def _repr_html_(self) -> str:
        # The summary shows even where a notebook's viewer removes frames.
        return render("summary.html", report=self) + embed(self._page())

    def _page(self) -> str:
        from reagent_lite.cpe import plots  # matplotlib, which readers of a report do not need

        template = "comparison.html" if isinstance(self, Comparison) else "report.html"
        return render(template, report=self, plots=plots)


class Comparison(Report):
    """The result of `compare`: the best candidate's report, with those of all the candidates."""

    best: str
    candidates: dict[str, Report]
    """By name, the best first."""
    against_best: dict[str, Interval | None]
    """Each other candidate's value less the best one's; None if a check doubts either estimate."""

    def __repr__(self) -> str:
        lines = [f"  {name}: {each._verdict_and_lift()}" for name, each in self.candidates.items()]
        return "\n".join([f"<Comparison on {self.episodes:,} episodes, best first:", *lines]) + ">"


def read_report(path: PathLike) -> Report:
    """Read a stored report.

    Args:
        path: A `report.json`, or the folder that holds one.

    Returns:
        The report. That of `compare` is a `Comparison`, and that of `monitor` a `LiveReport`. Each
        is a `Report` with more fields.

    Example:
        >>> rl.read_report("runs/first").verdict
        'hold'
    """
    file = Path(path) / JSON_FILE if Path(path).is_dir() else Path(path)
    try:
        stored = json.loads(file.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            report = _kind_of(stored).model_validate(stored)
            if report.next_step and report.next_step.deployment:
                report.next_step._arms = deployment_file.read_arms(file.parent)
            return report
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a report. Run `reagent-lite evaluate` again.") from error
    raise newer_format(file, stored["format_version"], FORMAT_VERSION)


def _kind_of(stored: dict[str, object]) -> type[Report]:
    if "arms" in stored:
        from reagent_lite.monitoring.report import LiveReport  # which builds on this module

        return LiveReport
    return Comparison if "candidates" in stored else Report


def is_replaceable_report(folder: Path) -> bool:
    """Whether the folder holds a report and nothing else. Raises if that report is deployed."""
    try:
        read_report(folder)
    except InputError:
        return False
    deployment_file.check_not_deployed(folder)
    return contents(folder) <= {JSON_FILE, HTML_FILE, DEPLOYMENT_FILE}


def write_report(folder: PathLike, report: Report, destination: Path) -> None:
    """Write the report's files into an existing folder, from which they move to `destination`."""
    page, step = report._page(), report.next_step
    if step and step.deployment and step.canary:
        share, version = step.canary.share, report.model_version
        if text := deployment_file.deployment_text(step._arms, share, version, destination):
            (Path(folder) / DEPLOYMENT_FILE).write_text(text, encoding="utf-8")
        else:
            _log.warning("No %s was written: the evaluated bundle was not found.", DEPLOYMENT_FILE)
    (Path(folder) / JSON_FILE).write_text(report.model_dump_json(indent=2), encoding="utf-8")
    (Path(folder) / HTML_FILE).write_text(page, encoding="utf-8")
