"""The Spark session of a job: the caller's, left as it was found, or else one of our own."""

import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyspark
from pyspark.sql import DataFrame, SparkSession

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings

_OLDEST_VERSION = 4  # the first with the VARIANT type
_DEFAULT_PARTITIONS = "200"
_PARTITION_BYTES = 64 * 2**20
_EMPTY_RULES = (
    "org.apache.spark.sql.execution.adaptive.AQEPropagateEmptyRelation,"
    "org.apache.spark.sql.catalyst.optimizer.PropagateEmptyRelation"
)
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
    "spark.sql.constraintPropagation.enabled": "false",  # slow to plan with many columns
    "spark.sql.ui.explainMode": "simple",  # so is describing each of them for the web UI
    "spark.sql.optimizer.excludedRules": _EMPTY_RULES,  # they would prune the tallies away
    "spark.sql.adaptive.optimizer.excludedRules": _EMPTY_RULES,
}
# A job changes the session's options and restores them, so two threads take turns.
_turn = threading.Lock()


class Session:
    def __init__(self, spark: SparkSession, cleanup: ExitStack) -> None:
        self.spark, self._cleanup = spark, cleanup

    def set(self, key: str, value: str) -> None:
        """Set an option until the job ends."""
        before = self.spark.conf.get(key, None)
        self.spark.conf.set(key, value)
        if before is None:
            self._cleanup.callback(self.spark.conf.unset, key)
        else:
            self._cleanup.callback(self.spark.conf.set, key, before)

    def size_shuffles(self, total_bytes: int) -> None:
        """Fit the number of partitions to the data, unless the user has chosen one."""
        key = "spark.sql.shuffle.partitions"
        if self.spark.conf.get(key) == _DEFAULT_PARTITIONS:
            self.set(key, str(max(8, total_bytes // _PARTITION_BYTES)))

    def view(self, rows: DataFrame) -> str:
        """A name for the rows in SQL, until the job ends. No view of the user's has it."""
        name = f"reagent_lite_{secrets.token_hex(6)}"
        rows.createTempView(name)
        self._cleanup.callback(self.spark.catalog.dropTempView, name)
        return name

    def select_parquet(self, uris: list[str]) -> str:
        return f"SELECT * FROM {self.view(self.files('parquet', uris))}"

    def files(self, format_name: str, uris: list[str]) -> DataFrame:
        # The paths are files and not patterns, and their partition values are already known.
        options = {"__globPaths__": "false", "recursiveFileLookup": "true"}
        return self.spark.read.format(format_name).options(**options).load(uris)


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    _check_version("pyspark", pyspark.__version__)
    with _turn, ExitStack() as cleanup:
        spark = _running_session()
        if spark is None:
            # Stopping a session also stops its SparkContext, which the caller may have made.
            theirs = getattr(getattr(pyspark, "SparkContext", None), "_active_spark_context", None)
            spark = _start(settings)
            if theirs is None:
                cleanup.callback(spark.stop)
        _check_version("Spark", spark.version)
        session = Session(spark, cleanup)
        for key, value in _OPTIONS.items():
            session.set(key, value)
        yield session


def _check_version(name: str, version: str) -> None:
    if int(version.partition(".")[0]) < _OLDEST_VERSION:
        raise InputError(
            f"The Spark engine needs {name} {_OLDEST_VERSION}.0 or later, and this is {name} "
            f"{version}. Upgrade it, or use --engine local."
        )


def _running_session() -> SparkSession | None:
    """This thread's session, or else the process's. Spark Connect keeps its own record of them."""
    from pyspark.errors import PySparkRuntimeError

    for module in ("pyspark.sql.connect.session", "pyspark.sql.session"):
        if module in sys.modules:
            try:
                session: SparkSession = sys.modules[module].SparkSession.active()
            except PySparkRuntimeError:
                continue
            return session
    return None


def _start(settings: Settings) -> SparkSession:
    builder = SparkSession.builder.appName("reagent-lite timeline")
    if "SPARK_REMOTE" in os.environ:
        return builder.getOrCreate()
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # not under spark-submit, which has its options
        home = os.environ.get("JAVA_HOME")
        if not shutil.which("java", path=f"{home}/bin" if home else None):
            raise InputError(
                "The Spark engine needs Java 17 or newer. Install it, or use --engine local."
            )
        builder = builder.config("spark.driver.memory", f"{settings.memory_gb * 750:.0f}m")
    return builder.config("spark.log.level", "WARN").getOrCreate()
