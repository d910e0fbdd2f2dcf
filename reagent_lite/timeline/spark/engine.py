"""The Spark engine: one shuffle by episode, with the tallies gathered on the way out.

It is Spark SQL throughout, so executors need no Python. Sources that Spark cannot read as they are
go through the DuckDB ingest on the driver, and reach the executors as typed Parquet.
"""

import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, Observation
from pyspark.sql.functions import expr

from reagent_lite.errors import InputError
from reagent_lite.output import scratch_folder
from reagent_lite.settings import Settings
from reagent_lite.timeline import decisions
from reagent_lite.timeline.dialect import SparkDialect
from reagent_lite.timeline.engine import (
    ROW_GROUP_ROWS,
    SET_ASIDE_FILE,
    Output,
    Positions,
    Row,
    Transform,
    WrongGuess,
    full_disk_error,
    thread_count,
)
from reagent_lite.timeline.ingest.files import LogFile
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Inputs
from reagent_lite.timeline.ingest.typed_table import TypedTable, in_parallel, ingest
from reagent_lite.timeline.local.engine import query_files, summary_columns
from reagent_lite.timeline.spark.convert import without_times
from reagent_lite.timeline.spark.filesystems import Entry
from reagent_lite.timeline.spark.scan import FLAGGED, Scan, can_read
from reagent_lite.timeline.spark.session import open_session
from reagent_lite.timeline.spark.storage import Storage

