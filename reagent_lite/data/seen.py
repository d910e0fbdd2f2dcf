"""Which episodes a policy was trained or chosen on, so that they are never used to judge it.

An id alone does not identify an episode, since fresh logs often number theirs from 0 again. Nor
does its content, since the common episodes of a small problem recur. So each episode is stored as
a record of 64 bits: a hash of its id (44), its length up to 63 rows (6), and a hash of the states
and actions in those rows (14). Rewards may arrive late and episodes may grow, and neither changes
whether the record matches.

With `one_step` the ids are only row numbers. There, if rows hardly ever repeat, a row is stored by
its content alone, and is found wherever it later stands.

Later logs are compared by the policy's own features, in its own types. Where even that cannot
work, `doubt_about_seen` says so.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import bdtrc

from reagent_lite.arrays import Bools, Hashes, Ints, offsets_of, owners_of
from reagent_lite.data.convert import episode_offsets, stable_hashes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import encode_features, is_text, to_numpy
from reagent_lite.data.hashing import hash_rows, mix
from reagent_lite.data.schema import Feature, Schema

_CONTENT_BITS, _LENGTH_BITS = 14, 6
_ID_SHIFT = np.uint64(_CONTENT_BITS + _LENGTH_BITS)
_BELOW_ID = np.uint64(2 ** (_CONTENT_BITS + _LENGTH_BITS) - 1)
_CONTENT = np.uint64(2**_CONTENT_BITS - 1)
_LONGEST = 2**_LENGTH_BITS - 1
_NONE = np.empty(0, dtype=np.uint64)
_LENGTH = np.uint64(_LONGEST << _CONTENT_BITS)
_OPTIONAL = ("action_probability", "timestamp", "decision_id")  # in a one-step row's record
_SAMPLE_ROWS = 10_000
_ROUNDING = 1e-4  # of a feature's range
_FEW_NEARBY = 3  # so that an extreme of fresh logs matches by chance about once in a hundred


def record_seen(dataset: Dataset, chosen: Bools) -> bytes:
    """The content of a bundle's list of seen episodes."""
    if dataset.manifest.settings.get("one_step"):
        whole = [variants[-1] for variants in _whole_rows(dataset, chosen)]
        distinct = _distinct(np.concatenate([*whole, _NONE]))
        if len(distinct) >= 0.99 * chosen.sum():
            return _stored(distinct)
    records = [_NONE]
    for ids, offsets, rows in _blocks(dataset, chosen):
        lengths = np.diff(offsets).clip(max=_LONGEST)
        content = _content(rows, offsets[:-1], lengths)
        records.append(ids << _ID_SHIFT | (lengths << _CONTENT_BITS).astype(np.uint64) | content)
    return _stored(np.concatenate(records))


def merge_seen(first: bytes, second: bytes) -> bytes:
    return _stored(np.concatenate([_loaded(first), _loaded(second)]))


def find_seen(dataset: Dataset, stored: bytes, inputs: Schema | None = None) -> tuple[Bools, int]:
    """The dataset's episodes that the list holds, and how many others only share an id with one.

    `inputs` are those of the policy that the list belongs to.
    """
    records, logged = _loaded(stored), dataset.manifest.table
    inputs = inputs and inputs.as_logged()
    seen, same_id = _match(dataset, records, None)
    # The logs' own features are tried first, since a run that continues another may have been
    # trained on logs with more features than it uses.
    if inputs and not (
        _are_logged_alike(inputs.state_features, logged.state_features)
        and _are_logged_alike(inputs.action_features, logged.action_features)
    ):
        seen = seen | _match(dataset, records, inputs)[0]
    if dataset.manifest.settings.get("one_step"):
        return seen, 0
    return seen, int((same_id & ~seen).sum())


def _are_logged_alike(features: Sequence[Feature], types: Mapping[str, str]) -> bool:
    trained_as_text = {feature.name: feature.kind == "text" for feature in features}
    return trained_as_text == {name: kind == "text" for name, kind in types.items()}


