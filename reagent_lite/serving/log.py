"""The decision log: decisions and feedback as rows that the timeline reads without settings."""

import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from reagent_lite.data.actions import ActionSpace
from reagent_lite.data.items import ItemTable
from reagent_lite.data.schema import Schema
from reagent_lite.data.values import to_microseconds
from reagent_lite.errors import InputError
from reagent_lite.serving.deployment import Deployment
from reagent_lite.serving.encoding import EncodedRequest, Features
from reagent_lite.serving.log_file import LogFile
from reagent_lite.serving.log_types import (
    FORMAT_VERSION,
    MAX_EXTRA_NAMES,
    MAX_RECURRING_NAMES,
    MIN_SIGHTINGS,
    Column,
    FeatureTypes,
)
from reagent_lite.serving.models import Decision
from reagent_lite.serving.router import Routed
from reagent_lite.serving.schemas import (
    MAX_NAME,
    MAX_NUMBER,
    Feedback,
    RequestError,
    check_ids,
    describe,
)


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
    # The timeline of any release carries these along, so they need no new format version.
    experiment: str | None = None
    arm: str | None = None
    arm_version: str | None = None
    candidate_share: float | None = None
    fallback: str | UnsetType | None = UNSET
    default_action: str | Features | None = None
    default_action_probability: float | None = None
    shadow: dict[str, Decision] | None = None
    history: list[Features] | None = None
    history_steps: int | None = None
    ages_as_of: float | None = None
    time_features: list[str] | None = None
    described_items: list[Features] | None = None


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
        self._time_features: list[str] | None = None

    @property
    def problem(self) -> str | None:
        """Why the log cannot be written, or None."""
        return self._decisions.problem or self._feedback.problem

    def admit_models(self, *schemas: Schema) -> None:
        """Raises `InputError` if these models' decisions cannot be logged in the folder."""
        try:
            self._types.admit_model(*schemas)
            times = {name for inputs in schemas for name in inputs.times}
            self._time_features = sorted(times.union(self._time_features or ())) or None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --log-dir."
            ) from error

    def keep_items(self, items: ItemTable) -> None:
        """Add a bundle's item table to the folder's, by which the timeline reads the logged ids."""
        try:
            self._types.keep_items(items)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --log-dir."
            ) from error

    def admit_actions(self, space: ActionSpace) -> None:
        """Raises `RequestError` if a request's actions are not of the folder's kind."""
        self._types.admit_actions(space)

    def write_decisions(self, decided: Sequence[Routed], deployment: Deployment | None) -> None:
        rows = [self._decision_row(one.encoded, one.decision) for one in decided]
        if deployment is not None:
            experiment, share = deployment.experiment, deployment.candidate_share
            for row, one in zip(rows, decided, strict=True):
                row.experiment, row.candidate_share = experiment, share
                row.arm, row.arm_version = one.arm.name, one.arm.version
                row.fallback, row.shadow = one.encoded.fallback, one.shadow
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
                f"cannot be logged. A name has 1 to {MAX_NAME} printable characters, and differs "
                f"from the others in more than case. After the first {MAX_EXTRA_NAMES}, a log "
                f"takes a name that is sent {MIN_SIGHTINGS} times, up to {MAX_RECURRING_NAMES:,}.",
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
            if (
                "unknown",
                "possible_actions",
                "",
            ) in encoded.anomalies and encoded.new_items is None:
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
        row.time_features, row.described_items = self._time_features, encoded.new_items or None
        if request.timestamp is not None:
            row.ages_as_of = request.settle_time()
        if request.unit_id is not None:
            row.unit_id = str(request.unit_id)
        if "action_index" in decision:
            row.possible_actions = candidates
            row.action_index = index = decision["action_index"]
            row.action = candidates[index]
            row.action_probabilities = decision.get("probabilities")
        if (default := encoded.default) is not None:
            row.default_action = default.action
            row.default_action_probability = default.probability
            row.fallback = encoded.fallback
        if (history := encoded.history) is not None:
            row.history, row.history_steps = history.logged, history.steps
            if history.unknown_features:
                for step in history.logged:
                    features = step["state_features"]
                    step["state_features"] = self._loggable("state_features", features, encoded)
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
