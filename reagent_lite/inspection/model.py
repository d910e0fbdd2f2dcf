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
from torch.nn.functional import embedding, silu

from reagent_lite.arrays import Ints
from reagent_lite.inspection.statistics import Clusters, Matrix, ridge

_HIDDEN = 48
_BATCH = 512
_MOST_STEPS = 400
_EPOCHS = 12
_RATE = 0.025
_SPARSITY = 0.3  # of the first layer, which lets go of inputs that are only noise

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


class _Networks(nn.Module):
    """The network of each fold, side by side along the first axis, so that one loop trains both."""

    def __init__(self, inputs: int, actions: int, targets: int) -> None:
        super().__init__()

        def layer(rows: int, columns: int, spread: float) -> nn.Parameter:
            return nn.Parameter(spread * torch.randn(2, rows, columns))

        self.first = layer(inputs, _HIDDEN, 0.7 / min(inputs, 30) ** 0.5)
        self.second = layer(_HIDDEN, _HIDDEN, 0.7 / _HIDDEN**0.5)
        self.first_bias, self.second_bias = layer(1, _HIDDEN, 0.3), layer(1, _HIDDEN, 0.1)
        self.gate = layer(actions, _HIDDEN, max(actions, 1) ** -0.25)
        self.mean, self.log_variance = layer(_HIDDEN, targets, 0), layer(_HIDDEN, targets, 0)

    def enter(self, inputs: Tensor, fold: int | slice) -> Tensor:
        return inputs @ self.first[fold] + self.first_bias[fold]

    def hidden(self, entered: Tensor, actions: Tensor, fold: int | slice) -> Tensor:
        hidden = silu(silu(entered) @ self.second[fold] + self.second_bias[fold])
        return hidden * (1 + actions @ self.gate[fold]) if actions.shape[-1] else hidden


