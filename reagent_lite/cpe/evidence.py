"""All that the gate's checks are given, and the phrases that their reasons share."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe import intervals
from reagent_lite.cpe.clock import Clock
from reagent_lite.cpe.diagnostics import BehaviorChecks, Edge, WeightSummary, most_visited_edge
from reagent_lite.cpe.estimators import ESTIMATORS
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.marginal import MarginalWeights
from reagent_lite.cpe.outcomes import Estimates, Fitted
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import (
    Constraint,
    EvidenceKind,
    Interval,
    MarkovCheck,
    Metric,
    Outcome,
    Reason,
    Verdict,
)
from reagent_lite.settings import Settings
from reagent_lite.settings.evaluation import Gate

SHORTER_HORIZON = "answers a different question: it ignores all later rewards"


@dataclass(frozen=True)
class Support:
    """How well the logs cover one policy."""

    role: str
    """`policy` or `baseline`."""
    fitted: Fitted
    weights: WeightSummary | None
    unsupported: float
    history: Floats | None
    """The history features that its value model saw, if any."""
    gate: Gate

    @cached_property
    def marginal(self) -> MarginalWeights | None:
        """Of the rows in memory."""
        return self.fitted.sample().marginal

    @cached_property
    def edge(self) -> Edge | None:
        if self.marginal is None:
            return None
        # Without the action's ratio, which says nothing of the states and only adds noise.
        return most_visited_edge(
            self.fitted.problem, self.marginal.state_ratio, self.history, self.gate
        )


@dataclass(frozen=True)
class Claim:
    """What a verdict asserts of the reward or of one metric: its lift lies on one side of a bar."""

    metric: str | None
    """None for the reward."""
    estimates: Estimates
    lift: Estimate
    bar: float
    side: int
    """1 for above the bar, and -1 for below."""

    @property
    def subject(self) -> str:
        return "the reward" if self.metric is None else f"the metric {self.metric!r}"

    @property
    def limit_name(self) -> str:
        return "guardrail" if self.side > 0 else "ceiling"

    def margin(self, lift: float) -> float:
        """How far this lift is on the claimed side of the bar; negative if it is on the other."""
        return self.side * (lift - self.bar)

    def holds_for(self, *lifts: float) -> bool:
        """A metric may reach its limit, but the reward must pass its bar."""
        least = min(map(self.margin, lifts))
        return least > 0 if self.metric is None else least >= 0


@dataclass(frozen=True)
class Evidence:
    problem: Problem
    settings: Settings
    clock: Clock | None
    comparisons: int
    behavior: BehaviorChecks
    supports: list[Support]
    """The policy's, then the baseline's unless that is the logged return."""
    logged: Fitted
    markov: MarkovCheck | None
    estimates: Estimates
    guarded: dict[str, Estimates]
    """Those of the metrics that have a guardrail or a ceiling."""
    outcome: Outcome
    metrics: dict[str, Metric]
    constraints: dict[str, Constraint]
    bootstrapped_share: float
    converged: bool
    mixed_versions: int
    """How many behavior policies the baseline mixes; 0 if the user named the baseline."""

    @property
    def gate(self) -> Gate:
        return self.settings.gate

    @property
    def kind(self) -> EvidenceKind | None:
        headline = self.outcome.headline
        return ESTIMATORS[headline.estimator].evidence if headline else None

    @property
    def unit(self) -> Ints:
        """The unit of each episode that the estimates have an influence for."""
        return self.problem.all_scored.unit

    @property
    def sample_weight(self) -> Floats:
        """The sampling weight of each of those episodes."""
        return self.problem.all_scored.sample_weight

    @property
    def reject_below(self) -> float:
        """Zero, unless a negative `gate.min_lift` accepts a policy that is a little worse."""
        return min(self.gate.min_lift, 0.0)

    @cached_property
    def limits(self) -> list[Claim]:
        """That each guardrail and ceiling is kept, for the metrics that have a lift."""
        headline, claims = self.outcome.headline, []
        for side, limits in ((1, self.gate.guardrails), (-1, self.gate.ceilings)):
            for name, limit in limits.items():
                estimates = self.guarded.get(name)
                if headline and estimates and (lift := estimates.lift(headline.estimator)):
                    claims.append(Claim(name, estimates, lift, -side * limit, side))
        return claims

    @cached_property
    def claims(self) -> list[Claim]:
        """What `ship` asserts, the reward first. For a negative lift, what `reject` asserts."""
        headline = self.outcome.headline
        if headline is None or (lift := self.estimates.lift(headline.estimator)) is None:
            return []
        if lift.value < self.reject_below:
            return [Claim(None, self.estimates, lift, self.reject_below, -1)]
        return [Claim(None, self.estimates, lift, self.gate.min_lift, 1), *self.limits]

    @cached_property
    def shown_claims(self) -> list[Claim]:
        """Those whose whole interval is on their side; none unless the reward's is.

        These are what a verdict would rest on, and so what a check must not be able to overturn.
        """
        shown = [claim for claim in self.claims if claim.holds_for(*self.bounds(claim.lift))]
        return shown if shown and shown[0].metric is None else []

    @cached_property
    def out_of_range(self) -> list[str]:
        """The estimators whose value no episode could return."""
        problem = self.problem
        low, high = problem.possible_returns()
        slack = 1e-6 * np.abs(problem.signal_values(0)).max() * problem.trajectories.lengths.max()
        estimates = self.estimates.policy.items()
        return [name for name, each in estimates if not low - slack <= each.value <= high + slack]

    def bounds(self, estimate: Estimate) -> tuple[float, float]:
        """The interval at the report's level."""
        return intervals.bounds(estimate, self.unit, comparisons=self.comparisons)

    def verdict_on(self, lift: Estimate | None) -> Verdict:
        """What the interval of this lift would say by itself."""
        if lift is None:
            return "hold"
        low, high = self.bounds(lift)
        if low > self.gate.min_lift:
            return "ship"
        return "reject" if high < self.reject_below else "hold"

    @property
    def propensity_advice(self) -> str:
        """What to do when the importance weights seem wrong."""
        if self.behavior.propensities.source == "logged":
            return "Check action_probability, and log with more exploration."
        return "The propensities were estimated: log the true ones, or gather more episodes."

    def is_overturned(self, claim: Claim, lift: Interval, change: Estimate, unit: Ints) -> bool:
        """Whether another view of the logs, in which the lift is `lift`, contradicts the claim.

        That view has less data, so it need not confirm the claim, unless it differs by a `change`
        that chance cannot explain. Less of a change is enough if it reverses a verdict.
        """
        if claim.side * change.value >= 0 or claim.holds_for(lift.low, lift.high):
            return False
        is_reversed = bool(self.shown_claims) and claim.margin(lift.value) < 0
        level = intervals.LEVEL if is_reversed else intervals.DIAGNOSTIC_LEVEL
        low, high = intervals.bounds(change, unit, level)
        return not low <= 0 <= high

    def gather_more(self, factor: float) -> str:
        """Advice to gather enough episodes to have `factor` times as many."""
        if factor > 1000:
            return "gather over a thousand times as many episodes"
        needed = max(len(self.unit) * (factor - 1), 1)
        return f"gather about {rounded_up(needed):,} more episodes"


def rounded_up(count: float) -> int:
    """A rough count: two significant digits, and never 0 for a fraction."""
    return math.ceil(float(f"{count:.2g}"))


def blocking(code: str, text: str, unless: bool = False) -> Reason:
    return Reason(code=code, text=text, blocks=not unless)
