"""Logs that are large in one way each, for benchmarks/size.py."""

import numpy as np
import pandas as pd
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
