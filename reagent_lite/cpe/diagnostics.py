"""Measurements of how far the logs can speak for a policy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeClassifier

from reagent_lite.arrays import Bools, Floats, Ints, take_groups
from reagent_lite.cpe.estimators import Values, row_mean
from reagent_lite.cpe.intervals import Estimate, bounds, mean
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.propensities import Propensities
from reagent_lite.cpe.report import Histogram
from reagent_lite.cpe.weights import Weights
from reagent_lite.data.hashing import hash_rows

BEYOND_CHANCE = 0.999
"""The level of the interval by which a diagnostic tells a fault from bad luck."""

_LOG_LIMIT = 100.0  # a larger weight is just as wrong, and its powers would overflow
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class WeightSummary:
    mean: Estimate
    """Of the episodes' weights. It is 1 in expectation, as is `mean_ratio`, of single steps."""
    mean_ratio: Estimate
    largest_share: float
    top_percent_share: float
    histogram: Histogram


def summarize_weights(weights: Weights) -> WeightSummary:
    shares = np.sort(weights.final_shares)
    positive = shares[shares > 0]
    sizes = np.log10(positive * len(shares)).clip(-4)
    low, high = min(sizes.min(initial=0), -1), max(sizes.max(initial=0), 1)
    counts, edges = np.histogram(sizes, 25, (low, high))
    return WeightSummary(
        mean=mean(np.exp(weights.log_final.clip(max=_LOG_LIMIT))),
        mean_ratio=row_mean(weights.steps, np.exp(weights.log_ratio.clip(max=_LOG_LIMIT))),
        largest_share=float(shares[-1]),
        top_percent_share=float(shares[-max(len(shares) // 100, 1) :].sum()),
        histogram=Histogram(
            log10_edges=edges.tolist(),
            episodes=(counts / len(shares)).tolist(),
            weight=np.histogram(sizes, edges, weights=positive)[0].tolist(),
            zero=1 - len(positive) / len(shares),
        ),
    )


def differs(problem: Problem, estimate: Estimate, expected: float, margin: float = 0.0) -> bool:
    """Whether the estimate is off by more than the margin, and by more than chance."""
    low, high = bounds(estimate, problem.units, BEYOND_CHANCE)
    return abs(estimate.value - expected) > margin and not low <= expected <= high


def never_taken(problem: Problem, propensities: Propensities, logger: Floats | None) -> Bools:
    """[C]: the candidates that the logger is known not to take. `logger` is its distribution."""
    episodes, owner = problem.episodes, problem.owner
    never = np.zeros(len(owner), dtype=bool) if logger is None else logger == 0
    if episodes.choices is None:
        return never
    if propensities.source == "logged":
        certain = np.zeros(len(episodes.states), dtype=bool)
        certain[: episodes.rows] = episodes.propensity >= 1
        never |= certain[owner]
    if episodes.schema.action_kind == "discrete":
        actions, count = problem.choices.candidates, len(episodes.schema.actions)
        never |= np.bincount(actions[problem.chosen], minlength=count)[actions] == 0
        if propensities.source == "logged":
            never |= _left_no_probability(problem, count)
    never[problem.chosen] = False
    return never


def _left_no_probability(problem: Problem, actions: int) -> Bools:
    """[C]: in that very state the logger took other actions, whose propensities add up to 1."""
    state = np.unique(hash_rows(problem.episodes.states), return_inverse=True)[1]
    pairs = state[problem.owner] * actions + problem.choices.candidates
    taken, first, pair = np.unique(pairs[problem.chosen], return_index=True, return_inverse=True)
    chance, size = problem.episodes.propensity, len(state)
    total = np.bincount(taken // actions, chance[first], size)
    varies = np.bincount(state[: len(chance)], np.abs(chance - chance[first][pair]) > 1e-6, size)
    full = (np.abs(total - 1) < 1e-6) & (varies == 0)
    left: Bools = full[state[problem.owner]]
    left[left] = ~np.isin(pairs[left], taken)
    return left


def unsupported_share(problem: Problem, policy: Any, never: Bools) -> float:
    """The chance that the policy, along a logged episode, picks such an action while it matters."""
    steps = problem.steps
    chances = (policy @ never.astype(np.float64))[problem.rows] * steps.worth
    return float(1 - np.multiply.reduceat(1 - chances.clip(0, 1), steps.first).mean())


def explores(problem: Problem, propensities: Propensities) -> bool:
    """False for a logger that, where it had a choice, all but always made the same one."""
    if problem.episodes.choices is None and propensities.source == "none":
        return not _predictable(problem)
    if propensities.source != "estimated" or propensities.values is None:
        return True
    free = np.diff(problem.choices.offsets)[problem.rows] > 1
    return not free.any() or float(np.mean(propensities.values[free] > 0.5)) < 0.98


def _predictable(problem: Problem) -> bool:
    """Whether the state all but settles the continuous action."""
    rows = np.arange(0, len(problem.chosen), 1 + len(problem.chosen) // _MOST_ROWS)
    if len(rows) < 100:
        return False
    states, actions = problem.features[rows], problem.choices.candidates[problem.chosen[rows]]
    trees = ExtraTreesRegressor(10, random_state=0).fit(states[::2], actions[::2].squeeze())
    errors = trees.predict(states[1::2]) - actions[1::2].squeeze()
    return bool(np.mean(errors**2) <= 0.01 * actions.var(axis=0).mean() + 1e-9)


def propensity_excess(problem: Problem, seed: int) -> float | None:
    """By how much the logged propensities understate the actions' frequencies, if beyond chance.

    For any distribution q, the mean of q(action) / propensity is at most 1. With q fitted to the
    actions of other units, it exceeds 1 just when the propensities are not those of the actions.
    """
    folds, offsets = problem.folds(2), problem.choices.offsets
    if problem.episodes.choices is None or not folds:
        return None
    labels = problem.choices.candidates
    if labels.ndim > 1:
        labels = _places(problem, seed)
    ratios = np.ones(len(problem.rows))
    for places, fit_rows in folds:
        fit_rows = fit_rows[:: 1 + len(fit_rows) // _MOST_ROWS]
        taken = labels[problem.chosen[fit_rows]]
        leaf = max(20 * len(np.unique(taken)), 100)
        if len(fit_rows) < leaf:
            return None
        tree = DecisionTreeClassifier(min_samples_leaf=leaf, max_leaf_nodes=64, random_state=seed)
        tree.fit(problem.features[fit_rows], taken)
        by_leaf = np.full((tree.tree_.node_count, labels.max() + 1), 1e-9)
        by_leaf[:, tree.classes_] += tree.tree_.value[:, 0]
        rows = problem.rows_of(problem.scored[places])
        leaves = tree.apply(problem.features[rows])
        candidates, groups = take_groups(offsets, rows)
        offered = by_leaf[leaves.repeat(np.diff(groups)), labels[candidates]]
        fitted = by_leaf[leaves, labels[problem.chosen[rows]]] / np.add.reduceat(
            offered, groups[:-1]
        )
        logged = np.where(np.diff(groups) > 1, problem.episodes.propensity[rows], 1.0)
        ratios[np.searchsorted(problem.rows, rows)] = fitted / logged.clip(1e-30)
    ratio = row_mean(problem.steps, ratios)
    return ratio.value - 1 if ratio.value > 1 and differs(problem, ratio, 1.0, 0.005) else None


def _places(problem: Problem, seed: int) -> Ints:
    """[C]: each candidate's place in its row, in an order that was fixed before the choice."""
    offsets, owner = problem.choices.offsets, problem.owner
    places: Ints = np.arange(len(owner)) - offsets[owner]
    taken = problem.chosen
    if places[taken].any() and (taken != offsets[owner[taken] + 1] - 1).any():
        return places
    # Some loggers always list the action taken first, or last. Then the features give the order.
    ties = np.random.default_rng(seed).random(len(owner))
    ranked: Ints = np.empty_like(places)
    ranked[np.lexsort((ties, *problem.choices.candidates.T[::-1], owner))] = places
    return ranked


def share_past_cuts(problem: Problem, values: Values, weights: Weights | None) -> float:
    """The size of the tails, as a share of that of the tails and the logged returns together."""
    steps = problem.steps
    weight = weights.shares if weights else np.ones(len(steps.worth))
    seen = np.abs(steps.total(weight * steps.worth * problem.signals[problem.rows, 0])).sum()
    past = np.abs((weight * steps.worth)[steps.last] * values.tail).sum()
    return float(past / (past + seen)) if past else 0.0
