"""Counting what the cells of each staged column look like, over all rows.

The looks of text, which `look` in cells.sql tells apart:

    integer 12        zero_led 007      spaced 1 234      infinite inf
    decimal 1.5       whole 2.0         grouped_point 1,234.5
    comma 1,5         grouped_comma 1.234,5
    dotted 1.234      either_mark 1,234     (these two could be read with either decimal mark)
    iso 2024-01-31    date 31 Jan 2024  day_first 31/01/2024  month_first  either_order
    missing NULL      na NA             boolean yes       amount $5
    capitals EU       nested [1, 2]     text
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.timeline.ingest import arrays
from reagent_lite.timeline.ingest.cells import Cells, Kind, as_text, end_to_end, query
from reagent_lite.timeline.ingest.columns import ID_ROLES, NUMBER_ROLES, TIME_ROLES, check_width
from reagent_lite.timeline.ingest.staging import Key

Path = tuple[str, ...]

INTEGERS = ("integer", "zero_led", "spaced")
POINTS = ("decimal", "whole", "grouped_point")
COMMAS = ("comma", "grouped_comma")
FRACTIONS = (*POINTS, *COMMAS, "dotted", "either_mark")
NUMBERS = (*INTEGERS, *FRACTIONS, "infinite")
DATES = ("iso", "date", "day_first", "month_first", "either_order")
MISSING = ("missing", "na")

_LOOKS = """
    WITH trimmed AS (SELECT k, quoted, unpadded(t) AS t FROM {source} WHERE t IS NOT NULL),
         numbers AS (SELECT *, plain_number(t) AS n FROM trimmed)
    SELECT k, look(t, n) AS look, quoted, count(*), min(n), max(n), min(t)[:200]
    FROM numbers GROUP BY 1, 2, 3
"""
_ID_LOOKS = """
    SELECT k, id_look(t) AS look, quoted, count(*), NULL AS low, NULL AS high, min(t)[:200]
    FROM {source} WHERE t <> '' GROUP BY 1, 2, 3
"""


@dataclass(frozen=True)
class Seen:
    """The cells of one column, in one source, that look alike."""

    source: int
    key: Key
    kind: Kind
    look: str
    """It is "typed" where the type says it all. For the lengths of vectors, the length."""
    count: int
    quoted: bool = False
    low: float | None = None
    high: float | None = None
    example: str = ""

    def merged(self, other: "Seen") -> "Seen":
        return replace(
            self,
            count=self.count + other.count,
            low=self.low if self.low is None or other.low is None else min(self.low, other.low),
            high=None if self.high is None or other.high is None else max(self.high, other.high),
            example=min(self.example, other.example),
        )


SERVED_TIMES = Key("", ("time_features",), "extra")
"""Where the service lists the numbers that are times. Each distinct list is a look."""


def count(seen: Iterable[Seen], *looks: str) -> int:
    return sum(each.count for each in seen if each.look in looks)


class Survey:
    """All that was seen, by column."""

    def __init__(self) -> None:
        self.types: dict[Key, dict[int, tuple[Kind, pa.DataType]]] = defaultdict(dict)
        """Every staged column, with its kind and type in each source that has it."""
        self._seen: dict[Key, dict[object, Seen]] = defaultdict(dict)

    def add(
        self, source: int, types: Mapping[Key, tuple[Kind, pa.DataType]], seen: Iterable[Seen]
    ) -> None:
        for key, kind_and_type in types.items():
            self.types[key][source] = kind_and_type
        for each in seen:
            column, alike = self._seen[each.key], (source, each.kind, each.look, each.quoted)
            column[alike] = column[alike].merged(each) if alike in column else each

    def of(self, *keys: Key) -> list[Seen]:
        found = (each for key in keys for each in self._seen.get(key, {}).values())
        return sorted(found, key=lambda each: (each.source, each.look, each.quoted))


@dataclass
class Family:
    """The features that several roles share, as a state and a next state do."""

    survey: Survey
    roles: tuple[str, ...]
    kept_as_text: set[str]
    paths: dict[str, list[Path]] = field(init=False)
    """Where each feature is staged. {"a.b": 1} and {"a": {"b": 1}} are one feature."""
    containers: dict[Path, int] = field(init=False)
    """The maps and vectors that hold them, with the usual length of each vector, or 0."""

    id_lists: set[str] = field(init=False)
    """The features most of whose values are lists, of which some hold text."""

    def __post_init__(self) -> None:
        keys = [key for key in self.survey.types if key.role in self.roles]
        self.id_lists = set()
        for path in {key.path for key in keys if key.form == "ids"}:
            forms = (Key(role, path, form) for role in self.roles for form in ("ids", "length"))
            lists = sum(each.count for each in self.survey.of(*forms))
            if 2 * lists > sum(e.count for e in self.seen([path]) if e.look not in MISSING):
                self.id_lists.add(".".join(path))
        whole = self.kept_as_text | self.id_lists
        self.containers = {}
        for path in {key.path for key in keys if key.form == "length"}:
            sizes: Counter[int] = Counter()
            for seen in self.survey.of(*(Key(role, path, "length") for role in self.roles)):
                sizes[int(seen.look)] += seen.count
            cells = sum(each.count for each in self.seen([path]) if each.look not in MISSING)
            # One [1, 2] among numbers is a mistake, and so is one number among vectors.
            if not path or (2 * sizes.total() >= cells and ".".join(path) not in whole):
                vectors = [size for size, _ in sizes.most_common() if size]
                self.containers[path] = vectors[0] if vectors else 0
        self.paths = defaultdict(list)
        for path in sorted({key.path for key in keys if key.path and key.form == "value"}):
            is_inside = all(path[:end] in self.containers for end in range(1, len(path)))
            if is_inside and path not in self.containers:
                self.paths[".".join(path)].append(path)

    def names(self, *roles: str) -> list[str]:
        """The sorted features that any of these roles has."""
        found = sorted(name for name, paths in self.paths.items() if self.keys(paths, roles))
        check_width(len(found), roles[0], "The logs")
        return found

    def keys(self, paths: Sequence[Path], roles: Sequence[str] = ()) -> list[Key]:
        keys = (Key(role, path) for role in roles or self.roles for path in paths)
        return [key for key in keys if key in self.survey.types]

    def seen(self, paths: Sequence[Path]) -> list[Seen]:
        return self.survey.of(*self.keys(paths))

    def kinds(self, name: str) -> set[str]:
        keys = self.keys(self.paths[name])
        return {kind for key in keys for kind, _ in self.survey.types[key].values()}

    def has_typed_dates(self, name: str) -> bool:
        """Whether a source types the feature as a date or a time, and not as a time of day."""
        keys = self.keys(self.paths[name])
        types = [arrow for key in keys for _, arrow in self.survey.types[key].values()]
        return any(pa.types.is_timestamp(arrow) or pa.types.is_date(arrow) for arrow in types)


def look_at(source: int, columns: Mapping[Key, Cells], missing: Sequence[str]) -> Iterator[Seen]:
    """Survey one batch of staged columns. `missing` are the user's words for a missing value."""
    keys, cells = list(columns), list(columns.values())
    queries = [_query_for(key, each) for key, each in columns.items()]
    for key, each, sql in zip(keys, cells, queries, strict=True):
        if key.form == "length" or (key == SERVED_TIMES and each.is_text):
            for found in pc.value_counts(each.array.drop_null()).to_pylist():
                yield Seen(source, key, "integer", str(found["values"]), found["counts"])
        elif sql is None and (given := len(each.array) - each.array.null_count):
            yield Seen(source, key, each.kind, "typed", given)
    for sql, indices, joined in end_to_end(cells, queries.__getitem__):
        owners = np.repeat(np.array(indices, np.int32), [len(cells[i].array) for i in indices])
        texts = joined.array
        if missing and joined.kind == "csv" and sql is _LOOKS:
            texts = pc.if_else(pc.is_in(texts, pa.array(missing)), None, texts)
        found = query(sql.format(source=as_text(joined.kind)), k=owners, x=texts)
        rows = zip(*(column.to_pylist() for column in found.values()), strict=True)
        for index, look, quoted, number, low, high, example in rows:
            yield Seen(source, keys[index], joined.kind, look, number, quoted, low, high, example)
    yield from _masks_or_names(source, columns)


