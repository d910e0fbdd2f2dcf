"""A request's features to the numbers that a model takes, by the rule in `schema`."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from reagent_lite.data.schema import Feature
from reagent_lite.serving.messages import MAX_NUMBER, MAX_TEXT, NO_TEXT, RequestError, shown

Features = dict[str, Any]
Kind = Literal["number", "text"]
Oddity = tuple[str, str, str]
"""Something served but worth counting: what it is, the request's field, the feature's name."""

_MISSING = math.nan
_EXACT = 2**53  # a float64 holds every integer up to here
_CODE = re.compile("-?[0-9]+")
_NO_RANGE = (0, math.inf, -math.inf)


def kind_of(feature: Feature) -> Kind | None:
    """None for a feature that never had a value in training, and so may turn out to be either."""
    if feature.categories is not None:
        return "text"
    return None if feature.low is None and feature.high is None else "number"


def as_text(value: object) -> str | None:
    """A name or a category, spelled as the timeline spells it; None if the value can be neither."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT:
        return str(int(value))
    if isinstance(value, int) and abs(value) <= MAX_NUMBER:
        return str(value)
    return value if isinstance(value, str) else None


class Encoder:
    """Encodes the maps of one field of a request: `state_features` or `possible_actions`."""

    def __init__(self, field: str, features: Sequence[Feature]) -> None:
        self._field = field
        self._known = {feature.name: (place, feature) for place, feature in enumerate(features)}
        self._ranges = {
            feature.name: (
                place,
                -_EXACT if feature.low is None else max(feature.low, -_EXACT),
                _EXACT if feature.high is None else min(feature.high, _EXACT),
            )
            for place, feature in enumerate(features)
            if kind_of(feature) == "number"
        }
        self._codes = {
            (feature.name, category): (place, feature.code(category))
            for place, feature in enumerate(features)
            for category in feature.categories or ()
        }
        self._no_category = {
            (feature.name, text)
            for feature in features
            for text in NO_TEXT
            if feature.categories is not None
        }
        self._coded = {
            feature.name
            for feature in features
            if not feature.categories or any(map(_CODE.fullmatch, feature.categories))
        }
        self._blank = [_MISSING] * len(features)
        self._missing = [("missing", field, feature.name) for feature in features]
        self._unknown = ("unknown", field, "")

    def encode(self, sent: Features, oddities: list[Oddity]) -> tuple[list[float], Features]:
        """The model's row, and the features as it read them, which is how they are logged.

        A refusal's field is the feature's name alone.
        """
        row = self._blank.copy()
        read = sent
        unknown = nulls = 0
        find = self._ranges.get
        for name, value in sent.items():
            place, low, high = find(name, _NO_RANGE)
            kind = type(value)
            if (kind is float or kind is int or kind is bool) and low <= value <= high:
                row[place] = value
                continue
            if kind is str and (found := self._codes.get((name, value))):
                row[found[0]] = found[1]
                continue
            if name not in self._known:
                unknown += 1
                oddities.append(self._unknown)
                plain = _scalar(name, value)
            elif value is None or (kind is str and (name, value) in self._no_category):
                nulls += 1
                continue
            else:
                place, feature = self._known[name]
                rule = self._number if feature.categories is None else self._category
                row[place], plain = rule(feature, value, oddities)
                nulls += row[place] is _MISSING
            if plain is not value:
                read = dict(sent) if read is sent else read
                read[name] = plain
        if len(sent) - unknown - nulls < len(row):
            if unknown == len(sent):
                names = ", ".join(map(repr, list(self._known)[:5]))
                raise RequestError("", f"has no feature that the model knows, such as {names}.")
            oddities += [odd for odd, x in zip(self._missing, row, strict=True) if x is _MISSING]
        return row, read

    def _number(self, feature: Feature, value: object, oddities: list[Oddity]) -> tuple[float, Any]:
        number = _scalar(feature.name, value)
        if kind_of(feature) is None:
            oddities.append(self._unknown)
            return _MISSING if isinstance(number, str) else number, number
        if isinstance(number, str):
            raise RequestError(feature.name, f"must be a number, not the text {shown(value)}.")
        low, high = feature.low, feature.high
        if (low is not None and number < low) or (high is not None and number > high):
            oddities.append(("out_of_range", self._field, feature.name))
        return number, number

    def _category(self, feature: Feature, value: object, oddities: list[Oddity]) -> tuple[int, str]:
        text = value if type(value) is str else as_text(value)
        if text is not None:
            code = feature.code(text)
            if code != feature.unseen_code:
                return code, text
            # Where the categories are numeric codes, a new number is just a new category.
            if isinstance(value, str) or (feature.name in self._coded and text[-1].isdigit()):
                oddities.append(("unseen", self._field, feature.name))
                return code, _scalar(feature.name, text)
        raise RequestError(feature.name, f"is a category and must be text, not {shown(value)}.")


def _scalar(name: object, value: object) -> Any:
    """The value as plain JSON that any reader of the log takes."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) <= MAX_TEXT:
            return value
        problem = f"is longer than {MAX_TEXT:,} characters."
    elif not isinstance(value, int | float):
        problem = f"must be a number, a boolean, text or null, not {shown(value)}."
    elif abs(value) <= MAX_NUMBER:
        return value if abs(value) <= _EXACT else float(value)
    else:
        problem = (
            f"must be finite and within ±{MAX_NUMBER:g}, not {shown(value)}. "
            "Send null for a missing value."
        )
    raise RequestError(str(name), problem)
