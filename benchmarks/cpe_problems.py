"""Logs with a candidate policy in the column `target`, and that policy's true value."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import gymnasium
import numpy as np
import pyarrow as pa
from scipy.optimize import brentq
from scipy.special import expit

from reagent_lite.arrays import Floats, Ints
from reagent_lite.envs import notification
from reagent_lite.envs.adapter import MISSING
from reagent_lite.envs.finite import FiniteMdp, random_mdp

Kind = Literal["better", "equal", "worse"]
KINDS: tuple[Kind, ...] = ("better", "equal", "worse")


@dataclass(frozen=True)
class Trial:
    logs: pa.Table
    """Whole episodes, in order."""
    truth: float
    logged_truth: float
    settings: dict[str, Any] = field(default_factory=dict)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    return table.drop_columns({name} & set(table.column_names)).append_column(
        name, pa.array(values)
    )


def states_in(logs: pa.Table) -> Ints:
    return np.asarray(logs["state_features"].combine_chunks().field("state"))


def candidate(
    mdp: FiniteMdp, behavior: Floats, kind: Kind, distance: float, lift: Callable[[Floats], float]
) -> Floats:
    """The behavior policy, moved by `distance` toward the best, the worst, or a neutral mix."""
    best, worst = mdp.best_policy(0.9), replace(mdp, rewards=-mdp.rewards).best_policy(0.9)

    def blend(share: float) -> Floats:
        return (1 - distance) * behavior + distance * (share * best + (1 - share) * worst)

    if kind == "equal":
        return blend(brentq(lambda share: lift(blend(share)), 0, 1))
    return blend(float(kind == "better"))


def finite(
    seed: int,
    kind: Kind,
    *,
    episodes: int = 2000,
    states: int = 12,
    actions: int = 4,
    mean_length: float = 10.0,
    gamma: float = 0.95,
    shift: float = 3.0,
    evenness: float = 5.0,
    distances: tuple[float, float] = (0.08, 0.6),
    limit: int | None = None,
    cut: int | None = None,
    end_only: bool = False,
    customers: int | None = None,
    versions: int = 1,
    hidden: bool = False,
) -> Trial:
    """A low `evenness` skews the behavior policy; `limit` ends episodes, `cut` truncates them."""
    rng = np.random.default_rng([seed, 1])
    mdp = random_mdp(seed, states, actions, mean_length=mean_length, masked=0.15 * (actions > 2))
    mdp = replace(mdp, rewards=mdp.rewards + shift)
    wins = expit(2 * (mdp.rewards - shift))
    if end_only:
        mdp = replace(mdp, rewards=mdp.endings * wins)

    def value(policy: Floats) -> float:
        return mdp.value(policy, gamma, limit)

    def draw_behavior() -> Floats:
        odds = (rng.dirichlet(np.full(actions, evenness), states) + 0.05 / actions) * mdp.mask
        policy: Floats = odds / odds.sum(axis=1, keepdims=True)
        return policy

    policies = [draw_behavior() for _ in range(versions)]
    usual = float(np.mean([value(policy) for policy in policies]))
    distance = float(np.exp(rng.uniform(*np.log(distances))))
    target = candidate(mdp, np.mean(policies, axis=0), kind, distance, lambda p: value(p) - usual)
    parts = []
    for number, policy in enumerate(policies):
        steps = limit or cut or 1000
        part = mdp.logs(
            policy, episodes=episodes // versions, seed=seed * 7 + number, max_steps=steps
        )
        parts.append(with_column(part, "model_version", [f"v{number}"] * len(part)))
    logs = pa.concat_tables(parts).drop_columns(["action_probabilities", "action_index"])
    state, step = states_in(logs), logs["sequence_number"].to_numpy()
    logs = with_column(logs, "target", mdp.column(target, state))
    if limit:
        logs = with_column(logs, "terminal", logs["terminal"].to_numpy() | (step == limit - 1))
    if end_only:
        won = rng.random(len(logs)) < wins[state, logs["action"].cast(pa.int64()).to_numpy()]
        logs = with_column(logs, "reward", 1.0 * (won & logs["terminal"].to_numpy()))
    if customers:  # each has a generosity of their own that no feature shows, and that averages 0
        customer = rng.integers(customers, size=episodes)[np.cumsum(step == 0) - 1]
        logs = with_column(
            logs, "reward", logs["reward"].to_numpy() + rng.normal(size=customers)[customer]
        )
        logs = with_column(logs, "unit_id", customer.astype(str))
    if hidden:  # the logs cannot tell four states apart, so no model of them is right
        seen = pa.StructArray.from_arrays([state // 4], ["state"])
        logs = with_column(logs, "state_features", seen).drop_columns("next_state_features")
    return Trial(logs, value(target), usual, {"gamma": gamma})


def four_errors_better(seed: int) -> Trial:
    """5,000 episodes of 10 to 20 steps, and a lift of four standard errors of weighted DR.

    The error is that of the estimate with an exact value model, which is the least it can be.
    """
    rng, gamma, episodes = np.random.default_rng([seed, 5]), 0.95, 5000
    limit = int(rng.integers(10, 21))
    mdp = random_mdp(seed, 12, 4, mean_length=1e9)
    mdp = replace(mdp, rewards=mdp.rewards + 1.5 - mdp.rewards.mean())
    behavior = rng.dirichlet(np.full(4, 8.0), 12)
    usual, distance = mdp.value(behavior, gamma, limit), rng.uniform(0.3, 1.3) / np.sqrt(limit)

    def error(policy: Floats) -> float:
        value, variance = np.zeros((2, 12))
        for _ in range(limit):
            onward = mdp.transitions @ value
            later = mdp.transitions @ (value**2 + variance) - onward**2
            variance = (policy**2 / behavior * (mdp.reward_noise**2 + gamma**2 * later)).sum(axis=1)
            value = (policy * (mdp.rewards + gamma * onward)).sum(axis=1)
        return float(np.sqrt((mdp.start @ variance + value.var()) / episodes))

    def surplus(policy: Floats) -> float:
        return mdp.value(policy, gamma, limit) - usual - 4 * error(policy)

    target = candidate(mdp, behavior, "equal", distance, surplus)
    logs = mdp.logs(behavior, episodes=episodes, seed=seed, max_steps=limit)
    logs = with_column(logs, "terminal", logs["sequence_number"].to_numpy() == limit - 1)
    logs = with_column(logs, "target", mdp.column(target, states_in(logs)))
    return Trial(logs, mdp.value(target, gamma, limit), usual, {"gamma": gamma})


def downsampled(seed: int, kind: Kind, **options: Any) -> Trial:
    """Of the episodes whose return is below the median, one in five is kept, with a weight of 5."""
    trial = finite(seed, kind, **options)
    episode = np.cumsum(trial.logs["sequence_number"].to_numpy() == 0) - 1
    returns = np.bincount(episode, trial.logs["reward"].to_numpy())
    weight = np.where(returns <= np.median(returns), 5.0, 1.0)
    kept = np.random.default_rng([seed, 6]).random(len(weight)) < 1 / weight
    logs = with_column(trial.logs, "sample_weight", weight[episode]).filter(kept[episode])
    return replace(trial, logs=logs, settings=trial.settings | {"columns.weight": "sample_weight"})


def rare_clicks(seed: int, kind: Kind) -> Trial:
    """A shop's recommender: 10,000 rows, 34 items, 70 clicks and a skewed behavior policy."""
    rng = np.random.default_rng([seed, 2])
    mdp = random_mdp(seed, 4, 34)
    rates = 0.007 * rng.lognormal(-0.125, 0.5, mdp.rewards.shape)
    mdp = replace(mdp, rewards=rates, endings=np.ones_like(rates))
    behavior = 0.98 * rng.dirichlet(np.full(34, 0.7), 4) + 0.02 / 34
    target = mdp.uniform_policy()
    if seed % 2:
        target = candidate(mdp, behavior, kind, 0.3, lambda p: mdp.value(p - behavior, 0, 1))
    logs = mdp.logs(behavior, episodes=10_000, seed=seed).drop_columns("action_probabilities")
    state, action = states_in(logs), logs["action"].cast(pa.int64()).to_numpy()
    logs = with_column(logs, "reward", 1.0 * (rng.random(len(logs)) < rates[state, action]))
    logs = with_column(logs, "target", mdp.column(target, state))
    return Trial(logs, mdp.value(target, 0), mdp.value(behavior, 0))


