"""Problems with a hand-written rule, which differ in where a better policy gains."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from reagent_lite.envs.population import Outcome, Population

FEATURES = 12


def of_action(action, *effects):
    """Each unit's effect of its action. The first action has none."""
    return np.choose(action, [0.0, *effects])


class Wandering(Population):
    """Twelve features that wander. The reward is noisy, and 4% of steps end the episode."""

    actions = ("a", "b", "c", "d")
    horizon = 100

    def __init__(self, gain):
        """`gain` is `reward`, `next value`, or `none` for a rule that cannot be improved."""
        self.gain = gain

    def start(self, units, rng):
        return {"x": rng.normal(size=(FEATURES, units))}

    def observe(self, state):
        return {f"x{index}": values for index, values in enumerate(state["x"])}

    def rule(self, features):
        cases = [features["x1"] > 0.8, features["x0"] < -0.7, features["x2"] > 1]
        return np.select(cases, [1, 2, 3], 0)

    def step(self, state, action, rng):
        x = state["x"]
        reward = 2 + 1.5 * np.tanh(x[0]) + 0.5 * (x[1] > 0.8)
        ending = expit(-3.2 - 0.3 * x[3])
        following = 0.85 * x + 0.527 * rng.normal(size=x.shape)
        if self.gain == "reward":
            effects = 0.4 * x[1] - 0.2, 0.6 * (x[4] > 0.3) - 0.4, 0.35 * x[2] * x[5] - 0.1
            reward += of_action(action, *effects)
        elif self.gain == "next value":  # every action but the first costs now, and some pay later
            reward -= of_action(action, 0.3, 0.3, 0.1)
            following[0] += of_action(action, 0.25 * (x[4] > 0), 0.15 * x[5], -0.05)
        else:  # a departure costs less than the logs can show
            departs = action != self.rule(self.observe(state))
            reward -= 0.1 * departs
            ending *= 1 + 0.1 * departs
        state["x"] = following
        return Outcome(reward + 2 * rng.normal(size=len(action)), reward, ending)


class OneStep(Population):
    """One decision for each unit, from twelve numbers and a segment."""

    actions = ("a", "b", "c", "d", "e")
    horizon = 1

    def __init__(self, reward):
        """`reward` is `clicks`, which are smooth in the features, or `spend`, which has steps."""
        self.reward = reward

    def start(self, units, rng):
        return {"x": rng.normal(size=(FEATURES, units)), "segment": rng.integers(4, size=units)}

    def observe(self, state):
        numbers = {f"x{index}": values for index, values in enumerate(state["x"])}
        return numbers | {"segment": np.array(list("pqrs"))[state["segment"]]}

    def rule(self, features):
        cases = [features["x0"] > 0.7, features["segment"] == "p", features["x1"] < -0.5]
        return np.select(cases, [1, 2, 3], 0)

    def step(self, state, action, rng):
        x, segment, ones = state["x"], state["segment"], np.ones(len(action))
        if self.reward == "clicks":
            effect = of_action(
                action,
                0.5 * x[0] - 0.2,
                0.7 * (segment == 1) + 0.3 * (segment == 0) - 0.2,
                0.3 * x[3] - 0.4 * x[1] - 0.2,
                0.5 * x[4],
            )
            mean = expit(-2 + 0.6 * x[0] - 0.4 * x[2] + effect)
            return Outcome((rng.random(len(action)) < mean) * ones, mean, ones)
        effect = of_action(
            action,
            1.0 * (x[0] > 0.3) - 0.5,
            2.0 * (x[3] > 0.5) * np.isin(segment, [1, 2]) - 0.4,
            1.5 * (np.abs(x[1]) > 1) - 0.7,
            1.5 * (x[4] * x[5] > 0.3) - 0.6,
        )
        mean = 5 + 2 * (x[0] > 0) + np.abs(x[2]) + effect
        return Outcome(mean + 1.5 * rng.normal(size=len(action)), mean, ones)


class Pacing(Population):
    """Messages tire a user. A push pays most at once, and the rule pushes too often."""

    actions = ("rest", "digest", "push")
    horizon = 100

    def start(self, units, rng):
        return {
            "fatigue": rng.uniform(0, 1, units),
            "interest": rng.beta(2, 3, units),
            "x": rng.normal(size=(6, units)),
        }

    def observe(self, state):
        numbers = {f"x{index}": values for index, values in enumerate(state["x"])}
        return numbers | {name: state[name] for name in ("fatigue", "interest")}

    def rule(self, features):
        return np.select([features["interest"] > 0.3, features["x1"] > 0], [2, 1], 0)

    def step(self, state, action, rng):
        fatigue, units = state["fatigue"], len(action)
        appeal = state["interest"] * np.exp(-0.6 * fatigue)
        mean = appeal * of_action(action, 0.5 + 0.2 * (state["x"][0] > 0), 1.0)
        ending = expit(-3.8 + 0.6 * fatigue)
        state["fatigue"] = 0.8 * fatigue + of_action(action, 0.2, 0.7)
        state["interest"] = rng.beta(2, 3, units)
        return Outcome(1.0 * (rng.random(units) < mean), mean, ending)


