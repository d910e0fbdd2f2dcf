"""The local engine.

Each file is read once, and staged on disk in chunks that are sorted by a hash of the episode.
Ranges of that hash then go through the job one at a time, so memory does not grow with the logs.
"""

import itertools
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reagent_lite.errors import InputError
from reagent_lite.output import atomic_folder
from reagent_lite.settings import Settings
from reagent_lite.timeline.cells import Cells
from reagent_lite.timeline.engine import ROW_GROUP_ROWS, SET_ASIDE_FILE, Program, Row
from reagent_lite.timeline.files import LogFile, find_local, is_uri, local_file
from reagent_lite.timeline.local import read
from reagent_lite.timeline.local.bucket import merge, run_bucket
from reagent_lite.timeline.local.spill import SLOTS, Chunk, Spilled
from reagent_lite.timeline.manifest import is_transitions
from reagent_lite.timeline.sources import Source
from reagent_lite.timeline.sql import Dialect
from reagent_lite.timeline.staging import Column, Key, Part
from reagent_lite.timeline.tables import write_parquet

BUCKET_BYTES = 48 * 2**20
_GB_A_THREAD = 0.75

T = TypeVar("T")


class LocalEngine:
    sql = Dialect()

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = max(1, min(cores or 1, int(settings.memory_gb / _GB_A_THREAD)))
        self._spilled: dict[str, Spilled] = {}

    @contextmanager
    def writing(self, output: str) -> Iterator[None]:
        _refuse_uri(output)
        with atomic_folder(output, is_transitions) as self._folder:
            self._scratch = self._folder / "_scratch"
            self._scratch.mkdir()
            config: dict[str, Any] = {
                "temp_directory": str(self._scratch / "duckdb"),
                "memory_limit": f"{self._settings.memory_gb * 400:.0f}MB",
                "threads": self._threads,
                "autoinstall_known_extensions": False,
            }
            with duckdb.connect(config=config) as self._db:
                self._db.execute("SET GLOBAL TimeZone = 'UTC'")
                yield
            shutil.rmtree(self._scratch)

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | None:
        _refuse_uri(pattern)
        return find_local(pattern, skipped)

    def hold(self, table: pa.Table) -> LogFile:
        path = self._scratch / f"table-{len(list(self._scratch.iterdir()))}.parquet"
        write_parquet([table], path)
        return local_file(path)

    def write_text(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text, encoding="utf-8")

    def stage(self, sources: Sequence[Source]) -> tuple[list[Part], list[int]]:
        stagers = [read.Stager(source, self._settings) for source in sources]
        jobs = (
            partial(self._spill, index, stager, task)
            for index, stager in enumerate(stagers)
            for task in read.tasks(stager.source)
        )
        chunks: list[list[Chunk]] = [[] for _ in sources]
        rows: Counter[int] = Counter()
        for index, found in self._in_parallel(jobs):
            chunks[index] += found
            for chunk in found:
                rows.update(chunk.rows_by_file)
        members = sorted(pair for source in sources for pair in source.members.items())
        sizes = [rows[number] for number, _ in members]
        labels = pa.array([os.fsencode(m.file.label).decode(errors="replace") for _, m in members])
        starts = np.cumsum([0, *sizes])
        parts = []
        for index, stager in enumerate(stagers):
            if chunks[index]:
                spilled = self._spilled[f"source{index}"] = Spilled(chunks[index], labels, starts)
                parts.append(
                    Part(stager.source, f"source{index}", sorted(stager.names), spilled.columns())
                )
        return parts, sizes

    def _spill(
        self, index: int, stager: read.Stager, task: Callable[[], Iterable[read.Piece]]
    ) -> tuple[int, list[Chunk]]:
        with self._db.cursor() as db:
            tables = stager.chunks(task(), db)
            return index, [
                Chunk.write(table, self._slots(table, stager.source, db), self._scratch)
                for table in tables
            ]

    def _slots(
        self, table: pa.Table, source: Source, db: duckdb.DuckDBPyConnection
    ) -> NDArray[np.uint16]:
        """Rows that can end up in one episode get one slot."""
        role = (
            "decision_id" if self._settings.one_step and not source.first.file.service else "mdp_id"
        )
        keys = {"row": table["_row"]}
        episode = "NULL"
        for name in (name for name in table.schema.names if not name.startswith("_")):
            key, strings = read.parse_name(name)
            if key == Key(role, "cell"):
                keys["id"] = table[name]
                arrow = table[name].type
                episode = Cells(self.sql).identifier(Column("id", arrow, strings).cell("id", arrow))
        slot = f"hash(coalesce({episode}, chunk.row::STRING)) % {SLOTS}"
        sql = f"SELECT CAST({slot} AS USMALLINT) FROM chunk"
        return np.asarray(read.query(db, pa.table(keys), sql).column(0).to_numpy())

    def query(self, part: Part, sql: str) -> list[Row]:
        with self._db.cursor() as db:
            db.register(part.view, self._spilled[part.view].stream())
            return db.sql(sql).fetchall()

    def run(self, program: Program) -> tuple[dict[str, Any], list[str]]:
        for index, (part, sql) in enumerate(program.feedback):
            with self._db.cursor() as db:
                db.register(part.view, self._spilled[part.view].stream())
                db.execute(
                    f"{'INSERT INTO feedback' if index else 'CREATE TABLE feedback AS'} {sql}"
                )
        jobs = (
            partial(self._bucket, program, *bucket) for bucket in enumerate(self._buckets(program))
        )
        tallies, files = [], []
        with ExitStack() as stack:
            writer = None
            for found, name, set_aside in self._in_parallel(jobs):
                tallies.append(found)
                files += [name] if name else []
                if set_aside is not None:
                    path = self._folder / SET_ASIDE_FILE
                    writer = writer or stack.enter_context(pq.ParquetWriter(path, set_aside.schema))
                    writer.write_table(set_aside)
        wanted = {name: sql for step in program.steps for name, sql in step.tallies.items()}
        return merge(wanted, tallies), files

    def _buckets(self, program: Program) -> list[range]:
        """Ranges of slots of about one size."""
        sizes = [self._spilled[part.view].bytes_by_slot() for part, _ in program.decisions]
        filled = np.cumsum(sum(sizes, np.zeros(SLOTS)))
        count = int(filled[-1] // BUCKET_BYTES) + 1
        cuts = np.searchsorted(filled, filled[-1] * np.arange(1, count) / count)
        return [range(*pair) for pair in itertools.pairwise(sorted({0, *cuts.tolist(), SLOTS}))]

    def _bucket(
        self, program: Program, number: int, slots: range
    ) -> tuple[dict[str, Any], str | None, pa.Table | None]:
        with self._db.cursor() as db:
            for part, _ in program.decisions:
                db.register(part.view, self._spilled[part.view].read(slots).combine_chunks())
            union = " UNION ALL ".join(f"({sql})" for _, sql in program.decisions)
            rows = db.sql(union).to_arrow_table().combine_chunks()
            for part, _ in program.decisions:
                db.unregister(part.view)
            tallies, transitions, set_aside = run_bucket(db, program, rows)
        if not transitions.num_rows:
            return tallies, None, set_aside
        name = f"part-{number:05}.parquet"
        _write_transitions(transitions, self._folder / name)
        return tallies, name, set_aside

    def query_output(self, files: Sequence[str], sql: str) -> list[Row]:
        with self._db.cursor() as db:
            db.register("written", pyarrow.dataset.dataset([self._folder / name for name in files]))
            return db.sql(sql).fetchall()

    def _in_parallel(self, jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The results in order, with few jobs waiting, since each may hold a block of text."""
        with ThreadPoolExecutor(self._threads) as pool:
            pending: deque[Future[T]] = deque()
            try:
                for job in jobs:
                    pending.append(pool.submit(job))
                    if len(pending) > self._threads + 1:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)


def _refuse_uri(path: str) -> None:
    if is_uri(path) and not Path(path).exists():
        raise InputError(f"{path} is a URI. Give a local path, or use --engine spark.")


def _write_transitions(table: pa.Table, path: Path) -> None:
    # Dictionaries and statistics of measured numbers cost much time and save little.
    strings = [name for name, arrow in _leaves(table.schema, "") if pa.types.is_string(arrow)]
    pq.write_table(
        table,
        path,
        row_group_size=ROW_GROUP_ROWS,
        use_dictionary=strings,
        write_statistics=[
            name for name in ("mdp_id", "ds", "timestamp") if name in table.schema.names
        ],
    )


def _leaves(fields: Iterable[pa.Field], prefix: str) -> Iterator[tuple[str, pa.DataType]]:
    for each in fields:
        path, arrow = prefix + each.name, each.type
        if pa.types.is_list(arrow):
            path, arrow = f"{path}.list.element", arrow.value_type
        if pa.types.is_struct(arrow):
            yield from _leaves(arrow, f"{path}.")
        else:
            yield path, arrow