def _two_actions(
    names: tuple[str, ...], states: Any, columns: dict[str, Any], logged: Floats, target: Floats
) -> pa.Table:
    """Logs from the second action's probability under the behavior and the target policy."""
    second = np.asarray(columns["action"], dtype=bool)
    episode = np.cumsum(np.asarray(columns["sequence_number"]) == 0)
    chances = np.column_stack([1 - target, target]).ravel()
    return pa.table(
        columns
        | {
            "mdp_id": episode.astype(str),
            "state_features": states,
            "action": np.array(names)[second.astype(int)],
            "action_probability": np.where(second, logged, 1 - logged),
            "possible_actions": [names] * len(second),
            "target": pa.ListArray.from_arrays(2 * np.arange(len(second) + 1), chances),
        }
    )


def _sends(relevance: Any, fatigue: Any, lean: float) -> Any:
    """The chance to send: a coin, leaning toward or away from relevant news for rested users."""
    return 0.5 + lean * (2.0 * (relevance > 0.4 + 0.15 * fatigue) - 1)


def _notify(lean: float, episodes: int, seed: int) -> list[tuple[Any, ...]]:
    environment, rng, rows = notification.Notification(), np.random.default_rng([seed, 3]), []
    environment.reset(seed=seed)
    for _ in range(episodes):
        (seen, _), step, left = environment.reset(), 0, False
        while not left:
            state = {name: np.asarray(value).item() for name, value in seen.items()}
            sent = rng.random() < _sends(state["relevance"], state["fatigue"], lean)
            seen, reward, left, _, _ = environment.step(np.int64(sent))
            rows.append((step, state, sent, reward, left))
            step += 1
    return rows


