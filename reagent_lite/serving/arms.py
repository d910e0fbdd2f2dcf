"""What decides for a request: a model that can fall back, the caller, or a shadow."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from reagent_lite.data.actions import ActionSpace, Parametric
from reagent_lite.errors import ModelError
from reagent_lite.serving.caller import CallerPolicy, SharedActions
from reagent_lite.serving.deployment import CALLER, MAX_MISSING
from reagent_lite.serving.encoding import (
    ContinuousActions,
    EncodedRequest,
    ParametricActions,
    RequestEncoder,
)
from reagent_lite.serving.models import Decision, Model
from reagent_lite.serving.schemas import ActRequest, RequestError

# A shadow is too slow if it takes this long over a micro-batch, and this many times what the arms
# took. It then rests for that many times as long, so that it holds up few requests.
_SLOW_SECONDS = 0.05
_SLOW_FACTOR = 10


class ModelArm:
    """A model, which leaves the decision to the request's default action when it cannot decide."""

    def __init__(
        self,
        model: Model,
        actions: SharedActions | None = None,
        *,
        name: str = "",
        max_missing: float = MAX_MISSING,
    ) -> None:
        """`actions` are by default the model's own. `name` is empty outside a deployment."""
        self.model, self.name, self.version = model, name, model.version
        space = model.bundle.action_space
        self._actions = actions or SharedActions(space, items=model.bundle.items)
        self._own_names = frozenset(space.names)
        self._has_other_names = self._actions.discrete.all_names != list(space.names)
        self._takes_any_name = self._actions.discrete.any_name and bool(space.names)
        # A feature that had no value in training is of no use to the model, and is not missed.
        self._used_columns = [
            column
            for column, feature in enumerate(model.manifest.inputs.state_features)
            if feature.kind and feature.part not in ("age", "epoch", "weekday")  # a time once
        ]
        self._max_missing = max_missing
        self._fallback = CallerPolicy()

    def encode(self, request: ActRequest) -> EncodedRequest:
        """Raises `RequestError`."""
        encoded = self._encode_step(request)
        if self.model.history is not None:
            encoded.history = history = self.model.history.encode(request.history)
            encoded.state += history.values
            encoded.anomalies += history.anomalies
        return encoded

    def _encode_step(self, request: ActRequest) -> EncodedRequest:
        """All of the request but its history."""
        has_default = request.default_action is not None
        may_hold_other_names = self._has_other_names or (
            self._takes_any_name and request.possible_actions is not None
        )
        if not (has_default or may_hold_other_names):
            return self.model.encoder.encode(request)
        may_lack_features = has_default and self._max_missing < 1 and bool(self._used_columns)
        names = None
        if may_hold_other_names:
            names = self._actions.discrete.names(request.possible_actions)
            own = [name for name in names if name in self._own_names]
            if not own and not has_default:
                problem = f"holds no action that model {self.version} knows. Send default_action."
                raise RequestError("possible_actions", problem)
            encoded = self.model.encoder.encode(
                replace(request, possible_actions=own or None), may_lack_features
            )
            encoded.all_actions = names
            if not own:
                encoded.fallback = "unknown_actions"
        else:
            encoded = self.model.encoder.encode(request, may_lack_features)
        if has_default:
            candidates = names or encoded.logged_candidates
            encoded.default = self._actions.read_default(request, candidates)
            if encoded.anomalies and self._misses_too_many(encoded.state):
                encoded.fallback = "missing_features"
        return encoded

    def decide(self, requests: Sequence[EncodedRequest]) -> list[Decision | ModelError]:
        """For each request a decision, or the model's failure if it has no default action."""
        by_model = iter(self._try_model([one for one in requests if one.fallback is None]))
        results: list[Decision | ModelError] = []
        for encoded in requests:
            result = next(by_model) if encoded.fallback is None else None
            if isinstance(result, ModelError) and encoded.default is not None:
                encoded.fallback, result = "model_error", None
            if encoded.all_actions is not None:
                if isinstance(result, dict):
                    _spread(result, encoded.logged_candidates, encoded.all_actions)
                encoded.logged_candidates = encoded.all_actions
            if result is None:
                result = self._fallback.decide(encoded) | {"fallback": encoded.fallback}
            results.append(result)
        return results

    def _try_model(self, requests: Sequence[EncodedRequest]) -> Sequence[Decision | ModelError]:
        try:
            return self.model.decide(requests)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            if len(requests) > 1:  # so that one request's failure is not that of the others
                return [self._try_model([one])[0] for one in requests]
            if isinstance(error, ModelError):
                return [error]
            return [ModelError(f"Model {self.version} failed, so no action was chosen: {error}")]

    def _misses_too_many(self, state: list[float]) -> bool:
        missing = sum(math.isnan(state[column]) for column in self._used_columns)
        return missing > 0 and missing / len(self._used_columns) > self._max_missing


