"""Simulators that were first run after the evaluation's rules and thresholds were fixed.

A family stops being held out once its results shape a change. Then move it to `cpe_worlds`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.cpe_problems import Trial
from benchmarks.cpe_worlds import Cost, World, draw_steps, hidden_cost, learned, skewed
from reagent_lite.arrays import Floats, Ints

# Worlds whose features are a Markov state.


def servers(rng: Generator, *, truncates: bool = False, floor: float = 0.1) -> World:
    """Rent 0 to 3 servers against a drifting load. Servers and the backlog both cost."""
    rent, waiting = rng.uniform(0.3, 0.7), rng.uniform(0.2, 0.5)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        load, backlog = state.T
        arrivals = rng.gamma(3.0, 0.4 * np.exp(0.4 * load))
        backlog = (0.9 * backlog + arrivals - action).clip(0)
        load = 0.85 * load + 0.5 * rng.standard_normal(len(state))
        cost = rent * action + waiting * backlog
        return np.column_stack([load, backlog]), -cost, np.zeros(len(state))

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([rng.standard_normal(n), rng.exponential(1.5, n)])

    gamma = 0.95 if truncates else 0.99
    return World(4, start, move, 2, draw_steps(rng), skewed(rng, 4, floor), gamma, truncates)


def pricing(rng: Generator, *, floor: float = 0.1) -> World:
    """Offer one of three prices. Low ones sell, and lower the price that the customer expects."""
    prices, anchoring = np.array([1.0, 2.0, 3.5]), rng.uniform(0.3, 0.8)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        need, budget, expected = state.T
        price = prices[action]
        appeal = 2 + need + 1.2 * budget - 1.3 * price + anchoring * (expected - 2)
        bought = rng.random(len(state)) < expit(appeal)
        need = 0.7 * need + 0.7 * rng.standard_normal(len(state)) - 0.2 * bought
        after = np.column_stack([need, budget, 0.7 * expected + 0.3 * price])
        return after, price * bought, np.full(len(state), 0.02)

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([rng.standard_normal((n, 2)), rng.uniform(1.5, 2.5, n)])

    return World(3, start, move, 3, draw_steps(rng), skewed(rng, 3, floor))


def maintenance(rng: Generator, *, floor: float = 0.1) -> World:
    """Run a machine hard or gently, or service it. Wear lowers its output, and may destroy it."""
    speed, service = np.array([1.0, 0.6, 0.0]), rng.uniform(0.3, 1.0)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        demand, wear = state.T
        output = speed[action] * (1.5 + 0.7 * demand) * np.exp(-0.5 * wear)
        profit = output - service * (action == 2) + 0.5 * rng.standard_normal(len(state))
        added = speed[action] ** 2 * rng.exponential(0.25, len(state))
        wear = np.where(action == 2, 0.3 * wear, wear + added)
        demand = 0.6 * demand + 0.8 * rng.standard_normal(len(state))
        return np.column_stack([demand, wear]), profit, expit(1.5 * wear - 5)

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([rng.standard_normal(n), rng.uniform(0, 1, n)])

    return World(3, start, move, 2, draw_steps(rng), skewed(rng, 3, floor))


def tutor(rng: Generator, *, floor: float = 0.1) -> World:
    """Practice one of three fading skills. A reward of 1 is a passed quiz, which needs them all."""
    learning = rng.uniform(0.3, 0.6)

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        noise = 0.15 * rng.standard_normal(state.shape)
        skills = 0.85 * state + learning * (3 * np.eye(3)[action] - 1) / 2 + noise
        passed = rng.random(len(state)) < expit(3 * skills.min(axis=1))
        return skills, 1.0 * passed, np.zeros(len(state))

    def start(rng: Generator, n: int) -> Floats:
        return 0.6 * rng.standard_normal((n, 3))

    return World(3, start, move, 3, draw_steps(rng), skewed(rng, 3, floor), 0.93, truncates=True)


MARKOV: dict[str, Callable[..., World]] = {
    "pricing": pricing,
    "servers": servers,
    "maintenance": maintenance,
    "tutor, truncated": tutor,
    "servers, truncated": partial(servers, truncates=True),
}


# Worlds with hidden state.


def _stock(rng: Generator, charge: Callable[[Floats, Floats], Floats]) -> Cost:
    decay = rng.uniform(0.5, 0.95)

    def advance(_: Generator, held: Floats, load: Floats) -> tuple[Floats, Floats]:
        return decay * held + (1 - decay) * load[:, None], charge(held[:, 0], load)

    return 1, advance


def habituation(rng: Generator) -> Cost:
    """An action earns less the more it was taken lately. The other actions are unaffected."""
    return _stock(rng, lambda held, load: held * load)


def saturation(rng: Generator) -> Cost:
    """The first loads cost the most."""
    return _stock(rng, lambda held, _: 1 - np.exp(-3 * held))


def tipping_point(rng: Generator) -> Cost:
    """The cost rises steeply around some level of a stock."""
    level = rng.uniform(0.4, 0.7)
    return _stock(rng, lambda held, _: expit(10 * (held - level)))


def chargebacks(rng: Generator) -> Cost:
    """Each load is paid for after a random delay, of 2 to 10 steps on average."""
    chance = 1 / rng.uniform(2, 10)

    def advance(rng: Generator, owed: Floats, load: Floats) -> tuple[Floats, Floats]:
        paid = 1.0 * rng.binomial(owed[:, 0].astype(np.int64), chance)
        return owed + (load - paid)[:, None], paid

    return 1, advance


def installments(rng: Generator) -> Cost:
    """Each load is paid for in four equal parts, which begin 2 to 8 steps later."""
    wait = int(rng.integers(2, 9))

    def advance(_: Generator, due: Floats, load: Floats) -> tuple[Floats, Floats]:
        return np.column_stack([due[:, 1:], load]), due[:, :4].mean(axis=1)

    return wait + 3, advance


def grudge(rng: Generator) -> Cost:
    """A load may turn the user into a type that earns less, and that seldom turns back."""
    chance = rng.uniform(0.03, 0.2)

    def advance(rng: Generator, upset: Floats, load: Floats) -> tuple[Floats, Floats]:
        draw = rng.random(len(load))
        after = np.where(upset[:, 0] == 1, draw > 0.03, draw < chance * load)
        return 1.0 * after[:, None], upset[:, 0]

    return 1, advance


def sensitive_type(rng: Generator) -> Cost:
    """Only some users, of a type that is drawn on the first step, mind the stock."""
    decay, share = rng.uniform(0.5, 0.9), rng.uniform(0.2, 0.5)

    def advance(rng: Generator, hidden: Floats, load: Floats) -> tuple[Floats, Floats]:
        kind, held = hidden.T
        kind = np.where(kind == 0, np.where(rng.random(len(load)) < share, 1, -1), kind)
        return np.column_stack([kind, decay * held + (1 - decay) * load]), held * (kind == 1)

    return 2, advance


def loyalty(rng: Generator) -> World:
    """Loyal users stay longer and are more active. A paid nudge raises activity, not loyalty."""
    price, churn = rng.uniform(0.03, 0.15), rng.uniform(0.06, 0.15)

    def start(rng: Generator, n: int) -> Floats:
        return np.column_stack([np.ones(n), rng.random(n) < 0.5])

    def move(rng: Generator, state: Floats, action: Ints) -> tuple[Floats, Floats, Floats]:
        (activity, loyal), count = state.T, len(state)
        rises = rng.random(count) < 0.2 + 0.4 * loyal + 0.35 * action
        after = np.column_stack([(activity + 2 * rises - 1).clip(0, 3), loyal])
        reward = 1 + loyal - price * action + 0.5 * rng.standard_normal(count)
        return after, reward, np.where(loyal == 1, 0.01, churn)

    return World(2, start, move, 1, max(draw_steps(rng), 20), skewed(rng, 2, 0.2), levels=4)


HIDDEN: dict[str, Callable[..., Trial]] = {
    "stock, habituation": partial(hidden_cost, habituation),
    "stock, saturating cost": partial(hidden_cost, saturation),
    "stock, tipping point": partial(hidden_cost, tipping_point),
    "cost after a random delay": partial(hidden_cost, chargebacks),
    "cost in installments": partial(hidden_cost, installments),
    "type, changed by a grudge": partial(hidden_cost, grudge),
    "type that minds a stock": partial(hidden_cost, sensitive_type),
    "type that decides churn": partial(learned, loyalty),
}
