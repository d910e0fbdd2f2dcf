"""A table of whole episodes' transitions to `Episodes`."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Floats, Hashes, Ints, offsets_of, owners_of, take_groups
from reagent_lite.data.actions import ActionSpace, Continuous, Parametric
from reagent_lite.data.choices import Choices
from reagent_lite.data.encode import encode_features, to_numpy
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import Schema
from reagent_lite.data.times import TIME_COLUMNS, decision_times, final_times
from reagent_lite.data.windows import read_arrivals, read_windows


def stable_hashes(names: Any) -> Hashes:
    """64 bits for each text of an Arrow column, the same on every machine and in every release."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names.to_pylist())
    return np.frombuffer(b"".join(digests), dtype="<u8")


def episode_offsets(table: pa.Table) -> Ints:
    """[E + 1]: where each episode begins, and where the last one ends."""
    ends = to_numpy(pc.or_(table["terminal"], table["truncated"]), np.bool_)
    return np.concatenate([[0], np.flatnonzero(ends) + 1])


def unit_hashes(table: pa.Table, first_rows: Ints) -> Hashes:
    """[E]: a hash of each episode's `unit_id`, or else of its `mdp_id`."""
    units = table["mdp_id"].take(first_rows)
    if "unit_id" in table.column_names:
        units = pc.coalesce(table["unit_id"].take(first_rows), units)
    return stable_hashes(units)


def to_episodes(table: pa.Table, schema: Schema) -> Episodes:
    """Encode the table for `schema`, which must list every discrete action that occurs in it.

    Only `states`, `windows` and the candidates' values depend on the schema's features, so the same
    table encoded for two models lines up row for row.
    """
    offsets = episode_offsets(table)
    first, last = offsets[:-1], offsets[1:] - 1
    terminal = to_numpy(table["terminal"], np.bool_)[last]
    has_final = ~terminal & to_numpy(table["next_state_features"].is_valid(), np.bool_)[last]
    space = schema.action_space
    choices = action_index = action_values = None
    match space:
        case Continuous():
            action_values = encode_features(table["action"], space.features)
        case Parametric():
            choices = _parametric_choices(table, "possible_actions", space)
            action_index = to_numpy(table["action_index"], np.int64)
            choices, has_final = _add_final(table, choices, has_final, _parametric_choices, space)
        case _:
            choices = _discrete_choices(table, "possible_actions", space)
            action_index = _discrete_action_index(table, choices, space)
            choices, has_final = _add_final(table, choices, has_final, _discrete_choices, space)

    final_rows = last[has_final]
    next_state = np.arange(1, len(table) + 1)
    next_state[last] = -1
    next_state[final_rows] = len(table) + np.arange(len(final_rows))
    states = table["state_features"].chunks + table["next_state_features"].take(final_rows).chunks
    decided: Floats | float = np.nan
    if schema.has_ages:
        decided = decision_times(table)
        decided = np.concatenate([decided, final_times(table, decided, final_rows)])
    metrics = {}
    if "metrics" in table.column_names:
        columns = zip(table["metrics"].type.names, table["metrics"].flatten(), strict=True)
        metrics = {name: np.nan_to_num(to_numpy(values)) for name, values in columns}
    sample_weight = None
    if "sample_weight" in table.column_names:
        sample_weight = to_numpy(table["sample_weight"])[first]
    episodes = Episodes(
        schema=schema,
        offsets=offsets,
        unit=unit_hashes(table, first),
        from_start=~to_numpy(table["began_earlier"], np.bool_)[first],
        terminal=terminal,
        states=encode_features(pa.chunked_array(states), schema.state_features, decided),
        next_state=next_state,
        time_diff=to_numpy(table["time_diff"]),
        reward=to_numpy(table["reward"]),
        metrics=metrics,
        propensity=to_numpy(table["action_probability"]),
        choices=choices,
        action_index=action_index,
        action_values=action_values,
        sample_weight=sample_weight,
    )
    episodes = replace(episodes, arrivals=read_arrivals(table, episodes))
    if schema.history is None:
        return episodes
    return replace(episodes, windows=read_windows(table, episodes, schema))


