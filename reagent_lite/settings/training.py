"""Settings of the split, the networks and their training."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from reagent_lite.settings.base import Section


class Split(Section):
    """How units are divided among training, validation and test."""

    by: Literal["hash", "time"] = "hash"
    """A stable hash of the unit, or the time of its first decision (the latest are the test)."""
    validation: float = Field(0.1, gt=0, lt=1)
    """The share of units that chooses the checkpoint."""
    test: float = Field(0.2, gt=0, lt=1)
    """The share of units that the report rests on."""

    @model_validator(mode="after")
    def _leaves_training(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("split.validation and split.test must add up to less than 1")
        return self


class Network(Section):
    """The shape of the networks. Null is the algorithm's choice."""

    hidden: list[PositiveInt] | None = Field(None, min_length=1)
    """Layer widths."""
    dueling: bool | None = None
    """Separate the state's value from each discrete action's advantage."""
    head: Literal["scalar", "c51", "qr", "iqn"] | None = None
    """What is learned of the return: its mean, or its distribution."""
    atoms: int | None = Field(None, ge=2)
    """The atoms of C51 (51), or the quantiles of QR-DQN (16) or IQN (8)."""
    noisy: bool | None = None
    """Online only: explore with noisy nets instead of epsilon."""


class Training(Section):
    """The algorithm and its training loop. Null is the algorithm's choice, from the data."""

    steps: PositiveInt | None = None
    """Gradient updates, for each recipe that is tried."""
    batch_size: PositiveInt = 256
    """Rows per update, over all devices. Unless it is set, it grows with the logs and devices."""
    learning_rate: PositiveFloat | None = None
    """Adam's rate at the start. It falls to zero along a cosine."""
    weight_decay: NonNegativeFloat | None = None
    """AdamW's decoupled decay."""
    target_rate: float | None = Field(None, gt=0, le=1)
    """Polyak rate (tau): how far the target network moves toward the online one per update."""
    block: PositiveInt | None = None
    """Updates whose batches and targets are prepared at once; 1 is the textbook algorithm."""
    n_step: PositiveInt | None = None
    """Logged steps summed before bootstrapping. Null tries several, and CPE chooses."""
    double: bool | None = None
    """Double Q-learning: the online network picks the next action, the target network values it."""
    target: Literal["max", "sarsa"] | None = None
    """Bootstrap from the best next action, or from the logged one."""
    prioritized: bool | None = None
    """Prioritized replay: sample rows by their TD error, with importance weights."""
    safeguard: Literal["none", "cql", "bcq", "bc"] | None = None
    """What keeps the policy near the behavior policy. Null tries one where it may be needed."""
    cql_weight: PositiveFloat | None = None
    """The weight of CQL's penalty, with values in units of the returns' standard deviation."""
    bcq_threshold: float | None = Field(None, gt=0, le=1)
    """BCQ keeps an action whose behavior probability is this fraction of the greatest."""
    bc_weight: PositiveFloat | None = None
    """Continuous actions: the weight of TD3+BC's behavior cloning term, against the value."""
    expectile: float | None = Field(None, ge=0.5, lt=1)
    """IQL: 0.5 learns the behavior policy's values, and near 1 its best actions' (0.7)."""
    iql_temperature: PositiveFloat | None = None
    """IQL: a higher one stays nearer the behavior policy. In the returns' deviations (0.03)."""
    action_ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Continuous actions: `[low, high]` by action feature; by default the logged range."""
    max_length_quantile: float = Field(1.0, gt=0, le=1)
    """Episodes longer than this quantile of lengths are left out of training, never of CPE."""
    candidates: PositiveInt = 4
    """Checkpoints of each recipe that CPE chooses among: at all, 1/2, 1/4, ... of the steps."""
    checkpoint_every: PositiveInt = 1000
    """Updates between the saved states that `--resume` can continue from."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs when there is a supported one for each process, and else says why not."""
    parallel: Literal["auto", "data", "recipes"] = "auto"
    """Several devices share each batch, or each trains a recipe or ensemble member of its own."""
    cuda_graphs: bool = True
    """Replay each block of updates as a CUDA graph, on a GPU that shares no batch."""

    @model_validator(mode="after")
    def _ranges_are_ordered(self) -> Self:
        for name, (low, high) in self.action_ranges.items():
            if low >= high:
                raise ValueError(f"training.action_ranges.{name} must be [low, high], low < high")
        return self


class Online(Section):
    """Learning against an environment. It takes `training.steps / replay_ratio` steps there."""

    actors: int = Field(0, ge=0, le=1024)
    """Actor processes on Ray, for a slow simulator. With 0 the learner's own process acts."""
    ray_address: str | None = None
    """A Ray cluster to join. By default that of `RAY_ADDRESS`, or else Ray is started locally."""
    envs: PositiveInt = 8
    """Copies of the environment in each actor, stepped as one vector."""
    asynchronous: bool = False
    """Step each copy in a process of its own, which pays for a slow simulator."""
    replay_ratio: PositiveFloat = 0.25
    """Updates for each step in the environment."""
    replay_size: int = Field(100_000, ge=1000)
    """The latest steps that are kept to learn from."""
    warm_up_steps: int = Field(5000, ge=100)
    """Steps logged before the first update: at random, and as many by the `--init` policy."""
    epsilon_start: float | None = Field(None, ge=0, le=1)
    """1; 0.4 with several actors; 0.1 with `--init`. If continuous, the noise before squashing."""
    epsilon_end: float = Field(0.05, ge=0, le=1)
    """Where the exploration settles. Several actors each keep one value, from start to end."""
    epsilon_share: float = Field(0.3, gt=0, le=1)
    """The share of the run over which it falls, linearly."""
    tests: PositiveInt = 10
    """How often the policy is tested. The checkpoint that tests best is exported."""
    test_episodes: PositiveInt = 20
    """Episodes per test."""
    report_steps: int = Field(10_000, ge=100)
    """Fresh steps of the exported policy, on which the report is made."""


class Ppo(Section):
    """`algorithm=ppo`. It takes `training.steps * training.batch_size / epochs` steps."""

    rollout_steps: PositiveInt = 128
    """Steps of each copy of the environment between updates."""
    epochs: PositiveInt = 10
    """Passes over each rollout."""
    clip_range: PositiveFloat = 0.2
    """How far from 1 the ratio of an action's new probability to its old one may usefully move."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's lambda: 0 is the TD error, and 1 the whole return less the value."""
    entropy_weight: NonNegativeFloat = 0.01
    """The bonus for the policy's entropy, against advantages with a deviation of 1."""
    value_weight: PositiveFloat = 0.5
    """The weight of the value's squared error."""
    max_gradient_norm: PositiveFloat | None = 0.5
    """A longer gradient is scaled down to this."""


class Range(Section):
    """Numbers to search: integers if both ends are integers."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("give low < high, and with log a low above 0")
        return self


class Tune(Section):
    """The search of `tune`."""

    space: dict[str, Range | Annotated[list[Any], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """By dotted key, a list of values or `{low, high, log}`. Empty is the default space."""
    prune: bool = True
    """End a trial whose checkpoint scores below the median of the earlier trials'."""
