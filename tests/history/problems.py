"""Small problems in which only the earlier steps show what to do."""

from datetime import UTC, datetime, timedelta

import gymnasium
import numpy as np
from gymnasium import spaces

from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.normalization import fit_normalization
from reagent_lite.timeline import open_transitions

QUICK = {
    # A stated `target` leaves out the factored learner, and suits every kind of action.
    "training": {"steps": 300, "candidates": 1, "n_step": 1, "target": "max"},
    "gamma": 0.5,
    "cpe.trees": 4,
}
LENGTH = 6


class Recall(gymnasium.Env):
    """Pays the product of the action and the previous step's cue, both from -1 to 1.

    Without memory every policy returns 0, and with it the best returns LENGTH - 1.
    """

    observation_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, kind):
        self.kind = kind
        self.action_space = spaces.Box(-1, 1, (1,)) if kind == "continuous" else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = 0.0
        return self.observe()

    def observe(self):
        self.earlier, self.cue = self.cue, float(self.np_random.choice([-1, 1]))
        info = {"possible_actions": [{"side": -1.0}, {"side": 1.0}]}
        return np.array([self.cue]), info if self.kind == "parametric" else {}

    def step(self, action):
        side = float(action[0]) if self.kind == "continuous" else 2.0 * action - 1
        reward = side * self.earlier
        observation, info = self.observe()
        return observation, reward, False, False, info


KINDS = ("discrete", "parametric", "continuous")
for kind in KINDS:
    gymnasium.register(f"Recall-{kind}-v0", Recall, max_episode_steps=LENGTH, kwargs={"kind": kind})


def at(hours):
    return (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=hours)).isoformat()


def late_reward_logs(delay_hours, episodes=1200):
    """Two decisions, an hour apart. The first one's reward shows which action the second needs.

    That reward is a click, which arrives after the delay; without a click no feedback comes.
    """
    rng = np.random.default_rng(0)
    decisions, feedback = [], []
    for episode in range(episodes):
        is_keen = rng.random() < 0.5
        for step in range(2):
            action, name = str(rng.choice(["bold", "safe"])), f"{episode}-{step}"
            decisions.append(
                {
                    "mdp_id": episode,
                    "sequence_number": step,
                    "decision_id": name,
                    "timestamp": at(step),
                    "state_features": {"step": step},
                    "action": action,
                    "action_probability": 0.5,
                }
            )
            if step == 0 and is_keen:
                feedback.append({"decision_id": name, "reward": 1, "timestamp": at(delay_hours)})
            if step == 1 and action == "bold":
                reward = 2 if is_keen else -3
                feedback.append({"decision_id": name, "reward": reward, "timestamp": at(1.1)})
    return decisions, feedback


def episodes_of(logs, settings):
    """All the episodes of logs or transitions, with their windows."""
    with open_transitions(logs, settings) as transitions:
        dataset = Dataset(transitions)
        everything = np.ones(len(dataset), dtype=bool)
        inputs = fit_normalization(dataset, everything, settings).inputs
        return to_episodes(dataset.read(everything), inputs)
