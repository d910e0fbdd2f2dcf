"""Settings of the per-feature transforms."""

from typing import Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator, model_validator

from reagent_lite.settings.base import Section

ChosenKind = Literal[
    "binary", "probability", "enum", "continuous", "boxcox", "quantile", "embedding", "dropped"
]


class Override(Section):
    """What is set by hand for one feature."""

    kind: ChosenKind | None = None
    """The transform, in place of the one that the values suggest."""
    low: float | None = None
    """Smaller values count as this one."""
    high: float | None = None
    """Larger values count as this one."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("low must be less than high")
        return self


class NormalizationSettings(Section):
    """How a transform is chosen for each feature."""

    sample_rows: int = Field(100_000, ge=100)
    """The most rows that the choice rests on. Ranges and missing shares count every row."""
    max_categories: int = Field(512, ge=2)
    """The most values of one feature that get an input of their own."""
    max_embedded: int = Field(1_000_000, ge=0, le=4_000_000)
    """The most values of a wider category, or ids of a list, that get a learned vector."""
    embedding_size: int = Field(8, ge=1, le=128)
    """The length of each learned vector."""
    max_list_length: int = Field(32, ge=1, le=1024)
    """Of a longer list of ids, only the last ones are pooled."""
    time_zone: str = "UTC"
    """The zone of a time's hour and weekday, such as Europe/Berlin."""
    clip: float = Field(10.0, ge=1, le=1e6)
    """A normalized number stays within this many standard deviations."""
    overrides: dict[str, Override] = Field(default_factory=dict)
    """By state feature: a `kind`, and `low` and `high` to clip its raw values to."""
    action_overrides: dict[str, Override] = Field(default_factory=dict)
    """The same for the features of parametric actions."""

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return name if name == "UTC" else ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("give UTC, or a zone's name such as Europe/Berlin") from None
