"""Episodes as the inputs and targets of a model of what follows each decision."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.actions import Actions
from reagent_lite.inspection.statistics import (
    Clusters,
    Matrix,
    centered,
    standardized,
    unexplained,
)
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.module import Normalizer

REWARD, ENDING, NEXT_REWARD, LATER_REWARDS = range(4)
OUTCOMES = 4
LATER_STEPS = 10
MOST_FLAGS = 600

_FEWEST_CLUSTERS = 40


@dataclass(frozen=True)
class Design:
    """Inputs come in blocks: a feature's columns, then what is on offer, then the step number.

    Targets are the four outcomes, then the change of each input. Each outcome, and each block of
    changes, has a variance of 1 in all, or 0 if nothing varies.
    """

    features: list[str]
    """The name of each block that is a feature. Features that never vary have no block."""
    edges: Ints
    """[blocks + 1]: the offsets of the blocks among the inputs."""
    inputs: Matrix
    targets: Matrix
    """A change is NaN where there is no next state."""
    change_scale: Floats
    """[inputs]: what one unit of change is in units of the input."""
    outcome_scale: Floats
    """[OUTCOMES]: the same for each outcome, in its own units."""
    earns: bool
    """Some reward is not 0."""
    offsets: Ints
    """[episodes + 1]"""
    clusters: Clusters

    @property
    def blocks(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def has_next_row(self) -> Bools:
        return _rows_left(self.offsets) > 0

    def columns(self, blocks: Bools) -> Ints:
        return np.flatnonzero(blocks.repeat(np.diff(self.edges)))

    def name(self, block: int) -> str:
        return repr(self.features[block]) if block < len(self.features) else "the possible actions"

    def totals(self, by_target: Matrix) -> Matrix:
        """Sums over the last axis: one for each outcome, then one for each block of changes."""
        starts = np.concatenate([np.arange(OUTCOMES), OUTCOMES + self.edges[:-1]])
        return np.add.reduceat(by_target, starts, axis=-1)

    def blind_to(self, blocks: Bools) -> "Design":
        inputs = self.inputs.copy()
        inputs[:, self.columns(blocks)] = 0
        return replace(self, inputs=inputs)


def later(values: Floats, offsets: Ints) -> Floats:
    """[N, 2]: the next row's value, and the sum of the next `LATER_STEPS`, within the episode."""
    sums, after = np.append(0, values.cumsum(dtype=np.float64)), np.arange(len(values)) + 1
    steps = np.minimum(_rows_left(offsets)[:, None], [1, LATER_STEPS])
    ahead: Floats = sums[after[:, None] + steps] - sums[after, None]
    return ahead


def make_design(
    episodes: Episodes, normalization: Normalization, actions: Actions, rng: np.random.Generator
) -> Design:
    features, blocks = _feature_blocks(episodes, normalization)
    if actions.offered is not None and (varies := np.ptp(actions.offered, axis=0) > 1e-4).any():
        blocks.append(centered(actions.offered[:, varies]))
    rows, known = episodes.rows, episodes.next_state >= 0
    changes, scales = [], []
    for block in blocks:
        change, scale = np.full((rows, block.shape[1]), np.nan, np.float32), 1.0
        if known.sum() > 1:
            # What its own value does not foretell, so that a slow feature is not taken for fixed.
            left = unexplained(block[episodes.next_state[known]], block[:rows][known], 0.01)
            scale = float(np.sqrt(left.var(axis=0).sum() + 1e-4 * block.var(axis=0).sum()))
            change[known] = left / scale
        changes.append(change)
        scales += [scale] * block.shape[1]
    blocks = [block[:rows] for block in blocks]
    clock = _clock(episodes, blocks)

    ending = np.zeros(rows)
    ending[episodes.offsets[1:] - 1] = episodes.terminal
    reward = _tamed(episodes.reward)
    outcomes = np.column_stack([reward, ending, later(reward, episodes.offsets)])
    return Design(
        features=features,
        edges=offsets_of(np.array([block.shape[1] for block in (*blocks, clock)])),
        inputs=np.hstack([*blocks, clock]),
        targets=np.hstack([standardized(outcomes), *changes, 0 * clock]),
        change_scale=np.array([*scales, 0, 0]),
        outcome_scale=outcomes.std(axis=0),
        earns=bool(reward.any()),
        offsets=episodes.offsets,
        clusters=_clusters(episodes, rng),
    )


def _rows_left(offsets: Ints) -> Ints:
    return offsets[1:].repeat(np.diff(offsets)) - np.arange(offsets[-1]) - 1


def _feature_blocks(
    episodes: Episodes, normalization: Normalization
) -> tuple[list[str], list[Matrix]]:
    normalizer = Normalizer(normalization.state)
    if not normalizer.sources:
        return [], []
    states = normalizer(torch.from_numpy(episodes.states)).numpy()
    sources, variance = np.array(normalizer.sources), states[: episodes.rows].var(axis=0)
    numbers = sum(transform.has_number for transform in normalization.state)
    kept = variance > 1e-10
    kept[numbers + np.argsort(-variance[numbers:], kind="stable")[MOST_FLAGS:]] = False
    owners = np.unique(sources[kept])
    names = [normalization.state[owner].name for owner in owners]
    return names, [centered(states[:, kept & (sources == owner)]) for owner in owners]


def _clock(episodes: Episodes, blocks: list[Matrix]) -> Matrix:
    """The step, and whether it is the last that any episode reaches.

    Without them, a count of past actions would seem to matter whenever time does.
    """
    step = standardized(episodes.step[:, None].astype(np.float32))
    if any(
        np.abs(standardized(block[:, :1]).T @ step).item() > 0.95 * len(step) for block in blocks
    ):
        step *= 0  # a feature tells the time, and keeps the credit for it
    return np.hstack([step, centered(episodes.step[:, None] == episodes.step.max())])


def _tamed(reward: Floats) -> Floats:
    """Rewards with the wildest thousandth clipped, unless those are all that there is."""
    low, high = np.quantile(reward, [0.001, 0.999])
    margin = high - low
    return reward.clip(low - margin, high + margin) if margin else reward


def _clusters(episodes: Episodes, rng: np.random.Generator) -> Clusters:
    """Units or, if they are too few for a standard error, stretches of consecutive rows."""
    units, unit_of_episode = np.unique(episodes.unit, return_inverse=True)
    of_row, count = unit_of_episode[episodes.episode_of_row], len(units)
    if count < _FEWEST_CLUSTERS // 2 or np.bincount(of_row).max() > episodes.rows / 4:
        count = _FEWEST_CLUSTERS
        of_row = np.arange(episodes.rows) * count // episodes.rows
    return Clusters(rng.permutation(count)[of_row])
