"""A request's `history` to the slots that follow its state, and to the steps that the log keeps."""

import math
from collections.abc import Mapping
from typing import Any

from reagent_lite.data.derived import epoch_seconds
from reagent_lite.data.history import action_columns, padding, slot
from reagent_lite.data.schema import Schema
from reagent_lite.data.values import BadValueError, is_list, parse_number, to_scalar
from reagent_lite.serving.encoding import (
    Anomaly,
    EncodedHistory,
    FeatureMapEncoder,
    Features,
    too_many_features,
)
from reagent_lite.serving.items import ItemActions
from reagent_lite.serving.schemas import (
    MAX_EXTRA_FEATURES,
    MAX_HISTORY,
    MAX_NUMBER,
    RequestError,
    describe,
)

_FIELDS = ("state_features", "action", "reward", "timestamp")


class HistoryEncoder:
    """Checks and encodes histories for one model. Its methods raise `RequestError`."""

    def __init__(self, inputs: Schema, item_actions: ItemActions | None = None) -> None:
        self._item_actions = item_actions
        self.steps, self._has_ages = inputs.history_steps, inputs.has_ages
        self._space, self._padding = inputs.action_space, padding(inputs)
        self._states = FeatureMapEncoder("history", inputs.state_features, may_be_empty=True)
        self._actions = FeatureMapEncoder(
            "history", action_columns(inputs), may_be_empty=self._space.finite
        )

    def encode(self, history: Any) -> EncodedHistory:
        """Only the latest steps, which the model sees, are read."""
        if history is None:
            raise RequestError(
                "history",
                f"is required, since the model sees the last {self.steps} steps. Send the "
                "episode's earlier steps, oldest first, or [] on its first step.",
            )
        if not is_list(history):
            raise RequestError("history", f"must be a list of steps, not {describe(history)}.")
        if len(history) > MAX_HISTORY:
            problem = f"has {len(history):,} steps; the limit is {MAX_HISTORY:,}."
            raise RequestError("history", f"{problem} Send only the last {self.steps}.")
        first = max(len(history) - self.steps, 0)
        empty_slots = self._padding * max(self.steps - len(history), 0)
        encoded = EncodedHistory(self.steps, empty_slots, logged=[], anomalies=[])
        for index in range(first, len(history)):
            try:
                self._add_step(encoded, history[index])
            except RequestError as error:
                raise error.within(f"history[{index}]") from None
            if encoded.unknown_features > MAX_EXTRA_FEATURES:
                raise too_many_features("history")
        return encoded

    def _add_step(self, encoded: EncodedHistory, step: Any) -> None:
        if not isinstance(step, Mapping):
            problem = f"must be a map of state_features, action and reward, not {describe(step)}."
            raise RequestError("", problem)
        for name in step:
            if name not in _FIELDS:
                raise RequestError(str(name), "is not a field of an earlier step.")
        features = step.get("state_features")
        if features is None and self._states.features:
            raise RequestError("state_features", "is required.")
        # The features were counted when the step was decided, so they are not counted again.
        found: list[Anomaly] = []
        decided = _step_time(step.get("timestamp"), is_required=self._has_ages)
        try:
            state, logged_state = self._states.encode(
                {} if features is None else features, found, decided=decided
            )
        except RequestError as error:
            raise error.within("state_features") from None
        action, logged_action = self._action(step.get("action"), found, encoded.anomalies, decided)
        reward = _reward(step.get("reward"))
        encoded.unknown_features += found.count(("unknown", "history", ""))
        encoded.values += slot(state, action, reward)
        logged = {"state_features": logged_state, "action": logged_action, "reward": reward}
        encoded.logged.append(logged if math.isnan(decided) else logged | {"timestamp": decided})

    def _action(
        self, raw: object, found: list[Anomaly], counted: list[Anomaly], decided: float
    ) -> tuple[list[float], Features | str]:
        if raw is None:
            raise RequestError("action", "is required: the action that was taken in that step.")
        if self._space.names:
            # Another arm or an earlier model may have acted, so an unknown name is only counted.
            code, name = self._actions.encode_value(0, raw, counted)
            if name is None:
                raise RequestError("action", f"must be an action's name, not {describe(raw)}.")
            return [code], str(name)
        if self._item_actions and not isinstance(raw, Mapping):
            try:  # the item may have left the table since, or have been described by that request
                raw = self._item_actions.features_of(raw)
            except RequestError as error:
                raise error.within("action") from None
        parts = self._space.features
        is_bare = not (isinstance(raw, Mapping) or is_list(raw))
        if is_bare and not self._space.finite and len(parts) == 1:
            raw = {parts[0].name: raw}
        try:
            row, logged = self._actions.encode(raw, found, decided=decided)
        except RequestError as error:
            raise error.within("action") from None
        return row, logged


def _step_time(raw: object, *, is_required: bool) -> float:
    """In seconds since 1970; NaN if it is not given."""
    try:
        value = to_scalar(raw)
        value = parse_number(value) if isinstance(value, str) else value
    except BadValueError:
        raise RequestError("timestamp", f"must be a time, not {describe(raw)}.") from None
    if value is None and is_required:
        problem = "is required, since the model takes the ages of times: when the step was decided."
        raise RequestError("timestamp", problem)
    if value is not None and abs(value) > MAX_NUMBER:
        raise RequestError("timestamp", f"must be a time, not {describe(raw)}.")
    return math.nan if value is None else float(epoch_seconds(float(value)))


def _reward(raw: object) -> float | None:
    try:
        reward = to_scalar(raw)
    except BadValueError as error:
        raise RequestError("reward", error.problem) from None
    if reward is None:
        return None
    if isinstance(reward, str) or abs(reward) > MAX_NUMBER:
        problem = f"must be a number within ±{MAX_NUMBER:g}, or null while it is not known"
        raise RequestError("reward", f"{problem}, not {describe(raw)}.")
    return float(reward)
