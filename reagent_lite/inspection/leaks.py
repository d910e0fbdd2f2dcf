"""Features that seem to have been recorded after the outcome that they predict.

A strong predictor is not thereby a leak. A cause of the reward shares it with the other causes,
so once the reward is known, they tell something about it. A leak is the outcome plus noise: once
the outcome is known, nothing else tells anything about it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.design import Design
from reagent_lite.inspection.statistics import Matrix, products, standardized, unexplained

_COPY = 0.998
_CANDIDATES = 6  # for each outcome, beside copies
_WITNESSES = 30


class Leak(NamedTuple):
    block: int
    outcome: str
    share: float
    """Of the outcome's variance that the feature alone explains."""
    may_be_a_cause: bool
    """Nothing but its strength speaks against it, and its outcome belongs to the same step."""


def find_leaks(
    design: Design, episodes: Episodes, actions: Matrix, trusted: Collection[str]
) -> list[Leak]:
    leaks: dict[int, Leak] = {}
    inputs, starts = design.inputs, design.edges[:-1]
    variance, actions = inputs.var(axis=0) + 1e-12, standardized(actions[:, :_WITNESSES])
    for name, outcome, knots, same_step in _outcomes(episodes):
        curve = _curve(outcome, knots)
        left = unexplained(inputs, curve, 1e-3)
        whole = 1 - np.add.reduceat(left.var(axis=0), starts) / np.add.reduceat(variance, starts)
        # A flag that is hardly ever set can match an extreme outcome by chance.
        by_column = (1 - left.var(axis=0) / variance) * (variance > 10 / len(inputs))
        best = np.maximum.reduceat(by_column, starts)[: len(design.features)]
        for rank, block in enumerate(np.argsort(-best).tolist()):
            is_copy = whole[block] > _COPY
            if block in leaks or design.features[block] in trusted or best[block] < 0.2:
                continue
            if rank >= _CANDIDATES and not is_copy:
                continue
            own = np.arange(*design.edges[block : block + 2])
            target = standardized(outcome[:, None])
            feature = _curve(inputs[:, own[by_column[own].argmax()]], 12)
            share = float(1 - unexplained(target, feature, 1e-3).var())
            own = own[np.argsort(-variance[own])[:_WITNESSES]]
            neighbours = _neighbours(design, block, target)
            past = _past(design, inputs[:, own])
            if is_copy:
                if not (same_step and _steers(inputs[:, own], past, actions, neighbours)):
                    leaks[block] = Leak(block, name, share, same_step)
                continue
            crossed = products(neighbours[:, :10], actions[:, :3])
            others = np.hstack([neighbours, actions, crossed, past, _past(design, actions)])
            joint = np.hstack([others, actions * target])
            backward, tells_feature = _added(left[:, own], joint, curve)
            forward, _ = _added(target, others, feature)
            if tells_feature and backward > 0.1 * forward:
                continue
            # Were it a cause, about this much would have shown in the other direction.
            proven = _beyond_chance(forward * best[block], len(inputs), joint.shape[1])
            if proven or max(share, whole[block]) > 0.8:
                leaks[block] = Leak(block, name, share, same_step and not proven)
    return list(leaks.values())


def _outcomes(episodes: Episodes) -> list[tuple[str, Floats, int, bool]]:
    """Each outcome's name and values, the knots that it can bear, and if it is of the same step."""
    owner, step = episodes.episode_of_row, episodes.step
    lengths = np.diff(episodes.offsets)[owner].astype(np.float64)
    ending = (step == lengths - 1) & episodes.terminal[owner]
    outcomes = [("the reward", episodes.reward, 12, True)]
    if len(episodes) >= 20 and lengths.max() > 1:
        totals = np.add.reduceat(episodes.reward, episodes.offsets[:-1])[owner]
        before = episodes.reward.cumsum() - episodes.reward
        earned = before - before[episodes.offsets[owner]]
        knots, clock = min(12, len(episodes) // 10), _curve(step.astype(np.float64), 12)
        later = [
            ("the ending", ending.astype(np.float64), 2, True),
            ("the reward still to come", totals - earned, knots, False),
            ("the episode's total reward", totals, knots, False),
            ("the number of steps left", lengths - step, knots, False),
            ("the episode's length", lengths, knots, False),
        ]
        # What the step number or the number of candidates gives away is no secret.
        if episodes.choices is not None:
            sizes = np.diff(episodes.choices.offsets)[: episodes.rows].astype(np.float64)
            clock = np.hstack([clock, _curve(sizes, 30)])
        outcomes += [
            each
            for each in later
            if unexplained(standardized(each[1][:, None]), clock).var() > 0.05
        ]
    return [each for each in outcomes if each[1].std() > 1e-9 * np.abs(each[1]).max()]


def _curve(values: Floats, knots: int) -> Matrix:
    """Ramps between quantiles and through the tails: a linear fit on them is a smooth curve."""
    distinct = np.unique(values)
    if len(distinct) > knots:
        levels = np.concatenate([np.linspace(0, 1, knots), [0.002, 0.02, 0.98, 0.998][: knots - 2]])
        distinct = np.union1d(np.quantile(values, levels), np.quantile(distinct, levels[:knots:3]))
    ramps = (values[:, None] - distinct[:-1]) / np.diff(distinct)
    return np.asarray(ramps.clip(0, 1), np.float32)


def _neighbours(design: Design, block: int, outcome: Matrix) -> Matrix:
    """The other inputs that are closest to the outcome, their squares, and some products."""
    others = np.delete(design.inputs, np.arange(*design.edges[block : block + 2]), axis=1)
    others = standardized(others)
    others = others[:, np.argsort(-np.abs(outcome.T @ others)[0])[:_WITNESSES]]
    first, second = np.triu_indices(min(others.shape[1], 8), 1)
    return np.hstack([others, standardized(others**2), others[:, first] * others[:, second]])


def _past(design: Design, values: Matrix) -> Matrix:
    """The values of the row before; 0 at the start of an episode."""
    return np.roll(values * design.has_next_row[:, None], 1, axis=0)


def _steers(feature: Matrix, past: Matrix, actions: Matrix, neighbours: Matrix) -> bool:
    """Whether the logger follows the feature, and so knew it: then even its last value foretells
    the action, which the last reward does not."""
    before, is_real = _added(actions, past, neighbours)
    return is_real and before > max(0.005, 0.2 * _added(actions, feature, neighbours)[0])


def _added(targets: Matrix, inputs: Matrix, given: Matrix) -> tuple[float, bool]:
    """The share of what `given` leaves that the inputs explain, and if that is beyond chance."""
    left = unexplained(targets, given, 1e-3)
    rest = unexplained(left, unexplained(inputs, given, 1e-3))
    share = float(1 - rest.var(axis=0).sum() / (left.var(axis=0).sum() + 1e-12))
    rows, count = inputs.shape
    return share - count / rows, _beyond_chance(share - count / rows, rows, count)


def _beyond_chance(share: float, rows: int, inputs: int) -> bool:
    """A chi-squared test, with room for rows that are neither independent nor equally noisy."""
    return bool(share * rows > 15 + 7 * np.sqrt(2 * inputs))
