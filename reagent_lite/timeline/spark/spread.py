"""Turning a DataFrame's maps into a column for each key."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, DataType, MapType, StructField, StructType

from reagent_lite.timeline.limits import MAX_FEATURES
from reagent_lite.timeline.sql import SparkDialect, case, select
from reagent_lite.timeline.staging import Column, Key, check_width

SQL = SparkDialect()
ROWS = "{rows}"
# Spark finds a key by walking the map. Past this width a trip through JSON is faster.
_WIDE = 100
_JSON_TYPES = ("string", "double", "float", "bigint", "int", "boolean")

Places = dict[str, int | None]
"""Each key, and its place among a map's entries if that is the same in every row."""


def with_sql(rows: DataFrame, sql: str) -> DataFrame:
    """Run SQL whose last `FROM {rows}` stands for the DataFrame."""
    view, spark = f"reagent_lite_{secrets.token_hex(6)}", rows.sparkSession
    rows.createTempView(view)
    try:
        before, _, after = sql.rpartition(f"FROM {ROWS}")
        return spark.sql(f"{before}FROM {view}{after}")
    finally:
        forget_view(spark, view)


def forget_view(spark: SparkSession, view: str) -> None:
    # The public method would also drop what is persisted, and plans the view's query to find it.
    spark._jsparkSession.sessionState().catalog().dropTempView(view)


def distinct_keys(rows: DataFrame, lists: Sequence[str], limit: int) -> list[Places]:
    """The sorted keys in each list of keys, up to a little over `limit`."""
    if not lists:
        return []
    # Most rows have the same keys, so whole lists are compared before any is taken apart.
    shapes = ", ".join(f"{keys} AS k{n}" for n, keys in enumerate(lists))
    as_text = SQL.array(f"CAST(k{n} AS ARRAY<STRING>)" for n in range(len(lists)))
    distinct = f"SELECT DISTINCT {shapes} FROM {ROWS}"
    each_list = f"SELECT posexplode({as_text}) AS (tag, keys) FROM ({distinct})"
    each_key = f"SELECT tag, posexplode(keys) AS (place, key) FROM ({each_list})"
    query = f"SELECT tag, key, min(place), max(place) FROM ({each_key}) GROUP BY 1, 2"
    found = sorted(with_sql(rows, f"{query} LIMIT {limit * len(lists) + 1}").collect())
    return [
        {key: low if low == high else None for tag, key, low, high in found if tag == number}
        for number in range(len(lists))
    ]


def spread(
    rows: DataFrame,
    columns: Mapping[Key, Column],
    known: Mapping[Key, Places],
    marks: Sequence[str],
    where: str,
) -> tuple[DataFrame, dict[Key, Column]]:
    """The rows as c0, c1, ... and `marks`, with what each of those columns is."""
    types = {each.name: each.dataType for each in rows.schema}
    keys_of = {key: _keys(key, column.sql, types[column.sql]) for key, column in columns.items()}
    lists = {key: keys for key, keys in keys_of.items() if keys and key not in known}
    found = dict(zip(lists, distinct_keys(rows, list(lists.values()), MAX_FEATURES), strict=True))
    found |= known
    structs, staged = {}, {}
    for key, column in columns.items():
        if key in found and not found[key]:
            continue
        if key.form not in ("map", "maps"):
            staged[key] = column
            continue
        arrow = column.type.value_type if key.form == "maps" else column.type
        if key in found:
            arrow = pa.struct(dict.fromkeys(found[key], arrow.item_type))
        check_width(arrow.num_fields, key.role, where)
        alias, spark_type = f"{column.sql}_struct", types[column.sql]
        if isinstance(spark_type, ArrayType):
            of_x = _as_struct("x", spark_type.elementType, dict.fromkeys(arrow.names))
            structs[alias] = SQL.each(column.sql, case(("x IS NOT NULL", of_x)))
            staged[key] = replace(column, sql=alias, type=pa.list_(arrow))
            continue
        places = found.get(key) or dict.fromkeys(arrow.names)
        structs[alias] = _as_struct(column.sql, spark_type, places)
        for index, each in enumerate(arrow):
            field = replace(column, sql=f"{alias}.f{index}", type=each.type)
            staged[Key(key.role, "field", each.name)] = field
    final = {f"c{n}": column.sql for n, column in enumerate(staged.values())}
    query = select(final | {name: name for name in marks}, f"({select(structs, ROWS, keep=True)})")
    renamed = {key: replace(column, sql=f"c{n}") for n, (key, column) in enumerate(staged.items())}
    return with_sql(rows, query), renamed


def _keys(key: Key, value: str, spark_type: DataType) -> str | None:
    """SQL for the keys in a column, if they have to be found."""
    if key.form == "broken":  # if no row is, later passes need not parse what they do not use
        return case((f"{value} IS NOT NULL", "array('')"))
    if key.form == "map" and isinstance(spark_type, MapType):
        return f"map_keys({value})"
    items = spark_type.elementType if isinstance(spark_type, ArrayType) else None
    if key.form == "maps" and isinstance(items, MapType):
        each = SQL.each(SQL.where(value, "x IS NOT NULL"), "map_keys(x)")
        return f"array_distinct(flatten({each}))"
    return None


def _as_struct(value: str, spark_type: DataType, keys: Places) -> str:
    """A map or a struct as a struct whose fields are f0, f1, ..."""
    if not isinstance(spark_type, MapType):
        values = [f"{value}.`{name.replace('`', '``')}`" for name in keys]
    elif len(set(keys.values()) - {None}) == len(keys):
        values = [f"get(map_values({value}), {place})" for place in keys.values()]
    elif len(keys) > _WIDE and (item := spark_type.valueType.simpleString()) in _JSON_TYPES:
        schema = StructType([StructField(name, spark_type.valueType) for name in keys])
        parsed = f"from_json(to_json({value}), {SQL.text(json.dumps(schema.jsonValue()))})"
        return f"CAST({parsed} AS STRUCT<{', '.join(f'f{n}: {item}' for n in range(len(keys)))}>)"
    else:
        key_type = spark_type.keyType.simpleString()
        values = [f"{value}[CAST({SQL.text(name)} AS {key_type})]" for name in keys]
    return SQL.struct({f"f{n}": each for n, each in enumerate(values)})
