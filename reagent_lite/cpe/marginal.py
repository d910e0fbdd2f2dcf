"""Marginal importance weights, and their correction for hidden state.

A per-decision weight is a product over all earlier steps, so it collapses for a policy that is far
from the behavior policy. If the features are a Markov state, that product can be replaced by its
mean in the row's state, the density ratio (Liu, Li, Tang and Zhou 2018). If they are not, earlier
actions matter in ways that the state does not show. The memory weights put each earlier step's
ratio back to first order: as a sum, whose variance grows only linearly with the lags.
"""

from dataclasses import dataclass
from functools import cached_property

from reagent_lite.arrays import Floats
from reagent_lite.cpe.weights import Trajectories


@dataclass(frozen=True)
class MarginalWeights:
    trajectories: Trajectories
    step_ratio: Floats
    """[N]: the target policy's probability of the logged action, over the behavior policy's."""
    state_ratio: Floats
    """[N]: the target policy's discounted visits to the row's state, over the logged visits."""

    @cached_property
    def plain(self) -> Floats:
        """[N]: the weights that are right for a Markov state."""
        return self.state_ratio * self.step_ratio

    def memory(self, lags: int) -> Floats:
        """[N]: what the actions of so many earlier steps add to the plain weights.

        The product can be expanded at either end: `forward` is in the states where the policy
        takes the earlier action, and `backward` in those where its effect is felt. A hidden type
        makes one overshoot where the other falls short, so this is their mean.
        """
        layout = self.trajectories
        # A row receives weight from the row before it, and an episode starts with a weight of 1.
        # Given a Markov state, the mean of what it receives is its density ratio.
        surplus = layout.previous(layout.discount * self.plain, first=1.0) - self.state_ratio
        forward = self.step_ratio * layout.window_sum(surplus, lags)
        backward = self.plain * layout.earlier_sum(self.step_ratio - 1, lags)
        weight = (forward + backward) / 2
        # Memory only moves weight between rows. Without this it would also take away the weight
        # that stands for the steps after truncation, which no row passes on.
        excess = (layout.row_weight @ weight) / ((layout.row_weight @ self.plain) or 1.0)
        moved: Floats = weight - excess * self.plain
        return moved
