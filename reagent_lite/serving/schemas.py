"""Requests and responses: their fields, their limits, and errors that name the field at fault."""

import json
import math
import random
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from reagent_lite.data.actions import ActionSpace, Continuous, Parametric
from reagent_lite.data.derived import epoch_seconds
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.data.values import EMPTY_TEXT, MAX_DEPTH, MAX_FEATURES, to_microseconds, to_scalar
from reagent_lite.errors import InputError

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 1_000
MAX_CANDIDATES = 5_000
MAX_BATCH_CANDIDATES = 100_000
MAX_EXTRA_FEATURES = 200_000  # in one body, beyond as many as the model takes
MAX_HISTORY = 10_000
MAX_NAME = 256
MAX_TEXT = 4_096
MAX_NUMBER = 1e38  # networks are float32, and sums of logged values must stay finite
_MAX_SEQUENCE = 2**62 - 1  # so that the difference of two fits in 64 bits
_MAX_BODY_DEPTH = MAX_DEPTH + 4  # a batch, its list, a request and its list hold a candidate

Message = TypeVar("Message")


class RequestError(InputError):
    """A refused request. `field` is the path to the part at fault, such as `state_features.age`."""

    def __init__(self, field: str, problem: str, status: int = 422) -> None:
        super().__init__(field, problem, status)
        self.field = field[: 2 * MAX_NAME].encode(errors="backslashreplace").decode()
        self.problem = problem
        self.status = status

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem

    def within(self, parent: str) -> "RequestError":
        """The same error, with `parent` at the start of its path."""
        return RequestError(f"{parent}.{self.field}".rstrip("."), self.problem, self.status)


_TextId = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
_Id = _TextId | int
_Sequence = Annotated[int, Meta(ge=-_MAX_SEQUENCE, le=_MAX_SEQUENCE)]
_Number = Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
_HISTORY_SCHEMA = {
    "type": ["array", "null"],
    "maxItems": MAX_HISTORY,
    "items": {
        "type": "object",
        "properties": {
            "state_features": {"type": ["object", "array", "null"]},
            "action": {"description": "The action that was taken, as the response gave it."},
            "reward": {"type": ["number", "null"], "description": "Null if not known yet."},
            "timestamp": {"description": "When it was decided, if the model takes ages of times."},
        },
        "required": ["action"],
    },
}


class ActRequest(Struct, forbid_unknown_fields=True, gc=False):
    """One state in which to choose an action."""

    # Features are checked as they are encoded, where each one's name and kind are known.
    state_features: Annotated[
        Any,
        Meta(
            description="Raw features by name, or a list of numbers. Maps and lists may be nested. "
            "An absent or null feature is missing. Required unless the model has no features.",
            extra_json_schema={"type": ["object", "array", "null"]},
        ),
    ] = None
    possible_actions: Annotated[
        list[Any] | None,
        Meta(
            description="The names that may be chosen (by default all), or the features of each "
            "candidate of a parametric policy. With an item table: ids, and maps for new items.",
            extra_json_schema={"minItems": 1, "maxItems": MAX_CANDIDATES},
        ),
    ] = None
    mdp_id: Annotated[
        _Id | None, Meta(description="The episode. Without one, the decision is its own episode.")
    ] = None
    sequence_number: Annotated[
        _Sequence | datetime | None,
        Meta(description="The order within the episode; by default the time of the decision."),
    ] = None
    unit_id: Annotated[
        _Id | None, Meta(description="The customer behind the episode. It decides the arm.")
    ] = None
    default_action: Annotated[
        Any,
        Meta(
            description="What the caller's own system would do: a name, one of the candidates, or "
            "a map of continuous values. A caller's arm and a fallback answer with it.",
        ),
    ] = None
    default_action_probability: Annotated[
        Annotated[float, Meta(gt=0, le=MAX_NUMBER)] | None,
        Meta(description="The chance that it would; by default 1. If continuous, a density."),
    ] = None
    default_action_probabilities: Annotated[
        list[Annotated[float, Meta(ge=0, le=1)]] | None,
        Meta(description="For a caller that is random: its probability of each possible action."),
    ] = None
    # Checked as it is encoded, since a model that sees no earlier steps ignores it.
    history: Annotated[
        Any,
        Meta(
            description="The episode's earlier steps, oldest first; [] on its first step. Required "
            "by a model that sees earlier steps, which takes the latest. Others ignore it.",
            extra_json_schema=_HISTORY_SCHEMA,
        ),
    ] = None

    timestamp: Annotated[
        datetime | _Number | None,
        Meta(
            description="The time of the decision, up to which the ages of times count. By default "
            "`sequence_number` if that is a time, and otherwise the service's clock."
        ),
    ] = None

    def settle_time(self) -> float:
        """The time of the decision in seconds. It becomes `timestamp`, so that all agree on it."""
        moment = self.timestamp
        if moment is None:
            is_time = isinstance(self.sequence_number, datetime)
            moment = self.sequence_number if is_time else time.time()
        if isinstance(moment, datetime):
            moment = to_microseconds(moment) / 1e6
        self.timestamp = seconds = float(epoch_seconds(moment))
        return seconds

    def check_no_default_probability(self) -> None:
        """For a request without a default action. Raises `RequestError`."""
        if self.default_action_probability or self.default_action_probabilities:
            raise RequestError("default_action", "is required if its probability is given.")


