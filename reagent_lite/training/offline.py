"""The offline training loop, as every rank runs it.

Training proceeds in segments. Each is seeded by its position in the run and ends in a saved state,
so a resumed run repeats exactly what an uninterrupted one does. The ranks either share each
batch of one recipe after another, or take the recipes in rounds, each with networks of its own.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from reagent_lite.console import progress_bar
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.algorithms import make_algorithm
from reagent_lite.training.cuda_graphs import CapturedBlock, can_capture
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs
from reagent_lite.training.loader import Loader, SplitDataset
from reagent_lite.training.plan import Checkpoint, Plan
from reagent_lite.training.policy import ensemble_weights
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.recorder import Recorder
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.run import Run, Tensors, copy_to_cpu
from reagent_lite.training.trainer import Status, Trainer, check_divergence


@dataclass(frozen=True)
class _Job:
    """What rank 0 reads from the run's folder and sends to the other ranks."""

    plan_json: str
    initial_weights: Tensors | None
    recipe_index: int
    step: int
    resume_state: Tensors


@dataclass(frozen=True)
class _Segment:
    """What some updates of one network leave for rank 0 to record."""

    recipe: str
    step: int
    status: Status
    updates_per_second: float
    state: Tensors
    """To resume from. It is empty after a divergence."""
    weights: Tensors | None = None
    """The target network's, if this step is a checkpoint."""


def train_main_rank(
    run: Run,
    data: SplitDataset,
    group: ProcessGroup,
    on_checkpoint: Callable[[Checkpoint], None] | None = None,
) -> None:
    """Train the recipes that the run has not finished, and record the results in it."""
    recorder = Recorder(run, on_checkpoint)
    job = _Job(
        run.plan.model_dump_json(),
        run.initial_weights(),
        recorder.progress.recipe,
        recorder.progress.step,
        recorder.resume_state,
    )
    group.broadcast_object(job)
    _Loop(run.plan, data, group, run.encoder, recorder).train(job)
    recorder.require_checkpoint()


def train_worker_rank(logs: LogSource, group: ProcessGroup, encoder: EncoderFactory | None) -> None:
    """Train on this rank's shard, by the plan that rank 0 sends."""
    job: _Job | None = group.broadcast_object(None)
    assert job is not None
    plan = Plan.model_validate_json(job.plan_json)
    with open_transitions(logs, plan.settings) as transitions:
        if plan.trained_on and plan.trained_on.fingerprint != transitions.manifest.fingerprint:
            raise InputError(
                f"Rank {group.rank} was given other data than rank 0. Give all ranks the same path."
            )
        dataset = Dataset(transitions)
        data = SplitDataset(dataset, split_episodes(dataset, plan.settings.split))
        _Loop(plan, data, group, encoder, recorder=None).train(job)


