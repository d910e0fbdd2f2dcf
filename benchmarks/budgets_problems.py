"""Problems whose actions cost something, with the truth of a policy and of the best multiplier."""

import numpy as np
import pyarrow as pa
from scipy.optimize import linprog, minimize
from scipy.special import expit

from reagent_lite.envs import subscription
from reagent_lite.envs.finite import random_mdp

GAMMA, EPSILON = 0.99, 0.02


class Problem:
    """Units that are simulated side by side. `step` gives the mean of everything that is logged."""

    horizon = 1
    """The steps over which a policy is measured."""
    reward_noise = 1.0

    def behavior(self, features):
        """The logged policy's probabilities, [units, actions]."""
        count = len(self.actions)
        return self.epsilon / count + (1 - self.epsilon) * np.eye(count)[self.rule(features)]

    def observe(self, state):
        return dict(state)

    def logged_metrics(self, metrics, action, rng):
        return metrics

    def logs(self, seed):
        rng, units = np.random.default_rng(seed), self.units
        state, active, steps = self.start(units, rng), np.ones(units, dtype=bool), []
        for step in range(self.window):
            features = self.observe(state)
            probabilities = self.behavior(features)
            action = sample(probabilities, rng)
            reward, metrics, ending = self.step(state, action, rng)
            reward = reward + self.reward_noise * rng.normal(size=units)
            metrics = self.logged_metrics(metrics, action, rng)
            ended = rng.random(units) < ending
            columns = {
                "mdp_id": np.arange(units).astype(str),
                "sequence_number": np.full(units, step),
                "state_features": pa.StructArray.from_arrays(features.values(), list(features)),
                "action": np.take(self.actions, action),
                "action_probability": probabilities[np.arange(units), action],
                "reward": reward,
                "metrics": pa.StructArray.from_arrays(metrics.values(), list(metrics)),
                "terminal": ended,
            }
            steps.append(pa.table(columns).filter(active))
            active = active & ~ended
        return pa.concat_tables(steps)

    def truth(self, policy, sees_state=False):
        """The discounted return, and each metric's total over the number of decisions."""
        units = 100_000 if self.horizon == 1 else 3000
        rng = np.random.default_rng(2**31)
        state, alive = self.start(units, rng), np.ones(units)
        value, decisions, totals = 0.0, 0.0, {}
        for step in range(self.horizon):
            action = sample(policy(state if sees_state else self.observe(state)), rng)
            reward, metrics, ending = self.step(state, action, rng)
            value, decisions = value + GAMMA**step * alive @ reward, decisions + alive.sum()
            for name, values in metrics.items():
                totals[name] = totals.get(name, 0.0) + alive @ values
            alive = alive * (1 - ending)
        return value / units, {name: total / decisions for name, total in totals.items()}


def sample(probabilities, rng):
    return (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)


def served(scores):
    """The probabilities that a bundle with these scores [units, actions] would serve."""
    count = scores.shape[1]
    return EPSILON / count + (1 - EPSILON) * np.eye(count)[scores.argmax(axis=1)]


def least_multiplier(mean_at, limit, most=16.0):
    """By bisection. `mean_at` falls as the multiplier rises."""
    low, high = 0.0, most
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if mean_at(middle) > limit else (low, middle)
    return high