class BatchRequest(Struct, forbid_unknown_fields=True):
    """Several states. If one request is refused, none is decided or logged."""

    requests: Annotated[list[ActRequest], Meta(min_length=1, max_length=MAX_BATCH)]


class Feedback(Struct, forbid_unknown_fields=True):
    """What a decision earned: `reward`, `metrics` or both."""

    decision_id: _TextId
    reward: _Number | None = None
    metrics: Annotated[
        dict[str, Any] | None,
        Meta(
            description="Other outcomes by name.",
            extra_json_schema={"additionalProperties": {"type": ["number", "boolean"]}},
        ),
    ] = None
    feedback_id: Annotated[
        _Id | None,
        Meta(description="Feedback with different ids adds up; otherwise the latest counts."),
    ] = None
    terminal: Annotated[
        bool | None, Meta(description="True if the episode really ended after this decision.")
    ] = None


# Responses are built as dicts, as `Policy` returns them. These types describe them in OpenAPI.


class Decision(Struct):
    """The lists are in the order of `possible_actions`, or else of the manifest's actions."""

    decision_id: Annotated[str, Meta(description="Send it back with the feedback.")]
    action: Annotated[
        str | int | dict[str, Any] | list[Any],
        Meta(description="A name, the candidate as it was sent, or a map of continuous values."),
    ]
    action_probability: Annotated[
        float | None,
        Meta(description="The propensity. If continuous, a density, or null with no noise."),
    ]
    model_version: Annotated[str, Meta(description="What acted: a bundle's version, or `caller`.")]
    action_index: int | UnsetType = UNSET
    probabilities: list[float] | UnsetType = UNSET
    q_values: list[float | None] | UnsetType = UNSET
    arm: Annotated[str, Meta(description="In a deployment: the unit's arm.")] | UnsetType = UNSET
    fallback: (
        Annotated[str, Meta(description="Why `default_action` took the model's place.")] | UnsetType
    ) = UNSET


class Decisions(Struct):
    """In the order of the requests."""

    decisions: list[Decision]


class Logged(Struct):
    """The feedback is in the log."""

    status: str


class Refusal(Struct):
    """Nothing was decided or logged."""

    detail: str
    field: Annotated[str, Meta(description="The part of the request at fault.")] | UnsetType = UNSET


def decode(body: bytes, decoder: "msgspec.json.Decoder[Message]") -> Message:
    """A request from its JSON. Raises `RequestError`."""
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        if "out of range" not in str(error):
            raise _name_field(error, "body") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    # The standard library's parser is slower. But it takes the bare NaN that Python writes for a
    # missing value, as the timeline does, and it lets an error name the feature at fault.
    try:
        parsed = json.loads(body.decode(), parse_int=_parse_int)
    except RecursionError:
        raise RequestError("body", f"is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON ({error}).", 400) from None
    _check_json(parsed, "", 1)
    try:
        message: Message = msgspec.convert(parsed, decoder.type)
    except msgspec.ValidationError as error:
        raise _name_field(error, "body") from None
    return message


def to_request(fields: object) -> ActRequest:
    """A request given as Python objects, checked like one given as JSON."""
    try:
        if isinstance(fields, dict) and isinstance(fields.get("timestamp"), datetime):
            fields = fields | {"timestamp": to_scalar(fields["timestamp"])}  # pandas' own, too
        return msgspec.convert(fields, ActRequest)
    except msgspec.ValidationError as error:
        raise _name_field(error, "") from None


def check_ids(**ids: object) -> None:
    for field, value in ids.items():
        if value in EMPTY_TEXT:
            raise RequestError(field, f"is {value!r}, which a log cannot tell from no id at all.")


