"""The estimators, as pure functions on the flat arrays of E episodes with N rows in all.

Dudík, Langford and Li 2011 (DR); Precup, Sutton and Singh 2000 (per-decision IPS); Jiang and Li
2016 (sequential DR); Thomas and Brunskill 2016 (weighted DR, MAGIC).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.intervals import Estimate, mean, standard_error
from reagent_lite.cpe.weights import Steps, Weights

_MAGIC_RETURNS = 16
_ENOUGH_SURPRISES = 20


@dataclass(frozen=True)
class Values:
    """What a model expects of the policy. It must not have been fitted on these rows."""

    q: Floats
    """[N]: the value of the logged action."""
    v: Floats
    """[N]: the value of the state."""
    tail: Floats
    """[E]: the value of what follows the last row, discounted to that row; 0 unless cut off."""
    tail_error: Floats
    """[E]: what the episode's residuals say of the model's error in all the tails together."""

    @staticmethod
    def zero(steps: Steps) -> "Values":
        rows, episodes = np.zeros(len(steps.discount)), np.zeros(len(steps))
        return Values(rows, rows, episodes, episodes)

    def tails_only(self) -> "Values":
        return Values(np.zeros_like(self.q), np.zeros_like(self.v), self.tail, self.tail_error)


def residuals(steps: Steps, reward: Floats, values: Values) -> Floats:
    """[N]: the model's Bellman errors."""
    after = steps.discount * np.roll(values.v, -1)
    after[steps.last] = values.tail
    return reward + after - values.q


def logged(steps: Steps, reward: Floats, values: Values) -> Estimate:
    """The logger's own return, continued past each cut by a model of the logger."""
    tails = steps.worth[steps.last] * values.tail + values.tail_error
    return mean(steps.total(steps.worth * reward) + tails)


def dm(steps: Steps, values: Values) -> Estimate:
    """The direct method: the model's value of the first states."""
    return mean(values.v[steps.first])


def dr(weights: Weights, reward: Floats, values: Values) -> Estimate:
    """Doubly robust: DM plus its weighted errors. Not finite where the weights overflow."""
    steps = weights.steps
    errors = steps.worth * residuals(steps, reward, values)
    with np.errstate(over="ignore", invalid="ignore"):
        each = values.v[steps.first] + values.tail_error + steps.total(weights.plain * errors)
        estimate = mean(each)
    centred = errors - _step_means(weights, errors)[steps.step]
    return Estimate(estimate.value, estimate.influence, _unseen_variance(weights, centred))


def wdr(weights: Weights, reward: Floats, values: Values) -> Estimate:
    """Weighted doubly robust: DR with the weights of each step scaled to add up to 1."""
    return _blended_returns(weights, reward, values, np.array([weights.steps.lengths.max()]))[-1]


def ips(weights: Weights, reward: Floats, values: Values) -> Estimate:
    """Per-decision importance sampling: DR with no model, except past the cuts."""
    return dr(weights, reward, values.tails_only())


def wips(weights: Weights, reward: Floats, values: Values) -> Estimate:
    """Weighted per-decision importance sampling: WDR with no model, except past the cuts."""
    return wdr(weights, reward, values.tails_only())


def magic(weights: Weights, reward: Floats, values: Values, units: Ints) -> Estimate:
    """The blend, with the least estimated squared error, of returns that pass from WDR to DM.

    Its influence is that of the blend as if fixed, which leaves out the bias that it accepts.
    """
    longest = int(weights.steps.lengths.max())
    lengths = np.unique(np.geomspace(1, longest, _MAGIC_RETURNS).round().astype(np.int64))
    returns = _blended_returns(weights, reward, values, lengths)
    points = np.array([each.value for each in returns])
    pulls = np.array([np.bincount(units, each.influence) for each in returns])
    # A return's bias is taken to be its distance from the 50% interval of WDR.
    bias = np.maximum(np.abs(points - points[-1]) - 0.674 * standard_error(returns[-1], units), 0)
    blend = least_on_simplex(pulls @ pulls.T + np.outer(bias, bias))
    influence = blend @ np.array([each.influence for each in returns])
    return Estimate(float(blend @ points), influence)


def least_on_simplex(matrix: Floats) -> Floats:
    """The x that minimizes x'Mx, among those that are not negative and add up to 1."""
    spectrum, axes = np.linalg.eigh(matrix / (matrix.max() or 1.0))
    root = np.sqrt(spectrum.clip(0))[:, None] * axes.T
    # Least squares with a soft sum finds the same direction, since x'Mx only scales with x.
    wanted = np.append(np.zeros(len(root)), 1.0)
    direction: Floats = nnls(np.vstack([root, np.ones(len(root))]), wanted, maxiter=10_000)[0]
    return direction / float(direction.sum())


