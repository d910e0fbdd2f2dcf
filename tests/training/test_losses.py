"""Each target and loss on small arrays, with the expected values worked out by hand."""

from math import inf, log

import numpy as np
import torch
from torch import tensor

from reagent_lite.training import losses


def assert_equal(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-6)


def test_the_td_target_discounts_each_row_and_stops_at_an_ending():
    reward, discount = tensor([1.0, -2.0, 3.0]), tensor([0.5, 0.0, 0.25])
    next_value = tensor([[10.0, 20.0], [30.0, 40.0], [-4.0, 8.0]])
    assert_equal(losses.td_target(reward, discount, next_value), [[6, 11], [-2, -2], [2, 5]])
    assert_equal(losses.td_target(reward, discount, tensor([0.0, 4.0])), [[1, 3], [-2, -2], [3, 4]])


def test_the_squared_error_is_averaged_over_the_critics():
    target = tensor([[1.0], [-1.0]])
    assert_equal(losses.squared_error(tensor([[4.0], [-3.0]]), target), [9, 4])
    assert_equal(losses.squared_error(tensor([[4.0, 0.0], [-1.0, 1.0]]), target), [5, 2])


def test_c51_splits_mass_between_neighbors_and_keeps_it_on_an_atom():
    support, probabilities = torch.arange(5.0), tensor([[0.0, 0.5, 0.0, 0.0, 0.5]]).expand(3, -1)
    atoms = losses.td_target(tensor([0.25, 2.0, 3.0]), tensor([0.5, 0.0, 1.0]), support)
    expected = [[0.125, 0.375, 0.375, 0.125, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]]
    assert_equal(losses.categorical_projection(atoms, probabilities, 0, 4), expected)


def test_c51_clips_at_both_ends_of_a_support_that_does_not_start_at_zero():
    # On the support -2, 0, 2: the atom at 1.5 gives a quarter of its 0.4 to 0.
    atoms, probabilities = tensor([[-9.0, 1.5, 9.0]]), tensor([[0.1, 0.4, 0.5]])
    assert_equal(losses.categorical_projection(atoms, probabilities, -2, 2), [[0.1, 0.1, 0.8]])


def test_the_categorical_loss_is_the_cross_entropy():
    logits = tensor([[1.0, 1.0, 2.0], [5.0, 5.0, 10.0]]).log()  # 1/4, 1/4, 1/2
    target = tensor([[0.5, 0.0, 0.5], [0.0, 0.0, 1.0]])
    assert_equal(losses.categorical_loss(logits, target), [1.5 * log(2), log(2)])


def test_the_quantile_loss_weights_each_side_by_the_fraction():
    # Quantile 0 at 0.25 is 1 and 5 too low: 0.25 * (0.95 + 4.95) = 1.475.
    # Quantile 2 at 0.75 is 1 too high and 3 too low: 0.25 * 0.95 + 0.75 * 2.95 = 2.45.
    # The means are 1 and 3.
    loss = losses.quantile_loss(tensor([[0.0, 2.0]]), tensor([[1.0, 5.0]]), tensor([0.25, 0.75]))
    assert_equal(loss, [(1.475 + 2.45) / 4 + 4])


def test_the_quantile_loss_is_quadratic_near_zero_and_takes_fractions_by_row():
    # An error of 0.04 costs 0.04^2 / (2 * 0.1) = 0.008.
    loss = losses.quantile_loss(
        torch.zeros(2, 1), tensor([[0.04], [-0.04]]), tensor([[0.1], [0.7]])
    )
    assert_equal(loss, [0.1 * 0.008 + 0.0016, 0.3 * 0.008 + 0.0016])


def test_the_quantile_loss_is_least_at_the_quantiles():
    samples, fractions = torch.linspace(-4, 4, 401)[None], tensor([0.125, 0.375, 0.625, 0.875])
    quantiles = torch.zeros(1, 4, requires_grad=True)
    for _ in range(300):
        loss = losses.quantile_loss(quantiles, samples, fractions).sum()
        quantiles.data -= torch.autograd.grad(loss, quantiles)[0]
    np.testing.assert_allclose(quantiles.detach()[0], [-3, -1, 1, 3], atol=0.1)


def test_the_imitation_loss_and_the_cql_penalty_leave_out_masked_actions():
    scores, action = tensor([[0.0, log(3), -inf], [log(2), log(2), log(4)]]), tensor([0, 2])
    assert_equal(losses.imitation_loss(scores, action), [log(4), log(2)])
    assert_equal(losses.cql_penalty(scores + 1, action), [log(4), log(2)])


def test_the_sampled_cql_penalty_includes_the_logged_action():
    # exp(Q) of the first critic: logged 1, others 3 and 4. Of the second: logged 2, others 1 and 1.
    logged, sampled = tensor([[1.0, 2.0]]).log(), tensor([[[3.0, 1.0]], [[4.0, 1.0]]]).log()
    assert_equal(losses.sampled_cql_penalty(logged, sampled), [(log(8) + log(2)) / 2])


def test_the_behavior_cloning_loss_is_the_mean_squared_distance():
    assert_equal(losses.behavior_cloning_loss(tensor([[1.0, 0.5]]), tensor([[-1.0, 0.0]])), [2.125])


def test_only_saturated_outputs_are_penalized():
    assert_equal(losses.saturation_penalty(tensor([[2.5, -1.0], [3.5, -4.5]])), [0, 2.5])


def test_the_temperature_rises_only_while_the_entropy_is_below_its_target():
    log_temperature = torch.full((2,), 0.5, requires_grad=True)
    log_density = tensor([3.0, -2.0], requires_grad=True)  # entropies of -3 and 2
    loss = losses.temperature_loss(log_temperature, log_density, target_entropy=-1)
    assert_equal(loss, [-1, 1.5])
    loss.sum().backward()
    assert_equal(log_temperature.grad, [-2, 3])
    assert log_density.grad is None
