"""Simulators with a policy learned from their logs, which is far from the behavior policy.

These are the families on which marginalized DR, its check and its thresholds were tuned. A trial
is the test fifth of 100,000 rows. Its policy is greedy, by fitted Q iteration on other logs, and
its truth is by Monte Carlo.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.random import Generator
from scipy.special import expit, softmax

from benchmarks.cpe_problems import Trial
from reagent_lite.arrays import Bools, Floats, Ints

TEST_ROWS = 20_000
_TRAINING_ROWS = 40_000
_TRUTH_EPISODES = 4000
_EPSILON = 0.02  # of the learned policy

Policy = Callable[[Floats], Floats]
"""From states [n, width] to probabilities [n, actions]."""


@dataclass(frozen=True)
class World:
    """A simulator of many episodes at once. A state is a row of numbers."""

    actions: int
    start: Callable[[Generator, int], Floats]
    move: Callable[[Generator, Floats, Ints], tuple[Floats, Floats, Floats]]
    """Gives the next states, the rewards, and the probabilities of termination."""
    visible: int
    """How many of the state's first columns are logged."""
    steps: int
    behavior: Policy
    gamma: float = 0.99
    truncates: bool = False
    """After `steps`, the episode goes on and only its log ends."""
    levels: int | None = None
    """The number of values of the visible state, if it is one integer."""


@dataclass(frozen=True)
class Steps:
    episode: Ints
    step: Ints
    state: Floats
    action: Ints
    propensity: Floats
    reward: Floats
    next_state: Floats
    terminal: Bools


def _draw(rng: Generator, probabilities: Floats) -> Ints:
    below = probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))
    drawn: Ints = below.sum(axis=1)
    return drawn


def _run(world: World, policy: Policy, episodes: int, steps: int, seed: int) -> Iterator[Steps]:
    rng = np.random.default_rng([seed, 6])
    episode, state = np.arange(episodes), world.start(rng, episodes)
    for step in range(steps):
        probabilities = policy(state)
        action = _draw(rng, probabilities)
        propensity = probabilities[np.arange(len(action)), action]
        after, reward, ending = world.move(rng, state, action)
        ends = rng.random(len(action)) < ending
        yield Steps(
            episode, np.full(len(action), step), state, action, propensity, reward, after, ends
        )
        episode, state = episode[~ends], after[~ends]
        if len(episode) == 0:
            break


def true_value(world: World, policy: Policy) -> float:
    steps = round(np.log(2e-3) / np.log(world.gamma)) if world.truncates else world.steps
    episodes = _TRUTH_EPISODES * world.steps // steps
    run = _run(world, policy, episodes, steps, 10**6)
    return float(sum(world.gamma**t * each.reward.sum() for t, each in enumerate(run)) / episodes)


def simulate(world: World, rows: int, seed: int) -> Steps:
    """About so many rows of the behavior policy, episode after episode."""
    pilot = sum(len(each.step) for each in _run(world, world.behavior, 200, world.steps, seed))
    parts = list(_run(world, world.behavior, rows * 200 // pilot, world.steps, seed))
    columns = {name: np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0])}
    order = np.argsort(columns["episode"], kind="stable")
    return Steps(**{name: column[order] for name, column in columns.items()})


def learn(world: World, seed: int) -> Policy:
    """Fitted Q iteration on the visible state: with a table, or else with a quadratic."""
    logs = simulate(world, _TRAINING_ROWS, seed + 10**5)
    mean, spread = logs.state.mean(axis=0), logs.state.std(axis=0) + 1e-9
    first, second = np.triu_indices(world.visible + 1)

    def basis(state: Floats) -> Floats:
        if world.levels:
            return np.eye(world.levels)[state[:, 0].astype(np.int64)]
        scaled = ((state - mean) / spread)[:, : world.visible].clip(-3, 3)
        padded = np.column_stack([np.ones(len(state)), scaled])
        return padded[:, first] * padded[:, second]

    before, after = basis(logs.state), basis(logs.next_state) * ~logs.terminal[:, None]
    taken = [np.flatnonzero(logs.action == action) for action in range(world.actions)]
    ridge = np.eye(before.shape[1])
    solvers = [np.linalg.solve(before[i].T @ before[i] + ridge, before[i].T) for i in taken]
    coefficients = np.zeros((world.actions, before.shape[1]))
    for _ in range(min(world.steps, 15)):
        target = logs.reward + min(world.gamma, 0.95) * (coefficients @ after.T).max(axis=0)
        coefficients = np.array([s @ target[i] for s, i in zip(solvers, taken, strict=True)])

    def policy(state: Floats) -> Floats:
        greedy = np.eye(world.actions)[(basis(state) @ coefficients.T).argmax(axis=1)]
        return (1 - _EPSILON) * greedy + _EPSILON / world.actions

    return policy


