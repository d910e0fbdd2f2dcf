"""Spark's own reading of a source: Parquet, or plain UTF-8 CSV or JSON Lines.

The driver plans from a sample of the source, and `Converter` flags the rows that the plan may not
fit. The sample is then widened once. If rows are still flagged, the driver reads the source.

A row's number in its file comes from Parquet's own index. Text has none, so its typed rows are
written down once, with the ids that one task gave them, and numbered from that copy. The ids would
differ in a second job if executors had joined or left.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from reagent_lite.data.values import MAX_FEATURES
from reagent_lite.timeline.dialect import case, join_all, null, select
from reagent_lite.timeline.engine import Positions, Row
from reagent_lite.timeline.ingest import text
from reagent_lite.timeline.ingest.arrays import is_list
from reagent_lite.timeline.ingest.files import MAX_LINE_BYTES, compression, is_hidden, is_uri
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Member, Source
from reagent_lite.timeline.problems import record
from reagent_lite.timeline.spark.convert import Converter, NotPlain
from reagent_lite.timeline.spark.session import Session
from reagent_lite.timeline.spark.values import SQL, Reader, Value, any_of, parse_json, rlike, typed

FLAGGED = "flagged"
"""The `_problem` of a row that the plan may not fit."""
SAMPLE_ROWS = 1000
SAMPLE_BYTES = 2**20
_FEW_FILES = 32  # Spark finds a key by walking the map, so for more files a join is faster
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
_SCALAR_TYPES = (
    *("integer", "float32", "float64", "decimal128", "boolean", "date32", "timestamp"),
    *("string", "large_string", "string_view", "binary", "large_binary"),
)


def can_read(source: Source) -> bool:
    """Whether Spark's reader can open the files, and split them into the rows that ours would."""
    schema = source.first.schema
    if schema is not None and len(set(schema.names)) < len(schema):
        return False
    if schema is not None and not all(map(_has_spark_type, schema.types)):
        return False
    return all(map(_can_open, source.members.values()))


def _can_open(member: Member) -> bool:
    path = PurePosixPath(member.file.path)
    if member.converted or is_hidden(path.name):
        return False
    if member.format == "parquet":
        return True
    with member.file.reading() as stream:
        codec_is_named = compression(stream.read(10)) == _CODECS.get(path.suffix)
    has_title = member.header is not None and member.header.lines > 1
    return member.encoding == "utf-8" and codec_is_named and not has_title


def _has_spark_type(arrow: pa.DataType) -> bool:
    if pa.types.is_dictionary(arrow):
        return _has_spark_type(arrow.value_type)
    if is_list(arrow) or pa.types.is_map(arrow) or pa.types.is_struct(arrow):
        return all(_has_spark_type(arrow.field(index).type) for index in range(arrow.num_fields))
    return Value("", arrow).is_a(*_SCALAR_TYPES)