def describe(value: object) -> str:
    """A caller's value, short enough for a message."""
    if isinstance(value, str):
        return repr(value[:60])
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        return "a huge integer"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return "a map" if isinstance(value, dict) else f"a {type(value).__name__}"


def describe_actions(space: ActionSpace) -> str:
    """For a message. Spaces with one description can share their requests and their log."""
    if isinstance(space, Continuous):
        return f"continuous ({', '.join(sorted(part.name for part in space.features))})"
    return "ids of items" if space.item_key else space.kind


def example_request(inputs: Schema, seed: int = 0, candidates: int = 2) -> dict[str, Any]:
    """A body for `/v1/act` within the ranges of training: for the docs, warm-up and `bench`."""
    rng = random.Random(seed)
    request: dict[str, Any] = {"state_features": _example_features(inputs.state_features, rng)}
    if isinstance(inputs.action_space, Parametric):
        request["possible_actions"] = [
            _example_features(inputs.action_features, rng) for _ in range(candidates)
        ]
        for number, item in enumerate(request["possible_actions"] if inputs.item_key else ()):
            item[inputs.item_key] = f"example-{number}"
    if inputs.history:
        request["history"] = [_example_step(inputs, rng) for _ in range(inputs.history.steps)]
    return request


def _example_step(inputs: Schema, rng: random.Random) -> dict[str, Any]:
    action: Any = _example_features(inputs.action_features, rng)
    if inputs.actions:
        action = rng.choice(inputs.actions)
    state = _example_features(inputs.state_features, rng)
    step = {"state_features": state, "action": action, "reward": rng.choice([0.0, 1.0, None])}
    return step | {"timestamp": _days_ago(0)} if inputs.has_ages else step


def _days_ago(days: float) -> str:
    return datetime.fromtimestamp(max(time.time() - days * 86_400, 0), UTC).isoformat()


def _example_features(features: Sequence[Feature], rng: random.Random) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for feature in features:
        if feature.part == "length":
            values[feature.logged_name] = rng.choices(feature.ids or ["a"], k=int(feature.low or 1))
            continue
        if feature.part == "age":
            age = rng.uniform(feature.low or 0.0, feature.high or 0.0)
            values[feature.logged_name] = _days_ago(age)
            continue
        if feature.source is not None:
            values.setdefault(feature.source, _days_ago(0))
            continue
        if feature.categories is not None:
            values[feature.name] = rng.choice(feature.categories or ["other"])
            continue
        low = max(feature.low or 0.0, -MAX_NUMBER)
        high = low + 1 if feature.high is None else feature.high
        value = float(f"{rng.uniform(low, high):.6g}")
        values[feature.name] = min(max(value, low), high, MAX_NUMBER)
    return values


def _name_field(error: msgspec.ValidationError, default_field: str) -> RequestError:
    problem, found, path = str(error).rpartition(" - at `$")
    if not found:
        problem, path = path, ""
    path = path.strip(".`")
    if field := re.fullmatch(r"Object (missing|contains) \w+ field `(.*)`", problem, re.DOTALL):
        path = f"{path}.{field[2]}".removeprefix(".")
        problem = "is required" if field[1] == "missing" else "is not a field of this request"
    return RequestError(path or default_field, f"{problem[0].lower()}{problem[1:]}.")


def _parse_int(digits: str) -> int | float:
    """Python refuses to convert thousands of digits. As a float they are infinite, and named."""
    return int(digits) if len(digits) < 400 else float(digits)


def _check_json(value: object, path: str, depth: int) -> None:
    """Refuse what the standard library's parser takes and a JSON log cannot hold."""
    path = path[: 2 * MAX_NAME]  # it is copied for every item below
    if isinstance(value, float) and math.isinf(value):
        raise RequestError(path or "body", "must be finite. Send null for a missing value.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise RequestError(path or "body", "holds half of a surrogate pair, which is not text.")
    if isinstance(value, dict | list) and depth > _MAX_BODY_DEPTH:
        raise RequestError(path, f"is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, dict):
        if len(value) > MAX_FEATURES:
            raise RequestError(path or "body", f"has more than {MAX_FEATURES:,} features.")
        for name, inner in value.items():
            if name.isascii() and _is_plain(inner):
                continue
            for part in (name, inner):
                _check_json(part, f"{path}.{name}".removeprefix("."), depth + 1)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            if not _is_plain(inner):
                _check_json(inner, f"{path}[{index}]", depth + 1)


def _is_plain(value: object) -> bool:
    """Whether a value needs no check, which for a large body would take seconds."""
    return type(value) is int or (type(value) is float and not math.isinf(value))
