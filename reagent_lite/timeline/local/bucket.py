"""Running the job's steps on a bucket: a share of the episodes that fits in memory.

The steps sort rows and look at neighbours, which is slow on wide rows. So they get only the
columns that they mention, with a row number in place of each wide value, and Arrow then gathers
the values that those numbers stand for.
"""

import re
from collections.abc import Mapping
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.timeline.engine import Output, Program
from reagent_lite.timeline.episodes import NEXT
from reagent_lite.timeline.local.spill import named
from reagent_lite.timeline.local.spread import whole
from reagent_lite.timeline.sql import select


def run_bucket(
    db: duckdb.DuckDBPyConnection, program: Program, rows: pa.Table
) -> tuple[dict[str, Any], pa.Table, pa.Table | None]:
    """The tallies, the transitions and the rows set aside, for rows of `decisions`."""
    db.register("decisions", _narrow(program, rows))
    tallies: dict[str, Any] = {}
    for step in program.steps:
        if not step.tallies:
            db.execute(f"CREATE OR REPLACE TEMP VIEW {step.view} AS {step.sql}")
            continue
        db.register(step.view, db.sql(step.sql).to_arrow_table())
        totals = db.sql(f"SELECT {', '.join(step.tallies.values())} FROM {step.view}").fetchall()
        tallies |= zip(step.tallies, totals[0], strict=True)
    set_aside = program.set_aside if tallies["bad"] else None
    return (
        tallies,
        _gather(db, program, program.transitions, rows),
        set_aside and _gather(db, program, set_aside, rows),
    )


def _narrow(program: Program, rows: pa.Table) -> pa.Table:
    outputs = [program.transitions, *filter(None, [program.set_aside])]
    texts = [step.sql for step in program.steps]
    texts += [sql for step in program.steps for sql in step.tallies.values()]
    texts += [
        sql for output in outputs for sql in output.columns.values() if sql not in rows.schema.names
    ]
    mentioned = set(re.findall(r"\w+", " ".join(texts)))
    numbers = np.arange(rows.num_rows, dtype=np.int32)
    columns = {name: rows[name] for name in rows.schema.names if name in mentioned}
    for logged, own in NEXT.values():
        for name, first in ((logged, 0), (own, rows.num_rows)):
            if name in columns:
                columns[name] = pa.array(numbers + first, mask=rows[name].is_null().to_numpy())
    # An episode's place in the sorted ids sorts as the id does, and faster.
    episodes = pc.dictionary_encode(whole(rows["mdp_id"]))
    columns["mdp_id"] = pc.rank(episodes.dictionary).cast(pa.int32()).take(episodes.indices)
    return pa.table(columns | {"_number": numbers})


def _gather(
    db: duckdb.DuckDBPyConnection, program: Program, output: Output, rows: pa.Table
) -> pa.Table:
    logged = set(rows.schema.names)
    computed = {name: sql for name, sql in output.columns.items() if sql not in logged}
    aliases = {name: f"o{index}" for index, name in enumerate(computed)}
    columns = {aliases[name]: sql for name, sql in computed.items()}
    columns |= {
        "_number": "_number",
        "_episode": "coalesce(mdp_id, 0)",
        "_step": "sequence_number_ordinal",
    }
    found = db.sql(
        select(columns, f"{program.steps[-1].view} WHERE {output.where}")
    ).to_arrow_table()
    place = found["_episode"].to_numpy().astype(np.int64) << 32 | found["_step"].to_numpy()
    found = found.take(np.argsort(place, kind="stable"))
    result = {}
    for name, sql in output.columns.items():
        if name not in computed:
            column = rows[sql].take(found["_number"])
        elif name in NEXT:
            column = _either(rows, NEXT[name]).take(found[aliases[name]])
        else:
            column = found[aliases[name]]
        fields = program.field_names.get(name)
        result[name] = named(column, fields) if fields else column
    return pa.table(result)


def _either(rows: pa.Table, names: tuple[str, str]) -> pa.Array:
    """The logged values and then the row's own next ones, as `_narrow` numbered them."""
    return whole(
        pa.chunked_array([whole(rows[name]) for name in names if name in rows.schema.names])
    )


def merge(tallies: Mapping[str, str], found: list[dict[str, Any]]) -> dict[str, Any]:
    """The tallies of all the buckets as one."""
    merged = {}
    for name, sql in tallies.items():
        values = [each[name] for each in found if each[name] is not None]
        combine: Any = {"min": min, "max": max}.get(sql[:3], sum)
        merged[name] = combine(values) if values else None
    return merged
