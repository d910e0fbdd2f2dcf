"""The offline training loop, as every rank runs it.

Training proceeds in segments. Each is seeded by its position in the run and ends in a saved state,
so a resumed run repeats exactly what an uninterrupted one does.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from reagent_lite.console import progress_bar
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.algorithms import make_algorithm
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.layers import Inputs, RecurrentEncoder
from reagent_lite.training.loader import Loader, SplitDataset
from reagent_lite.training.plan import Checkpoint, Plan
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.recorder import Recorder
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.run import Run, Tensors
from reagent_lite.training.trainer import Trainer, check_divergence

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """What rank 0 reads from the run's folder and sends to the other ranks."""

    plan_json: str
    initial_weights: Tensors | None
    recipe_index: int
    step: int
    resume_state: Tensors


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
        self._loader = Loader(data, plan, group)

    def train(self, job: _Job) -> None:
        for index in range(job.recipe_index, len(self._plan.recipes)):
            recipe = self._plan.recipes[index]
            with isolated_torch_state(recipe, self._group, self._encoder):
                trainer = make_trainer(
                    self._plan,
                    recipe,
                    self._group,
                    encoder=self._encoder,
                    initial_weights=job.initial_weights,
                    data_share=self._loader.data_share,
                )
                priorities = None
                if index == job.recipe_index and job.resume_state:
                    trainer.step = job.step
                    trainer.load_state_dict(job.resume_state)
                    priorities = job.resume_state.get(f"priorities.{self._group.rank}")
                self._train_recipe(index, trainer, priorities)
            if self._recorder:
                self._recorder.save_progress(index + 1, 0)

    def _train_recipe(self, index: int, trainer: Trainer, priorities: torch.Tensor | None) -> None:
        recipe, options = trainer.recipe, self._settings.training
        steps_per_buffer = self._loader.steps_per_buffer(recipe)
        segment_ends = {
            *self._checkpoint_steps(trainer),
            *range(0, recipe.steps, options.checkpoint_every),
            *range(0, recipe.steps, steps_per_buffer),
        }
        use_graphs = options.cuda_graphs and _can_capture(trainer, self._loader.inputs)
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
                        trainer.algorithm.start(replay.table, self._group)
                    if priorities is not None:
                        replay.priorities = priorities.to(self._group.device)
                    if use_graphs:
                        captured = _CapturedBlock(trainer, replay)
                seed_torch(self._settings.seed, index, self._group.rank, end)
                began, updates = time.perf_counter(), end - trainer.step
                while (remaining := end - trainer.step) > 0:
                    if captured and remaining >= recipe.block:
                        captured.train()
                    else:
                        trainer.train(replay, min(remaining, recipe.block))
                    bar.update(task, completed=trainer.step)
                if not self._end_segment(index, trainer, replay, updates, began):
                    return

    def _end_segment(
        self, index: int, trainer: Trainer, replay: ReplayBuffer, updates: int, began: float
    ) -> bool:
        """Check the model and save the state. Returns False if the recipe has diverged."""
        recorder, name, step = self._recorder, trainer.recipe.name, trainer.step
        speed = updates / (time.perf_counter() - began)
        status = check_divergence(trainer, replay.table, self._plan.scale)
        if status.divergence:
            if recorder:
                recorder.record_divergence(name, step, status.divergence)
            return False
        if step == trainer.recipe.steps:
            tables = self._loader.epoch(trainer.recipe, replay.table)
            trainer.algorithm.finish(replay.table, tables, self._group)
        state = trainer.state_dict()
        if replay.priorities is not None:
            for rank, priorities in enumerate(self._group.all_gather(replay.priorities.cpu())):
                state[f"priorities.{rank}"] = priorities
        if recorder:
            recorder.add_to_curves(name, step, {"loss": status.loss, "mean_q": status.mean_q})
            # The speed stays out of the report, so that equal runs have equal reports.
            recorder.add_to_tensorboard(name, step, {"updates_per_second": speed})
            if step in self._checkpoint_steps(trainer):
                weights = trainer.algorithm.target.state_dict()
                recorder.save_checkpoint(Checkpoint(recipe=name, step=step), weights)
            recorder.save_progress(index, step, state)
        return True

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
) -> Trainer:
    """A trainer with seeded weights, or with those of an earlier run."""
    seed_torch(plan.settings.seed)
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


def _can_capture(trainer: Trainer, inputs: Inputs) -> bool:
    group, recipe = trainer.group, trainer.recipe
    if group.device.type != "cuda":
        return False
    if group.size > 1:
        obstacle = "several GPUs"
    elif inputs.candidate is not None:
        obstacle = "parametric actions, whose batches differ in shape"
    elif trainer.algorithm.online.encoder is not None:
        obstacle = "a custom encoder, whose Python code a graph would skip"
    elif isinstance(trainer.algorithm.online.history, RecurrentEncoder):
        obstacle = "history.encoder=gru"
    elif recipe.algorithm == "td3" and recipe.block % 2 == 1:
        obstacle = "TD3 and an odd training.block"
    else:
        return True
    if group.is_main:
        _log.info("CUDA graphs are not used with %s.", obstacle)
    return False


class _CapturedBlock:
    """A block of updates as one CUDA graph, since kernel launches dominate small networks.

    It is valid for as long as the trainer and the replay buffer keep their tensors.
    """

    def __init__(self, trainer: Trainer, replay: ReplayBuffer) -> None:
        self._trainer = trainer
        self._updates = trainer.recipe.block
        changed = [*trainer.state_dict().values(), trainer.loss_totals]
        if replay.priorities is not None:
            changed.append(replay.priorities)
        before = [tensor.clone() for tensor in changed]
        step, trainer.step = trainer.step, 0  # the same graph, wherever a run is resumed
        # Libraries allocate their workspaces on first use, which cannot happen during a capture.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                trainer.run_block(replay, self._updates)
        torch.cuda.current_stream().wait_stream(warm_up)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            trainer.run_block(replay, self._updates)
        trainer.step = step
        for tensor, saved in zip(changed, before, strict=True):
            tensor.copy_(saved)

    def train(self) -> None:
        """The same as `Trainer.train`, for a whole block."""
        self._trainer.apply_schedule()
        self._graph.replay()
        self._trainer.step += self._updates
