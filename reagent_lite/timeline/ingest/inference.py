"""Deciding from the survey what a column holds, and how its numbers and dates are spelled."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reagent_lite.data.values import MISSING_WORDS
from reagent_lite.errors import InputError
from reagent_lite.settings.logs import Logs
from reagent_lite.timeline.ingest.cells import DateOrder, DecimalMark, NumberOfTime
from reagent_lite.timeline.ingest.columns import NUMBER_ROLES, TIME_ROLES
from reagent_lite.timeline.ingest.sources import Source
from reagent_lite.timeline.ingest.staging import Key
from reagent_lite.timeline.ingest.survey import (
    COMMAS,
    DATES,
    FRACTIONS,
    MISSING,
    NUMBERS,
    POINTS,
    Seen,
    Survey,
    count,
)
from reagent_lite.timeline.manifest import FeatureType

_ORDERED = ("day_first", "month_first", "either_order")
_SPREADSHEET_DAYS = (30_000, 60_000)  # the years 1982 to 2064


@dataclass
class Inference:
    """Each method judges one column, given what was seen of it in all sources."""

    survey: Survey
    sources: Sequence[Source]
    logs: Logs
    warnings: list[str]
    _shown_marks: dict[str | None, dict[Key, DecimalMark]] = field(init=False)

    def __post_init__(self) -> None:
        self._shown_marks = defaultdict(dict)
        self._na_marks_gaps = False  # whether a column of numbers shows that NA means missing
        for key in self.survey.types:
            seen = self.survey.of(key)
            if count(seen, "na") and count(seen, *NUMBERS) > count(seen, "text"):
                self._na_marks_gaps = True
            is_value = key.path or key.role in (*NUMBER_ROLES, *TIME_ROLES)
            if is_value and count(seen, *NUMBERS) > count(seen, "text", "capitals"):
                for delimiter, cells in self._by_delimiter(seen).items():
                    if mark := _shown_mark(cells, delimiter):
                        self._shown_marks[delimiter][key] = mark
        self._tally = {d: Counter(marks.values()) for d, marks in self._shown_marks.items()}
        self._time_order = self._order_of_times()

    def feature_type(self, name: str, seen: list[Seen], kinds: set[str]) -> FeatureType:
        stated = self.logs.feature_types.get(name)
        if stated == "time":
            return "number"
        if stated:
            return "text" if stated == "ids" else stated
        if kinds & {"integer", "float", "decimal", "time"}:
            return "number"
        if "boolean" in kinds:
            return "boolean" if _only_bits(seen) else "number"
        if seen and all(each.quoted and self._is_served(each) for each in seen):
            return "text"  # what a client sent the service as text, it will send as text again
        return self._type_of_text(name, seen)

    def _type_of_text(self, name: str, seen: list[Seen]) -> FeatureType:
        # In a spreadsheet, as in CSV, a number is often text by accident.
        bare = [s for s in seen if not s.quoted or self.sources[s.source].is_spreadsheet]
        if count(bare, "nested"):
            return "number"  # so that the check of numbers names the row
        numbers, amounts = count(seen, *NUMBERS), count(seen, "amount")
        booleans = count(seen, "boolean") if count(bare, "boolean") else 0
        texts = count(seen, "text", "capitals", "nested", "boolean") - booleans
        if dates := count(seen, *DATES):
            if not texts and not amounts and not booleans and not _are_codes(seen):
                return "number"
            if dates > texts + numbers and texts:
                self._warn_of_categories(
                    name, seen, "dates", "text", "capitals", "nested", "boolean"
                )
            texts += dates
        if not numbers:
            if amounts > texts:
                self._warn_of_categories(name, seen, "numbers", "amount")
            # In quotes, "NA" and "none" are words like any other.
            texts += count([s for s in seen if s.quoted and s.example not in ("", "NaN")], *MISSING)
            if texts or amounts:
                return "text"
            return "boolean" if booleans else "number"
        fractions = count(seen, *FRACTIONS)
        if texts > numbers + amounts + booleans or (count(seen, "zero_led") and not fractions):
            return "text"
        if not count(bare, *NUMBERS) and not self._quotes_all_numbers():
            if texts and not fractions:
                return "text"
            read, other = ("a number", "text") if fractions else ("categories", "number")
            self.warnings.append(
                f"The feature {name!r} holds numbers stored as text, such as {seen[0].example!r}, "
                f"and is read as {read}. Set logs.feature_types.{name}={other} if that is wrong."
            )
            return "number" if fractions else "text"
        return "boolean" if booleans and not texts and _only_bits(seen) else "number"

    def _warn_of_categories(self, name: str, seen: list[Seen], what: str, *looks: str) -> None:
        example = next(each.example for each in seen if each.look in looks)
        self.warnings.append(
            f"The feature {name!r} has values such as {example!r}, and is read as categories. "
            f"If it holds {what}, write them as plain {what}, and leave unknown ones empty."
        )

    def _is_served(self, seen: Seen) -> bool:
        return self.sources[seen.source].first.file.service is not None

    def _quotes_all_numbers(self) -> bool:
        """Whether the logs' writer turned every number into a string, even the reward."""
        rewards = [seen for seen in self.survey.of(Key("reward")) if seen.look in NUMBERS]
        return bool(rewards) and all(seen.quoted for seen in rewards)

    def missing_words(self, name: str, seen: list[Seen]) -> tuple[str, ...]:
        """The CSV cells that mark a missing category."""
        if self.logs.missing is not None:
            return tuple(self.logs.missing)
        if self._na_marks_gaps:
            return MISSING_WORDS
        # Beside EU and US, NA is North America.
        is_code = count(seen, "capitals") > 0 and not count(seen, "text", *NUMBERS, *DATES)
        if any(each.look == "na" and each.kind == "csv" for each in seen):
            read, other = ("a category", "[NA]") if is_code else ("missing", "[]")
            self.warnings.append(
                f"NA in the feature {name!r} is read as {read}. "
                f"Set logs.missing to {other} to change that."
            )
        return tuple(word for word in MISSING_WORDS if word != "NA" or not is_code)

    def _delimiter(self, source: int) -> str | None:
        header = self.sources[source].first.header
        return header.delimiter if header else None

    def _by_delimiter(self, seen: Iterable[Seen]) -> Mapping[str | None, list[Seen]]:
        """Text by its file's separator, or None outside CSV. Such files share a spelling."""
        groups = defaultdict(list)
        for each in (each for each in seen if each.kind == "csv" or each.quoted):
            groups[self._delimiter(each.source)].append(each)
        return groups

    def decimal_marks(self, name: str, seen: list[Seen]) -> dict[int, DecimalMark]:
        """A column's decimal mark in each source that has it as text."""
        marks: dict[int, DecimalMark] = {}
        for delimiter, cells in self._by_delimiter(seen).items():
            mark = self.logs.decimal or self._decimal_mark(name, cells, delimiter)
            marks |= dict.fromkeys((each.source for each in cells), mark)
        return marks

    def _decimal_mark(self, name: str, cells: list[Seen], delimiter: str | None) -> DecimalMark:
        """The mark that a column's own cells show. Other columns settle only 1.234 and 1,234."""
        if own := _shown_mark(cells, delimiter):
            return own
        if not count(cells, "dotted", "either_mark"):
            return "plain"
        others = self._tally.get(delimiter, Counter())
        if not others["comma"]:
            return "point" if others["point"] else "plain"
        if not count(cells, "dotted"):
            return "unclear" if others["point"] else "comma"
        # Reading 1.125 as 1125 takes a file that has decimal commas throughout. One feature with
        # cells such as "3,7" does not prove that, since they could be lists.
        first, *more = (
            key for key, mark in self._shown_marks[delimiter].items() if mark == "comma"
        )
        could_be_throughout = delimiter not in (",", None) and not others["point"]
        mark: DecimalMark
        if could_be_throughout and (more or not first.path):
            mark = "comma"
        elif not could_be_throughout and not more:
            mark = "plain"
        else:
            return "unclear"
        example = next(each.example for each in cells if each.look == "dotted")
        read = example.replace(".", "") if mark == "comma" else example
        self.warnings.append(
            f"{example!r} in {name!r} is read as {read}, while {first.name or first.role!r} has "
            "decimal commas. If that is wrong, write all numbers with one decimal mark, and with "
            "no mark for thousands."
        )
        return mark

    def date_order(self, seen: list[Seen]) -> DateOrder | None:
        """None if the order of day and month matters, and nothing shows it."""
        if self.logs.date_order:
            return self.logs.date_order
        day_first, month_first = count(seen, "day_first"), count(seen, "month_first")
        if day_first and month_first:
            return None
        if day_first or month_first:
            return "day_first" if day_first else "month_first"
        return self._time_order if count(seen, "either_order") else "day_first"

    def feature_date_order(self, name: str, seen: list[Seen]) -> DateOrder:
        if order := self.date_order(seen):
            return order
        unclear = next(each for each in seen if each.look in _ORDERED)
        raise self._unclear_order(f"the feature {name!r}", unclear, seen)

    def _unclear_order(self, what: str, unclear: Seen, seen: list[Seen]) -> InputError:
        has_both = count(seen, "day_first") and count(seen, "month_first")
        cause = "has both orders" if has_both else "could be day first or month first"
        mend = "Set logs.date_order to day_first or month_first, or write"
        return InputError(
            f"{self.sources[unclear.source].first.file.label}: {what}, with dates such as "
            f"{unclear.example!r}, {cause}. {'Write' if has_both else mend} dates as 2024-01-31."
        )

    def _order_of_times(self) -> DateOrder | None:
        """The order that the columns of times show together. They cannot do without one."""
        seen = self.survey.of(*map(Key, TIME_ROLES))
        shown = {each.look for each in seen} & {"day_first", "month_first"}
        if len(shown) == 1:
            return "day_first" if "day_first" in shown else "month_first"
        for each in seen:
            is_used = each.key.role != "ds" or self.logs.ds_start or self.logs.ds_end
            if is_used and each.look in ("either_order", *shown) and not self.logs.date_order:
                raise self._unclear_order(f"the column {each.key.role}", each, seen)
        return None

    def sequence_has_dates(self) -> bool:
        key = Key("sequence_number")
        if any(kind == "time" for kind, _ in self.survey.types.get(key, {}).values()):
            return True
        seen = self.survey.of(key)
        return count(seen, *DATES) > count(seen, *NUMBERS)

    def sequence_has_seconds(self) -> bool:
        seen = self.survey.of(Key("sequence_number"))
        fractions = count(seen, "decimal", "dotted")
        if any(tally["comma"] for tally in self._tally.values()):
            not_whole = [each for each in seen if not each.example.rstrip("0").endswith(",")]
            fractions = count(not_whole, "decimal", "either_mark", *COMMAS)
        # Mostly whole numbers with a stray fraction are a mistake, not seconds.
        return fractions > count(seen, *NUMBERS) / 3

    def what_numbers_count(self, role: str) -> NumberOfTime:
        """What a number stands for in a column of times."""
        numbers = [seen for seen in self.survey.of(Key(role)) if seen.look in NUMBERS]
        if numbers and all(map(_are_spreadsheet_days, numbers)):
            self.warnings.append(
                f"{role} holds numbers such as {numbers[0].example}, which are read as a "
                "spreadsheet's count of days. If they are not, write them as dates."
            )
            return "spreadsheet_days"
        among_dates = role == "ds" or (role == "sequence_number" and self.sequence_has_dates())
        return "nothing" if among_dates else "epoch"

    def ids_mix_floats(self, role: str) -> bool:
        """Whether 17.0 and 17 are one id: a tool turned the integers of some rows into floats."""
        seen = self.survey.of(Key(role))
        for each in (each for each in seen if each.look == "rounded"):
            self.warnings.append(
                f"{role} holds values such as {each.example!r}: a spreadsheet has rounded the ids, "
                "so different ones may have become equal. Export them as text."
            )
        written = [s for s in seen if s.look == "whole" and (s.quoted or s.kind == "csv")]
        plain = [each for each in seen if each.look != "text" and each not in written]
        # Beside 17.1, the id 17.0 may well differ from 17.
        if not written or not plain or count(seen, "decimal"):
            return False
        example = written[0].example
        self.warnings.append(
            f"{role} has some whole numbers with a decimal point and some without. "
            f"{example!r} is read as {example.partition('.')[0]!r}."
        )
        return True


