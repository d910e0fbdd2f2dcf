"""Fixed-length rollouts in a Gymnasium vector environment, for online training."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import orjson
import pyarrow as pa
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from reagent_lite.data.history import PastStep
from reagent_lite.envs.actors import Actor
from reagent_lite.envs.adapter import Adapter, Env, Observation, make_env

Row = dict[str, Any]


class VectorPlayer:
    """Copies of an environment whose episodes carry on from one call of `play` to the next.

    It knows nothing of the learner: an actor goes in, and an Arrow table of transitions comes out.
    """

    def __init__(
        self, env_id: str, adapter: Adapter, copies: int, seed: int, *, asynchronous: bool
    ) -> None:
        vector_env = AsyncVectorEnv if asynchronous else SyncVectorEnv
        # Resetting by hand keeps an episode's final observation apart from the next one's first.
        self._envs = vector_env(
            [partial(_make_copy, env_id, adapter)] * copies, autoreset_mode=AutoresetMode.DISABLED
        )
        self._adapter = adapter
        self._observations = self._observe(*self._envs.reset(seed=seed))
        self._returns = np.zeros(copies)
        self.finished: list[float] = []
        """The undiscounted return of each episode that has ended. The caller may clear it."""

    def play(self, actor: Actor, steps: int) -> pa.Table:
        """Take `steps` steps in each copy. Returns the transitions, copy by copy and in order.

        The last row of a copy is marked `truncated` unless it is terminal.
        """
        by_step = [self._step(actor) for _ in range(steps)]
        for row in by_step[-1]:
            row["truncated"] = not row["terminal"]
        rows = [row for of_copy in zip(*by_step, strict=True) for row in of_copy]
        # Typed together, since a feature may be missing throughout one of the two columns.
        states = pa.array([row.pop(key) for key in ("state", "next_state") for row in rows])
        table = pa.Table.from_pylist(rows).append_column("state_features", states[: len(rows)])
        return table.append_column("next_state_features", states[len(rows) :])

    def close(self) -> None:
        self._envs.close()

    def _step(self, actor: Actor) -> list[Row]:
        """One transition for each copy. A copy whose episode ends is reset."""
        before = self._observations
        decisions = actor.decide(before)
        actions = [self._adapter.env_action(each.action, each.index) for each in decisions]
        observations, rewards, terminal, truncated, infos = self._envs.step(np.array(actions))
        after = self._observe(observations, infos)
        self._observations = [
            earlier.followed_by(later, decision.action, float(reward), actor.history_steps)
            for earlier, later, decision, reward in zip(
                before, after, decisions, rewards, strict=True
            )
        ]
        self._returns += rewards
        ended = terminal | truncated
        if ended.any():
            self.finished += self._returns[ended].tolist()
            self._returns[ended] = 0
            starts = self._observe(*self._envs.reset(options={"reset_mask": ended}))
            for copy in np.flatnonzero(ended):
                self._observations[copy] = starts[copy]
        return [
            {
                "mdp_id": "",
                "state": before[copy].state_features,
                "possible_actions": before[copy].possible_actions,
                "action": decision.action,
                "action_index": decision.index,
                "action_probability": decision.probability,
                "reward": float(rewards[copy]),
                "next_state": after[copy].state_features,
                "possible_next_actions": after[copy].possible_actions,
                "time_diff": 1.0,
                "terminal": bool(terminal[copy]),
                "truncated": bool(truncated[copy] and not terminal[copy]),
                "began_earlier": True,
                # A rollout may start in the middle of an episode, so each row has its own history.
                "history": _to_json(before[copy].history) if actor.history_steps else None,
                "history_steps": actor.history_steps,
            }
            for copy, decision in enumerate(decisions)
        ]

    def _observe(self, observations: Any, infos: dict[str, Any]) -> list[Observation]:
        """After a reset of some copies, the others' possible actions are None."""
        states = map(
            self._adapter.state_features, iterate(self._envs.observation_space, observations)
        )
        return list(map(Observation, states, infos["possible_actions"]))


class _PossibleActionsOnly(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A vector stacks each entry of `info`, which fails for an array whose length changes."""

    def __init__(self, env: Env, adapter: Adapter) -> None:
        super().__init__(env)
        self._adapter = adapter

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, {"possible_actions": self._adapter.possible_actions(info)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminal, truncated, info = self.env.step(action)
        info = {"possible_actions": self._adapter.possible_actions(info)}
        return observation, reward, terminal, truncated, info


def _make_copy(env_id: str, adapter: Adapter) -> Env:
    return _PossibleActionsOnly(make_env(env_id), adapter)


def _to_json(history: tuple[PastStep, ...]) -> str:
    # An environment has no clock, so the steps have no timestamp.
    steps = [
        {"state_features": step.state_features, "action": step.action, "reward": step.reward}
        for step in history
    ]
    return orjson.dumps(steps, option=orjson.OPT_SERIALIZE_NUMPY).decode()
