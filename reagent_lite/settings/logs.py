"""Settings of the timeline: how logs are read, and how their episodes end."""

import codecs
from datetime import date, datetime
from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from reagent_lite.settings.base import Duration, Section


class Columns(Section):
    """Your name for each log column. A dotted name, such as `outcome.click`, is a nested field."""

    mdp_id: str | None = None
    """The episode."""
    sequence_number: str | None = None
    """The order within an episode: an integer or a timestamp."""
    state_features: str | list[str] | None = None
    """A column of maps or vectors or, for a flat table, a list of names and globs; [] for none."""
    action: str | list[str] | None = None
    """A column of names, maps or vectors, or a list of the columns that hold an action's parts."""
    reward: str | None = None
    """What the action earned."""
    action_probability: str | None = None
    """The behavior policy's chance, or density, of the action."""
    possible_actions: str | None = None
    """The candidates: names or maps of features, or a 0/1 mask over numbered actions."""
    possible_actions_mask: str | None = None
    """For each of `possible_actions`, or each numbered action, whether it could be chosen."""
    terminal: str | None = None
    """True where the episode really ended."""
    truncated: str | None = None
    """True where the episode was cut off, as by a time limit."""
    next_state_features: str | list[str] | None = None
    """The state after the action: maps, vectors, or flat columns such as `next_age` for `age`."""
    metrics: str | list[str] | None = None
    """A column of maps from name to number, or a list of names and globs."""
    unit_id: str | None = None
    """The customer behind several episodes."""
    action_index: str | None = None
    """The action's index in `possible_actions`, from 0."""
    action_probabilities: str | None = None
    """The behavior policy's chance of each of `possible_actions`."""
    model_version: str | None = None
    """The policy that made the decision."""
    decision_id: str | None = None
    """The key by which late feedback is joined."""
    timestamp: str | None = None
    """When the decision was made."""
    ds: str | None = None
    """The date partition."""
    weight: str | None = None
    """The row's sampling weight, for down-sampled logs: 10 if one such row in ten was kept."""


class Logs(Section):
    """How log files are read and checked."""

    ds_start: date | None = None
    """The first `ds` to keep."""
    ds_end: date | None = None
    """The last `ds` to keep."""
    bad_episodes: Literal["stop", "set_aside"] = "stop"
    """Whether a row that fails a check stops the job, or sets its whole episode aside."""
    action_probability: float | None = Field(None, gt=0)
    """The propensity of every row, for a randomized design whose logs do not hold it."""
    feature_types: dict[str, Literal["number", "boolean", "text", "time", "ids"]] = Field(
        default_factory=dict
    )
    """The type of each named feature, in place of the one that its values suggest."""
    missing: list[str] | None = None
    """Words for a missing number or, in CSV, name; by default NA, NULL and the like."""
    time_diff_from: Literal["sequence_number", "timestamp"] | None = None
    """The clock of `time_diff`; by default `sequence_number`, unless the service made that up."""
    date_order: Literal["day_first", "month_first"] | None = None
    """How to read 01/02/2024 when no other date in the column settles it."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers written as text, where a column does not settle it."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The separator of CSV cells; by default it is found from each file's header."""
    encoding: str | None = None
    """The encoding of text files; by default UTF-8, UTF-16 or Windows-1252, as each file shows."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            b"a".decode(name or "utf-8", errors="ignore")
        except LookupError:
            raise ValueError("give an encoding such as utf-8, utf-16 or cp1252") from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _ordered_range(self) -> Self:
        if self.ds_start and self.ds_end and self.ds_start > self.ds_end:
            raise ValueError("ds_start must not be after ds_end")
        return self


class EpisodeRules(Section):
    """How an episode ends."""

    end: Literal["terminal", "truncated"] = "terminal"
    """What an ending is when the log does not say."""
    max_steps: PositiveInt | None = None
    """An episode with this many actions was cut off."""
    idle_timeout: Duration | None = None
    """An episode that was silent for this long before the logs end is over."""
    from_flags: bool = False
    """The logs have no ids: an episode ends at a `terminal` or `truncated` flag, in file order."""


class Feedback(Section):
    """How late rewards are joined to decisions."""

    path: str | None = None
    """A file, folder or glob of feedback: `--feedback`, for commands that lack that option."""
    timestamp: str | None = None
    """The feedback's column of times, if it is not named as the decisions' is."""
    default_reward: float = 0.0
    """The reward of a decision that has neither feedback nor a reward of its own."""
    window: Duration | None = None
    """Feedback counts for this long after its decision; younger decisions are held back."""
    as_of: datetime | None = None
    """When the feedback was complete (UTC); by default the latest time in logs and feedback."""


class Reward(Section):
    """How the reward is made."""

    weights: dict[str, float] = Field(default_factory=dict)
    """When set, the reward is this weighted sum of `metrics`; an absent metric counts as 0."""
    low: float | None = None
    """A smaller reward counts as this one."""
    high: float | None = None
    """A larger reward counts as this one."""

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("reward.low must be less than reward.high")
        return self
