"""Played episodes as rows of logs, in a table or in the format that a file's name asks for."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.envs.play import Episode
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, atomic_file

Rows = list[dict[str, Any]]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def log_rows(episode: Episode, mdp_id: str, model_version: str | None) -> Rows:
    """A row for each step. The last row of a truncated episode also holds the final state."""
    rows: Rows = [
        {
            "mdp_id": mdp_id,
            "sequence_number": number,
            "state_features": step.observation.state_features,
            "action": step.decision.action,
            "action_probability": step.decision.probability,
            "possible_actions": step.observation.possible_actions,
            "action_index": step.decision.index,
            "action_probabilities": step.decision.probabilities,
            "reward": step.reward,
            "metrics": step.metrics,
            "terminal": False,
            "next_state_features": None,
            "possible_next_actions": None,
            "model_version": model_version,
        }
        for number, step in enumerate(episode.steps)
    ]
    if episode.terminal:
        rows[-1]["terminal"] = True
    else:
        rows[-1]["next_state_features"] = episode.observation.state_features
        rows[-1]["possible_next_actions"] = episode.observation.possible_actions
    return rows


def to_table(chunks: Iterable[Rows]) -> pa.Table:
    """All the rows, without the columns that are empty throughout."""
    # A column's type is known only at the end: a rare feature may be null in every early chunk.
    tables = [pa.Table.from_pylist(rows) for rows in chunks]
    table = pa.concat_tables(tables, promote_options="permissive")
    return table.drop_columns([each.name for each in table.schema if pa.types.is_null(each.type)])


def write_logs(chunks: Iterable[Rows], output: PathLike) -> None:
    """Write the rows. A name with no known format is refused before the first chunk is read."""
    name = Path(Path(output).name.lower())
    compression = _COMPRESSIONS.get(name.suffix)
    suffix = Path(name.stem).suffix if compression else name.suffix
    is_parquet = suffix in (".parquet", ".pq") and not compression
    if not is_parquet and suffix not in (".csv", ".jsonl", ".ndjson", ".json"):
        raise InputError(
            f"The name {output} does not say which format to write. End it in .parquet, .jsonl or "
            ".csv; the last two may be followed by .gz, .bz2 or .zst."
        )
    with atomic_file(output) as file:
        if is_parquet:
            pq.write_table(to_table(chunks), file, row_group_size=100_000)
            return
        with pa.output_stream(file, compression=compression) as stream:
            for number, rows in enumerate(chunks):
                if suffix == ".csv":
                    stream.write(_csv(rows, header=number == 0))
                else:
                    stream.write(_json_lines(rows))


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _json_lines(rows: Rows) -> bytes:
    filled = ({key: value for key, value in row.items() if value is not None} for row in rows)
    return b"\n".join(map(_json, filled)) + b"\n"


def _csv(rows: Rows, *, header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(rows[0].keys())
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return text.getvalue().encode()


def _csv_cell(value: Any) -> Any:
    return _json(value).decode() if isinstance(value, dict | list | bool) else value
