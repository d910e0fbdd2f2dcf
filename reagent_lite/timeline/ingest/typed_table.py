"""From files of any kind to one typed table, in two passes.

The first pass reads each file once, stages it as a column for each role and feature, and surveys
what the cells look like. The plan then settles each column's type from all its rows. The second
pass converts the staged batches, which wait in memory or, beyond a budget, on disk.
"""

import itertools
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.ingest import cells, columns
from reagent_lite.timeline.ingest.arrays import flags, whole
from reagent_lite.timeline.ingest.cells import Cells, Kind, Reading
from reagent_lite.timeline.ingest.convert import Converter
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.reading import Piece, raw_columns, read_jobs
from reagent_lite.timeline.ingest.sources import Inputs, Source, no_rows
from reagent_lite.timeline.ingest.staging import MALFORMED, MAX_CELLS, Key, Stager, TooSparse
from reagent_lite.timeline.ingest.survey import Seen, Survey, look_at

T = TypeVar("T")

_SHARE_IN_MEMORY = 0.15


@dataclass
class _Batch:
    """Staged rows."""

    source: int
    files: list[tuple[int, int]]
    """The number of each file that the rows come from, and how many do."""
    names: list[str]
    nested: list[str]
    """The source's columns, and the fields inside them that the settings name."""
    types: dict[Key, tuple[Kind, pa.DataType]]
    seen: list[Seen]
    stored: list[pa.Array] | Path
    rows_before: list[int] = field(default_factory=list)
    """For each of `files`, how many of its rows are in earlier batches."""

    def columns(self) -> dict[Key, Cells]:
        arrays = self.stored
        if isinstance(arrays, Path):
            with pa.memory_map(str(arrays)) as mapped:
                table = pa.ipc.open_file(mapped).read_all()
            arrays = [whole(column).values for column in table.columns]
        pairs = zip(self.types.items(), arrays, strict=True)
        return {key: Cells(array, kind) for (key, (kind, _)), array in pairs}

    def free(self) -> None:
        if isinstance(self.stored, Path):
            self.stored.unlink()
        self.stored = []


