"""The one rule by which a raw value becomes a model's input, in training, CPE and serving.

| the feature is | its input is |
| --- | --- |
| a number | itself, in float64 |
| a boolean | 0 or 1 |
| a date or a time | seconds since 1970, in UTC unless it has an offset |
| a duration, or a time of day | seconds |
| categorical | its index in the vocabulary, or one past the end if it is not there |
| missing | NaN |

Any of these may be written as text. `encode` applies the rule to Arrow columns, and the service to
requests. `derived` then turns a time into its age, hour and weekday, and encodes lists of ids.
Neither module imports Arrow or pandas, which a serving image does not have.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np

from reagent_lite.data.schema import Feature, TextFormat
from reagent_lite.errors import InputError

Scalar = bool | int | float | str | None
"""A value that JSON can hold. None is a missing value."""

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N")
"""What marks a missing category in CSV, unless `logs.missing` says otherwise."""
MISSING_NUMBER_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")
"""What marks a missing number, in lower case. Some of these could well be a category's name."""
BOOLEAN_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
"""The words, in lower case, that a feature may hold in place of 1 and 0."""
EMPTY_TEXT = ("", "NaN")
"""Text that is no category and no id in any log, whatever `logs.missing` says."""
MAX_EXACT_INTEGER = 2**53
"""A float64 holds every integer up to this one."""
MAX_DEPTH = 64
"""Levels of maps and lists within a state or a candidate."""
MAX_FEATURES = 20_000
"""Features in a state or a candidate."""

_MAX_PREFIX = 256
_MAX_RESPELLED = 100_000  # parsing more of a vocabulary's names would stall a request for seconds
_BOOLEAN_LETTERS = {"t": True, "y": True, "f": False, "n": False}
_NUMPY_TYPES = (np.generic, np.ndarray)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

_SPACES = " '\u00a0\u202f"  # these separate thousands under either decimal mark
_WITH_POINT = re.compile(
    rf"[-+]?((\d+|[1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?"
    r"|[-+]?inf(inity)?"
)
_WITH_COMMA = re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+)(,\d+)?(e[-+]?\d+)?")
_POINT_TO_PLAIN = str.maketrans("", "", "," + _SPACES)
_COMMA_TO_PLAIN = str.maketrans(",", ".", "." + _SPACES)
_INTEGER_AS_FLOAT = re.compile(r"(-?\d+)\.0+")

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_SPELLED_TIME = re.compile(
    r"""(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,?\ )?
    (?P<first>\d{1,4}|[A-Z]{3,9}) (?P<separator>\.?\ |[-/.])
    (?P<second>\d\d?|[A-Z]{3,9}) (?:[.,]?\ |[-/.])
    (?P<third>\d{1,4})
    (?:(?:T|,?\ +) (?P<hour>\d\d?) (?P<minutes>:\d\d(?::\d\d(?:[.,]\d+)?)?)
       \ *(?P<half>[AP]M)? \ *(?:Z|UTC|GMT)? (?P<offset>[-+]\d\d(?::?\d\d)?)?)?""",
    re.VERBOSE,
)


class BadValueError(InputError):
    """A raw value that has no encoding. `problem` completes a sentence that begins with `name`."""

    def __init__(self, problem: str, name: str = "") -> None:
        super().__init__(problem, name)
        self.problem = problem
        self.name = name

    def __str__(self) -> str:
        return f"{self.name} {self.problem}".lstrip()


