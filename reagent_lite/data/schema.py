"""What a model takes: its features, in the order of the graph's columns, and its action space.

`values` has the rule by which a raw value becomes the number in a feature's column.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from reagent_lite.data.actions import ACTION_SPACES, ActionKind, ActionSpace


class TextFormat(BaseModel):
    """How the training logs wrote values as text: the `logs` settings of the same names."""

    model_config = ConfigDict(frozen=True)

    missing: list[str] | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day_first", "month_first"] | None = None


class Feature(BaseModel):
    """One input column of the graph."""

    model_config = ConfigDict(frozen=True)

    name: str
    categories: list[str] | None = None
    """The vocabulary of a categorical feature; None for a number, a boolean or a time."""
    low: float | None = None
    high: float | None = None
    """The range of a number in training. For a continuous action, the range that is served."""
    text_format: TextFormat | None = Field(None, exclude_if=lambda value: value is None)
    """Stored only if the training logs were not read by the defaults."""

    @property
    def kind(self) -> Literal["number", "text"] | None:
        """None for a feature that had no value in training, and so may turn out to be either."""
        if self.categories is not None:
            return "text"
        return None if self.low is None and self.high is None else "number"

    @property
    def unseen_code(self) -> int:
        """The graph's input for a category that training did not see."""
        return len(self.categories or ())

    def code(self, category: str) -> int:
        """The graph's input for a category, for callers that run the ONNX graph themselves."""
        if self.categories and category in self.categories:
            return self.categories.index(category)
        return self.unseen_code


class History(BaseModel):
    """What a model sees of an episode's earlier steps: the `history` settings, with none open."""

    model_config = ConfigDict(frozen=True)

    steps: int
    encoder: Literal["stack", "gru"] = "stack"
    burn_in: int = 0
    reward_delay: int = 0
    """The model ignores the rewards of this many latest steps, since training never knew them."""

    @property
    def sees_rewards(self) -> bool:
        return self.reward_delay < self.steps


class Schema(BaseModel):
    """The features of a state and the form of an action, in the order of the graph's columns."""

    model_config = ConfigDict(frozen=True)

    state_features: list[Feature]
    action_kind: ActionKind
    actions: list[str] = []
    """The names of discrete actions."""
    action_features: list[Feature] = []
    """The features of a parametric or continuous action."""
    history: History | None = Field(None, exclude_if=lambda value: value is None)
    """Stored only for a model that sees earlier steps."""

    @property
    def history_steps(self) -> int:
        return self.history.steps if self.history else 0

    @property
    def format_version(self) -> int:
        """The oldest version of normalizations, runs and bundles that can hold these inputs."""
        return 2 if self.history else 1

    @property
    def action_space(self) -> ActionSpace:
        return ACTION_SPACES[self.action_kind](self.actions, self.action_features)

    def with_text_format(
        self, timeline_settings: Mapping[str, Any], decimal_comma: Collection[str] = ()
    ) -> Self:
        """A copy whose features read text as the timeline read it in the training logs.

        Args:
            timeline_settings: The `settings` of the transitions' manifest, by dotted key.
            decimal_comma: The features in which the timeline found a decimal comma.
        """
        stated = {key: timeline_settings.get(f"logs.{key}") for key in TextFormat.model_fields}

        def with_format(feature: Feature) -> Feature:
            found = {"decimal": "comma"} if feature.name in decimal_comma else {}
            text_format = TextFormat.model_validate(stated | found)
            if text_format == TextFormat():
                return feature
            return feature.model_copy(update={"text_format": text_format})

        return self.model_copy(
            update={
                "state_features": list(map(with_format, self.state_features)),
                "action_features": list(map(with_format, self.action_features)),
            }
        )
