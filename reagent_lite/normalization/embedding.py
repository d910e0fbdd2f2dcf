"""The lookup of learned vectors for a category with many values, or for a list of ids."""

import base64

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reagent_lite.normalization.transforms import Transform

FOLDS = 3
"""Table f was learned without the units of fold f. Training uses these, and serving their mean."""
_STEP = 1 / 32  # vectors are stored in 8 bits, which then reach to 4 prior standard deviations


def pack_vectors(tables: Tensor) -> str:
    """Tables [folds, vocabulary + 1, dimensions] as `Transform.vectors`."""
    steps = (tables / _STEP).round().clamp(-127, 127).to(torch.int8)
    return base64.b64encode(steps.numpy().tobytes()).decode()


def _unpack_vectors(transform: Transform) -> NDArray[np.int8]:
    """With one more row, of zeros, for a missing value."""
    shape = transform.vocabulary + 1, transform.dimensions
    if transform.vectors is None:
        tables = np.random.default_rng(0).integers(-32, 33, (1, *shape), dtype=np.int8)
    else:
        tables = np.frombuffer(base64.b64decode(transform.vectors), np.int8).reshape(-1, *shape)
    return np.pad(tables, [(0, 0), (0, 1), (0, 0)])


def table_rows(codes: Tensor, vocabulary: int) -> Tensor:
    """Each encoded value's row: its own, the one for unseen values, or the last if missing."""
    return torch.where(codes.isnan(), vocabulary + 1.0, codes.clamp(0, vocabulary)).long()


def pooling_weight(rows: Tensor, vocabulary: int) -> Tensor:
    """[B, 1]: one over the root of each list's length, so that long and short ones vary alike."""
    return (rows <= vocabulary).float().sum(1, keepdim=True).clamp(min=1).rsqrt()


class Embedding(nn.Module):
    """Maps the feature's columns [B, slots] to flags for its commonest values, then its vector."""

    table: Tensor
    flagged: Tensor

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._vocabulary = transform.vocabulary
        self._by_fold = _unpack_vectors(transform)  # not a buffer, so it stays out of the graph
        mean = self._by_fold.mean(axis=0, dtype=np.float32).round().astype(np.int8)
        self.register_buffer("table", torch.from_numpy(mean), persistent=False)
        self.register_buffer("flagged", torch.tensor(transform.values).long(), persistent=False)

    def forward(self, codes: Tensor, fold: Tensor | None = None) -> Tensor:
        rows, outputs = table_rows(codes, self._vocabulary), []
        if len(self.flagged):
            outputs.append((rows[:, :, None] == self.flagged).float().amax(1))
        if fold is None or len(self._by_fold) == 1:
            vectors = nn.functional.embedding(rows, self.table)
        else:
            vectors = torch.from_numpy(self._by_fold)[fold[:, None], rows]
        outputs.append(vectors.float().sum(1) * (_STEP * pooling_weight(rows, self._vocabulary)))
        return torch.cat(outputs, dim=1)
