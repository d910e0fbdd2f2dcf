"""The `_manifest.json` of a folder of transitions."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reagent_lite.data.actions import ActionKind
from reagent_lite.errors import InputError, newer_format
from reagent_lite.settings import Settings

FORMAT = "reagent-lite transitions"
FORMAT_VERSION = 1
FILE_NAME = "_manifest.json"

FeatureType = Literal["number", "boolean", "text"]


class TableSchema(BaseModel):
    action_kind: ActionKind
    state_features: dict[str, FeatureType]
    action_features: dict[str, FeatureType] = {}
    actions: list[str] = []
    """Every discrete action that was taken or possible, sorted."""
    metrics: list[str] = []
    weighted: bool = False
    """Whether the column `sample_weight` holds the weights that `columns.weight` named."""


class Counts(BaseModel):
    """Where every row went: `rows_read` is `transitions` plus all of `not_kept`."""

    rows_read: int
    transitions: int
    episodes: int
    terminal: int
    truncated: int
    not_kept: dict[str, int] = {}
    """Rows that are no transition, by reason."""
    endings: dict[str, int] = {}
    """Episodes, by the rule that decided how they end."""
    set_aside: dict[str, int] = {}
    """Rows that failed a check, by check. Their episodes are in `not_kept` as `set_aside`."""
    began_earlier: int = 0
    """Episodes whose real start is not in the table."""
    feedback: dict[str, int] = {}
    """Feedback rows: `rows_read`, and what became of them."""
    without_feedback: int = 0
    """Transitions that were given `feedback.default_reward`."""


class Manifest(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    table: TableSchema = Field(alias="schema")
    counts: Counts
    warnings: list[str] = []
    fingerprint: str
    """A hash of the content that does not depend on the order of the rows or on the files."""
    time_kind: Literal["steps", "seconds"]
    """The unit of `time_diff`."""
    reward_min: float
    reward_max: float
    as_of: datetime | None = None
    """The time against which the attribution window held decisions back."""
    settings: dict[str, Any] = {}
    """The timeline's settings, by dotted key."""
    files: list[str] = []


def timeline_settings(settings: Settings, *, stated_only: bool = False) -> dict[str, Any]:
    """The settings that shape transitions, by dotted key."""
    sections = {"one_step", "columns", "logs", "episodes", "feedback", "reward"}
    tree = settings.model_dump(mode="json", include=sections, exclude_unset=stated_only)
    flat = {"one_step": tree.pop("one_step")} if "one_step" in tree else {}
    return flat | {f"{name}.{key}": value for name in tree for key, value in tree[name].items()}


def is_transitions(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / FILE_NAME).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise newer_format(path, stored["format_version"], FORMAT_VERSION)
        return Manifest.model_validate(stored)
    except (OSError, json.JSONDecodeError, ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Run `reagent-lite timeline` again.") from error
