"""The local engine: DuckDB runs the transform on one bucket of episodes at a time.

So memory does not grow with the logs, and one episode must fit in it.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from reagent_lite.console import stage
from reagent_lite.data.items import NEW_ITEMS
from reagent_lite.errors import InputError
from reagent_lite.output import atomic_folder
from reagent_lite.settings import Settings
from reagent_lite.timeline import decisions
from reagent_lite.timeline.dialect import Dialect
from reagent_lite.timeline.engine import (
    ROW_GROUP_ROWS,
    SET_ASIDE_FILE,
    Positions,
    Row,
    Transform,
    full_disk_error,
    thread_count,
)
from reagent_lite.timeline.episodes import NEXT
from reagent_lite.timeline.ingest.arrays import named
from reagent_lite.timeline.ingest.files import LogFile, find_local, is_uri
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Inputs
from reagent_lite.timeline.ingest.typed_table import in_parallel, ingest
from reagent_lite.timeline.local import buckets
from reagent_lite.timeline.manifest import is_transitions


class LocalEngine:
    sql = Dialect()

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads = thread_count(settings)
        self._files: dict[str, pyarrow.dataset.Dataset] = {}

    @contextmanager
    def writing(self, output: str) -> Iterator[None]:
        if is_uri(output) and not Path(output).exists():
            raise InputError(f"{output} is a URI. Give a local path, or use --engine spark.")
        with atomic_folder(output, is_transitions) as self._folder:
            self._scratch = self._folder / "_scratch"
            self._scratch.mkdir()
            with self._connect() as self._db:
                yield
            shutil.rmtree(self._scratch)

    @contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        memory_gb = self._settings.memory_gb
        config: dict[str, Any] = {
            "temp_directory": str(self._scratch / "duckdb"),
            "memory_limit": f"{memory_gb * 400:.0f}MB",  # the rest is for Arrow's tables
            "threads": self._threads,
            "autoinstall_known_extensions": False,
        }
        try:
            with duckdb.connect(config=config) as db:
                db.execute("SET GLOBAL TimeZone = 'UTC'")
                yield db
        except duckdb.Error as error:
            if full := full_disk_error(error):
                raise full from error  # `atomic_folder` names the output
            if isinstance(error, duckdb.OutOfMemoryException):
                raise InputError(
                    f"The logs do not fit in memory_gb={memory_gb:g}, which must hold the longest "
                    "episode. Raise it, or check that mdp_id tells episodes apart."
                ) from error
            raise

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | None:
        return find_local(pattern, skipped)

    def write_text(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text, encoding="utf-8")

    def query(self, sql: str) -> list[Row]:
        with self._db.cursor() as db:
            return query_files(db, self._files, sql)

    def load(self, inputs: Inputs) -> tuple[Plan, Positions]:
        typed = ingest(inputs, self._settings, self._scratch, self._threads)
        self._plan, self._positions = typed.plan, Positions(inputs.members, list(typed.starts))
        jobs = (partial(self._spill, *numbered) for numbered in enumerate(typed.decisions()))
        self._chunks = list(in_parallel(jobs, self._threads))
        schema = self._chunks[0].read(range(0)).schema
        queried = {name for name in schema.names if buckets.is_narrow(name)}
        if self._plan.action_kind == "discrete":
            queried.add("action")
        narrow = pa.schema(field for field in schema if field.name in queried)
        paths = [chunk.path for chunk in self._chunks]
        self._files["decisions"] = pyarrow.dataset.dataset(paths, narrow, format="ipc")
        if self._plan.has_feedback:
            query = decisions.select_feedback(self._plan, self.sql, "typed")
            with self._db.cursor() as db:
                db.register("typed", self._plan.feedback_schema.empty_table())
                db.execute(f"CREATE TABLE feedback AS {query}")
                for table in in_parallel(typed.feedback(), self._threads):
                    db.register("typed", table)
                    db.execute(f"INSERT INTO feedback {query}")
        return self._plan, self._positions

    def _spill(self, number: int, read_typed: Callable[[], pa.Table]) -> buckets.Chunk:
        typed = decisions.with_summaries(read_typed(), self._plan, self._positions)
        columns = decisions.decision_columns(self._plan, self.sql)
        columns["_slot"] = f"CAST(hash({columns['_episode']}) % {buckets.SLOTS} AS USMALLINT)"
        names = set(typed.column_names)
        computed = {name: sql for name, sql in columns.items() if sql not in names}
        with self._db.cursor() as db:
            db.register("typed", pa.table({name: _unnamed(typed[name]) for name in names}))
            query = decisions.select_checked(self._plan, self.sql, computed, "typed")
            found = db.sql(query).to_arrow_table()
        table = {
            name: found[name] if name in computed else typed[sql] for name, sql in columns.items()
        }
        if self._plan.action_features:
            for name in table.keys() & NEXT["possible_next_actions"]:
                table[name] = named(table[name], list(self._plan.action_features))
        return buckets.Chunk.write(pa.table(table), self._scratch / f"decisions-{number}.arrow")

    def run(self, transform: Transform) -> tuple[dict[str, Any], list[str]]:
        ranges = buckets.split(self._chunks)
        if self._plan.has_feedback:
            self._route_feedback(ranges)
        jobs = (partial(self._run_bucket, transform, *numbered) for numbered in enumerate(ranges))
        tallies, paths, writer = [], [], None
        with ExitStack() as stack, stage("Building episodes", len(ranges)) as advance:
            for found, path, set_aside in in_parallel(jobs, self._threads):
                advance()
                tallies.append(found)
                if path:
                    paths.append(path)
                if set_aside is not None:
                    file, schema = self._folder / SET_ASIDE_FILE, set_aside.schema
                    writer = writer or stack.enter_context(pq.ParquetWriter(file, schema))
                    writer.write_table(set_aside)
        if paths:
            self._files["transitions"] = summary_columns(paths)
        if writer:
            self._files["set_aside"] = summary_columns([self._folder / SET_ASIDE_FILE])
        return buckets.merge(transform.tallies, tallies), [path.name for path in paths]

    def _route_feedback(self, ranges: Sequence[range]) -> None:
        """Sort the feedback by its decision's bucket, so that each bucket reads only its own."""
        with self._db.cursor() as db:
            db.register("decisions", self._files["decisions"])
            db.register("slots", pa.table({
                "_slot": [slot for slots in ranges for slot in slots],
                "_bucket": [number for number, slots in enumerate(ranges) for _ in slots],
            }))  # fmt: skip
            db.execute("""
                CREATE TABLE routed AS
                SELECT * FROM feedback
                JOIN (SELECT DISTINCT decision_id, _bucket FROM decisions JOIN slots USING (_slot))
                    USING (decision_id)
                ORDER BY _bucket""")

    def _run_bucket(
        self, transform: Transform, number: int, slots: range
    ) -> tuple[dict[str, Any], Path | None, pa.Table | None]:
        """The bucket's tallies, its file of transitions, and the rows that it sets aside."""
        rows = pa.concat_tables(chunk.read(slots) for chunk in self._chunks).combine_chunks()
        steps = transform.steps
        if self._plan.has_feedback:
            steps = f"feedback AS (SELECT * FROM routed WHERE _bucket = {number}), {steps}"
        # Carrying every column through the windows would take almost twice as long.
        query = f"WITH {steps} SELECT COLUMNS(lambda c: c IN {buckets.used(transform)}) FROM result"
        with self._db.cursor() as db:
            db.register("decisions", buckets.narrow(rows))
            db.register("result", db.sql(query).to_arrow_table())
            [totals] = db.sql(
                f"SELECT {', '.join(transform.tallies.values())} FROM result"
            ).fetchall()
            tallies = dict(zip(transform.tallies, totals, strict=True))
            path = set_aside = None
            if tallies["transitions"]:
                columns = buckets.gather(db, transform.transitions, rows)
                if self._plan.metrics:
                    columns["metrics"] = named(columns["metrics"], self._plan.metrics)
                path = self._folder / f"part-{number:05}.parquet"
                _write_transitions(pa.table(columns), path)
            if transform.set_aside and tallies["bad"]:
                set_aside = pa.table(buckets.gather(db, transform.set_aside, rows))
        return tallies, path, set_aside


