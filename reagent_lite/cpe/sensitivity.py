"""What the checks of the logs share: whether a fault of a known size could change the verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from scipy.special import ndtri

from reagent_lite.arrays import Floats
from reagent_lite.cpe.evidence import Claim, Evidence
from reagent_lite.cpe.intervals import DIAGNOSTIC_LEVEL
from reagent_lite.cpe.outcomes import Fitted
from reagent_lite.cpe.report import Reason
from reagent_lite.pages import format_together

BEYOND_CHANCE = float(ndtri((1 + DIAGNOSTIC_LEVEL) / 2))
"""In standard errors."""

_NOTICEABLE = 0.25  # of the interval's width: an end that moves less is not worth a reason


@dataclass(frozen=True)
class Finding:
    reason: Reason
    lift: tuple[float, float] | None = None
    """If the verdict stands: the lift's interval with the fault allowed for."""


@dataclass(frozen=True)
class Stressed:
    """The interval of a claim's lift, once a fault is allowed for."""

    claim: Claim
    low: float
    high: float
    survives: bool
    """Whether the logs show the claim, and still do."""

    def finding(self, code: str, cause: str, mend: str) -> Finding:
        low, high = format_together(self.low, self.high)
        effect = f"Allowing for that, the lift in {self.claim.subject} is {low} to {high}"
        if self.survives:
            text = f"{cause} {effect}, and the verdict stands. {mend}"
            return Finding(Reason(code=code, text=text), (self.low, self.high))
        return Finding(Reason(code=code, text=f"{cause} {effect}. {mend}", blocks=True))


def stress(evidence: Evidence, interval: Callable[[Claim], tuple[float, float]]) -> Stressed | None:
    """The first claim that a fault overturns, or else the reward's if its interval moves much.

    `interval` gives a claim's interval with the fault allowed for.
    """
    shown = evidence.shown_claims
    found = [(claim, *interval(claim)) for claim in shown or evidence.claims[:1]]
    for claim, low, high in found:
        if shown and not claim.holds_for(low, high):
            return Stressed(claim, low, high, survives=False)
    for claim, low, high in found[:1]:
        plain_low, plain_high = evidence.bounds(claim.lift)
        moved = max(abs(low - plain_low), abs(high - plain_high))
        if moved > _NOTICEABLE * (plain_high - plain_low):
            return Stressed(claim, low, high, survives=bool(shown))
    return None


def shifted(
    evidence: Evidence, claim: Claim, least: float, most: float, variance: float = 0.0
) -> tuple[float, float]:
    """The interval of the claim's lift, if its bias needs a correction of `least` to `most`."""
    low, high = evidence.bounds(
        replace(claim.lift, extra_variance=claim.lift.extra_variance + variance)
    )
    return low + least, high + most


def row_weights(evidence: Evidence, policy: Fitted) -> Floats | None:
    """[N]: what the headline multiplies each scored row's reward by; None if it uses no weights."""
    layout = evidence.problem.trajectories
    if policy is evidence.logged:
        return layout.cumulative_discount * layout.row_weight / len(layout)
    if evidence.kind == "importance_weights" and policy.weights:
        return layout.cumulative_discount * policy.weights.normalized
    if evidence.kind == "marginal_weights" and (marginal := policy.sample().marginal):
        return marginal.plain * layout.row_weight / len(layout)
    return None


def compared(evidence: Evidence) -> list[Fitted]:
    """The policy and its baseline."""
    return [*(support.fitted for support in evidence.supports), evidence.logged][:2]
