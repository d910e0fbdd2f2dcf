"""The possible actions in each of several states."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from reagent_lite.arrays import Ints, take_groups


@dataclass(frozen=True)
class Choices:
    """A ragged array of candidates, in the order of `possible_actions`. Each state has some."""

    offsets: Ints
    """[states + 1]"""
    candidates: NDArray[Any]
    """Discrete: [C] indices into `Schema.actions`. Parametric: [C, features], encoded, float64."""

    def take(self, states: Ints) -> "Choices":
        positions, offsets = take_groups(self.offsets, states)
        return Choices(offsets, self.candidates[positions])


def take_choices(choices: Choices | None, states: Ints) -> Choices | None:
    """`Choices.take` for any action space. Continuous actions have no choices."""
    return None if choices is None else choices.take(states)
