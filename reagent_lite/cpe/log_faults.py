"""The checks for faults that lie in the logs, and what they need beside the estimates."""

from dataclasses import dataclass, replace

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe.censoring import cut_by_the_export
from reagent_lite.cpe.clock import Clock
from reagent_lite.cpe.evidence import Evidence
from reagent_lite.cpe.late_feedback import decision_ages, late_feedback
from reagent_lite.cpe.recurring_units import find_recurring_ids, recurring_units
from reagent_lite.cpe.report import Interval, Reason
from reagent_lite.cpe.rounding import rounded_propensities
from reagent_lite.cpe.sensitivity import Finding
from reagent_lite.data.dataset import Dataset
from reagent_lite.settings.evaluation import Gate
from reagent_lite.timeline import Manifest


@dataclass(frozen=True)
class LogFacts:
    manifest: Manifest
    ages: Floats | None
    """For each row in memory, the seconds that its feedback has had to come."""
    recurring_ids: dict[str, Ints]
    """By column, the id of each scored episode."""


def read_log_facts(dataset: Dataset, scored: Bools, in_memory: Bools) -> LogFacts:
    ages = None
    if delays := dataset.manifest.feedback_delays:
        ages = decision_ages(dataset.read(in_memory, ["timestamp", "sequence_number"]), delays)
    return LogFacts(dataset.manifest, ages, find_recurring_ids(dataset, scored))


def check_logs(
    evidence: Evidence, facts: LogFacts | None, clock: Clock | None
) -> tuple[Evidence, list[Reason]]:
    """The reasons, and the evidence with the lift's interval stretched over each fault's effect."""
    findings: list[Finding] = []
    if facts is None or facts.manifest.settings.get("logs.action_probability") is None:
        findings += rounded_propensities(evidence)
    if clock:
        findings += cut_by_the_export(evidence, clock)
    if facts:
        order = clock.row_time if clock else None
        findings += late_feedback(evidence, facts.manifest, facts.ages, order)
        findings += recurring_units(evidence, facts.recurring_ids)
    for each in findings:
        lift = evidence.outcome.lift
        if lift and each.lift and each.reason.code not in evidence.gate.accept:
            low, high = min(lift.low, each.lift[0]), max(lift.high, each.lift[1])
            wider = Interval(value=lift.value, low=low, high=high)
            outcome = evidence.outcome.model_copy(update={"lift": wider})
            evidence = replace(evidence, outcome=outcome)
    return evidence, [each.reason for each in findings]


def with_accepted(reasons: list[Reason], gate: Gate) -> list[Reason]:
    """The reasons, of which those in `gate.accept` neither block nor advise that setting."""
    changed = []
    for reason in reasons:
        if reason.code in gate.accept:
            # The advice to accept it is always the last sentence, and begins with "If".
            text = (
                reason.text.rpartition(" If ")[0] if "gate.accept" in reason.text else reason.text
            )
            reason = Reason(code=reason.code, text=f"{text} You accepted this risk.")
        changed.append(reason)
    return changed
