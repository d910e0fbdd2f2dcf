"""Episodes as a design matrix, and the two sets of targets that are regressed on it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import Feature
from reagent_lite.inspection.statistics import Matrix, Sample, centered, residuals, standardized
from reagent_lite.inspection.treatment import Treatment
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.module import Normalizer

OUTCOMES = ("reward", "ending", "next_reward", "later_rewards")
REWARD, ENDING, NEXT_REWARD, LATER_REWARDS = range(len(OUTCOMES))

_LATER_STEPS = 10
_MAX_INDICATORS = 600
_MIN_CLUSTERS = 20


@dataclass(frozen=True)
class Targets:
    """Groups of columns to predict. Each group has a total variance of 1, or 0 if constant."""

    rows: Ints
    """The rows of the design that have these targets."""
    sample: Sample
    values: Matrix
    edges: Ints
    """[groups + 1]: the offsets of the groups among the columns."""
    scale: Floats
    """[columns]: what each column was divided by."""

    def by_group(self, columns: Matrix) -> Matrix:
        return np.add.reduceat(columns, self.edges[:-1], axis=-1)


@dataclass(frozen=True)
class Design:
    """The inputs come in groups of columns: one for each feature that varies, then one for the
    possible actions if they vary, and last one for the step number."""

    features: list[str]
    inputs: Matrix
    edges: Ints
    """[groups + 1]"""
    sample: Sample
    steps_left: Ints
    """[N]: how many rows follow in the episode."""
    outcomes: Targets
    """A column for each of `OUTCOMES`."""
    changes: Targets | None
    """How each group but the last differs in the next state. None without enough next states."""
    has_rewards: bool
    """Whether any reward is not 0."""

    @property
    def groups(self) -> int:
        return len(self.edges) - 1

    def columns(self, groups: Bools | int) -> Ints:
        """The input columns of one group, or of the groups in a mask."""
        if isinstance(groups, int):
            return np.arange(self.edges[groups], self.edges[groups + 1])
        return np.flatnonzero(groups.repeat(np.diff(self.edges)))

    def name(self, group: int) -> str:
        return repr(self.features[group]) if group < len(self.features) else "the possible actions"

    def without(self, groups: Bools) -> "Design":
        """The design with these groups of inputs set to 0. They remain targets."""
        inputs = self.inputs.copy()
        inputs[:, self.columns(groups)] = 0
        return replace(self, inputs=inputs)

    def previous(self, values: Matrix) -> Matrix:
        """The values of the row before; 0 in the first row of an episode."""
        return np.roll(np.where(self.steps_left[:, None] > 0, values, 0), 1, axis=0)


def make_design(
    episodes: Episodes, normalization: Normalization, treatment: Treatment, rng: np.random.Generator
) -> Design:
    sample = _sample(episodes, rng)
    features, groups = _feature_groups(episodes, normalization)
    if treatment.uniform_mean is not None:
        varies = np.ptp(treatment.uniform_mean, axis=0) > 1e-4
        if varies.any():
            groups.append(centered(treatment.uniform_mean[:, varies]))
    changes = _changes(episodes, groups, sample)
    groups = [group[: episodes.rows] for group in groups]
    groups.append(_step_inputs(episodes, groups))
    steps_left = episodes.offsets[episodes.episode_of_row + 1] - np.arange(episodes.rows) - 1
    return Design(
        features=features,
        inputs=np.hstack(groups),
        edges=offsets_of(np.array([group.shape[1] for group in groups])),
        sample=sample,
        steps_left=steps_left,
        outcomes=_outcomes(episodes, steps_left, sample),
        changes=changes,
        has_rewards=bool(episodes.reward.any()),
    )


def later_sums(values: Floats, steps_left: Ints) -> Floats:
    """[N, 2]: the next row's value, and the sum over the next 10 rows, within the episode."""
    sums = values.cumsum(dtype=np.float64)
    last = np.arange(len(values))[:, None] + np.minimum(steps_left[:, None], [1, _LATER_STEPS])
    return np.asarray(sums[last] - sums[:, None])