class FeatureEncoder:
    """Encodes the raw values of one feature."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self.vocabulary = Vocabulary(feature.categories or ())
        self._format = feature.text_format or TextFormat()
        missing_words = MISSING_WORDS if self._format.missing is None else self._format.missing
        self._missing_words = frozenset([*EMPTY_TEXT, *missing_words])
        self._is_boolean = {feature.low, feature.high} <= {0, 1}

    def encode(self, raw: object) -> tuple[float, Scalar]:
        """The model's input, and the value in a form that a JSON log keeps without ambiguity.

        Raises:
            BadValueError: The value is no scalar, or is text that does not spell a number clearly.
        """
        value = to_scalar(raw)
        if value is None:
            return math.nan, None
        if self.feature.categories is not None:
            return self._encode_category(value)
        if isinstance(value, str):
            if self.feature.kind is None:  # the model ignores it, whatever it holds
                return math.nan, value
            value = self._read_number(value)
            if value is None:
                return math.nan, None
        return float(value), value

    def _encode_category(self, value: bool | int | float | str) -> tuple[float, Scalar]:
        code = self.vocabulary.find(value)
        if code is not None:  # this comes first, so that NA can be North America
            return code, self.vocabulary.names[code]
        text = to_text(value).strip()
        if text in self._missing_words:
            return math.nan, None
        return self.feature.unseen_code, text

    def _read_number(self, text: str) -> bool | float | None:
        if self._is_boolean and text.strip().lower() in _BOOLEAN_LETTERS:
            return _BOOLEAN_LETTERS[text.strip().lower()]
        try:
            return parse_number(text, self._format)
        except BadValueError:
            if text.strip() in self._missing_words:
                return None
            raise


class Vocabulary:
    """Finds a category, or a discrete action, among the names that training saw."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._by_name = dict(zip(names, range(len(names)), strict=True))

    def find(self, value: bool | int | float | str) -> int | None:
        """The index of the name that is written as the value is, or else that means the same."""
        text = to_text(value)
        if text in self._by_name:
            return self._by_name[text]
        if text.strip() in self._by_name:
            return self._by_name[text.strip()]
        if not isinstance(value, str):
            return self._by_number.get(value)
        # pandas writes 7 as 7.0 as soon as a value in its column is missing.
        integer = _INTEGER_AS_FLOAT.fullmatch(text.strip())
        return self._by_name.get(integer[1]) if integer else None

    @cached_property
    def has_only_words(self) -> bool:
        """Whether there are names, and none of them stands for a number or a boolean."""
        if len(self.names) > _MAX_RESPELLED:
            return False
        has_codes = self._by_number or any(name.lstrip("-").isdigit() for name in self.names)
        return bool(self.names) and not has_codes

    @cached_property
    def _by_number(self) -> dict[float, int]:
        """The names that also read as a number, a boolean or a time, such as `7.0` and `True`.

        Logs in which a categorical feature happens to hold only such names are typed as numbers.
        """
        numbers = {}
        for index, name in enumerate(self.names[:_MAX_RESPELLED]):
            if re.match(r"0\d+$", name):  # 007 is a code, and is not 7
                continue
            with suppress(BadValueError):
                number = parse_number(name)
                if number is not None and abs(number) < MAX_EXACT_INTEGER:
                    numbers[index] = number
        spellings = Counter(numbers.values())
        return {number: index for index, number in numbers.items() if spellings[number] == 1}


def to_scalar(value: Any) -> Scalar:
    """A Python, NumPy or pandas value as a JSON scalar. Times and durations become seconds."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, _NUMPY_TYPES) and value.ndim == 0:
        if value.dtype.kind in "Mm":  # at nanoseconds, `tolist` would give a bare integer
            value = value.astype(f"{value.dtype.kind}8[us]")
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give the member's name for an enum
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Decimal):
        if value.is_nan():
            return None
        is_integer = math.isfinite(value) and value == value.to_integral_value()
        return int(value) if is_integer else float(value)
    if isinstance(value, Real):
        return None if math.isnan(value) else float(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas.NA and pandas.NaT
        return None
    if isinstance(value, date | time | timedelta):
        return _to_seconds(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    raise BadValueError(
        f"must be a number, a boolean, text, a time or null, not a {type(value).__name__}."
    )


def to_text(value: bool | int | float | str) -> str:
    """A scalar as the name of a category or an action, spelled as the timeline spells it."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    return str(value)


def parse_number(text: str, text_format: TextFormat | None = None) -> bool | float | None:
    """The number, boolean or time that the text spells; None for a word that means missing."""
    word = text.strip().lower().replace("\u2212", "-")
    if word in MISSING_NUMBER_WORDS:
        return None
    if word in BOOLEAN_WORDS:
        return bool(BOOLEAN_WORDS[word])
    decimal = text_format.decimal if text_format else None
    has_point, has_comma = _WITH_POINT.fullmatch(word), _WITH_COMMA.fullmatch(word)
    if has_point and has_comma and "," in word and decimal is None:
        raise BadValueError(
            f"is {text!r}, in which the comma could separate thousands or decimals. "
            "Write it as a plain number."
        )
    if has_comma and (decimal == "comma" or not has_point):
        return float(word.translate(_COMMA_TO_PLAIN))
    if has_point:
        return float(word.translate(_POINT_TO_PLAIN))
    moment = _parse_time(text.strip().upper(), text_format.date_order if text_format else None)
    if moment is None:
        raise BadValueError(f"must be a number, not the text {text[:60]!r}.")
    return _to_seconds(moment)