class HeldOut:
    """Every answer is [rows, targets], from the fit that did not see the row.

    A target may be NaN, in the same rows as any other that is. `importance` weights the targets.
    """

    def __init__(
        self,
        inputs: Matrix,
        targets: Matrix,
        clusters: Clusters,
        *,
        actions: Matrix | None = None,
        importance: Matrix | None = None,
    ) -> None:
        self._inputs, self._shape = inputs, targets.shape
        self._actions = np.empty((len(inputs), 0), np.float32) if actions is None else actions
        self._held = [np.flatnonzero(clusters.fold == fold) for fold in (0, 1)]
        known = ~np.isnan(targets)
        left = self._fit_lines(targets, known)
        seen = self._held[::-1]
        self._variance = [
            np.square(left[rows]).sum(axis=0) / np.maximum(known[rows].sum(axis=0), 1) + 1e-8
            for rows in seen
        ]
        self._networks = _Networks(inputs.shape[1], self._actions.shape[1], targets.shape[1])
        spare = clusters.of_row // 2 % 8 == 0
        weights = known.astype(np.float32) * (1 if importance is None else importance)
        self._train([rows[~spare[rows]] for rows in seen], left, weights)

        # A network is trusted for each target as far as it holds on rows that were kept from it.
        self._trust = []
        for fold, rows in enumerate(rows[spare[rows]] for rows in seen):
            entered = self._networks.enter(torch.from_numpy(inputs[rows]), fold)
            hidden = self._networks.hidden(entered, torch.from_numpy(self._actions[rows]), fold)
            bent = (hidden @ self._networks.mean[fold]).numpy() * known[rows]
            slope = (bent * left[rows]).sum(axis=0) / (np.square(bent).sum(axis=0) + 1e-12)
            self._trust.append(slope.clip(0, 1))
        self._entered = [
            self._networks.enter(torch.from_numpy(inputs[rows]), fold)
            for fold, rows in enumerate(self._held)
        ]

    def _fit_lines(self, targets: Matrix, known: Matrix) -> Matrix:
        """Fit each fold's linear part, and return what it leaves of the rows that it saw."""
        both = np.hstack([self._inputs, self._actions, np.ones((len(targets), 1), np.float32)])
        self._lines = np.zeros((2, both.shape[1], targets.shape[1]), np.float32)
        whole, left = known.all(axis=0), np.empty_like(targets)
        for line, seen in zip(self._lines, self._held[::-1], strict=True):
            for columns, rows in ((whole, seen), (~whole, seen[known[seen].all(axis=1)])):
                line[:, columns] = ridge(both[rows], targets[rows][:, columns], 5.0)
            left[seen] = np.where(known[seen], targets[seen] - both[seen] @ line, 0)
        return left

    def _train(self, seen: list[Ints], left: Matrix, weights: Matrix) -> None:
        networks, count = self._networks, min(map(len, seen))
        batch = min(_BATCH, count // 12 + 16)
        steps = min(_MOST_STEPS, max(_EPOCHS * count // batch, 20))
        draws = [torch.from_numpy(rows)[torch.randint(len(rows), (steps, batch))] for rows in seen]
        parts = self._inputs, self._actions, left, weights
        table, widths = torch.from_numpy(np.hstack(parts)), [part.shape[1] for part in parts]
        usual = torch.tensor(np.array(self._variance)[:, None], dtype=torch.float32)
        optimizer = torch.optim.Adam(networks.parameters(), betas=(0.9, 0.99), fused=True)
        for step, rows in enumerate(torch.stack(draws, dim=1)):
            rate = optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 20, 1 - step / steps)
            inputs, actions, targets, weight = embedding(rows, table).split(widths, dim=2)
            hidden = networks.hidden(networks.enter(inputs, ALL), actions, ALL)
            loss = (hidden @ networks.mean - targets).square()
            if actions.shape[-1]:
                # The likelihood moves the variance alone. Were it to move the mean, the rows that
                # are hardest to predict would be given up on.
                log_variance = (hidden.detach() @ networks.log_variance).clamp(-6, 6)
                loss = loss + loss.detach() / usual * (-log_variance).exp() + log_variance
            optimizer.zero_grad()
            loss.backward(weight / batch)
            optimizer.step()
            with torch.no_grad():
                sizes = networks.first.norm(dim=2, keepdim=True) + 1e-9
                networks.first.mul_((1 - _SPARSITY * rate / sizes).clamp(min=0))
        networks.requires_grad_(False)

    def mean(self, actions: Matrix | None = None, *, trusting: bool = False) -> Matrix:
        """With the logged actions or these. `trusting` keeps even what the network may have
        overfitted, which a test on held-out rows can sort out."""
        means, width = np.empty(self._shape, np.float32), self._inputs.shape[1]
        hiddens = self._hidden if actions is None else self._hidden_with(actions)
        actions = self._actions if actions is None else actions
        for fold, (rows, line) in enumerate(zip(self._held, self._lines, strict=True)):
            bent = (hiddens[fold] @ self._networks.mean[fold]).numpy()
            straight = self._inputs[rows] @ line[:width] + actions[rows] @ line[width:-1] + line[-1]
            means[rows] = straight + bent * (1 if trusting else self._trust[fold])
        return means

    def variance(self) -> Matrix:
        variances = np.empty(self._shape, np.float32)
        for fold, rows in enumerate(self._held):
            relative = (self._hidden[fold] @ self._networks.log_variance[fold]).clamp(-6, 6).exp()
            variances[rows] = relative.numpy() * self._variance[fold]
        return variances

    def response(self, columns: Ints, shift: Matrix, targets: slice = ALL) -> Matrix:
        """How the means of these targets move when these inputs move by `shift`."""
        networks = self._networks
        moves = np.empty((len(shift), len(range(self._shape[1])[targets])), np.float32)
        for fold, rows in enumerate(self._held):
            moved = (
                self._entered[fold] + torch.from_numpy(shift[rows]) @ networks.first[fold][columns]
            )
            hidden = networks.hidden(moved, torch.from_numpy(self._actions[rows]), fold)
            bent = ((hidden - self._hidden[fold]) @ networks.mean[fold, :, targets]).numpy()
            straight = shift[rows] @ self._lines[fold][columns, targets]
            moves[rows] = straight + bent * self._trust[fold][targets]
        return moves

    @cached_property
    def _hidden(self) -> list[Tensor]:
        return self._hidden_with(self._actions)

    def _hidden_with(self, actions: Matrix) -> list[Tensor]:
        return [
            self._networks.hidden(self._entered[fold], torch.from_numpy(actions[rows]), fold)
            for fold, rows in enumerate(self._held)
        ]
