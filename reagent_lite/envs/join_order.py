"""Join ordering: choose which two tables of a query to join next.

A join costs the rows that it reads and writes. Each reward is minus the growth of log10 of the
plan's cost, so a return is -log10(the plan's cost / the cost of scanning its tables).
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_MAX_TABLES = 24
_MAX_PAIRS = _MAX_TABLES * (_MAX_TABLES - 1) // 2
_LARGE_QUERY_RATE = 0.02
_MAX_LOG_ROWS = 7.0 * _MAX_TABLES

Observation = dict[str, Any]


class JoinOrder(gymnasium.Env[Observation, np.int64]):
    """An episode is one random query. `info["possible_actions"]` describes each pair of the
    tables that remain, and an action is an index into that list, modulo its length."""

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(_MAX_PAIRS)
        log_rows = spaces.Box(0, _MAX_LOG_ROWS, shape=(1,), dtype=np.float64)
        self.observation_space = spaces.Dict(
            tables=spaces.Discrete(_MAX_TABLES + 1),
            predicates=spaces.Discrete(_MAX_PAIRS + 1),
            log_cost=log_rows,
            log_rows_largest=log_rows,
            log_rows_mean=log_rows,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        large = rng.random() < _LARGE_QUERY_RATE
        count = int(rng.integers(9, _MAX_TABLES + 1) if large else rng.integers(3, 9))
        # Sizes and selectivities are all log10. A pair with no predicate has a selectivity of 0.
        stored = rng.uniform(2, 6, count)
        self._rows = stored - rng.uniform(0, 1.5, count)  # what the query's filters let through
        self._selectivity = np.zeros((count, count))
        tree = [[table, int(rng.integers(table))] for table in range(1, count)]
        cycles = [rng.choice(count, 2, replace=False).tolist() for _ in range(count // 5)]
        for first, second in (*tree, *cycles):
            # Mostly a foreign key into the smaller table, with some fan-out.
            selectivity = rng.uniform(0, 1) - min(stored[first], stored[second])
            self._selectivity[first, second] = self._selectivity[second, first] = selectivity
        self._cost = float((10**self._rows).sum())
        return self._observe()

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        pair = int(action) % len(self._result)
        kept, merged = self._first[pair], self._second[pair]
        before = self._cost
        self._cost += 10 ** self._rows[kept] + 10 ** self._rows[merged] + 10 ** self._result[pair]
        self._rows[kept] = self._result[pair]
        self._selectivity[kept] += self._selectivity[merged]
        self._selectivity[kept, kept] = 0
        self._selectivity[:, kept] = self._selectivity[kept]
        remain = np.arange(len(self._rows)) != merged
        self._rows, self._selectivity = self._rows[remain], self._selectivity[remain][:, remain]
        observation, info = self._observe()
        return observation, float(np.log10(before / self._cost)), len(self._rows) == 1, False, info

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        rows, tables = self._rows, np.arange(len(self._rows))
        self._first, self._second = first, second = np.nonzero(tables[:, None] < tables)
        selectivity, linked = self._selectivity[first, second], self._selectivity < 0
        self._result = np.maximum(rows[first] + rows[second] + selectivity, 0)
        links = linked.sum(axis=1)
        columns = {
            "log_rows_smaller": np.minimum(rows[first], rows[second]),
            "log_rows_larger": np.maximum(rows[first], rows[second]),
            "log_rows_result": self._result,
            "cross_product": selectivity == 0,
            "other_predicates": links[first] + links[second] - 2 * linked[first, second],
        }
        pairs = zip(*(column.tolist() for column in columns.values()), strict=True)
        observation = {
            "tables": len(rows),
            "predicates": int(links.sum()) // 2,
            "log_cost": np.log10([self._cost]),
            "log_rows_largest": rows.max(keepdims=True),
            "log_rows_mean": rows.mean(keepdims=True),
        }
        return observation, {
            "possible_actions": [dict(zip(columns, pair, strict=True)) for pair in pairs],
            "action_mask": (np.arange(_MAX_PAIRS) < len(first)).astype(np.int8),
        }