class CallerArm:
    """The caller's own system. Having no model, it takes any feature that the log can hold."""

    model = None
    version = CALLER

    def __init__(
        self,
        policy: CallerPolicy,
        actions: SharedActions,
        *,
        name: str,
        admit_actions: Callable[[ActionSpace], None] | None,
    ) -> None:
        """`admit_actions` raises `RequestError` for actions that the log cannot hold."""
        self.name = name
        self._policy, self._actions, self._admit_actions = policy, actions, admit_actions
        self._encoders = {
            "discrete": RequestEncoder([], actions.discrete),
            "parametric": RequestEncoder([], ParametricActions([])),
            "continuous": RequestEncoder([], ContinuousActions()),
        }
        if actions.item_actions:
            self._encoders["parametric"] = RequestEncoder([], actions.item_actions, by_id=True)

    def encode(self, request: ActRequest) -> EncodedRequest:
        """The request must have a default action. Raises `RequestError`."""
        space = self._actions.space_of(request)
        encoded = self._encoders[space.kind].encode(request)
        encoded.default = self._actions.read_default(request, encoded.logged_candidates)
        self._policy.check(encoded.default)
        if self._actions.space is None and self._admit_actions is not None:
            self._admit_actions(space)
        return encoded

    def decide(self, requests: Sequence[EncodedRequest]) -> list[Decision | ModelError]:
        return [self._policy.decide(encoded) for encoded in requests]


class Shadow:
    """A model whose decisions are only logged. Nothing that it does can fail a request."""

    def __init__(self, model: Model) -> None:
        self.version = model.version
        space = model.bundle.action_space
        self._is_parametric = isinstance(space, Parametric)
        # It chooses among the names that the arm has checked, whether or not it knows them all.
        self._arm = ModelArm(model, SharedActions(space, any_name=True))
        self._rest_until = 0.0

    def decide(self, requests: Sequence[EncodedRequest], arm_seconds: float) -> list[Decision]:
        """What to log for each request: what the model would have done, or an `error`.

        Args:
            requests: As their own arms encoded them.
            arm_seconds: What the arms took to decide them.
        """
        if time.monotonic() < self._rest_until:
            return [{"error": "skipped"}] * len(requests)
        start = time.thread_time()  # a busy machine is not the shadow's fault
        encoded = [self._encode(one) for one in requests]
        results = iter(self._arm.decide([e for e in encoded if isinstance(e, EncodedRequest)]))
        records = [
            _shadow_record(next(results), one) if isinstance(one, EncodedRequest) else one
            for one in encoded
        ]
        seconds = time.thread_time() - start
        if seconds > max(_SLOW_SECONDS, _SLOW_FACTOR * arm_seconds):
            self._rest_until = time.monotonic() + _SLOW_FACTOR * seconds
        return records

    def _encode(self, served: EncodedRequest) -> EncodedRequest | Decision:
        actions = served.request.possible_actions
        if not self._is_parametric:
            actions = served.logged_candidates or None
        try:
            return self._arm.encode(
                replace(served.request, possible_actions=actions, default_action=None)
            )
        except RequestError as error:
            return {"error": "refused", "field": error.field}
        except Exception:  # whatever it is, the request has its answer and must get it
            return {"error": "model_error"}


def _shadow_record(result: Decision | ModelError, encoded: EncodedRequest) -> Decision:
    if isinstance(result, ModelError):
        return {"error": "model_error"}
    record = {"action": result["action"], "action_probability": result["action_probability"]}
    if "action_index" in result:
        index = result["action_index"]
        record |= {"action": encoded.logged_candidates[index], "action_index": index}
        record["action_probabilities"] = result["probabilities"]
    return record


def _spread(decision: Decision, own: list[Any], names: list[str]) -> None:
    """Restate a decision among the model's `own` actions as one among all the `names`."""
    if len(own) < len(names):
        probabilities = dict(zip(own, decision["probabilities"], strict=True))
        q_values = dict(zip(own, decision["q_values"], strict=True))
        decision["action_index"] = names.index(decision["action"])
        decision["probabilities"] = [probabilities.get(name, 0.0) for name in names]
        decision["q_values"] = [q_values.get(name) for name in names]
