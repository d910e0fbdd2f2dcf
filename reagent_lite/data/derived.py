"""The columns that a model takes in place of a time or a list of ids, in every stage alike.

| logged | columns |
| --- | --- |
| a time | `days_since(NAME)` at the decision, `hour(NAME)`, and `weekday(NAME)` with 0 for Monday |
| a time, in logs without decision times | `epoch(NAME)`, in seconds, in place of the age |
| a list of ids | `length(NAME)`, then `NAME[0]`, ...: the vocabulary indexes of its last ids |

Each raw value is first read by the rule in `values`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from reagent_lite.data.schema import Feature, logged_features
from reagent_lite.data.values import (
    EMPTY_TEXT,
    BadValueError,
    Vocabulary,
    is_list,
    to_scalar,
    to_text,
)

MAX_IDS = 10_000
"""In one list."""

_HOUR, _DAY = 3_600, 86_400
_QUARTER_HOUR = 900  # a zone's offset changes only on these
_WEEKDAY_OF_EPOCH = 3
_LATEST = 1e11  # in seconds, the year 5138


def time_features(name: str, time_zone: str, *, has_clock: bool) -> list[Feature]:
    """The columns of a time. Its age needs a clock: the time of each decision."""
    zone = None if time_zone == "UTC" else time_zone
    age = Feature(name=f"days_since({name})", source=name, part="age")
    epoch = Feature(name=f"epoch({name})", source=name, part="epoch")
    hour = Feature(name=f"hour({name})", source=name, part="hour", time_zone=zone)
    weekday = Feature(name=f"weekday({name})", source=name, part="weekday", time_zone=zone)
    return [age if has_clock else epoch, hour, weekday]


def length_feature(name: str) -> Feature:
    """The first column of a list of ids."""
    return Feature(name=f"length({name})", source=name, part="length")


def epoch_seconds(time: Any) -> Any:
    """Numbers or arrays. The size tells seconds from milliseconds, microseconds and nanoseconds."""
    size = abs(time)
    thousands = sum(size >= _LATEST * unit for unit in (1, 1e3, 1e6))
    return time / 1000.0**thousands


def time_part(feature: Feature, time: Any, decided: Any) -> Any:
    """The feature's value for a time and its decision's: numbers or arrays, with NaN if missing."""
    seconds = epoch_seconds(time)
    if feature.part == "age":
        return (decided - seconds) / _DAY
    if feature.part == "epoch":
        return seconds
    if feature.time_zone:
        seconds = seconds + _utc_offsets(seconds, ZoneInfo(feature.time_zone))
    if feature.part == "hour":
        return seconds // _HOUR % 24
    return (seconds // _DAY + _WEEKDAY_OF_EPOCH) % 7


def _utc_offsets(seconds: Any, zone: ZoneInfo) -> Any:
    def offset(quarter: float) -> float:
        if not -_LATEST / 2 < quarter * _QUARTER_HOUR < _LATEST:  # missing, or off the calendar
            return 0.0
        found = datetime.fromtimestamp(quarter * _QUARTER_HOUR, UTC).astimezone(zone).utcoffset()
        return found.total_seconds() if found else 0.0

    if not isinstance(seconds, np.ndarray):
        return offset(seconds // _QUARTER_HOUR)
    quarters, index = np.unique(seconds // _QUARTER_HOUR, return_inverse=True)
    return np.array([offset(quarter) for quarter in quarters.tolist()])[index]


def read_ids(raw: Any) -> list[str] | None:
    """A list, or its JSON, as ids that are spelled as categories are. Missing ones are left out.

    Raises:
        BadValueError: It is no list of single values.
    """
    if isinstance(raw, str) and raw.startswith("["):
        try:
            raw = json.loads(raw)
        except (ValueError, RecursionError):
            raise BadValueError(f"must be a list of ids, not the text {raw[:60]!r}.") from None
    if not is_list(raw):
        if not isinstance(raw, Mapping) and to_scalar(raw) in (None, *EMPTY_TEXT):
            return None
        raise BadValueError("must be a list of ids, even if there is only one.")
    if len(raw) > MAX_IDS:
        raise BadValueError(f"has {len(raw):,} ids; the limit is {MAX_IDS:,}.")
    try:
        values = [each if type(each) is str else to_scalar(each) for each in raw]
    except BadValueError:
        raise BadValueError("must be a list of ids, and each id text or a number.") from None
    names = (to_text(value).strip() for value in values if value is not None)
    return [name for name in names if name not in EMPTY_TEXT]


class IdListEncoder:
    """Encodes the lists of one feature, given by its column `length(NAME)`."""

    def __init__(self, feature: Feature) -> None:
        self._vocabulary, self._slots = Vocabulary(feature.ids or ()), feature.slots or 0
        self.unseen_code = len(feature.ids or ())

    def encode(self, ids: Sequence[str] | None) -> list[float]:
        """The length, and a value for each slot: NaN in those that a short list leaves empty."""
        if ids is None:
            return [math.nan] * (1 + self._slots)
        found = map(self._vocabulary.find, ids[max(len(ids) - self._slots, 0) :])
        codes = [self.unseen_code if code is None else code for code in found]
        return [len(ids), *codes, *[math.nan] * (self._slots - len(codes))]


class RowDeriver:
    """From one row of the features as they are logged to a model's columns."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.logged = logged_features(features)
        self.lists = {
            each.logged_name: IdListEncoder(each) for each in features if each.part == "length"
        }
        self.is_needed = any(feature.source for feature in features)
        column_of = {feature.name: column for column, feature in enumerate(self.logged)}
        self._steps = [
            (each, column_of[each.logged_name]) for each in features if each.part != "id"
        ]

    def derive(self, row: Sequence[float], ids: Mapping[str, Any], decided: float) -> list[float]:
        """
        Args:
            row: The encoded value of each of `logged`. That of a list is not used.
            ids: By name, each list as `read_ids` gives it.
            decided: The time of the decision, in seconds since 1970.
        """
        values = []
        for feature, column in self._steps:
            if feature.source is None:
                values.append(row[column])
            elif feature.part == "length":
                values += self.lists[feature.source].encode(ids.get(feature.source))
            else:
                values.append(time_part(feature, row[column], decided))
        return values
