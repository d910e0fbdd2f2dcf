"""What the three sources of a policy share."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools
from reagent_lite.cpe.problem import Distribution
from reagent_lite.cpe.report import Reason
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.values import BadValueError, Vocabulary, to_scalar

SUM_TOLERANCE = 0.02  # many probabilities, each rounded, may add up to this far from 1


class Source(ABC):
    """A policy as the user gave it. An evaluation calls these methods in this order."""

    name: str
    model_version: str | None = None

    @abstractmethod
    def check(self, dataset: Dataset) -> list[Reason]:
        """Refuse logs on which it cannot be evaluated, and say what the report should note."""

    def columns(self, dataset: Dataset) -> list[str]:
        """The further columns of the transitions that it reads."""
        return []

    def actions(self, dataset: Dataset, chosen: Bools) -> set[str]:
        """Discrete actions that it may take in these episodes, logged or not."""
        return set()

    @abstractmethod
    def distribution(self, table: pa.Table, episodes: Episodes) -> Distribution:
        """What it would do in each state of the episodes, which were made from the table."""


def lists_its_actions(table: pa.Table) -> Bools:
    """[N]: the row has possible_actions. In any other row, every action is possible."""
    if "possible_actions" not in table.column_names:
        return np.zeros(len(table), dtype=bool)
    return to_numpy(pc.list_value_length(table["possible_actions"]).fill_null(0), np.bool_)


def match_action(value: object, actions: Vocabulary) -> int | None:
    """The index of the action that a value names. Actions are text, so 1 and 1.0 both name "1"."""
    try:
        scalar = to_scalar(value)
    except BadValueError:
        return None
    return None if scalar is None else actions.find(scalar)


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {near[0]!r}?" if near else otherwise


def list_actions(actions: Sequence[str]) -> str:
    shown = ", ".join(map(repr, actions[:5]))
    return shown if len(actions) <= 5 else f"{shown} and {len(actions) - 5:,} more"


def describe_row(table: pa.Table, row: int) -> str:
    episode, step = (table[name][row].as_py() for name in ("mdp_id", "sequence_number"))
    return f"row with mdp_id {episode!r} and sequence_number {step}"
