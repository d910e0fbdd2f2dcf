"""What `history.steps` gains on problems with hidden state, by the simulator.

    python -m benchmarks.history [--problems regime fatigue segments cartpole] [--seeds 5]

Each run learns from 100,000 uniformly random steps, with default settings but for `history.steps`.
"""

import argparse
import itertools
import tempfile
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

import reagent_lite as rl

GAMMA = 0.99
LENGTH = 50
LOGGED_STEPS = 100_000


class Regime(gymnasium.Env):
    """A hidden regime says which of two actions pays more often. A noisy cue hints at it."""

    SWITCH, CUE, PAYS_IF_RIGHT = 0.05, 0.3, 0.75
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.regime = int(self.np_random.integers(2))
        return self.observe(), {}

    def observe(self):
        return self.np_random.normal(self.CUE * (2 * self.regime - 1), size=1)

    def step(self, action):
        chance = self.PAYS_IF_RIGHT if action == self.regime else 1 - self.PAYS_IF_RIGHT
        reward = float(self.np_random.random() < chance)
        self.regime ^= int(self.np_random.random() < self.SWITCH)
        return self.observe(), reward, False, False, {}

    @classmethod
    def references(cls, episodes=200_000):
        """The returns of following the cue, and of following the Bayes filter.

        Both actions tell equally much of the regime and neither changes it, so each is the best
        policy of its kind.
        """
        rng, right = np.random.default_rng(0), cls.PAYS_IF_RIGHT
        sign, belief = rng.choice([-1, 1], episodes), np.full(episodes, 0.5)
        memoryless = filtered = 0.0
        for step in range(LENGTH):
            cue = rng.normal(cls.CUE * sign)
            odds = belief / (1 - belief) * np.exp(2 * cls.CUE * cue)
            guess = np.where(odds > 1, 1, -1)
            chance = np.where(guess == sign, right, 1 - right)
            filtered += GAMMA**step * chance.mean()
            memoryless += GAMMA**step * np.where(cue * sign > 0, right, 1 - right).mean()
            evidence = np.where(rng.random(episodes) < chance, guess, -guess)
            odds *= (right / (1 - right)) ** evidence
            belief = cls.SWITCH + (1 - 2 * cls.SWITCH) * odds / (1 + odds)
            sign = np.where(rng.random(episodes) < cls.SWITCH, -sign, sign)
        return memoryless, filtered


class Fatigue(gymnasium.Env):
    """Each message adds to a hidden fatigue that lowers the chance of a click. A rest lowers it."""

    INTEREST = np.array([0.5, 0.7, 0.9])
    RESPONSE = np.array([1.0, 0.5, 0.1, 0.0])
    COST = 0.2
    observation_space = spaces.Discrete(len(INTEREST))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fatigue = 0
        return self.observe(), {}

    def observe(self):
        self.interest = int(self.np_random.integers(len(self.INTEREST)))
        return self.interest

    def step(self, action):
        chance = self.INTEREST[self.interest] * self.RESPONSE[self.fatigue]
        reward = float(self.np_random.random() < chance) - self.COST if action else 0.0
        self.fatigue = int(np.clip(self.fatigue + 2 * action - 1, 0, len(self.RESPONSE) - 1))
        return self.observe(), reward, False, False, {}

    @classmethod
    def references(cls):
        """By dynamic programming: the best return without memory, and knowing the fatigue.

        The first is searched over stochastic policies, on a grid of 0.05 for each interest.
        """
        levels = np.arange(len(cls.RESPONSE))
        up, down = (levels + 1).clip(max=levels[-1]), (levels - 1).clip(min=0)
        reward = np.outer(cls.INTEREST, cls.RESPONSE) - cls.COST
        grid = np.array(list(itertools.product(np.linspace(0, 1, 21), repeat=len(cls.INTEREST))))
        sends = grid[:, :, None]
        blind, informed = np.zeros((len(grid), 1, len(levels))), np.zeros(len(levels))
        for _ in range(LENGTH):
            by_interest = sends * (reward + GAMMA * blind[..., up])
            by_interest += (1 - sends) * GAMMA * blind[..., down]
            blind = by_interest.mean(axis=1, keepdims=True)
            informed = np.maximum(reward + GAMMA * informed[up], GAMMA * informed[down]).mean(0)
        return blind[:, 0, 0].max(), informed[0]


