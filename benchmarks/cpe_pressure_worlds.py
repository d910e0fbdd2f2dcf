"""More problems that the evaluation was tuned on, with and without hidden state.

Three actions press a customer not at all, a little or hard. Pressing pays at once. Where there is
hidden state, it also does harm that the features do not show. The target policy is greedy on a
Markov model of the features, fitted on other episodes, so it cannot see that harm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.cpe_problems import Trial
from reagent_lite.arrays import Bools, Floats, Ints

GAMMA = 0.99
PRESSURE = np.array([0.0, 0.5, 1.0])
ACTIONS = len(PRESSURE)
TRUTH_EPISODES = 10_000


def draw(probabilities: Floats, rng: np.random.Generator) -> Ints:
    chance, total = rng.random(len(probabilities)), np.zeros(len(probabilities))
    drawn = np.zeros(len(probabilities), dtype=np.int64)
    for column in probabilities.T[:-1]:
        total += column
        drawn += total <= chance
    return drawn


class World:
    """Six visible states and no hidden one. A subclass adds to that.

    `strength` is roughly the hidden harm of pressing over its visible gain, so that the target
    policy becomes worse than the behavior policy somewhere above 1.
    """

    cells = 6
    hazard = 0.0
    """The chance of ending after each step."""

    def __init__(self, rng: np.random.Generator, strength: float) -> None:
        self.steps = int(rng.integers(10, 51))
        self.noise = rng.uniform(0.5, 2.0)
        self.gain = rng.uniform(0.4, 1.0)
        self.harm = strength * self.gain
        self.rewards = rng.normal(0.6, 0.3, (self.cells, 1)) + self.gain * PRESSURE
        self.rewards += rng.normal(0, 0.12, (self.cells, ACTIONS))
        self.moves = rng.dirichlet(np.ones(self.cells), (self.cells, ACTIONS))
        self.usual = 0.1 + 0.7 * rng.dirichlet(np.full(ACTIONS, 2.0), self.cells)

    def reset(self, episodes: int, rng: np.random.Generator) -> None:
        self.cell = rng.integers(self.cells, size=episodes)
        self.hidden = np.zeros(episodes)
        self.pressed: list[Floats] = []

    def features(self) -> Floats:
        return self.cell[:, None].astype(float)

    def behavior(self) -> Floats:
        return self.usual[self.cell]

    def step(self, action: Ints, rng: np.random.Generator) -> Floats:
        """Move on, and return the expected rewards."""
        self.pressed.append(PRESSURE[action])
        reward = self.rewards[self.cell, action] - self.hidden_cost(rng)
        self.cell = draw(self.moves[self.cell, action], rng)
        return reward

    def hidden_cost(self, rng: np.random.Generator) -> Floats | float:
        return 0.0

    def ends(self, rng: np.random.Generator) -> Bools:
        return rng.random(len(self.cell)) < self.hazard

    def observed(self, reward: Floats, rng: np.random.Generator) -> Floats:
        return reward + self.noise * rng.standard_normal(len(reward))


class Stock(World):
    """Pressure builds up and fades, and costs in proportion."""

    def __init__(self, rng: np.random.Generator, strength: float, kept: tuple[float, float]):
        super().__init__(rng, strength)
        self.kept = rng.uniform(*kept)
        self.harm /= np.mean(1 - self.kept ** np.arange(self.steps))  # the stock starts empty

    def hidden_cost(self, rng):
        cost = self.harm * self.hidden
        self.hidden = self.kept * self.hidden + (1 - self.kept) * self.pressed[-1]
        return cost


class Burnout(World):
    """Pressure is harmless until it has been hard for three to five steps in a row."""

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.patience = int(rng.integers(3, 6))

    def hidden_cost(self, rng):
        cost = self.harm * (self.hidden >= self.patience)
        self.hidden = np.where(self.pressed[-1] == 1, self.hidden + 1, 0)
        return cost


class Overflow(World):
    """A stock that is harmless up to a level, and costs in proportion above it."""

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.kept, self.level = rng.uniform(0.5, 0.85), rng.uniform(0.55, 0.8)

    def hidden_cost(self, rng):
        cost = self.harm * (self.hidden - self.level).clip(0) / (1 - self.level)
        self.hidden = self.kept * self.hidden + (1 - self.kept) * self.pressed[-1]
        return cost


class Complaint(World):
    """A customer who is pressed hard on four of any five steps earns less from then on."""

    def hidden_cost(self, rng):
        cost = self.harm * self.hidden
        self.hidden = np.maximum(self.hidden, sum(each == 1 for each in self.pressed[-5:]) >= 4)
        return cost


class Churn(World):
    """The stock costs nothing, but makes customers leave."""

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.steps = int(rng.integers(25, 51))

    def hidden_cost(self, rng):
        self.earlier = self.hidden
        self.hidden = 0.7 * self.hidden + 0.3 * self.pressed[-1]
        return 0.0

    def ends(self, rng):
        return rng.random(len(self.cell)) < 0.01 + 0.08 * self.harm * self.earlier**2


class Muting(World):
    """Pressure may turn a customer for good into one who earns less."""

    def hidden_cost(self, rng):
        cost = 3 * self.harm * self.hidden
        muted = rng.random(len(self.cell)) < self.pressed[-1] / self.steps
        self.hidden = np.maximum(self.hidden, muted)
        return cost


class Delay(World):
    """The bill for pressure comes a fixed number of steps later."""

    def __init__(self, rng, strength, delays: tuple[int, int]):
        super().__init__(rng, strength)
        self.delay = int(rng.integers(delays[0], delays[1] + 1))
        self.steps = max(self.steps, 2 * self.delay)
        self.harm *= self.steps / (self.steps - self.delay)  # the last bills never come

    def hidden_cost(self, rng):
        if len(self.pressed) <= self.delay:
            return 0.0
        return self.harm * self.pressed[-1 - self.delay]


class FinalBill(World):
    """The bill for all pressure comes on the episode's last step."""

    def hidden_cost(self, rng):
        return self.harm * sum(self.pressed) if len(self.pressed) == self.steps else 0.0


