"""The offline training loop, as every rank runs it.

It goes in stretches. Each is seeded by its place in the run and ends in a saved state, so a run
that is resumed repeats exactly what an unbroken one does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from reagent_lite.console import progress_bar
from reagent_lite.training.devices import Team
from reagent_lite.training.feed import Feed
from reagent_lite.training.graphs import CapturedBlock, use_graphs
from reagent_lite.training.health import examine
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.journal import Journal
from reagent_lite.training.model import make_learner
from reagent_lite.training.plan import Checkpoint, Plan
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.replay import Replay
from reagent_lite.training.run import Tensors
from reagent_lite.training.updater import Updater


def train(plan: Plan, feed: Feed, team: Team, journal: Journal | None) -> None:
    """Train each recipe that is not yet done. Only the leader has a journal."""
    position = None
    if journal:
        position = (
            journal.progress.recipe,
            journal.progress.step,
            journal.state,
            journal.run.start(),
        )
    shared = team.from_leader(position)
    assert shared is not None
    first, step, state, start = shared
    for number in range(first, len(plan.recipes)):
        recipe = plan.recipes[number]
        with own_torch_state(recipe, team):
            updater = new_updater(plan, recipe, feed.inputs, team, feed.share, start)
            if number == first and state:
                updater.step = step
                for name, tensor in updater.tensors.items():
                    tensor.copy_(state[name])
            priorities = state.get(f"priorities.{team.rank}") if number == first else None
            _train_recipe(plan, number, feed, updater, priorities, journal)
        if journal:
            journal.save(number + 1, 0)


def new_updater(
    plan: Plan, recipe: Recipe, inputs: Inputs, team: Team, share: float, start: Tensors | None
) -> Updater:
    seed_torch(plan.settings.seed)
    learner = make_learner(inputs, recipe, plan.scale)
    if start is not None:
        # Noisy layers have weights that an offline run lacks.
        for network in (learner.trained, learner.averaged):
            network.load_state_dict(start, strict=False)
    updater = Updater(learner, team, share)
    for name in ("trained", "averaged"):  # machines that differ may not draw the same numbers
        updater.tensors[name].copy_(team.from_leader(updater.tensors[name].cpu()))
    return updater


def candidate_steps(steps: int, count: int) -> set[int]:
    return {max(1, steps >> halvings) for halvings in range(count)}


def _train_recipe(
    plan: Plan,
    number: int,
    feed: Feed,
    updater: Updater,
    priorities: torch.Tensor | None,
    journal: Journal | None,
) -> None:
    recipe, team, settings = updater.recipe, updater.team, plan.settings
    candidates = candidate_steps(recipe.steps, settings.training.candidates)
    per_fill, every = feed.steps_per_fill(recipe), settings.training.checkpoint_every
    stops = candidates | {*range(0, recipe.steps, every), *range(0, recipe.steps, per_fill)}
    graphs = settings.training.cuda_graphs and use_graphs(updater, feed.inputs)
    replay = captured = None
    with progress_bar(visible=team.leads) as bar:
        task = bar.add_task(recipe.name, total=recipe.steps, completed=updater.step)
        for stop in sorted(stop for stop in stops if stop > updater.step):
            if replay is None or updater.step % per_fill == 0:
                replay = captured = None  # frees the old buffer before the new one is read
                data = feed.fill(recipe, updater.step // per_fill)
                replay = Replay(data, prioritized=recipe.prioritized)
                del data
                if priorities is not None:
                    replay.priorities = priorities.to(team.device)
                if graphs:
                    captured = CapturedBlock(updater, replay)
            seed_torch(settings.seed, number, team.rank, stop)
            began, first = time.perf_counter(), updater.step
            while (left := stop - updater.step) > 0:
                if captured and left >= recipe.block:
                    captured.run()
                else:
                    updater.run(replay, min(left, recipe.block))
                bar.update(task, completed=updater.step)
            health = examine(updater, replay.data, plan.scale)
            if health.problem:
                if journal:
                    journal.stop(recipe.name, stop, health.problem)
                return
            state = _resumable_state(updater, replay)
            if journal:
                journal.plot(recipe.name, stop, {"loss": health.loss, "mean_q": health.mean_value})
                journal.time(recipe.name, stop, (stop - first) / (time.perf_counter() - began))
                if stop in candidates:
                    weights = updater.learner.averaged.state_dict()
                    journal.keep(Checkpoint(recipe=recipe.name, step=stop), weights)
                journal.save(number, stop, state)


def _resumable_state(updater: Updater, replay: Replay) -> Tensors:
    state = dict(updater.tensors)
    if replay.priorities is not None:
        for rank, priorities in enumerate(updater.team.gather(replay.priorities.cpu())):
            state[f"priorities.{rank}"] = priorities
    return state


def seed_torch(*place: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))


@contextmanager
def own_torch_state(recipe: Recipe, team: Team) -> Iterator[None]:
    """Set the threads for this recipe, and leave the caller's threads and generator as they are."""
    threads = torch.get_num_threads()
    # Waking a second thread costs more than it saves on a small product.
    small = team.part_of(recipe.batch_size) * max(recipe.hidden) ** 2 < 2**23
    torch.set_num_threads(1 if small else threads)
    # Adam's averages for idle units decay into denormal numbers, which CPUs handle slowly.
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