class Segments(gymnasium.Env):
    """Each hidden segment of customers responds to one of four offers. The features are noise."""

    OFFERS, STEPS = 4, 20
    RESPONSE = 0.2 + 0.45 * np.eye(OFFERS)
    observation_space = spaces.Box(-np.inf, np.inf, (12,), np.float64)
    action_space = spaces.Discrete(OFFERS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.segment = int(self.np_random.integers(self.OFFERS))
        return self.observe(), {}

    def observe(self):
        return self.np_random.normal(size=self.observation_space.shape)

    def step(self, action):
        reward = float(self.np_random.random() < self.RESPONSE[action, self.segment])
        return self.observe(), reward, False, False, {}

    @classmethod
    def references(cls, episodes=200_000):
        """The returns of any fixed offer, and of the likeliest segment's by the whole episode."""
        rng, discounts = np.random.default_rng(0), GAMMA ** np.arange(cls.STEPS)
        segment, belief = rng.integers(cls.OFFERS, size=episodes), np.ones((episodes, cls.OFFERS))
        filtered = 0.0
        for discount in discounts:
            offer = belief.argmax(axis=1)
            chance = cls.RESPONSE[offer, segment]
            filtered += discount * chance.mean()
            responded = rng.random(episodes) < chance
            belief *= np.where(responded[:, None], cls.RESPONSE[offer], 1 - cls.RESPONSE[offer])
        return cls.RESPONSE.mean() * discounts.sum(), filtered


def cartpole_without_velocities():
    space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(CartPoleEnv(), lambda state: state[::2], space)


gymnasium.register("Regime-v0", Regime, max_episode_steps=LENGTH)
gymnasium.register("Fatigue-v0", Fatigue, max_episode_steps=LENGTH)
gymnasium.register("Segments-v0", Segments, max_episode_steps=Segments.STEPS)
gymnasium.register("BlindCartPole-v0", cartpole_without_velocities, max_episode_steps=500)

PROBLEMS = {
    "regime": ("Regime-v0", 8, Regime.references),
    "fatigue": ("Fatigue-v0", 8, Fatigue.references),
    "segments": ("Segments-v0", 8, Segments.references),
    "cartpole": ("BlindCartPole-v0", 4, None),
}
"""The environment, `history.steps`, and the returns to compare with."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--encoder", default="auto")
    parser.add_argument("--steps", type=int, help="in place of each problem's history.steps")
    parser.add_argument("--verbose", action="store_true", help="list each run's checkpoints")
    options = parser.parse_args()
    for name in options.problems:
        env, steps, references = PROBLEMS[name]
        steps = steps if options.steps is None else options.steps
        if references:
            memoryless, informed = references()
            print(f"{name}: {memoryless:.2f} without memory, {informed:.2f} inferring the state")
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            settings = {"seed": seed, "history": {"steps": steps, "encoder": options.encoder}}
            logs = rl.collect(env, LOGGED_STEPS, seed=seed)
            with tempfile.TemporaryDirectory() as folder:
                began = time.process_time()
                report = rl.train_offline(logs, f"{folder}/run", settings=settings)
                seconds = time.process_time() - began
                episodes = 2000 if references else 50
                played = rl.rollout(f"{folder}/run", env, episodes, seed=1000 + seed, greedy=True)
            result = f"return {played.mean_return:.0f}"
            if references:
                value = played.discounted.value
                closed = (value - memoryless) / (informed - memoryless)
                result = f"{value:.2f} closes {closed:.0%} of the gap"
            [chosen] = [each for each in report.training.candidates if each.chosen]
            print(
                f"{name}, {steps} steps, seed {seed}: {result}, by {chosen.recipe} after "
                f"{chosen.step} updates; the report says {report.verdict} and "
                f"{report.next_step.code}; {seconds:.0f} CPU seconds",
                flush=True,
            )
            for each in report.training.candidates if options.verbose else []:
                print(f"    {each.recipe} after {each.step}: {each.value} on validation")


if __name__ == "__main__":
    main()
