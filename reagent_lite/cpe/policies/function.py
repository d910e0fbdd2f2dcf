"""A policy given as a Python function of a DataFrame of raw state features."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from reagent_lite.arrays import Bools, Floats, Ints, owners_of
from reagent_lite.cpe.policies.item_lists import ItemLists
from reagent_lite.cpe.policies.source import (
    SUM_TOLERANCE,
    Source,
    describe_row,
    list_actions,
    match_action,
)
from reagent_lite.cpe.report import Reason
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.derived import read_ids
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.values import Vocabulary
from reagent_lite.errors import InputError

PolicyFunction = Callable[..., Any]
"""From a DataFrame of states to a DataFrame of probabilities, or a sequence of action names."""

_FORMS = (
    "Return a DataFrame of probabilities with one column an action, or a sequence of action "
    "names, with one entry for each row of the frame."
)
# A model's rounding may depend on a row's position in the batch, and tip a few ties.
_ROUNDING = 1e-3
_MAX_TIPPED_SHARE = 1e-3


class FunctionSource(Source):
    def __init__(self, function: PolicyFunction, name: str | None = None) -> None:
        self._function = function
        own_name = getattr(function, "__name__", type(function).__name__)
        self.name = name or f"{own_name.strip('<>')}()"
        self._feature_order: Sequence[str] = ()
        self._id_lists: Sequence[str] = ()

    def check(self, dataset: Dataset) -> list[Reason]:
        kind = dataset.manifest.table.action_kind
        if kind != "discrete" and not dataset.items:
            advice = "Evaluate a bundle"
            if kind == "parametric":
                advice += (
                    ", or add a column with its probabilities, as a list in the order of "
                    "possible_actions, and name that as target_column"
                )
            raise InputError(
                f"A function chooses among named actions, and these logs have {kind} actions, "
                f"so {self.name!r} cannot be evaluated on them. {advice}."
            )
        table = dataset.manifest.table
        self._id_lists = [name for name in table.id_lists if name in table.state_features]
        listed = dataset.manifest.settings.get("columns.state_features")
        self._feature_order = listed if isinstance(listed, list) else ()
        text = (
            f"The policy {self.name!r} is a function, so the episodes that it was fitted or tuned "
            "on cannot be recognized and left out. If any are in these logs, its estimates are "
            "too optimistic, and no check can show it."
        )
        return [Reason(code="training_data_unknown", text=text)]

    def distribution(self, table: pa.Table, episodes: Episodes) -> Floats:
        assert episodes.choices is not None
        final_rows = np.flatnonzero(episodes.next_state >= episodes.rows)
        states = self._states(table, final_rows)
        if episodes.schema.item_key:
            return self._over_items(table, episodes, states)
        actions, candidates = episodes.schema.actions, episodes.choices.candidates
        state = owners_of(episodes.choices.offsets)
        mask = np.zeros((len(states), len(actions)), dtype=bool)
        mask[state, candidates] = True

        def ask(order: Ints) -> Floats:
            answer = self._call(states, order, lambda: pd.DataFrame(mask[order], columns=actions))
            if isinstance(answer, pd.DataFrame):
                return self._from_probabilities(answer, actions)
            return self._from_names(answer, actions)

        def impossible(index: int, column: int) -> str:
            return (
                f"gives a probability to {actions[column]!r}, which is not among the row's "
                "possible_actions. Give the function a parameter named possible_actions: it then "
                "gets that action mask as a DataFrame of booleans, with one column an action"
            )

        found = self._checked(table, episodes, ask, mask, impossible)
        # An action that a row lists twice shares its probability between the copies.
        copies = np.bincount(state * len(actions) + candidates, minlength=found.size)
        probabilities: Floats = (found / copies.reshape(found.shape).clip(1))[state, candidates]
        return probabilities

    def _over_items(self, table: pa.Table, episodes: Episodes, states: Any) -> Floats:
        assert episodes.choices is not None
        lists = ItemLists.of(table, episodes)

        def ask(order: Ints) -> Floats:
            in_order = lists.take(order)
            answer = self._call(states, order, in_order.as_series)
            if isinstance(answer, pd.DataFrame):
                return in_order.from_probabilities(list(answer.columns), self._numbers(answer))
            codes, distinct = self._factorized(answer)
            return in_order.from_names(list(distinct), codes)

        def impossible(index: int, column: int) -> str:
            return (
                f"names an item that is not among the row's possible_actions "
                f"({list_actions(lists.ids_of(index))}). Give the function a parameter named "
                "possible_actions: it then gets a Series with each row's list of ids"
            )

        mask = np.pad(lists.codes >= 0, [(0, 0), (0, 1)])
        found = self._checked(table, episodes, ask, mask, impossible)
        return lists.ragged(found, episodes.choices.offsets)

    def _checked(
        self,
        table: pa.Table,
        episodes: Episodes,
        ask: Callable[[Ints], Floats],
        mask: Bools,
        impossible: Callable[[int, int], str],
    ) -> Floats:
        """The answers, if each is a distribution over the state's `mask` and depends on it alone.

        `ask` gives those for the states in some order. `impossible` says what is wrong with a
        state's probability in a column outside the mask.
        """
        found = ask(np.arange(len(mask)))
        if fault := _first_fault(found, mask, impossible):
            index, text = fault
            if index < episodes.rows:
                where = describe_row(table, index)
            else:
                row = int(np.argmax(episodes.next_state == index))
                where = f"next state of the {describe_row(table, row)}"
            raise InputError(f"For the {where}, the policy {self.name!r} {text}.")
        self._check_row_order(ask, found)
        normalized: Floats = found / found.sum(axis=1, keepdims=True)
        return normalized

    def _states(self, table: pa.Table, final_rows: Ints) -> Any:
        """The rows' states, then the final states of truncated episodes."""
        column, count = table["state_features"], len(table) + len(final_rows)
        if not pa.types.is_struct(column.type):  # the logs have no state features
            return pd.DataFrame(index=pd.RangeIndex(count))
        structs = pa.chunked_array(
            column.chunks + table["next_state_features"].take(final_rows).chunks
        )
        frame = pa.table(structs.flatten(), names=structs.type.names).to_pandas()
        for name, values in frame.select_dtypes("float64").items():
            # Transitions store every number as a float, but a rule may index or match by one.
            if ((values == values.round()) & (values.abs() < 2**53)).all():
                frame[name] = values.astype("int64")
        for name in self._id_lists:
            frame[name] = frame[name].astype(object).map(read_ids)
        listed = [name for name in self._feature_order if name in frame.columns]
        return frame[list(dict.fromkeys([*listed, *frame.columns]))]

    def _check_row_order(self, ask: Callable[[Ints], Floats], found: Floats) -> None:
        """Ask again with the rows shuffled: answers on the wrong rows would give a wrong value."""
        order = np.random.default_rng(0).permutation(len(found))
        same = (np.abs(ask(order) - found[order]) <= _ROUNDING).all(axis=1)
        if 1 - same.mean() > _MAX_TIPPED_SHARE:
            raise InputError(
                f"The policy {self.name!r} answered differently for {1 - same.mean():.1%} of the "
                "states when the rows came in another order. Each answer must follow from that "
                "row's features. If it sorts or groups the frame, keep the frame's index on the "
                "result. If it draws actions at random, return their probabilities instead. If "
                "the answers were computed beforehand, add them to the logs and use target_column."
            )

    def _call(self, states: Any, order: Ints, possible_actions: Callable[[], Any]) -> Any:
        """Its answers for the states in this order: a DataFrame or a Series. It may change them."""
        frame, options = states.take(order).reset_index(drop=True), {}
        if _takes_mask(self._function):
            options["possible_actions"] = possible_actions()
        try:
            answer = self._function(frame, **options)
        except Exception as error:
            error.add_note(
                f"The policy {self.name!r} was given a DataFrame of {len(states):,} states, with "
                f"the columns {list(states.columns)[:20]}."
            )
            raise
        if not isinstance(answer, pd.DataFrame | pd.Series):
            answer = self._as_series(answer)
        if len(answer) != len(states):
            raise InputError(
                f"The policy {self.name!r} returned {len(answer):,} answers for {len(states):,} "
                f"states. {_FORMS}"
            )
        # The frame's own index in another order says which row each answer is for. Any other
        # index, such as the keys of a lookup table, says nothing.
        if answer.index.is_unique and answer.index.isin(range(len(states))).all():
            answer = answer.sort_index()
        return answer

    def _as_series(self, answer: object) -> Any:
        array = np.asarray(answer, dtype=object if isinstance(answer, list | tuple) else None)
        if array.ndim == 1:
            return pd.Series(array)
        if array.ndim == 2:
            raise InputError(
                f"The policy {self.name!r} returned an array of shape {array.shape}, which does "
                "not say which column is which action. Name them, as in "
                "pd.DataFrame(probabilities, columns=model.classes_)."
            )
        raise InputError(f"The policy {self.name!r} returned a {type(answer).__name__}. {_FORMS}")

    def _factorized(self, names: Any) -> Any:
        try:
            return pd.factorize(names)
        except TypeError:
            raise InputError(
                f"The policy {self.name!r} returned a {type(names.iloc[0]).__name__} for each row. "
                f"{_FORMS}"
            ) from None

    def _from_names(self, names: Any, actions: Sequence[str]) -> Floats:
        codes, distinct = self._factorized(names)
        index = self._action_index(list(distinct), actions)
        found = np.zeros((len(names), len(actions)))
        present = np.flatnonzero(codes >= 0)
        found[present, index[codes[present]]] = 1.0
        found[codes < 0] = np.nan
        return found

    def _numbers(self, answer: Any) -> Floats:
        try:
            numbers: NDArray[Any] = answer.to_numpy(dtype=np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            raise InputError(
                f"The policy {self.name!r} returned a DataFrame that holds something other than "
                f"numbers. {_FORMS}"
            ) from None
        return numbers

    def _from_probabilities(self, answer: Any, actions: Sequence[str]) -> Floats:
        numbers = self._numbers(answer)
        used = np.flatnonzero((numbers != 0).any(axis=0))
        index = self._action_index([answer.columns[each] for each in used], actions)
        if len(set(index)) < len(index):
            raise InputError(
                f"The policy {self.name!r} returned two columns for the action "
                f"{actions[int(np.bincount(index).argmax())]!r}. Give each action one."
            )
        found = np.zeros((len(answer), len(actions)))
        found[:, index] = numbers[:, used]
        return found

    def _action_index(self, names: list[object], actions: Sequence[str]) -> Ints:
        vocabulary, found = Vocabulary(actions), []
        for name in names:
            index = match_action(name, vocabulary)
            if index is None:
                raise InputError(
                    f"The policy {self.name!r} takes the action {str(name)[:40]!r}, which the logs "
                    f"never show, so they cannot say what it earns. Their actions are "
                    f"{list_actions(actions)}. {_FORMS}"
                )
            found.append(index)
        return np.array(found, dtype=np.int64)


def _first_fault(
    found: Floats, mask: Bools, explain: Callable[[int, int], str]
) -> tuple[int, str] | None:
    """A state whose answer is no distribution over its possible actions, and what is wrong."""
    totals, least, impossible = found.sum(axis=1), found.min(axis=1), (found > 0) & ~mask
    valid = (np.abs(totals - 1) <= SUM_TOLERANCE) & (least >= 0) & ~impossible.any(axis=1)
    if valid.all():
        return None
    index = int(valid.argmin())
    if np.isnan(totals[index]):
        text = "gives NaN or no action. Give every row an answer, also if a feature is missing"
    elif impossible[index].any():
        text = explain(index, int(impossible[index].argmax()))
    else:
        text = (
            f"gives numbers that add up to {totals[index]:.4g}, with a least value of "
            f"{least[index]:.4g}. Give probabilities that add up to 1, not scores, logarithms or "
            "percentages"
        )
    return index, text


def _takes_mask(function: PolicyFunction) -> bool:
    try:
        return "possible_actions" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False
