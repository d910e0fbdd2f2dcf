"""Fitting a `Regression` to the logged actions, stopped early on held-out rows."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from reagent_lite.arrays import Bools, Floats
from reagent_lite.training.networks import DiscreteScorer, ParametricScorer
from reagent_lite.training.pricing import Regression

_BATCH_SIZE = 512
_UPDATES_PER_CHECK, _MAX_CHECKS, _PATIENCE = 50, 24, 3
_MAX_HELD_OUT = 20_000
_LEAST_GAIN = 1e-4  # of the targets' variance
_AVERAGING_RATE = 0.04
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.1


@dataclass(frozen=True)
class LoggedRows:
    """N rows, as the networks take them."""

    features: Tensor
    action: Tensor
    weight: Tensor
    held_out: Tensor
    """Whether a row only serves to stop the fit."""


def fit_regression(model: Regression, rows: LoggedRows, targets: Floats, usable: Bools) -> None:
    """Least squares on the `usable` rows' targets [N, outputs]."""
    values, is_usable = torch.from_numpy(targets).float(), torch.from_numpy(usable)
    train = torch.nonzero(is_usable & ~rows.held_out)[:, 0]
    held_out = torch.nonzero(is_usable & rows.held_out)[:, 0]
    if len(train) == 0 or len(held_out) == 0:
        train = held_out = torch.nonzero(is_usable)[:, 0]
    held_out = held_out[torch.randperm(len(held_out))[:_MAX_HELD_OUT]]
    model.center.copy_(values[train].mean(0))
    model.spread.copy_(values[train].std(0, correction=0))
    standardized = (values - model.center) / model.spread.where(model.spread > 0, 1)

    def squared_errors(scorer: DiscreteScorer | ParametricScorer, index: Tensor) -> Tensor:
        predicted = scorer.of_action(rows.features[index], rows.action[index])
        return (predicted - standardized[index]).square().mean(1)

    online, averaged = (copy.deepcopy(model.scorer) for _ in range(2))
    optimizer = torch.optim.AdamW(
        online.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    least_loss, checks_without_gain = torch.inf, 0
    for _ in range(_MAX_CHECKS):
        draws = _UPDATES_PER_CHECK * _BATCH_SIZE
        drawn = train[torch.multinomial(rows.weight[train], draws, replacement=True)]
        for batch in drawn.split(_BATCH_SIZE):
            optimizer.zero_grad()
            squared_errors(online, batch).mean().backward()
            optimizer.step()
            with torch.no_grad():
                for average, current in zip(
                    averaged.parameters(), online.parameters(), strict=True
                ):
                    average.lerp_(current, _AVERAGING_RATE)
        with torch.no_grad():
            weight = rows.weight[held_out]
            loss = float(squared_errors(averaged, held_out) @ weight / weight.sum())
        checks_without_gain = 0 if loss < least_loss - _LEAST_GAIN else checks_without_gain + 1
        if loss < least_loss:
            least_loss = loss
            model.scorer.load_state_dict(averaged.state_dict())
        if checks_without_gain == _PATIENCE:
            break