_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`))*")
# The driver reads a few columns of so many rows in less time than Spark needs for another job.
_DRIVER_ROWS = 10_000_000
_PARQUET_OPTIONS = {
    "parquet.block.row.count.limit": str(ROW_GROUP_ROWS),
    "mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
    # Dictionaries and statistics of measured numbers cost much time and save little.
    "parquet.enable.dictionary": "false",
    "parquet.column.statistics.enabled": "false",
    "parquet.size.statistics.enabled": "false",
    **{
        f"parquet.{option}#{name}": "true"
        for option in ("enable.dictionary", "column.statistics.enabled")
        for name in ("mdp_id", "action", "next_action", "ds", "model_version")
    },
}

_log = logging.getLogger(__name__)


class SparkEngine:
    sql = SparkDialect()

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._guessing = True
        self._tables: dict[str, str] = {}
        """The SELECT of `decisions` and of `feedback`."""
        self._written: dict[str, list[str]] = {}
        """The URIs of `transitions` and of `set_aside`."""
        self._small_output: list[Path] = []

    @contextmanager
    def writing(self, output: str) -> Iterator[None]:
        with open_session(self._settings) as self._session, ExitStack() as stack:
            self._spark, self._storage = self._session.spark, Storage(self._session.spark)
            self._folder = stack.enter_context(self._storage.atomic_folder(output))
            self._scratch = f"{self._folder}/_scratch"
            self._storage.files.make_folder(self._scratch)
            self._on_driver = stack.enter_context(scratch_folder())
            with _explaining_failed_tasks(output):
                yield
            for uri in self._written.get("set_aside", []):
                stored = Entry(uri, is_file=True)  # Spark would not read it under its final name
                self._storage.files.rename(stored, f"{self._folder}/{SET_ASIDE_FILE}")
            self._storage.files.delete(self._scratch)

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | None:
        found = self._storage.find(pattern, skipped)
        if found is not None or not _TABLE_NAME.fullmatch(pattern):
            return found
        try:
            table = self._spark.table(pattern)
            table.columns  # noqa: B018  (Spark Connect looks a table up only when asked)
        except AnalysisException:
            return None
        # A table need not give the same rows in the same order twice, so it is read only once.
        parts = self._store(table)
        if len(parts) == 1:
            return [self._storage.log_file(parts[0], pattern)]
        return [
            self._storage.log_file(uri, f"{pattern}, part {n}") for n, uri in enumerate(parts, 1)
        ]

    def write_text(self, name: str, text: str) -> None:
        (self._on_driver / name).write_text(text, encoding="utf-8")
        self._storage.files.upload(self._on_driver / name, f"{self._folder}/{name}")

    def query(self, sql: str) -> list[Row]:
        if self._small_output and self._mentioned(sql) == ["transitions"]:
            with duckdb.connect(config={"temp_directory": str(self._on_driver)}) as db:
                return query_files(db, {"transitions": summary_columns(self._small_output)}, sql)
        return [tuple(row) for row in self._select(sql).collect()]

    def _mentioned(self, sql: str) -> list[str]:
        words = set(re.findall(r"\w+", sql))
        return [name for name in [*self._tables, *self._written] if name in words]

    def _select(self, sql: str, *steps: str) -> DataFrame:
        tables = []
        for name in self._mentioned(" ".join([sql, *steps])):
            rows = self._tables.get(name) or self._session.select_parquet(self._written[name])
            tables.append(f"{name} AS ({rows})")
        return self._spark.sql(f"WITH {', '.join([*tables, *steps])} {sql}")

    def load(self, inputs: Inputs) -> tuple[Plan, Positions]:
        scans = {}
        for index, source in enumerate(inputs.sources):
            # Only one reader, going through the files in order, can cut episodes at their flags.
            if not self._settings.episodes.from_flags and can_read(source):
                scans[index] = Scan(self._session, source, guessing=self._guessing)
        typed = self._plan(inputs, scans)
        for index, source in enumerate(inputs.sources):
            if index not in scans:
                _log.info(f"The driver reads {source.first.file.label} and any files like it.")
        scanned = {number: size for scan in scans.values() for number, size in scan.sizes.items()}
        sizes = dict(enumerate(typed.sizes)) | scanned
        plan = typed.plan
        positions = Positions(inputs.members, list(accumulate(sizes.values(), initial=0)))
        # Each value takes 8 bytes or more, and about 20 columns come with the features.
        width = 20 + len(plan.state) + len(plan.metrics) + len(plan.extras)
        self._session.size_shuffles(8 * width * positions.starts[-1])

        def union(tables: Iterable[pa.Table], *, feedback: bool) -> str:
            """A view of what the driver typed and what Spark types itself."""
            frames = self._upload(tables)
            with_origin = self._settings.logs.bad_episodes == "set_aside" and not feedback
            for scan in scans.values():
                if scan.source.is_feedback == feedback and any(scan.sizes.values()):
                    frames.append(scan.numbered(positions, with_origin=with_origin))
            return self._session.view(reduce(lambda rows, more: rows.unionByName(more), frames))

        tables = _without_samples(typed.decisions(), typed, positions, list(scanned))
        view = union((decisions.with_summaries(t, plan, positions) for t in tables), feedback=False)
        columns = decisions.decision_columns(plan, self.sql)
        self._tables["decisions"] = decisions.select_checked(plan, self.sql, columns, view)
        if plan.has_feedback:
            tables = _without_samples(typed.feedback(), typed, positions, list(scanned))
            view = union(tables, feedback=True)
            self._tables["feedback"] = decisions.select_feedback(plan, self.sql, view)
        return plan, positions

    def _plan(self, inputs: Inputs, scans: dict[int, Scan]) -> TypedTable:
        """Ingest samples of `scans`, and the other sources whole. Scans that do not fit go."""
        while True:
            sources = list(inputs.sources)
            for index, scan in scans.items():
                sources[index] = scan.sample()
            sampled, threads = replace(inputs, sources=sources), thread_count(self._settings)
            try:
                typed = ingest(sampled, self._settings, self._on_driver, threads)
            except InputError:
                if not scans:
                    raise
                scans.clear()  # a sample may lack what the settings name
                continue
            unfit = [n for n, scan in scans.items() if not scan.convert(typed.plan, n, self._store)]
            if not unfit:
                return typed
            for index in unfit:
                if not scans[index].widen_sample():
                    del scans[index]

    def _store(self, rows: DataFrame) -> list[str]:
        """Write rows among the scratch files. Gives the URIs."""
        folder = f"{self._scratch}/{secrets.token_hex(8)}"
        rows.write.options(**_PARQUET_OPTIONS).parquet(folder)
        return self._storage.parts(folder)

    def _upload(self, tables: Iterable[pa.Table]) -> list[DataFrame]:
        """The tables as one DataFrame, or as none if there are none."""
        uris = []
        for table in tables:
            file = self._on_driver / f"{secrets.token_hex(8)}.parquet"
            types = {f.name: without_times(f.type) for f in table.schema if f.type != pa.null()}
            pq.write_table(table.select(list(types)).cast(pa.schema(types)), file)
            uris.append(f"{self._scratch}/{file.name}")
            self._storage.files.upload(file, uris[-1])
            file.unlink()
        return [self._session.files("parquet", uris)] if uris else []

    def run(self, transform: Transform) -> tuple[dict[str, Any], list[str]]:
        result = self._select("SELECT * FROM result", transform.steps)
        totals = transform.tallies | {
            FLAGGED: f"count(CASE WHEN _problem = '{FLAGGED}' THEN 1 END)"
        }
        observation = Observation()
        observed = result.observe(
            observation, *(expr(sql).alias(name) for name, sql in totals.items())
        )
        writer = _selected(observed, transform.transitions).write.mode("append")
        writer.options(**_PARQUET_OPTIONS).parquet(self._folder)
        tallies: dict[str, Any] = dict(observation.get)
        parts = self._storage.parts(self._folder)
        if tallies.pop(FLAGGED):
            self._guessing = False
            for part in parts:
                self._storage.files.delete(part)
            raise WrongGuess
        with self._storage.files.open(parts[0]) as stream:
            is_empty = not pq.read_metadata(stream).num_rows
        if is_empty:  # Spark's first task writes a file even if it has no rows
            self._storage.files.delete(parts.pop(0))
        self._written["transitions"] = parts
        if self._folder.startswith("file://") and tallies["transitions"] <= _DRIVER_ROWS:
            self._small_output = [Path(part.removeprefix("file:")) for part in parts]
        if transform.set_aside and tallies["bad"]:
            rows = _selected(result, transform.set_aside).repartition(1)
            self._written["set_aside"] = self._store(
                rows.sortWithinPartitions("mdp_id", "sequence_number", "row")
            )
        return tallies, [part.rpartition("/")[2] for part in parts]


def _without_samples(
    jobs: Iterable[Callable[[], pa.Table]],
    typed: TypedTable,
    positions: Positions,
    sampled: list[int],
) -> Iterator[pa.Table]:
    """The typed rows that are not from a sample, with their positions among all rows."""
    shifts = np.subtract(positions.starts, typed.starts)
    for table in in_parallel(jobs, thread_count(typed.plan.settings)):
        position = table["_position"].to_numpy()
        files = np.searchsorted(typed.starts, position, side="right") - 1
        index = table.schema.get_field_index("_position")
        table = table.set_column(index, "_position", pa.array(position + shifts[files]))
        if len(table := table.filter(~np.isin(files, sampled))):
            yield table


def _selected(rows: DataFrame, output: Output) -> DataFrame:
    return rows.where(output.where).selectExpr(*output.columns.values()).toDF(*output.columns)


@contextmanager
def _explaining_failed_tasks(output: str) -> Iterator[None]:
    """Spark wraps what a task raised in an error of Py4J's, of Spark Connect's or of its own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if full := full_disk_error(error):
            raise InputError(
                f"Spark cannot write {output} or its temporary files: {full.strerror}. Free some "
                "space there, in spark.local.dir and in TMPDIR, or choose other paths."
            ) from error
        if unread := re.search(r"FAILED_READ_FILE\S* .*?reading file (\S+?)\.\s", str(error)):
            raise InputError(
                f"Spark cannot read {unread[1]}. Mend the file, or leave it out."
            ) from error
        raise
