"""The little that DuckDB and Spark SQL spell differently. All other SQL is shared text.

Users' names and values reach SQL only through `text` and `identifier`, which quote them.
"""

from collections.abc import Iterable, Mapping, Sequence


class Dialect:
    """DuckDB's spelling. Spark overrides what differs."""

    def text(self, value: str) -> str:
        return "('" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "')"

    def moment(self, micros: str) -> str:
        return f"make_timestamptz({micros})"

    def struct(self, fields: Mapping[str, str]) -> str:
        # DuckDB folds the case of field names, so the local engine names them afterwards.
        return "struct_pack({})".format(
            ", ".join(f"f{index} := {value}" for index, value in enumerate(fields.values()))
        )

    def field(self, struct: str, index: int, name: str) -> str:
        return f"struct_extract_at({struct}, {index + 1})"

    def array(self, items: Iterable[str]) -> str:
        return f"[{', '.join(items)}]"

    def size(self, items: str) -> str:
        return f"len({items})"

    def item(self, items: str, index: str) -> str:
        """The item at `index`, from 0; null outside the list."""
        return f"CASE WHEN {index} >= 0 THEN list_extract({items}, {index} + 1) END"

    def index_of(self, items: str, item: str) -> str:
        return f"(list_position({items}, {item}) - 1)"

    def each(self, items: str, of_x: str) -> str:
        return f"list_transform({items}, lambda x: {of_x})"

    def where(self, items: str, of_x: str) -> str:
        return f"list_filter({items}, lambda x: {of_x})"

    def total(self, items: str) -> str:
        return f"list_sum({items})"

    def ordered_sum(self, value: str) -> str:
        """An aggregate sum whose rounding does not depend on the order of the rows."""
        return self.total(self.sorted_list(value))

    def sorted_list(self, value: str) -> str:
        """An aggregate: all the values, in rising order."""
        return f"list_sort(list({value}))"

    def previous(self, value: str) -> str:
        """A window function: the last value before this row that is not null."""
        return f"lag({value} IGNORE NULLS)"

    def row_hash(self, values: Sequence[str]) -> str:
        return f"hash({', '.join(values)})"

    def md5_32(self, value: str) -> str:
        """The first 32 bits of the MD5: the one hash that both engines compute alike."""
        return f"CAST('0x' || substr(md5({value}), 1, 8) AS BIGINT)"


class SparkDialect(Dialect):
    def text(self, value: str) -> str:
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def moment(self, micros: str) -> str:
        return f"timestamp_micros({micros})"

    def struct(self, fields: Mapping[str, str]) -> str:
        pairs = (f"{self.text(name)}, {value}" for name, value in fields.items())
        return f"named_struct({', '.join(pairs)})"

    def field(self, struct: str, index: int, name: str) -> str:
        return f"{struct}.{self.identifier(name)}"

    def identifier(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def array(self, items: Iterable[str]) -> str:
        return f"array({', '.join(items)})"

    def size(self, items: str) -> str:
        return f"array_size({items})"

    def item(self, items: str, index: str) -> str:
        return f"get({items}, try_cast({index} AS INT))"

    def index_of(self, items: str, item: str) -> str:
        return f"nullif(array_position({items}, {item}) - 1, -1)"

    def each(self, items: str, of_x: str) -> str:
        return f"transform({items}, x -> {of_x})"

    def where(self, items: str, of_x: str) -> str:
        return f"filter({items}, x -> {of_x})"

    def total(self, items: str) -> str:
        return f"aggregate({items}, 0D, (so_far, x) -> so_far + x)"

    def ordered_sum(self, value: str) -> str:
        total = self.total(self.sorted_list(value))
        return f"CASE WHEN count({value}) > 0 THEN {total} END"

    def previous(self, value: str) -> str:
        return f"lag({value}) IGNORE NULLS"

    def sorted_list(self, value: str) -> str:
        return f"sort_array(collect_list({value}))"

    def row_hash(self, values: Sequence[str]) -> str:
        return f"xxhash64({', '.join(values)})"

    def md5_32(self, value: str) -> str:
        return f"CAST(conv(substr(md5({value}), 1, 8), 16, 10) AS BIGINT)"


def case(*branches: tuple[str, str], otherwise: str = "NULL") -> str:
    """The value of the first branch whose condition holds."""
    if not branches:
        return otherwise
    whens = " ".join(f"WHEN {condition} THEN {value}" for condition, value in branches)
    return f"CASE {whens} ELSE {otherwise} END"


def join_all(operator: str, terms: Sequence[str]) -> str:
    """Join terms as a balanced tree, since thousands in a row overflow a parser's stack."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return f"({join_all(operator, terms[:half])} {operator} {join_all(operator, terms[half:])})"


def select(columns: Mapping[str, str], source: str, *, keep: bool = False) -> str:
    """`SELECT value AS name, ...`; with `keep`, beside the columns that `source` has."""
    items = [f"{value} AS {name}" for name, value in columns.items()]
    if keep:
        items.insert(0, "*")
    return f"SELECT {', '.join(items)} FROM {source}"


def double(value: float) -> str:
    return f"CAST('{float(value)!r}' AS DOUBLE)"


def null(sql_type: str) -> str:
    return f"CAST(NULL AS {sql_type})"


def finite(value: str) -> str:
    # In both engines NaN sorts above infinity.
    return f"abs({value}) < CAST('Infinity' AS DOUBLE)"
