"""The regression behind every nuisance model, and a cross-fitted model of state and action."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from scipy.linalg import LinAlgWarning
from scipy.optimize import isotonic_regression
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupShuffleSplit
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from reagent_lite.arrays import Ints
from reagent_lite.inspection.design import Design, Targets
from reagent_lite.inspection.statistics import Matrix, Sample, centered, ridge

_UPDATES, _MAX_EPOCHS = 220, 12
_MAX_CALIBRATED = 300
_REFERENCE_ACTIONS = 10


@contextmanager
def fitting() -> Iterator[None]:
    """Fit on one thread, which is fastest at this size, and without scikit-learn's warnings."""
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the number of epochs is fixed
        warnings.simplefilter("ignore", LinAlgWarning)
        # MLPRegressor turns Ctrl+C into this warning, and carries on with a half-fitted network.
        warnings.filterwarnings("error", "Training interrupted")
        try:
            yield
        except UserWarning as warning:
            raise warning.__context__ or warning from None


class Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Ridge regression, plus a small network on its residuals, for many targets at once.

    The network's output for each target is shrunk by how well it holds on validation clusters,
    so on small or noisy logs the model falls back to the linear one.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, inputs: Matrix, targets: Matrix, sample_weight: Matrix, cluster: Ints) -> Self:
        self.linear_ = ridge(len(inputs), 5.0).fit(inputs, targets, sample_weight)
        residual = targets - self.linear_.predict(inputs).reshape(targets.shape)
        splitter = GroupShuffleSplit(1, test_size=1 / 8, random_state=self.seed)
        train, valid = next(splitter.split(inputs, groups=cluster))
        self.network_ = self._fit_network(inputs[train], residual[train], sample_weight[train])
        output = self.network_.predict(inputs[valid]).reshape(len(valid), -1)
        covariance = sample_weight[valid] @ (output * residual[valid])
        self.shrinkage_ = (covariance / (sample_weight[valid] @ output**2 + 1e-12)).clip(0, 1)
        coefficients = np.atleast_2d(self.linear_.coef_).T
        self.first_layer_ = np.hstack([coefficients, self.network_.coefs_[0]])
        return self

    def _fit_network(self, inputs: Matrix, targets: Matrix, weight: Matrix) -> MLPRegressor:
        rows = len(inputs)
        batch = min(512, rows // 16 + 16, rows)
        epochs = int(np.clip(round(_UPDATES * batch / rows), 1, _MAX_EPOCHS))
        network = MLPRegressor(
            hidden_layer_sizes=(48, 32),
            alpha=0.5,
            batch_size=batch,
            warm_start=True,
            random_state=self.seed,
        )
        if targets.shape[1] == 1:
            targets = targets[:, 0]
        # Its Adam has no schedule, so a second, short fit at a lower rate stands in for one.
        for rate, length in ((0.02, epochs), (0.002, max(epochs // 4, 1))):
            network.set_params(learning_rate_init=rate, max_iter=length)
            network.fit(inputs, targets, weight)
        return network

    def predict(self, inputs: Matrix) -> Matrix:
        return self.predict_from_first_layer(inputs @ self.first_layer_)

    def predict_from_first_layer(self, products: Matrix) -> Matrix:
        """The prediction from `inputs @ first_layer_`, which is cheap to update for one input."""
        linear, hidden = np.split(products, [len(self.shrinkage_)], axis=1)
        weights, biases = self.network_.coefs_, self.network_.intercepts_
        hidden = np.maximum(hidden + biases[0], 0)
        hidden = np.maximum(hidden @ weights[1] + biases[1], 0)
        network = hidden @ weights[2] + biases[2]
        return np.asarray(linear + self.linear_.intercept_ + self.shrinkage_ * network)


def predict_from_state(inputs: Matrix, targets: Matrix, sample: Sample, seed: int) -> Matrix:
    """Cross-fitted predictions, with an isotonic calibration of each column.

    A network smooths over a threshold. When the behavior policy and the reward share one, the two
    errors are correlated and look like an effect. Calibration restores the threshold.
    """
    predicted = sample.cross_predict(Regressor(seed), inputs, targets, cluster=sample.cluster)
    for _, rows in sample.folds.split():
        weight = sample.weight[rows]
        for column in range(min(targets.shape[1], _MAX_CALIBRATED)):
            _, level = np.unique(predicted[rows, column], return_inverse=True)
            totals = np.bincount(level, weight)
            means = np.bincount(level, weight * targets[rows, column]) / totals
            predicted[rows, column] = isotonic_regression(means, weights=totals).x[level]
    return predicted


class ActionModel:
    """A cross-fitted regression of targets on the state and the action (an S-learner).

    Every result has a row for each of `targets.rows`, from the fit that did not see that row.

    Attributes:
        baseline: The mean prediction over typical actions, which depends only on the state.
        effect: The predicted effect of the treatment residual. It is linear in that residual, so
            it too has mean zero in every state.
    """

    def __init__(
        self,
        design: Design,
        targets: Targets,
        actions: Matrix,
        treatment_residual: Matrix,
        seed: int,
    ) -> None:
        self.targets, rows, sample = targets, targets.rows, targets.sample
        actions = centered(actions[rows])
        self.inputs = np.hstack([design.inputs[rows], actions])
        self.prediction = np.empty_like(targets.values)
        self._folds = []
        for train, test in sample.folds.split():
            model = Regressor(seed).fit(
                self.inputs[train],
                targets.values[train],
                sample.weight[train],
                sample.cluster[train],
            )
            products = self.inputs[test] @ model.first_layer_
            self.prediction[test] = model.predict_from_first_layer(products)
            self._folds.append((model, test, products))
        self.residual = targets.values - self.prediction

        # In each state, fit a plane through the predictions at a few reference actions. For
        # discrete actions that are all among the references, the fit is exact.
        references, frequencies = _reference_actions(actions, seed)
        weights = treatment_residual[rows] @ np.linalg.pinv(centered(references), rtol=0.02)
        action_columns = np.arange(design.inputs.shape[1], self.inputs.shape[1])
        self.baseline, self.effect = self.prediction.copy(), np.zeros_like(self.prediction)
        for index, reference in enumerate(references):
            response = self.response(action_columns, reference - actions)
            self.baseline += frequencies[index] * response
            self.effect += weights[:, [index]] * response

    def response(self, columns: Ints, shift: Matrix) -> Matrix:
        """How the prediction changes when `shift` is added to these input columns."""
        shifted = np.empty_like(self.prediction)
        for model, rows, products in self._folds:
            update = np.dot(shift[rows], model.first_layer_[columns])
            shifted[rows] = model.predict_from_first_layer(products + update)
        return np.asarray(shifted - self.prediction)


def _reference_actions(actions: Matrix, seed: int) -> tuple[Matrix, Matrix]:
    """The first distinct actions in a random draw of rows, and their relative frequencies."""
    drawn = np.random.default_rng(seed).choice(actions, 1000)
    _, first, counts = np.unique(drawn, axis=0, return_index=True, return_counts=True)
    kept = np.argsort(first)[:_REFERENCE_ACTIONS]
    return drawn[first[kept]], (counts[kept] / counts[kept].sum()).astype(np.float32)
