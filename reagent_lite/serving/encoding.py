"""A request's features and actions to a model's inputs.

The rule for a value is in `data.values`. This module adds what is particular to requests: limits,
errors that name the field, anomalies to count, and a fast path for plain values.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import date
from itertools import compress
from types import NoneType
from typing import Any, Literal, Protocol, Self

import numpy as np

from reagent_lite.bundle.rare import rare_key
from reagent_lite.data.actions import Discrete, Parametric
from reagent_lite.data.derived import RowDeriver, read_ids
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.data.values import (
    EMPTY_TEXT,
    MAX_DEPTH,
    MAX_EXACT_INTEGER,
    MAX_FEATURES,
    BadValueError,
    FeatureEncoder,
    Scalar,
    Vocabulary,
    flatten,
    is_list,
    to_scalar,
    to_text,
)
from reagent_lite.serving.schemas import (
    MAX_CANDIDATES,
    MAX_EXTRA_FEATURES,
    MAX_NAME,
    MAX_NUMBER,
    MAX_TEXT,
    ActRequest,
    RequestError,
    check_ids,
    describe,
)

Features = dict[str, Any]
Anomaly = tuple[
    Literal["missing", "rare", "unseen", "out_of_range", "unknown", "unlogged"], str, str
]
"""A value that is served but counted: the metric, the request's field, the feature."""
Fallback = Literal["model_error", "missing_features", "unknown_actions"]
"""Why a request's default action took the place of the model's."""

_NO_RANGE = (0, math.inf, -math.inf)
_FAST_CATEGORIES = 10_000  # a wider vocabulary has its commonest values first
_NUMBERS = (float, int)
_NEVER_NESTED = (str, int, float, NoneType, np.generic, date)


@dataclass(slots=True)
class DefaultAction:
    """What the caller's own system would do."""

    action: str | Features
    """As it is logged."""
    index: int | None
    """Among the request's candidates; None if it has no list of them that holds the action."""
    probability: float | None
    probabilities: list[float] | None
    """The caller's probability of every candidate, if that can be known."""


@dataclass(slots=True)
class EncodedHistory:
    """A request's earlier steps, cut to the number that one model sees."""

    steps: int
    """That number. There are fewer early in an episode."""
    values: list[float]
    logged: list[Features]
    anomalies: list[Anomaly]
    unknown_features: int = 0


@dataclass(slots=True)
class EncodedRequest:
    """A request that passed its checks, as the model takes it and as the log keeps it."""

    request: ActRequest
    state: list[float]
    candidates: list[Any]
    """Indexes of discrete actions, or rows of parametric ones; empty for a continuous action."""
    logged_state: Features
    logged_candidates: list[Any]
    anomalies: list[Anomaly]
    default: DefaultAction | None = None
    fallback: Fallback | None = None
    all_actions: list[str] | None = None
    """The possible discrete actions, if they may include some that only another arm knows."""
    new_items: list[Features] | None = None
    """With an item table: the `id` and the `features` of each candidate that was described."""
    history: EncodedHistory | None = None
    """What the log keeps of the earlier steps. The model's own are at the end of `state`."""

    def extra_features(self) -> int:
        """How many more features it holds than the model takes."""
        count = len(self.logged_state) - len(self.state)
        if self.new_items is not None:
            width = len(self.candidates[0])
            count += sum(len(item["features"]) - width for item in self.new_items)
        elif self.candidates and type(self.candidates[0]) is list:
            count += sum(map(len, self.logged_candidates)) - sum(map(len, self.candidates))
        return max(count, 0) + (self.history.unknown_features if self.history else 0)


class ActionEncoder(Protocol):
    """One class for each action space."""

    has_ages: bool

    def encode(
        self, possible_actions: list[Any] | None, anomalies: list[Anomaly], decided: float, /
    ) -> tuple[list[Any], list[Any]]:
        """The candidates as the model takes them at the time `decided`, and as they are logged."""


