"""What features matter to, by the held-out model of what follows a state and an action."""

import numpy as np

from reagent_lite.arrays import Bools
from reagent_lite.inspection.actions import Actions, Logger
from reagent_lite.inspection.design import ENDING, LATER_REWARDS, OUTCOMES, REWARD, Design
from reagent_lite.inspection.model import HeldOut
from reagent_lite.inspection.statistics import Matrix, Means, unexplained, z_needed

_LEAST_FOR_OUTCOME = 5e-4
_LEAST_FOR_FEATURE = 5e-3


class Influence:
    def __init__(
        self, design: Design, actions: Actions, world: HeldOut, rng: np.random.Generator
    ) -> None:
        self._design, self._actions, self._world = design, actions, world
        self._known = ~np.isnan(design.targets)
        self._error = np.where(self._known, design.targets - world.mean(), 0)
        self._shuffle = rng.permutation(len(self._error))

    def importance(self) -> Means:
        """[features]: the share of variance that is lost by shuffling each, averaged over those
        of the reward, the ending and the later rewards that vary."""
        design = self._design
        counted = [
            each for each in (REWARD, ENDING, LATER_REWARDS) if design.targets[:, each].any()
        ]
        lost = np.zeros((len(self._error), len(design.features)), np.float32)
        for block in range(len(design.features) if counted else 0):
            columns = np.arange(*design.edges[block : block + 2])
            values = design.inputs[:, columns]
            move = self._world.response(columns, values[self._shuffle] - values, slice(OUTCOMES))
            lost[:, block] = _loss(move[:, counted], self._error[:, counted]).mean(axis=1)
        return design.clusters.means(lost)

    def reached_by(self, blocks: Bools) -> Bools:
        """The outcomes, then the blocks, that depend on these blocks, given all else.

        Only what the other inputs and the action do not tell of them is shuffled, so a feature
        gets no credit for resembling one that matters.
        """
        design = self._design
        columns = design.columns(blocks)
        given = np.hstack([design.inputs[:, design.columns(~blocks)], self._actions.taken])
        own = unexplained(design.inputs[:, columns], given)
        move = self._world.response(columns, own[self._shuffle] - own) * self._known
        lost = design.clusters.means(design.totals(_loss(move, self._error)))
        is_outcome = np.arange(len(lost.value)) < OUTCOMES
        needed = np.where(is_outcome, z_needed(2), z_needed(design.blocks))
        least = np.where(is_outcome, _LEAST_FOR_OUTCOME, _LEAST_FOR_FEATURE)
        reached: Bools = (lost.z > needed) & (lost.value > least)
        return reached

    def only_a_sign(self, blocks: Bools, logger: Logger) -> Bools:
        """[OUTCOMES]: moving these blocks does not bring about what they predict.

        A count of past clicks predicts clicks because it reveals the user, and an action that
        raises it changes nobody. The model then expects a gain from the part of the next state
        that the action's surprise caused, and its error cancels that gain.
        """
        design, world = self._design, self._world
        columns = design.columns(blocks)
        caused = world.mean() - world.mean(logger.expected - self._actions.taken.mean(axis=0))
        caused = caused[:, OUTCOMES + columns] * design.change_scale[columns].astype(np.float32)
        caused = np.roll(caused * design.has_next_row[:, None], 1, axis=0)
        expected = (
            world.response(columns, caused, slice(OUTCOMES))
            - world.response(columns, -caused, slice(OUTCOMES))
        ) / 2
        weighted = expected * np.roll(logger.weight, 1, axis=0)
        cancelled = design.clusters.means(-weighted * self._error[:, :OUTCOMES])
        gain = (weighted * expected).mean(axis=0)
        refuted: Bools = (cancelled.z > z_needed(2)) & (cancelled.value > 0.6 * gain)
        return refuted


def _loss(move: Matrix, error: Matrix) -> Matrix:
    """Half the growth of the squared error: a shuffled value is off twice as far as the mean."""
    grown: Matrix = move * (move / 2 - error)
    return grown
