"""The SELECT by which Spark itself turns a source's rows into the typed table."""

from collections.abc import Callable, Collection, Mapping, Sequence

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_type

from reagent_lite.data.values import MISSING_WORDS
from reagent_lite.timeline.decisions import metric_columns, summarized
from reagent_lite.timeline.dialect import case, null
from reagent_lite.timeline.fingerprint import summary_sql
from reagent_lite.timeline.ingest.arrays import is_list, standard
from reagent_lite.timeline.ingest.columns import ID_ROLES, Layout
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.spark.values import SQL, Reader, Value, any_of, map_value, one_of, typed

_SQL_TYPES = {"number": "DOUBLE", "boolean": "BOOLEAN", "text": "STRING"}


class NotPlain(Exception):
    """The source needs the rules of the DuckDB ingest."""


def without_times(arrow: pa.DataType) -> pa.DataType:
    """The type with text in place of each time of day, which Spark has no type for."""
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, without_times(field.type)) for field in arrow])
    if pa.types.is_map(arrow):
        return pa.map_(without_times(arrow.key_type), without_times(arrow.item_type))
    if is_list(arrow):
        return pa.list_(without_times(arrow.value_type))
    return pa.string() if pa.types.is_time(arrow) else arrow


def spark_type(arrow: pa.DataType) -> str:
    """The type as Spark SQL spells it."""
    if pa.types.is_struct(arrow):
        fields = (f"{SQL.identifier(field.name)}: {spark_type(field.type)}" for field in arrow)
        return f"STRUCT<{', '.join(fields)}>"
    if pa.types.is_map(arrow):
        return f"MAP<{spark_type(arrow.key_type)}, {spark_type(arrow.item_type)}>"
    if is_list(arrow):
        return f"ARRAY<{spark_type(arrow.value_type)}>"
    if pa.types.is_unsigned_integer(arrow):
        return {8: "SMALLINT", 16: "INT", 32: "BIGINT", 64: "DECIMAL(20, 0)"}[arrow.bit_width]
    return from_arrow_type(arrow, prefer_timestamp_ntz=True).simpleString()