class RequestEncoder:
    """Checks and encodes requests for one model. Its methods raise `RequestError`."""

    def __init__(
        self,
        state_features: Sequence[Feature],
        actions: ActionEncoder,
        rare: Set[int] = frozenset(),
        *,
        by_id: bool = False,
    ) -> None:
        self.states = FeatureMapEncoder("state_features", state_features, rare=rare)
        self.actions, self._by_id = actions, by_id
        self._has_ages = self.states.has_ages or actions.has_ages

    @classmethod
    def for_model(cls, inputs: Schema, rare: Set[int] = frozenset()) -> Self:
        """`rare` has the keys of the categories that training saw, but gave no input."""
        match inputs.action_space:
            case Discrete(names=names):
                return cls(inputs.state_features, DiscreteActions(list(names)), rare)
            case Parametric(features=features):
                return cls(inputs.state_features, ParametricActions(features, rare), rare)
            case _:
                return cls(inputs.state_features, ContinuousActions(), rare)

    def encode(self, request: ActRequest, may_lack_features: bool = False) -> EncodedRequest:
        """With `may_lack_features`, a state in which the model knows no feature is not refused."""
        if request.mdp_id in EMPTY_TEXT or request.unit_id in EMPTY_TEXT:
            check_ids(mdp_id=request.mdp_id, unit_id=request.unit_id)
        anomalies: list[Anomaly] = []
        raw_state = {} if request.state_features is None else request.state_features
        decided = request.settle_time() if self._has_ages else math.nan
        try:
            state, logged_state = self.states.encode(
                raw_state, anomalies, may_lack_features, decided
            )
        except RequestError as error:
            raise error.within("state_features") from None
        candidates, logged_candidates = self.actions.encode(
            request.possible_actions, anomalies, decided
        )
        encoded = EncodedRequest(
            request, state, candidates, logged_state, logged_candidates, anomalies
        )
        if self._by_id:
            encoded.new_items = [each for each in logged_candidates if type(each) is dict]
            if encoded.new_items:
                ids = (each["id"] if type(each) is dict else each for each in logged_candidates)
                encoded.logged_candidates = list(ids)
        return encoded


class DiscreteActions:
    has_ages = False

    def __init__(self, names: list[str], *, any_name: bool = False) -> None:
        """With `any_name` other names are taken too, and have the index -1."""
        self.all_names, self.any_name = names, any_name
        self._indexes = {name: index for index, name in enumerate(names)}
        self._vocabulary = Vocabulary(names)
        self._all_indexes = list(range(len(names)))

    def encode(
        self, actions: list[Any] | None, _: list[Anomaly], decided: float = math.nan
    ) -> tuple[list[Any], list[Any]]:
        if actions is None:
            return self._all_indexes, self.all_names
        names = self.names(actions)
        return [self._indexes.get(name, -1) for name in names], names

    def names(self, actions: list[Any] | None) -> list[str]:
        """A request's `possible_actions`, in the vocabulary's spelling."""
        if actions is None:
            return self.all_names
        check_count(actions)
        chosen: dict[str, None] = {}
        for position, action in enumerate(actions):
            name = action
            if type(action) is not str or action not in self._indexes:
                name = self.name_of(action, f"possible_actions[{position}]")
            if name in chosen:
                problem = f"repeats {describe(action)}. List each action once, by name, not a mask."
                raise RequestError(f"possible_actions[{position}]", problem)
            chosen[name] = None
        return list(chosen)

    def name_of(self, action: object, field: str) -> str:
        try:
            value = _within_limits(to_scalar(action), exact=True)
        except BadValueError:
            value = None
        index = None if value is None else self._vocabulary.find(value)
        if index is not None:
            return self.all_names[index]
        if not self.any_name:
            examples = ", ".join(map(repr, self.all_names[:10]))
            problem = f"{describe(action)} is not one of the model's actions, such as {examples}."
            raise RequestError(field, problem)
        name = "" if value is None else to_text(value).strip()
        if name in EMPTY_TEXT or len(name) > MAX_NAME:
            problem = f"must be a name of 1 to {MAX_NAME} characters, not {describe(action)}."
            raise RequestError(field, problem)
        return name


