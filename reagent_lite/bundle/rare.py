"""The categories that were in the training logs, but too rare for an input of their own."""

import io
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from reagent_lite.bundle.manifest import RARE_FILE
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.errors import InputError


def rare_key(field: str, feature: str, category: object) -> int:
    """A hash, since a rare value may name a person. `field` is the request's."""
    text = f"{field}\0{feature}\0{category}".encode(errors="replace")
    return int.from_bytes(blake2b(text, digest_size=8).digest())


def write_keys(keys: Iterable[int]) -> bytes:
    file = io.BytesIO()
    np.save(file, np.array(sorted(keys), dtype="<u8"))
    return file.getvalue()


def read_keys(bundle: Bundle) -> frozenset[int]:
    """Empty if the bundle has no such file, or lost it: only a metric depends on it."""
    try:
        return frozenset(np.load(io.BytesIO(bundle.read(RARE_FILE))).tolist())
    except InputError:
        return frozenset()
