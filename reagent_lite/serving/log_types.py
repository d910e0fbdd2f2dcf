"""What a log folder holds: its kind of action, and the name and the type of each feature."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from reagent_lite.data.actions import ActionKind, ActionSpace, Continuous
from reagent_lite.data.items import LOG_FILE, ItemTable
from reagent_lite.data.schema import Schema
from reagent_lite.data.values import MISSING_WORDS, BadValueError, Scalar, parse_number, to_text
from reagent_lite.errors import InputError, newer_format
from reagent_lite.serving.encoding import Features
from reagent_lite.serving.schemas import MAX_NAME, MAX_NUMBER, RequestError, describe_actions

FORMAT_VERSION = 1
_ITEMS_VERSION = 2  # of the types file, in a folder whose actions are the ids of items
TYPES_FILE = ".types"  # hidden, so that `LOG_DIR/*` names only logs

# Every logged name is a column of the next timeline, so names that no model knows are limited. The
# first are logged at once. Later ones must recur, which an id that is sent as a name does not.
MAX_EXTRA_NAMES = 500
MAX_RECURRING_NAMES = 10_000
MIN_SIGHTINGS = 3
_MAX_NAMES_COUNTED = 250_000

Column = Literal["state_features", "possible_actions", "metrics"]
Kind = Literal["number", "text"]

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class _StoredTypes(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    action_kind: ActionKind | None = None
    types: dict[Column, dict[str, Kind]] = {}
    extra_names: dict[Column, int] = {}
    """How many of the names came from requests rather than from a model."""
    item_key: str | None = None


class _Version(msgspec.Struct):
    format_version: int


class FeatureTypes:
    """The type of each feature in a log folder, shared by all workers, restarts and models.

    The timeline needs one type for each feature. A model settles it for the features that it knows.
    For any other, the first value to be logged does.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored = _StoredTypes()
        self._categorical: set[tuple[Column, str]] = set()
        """The features that some model takes as categories."""
        self._sightings: Counter[int] = Counter()
        """Of names that are not logged yet, by their hash, since names may be long."""

    def admit_model(self, *schemas: Schema) -> None:
        """Admit all these models or none. Raises `InputError` if they contradict the folder."""
        advice = "Serve this bundle with another --log-dir."
        categorical = set()
        with self._updating() as stored:
            for inputs in map(Schema.as_logged, schemas):
                if logged := _other_actions(stored, inputs.action_space):
                    raise InputError(
                        f"{self._folder} logs {logged}, and this bundle's are "
                        f"{describe_actions(inputs.action_space)}. {advice}"
                    )
                stored.action_kind, stored.item_key = inputs.action_kind, inputs.item_key
                if inputs.item_key:  # an older release would log features beside the ids
                    stored.format_version = _ITEMS_VERSION
                columns: tuple[Column, Column] = ("state_features", "possible_actions")
                groups = inputs.state_features, inputs.action_features
                for column, features in zip(columns, groups, strict=True):
                    types = stored.types.setdefault(column, {})
                    for feature in features:
                        kind = feature.kind
                        if kind and types.setdefault(feature.name, kind) != kind:
                            raise InputError(
                                f"{self._folder} logs the feature {feature.name!r} as "
                                f"{types[feature.name]}, and this bundle takes it as {kind}. "
                                f"{advice}"
                            )
                        if kind == "text":
                            categorical.add((column, feature.name))
        self._categorical |= categorical

    def keep_items(self, items: ItemTable) -> None:
        """The folder's item table keeps the items that later bundles drop, for the older rows."""
        file = self._folder / LOG_FILE
        with self._updating():
            kept = ItemTable.read(file).updated(items) if file.exists() else items
            self._replace(file, kept.content)

    def admit_actions(self, space: ActionSpace) -> None:
        """For a service without a model, whose first request settles the kind of action."""
        if self._stored.action_kind is None:
            with self._updating() as stored:
                if stored.action_kind is None:  # or else another worker has settled it
                    stored.action_kind = space.kind
                    stored.types["possible_actions"] = {f.name: "number" for f in space.features}
        if logged := _other_actions(self._stored, space):
            problem = (
                f"makes the actions {describe_actions(space)}, but this service logs {logged}."
            )
            raise RequestError("default_action", problem)

    def admit(self, column: Column, features: Features) -> Features:
        """Those of the features that can be logged. New names are recorded, while there is room."""
        types = self._stored.types.get(column, {})
        if not features.keys() <= types.keys():
            types = self._record_new_names(column, features)
        kept: Features = {}
        for name, value in features.items():
            kind = types.get(name)
            if type(value) is list:  # of ids, which a model has read
                kept[name] = value
            elif type(value) is not str:
                if kind == "number" or (kind == "text" and value is None):
                    kept[name] = value
                elif (column, name) in self._categorical:  # a code, as another arm would log it
                    kept[name] = to_text(value)
            elif kind == "text":
                kept[name] = value
            elif kind == "number":
                with suppress(BadValueError):
                    number = parse_number(value)
                    if number is None or abs(number) <= MAX_NUMBER:
                        kept[name] = number
        return kept

    def _record_new_names(self, column: Column, features: Features) -> dict[str, Kind]:
        """Returns the column's types, with those of the new names that could be added."""
        types = self._stored.types.get(column, {})
        new = {name: _first_kind(features[name]) for name in features if name not in types}
        new_kinds = {name: kind for name, kind in new.items() if kind}
        recurring = self._recurring(column, new_kinds)
        if new_kinds and _addable(new_kinds, recurring, self._stored, column):
            with self._updating() as stored:  # another worker may have recorded them meanwhile
                names = _addable(new_kinds, recurring, stored, column)
                types = stored.types.setdefault(column, {})
                types |= {name: new_kinds[name] for name in names}
                stored.extra_names[column] = stored.extra_names.get(column, 0) + len(names)
        return types

    def _recurring(self, column: Column, names: Iterable[str]) -> set[str]:
        """Count a sighting of each name, and give those that have been seen often enough."""
        if len(self._sightings) > _MAX_NAMES_COUNTED:
            self._sightings.clear()
        keys = {name: hash((column, name)) for name in names}
        self._sightings.update(keys.values())
        return {name for name, key in keys.items() if self._sightings[key] >= MIN_SIGHTINGS}

    @contextmanager
    def _updating(self) -> Iterator[_StoredTypes]:
        """The file's content, under a lock that all workers honor. Saved if the block succeeds."""
        import fcntl  # here, so that `monitor` can import this module on Windows

        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / TYPES_FILE
        # NFS grants an exclusive lock only on a file that is open for writing. Unlike with
        # `locks.lock_file` the file stays, as services of any release that share the folder expect.
        with (self._folder / ".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = file.read_bytes() if file.exists() else b""
            stored = _read_types(before or msgspec.json.encode(self._stored), file)
            yield stored
            after = msgspec.json.encode(stored)
            if after != before:
                self._replace(file, after)
            self._stored = stored

    @staticmethod
    def _replace(file: Path, content: bytes) -> None:
        with file.with_name(f"{file.name}.new").open("wb") as scratch:
            scratch.write(content)
            scratch.flush()
            os.fsync(scratch.fileno())
        Path(scratch.name).replace(file)


def _first_kind(value: Scalar) -> Kind | None:
    """The type that a new feature gets from its first value. A missing value does not settle it."""
    if not isinstance(value, str):
        return None if value is None else "number"
    if value.strip() in ("", *MISSING_WORDS):
        return None
    if _ISO_DATE.match(value):  # JSON has no other way to write a time
        with suppress(BadValueError):
            parse_number(value)
            return "number"
    return "text"


def _addable(
    names: Iterable[str], recurring: set[str], stored: _StoredTypes, column: Column
) -> list[str]:
    """Those of the new names that are valid and that there is room for."""
    used = stored.extra_names.get(column, 0)
    if used >= (MAX_RECURRING_NAMES if recurring else MAX_EXTRA_NAMES):
        return []
    # Spark takes names that differ only in case for one name.
    taken = {name.lower() for name in stored.types.get(column, ())}
    addable: list[str] = []
    for name in names:
        limit = MAX_RECURRING_NAMES if name in recurring else MAX_EXTRA_NAMES
        is_valid = 0 < len(name) <= MAX_NAME and name.isprintable() and name.lower() not in taken
        if is_valid and used + len(addable) < limit:
            taken.add(name.lower())
            addable.append(name)
    return addable


def _other_actions(stored: _StoredTypes, space: ActionSpace) -> str | None:
    """The folder's actions in words, if one timeline could not read them together with these."""
    if stored.action_kind not in (None, space.kind):
        return f"{stored.action_kind} actions"
    if stored.action_kind and bool(stored.item_key) != bool(space.item_key):
        return "the ids of items" if stored.item_key else "the features of each candidate"
    parts = stored.types.get("possible_actions")
    if isinstance(space, Continuous) and parts and parts.keys() != {f.name for f in space.features}:
        return f"continuous actions ({', '.join(sorted(parts))})"
    return None


def _read_types(content: bytes, file: Path) -> _StoredTypes:
    try:
        version = msgspec.json.decode(content, type=_Version).format_version
        if version <= _ITEMS_VERSION:
            return msgspec.json.decode(content, type=_StoredTypes)
    except msgspec.DecodeError as error:
        raise InputError(f"Cannot read {file}: {error}. Use another --log-dir.") from None
    raise newer_format(file, version, _ITEMS_VERSION)
