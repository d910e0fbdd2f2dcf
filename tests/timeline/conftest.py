import itertools
import os
import shutil
import socket

import pytest

from reagent_lite.errors import InputError
from reagent_lite.timeline import build_timeline
from tests.timeline.logs import read, write


@pytest.fixture
def build(tmp_path):
    """Builds transitions from rows, text, a table or a path. Gives the rows and the manifest."""
    numbers = itertools.count()

    def run(logs, settings=None, *, name="logs.jsonl", feedback=None):
        folder = tmp_path / str(next(numbers))
        if isinstance(logs, list | str | bytes):
            logs = write(folder / name, logs)
        if isinstance(feedback, list | str):
            feedback = write(folder / "late.jsonl", feedback)
        manifest = build_timeline(logs, folder / "out", feedback=feedback, settings=settings)
        counts = manifest.counts
        assert counts.rows_read == counts.transitions + sum(counts.not_kept.values())
        assert counts.episodes == sum(counts.endings.values())
        return read(folder / "out"), manifest

    return run


@pytest.fixture
def refusal(build, tmp_path):
    """The message with which logs are refused, after checking that nothing was left behind."""

    def run(*arguments, **options):
        earlier = set(tmp_path.glob("*/out"))
        with pytest.raises(InputError) as caught:
            build(*arguments, **options)
        assert set(tmp_path.glob("*/out")) == earlier and not list(tmp_path.glob("*/.out*"))
        return str(caught.value)

    return run


@pytest.fixture(scope="session")
def pyspark():
    if os.environ.get("CI"):
        import pyspark

        return pyspark
    if not shutil.which("java"):
        pytest.skip("Spark needs Java 17 or newer, and there is no `java` on PATH")
    return pytest.importorskip("pyspark")


@pytest.fixture(scope="session")
def spark(pyspark):
    from pyspark.sql import SparkSession

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.files.maxPartitionBytes": "3000",  # several blocks even in a small file
        "spark.sql.files.openCostInBytes": "1",
        "spark.sql.session.timeZone": "America/New_York",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    }
    session = SparkSession.builder.master("local[2]").config(map=options).getOrCreate()
    yield session
    session.stop()
