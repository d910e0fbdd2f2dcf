"""An estimate within some of the episodes, from each episode's part in the whole estimate."""

from dataclasses import replace

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe.intervals import Estimate

_ENOUGH_EVENTS = 20  # from about this many, a subgroup estimates its own variance well


def episode_scores(estimate: Estimate, sample_weight: Floats) -> Floats:
    """[E]: one number an episode, whose weighted mean is the estimate, as a DR score is."""
    share = sample_weight / sample_weight.sum()
    scores: Floats = estimate.value + estimate.influence / share - float(estimate.influence.sum())
    return scores


def within(
    estimate: Estimate, members: Bools, sample_weight: Floats, unit: Ints
) -> tuple[Estimate, Ints]:
    """The estimate for these episodes alone, and their units numbered from 0.

    Membership must be settled before an episode's first action, as by its first state or its time.
    """
    scores = episode_scores(estimate, sample_weight)
    share = sample_weight[members] / sample_weight[members].sum()
    value = float(share @ scores[members])
    influence = share * (scores[members] - value)
    part = float(sample_weight[members].sum() / sample_weight.sum())

    # With rare rewards or large weights, a small subgroup may lack the few episodes that make the
    # variance, and look precise. Until it can expect many, it is taken to vary as all episodes do.
    squares = estimate.influence**2
    events = part * squares.sum() ** 2 / ((squares @ squares) or 1.0)
    shortfall = max(squares.sum() / part - influence @ influence, 0.0)
    variance = estimate.extra_variance / part + shortfall / (1 + (events / _ENOUGH_EVENTS) ** 2)
    units = np.unique(unit[members], return_inverse=True)[1]
    return replace(estimate, value=value, influence=influence, extra_variance=variance), units
