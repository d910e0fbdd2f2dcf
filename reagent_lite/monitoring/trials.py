"""Which comparisons in a ramp are randomized ones.

A unit's arm follows from a uniform hash, so its first request is a coin toss with the share in
force. A unit that was in the control at the share `a` has a hash above `a`. When it comes back at
the share `b`, that is a new toss, with the probability (b - a) / (1 - a). Each such toss is a
trial. A unit that has had the candidate is in no further trial, as no control is like it.

Trials are compared only within a stratum, which has one share and one probability. Pooling them
would give Simpson's paradox wherever the reward changes over time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.monitoring.traffic import Traffic, sum_of_each


@dataclass(frozen=True)
class Trials:
    """T random assignments, and the M decisions that make up their outcomes."""

    first_row: Ints
    """[T]: the decision at which the unit was assigned."""
    unit: Ints
    is_candidate: Bools
    share: Floats
    probability: Floats
    """[T]: of the candidate, given the arms that the unit had before."""
    rows: Ints
    """[M]: decisions. One may count in two trials, if its episode spans a change of share."""
    trial_of_row: Ints
    row_weight: Floats
    """[M]: 1, or more where the decision also stands for those of units that changed arm."""

    def __len__(self) -> int:
        return len(self.unit)

    @cached_property
    def stratum(self) -> Ints:
        """[T]: numbered from 0."""
        share = np.unique(self.share, return_inverse=True)[1]
        probabilities, probability = np.unique(self.probability, return_inverse=True)
        return np.unique(share * len(probabilities) + probability, return_inverse=True)[1]

    def totals(self, values: Floats) -> Floats:
        """[T]: each trial's outcome, from a value for each decision of the traffic."""
        return sum_of_each(self.trial_of_row, values[self.rows] * self.row_weight, len(self))

    def take(self, kept: Bools) -> "Trials":
        members = kept[self.trial_of_row]
        return Trials(
            first_row=self.first_row[kept],
            unit=self.unit[kept],
            is_candidate=self.is_candidate[kept],
            share=self.share[kept],
            probability=self.probability[kept],
            rows=self.rows[members],
            trial_of_row=(np.cumsum(kept) - 1)[self.trial_of_row[members]],
            row_weight=self.row_weight[members],
        )


def find_trials(traffic: Traffic) -> Trials:
    """Every trial, with the episodes that the unit had at that share, each followed to its end."""
    highest, earlier = _highest_shares(traffic)
    first_candidate = _first_row_of_unit(traffic, traffic.is_candidate)
    is_untreated = np.arange(len(traffic)) <= first_candidate[traffic.unit]
    first_row = np.flatnonzero(is_untreated & (earlier < traffic.share) & (traffic.share < 1))
    shares = traffic.share[first_row]

    rows, trial_of_row, weights = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0)]
    for share in np.unique(shares):
        trials = np.flatnonzero(shares == share)
        trial_of_unit = np.full(traffic.units, -1)
        trial_of_unit[traffic.unit[first_row[trials]]] = trials
        followed = _followed_rows(traffic, share, first_row[trials])
        trial = trial_of_unit[traffic.unit[followed]]
        # A control unit whose episode runs on into a higher share may change arm, by a known
        # chance. Those that stay stand for those that left (inverse probability weighting).
        stays = ~traffic.is_candidate[followed] * (1 - share) / (1 - highest[followed])
        rows.append(followed)
        trial_of_row.append(trial)
        weights.append(np.where(traffic.is_candidate[first_row[trial]], 1.0, stays))
    return Trials(
        first_row=first_row,
        unit=traffic.unit[first_row],
        is_candidate=traffic.is_candidate[first_row],
        share=shares,
        probability=(shares - earlier[first_row]) / (1 - earlier[first_row]),
        rows=np.concatenate(rows),
        trial_of_row=np.concatenate(trial_of_row),
        row_weight=np.concatenate(weights),
    )


def count_reassigned(traffic: Traffic) -> int:
    """The units whose arms no one hash explains: in the candidate at a share no higher than one at
    which they were in the control."""
    above, below = np.zeros(traffic.units), np.ones(traffic.units)
    treated = traffic.is_candidate
    np.maximum.at(above, traffic.unit[~treated], traffic.share[~treated])
    np.minimum.at(below, traffic.unit[treated], traffic.share[treated])
    return int(np.count_nonzero(above >= below))


def _highest_shares(traffic: Traffic) -> tuple[Floats, Floats]:
    """[N] each: the highest share that the unit has met, with this decision and before it."""
    shares, level = np.unique(np.append(traffic.share, 0.0), return_inverse=True)
    order = np.argsort(traffic.unit, kind="stable")
    # With each unit's levels lifted above the last unit's, one running maximum serves them all.
    floor = traffic.unit[order] * len(shares)
    running = np.maximum.accumulate(floor + level[order])
    highest, earlier = np.empty(len(traffic)), np.empty(len(traffic))
    highest[order] = shares[running - floor]
    earlier[order] = shares[np.maximum(np.append(0, running)[:-1] - floor, 0)]
    return highest, earlier


def _first_row_of_unit(traffic: Traffic, among: Bools) -> Ints:
    """[units]: the unit's first row among these, or N if it has none."""
    first = np.full(traffic.units, len(traffic))
    np.minimum.at(first, traffic.unit[among], np.flatnonzero(among))
    return first


def _followed_rows(traffic: Traffic, share: float, first_rows: Ints) -> Ints:
    """The rows that count for the trials which begin at `first_rows`, all at this share."""
    index = np.arange(len(traffic))
    start = np.full(traffic.units, len(traffic))
    start[traffic.unit[first_rows]] = first_rows
    # A share of 1 leaves no control to follow, and a lower share is a pause. Both go by the clock,
    # since whether a unit came during them may depend on its arm.
    at_full_share = np.append(np.flatnonzero(traffic.share == 1), len(traffic))
    end = at_full_share[np.searchsorted(at_full_share, start)]
    followed = (
        (index >= start[traffic.unit]) & (index < end[traffic.unit]) & (traffic.share >= share)
    )
    at_this_share = np.zeros(len(traffic.first_rows), dtype=bool)
    at_this_share[traffic.episode[followed & (traffic.share == share)]] = True
    return np.flatnonzero(followed & at_this_share[traffic.episode])
