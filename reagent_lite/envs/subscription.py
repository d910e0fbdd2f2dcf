"""Keeping subscribers: each week a customer gets one of five offers, pays, and may cancel.

A customer's type and mood are hidden. Discounts keep bargain hunters, who then come to expect them.
Calls keep those who struggle with the product, and drive busy ones away.
"""

from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pyarrow as pa
from gymnasium import spaces
from scipy.special import expit

from reagent_lite.arrays import Ints
from reagent_lite.envs.adapter import Named
from reagent_lite.envs.population import Columns, Outcome, Population

ACTIONS = ("none", "email", "discount_10", "discount_30", "call")
FEEDBACK_WINDOW = "14d"
"""Every payment arrives within this time of its decision."""

_NONE, _EMAIL, _SMALL_DISCOUNT, _LARGE_DISCOUNT, _CALL = range(len(ACTIONS))
_DISCOUNT = np.array([0, 0, 0.1, 0.3, 0])
_COST = np.array([0, 0.05, 0, 0, 3])

# By hidden type: loyal, bargain hunter, busy, struggling.
_BARGAIN_HUNTER, _BUSY = 1, 2
_TYPE_SHARES = (0.35, 0.25, 0.2, 0.2)
_CHURN_LOGIT = np.array([-4.6, -3.3, -3.8, -3.1])
_CHURN_LOGIT_OF_OFFER = np.array(
    [
        [0, 0, -0.1, -0.2, -0.1],
        [0, 0, -0.9, -1.6, 0],
        [0, 0.4, 0, -0.1, 0.8],
        [0, -0.3, -0.1, -0.3, -1.5],
    ]
)
_COUPON_PROBABILITY = np.array([0.15, 0.7, 0.15, 0.2])
_OPEN_RATE_LOGIT = np.array([0.3, 0.8, -1.5, 0])
_TICKET_PROBABILITY = np.array([0.07, 0.07, 0.07, 0.4])

_PRICE = np.array([5.0, 8.0, 13.0])
_CATEGORIES = {
    "plan": ("basic", "plus", "family"),
    "channel": ("referral", "deal_site", "employer", "advert"),
    "device": ("android", "ios", "web"),
    "postcode": tuple(f"P{number:04}" for number in range(2000)),
}
_NAMES = {feature: np.array(names) for feature, names in _CATEGORIES.items()}
_SCORES = tuple(f"score_{number}" for number in range(11))
_NUMBERS = (
    *("sessions", "mean_sessions", "tickets", "contacts", "discounts"),
    *("used_coupon", "open_rate", "tenure", "age", *_SCORES),
)
_WEEK = 7 * 24 * 3600


class Subscribers(Population):
    """Many customers at once.

    Example:
        >>> customers = Subscribers()
        >>> customers.value(customers.exploring(customers.rule, epsilon=0.1))
    """

    actions = ACTIONS
    horizon = 156

    def start(self, units: int, rng: np.random.Generator) -> Columns:
        kind, mood = rng.choice(4, units, p=_TYPE_SHARES), rng.normal(size=units)
        sessions = _sessions(mood, rng)
        return {
            "type": kind,
            "mood": mood,
            "plan": rng.choice(3, units, p=(0.5, 0.35, 0.15)),
            "channel": np.where(rng.random(units) < 0.5, kind, rng.integers(4, size=units)),
            "device": rng.integers(3, size=units),
            "postcode": rng.integers(len(_CATEGORIES["postcode"]), size=units),
            "sessions": sessions,
            "mean_sessions": sessions,
            "tickets": rng.poisson(4 * _TICKET_PROBABILITY[kind]).astype(float),
            "contacts": np.zeros(units),
            "discounts": np.zeros(units),
            "used_coupon": (rng.random(units) < _COUPON_PROBABILITY[kind]).astype(float),
            "open_rate": expit(_OPEN_RATE_LOGIT[kind] + rng.normal(0, 0.8, units)),
            "tenure": rng.exponential(60, units).round(),
            "age": rng.uniform(18, 80, units).round(),
            **{name: rng.normal(size=units) for name in _SCORES},
        }

    def observe(self, state: Columns) -> Columns:
        categories = {feature: names[state[feature]] for feature, names in _NAMES.items()}
        return categories | {feature: state[feature] for feature in _NUMBERS}

    def rule(self, features: Columns) -> Ints:
        """Call those who complain, and pay those who have gone quiet."""
        usual = features["mean_sessions"]
        cases = [features["tickets"] >= 3, usual < 2, usual < 3, features["sessions"] < 3]
        return np.select(cases, [_CALL, _LARGE_DISCOUNT, _SMALL_DISCOUNT, _EMAIL], _NONE)

    def step(self, state: Columns, action: Ints, rng: np.random.Generator) -> Outcome:
        kind, mood, units = state["type"], state["mood"], len(action)
        churn_logit = (
            _CHURN_LOGIT[kind]
            + _CHURN_LOGIT_OF_OFFER[kind, action]
            - 0.6 * mood
            - 0.15 * (np.log1p(state["tenure"]) - 3.5)
            + 0.25 * state["contacts"] * (kind == _BUSY)
            + 0.3 * state["discounts"] * (kind == _BARGAIN_HUNTER)
        )
        margin = _PRICE[state["plan"]] * (1 - _DISCOUNT[action]) - _COST[action]
        extra_probability = expit(0.5 * mood - 1.1)  # of buying an extra, for 3
        reward = margin + 3 * (rng.random(units) < extra_probability)

        cheered = (action == _EMAIL) & (kind != _BUSY)
        state["mood"] = 0.9 * mood + 0.436 * rng.normal(size=units) + 0.015 * cheered
        state["sessions"] = _sessions(state["mood"], rng)
        state["mean_sessions"] = 0.75 * state["mean_sessions"] + 0.25 * state["sessions"]
        state["tickets"] = 0.75 * state["tickets"] + (rng.random(units) < _TICKET_PROBABILITY[kind])
        state["contacts"] = 0.7 * state["contacts"] + ((action == _EMAIL) | (action == _CALL))
        state["discounts"] = 0.8 * state["discounts"] + _DISCOUNT[action]
        state["tenure"] = state["tenure"] + 1
        return Outcome(reward, margin + 3 * extra_probability, expit(churn_logit))


