"""History features: what the value model is shown of earlier steps if the Markov check fails.

Only the value model sees them, so the policy needs no change. Every extra feature thins out the
cells, so they are made from the few logged quantities whose past best predicts the residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.problem import Problem

_REWARD = 0  # its index among the quantities
_MAX_QUANTITIES = 3
_MAX_ACTIONS = 16
_EXACT_LAGS = 4  # the steps before these are seen only through moving averages
_MAX_ROWS = 100_000
_MIN_Z = 4.0  # the z-score from which a further quantity is worth its features
_LEAK_Z = 3.0  # low, since a leak does more harm than the loss of a feature


@dataclass(frozen=True)
class History:
    """History features that were chosen on some logs, and can be computed on others like them."""

    actions: Ints
    """The discrete actions that count among the quantities."""
    chosen: list[int]
    """The indexes of the quantities that are summarized."""
    kernels: Floats
    mean: Floats
    scale: Floats

    def features(self, problem: Problem) -> Floats:
        """[S, width]: standardized summaries of the rows before each state."""
        quantities = _quantities(problem, self.actions)
        summaries = [_summaries(problem, quantities, i, self.kernels) for i in self.chosen]
        return (np.hstack(summaries) - self.mean) / self.scale


def choose_history(
    problem: Problem, residuals: Sequence[Floats], ratios: Sequence[Floats], steps: int
) -> History:
    """The summaries of the last `steps` rows that best explain these Bellman residuals.

    `ratios` are the targets' one-step importance ratios. Both are on the scored rows.
    """
    actions = _commonest_actions(problem)
    quantities, kernels = _quantities(problem, actions), _kernels(steps)
    rows = problem.rows[:_MAX_ROWS]
    unexplained = np.column_stack(residuals)[:_MAX_ROWS]
    centered = quantities[rows] - quantities[rows].mean(axis=0)
    usable = np.ones(quantities.shape[1], dtype=bool)
    for signal in range(problem.signals.shape[1]):
        summaries = _summaries(problem, quantities, signal, kernels)
        usable[signal] = not _predicts_ratios(problem, summaries, ratios)

    chosen: list[int] = []
    features = np.zeros((len(problem.features), 0))
    for _ in range(_MAX_QUANTITIES):
        inputs = np.column_stack([np.ones(len(rows)), features[rows]])
        unexplained -= inputs @ np.linalg.lstsq(inputs, unexplained)[0]
        z = _z_scores(centered, unexplained, problem.episodes.step[rows], kernels)
        best = int(np.where(usable, z, -1).argmax())
        if chosen and not (usable[best] and z[best] >= _MIN_Z):
            break
        chosen.append(best)
        usable[best] = False
        features = np.hstack([features, _summaries(problem, quantities, best, kernels)])
    scale = features.std(axis=0).clip(1e-12)
    return History(actions, chosen, kernels, features.mean(axis=0), scale)


def _commonest_actions(problem: Problem) -> Ints:
    if not problem.named_actions:
        return np.zeros(0, dtype=np.int64)
    counts = np.bincount(problem.choices.candidates[problem.logged_action])
    return np.argsort(-counts, kind="stable")[:_MAX_ACTIONS]


def _quantities(problem: Problem, actions: Ints) -> NDArray[np.float32]:
    """[N, quantities]: each row's signals, action, agreement with each target, and state."""
    rows, action = problem.episodes.rows, problem.choices.candidates[problem.logged_action]
    if problem.named_actions:
        action = action[:, None] == actions
    # Agreement covers an action that matters only in the states where the policy takes it.
    agreement = [each.matrix[np.arange(rows), problem.logged_action] for each in problem.targets]
    columns = [problem.signals, action, *agreement, problem.features[:rows]]
    return np.column_stack([column.astype(np.float32) for column in columns])


def _predicts_ratios(problem: Problem, summaries: Floats, ratios: Sequence[Floats]) -> bool:
    """Whether these summaries of a reward or metric predict the action's ratio: a balance test.

    Late feedback can depend on decisions that followed its own, and logs need not say when it came.
    As a feature it would tell the value model which action was about to be drawn. Given anything
    that was settled before the draw, the ratio has a mean of 1.
    """
    centered = summaries[problem.rows] - summaries[problem.rows].mean(axis=0)
    excess = (np.column_stack(ratios) - 1) * problem.trajectories.row_weight[:, None]
    error = np.sqrt((centered**2).T @ excess**2)
    return bool((np.abs(centered.T @ excess) > _LEAK_Z * error).any())


def _kernels(steps: int) -> Floats:
    """[summaries, steps]: the weight of each lag in the last values and in the moving averages."""
    exact = np.eye(steps)[:_EXACT_LAGS]
    spans = 2.0 ** np.arange(1, np.log2(steps)) if steps > _EXACT_LAGS else np.zeros(0)
    return np.vstack([exact, np.exp(-np.arange(steps) / spans[:, None])])


def _summaries(
    problem: Problem, quantities: NDArray[np.float32], index: int, kernels: Floats
) -> Floats:
    """[S, summaries] of one quantity. It is 0 before an episode's start, and until it is known."""
    episodes = problem.episodes
    summaries = np.zeros((len(problem.features), len(kernels)))
    for lag, weights in enumerate(kernels.T, start=1):
        if index == _REWARD:
            earlier = np.nan_to_num(episodes.known_reward(lag))
        else:
            rows = episodes.earlier_row(lag)
            earlier = np.where(rows >= 0, quantities[rows, index], 0.0)
        summaries += np.outer(earlier, weights)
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
