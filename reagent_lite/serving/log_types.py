"""What a log folder holds so far, so that no worker, restart or new model logs a contradiction.

The timeline needs one type for each feature. The model settles it for the features that it knows;
for any other, the first value to be logged does.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from reagent_lite.data.actions import ActionKind
from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError, newer_format
from reagent_lite.serving.features import Kind, kind_of
from reagent_lite.serving.messages import MAX_NAME

FORMAT_VERSION = 1
TYPES_FILE = ".types"  # hidden, so that `LOG_DIR/*` names only logs
MAX_EXTRA_NAMES = 500

Column = Literal["state_features", "possible_actions", "metrics"]


class _Stored(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    action_kind: ActionKind | None = None
    types: dict[Column, dict[str, Kind]] = {}
    extra_names: dict[Column, int] = {}
    """How many of the names came from requests rather than from a model."""


class _Version(msgspec.Struct):
    format_version: int


class LogTypes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored = _Stored()

    def admit_model(self, inputs: Schema) -> None:
        """Raises `InputError` if its decisions could not be read together with earlier ones."""
        mend = "Serve this bundle with another --log-dir."
        with self._changing() as stored:
            if stored.action_kind not in (None, inputs.action_kind):
                raise InputError(
                    f"{self._folder} logs {stored.action_kind} actions, and this bundle's are "
                    f"{inputs.action_kind}. {mend}"
                )
            stored.action_kind = inputs.action_kind
            columns: tuple[Column, Column] = ("state_features", "possible_actions")
            groups = inputs.state_features, inputs.action_features
            for column, features in zip(columns, groups, strict=True):
                types = stored.types.setdefault(column, {})
                for feature in features:
                    kind = kind_of(feature)
                    if kind and types.setdefault(feature.name, kind) != kind:
                        raise InputError(
                            f"{self._folder} logs the feature {feature.name!r} as "
                            f"{types[feature.name]}, and this bundle takes it as {kind}. {mend}"
                        )

    def admit(self, column: Column, values: dict[str, object]) -> dict[str, object]:
        """Those of the values that can be logged. New names are recorded, while there is room."""
        types = self._stored.types.get(column, {})
        new = [name for name in values if name not in types and values[name] is not None]
        if new and _fitting(new, self._stored, column):
            with self._changing() as stored:  # another worker may have recorded them meanwhile
                names = _fitting(new, stored, column)
                types = stored.types.setdefault(column, {})
                types |= {name: _kind(values[name]) for name in names}
                stored.extra_names[column] = stored.extra_names.get(column, 0) + len(names)
        return {
            name: value
            for name, value in values.items()
            if name in types and (value is None or types[name] == _kind(value))
        }

    @contextmanager
    def _changing(self) -> Iterator[_Stored]:
        """The file's content, under a lock that all workers honour. Saved if the block succeeds."""
        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / TYPES_FILE
        with (self._folder / ".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = file.read_bytes() if file.exists() else b""
            stored = _read(before or msgspec.json.encode(self._stored), file)
            yield stored
            after = msgspec.json.encode(stored)
            if after != before:
                with (self._folder / f"{TYPES_FILE}.new").open("wb") as scratch:
                    scratch.write(after)
                    scratch.flush()
                    os.fsync(scratch.fileno())
                Path(scratch.name).replace(file)
            self._stored = stored


def _kind(value: object) -> Kind:
    return "text" if isinstance(value, str) else "number"


def _fitting(names: list[str], stored: _Stored, column: Column) -> list[str]:
    """Those of the names that can be added."""
    room = MAX_EXTRA_NAMES - stored.extra_names.get(column, 0)
    if room <= 0:
        return []
    # Spark takes names that differ only in case for one name.
    taken = {name.lower() for name in stored.types.get(column, ())}
    fitting = []
    for name in names:
        if 0 < len(name) <= MAX_NAME and name.isprintable() and name.lower() not in taken:
            taken.add(name.lower())
            fitting.append(name)
    return fitting[:room]


def _read(content: bytes, file: Path) -> _Stored:
    try:
        version = msgspec.json.decode(content, type=_Version).format_version
        if version <= FORMAT_VERSION:
            return msgspec.json.decode(content, type=_Stored)
    except msgspec.DecodeError as error:
        raise InputError(f"Cannot read {file}: {error}. Use another --log-dir.") from None
    raise newer_format(file, version, FORMAT_VERSION)
