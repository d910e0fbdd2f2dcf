"""Deciding, from the survey of all rows, how each column is to be read."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from reagent_lite.data.actions import ActionKind
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline import times
from reagent_lite.timeline.cells import MISSING_WORDS, Cell, Cells, Mark
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.sql import Dialect
from reagent_lite.timeline.staging import ACTION_ROLES, Part, check_width
from reagent_lite.timeline.survey import OFFER_ROLES, TIME_ROLES, Seen, Survey, count

STATE_ROLES = ("state_features", "next_state_features")
_INTEGERS = ("integer", "zero_led", "spaced")
_FRACTIONS = ("decimal", "dotted", "whole", "comma", "either", "grouped", "infinite")
_NUMBERS = (*_INTEGERS, *_FRACTIONS)
_PLAIN = {"integer", "zero_led", "infinite", "na", "missing"}


@dataclass
class Plan:
    settings: Settings
    sql: Dialect
    parts: list[Part]
    feedback: list[Part]
    survey: Survey
    late_rewards: bool
    """Whether rewards come as feedback, even if none has arrived yet."""
    warnings: list[str]
    state: dict[str, FeatureType] = field(init=False)
    action_features: dict[str, FeatureType] = field(init=False)
    action_kind: ActionKind = field(init=False)
    metrics: list[str] = field(init=False)
    timed: bool = field(init=False)
    """Whether `sequence_number` is a time."""

    def __post_init__(self) -> None:
        self._marks = _decimal_marks(self.survey)
        self._spells_na = any(
            count(seen := self.survey.of([each.role], each.name), *_NUMBERS) > count(seen, "text")
            for each in self.survey.all
            if each.look == "na"
        )
        self.state = self._types(STATE_ROLES, self._names(["state_features"]))
        offered = self._names(["possible_actions"])
        self.action_features = self._types(
            (*ACTION_ROLES, *OFFER_ROLES), self._names(["action", "possible_actions"])
        )
        self.action_kind = (
            "parametric" if offered else "continuous" if self.action_features else "discrete"
        )
        if self.action_kind == "continuous":
            self.action_features = dict.fromkeys(self.action_features, "number")
        self.metrics = self._names(["metrics"])
        self.timed = self._sequence_is_time()
        self._check()
        self._order = self._date_order()
        self._serial = {role for role in TIME_ROLES if self._is_serial(role)}

    def has(self, role: str) -> bool:
        return any(part.has(role) for part in self.parts)

    def cells(self, part: Part, cell: Cell) -> Cells:
        mark = self._marks.get(_convention(part)) if cell.kind == "cell" else None
        return Cells(self.sql, self.settings.logs.decimal or mark)

    def is_plain(self, part: Part, role: str, name: str, cell: Cell) -> bool:
        """Whether every cell is missing or a number as a program would write it."""
        with_point = (
            set() if self.cells(part, cell).mark == "comma" else {"decimal", "dotted", "whole"}
        )
        return self.survey.looks(part, role, name) <= _PLAIN | with_point

    def micros(self, part: Part, role: str, cell: Cell) -> str:
        numbers = "serial" if role in self._serial else "epoch"
        if role == "ds" or (role == "sequence_number" and self._sequence_has_dates()):
            numbers = numbers.replace("epoch", "")
        reader = times.Times(self.cells(part, cell), self._order)
        return reader.micros(cell, self.survey.looks(part, role), numbers or None)

    def ds_is_ambiguous(self) -> bool:
        return not self._order and count(self.survey.of(["ds"]), "either_order") > 0

    def missing_words(self, roles: Sequence[str] = (), name: str = "") -> tuple[str, ...]:
        if self.settings.logs.missing is not None:
            return tuple(self.settings.logs.missing)
        seen = self.survey.of(roles, name)
        among_codes = count(seen, "capitals") > 0 and not count(seen, "text", *_NUMBERS)
        if among_codes and not self._spells_na:  # beside EU and US it is North America
            return tuple(word for word in MISSING_WORDS if word != "NA")
        return MISSING_WORDS

    def _fields(self, role: str) -> list[dict[str, Cell]]:
        parts = self.parts + self.feedback
        if role in OFFER_ROLES:
            return [offers[1] for part in parts if (offers := part.candidates(role))]
        return [part.fields(role) for part in parts]

    def _names(self, roles: Sequence[str]) -> list[str]:
        names = {name for role in roles for fields in self._fields(role) for name in fields}
        check_width(len(names), roles[0], "The logs")
        return sorted(names)

    def _types(self, roles: Sequence[str], names: list[str]) -> dict[str, FeatureType]:
        everywhere = [fields for role in roles for fields in self._fields(role)]
        types = {}
        for name in names:
            kinds = {fields[name].kind for fields in everywhere if name in fields}
            seen = self.survey.of(roles, name)
            if stated := self.settings.logs.feature_types.get(name):
                types[name] = stated
            elif kinds & {"integer", "number", "time"}:
                types[name] = "number"
            elif "boolean" in kinds:
                types[name] = "number" if count(seen, *_NUMBERS) and not _bits(seen) else "boolean"
            else:
                types[name] = self._type_of_text(name, seen)
            if types[name] == "text" and any(s.look == "na" and s.kind == "cell" for s in seen):
                self._say_how_na_was_read(roles, name)
        return types

    def _type_of_text(self, name: str, seen: list[Seen]) -> FeatureType:
        bare = [each for each in seen if not each.quoted]
        if any(each.look == "nested" and _is_json(each) for each in bare):
            return "number"  # so that the check of numbers names the row
        numbers, decorated = count(seen, *_NUMBERS), count(seen, "decorated")
        words = count(seen, "boolean") if count(bare, "boolean") else 0
        texts = count(seen, "text", "capitals", "nested", "boolean") - words
        if not numbers:
            if decorated > texts:
                example = next(each.example for each in seen if each.look == "decorated")
                self.warnings.append(
                    f"The feature {name!r} has values such as {example!r}, and is read as "
                    f"categories. If they are amounts, write them as plain numbers."
                )
            # In quotes, "NA" and "none" are words like any other.
            stated = [s for s in seen if s.quoted and s.example not in ("", "NaN")]
            texts += count(stated, "na", "missing")
            return "text" if texts or decorated else "boolean" if words else "number"
        fractions = count(seen, *_FRACTIONS) - count(seen, "infinite")
        if texts > numbers + decorated + words or (count(seen, "zero_led") and not fractions):
            return "text"
        if not count(bare, *_NUMBERS) and not self._quotes_numbers():
            # What a client sent the service as text, it will send as text again.
            served = all(each.part.source.first.file.service for each in seen)
            if served or (texts and not fractions):
                return "text"
            read, other = ("a number", "text") if fractions else ("categories", "number")
            self.warnings.append(
                f"The feature {name!r} holds numbers stored as text, such as {seen[0].example!r}, "
                f"and is read as {read}. Set logs.feature_types.{name}={other} if that is wrong."
            )
            return "number" if fractions else "text"
        return "boolean" if words and not texts and _bits(seen) else "number"

    def _quotes_numbers(self) -> bool:
        """Whether the logs' writer turned every number into a string, even the reward."""
        rewards = [seen for seen in self.survey.of(["reward"]) if seen.look in _NUMBERS]
        return bool(rewards) and all(seen.quoted for seen in rewards)

    def _say_how_na_was_read(self, roles: Sequence[str], name: str) -> None:
        if self.settings.logs.missing is None and not self._spells_na:
            missing = "NA" in self.missing_words(roles, name)
            self.warnings.append(
                f"NA in the feature {name!r} is read as {'missing' if missing else 'a category'}. "
                f"Set logs.missing to {'[]' if missing else '[NA]'} to change that."
            )

    def _sequence_has_dates(self) -> bool:
        seen = self.survey.of(["sequence_number"])
        typed = (part.cell("sequence_number") for part in self.parts)
        dates = count(seen, "iso", *times.SPELLED)
        return dates > count(seen, *_NUMBERS) or any(cell and cell.kind == "time" for cell in typed)

    def _sequence_is_time(self) -> bool:
        # Mostly whole numbers with a stray fraction are a mistake, not seconds.
        seen = self.survey.of(["sequence_number"])
        fractions = count(seen, "decimal", "dotted")
        if "comma" in self._marks.values():
            commas = [each for each in seen if not each.example.rstrip("0").endswith(",")]
            fractions = count(commas, "decimal", "comma", "either")
        return self._sequence_has_dates() or fractions > count(seen, *_NUMBERS) / 3

    def _is_serial(self, role: str) -> bool:
        numbers = [seen for seen in self.survey.of([role]) if seen.look in _NUMBERS]
        low, high = times.SERIAL_DAYS
        spans = [
            (seen.low, seen.high) if seen.low is not None else (_with_comma(seen),) * 2
            for seen in numbers
        ]
        if role == "sequence_number" and not self.timed:
            return False
        if serial := bool(spans) and all(low <= (a or 0) and (b or 0) <= high for a, b in spans):
            self.warnings.append(
                f"{role} holds numbers such as {numbers[0].example}, which are read as a "
                "spreadsheet's count of days. If they are not, write them as dates."
            )
        return serial

    def _date_order(self) -> times.DateOrder:
        logs = self.settings.logs
        seen = self.survey.of(TIME_ROLES)
        found = {each.look for each in seen} & {"day_first", "month_first"}
        if logs.date_order or len(found) == 1:
            return logs.date_order or ("day_first" if "day_first" in found else "month_first")
        for each in seen:
            used = each.role != "ds" or logs.ds_start or logs.ds_end
            if used and each.look in ("either_order", *found):
                cause = "has both orders" if found else "could be day first or month first"
                raise InputError(
                    f"{each.part.source.first.file.label}: the column {each.role}, with dates "
                    f"such as {each.example!r}, {cause}. Set logs.date_order to day_first or "
                    "month_first, or write dates as 2024-01-31."
                )
        return None

    def _check(self) -> None:
        settings, where = self.settings, self.parts[0].source.first.file.label
        after = self._names(["next_state_features"])
        if after and self.state and not set(after) & set(self.state):
            raise InputError(
                f"{where}: next_state_features has no feature of state_features. For a flat "
                "table, name each column as the state's with next_ before it."
            )
        features = [*self.state, *self.action_features]
        for key, stated, known in (
            ("logs.feature_types", settings.logs.feature_types, features),
            ("reward.weights", settings.reward.weights, self._weighable()),
        ):
            for name in (name for name in stated if name not in known):
                near = difflib.get_close_matches(name, known, 5, cutoff=0)
                raise InputError(
                    f"The setting {key} names {name!r}, which the logs do not have. "
                    f"The nearest are: {', '.join(map(repr, near)) or 'none'}."
                )
        paid = any(part.has("reward") for part in self.parts + self.feedback)
        if self.metrics and not paid and not settings.reward.weights:
            raise InputError(
                f"{where} has metrics but no reward. Make the reward from them with a setting "
                f"such as reward.weights.{self.metrics[0]}=1."
            )
        for key, value in (
            ("feedback.window", settings.feedback.window and not self.timed),
            ("logs.time_diff_from", settings.logs.time_diff_from == "timestamp"),
        ):
            if value and not self.has("timestamp"):
                raise InputError(
                    f"{key} needs the time of each decision, and {where} has no column "
                    "'timestamp'. Set columns.timestamp to the column's name."
                )

    def _weighable(self) -> list[str]:
        paid = any(part.has("reward") for part in self.parts + self.feedback)
        return self.metrics + ["reward"] * paid


def _convention(part: Part) -> str | None:
    """Files with one separator are taken to share a decimal mark."""
    header = part.source.first.header
    return header.delimiter if header else None


def _decimal_marks(survey: Survey) -> dict[str | None, Mark]:
    marks: dict[str | None, Mark] = {}
    for convention in {_convention(seen.part) for seen in survey.all}:
        cells = [s for s in survey.all if s.kind == "cell" and _convention(s.part) == convention]
        commas, points = count(cells, "comma"), count(cells, "decimal", "whole", "grouped")
        marks[convention] = "comma" if commas > points else "point" if points else None
    return marks


def _bits(seen: list[Seen]) -> bool:
    numbers = [each for each in seen if each.look in _NUMBERS]
    return all(s.look in ("integer", "whole") and {s.low, s.high} <= {0, 1} for s in numbers)


def _is_json(seen: Seen) -> bool:
    try:
        json.loads(seen.example)
    except (ValueError, RecursionError):
        return seen.kind == "token" or len(seen.example) >= 200
    return True


def _with_comma(seen: Seen) -> float:
    whole = seen.example.partition(",")[0]
    return float(whole) if whole.isdecimal() else 0
