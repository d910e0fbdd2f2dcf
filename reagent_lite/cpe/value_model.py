"""Cross-fitted value and reward models: fitted Q evaluation on cells, averaged over partitions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.bellman import Chain
from reagent_lite.cpe.cells import Cells
from reagent_lite.cpe.predictions import Predictions
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.weights import Steps, Weights
from reagent_lite.settings.evaluation import Cpe

_DRAFTS = 3  # partitions that only give the later ones their first values to split on
_TIME_EFFECT = 0.02  # the share of an outcome's variance from which the step is said to matter


@dataclass(frozen=True)
class ValueModel:
    kind: str | None
    """`table` or `trees`; None when there were no other units to fit on, and so no predictions."""
    uses_step: bool
    predictions: list[Predictions]


@dataclass(frozen=True)
class _Fold:
    places: Ints
    """Of its episodes among the scored ones."""
    row_places: Ints
    rows: Ints
    steps: Steps
    fit_rows: Ints


def fit_values(
    problem: Problem,
    policies: Sequence[Any],
    weights: Sequence[Weights | None],
    options: Cpe,
    seed: int,
) -> ValueModel:
    """Predictions for each policy. Its `weights` say which of the cuts it would reach."""
    rng = np.random.default_rng(seed)
    folds = problem.folds(options.folds)
    if not folds:
        return ValueModel(None, False, [])
    cells = Cells(problem, with_step=False)
    uses_step, horizon = _role_of_time(problem, cells, rng)
    if uses_step:
        cells = Cells(problem, with_step=True)
    predictions = [Predictions(problem, exact=cells.exact) for _ in policies]
    at_cuts = [_mass_at_cuts(problem, each) for each in weights]
    for places, fit_rows in folds:
        episodes = problem.scored[places]
        rows = problem.rows_of(episodes)
        row_places = np.searchsorted(problem.rows, rows)
        fold = _Fold(places, row_places, rows, problem.steps_of(episodes), fit_rows)
        count = 1 if cells.exact else options.trees
        for place, chain in _chains(problem, policies, cells, fit_rows, horizon, count, rng):
            _predict(problem, fold, chain, at_cuts[place], predictions[place], 1 / count)
    return ValueModel("table" if cells.exact else "trees", uses_step, predictions)


def _chains(
    problem: Problem,
    policies: Sequence[Any],
    cells: Cells,
    rows: Ints,
    horizon: int | None,
    count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[int, Chain]]:
    """Each policy's chain on `count` partitions, each split where the values so far differ.

    The first few go by logged returns, and are not kept. A cut makes a return small just as an
    ending does, so their cells mix states that are about to fail with sound ones that come late.
    """
    after, step = problem.episodes.next_state[rows], problem.episodes.step[rows]
    discount = problem.discount[rows, None]
    drafts = 0 if cells.exact or not discount.any() else _DRAFTS
    futures, summed = _logged_futures(problem)[rows, None], np.zeros((len(rows), len(policies)))
    cells.forget()
    for number in range(-drafts, count):
        targets = _targets(problem, rows, futures)
        if number == 0:
            cells.learn(rows, targets, rng)
        partition = cells.partition(rows, targets, rng)
        for place, policy in enumerate(policies):
            chain = Chain(problem, policy, partition, rows, horizon)
            if number >= 0:
                yield place, chain
            if number + 1 < count:
                states = np.where(chain.knows(after), after, rows)
                summed[:, place] += chain.expect(chain.acts, states, step + 1)[:, 0]
        futures = summed * discount


def _mass_at_cuts(problem: Problem, weights: Weights | None) -> Floats:
    """For each scored episode, its tail's discounted weight in the estimates."""
    steps = problem.steps
    weight = 1.0 if weights is None else weights.shares[steps.last] * len(steps)
    return problem.cut * weight * (steps.worth * steps.discount)[steps.last]