def one_step(
    steps: Steps, log_ratio: Floats, reward: Floats, of_action: Floats, of_policy: Floats
) -> dict[str, Estimate]:
    """IPS, SNIPS and DR of the immediate reward in the logged states.

    `of_action` and `of_policy` are a model's reward for the logged action and for the policy.
    """
    rows = Steps(np.arange(len(reward) + 1), np.zeros(len(reward)))
    weights, nothing = Weights(rows, log_ratio), np.zeros(len(reward))
    values = Values(of_action, of_policy, nothing, nothing)
    by_row = {"ips": ips, "snips": wips, "dr": dr}
    return {name: _by_episode(steps, f(weights, reward, values)) for name, f in by_row.items()}


def row_mean(steps: Steps, values: Floats) -> Estimate:
    """The average of one number a row."""
    return _by_episode(steps, mean(values))


def _by_episode(steps: Steps, by_row: Estimate) -> Estimate:
    return Estimate(by_row.value, steps.total(by_row.influence), by_row.unseen_variance)


def _step_means(weights: Weights, values: Floats) -> Floats:
    return np.bincount(weights.steps.step, weights.shares * values).astype(np.float64)


def _blended_returns(
    weights: Weights, reward: Floats, values: Values, lengths: Ints
) -> list[Estimate]:
    """DM, then for each of `lengths` the return that is WDR for so many steps and DM after."""
    steps, shares = weights.steps, weights.shares
    errors = steps.worth * residuals(steps, reward, values)
    means = _step_means(weights, errors)
    centred = errors - means[steps.step]
    # A heavy row drags its step's mean toward itself; this is its pull with itself left out.
    pulls = shares * centred * (1 - 1 / len(steps)) / np.maximum(1 - shares, 0.05)
    block = np.searchsorted(lengths, steps.step, side="right")
    by_block = np.bincount(block * len(steps) + steps.episode, pulls, len(lengths) * len(steps))
    running = by_block.reshape(len(lengths), -1).cumsum(axis=0)
    returns = [dm(steps, values)]
    for length, influence in zip(lengths, running, strict=True):
        influence -= _dilution(weights, means[:length])
        returns.append(returns[0] + Estimate(float(means[:length].sum()), influence))
    unseen = Estimate(0.0, np.zeros(len(steps)), _unseen_variance(weights, centred))
    returns[-1] += mean(values.tail_error) + unseen
    return returns


def _dilution(weights: Weights, means: Floats) -> Floats:
    """[E]: the sum, over the steps after an episode's end, of its share times the step's mean."""
    steps, total = weights.steps, np.zeros(len(weights.steps))
    ended = np.flatnonzero(steps.lengths < len(means))
    log_weight = weights.log[steps.last[ended]]
    for sign in (1.0, -1.0):
        with np.errstate(divide="ignore"):
            terms = np.log((sign * means).clip(0)) - weights.log_totals[: len(means)]
        onward = np.logaddexp.accumulate(terms[::-1])[::-1]
        total[ended] += sign * np.exp(log_weight + onward[steps.lengths[ended]])
    return total


def _unseen_variance(weights: Weights, centred: Floats) -> float:
    """How much more the variance would be if heavy rows erred as much as their step's rows do.

    With one click in a hundred, the few heavy rows mostly show none, and look falsely steady. If
    the weights are on so few rows that they may show none at all, the unweighted rows have a say.
    """
    step, shares, squares = weights.steps.step, weights.shares, centred * centred
    mass = np.bincount(step, shares)
    usual = np.bincount(step, shares * squares) / np.where(mass > 0, mass, 1.0)
    rows, plain = np.bincount(step), np.bincount(step, squares)
    # An error that comes once in k rows has a kurtosis of k.
    surprise_rate = 1 / (rows * np.bincount(step, (squares / plain.clip(1e-300)[step]) ** 2)).clip(
        1
    )
    surprises = surprise_rate * mass**2 / np.bincount(step, shares * shares).clip(1e-300)
    usual += (plain / rows - usual).clip(0) / (1 + surprises / _ENOUGH_SURPRISES)
    heaviness = (shares - 1 / len(weights.steps)).clip(0) ** 2
    return max(float(heaviness @ (usual[step] - squares)), 0.0)