def _unnamed(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Structs with the fields f0, f1, ..., since to DuckDB `age` and `Age` are one name."""
    arrow = column.type.value_type if pa.types.is_list(column.type) else column.type
    if not pa.types.is_struct(arrow):
        return column
    return named(column, [f"f{index}" for index in range(arrow.num_fields)])


def query_files(
    db: duckdb.DuckDBPyConnection, tables: Mapping[str, pyarrow.dataset.Dataset], sql: str
) -> list[Row]:
    db.execute("CREATE TEMP MACRO explode(items) AS unnest(items)")  # Spark's name for it
    for name, files in tables.items():
        db.register(name, files)
    return db.sql(sql).fetchall()


def summary_columns(paths: Sequence[Path]) -> pyarrow.dataset.Dataset:
    """Written files with only the columns that are queried. Thousands are slow to bind."""
    wanted = {"mdp_id", "sequence_number_ordinal", "decision_id", "reward", "terminal", "truncated"}
    wanted |= {"action", "possible_actions", "possible_next_actions", "reason", "column", NEW_ITEMS}
    fields = [field for field in pq.read_schema(paths[0]) if field.name in wanted]
    return pyarrow.dataset.dataset(paths, pa.schema(fields))


def _write_transitions(table: pa.Table, path: Path) -> None:
    # Dictionaries and statistics of measured numbers cost much time and save little.
    strings = [name for name, arrow in _leaves(table.schema, "") if pa.types.is_string(arrow)]
    pq.write_table(
        table,
        path,
        row_group_size=ROW_GROUP_ROWS,
        use_dictionary=strings,
        write_statistics=["mdp_id", "ds", "timestamp"],
        write_page_checksum=True,
    )


def _leaves(fields: Iterable[pa.Field], prefix: str) -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        path, arrow = prefix + field.name, field.type
        if pa.types.is_list(arrow):
            path, arrow = f"{path}.list.element", arrow.value_type
        if pa.types.is_struct(arrow):
            yield from _leaves(arrow, f"{path}.")
        else:
            yield path, arrow