def flatten(features: Any, whole: Collection[str] = ()) -> dict[str, Any]:
    """Nested features by dotted name: `{"user": {"age": 3}}` is `user.age`.

    A list of numbers gives `name.0`, `name.1` and so on, or at the top level `0`, `1` and so on.
    A list that holds text or maps is returned whole under its name, as are the features `whole`.
    """
    if not (isinstance(features, Mapping) or is_vector(features)):
        raise BadValueError("must be a map from name to value, or a list of numbers.")
    flat: dict[str, Any] = {}
    _flatten_into(flat, features, "", 1, whole)
    return flat


def _flatten_into(
    flat: dict[str, Any], container: Any, prefix: str, depth: int, whole: Collection[str]
) -> None:
    outermost = prefix.partition(".")[0]
    if depth > MAX_DEPTH:
        raise BadValueError(f"is nested more than {MAX_DEPTH} deep.", outermost)
    # Each item repeats the prefix, so without limits a small request could take gigabytes.
    if len(prefix) > _MAX_PREFIX:
        raise BadValueError(f"has a nested name of over {_MAX_PREFIX} characters.", outermost)
    if len(flat) + len(container) > MAX_FEATURES:
        raise BadValueError(f"brings the features to more than {MAX_FEATURES:,}.", outermost)
    if isinstance(container, np.ndarray) and container.dtype.kind in "biuf":
        container = container.tolist()
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    for key, value in items:
        name = f"{prefix}{key}"
        may_be_nested = type(value) is not float and name not in whole
        if may_be_nested and (isinstance(value, Mapping) or is_vector(value)):
            _flatten_into(flat, value, f"{name}.", depth + 1, whole)
        elif name in flat:
            raise BadValueError("is given twice.", name)
        else:
            flat[name] = value


def is_list(value: object) -> bool:
    """Whether the value is a list, a tuple or an array with at least one dimension."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_vector(value: Any) -> bool:
    """Whether the value is a list whose items are features: it holds no text and no map."""
    if not is_list(value):
        return False
    return not any(issubclass(kind, str | Mapping) for kind in set(map(type, value)))


def to_microseconds(moment: datetime) -> int:
    """Since 1970. A time without a zone is in UTC, whatever the machine's zone is."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // _MICROSECOND


def _to_seconds(value: date | time | timedelta) -> float:
    """By way of whole microseconds, which is what the timeline keeps."""
    if isinstance(value, timedelta):
        return value // _MICROSECOND / 1e6
    if isinstance(value, time):
        value = datetime.combine(_EPOCH.date(), value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return to_microseconds(value) / 1e6


def _parse_time(text: str, date_order: str | None) -> datetime | time | None:
    """The time that upper-case text spells, or None."""
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if text[2:3] == ":":
        with suppress(ValueError):
            return time.fromisoformat(text)
    spelled = _SPELLED_TIME.fullmatch(text)
    if spelled is None:
        return None
    year, month, day = _date_parts(spelled, date_order)
    if len(year) == 2:
        year = f"20{year}" if year < "70" else f"19{year}"
    if month[:3] in _MONTHS:
        month = str(_MONTHS.index(month[:3]) + 1)
    hour = int(spelled["hour"] or 0)
    if spelled["half"]:
        hour = hour % 12 + (12 if spelled["half"] == "PM" else 0)
    clock = f"{hour:02}{spelled['minutes'] or ''}{spelled['offset'] or ''}"
    with suppress(ValueError):
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
    return None


def _date_parts(spelled: re.Match[str], date_order: str | None) -> tuple[str, str, str]:
    """The year, the month and the day."""
    first, second, third = spelled.group("first", "second", "third")
    if first.isdigit() and len(first) == 4:
        return first, second, third
    if first.isalpha():
        return third, first, second
    if second.isalpha() or "." in spelled["separator"] or int(first) == int(second):
        return third, second, first
    if date_order is None:
        if max(int(first), int(second)) <= 12:
            raise BadValueError(
                f"is {spelled[0]!r}, which could be day first or month first. "
                "Write it as YYYY-MM-DD."
            )
        date_order = "day_first" if int(first) > 12 else "month_first"
    return (third, second, first) if date_order == "day_first" else (third, first, second)
