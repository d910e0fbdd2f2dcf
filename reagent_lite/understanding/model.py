"""A probabilistic model of many targets, fitted twice, so that each row is scored by the fit that
never saw its cluster.

Each target is normal, with a mean and a variance that depend on the inputs. The mean is a linear
fit plus a small network. It is linear in the action's vector, so the mean over a policy's actions
is the mean at that policy's expected vector.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from reagent_lite.arrays import Ints
from reagent_lite.understanding.statistics import Clusters, Matrix, ridge

_HIDDEN = 64
_BATCH = 384
_MOST_STEPS = 700
_EPOCHS = 12
_SPARSITY = 3e-3  # of the first layer: lets go of inputs that are only noise

ALL = slice(None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fits that repeat, on one thread, which is fastest at this size. Torch is left as it was."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


class _Network(nn.Module):
    def __init__(self, inputs: int, actions: int, targets: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, _HIDDEN)
        self.second = nn.Linear(_HIDDEN, _HIDDEN)
        self.gate = nn.Parameter(torch.randn(actions, _HIDDEN) / max(actions, 1) ** 0.25)
        self.mean = nn.Parameter(torch.zeros(_HIDDEN, targets))
        self.log_variance = nn.Parameter(torch.zeros(_HIDDEN, targets))

    def hidden(self, first: Tensor, actions: Tensor) -> Tensor:
        hidden = silu(self.second(silu(first)))
        return hidden * (1 + actions @ self.gate) if len(self.gate) else hidden


class _Fit:
    """One fit, with what it needs to answer for the rows that it did not see."""

    def __init__(
        self, inputs: Matrix, actions: Matrix, targets: Matrix, importance: Matrix, spare: Matrix
    ) -> None:
        self.width = inputs.shape[1]
        both = np.hstack([inputs, actions, np.ones((len(inputs), 1), np.float32)])
        known = ~np.isnan(targets)
        self.linear = np.zeros((both.shape[1], targets.shape[1]), np.float32)
        whole = known.all(axis=0)
        for columns, rows in ((whole, ALL), (~whole, known.all(axis=1))):
            self.linear[:, columns] = ridge(both[rows], targets[rows][:, columns], 5.0)
        left = np.where(known, targets - both @ self.linear, 0)
        self.variance = np.square(left).sum(axis=0) / np.maximum(known.sum(axis=0), 1) + 1e-8
        self.network = _Network(self.width, actions.shape[1], targets.shape[1])
        columns = (inputs, actions, left, (known * importance).astype(np.float32))
        self._train(*(torch.from_numpy(each[~spare]) for each in columns))
        self.network.requires_grad_(False)

        # The network is trusted for each target as far as it holds on rows that were kept from it.
        hidden = self.network.hidden(*self._tensors(inputs[spare], actions[spare]))
        bent = (hidden @ self.network.mean).numpy() * known[spare]
        slope = (bent * left[spare]).sum(axis=0) / (np.square(bent).sum(axis=0) + 1e-12)
        self.trust = slope.clip(0, 1)

    def _tensors(self, inputs: Matrix, actions: Matrix) -> tuple[Tensor, Tensor]:
        return self.network.first(torch.from_numpy(inputs)), torch.from_numpy(actions)

    def _train(self, inputs: Tensor, actions: Tensor, targets: Tensor, weights: Tensor) -> None:
        network, batch = self.network, min(_BATCH, len(inputs) // 12 + 16)
        steps = min(_MOST_STEPS, max(_EPOCHS * len(inputs) // batch, 20))
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        usual = torch.from_numpy(self.variance.astype(np.float32))
        for step, rows in enumerate(torch.randint(len(inputs), (steps, batch))):
            rate = 0.015 * min((step + 1) / 20, 1.02 - step / steps)
            optimizer.param_groups[0]["lr"] = rate
            hidden = network.hidden(network.first(inputs[rows]), actions[rows])
            squared = (hidden @ network.mean - targets[rows]).square()
            loss = squared
            if len(network.gate):
                # The likelihood moves the variance alone. Were it to move the mean, the rows that
                # are hardest to predict would be given up on.
                log_variance = (hidden.detach() @ network.log_variance).clamp(-6, 6)
                loss = loss + squared.detach() / usual * (-log_variance).exp() + log_variance
            optimizer.zero_grad()
            (loss * weights[rows]).sum().div(batch).backward()
            optimizer.step()
            with torch.no_grad():
                weight = network.first.weight
                weight *= (1 - 100 * _SPARSITY * rate / (weight.norm(dim=0) + 1e-9)).clamp(min=0)


class HeldOut:
    """Every answer is [rows, targets], from the fit that did not see the row."""

    def __init__(
        self,
        inputs: Matrix,
        targets: Matrix,
        clusters: Clusters,
        *,
        actions: Matrix | None = None,
        importance: Matrix | None = None,
    ) -> None:
        self._inputs, self._count = inputs, targets.shape[1]
        self._actions = np.empty((len(inputs), 0), np.float32) if actions is None else actions
        if importance is None:
            importance = np.ones(self._count, np.float32)
        spare = clusters.of_row // 2 % 8 == 0
        self._folds: list[tuple[_Fit, Ints, Tensor]] = []
        for fold in (0, 1):
            rows, seen = np.flatnonzero(clusters.fold == fold), clusters.fold != fold
            fit = _Fit(inputs[seen], self._actions[seen], targets[seen], importance, spare[seen])
            self._folds.append((fit, rows, fit.network.first(torch.from_numpy(inputs[rows]))))

    def mean(self, actions: Matrix | None = None, *, trusting: bool = False) -> Matrix:
        """With the logged actions or these. `trusting` keeps even what the network may have
        overfitted, which a test on held-out rows can sort out."""
        actions = self._actions if actions is None else actions
        means = np.empty((len(actions), self._count), np.float32)
        for fit, rows, first in self._folds:
            hidden = fit.network.hidden(first, torch.from_numpy(actions[rows]))
            bent = (hidden @ fit.network.mean).numpy() * (1 if trusting else fit.trust)
            straight = self._inputs[rows] @ fit.linear[: fit.width] + fit.linear[-1]
            means[rows] = bent + straight + actions[rows] @ fit.linear[fit.width : -1]
        return means

    def variance(self) -> Matrix:
        variances = np.empty((len(self._inputs), self._count), np.float32)
        for fit, rows, first in self._folds:
            hidden = fit.network.hidden(first, torch.from_numpy(self._actions[rows]))
            relative = (hidden @ fit.network.log_variance).clamp(-6, 6).exp().numpy()
            variances[rows] = relative * fit.variance
        return variances

    def response(self, columns: Ints, shift: Matrix, targets: slice = ALL) -> Matrix:
        """How the means of these targets move when these inputs move by `shift`."""
        moves = np.empty((len(shift), len(range(self._count)[targets])), np.float32)
        for (fit, rows, first), before in zip(self._folds, self._hidden, strict=True):
            network = fit.network
            moved = first + torch.from_numpy(shift[rows]) @ network.first.weight[:, columns].T
            hidden = network.hidden(moved, torch.from_numpy(self._actions[rows]))
            bent = ((hidden - before) @ network.mean[:, targets]).numpy() * fit.trust[targets]
            moves[rows] = bent + shift[rows] @ fit.linear[columns, targets]
        return moves

    @cached_property
    def _hidden(self) -> list[Tensor]:
        return [
            fit.network.hidden(first, torch.from_numpy(self._actions[rows]))
            for fit, rows, first in self._folds
        ]
