"""A service's log to the report of `monitor`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Ints
from reagent_lite.cpe import report as base
from reagent_lite.cpe.report import Interval, NextStep, Reason, StepCode, Verdict
from reagent_lite.data.encode import encode_features
from reagent_lite.data.reference import Column, Reference, action_columns, feature_columns
from reagent_lite.data.schema import Schema
from reagent_lite.monitoring.analysis import Analysis, Measurement
from reagent_lite.monitoring.constraints import measure_constraints
from reagent_lite.monitoring.drift import WINDOWS, Requests, measure_drift
from reagent_lite.monitoring.experiment import Experiment
from reagent_lite.monitoring.maturity import UPLOAD_SECONDS
from reagent_lite.monitoring.prediction import compare_with
from reagent_lite.monitoring.ramp import next_share
from reagent_lite.monitoring.reading import ServiceLog
from reagent_lite.monitoring.report import ArmSummary, Drift, LiveReport, Stage, list_names
from reagent_lite.monitoring.sequences import critical_value
from reagent_lite.monitoring.verdict import judge, limits
from reagent_lite.settings import Settings

_ESTIMAND = (
    "The reward of a unit: the undiscounted sum over the episodes that it has while one share is "
    "in force."
)
_MANY_FALLBACKS, _MANY_DROPPED, _MANY_SPLIT_EPISODES = 0.01, 0.01, 0.05
_STEPS: dict[str, tuple[StepCode, str]] = {
    **dict.fromkeys(
        ["sample_ratio_mismatch", "inconsistent_arms", "arms_differed_before", "split_episodes"],
        (
            "fix_logs",
            "Do not ramp. Correct the cause, and start again under a new experiment name.",
        ),
    ),
    "unknown_metric": ("fix_logs", "Correct the metric's name, or send it in the feedback."),
    "missing_feedback": ("fix_logs", "Send the feedback that is missing, or set feedback.window."),
    "no_candidate": ("canary", "To test a policy, add it to a deployment as the candidate."),
    "stopped": ("canary", "To run the test, give the candidate a share above 0."),
    "lift_below_minimum": ("discard", "Keep the control, and set the candidate's share to 0."),
}


def summarize(
    log: ServiceLog, experiment: Experiment, prediction: base.Report | None, settings: Settings
) -> LiveReport:
    traffic = log.traffic()
    analysis = Analysis(traffic, settings, log.earlier())
    arms = [arm for arm in (experiment.candidate, experiment.control) if arm and arm.manifest]
    references = [
        (arm.version, arm.manifest.inputs, reference)
        for arm in arms
        if arm.manifest and (reference := arm.reference())
    ]
    steps = references[0][2].header.episode_steps if references else None
    verdict, reasons = _verdict(log, experiment, analysis, steps)
    reward = analysis.reward if min(analysis.design.units) >= 2 else None
    outcome = _outcome(reward, experiment)
    summaries = dict(_arms(log, experiment, analysis, reward))
    step = log.numbers("sequence_number_ordinal")[log.rows] - 1
    predicted = None
    if prediction:
        time_diff = log.numbers("time_diff")[log.rows]
        predicted = compare_with(prediction, analysis, experiment, step, time_diff)
    moved = np.intersect1d(traffic.unit[traffic.is_candidate], traffic.unit[~traffic.is_candidate])
    candidate_version = experiment.versions.get("candidate")
    report = LiveReport(
        **(outcome | {"logged": summaries["control"].value}),
        verdict=verdict,
        evidence="live",
        gamma=1.0,
        episodes=int(analysis.maturity.counted[traffic.first_rows].sum()),
        estimand=base.Estimand(
            text=_ESTIMAND, gamma=1.0, time_unit=None, horizon=None, cut_off_episodes=0
        ),
        model_version=candidate_version,
        policy_name=candidate_version,
        reasons=reasons,
        caveats={},
        one_step={},
        metrics=_metrics(analysis, experiment) if reward else {},
        constraints=measure_constraints(analysis) if reward else {},
        min_lift=settings.gate.min_lift * analysis.episodes_per_unit,
        diagnostics=_no_diagnostics(),
        action_shift=[],
        data=base.DataSummary(
            action_kind=log.manifest.table.action_kind,
            rows=len(traffic),
            units=traffic.units,
            left_out={name: count for name, count in log.left_out.items() if count},
            model_versions={arm.model_version: arm.decisions for arm in summaries.values()},
            features=[],
            warnings=log.manifest.warnings,
        ),
        next_step=_next_step(verdict, reasons, experiment),
        experiment=experiment.name,
        share=experiment.share,
        as_of=datetime.fromtimestamp(log.now, UTC),
        arms=summaries,
        stages=list(_stages(analysis)),
        moved_units=len(moved),
        sample_ratio_p_value=analysis.sample_ratio_p_value,
        variance_reduction=_variance_reduction(analysis) if reward else None,
        predicted=predicted,
        drift=_drift(log, analysis, references, settings) if references and len(traffic) else {},
    )
    report.reasons += _decisions_after_the_end(log)
    report.reasons += _notes(report, has_reference=bool(references))
    return report


def _verdict(
    log: ServiceLog, experiment: Experiment, analysis: Analysis, episode_steps: float | None
) -> tuple[Verdict, list[Reason]]:
    if not len(analysis.traffic):
        code = "no_traffic"
        text = (
            f"The log has no decision by what {experiment.path} now holds. Check that the service "
            "has loaded it, and that this is its log folder."
        )
    elif experiment.candidate is None:
        code, text = "no_candidate", "There is no candidate to compare with the control."
    elif (split := log.split_episodes()) > _MANY_SPLIT_EPISODES:
        code = "split_episodes"
        text = (
            f"In {split:.0%} of the episodes the requests name more than one unit, so both arms "
            "may act in one episode. Send the same unit_id with all of an episode's requests."
        )
    else:
        return judge(analysis, experiment.share, episode_steps)
    return "hold", [Reason(code=code, text=text, blocks=True)]


def _next_step(verdict: Verdict, reasons: list[Reason], experiment: Experiment) -> NextStep:
    if verdict == "reject":
        text = "Roll the candidate back: set its share to 0, or run this again with --apply."
        if experiment.share == 0:
            text = "The candidate has been rolled back. Train another."
        return NextStep(code="discard", text=text, reason=reasons[0].code)
    if verdict == "ship":
        text = "The ramp is complete. Make the candidate the control, under a new experiment name."
        if share := next_share(experiment):
            text = f"Raise the candidate's share to {share:g}, or run this again with --apply."
        return NextStep(code="deploy", text=text)
    for reason in reasons:
        if reason.blocks and reason.code in _STEPS:
            code, text = _STEPS[reason.code]
            return NextStep(code=code, text=text, reason=reason.code)
    text = "Keep the share as it is, and run this again when there is more traffic."
    if experiment.share == 1:
        text = "At a share of 1 there is no control. To learn more, start a new experiment."
    return NextStep(code="gather_more", text=text, reason=reasons[0].code)


def _decisions_after_the_end(log: ServiceLog) -> Iterator[Reason]:
    counts = log.manifest.counts
    if (dropped := counts.not_kept.get("after_the_end", 0)) > _MANY_DROPPED * counts.transitions:
        yield Reason(
            code="decisions_after_the_end",
            text=f"{dropped:,} of the log's decisions follow feedback that ended their episode, so "
            "what they earned is not in the lift. Give a customer who returns a new mdp_id, and "
            "the same unit_id.",
        )


def _notes(report: LiveReport, *, has_reference: bool) -> Iterator[Reason]:
    """What is worth knowing, and does not bear on whether the comparison is fair."""
    for name, arm in report.arms.items():
        if arm.fallbacks > _MANY_FALLBACKS * arm.decisions:
            yield Reason(
                code="fallbacks",
                text=f"In the {name}, {arm.fallbacks / arm.decisions:.1%} of the decisions fell "
                "back to the caller's default action. They count for that arm, as its users met "
                "them. The log's column `fallback` has the causes.",
            )
    if report.data.left_out.get("other_models") and "candidate" in report.arms:
        yield Reason(
            code="reused_experiment",
            text=f"{report.data.left_out['other_models']:,} decisions of this experiment are from "
            "when its arms held other models, and are left out. The same units get each candidate "
            "first, so a lasting effect of the last one counts for this one. Give each candidate "
            "an experiment name of its own.",
        )
    if report.predicted and report.predicted.agrees is False:
        yield Reason(
            code="prediction_missed",
            text="The live lift is not what off-policy evaluation predicted. Trust the live one. "
            "Look for drift, and for state that the features do not show.",
        )
    if report.drifted:
        yield Reason(
            code="drift",
            text=f"Unlike the training logs: {list_names(report.drifted)}. Check how the requests "
            "are made, and if they are right, train again on newer logs.",
        )
    if not has_reference:
        yield Reason(
            code="drift_not_measured",
            text="Drift is not measured, since no arm has a bundle with a sample of its training "
            "logs. `train --offline` stores one.",
        )


def _outcome(measurement: Measurement | None, experiment: Experiment) -> dict[str, Any]:
    """The fields of an `Outcome`."""
    if measurement is None:
        return {"logged": None, "baseline": None, "estimates": {}, "headline": None, "lift": None}
    contrast = measurement.contrast
    return {
        "logged": contrast.control,
        "baseline": base.Baseline(**vars(contrast.control), name=experiment.control.version),
        "estimates": {"live": contrast.candidate},
        "headline": base.Headline(**vars(contrast.candidate), estimator="live"),
        "lift": contrast.lift,
    }


def _metrics(analysis: Analysis, experiment: Experiment) -> dict[str, base.Metric]:
    metrics, found = {}, limits(analysis)
    for name in analysis.traffic.metrics:
        measurement = analysis.metric(name)
        assert measurement is not None
        fields = _outcome(measurement, experiment) | {"guardrail": None, "guardrail_met": None}
        for limit in found:
            if limit.metric == name:
                is_met = limit.is_met(analysis.gate.min_events)
                fields |= {limit.kind: limit.size, f"{limit.kind}_met": is_met}
        metrics[name] = base.Metric(**fields, events=measurement.events)
    return metrics


def _arms(
    log: ServiceLog, experiment: Experiment, analysis: Analysis, reward: Measurement | None
) -> Iterator[tuple[str, ArmSummary]]:
    traffic = analysis.traffic
    # Before the candidate had a share, every unit was the control's without being assigned to it.
    in_test = np.flatnonzero(traffic.share > 0)
    if not len(in_test):
        in_test = np.arange(len(traffic))
    first = in_test[np.unique(traffic.unit[in_test], return_index=True)[1]]
    fell_back = ~log.equals("fallback", None)[log.rows]
    for name, version in experiment.versions.items():
        in_arm = traffic.is_candidate == (name == "candidate")
        counted = in_arm[first] & analysis.maturity.counted[first]
        value = getattr(reward.contrast, name) if reward else None
        if experiment.candidate is None:
            value = _mean_of_units(analysis, np.flatnonzero(counted))
        summary = ArmSummary(
            model_version=version,
            units=int(counted.sum()),
            value=value,
            young_units=int(in_arm[first].sum() - counted.sum()),
            decisions=int(in_arm.sum()),
            with_feedback=int(np.isfinite(traffic.feedback_time[in_arm]).sum()),
            fallbacks=int(fell_back[in_arm].sum()),
        )
        yield name, summary


def _mean_of_units(analysis: Analysis, units: Ints) -> Interval | None:
    """The value of an arm that has none to be compared with."""
    if len(units) < analysis.gate.min_units:
        return None
    traffic = analysis.traffic
    totals = np.bincount(traffic.unit, traffic.reward * analysis.maturity.counted)[units]
    margin = critical_value(len(traffic) / 4) * totals.std(ddof=1) / np.sqrt(len(units))
    return Interval(value=totals.mean(), low=totals.mean() - margin, high=totals.mean() + margin)


def _stages(analysis: Analysis) -> Iterator[Stage]:
    trials = analysis.assigned
    for share in np.unique(trials.share):
        design, contrast = analysis.at_share(share)
        has_units = min(design.units) >= analysis.gate.min_units
        treated = trials.is_candidate[trials.share == share]
        since = analysis.traffic.time[trials.first_row[trials.share == share]].min()
        yield Stage(
            share=share,
            since=datetime.fromtimestamp(since, UTC),
            control_units=int((~treated).sum()),
            candidate_units=int(treated.sum()),
            expected_candidate_units=trials.probability[trials.share == share].sum(),
            lift=contrast.lift if contrast and has_units else None,
        )


def _variance_reduction(analysis: Analysis) -> float:
    assert analysis.reward is not None
    plain, adjusted = analysis.design.contrast(analysis.reward.outcome), analysis.reward.contrast
    before, after = (each.lift.high - each.lift.low for each in (plain, adjusted))
    return max(1 - (after / before) ** 2, 0.0) if before else 0.0


def _drift(
    log: ServiceLog,
    analysis: Analysis,
    references: list[tuple[str, Schema, Reference]],
    settings: Settings,
) -> dict[str, Drift]:
    """Features against the first of the references, which is the newest.

    Actions and rewards depend on who acts, so they are those of the bundle that acted most.
    """
    traffic = analysis.traffic
    step = log.numbers("sequence_number_ordinal")[log.rows].astype(np.int64) - 1

    def requests(rows: Ints, columns: dict[str, Column]) -> Requests:
        return Requests(traffic.unit[rows], step[rows], columns, has_episodes=bool(step.any()))

    _, inputs, reference = references[0]
    latest = np.arange(len(traffic))[-max(WINDOWS) :]
    states = log.read(log.rows[latest], "state_features")
    columns = feature_columns(states, inputs.state_features, log.ages_as_of[log.rows[latest]])
    checks = [(reference, "feature", requests(latest, columns))]

    acted = [log.equals("model_version", version)[log.rows] for version, _, _ in references]
    busiest = int(np.argmax([each[latest].sum() for each in acted]))
    (_, inputs, reference), own = references[busiest], np.flatnonzero(acted[busiest])
    if len(rows := own[-max(WINDOWS) :]):
        actions = log.read(log.rows[rows], "action")
        columns = {"action": actions}
        if pa.types.is_struct(actions.type):
            decided = log.ages_as_of[log.rows[rows]]
            encoded = encode_features(actions, inputs.action_features, decided)
            columns = action_columns(inputs.action_features, encoded)
        checks.append((reference, "action", requests(rows, columns)))
    if log.manifest.counts.feedback.get("used"):  # without feedback there is no reward to compare
        rows = own[traffic.time[own] <= _rewards_due(log, analysis, settings)][-max(WINDOWS) :]
        checks.append((reference, "reward", requests(rows, {"reward": traffic.reward[rows]})))
    return measure_drift(checks)


def _rewards_due(log: ServiceLog, analysis: Analysis, settings: Settings) -> float:
    """The time up to which the decisions have their feedback, whichever action they took."""
    due, delays = analysis.maturity.feedback.time, log.manifest.feedback_delays
    if settings.feedback.window or delays is None or not log.manifest.counts.without_feedback:
        return due
    length = log.now - analysis.traffic.time[0]
    if length / 2 < delays.window and length < UPLOAD_SECONDS:
        return due
    return min(due, log.now - delays.window)


def _no_diagnostics() -> base.Diagnostics:
    """A live test has neither importance weights nor a value model."""
    return base.Diagnostics(
        effective_sample_size=None,
        propensities="logged",
        baseline_effective_sample_size=None,
        mean_weight=None,
        mean_step_ratio=None,
        largest_weight_share=None,
        top_percent_weight_share=None,
        weights=None,
        unsupported=0.0,
        past_cuts=0.0,
        value_model=None,
        value_model_uses_step=False,
        value_model_converged=True,
        allowed_range=(None, None),
        out_of_range=[],
        opted_in=[],
    )
