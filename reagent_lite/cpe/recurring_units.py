"""Columns such as `user_id`, which show that episodes taken to be independent are not."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Hashes, Ints
from reagent_lite.cpe import intervals
from reagent_lite.cpe.evidence import Claim, Evidence
from reagent_lite.cpe.sensitivity import Finding, stress
from reagent_lite.data.convert import episode_offsets, stable_hashes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.encode import is_text, to_numpy

_PEOPLE = (
    "(user|customer|cust|client|account|acct|member|visitor|subscriber|player|patient|student"
    "|shopper|buyer|person|household|device|cookie|session|driver|rider|employee|unit)"
)
_ID = "(id|ids|uid|uuid|guid|key|hash|no|num|number|name|token)"
_PERSON_NAME = re.compile(rf"(.*_)?({_PEOPLE}_?{_ID}|uid|email)|{_PEOPLE}")
# With few values, only these names are people: a `device` or a `member` is then a category.
_SURELY_PERSON = re.compile(
    rf"(.*_)?((?!device|client|session){_PEOPLE}_?(id|uid|uuid|guid)|uid|email)|user(_?name)?"
)
_ID_NAME = re.compile(r"(.*_)?(id|uuid|guid)")
# A verdict is about the items and places of the logs, and not about others that might be drawn.
_THING_NAME = re.compile(
    r"(.*_)?(item|product|sku|article|ad|creative|content|video|category|brand|campaign|offer"
    r"|action|arm|variant|experiment|segment|slot|position|page|country|region|city|day|hour)_id"
)
_ATTRIBUTE_NAME = re.compile(r"(.*_)?(device(_?name)?|session_?(no|num|number))")
_ID_VALUE = r"^([A-Za-z]+[_-]?\d+|[0-9a-fA-F-]{16,}|\S+@\S+)$"
_MIN_VALUES = 20  # with fewer, an id that names no person is more likely a category
_ROLES = {*ARRAY_COLUMNS, "sequence_number_ordinal", "next_action", "model_version", "decision_id"}


def find_recurring_ids(dataset: Dataset, chosen: Bools) -> dict[str, Ints]:
    """By column, the id of each chosen episode, numbered from 0, where ids join different units."""
    # By its name in the raw logs, where it is a column of its own only if the settings list it.
    parent = dataset.manifest.settings.get("columns.state_features") or "state_features"
    features = {
        name if isinstance(parent, list) else f"{parent}.{name}": name
        for name in dataset.manifest.table.state_features
        if _is_id_name(name)
    }
    carried = [name for name in dataset.columns if name not in _ROLES]
    if not chosen.any() or not (features or carried):
        return {}
    columns = [*carried, "terminal", "truncated"]
    if features:
        columns.append("state_features")
    parts: dict[str, list[Hashes]] = {}
    paths = None
    for table in dataset.stream(chosen, columns):
        first_rows = table.take(episode_offsets(table)[:-1])
        if paths is None:
            paths = [path for name in carried for path in _paths_of_ids(name, first_rows[name])]
        if not paths and not features:
            return {}
        for column, *keys in paths:
            values = _in_json(first_rows[column], keys) if keys else first_rows[column]
            parts.setdefault(".".join([column, *keys]), []).append(_hashes(values))
        for column, name in features.items():
            values = pc.struct_field(first_rows["state_features"], [name])
            parts.setdefault(column, []).append(_hashes(values))

    found, units = {}, dataset.unit[chosen]
    for name, hashes in parts.items():
        ids = np.concatenate(hashes)
        values = len(np.unique(ids[ids != 0]))
        if values >= (2 if _SURELY_PERSON.fullmatch(_snake_case(name)) else _MIN_VALUES):
            distinct, numbers = np.unique(np.where(ids != 0, ids, units), return_inverse=True)
            if len(distinct) < 0.9 * len(np.unique(units)):
                found[name] = numbers
    return found


def describe_ids(name: str, ids: Ints) -> str:
    return (
        f"The {len(ids):,} episodes share {ids.max() + 1:,} values of {name!r}, but are taken to "
        "be independent."
    )


def unit_advice(name: str) -> str:
    return f"If it identifies a user, set columns.unit_id={name} where the raw logs are read."


def recurring_units(evidence: Evidence, ids: Mapping[str, Ints]) -> Iterator[Finding]:
    """The verdict must also hold with intervals that are clustered by each of these columns."""

    def clustered(claim: Claim, by: Ints) -> tuple[float, float]:
        low, high = intervals.bounds(claim.lift, by, comparisons=evidence.comparisons)
        plain_low, plain_high = evidence.bounds(claim.lift)
        return min(low, plain_low), max(high, plain_high)

    stressed = ((name, stress(evidence, partial(clustered, by=ids[name]))) for name in ids)
    found = [(name, each) for name, each in stressed if each]
    if found:
        name, worst = max(
            found, key=lambda pair: (not pair[1].survives, pair[1].high - pair[1].low)
        )
        advice = f"{unit_advice(name)} If not, set gate.accept=[recurring_units]."
        yield worst.finding("recurring_units", describe_ids(name, ids[name]), advice)


def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", words.lower()).strip("_")


def _is_id_name(name: str) -> bool:
    name = _snake_case(name)
    if _ATTRIBUTE_NAME.fullmatch(name):
        return False
    is_other_id = _ID_NAME.fullmatch(name) and not _THING_NAME.fullmatch(name)
    return bool(_PERSON_NAME.fullmatch(name) or is_other_id)


def _paths_of_ids(column: str, values: pa.ChunkedArray) -> list[list[str]]:
    """The column if it holds ids. A carried map is JSON, so otherwise its keys that name ids."""

    def below(path: list[str], value: object) -> list[list[str]]:
        if isinstance(value, dict):
            return [found for key, each in value.items() for found in below([*path, key], each)]
        return [path] if len(path) > 1 and _is_id_name(".".join(path)) else []

    if pa.types.is_nested(values.type) or values.null_count == len(values):
        return []
    if _holds_ids(column, values):
        return [[column]]
    return below([column], _parsed(values.drop_null()[0].as_py())) if is_text(values.type) else []


def _in_json(texts: pa.ChunkedArray, keys: list[str]) -> pa.ChunkedArray:
    found = []
    for value in map(_parsed, texts.to_pylist()):
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        found.append(None if value is None else str(value))
    return pa.chunked_array([found], pa.string())


def _parsed(text: str | None) -> object:
    try:
        return json.loads(text or "null")
    except ValueError:
        return None


def _holds_ids(name: str, values: pa.ChunkedArray) -> bool:
    """By its name, or else by values such as `u17`, a UUID or an email address."""
    if pa.types.is_binary(values.type) or _THING_NAME.fullmatch(f"{_snake_case(name)}_id"):
        return False
    if _is_id_name(name):
        return True
    if not is_text(values.type) or _THING_NAME.fullmatch(_snake_case(name)):
        return False
    return bool(pc.all(pc.match_substring_regex(values, _ID_VALUE)).as_py())


def _hashes(values: pa.ChunkedArray) -> Hashes:
    """0 where the id is missing."""
    coded = pc.dictionary_encode(values.cast(pa.string()).fill_null("")).combine_chunks()
    hashes = stable_hashes(coded.dictionary) * to_numpy(
        pc.not_equal(coded.dictionary, ""), np.bool_
    )
    found: Hashes = hashes[to_numpy(coded.indices, np.int64)]
    return found
