"""The online training loops: the same trainer as offline, fed by actors in an environment."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.console import progress_bar
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.algorithms.ppo import with_advantages
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.layers import Inputs
from reagent_lite.training.offline import isolated_torch_state, make_trainer
from reagent_lite.training.online.actor import Rollout, RolloutActor, to_rollout
from reagent_lite.training.online.pool import ActorCall, Pool, shares
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.recorder import Recorder
from reagent_lite.training.replay import SlidingWindow
from reagent_lite.training.run import Run, Tensors, copy_to_cpu
from reagent_lite.training.trainer import check_divergence
from reagent_lite.training.transitions import TransitionTable, concatenate

_ROLLOUT_STEPS = 32  # of each environment between updates; n-step windows shorten at their end
_APE_X_EPSILON = 0.4


def train_in_environment(
    run: Run, env: str, pool: Pool, group: ProcessGroup, warm_up: Episodes
) -> dict[Checkpoint, float]:
    """Train, and choose the checkpoint that tested best. Returns each one's mean return."""
    recorder, recipe = Recorder(run), run.plan.recipes[0]
    with isolated_torch_state(recipe, group, run.encoder):
        learner = _Learner(recorder, pool, group)
        pool.start(partial(RolloutActor, env, run.plan, run.encoder))
        learner.train(warm_up)
    recorder.require_checkpoint()
    returns = {checkpoint: float(each.mean()) for checkpoint, each in learner.test_returns.items()}
    recorder.progress.chosen = max(returns, key=lambda each: (returns[each], each.step))
    recorder.progress.notes.append(
        "The checkpoints were tested in the environment. This report is of fresh episodes under "
        "the exported policy itself, so `logged` is its measured return."
    )
    recorder.save_progress(1, 0)
    return returns


