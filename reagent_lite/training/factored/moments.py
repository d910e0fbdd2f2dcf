"""From transitions to the normal equations of each part's regression. They add up over shards.

A row's residual from what usually follows its state is regressed on the contrast between its
action and the alternatives, as in the R-learner (Nie and Wager 2021). So an effect is measured by
the behavior policy's randomization, and not by which states tend to get which action.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from reagent_lite.training.batch import Batch
from reagent_lite.training.factored.network import PARTS, FactoredNetwork, Usual
from reagent_lite.training.transitions import TransitionTable

LATER = PARTS
"""A fourth outcome: the TD errors of the following steps, which test the value model."""

_TRACE_DECAY = 0.9  # the lambda of TD(lambda), over which those errors are summed
_CHUNK = 8192  # states or candidates at once


class Moments:
    """Sums over rows, for each outcome. D is the number of coefficients.

    They are in this order: each state term times each action term, then the behavior policy's
    probability, then the ensemble's prediction.
    """

    def __init__(self, network: FactoredNetwork) -> None:
        size = network.used_terms * network.model.terms + 2
        zeros = network.coefficients.double().new_zeros
        self.gram = zeros(PARTS + 1, size, size)
        """The weighted products of the regressors."""
        self.cross = zeros(PARTS + 1, size)
        """The weighted products of the regressors and the residual."""
        self.variance = zeros(PARTS + 1, size)
        """The squares of those products, which estimate the variance of `cross`."""

    def add(self, rows: "Rows", contrast: "Contrast") -> None:
        # Rows that took the usual action are many and add little to the Gram matrix, which is the
        # costly sum. A sample of them serves there, weighted to stand for all.
        leverage = contrast.weight * contrast.size
        keep_probability = (2 * leverage / leverage.mean().clamp(min=1e-12)).clamp(max=1)
        kept = torch.nonzero(torch.rand_like(leverage) < keep_probability)[:, 0]
        products = (rows.terms[kept, :, None] * contrast.terms[kept, None]).flatten(1)
        for outcome in range(rows.residual.shape[1]):
            predicted = contrast.predicted[:, min(outcome, PARTS - 1)]
            others = torch.stack([contrast.behavior, predicted], dim=1)
            weight = rows.weight[:, outcome] * contrast.weight
            design = torch.cat([products, others[kept]], dim=1)
            self.gram[outcome] += (design * (weight / keep_probability)[kept, None]).T @ design
            score = (weight * rows.residual[:, outcome])[:, None]
            for total, power in ((self.cross, 1), (self.variance, 2)):
                total[outcome, :-2] += (
                    rows.terms.T**power @ (score * contrast.terms) ** power
                ).flatten()
                total[outcome, -2:] += ((score * others) ** power).sum(0)


class Rows(NamedTuple):
    modifiers: Tensor
    """[B, width]: what the terms are made of."""
    terms: Tensor
    """[B, state terms]"""
    residual: Tensor
    """[B, outcomes]"""
    weight: Tensor
    """[B, outcomes]"""


class Contrast(NamedTuple):
    """The logged action's regressors, minus their mean under a reference policy."""

    terms: Tensor
    """[B, action terms]"""
    behavior: Tensor
    """[B]"""
    predicted: Tensor
    """[B, parts]"""
    size: Tensor
    """[B]: the squared distance from the logged action to the reference policy."""
    weight: Tensor
    """[B]: the importance weight toward the reference policy."""


def regression_rows(
    network: FactoredNetwork, table: TransitionTable, chosen: Tensor | None = None
) -> Iterator[tuple[Rows, Contrast, Contrast]]:
    """The chosen rows, or all, a few at a time, with their contrasts for two regressions.

    The direct one contrasts an action with the behavior policy, and is the more precise. The
    weighted one contrasts it with a uniform policy, by inverse propensity weights. That is the
    weighted least-squares form of the doubly robust estimator: it is right if the propensities are,
    even where the behavior policy drifted or acted on something that the state does not show.
    """
    residual, weight = _residuals(network, table)
    model = network.model
    for rows in chunks(table, chosen):
        batch = Batch(table, rows)
        observations, count = batch.observations, len(rows)
        features, candidates = network.encode(observations.state), observations.ragged_candidates()
        outputs, predicted = model.of_all_actions(features, candidates)
        outputs = _held_out(outputs, batch.fold)
        predicted = _held_out(predicted, model.to_actions(batch.fold, candidates))
        behavior = network.behavior_probabilities(features, candidates)
        modifiers = network.modifiers(features, outputs)
        terms = network.state_terms(modifiers)[:, : network.used_terms]

        references = _references(
            model.padded(behavior, candidates), batch, network.least_probability
        )
        contrasts = []
        for difference, ratio in references:
            signed = model.unpadded(difference, candidates)
            contrast = Contrast(
                model.combine_terms(signed, candidates, count),
                model.total(signed * behavior, candidates, count),
                model.total(signed[..., None] * predicted, candidates, count),
                difference.square().sum(1),
                ratio,
            )
            contrasts.append(contrast)
        yield Rows(modifiers, terms, residual[rows], weight[rows]), contrasts[0], contrasts[1]


