"""What `inspect` returns, which is also what `inspect.json` holds."""

import json
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict

from reagent_lite.data.actions import ActionKind
from reagent_lite.inspection.page import render_page
from reagent_lite.output import contents
from reagent_lite.pages import embed
from reagent_lite.settings import Settings, layered

FORMAT = "reagent-lite inspection"
JSON_FILE, HTML_FILE, SETTINGS_FILE = "inspect.json", "inspect.html", "settings.yaml"

Verdict = Literal["sequential", "bandit", "no_signal"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Reason(_Part):
    code: str
    text: str
    warning: bool = False
    """Whether it is something to look into, rather than a reason for the verdict."""


class Effect(_Part):
    """The share of an outcome's variance that the action explains, with a 95% interval."""

    value: float
    low: float
    high: float
    found: bool
    """Whether it is significant, and larger than the models' errors could explain."""


class FeatureFindings(_Part):
    """Permutation importance, and the action's effect on the feature: shares of variance."""

    importance: float = 0.0
    importance_low: float = 0.0
    importance_high: float = 0.0
    action_sensitivity: float = 0.0
    action_sensitivity_low: float = 0.0
    action_sensitivity_high: float = 0.0
    moved: bool = False
    """Whether the action is found to change it."""
    leaks: str | None = None
    """The outcome that it seems to leak."""


class Fit(_Part):
    """How well the model predicts one target on held-out episodes."""

    explained: float
    """R squared. Below 0 the model is worse than the mean."""
    log_likelihood_gain: float
    """Nats per row, over a model that ignores the state and the action."""


class ActionUse(_Part):
    """In how many rows an action, or an action with some feature value, was taken."""

    action: str
    taken: int
    if_uniform: float
    """How often a uniform policy would have taken it."""
    rare: bool


class Memory(_Part):
    """A failed Markov check: earlier steps predict what the state and the action do not."""

    target: str
    """What they predict best."""
    explained: float
    """The share of its variance that only they explain."""
    history_steps: int
    """The recommended `history.steps`."""


class Inspection(_Part):
    """Whether logs suit reinforcement learning, and why. A notebook shows it as a page."""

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
    """From 0, where the state decides the action, to 1 for a uniform behavior policy."""
    propensities: Literal["logged", "estimated"]
    rows: int
    episodes: int
    """Those that were examined: all, or a sample."""
    rows_in_logs: int
    memory: Memory | None = None
    """None if the Markov check finds nothing."""

    def _repr_html_(self) -> str:
        return embed(render_page(self))


def write_inspection(folder: Path, inspection: Inspection, settings: Settings) -> None:
    """If the Markov check failed, also write the settings, with the history that it recommends."""
    if inspection.memory is not None:
        steps = max(inspection.memory.history_steps, settings.history.steps)
        stated = layered(settings, {"history.steps": steps}).model_dump(
            mode="json", exclude_unset=True
        )
        (folder / SETTINGS_FILE).write_text(yaml.safe_dump(stated), encoding="utf-8")
    (folder / JSON_FILE).write_text(inspection.model_dump_json(indent=2), encoding="utf-8")
    (folder / HTML_FILE).write_text(render_page(inspection), encoding="utf-8")


def is_inspection(folder: Path) -> bool:
    """Whether the folder holds an inspection and nothing else."""
    try:
        ours = json.loads((folder / JSON_FILE).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return ours and contents(folder) <= {JSON_FILE, HTML_FILE, SETTINGS_FILE}
