"""The little that DuckDB and Spark SQL spell differently. All other SQL is shared text.

Users' column names never appear in SQL as identifiers: engines rename columns by position, and
names and values go through `text`.
"""

from collections.abc import Iterable, Mapping, Sequence

PLAIN_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))\z"


class Dialect:
    """DuckDB's spelling. Spark overrides what differs."""

    def text(self, value: str) -> str:
        return "('" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "')"

    def matches(self, value: str, pattern: str) -> str:
        return f"regexp_matches({value}, {self.text(pattern)})"

    def extract(self, value: str, pattern: str, group: int) -> str:
        return f"regexp_extract({value}, {self.text(pattern)}, {group})"

    def replace(self, value: str, pattern: str, by: str) -> str:
        """Replace every match. In `by`, $1 is the first group."""
        by = by.replace("$", "\\")
        return f"regexp_replace({value}, {self.text(pattern)}, {self.text(by)}, 'g')"

    def plain_number(self, value: str) -> str:
        """The text as a double if it matches PLAIN_NUMBER, else null."""
        parsed = f"nullif(try_cast({value} AS DOUBLE), CAST('NaN' AS DOUBLE))"
        return f"CASE WHEN NOT contains({value}, '_') THEN {parsed} END"

    def iso_micros(self, value: str) -> str:
        # A cast to plain TIMESTAMP would drop the offset.
        return f"epoch_us(try_cast({value} AS TIMESTAMPTZ))"

    def micros(self, moment: str) -> str:
        return f"epoch_us({moment})"

    def moment(self, micros: str) -> str:
        return f"make_timestamptz({micros})"

    def day_text(self, micros: str) -> str:
        return f"CAST(CAST(make_timestamp({micros}) AS DATE) AS STRING)"

    def struct(self, fields: Mapping[str, str]) -> str:
        # DuckDB folds the case of field names, so the local engine names them afterwards.
        return "struct_pack({})".format(
            ", ".join(f"f{index} := {value}" for index, value in enumerate(fields.values()))
        )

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

    def explode(self, items: str) -> str:
        return f"unnest({items})"

    def ordered_sum(self, value: str) -> str:
        """An aggregate sum whose rounding does not depend on the order of the rows."""
        return f"list_sum(list_sort(list({value})))"

    def row_hash(self, values: Sequence[str]) -> str:
        return f"hash({', '.join(values)})"

    def md5_32(self, value: str) -> str:
        """The first 32 bits of the MD5: the one hash that both engines compute alike."""
        return f"CAST('0x' || substr(md5({value}), 1, 8) AS BIGINT)"

    # A JSON value is kept as its token, so that "12" and 12 stay apart. Bad JSON gives null.

    def json_map(self, value: str) -> str:
        return f"try_cast(try_cast({value} AS JSON) AS MAP(VARCHAR, JSON))::MAP(VARCHAR, VARCHAR)"

    def json_list(self, value: str) -> str:
        return f"try_cast(try_cast({value} AS JSON) AS JSON[])::VARCHAR[]"

    def json_maps(self, value: str) -> str:
        return self.each(self.json_list(value), self.json_map("x"))

    def json_string(self, token: str) -> str:
        return f"json_extract_string({token}, '$')"


class SparkDialect(Dialect):
    def token(self, variant: str) -> str:
        return f"nullif(to_json({variant}), 'null')"

    def text(self, value: str) -> str:
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def matches(self, value: str, pattern: str) -> str:
        return f"regexp_like({value}, {self.text(pattern)})"

    def replace(self, value: str, pattern: str, by: str) -> str:
        return f"regexp_replace({value}, {self.text(pattern)}, {self.text(by)})"

    def plain_number(self, value: str) -> str:
        # Java would read the category "30d" as the double 30.
        return f"CASE WHEN {self.matches(value, PLAIN_NUMBER)} THEN try_cast({value} AS DOUBLE) END"

    def iso_micros(self, value: str) -> str:
        return f"unix_micros(try_cast({value} AS TIMESTAMP))"

    def micros(self, moment: str) -> str:
        return f"unix_micros(CAST({moment} AS TIMESTAMP))"

    def moment(self, micros: str) -> str:
        return f"timestamp_micros({micros})"

    def day_text(self, micros: str) -> str:
        return f"CAST(CAST(timestamp_micros({micros}) AS DATE) AS STRING)"

    def struct(self, fields: Mapping[str, str]) -> str:
        pairs = (f"{self.text(name)}, {value}" for name, value in fields.items())
        return f"named_struct({', '.join(pairs)})"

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

    def explode(self, items: str) -> str:
        return f"explode({items})"

    def ordered_sum(self, value: str) -> str:
        total = self.total(f"sort_array(collect_list({value}))")
        return f"CASE WHEN count({value}) > 0 THEN {total} END"

    def row_hash(self, values: Sequence[str]) -> str:
        return f"xxhash64({', '.join(values)})"

    def md5_32(self, value: str) -> str:
        return f"CAST(conv(substr(md5({value}), 1, 8), 16, 10) AS BIGINT)"

    def json_map(self, value: str, of: str = "VARIANT") -> str:
        # Spark stops reading at the end of the first value. In brackets, what follows it counts.
        parsed = f"from_json(concat('[', {value}, ']'), 'ARRAY<MAP<STRING, {of}>>')"
        sound = "array_size(p) = 1 AND size(p[0]) = size(array_distinct(map_keys(p[0])))"
        entries = (
            f"transform_values(p[0], (k, v) -> {self.token('v')})" if of == "VARIANT" else "p[0]"
        )
        return f"transform(array({parsed}), p -> CASE WHEN {sound} THEN {entries} END)[0]"

    def json_list(self, value: str) -> str:
        return self.each(f"from_json({value}, 'ARRAY<VARIANT>')", self.token("x"))

    def json_string(self, token: str) -> str:
        return f"CAST(parse_json({token}) AS STRING)"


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
    items = ["*"] * keep + [f"{value} AS {name}" for name, value in columns.items()]
    return f"SELECT {', '.join(items)} FROM {source}"


def double(value: float) -> str:
    return f"CAST('{float(value)!r}' AS DOUBLE)"


def null(sql_type: str) -> str:
    return f"CAST(NULL AS {sql_type})"


def finite(value: str) -> str:
    # In both engines NaN sorts above infinity.
    return f"abs({value}) < CAST('Infinity' AS DOUBLE)"
