"""The ids of each state's candidates, for policies that name the items of an item table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Floats, Ints, owners_of
from reagent_lite.cpe.policies.source import match_action
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.values import Vocabulary

_PADDING, _UNKNOWN = -1, -2


@dataclass(frozen=True)
class ItemLists:
    """A table may have a million items, so answers are laid out by place in each state's list.

    The arrays of probabilities here are [S, K + 1], where K is the length of the longest list. The
    last column has what an answer gave to items that are not on the state's list.
    """

    ids: list[str]
    """Those that any list has."""
    codes: Ints
    """[S, K]: indexes into `ids`, and -1 after the end of a list."""

    @classmethod
    def of(cls, table: pa.Table, episodes: Episodes) -> "ItemLists":
        assert episodes.choices is not None
        final_rows = np.flatnonzero(episodes.next_state >= episodes.rows)
        lists = table["possible_actions"].chunks
        if len(final_rows):
            own, last = (
                table[name].take(final_rows)
                for name in ("possible_next_actions", "possible_actions")
            )
            lists += pc.if_else(pc.greater(pc.list_value_length(own), 0), own, last).chunks
        candidates = pc.list_flatten(pa.chunked_array(lists))
        ids = pc.struct_field(candidates, [episodes.schema.item_key])
        coded = pc.dictionary_encode(ids.combine_chunks())
        lengths = np.diff(episodes.choices.offsets)
        codes = np.full((len(lengths), lengths.max()), _PADDING)
        codes[np.arange(lengths.max()) < lengths[:, None]] = to_numpy(coded.indices, np.int64)
        return cls(coded.dictionary.to_pylist(), codes)

    def take(self, states: Ints) -> "ItemLists":
        return ItemLists(self.ids, self.codes[states])

    def ids_of(self, state: int) -> list[str]:
        return [self.ids[code] for code in self.codes[state].tolist() if code != _PADDING]

    def as_series(self) -> Any:
        return pd.Series([self.ids_of(state) for state in range(len(self.codes))], dtype=object)

    def from_names(self, names: list[object], of_state: Ints) -> Floats:
        """All the probability on the item `names[of_state]`; NaN where that index is negative."""
        is_chosen = self.codes == np.append(self._find(names), _UNKNOWN)[of_state, None]
        found: Floats = np.column_stack([is_chosen, ~is_chosen.any(axis=1)]).astype(np.float64)
        found[of_state < 0] = np.nan
        return found

    def from_probabilities(self, names: list[object], numbers: Floats) -> Floats:
        """`numbers` is [S, names]. Two columns for one item leave the second's off the list."""
        column_of = np.full(len(self.ids) + 2, -1)
        column_of[self._find(names)] = np.arange(len(names))
        columns = column_of[self.codes]
        listed = np.where(columns >= 0, np.take_along_axis(numbers, columns, axis=1), 0.0)
        others = np.abs(numbers).sum(axis=1) - np.abs(listed).sum(axis=1)
        return np.column_stack([listed, np.where(others < 1e-9, 0.0, others)])

    def ragged(self, found: Floats, offsets: Ints) -> Floats:
        """One probability for each candidate, in the order of `Choices`."""
        state = owners_of(offsets)
        probabilities: Floats = found[state, np.arange(len(state)) - offsets[state]]
        return probabilities

    def _find(self, names: list[object]) -> Ints:
        vocabulary = Vocabulary(self.ids)
        found = (match_action(name, vocabulary) for name in names)
        return np.array([_UNKNOWN if code is None else code for code in found], dtype=np.int64)
