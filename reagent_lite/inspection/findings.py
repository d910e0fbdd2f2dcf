"""What `inspect.json` holds."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from reagent_lite.data.actions import ActionKind

FORMAT = "reagent-lite inspection"
JSON_FILE, HTML_FILE = "inspect.json", "inspect.html"

Verdict = Literal["sequential", "bandit", "no_signal"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Reason(_Part):
    code: str
    text: str
    warning: bool = False
    """It is something to look into, rather than a ground of the verdict."""


class Effect(_Part):
    """The share of an outcome's variance that the action explains, with a 95% interval."""

    value: float
    low: float
    high: float
    found: bool
    """It is beyond what chance, or an error of the models, would give."""


class FeatureFindings(_Part):
    """Both measures are shares of variance, with 95% intervals."""

    importance: float = 0.0
    importance_low: float = 0.0
    importance_high: float = 0.0
    action_sensitivity: float = 0.0
    action_sensitivity_low: float = 0.0
    action_sensitivity_high: float = 0.0
    moved: bool = False
    """The action is found to change it."""
    leaks: str | None = None
    """The outcome that it seems to give away."""


class Fit(_Part):
    """How well the model predicts one target, on episodes that it did not see."""

    explained: float
    """The share of variance; below 0 it is worse than the mean."""
    log_likelihood_gain: float
    """Nats a row, over a model that ignores the state and the action."""


class ActionUse(_Part):
    action: str
    taken: int
    if_uniform: float
    """How often a uniform logger would have taken it."""
    rare: bool


class Inspection(_Part):
    format: str = FORMAT
    format_version: int = 1
    verdict: Verdict
    reasons: list[Reason]
    features: dict[str, FeatureFindings]
    effects: dict[str, Effect]
    """Of the action on `reward`, `ending`, `next_reward` and `later_rewards`, if they vary."""
    fit: dict[str, Fit]
    """For `reward`, `ending` and `next_state`, if they vary."""
    action_kind: ActionKind
    actions: list[ActionUse]
    exploration: float
    """From 0, where the state decides the action, to 1 for a uniform logger."""
    propensities: Literal["logged", "estimated"]
    rows: int
    episodes: int
    """Those that were examined: all, or a sample."""
    rows_in_logs: int


def is_inspection(folder: Path) -> bool:
    """Whether the folder holds an inspection and nothing else."""
    try:
        ours = json.loads((folder / JSON_FILE).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return ours and {file.name for file in folder.iterdir()} <= {JSON_FILE, HTML_FILE}
