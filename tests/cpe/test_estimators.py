import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from reagent_lite.arrays import offsets_of, take_groups
from reagent_lite.cpe import estimators, intervals
from reagent_lite.cpe.intervals import Estimate, bounds, standard_error
from reagent_lite.cpe.samples import Bootstrap, Sample, Values
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories

WEIGHTED = estimators.ips, estimators.wips, estimators.dr, estimators.wdr


def weights_of(lengths, ratios, gamma, sample_weight=None):
    offsets, discount = offsets_of(np.array(lengths)), np.full(sum(lengths), gamma)
    with np.errstate(divide="ignore"):
        log_ratio = np.log(np.array(ratios, dtype=float))
    return ImportanceWeights(Trajectories.of(offsets, discount, sample_weight), log_ratio)


def values_of(q, v, tail=None):
    """`tail` is the bootstrap value of each episode."""
    bootstrap = None
    if tail is not None:
        truncated = np.ones(len(tail), dtype=bool)
        bootstrap = Bootstrap(truncated, np.array(tail, float), np.zeros(len(q)), aggregated=False)
    return Values(np.array(q, float), np.array(v, float), bootstrap=bootstrap)


def sample_of(weights, reward, values=None):
    return Sample(weights.trajectories, np.asarray(reward, float), weights, values)


def mean(values):
    return intervals.mean(values, np.ones(len(values)))


class TestByHand:
    """Episodes of two steps and of one. The weights are (2, 1) and (0.5); gamma is a half."""

    weights = weights_of([2, 1], [2, 0.5, 0.5], 0.5)
    reward = np.array([1.0, 4.0, 2.0])
    sample = sample_of(weights, reward, values_of(q=[2, 3, 1], v=[1, 2, 3]))

    def test_logged(self):
        assert estimators.logged(self.sample).value == approx(2.5)

    def test_dm(self):
        assert estimators.dm(self.sample).value == 2

    def test_ips(self):
        # (2 * 1 + 0.5 * 1 * 4 + 0.5 * 2) / 2
        assert estimators.ips(self.sample).value == approx(2.5)

    def test_wips(self):
        expected = (2 * 1 + 0.5 * 2) / 2.5 + 0.5 * (1 * 4) / 1.5
        assert estimators.wips(self.sample).value == approx(expected)

    def test_dr(self):
        # The residuals are 1 + 0.5 * 2 - 2 = 0, then 4 - 3 = 1; and 2 - 1 = 1.
        expected = (1 + 2 * 0 + 0.5 * 1 * 1 + 3 + 0.5 * 1) / 2
        assert estimators.dr(self.sample).value == approx(expected)

    def test_wdr(self):
        expected = 2 + (2 * 0 + 0.5 * 1) / 2.5 + 0.5 * (1 * 1) / 1.5
        assert estimators.wdr(self.sample).value == approx(expected)

    def test_a_tail_is_weighted_and_discounted_like_the_last_row(self):
        cut = replace(self.sample, values=values_of([2, 3, 1], [1, 2, 3], tail=[8, 0]))
        assert estimators.ips(cut).value == approx(2.5 + 0.5 * 8 / 2)
        assert estimators.logged(cut).value == approx(4.5)

    def test_one_step(self):
        found = estimators.estimate_one_step(self.sample)
        assert found["ips"].value == approx((2 + 2 + 1) / 3)
        assert found["snips"].value == approx((2 + 2 + 1) / 3.0)
        assert found["dr"].value == approx((6 + 2 * -1 + 0.5 * 1 + 0.5 * 1) / 3)

    def test_snips_does_not_depend_on_the_scale_of_the_weights(self):
        doubled = weights_of([2, 1], [4, 1, 1], 0.5)
        found = estimators.estimate_one_step(sample_of(doubled, self.reward))
        assert (found["ips"].value, found["snips"].value) == approx((10 / 3, 5 / 3))

    def test_corrected_dm(self):
        values = replace(self.sample.values, density_ratio=np.array([7.0, 3, 0.5]))
        found = estimators.corrected_dm(replace(self.sample, values=values))
        assert found.value == approx(2 + (7 * 0 + 3 * 1 + 0.5 * 1) / 2)

    def test_effective_sample_size(self):
        assert self.weights.effective_sample_size == approx(1.5**2 / 1.25)


