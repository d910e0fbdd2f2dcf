"""The root of the settings."""

from typing import Literal

from pydantic import Field

from reagent_lite.settings.base import Duration, Section
from reagent_lite.settings.evaluation import Cpe, Gate
from reagent_lite.settings.history import HistorySettings
from reagent_lite.settings.items import Items
from reagent_lite.settings.logs import Columns, EpisodeRules, Feedback, Logs, Reward
from reagent_lite.settings.normalization import NormalizationSettings
from reagent_lite.settings.policy import PolicySettings
from reagent_lite.settings.training import Network, Online, Ppo, Split, Training, Tune


class Settings(Section):
    """Every setting of every stage; docs/settings.md lists them.

    Args:
        **settings: Top-level settings by name, and a mapping for each section. `load_settings`
            also takes dotted keys and YAML files.

    Example:
        >>> settings = rl.Settings(gamma=0.95, training={"steps": 5000})
        >>> rl.train_offline("logs.csv", "runs/first", settings=settings)
    """

    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds sampling, training and evaluation. The split does not depend on it."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount for one step, or for one `time_unit`."""
    time_unit: Duration | None = None
    """When set, a step is discounted by `gamma ** (time_diff / time_unit)`."""
    one_step: bool = False
    """Each row is an episode of its own: a contextual bandit."""
    algorithm: Literal[
        "auto", "dqn", "rainbow", "parametric_dqn", "factored", "iql", "sac", "td3", "ddpg", "ppo"
    ] = "auto"
    """The learner; `auto` goes by the kind of action, and by how the behavior policy explored."""
    constraints: dict[str, float] = Field(default_factory=dict)
    """By metric, the most that it may average per decision under the learned policy."""
    memory_gb: float = Field(4.0, ge=1)
    """The peak memory of a process, libraries included. Rows beyond it are streamed from disk."""

    columns: Columns = Columns()
    logs: Logs = Logs()
    items: Items = Items()
    episodes: EpisodeRules = EpisodeRules()
    feedback: Feedback = Feedback()
    reward: Reward = Reward()
    split: Split = Split()
    normalization: NormalizationSettings = NormalizationSettings()
    network: Network = Network()
    training: Training = Training()
    history: HistorySettings = HistorySettings()
    online: Online = Online()
    ppo: Ppo = Ppo()
    tune: Tune = Tune()
    policy: PolicySettings = PolicySettings()
    cpe: Cpe = Cpe()
    gate: Gate = Gate()

    @property
    def limited_metrics(self) -> list[str]:
        """Those that bear on a verdict."""
        return list(self.gate.guardrails | self.gate.ceilings | self.constraints)
