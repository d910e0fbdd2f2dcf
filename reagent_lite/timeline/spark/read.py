"""Reading a source as a DataFrame, and staging it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import LongType

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline import text
from reagent_lite.timeline.files import compression, is_hidden, is_uri
from reagent_lite.timeline.layout import Layout, resolve
from reagent_lite.timeline.limits import MAX_FEATURES, MAX_LINE_BYTES
from reagent_lite.timeline.sources import Member, Source
from reagent_lite.timeline.spark.blocks import Block, placed
from reagent_lite.timeline.spark.guess import guesses
from reagent_lite.timeline.spark.spread import Places, distinct_keys, spread, with_sql
from reagent_lite.timeline.sql import SparkDialect, case, join_all, null, select
from reagent_lite.timeline.staging import (
    ACTION_ROLES,
    LIST_ROLES,
    Column,
    Key,
    Part,
    standard_type,
    unpack,
)
from reagent_lite.timeline.tables import strings_of

SQL = SparkDialect()
_SUFFIXES = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
_CHECKED_BYTES = 64 * 2**20
_ORIGIN = ("_metadata.file_path AS _path", "_metadata.file_block_start AS _block")
_MARKS = ("_file", "_row", "_position", "_malformed")


@dataclass
class Scan:
    """The rows of a source, each with the `_path` and `_block` it came from and an `_id`."""

    spark: SparkSession
    source: Source
    copy: Callable[[Iterable[pa.Table]], str]
    """Writes tables as a Parquet file that executors can read, and gives its URI."""
    persisted: list[DataFrame]
    _numbers: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        first = self.source.first
        if first.format == "catalog":
            self._numbers[""] = next(iter(self.source.members))
            rows = self._renamed(self.spark.table(first.file.path))
            rows = rows.selectExpr("*", "'' AS _path", "spark_partition_id() AS _block")
        elif first.format == "parquet":
            paths = [self._uri(number, m.file.path) for number, m in self.source.members.items()]
            rows = self._renamed(self._files("parquet", paths).selectExpr("*", *_ORIGIN))
        else:
            rows = self._text()
        self.rows = rows.selectExpr("*", "monotonically_increasing_id() AS _id")
        if first.format == "catalog":  # a view need not give its rows in one order twice
            self.rows = self._persist(self.rows)
        counted = "SELECT _path, _block, min(_id), count(*) FROM {rows} GROUP BY 1, 2"
        self._blocks = [
            Block(self._numbers[_plain_path(unquote(path))], *rest)
            for path, *rest in with_sql(self.rows, counted).collect()
        ]

    def sizes(self) -> dict[int, int]:
        sizes = dict.fromkeys(self.source.members, 0)
        for block in self._blocks:
            sizes[block.file] += block.rows
        return sizes

    def stage(self, view: str, starts: list[int], settings: Settings, *, guessing: bool) -> Part:
        source, first = self.source, self.source.first
        rows = placed(self.rows, self._blocks, source, starts)
        if first.format == "json":
            rows, raw = self._json_columns(rows, settings)
        elif first.schema is None:
            raw = {
                name: Column(f"r{n}", pa.string(), "cell") for n, name in enumerate(first.columns)
            }
        else:
            raw = {
                each.name: Column(f"r{n}", standard_type(each.type), strings_of(each))
                for n, each in enumerate(first.schema)
            }
        names = list(raw)
        for index, name in enumerate(first.file.partitions):
            raw.setdefault(name, Column(f"_partition{index}", pa.string(), "cell"))
        layout = resolve(list(raw), source.roles, settings)
        unpacked = unpack(layout, raw, SQL, first.file.label)
        aliases = {f"u{n}": column.sql for n, column in enumerate(unpacked.columns.values())}
        marks = {name: name for name in _MARKS}
        known: dict[Key, Places] = {}
        wrong = []
        for keys, differs in guesses(source, layout, raw) if guessing else ():
            known |= keys
            wrong.append((differs, "''"))
        # Nothing else makes a row of Parquet malformed, so that marks a wrong guess.
        marks["_malformed"] = case(*wrong, otherwise="_malformed")
        rows = with_sql(rows, unpacked.select(aliases | marks, "{rows}"))
        parses = any(
            key.form == "broken" and key.role not in ACTION_ROLES for key in unpacked.columns
        )
        if first.schema is None or parses:
            rows = self._persist(rows)  # text is parsed once
        columns = {
            key: replace(column, sql=alias)
            for alias, (key, column) in zip(aliases, unpacked.columns.items(), strict=True)
        }
        rows, columns = spread(rows, columns, known, _MARKS, first.file.label)
        # This merges no partitions, but ends the stage that Spark compiles. With the checks in it
        # too it would be too long to compile, and every step would then copy the maps.
        rows.coalesce(max(2, len(self._blocks))).createOrReplaceTempView(view)
        return Part(source, view, sorted(raw) if names else [], columns)

    def _persist(self, rows: DataFrame) -> DataFrame:
        self.persisted.append(rows.persist(StorageLevel.DISK_ONLY))
        return rows

    def _uri(self, number: int, path: str) -> str:
        if is_hidden(PurePosixPath(path).name):
            raise InputError(f"Spark skips files whose names start as {path} does. Rename it.")
        self._numbers[_plain_path(path)] = number
        return path if is_uri(path) else f"file:{path}"

    def _files(self, format_name: str, paths: list[str]) -> DataFrame:
        # The paths are files and no patterns, and their partition values are already known.
        options = {"__globPaths__": "false", "recursiveFileLookup": "true"}
        return self.spark.read.format(format_name).options(**options).load(paths)

    def _renamed(self, rows: DataFrame) -> DataFrame:
        """Columns as r0, r1, ..., so that no name of the user's is an identifier."""
        schema = self.source.first.schema
        assert schema is not None
        others = rows.columns[len(schema) :]
        rows = rows.toDF(*(f"r{n}" for n in range(len(schema))), *others)
        columns = {}
        for arrow, read in zip(schema, rows.schema, strict=False):
            nanoseconds = pa.types.is_timestamp(arrow.type) and read.dataType == LongType()
            columns[read.name] = SQL.moment(f"{read.name} DIV 1000") if nanoseconds else read.name
        columns |= {name: name for name in others} | {"_malformed": null("STRING")}
        return with_sql(rows, select(columns, "{rows}"))

    def _text(self) -> DataFrame:
        """Spark reads ordinary text itself. The rest is first copied, tidied, by the driver."""
        plain, copies = [], []
        budget = max(2**18, _CHECKED_BYTES // len(self.source.members))
        for number, member in self.source.members.items():
            if _is_plain(member, budget):
                plain.append(self._uri(number, member.file.path))
            else:
                copies.append(self._uri(number, self.copy(member.text_tables())))
        header, frames = self.source.first.header, []
        if plain:
            lines = self._files("text", plain).selectExpr("value", *_ORIGIN)
            frames.append(_csv_cells(lines, header) if header else _json_lines(lines))
        if copies:
            rows = self._files("parquet", copies).selectExpr("*", *_ORIGIN)
            cells = (
                [f"r{n}" for n in range(len(header.names))] + ["_malformed"] if header else ["line"]
            )
            frames.append(rows.toDF(*cells, "_path", "_block"))
        return frames[0].unionByName(frames[1]) if plain and copies else frames[0]

    def _json_columns(
        self, rows: DataFrame, settings: Settings
    ) -> tuple[DataFrame, dict[str, Column]]:
        sound = f"is_valid_utf8(line) AND octet_length(line) <= {MAX_LINE_BYTES}"
        parsed = case((sound, SQL.json_map("line", of="STRING")))
        rows = self._persist(rows.selectExpr("*", f"{parsed} AS _object"))
        names = list(distinct_keys(rows, ["map_keys(_object)"], 3 * MAX_FEATURES)[0])
        if len(names) > 3 * MAX_FEATURES:
            label = self.source.first.file.label
            raise InputError(f"{label} has more than the limit of {3 * MAX_FEATURES:,} keys.")
        # That map has lost whether a value was quoted, which matters for features and actions.
        scalars = _scalars(resolve(names, self.source.roles, settings))
        fields = [
            {"name": name, "type": "variant", "nullable": True, "metadata": {}} for name in scalars
        ]
        schema = SQL.text(json.dumps({"type": "struct", "fields": fields}))
        typed = ", ".join(f"f{n}: VARIANT" for n in range(len(scalars)))
        if scalars:
            variants = case(("_object IS NOT NULL", f"from_json(line, {schema})"))
            rows = rows.selectExpr("*", f"CAST({variants} AS STRUCT<{typed}>) AS _variants")
        values = {name: f"_object[{SQL.text(name)}]" for name in names}
        # Spark puts quotes around NaN and Infinity.
        values = {
            name: SQL.replace(value, r'^"(NaN|-?Infinity)"\z', "$1")
            for name, value in values.items()
        }
        values |= {name: SQL.token(f"_variants.f{n}") for n, name in enumerate(scalars)}
        columns = {f"r{n}": value for n, value in enumerate(values.values())}
        columns["_malformed"] = case(("_object IS NULL", "substr(make_valid_utf8(line), 1, 100)"))
        raw = {
            name: Column(f"r{n}", pa.string(), "token" if name in scalars else "text")
            for n, name in enumerate(values)
        }
        return with_sql(rows, select(columns, "{rows}", keep=True)), raw


def _scalars(layout: Layout) -> list[str]:
    containers = {"state_features", "next_state_features", "metrics", *LIST_ROLES}
    names = [name for role, name in layout.single.items() if role not in containers]
    return sorted({*names, *(name for flat in layout.flat.values() for name in flat.values())})


def _plain_path(path: str) -> str:
    return re.sub(r"^file:/+", "/", path)


def _is_plain(member: Member, budget: int) -> bool:
    """Whether Spark's own reader gives what ours would, as far as `budget` bytes show."""
    file, header = member.file, member.header
    with file.reading() as stream:
        by_name = _SUFFIXES.get(PurePosixPath(file.path).suffix)
        if member.encoding != "utf-8" or compression(stream.read(10)) != by_name:
            return False
    if header is None or header.lines > 1:
        return header is None
    for block in text.blocks(file, "utf-8", min(budget, text.BLOCK_BYTES)):
        if text.parse_plain(block, header) is None:
            return False
        if (budget := budget - len(block)) <= 0:
            break
    return True


def _json_lines(lines: DataFrame) -> DataFrame:
    trimmed = lines.selectExpr(r"btrim(value, ' \t') AS line", "_path", "_block")
    return trimmed.where("line <> ''")


def _csv_cells(lines: DataFrame, header: text.Header) -> DataFrame:
    names = [f"r{n}" for n in range(len(header.names))]
    options: Mapping[str, str] = {
        "sep": header.delimiter.replace("\\", "\\\\"),
        "escape": '"',
        "maxColumns": str(4 * MAX_FEATURES),
        "columnNameOfCorruptRecord": "corrupt",
    }
    listed = ", ".join(SQL.text(item) for pair in options.items() for item in pair)
    schema = ", ".join(f"{name} STRING" for name in [*names, "corrupt"])
    # The id is not used. It keeps the optimizer from parsing the line again inside the filter.
    parsed = lines.selectExpr(
        "*",
        f"from_csv(value, '{schema}', map({listed})) AS cells",
        "monotonically_increasing_id() AS _fence",
    )
    open_quote = "(length(value) - length(replace(value, chr(34), ''))) % 2 = 1"
    too_long = f"octet_length(value) > {MAX_LINE_BYTES}"
    bad = f"cells.corrupt IS NOT NULL OR NOT is_valid_utf8(value) OR {open_quote} OR {too_long}"
    marked = parsed.selectExpr(
        "*", f"{case((bad, 'substr(make_valid_utf8(value), 1, 100)'))} AS _malformed"
    )
    cells = {
        name: case(("_malformed IS NULL", f"nullif(trim(cells.{name}), '')")) for name in names
    }
    is_header = [
        f"coalesce(trim(cells.{name}), '') = {SQL.text(title)}"
        for name, title in zip(names, header.names, strict=True)
    ]
    blank = f"btrim(value, {SQL.text(header.delimiter + ' ' + chr(34) + chr(9))}) = ''"
    columns = cells | {name: name for name in ("_malformed", "_path", "_block")}
    return with_sql(
        marked, select(columns, f"{{rows}} WHERE NOT ({blank} OR {join_all('AND', is_header)})")
    )