def _sessions(mood: Any, rng: np.random.Generator) -> Any:
    rate = np.exp(1.3 + 0.5 * mood + 0.4 * rng.normal(size=len(mood)))
    return np.floor(rate + rng.random(len(mood)))


class Export(NamedTuple):
    """Two tables, as a company would have them."""

    decisions: pa.Table
    feedback: pa.Table


def export(customers: int = 15_000, weeks: int = 26, epsilon: float = 0.1, seed: int = 0) -> Export:
    """Logs of the hand-written rule, whose payments arrive late, as feedback.

    Args:
        customers: How many there are, with those who sign up during the window.
        weeks: The length of the window. Payments that arrive after it are missing.
        epsilon: The share of decisions that are uniformly random.
        seed: Seeds the simulation.

    Returns:
        The decisions and the payments. Read them with `feedback.window` at `FEEDBACK_WINDOW`.

    Example:
        >>> decisions, feedback = export(epsilon=0.05)
    """
    population = Subscribers()
    logs = population.logs(population.exploring(population.rule, epsilon), customers, weeks, seed)
    decision_id = np.arange(len(logs)).astype(str)
    decided = np.datetime64("2025-01-06", "s") + _WEEK * logs["sequence_number"].to_numpy()
    paid = decided + np.random.default_rng([seed, 1]).integers(2 * _WEEK, size=len(logs))
    decisions = logs.drop_columns("reward").append_column("decision_id", pa.array(decision_id))
    feedback = pa.table({"decision_id": decision_id, "reward": logs["reward"], "timestamp": paid})
    return Export(
        decisions.append_column("timestamp", pa.array(decided)),
        feedback.filter(paid < decided.min() + weeks * _WEEK),
    )


class Subscription(gymnasium.Env[dict[str, Any], np.int64]):
    """An episode is one customer, until they cancel. The reward is the week's margin."""

    def __init__(self) -> None:
        self._population = Subscribers()
        self.action_space = Named(*ACTIONS)
        features: dict[str, spaces.Space[Any]] = {}
        for feature, names in _CATEGORIES.items():
            features[feature] = Named(*names)
        for feature in _NUMBERS:
            features[feature] = spaces.Box(-np.inf, np.inf, shape=(1,), dtype=np.float64)
        self.observation_space = spaces.Dict(features)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._population.start(1, self.np_random)
        return self._observation(), {}

    def step(self, action: np.int64) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        spend = _PRICE[self._state["plan"][0]] * _DISCOUNT[action] + _COST[action]
        outcome = self._population.step(self._state, np.array([action]), self.np_random)
        cancelled = bool(self.np_random.random() < outcome.ending_probability[0])
        info = {"metrics": {"spend": float(spend)}}
        return self._observation(), float(outcome.reward[0]), cancelled, False, info

    def _observation(self) -> dict[str, Any]:
        categories = {feature: self._state[feature][0] for feature in _CATEGORIES}
        return categories | {feature: self._state[feature] for feature in _NUMBERS}
