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
    """The parts into which units are divided, so that no model scores the rows it was fitted on."""
    trees: PositiveInt = 8
    """The trees that each fold's value model averages, where states are too many for a table."""


class Gate(Section):
    """What a policy must show to get `ship`."""

    min_lift: float = 0.0
    """The lift to beat."""
    guardrails: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How far each of `metrics` may fall."""
    min_effective_sample_size: float = Field(100, ge=1)
    """With fewer effective episodes than this, the importance weights are not relied on."""
    max_unsupported: float = Field(0.02, ge=0, le=1)
    """The share of the policy's episodes that may hold an action which the logger never takes."""
    max_past_cuts: float = Field(0.25, ge=0, le=1)
    """The share of the value that a model may supply for what follows cut-off episodes."""
    allow_estimated_propensities: bool = False
    """Give a verdict on estimated propensities: you vouch that the logger saw only the features."""
    allow_model_only: bool = False
    """Give a verdict on DM alone, though its interval leaves out the value model's bias."""
