"""Settings of the exploration that is evaluated and served."""

from typing import Self

from pydantic import Field, model_validator

from reagent_lite.settings.base import Section


class PolicySettings(Section):
    """The exploration that is evaluated and served."""

    epsilon: float | None = Field(None, ge=0, le=1)
    """The chance of a uniform choice among the possible actions; 0.02 unless softmax is chosen."""
    temperature: float | None = Field(None, gt=0)
    """Softmax over the Q-values, in units of reward; or over PPO's logits, where 1 is default."""
    noise: float | None = Field(None, ge=0)
    """Continuous actions: the spread before squashing into the range, 0.1 by default; 0 is none."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.epsilon is not None and self.temperature is not None:
            raise ValueError("set policy.epsilon or policy.temperature, not both")
        return self