class Coupons(Problem):
    """One step, logged by a rule with 20% exploration. A coupon costs only if it is redeemed."""

    actions = ("none", "small", "medium", "large")
    units, window, epsilon = 40_000, 1, 0.2
    limits = ({"spend": 0.1}, {"spend": 0.5}, {"spend": 0.3, "contacts": 0.25})
    _VALUE = np.array([0, 1, 2, 4.0])

    def start(self, units, rng):
        return {f"x{index}": rng.normal(size=units) for index in range(8)}

    def rule(self, features):
        return np.select([features["x0"] > 0.8, features["x3"] > 0.5], [3, 1], 0)

    def step(self, state, action, rng):
        size = self._VALUE[action]
        response = np.sqrt(size) * (1.6 * expit(2 * state["x0"] - state["x1"]) - 0.2)
        spend = size * expit(state["x1"] + 0.5 * state["x3"])
        metrics = {"spend": spend, "contacts": 1.0 * (action > 0)}
        return 0.5 + 0.2 * state["x2"] + response, metrics, np.ones(len(action))

    def logged_metrics(self, metrics, action, rng):
        size = self._VALUE[action]
        return metrics | {"spend": size * (rng.random(len(size)) * size < metrics["spend"])}

    def best(self, limits):
        """The minimum of the dual, which is the best return within the limits."""
        state = self.start(100_000, np.random.default_rng(2**31))
        steps = [self.step(state, np.full(100_000, a), None) for a in range(len(self.actions))]
        reward = np.column_stack([each[0] for each in steps])
        excess = np.array([[e[1][name] - limit for e in steps] for name, limit in limits.items()]).T

        def dual(multipliers):
            scores = reward - excess @ np.abs(multipliers)
            return (1 - EPSILON) * scores.max(axis=1).mean() + EPSILON * scores.mean()

        return minimize(dual, np.ones(len(limits)), method="Nelder-Mead", tol=1e-3).fun


class Subscription(Problem):
    """The built-in problem, logged by its rule with 10% exploration. Each offer is spend."""

    actions = subscription.ACTIONS
    units, window, epsilon, horizon = 15_000, 26, 0.1, 156
    limits = ({"spend": 0.15}, {"spend": 0.4})
    reward_noise = 1.3  # as large as that of the extras which customers buy

    def __init__(self):
        customers = self._customers = subscription.Subscribers()
        self.start, self.observe, self.rule = customers.start, customers.observe, customers.rule

    def step(self, state, action, rng):
        price = np.array([5.0, 8.0, 13.0])[state["plan"]]
        spend = price * np.array([0, 0, 0.1, 0.3, 0])[action] + np.array([0, 0.05, 0, 0, 3])[action]
        outcome = self._customers.step(state, action, rng)
        return outcome.expected_reward, {"spend": spend}, outcome.ending_probability

    def best(self, limits):
        """Of a policy that sees each customer's hidden type and mood, which no learner can."""

        def truth(multiplier):
            def policy(state):
                scores = []
                for action in range(len(self.actions)):
                    actions, rng = np.full(len(state["type"]), action), np.random.default_rng(0)
                    reward, metrics, ending = self.step(dict(state), actions, rng)
                    scores.append(reward - multiplier * metrics["spend"] - 150 * ending)
                return served(np.column_stack(scores))

            return self.truth(policy, sees_state=True)

        return truth(least_multiplier(lambda m: truth(m)[1]["spend"], limits["spend"]))[0]


class Finite(Problem):
    """An MDP given by its arrays and logged uniformly, so that its truth is exact.

    Subclasses set `transitions` [S, A, S], `rewards` and `endings` [S, A], `metrics`, `first` [S],
    and `features`, by name [S].
    """

    epsilon, window, noise_features = 1.0, 60, 0

    @property
    def actions(self):
        return tuple("abcdefgh"[: self.rewards.shape[1]])

    def start(self, units, rng):
        return self._state(rng.choice(len(self.first), units, p=self.first), rng)

    def _state(self, index, rng):
        return {"index": index, "noise": rng.normal(size=(self.noise_features, len(index)))}

    def observe(self, state):
        noise = {f"noise{number}": values for number, values in enumerate(state["noise"])}
        return {name: values[state["index"]] for name, values in self.features.items()} | noise

    def rule(self, features):
        return np.zeros(len(next(iter(features.values()))), dtype=int)

    def step(self, state, action, rng):
        index = state["index"]
        state |= self._state(sample(self.transitions[index, action], rng), rng)
        metrics = {name: values[index, action] for name, values in self.metrics.items()}
        return self.rewards[index, action], metrics, self.endings[index, action]

    def truth(self, policy):
        states, draws = len(self.first), 1000 if self.noise_features else 1
        state = self._state(np.arange(states).repeat(draws), np.random.default_rng(0))
        probabilities = policy(self.observe(state)).reshape(states, draws, -1).mean(axis=1)
        moves = np.einsum("sa,sa,sat->ts", probabilities, 1 - self.endings, self.transitions)
        discounted, plain = (
            np.linalg.solve(np.eye(states) - gamma * moves, self.first)[:, None] * probabilities
            for gamma in (GAMMA, 1)
        )
        means = {name: (plain * each).sum() / plain.sum() for name, each in self.metrics.items()}
        return (discounted * self.rewards).sum(), means

    def best(self, limits):
        """By the linear program over discounted visits, whose dual values are the multipliers."""
        states, actions = self.rewards.shape

        def explored(values):
            return (1 - EPSILON) * values + EPSILON * values.mean(axis=1, keepdims=True)

        moves = explored(GAMMA * (1 - self.endings)[:, :, None] * self.transitions)
        balance = np.eye(states).repeat(actions, axis=1) - moves.reshape(-1, states).T
        excess = [explored(self.metrics[name]).ravel() - limit for name, limit in limits.items()]
        costs = -explored(self.rewards).ravel()
        return -linprog(costs, excess, np.zeros(len(excess)), balance, self.first).fun


