"""Settings of counterfactual policy evaluation and its gate."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from reagent_lite.settings.base import Section

LogFault = Literal[
    "late_feedback", "running_episodes", "recurring_units", "rounded_propensities", "possibly_seen"
]


class Cpe(Section):
    """What is estimated, and how."""

    gamma: float | None = Field(None, ge=0, le=1)
    """The discount of the estimated return; by default `gamma`."""
    horizon: PositiveInt | None = None
    """The steps that count; by default the whole episode."""
    leave_out_running: bool = False
    """Score only episodes that began early enough to end, and let no model continue the others."""
    folds: int = Field(3, ge=2, le=20)
    """The folds for cross-fitting, by which no model scores the units that it was fitted on."""
    trees: PositiveInt = 8
    """The trees that FQE averages in each fold, where the states are too many for a table."""
    min_memory_lags: int = Field(2, ge=1, le=64)
    """The fewest earlier steps that `mdr_memory` corrects for. The logs decide if it takes more."""
    max_history_steps: int = Field(32, ge=0, le=64)
    """The most earlier steps that FQE is refitted with if the Markov check fails (0: no refit)."""
    segments: list[str] | None = None
    """The state features by which the lift is broken down; by default three are chosen."""


class Gate(Section):
    """What a policy must show to get `ship`."""

    min_lift: float = 0.0
    """The lift to beat."""
    guardrails: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How far each of `metrics` may fall."""
    ceilings: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How far each of `metrics` may rise."""
    constraint_tolerance: float = Field(0.1, ge=0)
    """The share of a limit in `constraints` by which the metric's interval may reach past it."""
    min_effective_sample_size: float = Field(100, ge=1)
    """Below this, weights are not relied on. It counts episodes, or rows for marginal weights."""
    min_units: int = Field(30, ge=2)
    """The fewest independent units on which a verdict is given."""
    min_events: PositiveInt = 10
    """The fewest episodes that must have earned other than the commonest return."""
    max_unit_share: float = Field(0.2, gt=0, le=1)
    """The share of the episodes that one unit may have."""
    max_weight_share: float = Field(0.05, gt=0, le=1)
    """A verdict must also hold without each unit that has an episode with more of the weight."""
    max_unsupported: float = Field(0.02, ge=0, le=1)
    """The share of a policy's episodes that may hold an action the behavior policy never takes."""
    max_past_cuts: float = Field(0.25, ge=0, le=1)
    """If more of the value follows truncated episodes, the logged steps must bear it out."""
    max_edge_share: float = Field(0.1, ge=0, le=1)
    """The share of a policy's steps that may lie at an extreme of a logged feature."""
    markov_level: float = Field(0.05, ge=0, le=1)
    """The Markov check fails if its p-value is below this."""
    memory_tolerance: float = Field(0.05, ge=0, le=1)
    """The effect of hidden state, as a share of the lift, that the Markov check lets pass."""
    stress_level: float = Field(0.01, ge=0, le=0.5)
    """The one-sided p-value below which an estimate of hidden state enters the stress test."""
    stress_lags: int = Field(16, ge=1, le=64)
    """The fewest earlier steps whose summed effect always enters the stress test."""
    stress_factor: float = Field(2, ge=1)
    """How many times the stress test counts that effect, in case it is not linear."""
    stress_precision: float = Field(0.2, ge=0)
    """A bias whose error is above this share of the lift is stressed two standard errors less."""
    recent_share: float = Field(1 / 3, ge=0, le=0.5)
    """The latest share of the logs, whose lift must not contradict the verdict (0: no check)."""
    min_counted_share: float = Field(0.5, ge=0, le=1)
    """If gamma and the horizon count less of the average decision, the rest must not contradict."""
    outlier_ratio: float = Field(500, gt=1)
    """A few rewards, or values of a metric, this many times the size of all others are outliers."""
    max_tail_index: float = Field(0.5, ge=0)
    """Returns are heavy-tailed above this extreme value index. From 0.5 they have no variance."""
    tail_reach: float = Field(100, ge=1)
    """A verdict must survive a heavy tail out to a value that comes once in this many such logs."""
    mean_ratio_tolerance: float = Field(0.01, ge=0)
    """How far one step's mean importance ratio may be from 1; three times that if estimated."""
    mean_weight_tolerance: float = Field(0.1, ge=0)
    """How far an episode's mean weight may be above 1; with estimated propensities, below too."""
    propensity_tolerance: float = Field(0.005, ge=0)
    """By how much the logged propensities may understate how often the actions were taken."""
    agreement_tolerance: float = Field(0.01, ge=0)
    """The share of the value by which WIPS and WDR may differ, beyond chance."""
    min_exploration: float = Field(0.02, ge=0, le=1)
    """Without propensities, the least share of the actions that the features must not predict."""
    min_effective_share: float = Field(0.5, ge=0, le=1)
    """Weights have collapsed if their effective sample size is below this share of the episodes."""
    max_unconverged_share: float = Field(0.05, ge=0, le=1)
    """The share of the value that may come from a value model that did not converge."""
    min_logged_steps: PositiveInt = 8
    """The median length that truncated episodes need for their steps to stand for later ones."""
    max_feature_drift: float = Field(0.5, ge=0)
    """And the standard deviations by which a feature may move in their second half."""
    edge_quantile: float = Field(0.005, gt=0, lt=0.5)
    """The share of the logged rows, at either end, that counts as a feature's extreme."""
    min_episodes_at_bound: PositiveInt = 20
    """If this many episodes stop at a feature's extreme, it is a bound with nothing beyond it."""
    assume_markov: bool = False
    """Let the narrower `mdr` decide: you vouch that the features are a Markov state."""
    allow_estimated_propensities: bool = False
    """Trust estimated propensities: you vouch that the behavior policy saw only the features."""
    allow_model_only: bool = False
    """Give a verdict on DM alone, though its interval leaves out the value model's bias."""
    max_incomplete: float = Field(0.02, ge=0, le=1)
    """The share of the returns that may be incomplete before the latest episodes are left out."""
    min_complete: float = Field(0.25, gt=0, le=1)
    """The latest episodes are left out only if this share of the episodes stays."""
    accept: list[LogFault] = Field(default_factory=list)
    """Suspected faults of the logs that you vouch are none, by the codes of their reasons."""