def logs_of(world: World, policy: Policy, rows: int, seed: int) -> pa.Table:
    """Logs of the behavior policy, with the probabilities of `policy` in the column `target`."""
    logs = simulate(world, rows, seed)
    names = [str(action) for action in range(world.actions)]
    offsets = world.actions * np.arange(len(logs.step) + 1)
    features = [f"x{column}" for column in range(world.visible)]
    at_limit = (logs.step == world.steps - 1) & (not world.truncates)
    return pa.table(
        {
            "mdp_id": logs.episode.astype(str),
            "sequence_number": logs.step,
            "state_features": pa.StructArray.from_arrays(logs.state.T[: world.visible], features),
            "action": logs.action.astype(str),
            "action_probability": logs.propensity,
            "possible_actions": pa.ListArray.from_arrays(offsets, np.tile(names, len(logs.step))),
            "reward": logs.reward,
            "terminal": logs.terminal | at_limit,
            "truncated": (logs.step == world.steps - 1) & world.truncates & ~logs.terminal,
            "target": pa.ListArray.from_arrays(offsets, policy(logs.state).ravel()),
        }
    )


def learned(make: Callable[[Generator], World], seed: int, rows: int = TEST_ROWS) -> Trial:
    world = make(np.random.default_rng([seed, 7]))
    policy = learn(world, seed)
    truth, usual = true_value(world, policy), true_value(world, world.behavior)
    return Trial(logs_of(world, policy, rows, seed), truth, usual, {"gamma": world.gamma})


def skewed(rng: Generator, actions: int, floor: float) -> Policy:
    """A behavior policy that depends on the first feature, and gives every action the `floor`."""
    bias, slope = rng.normal(size=(2, actions)) * (0.7 if floor >= 0.1 else 3.0)

    def policy(state: Floats) -> Floats:
        preferences = softmax(bias + slope * np.sin(state[:, :1]), axis=1)
        return np.asarray(floor + (1 - actions * floor) * preferences)

    return policy


def draw_steps(rng: Generator) -> int:
    return int(rng.choice([10, 20, 30, 50]))


# Worlds whose features are a Markov state.


def table(
    rng: Generator,
    *,
    shift: float = 1.5,
    clicks: bool = False,
    ending: float = 0.0,
    truncates: bool = False,
    floor: float = 0.1,
) -> World:
    """A random MDP of 6 to 20 states and 2 to 5 actions."""
    states, actions = int(rng.integers(6, 21)), int(rng.integers(2, 6))
    moves = rng.dirichlet(np.full(states, 0.3), (states, actions))
    means = rng.normal(size=(states, actions)) * rng.uniform(0.3, 0.8)
    endings = rng.uniform(0, 2 * ending, (states, actions))
    noise = rng.uniform(0.5, 1.5)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        pair = state[:, 0].astype(np.int64), action
        if clicks:
            reward = 1.0 * (rng.random(len(action)) < expit(1.5 * means[pair] - 1.5))
        else:
            reward = shift + means[pair] + noise * rng.standard_normal(len(action))
        return 1.0 * _draw(rng, moves[pair])[:, None], reward, endings[pair]

    return World(
        actions,
        lambda rng, n: 1.0 * rng.integers(states, size=(n, 1)),
        move,
        visible=1,
        steps=draw_steps(rng),
        behavior=skewed(rng, actions, floor),
        gamma=float(rng.choice([0.9, 0.95, 0.99])) if truncates else 0.99,
        truncates=truncates,
        levels=states,
    )


def regulator(rng: Generator, *, truncates: bool = False, floor: float = 0.1) -> World:
    """Pushes keep two continuous features near 0, at a quadratic cost. Two more are noise."""
    actions = int(rng.integers(3, 6))
    pushes = 0.4 * rng.normal(size=(actions, 4)) * [1, 1, 0, 0]
    pushes -= pushes.mean(axis=0)
    persistence = rng.uniform(0.7, 0.95)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        after = persistence * state + pushes[action] + 0.3 * rng.standard_normal(state.shape)
        cost = (after[:, :2] ** 2).sum(axis=1) + 0.5 + 0.5 * rng.standard_normal(len(state))
        return after, -cost, np.zeros(len(state))

    return World(
        actions,
        lambda rng, n: rng.standard_normal((n, 4)),
        move,
        visible=4,
        steps=draw_steps(rng),
        behavior=skewed(rng, actions, floor),
        gamma=0.95 if truncates else 0.99,
        truncates=truncates,
    )


