"""Reading `items.path` by the rules for logs, and checking the logged ids against it."""

import difflib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from reagent_lite.data.items import (
    BUNDLE_FILE,
    LOG_FILE,
    MAX_ITEMS,
    MAX_UNLISTED,
    NEW_ITEMS,
    ItemTable,
)
from reagent_lite.data.join import described_items
from reagent_lite.errors import InputError
from reagent_lite.output import scratch_folder
from reagent_lite.settings import Settings, load_settings
from reagent_lite.timeline import problems
from reagent_lite.timeline.engine import Engine, Positions
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Inputs, Source, find_inputs
from reagent_lite.timeline.ingest.typed_table import ingest
from reagent_lite.timeline.manifest import TableSchema

_ROLES = (
    "action",
    "state_features",
)  # an item's id is read as an action is, and the rest as a state
_SPELLING = {"feature_types", "missing", "date_order", "decimal", "encoding"}


def find_items(engine: Engine, inputs: Inputs, settings: Settings) -> ItemTable | None:
    """The table that the settings name, or else the one that the service keeps beside its log."""
    path = settings.items.path
    if path is None:
        served = (member.file for member in inputs.members if member.file.service)
        files = sorted({Path(file.path).with_name(LOG_FILE) for file in served})
        found = None
        for table in (ItemTable.read(file) for file in files if file.is_file()):
            found = found.updated(table) if found else table
        return found
    for file in (Path(path, BUNDLE_FILE), Path(path, "policy", BUNDLE_FILE)):
        if file.is_file() and file.with_name("manifest.json").is_file():
            return ItemTable.read(file)
    try:
        return _ingest(engine, path, settings, inputs.warnings)
    except InputError as error:
        raise InputError(f"items.path: {error}") from error


def _ingest(engine: Engine, path: str, settings: Settings, warnings: list[str]) -> ItemTable:
    key = settings.items.key
    own = load_settings(
        {
            "one_step": True,
            "columns": {"action": key, "state_features": [key, "*"]},
            "logs": settings.logs.model_dump(include=_SPELLING),
            "items": {"path": path},
        }
    )
    own.logs.feature_types[key] = "text"
    inputs = find_inputs(path, None, own, find=engine.find)
    inputs = replace(inputs, sources=[Source(_ROLES, each.members) for each in inputs.sources])
    with scratch_folder() as scratch:
        typed = ingest(inputs, own, scratch, threads=1)
        if key not in typed.plan.state:
            names = ", ".join(map(repr, inputs.members[0].columns[:20]))
            raise InputError(
                f"{path} has no column {key!r}; it has {names}. Set items.key to its column of ids."
            )
        rows = pa.concat_tables(job() for job in typed.decisions())
    plan, positions = typed.plan, Positions(inputs.members, typed.starts)
    warnings += plan.warnings
    if len(rows) > MAX_ITEMS:
        raise InputError(f"{path} has {len(rows):,} items; the limit is {MAX_ITEMS:,}.")
    for position, problem in enumerate(rows["_problem"].to_pylist()):
        if problem:
            check, column, value = problem.split(problems.SEPARATOR, 2)
            cause = problems.explain(check, column, value, own.logs).removeprefix("state_features.")
            raise InputError(f"{positions.locate(position)}: {cause}.")
    ids = rows["action"].to_pylist()
    _check_ids(ids, key, positions)
    fields = zip(plan.state, rows["state_features"].flatten(), strict=True)
    columns = {name: values.to_pylist() for name, values in fields} | {key: ids}
    return ItemTable(key, plan.state, columns, sorted(plan.times), sorted(plan.id_lists))


def _check_ids(ids: list[str | None], key: str, positions: Positions) -> None:
    if None in ids:
        raise InputError(f"{positions.locate(ids.index(None))} has no {key}. Give each item one.")
    repeated = [id for id, count in Counter(ids).items() if count > 1]
    if repeated:
        first = ids.index(repeated[0])
        second = ids.index(repeated[0], first + 1)
        raise InputError(
            f"The {key} {repeated[0]!r} is in both {positions.locate(first)} and "
            f"{positions.locate(second)}. Ids that repeat: {len(repeated):,}. Keep one row for "
            "each item."
        )


def with_items(table: TableSchema, items: ItemTable, plan: Plan, engine: Engine) -> TableSchema:
    """The schema of logs whose actions are ids. To every later stage they are parametric."""
    where = plan.settings.items.path or "the item table beside the log"
    if table.action_kind != "discrete" or plan.action_parts or plan.masks:
        raise InputError(
            "With an item table, action must hold one id and possible_actions a list of ids, but "
            f"in {plan.label} they hold features or masks. Log ids, or remove items.path."
        )
    features = [*plan.state, *items.types, "action"]
    for name in sorted(plan.settings.logs.feature_types.keys() - set(features)):
        near = ", ".join(map(repr, difflib.get_close_matches(name, features, 5, cutoff=0)))
        raise InputError(
            f"The setting logs.feature_types names {name!r}, which neither the logs nor the items "
            f"have. The nearest are: {near}."
        )
    unknown = set(table.actions) - items.row_of.keys()
    if unknown and NEW_ITEMS in plan.extras:
        cells = engine.query(f"SELECT DISTINCT {NEW_ITEMS} FROM transitions")
        unknown -= {item["id"] for (cell,) in cells for item in described_items(cell)}
    if unknown:
        raise InputError(
            f"{len(unknown):,} of the {len(table.actions):,} ids in the logs, such as "
            f"{min(unknown)!r}, are not in {where}, whose {items.key} holds ids such as "
            f"{items.ids[0]!r}. Add a row for each, even with no features, or correct items.key."
        )
    if len(items.ids) > MAX_UNLISTED and _has_unlisted_rows(plan, engine):
        raise InputError(
            f"In a row without possible_actions every item is a candidate, and {where} has "
            f"{len(items.ids):,}, beyond the limit of {MAX_UNLISTED:,}. Log each row's candidates."
        )
    return table.model_copy(
        update={
            "action_kind": "parametric",
            "actions": [],
            "action_features": items.types,
            "times": sorted({*table.times, *items.times}),
            "id_lists": sorted({*table.id_lists, *items.id_lists}),
            "item_key": items.key,
            "items_checksum": items.checksum,
        }
    )


def _has_unlisted_rows(plan: Plan, engine: Engine) -> bool:
    unlisted = "SELECT 1 FROM transitions WHERE possible_actions IS NULL LIMIT 1"
    return not plan.has("possible_actions") or bool(engine.query(unlisted))