class ParametricActions:
    def __init__(self, features: Sequence[Feature], rare: Set[int] = frozenset()) -> None:
        self._encoder = FeatureMapEncoder(
            "possible_actions", features, may_be_empty=True, rare=rare
        )
        self.has_ages = self._encoder.has_ages

    def encode(
        self, candidates: list[Any] | None, anomalies: list[Anomaly], decided: float = math.nan
    ) -> tuple[list[Any], list[Any]]:
        if candidates is None:
            raise RequestError("possible_actions", "is required: a list of feature maps.")
        check_count(candidates)
        rows, logged = [], []
        extra = 0
        for index, candidate in enumerate(candidates):
            try:
                row, features = self._encoder.encode(candidate, anomalies, decided=decided)
            except RequestError as error:
                raise error.within(f"possible_actions[{index}]") from None
            rows.append(row)
            logged.append(features)
            extra += len(features) - len(row)
            if extra > MAX_EXTRA_FEATURES:
                raise too_many_features("possible_actions")
        return rows, logged


class ContinuousActions:
    has_ages = False

    def encode(
        self, actions: list[Any] | None, _: list[Anomaly], decided: float = math.nan
    ) -> tuple[list[Any], list[Any]]:
        if actions is not None:
            raise RequestError("possible_actions", "must be left out: the action is continuous.")
        return [], []