def test_a_finished_episode_keeps_its_weight():
    weights = weights_of([1] * 9 + [10], np.ones(19), 1.0)
    sample = sample_of(weights, np.ones(19), values_of(*np.zeros((2, 19))))
    for estimator in WEIGHTED:
        assert estimator(sample).value == approx(1.9)


def test_estimators_are_exact_on_every_path_in_its_true_proportion():
    """A fair coin logs three steps. The reward counts the heads so far; the model is junk."""
    paths = np.array(list(itertools.product([0, 1], repeat=3)))
    weights = weights_of([3] * 8, np.where(paths, 0.8, 0.2).ravel() / 0.5, 0.9)
    reward = paths.cumsum(axis=1).ravel().astype(float)
    junk = np.random.default_rng(0).normal(size=(3, 2)) * 10
    values = values_of(
        junk[np.arange(3), paths].ravel(), np.tile(junk @ [0.2, 0.8], 8), np.zeros(8)
    )
    truth = 0.8 + 0.9 * 1.6 + 0.81 * 2.4
    for estimator in WEIGHTED:
        assert estimator(sample_of(weights, reward, values)).value == approx(truth)


def random_case(lengths, seed, spread=0.5):
    rng, rows = np.random.default_rng(seed), sum(lengths)
    ratios = rng.lognormal(0, spread, rows) * (rng.random(rows) > 0.1 * spread)
    values = values_of(*rng.normal(size=(2, rows)), rng.normal(size=len(lengths)))
    return weights_of(lengths, ratios, 0.9), rng.normal(size=rows), values


@given(st.lists(st.integers(1, 8), min_size=1, max_size=8), st.integers(0, 1000))
def test_wdr_equals_the_papers_formula_on_padded_arrays(lengths, seed):
    weights, reward, values = random_case(lengths, seed)
    steps = weights.trajectories

    def padded(flat, fill=0.0):
        table = np.full((len(lengths), max(lengths)), fill)
        table[steps.episode, steps.step] = flat
        return table

    paid = reward.copy()
    paid[steps.last] += values.bootstrap.value
    now = padded(np.exp(weights.log_ratio), 1.0).cumprod(axis=1)
    now /= np.where(now.sum(axis=0) > 0, now.sum(axis=0), 1)
    before = np.column_stack([np.full(len(lengths), 1 / len(lengths)), now[:, :-1]])
    terms = now * (padded(paid) - padded(values.q)) + before * padded(values.v)
    expected = terms.sum(axis=0) @ 0.9 ** np.arange(max(lengths))
    assert estimators.wdr(sample_of(weights, reward, values)).value == approx(expected, abs=1e-9)


def test_influence_is_what_leaving_an_episode_out_does():
    lengths = np.random.default_rng(0).integers(1, 6, 400)
    weights, reward, values = random_case(list(lengths), 1, spread=0.2)
    reward += 3  # so that finished episodes matter to the later steps' means
    whole = estimators.wdr(sample_of(weights, reward, values))
    for episode in range(0, 400, 40):
        rows, others = weights.trajectories.episode != episode, np.arange(400) != episode
        without = sample_of(
            weights_of(list(lengths[others]), np.exp(weights.log_ratio[rows]), 0.9),
            reward[rows],
            values_of(values.q[rows], values.v[rows], values.bootstrap.value[others]),
        )
        assert whole.influence[episode] == approx(
            whole.value - estimators.wdr(without).value, abs=2e-4
        )


def test_weights_beyond_float64_leave_the_weighted_estimators_in_range():
    weights = weights_of([2000, 2000, 3], [10.0] * 2000 + [0.1] * 2000 + [1.0] * 3, 0.99)
    sample = sample_of(weights, np.ones(4003), values_of(*np.zeros((2, 4003))))
    assert 90 < estimators.wips(sample).value <= 100
    assert np.isfinite(estimators.wdr(sample).influence).all()
    assert not np.isfinite(estimators.ips(sample).value)


def test_a_zero_weight_stays_within_its_episode():
    weights = weights_of([3, 2], [2, 0, 5, 3, 2], 1.0)
    assert weights.cumulative == approx([2, 0, 0, 3, 6])


def test_the_least_on_the_simplex():
    assert estimators.minimize_on_simplex(np.diag([1.0, 3.0])) == approx([0.75, 0.25])
    # Without the bound, a negative share of the second would hedge the first.
    assert estimators.minimize_on_simplex(np.array([[1.0, 2], [2, 5]])) == approx([1, 0])
    # Biases of one sign do not cancel, as they would seem to without the outer product.
    bias = np.array([1.0, 1, 0])
    blend = estimators.minimize_on_simplex(np.diag([0.0, 0, 1]) + np.outer(bias, bias))
    assert blend[2] == approx(0.5)


