"""The step of a run with `constraints` between choosing a checkpoint and exporting it."""

import logging
from dataclasses import dataclass, field

from reagent_lite.arrays import Bools
from reagent_lite.budgets.fitting import CURVE_SHARES, Budget
from reagent_lite.console import stage
from reagent_lite.cpe.budget import release_memory, rows_for_models
from reagent_lite.cpe.report import TradeOff
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.loader import SplitDataset
from reagent_lite.training.plan import Checkpoint, Plan
from reagent_lite.training.run import Run

_log = logging.getLogger(__name__)
_MAX_ROWS = 200_000


@dataclass(frozen=True)
class Budgeting:
    """What the report says of the search."""

    trade_offs: dict[str, list[TradeOff]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def keep_limits(run: Run, data: SplitDataset) -> Budgeting:
    """Find the multipliers of the chosen checkpoint, and store them in the run.

    If BCQ's filter leaves that checkpoint no action that is cheap enough, another is chosen.
    """
    plan = run.plan
    if not plan.settings.constraints:
        return Budgeting()
    _log.info("Searching for the multipliers of %s.", ", ".join(plan.settings.constraints))
    episodes, validation = read_for_search(plan, data)

    def search(checkpoint: Checkpoint) -> Budget:
        return Budget(run.policy(checkpoint), plan, episodes, validation)

    notes, checkpoint = [], run.checkpoint()
    with stage("Budgets"):
        budget = search(checkpoint)
        if budget.broken and (other := _without_filter(run, checkpoint)):
            unfiltered = search(other)
            if not unfiltered.broken:
                notes.append(
                    f"{checkpoint.name} keeps too near the behavior policy to meet the limits, so "
                    f"{other.name} was chosen."
                )
                checkpoint, budget = other, unfiltered
        run.save_pricing(checkpoint, budget.pricing, budget.exploration.tie_temperature)
        run.save_choice(checkpoint)
        trade_offs = budget.trade_offs()
    for name, mean in budget.broken.items():
        notes.append(
            f"No policy was found that keeps {name!r} within {plan.settings.constraints[name]:g} a "
            f"decision. The exported one comes nearest, with about {mean:.3g}, which includes what "
            "its exploration adds."
        )
    for note in notes:
        _log.warning(note)
    return Budgeting(trade_offs, notes)


def read_for_search(plan: Plan, data: SplitDataset) -> tuple[Episodes, Bools]:
    """Validation and training episodes, and which are the first kind.

    The validation episodes alone would leave a metric's mean uncertain by most of its tolerance.
    """
    dataset = data.dataset
    release_memory()
    # Beside the curve's policies there are the search's own predictions and cells.
    policies = 3 * len(CURVE_SHARES)
    fitting = rows_for_models(dataset, plan.normalization, policies, plan.settings.memory_gb)
    rows = min(_MAX_ROWS, fitting)
    validation = dataset.sample(data.parts.validation, rows // 2)
    used = validation | dataset.sample(data.parts.train, max(rows - dataset.rows(validation), 1))
    return to_episodes(dataset.read(used), plan.normalization.inputs), validation[used]


def _without_filter(run: Run, chosen: Checkpoint) -> Checkpoint | None:
    """The preferred checkpoint that has no BCQ filter, if the chosen one has one."""

    def is_filtered(checkpoint: Checkpoint) -> bool:
        return run.plan.recipe(checkpoint.recipe).filter_threshold is not None

    if not is_filtered(chosen):
        return None
    return next((each for each in run.checkpoints_by_preference() if not is_filtered(each)), None)
