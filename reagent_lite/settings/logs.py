"""Settings of the timeline: how logs are read, and how their episodes end."""

from typing import Literal

from pydantic import PositiveInt

from reagent_lite.settings.base import Duration, Section


class Columns(Section):
    """The user's name for each log column."""

    state_features: str | list[str] | None = None
    """A column of maps or, for a flat table, a list of names and globs."""


class Logs(Section):
    """How log files are read and checked."""


class EpisodeRules(Section):
    """How an episode ends."""

    end: Literal["terminal", "truncated"] = "terminal"
    """What an ending is when the log does not say."""
    max_steps: PositiveInt | None = None
    """An episode with this many actions was cut off."""
    idle_timeout: Duration | None = None
    """An episode that was silent for this long before the logs end is over."""


class Feedback(Section):
    """How late rewards are joined to decisions."""


class Reward(Section):
    """How the reward is made."""