def chunks(table: TransitionTable, rows: Tensor | None = None) -> Iterator[Tensor]:
    """These row indices, or all, a few at a time."""
    if rows is None:
        rows = torch.arange(len(table), device=table.reward.device)
    size, candidates = _CHUNK, table.observations.candidates
    if candidates is not None:
        size = max(1, 2 * _CHUNK * len(candidates.counts) // len(candidates.features))
    yield from rows.split(size)


def _references(
    behavior: Tensor, batch: Batch, least_probability: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """For both regressions: the logged action minus the reference [B, K], and the weight [B]."""
    logged = one_hot(batch.action, behavior.shape[1]).float()
    estimated = (behavior * logged).sum(1) / behavior.sum(1)
    propensity = batch.propensity.where(batch.propensity.isfinite(), estimated)
    # The model only divides what the logged propensity leaves among the other actions. Otherwise,
    # where the model is unsure, a row that followed a rule would pass for an experiment.
    others = behavior * (1 - logged)
    others_total = others.sum(1, keepdim=True)
    randomized = (propensity < 1) & (others_total[:, 0] > 0)
    direct = (1 - propensity[:, None]) * (logged - others / others_total.clamp(min=1e-30))

    supported = (behavior >= least_probability).float().maximum(logged)
    count = supported.sum(1)
    return [
        (direct, randomized.float()),
        (logged - supported / count[:, None], randomized / (count * propensity)),
    ]


def _residuals(network: FactoredNetwork, table: TransitionTable) -> tuple[Tensor, Tensor]:
    """[R, outcomes] each: how a row differs from what usually follows its state, and its weight."""
    outputs, next_outputs = [], []
    for rows in chunks(table):
        batch = Batch(table, rows)
        outputs.append(_state_outputs(network, batch.observations.state, batch.fold))
        if network.is_sequential:
            next_outputs.append(_state_outputs(network, batch.next_observations.state, batch.fold))
    usual: Usual = network.usual(torch.cat(outputs))
    discount = table.discount
    reward = table.reward + network.offset * (1 - discount)
    outcomes = [(reward - usual.reward, torch.ones_like(reward))]
    if network.is_sequential:
        next_value = network.usual(torch.cat(next_outputs)).value
        variance = usual.ending * (1 - usual.ending)
        outcomes += [
            ((1 - discount - usual.ending) / variance, variance),  # a Newton step in the logit
            (next_value - usual.next_value, discount),
            _later_errors(table, reward + discount * next_value - usual.value),
        ]
    residual, weight = (torch.stack(each, dim=1) for each in zip(*outcomes, strict=True))
    if table.sample_weight is not None:
        weight = weight * table.sample_weight[:, None]
    return residual, weight


def _later_errors(table: TransitionTable, td_error: Tensor) -> tuple[Tensor, Tensor]:
    """The decaying sum of the TD errors after each row, and its weight: 0 if there are none."""
    next_row = torch.searchsorted(table.start, table.end).clamp_(max=len(table) - 1)
    weight = table.discount * (table.start[next_row] == table.end)
    total, factor, ahead = td_error, _TRACE_DECAY * weight, next_row
    while factor.max() > 1e-3:  # each pass doubles the number of steps that are summed
        total, factor, ahead = total + factor * total[ahead], factor * factor[ahead], ahead[ahead]
    return total[next_row], weight


def _state_outputs(network: FactoredNetwork, state: Tensor, fold: Tensor) -> Tensor:
    return _held_out(network.model.of_state(network.encode(state)), fold)


def _held_out(outputs: Tensor, fold: Tensor) -> Tensor:
    """Of all members' outputs [M, ..., n], those of the member that did not train on the row."""
    return outputs.gather(0, fold[None, ..., None].expand(1, *outputs.shape[1:]))[0]