def _shown_mark(cells: list[Seen], delimiter: str | None) -> DecimalMark | None:
    """The decimal mark of most of the cells that can be read in only one way."""
    commas, points = count(cells, *COMMAS), count(cells, *POINTS)
    dotted = count(cells, "dotted")
    # A stray "3,7" must not turn each 1.125 beside it into 1125.
    if commas and not count(cells, "grouped_comma") and (dotted > commas or delimiter == ","):
        points += dotted
    if commas > points:
        return "comma"
    return "point" if points else None


def _only_bits(seen: list[Seen]) -> bool:
    numbers = [each for each in seen if each.look in NUMBERS]
    return all(s.look in ("integer", "whole") and {s.low, s.high} <= {0, 1} for s in numbers)


def _are_codes(seen: list[Seen]) -> bool:
    """1.2.10 and 10-11-12 could be dates, but are more likely a version and a code."""
    examples = (each.example for each in seen if each.look in DATES)
    return any(re.fullmatch(r"\d\d?[-.]\d\d?[-.]\d\d", example) for example in examples)


def _are_spreadsheet_days(seen: Seen) -> bool:
    whole = seen.example.partition(",")[0]  # for numbers with a comma no range was taken
    stand_in = float(whole) if whole.isdecimal() else 0
    first, last = _SPREADSHEET_DAYS
    return first <= (seen.low or stand_in) <= (seen.high or stand_in) <= last