class FeatureMapEncoder:
    """Encodes the features of a state, or of a candidate. An error's field is a feature's name."""

    def __init__(
        self,
        field: str,
        features: Sequence[Feature],
        *,
        may_be_empty: bool = False,
        rare: Set[int] = frozenset(),
    ) -> None:
        self.deriver = RowDeriver(features)
        self._ages = [(index, each) for index, each in enumerate(features) if each.part == "age"]
        self.has_ages = bool(self._ages)
        self.features = features = self.deriver.logged
        """As requests hold them. `derive` makes the model's columns of them."""
        self.columns = {feature.name: column for column, feature in enumerate(features)}
        self.parents = {parent for name in self.columns for parent in _parents(name)}
        """The maps and lists that hold nested features: `user`, for the feature `user.age`."""
        self._field = field
        self._rare = rare
        self._may_be_empty = may_be_empty
        self._encoders = [FeatureEncoder(feature) for feature in features]
        self._ranges = {
            feature.name: (column, *_exact_range(feature))
            for column, feature in enumerate(features)
            if feature.kind == "number"
        }
        self._codes = {
            (feature.name, category): (column, code)
            for column, feature in enumerate(features)
            for code, category in enumerate((feature.categories or [])[:_FAST_CATEGORIES])
        }
        self._all_missing = [math.nan] * len(features)
        self._missing: list[Anomaly] = [("missing", field, feature.name) for feature in features]
        self._unknown: Anomaly = ("unknown", field, "")

    def encode(
        self,
        raw: object,
        anomalies: list[Anomaly],
        may_lack_features: bool = False,
        decided: float = math.nan,
    ) -> tuple[list[float], Features]:
        """The model's row, and the features to log: flat, and each as the model read it."""
        row, logged = self.encode_logged(raw, anomalies, may_lack_features)
        if self.deriver.is_needed:
            row = self.derive(row, logged, anomalies, decided)
        return row, logged

    def derive(
        self, row: list[float], logged: Features, anomalies: list[Anomaly], decided: float
    ) -> list[float]:
        """The model's row, from what `encode_logged` gave and the time of the decision."""
        row = self.deriver.derive(row, logged, decided)
        for column, age in self._ages:
            if age.low != age.high and not _in_range(row[column], age):
                anomalies.append(("out_of_range", self._field, age.logged_name))
        return row

    def encode_logged(
        self, raw: object, anomalies: list[Anomaly], may_lack_features: bool = False
    ) -> tuple[list[float], Features]:
        """The same as `encode`, but with one value for each of `features`."""
        features = raw if type(raw) is dict else self.flatten(raw)
        if len(features) > MAX_FEATURES:
            raise RequestError(
                "", f"has {len(features):,} features; the limit is {MAX_FEATURES:,}."
            )
        row, others = self._encode_plain_values(features)
        if not others and len(features) == len(row):
            return row, features
        for name in others:
            if name in self.deriver.lists:
                continue
            if type(name) is not str or not isinstance(features[name], _NEVER_NESTED):
                features = self.flatten(features)
                row, others = self._encode_plain_values(features)
                break

        logged = features.copy()
        unknown = 0
        for name in others:
            column = self.columns.get(name)
            if name in self.deriver.lists:
                logged[name] = self.read_ids(name, features[name])
                row[self.columns[name]] = math.nan if logged[name] is None else 0.0
            elif column is not None:
                row[column], logged[name] = self.encode_value(column, features[name], anomalies)
            else:
                logged[name] = self._read_unknown(name, features[name])
                if name not in self.parents:
                    unknown += 1
                anomalies.append(self._unknown)
        is_allowed = may_lack_features or (self._may_be_empty and not features)
        if self.features and unknown == len(features) and not is_allowed:
            raise self.no_known_feature()
        anomalies += compress(self._missing, map(math.isnan, row))
        return row, logged

    def encode_value(
        self, column: int, raw: object, anomalies: list[Anomaly]
    ) -> tuple[float, Scalar]:
        """The model's input, and the value to log, for any raw value of a known feature."""
        if raw is None:
            return math.nan, None
        encoder = self._encoders[column]
        feature = encoder.feature
        try:
            value = to_scalar(raw)
            _, low, high = self._ranges.get(feature.name, _NO_RANGE)
            if isinstance(value, _NUMBERS) and low <= value <= high:  # a NumPy scalar, say
                return value, value
            value = _within_limits(value, exact=feature.categories is not None)
            number, logged = encoder.encode(value)
            logged = _within_limits(logged)  # text may have spelled a number beyond them
        except BadValueError as error:
            raise RequestError(feature.name, error.problem) from None
        if logged is None:
            return number, None
        if feature.categories is None:
            if feature.kind is None:
                anomalies.append(self._unknown)
            elif not _in_range(number, feature):
                anomalies.append(("out_of_range", self._field, feature.name))
        elif number == feature.unseen_code:
            # Where no category is a numeric code, a number is more likely a caller's mistake.
            if not isinstance(value, str) and encoder.vocabulary.has_only_words:
                problem = f"is a category and must be text, not {describe(raw)}."
                raise RequestError(feature.name, problem)
            is_rare = self._rare and rare_key(self._field, feature.name, logged) in self._rare
            anomalies.append(("rare" if is_rare else "unseen", self._field, feature.name))
        return number, logged

    def read_ids(self, name: str, raw: object) -> list[str] | None:
        """The ids of a list, as they are encoded and logged."""
        try:
            ids = read_ids(raw)
            _within_limits(max(ids or [""], key=len))
        except BadValueError as error:
            raise RequestError(name, error.problem) from None
        return ids

    def flatten(self, raw: Any) -> Features:
        """Nested features by dotted name. A known feature cannot itself be a map or a list."""
        if not isinstance(raw, Mapping) and hasattr(raw, "items"):  # a row of a DataFrame
            raw = dict(raw.items())
        try:
            flat = flatten(raw, self.deriver.lists)
        except BadValueError as error:
            raise RequestError(error.name, error.problem) from None
        for name in flat:
            if name in self.columns or (isinstance(raw, Mapping) and name in raw):
                continue
            for parent in _parents(name):  # of a nested feature that the model does not know
                if parent in self.columns and self.features[self.columns[parent]].kind:
                    raise RequestError(parent, "must be a single value, not a list or a map.")
        return flat

    def no_known_feature(self) -> RequestError:
        examples = ", ".join(repr(feature.name) for feature in self.features[:5])
        return RequestError("", f"has no feature that the model knows, such as {examples}.")

    def _read_unknown(self, name: str, raw: object) -> Scalar:
        """The value to log for a feature that the model does not know."""
        if (type(raw) is float or type(raw) is int) and abs(raw) <= MAX_EXACT_INTEGER:
            return raw
        if name in self.parents and isinstance(raw, str) and raw.startswith(("[", "{")):
            raise RequestError(name, "must be a list or a map, not text that spells one.")
        try:
            return _within_limits(to_scalar(raw))
        except BadValueError as error:
            if is_list(raw):  # of text or of maps, since `flatten` left it: that is no feature
                return None
            raise RequestError(name, error.problem) from None

    def _encode_plain_values(self, features: Features) -> tuple[list[float], list[str]]:
        """Fill in numbers within their range and known categories, and list the other names.

        Nearly every value is one of these, and a call to `encode_value` costs ten times as much.
        """
        row = self._all_missing.copy()
        others = []
        find_range = self._ranges.get
        for name, value in features.items():
            column, low, high = find_range(name, _NO_RANGE)
            kind = type(value)
            if (kind is float or kind is int or kind is bool) and low <= value <= high:
                row[column] = value
            elif kind is str and (found := self._codes.get((name, value))):
                row[found[0]] = found[1]
            else:
                others.append(name)
        return row, others


