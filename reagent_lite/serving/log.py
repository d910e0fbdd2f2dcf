"""The decision log: decisions and feedback as rows that the timeline reads without settings."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from reagent_lite.data.actions import ActionKind
from reagent_lite.data.schema import Schema
from reagent_lite.data.values import (
    MISSING_WORDS,
    BadValueError,
    Scalar,
    parse_number,
    to_microseconds,
)
from reagent_lite.errors import InputError, newer_format
from reagent_lite.serving.encoding import EncodedRequest, Features
from reagent_lite.serving.log_file import LogFile
from reagent_lite.serving.models import Decision
from reagent_lite.serving.schemas import (
    MAX_NAME,
    MAX_NUMBER,
    Feedback,
    RequestError,
    check_ids,
    describe,
)

FORMAT_VERSION = 1
TYPES_FILE = ".types"  # hidden, so that `LOG_DIR/*` names only logs
MAX_EXTRA_NAMES = 500

Column = Literal["state_features", "possible_actions", "metrics"]
Kind = Literal["number", "text"]

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class _DecisionRow(msgspec.Struct, omit_defaults=True, gc=False):
    format_version: int
    decision_id: str
    mdp_id: str
    sequence_number: int
    timestamp: str
    model_version: str
    terminal: bool
    state_features: Features
    action: str | Features
    action_probability: float | None
    unit_id: str | None = None
    possible_actions: list[Any] | None = None
    action_index: int | None = None
    action_probabilities: list[float] | None = None


class FeedbackRow(msgspec.Struct, omit_defaults=True, gc=False):
    format_version: int
    decision_id: str
    timestamp: str
    reward: float | None = None
    metrics: Features | None = None
    feedback_id: str | None = None
    terminal: bool | None = None


class DecisionLog:
    """Methods that write raise `OSError` when they cannot, and then have logged nothing."""

    def __init__(self, folder: Path, *, fsync: bool, max_bytes: int, max_seconds: float) -> None:
        self.folder = folder
        self._types = FeatureTypes(folder)
        self._decisions, self._feedback = (
            LogFile(folder, prefix, fsync=fsync, max_bytes=max_bytes, max_seconds=max_seconds)
            for prefix in ("decisions", "feedback")
        )
        self._to_lines = msgspec.json.Encoder().encode_lines
        self._last_microseconds = self._second = 0
        self._second_text = ""

    @property
    def problem(self) -> str | None:
        """Why the log cannot be written, or None."""
        return self._decisions.problem or self._feedback.problem

    def admit_model(self, inputs: Schema) -> None:
        """Raises `InputError` if this model's decisions cannot be logged in the folder."""
        try:
            self._types.admit_model(inputs)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --log-dir."
            ) from error

    def write_decisions(
        self, requests: Sequence[EncodedRequest], decisions: Sequence[Decision]
    ) -> None:
        rows = [self._decision_row(*pair) for pair in zip(requests, decisions, strict=True)]
        self._decisions.append(self._to_lines(rows))

    def feedback_row(self, feedback: Feedback) -> FeedbackRow:
        """Raises `RequestError` for feedback that cannot be logged as it was sent."""
        check_ids(decision_id=feedback.decision_id, feedback_id=feedback.feedback_id)
        if feedback.reward is None and not feedback.metrics:
            raise RequestError("reward", "is required unless metrics are given.")
        metrics: Features = {}
        for name, value in (feedback.metrics or {}).items():
            if not (isinstance(value, int | float) and abs(value) <= MAX_NUMBER):
                problem = f"must be a number within ±{MAX_NUMBER:g}, not {describe(value)}."
                raise RequestError(f"metrics.{name}", problem)
            metrics[name] = float(value)
        if refused := metrics.keys() - self._types.admit("metrics", metrics).keys():
            raise RequestError(
                f"metrics.{min(refused)}",
                f"cannot be logged. A log takes up to {MAX_EXTRA_NAMES} names, of 1 to {MAX_NAME} "
                "printable characters, that differ in more than case.",
            )
        return FeedbackRow(
            FORMAT_VERSION,
            feedback.decision_id,
            self._now()[1],
            feedback.reward,
            metrics or None,
            None if feedback.feedback_id is None else str(feedback.feedback_id),
            feedback.terminal,
        )

    def write_feedback(self, rows: Sequence[FeedbackRow]) -> None:
        self._feedback.append(self._to_lines(rows))

    def maintain(self) -> None:
        """Rotate files by age, and check whether a log that failed can be written again."""
        self._decisions.maintain()
        self._feedback.maintain()

    def close(self) -> None:
        self._decisions.close()
        self._feedback.close()

    def _decision_row(self, encoded: EncodedRequest, decision: Decision) -> _DecisionRow:
        request = encoded.request
        microseconds, timestamp = self._now()
        sequence_number = request.sequence_number
        if sequence_number is None:
            sequence_number = microseconds
        elif isinstance(sequence_number, datetime):
            sequence_number = to_microseconds(sequence_number)
        state, candidates = encoded.logged_state, encoded.logged_candidates
        if encoded.anomalies:
            if ("unknown", "state_features", "") in encoded.anomalies:
                state = self._loggable("state_features", state, encoded)
            if ("unknown", "possible_actions", "") in encoded.anomalies:
                candidates = [self._loggable("possible_actions", c, encoded) for c in candidates]
        is_own_episode = request.mdp_id is None
        row = _DecisionRow(
            FORMAT_VERSION,
            decision["decision_id"],
            decision["decision_id"] if is_own_episode else str(request.mdp_id),
            sequence_number,
            timestamp,
            decision["model_version"],
            is_own_episode,
            state,
            decision["action"],
            decision["action_probability"],
        )
        if request.unit_id is not None:
            row.unit_id = str(request.unit_id)
        if candidates:
            row.possible_actions = candidates
            row.action_index = index = decision["action_index"]
            row.action = candidates[index]
            row.action_probabilities = decision["probabilities"]
        return row

    def _loggable(self, column: Column, features: Features, encoded: EncodedRequest) -> Features:
        """Features that this model does not know are kept for the next, where their types allow."""
        kept = self._types.admit(column, features)
        if len(kept) < len(features):
            for name in features.keys() - kept.keys():
                if features[name] is not None:
                    encoded.anomalies.append(("unlogged", column, ""))
        return kept

    def _now(self) -> tuple[int, str]:
        """Strictly increasing, since the time orders an episode's rows, and resent feedback."""
        self._last_microseconds = now = max(time.time_ns() // 1000, self._last_microseconds + 1)
        second, fraction = divmod(now, 1_000_000)
        if second != self._second:
            self._second = second
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        return now, f"{self._second_text}.{fraction:06}Z"


class _StoredTypes(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    action_kind: ActionKind | None = None
    types: dict[Column, dict[str, Kind]] = {}
    extra_names: dict[Column, int] = {}
    """How many of the names came from requests rather than from a model."""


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

    def admit_model(self, inputs: Schema) -> None:
        """Raises `InputError` if its decisions could not be read together with earlier ones."""
        advice = "Serve this bundle with another --log-dir."
        with self._updating() as stored:
            if stored.action_kind not in (None, inputs.action_kind):
                raise InputError(
                    f"{self._folder} logs {stored.action_kind} actions, and this bundle's are "
                    f"{inputs.action_kind}. {advice}"
                )
            stored.action_kind = inputs.action_kind
            columns: tuple[Column, Column] = ("state_features", "possible_actions")
            groups = inputs.state_features, inputs.action_features
            for column, features in zip(columns, groups, strict=True):
                types = stored.types.setdefault(column, {})
                for feature in features:
                    kind = feature.kind
                    if kind and types.setdefault(feature.name, kind) != kind:
                        raise InputError(
                            f"{self._folder} logs the feature {feature.name!r} as "
                            f"{types[feature.name]}, and this bundle takes it as {kind}. {advice}"
                        )

    def admit(self, column: Column, features: Features) -> Features:
        """Those of the features that can be logged. New names are recorded, while there is room."""
        types = self._stored.types.get(column, {})
        if not features.keys() <= types.keys():
            types = self._record_new_names(column, features)
        kept = {}
        for name, value in features.items():
            kind = types.get(name)
            if type(value) is not str:
                if kind == "number" or (kind == "text" and value is None):
                    kept[name] = value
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
        if new_kinds and _addable(new_kinds, self._stored, column):
            with self._updating() as stored:  # another worker may have recorded them meanwhile
                names = _addable(new_kinds, stored, column)
                types = stored.types.setdefault(column, {})
                types |= {name: new_kinds[name] for name in names}
                stored.extra_names[column] = stored.extra_names.get(column, 0) + len(names)
        return types

    @contextmanager
    def _updating(self) -> Iterator[_StoredTypes]:
        """The file's content, under a lock that all workers honor. Saved if the block succeeds."""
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
                with (self._folder / f"{TYPES_FILE}.new").open("wb") as scratch:
                    scratch.write(after)
                    scratch.flush()
                    os.fsync(scratch.fileno())
                Path(scratch.name).replace(file)
            self._stored = stored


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


def _addable(names: Iterable[str], stored: _StoredTypes, column: Column) -> list[str]:
    """Those of the new names that are valid and that there is room for."""
    room = MAX_EXTRA_NAMES - stored.extra_names.get(column, 0)
    if room <= 0:
        return []
    # Spark takes names that differ only in case for one name.
    taken = {name.lower() for name in stored.types.get(column, ())}
    addable = []
    for name in names:
        if 0 < len(name) <= MAX_NAME and name.isprintable() and name.lower() not in taken:
            taken.add(name.lower())
            addable.append(name)
    return addable[:room]


def _read_types(content: bytes, file: Path) -> _StoredTypes:
    try:
        version = msgspec.json.decode(content, type=_Version).format_version
        if version <= FORMAT_VERSION:
            return msgspec.json.decode(content, type=_StoredTypes)
    except msgspec.DecodeError as error:
        raise InputError(f"Cannot read {file}: {error}. Use another --log-dir.") from None
    raise newer_format(file, version, FORMAT_VERSION)
