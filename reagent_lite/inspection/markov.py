"""The Markov check before training: do earlier steps predict what the state and action do not?"""

from collections.abc import Iterator, Sequence

import numpy as np

from reagent_lite.arrays import Ints
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.analysis import Analysis
from reagent_lite.inspection.design import ENDING, REWARD
from reagent_lite.inspection.findings import Memory
from reagent_lite.inspection.models import ActionModel
from reagent_lite.inspection.statistics import (
    Matrix,
    critical_z,
    interactions,
    residuals,
    ridge,
    standardized,
)

_WINDOWS = (1, 2, 4, 8, 16)
_MAX_ROWS = 50_000
_MAX_STATE_COLUMNS, _MAX_ACTION_COLUMNS = 12, 3
_MIN_SHARE = 0.005  # of a target's variance; the models' own errors stay below it
_ENOUGH = 0.95  # of what the longest window explains
_PENALTY = 100.0


def check_markov(
    analysis: Analysis, episodes: Episodes, actions: Matrix, features: Sequence[int]
) -> Memory | None:
    """What earlier steps explain of the models' residuals; None if nothing is found.

    Args:
        analysis: The fitted models.
        episodes: The episodes that they were fitted on.
        actions: [N, columns], each row's action as a vector.
        features: The groups of inputs that matter to the outcomes, the most important first.
    """
    windows = [steps for steps in _WINDOWS if steps < 2 * episodes.step.max()]
    if not windows:
        return None
    design = analysis.design
    actions = standardized(actions[:, np.argsort(-actions.var(axis=0))[:_MAX_ACTION_COLUMNS]])
    others = [group for group in range(len(design.features)) if group not in features]
    columns = [column for group in (*features, *others) for column in design.columns(group)]
    states = design.inputs[:, columns[:_MAX_STATE_COLUMNS]]
    summaries = list(_summaries(episodes, states, actions, windows))

    checks = [(analysis.outcome_model, {REWARD: "the reward", ENDING: "the ending"})]
    if analysis.dynamics_model is not None and features:
        names = {group: f"the next value of {design.name(group)}" for group in features}
        checks.append((analysis.dynamics_model, names))
    threshold = critical_z(len(windows) * sum(len(names) for _, names in checks))
    found = []
    for model, names in checks:
        shares, z = _explained(model, summaries, actions)
        for group, name in names.items():
            best = int(shares[:, group].argmax())
            share = shares[best, group]
            if z[best, group] > threshold and share > _MIN_SHARE:
                steps = windows[int(np.argmax(shares[:, group] >= _ENOUGH * share))]
                found.append(Memory(target=name, explained=share, history_steps=steps))
    if not found:
        return None
    strongest = max(found, key=lambda each: each.explained)
    return strongest.model_copy(update={"history_steps": max(f.history_steps for f in found)})


def _summaries(
    episodes: Episodes, states: Matrix, actions: Matrix, windows: Sequence[int]
) -> Iterator[Matrix]:
    """For each window, the sum over the steps that it adds to the one before: [N, columns].

    A step is its state, its action, its reward as far as it was known, and those two multiplied.
    """
    center, scale = episodes.reward.mean(), episodes.reward.std() or 1.0
    for after, last in zip([0, *windows], windows, strict=False):
        total = np.zeros((episodes.rows, states.shape[1] + 2 * actions.shape[1] + 1), np.float32)
        for lag in range(after + 1, last + 1):
            earlier = episodes.earlier_row(lag)[: episodes.rows]
            known = episodes.known_reward(lag)[: episodes.rows, None]
            reward = np.nan_to_num((known - center) / scale).clip(-5, 5)
            step = np.hstack([states[earlier], actions[earlier], reward, reward * actions[earlier]])
            total += step * (earlier >= 0)[:, None]
        yield total


def _explained(
    model: ActionModel, summaries: Sequence[Matrix], actions: Matrix
) -> tuple[Matrix, Matrix]:
    """[windows, groups of targets]: the held-out share of variance explained, and its z-score."""
    targets = model.targets
    kept: Ints = np.arange(0, len(targets.rows), len(targets.rows) // _MAX_ROWS + 1)
    rows, sample, residual = targets.rows[kept], targets.sample.take(kept), model.residual[kept]
    with_action = np.column_stack([np.ones(len(rows), np.float32), actions[rows]])
    earlier = np.hstack([interactions(each[rows], with_action) for each in summaries])
    # What the state shows of earlier steps is no memory, even where the model fits it poorly.
    present = np.hstack([model.inputs[kept], model.prediction[kept]])
    earlier = standardized(residuals(earlier, present, sample.weight))
    width = earlier.shape[1] // len(summaries)
    shares, z = [], []
    for count in range(1, len(summaries) + 1):
        regression = ridge(len(rows), _PENALTY, intercept=False)
        predicted = sample.cross_predict(regression, earlier[:, : count * width], residual)
        gain = sample.estimate(targets.by_group(predicted * (2 * residual - predicted)))
        shares.append(gain.value)
        z.append(gain.z)
    return np.array(shares), np.array(z)
