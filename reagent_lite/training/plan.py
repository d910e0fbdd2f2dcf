"""Everything that is decided before the first update. It is stored with the run."""

from typing import Any, Literal

from pydantic import BaseModel

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import TrainedOn
from reagent_lite.data.actions import ActionKind
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings, load_settings
from reagent_lite.settings.policy import PolicySettings
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.scale import ValueScale

FORMAT_VERSION = 1


def exploration_of(policy: PolicySettings, kind: ActionKind) -> Exploration:
    given = policy.model_dump(exclude_none=True)
    continuous = kind == "continuous"
    for key in given:
        if (key == "noise") != continuous:
            other = "policy.noise" if continuous else "policy.epsilon or policy.temperature"
            raise InputError(f"policy.{key} does not apply to {kind} actions. Use {other}.")
    return Exploration(**(given or ({"noise": 0.1} if continuous else {"epsilon": 0.02})))


class Checkpoint(BaseModel, frozen=True):
    """The averaged weights of one recipe after some updates: a candidate for export."""

    recipe: str
    step: int

    @property
    def name(self) -> str:
        return f"{self.recipe}-{self.step}"


class Plan(BaseModel, frozen=True):
    format: Literal["reagent-lite run"] = "reagent-lite run"
    format_version: int = FORMAT_VERSION
    stated: dict[str, Any]
    """The settings that the user gave."""
    normalization: Normalization
    scale: ValueScale
    recipes: list[Recipe]
    trained_on: TrainedOn | None = None
    ranks: int = 1
    buffer_rows: int | None = None
    """The rows that a rank holds at a time when it streams; None when it holds all of its own."""

    @property
    def settings(self) -> Settings:
        return load_settings(self.stated)

    @property
    def exploration(self) -> Exploration:
        return exploration_of(self.settings.policy, self.normalization.inputs.action_kind)

    def recipe(self, name: str) -> Recipe:
        return next(recipe for recipe in self.recipes if recipe.name == name)


class Progress(BaseModel):
    """How far a run has come."""

    recipe: int = 0
    """The place of the recipe in training; past the last when all are done."""
    step: int = 0
    checkpoints: list[Checkpoint] = []
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    """Recipe to quantity to (step, value)."""
    stopped: list[str] = []
    """Recipes that went wrong. Their checkpoints are from before that."""
    notes: list[str] = []
    chosen: Checkpoint | None = None
