"""Settings of counterfactual policy evaluation and its gate."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from reagent_lite.settings.base import Section


class Cpe(Section):
    """What is estimated, and how."""

    gamma: float | None = Field(None, ge=0, le=1)
    """The discount of the estimated return; by default `gamma`."""
    horizon: PositiveInt | None = None
    """The steps that count; by default the whole episode."""


class Gate(Section):
    """What a policy must show to get `ship`."""

    min_lift: float = 0.0
    """The lift to beat."""
    guardrails: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """How far each of `metrics` may fall."""