def _outcomes(episodes: Episodes, steps_left: Ints, sample: Sample) -> Targets:
    reward = episodes.reward
    low, high = np.quantile(reward, [0.001, 0.999])
    if high > low:  # winsorize, unless the outliers are the only rewards that there are
        reward = reward.clip(low - (high - low), high + (high - low))
    ending = (steps_left == 0) & episodes.terminal[episodes.episode_of_row]
    values = np.column_stack([reward, ending, later_sums(reward, steps_left)])
    scale = np.where(np.ptp(values, axis=0) > 0, np.sqrt(sample.variance(values)), np.inf)
    values = ((values - sample.mean(values)) / scale).astype(np.float32)
    return Targets(np.arange(episodes.rows), sample, values, np.arange(len(OUTCOMES) + 1), scale)


def _changes(episodes: Episodes, groups: list[Matrix], sample: Sample) -> Targets | None:
    """Each group's next value, less its regression on its current one.

    On that scale an effect on a slow feature is as visible as one on a fast feature.
    """
    rows = np.flatnonzero(episodes.next_state >= 0)
    sample = sample.take(rows)
    clusters_by_fold = np.bincount(np.unique(sample.cluster) % 2, minlength=2)
    if not groups or clusters_by_fold.min() < 2:
        return None
    changes, scales = [], []
    for group in groups:
        change = residuals(group[episodes.next_state[rows]], group[rows], sample.weight)
        scales.append(np.sqrt(sample.variance(change).sum() + 1e-4 * group.var(axis=0).sum()))
        changes.append(change / scales[-1])
    widths = np.array([group.shape[1] for group in groups])
    return Targets(rows, sample, np.hstack(changes), offsets_of(widths), np.repeat(scales, widths))


def _feature_groups(
    episodes: Episodes, normalization: Normalization
) -> tuple[list[str], list[Matrix]]:
    """The names of the features that vary, and their normalized columns in every state."""
    normalizer = Normalizer(normalization.state)
    if not normalizer.sources:
        return [], []
    states = normalizer(torch.from_numpy(episodes.states)).numpy()
    sources, variance = np.array(normalizer.sources), states[: episodes.rows].var(axis=0)
    kept = variance > 1e-10
    numbers = sum(transform.has_number for transform in normalization.state)
    indicators_by_variance = numbers + np.argsort(-variance[numbers:], kind="stable")
    kept[indicators_by_variance[_MAX_INDICATORS:]] = False
    features = np.unique(sources[kept])
    names = [_name(episodes.schema.state_features[feature]) for feature in features]
    return names, [centered(states[:, kept & (sources == feature)]) for feature in features]


def _name(feature: Feature) -> str:
    """A list's pooled ids go by the list's name, and not by that of its first slot."""
    return feature.logged_name if feature.part == "id" else feature.name


def _step_inputs(episodes: Episodes, groups: list[Matrix]) -> Matrix:
    """The step number, and whether it is the last step that any episode reaches.

    Without them, a count of past actions would seem to matter whenever time does.
    """
    step = standardized(episodes.step[:, None])
    if any(abs(np.mean(standardized(group[:, :1]) * step)) > 0.95 for group in groups):
        step[:] = 0  # a feature holds the step number, and should keep its importance
    return np.hstack([step, centered(episodes.step[:, None] == episodes.step.max())])


def _sample(episodes: Episodes, rng: np.random.Generator) -> Sample:
    """The clusters are units or, if those are too few for a standard error, blocks of rows."""
    _, unit_of_episode = np.unique(episodes.unit, return_inverse=True)
    cluster = unit_of_episode[episodes.episode_of_row]
    sizes = np.bincount(cluster)
    if len(sizes) < _MIN_CLUSTERS or sizes.max() > episodes.rows / 4:
        cluster = np.arange(episodes.rows) * (2 * _MIN_CLUSTERS) // episodes.rows
    weight = np.ones(episodes.rows)
    if episodes.sample_weight is not None:
        weight = episodes.sample_weight[episodes.episode_of_row]
    shuffled = rng.permutation(cluster.max() + 1)[cluster]
    return Sample(shuffled, (weight / weight.mean()).astype(np.float32))
