"""Which episodes a policy was trained or chosen on, so that they are never used to judge it.

An id alone does not identify an episode, since fresh logs often number theirs from 0 again. Nor
does its content, since the common episodes of a small problem recur. So each episode is stored as
a record of 64 bits: a hash of its id (44), its length up to 63 rows (6), and a hash of the states
and actions in those rows (14). Rewards may arrive late and episodes may grow, and neither changes
whether the record matches.

With `one_step` the ids are only row numbers. There, if rows hardly ever repeat, a row is stored by
its content alone, and is found wherever it later stands.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Hashes, Ints, owners_of
from reagent_lite.data.convert import episode_offsets, stable_hashes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import is_text, to_numpy
from reagent_lite.data.hashing import hash_rows, mix

_CONTENT_BITS, _LENGTH_BITS = 14, 6
_ID_SHIFT = np.uint64(_CONTENT_BITS + _LENGTH_BITS)
_BELOW_ID = np.uint64(2 ** (_CONTENT_BITS + _LENGTH_BITS) - 1)
_CONTENT = np.uint64(2**_CONTENT_BITS - 1)
_LONGEST = 2**_LENGTH_BITS - 1
_NONE = np.empty(0, dtype=np.uint64)


def record_seen(dataset: Dataset, chosen: Bools) -> bytes:
    """The content of a bundle's list of seen episodes."""
    if dataset.manifest.settings.get("one_step"):
        distinct = _distinct(np.concatenate([*_whole_rows(dataset, chosen), _NONE]))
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


def find_seen(dataset: Dataset, stored: bytes) -> tuple[Bools, int]:
    """The dataset's episodes that the list holds, and how many others only share an id with one."""
    records = _loaded(stored)
    everything = np.ones(len(dataset), dtype=bool)
    same_id, same_content = [], []
    by_chance = 0
    for ids, offsets, rows in _blocks(dataset, everything):
        low = np.searchsorted(records, ids << _ID_SHIFT)
        high = np.searchsorted(records, ids << _ID_SHIFT | _BELOW_ID, "right")
        same_id.append(high > low)
        same_content.append(_any_agrees(records, low, high, offsets, rows))
        # Matching each episode with another's records shows how often content agrees by chance.
        others = np.arange(len(ids))
        others[high > low] = np.roll(others[high > low], 1)
        by_chance += int(_any_agrees(records, low[others], high[others], offsets, rows).sum())
    known_id = np.concatenate(same_id)
    seen = _seen_among(known_id, np.concatenate(same_content), by_chance)
    if dataset.manifest.settings.get("one_step") and len(records):
        blocks = _whole_rows(dataset, everything)
        found = [records.take(records.searchsorted(rows), mode="clip") == rows for rows in blocks]
        return seen | np.concatenate(found), 0
    return seen, int(known_id.sum() - seen.sum())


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


def _whole_rows(dataset: Dataset, chosen: Bools) -> Iterator[Hashes]:
    """A record of each one-step row's content, without its id. A length of 0 marks these."""
    columns = ["state_features", "action", "action_probability", "timestamp", "decision_id"]
    for table in dataset.stream(chosen, columns):
        fields = [column.combine_chunks() for column in table.columns]
        rows = pa.chunked_array([pa.StructArray.from_arrays(fields, table.column_names)])
        yield mix(_hashes(rows)) & ~np.uint64(_LONGEST << _CONTENT_BITS)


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


def _blocks(dataset: Dataset, chosen: Bools) -> Iterator[tuple[Hashes, Ints, Hashes]]:
    """The episodes' id hashes, their offsets, and the running sum of their rows' hashes."""
    columns = ["mdp_id", "state_features", "action", "terminal", "truncated"]
    for table in dataset.stream(chosen, columns):
        offsets = episode_offsets(table)
        step = np.arange(len(table)) - offsets[owners_of(offsets)]
        content = mix(_hashes(table["state_features"])) + _hashes(table["action"])
        rows = np.append(np.uint64(0), np.cumsum(mix(content + step.astype(np.uint64))))
        yield stable_hashes(table["mdp_id"].take(offsets[:-1])) >> _ID_SHIFT, offsets, rows


def _hashes(column: Any) -> Hashes:
    """0 for a null, so that a feature which later logs add does not change the earlier rows."""
    if pa.types.is_struct(column.type):
        total = np.zeros(len(column), dtype=np.uint64)
        names = stable_hashes(pa.array(column.type.names, pa.string()))
        for name, field in zip(names, column.flatten(), strict=True):
            total += _hashes(field) * (name | np.uint64(1))
        return total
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
        lengths = (record >> np.uint64(_CONTENT_BITS)).astype(np.int64) & _LONGEST
        available = np.diff(offsets)[episodes]
        content = _content(rows, offsets[episodes], np.minimum(lengths, available))
        agrees[episodes] |= (lengths <= available) & (content == record & _CONTENT)
    return agrees