class Converter:
    """Makes `values`, the SQL of each column of the typed table and of its summaries."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        reader: Reader,
        columns: Mapping[str, Value],
        key_order: Mapping[str, Sequence[str]],
    ) -> None:
        """`key_order` has the keys of the maps that are taken to be alike in every row."""
        self._plan, self._layout, self._reader = plan, layout, reader
        self._columns, self._key_order = columns, key_order
        self._missing = [*MISSING_WORDS, *(plan.settings.logs.missing or ())]
        self._unread = {*layout.single, *layout.flat}
        named = [*layout.single.values(), *layout.extras.values()]
        named += [column for features in layout.flat.values() for column in features.values()]
        if not set(named) <= set(columns):  # a field inside a column
            raise NotPlain

    def feedback(self) -> dict[str, str]:
        return self._finish(self._scalars() | self._metrics(), self._plan.feedback_schema)

    def decisions(self) -> dict[str, str]:
        plan = self._plan
        if plan.masks or plan.id_lists:
            raise NotPlain
        values = self._scalars() | self._metrics() | self._extras()
        structs = {"state_features": plan.state, "next_state_features": plan.state}
        if plan.action_features:
            structs |= {"action": plan.action_features, "next_action": plan.action_features}
        else:
            values |= self._read(("action", "next_action"), self._action_name)
        for role, types in structs.items():
            if role in plan.schema.names:
                values |= self._struct(role, types)
        if "possible_actions" in plan.schema.names:
            values |= self._read(("possible_actions", "possible_next_actions"), self._candidates)
        if plan.has("action_probabilities"):
            values |= self._read(("action_probabilities",), self._probabilities)
        return self._finish(values, plan.schema)

    def _finish(self, values: dict[str, str], schema: pa.Schema) -> dict[str, str]:
        for role in self._unread:  # the sample had no value for it, or this module has no rule
            if role in self._layout.flat:
                raise NotPlain
            self._reader.absent(self._columns[self._layout.single[role]])
        # Parquet needs a type even for a column of nulls.
        fields = (field for field in schema if not pa.types.is_null(field.type))
        nulls = {field.name: null(spark_type(without_times(field.type))) for field in fields}
        return nulls | values

    def _read(self, roles: Collection[str], read: Callable[[Value], str]) -> dict[str, str]:
        """The roles that the source has as single columns."""
        found = [role for role in roles if role in self._layout.single]
        self._unread -= set(found)
        return {role: read(self._columns[self._layout.single[role]]) for role in found}

    def _scalars(self) -> dict[str, str]:
        reader = self._reader
        values = self._read((*ID_ROLES, "model_version"), reader.name)
        values |= self._read(("reward", "action_probability", "time_diff", "weight"), reader.number)
        values |= self._read(("action_index", "sequence_number_ordinal"), reader.integer)
        flags = ("terminal", "truncated", "began_earlier")
        values |= self._read(flags, lambda value: reader.boolean(value, or_bit=True))
        values |= self._read(("timestamp",), lambda value: reader.time(value, or_epoch=True))
        values |= self._read(("sequence_number",), self._step)
        for day in self._read(("ds",), lambda value: reader.time(value, or_compact=True)).values():
            as_text = f"CAST(CAST(timestamp_micros({day}) AS DATE) AS STRING)"
            values |= {"ds_time": day, "ds": as_text}
        return values

    def _step(self, value: Value) -> str:
        if self._plan.timed:
            return self._reader.time(value, or_epoch=value.is_a("floating"))
        return self._reader.integer(value)

    def _action_name(self, value: Value, reader: Reader | None = None) -> str:
        return (reader or self._reader).category(value, self._missing, inferred=False)

    def _metrics(self) -> dict[str, str]:
        found = self._features("metrics", dict.fromkeys(self._plan.metrics, "number"))
        return dict(zip(metric_columns(self._plan).values(), found, strict=True))

    def _struct(self, role: str, types: Mapping[str, FeatureType]) -> dict[str, str]:
        fields = self._features(role, types)
        has_any = self._reader.named(any_of([f"{field} IS NOT NULL" for field in fields]))
        values = {}
        if types:
            struct = SQL.struct(dict(zip(types, fields, strict=True)))
            values[role] = struct if role == "state_features" else case((has_any, struct))
        if role in ("action", "next_action") and role in self._layout.single:
            given = self._reader.text(self._columns[self._layout.single[role]])
            self._reader.flags.append(f"({given} IS NOT NULL AND NOT {has_any})")
        if role in summarized(self._plan):
            values[f"_has_{role}"] = has_any
            values[f"_{role}_sum"], values[f"_{role}_words"] = summary_sql(fields, types)
        return values

    def _features(self, role: str, types: Mapping[str, FeatureType]) -> list[str]:
        self._unread.discard(role)
        leaves: dict[str, Value] = {}
        for name, column in self._layout.flat.get(role, {}).items():
            value = self._columns[column]
            is_nested = value.is_a("nested")
            leaves |= (
                _leaves(self._reader, value, types, f"{name}.") if is_nested else {name: value}
            )
        if column := self._layout.single.get(role, ""):
            value = self._reader.json(self._columns[column])
            if value.is_a("map") and (keys := self._key_order.get(column)):
                leaves |= self._by_order(value, keys)
            else:
                leaves |= _leaves(self._reader, value, types, "")
        return self._convert(self._reader, leaves, types)

    def _by_order(self, value: Value, keys: Sequence[str]) -> dict[str, Value]:
        """A map's values by their index, which is much faster than by their key."""
        expected = SQL.array(map(SQL.text, keys))
        differs = f"CAST(map_keys({value.sql}) AS ARRAY<STRING>) <> {expected}"
        self._reader.flags.append(self._reader.named(differs))  # so no later step holds the map
        items = self._reader.named(f"map_values({value.sql})")
        return {key: map_value(f"get({items}, {n})", value.type) for n, key in enumerate(keys)}

    def _convert(
        self, reader: Reader, leaves: Mapping[str, Value], types: Mapping[str, FeatureType]
    ) -> list[str]:
        for name in leaves.keys() - types.keys():
            reader.absent(leaves[name])
        fields = []
        for name, kind in types.items():
            if name not in leaves:
                fields.append(null(_SQL_TYPES[kind]))
            elif kind == "number":
                fields.append(reader.number(leaves[name]))
            elif kind == "boolean":
                fields.append(reader.boolean(leaves[name], or_bit=False))
            else:
                inferred = name not in self._plan.settings.logs.feature_types
                value = self._without_gaps(reader, leaves[name])
                fields.append(reader.category(value, self._missing, inferred=inferred))
        return fields

    def _without_gaps(self, reader: Reader, value: Value) -> Value:
        """Null for the words that mark a missing category. Only all rows can tell if NA is one."""
        words = self._plan.settings.logs.missing
        if words is None:
            words = [word for word in MISSING_WORDS if word != "NA"]
        if not value.is_csv or not words:
            return value
        return Value(reader.named(case((f"NOT {one_of(value.sql, words)}", value.sql))), "csv")

    def _candidates(self, value: Value) -> str:
        types = self._plan.action_features

        def candidate(reader: Reader, item: Value) -> str:
            if not types:
                return self._action_name(item, reader)
            reader.flags.append(f"{reader.text(item)} IS NULL")
            fields = self._convert(reader, _leaves(reader, item, types, ""), types)
            return SQL.struct(dict(zip(types, fields, strict=True)))

        return self._each(value, candidate)

    def _probabilities(self, value: Value) -> str:
        return self._each(value, Reader.number)

    def _each(self, value: Value, read: Callable[[Reader, Value], str]) -> str:
        items, item = self._reader.items(value)
        inner = Reader(in_lambda=True)
        converted = SQL.each(items, read(inner, item))
        if inner.flags:
            self._reader.flags.append(f"exists({items}, x -> {any_of(inner.flags)})")
        for keys in inner.keys:
            self._reader.keys.append(f"flatten({SQL.each(items, f'coalesce({keys}, array())')})")
        return converted

    def _extras(self) -> dict[str, str]:
        """Columns that are only carried along keep their type if all sources agree on it."""
        values = {}
        for name, column in self._layout.extras.items():
            value = self._columns[column]
            if name not in self._plan.extras:
                self._reader.absent(value)
                continue
            alias = self._plan.extras[name]
            wanted = self._plan.schema.field(alias).type
            if value.is_json:  # from the line, since a variant sorts the keys of its objects
                values[alias] = f"from_json(_line, 'MAP<STRING, STRING>')[{SQL.text(column)}]"
            elif value.is_csv or (value.is_a("integer") and wanted == pa.string()):
                values[alias] = f"CAST({value.sql} AS STRING)"
            elif standard(pa.array([], value.type)).type != wanted:
                raise NotPlain
            elif value.is_a("timestamp"):
                moment = SQL.moment(self._reader.time(value))
                values[alias] = f"CAST({moment} AS {spark_type(wanted)})"
            else:
                values[alias] = value.sql
        return values


def _leaves(reader: Reader, value: Value, names: Collection[str], prefix: str) -> dict[str, Value]:
    """The features in a map, a struct or a vector, by dotted name. `names` are the planned ones."""
    keys = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if value.is_json or value.is_a("map"):
        inside = reader.entries(value, keys)
    elif isinstance(value.type, pa.StructType):
        inside = {
            field.name: typed(SQL.field(value.sql, index, field.name), field.type)
            for index, field in enumerate(value.type)
        }
    elif not isinstance(value.type, str) and is_list(value.type):
        length = len({key.partition(".")[0] for key in keys})
        reader.flags.append(f"array_size({value.sql}) <> {length}")
        item = value.type.value_type
        inside = {str(n): typed(f"get({value.sql}, {n})", item) for n in range(length)}
    else:
        reader.absent(value)
        return {}
    leaves: dict[str, Value] = {}
    for key, inner in inside.items():
        if inner.is_a("nested"):
            leaves |= _leaves(reader, inner, names, f"{prefix}{key}.")
        else:
            leaves[prefix + key] = inner
    return leaves