class _Learner:
    def __init__(self, recorder: Recorder, pool: Pool, group: ProcessGroup) -> None:
        self._recorder, self._pool, self._plan = recorder, pool, recorder.run.plan
        plan, encoder = self._plan, recorder.run.encoder
        self._settings, self._recipe, self._scale = plan.settings, plan.recipes[0], plan.scale
        initial_weights = recorder.run.initial_weights()
        self._fine_tuning = initial_weights is not None
        self._trainer = make_trainer(
            plan, self._recipe, group, encoder=encoder, initial_weights=initial_weights
        )
        evenly_spaced = np.linspace(0, self._recipe.steps, self._settings.online.tests + 1)
        self._test_steps = deque(np.unique(evenly_spaced.astype(int))[1:].tolist())
        """The updates after which a test is still due. Training ends when there are none."""
        self._finished_returns: list[float] = []
        self._environment_steps, self._seconds_testing = 0, 0.0
        self._began = time.perf_counter()
        self.test_returns: dict[Checkpoint, Floats] = {}
        """The discounted return of each test episode."""

    def train(self, warm_up: Episodes) -> None:
        if self._fine_tuning:  # so that the run never exports a policy worse than its start
            self._test_policy()
        is_ppo = self._recipe.algorithm == "ppo"
        learn = self._learn_on_policy if is_ppo else self._replay_learner(warm_up)
        with progress_bar() as bar:
            task = bar.add_task(self._recipe.name, total=self._recipe.steps)
            while self._test_steps:
                learn()
                bar.update(task, completed=self._trainer.step)

    def _replay_learner(self, warm_up: Episodes) -> Callable[[], None]:
        """A function that adds a rollout to the replay buffer, and makes the updates it earns.

        An actor starts its next rollout only when its last is taken, which keeps the replay ratio.
        """
        options, trainer, plan = self._settings.online, self._trainer, self._plan
        discount = warm_up.discounts(self._settings.gamma, self._settings.time_unit)
        first = to_rollout(warm_up, plan, Inputs(plan.normalization), discount)
        window = SlidingWindow(
            first.table.to(trainer.group.device),
            options.replay_size,
            prioritized=self._recipe.prioritized,
        )
        rollouts = self._pool.stream(
            lambda index: self._rollout_call(self._exploration(index), _ROLLOUT_STEPS)
        )

        def learn() -> None:
            rollout = next(rollouts)
            window.add(self._receive(rollout), rollout.td_losses)
            due = int(self._environment_steps * options.replay_ratio) - trainer.step
            self._update(due, partial(trainer.train, window.replay), window.replay.table)

        return learn

    def _learn_on_policy(self) -> None:
        """One iteration of PPO: a rollout of every actor, and some epochs of updates on those."""
        options, trainer = self._settings.ppo, self._trainer
        rollouts = self._pool.map(
            [self._rollout_call(None, options.rollout_steps)] * self._pool.size
        )
        table = concatenate([self._receive(rollout) for rollout in rollouts])
        rows, device = len(table), table.reward.device
        one_step = trainer.bellman_targets(table, torch.arange(rows, device=device))
        targets = with_advantages(one_step, table, options.gae_lambda)
        batch_size = min(self._recipe.batch_size, rows)
        used = rows - rows % batch_size
        epochs = [torch.randperm(rows, device=device)[:used] for _ in range(options.epochs)]
        batches, first_step = torch.cat(epochs).view(-1, batch_size), trainer.step

        def train_block(updates: int) -> None:
            block: Tensor = batches[trainer.step - first_step :][:updates]
            trainer.train_on(table, block, targets[block.flatten()])

        self._update(len(batches), train_block, table)

    def _update(
        self, updates: int, train_block: Callable[[int], None], table: TransitionTable
    ) -> None:
        """Make these updates, or those that are left, and test the policy where that is due."""
        trainer, test_steps = self._trainer, self._test_steps
        goal = trainer.step + updates
        while test_steps and trainer.step < goal:
            train_block(min(self._recipe.block, min(goal, test_steps[0]) - trainer.step))
            if trainer.step == test_steps[0]:
                test_steps.popleft()
                if self._record_status(table):
                    self._test_policy()
                else:
                    test_steps.clear()

    def _weights(self) -> Tensors:
        return copy_to_cpu(self._trainer.algorithm.target.state_dict())

    def _rollout_call(self, exploration: Exploration | None, steps: int) -> ActorCall[Rollout]:
        weights = self._weights()
        return partial(RolloutActor.rollout, weights=weights, exploration=exploration, steps=steps)

    def _receive(self, rollout: Rollout) -> TransitionTable:
        self._scale = self._scale.widened(rollout.scale)
        self._finished_returns += rollout.returns
        self._environment_steps += rollout.steps
        return rollout.table.to(self._trainer.group.device)

    def _exploration(self, actor: int) -> Exploration:
        """Epsilon, or the noise on a continuous action.

        One actor's falls linearly. Several keep theirs, in a geometric series as in Ape-X.
        """
        options, recipe, actors = self._settings.online, self._recipe, self._pool.size
        start = options.epsilon_start
        if start is None and (self._fine_tuning or recipe.noisy):
            start = 0.1
        elif start is None:
            start = 1.0 if actors == 1 else _APE_X_EPSILON
        end = 0.0 if recipe.noisy else options.epsilon_end
        if actors == 1:
            progress = self._trainer.step / recipe.steps
            level = float(np.interp(progress, [0, options.epsilon_share], [start, end]))
        else:
            position = actor / (actors - 1)
            level = start ** (1 - position) * end**position
        if self._plan.normalization.inputs.action_space.finite:
            return Exploration(epsilon=level)
        return Exploration(noise=level)

    def _record_status(self, table: TransitionTable) -> bool:
        """Add to the learning curves. Returns False if training has diverged."""
        name, step = self._recipe.name, self._trainer.step
        status = check_divergence(self._trainer, table, self._scale)
        if status.divergence:
            self._recorder.record_divergence(name, step, status.divergence)
            self._recorder.save_progress(0, step)
            return False
        values = {"loss": status.loss, "mean_q": status.mean_q}
        if self._finished_returns:
            values["return_while_exploring"] = float(np.mean(self._finished_returns))
            self._finished_returns.clear()
        self._recorder.add_to_curves(name, step, values)
        # The speed stays out of the report, so that equal runs have equal reports.
        seconds = time.perf_counter() - self._began - self._seconds_testing
        steps = self._environment_steps
        speed = {"environment_steps": steps, "environment_steps_per_second": steps / seconds}
        self._recorder.add_to_tensorboard(name, step, speed)
        return True

    def _test_policy(self) -> None:
        """Play from the same start states each time, and save a checkpoint.

        The play is greedy, except that a policy that is served by sampling from it is tested so.
        """
        began, weights, recorder = time.perf_counter(), self._weights(), self._recorder
        exploration, curve = Exploration(epsilon=0), "greedy_return"
        if self._recipe.algorithm == "ppo" and self._plan.exploration.temperature:
            exploration, curve = self._plan.exploration, "served_return"
        test = partial(RolloutActor.test, weights=weights, exploration=exploration)
        counts = shares(self._settings.online.test_episodes, self._pool.size)
        calls = [
            partial(test, episodes=count, seed=self._settings.seed + 1 + 3 * index)
            for index, count in enumerate(counts)
        ]
        rewards = [episode for share in self._pool.map(calls) for episode in share]
        checkpoint = Checkpoint(recipe=self._recipe.name, step=self._trainer.step)
        gamma = self._settings.gamma
        discounted = [each @ gamma ** np.arange(len(each)) for each in rewards]
        self.test_returns[checkpoint] = np.array(discounted)
        mean_return = float(np.mean([each.sum() for each in rewards]))
        recorder.add_to_curves(checkpoint.recipe, checkpoint.step, {curve: mean_return})
        recorder.save_checkpoint(checkpoint, weights)
        recorder.save_progress(0, checkpoint.step)
        if not self._settings.online.actors:  # those on Ray finish their rollouts meanwhile
            self._seconds_testing += time.perf_counter() - began