def _match(dataset: Dataset, records: Hashes, inputs: Schema | None) -> tuple[Bools, Bools]:
    """The episodes that the records hold, and those whose id they hold."""
    everything = np.ones(len(dataset), dtype=bool)
    same_id, same_content = [], []
    by_chance = same_length = length_by_chance = 0
    for ids, offsets, rows in _blocks(dataset, everything, inputs):
        low, high = _records_of(ids, records)
        same_id.append(high > low)
        same_content.append(_any_agrees(records, low, high, offsets, rows))
        # Matching each episode with another's records shows how often content agrees by chance.
        known, others = np.flatnonzero(high > low), np.arange(len(ids))
        others[known] = np.roll(known, 1)
        by_chance += int(_any_agrees(records, low[others], high[others], offsets, rows).sum())
        lengths = np.diff(offsets)[known].clip(max=_LONGEST)
        same_length += int((_lengths(records[low[known]]) == lengths).sum())
        length_by_chance += int((_lengths(records[low[others[known]]]) == lengths).sum())
    known_id = np.concatenate(same_id)
    seen = _seen_among(known_id, np.concatenate(same_content), by_chance)
    if same_length - length_by_chance > max(
        0.8 * (known_id.sum() - length_by_chance), 4 * np.sqrt(length_by_chance + 1)
    ):
        seen = known_id  # the same episodes, though their features were computed anew
    if not (records & _LENGTH).all():
        found = np.concatenate([
            (records.take(records.searchsorted(variants), mode="clip") == variants).any(axis=0)
            for variants in _whole_rows(dataset, everything, inputs)
        ])  # fmt: skip
        seen = seen | np.logical_or.reduceat(found, offsets_of(dataset.length)[:-1])
    return seen, known_id


def doubt_about_seen(dataset: Dataset, stored: bytes, inputs: Schema, seen: Bools) -> str | None:
    """Why the episodes that `find_seen` did not find may still be ones that the list holds."""
    records, table = _loaded(stored), dataset.manifest.table
    one_step = dataset.manifest.settings.get("one_step")
    if seen.any():
        return None
    inputs = inputs.as_logged()
    missing = [
        feature.name
        for features, types in (
            (inputs.state_features, table.state_features),
            (inputs.action_features, table.action_features),
        )
        for feature in features
        if feature.kind and feature.name not in types
    ]
    has_ids = not one_step and (records & _LENGTH).all()
    if missing and (not has_ids or _match(dataset, records, inputs)[1].any()):
        return f"they are known by its features, and the logs lack {missing[0]!r}"
    if one_step and "unit_id" in dataset.columns:
        low, high = _records_of(dataset.unit >> _ID_SHIFT, records)
        if (high > low).any():
            return "it was trained on whole episodes with these ids, and one_step takes them apart"
    if one_step and (_lengths(records) == 1).all() and _holds_every_row(dataset, records, inputs):
        return "the logs hold all the rows that it was trained on, in another order"
    if name := _shares_extremes(dataset, inputs):
        return f"the logs hold the very extremes of {name!r} that its training logs did"
    return None


