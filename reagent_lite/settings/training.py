"""Settings of the split, the networks and the learners."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from reagent_lite.settings.base import Section


class Split(Section):
    """How units are divided among training, validation and test."""

    by: Literal["hash", "time"] = "hash"
    """A stable hash of the unit, or the time of its first decision (the latest are the test)."""
    validation: float = Field(0.1, gt=0, lt=1)
    """The share of units that chooses the checkpoint."""
    test: float = Field(0.2, gt=0, lt=1)
    """The share of units that the report rests on."""

    @model_validator(mode="after")
    def _leaves_training(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("split.validation and split.test must add up to less than 1")
        return self


class Network(Section):
    """The shape of the networks."""

    hidden: list[PositiveInt] = Field([64, 64], min_length=1)
    """Layer widths."""


class Training(Section):
    """The learner and its loop."""

    steps: PositiveInt = 10_000
    """Gradient updates."""
    batch_size: PositiveInt = 256
    """Rows an update, over all devices."""
