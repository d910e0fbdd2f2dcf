"""The Spark engine: one shuffle by episode, with the counts gathered on the way out."""

import io
import itertools
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql.functions import expr
from pyspark.sql.pandas.types import to_arrow_schema

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.engine import (
    ROW_GROUP_ROWS,
    SET_ASIDE_FILE,
    Output,
    Program,
    Row,
    WrongGuess,
)
from reagent_lite.timeline.files import LogFile, find_local, is_uri
from reagent_lite.timeline.problems import SEPARATOR
from reagent_lite.timeline.sources import Member, Source
from reagent_lite.timeline.spark.read import Scan
from reagent_lite.timeline.spark.spread import forget_view
from reagent_lite.timeline.spark.storage import Storage
from reagent_lite.timeline.sql import SparkDialect
from reagent_lite.timeline.staging import Part
from reagent_lite.timeline.tables import write_parquet

_EMPTY_RULES = (
    "org.apache.spark.sql.execution.adaptive.AQEPropagateEmptyRelation,"
    "org.apache.spark.sql.catalyst.optimizer.PropagateEmptyRelation"
)
_UNFORESEEN = f"count_if(startswith(_problem, 'unreadable{SEPARATOR}parquet'))"
# What the SQL relies on, whatever the cluster's defaults are.
_OPTIONS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "true",
    "spark.sql.variable.substitute": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.files.maxRecordsPerFile": "0",  # it would cut episodes in two
    "spark.sql.codegen.wholeStage": "true",
    "spark.sql.codegen.hugeMethodLimit": "8000",  # the JVM never compiles a longer method
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.legacy.allowHashOnMapType": "true",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.optimizer.enableCsvExpressionOptimization": "false",
    "spark.sql.optimizer.enableJsonExpressionOptimization": "false",
    "spark.sql.optimizer.excludedRules": _EMPTY_RULES,  # they would prune the tallies away
    "spark.sql.adaptive.optimizer.excludedRules": _EMPTY_RULES,
}