@cache
def _notification_value(lean: float) -> float:
    if lean == 0:
        return notification.fixed_value(0.5)
    rows = _notify(lean, 60_000, 10**6)
    return sum(0.99**step * reward for step, _, _, reward, _ in rows) / 60_000


def notifications(seed: int, kind: Kind, *, lean: float = 0.1, episodes: int = 2000) -> Trial:
    """The built-in problem under a uniform behavior policy, which is also the `equal` target."""
    lean *= {"better": 1, "equal": 0, "worse": -1}[kind]
    step, states, sent, reward, left = zip(*_notify(0, episodes, seed), strict=True)
    chance = np.array([_sends(state["relevance"], state["fatigue"], lean) for state in states])
    names = {"segment": notification.SEGMENTS, "device": notification.DEVICES}
    logged = [
        {k: names[k][v] if k in names else None if v == MISSING else v for k, v in state.items()}
        for state in states
    ]
    columns = {"sequence_number": step, "action": sent, "reward": reward, "terminal": left}
    logs = _two_actions(notification.ACTIONS, logged, columns, np.full(len(step), 0.5), chance)
    return Trial(logs, _notification_value(lean), _notification_value(0))


def pushes(states: Floats, skill: float, bias: float = 0.0) -> Floats:
    """The chance to push the cart right: a coin, leaning by `skill` toward a good controller."""
    chance: Floats = 0.5 + bias + skill / 2 * np.sign(states @ np.array([0.1, 0.3, 3.0, 1.0]))
    return chance


def balance(
    policy: Callable[[Floats], Floats], episodes: int, seed: int, steps: int
) -> dict[str, Any]:
    """CartPole episodes of at most so many steps, as columns."""
    environments = gymnasium.make_vec("CartPole-v1", episodes, max_episode_steps=steps + 1)
    rng, alive = np.random.default_rng([seed, 4]), np.arange(episodes)
    states, parts = environments.reset(seed=seed)[0], []
    for step in range(steps):
        action = (rng.random(episodes) < policy(states)).astype(np.int64)
        after, _, fell, _, _ = environments.step(action)
        parts.append((alive, np.full(len(alive), step), states[alive], action[alive], fell[alive]))
        states, alive = after, alive[~fell[alive]]
        if len(alive) == 0:
            break
    episode, *columns = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(episode, kind="stable")
    names = ("sequence_number", "states", "action", "terminal")
    return {name: column[order] for name, column in zip(names, columns, strict=True)}


