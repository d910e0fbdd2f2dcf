"""The timeline for tidy logs that fit in memory."""

import fnmatch
import glob
import hashlib
import os
from collections import Counter
from pathlib import Path

import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from reagent_lite.errors import InputError
from reagent_lite.timeline.manifest import Counts, Manifest, TableSchema

TYPES = {"number": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}


def _rows(logs):
    if hasattr(logs, "__arrow_c_stream__"):
        return pa.table(logs).to_pylist(maps_as_pydicts="strict")
    rows = []
    for name in [logs] if isinstance(logs, str | os.PathLike) else logs:
        found = sorted(
            glob.glob(f"{name}/**/*.*" if Path(name).is_dir() else str(name), recursive=True)
        )
        if not found:
            raise InputError(f"{name} does not exist.")
        for path in found:
            if path.endswith(".parquet"):
                rows += pq.read_table(path).to_pylist(maps_as_pydicts="strict")
            elif ".csv" in path:
                for row in pa.table(pd.read_csv(path, dtype={"mdp_id": str})).to_pylist():
                    rows.append(
                        {
                            k: orjson.loads(v) if isinstance(v, str) and v[:1] in "[{" else v
                            for k, v in row.items()
                        }
                    )
            else:
                import json

                rows += [
                    json.loads(x) for x in pa.input_stream(path).read().splitlines() if x.strip()
                ]
    return rows


def _types(maps):
    types = {}
    for features in maps:
        for name, value in (features or {}).items():
            if value != value:
                features[name] = None
            elif value is not None and name not in types:
                types[name] = {bool: "boolean", str: "text"}.get(type(value), "number")
    types = dict(sorted(types.items()))
    return types, pa.struct({name: TYPES[kind] for name, kind in types.items()})


def run(logs, folder, settings):
    rows = _rows(logs)
    if not rows:
        raise InputError("The logs hold no rows.")
    names = {"action_probability": "propensity", "state_features": "state"}
    names = {k: v for k, v in names.items() if k not in rows[0]}
    names |= settings.columns.model_dump(exclude_none=True)
    flat = names.get("state_features")
    flat = (
        [c for c in rows[0] if any(fnmatch.fnmatchcase(c, g) for g in flat)]
        if isinstance(flat, list)
        else []
    )
    late = {r["decision_id"]: r for r in rows if "action" not in r and "decision_id" in r}
    rows = [r for r in rows if "action" in r or "decision_id" not in r]
    for i, row in enumerate(rows):
        row.update({k: row.pop(v) for k, v in names.items() if isinstance(v, str) and v in row})
        dotted = {c[15:]: row.pop(c) for c in list(row) if c.startswith("state_features.")}
        if flat or dotted:
            row["state_features"] = dotted or {c: row.pop(c) for c in flat}
        if settings.one_step:
            row.update(mdp_id=f"{i:09}", sequence_number=0, terminal=True)
        if late:
            mine = late.get(row["decision_id"], {})
            row.update(
                reward=mine.get("reward", 0.0), terminal=mine.get("terminal") or row["terminal"]
            )
        for key in ("mdp_id", "sequence_number", "state_features", "action", "reward"):
            if key not in row:
                raise InputError(f"The logs have no column {key}. Set columns.{key}.")
        row["mdp_id"] = str(row["mdp_id"])
    rows.sort(key=lambda r: (r["mdp_id"], r["sequence_number"]))
    states, state_type = _types(
        [r["state_features"] for r in rows] + [r.get("next_state_features") for r in rows]
    )
    mapped = any(isinstance(r["action"], dict) for r in rows)
    offered = [a for r in rows for a in r.get("possible_actions") or []]
    kind = "discrete" if not mapped else "parametric" if offered else "continuous"
    features, action_type = (
        _types([r["action"] for r in rows] + offered) if mapped else ({}, pa.string())
    )
    metrics, metric_type = _types([r.get("metrics") for r in rows])
    for row in rows:
        if not mapped and row["action"] is not None:
            row["action"] = str(row["action"])
            row["possible_actions"] = [str(a) for a in row.get("possible_actions") or []] or None
        elif kind == "parametric" and row["action"] and row.get("action_index") is None:
            row["action_index"] = row["possible_actions"].index(row["action"])
    kept, ordinal, endings, seconds = [], 0, Counter(), False
    for row, after in zip(rows, [*rows[1:], {}], strict=True):
        if row["action"] in (None, ""):
            continue
        after = after if after.get("mdp_id") == row["mdp_id"] else {}
        ordinal += 1
        last = after.get("action") in (None, "")
        said = row.get("terminal") or after.get("terminal", row.get("terminal"))
        cut = ordinal >= (settings.episodes.max_steps or 2**62)
        ends = bool(said) or (not cut and said is None and settings.episodes.end == "terminal")
        gap = after["sequence_number"] - row["sequence_number"] if after else None
        if hasattr(gap, "total_seconds"):
            gap, seconds = gap.total_seconds(), True
        kept.append(
            row
            | {
                "sequence_number_ordinal": ordinal,
                "time_diff": gap,
                "began_earlier": False,
                "next_state_features": after.get("state_features", row.get("next_state_features")),
                "next_action": None if last else after["action"],
                "action_probability": row.get("action_probability"),
                "possible_next_actions": after.get("possible_actions") or None,
                "terminal": last and ends,
                "truncated": last and not ends,
            }
        )
        if last:
            endings[ends] += 1
            ordinal = 0
    types = dict.fromkeys(("reward", "action_probability", "time_diff"), pa.float64())
    types |= dict.fromkeys(("state_features", "next_state_features"), state_type)
    types |= {"action": action_type, "next_action": action_type, "metrics": metric_type}
    types |= dict.fromkeys(("possible_actions", "possible_next_actions"), pa.list_(action_type))
    columns = {}
    for name in dict.fromkeys(k for r in kept for k in r):
        values = [r.get(name) for r in kept]
        if not (name.startswith("possible") and not offered) and not (
            name == "metrics" and not metrics
        ):
            columns[name] = pa.array(values, types.get(name))
    path = folder / "part-00000.parquet"
    pq.write_table(pa.table(columns), path, row_group_size=65536)
    rewards = [r["reward"] for r in kept]
    actions = [] if mapped else sorted({r["action"] for r in kept} | set(map(str, offered)))
    return Manifest(
        schema=TableSchema(
            action_kind=kind,
            state_features=states,
            action_features=features,
            actions=actions,
            metrics=list(metrics),
        ),
        counts=Counts(
            rows_read=len(rows),
            transitions=len(kept),
            episodes=endings.total(),
            terminal=endings[True],
            truncated=endings[False],
        ),
        fingerprint=hashlib.sha256(path.read_bytes()).hexdigest()[:16],
        time_kind="seconds" if seconds else "steps",
        reward_min=min(rewards),
        reward_max=max(rewards),
        files=[path.name],
    )
