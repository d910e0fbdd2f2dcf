"""The fingerprint of transitions: a sum over their rows, so that order and files do not matter.

Runs store it and `--resume` compares it, so no constant here, nor the order of any addition, may
change. Each struct of features enters through a summary: `_sum`, a weighted sum of its numbers, and
`_words`, its texts. Spark computes these in SQL. For Arrow tables NumPy does, since DuckDB takes
seconds to plan a sum of 2,000 terms.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reagent_lite.timeline.dialect import Dialect, double, join_all, null
from reagent_lite.timeline.manifest import FeatureType

_PRIME = 4_294_967_291
_SMALL_PRIME = 16_777_213  # so that a product with a 32-bit digest fits in 64 bits
_MISSING = 0.577


def digest_sql(sql: Dialect, keys: str, words: str, number: str) -> str:
    """32 bits for a decision, from its comma-separated keys and texts, and one number."""
    return sql.md5_32(f"concat_ws('|', {keys}, concat_ws('|', {words}), {_as_text(number)})")


def content_sql(*, weighted: bool) -> str:
    """A transition's term of the sum: its decision's digest, mixed with what the rules gave it."""
    flags = "CAST(terminal AS INT) + 2 * CAST(began_earlier AS INT)"
    term = f"_digest * (1 + {_as_integer('reward')} % {_SMALL_PRIME} * 4 + {flags}) % {_PRIME}"
    if weighted:
        term += f" + _digest * (1 + {_as_integer('sample_weight')} % {_SMALL_PRIME}) % {_PRIME}"
    return term


def summary_sql(values: Sequence[str], types: Mapping[str, FeatureType]) -> tuple[str, str]:
    """The sum and the words of features, given the SQL of each. With no text, words are null."""
    terms, texts = [], []
    for index, (value, kind) in enumerate(zip(values, types.values(), strict=True)):
        if kind == "text":
            texts.append(f"coalesce({value}, '')")
        else:
            filled = f"coalesce(CAST({value} AS DOUBLE), {double(_MISSING)})"
            terms.append(f"{filled} * {double(_weight(index))}")
    words = f"concat_ws('|', {', '.join(texts)})" if texts else null("STRING")
    return join_all("+", terms or [double(0)]), words


def summary_arrays(fields: Sequence[pa.Array], rows: int) -> tuple[pa.Array, pa.Array]:
    """What `summary_sql` gives, for Arrow arrays."""
    texts = [field.fill_null("") for field in fields if pa.types.is_string(field.type)]
    numeric = [index for index, field in enumerate(fields) if not pa.types.is_string(field.type)]

    def total(indices: list[int]) -> NDArray[np.float64]:
        if len(indices) > 1:  # halved as `join_all` does, so that both round alike
            half = len(indices) // 2
            return total(indices[:half]) + total(indices[half:])
        field = fields[indices[0]]
        if field.null_count or pa.types.is_boolean(field.type):
            field = field.cast(pa.float64()).fill_null(_MISSING)
        return np.asarray(field.to_numpy() * _weight(indices[0]))

    with np.errstate(over="ignore", invalid="ignore"):  # a feature may be infinite
        sums = total(numeric) if numeric else np.zeros(rows)
    words = pc.binary_join_element_wise(*texts, "|") if texts else pa.nulls(rows, pa.string())
    return pa.array(sums), words


def _weight(index: int) -> float:
    return 1 + index * 0.618034 % 1


def _as_integer(value: str) -> str:
    """A double as a whole number below the prime, the same in both engines."""
    scaled = f"CAST(floor((abs({value} + {double(1e-3)}) * {double(1e8)}) % {_PRIME}) AS BIGINT)"
    return f"CASE WHEN abs({value}) < 1e200 THEN {scaled} ELSE 0 END"


def _as_text(value: str) -> str:
    return f"CAST({_as_integer(f'({value})')} AS STRING)"
