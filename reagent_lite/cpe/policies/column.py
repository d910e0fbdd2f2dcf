"""A policy that the logs hold: its probabilities, or its action, in each row's state."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from reagent_lite.arrays import Bools, Floats, Ints
from reagent_lite.cpe.policies.item_lists import ItemLists
from reagent_lite.cpe.policies.source import (
    SUM_TOLERANCE,
    Source,
    describe_row,
    list_actions,
    lists_its_actions,
    match_action,
    suggest,
)
from reagent_lite.cpe.report import Reason
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.values import BadValueError, Vocabulary, parse_number, to_scalar
from reagent_lite.errors import InputError

_BYTES_AT_ONCE = 2_000_000  # as Python objects, cells take some ten times as much


class ColumnSource(Source):
    """The column `name`, the flat columns `name.ACTION`, or a nested field by dotted name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, dataset: Dataset) -> list[Reason]:
        if dataset.manifest.table.action_kind == "continuous":
            raise InputError(
                "--target-column gives probabilities of possible_actions, and these logs have "
                "continuous actions. Evaluate a bundle with --policy."
            )
        if not self.columns(dataset):
            known = {*dataset.columns, *(name.partition(".")[0] for name in dataset.columns)}
            advice = suggest(
                self.name, known, "Add it, with the policy's probabilities or actions."
            )
            raise InputError(f"The logs have no column {self.name!r} for --target-column. {advice}")
        return []

    def columns(self, dataset: Dataset) -> list[str]:
        return _columns(self.name, dataset.columns)

    def actions(self, dataset: Dataset, chosen: Bools) -> set[str]:
        logged = dataset.manifest.table.actions
        tables = dataset.stream(chosen, self.columns(dataset))
        cells = (cell for table in tables for cell in _cells(table, self.name, logged))
        named = {name for cell in cells if isinstance(cell, dict) for name in cell}
        if named and named.isdisjoint(logged):
            raise InputError(
                f"The column {self.name!r} names actions such as {min(named)!r}, and none of the "
                f"logged ones, such as {logged[0]!r}. Write them as the action column does."
            )
        return named

    def distribution(self, table: pa.Table, episodes: Episodes) -> Floats:
        every_row = np.arange(episodes.rows)
        return probabilities_from_column(table, self.name, episodes, needed=every_row)


def probabilities_from_column(
    table: pa.Table, column: str, episodes: Episodes, *, needed: Ints
) -> Floats:
    """A probability for each candidate. A fault in a `needed` row is an error; in others, NaN."""
    assert episodes.choices is not None
    offsets, actions = episodes.choices.offsets.tolist(), episodes.schema.actions
    candidates = episodes.choices.candidates
    if episodes.schema.item_key:
        lists = ItemLists.of(table, episodes)
        actions, candidates = lists.ids, lists.codes[lists.codes >= 0]
    names = np.array(actions, dtype=object)
    is_listed = lists_its_actions(table).tolist()
    probabilities, is_needed = np.full(offsets[-1], np.nan), np.zeros(len(table), dtype=bool)
    is_needed[needed] = True
    for row, cell in enumerate(_cells(table, column, actions)):
        start, stop = offsets[row], offsets[row + 1]
        possible = names[candidates[start:stop]].tolist() if actions else None
        try:
            listed = _as_list(cell, possible, is_listed[row])
            probabilities[start:stop] = _checked(listed, stop - start)
        except ValueError as error:
            if is_needed[row]:
                raise InputError(
                    f"The {describe_row(table, row)}: the column {column!r} {error}."
                ) from None
    totals = np.add.reduceat(probabilities, offsets[:-1])
    normalized: Floats = probabilities / totals.repeat(np.diff(offsets))
    return normalized