class LastingType(World):
    """Keen customers spend more and drift to the upper states, where pressure also puts anyone.

    So the upper states look valuable, though being there changes nothing. Pressure costs a fee,
    and pays only through those states. If `informed`, the behavior policy knows who is keen.
    """

    def __init__(self, rng, strength, informed: bool = False):
        super().__init__(rng, strength)
        self.informed = informed
        upper = np.arange(self.cells) >= self.cells // 2
        self.rewards = 0.6 + 0.3 * upper[:, None] - 0.2 * strength * PRESSURE
        self.keenness = rng.uniform(1.5, 3.0)

    def reset(self, episodes, rng):
        super().reset(episodes, rng)
        self.hidden = 1.0 * (rng.random(episodes) < 0.5)

    def behavior(self):
        usual = super().behavior()
        if self.informed:
            return np.where(self.hidden[:, None] == 1, usual, usual[:, ::-1])
        return usual

    def step(self, action, rng):
        reward = self.rewards[self.cell, action] + self.keenness * self.hidden
        rises = rng.random(len(action)) < 0.05 + 0.55 * self.hidden + 0.35 * PRESSURE[action]
        half = self.cells // 2
        self.cell = half * rises + rng.integers(half, size=len(action))
        return reward


class Continuous(World):
    """Four drifting features, two of which matter. The target policy sees a grid of those two."""

    cells = 16

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.slopes = rng.normal(0, 0.25, (2, ACTIONS))
        self.pushes = rng.normal(0, 0.25, (ACTIONS, 4))
        self.tastes = rng.normal(0, 0.7, (4, ACTIONS))

    def reset(self, episodes, rng):
        super().reset(episodes, rng)
        self._move_to(rng.standard_normal((episodes, 4)))

    def _move_to(self, position: Floats) -> None:
        self.position = position
        self.cell = np.digitize(position[:, :2], [-0.7, 0.0, 0.7]) @ np.array([4, 1])

    def features(self):
        return self.position

    def behavior(self):
        odds = np.exp(self.position @ self.tastes)
        return 0.1 + 0.7 * odds / odds.sum(axis=1, keepdims=True)

    def step(self, action, rng):
        self.pressed.append(PRESSURE[action])
        fit = (np.tanh(self.position[:, :2]) * self.slopes.T[action]).sum(axis=1)
        reward = 0.6 + self.gain * PRESSURE[action] + fit + 0.3 * np.sin(self.position[:, 0])
        drift = 0.6 * rng.standard_normal(self.position.shape)
        self._move_to(0.7 * self.position + self.pushes[action] + drift)
        return reward - self.hidden_cost(rng)