def _predict(
    problem: Problem,
    fold: _Fold,
    chain: Chain,
    at_cuts: Floats,
    out: Predictions,
    share: float,
) -> None:
    """Add `share` of one chain's predictions for the fold to `out`."""
    rows, steps = fold.rows, fold.steps
    cell = chain.cells[problem.chosen[rows]]
    q, v = chain.q(cell, steps.step), chain.expect(chain.acts, rows, steps.step)

    cut = np.flatnonzero(problem.cut[fold.places])
    final = problem.episodes.next_state[rows[steps.last[cut]]]
    known = chain.knows(final)
    tail, past_cuts = np.zeros((len(steps), q.shape[1])), np.zeros(len(chain.counts))
    for matrix, episodes, places in (
        (chain.acts, cut[known], final[known]),
        (chain.moves, cut[~known], cell[steps.last[cut[~known]]]),
    ):
        if len(episodes):
            tail[episodes] = chain.expect(matrix, places, steps.lengths[episodes])
            past_cuts += at_cuts[fold.places[episodes]] @ matrix[places]
    tail *= steps.discount[steps.last, None]

    here, acts, reward = fold.row_places, chain.acts[rows], chain.reward[:, 0]
    out.q[here] += share * q
    out.v[here] += share * v
    out.tail[fold.places] += share * tail
    out.action_reward[here] += share * reward[cell]
    out.policy_reward[here] += share * (acts @ reward)
    out.converged &= chain.converged

    scale = share * len(fold.fit_rows) / len(rows) / chain.counts[cell]
    out.visits_now[here] += scale * acts.sum(axis=0)[cell]
    out.visits_from_start[here] += scale * chain.visits(acts[steps.first].sum(axis=0), 0)[cell]
    if past_cuts.any():
        usual_step = round(np.average(steps.lengths, weights=at_cuts[fold.places]))
        out.visits_past_cuts[here] += scale * chain.visits(past_cuts, usual_step)[cell]


def _logged_futures(problem: Problem) -> Floats:
    """[N]: the discounted reward that followed each row, for the next 64 steps at most."""
    rows = np.arange(problem.episodes.rows)
    last = (problem.episodes.offsets[1:] - 1)[problem.episodes.episode_of_row]
    factor = problem.discount * (rows < last)
    total = factor * np.roll(problem.signals[:, 0], -1)
    for span in 2 ** np.arange(6):  # each pass doubles the steps that are summed
        ahead = np.minimum(rows + span, last)
        total, factor = total + factor * total[ahead], factor * factor[ahead]
    return total


def _targets(problem: Problem, rows: Ints, futures: Floats) -> Floats:
    """What a tree should tell apart: the rewards, the endings and what follows."""
    futures = _standardized(futures)
    if futures.shape[1] > 2:
        axes = np.linalg.eigh(futures.T @ futures)[1][:, -2:]
        futures = futures @ axes / np.sqrt(futures.shape[1] / 2)
    signals = _standardized(problem.signals[rows])
    signals[:, 1:] /= signals.shape[1]
    targets = np.hstack([signals, _standardized(problem.ended[rows, None]) / 2, futures])
    return targets[:, targets.any(axis=0)] if targets.any() else targets[:, :1]


def _standardized(columns: Floats) -> Floats:
    spread = columns.std(axis=0)
    varies = spread > 1e-9 * np.abs(columns).max(axis=0)
    scaled: Floats = (columns - columns.mean(axis=0)) * varies / np.where(varies, spread, 1.0)
    return scaled


def _role_of_time(
    problem: Problem, cells: Cells, rng: np.random.Generator
) -> tuple[bool, int | None]:
    """Whether the model needs the step as a feature, and the horizon to solve for.

    States often leave out the clock. If only a fixed time limit depends on it, the model can pool
    all the steps and count down to that limit.
    """
    rows = np.flatnonzero(problem.counted)
    step = problem.episodes.step[rows]
    if step.max() == 0:
        return False, problem.horizon
    targets = _targets(problem, rows, np.zeros((len(rows), 1)))
    cell = cells.partition(rows, targets, rng)[problem.chosen[rows]]
    reward, ended = problem.signals[rows, 0], problem.ended[rows]
    early = step + 1 != problem.time_limit
    if _depends(reward, cell, step) or _depends(ended[early], cell[early], step[early]):
        return True, problem.horizon
    if problem.time_limit and _depends(ended, cell, step):
        return False, min(problem.time_limit, problem.horizon or problem.time_limit)
    return False, problem.horizon


def _depends(outcome: Floats, cell: Ints, step: Ints) -> bool:
    """Whether the step explains, beyond chance, some of what the cells leave unexplained."""
    if len(outcome) == 0 or np.ptp(outcome) == 0:
        return False
    left = outcome - (np.bincount(cell, outcome) / np.bincount(cell).clip(1))[cell]
    counts = np.bincount(step).clip(1)
    explained = (np.bincount(step, left) ** 2 / counts).sum()
    by_chance = left.var() * (len(counts) + 5 * np.sqrt(2 * len(counts)))
    return bool(explained - by_chance > _TIME_EFFECT * outcome.var() * len(outcome))
