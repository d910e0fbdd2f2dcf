"""Decisions and feedback as rows that the timeline reads without any settings."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError
from reagent_lite.serving.decider import Decision, Prepared
from reagent_lite.serving.features import Features
from reagent_lite.serving.log_file import LogFile
from reagent_lite.serving.log_types import FORMAT_VERSION, MAX_EXTRA_NAMES, Column, LogTypes
from reagent_lite.serving.messages import (
    MAX_NAME,
    MAX_NUMBER,
    Feedback,
    RequestError,
    check_ids,
    shown,
)
from reagent_lite.serving.options import ServeOptions

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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

    def __init__(self, folder: Path, options: ServeOptions) -> None:
        self.folder = folder
        self._types = LogTypes(folder)
        self._decisions, self._feedback = self._files = [
            LogFile(
                folder,
                prefix,
                fsync=options.fsync,
                max_bytes=int(options.rotate_mb * 2**20),
                max_seconds=options.rotate_seconds,
            )
            for prefix in ("decisions", "feedback")
        ]
        self._encode = msgspec.json.Encoder().encode_lines
        self._last = self._second = 0
        self._second_text = ""

    @property
    def problem(self) -> str | None:
        return self._decisions.problem or self._feedback.problem

    def admit_model(self, inputs: Schema) -> None:
        try:
            self._types.admit_model(inputs)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --log-dir."
            ) from error

    def write_decisions(self, prepared: Sequence[Prepared], decisions: Sequence[Decision]) -> None:
        rows = []
        for one, decision in zip(prepared, decisions, strict=True):
            request = one.request
            microseconds, timestamp = self._now()
            order = request.sequence_number
            if order is None:
                order = microseconds
            elif type(order) is not int:
                order = _microseconds(order)
            alone = request.mdp_id is None
            row = _DecisionRow(
                FORMAT_VERSION,
                decision["decision_id"],
                decision["decision_id"] if alone else str(request.mdp_id),
                order,
                timestamp,
                decision["model_version"],
                alone,
                one.state_features,
                decision["action"],
                decision["action_probability"],
            )
            if request.unit_id is not None:
                row.unit_id = str(request.unit_id)
            offered = self._admit_unknown(one, row) if one.oddities else one.possible_actions
            if offered:
                row.possible_actions = offered
                row.action_index = index = decision["action_index"]
                row.action = offered[index]
                row.action_probabilities = decision["probabilities"]
            rows.append(row)
        self._decisions.append(self._encode(rows))

    def feedback_row(self, feedback: Feedback) -> FeedbackRow:
        """Raises `RequestError` for feedback that cannot be logged as it was sent."""
        check_ids(decision_id=feedback.decision_id, feedback_id=feedback.feedback_id)
        if feedback.reward is None and not feedback.metrics:
            raise RequestError("reward", "is required unless metrics are given.")
        metrics: Features = {}
        for name, value in (feedback.metrics or {}).items():
            if not isinstance(value, int | float) or abs(value) > MAX_NUMBER:
                problem = f"must be a number within ±{MAX_NUMBER:g}, not {shown(value)}."
                raise RequestError(f"metrics.{name}", problem)
            metrics[name] = float(value)
        for name in metrics.keys() - self._types.admit("metrics", metrics).keys():
            raise RequestError(
                f"metrics.{name}",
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
        self._feedback.append(self._encode(rows))

    def tend(self) -> None:
        for file in self._files:
            file.tend()

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _admit_unknown(self, one: Prepared, row: _DecisionRow) -> list[Any]:
        """Keep the features that the model does not know, for the next model, where it is safe."""

        def admitted(column: Column, features: Features) -> Features:
            kept = self._types.admit(column, features)
            if len(kept) < len(features):
                left_out = features.keys() - kept.keys()
                one.oddities += [
                    ("unlogged", column, "") for x in left_out if features[x] is not None
                ]
            return kept

        if ("unknown", "state_features", "") in one.oddities:
            row.state_features = admitted("state_features", one.state_features)
        if ("unknown", "possible_actions", "") in one.oddities:
            return [admitted("possible_actions", candidate) for candidate in one.possible_actions]
        return one.possible_actions

    def _now(self) -> tuple[int, str]:
        """Never the same twice, nor earlier: the time orders an episode, and resent feedback."""
        self._last = now = max(time.time_ns() // 1000, self._last + 1)
        second, fraction = divmod(now, 1_000_000)
        if second != self._second:
            self._second = second
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        return now, f"{self._second_text}.{fraction:06}Z"


def _microseconds(moment: Any) -> int:
    aware: datetime = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1)