def _query_for(key: Key, cells: Cells) -> str | None:
    if key.form != "value" or key.role == "action_probabilities":
        return None
    if key.role in TIME_ROLES:
        is_step = (key.role, cells.kind) == ("sequence_number", "integer")
        return None if is_step or cells.kind in ("time", "null") else _LOOKS
    if not cells.is_text:
        return None
    if key.role in ID_ROLES or key == Key("action"):
        return _ID_LOOKS
    return _LOOKS if key.path or key.role in NUMBER_ROLES else None


MASK_VOTES = Key("possible_actions", form="lists")
"""Its looks count the rows whose possible_actions make sense only as a "mask", or as "names"."""


def _masks_or_names(source: int, columns: Mapping[Key, Cells]) -> Iterator[Seen]:
    """[0, 1] could be either. [1, 1] is a mask, and so is [1, 0, 0] or [true, false] with 0."""
    action, items = columns.get(Key("action")), columns.get(Key("possible_actions"))
    if action is None or items is None or items.kind in ("string", "null"):
        return
    lists = arrays.with_items(columns[MASK_VOTES].array, items.array)
    sql = f"""
        WITH rows AS (
            SELECT try_cast(t AS DOUBLE) AS action,
                   list_transform(items, lambda i: lower(without_point_zero(i::VARCHAR))) AS items
            FROM {as_text(action.kind)} WHERE len(items) > 0 AND t IS NOT NULL),
        judged AS (
            SELECT list_has_all(['0', '1', 'false', 'true'], items) AS are_bits,
                   are_bits AND action % 1 = 0 AND action >= 0
                       AND items[try_cast(action AS INTEGER) + 1] IN ('1', 'true') AS as_mask,
                   NOT are_bits OR action IS NULL OR (len(items) = list_unique(items)
                       AND list_contains(items, try_cast(action AS INTEGER)::VARCHAR)) AS as_names
            FROM rows)
        SELECT count(*) FILTER (as_mask AND NOT as_names) AS mask,
               count(*) FILTER (as_names AND as_mask IS NOT TRUE) AS names
        FROM judged
    """
    for look, votes in query(sql, x=action.array, items=lists).items():
        yield Seen(source, MASK_VOTES, "nested", look, votes[0].as_py())
