"""Logs whose right verdict is known, with planted noise and planted leaks.

Every problem has two features that can matter, `x` and `y`, and five that are noise: white, slow,
fixed for an episode, skewed with gaps, and text. The action's `push` is between -1 and 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Floats

NOISE = ("white", "slow", "fixed", "skewed", "colour")
_LENGTH = 25


@dataclass
class Moment:
    """One step of all the episodes."""

    x: Floats
    y: Floats
    hidden: Floats
    """Fixed for an episode, and not logged."""
    push: Floats
    last_push: Floats
    rng: np.random.Generator
    reward: Floats

    def noise(self, scale: float = 1.0) -> Floats:
        return scale * self.rng.standard_normal(len(self.x))

    def drift(self, values: Floats) -> Floats:
        return 0.8 * values + self.noise(0.6)

    def coin(self, probability: Floats) -> Floats:
        return (self.rng.random(len(self.x)) < probability).astype(np.float64)


Rule = Callable[[Moment], Floats]


@dataclass(frozen=True)
class Problem:
    verdict: str
    reward: Rule
    x: Rule = lambda m: m.drift(m.x)
    y: Rule = lambda m: m.drift(m.y)
    ends: Rule = lambda m: np.full(len(m.x), 0.03)
    """The probability that the episode ends. Otherwise it is truncated after 25 steps."""


PROBLEMS = {
    "pushed state": Problem(
        "sequential", lambda m: m.x + m.noise(), x=lambda m: m.drift(m.x) + 0.3 * m.push
    ),
    "two-step chain": Problem(
        "sequential",
        lambda m: np.tanh(m.y) - 0.2 * m.push + m.noise(),
        x=lambda m: 0.5 * m.push + m.noise(0.5),
        y=lambda m: 0.5 * m.y + 0.6 * m.x + m.noise(0.5),
    ),
    "state times action": Problem(
        "sequential",
        lambda m: m.x * m.push + m.noise(),
        x=lambda m: m.drift(m.x) + 0.4 * m.push * m.y,
    ),
    "ending only": Problem(
        "sequential", lambda m: 1 + 0.3 * m.x + m.noise(), ends=lambda m: 0.05 + 0.025 * m.push
    ),
    "unlogged fatigue": Problem(
        "sequential", lambda m: m.x + 0.3 * m.push - 0.2 * m.last_push + m.noise()
    ),
    "contextual": Problem("bandit", lambda m: m.y + 0.5 * m.x * m.push + m.noise()),
    "rare clicks": Problem("bandit", lambda m: m.coin(0.05 + 0.02 * m.push * np.sign(m.x))),
    "moves what is unused": Problem(
        "bandit", lambda m: m.y + 0.5 * m.push + m.noise(), x=lambda m: m.push
    ),
    "last reward as a feature": Problem(
        "bandit", lambda m: m.hidden + 0.7 * m.push + m.noise(), y=lambda m: m.reward
    ),
    "pure noise": Problem("no_signal", lambda m: m.noise()),
    "curved state": Problem(
        "no_signal", lambda m: m.x + np.sin(2 * m.y) + m.x * m.y + m.noise(0.5)
    ),
    "shared threshold": Problem(
        "no_signal",
        lambda m: (m.x + 0.5 * m.y > 0) + m.noise(0.2),
        ends=lambda m: 0.02 + 0.05 * (m.x > 0),
    ),
    "moves nothing that pays": Problem(
        "no_signal", lambda m: m.y + m.noise(), x=lambda m: m.drift(m.x) + 0.3 * m.push
    ),
}


@dataclass(frozen=True)
class Logging:
    actions: Literal["two", "five", "parametric", "continuous"] = "two"
    follows: bool = False
    """The behavior policy mostly pushes toward the sign of `x + y / 2`. Otherwise it is uniform."""
    propensities: bool = True
    leak: float | None = None
    """Plants the feature `leak`: the reward, plus this share of its spread as noise."""


def make_logs(problem: Problem, logging: Logging, rows: int, seed: int) -> pa.Table:
    rng = np.random.default_rng(seed)
    count = rows // 10
    x, y, hidden, slow, fixed = rng.standard_normal((5, count))
    steps, alive, last_push = [], np.ones(count, dtype=bool), np.zeros(count)
    for step in range(_LENGTH):
        lean = np.sign(x + 0.5 * y) * logging.follows
        push, probability, pushes, index = _act(logging, lean, rng)
        moment = Moment(x, y, hidden, push, last_push, rng, np.zeros(count))
        moment.reward = problem.reward(moment)
        ends = moment.coin(problem.ends(moment)) > 0
        columns = {
            "x": x,
            "y": y,
            "slow": slow,
            "fixed": fixed,
            "push": push,
            "probability": probability,
        }
        columns |= {"pushes": pushes, "index": index, "reward": moment.reward, "ends": ends}
        columns |= {"episode": np.arange(count), "step": np.full(count, step)}
        steps.append({name: values[alive] for name, values in columns.items()})
        x, y, slow, alive = problem.x(moment), problem.y(moment), moment.drift(slow), alive & ~ends
        last_push = push
    order = np.argsort(np.concatenate([each["episode"] for each in steps]), kind="stable")[:rows]
    log = {name: np.concatenate([each[name] for each in steps])[order] for name in steps[0]}

    features = {name: log[name] for name in ("x", "y", "slow", "fixed")} | {
        "white": rng.standard_normal(rows),
        "skewed": pa.array(rng.lognormal(0, 1.5, rows), mask=rng.random(rows) < 0.1),
        "colour": rng.choice(["red", "green", "blue"], rows),
    }
    if logging.leak is not None:
        features["leak"] = log["reward"] + logging.leak * log["reward"].std() * rng.normal(
            size=rows
        )
    table = {
        "mdp_id": log["episode"].astype(str),
        "sequence_number": log["step"],
        "state_features": pa.StructArray.from_arrays(list(features.values()), list(features)),
        "action": log["index"].astype(str),
        "reward": log["reward"],
        "terminal": log["ends"],
    }
    if logging.actions in ("parametric", "continuous"):
        table["action"] = pa.StructArray.from_arrays([log["push"]], ["push"])
    if logging.actions == "parametric":
        candidates = pa.StructArray.from_arrays([log["pushes"].ravel()], ["push"])
        table["possible_actions"] = pa.ListArray.from_arrays(4 * np.arange(rows + 1), candidates)
    if logging.propensities:
        table["action_probability"] = log["probability"]
    return pa.table(table)


def _act(logging: Logging, lean: Floats, rng: np.random.Generator) -> tuple[Floats, ...]:
    """The push, its propensity, the candidates' pushes, and the index of the one taken."""
    count = len(lean)
    if logging.actions == "continuous":
        side = np.where(rng.random(count) < 0.5 + 0.35 * lean, 1.0, -1.0)
        return side * rng.random(count), 0.5 + 0.35 * lean * side, np.zeros(count), np.zeros(count)
    pushes = np.tile(np.linspace(-1, 1, 2 if logging.actions == "two" else 5), (count, 1))
    if logging.actions == "parametric":
        pushes = rng.uniform(-1, 1, (count, 4))
    probabilities = np.exp(lean[:, None] * pushes)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    index = (probabilities / rng.exponential(size=probabilities.shape)).argmax(axis=1)
    return pushes[np.arange(count), index], probabilities[np.arange(count), index], pushes, index
