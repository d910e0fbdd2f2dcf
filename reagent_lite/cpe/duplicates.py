"""Candidates that a state lists more than once.

Without `action_index`, the timeline attributes a logged action to the first candidate that equals
it. The later copies then look as if they were never taken, and the first too often. So the copies
are merged into one action, whose probability is the sum of theirs.
"""

from dataclasses import dataclass, replace

import numpy as np

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of, owners_of
from reagent_lite.data.choices import Choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.hashing import hash_rows, mix


@dataclass(frozen=True)
class Duplicates:
    merged: Episodes
    """The episodes with each state's distinct candidates."""
    merged_index: Ints
    """For each listed candidate, its index among the distinct ones."""
    copies: Ints
    """[N]: how many of the listed candidates equal the logged action."""
    in_row: Bools
    """[N]: the row lists some candidate more than once."""

    def sum_copies(self, probabilities: Floats) -> Floats:
        """From a probability for each listed candidate to one for each distinct one."""
        return np.bincount(self.merged_index, probabilities).astype(np.float64)


def find_duplicates(episodes: Episodes) -> Duplicates | None:
    """None if no candidate repeats, or if the logs tell the copies apart."""
    if episodes.choices is None:
        return None
    offsets, candidates = episodes.choices.offsets, episodes.choices.candidates
    state = owners_of(offsets)
    if candidates.ndim == 1 and ((np.diff(candidates) > 0) | (np.diff(state) > 0)).all():
        return None  # actions in rising order, as is usual, need no sort
    keys = mix(state.astype(np.uint64)) + hash_rows(candidates.reshape(len(state), -1))
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    is_first = first[group] == np.arange(len(keys))
    if is_first.all() or not is_first[episodes.chosen].all():
        return None

    merged_index = (np.cumsum(is_first) - 1)[first[group]]
    distinct = np.add.reduceat(is_first, offsets[:-1], dtype=np.int64)
    choices = Choices(offsets_of(distinct), candidates[is_first])
    logged = merged_index[episodes.chosen]
    action_index = logged - choices.offsets[: episodes.rows]
    return Duplicates(
        merged=replace(episodes, choices=choices, action_index=action_index),
        merged_index=merged_index,
        copies=np.bincount(merged_index)[logged],
        in_row=(distinct < np.diff(offsets))[: episodes.rows],
    )
