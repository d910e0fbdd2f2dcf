"""The online training loop: the same algorithms and trainer, fed by an environment."""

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
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.offline import isolated_torch_state, make_trainer
from reagent_lite.training.plan import Checkpoint, fit_scale
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.recorder import Recorder
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.run import Run
from reagent_lite.training.trainer import check_divergence
from reagent_lite.training.transitions import TransitionTable, concatenate, make_table

_ROLLOUT_STEPS = 32  # of each environment between updates; n-step windows shorten at their end
_MAX_TEST_STEPS = 10_000  # ends a test episode in an environment that has no time limit


def train_in_environment(
    run: Run, env: str, adapter: Adapter, group: ProcessGroup, warm_up: Episodes
) -> dict[Checkpoint, float]:
    """Train, and choose the checkpoint that tested best. Returns each one's mean return."""
    recorder = Recorder(run)
    with isolated_torch_state(run.plan.recipes[0], group, run.encoder):
        loop = _Loop(recorder, env, adapter, group)
        loop.train(warm_up)
    recorder.require_checkpoint()
    returns = {checkpoint: float(each.mean()) for checkpoint, each in loop.test_returns.items()}
    recorder.progress.chosen = max(returns, key=lambda each: (returns[each], each.step))
    recorder.progress.notes.append(
        "The checkpoints were tested in the environment. This report is of fresh episodes under "
        "the exported policy itself, so `logged` is its measured return."
    )
    recorder.save_progress(1, 0)
    return returns


class _SlidingWindow:
    """A replay buffer of the latest transitions, in chunks, of which the oldest is dropped."""

    def __init__(self, first: TransitionTable, capacity: int, *, prioritized: bool) -> None:
        self._chunks, self._capacity = deque([first]), capacity
        self.replay = ReplayBuffer(first, prioritized=prioritized)

    def add(self, table: TransitionTable) -> None:
        if len(self._chunks[-1]) < self._capacity / 8:
            table = concatenate([self._chunks.pop(), table])
        self._chunks.append(table)
        dropped = 0
        while len(self._chunks) > 1 and sum(map(len, self._chunks)) > self._capacity:
            dropped += len(self._chunks.popleft())
        self.replay.replace_table(concatenate(self._chunks), dropped)