class Scan:
    def __init__(self, session: Session, source: Source, *, guessing: bool) -> None:
        """With `guessing`, Parquet is not checked before the job, which must look for flags."""
        self._session, self.source, first = session, source, source.first
        self._is_text = first.format != "parquet"
        self._guessing = guessing and not self._is_text and not source.is_feedback
        self._is_widened = False
        self._reader: Reader | None = None
        self._key_order: dict[str, list[str]] = {}
        self.sizes = {number: member.rows or 0 for number, member in source.members.items()}
        paths = [member.file.path for member in source.members.values()]
        uris = [path if is_uri(path) else f"file:{path}" for path in paths]
        self._rows = session.files("text" if self._is_text else "parquet", uris)
        self._view = session.view(self._rows.selectExpr(*self._raw_columns()))
        if self._is_text:
            self._head = next(text.blocks(first.file, "utf-8", SAMPLE_BYTES)).text
            return
        with first.file.reading() as stream:
            file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
            self._table = pa.table(next(file.iter_batches(SAMPLE_ROWS)))
        for name, column in zip(self._table.column_names, self._table.columns, strict=True):
            if pa.types.is_map(column.type):
                maps = column.chunk(0)
                keys = pa.ListArray.from_arrays(maps.offsets, maps.keys.cast(pa.string()))
                orders = {tuple(order) for order in keys.to_pylist() if order}
                if len(orders) == 1:
                    self._key_order[name] = list(orders.pop())
                else:
                    self._guessing = False

    def _raw_columns(self) -> list[str]:
        origin = ["_metadata.file_path AS _path", "_metadata.file_block_start AS _block"]
        if self._is_text:
            return ["value", r"btrim(value, ' \t') AS _line", *origin]
        names = enumerate(self.source.first.columns)
        return [
            *(f"{SQL.identifier(name)} AS r{index}" for index, name in names),
            *(origin[0], "_metadata.row_index AS _index"),
        ]

    def sample(self) -> Source:
        """The source as one small file in memory, under the name of its first."""
        number, first = next(iter(self.source.members.items()))
        stream = io.BytesIO()
        if self._is_text:
            stream.write(self._head)
        else:
            pq.write_table(self._table, stream)
            first = replace(first, rows=len(self._table))
        uri = f"sample:/{first.file.path}"  # it keeps the file's name and its partition values
        file = replace(first.file, path=uri, open=lambda: io.BytesIO(stream.getvalue()))
        return replace(self.source, members={number: replace(first, file=file)})

    def convert(self, plan: Plan, index: int, store: Callable[[DataFrame], list[str]]) -> bool:
        """Type the rows, and say whether all are plain. `store` writes rows as Parquet."""
        if self._is_text and not plan.is_plain(index):
            return False
        reader = Reader()
        rows, columns = self._open(reader)
        try:
            converter = Converter(plan, plan.layouts[index], reader, columns, self._key_order)
            values = converter.feedback() if self.source.is_feedback else converter.decisions()
        except NotPlain:
            return False
        values["_problem"] = case((any_of(reader.flags), f"'{FLAGGED}'"), otherwise=null("STRING"))
        values["_torn"] = "false"
        if self.source.first.file.service:  # `numbered` keeps this only on a file's last line
            unreadable = record(SQL, "unreadable", "json", "make_valid_utf8(_line)")
            values["_torn"] = "_json IS NULL"
            values["_problem"] = case(("_json IS NULL", unreadable), otherwise=values["_problem"])
        if "_served" in values:
            values["_served"] = str(self.source.first.file.service is not None)
        del values["_position"]
        self._columns = list(values)
        values |= {name: name for name in ("_member", "_index")}
        self._opened = f"({select(reader.columns, rows, keep=True)})"
        self._reader = reader
        if not self._is_text:
            self._typed = select(values, self._opened)
            if self._guessing or not reader.flags:
                return True
            flagged = f"SELECT 1 FROM ({self._typed}) WHERE _problem = '{FLAGGED}' LIMIT 1"
            return not self._collect(flagged)
        uris = store(self._session.spark.sql(select(values | {"_block": "_block"}, self._opened)))
        self._typed = self._session.select_parquet(uris)
        self._blocks = self._collect(f"""
            SELECT _member, _block, min(_index), count(*), count_if(_problem = '{FLAGGED}')
            FROM ({self._typed}) GROUP BY _member, _block ORDER BY _member, _block""")
        self.sizes = dict.fromkeys(self.source.members, 0)
        numbers = list(self.sizes)
        for member, _, _, count, _ in self._blocks:
            self.sizes[numbers[member]] += count
        return not any(flagged for *_, flagged in self._blocks)

    def widen_sample(self) -> bool:
        """Add some flagged rows, and a row for each key of each map. False if that cannot help."""
        if self._key_order:
            self._key_order = {}
            return True
        if self._is_widened or self._reader is None or (self._is_text and not self._reader.keys):
            return False
        self._is_widened = True
        row = "xxhash64(_line)" if self._is_text else "shiftleft(BIGINT(_member), 40) + _index"
        lists = SQL.array(self._reader.keys or ["array('')"])
        # Most rows have the same keys, so whole lists are compared before any is taken apart.
        examples = f"""
            SELECT min(example) FROM (SELECT {lists} AS lists, min({row}) AS example
                                      FROM {self._opened} GROUP BY 1)
            LATERAL VIEW posexplode(lists) AS map_number, keys
            LATERAL VIEW explode(keys) AS key
            GROUP BY map_number, key LIMIT {3 * MAX_FEATURES + 1}"""
        flagged = f"SELECT {row} FROM {self._opened} WHERE {any_of(self._reader.flags)} LIMIT 100"
        chosen = f"FROM {self._opened} WHERE {row} IN (({examples}) UNION ALL ({flagged}))"
        if self._is_text:
            lines = self._collect(f"SELECT DISTINCT make_valid_utf8(_line) {chosen}")
            self._head += "".join(f"\n{line}" for (line,) in lines).encode()
            return True
        raw = ", ".join(f"r{index}" for index in range(self._table.num_columns))
        found = self._session.spark.sql(f"SELECT {raw} {chosen}").toArrow()
        try:
            found = found.rename_columns(self._table.column_names).cast(self._table.schema)
        except (pa.ArrowException, ValueError):
            return False
        self._table = pa.concat_tables([self._table, found])
        return True

    def numbered(self, positions: Positions, *, with_origin: bool) -> DataFrame:
        """The typed rows with their `_position`, and on request their `_file` and `_row`."""
        numbers, starts = list(self.source.members), positions.starts
        row = "_index"
        if self._is_text:
            offsets: list[list[str]] = [[] for _ in numbers]
            before = [0] * len(numbers)
            for member, block, first_id, count, _ in self._blocks:
                offsets[member].append(f"{block}L, {before[member] - first_id}L")
                before[member] += count
            by_block = (f"map({', '.join(pairs)})" for pairs in offsets)
            row += f" + {_of_member(by_block)}[_block]"
        columns = {name: name for name in self._columns}
        columns["_position"] = f"{_of_member(f'{starts[n]}L' for n in numbers)} + {row}"
        if self.source.first.file.service:
            last = _of_member(f"{self.sizes[number] - 1}L" for number in numbers)
            columns["_torn"] = f"_torn AND {row} = {last}"
        if with_origin:
            labels = (member.file.label for member in self.source.members.values())
            printable = (label.encode(errors="replace").decode() for label in labels)
            columns |= {"_file": _of_member(map(SQL.text, printable)), "_row": f"{row} + 1"}
        # This merges no partitions, but ends the method that Spark compiles. With the checks in it
        # too it would be too long, and Spark would instead copy each row at every step.
        return self._session.spark.sql(select(columns, f"({self._typed})")).coalesce(100_000)

    def _collect(self, sql: str) -> list[Row]:
        return [tuple(row) for row in self._session.spark.sql(sql).collect()]

    def _open(self, reader: Reader) -> tuple[str, dict[str, Value]]:
        """The rows with their `_member`, and their `_index` in it, and the source's columns."""
        first, files = self.source.first, [member.file for member in self.source.members.values()]
        indices = {_plain(file.path): index for index, file in enumerate(files)}
        pairs = [
            SQL.text(re.sub("^([^:]+):///", r"\1:/", uri)) + f", {indices[_plain(unquote(uri))]}"
            for uri in self._rows.inputFiles()
        ]
        rows = f"(SELECT *, map({', '.join(pairs)})[_path] AS _member FROM {self._view})"
        if len(pairs) > _FEW_FILES:
            paths = f"VALUES ({'), ('.join(pairs)}) AS paths(_path, _member)"
            rows = (
                f"(SELECT /*+ BROADCAST(paths) */ * FROM {self._view} JOIN {paths} USING (_path))"
            )
        if first.schema is not None:
            columns = {
                field.name: typed(f"r{n}", field.type) for n, field in enumerate(first.schema)
            }
        elif first.header:
            rows, columns = _csv_cells(rows, first.header, reader)
        else:
            rows, columns = _json_values(rows, self._head, reader)
        for name in first.file.partitions:
            values = (file.partitions[name] for file in files)
            constants = (null("STRING") if value is None else SQL.text(value) for value in values)
            columns.setdefault(name, Value(_of_member(constants), "csv"))
        return rows, columns


