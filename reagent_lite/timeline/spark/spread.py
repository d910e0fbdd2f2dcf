"""Turning a DataFrame's maps into a column for each key."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DataType, MapType, StringType, StructField, StructType

from reagent_lite.timeline.limits import MAX_FEATURES
from reagent_lite.timeline.sql import SparkDialect, case, select
from reagent_lite.timeline.staging import Column, Key, check_width

SQL = SparkDialect()
# Spark finds a key by walking the map. Past this width a trip through JSON is faster.
_WIDE = 100


def with_sql(rows: DataFrame, sql: str) -> DataFrame:
    """Run SQL in which the last `{rows}` stands for the DataFrame."""
    view, spark = f"reagent_lite_{secrets.token_hex(6)}", rows.sparkSession
    rows.createTempView(view)
    try:
        before, _, after = sql.rpartition("FROM {rows}")
        return spark.sql(f"{before}FROM {view}{after}")
    finally:
        # Through the catalog's own method, dropping the view would also drop what is persisted.
        spark._jsparkSession.sessionState().catalog().dropTempView(view)


def distinct_keys(rows: DataFrame, lists: Sequence[str], limit: int) -> list[list[str]]:
    """The distinct items of each list of keys, up to a little over `limit`."""
    if not lists:
        return []
    # Most rows have the same keys, so whole lists are compared before any is taken apart.
    shapes = select({f"k{n}": keys for n, keys in enumerate(lists)}, "{rows}")
    tagged = (
        f"coalesce({SQL.each(f'k{n}', f'array({SQL.text(str(n))}, CAST(x AS STRING))')}, array())"
        for n in range(len(lists))
    )
    shapes = shapes.replace("SELECT", "SELECT DISTINCT", 1)
    keys = f"SELECT explode(concat({', '.join(tagged)})) AS pair FROM ({shapes})"
    query = f"SELECT DISTINCT pair FROM ({keys}) LIMIT {limit * len(lists) + 1}"
    pairs = [pair for (pair,) in with_sql(rows, query).collect()]
    return [sorted(key for tag, key in pairs if tag == str(n)) for n in range(len(lists))]


def spread(
    rows: DataFrame, columns: Mapping[Key, Column], marks: Sequence[str], where: str
) -> tuple[DataFrame, dict[Key, Column]]:
    """The rows as c0, c1, ... and `marks`, with what each of those columns is."""
    types = {each.name: each.dataType for each in rows.schema}
    nested = {key: column for key, column in columns.items() if key.form in ("map", "maps")}
    inner = {key: _item_type(types[column.sql]) for key, column in nested.items()}
    keys_of = {
        key: f"map_keys({column.sql})"
        if key.form == "map"
        else f"array_distinct(flatten({SQL.each(SQL.where(column.sql, 'x IS NOT NULL'), 'map_keys(x)')}))"
        for key, column in nested.items()
        if isinstance(inner[key], MapType)
    }
    names = dict(
        zip(keys_of, distinct_keys(rows, list(keys_of.values()), MAX_FEATURES), strict=True)
    )
    structs = {}
    staged = {key: column for key, column in columns.items() if key not in nested}
    for key, column in nested.items():
        arrow = column.type.value_type if key.form == "maps" else column.type
        if key in names:
            arrow = pa.struct(dict.fromkeys(names[key], arrow.item_type))
        check_width(arrow.num_fields, key.role, where)
        if not arrow.num_fields:
            continue
        alias = f"{column.sql}_struct"
        if key.form == "maps":
            of_x = case(("x IS NOT NULL", _as_struct("x", inner[key], arrow.names)))
            structs[alias] = SQL.each(column.sql, of_x)
            staged[key] = replace(column, sql=alias, type=pa.list_(arrow))
            continue
        structs[alias] = _as_struct(column.sql, inner[key], arrow.names)
        for index, each in enumerate(arrow):
            field = replace(column, sql=f"{alias}.f{index}", type=each.type)
            staged[Key(key.role, "field", each.name)] = field
    final = {f"c{n}": column.sql for n, column in enumerate(staged.values())}
    query = select(
        final | {name: name for name in marks}, f"({select(structs, '{rows}', keep=True)})"
    )
    renamed = {key: replace(column, sql=f"c{n}") for n, (key, column) in enumerate(staged.items())}
    return with_sql(rows, query), renamed


def _item_type(spark_type: DataType) -> DataType:
    return spark_type.elementType if isinstance(spark_type, ArrayType) else spark_type


def _as_struct(value: str, spark_type: DataType, names: Sequence[str]) -> str:
    """A map or a struct as a struct whose fields are f0, f1, ..."""
    if isinstance(spark_type, StructType):
        quoted = ("`" + name.replace("`", "``") + "`" for name in names)
        return SQL.struct({f"f{n}": f"{value}.{name}" for n, name in enumerate(quoted)})
    assert isinstance(spark_type, MapType)
    item = spark_type.valueType.simpleString()
    if len(names) > _WIDE and item in ("string", "double", "float", "bigint", "int", "boolean"):
        schema = StructType([StructField(name, spark_type.valueType) for name in names])
        parsed = f"from_json(to_json({value}), {SQL.text(json.dumps(schema.jsonValue()))})"
        return f"CAST({parsed} AS STRUCT<{', '.join(f'f{n}: {item}' for n in range(len(names)))}>)"
    keys = [SQL.text(name) for name in names]
    if spark_type.keyType != StringType():
        keys = [f"CAST({key} AS {spark_type.keyType.simpleString()})" for key in keys]
    return SQL.struct({f"f{n}": f"{value}[{key}]" for n, key in enumerate(keys)})
