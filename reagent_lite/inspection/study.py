"""One look at the logs: fit the models, and follow the action's effects to the reward."""

from dataclasses import dataclass

import numpy as np

from reagent_lite.arrays import Bools
from reagent_lite.inspection.actions import Actions, Logger
from reagent_lite.inspection.design import (
    ENDING,
    LATER_REWARDS,
    NEXT_REWARD,
    OUTCOMES,
    REWARD,
    Design,
)
from reagent_lite.inspection.effects import Effects, estimate_logger, foreteller, measure_effects
from reagent_lite.inspection.findings import Verdict
from reagent_lite.inspection.influence import Influence
from reagent_lite.inspection.model import HeldOut
from reagent_lite.inspection.statistics import centered


@dataclass(frozen=True)
class Study:
    design: Design
    logger: Logger
    foreteller: int | None
    """A block that predicts the action where the logged propensities say that nothing can."""
    world: HeldOut
    effects: Effects
    influence: Influence
    moved: Bools
    """[blocks]: the action changes it."""
    downstream: Bools
    """[blocks]: it is moved, or follows one that is."""
    matters_to: Bools
    """[2]: the reward, and the ending, depend on what is downstream."""
    only_a_sign: bool
    """They seem to, but moving it has no such effect."""

    @property
    def changes_later_rewards(self) -> bool:
        return bool(self.effects.found[[NEXT_REWARD, LATER_REWARDS]].any())

    @property
    def verdict(self) -> Verdict:
        if not self.design.earns:
            return "no_signal"
        through_state = self.matters_to.any() and not self.only_a_sign
        if through_state or self.changes_later_rewards or self.effects.found[ENDING]:
            return "sequential"
        return "bandit" if self.effects.found[REWARD] else "no_signal"


def study(
    design: Design,
    left_out: Bools,
    actions: Actions,
    logged: Logger | None,
    rng: np.random.Generator,
) -> Study:
    """The blocks that are `left_out` are predicted, but predict nothing."""
    design = design.blind_to(left_out)
    culprit = foreteller(design, actions, logged) if logged else None
    logger = logged if logged and culprit is None else estimate_logger(design, actions)
    # However many features there are, the reward and the ending keep a fair part of the network.
    importance = np.ones(design.targets.shape[1], np.float32)
    importance[[REWARD, ENDING]] = max(design.blocks / 4, 2)
    importance /= np.sqrt(design.blocks + OUTCOMES)
    problem = design.inputs, design.targets, design.clusters
    baseline = HeldOut(*problem, importance=importance).mean()
    world = HeldOut(*problem, actions=centered(actions.taken), importance=importance)
    effects = measure_effects(design, actions, logger, baseline, world)
    influence = Influence(design, actions, world, rng)

    moved = effects.found[OUTCOMES:] & ~left_out
    downstream, matters_to = _follow(moved, left_out, influence)
    only_a_sign = bool(
        matters_to.any()
        and influence.only_a_sign(moved, logger)[[REWARD, ENDING]][matters_to].all()
    )
    return Study(
        design,
        logger,
        culprit,
        world,
        effects,
        influence,
        moved,
        downstream,
        matters_to,
        only_a_sign,
    )


def _follow(moved: Bools, left_out: Bools, influence: Influence) -> tuple[Bools, Bools]:
    """Add the blocks that follow the moved ones, until the reward or the ending does, or none."""
    downstream, following = np.zeros_like(moved), moved
    while following.any():
        downstream = downstream | following
        reached = influence.reached_by(downstream)
        if (matters_to := reached[[REWARD, ENDING]]).any():
            return downstream, matters_to
        following = reached[OUTCOMES:] & ~left_out & ~downstream
    return downstream, np.zeros(2, dtype=bool)
