"""What the job asks of an engine: to read files, run SQL, and write Parquet."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from reagent_lite.timeline.files import LogFile
from reagent_lite.timeline.sources import Member, Source
from reagent_lite.timeline.sql import Dialect
from reagent_lite.timeline.staging import Part

ROW_GROUP_ROWS = 65_536
SET_ASIDE_FILE = "_set_aside.parquet"

Row = tuple[Any, ...]


class WrongGuess(Exception):
    """The engine took a short cut that the data did not allow. Run again, it will not."""


@dataclass(frozen=True)
class Step:
    view: str
    sql: str
    tallies: dict[str, str] = field(default_factory=dict)
    """Sums, minima and maxima over the view, by name. Each starts with its function's name."""
    on_the_way: bool = True
    """Whether it comes after the last shuffle, so that Spark can tally it while it writes."""


@dataclass(frozen=True)
class Output:
    columns: dict[str, str]
    where: str


@dataclass(frozen=True)
class Program:
    """The whole job in SQL. Every step treats each episode on its own."""

    decisions: list[tuple[Part, str]]
    """The SELECTs whose union is the view `decisions`."""
    feedback: list[tuple[Part, str]]
    """The same for the view `feedback`."""
    steps: list[Step]
    transitions: Output
    set_aside: Output | None
    """Both are selected from the last step, and the second only if the tally `bad` is not 0."""
    field_names: dict[str, list[str]]
    """The fields of each output column that holds structs."""


class Engine(Protocol):
    @property
    def sql(self) -> Dialect: ...

    def writing(self, output: str) -> AbstractContextManager[None]:
        """The block within which the other methods run. If it succeeds, `output` appears."""

    def find(self, pattern: str, skipped: list[str]) -> list[LogFile] | Member | None:
        """The files of a path, folder or glob; a catalog table; or None if there is nothing."""

    def hold(self, table: pa.Table) -> LogFile:
        """Put a table where the engine can read it, as Parquet."""

    def stage(self, sources: Sequence[Source]) -> tuple[list[Part], list[int]]:
        """The sources that have rows, and the number of rows in each file."""

    def query(self, part: Part, sql: str) -> list[Row]:
        """Run a query, whose result is small, that reads `part.view` once."""

    def run(self, program: Program) -> tuple[dict[str, Any], list[str]]:
        """Write the outputs. Gives the tallies, and the names of the files of transitions."""

    def query_output(self, files: Sequence[str], sql: str) -> list[Row]:
        """Run a query, whose result is small, on written files as the view `written`."""

    def write_text(self, name: str, text: str) -> None: ...
