"""Fixed-length rollouts in several copies of an environment, for online training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import orjson
import pyarrow as pa
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from reagent_lite.data.history import PastStep
from reagent_lite.envs.actors import Actor
from reagent_lite.envs.adapter import Adapter, Observation, make_env

Row = dict[str, Any]
Outcome = tuple[Observation, float, bool, bool]
"""The next observation, the reward, and whether the episode terminated or was truncated."""


class VectorPlayer:
    """Copies of an environment whose episodes carry on from one call of `play` to the next.

    It knows nothing of the learner: an actor goes in, and an Arrow table of transitions comes out.
    """

    def __init__(
        self, env_id: str, adapter: Adapter, copies: int, seed: int, *, asynchronous: bool
    ) -> None:
        self._copies = (_InProcesses if asynchronous else _InTurn)(env_id, adapter, copies)
        self._adapter = adapter
        self._observations = self._copies.reset(range(copies), seed)
        self._returns = [0.0] * copies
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
        self._copies.close()

    def _step(self, actor: Actor) -> list[Row]:
        """One transition for each copy. A copy whose episode ends is reset."""
        decisions, history_steps = actor.decide(self._observations), actor.history_steps
        actions = [self._adapter.env_action(each.action, each.index) for each in decisions]
        rows, ended = [], []
        for copy, (after, reward, terminal, truncated) in enumerate(self._copies.step(actions)):
            before, decision = self._observations[copy], decisions[copy]
            rows.append(
                {
                    "mdp_id": "",
                    "state": before.state_features,
                    "possible_actions": before.possible_actions,
                    "action": decision.action,
                    "action_index": decision.index,
                    "action_probability": decision.probability,
                    "reward": reward,
                    "next_state": after.state_features,
                    "possible_next_actions": after.possible_actions,
                    "time_diff": 1.0,
                    "terminal": terminal,
                    "truncated": truncated and not terminal,
                    "began_earlier": True,
                    # A rollout may start within an episode, so each row has its own history.
                    "history": _to_json(before.history) if history_steps else None,
                    "history_steps": history_steps,
                }
            )
            self._observations[copy] = before.followed_by(
                after, decision.action, reward, history_steps
            )
            self._returns[copy] += reward
            if terminal or truncated:
                ended.append(copy)
        if ended:
            for copy, start in zip(ended, self._copies.reset(ended), strict=True):
                self.finished.append(self._returns[copy])
                self._observations[copy], self._returns[copy] = start, 0.0
        return rows


class _InTurn:
    """Copies in this process. Gymnasium's vector would only stack what is then taken apart."""

    def __init__(self, env_id: str, adapter: Adapter, copies: int) -> None:
        self._envs, self._adapter = [make_env(env_id) for _ in range(copies)], adapter

    def reset(self, copies: Sequence[int], seed: int | None = None) -> list[Observation]:
        starts = (self._envs[i].reset(seed=None if seed is None else seed + i) for i in copies)
        return [self._adapter.observe(*start) for start in starts]

    def step(self, actions: list[Any]) -> list[Outcome]:
        pairs = zip(self._envs, actions, strict=True)
        return [_translate(self._adapter, *env.step(action)) for env, action in pairs]

    def close(self) -> None:
        for env in self._envs:
            env.close()


class _InProcesses:
    """The same, with each copy in a process of its own."""

    def __init__(self, env_id: str, adapter: Adapter, copies: int) -> None:
        # Resetting by hand keeps an episode's final observation apart from the next one's first.
        self._vector = AsyncVectorEnv(
            [partial(_Translating, env_id, adapter)] * copies, autoreset_mode=AutoresetMode.DISABLED
        )

    def reset(self, copies: Sequence[int], seed: int | None = None) -> list[Observation]:
        mask = np.isin(np.arange(self._vector.num_envs), copies)
        _, infos = self._vector.reset(seed=seed, options={"reset_mask": mask})
        return list(infos["translated"][mask])

    def step(self, actions: list[Any]) -> list[Outcome]:
        return list(self._vector.step(np.array(actions))[-1]["translated"])

    def close(self) -> None:
        self._vector.close()


class _Translating(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Its `info` is one object. A vector stacks each entry, which fails if a length changes."""

    def __init__(self, env_id: str, adapter: Adapter) -> None:
        super().__init__(make_env(env_id))
        self._adapter = adapter

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return observation, {"translated": self._adapter.observe(observation, info)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        return *result[:4], {"translated": _translate(self._adapter, *result)}


def _translate(
    adapter: Adapter, observation: Any, reward: Any, terminal: bool, truncated: bool, info: Row
) -> Outcome:
    return adapter.observe(observation, info), float(reward), bool(terminal), bool(truncated)


def _to_json(history: tuple[PastStep, ...]) -> str:
    # An environment has no clock, so the steps have no timestamp.
    steps = [
        {"state_features": step.state_features, "action": step.action, "reward": step.reward}
        for step in history
    ]
    return orjson.dumps(steps, option=orjson.OPT_SERIALIZE_NUMPY).decode()
