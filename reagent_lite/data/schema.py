"""What a model sees, and the one rule by which a raw feature becomes a number.

A number stays itself, in float64. A boolean is 0 or 1. A category is its place in the vocabulary,
and one past the end when it is not there. A missing value is NaN, and so is a category of ""
or "NaN".
"""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from reagent_lite.data.actions import ACTION_SPACES, ActionKind, ActionSpace


class Feature(BaseModel):
    """One input column of the graph."""

    model_config = ConfigDict(frozen=True)

    name: str
    categories: list[str] | None = None
    """The vocabulary of a text feature; None for a number or a boolean."""
    low: float | None = None
    high: float | None = None
    """The range of a number in training. For a continuous action, the range that is served."""

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories or ())}

    @property
    def unseen_code(self) -> int:
        return len(self._codes)

    def code(self, category: str) -> int:
        return self._codes.get(category, self.unseen_code)


class Schema(BaseModel):
    """The features of a state and the form of an action, in the order of the graph's columns."""

    model_config = ConfigDict(frozen=True)

    state_features: list[Feature]
    action_kind: ActionKind
    actions: list[str] = []
    """The names of discrete actions."""
    action_features: list[Feature] = []
    """The features of a parametric or continuous action."""

    @property
    def action_space(self) -> ActionSpace:
        return ACTION_SPACES[self.action_kind](self.actions, self.action_features)
