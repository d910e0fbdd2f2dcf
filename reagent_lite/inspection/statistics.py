"""Means with honest errors, and linear fits, on many columns at once."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse, special

from reagent_lite.arrays import Floats, Ints

Matrix = NDArray[Any]
"""[rows, columns], usually in float32."""

_FALSE_ALARMS = 0.002  # the chance that noise passes one family of tests


class Means(NamedTuple):
    value: Floats
    error: Floats

    @property
    def z(self) -> Floats:
        return self.value / np.maximum(self.error, 1e-30)


class Clusters:
    """Rows that are not independent of each other. Clusters are split between two folds."""

    def __init__(self, of_row: Ints) -> None:
        self.of_row = of_row
        self.fold: Ints = of_row % 2
        rows = len(of_row)
        self._sums = sparse.csr_array((np.ones(rows, np.float32), (of_row, np.arange(rows))))
        self._sizes = np.bincount(of_row)

    def means(self, values: Matrix) -> Means:
        """The mean of each column, with a standard error that counts clusters, not rows."""
        sums = (self._sums @ values).astype(np.float64)
        mean = sums.sum(axis=0) / len(values)
        spread = np.square(sums - np.outer(self._sizes, mean)).sum(axis=0)
        count = len(self._sizes)
        return Means(mean, np.sqrt(spread * count / (count - 1)) / len(values))


def z_needed(tests: int) -> float:
    """What the largest of this many one-sided z scores must pass."""
    return float(-special.ndtri(_FALSE_ALARMS / max(tests, 1)))


def ridge(inputs: Matrix, targets: Matrix, penalty: float = 1.0) -> Matrix:
    """The coefficients [inputs, targets] of a linear fit without an intercept."""
    gram = (inputs.T @ inputs).astype(np.float64)
    # The second term outweighs the rounding of float32 sums, so that the matrix is definite.
    gram[np.diag_indices_from(gram)] += penalty + 1e-5 * gram.diagonal().max(initial=0)
    solved: Matrix = linalg.solve(gram, inputs.T @ targets, assume_a="sym", check_finite=False)
    return solved.astype(np.float32)


def centered(values: Matrix) -> Matrix:
    result: Matrix = (values - values.mean(axis=0, dtype=np.float64)).astype(np.float32)
    return result


def standardized(values: Matrix) -> Matrix:
    """Columns of mean 0 and variance 1. A constant one becomes 0."""
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0, dtype=np.float64), np.inf)
    result: Matrix = ((values - values.mean(axis=0, dtype=np.float64)) / spread).astype(np.float32)
    return result


def unexplained(targets: Matrix, inputs: Matrix, penalty: float = 1.0) -> Matrix:
    """What a linear fit, with an intercept, leaves of the targets."""
    inputs, targets = centered(inputs), centered(targets)
    left: Matrix = targets - inputs @ ridge(inputs, targets, penalty)
    return left


def products(first: Matrix, second: Matrix) -> Matrix:
    """Each column of the first times each of the second."""
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)