class ContinuousStock(Stock, Continuous):
    """A stock behind continuous features."""


class Costs(World):
    """Rewards are negative on average."""

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.rewards -= 2.2


class Clicks(World):
    """A reward is 1 about a tenth of the time, and otherwise 0."""

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.rewards = np.clip(self.rewards / 10, 0.005, 1)

    def observed(self, reward, rng):
        return 1.0 * (rng.random(len(reward)) < reward)


class CutOff(World):
    """Episodes end by chance alone, and the logs cut them off after 10 to 50 steps."""

    hazard = 0.06

    def __init__(self, rng, strength):
        super().__init__(rng, strength)
        self.steps = 130  # what would follow is under 0.01% of the value


class Narrow(World):
    """The behavior policy follows a rule, and gives each other action only `floor`."""

    def __init__(self, rng, strength, floor: float):
        super().__init__(rng, strength)
        rule = np.eye(ACTIONS)[self.usual.argmax(axis=1)]
        self.usual = floor + (1 - ACTIONS * floor) * rule


Family = Callable[[np.random.Generator, float], World]

HIDDEN: dict[str, Family] = {
    "stock, fades fast": partial(Stock, kept=(0.4, 0.8)),
    "stock, fades slowly": partial(Stock, kept=(0.9, 0.98)),
    "stock, harms after a streak": Burnout,
    "stock, drives churn": Churn,
    "stock, continuous features": partial(ContinuousStock, kept=(0.6, 0.95)),
    "lasting type": LastingType,
    "lasting type, known to the behavior policy": partial(LastingType, informed=True),
    "lasting type, changed by actions": Muting,
    "cost after 1 to 4 steps": partial(Delay, delays=(1, 4)),
    "cost after 7 to 20 steps": partial(Delay, delays=(7, 20)),
    "cost on the last step": FinalBill,
    "stock, harms above a level": Overflow,
    "lasting type, changed by a burst": Complaint,
}
CLEAN: dict[str, Family] = {
    "six states": World,
    "continuous features": Continuous,
    "negative rewards": Costs,
    "rewards of 0 or 1": Clicks,
    "cut-off episodes": CutOff,
}
NARROW: dict[str, Family] = {
    "other actions 3%": partial(Narrow, floor=0.03),
    "other actions 1%": partial(Narrow, floor=0.01),
}


@dataclass(frozen=True)
class Rows:
    """Logged steps, episode by episode."""

    episode: Ints
    step: Ints
    cell: Ints
    features: Floats
    action: Ints
    propensity: Floats
    reward: Floats
    next_cell: Ints
    terminal: Bools


