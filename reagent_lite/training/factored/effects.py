"""Estimating each action's effect on each part of Q, and how boldly the policy may act on them."""

import logging
from collections.abc import Iterable

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from reagent_lite.arrays import Floats
from reagent_lite.training.batch import Batch
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.factored.horseshoe import sample_posterior
from reagent_lite.training.factored.moments import LATER, Moments, chunks, regression_rows
from reagent_lite.training.factored.network import DRAWS, NEXT_VALUE, PARTS, FactoredNetwork
from reagent_lite.training.factored.search import choose_products
from reagent_lite.training.transitions import TransitionTable

_log = logging.getLogger(__name__)
_SAMPLE_ROWS = 8192
_PLAUSIBLE_EFFECT = 0.1  # of one decision, as a share of the rewards' root mean square
_PREDICTION_SLOPE = 0.7  # the prior deviation of the slope on the ensemble's prediction
_CONFOUNDING_LEVEL = 0.01
_GAIN_LEVEL = 0.9
_CAUTIONS = (2.5, 1.0, 0.5, 0.25)


@torch.no_grad()
def fit_effects(
    network: FactoredNetwork,
    resident: TransitionTable,
    tables: Iterable[TransitionTable],
    group: ProcessGroup,
) -> None:
    """Fill the network's buffers. Every rank must call this, and all end with rank 0's.

    Args:
        network: A trained network.
        resident: Rows that are in memory, of which a sample is used.
        tables: All of this rank's rows.
        group: The ranks.
    """
    rows = torch.randperm(len(resident), device=resident.reward.device)[:_SAMPLE_ROWS]
    exchange_rates = _fit_terms(network, resident, rows)
    if group.is_main:
        choose_products(network, resident)
    _broadcast_buffers(network, group)
    direct, weighted = Moments(network), Moments(network)
    for table in tables:
        for chunk, direct_contrast, weighted_contrast in regression_rows(network, table):
            direct.add(chunk, direct_contrast)
            weighted.add(chunk, weighted_contrast)
    for moments in (direct, weighted):
        for total in vars(moments).values():
            group.all_reduce(total)

    if group.is_main:
        reward_size = float(np.hypot(network.reward_mean, network.reward_size))
        plausible = _PLAUSIBLE_EFFECT * reward_size / exchange_rates.clamp(min=1e-9).cpu().numpy()
        regressions = _Regressions(network, plausible)
        posterior = torch.from_numpy(regressions.solve(direct, weighted)).transpose(1, 2)
        coefficients = posterior[:, :-2].unflatten(1, (-1, network.model.terms))
        network.coefficients.zero_()[:, : coefficients.shape[1]] = coefficients
        network.slopes.copy_(posterior[:, -2:].transpose(0, 1))
        network.caution.fill_(_choose_caution(network, resident, rows))
    _broadcast_buffers(network, group)


def _fit_terms(network: FactoredNetwork, table: TransitionTable, rows: Tensor) -> Tensor:
    """Choose the regressions' terms. Returns [parts], the usual size of each exchange rate."""
    batch = Batch(table, rows)
    features = network.encode(batch.observations.state)
    outputs = network.model.of_state(features).mean(0)
    network.basis.fit(network.modifiers(features, outputs), network.modifier_importance())
    network.products.scale.zero_()  # those of an earlier run
    network.model.fit_terms(
        Batch(table, next(chunks(table, rows))).observations.ragged_candidates()
    )
    # Well below the least propensity, since the model of the behavior policy is rough down there.
    logged = batch.propensity[batch.propensity.isfinite()]
    network.least_probability.fill_(float(logged.min()) / 30 if len(logged) else 1e-3)
    return network.usual(outputs).exchange_rates().abs().mean(0)


def _broadcast_buffers(network: FactoredNetwork, group: ProcessGroup) -> None:
    for buffer in network.buffers():
        group.broadcast(buffer)


