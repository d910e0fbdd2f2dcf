"""Drift's false alarms and its power, on 5,000 training rows and 1,000 requests of 9 features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reagent_lite.data.reference import Bins, Header, Reference
from reagent_lite.monitoring.drift import Requests, measure_drift


class Shape(NamedTuple):
    """The rows that a unit has, in training and live, and whether they are an episode's steps."""

    training_rows: int
    live_rows: int
    are_steps: bool


SHAPES = {
    "each from a unit of its own": Shape(1, 1, are_steps=False),
    "20 from each unit": Shape(20, 20, are_steps=False),
    "whole episodes of 20 steps": Shape(20, 20, are_steps=True),
    "the first 2 steps of 20": Shape(20, 2, are_steps=True),
}


def draw(rng, rows: int, per_unit: int, are_steps: bool, shift: float = 0.0):
    """Each row's unit, step and features. `shift` moves the feature `normal`."""
    unit = np.arange(rows) // per_unit
    step = np.arange(rows) % per_unit if are_steps else np.zeros(rows, dtype=int)
    of_unit = rng.normal(size=(4, rows))[:, unit]
    columns = {
        "normal": rng.normal(shift, 1, rows),
        "log-normal": rng.lognormal(0, 2, rows),
        "mostly zero": rng.exponential(size=rows) * (rng.random(rows) < 0.02),
        "often missing": np.where(rng.random(rows) < 0.3, np.nan, rng.random(rows)),
        "grows with the step": step + rng.normal(size=rows),
        "half the unit's": of_unit[0] + rng.normal(size=rows),
        "the unit's": of_unit[1],
        "rare among units": pa.array(np.where(of_unit[2] > 1.8, "vip", "plain")),
        "2,000 categories": pa.array((rng.zipf(1.1, rows) % 2000).astype(str)),
    }
    return unit, step, columns


def drift_rows(trials: int) -> Iterator[list[object]]:
    for name, shape in SHAPES.items():
        alarms, found = [], []
        for seed in range(trials):
            rng = np.random.default_rng(seed)
            unit, step, columns = draw(rng, 5000, shape.training_rows, shape.are_steps)
            fitted = [Bins.fit(feature, column) for feature, column in columns.items()]
            codes = np.column_stack([bins.codes(columns[bins.name]) for bins in fitted])
            ones = np.ones(len(unit))
            reference = Reference(Header(columns=fitted), codes, unit, step, ones, ones)
            quiet, shifted = (
                measure_drift([(reference, "feature", Requests(*live))])
                for shift in (0.0, 0.5)
                for live in [draw(rng, 1000, shape.live_rows, shape.are_steps, shift)]
            )
            alarms.append(any(each.drifted for each in quiet.values()))
            found.append(shifted["normal"].drifted)
        yield [name, trials, f"{np.mean(alarms):.1%}", f"{np.mean(found):.1%}"]