def _holds_every_row(dataset: Dataset, records: Hashes, inputs: Schema) -> bool:
    """Whether each content is as frequent as in the records, though by chance many would not be.

    Rows that often repeat are stored by their position, and so are not found once they move.
    """
    contents = 2**_CONTENT_BITS
    stored = np.bincount((records & _CONTENT).astype(np.int64), minlength=contents)
    logged = np.zeros(contents, dtype=np.int64)
    for _, _, rows in _blocks(dataset, np.ones(len(dataset), dtype=bool), inputs):
        logged += np.bincount((np.diff(rows) & _CONTENT).astype(np.int64), minlength=contents)
    both = stored + logged
    expected_shortfalls = bdtrc(both // 2, both, stored.sum() / both.sum()).sum()
    return bool((logged >= stored).all() and expected_shortfalls > 7)  # so the chance is under 0.1%


def _shares_extremes(dataset: Dataset, inputs: Schema) -> str | None:
    """A feature that shows these to be the training logs, in a form that the list does not match.

    A policy stores each number's range. A measurement that hardly ever repeats does not come back
    with the same least and greatest values in fresh logs.
    """
    everything = np.ones(len(dataset), dtype=bool)
    types = dataset.manifest.table.state_features
    numbers = [each for each in inputs.state_features if types.get(each.name) == "number"]
    numbers = [each for each in numbers if np.isfinite(each.high or 0) and each.kind == "number"]
    if not numbers:
        return None
    sample = dataset.read(dataset.sample(everything, _SAMPLE_ROWS), ["state_features"])
    values = encode_features(sample["state_features"], numbers)
    repeats = np.array([len(column) - len(np.unique(column)) for column in values.T])
    measured = np.flatnonzero((repeats < len(sample) / 4) & (values % 1 > 0).any(axis=0))
    if len(measured) == 0:
        return None
    features = [numbers[index] for index in measured]
    extremes = np.array([[each.low, each.high] for each in features])
    rounding = _ROUNDING * np.ptp(extremes, axis=1, keepdims=True)
    equal, close, nearby = np.zeros((3, *extremes.shape), dtype=np.int64)
    for table in dataset.stream(everything, ["state_features"]):
        gap = np.abs(encode_features(table["state_features"], features)[:, :, None] - extremes)
        equal += (gap == 0).sum(axis=0)
        close += (gap <= rounding).sum(axis=0)
        nearby += (gap <= 100 * rounding).sum(axis=0)
    # The share of repeats grows with the rows, and in all the logs it must be under a tenth.
    hardly_repeats = repeats[measured] < 0.1 * len(sample) ** 2 / dataset.rows(everything)
    # Another export may keep fewer digits. A close value is no chance if few others are nearby.
    rounded = (close > 0) & (nearby <= _FEW_NEARBY)
    exact = (equal > 0) & hardly_repeats[:, None]
    if exact.sum() > hardly_repeats.sum() or rounded.mean() > 0.5:  # over half of the extremes
        return features[int((exact | rounded).sum(axis=1).argmax())].name
    return None


def _records_of(ids: Hashes, records: Hashes) -> tuple[Ints, Ints]:
    """The range of the sorted records that has each id."""
    low = np.searchsorted(records, ids << _ID_SHIFT)
    return low, np.searchsorted(records, ids << _ID_SHIFT | _BELOW_ID, "right")


def _lengths(records: Hashes) -> Ints:
    lengths: Ints = (records >> np.uint64(_CONTENT_BITS)).astype(np.int64) & _LONGEST
    return lengths


def _seen_among(same_id: Bools, same_content: Bools, by_chance: int) -> Bools:
    """Decide whether shared ids mean the same episodes: all of them, some, or none.

    The margins are four standard deviations of a Poisson count, or of the difference of two.
    """
    matches, agreeing = int(same_id.sum()), int(same_content.sum())
    excess = agreeing - by_chance
    if agreeing == matches or excess > max(0.8 * (matches - by_chance), 4 * np.sqrt(by_chance)):
        return same_id  # the same logs, though a few rows may have been edited
    if excess > 4 * np.sqrt(2 * by_chance) + matches / 2**10:
        return same_content  # old episodes among fresh ones that reuse their ids
    return np.zeros_like(same_id)


def _whole_rows(dataset: Dataset, chosen: Bools, inputs: Schema | None = None) -> Iterator[Hashes]:
    """[variants, rows]: a record of each row's content, without its id. A length of 0 marks these.

    There is a variant for each subset of the optional columns, since a later export may have more
    of them. The last has them all.
    """
    for table in dataset.stream(chosen, ["state_features", "action", *_OPTIONAL], as_ids=True):
        hashes = _state_and_action_hashes(table, inputs)
        hashes |= {name: _hashes(table[name]) for name in _OPTIONAL if name in table.column_names}
        state, action, *optional = (_named(name, values) for name, values in hashes.items())
        subsets = (each for n in range(len(optional) + 1) for each in combinations(optional, n))
        yield np.array([mix(sum(subset, state + action)) & ~_LENGTH for subset in subsets])


def _distinct(records: Hashes) -> Hashes:
    """Like `np.unique`, but it sorts in place, since there may be tens of millions."""
    records.sort()
    is_first = np.ones(len(records), dtype=bool)
    is_first[1:] = records[1:] != records[:-1]
    return records[is_first]


def _stored(records: Hashes) -> bytes:
    file = io.BytesIO()
    np.save(file, _distinct(records).astype("<u8", copy=False), allow_pickle=False)
    return file.getvalue()


def _loaded(stored: bytes) -> Hashes:
    return np.asarray(np.load(io.BytesIO(stored), allow_pickle=False), dtype=np.uint64)


def _blocks(
    dataset: Dataset, chosen: Bools, inputs: Schema | None = None
) -> Iterator[tuple[Hashes, Ints, Hashes]]:
    """The episodes' id hashes, their offsets, and the running sum of their rows' hashes."""
    columns = ["mdp_id", "state_features", "action", "terminal", "truncated"]
    for table in dataset.stream(chosen, columns, as_ids=True):
        offsets = episode_offsets(table)
        step = np.arange(len(table)) - offsets[owners_of(offsets)]
        hashes = _state_and_action_hashes(table, inputs)
        content = mix(hashes["state_features"]) + hashes["action"]
        rows = np.append(np.uint64(0), np.cumsum(mix(content + step.astype(np.uint64))))
        yield stable_hashes(table["mdp_id"].take(offsets[:-1])) >> _ID_SHIFT, offsets, rows


def _state_and_action_hashes(table: pa.Table, inputs: Schema | None) -> dict[str, Hashes]:
    return {
        "state_features": _hashes(
            table["state_features"], inputs.state_features if inputs else None
        ),
        "action": _hashes(table["action"], inputs.action_features if inputs else None),
    }


def _named(name: str, hashes: Hashes) -> Hashes:
    """A field's term in the hash of its struct."""
    term: Hashes = hashes * (stable_hashes(pa.array([name])) | np.uint64(1))
    return term


def _as_trained(structs: Any, feature: Feature) -> Any:
    """A feature's column in the type that it had in training."""
    column = pc.struct_field(structs, [feature.name])
    if feature.kind is None or is_text(column.type) == (feature.kind == "text"):
        return column
    encoded = encode_features(structs, [feature])[:, 0]
    if feature.categories is None:
        return pa.chunked_array([pa.array(encoded, from_pandas=True)])
    codes = pa.array(encoded, from_pandas=True).cast(pa.int64())
    # A category that was too rare to be in the vocabulary is taken to have been spelled plainly.
    return pc.coalesce(
        pa.array([*feature.categories, None], pa.string()).take(codes), column.cast(pa.string())
    )


def _hashes(column: Any, features: Sequence[Feature] | None = None) -> Hashes:
    """0 for a null. Of a struct, only these `features` count if they are given."""
    if pa.types.is_struct(column.type):
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
        if features is not None:
            fields = {f.name: _as_trained(column, f) for f in features if f.name in fields}
        terms = (_named(name, _hashes(field)) for name, field in fields.items())
        return sum(terms, np.zeros(len(column), dtype=np.uint64))
    if pa.types.is_null(column.type):  # logs with no state features
        return np.zeros(len(column), dtype=np.uint64)
    if is_text(column.type):
        coded = pc.dictionary_encode(column.fill_null("")).combine_chunks()
        hashes = stable_hashes(coded.dictionary)[to_numpy(coded.indices, np.int64)]
    elif pa.types.is_timestamp(column.type):
        hashes = mix(to_numpy(column.cast(pa.int64()).fill_null(0), np.uint64))
    else:
        # Single precision, since the same logs may come again in another format.
        with np.errstate(over="ignore"):
            hashes = hash_rows(to_numpy(column).astype(np.float32)[:, None])
    return np.where(to_numpy(column.is_valid(), np.bool_), hashes, np.uint64(0))


def _content(rows: Hashes, starts: Ints, lengths: Ints) -> Hashes:
    """The content hash of `lengths` rows from each start, given the running sum of row hashes."""
    sums: Hashes = rows[starts + lengths] - rows[starts]
    return sums & _CONTENT


def _any_agrees(records: Hashes, low: Ints, high: Ints, offsets: Ints, rows: Hashes) -> Bools:
    """Whether each episode begins as one of its `records[low:high]` does."""
    agrees = np.zeros(len(low), dtype=bool)
    for nth in range(int((high - low).max())):
        episodes = np.flatnonzero(low + nth < high)
        record = records[low[episodes] + nth]
        lengths = _lengths(record)
        available = np.diff(offsets)[episodes]
        content = _content(rows, offsets[episodes], np.minimum(lengths, available))
        agrees[episodes] |= (lengths <= available) & (content == record & _CONTENT)
    return agrees
