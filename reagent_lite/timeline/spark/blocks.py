"""Giving every row its file, its row in that file, and its position among all rows.

Spark does not number the lines of a file. But `monotonically_increasing_id` is the partition's
number followed by the row's, so each block of a file has a range of ids, and one count of the
blocks' rows is enough.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame

from reagent_lite.timeline.sources import Source
from reagent_lite.timeline.sql import SparkDialect, join_all

_ROW_BITS = 33


class Block(NamedTuple):
    file: int
    offset: int
    first_id: int
    rows: int


def placed(
    rows: DataFrame, blocks: Sequence[Block], source: Source, starts: Sequence[int]
) -> DataFrame:
    """The rows with `_file`, `_row`, `_position`, and their file's `_partition0`, ..."""
    before = dict.fromkeys(source.members, 0)
    by_partition = defaultdict(list)
    for block in sorted(blocks):
        by_partition[block.first_id >> _ROW_BITS].append(
            (block.first_id, block.file, before[block.file])
        )
        before[block.file] += block.rows
    # A table with a line of `width` blocks for each partition, padded with ids that no row has.
    width = max(map(len, by_partition.values()))
    padding = [(2**63 - 1, blocks[0].file, 0)] * width
    lines = ((sorted(by_partition[n]) + padding)[:width] for n in range(max(by_partition) + 1))
    firsts, files, befores = zip(*(entry for line in lines for entry in line), strict=True)

    line = f"CAST(shiftright(_id, {_ROW_BITS}) AS INT) * {width}"
    begun = [f"CAST({_item(firsts, f'{line} + {n}')} <= _id AS INT)" for n in range(1, width)]
    rows = rows.selectExpr("*", f"{join_all('+', [line, *begun])} AS _entry")
    shifts = [rows_before - first for first, rows_before in zip(firsts, befores, strict=True)]
    offsets = [shift + starts[number] for shift, number in zip(shifts, files, strict=True)]
    members = [source.members[number].file for number in files]
    columns = {
        "_file": _item([file.label for file in members], "_entry", "STRING"),
        "_row": f"_id + {_item(shifts, '_entry')} + 1",
        "_position": f"_id + {_item(offsets, '_entry')}",
    }
    for index, name in enumerate(source.first.file.partitions):
        values = [file.partitions[name] for file in members]
        columns[f"_partition{index}"] = _item(values, "_entry", "STRING")
    return rows.selectExpr("*", *(f"{value} AS {name}" for name, value in columns.items()))


def _item(values: Sequence[object], index: str, sql_type: str = "BIGINT") -> str:
    listed = SparkDialect().text(json.dumps(values))
    return f"get(from_json({listed}, 'ARRAY<{sql_type}>'), {index})"