@cache
def _cartpole_value(skill: float, bias: float) -> float:
    episodes, batches = (2000, 150) if skill < 0.3 else (1000, 5)
    policy = partial(pushes, skill=skill, bias=bias)
    steps = (balance(policy, episodes, 10**6 + n, 1000)["sequence_number"] for n in range(batches))
    return float(sum((0.99**step).sum() for step in steps) / episodes / batches)


def _cartpole_policies(kind: Kind, far: bool) -> tuple[tuple[float, float], tuple[float, float]]:
    """The skill and bias of the behavior and the target policy. `equal` is a mirror image."""
    if far:
        return (0.0, 0.0), ({"better": 0.95, "equal": 0.6, "worse": 0.35}[kind], 0.0)
    near = {"better": (0.17, 0.015), "equal": (0.1, -0.015), "worse": (0.0, 0.015)}
    return (0.1, 0.015), near[kind]


def cartpole_logs(
    seed: int, kind: Kind, *, far: bool = False, episodes: int = 1000, cut: int = 200
) -> pa.Table:
    """`far`: a random behavior policy, and targets of three skills that are all far better."""
    return cartpole_under(*_cartpole_policies(kind, far), episodes, seed, cut)


def cartpole_under(
    behavior: tuple[float, float], target: tuple[float, float], episodes: int, seed: int, cut: int
) -> pa.Table:
    """Each policy is a skill and a bias."""
    columns = balance(lambda states: pushes(states, *behavior), episodes, seed, cut)
    states = columns.pop("states").astype(np.float64)
    features = pa.StructArray.from_arrays(list(states.T), ["x", "speed", "angle", "spin"])
    columns["reward"] = np.ones(len(states))
    chances = pushes(states, *behavior), pushes(states, *target)
    return _two_actions(("left", "right"), features, columns, *chances)


def cartpole(seed: int, kind: Kind, *, far: bool = False, cut: int = 200) -> Trial:
    usual, truth = (
        _cartpole_value(skill, abs(bias)) for skill, bias in _cartpole_policies(kind, far)
    )
    return Trial(cartpole_logs(seed, kind, far=far, cut=cut), truth, usual)


FAMILIES: dict[str, Callable[[int, Kind], Trial]] = {
    "dense rewards": finite,
    "end-only rewards": partial(finite, end_only=True, gamma=1.0),
    "negative rewards": partial(finite, shift=-3.0),
    "horizon 1, 25 actions": partial(
        finite, limit=1, actions=25, states=4, episodes=4000, distances=(0.1, 0.9)
    ),
    "rare clicks, 34 actions": rare_clicks,
    "horizon 200, 2 actions": partial(
        finite,
        limit=200,
        mean_length=1e9,
        actions=2,
        gamma=1.0,
        episodes=400,
        distances=(0.03, 0.2),
    ),
    "25 actions": partial(
        finite, actions=25, mean_length=5.0, episodes=3000, distances=(0.05, 0.3)
    ),
    "skewed behavior policy": partial(finite, evenness=0.5, distances=(0.03, 0.3)),
    "truncated episodes": partial(finite, cut=15, mean_length=40.0, gamma=0.9),
    "several episodes a customer": partial(finite, customers=150),
    "mixed behavior policies": partial(finite, versions=2, evenness=20.0, distances=(0.1, 0.5)),
    "hidden state": partial(finite, hidden=True),
    "down-sampled episodes": partial(downsampled, episodes=4000),
    "notification": notifications,
    "CartPole": cartpole,
    "CartPole, truncated": partial(cartpole, cut=35),
    "CartPole, far from the behavior policy": partial(cartpole, far=True),
}