def to_action_list(actions: Any) -> list[Any]:
    """`possible_actions` from any Python container of actions."""
    if type(actions) is list:
        return actions
    if hasattr(actions, "columns"):  # a DataFrame, with a candidate in each row
        return list(actions.to_dict("records"))
    if isinstance(actions, str | bytes | Mapping) or not isinstance(actions, Iterable):
        raise RequestError("possible_actions", f"must be a list, not {describe(actions)}.")
    return list(actions)


def too_many_features(field: str) -> RequestError:
    problem = f"hold over {MAX_EXTRA_FEATURES:,} features that no model takes. Send fewer at once."
    return RequestError(field, problem)


def _parents(name: str) -> list[str]:
    """`a` and `a.b`, for `a.b.c`."""
    parts = name.split(".", MAX_DEPTH)
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _exact_range(feature: Feature) -> tuple[float, float]:
    """The part of the training range in which an integer needs no rounding."""
    low = -math.inf if feature.low is None else feature.low
    high = math.inf if feature.high is None else feature.high
    return max(low, -MAX_EXACT_INTEGER), min(high, MAX_EXACT_INTEGER)


def _in_range(number: float, feature: Feature) -> bool:
    """A missing value is not out of range."""
    if feature.low is not None and number < feature.low:
        return False
    return feature.high is None or not number > feature.high


def _within_limits(value: Scalar, *, exact: bool = False) -> Scalar:
    """The value, if a request may hold it. Unless `exact`, a huge integer becomes a float."""
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise BadValueError(f"is longer than {MAX_TEXT:,} characters.")
        return value
    if abs(value) > MAX_NUMBER:
        raise BadValueError(
            f"must be finite and within ±{MAX_NUMBER:g}, not {describe(value)}. "
            "Send null for a missing value."
        )
    return value if exact or abs(value) <= MAX_EXACT_INTEGER else float(value)


def check_count(actions: list[Any]) -> None:
    if not 0 < len(actions) <= MAX_CANDIDATES:
        problem = f"must hold from 1 to {MAX_CANDIDATES:,} actions, not {len(actions):,}."
        raise RequestError("possible_actions", problem)
