"""Settings of what a policy sees of the earlier steps of an episode."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from reagent_lite.settings.base import Section

MAX_STEPS = 128


class HistorySettings(Section):
    """What the policy sees of an episode's earlier steps: their features, actions and rewards."""

    steps: int = Field(0, ge=0, le=MAX_STEPS)
    """How many earlier steps it sees. Requests must then carry them."""
    encoder: Literal["auto", "stack", "gru"] = "auto"
    """The steps side by side, or through a GRU. `auto` takes the GRU for more than 16 steps."""
    burn_in: NonNegativeInt | None = None
    """The oldest steps, which only warm up the GRU's state; by default all but the latest 16."""
    reward_delay: NonNegativeInt = 0
    """Hide the rewards of this many latest steps, if they come late and the logs give no times."""

    @model_validator(mode="after")
    def _leaves_a_step_to_train_on(self) -> Self:
        if self.burn_in and self.burn_in >= self.steps:
            raise ValueError("history.burn_in must be less than history.steps")
        if self.burn_in and self.encoder == "stack":
            raise ValueError("history.burn_in applies only to history.encoder=gru")
        return self
