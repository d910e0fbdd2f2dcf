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
    folds: int = Field(3, ge=2, le=20)
    """The folds for cross-fitting, by which no model scores the units that it was fitted on."""
    trees: PositiveInt = 8
    """The trees that FQE averages in each fold, where the states are too many for a table."""
    min_memory_lags: int = Field(4, ge=1, le=64)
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
    """The share of a policy's steps that may lie in the outermost 0.5% of a logged feature."""
    markov_level: float = Field(0.05, ge=0, le=1)
    """The Markov check fails if its p-value is below this."""
    memory_tolerance: float = Field(0.05, ge=0, le=1)
    """The effect of hidden state, as a share of the lift, that the Markov check lets pass."""
    assume_markov: bool = False
    """Let the narrower `mdr` decide: you vouch that the features are a Markov state."""
    allow_estimated_propensities: bool = False
    """Trust estimated propensities: you vouch that the behavior policy saw only the features."""
    allow_model_only: bool = False
    """Give a verdict on DM alone, though its interval leaves out the value model's bias."""
    accept: list[LogFault] = Field(default_factory=list)
    """Suspected faults of the logs that you vouch are none, by the codes of their reasons."""
