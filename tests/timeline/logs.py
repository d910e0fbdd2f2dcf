"""Small logs, in each format."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def row(episode, step, action="a", **others):
    base = {"mdp_id": episode, "sequence_number": step, "state_features": {"x": 0.5}}
    return base | {"action": action, "reward": 1.0} | others


def episode(name, length, **last):
    rows = [row(name, step, state_features={"x": float(step)}) for step in range(length)]
    rows[-1] |= last
    return rows


def columns_of(rows):
    return list(dict.fromkeys(name for each in rows for name in each))


def as_jsonl(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, columns_of(rows), lineterminator="\n", **options)
    writer.writeheader()
    for each in rows:
        nested = {name: value for name, value in each.items() if isinstance(value, dict | list)}
        writer.writerow(each | {name: json.dumps(value) for name, value in nested.items()})
    return text.getvalue()


def as_table(rows):
    return pa.table({name: [each.get(name) for each in rows] for name in columns_of(rows)})


def write(path, rows):
    """Write rows in the format that the name says. Text and bytes are written as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet" and not isinstance(rows, bytes):
        pq.write_table(rows if isinstance(rows, pa.Table) else as_table(rows), path)
        return path
    if isinstance(rows, list):
        rows = as_csv(rows) if path.suffix == ".csv" else as_jsonl(rows)
    path.write_bytes(rows if isinstance(rows, bytes) else rows.encode())
    return path


def read(folder):
    """The transitions as dicts, by episode and step."""
    rows = pq.read_table(folder).to_pylist()
    return sorted(rows, key=lambda each: (each["mdp_id"], each["sequence_number_ordinal"]))


def column(rows, name):
    return [each[name] for each in rows]


def endings(rows):
    """How each episode ends."""
    ends = (each for each in rows if each["terminal"] or each["truncated"])
    return {each["mdp_id"]: "terminal" if each["terminal"] else "truncated" for each in ends}
