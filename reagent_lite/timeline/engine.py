"""What the job asks of an engine: to load the logs, run SQL, and write Parquet."""

import bisect
import errno
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from reagent_lite.settings import Settings
from reagent_lite.timeline.dialect import Dialect
from reagent_lite.timeline.ingest.files import LogFile
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Inputs, Member

ROW_GROUP_ROWS = 65_536
SET_ASIDE_FILE = "_set_aside.parquet"
_GB_PER_THREAD = 0.75

Row = tuple[Any, ...]


class WrongGuess(Exception):
    """The engine guessed the logs' shape, and a row disagreed. A second run does not guess."""


@dataclass(frozen=True)
class Positions:
    """A row's `_position` counts from 0 through all the files, with the feedback last."""

    members: list[Member]
    starts: list[int]
    """The position of each file's first row, and then the number of all rows."""

    def locate(self, position: int) -> str:
        """The file and the line or row, for a message."""
        number = bisect.bisect_right(self.starts, position) - 1
        return self.members[number].locate(position - self.starts[number] + 1)


@dataclass(frozen=True)
class Output:
    """The SQL of each column by its name, and the rows to write."""

    columns: dict[str, str]
    where: str


@dataclass(frozen=True)
class Transform:
    """The SQL from `decisions` and `feedback` to transitions. It treats each episode on its own."""

    steps: str
    """The body of a WITH clause. Its last view, `result`, has a row for each of `decisions`."""
    tallies: dict[str, str]
    """Aggregates over `result`, by name. Each is a count, a `sum`, a `min` or a `max`."""
    transitions: Output
    set_aside: Output | None
    """Written only if the tally `bad` is not 0."""


class Engine(Protocol):
    @property
    def sql(self) -> Dialect: ...

    def writing(self, output: str) -> AbstractContextManager[None]:
        """The block within which the other methods run. If it succeeds, `output` appears."""

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | Member | None:
        """The files of a path, folder or glob; a catalog table; or None if there is nothing."""

    def load(self, inputs: Inputs) -> tuple[Plan, Positions]:
        """Read the logs into the tables `decisions` and, if there is any, `feedback`."""

    def run(self, transform: Transform) -> tuple[dict[str, Any], list[str]]:
        """Write the tables `transitions` and `set_aside`. Gives the tallies and the files."""

    def query(self, sql: str) -> list[Row]:
        """Run a SELECT on the scalar columns of those four tables. Its result must be small."""

    def write_text(self, name: str, text: str) -> None: ...


def thread_count(settings: Settings) -> int:
    """How many batches this machine works on at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(settings.memory_gb / _GB_PER_THREAD)))


def full_disk_error(error: Exception) -> OSError | None:
    """The system's error for a full disk, which DuckDB and Spark pass on only as text."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in str(error):
            return OSError(code, os.strerror(code))
    if "max_temp_directory_size" in str(error):  # DuckDB sets this from the disk's free space
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return None