@pytest.mark.parametrize(("model", "follows"), [(0.0, "dm"), (5.0, "wdr")])
def test_magic_follows_a_good_model_and_leaves_a_bad_one(model, follows):
    rng = np.random.default_rng(3)
    weights = weights_of([1] * 4000, rng.choice([0.5, 1.5], 4000), 1.0)
    reward = rng.normal(size=4000)
    reward -= weights.normalized @ reward - 0.005  # WDR is 0.005, well within its own error
    values = values_of(*np.full((2, 4000), model), np.zeros(4000))
    found = estimators.magic(sample_of(weights, reward, values))
    assert found.value == approx({"dm": 0.0, "wdr": 0.005}[follows], abs=1e-3)


@pytest.mark.parametrize("lengths", [[1], [4], [2, 1, 3]])
def test_magic_on_next_to_no_episodes(lengths):
    assert np.isfinite(estimators.magic(sample_of(*random_case(lengths, 0))).value)


def test_the_interval_of_a_symmetric_mean_is_students():
    low, high = bounds(mean(np.array([1.0, 2, 3, 4, 5])), np.arange(5))
    assert (low, high) == approx((3 - 1.9632, 3 + 1.9632), abs=1e-3)


def test_copies_within_a_unit_add_no_certainty():
    values = np.random.default_rng(0).normal(size=100)
    once = standard_error(mean(values), np.arange(100))
    assert standard_error(mean(values.repeat(9)), np.arange(100).repeat(9)) == approx(once)


def test_a_difference_is_paired():
    values = np.random.default_rng(0).normal(size=100)
    lift = mean(values + 1) - mean(values)
    assert isinstance(lift, Estimate)
    assert bounds(lift, np.arange(100)) == approx((1, 1))


def test_intervals_cover_with_rare_rewards_and_heavy_weights():
    rng, rows, rate = np.random.default_rng(0), 3000, 0.01
    behavior = np.array([0.8, 0.15, 0.04, 0.007, 0.003])
    covered, normal, widths = 0, 0, []
    for _ in range(200):
        weights = weights_of([1] * rows, 0.2 / rng.choice(behavior, rows, p=behavior), 0.0)
        found = estimators.wips(sample_of(weights, rng.random(rows) < rate))
        low, high = bounds(found, np.arange(rows))
        covered += low <= rate <= high
        widths.append(high - low)
        normal += abs(found.value - rate) <= 1.96 * np.linalg.norm(found.influence)
    assert normal < 170 and covered >= 186
    exact_error = np.sqrt(rate * (1 - rate) * (0.04 / behavior).sum() / rows)
    assert np.median(widths) < 1.5 * 3.92 * exact_error


def test_a_sampling_weight_counts_as_that_many_copies_of_the_episode():
    lengths, copies = np.array([3, 1, 4, 2]), np.array([1, 3, 2, 5])
    weights, reward, values = random_case(list(lengths), 2)
    ratios, episodes = np.exp(weights.log_ratio), np.arange(4).repeat(copies)
    rows, _ = take_groups(offsets_of(lengths), episodes)
    weighted = sample_of(weights_of(lengths, ratios, 0.9, 1.0 * copies), reward, values)
    repeated = sample_of(
        weights_of(lengths[episodes], ratios[rows], 0.9),
        reward[rows],
        values_of(values.q[rows], values.v[rows], values.bootstrap.value[episodes]),
    )
    for estimator in (estimators.logged, estimators.dm, *WEIGHTED):
        assert estimator(weighted).value == approx(estimator(repeated).value)
    weighted, repeated = (
        replace(each, values=replace(each.values, bootstrap=None)) for each in (weighted, repeated)
    )
    for name, found in estimators.estimate_one_step(weighted).items():
        assert found.value == approx(estimators.estimate_one_step(repeated)[name].value)


def test_the_interval_for_five_comparisons_is_students_at_99_percent():
    low, high = bounds(mean(np.array([1.0, 2, 3, 4, 5])), np.arange(5), comparisons=5)
    assert (low, high) == approx((3 - 4.604 * 0.5**0.5, 3 + 4.604 * 0.5**0.5), abs=1e-3)
