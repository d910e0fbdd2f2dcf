"""Guessing the shape of Parquet from its first rows, to save the pass that would find it.

The job checks each guess on every row, and starts again without guessing if a row differs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.timeline.layout import Layout
from reagent_lite.timeline.sources import Source
from reagent_lite.timeline.spark.spread import Places
from reagent_lite.timeline.sql import SparkDialect
from reagent_lite.timeline.staging import Column, Key


def guesses(
    source: Source, layout: Layout, raw: Mapping[str, Column]
) -> Iterator[tuple[dict[Key, Places], str]]:
    """The keys that some columns are taken to have, and the SQL of a row that proves it wrong."""
    sql, first = SparkDialect(), source.first
    state, action = (layout.single.get(role, "") for role in ("state_features", "action"))
    if first.format != "parquet" or action not in first.columns:
        return
    if raw[action].type == pa.string() and not any(
        "{" in (name or "") for name in _head(source, action)
    ):
        no_maps: dict[Key, Places] = {Key("action", "map"): {}, Key("action", "broken"): {}}
        yield no_maps, f"contains({raw[action].sql}, '{{')"
    # The footers give away sparse maps, and a feature that was added on some day.
    widths = {member.entries_a_row.get(state) for member in source.members.values()}
    if None not in widths and pa.types.is_floating(
        getattr(raw[state].type, "item_type", pa.null())
    ):
        shapes = {tuple(str(key) for key, _ in entries or ()) for entries in _head(source, state)}
        keys = shapes.pop()
        if not shapes and widths == {len(keys)} == {len(set(keys))}:
            expected = sql.array(map(sql.text, keys))
            known: dict[Key, Places] = {
                Key("state_features", "map"): {key: place for place, key in enumerate(keys)}
            }
            yield known, f"CAST(map_keys({raw[state].sql}) AS ARRAY<STRING>) <> {expected}"


def _head(source: Source, column: str) -> list[Any]:
    with source.first.file.reading() as stream:
        file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
        return list(next(file.iter_batches(100, columns=[column]))[column].to_pylist())
