"""Weighted means with cluster-robust errors, and linear fits, on many columns at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from reagent_lite.arrays import Floats, Ints

Matrix = NDArray[Any]
"""[rows, columns], usually in float32."""

_FAMILYWISE_ERROR = 0.002


class Estimate(NamedTuple):
    value: Floats
    standard_error: Floats

    @property
    def z(self) -> Floats:
        return self.value / np.maximum(self.standard_error, 1e-30)

    def with_interval(self) -> Floats:
        """[3, columns]: the value, and the ends of its 95% interval."""
        return self.value + np.outer([0, -1.96, 1.96], self.standard_error)


@dataclass(frozen=True)
class Sample:
    """Each row's cluster and sampling weight. Rows of different clusters are independent."""

    cluster: Ints
    weight: Matrix

    @property
    def folds(self) -> PredefinedSplit:
        """The two folds for cross-fitting. No cluster is in both."""
        return PredefinedSplit(self.cluster % 2)

    def take(self, rows: Ints) -> "Sample":
        return Sample(self.cluster[rows], self.weight[rows])

    def mean(self, values: Matrix) -> Any:
        return self.weight @ values / self.weight.sum()

    def variance(self, values: Matrix) -> Any:
        return self.mean(np.square(values - self.mean(values)))

    def estimate(self, values: Matrix) -> Estimate:
        """The mean of each column, with a cluster-robust standard error."""
        by_cluster = sparse.csr_array((self.weight, (self.cluster, np.arange(len(values)))))
        sums, weights = (by_cluster @ values).astype(np.float64), by_cluster.sum(axis=1)
        mean = sums.sum(axis=0) / weights.sum()
        squares = np.square(sums - np.outer(weights, mean)).sum(axis=0)
        clusters = np.count_nonzero(weights)
        return Estimate(mean, np.sqrt(squares * clusters / (clusters - 1)) / weights.sum())

    def cross_predict(self, model: Any, inputs: Matrix, targets: Matrix, **params: Any) -> Matrix:
        """Each row's prediction by the clone of `model` that was fitted on the other fold."""
        params["sample_weight"] = self.weight
        predicted: Matrix = cross_val_predict(model, inputs, targets, cv=self.folds, params=params)
        return predicted.reshape(targets.shape)


def critical_z(tests: int) -> float:
    """The one-sided critical value, with Bonferroni's correction for this many tests."""
    return float(-special.ndtri(_FAMILYWISE_ERROR / max(tests, 1)))


def ridge(rows: int, penalty: float, *, intercept: bool = True) -> Ridge:
    # One-hot inputs are collinear, so the penalty must outgrow the rounding of float32 sums.
    return Ridge(alpha=penalty + 3e-6 * rows, fit_intercept=intercept)


def residuals(targets: Matrix, inputs: Matrix, weight: Matrix | None = None) -> Matrix:
    """The targets, less their linear regression on the inputs."""
    fitted = ridge(len(inputs), 0.01).fit(inputs, targets, sample_weight=weight).predict(inputs)
    return np.asarray(targets - fitted.reshape(targets.shape), np.float32)


def centered(values: Matrix) -> Matrix:
    return np.asarray(values - values.mean(axis=0, dtype=np.float64), np.float32)


def standardized(values: Matrix) -> Matrix:
    """Columns of mean 0 and variance 1. A constant one becomes 0."""
    std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0, dtype=np.float64), np.inf)
    return np.asarray((values - values.mean(axis=0, dtype=np.float64)) / std, np.float32)


def interactions(first: Matrix, second: Matrix) -> Matrix:
    """Each column of the first times each of the second."""
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)
