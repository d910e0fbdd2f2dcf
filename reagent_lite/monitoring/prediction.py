"""The lift that off-policy evaluation predicted, beside the live lift in the same quantity."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.cpe.report import JSON_FILE, Estimand, Interval, Report, read_report
from reagent_lite.errors import InputError
from reagent_lite.monitoring.analysis import Analysis
from reagent_lite.monitoring.experiment import Experiment
from reagent_lite.monitoring.report import Prediction
from reagent_lite.monitoring.traffic import sum_of_each
from reagent_lite.output import PathLike
from reagent_lite.serving.deployment import CALLER


def find_prediction(experiment: Experiment, given: PathLike | None) -> Report | None:
    """The given report, or else the candidate's own: beside the deployment file, or in its run."""
    candidate = experiment.candidate
    if given is not None:
        report = read_report(given)
        version = candidate.version if candidate else None
        if report.evidence == "live" or (report.model_version or CALLER) != version:
            raise InputError(
                f"{given} is not an evaluation of the deployment's candidate. Give the report "
                "that `evaluate --policy` wrote for it, or leave out --predicted."
            )
        return report
    if candidate is None or candidate.folder is None:
        return None
    for folder in (Path(experiment.path).resolve().parent, candidate.folder.parent):
        with suppress(InputError):
            report = read_report(folder / JSON_FILE)
            if report.model_version == candidate.version and report.evidence != "live":
                return report
    return None


def compare_with(
    report: Report, analysis: Analysis, experiment: Experiment, step: Floats, time_diff: Floats
) -> Prediction | None:
    """`step` and `time_diff` are those of each decision of the traffic."""
    if report.lift is None:
        return None
    live = _lift_of_return(analysis, report.estimand, step, time_diff)
    caveat = _caveat(report, analysis, experiment)
    if live is None:
        caveat = "Too few episodes have been followed from their start."
    agrees = None
    if live and caveat is None:
        agrees = live.low <= report.lift.high and report.lift.low <= live.high
    return Prediction(
        lift=report.lift, live=live, estimand=report.estimand.text, agrees=agrees, caveat=caveat
    )


def _caveat(report: Report, analysis: Analysis, experiment: Experiment) -> str | None:
    control = experiment.control.version
    baseline = report.baseline.name if report.baseline else "logged"
    behavior = set(report.data.model_versions) or {CALLER}
    if baseline != control and (baseline != "logged" or behavior != {control}):
        against = "the logs' own return" if baseline == "logged" else baseline
        return (
            f"The prediction is against {against}, and the control is {control}. For one against "
            "the control, run `evaluate --baseline` and give its report as --predicted."
        )
    if analysis.maturity.episodes.is_open_ended or analysis.maturity.feedback.is_open_ended:
        return "The prediction is of whole episodes, and the live ones are still earning."
    has_single_steps = len(analysis.traffic.first_rows) == len(analysis.traffic)
    if has_single_steps and report.data.rows > 2 * report.episodes:
        return "The prediction is of episodes with several steps, and each live one has only one."
    return None


def _lift_of_return(
    analysis: Analysis, estimand: Estimand, step: Floats, time_diff: Floats
) -> Interval | None:
    """In the discounted return of an episode: a ratio of two sums by unit, linearized."""
    traffic, trials = analysis.traffic, analysis.trials
    elapsed = step
    if estimand.time_unit:
        order = np.argsort(traffic.episode, kind="stable")
        gaps = np.nan_to_num(time_diff[order]).clip(0)
        elapsed = np.empty(len(step))
        elapsed[order] = (np.cumsum(gaps) - gaps) / estimand.time_unit
        elapsed -= elapsed[traffic.first_rows][traffic.episode]
    discounted = traffic.reward * estimand.gamma**elapsed * (step < (estimand.horizon or np.inf))

    first_row = traffic.first_rows[traffic.episode[trials.rows]]
    from_start = (step[first_row] == 0) & (first_row >= trials.first_row[trials.trial_of_row])
    weight = trials.row_weight * from_start * analysis.maturity.counted[trials.rows]
    returns = sum_of_each(trials.trial_of_row, weight * discounted[trials.rows], len(trials))
    episodes = sum_of_each(trials.trial_of_row, weight * (trials.rows == first_row), len(trials))
    compared, treated = (episodes > 0) & (analysis.design.weight > 0), trials.is_candidate
    if min(np.sum(compared & treated), np.sum(compared & ~treated)) < analysis.gate.min_units:
        return None
    sums, counts = analysis.design.contrast(returns), analysis.design.contrast(episodes)
    mean_count = np.where(treated, counts.candidate.value, counts.control.value)
    ratio = np.where(treated, sums.candidate.value, sums.control.value) / mean_count
    return analysis.design.contrast(ratio + (returns - ratio * episodes) / mean_count).lift
