"""What callers send: its forms, its limits, and the refusals that name a field."""

import json
import math
import re
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from reagent_lite.errors import InputError

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 1_000
MAX_CANDIDATES = 5_000
MAX_BATCH_CANDIDATES = 100_000
MAX_NESTING = 5  # a batch, its list, a request, its candidates, one candidate
MAX_NAME = 256
MAX_TEXT = 4_096
MAX_NUMBER = 1e38  # networks are float32, and sums of logged values must stay finite
_MAX_SEQUENCE = 2**62 - 1  # so that the difference of two fits in 64 bits

NO_TEXT = ("", "NaN")
"""What the timeline reads as no value at all, in place of a category or an id."""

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
        return RequestError(f"{parent}.{self.field}".rstrip("."), self.problem, self.status)


# Values are checked as they are encoded, where the feature's name and kind are known.
_SCALAR = {"type": ["number", "boolean", "string", "null"]}
_FEATURES = {"type": "object", "additionalProperties": _SCALAR}
_TextId = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
_Id = _TextId | int
_Sequence = Annotated[int, Meta(ge=-_MAX_SEQUENCE, le=_MAX_SEQUENCE)]
_Number = Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]


class ActRequest(Struct, forbid_unknown_fields=True, gc=False):
    """One state in which to choose an action."""

    state_features: Annotated[
        dict[str, Any],
        Meta(
            description="Raw features by name. An absent or null one is missing.",
            extra_json_schema=_FEATURES,
        ),
    ]
    possible_actions: Annotated[
        list[Any] | None,
        Meta(
            description="The names that may be chosen (by default all), or the feature maps of "
            "the candidates of a parametric policy.",
            extra_json_schema={
                "items": {"anyOf": [{"type": ["string", "integer", "boolean"]}, _FEATURES]},
                "minItems": 1,
                "maxItems": MAX_CANDIDATES,
            },
        ),
    ] = None
    mdp_id: Annotated[
        _Id | None, Meta(description="The episode. Without one, the decision is its own episode.")
    ] = None
    sequence_number: Annotated[
        _Sequence | datetime | None,
        Meta(description="The order within the episode; by default the time of the decision."),
    ] = None
    unit_id: Annotated[_Id | None, Meta(description="The customer behind the episode.")] = None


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


def decode(body: bytes, decoder: "msgspec.json.Decoder[Message]") -> Message:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        if "[...]" in str(error):  # msgspec does not name the keys of a map
            _find_fault(body)
        raise _named(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        _find_fault(body)
        raise RequestError("body", f"is not valid JSON ({error}).", 400) from None
    except RecursionError:
        raise RequestError("body", f"is nested more than {MAX_NESTING} deep.") from None


def convert(request: object) -> ActRequest:
    """A request given as Python objects, checked like one given as JSON."""
    try:
        return msgspec.convert(request, ActRequest)
    except msgspec.ValidationError as error:
        raise _named(error, whole="") from None


def check_ids(**ids: object) -> None:
    for field, value in ids.items():
        if value in NO_TEXT:
            raise RequestError(field, f"is {value!r}, which a log cannot tell from no id at all.")


def shown(value: object) -> str:
    """A caller's value, short enough for a message."""
    if isinstance(value, str):
        return repr(value[:60])
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        return "a huge integer"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return "a map" if isinstance(value, dict) else f"a {type(value).__name__}"


def _named(error: msgspec.ValidationError, whole: str = "body") -> RequestError:
    problem, found, path = str(error).rpartition(" - at `$")
    if not found:
        problem, path = path, ""
    path = path.strip(".`")
    if field := re.fullmatch(r"Object (missing|contains) \w+ field `(.*)`", problem, re.DOTALL):
        path = f"{path}.{field[2]}".removeprefix(".")
        problem = "is required" if field[1] == "missing" else "is not a field of this request"
    return RequestError(path or whole, f"{problem[0].lower()}{problem[1:]}.")


def _find_fault(body: bytes) -> None:
    """Name the field of a value that Python writes as JSON and that JSON does not allow."""
    try:
        parsed = json.loads(body.decode(), parse_int=float)
    except (ValueError, RecursionError):
        return
    _check(parsed, "", 1)


def _check(value: object, path: str, depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(path or "body", "must be finite. Send null for a missing value.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise RequestError(path or "body", "holds half of a surrogate pair, which is not text.")
    if isinstance(value, dict | list) and depth > MAX_NESTING:
        raise RequestError(path, f"is nested more than {MAX_NESTING} deep.")
    if isinstance(value, dict):
        for name, inner in value.items():
            for part in (name, inner):
                _check(part, f"{path}.{name}".removeprefix("."), depth + 1)
    elif isinstance(value, list):
        for place, inner in enumerate(value[:MAX_CANDIDATES]):
            _check(inner, f"{path}[{place}]", depth + 1)
