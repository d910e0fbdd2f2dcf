"""The online loop: the same learners and replay, fed by an environment."""

from collections import deque
from contextlib import closing
from functools import partial

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.console import progress_bar
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.episodes import Episodes
from reagent_lite.envs.actors import ModelActor
from reagent_lite.envs.adapter import Adapter
from reagent_lite.envs.play import play
from reagent_lite.envs.vector import VectorPlayer
from reagent_lite.training.devices import Team
from reagent_lite.training.experience import Experience, join, to_experience
from reagent_lite.training.health import examine
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.journal import Journal
from reagent_lite.training.loop import new_updater
from reagent_lite.training.model import PolicyNetwork, make_learner
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.replay import Replay
from reagent_lite.training.scale import fit_scale

_STRETCH = 32  # steps of each copy between rounds of updates; n-step windows shorten at its end
_MOST_TEST_STEPS = 10_000  # ends a try in an environment that has no time limit


class _Memory:
    """The latest experience, in a few generations so that the oldest is dropped whole."""

    def __init__(self, first: Experience, capacity: int, *, prioritized: bool) -> None:
        self._generations, self._capacity = deque([first]), capacity
        self.replay = Replay(first, prioritized=prioritized)

    def add(self, fresh: Experience) -> None:
        if len(self._generations[-1]) < self._capacity / 8:
            fresh = join([self._generations.pop(), fresh])
        self._generations.append(fresh)
        dropped = 0
        while len(self._generations) > 1 and sum(map(len, self._generations)) > self._capacity:
            dropped += len(self._generations.popleft())
        self.replay.slide(join(self._generations), dropped)


class OnlineLoop:
    def __init__(self, journal: Journal, env: str, adapter: Adapter, team: Team) -> None:
        self._journal, self._env, self._adapter = journal, env, adapter
        plan = journal.run.plan
        self._settings, self._recipe, self._scale = plan.settings, plan.recipes[0], plan.scale
        self._inputs, start = Inputs(plan.normalization), journal.run.start()
        self._fine_tuning = start is not None
        self._updater = new_updater(plan, self._recipe, self._inputs, team, 1.0, start)
        # Acting is done on the CPU, by a copy: a few rows at a time gain nothing from a GPU.
        network = make_learner(self._inputs, self._recipe, self._scale).averaged
        self._policy = PolicyNetwork(self._inputs, network, self._recipe, self._scale)
        self.returns: dict[Checkpoint, Floats] = {}
        """The discounted return of each episode in each try."""

    def run(self, warm_up: Episodes) -> None:
        options, recipe, updater = self._settings.online, self._recipe, self._updater
        seed = self._settings.seed
        memory = _Memory(self._digest(warm_up), options.replay_size, prioritized=recipe.prioritized)
        actor = self._greedy_actor(seed)
        tests = deque(np.unique(np.linspace(0, recipe.steps, options.tests + 1).astype(int))[1:])
        if self._fine_tuning:  # so the run never exports a policy that did worse than its start
            self._try(0)
        player = VectorPlayer(
            self._env, self._adapter, options.envs, seed, asynchronous=options.asynchronous
        )
        owed = 0.0
        with closing(player), progress_bar() as bar:
            task = bar.add_task(recipe.name, total=recipe.steps)
            while tests:
                self._copy_weights(noisy=recipe.noisy)
                actor.action_probabilities = partial(
                    self._policy.action_probabilities, exploration=self._exploration()
                )
                table = player.play(actor, _STRETCH)
                memory.add(self._digest(to_episodes(table, self._inputs.schema)))
                owed += len(table) * options.replay_ratio
                while tests and updater.step + 1 <= owed:
                    goal = min(int(owed), int(tests[0]))
                    updater.run(memory.replay, min(recipe.block, goal - updater.step))
                    if updater.step == tests[0]:
                        tests.popleft()
                        if not self._review(memory.replay.data, player.finished):
                            return
                bar.update(task, completed=updater.step)

    def _digest(self, episodes: Episodes) -> Experience:
        discount = episodes.discounts(self._settings.gamma, self._settings.time_unit)
        rewards = float(episodes.reward.min()), float(episodes.reward.max())
        self._scale = self._scale.widened(fit_scale(episodes, discount, rewards))
        experience = to_experience(episodes, discount, self._inputs, self._recipe, self._scale)
        return experience.to(self._updater.team.device)

    def _copy_weights(self, *, noisy: bool = False) -> None:
        self._policy.network.load_state_dict(self._updater.learner.averaged.state_dict())
        self._policy.train(noisy)

    def _exploration(self) -> Exploration:
        options, recipe = self._settings.online, self._recipe
        start = options.epsilon_start
        if start is None:
            start = 0.1 if self._fine_tuning or recipe.noisy else 1.0
        ends = [start, 0.0 if recipe.noisy else options.epsilon_end]
        level = float(
            np.interp(self._updater.step / recipe.steps, [0, options.epsilon_share], ends)
        )
        return Exploration(noise=level) if recipe.continuous else Exploration(epsilon=level)

    def _greedy_actor(self, seed: int) -> ModelActor:
        action_probabilities = partial(
            self._policy.action_probabilities, exploration=Exploration(epsilon=0)
        )
        return ModelActor(self._inputs.schema, action_probabilities, self._adapter, seed)

    def _review(self, data: Experience, finished: list[float]) -> bool:
        """Record how training goes, and try the policy. False if it has gone wrong."""
        name, step = self._recipe.name, self._updater.step
        health = examine(self._updater, data, self._scale)
        if health.problem:
            self._journal.stop(name, step, health.problem)
            self._journal.save(0, step)
            return False
        quantities = {"loss": health.loss, "mean_q": health.mean_value}
        if finished:
            quantities["return_while_exploring"] = float(np.mean(finished))
            finished.clear()
        self._journal.plot(name, step, quantities)
        self._try(step)
        return True

    def _try(self, step: int) -> None:
        """Play greedily, from the same starts each time, and keep the checkpoint."""
        self._copy_weights()
        count, seed = self._settings.online.test_episodes, self._settings.seed + 1
        episodes = play(
            self._env,
            self._adapter,
            self._greedy_actor(seed),
            copies=min(count, 64),
            seed=seed,
            episodes=count,
            max_steps=_MOST_TEST_STEPS,
        )
        rewards = [np.array([each.reward for each in episode.steps]) for episode in episodes]
        checkpoint = Checkpoint(recipe=self._recipe.name, step=step)
        gamma = self._settings.gamma
        self.returns[checkpoint] = np.array([r @ gamma ** np.arange(len(r)) for r in rewards])
        mean = float(np.mean([each.sum() for each in rewards]))
        self._journal.plot(checkpoint.recipe, step, {"greedy_return": mean})
        self._journal.keep(checkpoint, self._updater.learner.averaged.state_dict())
        self._journal.save(0, step)
