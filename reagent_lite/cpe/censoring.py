"""Episodes whose return the logs do not show yet: they still run, or their feedback is not due.

Leaving out just those would favor short episodes, and actions with quick feedback. So every
episode that began after some time is left out, which depends on nothing that happened in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of, owners_of
from reagent_lite.cpe import intervals
from reagent_lite.cpe.clock import Clock, read_clock
from reagent_lite.cpe.evidence import Claim, Evidence
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.late_feedback import decision_ages, window_advice
from reagent_lite.cpe.report import Reason
from reagent_lite.cpe.sensitivity import BEYOND_CHANCE, Finding, stress
from reagent_lite.cpe.subgroups import within
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.delays import REWARD, format_duration
from reagent_lite.data.encode import to_numpy
from reagent_lite.settings import Settings
from reagent_lite.settings.evaluation import Gate
from reagent_lite.timeline import Manifest

_SAMPLE_ROWS = 300_000
_ENOUGH_FEEDBACK = 20
_RUNNING = "running_episodes"


@dataclass(frozen=True)
class Censoring:
    """One cause for which returns are incomplete."""

    code: str
    cause: str
    mend: str
    began_in_time: Bools | None = None
    """[E]: the episodes that began early enough to be complete; None if that cannot be told."""
    cutoff: str = ""
    blocks: bool = False
    """Whether it forces `hold` if too few episodes began in time. Otherwise a check weighs it."""
    is_requested: bool = False
    """Whether the settings ask to leave the episodes out, however few stay."""


@dataclass(frozen=True)
class Complete:
    """The episodes to use, and what the report says of the others."""

    episodes: Bools
    left_out: dict[str, int] = field(default_factory=dict)
    reasons: list[Reason] = field(default_factory=list)


@dataclass(frozen=True)
class _Sample:
    """Some of the episodes, with their rows' times."""

    chosen: Bools
    offsets: Ints
    terminal: Bools
    clock: Clock | None


def find_censoring(dataset: Dataset, settings: Settings) -> list[Censoring]:
    manifest = dataset.manifest
    may_run = dataset.length.max() > 1 and manifest.counts.terminal > 0
    may_wait = manifest.feedback_delays and not manifest.settings.get("feedback.window")
    if not (may_run or may_wait or settings.cpe.leave_out_running):
        return []
    everything = np.ones(len(dataset), dtype=bool)
    chosen = dataset.sample(everything, _SAMPLE_ROWS)
    offsets = offsets_of(dataset.length[chosen])
    terminal = to_numpy(dataset.read(chosen, ["terminal"])["terminal"], np.bool_)[offsets[1:] - 1]
    sample = _Sample(chosen, offsets, terminal, read_clock(dataset, everything, chosen))
    found = [
        _still_running(dataset, sample, settings) if may_run else None,
        _not_due(dataset, sample, settings) if may_wait else None,
        _truncated_latest(sample, settings) if settings.cpe.leave_out_running else None,
    ]
    return [each for each in found if each]


def complete_episodes(dataset: Dataset, scored: Bools, settings: Settings) -> Complete:
    """Leave out the episodes that began too late, provided that enough of `scored` stay."""
    kept, reasons = np.ones(len(dataset), dtype=bool), []
    left_out: dict[str, int] = {}
    for each in find_censoring(dataset, settings):
        in_time = each.began_in_time
        fewest = 1 if each.is_requested else settings.gate.min_complete * scored.sum()
        if each.code in settings.gate.accept and not each.is_requested:
            if each.blocks:
                reasons.append(Reason(code=each.code, text=each.cause))
        elif in_time is not None and (scored & kept & in_time).sum() >= fewest:
            if count := int((scored & kept & ~in_time).sum()):
                left_out[each.code] = left_out.get(each.code, 0) + count
                text = f"So the {count:,} episodes that began after {each.cutoff} were left out."
                text = f"{each.cause} {text} {each.mend}".rstrip()
                reasons.append(Reason(code=each.code, text=text))
            kept &= in_time
        elif each.is_requested:
            text = (
                "cpe.leave_out_running left nothing out: the logs have no times, or even their "
                "earliest episodes are truncated."
            )
            reasons.append(Reason(code=each.code, text=text))
        elif each.blocks:
            text = f"{each.cause} {each.mend} If they did end, set gate.accept=[{each.code}]."
            reasons.append(Reason(code=each.code, text=text, blocks=True))
    return Complete(kept, left_out, reasons)


