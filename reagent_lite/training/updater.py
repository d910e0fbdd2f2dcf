"""The gradient update, the same for every algorithm.

Updates come in blocks. A block's rows are drawn, its targets computed and the averaged weights
moved once, so that each update is only a forward pass, a backward pass and one fused Adam call.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from reagent_lite.training.devices import Team
from reagent_lite.training.experience import Experience
from reagent_lite.training.learner import Learner
from reagent_lite.training.replay import Replay

_TARGET_ROWS = 2048  # states or candidates in one pass; more would fall out of the CPU's cache


def _flatten(network: nn.Module) -> Tensor:
    """Move the weights into one vector, so that Adam, averaging and all-reduce are one call."""
    parameters = list(network.parameters())
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, view in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = view.view_as(parameter)
    return flat


class Updater:
    def __init__(self, learner: Learner[Any], team: Team, share: float = 1.0) -> None:
        """`share` is this rank's part of all the training rows, and so of the gradient."""
        self.learner, self.recipe = learner.to(team.device), learner.recipe
        self.team, self.share = team, share
        self.step = 0
        self._parameters = list(learner.trained.parameters())
        weights = _flatten(learner.trained)
        self.tensors = {
            "trained": weights,
            "averaged": _flatten(learner.averaged),
            "momentum": torch.zeros_like(weights),
            "variance": torch.zeros_like(weights),
            "count": weights.new_zeros(()),
        }
        """All that an update changes. Each is changed in place, as a CUDA graph needs."""
        self._rate, self._progress = weights.new_zeros(()), weights.new_zeros(())
        self.losses = weights.new_zeros(2)
        """Sums over the blocks since it was last zeroed: of their mean loss, and of 1."""

    def run(self, replay: Replay, updates: int) -> None:
        """One block of updates."""
        self.schedule()
        self.block(replay, updates)
        self.step += updates

    def schedule(self) -> None:
        progress = min(1.0, self.step / self.recipe.steps)
        self._progress.fill_(progress)
        self._rate.fill_(self.recipe.learning_rate * (1 + math.cos(math.pi * progress)) / 2)

    def block(self, replay: Replay, updates: int) -> None:
        size = self.team.part_of(self.recipe.batch_size)
        rows, weights = replay.draw(updates, size, self._progress)
        errors = self.learn(replay.data, rows, weights)
        replay.reprioritize(rows.flatten(), errors)

    def learn(self, data: Experience, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """One update for each line of `rows` [updates, batch]. Returns each row's Bellman loss."""
        updates, size = rows.shape
        targets = self.targets(data, rows.flatten()).split(size)
        if weights is None:
            weights = torch.ones(rows.shape, device=rows.device)
        errors = []
        batches = zip(rows, targets, weights * (self.share / size), strict=True)
        for turn, (batch, target, weight) in enumerate(batches, self.step):
            loss, bellman = self.learner.loss(data, batch, target, turn)
            parts = torch.autograd.grad(loss, self._parameters, weight, materialize_grads=True)
            gradient = torch.cat([part.reshape(-1) for part in parts])
            self.team.add_up(gradient)
            self._adam(gradient)
            errors.append(bellman.detach())
        moved = 1 - (1 - self.recipe.target_rate) ** updates
        self.tensors["averaged"].lerp_(self.tensors["trained"], moved)
        losses = torch.cat(errors)
        self.losses[0] += losses.mean()
        self.losses[1] += 1
        return losses

    @torch.no_grad()
    def targets(self, data: Experience, rows: Tensor) -> Tensor:
        situations = data.situations
        size = len(rows) if rows.is_cuda else _TARGET_ROWS
        if situations.candidates is not None:
            size = max(1, 2 * size * len(situations.state) // len(situations.candidates))
        return torch.cat([self.learner.targets(data, chunk) for chunk in rows.split(size)])

    def _adam(self, gradient: Tensor) -> None:
        state = self.tensors
        adamw(
            [state["trained"]],
            [gradient],
            [state["momentum"]],
            [state["variance"]],
            [],
            [state["count"]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=self.recipe.weight_decay,
            eps=1e-8,
            maximize=False,
        )
