"""Settings of counterfactual policy evaluation and its gate."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from reagent_lite.settings.base import Section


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


class Gate(Section):
    """What a policy must show to get `ship`."""

    min_lift: float = 0.0
    """The lift to beat."""
    guardrails: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How far each of `metrics` may fall."""
    min_effective_sample_size: float = Field(100, ge=1)
    """With fewer effective episodes than this, the importance weights are not relied on."""
    max_unsupported: float = Field(0.02, ge=0, le=1)
    """The share of a policy's episodes that may hold an action the behavior policy never takes."""
    max_past_cuts: float = Field(0.25, ge=0, le=1)
    """The share of the value that the value model may supply after truncated episodes."""
    allow_estimated_propensities: bool = False
    """Trust estimated propensities: you vouch that the behavior policy saw only the features."""
    allow_model_only: bool = False
    """Give a verdict on DM alone, though its interval leaves out the value model's bias."""
