"""Send or drop a notification: sending earns clicks now, but tires the user, who may leave.

What matters is the user's segment, their fatigue and the relevance of the notification at hand,
all of them observed, so values follow from dynamic programming. The other features are noise.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from reagent_lite.arrays import Floats
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.envs.adapter import MISSING, Amount, Named, encode
from reagent_lite.output import PathLike

ACTIONS = ("drop", "send")
SEGMENTS = ("loyal", "casual", "new")
DEVICES = ("android", "ios", "web", None)

_SEGMENT_SHARES = (0.3, 0.45, 0.25)
_DEVICE_SHARES = (0.5, 0.35, 0.1, 0.05)
_CHURN_FACTOR = (0.6, 1.0, 1.3)  # by segment: multiplies `_CHURN_IF_IGNORED`
_ATTENTION = (1.0, 0.9, 0.6, 0.3)  # by fatigue: multiplies the click probability
_CHURN_IF_IGNORED = (0.05, 0.1, 0.25, 0.45)  # by fatigue, after a send with no click
_BASE_CHURN = 0.05  # the probability of leaving after any step
_UNSCORED = 0.08  # the share of notifications that have no relevance score
_UNSCORED_RELEVANCE = 0.1
_MAX_FATIGUE = len(_ATTENTION) - 1
_MAX_FRIENDS, _MAX_DAYS = 5000, 4000

Observation = dict[str, Any]


def _relevance(rank: Any) -> Any:
    """The score at this quantile: most notifications are poor, and some are very good."""
    return 0.01 + 0.97 / (1 + np.exp(14 * (0.62 - rank)))


_SCORES: Floats = _relevance((np.arange(200) + 0.5) / 200)
"""Equally likely relevance scores, on which values are computed."""


def _user(rng: np.random.Generator) -> Observation:
    friends = min(int(rng.lognormal(3, 1.4)), _MAX_FRIENDS)
    days = min(int(rng.lognormal(5, 1.1)), _MAX_DAYS)
    return {
        "segment": rng.choice(len(SEGMENTS), p=_SEGMENT_SHARES),
        "device": rng.choice(len(DEVICES), p=_DEVICE_SHARES),
        "friends": float(friends),
        "account_days": MISSING if rng.random() < 0.15 else float(days),
    }


class Notification(gymnasium.Env[Observation, np.int64]):
    """An episode is one user, until they leave. The reward is 1 for a click."""

    def __init__(self) -> None:
        self.action_space = Named(*ACTIONS)
        self.observation_space = spaces.Dict(
            segment=Named(*SEGMENTS),
            device=Named(*DEVICES),
            friends=Amount(_MAX_FRIENDS),
            account_days=Amount(_MAX_DAYS),
            fatigue=spaces.Discrete(_MAX_FATIGUE + 1),
            relevance=Amount(1),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._user, self._fatigue = _user(self.np_random), 0
        return self._next_notification(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        uniform, sent = self.np_random.random, bool(action)
        relevance = _UNSCORED_RELEVANCE if self._score == MISSING else self._score
        clicked = sent and uniform() < relevance * _ATTENTION[self._fatigue]
        churn = _CHURN_IF_IGNORED[self._fatigue] * _CHURN_FACTOR[self._user["segment"]]
        left = (sent and not clicked and uniform() < churn) or uniform() < _BASE_CHURN
        self._fatigue = min(self._fatigue + 1, _MAX_FATIGUE) if sent else max(self._fatigue - 1, 0)
        info = {"metrics": {"clicks": float(clicked), "sends": float(sent)}}
        return self._next_notification(), float(clicked), left, False, info

    def _next_notification(self) -> Observation:
        scored = self.np_random.random() >= _UNSCORED
        self._score = float(_relevance(self.np_random.random())) if scored else MISSING
        return self._user | {
            "friends": np.array([self._user["friends"]]),
            "account_days": np.array([self._user["account_days"]]),
            "fatigue": self._fatigue,
            "relevance": np.array([self._score]),
        }


def optimum(gamma: float = 0.99) -> float:
    """The expected discounted return of the optimal policy."""
    return _value(np.arange(len(SEGMENTS)), np.maximum, gamma)


def fixed_value(chance_to_send: float, gamma: float = 0.99) -> float:
    """The value of sending with a fixed probability: 0.5 is uniform, and 1 is myopic."""
    return _value(np.arange(len(SEGMENTS)), _expectation(chance_to_send), gamma)


def bundle_value(bundle: PathLike, gamma: float = 0.99) -> float:
    """The value of a bundle as served: exact, averaged over a fixed sample of noise features."""
    policy, rng = Bundle(bundle), np.random.default_rng(0)
    inputs = policy.manifest.inputs
    codes = np.array([inputs.actions.index(action) for action in ACTIONS])
    segments = np.arange(len(SEGMENTS)).repeat(40)
    scores = [*_SCORES.tolist(), None]
    sends = []
    for segment in segments:
        user = _user(rng)
        user |= {"segment": SEGMENTS[segment], "device": DEVICES[user["device"]]}
        user = {name: value for name, value in user.items() if value != MISSING}
        states = [
            user | {"fatigue": fatigue, "relevance": score}
            for fatigue in range(_MAX_FATIGUE + 1)
            for score in scores
        ]
        choices = Choices(2 * np.arange(len(states) + 1), np.tile(codes, len(states)))
        _, probabilities = policy.score(encode(states, inputs.state_features), choices)
        sends.append(probabilities[1::2].reshape(-1, len(scores)))
    return _value(segments, _expectation(np.array(sends)), gamma)


def _expectation(send_probability: float | Floats) -> Callable[[Floats, Floats], Floats]:
    return lambda drop, send: drop + send_probability * (send - drop)


def _value(segments: Any, backup: Callable[[Floats, Floats], Floats], gamma: float) -> float:
    """Value iteration on [user, fatigue, relevance]. `backup` turns the two Q-values into V."""
    relevance = np.append(_SCORES, _UNSCORED_RELEVANCE)
    weights = np.append(np.full(len(_SCORES), (1 - _UNSCORED) / len(_SCORES)), _UNSCORED)
    click = np.outer(_ATTENTION, relevance)
    churn = np.outer(np.take(_CHURN_FACTOR, segments), _CHURN_IF_IGNORED)[:, :, None]
    stays = 1 - (1 - click) * churn
    fatigue = np.arange(_MAX_FATIGUE + 1)
    rested, tired = np.maximum(fatigue - 1, 0), np.minimum(fatigue + 1, _MAX_FATIGUE)
    values, change = np.zeros((len(segments), len(fatigue))), np.inf
    while change > 1e-9:
        next_values = gamma * (1 - _BASE_CHURN) * values[:, :, None]
        updated = backup(next_values[:, rested], click + stays * next_values[:, tired]) @ weights
        values, change = updated, np.abs(updated - values).max()
    shares = np.take(_SEGMENT_SHARES, segments) / np.bincount(segments)[segments]
    return float(shares @ values[:, 0])
