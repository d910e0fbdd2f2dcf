"""Logs that are large in one way each, for benchmarks/size.py."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit

OFFERS = np.array(["none", "email", "discount_10", "discount_30", "call"])
_OFFER_COST = np.array([0.0, 0.05, 1.0, 3.0, 2.0])


def retention(seed: int = 0, customers: int = 15_800, weeks: int = 26) -> pd.DataFrame:
    """Weekly offers to subscribers: 24 features, one of them a category of 2,000 values.

    A rule with 30% exploration chooses the offers. Customers join at different times, so the
    end of the logs cuts most episodes off.
    """
    rng = np.random.default_rng(seed)
    city = rng.integers(2000, size=customers)
    city_effect = rng.normal(scale=0.3, size=2000)[city]
    plan = rng.integers(3, size=customers)
    device = rng.integers(4, size=customers)
    price_sensitivity = rng.random(customers)
    traits = rng.normal(size=(customers, 8))
    engagement = rng.normal(size=customers)
    recent_discounts = np.zeros(customers)
    last_week = np.minimum(rng.integers(8, weeks + 10, size=customers), weeks) - 1
    active = np.ones(customers, dtype=bool)
    frames = []
    for week in range(weeks):
        rule = np.where(engagement < -0.5, 2, 0)
        action = np.where(rng.random(customers) < 0.3, rng.integers(5, size=customers), rule)
        saved = np.choose(action, [0, 0.1, price_sensitivity, 2 * price_sensitivity, 0.8])
        risk = expit(-3.9 - 0.9 * engagement + city_effect + 0.3 * recent_discounts - saved)
        churned = rng.random(customers) < risk
        noise = rng.normal(size=(customers, 7))
        frame = pd.DataFrame(
            {
                "mdp_id": np.arange(customers),
                "sequence_number": week,
                "city": np.char.add("c", city.astype(str)),
                "plan": np.array(["basic", "plus", "pro"])[plan],
                "device": np.array(["ios", "android", "web", "tv"])[device],
                "price_sensitivity": price_sensitivity,
                "engagement": engagement,
                "recent_discounts": recent_discounts,
                "tenure": week,
                "sessions": rng.poisson(np.exp(1 + 0.5 * engagement)),
                "minutes": np.exp(3 + 0.5 * engagement + rng.normal(size=customers)),
                **{f"trait_{index}": column for index, column in enumerate(traits.T)},
                **{f"signal_{index}": column for index, column in enumerate(noise.T)},
                "action": OFFERS[action],
                "action_probability": 0.06 + 0.7 * (action == rule),
                "reward": np.where(churned, 0.0, 8.0 + 3.0 * plan - _OFFER_COST[action]),
                "terminal": churned,
                "truncated": ~churned & (week == last_week),
            }
        )
        frames.append(frame[active])
        active &= ~churned & (week < last_week)
        engagement = 0.9 * engagement + 0.15 * (action == 1) + 0.4 * rng.normal(size=customers)
        recent_discounts = 0.7 * recent_discounts + np.isin(action, (2, 3))
    return pd.concat(frames, ignore_index=True)


def _sessions(rng: np.random.Generator, rows: int, features: int) -> dict[str, Any]:
    """Episodes of 10 steps, whose states are independent."""
    states = rng.standard_normal((features, rows), dtype=np.float32)
    names = [f"x{number}" for number in range(features)]
    return {
        "mdp_id": np.arange(rows) // 10,
        "sequence_number": np.arange(rows) % 10,
        "state_features": pa.StructArray.from_arrays(list(states), names),
    }


def _with_uniform_actions(
    columns: dict[str, Any], rng: np.random.Generator, count: int
) -> pa.Table:
    """Even actions pay if the first feature is positive, and odd ones if it is negative."""
    sign = columns["state_features"].field("x0").to_numpy() > 0
    action = rng.integers(count, size=len(sign))
    reward = ((action % 2 == 0) == sign) + rng.normal(size=len(sign))
    logged = {"action": action.astype(str), "action_probability": np.full(len(sign), 1 / count)}
    return pa.table(columns | logged | {"reward": reward})


def many_actions(rows: int = 20_000, actions: int = 1000, *, listed: bool = False) -> pa.Table:
    """If `listed`, every row names all the actions in `possible_actions`."""
    rng = np.random.default_rng(0)
    columns = _sessions(rng, rows, features=8)
    if listed:
        names = pa.array(np.arange(actions).astype(str)).take(np.tile(np.arange(actions), rows))
        columns["possible_actions"] = pa.ListArray.from_arrays(actions * np.arange(rows + 1), names)
    return _with_uniform_actions(columns, rng, actions)


def many_candidates(rows: int = 20_000, candidates: int = 200) -> pa.Table:
    """Parametric actions of 8 features. The reward is the first of them times the state's first."""
    rng = np.random.default_rng(0)
    columns = _sessions(rng, rows, features=8)
    values = rng.standard_normal((8, rows * candidates), dtype=np.float32)
    items = pa.StructArray.from_arrays(list(values), [f"y{number}" for number in range(8)])
    offsets = candidates * np.arange(rows + 1)
    taken = offsets[:-1] + rng.integers(candidates, size=rows)
    match = values[0, taken] * columns["state_features"].field("x0").to_numpy()
    return pa.table(
        columns
        | {
            "possible_actions": pa.ListArray.from_arrays(offsets, items),
            "action": items.take(taken),
            "action_probability": np.full(rows, 1 / candidates),
            "reward": match + rng.normal(size=rows),
        }
    )


def wide_states(rows: int = 50_000, numbers: int = 1000, categories: int = 0) -> pa.Table:
    """Each of the `categories` has 500 values."""
    rng = np.random.default_rng(0)
    columns = _sessions(rng, rows, numbers)
    names, values = columns["state_features"].type.names, columns["state_features"].flatten()
    vocabulary = pa.array([f"v{number}" for number in range(500)])
    for number in range(categories):
        names.append(f"c{number}")
        values.append(vocabulary.take(rng.integers(500, size=rows)))
    columns["state_features"] = pa.StructArray.from_arrays(values, names)
    return _with_uniform_actions(columns, rng, 4)


def as_if_new(logs: pa.Table) -> pa.Table:
    """The same logs with other ids and the states in reverse, so that no episode counts as seen."""
    states = logs["state_features"].take(np.arange(len(logs))[::-1])
    logs = logs.set_column(logs.column_names.index("state_features"), "state_features", states)
    return logs.set_column(0, "mdp_id", pa.array(logs["mdp_id"].to_numpy() + len(logs)))
