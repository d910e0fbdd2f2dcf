"""How many rows the models of an evaluation can hold within `memory_gb`.

`python -m benchmarks.size` measures the peaks that these sizes lead to.
"""

import ctypes
import platform

import pyarrow as pa

from reagent_lite.cpe.features import normalized_width
from reagent_lite.data.dataset import Dataset
from reagent_lite.normalization import Normalization

_BYTES_PER_COLUMN = 16  # a normalized value, and the models' copies of it
_BYTES_PER_CANDIDATE = 30  # its cell and its learned features
_BYTES_PER_PROBABILITY = 12
_BYTES_PER_PREDICTION = 40  # of one policy, for one signal of a row


def rows_for_models(
    dataset: Dataset, normalization: Normalization, policies: int, memory_gb: float
) -> int:
    """The rows that fit beside the probabilities and the predictions of so many policies."""
    schema, steps = normalization.inputs, normalization.inputs.history_steps
    candidates, width = dataset.candidates_per_row, normalized_width(normalization.state)
    action_width = normalized_width(normalization.action) if normalization.action else 0
    if not schema.action_space.finite:
        candidates = 1 + 2 * policies  # the logged action, and each policy's draws
    slots = steps + 2 if steps else 0  # the window's summary takes up to two
    columns = (1 + slots) * width + (candidates + slots) * action_width
    signals = 3 + len(dataset.manifest.table.metrics)  # the density ratios count as two
    further = (
        _BYTES_PER_COLUMN * columns
        + candidates * (_BYTES_PER_CANDIDATE + _BYTES_PER_PROBABILITY * policies)
        + _BYTES_PER_PREDICTION * signals * (policies + 1)
    )
    return dataset.rows_that_fit(memory_gb, steps, further)


def release_memory() -> None:
    """Give freed memory back to the system, or the next stage's arrays would come on top of it."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