class _Loop:
    def __init__(
        self,
        plan: Plan,
        data: SplitDataset,
        group: ProcessGroup,
        encoder: EncoderFactory | None,
        recorder: Recorder | None,
    ) -> None:
        self._plan, self._settings = plan, plan.settings
        self._group, self._encoder, self._recorder = group, encoder, recorder
        self._sharing = group if plan.parallel == "data" else ProcessGroup(device=group.device)
        """The ranks that share each of this one's batches."""
        self._loader = Loader(data, plan, self._sharing)

    def train(self, job: _Job) -> None:
        recipes = len(self._plan.recipes)
        at_once = 1 if self._plan.parallel == "data" else self._group.size
        for first in range(job.recipe_index, recipes, at_once):
            indices = range(first, min(first + at_once, recipes))
            if self._plan.parallel == "data":
                self._train_together(first, job)
            else:
                self._train_apart(indices, job)
            if self._recorder:
                self._recorder.save_progress(indices.stop, 0)
            job = replace(job, step=0, resume_state={})

    def _train_together(self, index: int, job: _Job) -> None:
        with closing(self._segments(index, 0, job)) as segments:
            for segment in segments:
                if self._recorder:
                    self._record([segment])
                    if segment.state:
                        self._recorder.save_progress(index, segment.step, segment.state)

    def _train_apart(self, indices: range, job: _Job) -> None:
        """One round. The ranks meet only to save their states, as one, where a run can resume."""
        recipes, rank = self._plan.recipes, self._group.rank
        networks = [
            (index, member) for index in indices for member in range(recipes[index].members)
        ]
        prefix, every = f"{rank}/", self._settings.training.checkpoint_every
        own_state = {
            name.removeprefix(prefix): tensor
            for name, tensor in job.resume_state.items()
            if name.startswith(prefix)
        }
        last_step = max(recipes[index].steps for index in indices)
        with ExitStack() as stack:
            segments: Iterator[_Segment] = iter(())
            # In a resumed round, a network with no state has finished or diverged.
            if rank < len(networks) and (own_state or job.step == 0):
                own = self._segments(*networks[rank], replace(job, resume_state=own_state))
                segments = stack.enter_context(closing(own))
            for meeting in range(job.step + every, last_step + every, every):
                done = []
                for segment in segments:
                    done.append(segment)
                    if segment.step == meeting:
                        break
                self._record_round(indices.start, meeting, self._group.gather(done))

    def _record_round(self, first: int, step: int, by_rank: list[list[_Segment]]) -> None:
        if self._recorder is None:
            return
        by_recipe_and_step = defaultdict(list)
        state: Tensors = {}
        for rank, segments in enumerate(by_rank):
            for segment in segments:
                by_recipe_and_step[segment.recipe, segment.step].append(segment)
            if segments and segments[-1].step == step:
                state |= {f"{rank}/{name}": each for name, each in segments[-1].state.items()}
        for (recipe, _), members in by_recipe_and_step.items():
            if recipe not in self._recorder.progress.stopped:
                self._record(members)
        self._recorder.save_progress(first, step, state)

    def _record(self, members: list[_Segment]) -> None:
        """The same segment of each member of a recipe. If one has diverged, the recipe stops."""
        recorder, name, step = self._recorder, members[0].recipe, members[0].step
        assert recorder is not None
        status = Status.of_all([member.status for member in members])
        if status.divergence:
            recorder.record_divergence(name, step, status.divergence)
            return
        recorder.add_to_curves(name, step, {"loss": status.loss, "mean_q": status.mean_q})
        # The speed stays out of the report, so that equal runs have equal reports.
        speed = members[0].updates_per_second
        recorder.add_to_tensorboard(name, step, {"updates_per_second": speed})
        if weights := [member.weights for member in members if member.weights is not None]:
            recorder.save_checkpoint(Checkpoint(recipe=name, step=step), ensemble_weights(weights))

    def _segments(self, index: int, member: int, job: _Job) -> Generator[_Segment, None, None]:
        """Train one network of a recipe, from the job's state if it has one."""
        recipe, group = self._plan.recipes[index], self._sharing
        with isolated_torch_state(recipe, group, self._encoder):
            trainer = make_trainer(
                self._plan,
                recipe,
                group,
                encoder=self._encoder,
                initial_weights=job.initial_weights,
                data_share=self._loader.data_share,
                member=member,
            )
            if job.resume_state:
                trainer.step = job.step
                trainer.load_state_dict(job.resume_state)
            priorities = job.resume_state.get(f"priorities.{group.rank}")
            yield from self._train_recipe(trainer, (index, group.rank + member), priorities)

    def _train_recipe(
        self, trainer: Trainer, entropy: tuple[int, int], priorities: torch.Tensor | None
    ) -> Iterator[_Segment]:
        recipe, options, group = trainer.recipe, self._settings.training, self._sharing
        steps_per_buffer = self._loader.steps_per_buffer(recipe)
        segment_ends = {
            *self._checkpoint_steps(trainer),
            *range(0, recipe.steps, options.checkpoint_every),
            *range(0, recipe.steps, steps_per_buffer),
        }
        replay = captured = None
        with progress_bar(visible=self._group.is_main) as bar:
            task = bar.add_task(recipe.name, total=recipe.steps, completed=trainer.step)
            for end in sorted(end for end in segment_ends if end > trainer.step):
                if replay is None or trainer.step % steps_per_buffer == 0:
                    replay = captured = None  # frees the old buffer before the new one is read
                    replay = ReplayBuffer(
                        self._loader.load(recipe, trainer.step // steps_per_buffer),
                        prioritized=recipe.prioritized,
                    )
                    if trainer.step == 0:
                        trainer.algorithm.start(replay.table, group)
                    if priorities is not None:
                        replay.priorities = priorities.to(group.device)
                    if options.cuda_graphs and can_capture(trainer, replay.table):
                        captured = CapturedBlock(trainer, replay)
                seed_torch(self._settings.seed, *entropy, end)
                began, updates = time.perf_counter(), end - trainer.step
                while (remaining := end - trainer.step) > 0:
                    if captured and remaining >= recipe.block:
                        captured.train()
                    else:
                        trainer.train(replay, min(remaining, recipe.block))
                    bar.update(task, completed=trainer.step)
                segment = self._end_segment(trainer, replay, updates, began)
                yield segment
                if segment.status.divergence:
                    return

    def _end_segment(
        self, trainer: Trainer, replay: ReplayBuffer, updates: int, began: float
    ) -> _Segment:
        """Check the model, and copy what is to be saved."""
        name, step, group = trainer.recipe.name, trainer.step, self._sharing
        status = check_divergence(trainer, replay.table, self._plan.scale)
        speed = updates / (time.perf_counter() - began)  # only now has a GPU caught up
        if status.divergence:
            return _Segment(name, step, status, speed, state={})
        if step == trainer.recipe.steps:
            tables = self._loader.epoch(trainer.recipe, replay.table)
            trainer.algorithm.finish(replay.table, tables, group)
        state, weights = trainer.state_dict(), None
        if replay.priorities is not None:
            for rank, priorities in enumerate(group.gather(replay.priorities.cpu())):
                state[f"priorities.{rank}"] = priorities
        if step in self._checkpoint_steps(trainer):
            weights = copy_to_cpu(trainer.algorithm.target.state_dict())
        return _Segment(name, step, status, speed, copy_to_cpu(state), weights)

    def _checkpoint_steps(self, trainer: Trainer) -> set[int]:
        """After all the updates, after half of them, after a quarter, and so on."""
        count = self._settings.training.candidates if trainer.algorithm.has_early_checkpoints else 1
        return {max(1, trainer.recipe.steps // 2**halvings) for halvings in range(count)}


def make_trainer(
    plan: Plan,
    recipe: Recipe,
    group: ProcessGroup,
    *,
    encoder: EncoderFactory | None = None,
    initial_weights: Tensors | None = None,
    data_share: float = 1.0,
    member: int = 0,
) -> Trainer:
    """A trainer with seeded weights, or with those of an earlier run."""
    seed_torch(plan.settings.seed + member * 2**32)  # no other run has that seed
    algorithm = make_algorithm(Inputs(plan.normalization), recipe, plan.scale, encoder)
    if initial_weights is not None:
        # Not strict: noisy layers and BCQ's imitation model may exist in only one of the runs.
        for network in (algorithm.online, algorithm.target):
            network.load_state_dict(initial_weights, strict=False)
    trainer = Trainer(algorithm, group, data_share)
    for tensor in trainer.state_dict().values():  # one seed may differ between machines
        group.broadcast(tensor)
    return trainer


def seed_torch(*entropy: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


@contextmanager
def isolated_torch_state(
    recipe: Recipe, group: ProcessGroup, encoder: EncoderFactory | None
) -> Iterator[None]:
    """Set torch's threads for this recipe, then restore the caller's threads and random state."""
    threads = torch.get_num_threads()
    # Waking a second thread costs more than it saves on a small matrix product.
    largest_product = group.local_batch_size(recipe.batch_size) * max(recipe.hidden) ** 2
    if largest_product < 2**23 and encoder is None:
        torch.set_num_threads(1)
    # Adam's averages for idle units decay into denormal numbers, which CPUs handle slowly.
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng([group.device] if group.device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
