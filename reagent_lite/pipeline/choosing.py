"""Choosing among a run's checkpoints, by CPE on the validation episodes."""

from collections.abc import Sequence

import numpy as np

from reagent_lite.cpe.selection import Score, score_policies
from reagent_lite.data.convert import to_episodes
from reagent_lite.pipeline.planning import Data
from reagent_lite.training.plan import Checkpoint, Progress
from reagent_lite.training.run import Run

_MAX_ROWS = 200_000  # the choice gains little from more, and each policy is scored on them all


def in_order_of_preference(run: Run, progress: Progress) -> list[Checkpoint]:
    """The order that stands without evidence: the longest trained first, by recipe.

    A recipe that later diverged was already on its way, so it counts only if all of them did.
    """
    sound = [each for each in progress.checkpoints if each.recipe not in progress.stopped]
    names = [recipe.name for recipe in run.plan.recipes]

    def place(checkpoint: Checkpoint) -> tuple[float, int]:
        done = checkpoint.step / run.plan.recipe(checkpoint.recipe).steps
        return -done, names.index(checkpoint.recipe)

    return sorted(sound or progress.checkpoints, key=place)


def score_checkpoints(checkpoints: Sequence[tuple[Run, Checkpoint]], data: Data) -> list[Score]:
    """The runs share their inputs and what is estimated. The test episodes play no part."""
    run = checkpoints[0][0]
    dataset, settings = data.dataset, run.plan.settings
    rows = min(_MAX_ROWS, dataset.rows_that_fit(settings.memory_gb))
    scored = dataset.sample(data.parts.validation, rows // 2)
    used = scored | dataset.sample(data.parts.train, max(rows - dataset.rows(scored), 1))
    normalization = run.plan.normalization
    episodes = to_episodes(dataset.read(used), normalization.inputs)
    policies = [
        own.policy(checkpoint).action_probabilities(
            episodes.states, episodes.choices, own.plan.exploration
        )
        for own, checkpoint in checkpoints
    ]
    return score_policies(episodes, np.asarray(scored[used]), policies, normalization, settings)
