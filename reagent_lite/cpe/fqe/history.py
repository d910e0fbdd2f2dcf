"""History features: what the value model is shown of earlier steps if the Markov check fails.

Only the value model sees them, so the policy needs no change. Every extra feature thins out the
cells, so they are made from the few logged quantities whose past best predicts the residuals.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.problem import Problem

_MAX_QUANTITIES = 3
_MAX_ACTIONS = 16
_EXACT_LAGS = 4  # the steps before these are seen only through moving averages
_MAX_ROWS = 100_000
_MIN_Z = 4.0  # the z-score from which a further quantity is worth its features


def history_features(problem: Problem, residuals: Sequence[Floats], steps: int) -> Floats:
    """[S, width]: summaries of the `steps` rows before each state, standardized.

    `residuals` are Bellman residuals on the scored rows, which the summaries should explain.
    """
    quantities = _quantities(problem)
    kernels = _kernels(steps)
    rows = problem.rows[:_MAX_ROWS]
    unexplained = np.column_stack(residuals)[:_MAX_ROWS]
    centered = quantities[rows] - quantities[rows].mean(axis=0)
    features = np.zeros((len(problem.features), 0))
    for _ in range(_MAX_QUANTITIES):
        inputs = np.column_stack([np.ones(len(rows)), features[rows]])
        unexplained -= inputs @ np.linalg.lstsq(inputs, unexplained)[0]
        z = _z_scores(centered, unexplained, problem.episodes.step[rows], kernels)
        if features.size and z.max() < _MIN_Z:
            break
        best = int(z.argmax())
        features = np.hstack([features, _summaries(problem, quantities[:, best], kernels)])
        centered[:, best] = 0
    standardized: Floats = (features - features.mean(axis=0)) / features.std(axis=0).clip(1e-12)
    return standardized


def _quantities(problem: Problem) -> NDArray[np.float32]:
    """[N, quantities]: each row's action, its agreement with each target, rewards, and state."""
    rows, action = problem.episodes.rows, problem.choices.candidates[problem.logged_action]
    if problem.named_actions:
        commonest = np.argsort(-np.bincount(action), kind="stable")[:_MAX_ACTIONS]
        action = action[:, None] == commonest
    # Agreement covers an action that matters only in the states where the policy takes it.
    agreement = [each.matrix[np.arange(rows), problem.logged_action] for each in problem.targets]
    columns = [action, *agreement, problem.signals, problem.features[:rows]]
    return np.column_stack([column.astype(np.float32) for column in columns])


def _kernels(steps: int) -> Floats:
    """[summaries, steps]: the weight of each lag in the last values and in the moving averages."""
    exact = np.eye(steps)[:_EXACT_LAGS]
    spans = 2.0 ** np.arange(1, np.log2(steps)) if steps > _EXACT_LAGS else np.zeros(0)
    return np.vstack([exact, np.exp(-np.arange(steps) / spans[:, None])])


def _summaries(problem: Problem, quantity: NDArray[np.float32], kernels: Floats) -> Floats:
    """[S, summaries]. Before an episode's start, the quantity counts as 0."""
    episodes = problem.episodes
    after_row = np.zeros((episodes.rows, len(kernels)))
    for lag, weights in enumerate(kernels.T):
        after_row += np.outer(np.roll(quantity, lag) * (episodes.step >= lag), weights)
    summaries = np.zeros((len(problem.features), len(kernels)))
    has_next = episodes.next_state >= 0
    summaries[episodes.next_state[has_next]] = after_row[has_next]
    return summaries


def _z_scores(
    quantities: NDArray[np.float32], residuals: Floats, step: Ints, kernels: Floats
) -> Floats:
    """[quantities]: the strongest correlation of any of its summaries with any residual.

    Summing the later residuals gives the same products as summing the earlier quantities, and
    they have far fewer columns.
    """
    later = np.zeros((*residuals.shape, len(kernels)))
    for lag, weights in enumerate(kernels.T, start=1):
        later += np.roll(residuals * (step >= lag)[:, None], -lag, axis=0)[:, :, None] * weights
    later = later.reshape(len(later), -1)
    z = np.abs(quantities.T @ later) / np.sqrt((quantities**2).T @ later**2).clip(1e-300)
    strongest: Floats = z.max(axis=1)
    return strongest
