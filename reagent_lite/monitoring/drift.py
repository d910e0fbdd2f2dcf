"""The latest requests against a bundle's sample of its training logs.

Rows are compared with training rows at the same step of an episode, so young episodes are no drift,
and the variance is clustered by unit, so a few busy units are none either.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from reagent_lite.arrays import Bools, Codes, Floats, Ints
from reagent_lite.data.reference import Bins, Column, Reference, sum_by
from reagent_lite.monitoring.report import Drift

ALPHA = 0.05
"""The chance of any false alarm in one run."""
WINDOWS = (1_000, 20_000)
"""In requests. The short one finds a sudden change, and the long one a slight one."""

_MIN_UNITS = 10


@dataclass(frozen=True)
class Requests:
    """Live rows in the order of their times, to be compared in these columns."""

    unit: Ints
    step: Ints
    columns: Mapping[str, Column]
    has_episodes: bool = True
    """False if each request came alone, so that its real step is unknown."""


@dataclass(frozen=True)
class _Rows:
    codes: Codes
    unit: Ints
    step: Ints
    weight: Floats

    def take(self, kept: Bools | slice) -> "_Rows":
        return _Rows(self.codes[kept], self.unit[kept], self.step[kept], self.weight[kept])


def measure_drift(checks: list[tuple[Reference, str, Requests]]) -> dict[str, Drift]:
    """Each check is a reference, the role of the columns to compare, and the requests.

    A feature with the name of the reward or an action gets `state_features.` before it.
    """
    found = []
    for reference, role, requests in checks:
        for bins, codes in zip(reference.header.columns, reference.codes.T, strict=True):
            if bins.role == role and bins.name in requests.columns:
                weight = (
                    reference.weight * reference.ratio if role == "reward" else reference.weight
                )
                training = _Rows(codes, reference.unit, reference.step, weight)
                found.append((bins.name, _column_drift(bins, training, requests)))
    taken = {name for name, drift in found if drift.role != "feature"}
    by_name = {}
    for name, drift in found:
        if drift.p_value is not None:
            drift.p_value = min(drift.p_value * len(found), 1.0)
            drift.drifted = drift.p_value < ALPHA
        by_name[f"state_features.{name}" if drift.role == "feature" and name in taken else name] = (
            drift
        )
    return by_name


def _column_drift(bins: Bins, training: _Rows, requests: Requests) -> Drift:
    """That of the window in which it is clearest."""
    codes = bins.codes(requests.columns[bins.name])
    live = _Rows(codes, requests.unit, requests.step, np.ones(len(codes)))
    windows = sorted({min(size, len(codes)) for size in WINDOWS})
    results = []
    for size in windows:
        recent = live.take(slice(len(codes) - size, None))
        by_step = training.take(training.step == 0) if bins.follows_actions else training
        drift = _compare(bins, by_step, recent)
        if not requests.has_episodes and training.step.any():
            # They may be first steps or any steps, and have drifted only if they are like neither.
            pooled = _Rows(training.codes, training.unit, 0 * training.step, training.weight)
            drift = max(drift, _compare(bins, pooled, recent), key=lambda d: d.p_value or 0.0)
        results.append(drift)
    tested = [drift for drift in results if drift.p_value is not None]
    if not tested:
        return results[-1]
    for drift in tested:
        drift.p_value = (drift.p_value or 0.0) * len(windows)
    return min(reversed(tested), key=lambda drift: min(drift.p_value or 0.0, ALPHA))


def _compare(bins: Bins, training: _Rows, live: _Rows) -> Drift:
    """The p-value is corrected for the column's bins, and for nothing else."""
    drift = Drift(role=bins.role, first_steps_only=bins.follows_actions)
    steps = int(max(training.step.max(initial=0), live.step.max(initial=0))) + 1
    sides = [training, live]
    totals = [np.bincount(side.step, side.weight, steps) for side in sides]
    squares = [np.bincount(side.step, side.weight**2, steps) for side in sides]
    sizes = [total**2 / square.clip(1e-300) for total, square in zip(totals, squares, strict=True)]
    precision = sizes[0] * sizes[1] / (sizes[0] + sizes[1]).clip(1e-300)
    sides = [side.take((precision[side.step] > 0) & (side.weight > 0)) for side in sides]
    units = [np.unique(side.unit, return_inverse=True)[1] for side in sides]
    drift.requests = len(sides[1].unit)
    fewest = min(int(unit.max(initial=-1)) + 1 for unit in units)
    if fewest < _MIN_UNITS:
        return drift

    # Each side's mean weighs the steps alike, by how well both sides show them.
    coefficients = [
        side.weight * precision[side.step] / total[side.step] / precision.sum()
        for side, total in zip(sides, totals, strict=True)
    ]
    statistics = [bins.statistics(side.codes, training.codes) for side in sides]
    means = [weight @ values for weight, values in zip(coefficients, statistics, strict=True)]
    step = np.concatenate([side.step for side in sides])
    part = np.concatenate(
        [
            side.weight * size[side.step] / total[side.step]
            for side, size, total in zip(sides, sizes, totals, strict=True)
        ]
    )
    both = np.concatenate(statistics)
    centered = both - sum_by(step, both * part[:, None])[step] / np.bincount(step, part)[step, None]
    residuals = np.split(centered, [len(statistics[0])])
    z = np.abs(means[1] - means[0]) / np.sqrt(_variance(residuals, coefficients, units) + 1e-18)

    p_values = 2 * stdtr(fewest - 1, -z)
    is_used = (means[0] + means[1])[:-1] > 0
    drift.p_value = float(p_values[:-1].min() * is_used.sum())
    if bins.categories is None:
        drift.p_value = 2 * min(drift.p_value, float(p_values[-1]))
    drift.distance = float(np.abs(means[1] - means[0])[:-1].sum() / 2)
    drift.bins = [label for label, used in zip(bins.labels(), is_used, strict=True) if used]
    drift.training, drift.live = (mean[:-1][is_used].round(4).tolist() for mean in means)
    return drift


def _variance(residuals: list[Floats], coefficients: list[Floats], units: list[Ints]) -> Floats:
    """Of the difference of the two sides' means, for each statistic.

    A side that happens to lack a rare value would show no variance for it. So each has at least
    what the pooled variance gives, with the correlation that the column has within a unit.
    """
    squares = sum(np.square(each).sum(axis=0) for each in residuals)
    pooled = squares / sum(map(len, residuals))
    sums = [sum_by(unit, each) for unit, each in zip(units, residuals, strict=True)]
    products = sum(np.square(each).sum(axis=0) for each in sums) - squares
    pairs = sum(np.square(np.bincount(unit)).sum() - len(unit) for unit in units)
    correlation = np.clip(np.sum(products) / (pairs * np.sum(pooled) or 1.0), 0, 1)

    total = np.zeros(residuals[0].shape[1])
    for residual, weight, unit in zip(residuals, coefficients, units, strict=True):
        own = np.square(sum_by(unit, residual * weight[:, None])).sum(axis=0)
        clustered, independent = np.square(np.bincount(unit, weight)).sum(), weight @ weight
        total += np.maximum(own, pooled * (independent + correlation * (clustered - independent)))
    return total
