"""The encoding of a text file, for logs and settings alike."""

import codecs
import math

from charset_normalizer import CharsetMatch, from_bytes

# What editors and spreadsheets write, likeliest first.
_PRIORITY = {"utf_8": 0, "utf_32": 0, "utf_16": 1, "cp1252": 2, "utf_16_le": 3, "utf_16_be": 3}


def detect_encoding(sample: bytes) -> str:
    """The codec of `sample`, which must end with a whole character.

    It is UTF-8 if none fits, so that decoding then points at the bad byte.
    """
    # The library's own threshold and ranking go by how much the text looks like prose. They take
    # valid UTF-8 such as "±€" for Windows-1252, and a column of accented letters for UTF-16.
    matches = from_bytes(
        sample, cp_isolation=list(_PRIORITY), threshold=math.inf, preemptive_behaviour=False
    )
    return codecs.lookup(min(matches, key=_rank).encoding).name if matches else "utf-8"


def _rank(match: CharsetMatch) -> tuple[bool, int]:
    """UTF-16 with no byte order mark is valid UTF-8 too, but then half of it is NUL."""
    text = str(match)
    return text.count("\0") > len(text) / 4, _PRIORITY[match.encoding]