class _Loop:
    def __init__(self, recorder: Recorder, env: str, adapter: Adapter, group: ProcessGroup) -> None:
        self._recorder, self._env, self._adapter = recorder, env, adapter
        plan, encoder = recorder.run.plan, recorder.run.encoder
        self._settings, self._recipe, self._scale = plan.settings, plan.recipes[0], plan.scale
        initial_weights = recorder.run.initial_weights()
        self._fine_tuning = initial_weights is not None
        self._trainer = make_trainer(
            plan, self._recipe, group, encoder=encoder, initial_weights=initial_weights
        )
        # A copy on the CPU does the acting: a few rows at a time gain nothing from a GPU.
        self._policy = PolicyNetwork(plan, self._recipe, encoder)
        self._inputs = self._policy.inputs
        self.test_returns: dict[Checkpoint, Floats] = {}
        """The discounted return of each test episode."""

    def train(self, warm_up: Episodes) -> None:
        options, recipe, trainer = self._settings.online, self._recipe, self._trainer
        seed = self._settings.seed
        window = _SlidingWindow(
            self._to_table(warm_up), options.replay_size, prioritized=recipe.prioritized
        )
        actor = self._greedy_actor(seed)
        evenly_spaced = np.linspace(0, recipe.steps, options.tests + 1).astype(int)
        test_steps = deque(np.unique(evenly_spaced)[1:].tolist())
        if self._fine_tuning:  # so that the run never exports a policy worse than its start
            self._test_policy()
        player = VectorPlayer(
            self._env, self._adapter, options.envs, seed, asynchronous=options.asynchronous
        )
        updates_due = 0.0
        with closing(player), progress_bar() as bar:
            task = bar.add_task(recipe.name, total=recipe.steps)
            while test_steps:
                self._sync_policy(noisy=recipe.noisy)
                actor.action_probabilities = partial(
                    self._policy.action_probabilities, exploration=self._exploration()
                )
                steps = player.play(actor, _ROLLOUT_STEPS)
                window.add(self._to_table(to_episodes(steps, self._inputs.schema)))
                updates_due += len(steps) * options.replay_ratio
                while test_steps and trainer.step + 1 <= updates_due:
                    goal = min(int(updates_due), test_steps[0])
                    trainer.train(window.replay, min(recipe.block, goal - trainer.step))
                    if trainer.step == test_steps[0]:
                        test_steps.popleft()
                        if not self._record_status(window.replay.table, player.finished):
                            return
                        self._test_policy()
                bar.update(task, completed=trainer.step)

    def _to_table(self, episodes: Episodes) -> TransitionTable:
        discount = episodes.discounts(self._settings.gamma, self._settings.time_unit)
        rewards = float(episodes.reward.min()), float(episodes.reward.max())
        self._scale = self._scale.widened(fit_scale(episodes, discount, rewards))
        table = make_table(episodes, discount, self._inputs, self._recipe, self._scale)
        return table.to(self._trainer.group.device)

    def _sync_policy(self, *, noisy: bool = False) -> None:
        self._policy.network.load_state_dict(self._trainer.algorithm.target.state_dict())
        self._policy.train(noisy)  # noisy layers add their noise in training mode

    def _exploration(self) -> Exploration:
        """Epsilon, or the noise on a continuous action, falls linearly."""
        options, recipe = self._settings.online, self._recipe
        start = options.epsilon_start
        if start is None:
            start = 0.1 if self._fine_tuning or recipe.noisy else 1.0
        end = 0.0 if recipe.noisy else options.epsilon_end
        progress = self._trainer.step / recipe.steps
        level = float(np.interp(progress, [0, options.epsilon_share], [start, end]))
        return Exploration(epsilon=level) if self._inputs.space.finite else Exploration(noise=level)

    def _greedy_actor(self, seed: int) -> ModelActor:
        greedy = partial(self._policy.action_probabilities, exploration=Exploration(epsilon=0))
        return ModelActor(self._inputs.schema, greedy, self._adapter, seed)

    def _record_status(self, table: TransitionTable, finished_returns: list[float]) -> bool:
        """Add to the learning curves. Returns False if training has diverged."""
        name, step = self._recipe.name, self._trainer.step
        status = check_divergence(self._trainer, table, self._scale)
        if status.divergence:
            self._recorder.record_divergence(name, step, status.divergence)
            self._recorder.save_progress(0, step)
            return False
        values = {"loss": status.loss, "mean_q": status.mean_q}
        if finished_returns:
            values["return_while_exploring"] = float(np.mean(finished_returns))
            finished_returns.clear()
        self._recorder.add_to_curves(name, step, values)
        return True

    def _test_policy(self) -> None:
        """Play greedily, from the same start states each time, and save a checkpoint."""
        self._sync_policy()
        count, seed = self._settings.online.test_episodes, self._settings.seed + 1
        episodes = play(
            self._env,
            self._adapter,
            self._greedy_actor(seed),
            copies=min(count, 64),
            seed=seed,
            episodes=count,
            max_steps=_MAX_TEST_STEPS,
        )
        rewards = [np.array([step.reward for step in episode.steps]) for episode in episodes]
        checkpoint = Checkpoint(recipe=self._recipe.name, step=self._trainer.step)
        gamma = self._settings.gamma
        discounted = [each @ gamma ** np.arange(len(each)) for each in rewards]
        self.test_returns[checkpoint] = np.array(discounted)
        mean_return = float(np.mean([each.sum() for each in rewards]))
        recorder = self._recorder
        recorder.add_to_curves(checkpoint.recipe, checkpoint.step, {"greedy_return": mean_return})
        recorder.save_checkpoint(checkpoint, self._trainer.algorithm.target.state_dict())
        recorder.save_progress(0, checkpoint.step)
