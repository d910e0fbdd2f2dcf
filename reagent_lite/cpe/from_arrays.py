"""The estimators on the user's own arrays. Nothing here imports torch."""

import logging
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of
from reagent_lite.cpe.estimators import ESTIMATORS, estimate_all, with_intervals
from reagent_lite.cpe.report import Interval
from reagent_lite.cpe.samples import Sample, Values
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories
from reagent_lite.errors import InputError
from reagent_lite.settings.evaluation import Gate

_log = logging.getLogger(__name__)


def estimate(
    episode: ArrayLike,
    reward: ArrayLike,
    behavior_probability: ArrayLike,
    target_probability: ArrayLike,
    q: ArrayLike | None = None,
    v: ArrayLike | None = None,
    gamma: float = 0.99,
    *,
    weight: ArrayLike | None = None,
    unit: ArrayLike | None = None,
    densities: bool = False,
) -> dict[str, Interval | None]:
    """Estimate a target policy's expected discounted return from plain arrays.

    Each array has one entry a row, and an episode's rows are in the order of its steps. Every
    episode is taken to end at its last row. No model is fitted and no verdict is given: `evaluate`
    does both.

    Args:
        episode: The id of each row's episode. For a bandit, pass `range(len(reward))`.
        reward: What the action earned.
        behavior_probability: The behavior policy's probability of the logged action.
        target_probability: The target policy's probability of the logged action.
        q: Your model's value of the logged action under the target policy. It must not have been
            fitted on the row's own episode.
        v: That model's value of the row's state: `q` averaged over the target policy's actions.
        gamma: The discount for one step.
        weight: Sampling weights, for down-sampled logs; constant within an episode.
        unit: The customer behind each row, if episodes are not independent; constant within an
            episode.
        densities: The actions are continuous, so the probabilities are densities and may exceed 1.

    Returns:
        By estimator, the `value` and the 95% interval from `low` to `high`: `ips` and `wips`, and
        with `q` and `v` also `dm`, `dr`, `wdr` and `magic`. An entry is None if the weights
        overflow, or for `wips` if all are zero. DM's interval leaves out the model's error.

    Example:
        >>> found = rl.estimate(
        ...     episode=[0, 0, 1],
        ...     reward=[1.0, 4.0, 2.0],
        ...     behavior_probability=[0.5, 0.5, 0.5],
        ...     target_probability=[1.0, 0.25, 0.25],
        ...     gamma=0.5,
        ... )
        >>> round(found["ips"].value, 2)
        2.5
    """
    if not isinstance(gamma, Real) or not 0 <= gamma <= 1:
        raise InputError(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    if (q is None) != (v is None):
        raise InputError(
            "Give both q and v, or neither. v is the mean of q over the target policy's actions."
        )
    episode_index = _ids("episode", episode, rows=None)
    rows = len(episode_index)
    order = np.argsort(episode_index, kind="stable")
    offsets = offsets_of(np.bincount(episode_index))

    def by_episode(name: str, values: NDArray[Any]) -> NDArray[Any]:
        first = values[order[offsets[:-1]]]
        _require(values == first[episode_index], name, None, "the same throughout an episode")
        return first

    sample_weight = unit_index = None
    if weight is not None:
        row_weight = _numbers("weight", weight, rows)
        _require(row_weight > 0, "weight", row_weight, "above 0")
        sample_weight = by_episode("weight", row_weight)
    if unit is not None:
        unit_index = by_episode("unit", _ids("unit", unit, rows))
    layout = Trajectories.of(offsets, np.full(rows, float(gamma)), sample_weight, unit_index)

    rewards = _numbers("reward", reward, rows)[order]
    log_ratio = _log_ratio(behavior_probability, target_probability, rows, densities)
    weights, values = ImportanceWeights(layout, log_ratio[order]), None
    if q is not None and v is not None:
        values = Values(_numbers("q", q, rows)[order], _numbers("v", v, rows)[order])
    if weights.effective_sample_size < Gate().min_effective_sample_size:
        _log.warning(
            "The effective sample size is only %.3g, so the intervals may miss by far.",
            weights.effective_sample_size,
        )
    estimates = estimate_all(Sample(layout, rewards, weights, values))
    found = with_intervals(estimates, layout.unit, (-np.inf, np.inf))
    return {
        name: found[name]
        for name, each in ESTIMATORS.items()
        if (values or not each.needs_model) and each.evidence != "marginal_weights"
    }


def _log_ratio(behavior: ArrayLike, target: ArrayLike, rows: int, densities: bool) -> Floats:
    of_behavior = _numbers("behavior_probability", behavior, rows)
    of_target = _numbers("target_probability", target, rows)
    _require(of_behavior > 0, "behavior_probability", of_behavior, "above 0 for a logged action")
    _require(of_target >= 0, "target_probability", of_target, "at least 0, not a logarithm")
    if not densities:
        rule = "at most 1, unless you pass densities=True for continuous actions"
        _require(of_behavior <= 1 + 1e-6, "behavior_probability", of_behavior, rule)
        _require(of_target <= 1 + 1e-6, "target_probability", of_target, rule)
    with np.errstate(divide="ignore"):
        log_ratio: Floats = np.log(of_target) - np.log(of_behavior)
    return log_ratio


def _column(name: str, values: ArrayLike, rows: int | None) -> NDArray[Any]:
    # NumPy would turn a list that holds both text and NaN into text alone.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.ndim != 1:
        raise InputError(
            f"{name} must be one-dimensional, with one entry a row, but its shape is {array.shape}."
        )
    if len(array) == 0:
        raise InputError(f"{name} is empty. Give one entry a row.")
    if rows is not None and len(array) != rows:
        raise InputError(
            f"{name} has {len(array):,} entries and episode has {rows:,}. Give one entry a row."
        )
    return array


def _numbers(name: str, values: ArrayLike, rows: int) -> Floats:
    column = _column(name, values, rows)
    try:
        numbers = column.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold one number a row: {error}.") from None
    _require(np.isfinite(numbers), name, numbers, "a finite number")
    return numbers


def _ids(name: str, values: ArrayLike, rows: int | None) -> Ints:
    """Equal ids get equal numbers, from 0 and without gaps."""
    column = _column(name, values, rows)
    try:
        codes = np.asarray(pd.factorize(column)[0], dtype=np.int64)
    except TypeError as error:
        raise InputError(f"{name} must hold one id a row: {error}.") from None
    _require(codes >= 0, name, column, "present on every row")
    return codes


def _require(holds: Bools, name: str, values: NDArray[Any] | None, rule: str) -> None:
    if not holds.all():
        row = int(holds.argmin())
        found = "differs" if values is None else f"is {values[row]}"
        raise InputError(f"{name} must be {rule}, but {name}[{row}] {found}.")