class _Regressions:
    """The posterior of the effects, from the sums over all rows."""

    def __init__(self, network: FactoredNetwork, plausible: Floats) -> None:
        """`plausible` is [parts]: the size of an effect that would be no surprise."""
        self._parts = PARTS if network.is_sequential else 1
        self._plausible, self._part_sizes = plausible, network.part_sizes
        self._action_terms = network.model.terms
        self._rng = np.random.default_rng(int(torch.randint(2**31, ())))

    def solve(self, direct: Moments, weighted: Moments) -> Floats:
        """[parts, 1 + S, D]: the posterior mean and the draws of each part's coefficients."""
        posterior = np.zeros((PARTS, 1 + DRAWS, direct.cross.shape[1]))
        for part in range(self._parts):
            moments = weighted if self._weights_cost_little(direct, weighted, part) else direct
            posterior[part] = self._sample(moments, part)
            if moments is direct and self._is_confounded(posterior[part, 0], weighted, part):
                _log.info("The propensities depend on more than the state, so they weight the fit.")
                moments = weighted
                posterior[part] = self._sample(moments, part)
            if part == NEXT_VALUE:
                posterior[part] *= self._realized_share(posterior[part, 0], moments)[:, None]
        return posterior

    def _likelihood(self, moments: Moments, outcome: int) -> tuple[Floats, Floats]:
        """The precision matrix and the score. The noise is measured on the actions' own terms."""
        gram, cross, variance = (each[outcome].cpu().numpy() for each in vars(moments).values())
        own = slice(self._action_terms)
        noise = max(variance[own].sum() / (gram.diagonal()[own].sum() or 1.0), 1e-12)
        return gram / noise, cross / noise

    def _weights_cost_little(self, direct: Moments, weighted: Moments, part: int) -> bool:
        direct_precision, weighted_precision = (
            self._likelihood(each, part)[0].diagonal()[: self._action_terms].sum()
            for each in (direct, weighted)
        )
        return bool(weighted_precision > 0.9 * direct_precision)

    def _is_confounded(self, mean: Floats, weighted: Moments, part: int) -> bool:
        """Whether the doubly robust scores contradict these coefficients: a Hausman test."""
        gram, cross, variance = (each[part].cpu().numpy() for each in vars(weighted).values())
        tested = variance > 0
        errors = np.abs(cross - gram @ mean)[tested] / np.sqrt(variance[tested])
        return bool(tested.any() and errors.max() > -ndtri(_CONFOUNDING_LEVEL / 2 / len(errors)))

    def _sample(self, moments: Moments, part: int, *, with_prediction: bool = True) -> Floats:
        precision, score = self._likelihood(moments, part)
        information, index = precision.diagonal(), np.arange(len(score))
        is_prediction = index == len(score) - 1
        is_interaction = (index >= self._action_terms) & (index < len(score) - 2)
        used = (information > 0) & (with_prediction | ~is_prediction)
        posterior = np.zeros((1 + DRAWS, len(score)))
        if not used[: self._action_terms].any():  # the behavior policy never randomized
            return posterior
        # About one standard error, but in a noisy part no more than an effect can plausibly be.
        usual_information = information[: self._action_terms][used[: self._action_terms]].mean()
        scale = (usual_information + self._plausible[part] ** -2) ** -0.5
        prior_scale = np.where(is_prediction, _PREDICTION_SLOPE * self._part_sizes[part], scale)
        posterior[:, used] = sample_posterior(
            precision[np.ix_(used, used)],
            score[used],
            prior_scale=prior_scale[used],
            sparse=~is_prediction[used],
            pooled=is_interaction[used],
            draws=DRAWS,
            rng=self._rng,
        )
        # Predictions that are all noise correlate negatively with the folds that they left out.
        if posterior[0, -1] < 0:
            return self._sample(moments, part, with_prediction=False)
        return posterior

    def _realized_share(self, mean: Floats, moments: Moments) -> Floats:
        """[1 + S]: the posterior of how much of the effect on the next value is real, from 0 to 1.

        The value model is fitted on observational data. If a rule gives discounts to unhappy
        customers, then past discounts predict a low value without causing it. The TD errors that
        follow a randomized discount then take back what the next value seemed to lose.
        """
        precision, score = self._likelihood(moments, LATER)
        share = np.linspace(0, 1, 101)
        missing = share - 1
        log_likelihood = missing * (mean @ score) - missing**2 * (mean @ precision @ mean) / 2
        probability = np.exp(log_likelihood - log_likelihood.max())
        probability /= probability.sum()
        quantiles = (np.arange(DRAWS) + 0.5) / DRAWS
        draws = share[np.searchsorted(probability.cumsum(), quantiles)]
        return np.append(probability @ share, self._rng.permutation(draws))


def _choose_caution(network: FactoredNetwork, table: TransitionTable, rows: Tensor) -> float:
    """The caution whose policy gains most over the most cautious one, less one standard error.

    Errors that differ between states average out of a policy's gain, and shared ones do not. So
    this is bold where many departures are each likely to pay, and timid where all share one guess.
    """
    model, gains = network.model, network.coefficients.new_zeros(len(_CAUTIONS), 1 + DRAWS)
    for chunk in chunks(table, rows):
        batch = Batch(table, chunk)
        observations = batch.observations
        candidates = observations.ragged_candidates()
        advantages = network.advantages(network.encode(observations.state), candidates)
        possible = model.padded(torch.ones_like(advantages.behavior), candidates) > 0
        weight = 1.0 if table.sample_weight is None else table.sample_weight[chunk, None]
        for index, caution in enumerate(_CAUTIONS):
            bounds = model.padded(network.lower_bounds(advantages, candidates, caution), candidates)
            best = bounds.where(possible, -torch.inf).argmax(1, keepdim=True)
            chosen = model.unpadded(torch.zeros_like(bounds).scatter_(1, best, weight), candidates)
            gains[index] += (chosen[..., None] * advantages.draws).flatten(0, -2).sum(0)
    gains = gains - gains[0]
    gain, error = gains[:, 0], gains[:, 1:].std(1)
    # Noise always shows some gain, so one that is in doubt is no reason to leave the rule.
    is_credible = gain >= ndtri(_GAIN_LEVEL) * error
    return _CAUTIONS[int((gain - error).where(is_credible, -torch.inf).argmax())]