def recommender(rng: Generator, *, floor: float = 0.1) -> World:
    """Clicks follow two drifting tastes and an engagement, which clicks raise. The bored leave."""
    actions = int(rng.integers(2, 6))
    items = rng.normal(size=(actions, 2)) * rng.uniform(0.5, 1.0)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        taste, engagement = state[:, :2], state[:, 2]
        appeal = (taste * items[action]).sum(axis=1) + 0.5 * engagement - 1
        click = 1.0 * (rng.random(len(state)) < expit(appeal))
        taste = 0.9 * taste + 0.44 * rng.standard_normal(taste.shape)
        engagement = 0.8 * engagement + 0.6 * (click - 0.3) + 0.2 * rng.standard_normal(len(state))
        return np.column_stack([taste, engagement]), click, expit(-3.2 - engagement)

    def start(rng: Generator, n: int) -> Floats:
        return rng.standard_normal((n, 3)) * np.array([1, 1, 0.5])

    return World(actions, start, move, 3, draw_steps(rng), skewed(rng, actions, floor))


def inventory(rng: Generator) -> World:
    """Order 0, 2, 4 or 6 units against a demand whose forecast is a continuous feature."""
    holding = rng.uniform(0.1, 0.3)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        forecast, stock = state[:, 0], np.minimum(state[:, 1] + 2 * action, 20)
        sold = np.minimum(rng.poisson(2.5 * np.exp(0.4 * forecast)), stock)
        profit = 2.0 * sold - 2.0 * action - holding * (stock - sold)
        forecast = 0.8 * forecast + 0.6 * rng.standard_normal(len(state))
        return np.column_stack([forecast, stock - sold]), profit, np.zeros(len(state))

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([rng.standard_normal(n), rng.integers(8, size=n)])

    return World(4, start, move, 2, draw_steps(rng), skewed(rng, 4, 0.1))


MARKOV: dict[str, Callable[..., Trial]] = {
    "table, dense rewards": partial(learned, table),
    "table, negative rewards": partial(learned, partial(table, shift=-2.0)),
    "table, clicks and endings": partial(learned, partial(table, clicks=True, ending=0.04)),
    "table, truncated": partial(learned, partial(table, truncates=True)),
    "regulator": partial(learned, regulator),
    "regulator, truncated": partial(learned, partial(regulator, truncates=True)),
    "recommender": partial(learned, recommender),
    "inventory": partial(learned, inventory),
}
NARROW: dict[str, Callable[..., Trial]] = {
    "table, actions from 2%": partial(learned, partial(table, floor=0.02)),
    "recommender, actions from 2%": partial(learned, partial(recommender, floor=0.02)),
}


# Worlds with hidden state.

Cost = tuple[int, Callable[[Generator, Floats, Floats], tuple[Floats, Floats]]]
"""The width of a hidden state, and from it and this step's load to the next one and the cost."""


def stock(rng: Generator, *, power: float = 1.0) -> Cost:
    """Loads build a stock that decays, such as fatigue. The cost is a power of it."""
    decay = rng.choice([0.5, 0.7, 0.8, 0.9, 0.95])

    def advance(_: Generator, held: Floats, load: Floats) -> tuple[Floats, Floats]:
        return decay * held + (1 - decay) * load[:, None], held[:, 0] ** power

    return 1, advance


def delay(rng: Generator) -> Cost:
    """Each load is paid for 2 to 12 steps later."""
    lag = int(rng.choice([2, 3, 5, 8, 12]))
    return lag, lambda _, due, load: (np.column_stack([due[:, 1:], load]), due[:, 0])


def streak(rng: Generator) -> Cost:
    """Loads cost nothing, unless 3 to 5 come in a row."""
    length = int(rng.integers(3, 6))
    return 1, lambda _, run, load: ((run + 1) * load[:, None], 1.0 * (run[:, 0] >= length))


def _charged(world: World, cost: Cost, loads: Floats, strength: float) -> World:
    width, advance = cost

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([world.start(rng, n), np.zeros((n, width))])

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        after, reward, ending = world.move(rng, state[:, :-width], action)
        load = loads[state[:, 0].astype(np.int64), action]
        hidden, charge = advance(rng, state[:, -width:], load)
        return np.column_stack([after, hidden]), reward - strength * charge, ending

    return replace(world, start=start, move=move)