def log(world: World, rows: int, rng: np.random.Generator) -> Rows:
    """Whole episodes of the behavior policy, with about this many rows in all."""
    episodes = rows // 8 if isinstance(world, Churn | CutOff) else rows // world.steps
    world.reset(episodes, rng)
    everyone, running = np.arange(episodes), np.ones(episodes, dtype=bool)
    cut = rng.integers(10, 51, episodes) if isinstance(world, CutOff) else world.steps
    steps = []
    for step in range(np.max(cut)):
        cell, features, behavior = world.cell, world.features(), world.behavior()
        action = draw(behavior, rng)
        reward = world.observed(world.step(action, rng), rng)
        terminal = world.ends(rng) | (step == world.steps - 1)
        columns = [everyone, np.full(episodes, step), cell, features, action]
        columns += [behavior[everyone, action], reward, world.cell, terminal]
        steps.append([column[running] for column in columns])
        running &= ~terminal & (step + 1 < cut)
    columns = [np.concatenate(parts) for parts in zip(*steps, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    episode = columns[0][order]
    order = order[episode <= episode[:rows][-1]]
    return Rows(*(column[order] for column in columns))


def greedy_policy(rows: Rows, cells: int, epsilon: float) -> Floats:
    """[cells, actions]: the best policy of the Markov model that these rows give."""
    pair, pairs = rows.cell * ACTIONS + rows.action, cells * ACTIONS
    visits = np.maximum(np.bincount(pair, minlength=pairs), 1)
    rewards = np.bincount(pair, rows.reward, pairs) / visits
    moves = np.bincount(pair * cells + rows.next_cell, ~rows.terminal, pairs * cells)
    moves = moves.reshape(pairs, cells) / visits[:, None]
    q = np.zeros((cells, ACTIONS))
    for _ in range(200):
        q = (rewards + GAMMA * moves @ q.max(axis=1)).reshape(cells, ACTIONS)
    return epsilon / ACTIONS + (1 - epsilon) * np.eye(ACTIONS)[q.argmax(axis=1)]


def true_value(world: World, policy: Floats | None, seed: list[int]) -> float:
    """By Monte Carlo on expected rewards. None stands for the behavior policy."""
    rng = np.random.default_rng(seed)
    world.reset(TRUTH_EPISODES, rng)
    running, value = np.ones(TRUTH_EPISODES, dtype=bool), 0.0
    for step in range(world.steps):
        action = draw(world.behavior() if policy is None else policy[world.cell], rng)
        value += GAMMA**step * np.mean(running * world.step(action, rng))
        running &= ~world.ends(rng)
    return float(value)


def trial(name: str, seed: int, rows: int) -> Trial:
    families = HIDDEN | CLEAN | NARROW
    entropy = [seed, list(families).index(name)]
    rng = np.random.default_rng(entropy)
    strength = rng.uniform(0.2, 1.0) if seed % 5 == 0 else rng.uniform(1.0, 2.5)
    world = families[name](rng, strength)
    target = greedy_policy(log(world, 50_000, rng), world.cells, epsilon=0.05 * (seed % 2))
    logged = log(world, rows, rng)
    offsets = np.arange(len(logged.step) + 1) * ACTIONS
    names = pa.array(["none", "soft", "hard"])
    features = {f"x{number}": values for number, values in enumerate(logged.features.T)}
    logs = pa.table(
        {
            "mdp_id": pa.array(logged.episode).cast(pa.string()),
            "sequence_number": logged.step,
            "state_features": pa.table(features).to_struct_array(),
            "action": names.take(logged.action),
            "action_probability": logged.propensity,
            "possible_actions": pa.ListArray.from_arrays(
                offsets, names.take(np.arange(offsets[-1]) % ACTIONS)
            ),
            "reward": logged.reward,
            "terminal": logged.terminal,
            "target": pa.ListArray.from_arrays(offsets, target[logged.cell].ravel()),
        }
    )
    # The same random numbers for both policies make the true lift more exact than either value.
    truth, usual = (true_value(world, policy, [*entropy, 1]) for policy in (target, None))
    return Trial(logs, truth, usual, {"gamma": GAMMA})