def cut_by_the_export(evidence: Evidence, clock: Clock) -> Iterator[Finding]:
    """Where the latest episodes are truncated, those that had time to end must bear the lift out.

    The value model continues a truncated episode from its state, and so misses a late cost of an
    earlier action that the state does not show.
    """
    problem = evidence.problem
    if problem.truncated.mean() <= evidence.gate.max_incomplete:
        return
    start = clock.row_time[problem.episodes.offsets[problem.scored]]
    latest = _latest_start(start, problem.truncated.astype(np.float64), evidence.gate)
    if latest is None:
        return
    early = clock.episode_start <= latest
    if (
        min(len(np.unique(evidence.unit[each])) for each in (early, ~early))
        < evidence.gate.min_units
    ):
        return

    def interval(claim: Claim) -> tuple[float, float]:
        observed = Estimate(claim.lift.value, claim.lift.influence)  # without the model's errors
        ended, cut = (
            within(observed, each, evidence.sample_weight, evidence.unit)
            for each in (early, ~early)
        )
        error = np.hypot(intervals.standard_error(*ended), intervals.standard_error(*cut))
        if abs(ended[0].value - cut[0].value) <= BEYOND_CHANCE * error:
            return evidence.bounds(claim.lift)
        return intervals.bounds(*ended, comparisons=evidence.comparisons)

    if found := stress(evidence, interval):
        yield found.finding(
            _RUNNING,
            f"The episodes that began by {_moment(clock, latest)} had time to end, and show "
            "another lift than the later ones, which a value model continues. It may miss a late "
            "effect of earlier actions.",
            "Set cpe.leave_out_running=true to score only the episodes that began by then, or wait "
            "until the others have ended.",
        )


def _began_in_time(sample: _Sample, missing: Floats, gate: Gate) -> tuple[Bools | None, str]:
    """The episodes up to the latest start that leaves hardly any of their returns `missing`."""
    if sample.clock is None:
        return None, ""
    start = sample.clock.episode_start
    latest = _latest_start(start[sample.chosen], missing, gate)
    if latest is None:
        return None, ""
    return start <= latest, _moment(sample.clock, latest)


def _latest_start(start: Floats, missing: Floats, gate: Gate) -> float | None:
    starts, cohort = np.unique(start, return_inverse=True)
    share = np.cumsum(np.bincount(cohort, missing)) / np.cumsum(np.bincount(cohort))
    allowed = starts[(share <= gate.max_incomplete / 2) & np.isfinite(starts)]
    return float(allowed[-1]) if len(allowed) else None


def _moment(clock: Clock, time: float) -> str:
    if clock.is_time:
        return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
    return f"{clock.column} {time:.0f}"


def _not_due(dataset: Dataset, sample: _Sample, settings: Settings) -> Censoring | None:
    delays = dataset.manifest.feedback_delays
    assert delays is not None
    ages = decision_ages(dataset.read(sample.chosen, ["timestamp", "sequence_number"]), delays)
    limited = [f"metrics.{name}" for name in settings.limited_metrics]
    pending, slowest = np.zeros(len(ages)), REWARD
    for signal in (REWARD, *limited):
        for curve in delays.curves.get(signal, {}).values():
            if curve.rows >= _ENOUGH_FEEDBACK:
                share = curve.pending_share(ages)
                if share.mean() > pending.mean():
                    pending, slowest = share, signal
    if pending.mean() <= settings.gate.max_incomplete:
        return None
    missing = np.add.reduceat(pending, sample.offsets[:-1]) / np.diff(sample.offsets)
    cause = f"The feedback on the latest decisions is not due yet: {delays.describe(slowest)}."
    mend = window_advice(delays, ages.min(), ages[np.isfinite(ages)].max())
    return Censoring("late_feedback", cause, mend, *_began_in_time(sample, missing, settings.gate))


def _truncated_latest(sample: _Sample, settings: Settings) -> Censoring | None:
    within_horizon = np.diff(sample.offsets) < (settings.cpe.horizon or np.inf)
    truncated = (within_horizon & ~sample.terminal).astype(np.float64)
    if not truncated.any():
        return None
    cause = (
        f"{truncated.mean():.0%} of the episodes are truncated, and cpe.leave_out_running is set."
    )
    in_time, cutoff = _began_in_time(sample, truncated, settings.gate)
    return Censoring(_RUNNING, cause, "", in_time, cutoff, is_requested=True)


