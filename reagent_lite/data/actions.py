"""The three kinds of action space, and what each means for a policy's inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from reagent_lite.arrays import Floats, offsets_of, owners_of
from reagent_lite.data.choices import Choices

if TYPE_CHECKING:
    from reagent_lite.data.schema import Feature

ActionKind = Literal["discrete", "parametric", "continuous"]


@dataclass(frozen=True)
class ActionSpace:
    """What a policy chooses from. `Schema.action_space` gives one of the three subclasses.

    Ask the space rather than testing its `kind`, which is for stored files and messages. A stage
    that needs different code for each space chooses it once, with `match`.
    """

    names: Sequence[str] = ()
    """The names of discrete actions."""
    features: Sequence["Feature"] = ()
    """The features of a parametric or continuous action."""
    item_key: str | None = None
    """If parametric candidates are given by their ids in an item table: its column of ids."""

    kind: ClassVar[ActionKind]
    finite: ClassVar[bool] = True
    """Whether each state has a list of candidates, so that its `Choices` are not None."""
    feature_column: ClassVar[str | None] = None
    """The column of the transitions that holds the actions' features, if they have any."""

    def network_inputs(self, states: Floats, choices: Choices | None) -> dict[str, NDArray[Any]]:
        """The inputs of the policy's network, under their names in the ONNX graph."""
        return {"state": states}

    def select_outputs(self, output: NDArray[Any], choices: Choices | None) -> NDArray[Any]:
        """One output of the network: a value for each candidate, or a row for each state."""
        return output


class Discrete(ActionSpace):
    """Named actions. The network scores them all, and each state allows some of them."""

    kind = "discrete"

    def select_outputs(self, output: NDArray[Any], choices: Choices | None) -> NDArray[Any]:
        assert choices is not None
        if len(output) == 1:  # as in most requests, which need no index of rows
            return output.take(choices.candidates)
        return np.asarray(output[owners_of(choices.offsets), choices.candidates])

    def all_actions(self, states: int) -> Choices:
        """The choices of this many states that allow every action."""
        count = len(self.names)
        return Choices(offsets_of(np.full(states, count)), np.tile(np.arange(count), states))


class Parametric(ActionSpace):
    """Candidates that features describe. The network scores each pair of state and candidate."""

    kind = "parametric"
    feature_column = "possible_actions"

    def network_inputs(self, states: Floats, choices: Choices | None) -> dict[str, NDArray[Any]]:
        assert choices is not None
        owner = owners_of(choices.offsets)
        return {"state": states, "candidates": choices.candidates, "owner": owner}


class Continuous(ActionSpace):
    """A vector of numbers, each within a range. The network gives the action itself."""

    kind = "continuous"
    finite = False
    feature_column = "action"

    @property
    def low(self) -> Floats:
        return np.array([feature.low for feature in self.features], dtype=np.float64)

    @property
    def high(self) -> Floats:
        return np.array([feature.high for feature in self.features], dtype=np.float64)


ACTION_SPACES: dict[ActionKind, type[ActionSpace]] = {
    space.kind: space for space in (Discrete, Parametric, Continuous)
}
