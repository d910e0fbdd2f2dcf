"""The encoding of a text file, for logs and settings alike."""

import codecs

from charset_normalizer import from_bytes

# What editors and spreadsheets write, likeliest first. Left to rank them itself, the library goes
# by how much the text looks like prose, and takes UTF-8 such as "±€" for Windows-1252.
_PRIORITY = {"utf_8": 0, "utf_32": 0, "utf_16": 1, "cp1252": 2, "utf_16_le": 3, "utf_16_be": 3}
# Tables are full of symbols, which the library scores as mess. Its default of 0.2 refuses them,
# and from about 3 it takes the zero bytes of UTF-16 for text.
_MAX_MESS = 2.0


def detect_encoding(sample: bytes) -> str:
    """The codec of `sample`, which must end with a whole character.

    It is UTF-8 if none fits, so that decoding then points at the bad byte.
    """
    matches = from_bytes(
        sample, cp_isolation=list(_PRIORITY), threshold=_MAX_MESS, preemptive_behaviour=False
    )
    encoding = min((match.encoding for match in matches), key=_PRIORITY.__getitem__, default="utf8")
    return codecs.lookup(encoding).name
