"""The `_manifest.json` of a folder of transitions."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from reagent_lite.data.actions import ActionKind
from reagent_lite.data.delays import FeedbackDelays
from reagent_lite.errors import InputError, newer_format
from reagent_lite.settings import Settings

FORMAT = "reagent-lite transitions"
FORMAT_VERSION = 2
"""The newest version that can be read. `TableSchema.format_version` is the one to write."""
FILE_NAME = "_manifest.json"

NOT_KEPT = {
    "torn_line": "are a torn last line",
    "outside_ds_range": "are outside the ds range",
    "held_back": "are too young for feedback.window",
    "after_the_end": "follow feedback that ended their episode",
    "repeat": "repeat another row",
    "retry": "are a client's retries",
    "final_state": "only carry a final state",
    "set_aside": "are in episodes that were set aside",
}
"""Why rows are not transitions: the keys of `Counts.not_kept`, and their words in messages."""
ENDINGS = {
    "one_step": "terminal by one_step",
    "said_terminal": "terminal as logged",
    "max_steps": "truncated at episodes.max_steps",
    "past_ds_range": "truncated by the ds range",
    "past_window": "truncated by feedback.window",
    "idle_timeout": "terminal by episodes.idle_timeout",
    "said_not_terminal": "truncated as logged",
    "not_idle": "truncated, since they were active within episodes.idle_timeout of the logs' end",
    "assumed": "assumed to be {end}, since the logs do not say (episodes.end)",
}
"""The same for `Counts.endings`."""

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
    decimal_comma: list[str] = []
    """The features whose text had a decimal comma, so that requests are read in the same way."""
    times: list[str] = []
    """The numbers that are times, since 1970."""
    id_lists: list[str] = []
    """The text features whose values are lists of ids, as JSON."""
    item_key: str | None = None
    """If the files hold ids as actions: the column of ids of the item table that is beside them."""
    items_checksum: str | None = None

    @property
    def format_version(self) -> int:
        """The oldest that holds it. Version 1 has a state, and no weights, lists or items."""
        return (
            2 if self.weighted or self.id_lists or self.item_key or not self.state_features else 1
        )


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
    format_version: int = 1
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
    feedback_delays: FeedbackDelays | None = None
    """None without feedback, if it or the decisions have no times, or from an older release."""
    settings: dict[str, Any] = {}
    """The timeline's settings, by dotted key."""
    files: list[str] = []


def timeline_settings(settings: Settings, *, stated_only: bool = False) -> dict[str, Any]:
    """The settings that shape transitions, by dotted key."""
    sections = {"one_step", "columns", "logs", "episodes", "feedback", "reward"}
    if settings.items.path:
        sections.add("items")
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
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Run `reagent-lite timeline` again.") from error