class Offers(Population):
    """One of six coupons for each visitor. Halfway through the logs a season ends, so that fewer
    buy, and the rule is replaced. No feature shows the season."""

    actions = ("none", "five", "ten", "twenty", "shipping", "gift")
    horizon = 1

    def __init__(self, in_season=False):
        self.in_season = in_season

    def start(self, units, rng):
        return {
            "basket": rng.lognormal(3.5, 0.6, units),
            "visits": rng.poisson(3, units).astype(float),
            "distance": rng.exponential(1, units),
            "source": rng.integers(5, size=units),
            "x": rng.normal(size=(8, units)),
        }

    def observe(self, state):
        features = {f"x{index}": values for index, values in enumerate(state["x"])}
        features |= {name: state[name] for name in ("basket", "visits", "distance")}
        return features | {"source": np.array(list("vwxyz"))[state["source"]]}

    def rule(self, features):
        if self.in_season:
            return np.where(features["basket"] > 40, 5, 0)
        return np.select([features["visits"] < 2, features["basket"] > 50], [3, 2], 1)

    def step(self, state, action, rng):
        x, basket, ones = state["x"], state["basket"], np.ones(len(action))
        thrift = 0.2 + 1.5 * np.isin(state["source"], [0, 3]) * expit(2 * x[0])
        gift = 0.7 * (state["visits"] > 3) - 0.1
        lift = of_action(
            action, 0.3 * thrift, 0.7 * thrift, 1.5 * thrift, 0.5 * state["distance"], gift
        )
        buys = expit(-1.6 + 0.9 * self.in_season + 0.1 * state["visits"] + 0.4 * x[1] + lift)
        margin = 0.5 * basket - of_action(action, 0.05 * basket, 0.1 * basket, 0.2 * basket, 3, 2)
        return Outcome(margin * (rng.random(len(action)) < buys), margin * buys, ones)

    def logs(self, policy, units, window, seed=0):
        """`policy` is the later one. The season's explores as much."""
        season, sample = Offers(in_season=True), self.start(1, np.random.default_rng(0))
        epsilon = policy(self.observe(sample)).min() * len(self.actions)
        halves = [(season, season.exploring(season.rule, epsilon)), (self, policy)]
        logs = pa.concat_tables(
            Population.logs(population, each, units // 2, window, [seed, index])
            for index, (population, each) in enumerate(halves)
        )
        return logs.set_column(0, "mdp_id", pa.array(np.arange(len(logs)).astype(str)))


class Lending(Population):
    """A card's limit is kept, raised or cut each month, or a reminder is sent. A default is rare,
    and ends the episode. A customer whose limit is tight may leave."""

    actions = ("keep", "raise", "cut", "remind")
    horizon = 120

    def start(self, units, rng):
        risk = rng.normal(size=units)
        return {
            "risk": risk,
            "score": 650 - 50 * risk + 30 * rng.normal(size=units),
            "limit": rng.lognormal(0.5, 0.4, units),
            "demand": rng.lognormal(0, 0.6, units),
            "late": rng.poisson(np.exp(-1 + 0.6 * risk)).astype(float),
            "region": rng.integers(6, size=units),
            "x": rng.normal(size=(8, units)),
        }

    def observe(self, state):
        features = {f"x{index}": values for index, values in enumerate(state["x"])}
        features |= {name: state[name] for name in ("score", "limit", "late")}
        features["utilization"] = np.minimum(state["demand"] / state["limit"], 1)
        return features | {"region": np.array(list("ABCDEF"))[state["region"]]}

    def rule(self, features):
        is_tight = (features["utilization"] > 0.9) & (features["score"] > 700)
        return np.select([features["late"] > 2.5, features["late"] > 1.5, is_tight], [2, 3, 1], 0)

    def step(self, state, action, rng):
        risk, units = state["risk"], len(action)
        limit = (state["limit"] * (1 + of_action(action, 0.15, -0.15, 0))).clip(0.3, 6)
        balance = np.minimum(state["demand"], limit)
        reminded = action == 3
        defaults = expit(-5 + 0.9 * risk + 0.2 * state["late"] - 0.9 * reminded)
        leaves = expit(-4.4 + of_action(action, -0.3, 0.9, 0.8 * (risk < 0)) + (balance == limit))
        income = 2 * balance - 0.05 * reminded
        ending = defaults + leaves - defaults * leaves
        state["limit"] = limit
        state["demand"] = state["demand"] ** 0.95 * rng.lognormal(0, 0.15, units)
        state["late"] = 0.8 * state["late"] + (rng.random(units) < expit(-2 + risk))
        noisy = income * rng.lognormal(-0.125, 0.5, units)
        return Outcome(noisy, income, ending)