def _still_running(dataset: Dataset, sample: _Sample, settings: Settings) -> Censoring | None:
    manifest, clock, lengths = dataset.manifest, sample.clock, np.diff(sample.offsets)
    mend = "Log terminal as false on the last row of an episode that is still running."
    if clock and clock.column != "mdp_id":
        running, timeout = _excess_endings(sample, clock.row_time, manifest)
        setting = format_duration(timeout) if clock.is_time else f"{np.ceil(timeout):.0f}"
        endings = manifest.counts.endings
        is_logged = endings.get("said_terminal") == manifest.counts.terminal
        if clock.column != "ds" and timeout > 0 and not is_logged:
            mend = (
                f"Set episodes.idle_timeout={setting}, so that training and evaluation take "
                "recently active episodes as truncated."
            )
    elif unflagged := _unflagged(dataset, settings):
        return unflagged
    else:
        running = _shortfall_of_latest(sample)

    gamma = settings.gamma if settings.cpe.gamma is None else settings.cpe.gamma
    missing = running * (lengths < (settings.cpe.horizon or np.inf))
    if settings.time_unit is None:
        missing *= gamma**lengths
    if missing.mean() <= settings.gate.max_incomplete:
        return None
    cause = (
        f"About {running.mean():.0%} of the episodes were still running when the logs end, but are "
        "taken as terminal, so their later rewards and costs count as zero."
    )
    return Censoring(
        _RUNNING, cause, mend, *_began_in_time(sample, missing, settings.gate), blocks=True
    )


def _excess_endings(sample: _Sample, time: Floats, manifest: Manifest) -> tuple[Floats, float]:
    """Each episode's chance of running on, and the silence after which an episode is over.

    A row within that silence of the logs' end may be a last row only because the next one is not
    logged yet. Those rows end episodes more often than earlier rows at the same step do.
    """
    none, last = np.zeros(len(sample.terminal)), sample.offsets[1:] - 1
    gaps = np.delete(np.diff(time), last[:-1])
    if not np.isfinite(gaps).any():
        return none, 0.0
    timeout = float(np.nanquantile(gaps, 0.99, method="higher"))
    silence = np.nanmax(time) - time
    recent = (silence < timeout) | (silence == 0)
    step = np.arange(len(time)) - sample.offsets[owners_of(sample.offsets)]
    ends = np.zeros(len(time))
    ends[last] = sample.terminal

    earlier, at_risk = np.bincount(step, ~recent), np.bincount(step, recent)
    earlier_ends = np.bincount(step, ends * ~recent)
    # A step that only the recent rows reach may be a fixed length. It is doubted only if the logs
    # do not say that episodes end there, and others ended all along.
    doubted = manifest.counts.endings.get("assumed") and earlier_ends.any()
    otherwise = earlier_ends.sum() / earlier.sum() if doubted else 1.0
    hazard = np.where(earlier > 0, earlier_ends / earlier.clip(1), otherwise)
    smoothed = (earlier_ends + 0.5) / (earlier + 1)
    known = np.where(earlier > 0, earlier, earlier.sum() or 1.0)
    variance = (at_risk * (1 + at_risk / known)) @ (smoothed * (1 - smoothed))
    observed = ends @ recent
    excess = observed - at_risk @ hazard
    if excess <= BEYOND_CHANCE * np.sqrt(variance):
        return none, timeout
    return (ends * recent)[last] * excess / observed, timeout


def _shortfall_of_latest(sample: _Sample) -> Floats:
    """Without times: by how much each tenth of the episodes, in the order of their ids, is shorter
    than the first, if that grows to the last tenth beyond chance.
    """
    lengths = np.diff(sample.offsets)
    if sample.clock is None or len(lengths) < 100:
        return np.zeros(len(lengths))
    tenth = sample.clock.episode_start[sample.chosen].argsort().argsort() * 10 // len(lengths)
    means = np.bincount(tenth, lengths) / np.bincount(tenth)
    error = lengths.std() * np.sqrt(20 / len(lengths))
    if min(means[0], means[:5].mean()) - means[-1] <= BEYOND_CHANCE * error:
        return np.zeros(len(lengths))
    shortfall = np.where(means[0] - means > 2 * error, 1 - means / means[0], 0.0)
    # A running episode has, on average, half of its rows. The first to be cut lack too few to show.
    shortfall = np.maximum(shortfall, np.append(shortfall[1:], 0.0))
    running: Floats = np.minimum(2 * shortfall, 1)[tenth] * sample.terminal
    return running


def _unflagged(dataset: Dataset, settings: Settings) -> Censoring | None:
    """Without times: where the logs flag some endings, the episodes with no flag have not ended."""
    manifest = dataset.manifest
    flagged, assumed = (manifest.counts.endings.get(key, 0) for key in ("said_terminal", "assumed"))
    if manifest.settings.get("episodes.end") != "terminal" or not flagged:
        return None
    within_horizon = (dataset.length < (settings.cpe.horizon or np.inf)).sum()
    if min(assumed, within_horizon) <= settings.gate.max_incomplete * len(dataset):
        return None
    cause = (
        f"The logs mark {flagged:,} episodes as terminal and say nothing of {assumed:,} others. "
        "Those may still be running, but are taken as terminal, so their later rewards and costs "
        "count as zero."
    )
    return Censoring(_RUNNING, cause, "Set episodes.end=truncated.", blocks=True)
