"""A Gymnasium vector environment that is played a stretch at a time, for online training."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from reagent_lite.envs.actors import Actor
from reagent_lite.envs.adapter import Adapter, Record, make_env

Row = dict[str, Any]


class VectorPlayer:
    def __init__(
        self, env_id: str, adapter: Adapter, copies: int, seed: int, *, asynchronous: bool
    ) -> None:
        kind = AsyncVectorEnv if asynchronous else SyncVectorEnv
        # Resetting by hand keeps an episode's final observation apart from the next one's first.
        self._envs = kind(
            [partial(make_env, env_id)] * copies, autoreset_mode=AutoresetMode.DISABLED
        )
        self._adapter = adapter
        self._now = self._read(*self._envs.reset(seed=seed))
        self._returns = np.zeros(copies)
        self.finished: list[float] = []
        """The undiscounted return of each episode that has ended. The caller may clear it."""

    def play(self, actor: Actor, steps: int) -> pa.Table:
        """Transitions of this many steps in each copy. Episodes that go on are cut at the end."""
        rows: list[list[Row]] = [[] for _ in self._now]
        for _ in range(steps):
            for own, row in zip(rows, self._step(actor), strict=True):
                own.append(row)
        for own in rows:
            own[-1]["truncated"] = not own[-1]["terminal"]
        flat = [row for own in rows for row in own]
        # One array, so that a feature which is missing from either half has one type in both.
        states = pa.array([row.pop(key) for key in ("state", "next_state") for row in flat])
        table = pa.Table.from_pylist(flat).append_column("state_features", states[: len(flat)])
        return table.append_column("next_state_features", states[len(flat) :])

    def close(self) -> None:
        self._envs.close()

    def _step(self, actor: Actor) -> list[Row]:
        before = self._now
        decisions = actor.decide([state for state, _ in before], [offer for _, offer in before])
        actions = np.array([self._adapter.env_action(d.action, d.index) for d in decisions])
        observations, rewards, terminal, truncated, infos = self._envs.step(actions)
        after = self._now = self._read(observations, infos)
        self._returns += rewards
        if (over := terminal | truncated).any():
            self.finished += self._returns[over].tolist()
            self._returns[over] = 0
            fresh = self._read(*self._envs.reset(options={"reset_mask": over}))
            self._now = [(fresh if ended else after)[copy] for copy, ended in enumerate(over)]
        return [
            {
                "mdp_id": "",
                "state": before[copy][0],
                "possible_actions": before[copy][1],
                "action": decision.action,
                "action_index": decision.index,
                "action_probability": decision.probability,
                "reward": float(rewards[copy]),
                "next_state": after[copy][0],
                "possible_next_actions": after[copy][1],
                "time_diff": 1.0,
                "terminal": bool(terminal[copy]),
                "truncated": bool(truncated[copy] and not terminal[copy]),
                "began_earlier": True,
            }
            for copy, decision in enumerate(decisions)
        ]

    def _read(self, observations: Any, infos: dict[str, Any]) -> list[tuple[Record, Any]]:
        """Each copy's state and offer. In `infos`, `_key` says which copies gave `key`."""
        keys = [key for key in ("action_mask", "possible_actions") if key in infos]
        return [
            (
                self._adapter.state_features(observation),
                self._adapter.possible_actions(
                    {k: infos[k][copy] for k in keys if infos[f"_{k}"][copy]}
                ),
            )
            for copy, observation in enumerate(iterate(self._envs.observation_space, observations))
        ]