def _json_values(lines: str, sample: bytes, reader: Reader) -> tuple[str, dict[str, Value]]:
    keys: dict[str, object] = {}
    for line in sample.split(b"\n"):
        with suppress(ValueError, TypeError, RecursionError):
            keys |= json.loads(line)
    sound = f"is_valid_utf8(_line) AND octet_length(_line) <= {MAX_LINE_BYTES}"
    parsed = case((f"{sound} AND _line LIKE '{{%}}'", parse_json("_line")))
    rows = f"""(
        SELECT *, {parsed} AS _json, monotonically_increasing_id() AS _index
        FROM {lines} WHERE _line <> '')"""
    reader.flags.append("_json IS NULL")
    return rows, dict(reader.entries(Value("_json", "json"), list(keys)))


def _csv_cells(lines: str, header: text.Header, reader: Reader) -> tuple[str, dict[str, Value]]:
    names = [f"r{index}" for index in range(len(header.names))]
    options: Mapping[str, str] = {
        "sep": header.delimiter.replace("\\", "\\\\"),
        "escape": '"',
        "maxColumns": str(4 * MAX_FEATURES),
        "columnNameOfCorruptRecord": "corrupt",
    }
    listed = ", ".join(SQL.text(item) for pair in options.items() for item in pair)
    schema = ", ".join(f"{name} STRING" for name in [*names, "corrupt"])
    cells = [f"nullif(trim(cells.{name}), '')" for name in names]
    titles = zip(cells, header.names, strict=True)
    is_header = join_all("AND", [f"coalesce({c}, '') = {SQL.text(title)}" for c, title in titles])
    is_blank = join_all("AND", [f"{cell} IS NULL" for cell in cells])
    # The inner id is not used. It keeps the optimizer from parsing the line again in the filter.
    rows = f"""(
        SELECT *, monotonically_increasing_id() AS _index FROM (
            SELECT *, from_csv(value, '{schema}', map({listed})) AS cells,
                monotonically_increasing_id() AS _fence
            FROM {lines} WHERE _line <> ''
        ) WHERE cells.corrupt IS NOT NULL OR NOT ({is_header} OR {is_blank}))"""
    mark = f"\\x{{{ord(header.delimiter):x}}}"
    cell = f'(?:"(?:[^"]++|"")*+"|[^"{mark}]*+)'
    well_quoted = rlike("value", rf"^{cell}(?:{mark}{cell})*+\z")
    reader.flags += [
        "cells.corrupt IS NOT NULL",
        f"NOT is_valid_utf8(value) OR octet_length(value) > {MAX_LINE_BYTES}",
        f"(contains(value, chr(34)) AND NOT {well_quoted})",
    ]
    named = zip(header.names, cells, strict=True)
    return rows, {name: Value(reader.named(cell), "csv") for name, cell in named}


def _of_member(values: Iterable[str]) -> str:
    """SQL for the value that belongs to the row's file, given one for each."""
    return f"{SQL.array(values)}[_member]"


def _plain(path: str) -> str:
    """One spelling for /a, file:/a and file:///a."""
    return re.sub("^([^:/]+):///", r"\1:/", path).removeprefix("file:")
