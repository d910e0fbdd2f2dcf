"""The decisions of one live test, as arrays."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from reagent_lite.arrays import Bools, Codes, Floats, Ints


@dataclass(frozen=True)
class Traffic:
    """N decisions in the order of their times, which are in seconds."""

    now: float
    """When the log ends."""
    time: Floats
    unit: Ints
    """[N]: numbered from 0."""
    episode: Ints
    """[N]: numbered from 0. An episode belongs to one unit."""
    is_candidate: Bools
    """[N]: the arm that was assigned, also where the decision fell back to the caller."""
    share: Floats
    """[N]: the candidate's share at that decision."""
    reward: Floats
    ends_episode: Bools
    feedback_time: Floats
    """[N]: when the decision's latest feedback came; NaN if none has."""
    features: Codes
    """[N, features]: the bin of each state feature."""
    metrics: dict[str, Floats] = field(default_factory=dict)
    feedback_repeats: bool = False
    """Some decisions get feedback more than once, so that one with feedback may get more."""

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def units(self) -> int:
        return int(self.unit.max(initial=-1)) + 1

    @cached_property
    def randomized_span(self) -> tuple[float, float]:
        """From when until when both arms have had a share; minus infinity if they never have."""
        is_split = (self.share > 0) & (self.share < 1)
        if not is_split.any():
            return -np.inf, -np.inf
        times = self.time[is_split]
        return float(times[0]), self.now if is_split[-1] else float(times[-1])

    @cached_property
    def first_rows(self) -> Ints:
        """[episodes]: the first row of each."""
        return first_of_each(self.episode)

    @cached_property
    def last_rows(self) -> Ints:
        """[episodes]: the latest row of each."""
        return len(self) - 1 - first_of_each(self.episode[::-1])


def first_of_each(groups: Ints) -> Ints:
    """The index at which each of the groups 0, 1, ... first occurs."""
    first = np.full(groups.max(initial=-1) + 1, len(groups))
    np.minimum.at(first, groups, np.arange(len(groups)))
    return first


def sum_of_each(groups: Ints, values: Floats | Ints, count: int = 0) -> Floats:
    """The sum of the values in each of the groups 0, 1, ...; at least `count` of them."""
    return np.asarray(np.bincount(groups, values, count), dtype=np.float64)
