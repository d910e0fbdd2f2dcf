"""The fitted transforms, as they are stored."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from reagent_lite.data.schema import Feature, Schema
from reagent_lite.errors import newer_format

FORMAT_VERSION = 2
"""The newest version that can be read. `Schema.format_version` is the one to write."""

Kind = Literal[
    "binary",
    "probability",
    "enum",
    "continuous",
    "boxcox",
    "quantile",
    "category",
    "embedding",
    "pooled",
    "constant",
    "dropped",
]


class Transform(BaseModel):
    """How one feature becomes inputs of a network: a number, 0/1 indicators, both or neither.

    The number is `(curve(x) - center) / scale` within `±clip`, for x within [`low`, `high`], and
    0 where x is missing. The curve is the logit for `probability`, Box-Cox of
    `1 + (x - low) / shift` for `boxcox`, x's rank among `knots` for `quantile`, and else x.

    An `embedding` gives a learned vector. That of a list takes the list's other columns too, whose
    kind is `pooled`.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    kind: Kind
    why: str
    """Why this kind was chosen, for the user to read."""
    missing: float = 0.0
    """The share of training rows without a value."""
    flag_missing: bool = False
    """Whether there is a missing-value indicator."""
    values: list[float] = []
    """The encoded values that have a one-hot column."""
    low: float | None = None
    high: float | None = None
    center: float = 0.0
    scale: float = 1.0
    clip: float = 10.0
    shift: float = 1.0
    power: float = 1.0
    knots: list[float] = []
    vocabulary: int = Field(0, exclude_if=lambda value: value == 0)
    """Of an embedding: how many values have a vector. One more is for all other values."""
    dimensions: int = Field(0, exclude_if=lambda value: value == 0)
    slots: int = Field(1, exclude_if=lambda value: value == 1)
    """How many columns it pools, from its own on."""
    vectors: str | None = Field(None, exclude_if=lambda value: value is None, repr=False)
    """As `embedding.pack_vectors` writes them. Until training has learned them, they are random."""

    @property
    def has_number(self) -> bool:
        return self.kind not in ("category", "embedding", "pooled", "constant", "dropped")

    @property
    def width(self) -> int:
        """How many inputs of the network the feature becomes."""
        return int(self.has_number) + len(self.values) + self.dimensions + int(self.flag_missing)


class Row(NamedTuple):
    """One line of the table that users read."""

    feature: str
    kind: str
    missing: float
    range: str
    why: str


class Normalization(BaseModel):
    """The inputs of a model, and a transform for each, in the same order."""

    model_config = ConfigDict(frozen=True)

    format: Literal["reagent-lite normalization"] = "reagent-lite normalization"
    format_version: int = 1
    inputs: Schema
    state: list[Transform]
    action: list[Transform] = []
    reward: Transform | None = Field(None, exclude_if=lambda value: value is None)
    """For the rewards of earlier steps, if the inputs have a history."""

    @field_validator("format_version", mode="before")
    @classmethod
    def _check_version(cls, version: Any) -> Any:
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise newer_format("this normalization", version, FORMAT_VERSION)
        return version

    def with_version(self) -> "Normalization":
        """A copy with the oldest `format_version` that can hold it."""
        is_embedded = any(each.kind == "embedding" for each in (*self.state, *self.action))
        version = 2 if is_embedded else self.inputs.format_version
        return self.model_copy(update={"format_version": version})

    def rows(self) -> list[Row]:
        """A line for each feature. Those of the action are named `action.NAME`."""
        groups = [
            ("", self.inputs.state_features, self.state),
            ("action.", self.inputs.action_features, self.action),
        ]
        return [
            _row(prefix, feature, each)
            for prefix, features, transforms in groups
            for feature, each in zip(features, transforms, strict=True)
            if each.kind != "pooled"
        ]


def _row(prefix: str, feature: Feature, transform: Transform) -> Row:
    name, extent = feature.name, _range(feature)
    if feature.part == "id":
        name, extent = feature.logged_name, f"{transform.vocabulary} ids"
    return Row(prefix + name, transform.kind, transform.missing, extent, transform.why)


def _range(feature: Feature) -> str:
    if feature.categories is not None:
        count = len(feature.categories)
        return "1 category" if count == 1 else f"{count} categories"
    if feature.low is None or feature.high is None:
        return "none"
    if feature.low == feature.high:
        return f"{feature.low:.12g}"
    # Timestamps and large ids differ only in their last digits.
    digits = 4 if feature.high - feature.low > 0.01 * abs(feature.high) else 16
    return f"{feature.low:.{digits}g} to {feature.high:.{digits}g}"