def hidden_cost(make: Callable[[Generator], Cost], seed: int, rows: int = TEST_ROWS) -> Trial:
    """A table whose best actions have a hidden cost, which eats 0.3 to 3 times their visible lift.

    In every other trial one action bears the cost. In the rest it is another one in each state.
    """
    rng = np.random.default_rng([seed, 8])
    world = table(rng, ending=float(rng.choice([0, 0.02])))
    world = replace(world, steps=max(world.steps, 20))
    if seed % 2:
        world = _tempting(world, rng.uniform(0.5, 1.5))
    policy = learn(world, seed)
    states = np.arange(world.levels or 0, dtype=np.float64)[:, None]
    loads = np.eye(world.actions)[policy(states).argmax(axis=1) * (1 - seed % 2)]
    cost = make(rng)
    free, charged = (
        np.array([true_value(each, policy), true_value(each, world.behavior)])
        for each in (_charged(world, cost, loads, strength) for strength in (0.0, 1.0))
    )
    unit_cost, eaten = free - charged, rng.choice([0.3, 0.6, 1.1, 1.25, 1.5, 2.0, 3.0])
    strength = eaten * (free[0] - free[1]) / max(unit_cost[0] - unit_cost[1], 0.05 * unit_cost[1])
    truth, usual = map(float, free - strength * unit_cost)
    logs = logs_of(_charged(world, cost, loads, strength), policy, rows, seed)
    return Trial(logs, truth, usual, {"gamma": world.gamma})


def _tempting(world: World, bonus: float) -> World:
    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        after, reward, ending = world.move(rng, state, action)
        return after, reward + bonus * (action == 0), ending

    return replace(world, move=move)


def lasting_type(rng: Generator, *, seen_by_behavior: bool = False) -> World:
    """Hidden big spenders drift into a visible tier. Paying to promote others only looks good."""
    strength, stays, price = rng.uniform(1, 4), rng.uniform(0.5, 0.9), rng.uniform(0.02, 0.2)

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([np.zeros(n), rng.random(n) < 0.4])

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        (tier, spender), count = state.T, len(state)
        tier = np.where(rng.random(count) < stays, tier, spender)
        tier = np.maximum(tier, action * (rng.random(count) < 0.4))
        reward = 1 + strength * spender - price * action + rng.standard_normal(count)
        return np.column_stack([tier, spender]), reward, np.zeros(count)

    def behavior(state: Floats) -> Floats:
        promotes = 0.25 + 0.3 * seen_by_behavior * state[:, 1]
        return np.column_stack([1 - promotes, promotes])

    return World(2, start, move, 1, draw_steps(rng), behavior, levels=2)


def patience(rng: Generator) -> World:
    """Ads earn now, and wear down a hidden patience, which decides when the user leaves."""
    decay, strength = rng.choice([0.6, 0.8, 0.9]), rng.uniform(0.1, 0.5)

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([rng.integers(4, size=n), np.zeros(n)])

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        (context, annoyance), count = state.T, len(state)
        reward = 1 + action * (0.2 + 0.3 * context) + 0.5 * rng.standard_normal(count)
        after = [rng.integers(4, size=count), decay * annoyance + (1 - decay) * action]
        return np.column_stack(after), reward, 0.02 + strength * annoyance**2

    return World(2, start, move, 1, 40, skewed(rng, 2, 0.3), levels=4)


def cliff(rng: Generator) -> World:
    """An action earns more, and raises a visible load. Beyond the logged loads all is lost."""
    decay, edge = rng.uniform(0.8, 0.92), rng.uniform(0.7, 0.85)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        load, noise = state[:, 0], rng.standard_normal((2, len(state)))
        reward = 1 + 0.5 * action - 4 * (load > edge) + 0.5 * noise[0]
        after = decay * load + (1 - decay) * action + 0.01 * noise[1]
        return after[:, None], reward, np.zeros(len(state))

    def start(rng: Generator, n: int) -> Floats:
        return rng.uniform(0, 0.4, (n, 1))

    return World(2, start, move, 1, 40, lambda state: np.tile([0.75, 0.25], (len(state), 1)))


HIDDEN: dict[str, Callable[..., Trial]] = {
    "stock": partial(hidden_cost, stock),
    "stock, convex cost": partial(hidden_cost, partial(stock, power=2.0)),
    "stock that ends episodes": partial(learned, patience),
    "delayed cost": partial(hidden_cost, delay),
    "cost of a streak": partial(hidden_cost, streak),
    "lasting type": partial(learned, lasting_type),
    "lasting type, seen by the behavior policy": partial(
        learned, partial(lasting_type, seen_by_behavior=True)
    ),
    "states that the logs never reach": partial(learned, cliff),
}
