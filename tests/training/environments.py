"""Small environments for online training."""

import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Right is action 2 in even cells and 1 in odd ones; the other is masked, and 0 goes left."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, self.info()

    def step(self, action):
        assert self.info()["action_mask"][action]
        self.cell = self.cell + 1 if action else max(self.cell - 1, 0)
        return self.cell, -1.0, self.cell == 4, False, self.info()

    def info(self):
        mask = np.array([1, self.cell % 2, 1 - self.cell % 2], dtype=np.int8)
        # A vector environment cannot stack these: their lengths and types change.
        return {"action_mask": mask, "path": np.arange(self.cell), "note": self.cell or "start"}


class Nearest(gymnasium.Env):
    """One step: of two to six points, take the nearest to the one observed."""

    observation_space, action_space = spaces.Box(-1, 1, (1,), np.float64), spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1)
        self.points = self.np_random.uniform(-1, 1, self.np_random.integers(2, 7))
        return self.target, self.info()

    def step(self, action):
        return self.target, -abs(self.points[action] - self.target[0]), True, False, self.info()

    def info(self):
        return {"possible_actions": [{"at": float(point)} for point in self.points]}


class Aim(gymnasium.Env):
    """One step: the best action is 10 + 5 * the observation."""

    observation_space = spaces.Box(-1, 1, (1,), np.float64)
    action_space = spaces.Box(0, 20, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1)
        return self.target, {}

    def step(self, action):
        return self.target, -(((action[0] - 10) / 5 - self.target[0]) ** 2), True, False, {}


class Fatal(Corridor):
    """Notes each process that steps it, and kills the process if `folder` holds a file `kill`.

    The file `kill` is then removed, but one named `kill always` is not.
    """

    def __init__(self, folder, after):
        self.folder, self.steps_left = Path(folder), after

    def step(self, action):
        (self.folder / f"process-{os.getpid()}").touch()
        self.steps_left -= 1
        if self.steps_left == 0 and ((self.folder / "kill always").exists() or self.took_order()):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def took_order(self):
        try:
            (self.folder / "kill").unlink()
        except FileNotFoundError:
            return False
        return True


CORRIDOR, NEAREST, AIM = "tests/Corridor-v0", "tests/Nearest-v0", "tests/Aim-v0"
gymnasium.register(CORRIDOR, Corridor, max_episode_steps=12)
gymnasium.register(NEAREST, Nearest)
gymnasium.register(AIM, Aim)