def _as_list(cell: Any, possible: list[str] | None, is_listed: bool) -> list[Any]:
    """One row's cell, in the order of its candidates. Parametric ones have no `possible` names."""
    if isinstance(cell, list):
        if is_listed:
            return cell
        if possible is None or set(possible) != set(map(str, range(len(cell)))):
            raise ValueError(
                "is a list, and the row has no possible_actions to give its order. "
                "Write it as a map from action to probability"
            )
        return [cell[int(name)] for name in possible]
    held = "is empty" if cell is None else f"holds {str(cell)[:40]!r}"
    if possible is None:
        raise ValueError(f"{held}. Give every row a list in the order of possible_actions")
    if not isinstance(cell, dict):
        raise ValueError(
            f"{held}. Give every row an action's name ({list_actions(possible)}), a map from "
            "action to probability, or a list in the order of possible_actions"
        )
    listed = [cell.pop(name, 0.0) for name in possible]
    if cell:
        raise ValueError(
            f"gives a probability to {next(iter(cell))!r}, which is not among the row's "
            "possible_actions. Give only those a probability"
        )
    return listed


def _checked(listed: list[Any], count: int) -> list[float]:
    if len(listed) != count:
        raise ValueError(
            f"lists {len(listed)} probabilities for {count} possible actions. Give one each"
        )
    try:
        numbers = [float(each) for each in listed]
    except (TypeError, ValueError):
        raise ValueError("holds something other than numbers. Give probabilities") from None
    if not (abs(sum(numbers) - 1) <= SUM_TOLERANCE and min(numbers) >= 0):
        raise ValueError(
            f"adds up to {sum(numbers):.4g}, with a least value of {min(numbers):.4g}. Give "
            "probabilities that add up to 1, not scores, logarithms or percentages"
        )
    return numbers


def _columns(name: str, available: Sequence[str]) -> list[str]:
    """The column of that name, or else its flat columns, or else the one that it is nested in."""
    if name in available:
        return [name]
    flat = [each for each in available if each.startswith(f"{name}.")]
    return flat or [each for each in available if name.startswith(f"{each}.")][:1]


def _cells(table: pa.Table, column: str, actions: Sequence[str]) -> Iterator[Any]:
    """Each row's cell. An action's name becomes a map, and a map keeps only nonzero entries."""
    known, vocabulary = set(actions), Vocabulary(actions)
    for cell in _raw_cells(table, column):
        if isinstance(cell, str) and cell not in known:
            cell = _parsed(cell)
        if isinstance(cell, dict):
            yield {str(name): value for name, value in cell.items() if value}
        elif cell is None or isinstance(cell, list):
            yield cell
        else:
            index = match_action(cell, vocabulary)
            yield cell if index is None else {actions[index]: 1.0}


def _raw_cells(table: pa.Table, column: str) -> Iterator[Any]:
    names = _columns(column, table.column_names)
    table = table.select(names)
    for batch in table.to_batches(max(_BYTES_AT_ONCE * len(table) // max(table.nbytes, 1), 1)):
        columns = [each.to_pylist(maps_as_pydicts="lossy") for each in batch.columns]
        if names[0].startswith(f"{column}."):
            actions = [name.removeprefix(f"{column}.") for name in names]
            for cells in zip(*columns, strict=True):
                yield dict(zip(actions, map(_number, cells), strict=True))
        else:
            path = column.removeprefix(names[0]).split(".")[1:]
            yield from (_nested(cell, path) for cell in columns[0])


def _nested(cell: Any, path: list[str]) -> Any:
    for key in path:
        parent = _parsed(cell) if isinstance(cell, str) else cell
        cell = parent.get(key) if isinstance(parent, dict) else None
    return cell


def _number(cell: Any) -> Any:
    """A flat column's cell, which is text if it came from CSV. An empty one gives None."""
    try:
        value = to_scalar(cell)
        return parse_number(value) if isinstance(value, str) else value
    except BadValueError:
        return cell


def _parsed(text: str) -> Any:
    """JSON, or a dict as pandas writes it to CSV. Anything else stays text."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text
