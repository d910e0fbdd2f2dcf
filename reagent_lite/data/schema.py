"""What a model takes: its features, in the order of the graph's columns, and its action space.

`values` has the rule by which a raw value becomes the number in a feature's column.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from reagent_lite.data.actions import ACTION_SPACES, ActionKind, ActionSpace


def _is_none(value: object) -> bool:
    return value is None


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
    text_format: TextFormat | None = Field(None, exclude_if=_is_none)
    """Stored only if the training logs were not read by the defaults."""
    source: str | None = Field(None, exclude_if=_is_none)
    """The logged time or list of ids that this column is derived from, as `derived` describes."""
    part: Literal["age", "epoch", "hour", "weekday", "length", "id"] | None = Field(
        None, exclude_if=_is_none
    )
    time_zone: str | None = Field(None, exclude_if=_is_none)
    """Of an hour or a weekday, unless it is UTC."""
    ids: list[str] | None = Field(None, exclude_if=_is_none)
    """In a list's first column, its length: the vocabulary of its ids."""
    slots: int | None = Field(None, exclude_if=_is_none)
    """There too: how many columns of ids follow. They have no `kind`."""

    @property
    def logged_name(self) -> str:
        """The name under which logs and requests hold its value."""
        return self.source or self.name

    @property
    def kind(self) -> Literal["number", "text"] | None:
        """None for a feature that had no value in training, and so may turn out to be either."""
        if self.categories is not None:
            return "text"
        return None if self.low is None and self.high is None else "number"

    @property
    def is_amount(self) -> bool:
        """Whether its values are numbers, and not indexes into a vocabulary."""
        return self.categories is None and self.part != "id"

    @property
    def unseen_code(self) -> int:
        """The graph's input for a category that training did not see."""
        return len(self.categories or ())

    def code(self, category: str) -> int:
        """The graph's input for a category, for callers that run the ONNX graph themselves."""
        if self.categories and category in self.categories:
            return self.categories.index(category)
        return self.unseen_code


def logged_features(features: Sequence[Feature]) -> list[Feature]:
    """The features as logs and requests hold them: a time is one number, and a list one text."""
    found: dict[str, Feature] = {}
    for each in features:
        name = each.logged_name
        if each.source is None:
            found[name] = each
        elif each.part in ("length", "id"):
            found[name] = Feature(name=name, categories=[])
        else:
            unbounded = Feature(name=name, low=-math.inf, high=math.inf)
            found[name] = unbounded.model_copy(update={"text_format": each.text_format})
    return list(found.values())


class History(BaseModel):
    """What a model sees of an episode's earlier steps: the `history` settings, with none open."""

    model_config = ConfigDict(frozen=True)

    steps: int
    encoder: Literal["stack", "gru"] = "stack"
    burn_in: int = 0
    reward_delay: int = 0
    """The model ignores the rewards of this many latest steps, since training never knew them."""
    default_reward: float = 0.0
    """The training logs' `feedback.default_reward`."""
    default_delay: int = 0
    """In this many latest steps the model takes `default_reward` for a missing reward, since in
    training a step without feedback was still missing there."""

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
    history: History | None = Field(None, exclude_if=_is_none)
    """Stored only for a model that sees earlier steps."""
    item_key: str | None = Field(None, exclude_if=_is_none)
    """For a model with an item table: its column of ids."""
    items_checksum: str | None = Field(None, exclude_if=_is_none)
    """Of that table, so that another table makes another model version."""

    @property
    def history_steps(self) -> int:
        return self.history.steps if self.history else 0

    @property
    def format_version(self) -> int:
        """The oldest version of normalizations, runs and bundles that can hold these inputs."""
        is_derived = any(each.source for each in (*self.state_features, *self.action_features))
        return 2 if self.history or is_derived or self.item_key else 1

    @property
    def has_ages(self) -> bool:
        """Whether any column depends on the time of the decision."""
        return any(each.part == "age" for each in (*self.state_features, *self.action_features))

    @property
    def times(self) -> list[str]:
        """The logged features that the model takes as times."""
        features = *self.state_features, *self.action_features
        return sorted({each.logged_name for each in features if each.part == "hour"})

    def as_logged(self) -> Self:
        """A copy with `logged_features`, to compare with the features of logs."""
        state, action = map(logged_features, (self.state_features, self.action_features))
        return self.model_copy(update={"state_features": state, "action_features": action})

    @property
    def action_space(self) -> ActionSpace:
        return ACTION_SPACES[self.action_kind](self.actions, self.action_features, self.item_key)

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
            found = {"decimal": "comma"} if feature.logged_name in decimal_comma else {}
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