class Reminders(Finite):
    """A reminder earns by its relevance, and tires the user, who responds less and may leave."""

    units, noise_features, reward_noise = 4000, 3, 0.3
    limits = ({"sends": 0.05}, {"sends": 0.15}, {"sends": 0.25})

    def __init__(self):
        fatigue, level = np.divmod(np.arange(4 * 20), 20)
        relevance, ones = ((level + 0.5) / 20) ** 2, np.ones(len(level))
        self.features = {"fatigue": 1.0 * fatigue, "relevance": relevance}
        self.first = (fatigue == 0) / 20
        following = np.column_stack([np.maximum(fatigue - 1, 0), np.minimum(fatigue + 1, 3)])
        self.transitions = (following[:, :, None] == fatigue) / 20
        self.rewards = np.column_stack([0 * ones, relevance * (1 - 0.25 * fatigue)])
        self.endings = np.column_stack([0.06 * ones, 0.06 + 0.02 * fatigue])
        self.metrics = {"sends": np.column_stack([0 * ones, ones])}


class Funnel(Finite):
    """Leads of three kinds, in 15 states. Each push moves one a stage on, and only the last stage
    earns. A push is billed at the next decision, whatever that is."""

    units, reward_noise = 4000, 1.0
    limits = ({"spend": 0.15}, {"spend": 0.4})

    def __init__(self):
        kind, stage = np.divmod(np.arange(15), 5)
        self.features = {"kind": np.array(list("pqr"))[kind], "stage": 1.0 * stage}
        self.first = (stage == 0) / 3
        self.transitions = np.eye(15)[np.column_stack([5 * kind, 5 * kind + (stage + 1) % 5])]
        self.rewards = np.tile(0.2 + (stage == 4) * np.array([2.0, 4, 7])[kind], (2, 1)).T
        self.endings = np.full((15, 2), 0.06)
        self.metrics = {"spend": np.tile(1.0 * (stage > 0), (2, 1)).T}


class Random(Finite):
    """Kept out of all tuning: 30 states and 4 actions, with two random metrics."""

    units, reward_noise = 5000, 0.5
    limits = ({"spend": 0.5}, {"spend": 0.7}, {"spend": 0.6, "risk": 0.25})

    def __init__(self):
        mdp, rng = random_mdp(seed=7, states=30), np.random.default_rng(7)
        self.features = {"state": np.arange(30).astype(str)}
        self.first, self.transitions, self.endings = mdp.start, mdp.transitions, mdp.endings
        self.rewards = mdp.rewards - mdp.rewards.min()
        spend = self.rewards / self.rewards.mean() * rng.uniform(0, 1.6, self.rewards.shape)
        self.metrics = {"spend": spend, "risk": 1.0 * (rng.random(spend.shape) < 0.4)}
