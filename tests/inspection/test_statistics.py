import numpy as np
import pytest

from reagent_lite.inspection.design import later_sums
from reagent_lite.inspection.models import Regressor, fitting
from reagent_lite.inspection.statistics import Sample


def test_a_weighted_mean_and_its_clustered_error_worked_by_hand():
    sample = Sample(cluster=np.array([0, 0, 3]), weight=np.array([1.0, 1.0, 2.0]))
    estimate = sample.estimate(np.array([[1.0], [3.0], [6.0]]))
    # Two clusters of equal weight, with means of 2 and 6.
    assert (*estimate.value, *estimate.standard_error) == pytest.approx((4, 2))


def test_later_sums_stop_at_the_end_of_the_episode():
    sums = later_sums(np.array([1.0, 2, 4, 8, 16]), steps_left=np.array([2, 1, 0, 1, 0]))
    assert sums.tolist() == [[2, 6], [4, 4], [0, 0], [16, 16], [0, 0]]


def test_the_regressor_learns_a_curve_and_predicts_as_its_scikit_learn_parts_do():
    inputs = np.random.default_rng(0).standard_normal((5_000, 3), dtype=np.float32)
    targets = np.column_stack([inputs[:, 0] * inputs[:, 1], inputs[:, 2]])
    with fitting():
        model = Regressor(seed=0).fit(inputs, targets, np.ones(5_000, np.float32), np.arange(5_000))
    parts = model.linear_.predict(inputs) + model.shrinkage_ * model.network_.predict(inputs)
    np.testing.assert_allclose(model.predict(inputs), parts, atol=1e-4)
    assert np.square(parts - targets).mean(axis=0).max() < 0.1  # a line would leave 1
