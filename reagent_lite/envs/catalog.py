"""A recommender: show a visitor one of 50 candidates from a catalog of 5,000 items.

The reward is a click. Its chance depends on how the item's style suits the visitor's taste, on the
visitor's liking for its category and sensitivity to its price, on its brand, and on an appeal of
its own, which its rating shows only in part. Popular items are candidates more often.
"""

from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy.special import expit

from reagent_lite.arrays import Floats, Ints
from reagent_lite.envs.adapter import Named

ITEMS, CANDIDATES = 5_000, 50
_CATEGORIES, _BRANDS, _STYLES = 12, 200, 4
_SEGMENTS = ("bargain", "casual", "family", "luxury", "student", "trade")
_DEVICES = ("android", "desktop", "ios")

Observation = dict[str, Any]


class Catalog(gymnasium.Env[Observation, np.int64]):
    """An episode is one request. `info["possible_actions"]` has the candidates' ids, and an action
    is an item's row in `items`, the table for `items.path`. Every copy has the same catalog."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._category = rng.integers(_CATEGORIES, size=ITEMS)
        brand = rng.integers(_BRANDS, size=ITEMS)
        self._style = rng.normal(size=(ITEMS, _STYLES)).round(3)
        self._log_price = rng.normal(size=ITEMS)
        own_appeal = rng.normal(size=ITEMS)
        self._appeal = 0.5 * own_appeal + 0.4 * rng.normal(size=_BRANDS)[brand]
        self._liking = 0.6 * rng.normal(size=(len(_SEGMENTS), _CATEGORIES))
        popularity = np.cumsum(1 / (50 + rng.permutation(ITEMS)))
        self._popularity = popularity / popularity[-1]
        self._ids = [f"item-{number}" for number in range(ITEMS)]
        self.items = pd.DataFrame(
            {
                "item_id": self._ids,
                "category": [f"category-{number}" for number in self._category],
                "brand": [f"brand-{number}" for number in brand],
                "price": (30 * np.exp(0.8 * self._log_price)).round(2),
                "rating": (3.8 + 0.3 * own_appeal + 0.4 * rng.normal(size=ITEMS))
                .round(1)
                .clip(1, 5),
                "style": self._style.tolist(),
            }
        )
        self.action_space = Named(*self._ids)
        self.observation_space = spaces.Dict(
            segment=Named(*_SEGMENTS),
            device=Named(*_DEVICES),
            thrift=spaces.Box(0, 1, shape=(1,), dtype=np.float64),
            taste=spaces.Box(-np.inf, np.inf, shape=(_STYLES,), dtype=np.float64),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._visitor: Observation = {
            "segment": int(rng.integers(len(_SEGMENTS))),
            "device": int(rng.integers(len(_DEVICES))),
            "thrift": rng.random(1).round(3),
            "taste": rng.normal(size=_STYLES).round(3),
        }
        drawn: dict[int, None] = {}
        while len(drawn) < CANDIDATES:
            drawn |= dict.fromkeys(self._popularity.searchsorted(rng.random(CANDIDATES)).tolist())
        self.candidates = np.array(list(drawn)[:CANDIDATES])
        return self._visitor, {"possible_actions": [self._ids[row] for row in self.candidates]}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        clicked = self.np_random.random() < self.click_chances(np.array([action]))[0]
        return self._visitor, float(clicked), True, False, {"possible_actions": []}

    def click_chances(self, rows: Ints) -> Floats:
        """For the current visitor, and the items in these rows."""
        visitor = self._visitor
        logits = (
            -2.5
            + 0.35 * self._style[rows] @ visitor["taste"]
            + self._liking[visitor["segment"], self._category[rows]]
            - 0.8 * visitor["thrift"] * self._log_price[rows]
            + self._appeal[rows]
        )
        return np.asarray(expit(logits))