def _action_codes(names: Any, space: ActionSpace) -> Ints:
    return to_numpy(pc.index_in(names, value_set=pa.array(space.names, pa.string())), np.int32)


def _list_lengths(table: pa.Table, column: str) -> Ints:
    if column not in table.column_names:
        return np.zeros(len(table), dtype=np.int64)
    return to_numpy(pc.list_value_length(table[column]).fill_null(0), np.int64)


def _parametric_choices(table: pa.Table, column: str, space: ActionSpace) -> Choices:
    lengths = _list_lengths(table, column)
    decided: Floats | float = np.nan
    if any(feature.part == "age" for feature in space.features):
        decided = decision_times(table).repeat(lengths)
    candidates = encode_features(pc.list_flatten(table[column]), space.features, decided)
    return Choices(offsets_of(lengths), candidates)


def _discrete_choices(table: pa.Table, column: str, space: ActionSpace) -> Choices:
    """In a row that lists no actions, every action is possible."""
    lengths = _list_lengths(table, column)
    offsets = offsets_of(np.where(lengths > 0, lengths, len(space.names)))
    codes = np.empty(offsets[-1], dtype=np.int32)
    is_listed = np.repeat(lengths > 0, np.diff(offsets))
    if lengths.any():
        codes[is_listed] = _action_codes(pc.list_flatten(table[column]), space)
    codes[~is_listed] = np.tile(np.arange(len(space.names)), np.count_nonzero(lengths == 0))
    return Choices(offsets, codes)


def _discrete_action_index(table: pa.Table, choices: Choices, space: ActionSpace) -> Ints:
    """[N]: the index of the first of each row's candidates that is its logged action."""
    logged = _action_codes(table["action"], space).repeat(np.diff(choices.offsets))
    matches = np.flatnonzero(choices.candidates == logged)
    starts = choices.offsets[:-1]
    return matches[np.searchsorted(matches, starts)] - starts


def _add_final(
    table: pa.Table,
    choices: Choices,
    has_final: Bools,
    read_choices: Callable[[pa.Table, str, ActionSpace], Choices],
    space: ActionSpace,
) -> tuple[Choices, Bools]:
    """Add the choices of the final states, and drop the final states whose choices are unknown.

    Where the logs do not list them, they are known only if they never changed in the episode.
    """
    offsets = episode_offsets(table)
    last = offsets[1:] - 1
    listed = _list_lengths(table, "possible_next_actions")[last] > 0
    if (has_final & ~listed).any():
        has_final = has_final & (listed | _has_constant_choices(table, offsets))
    # Each final state takes its last row's choices, or else its own list, appended after the rows.
    sources = last[has_final]
    from_list = listed[has_final]
    if from_list.any():
        # The candidates' ages stay those of the last row, as where the row's own list is reused.
        clocks = [name for name in TIME_COLUMNS if name in table.column_names]
        lists = table.select(["possible_next_actions", *clocks]).take(sources[from_list])
        extra = read_choices(lists, "possible_next_actions", space)
        sources[from_list] = len(table) + np.arange(len(lists))
        choices = Choices(
            np.concatenate([choices.offsets, choices.offsets[-1] + extra.offsets[1:]]),
            np.concatenate([choices.candidates, extra.candidates]),
        )
    if len(sources):
        choices = choices.take(np.concatenate([np.arange(len(table)), sources]))
    return choices, has_final


def _has_constant_choices(table: pa.Table, offsets: Ints) -> Bools:
    """[E]: each row of the episode lists the same candidates as its first."""
    lengths = _list_lengths(table, "possible_actions")
    first = offsets[owners_of(offsets)]
    same = lengths == lengths[first]
    if lengths.any():
        rows, lists = np.flatnonzero(same), offsets_of(lengths)
        own, groups = take_groups(lists, rows)
        firsts, _ = take_groups(lists, first[rows])
        flat = pc.list_flatten(table["possible_actions"])
        for field in flat.flatten() if pa.types.is_struct(flat.type) else [flat]:
            codes = to_numpy(pc.rank(field, tiebreaker="dense"), np.int64)
            same[rows[owners_of(groups)[codes[own] != codes[firsts]]]] = False
    return np.logical_and.reduceat(same, offsets[:-1])