class SparkEngine:
    sql = SparkDialect()

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._persisted: list[DataFrame] = []
        self._views: list[str] = []
        self._renamed: dict[str, str] = {}
        # These settings are checked against the features before a guess could be.
        self._guessing = not settings.logs.feature_types

    @contextmanager
    def writing(self, output: str) -> Iterator[None]:
        with _session(self._settings) as self._spark, ExitStack() as stack:
            stack.callback(self._forget)
            self._storage = Storage(self._spark)
            self._folder = stack.enter_context(self._storage.atomic_folder(output))
            self._scratch = f"{self._folder}/_scratch"
            try:
                yield
            except (PySparkException, Py4JJavaError) as error:
                unread = re.search(r"FAILED_READ_FILE\S* .*?reading file (\S+?)\.\s", str(error))
                if not unread:
                    raise
                raise InputError(
                    f"Spark cannot read {unread[1]}. Mend the file, or leave it out."
                ) from error
            for name, uri in self._renamed.items():
                self._storage.rename(uri, f"{self._folder}/{name}")
            self._storage.delete(self._scratch)

    def _forget(self) -> None:
        for rows in self._persisted:
            rows.unpersist()
        for view in self._views:
            forget_view(self._spark, view)

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | Member | None:
        found = None if is_uri(pattern) else find_local(pattern, skipped)
        if found is None and not self._storage.is_local(pattern):
            found = self._storage.find(pattern, skipped)
        if found is not None or not re.fullmatch(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`))*", pattern):
            return found
        try:
            schema = to_arrow_schema(self._spark.table(pattern).schema)
        except AnalysisException:
            return None
        return Member(LogFile(pattern, pattern, io.BytesIO), "catalog", tuple(schema.names), schema)

    def hold(self, table: pa.Table) -> LogFile:
        return self._storage.as_log_file(self._copy([table]))

    def _copy(self, tables: Iterable[pa.Table]) -> str:
        uri = f"{self._scratch}/copy-{secrets.token_hex(8)}.parquet"
        with tempfile.TemporaryDirectory() as folder:
            write_parquet(tables, Path(folder, "copy"))
            self._storage.upload(Path(folder, "copy"), uri)
        return uri

    def write_text(self, name: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text").write_text(text, encoding="utf-8")
            self._storage.upload(Path(folder, "text"), f"{self._folder}/{name}")

    def stage(self, sources: Sequence[Source]) -> tuple[list[Part], list[int]]:
        if any(source.first.schema is None for source in sources):
            # Reading text takes more code than one Java method holds. Spark would find that out
            # by trying, slowly, and print a long error before it went on.
            self._spark.conf.set("spark.sql.codegen.wholeStage", "false")
        scans = [Scan(self._spark, source, self._copy, self._persisted) for source in sources]
        by_file = {number: size for scan in scans for number, size in scan.sizes().items()}
        sizes = [by_file[number] for number in sorted(by_file)]
        starts = list(itertools.accumulate(sizes, initial=0))
        parts = []
        for scan in scans:
            if any(scan.sizes().values()):
                self._views.append(f"reagent_lite_{secrets.token_hex(6)}")
                parts.append(
                    scan.stage(self._views[-1], starts, self._settings, guessing=self._guessing)
                )
        return parts, sizes

    def query(self, part: Part, sql: str) -> list[Row]:
        return [tuple(row) for row in self._spark.sql(sql).collect()]

    def run(self, program: Program) -> tuple[dict[str, Any], list[str]]:
        frames = {
            name: reduce(DataFrame.union, (self._spark.sql(sql) for _, sql in selects))
            for name, selects in (("decisions", program.decisions), ("feedback", program.feedback))
            if selects
        }
        tallies: dict[str, Any] = {}
        observations = []
        unobserved = dict(frames)
        for step in program.steps:
            rows = frames[step.view] = self._over(frames, step.sql)
            if program.set_aside:
                unobserved[step.view] = self._over(unobserved, step.sql)
            totals = [expr(sql).alias(name) for name, sql in step.tallies.items()]
            if totals and step.on_the_way:
                observations.append(Observation())
                totals += [expr(_UNFORESEEN).alias("unforeseen")] * (len(observations) == 1)
                frames[step.view] = rows.observe(observations[-1], *totals)
            elif totals:
                tallies |= rows.agg(*totals).collect()[0].asDict()
        last = program.steps[-1].view
        self._write(_selected(frames[last], program.transitions), self._folder)
        for observation in observations:
            tallies |= observation.get
        if tallies.pop("unforeseen"):
            self._guessing = False
            for name in self._parts(self._folder):
                self._storage.delete(f"{self._folder}/{name}")
            raise WrongGuess
        if program.set_aside and tallies["bad"]:
            rows = _selected(unobserved[last], program.set_aside).repartition(1)
            folder = f"{self._scratch}/set_aside"
            self._write(rows.sortWithinPartitions("mdp_id", "sequence_number", "row"), folder)
            # Spark would not read it back under its final name.
            self._renamed[SET_ASIDE_FILE] = f"{folder}/{self._parts(folder)[-1]}"
        return tallies, self._parts(self._folder)

    def _over(self, frames: dict[str, DataFrame], sql: str) -> DataFrame:
        """Run SQL that names the frames, without touching views of the user's that share a name."""

        def view_of(match: re.Match[str]) -> str:
            self._views.append(f"reagent_lite_{secrets.token_hex(6)}")
            frames[match[2]].createTempView(self._views[-1])
            return f"{match[1]} {self._views[-1]} AS {match[2]}"

        return self._spark.sql(re.sub(rf"\b(FROM|JOIN) ({'|'.join(frames)})\b", view_of, sql))

    def _write(self, rows: DataFrame, folder: str) -> None:
        options = {
            "parquet.block.row.count.limit": str(ROW_GROUP_ROWS),
            "mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
            # Dictionaries and statistics of measured numbers cost much time and save little.
            "parquet.enable.dictionary": "false",
            "parquet.column.statistics.enabled": "false",
            "parquet.size.statistics.enabled": "false",
        }
        for name in ("mdp_id", "action", "next_action", "ds", "model_version"):
            options[f"parquet.enable.dictionary#{name}"] = "true"
            options[f"parquet.column.statistics.enabled#{name}"] = "true"
        rows.write.mode("append").options(**options).parquet(folder)

    def _parts(self, folder: str) -> list[str]:
        names = [name for name in self._storage.names(folder) if name.startswith("part-")]
        names.sort(key=lambda name: int(name.split("-")[1]))
        # Spark's first task writes a file even if it has no rows.
        with self._storage.as_log_file(f"{folder}/{names[0]}").open() as stream:
            empty = not pq.read_metadata(stream).num_rows
        if empty:
            self._storage.delete(f"{folder}/{names.pop(0)}")
        return names

    def query_output(self, files: Sequence[str], sql: str) -> list[Row]:
        uris = [self._renamed.get(name, f"{self._folder}/{name}") for name in files]
        written = self._spark.read.option("__globPaths__", "false").parquet(*uris)
        return [tuple(row) for row in self._over({"written": written}, sql).collect()]


def _selected(rows: DataFrame, output: Output) -> DataFrame:
    return rows.where(output.where).selectExpr(*output.columns.values()).toDF(*output.columns)


@contextmanager
def _session(settings: Settings) -> Iterator[SparkSession]:
    """The caller's session, left as it was found, or else one of our own."""
    theirs = SparkSession.getActiveSession()
    spark = theirs or _start(settings)
    before = {key: spark.conf.get(key, None) for key in _OPTIONS}
    try:
        for key, value in _OPTIONS.items():
            spark.conf.set(key, value)
        yield spark
    finally:
        for key, was in before.items():
            if was is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, was)
        if theirs is None:
            spark.stop()


def _start(settings: Settings) -> SparkSession:
    builder = SparkSession.builder.appName("reagent-lite timeline")
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # not under spark-submit, which has its options
        home = os.environ.get("JAVA_HOME")
        if not shutil.which("java", path=f"{home}/bin" if home else None):
            raise InputError(
                "The Spark engine needs Java 17 or newer. Install it, or use --engine local."
            )
        builder = builder.config("spark.driver.memory", f"{settings.memory_gb * 750:.0f}m")
    return builder.config("spark.log.level", "WARN").getOrCreate()