@dataclass
class TypedTable:
    """The logs, ready to be converted a batch at a time."""

    plan: Plan
    inputs: Inputs
    sizes: list[int]
    """The rows of each of `inputs.members`."""
    _batches: list[_Batch]

    @cached_property
    def starts(self) -> list[int]:
        """The position of each file's first row among all rows, and last their count."""
        return list(itertools.accumulate(self.sizes, initial=0))

    def decisions(self) -> Iterator[Callable[[], pa.Table]]:
        """Jobs that each give a batch with `plan.schema`. Each runs once, on any thread."""
        batches = [batch for batch in self._batches if not self._is_feedback(batch)]
        firsts = self._first_rows(batches) if self.plan.settings.episodes.from_flags else None
        for batch in batches:
            convert = partial(self._convert, batch, self.plan.schema, firsts)
            lacking = max(1, len(self.plan.state) - len(batch.types))
            step = max(1, MAX_CELLS // lacking)
            if sum(rows for _, rows in batch.files) <= step:
                yield convert
                continue
            # The features that only other batches have take no memory until the rows are copied.
            table = convert()
            yield from (partial(table.slice, row, step) for row in range(0, len(table), step))

    def feedback(self) -> Iterator[Callable[[], pa.Table]]:
        """The same for `plan.feedback_schema`."""
        batches = filter(self._is_feedback, self._batches)
        return (partial(self._convert, batch, self.plan.feedback_schema, None) for batch in batches)

    def _is_feedback(self, batch: _Batch) -> bool:
        return self.inputs.sources[batch.source].is_feedback

    def _positions(self, batch: _Batch) -> NDArray[np.int64]:
        pieces = zip(batch.files, batch.rows_before, strict=True)
        return np.concatenate(
            [self.starts[number] + before + np.arange(rows) for (number, rows), before in pieces]
        )

    def _first_rows(self, batches: list[_Batch]) -> NDArray[np.int64]:
        """The position at which each episode starts, where only flags tell them apart."""
        firsts = [np.zeros(1, np.int64)]
        for batch in batches:
            staged = batch.columns()
            marks = [staged[key] for key in (Key("terminal"), Key("truncated")) if key in staged]
            for values in cells.read(marks, [Reading("boolean")] * len(marks)):
                firsts.append(self._positions(batch)[flags(values.array)] + 1)
        return np.unique(np.concatenate(firsts))

    def _convert(
        self, batch: _Batch, schema: pa.Schema, firsts: NDArray[np.int64] | None
    ) -> pa.Table:
        staged, positions = batch.columns(), self._positions(batch)
        batch.free()
        converter = Converter(self.plan, batch.source, staged, len(positions))
        found = converter.columns(schema)
        # The service may have been writing its last line.
        served = self.inputs.sources[batch.source].first.file.service is not None
        torn = np.zeros(len(positions), bool)
        if served:
            torn = flags(staged[MALFORMED].array.is_valid()) & np.isin(positions + 1, self.starts)
        found |= {"_position": positions, "_problem": converter.problem, "_torn": torn}
        found["_served"] = pa.repeat(served, len(positions))
        if firsts is not None:
            first = firsts[np.searchsorted(firsts, positions, side="right") - 1]
            found["mdp_id"] = pc.ascii_lpad(pa.array(first).cast(pa.string()), 12, "0")
            found["sequence_number"] = positions - first
        return pa.Table.from_arrays([found[name] for name in schema.names], schema=schema)


def ingest(inputs: Inputs, settings: Settings, scratch: Path, threads: int) -> TypedTable:
    """Read the logs and plan their typed table. `scratch` must outlive the result."""
    first_pass = _FirstPass(inputs, settings, scratch)
    for index, source in enumerate(inputs.sources):
        # Columns are known before the reading, except in JSON and for nested fields.
        if source.first.format != "json" and not _may_be_nested(source, settings):
            first_pass.require(index, [*source.first.columns, *_added_partitions(source)], [])
    jobs = (
        partial(first_pass.stage, index, job)
        for index, source in enumerate(inputs.sources)
        for job in read_jobs(source, scratch)
    )
    survey, sizes, batches = Survey(), [0] * len(inputs.members), []
    names: list[dict[str, None]] = [{} for _ in inputs.sources]
    nested: list[dict[str, None]] = [{} for _ in inputs.sources]
    for batch in itertools.chain.from_iterable(in_parallel(jobs, threads)):
        batches.append(batch)
        survey.add(batch.source, batch.types, batch.seen)
        names[batch.source] |= dict.fromkeys(batch.names)
        nested[batch.source] |= dict.fromkeys(batch.nested)
        for number, rows in batch.files:
            batch.rows_before.append(sizes[number])
            sizes[number] += rows
        batch.seen, batch.names = [], []
    layouts, feedback_columns = [], []
    for index, source in enumerate(inputs.sources):
        top, inner = list(names[index]), list(nested[index])
        if set(top) - set(source.first.file.partitions):  # or else no line of it was JSON
            first_pass.require(index, top, inner)
        layouts.append(columns.resolve(top, source.roles, _settings_for(source, settings), inner))
        feedback_columns += top if source.is_feedback else []
    if all(inputs.sources[batch.source].is_feedback for batch in batches):
        raise no_rows(inputs.label, inputs.warnings)
    plan = Plan(inputs, settings, survey, layouts, list(dict.fromkeys(feedback_columns)))
    return TypedTable(plan, inputs, sizes, batches)


def _may_be_nested(source: Source, settings: Settings) -> bool:
    names = set(source.first.columns)
    dotted = (name for name in columns.stated_names(settings) if "." in name and name not in names)
    heads = {name.partition(".")[0] for name in dotted}
    return not set(map(columns.loose, heads)).isdisjoint(map(columns.loose, names))


def _added_partitions(source: Source) -> list[str]:
    return [name for name in source.first.file.partitions if name not in source.first.columns]


def _settings_for(source: Source, settings: Settings) -> Settings:
    """A format that says how its rows were sampled names the column of weights itself."""
    converted = source.first.converted
    if not converted or not converted.weight or settings.columns.weight:
        return settings
    named = settings.columns.model_copy(update={"weight": converted.weight})
    return settings.model_copy(update={"columns": named})


class _FirstPass:
    """Stages batches, on several threads at once."""

    def __init__(self, inputs: Inputs, settings: Settings, scratch: Path) -> None:
        self._inputs, self._settings, self._scratch = inputs, settings, scratch
        self._room = settings.memory_gb * 1e9 * _SHARE_IN_MEMORY
        self._lock = threading.Lock()

    def require(self, index: int, names: list[str], nested: list[str]) -> None:
        source = self._inputs.sources[index]
        try:
            columns.require(
                names,
                source.roles,
                self._settings,
                source.first.file.label,
                nested=nested,
                late_rewards=self._inputs.late_rewards,
                has_feedback=self._inputs.sources[-1].is_feedback,
            )
        except InputError as error:
            # A wrong encoding garbles the header, so that warning belongs to the cause.
            notes = [note for note in self._inputs.warnings if "logs.encoding" in note]
            raise InputError(" ".join([str(error), *notes[:1]])) from None

    def stage(self, index: int, job: Callable[[], Iterator[list[Piece]]]) -> list[_Batch]:
        return [batch for pieces in job() for batch in self._stage(index, pieces)]

    def _stage(self, index: int, pieces: list[Piece]) -> Iterator[_Batch]:
        source = self._inputs.sources[index]
        settings, file = _settings_for(source, self._settings), source.first.file
        stager = Stager(settings, file.label, served=file.service is not None)
        try:
            raw, malformed = raw_columns(source, pieces)
            nested = stager.nested_fields(raw)
            layout = columns.resolve(list(raw), source.roles, settings, list(nested))
            stager.stage(raw | nested, layout)
        except TooSparse as error:
            for part in _split(pieces, error.parts):
                yield from self._stage(index, part)
            return
        staged = stager.columns | {MALFORMED: Cells(malformed, "string")}
        yield _Batch(
            source=index,
            files=[(piece.file, piece.rows.num_rows) for piece in pieces],
            names=list(raw),
            nested=list(nested),
            types={key: (each.kind, each.array.type) for key, each in staged.items()},
            seen=list(look_at(index, staged, settings.logs.missing or ())),
            stored=self._store([each.array for each in staged.values()]),
        )

    def _store(self, arrays: list[pa.Array]) -> list[pa.Array] | Path:
        # Slices keep their whole buffers alive, and many columns may share one.
        buffers = {b.address: b.size for array in arrays for b in array.buffers() if b is not None}
        with self._lock:
            self._room -= sum(buffers.values())
            if self._room > 0:
                return arrays
        # The items of lists are longer columns than the others, so each goes in a list of its own.
        wrapped = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
        table = pa.Table.from_arrays(wrapped, [str(index) for index in range(len(wrapped))])
        with tempfile.NamedTemporaryFile(dir=self._scratch, suffix=".arrow", delete=False) as file:
            path = Path(file.name)
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        return path


def _split(pieces: list[Piece], parts: int) -> Iterator[list[Piece]]:
    """The same rows in at least so many batches."""
    limit = max(1, sum(piece.rows.num_rows for piece in pieces) // parts)
    batch, room = [], limit
    for number, rows in pieces:
        while rows.num_rows:
            batch.append(Piece(number, rows.slice(0, room)))
            rows, room = rows.slice(room), room - batch[-1].rows.num_rows
            if not room:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


def in_parallel(jobs: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """The results in order, with few jobs waiting, since each may hold a batch of rows."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        try:
            for job in jobs:
                pending.append(pool.submit(job))
                if len(pending) > threads + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
