"""A small network's predictions, for trees to split on.

A tree finds no interaction whose parts show nothing alone, and follows a smooth surface badly. It
still makes every value an average of logged rows, so a poor network costs little.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.problem import Problem

_WIDTH, _BATCH, _ROUNDS, _UPDATES_A_ROUND = 64, 256, 16, 50
_FEWEST_ROWS = 500
_AT_ONCE = 8000


def guide(
    problem: Problem, features: NDArray[Any], rows: Ints, targets: Floats, rng: np.random.Generator
) -> NDArray[np.float32]:
    """[C, targets]: the prediction for each candidate, by a network fitted on `rows`."""
    if len(rows) < _FEWEST_ROWS:
        return np.zeros((len(problem.owner), 0), dtype=np.float32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**31)))
        network = _Network(problem, features, targets.shape[1])
    _fit(network, problem.chosen[rows], torch.tensor(targets, dtype=torch.float32), rng)
    pieces = np.array_split(np.arange(len(problem.owner)), 1 + len(problem.owner) // _AT_ONCE)
    with torch.no_grad():
        return np.concatenate([network.predict(piece).numpy() for piece in pieces])


class _Network(nn.Module):
    def __init__(self, problem: Problem, features: NDArray[Any], outputs: int) -> None:
        super().__init__()
        self._features, self._owner = torch.from_numpy(features), problem.owner
        self._actions = actions = problem.choices.candidates
        self.state = nn.Linear(features.shape[1], _WIDTH)
        self.action = (
            nn.Embedding(int(actions.max()) + 1, _WIDTH)
            if actions.ndim == 1
            else nn.Linear(actions.shape[1], _WIDTH)
        )
        nn.init.normal_(self.action.weight, std=0.3)
        self.rest = nn.Sequential(
            nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs)
        )

    def forward(self, candidates: Ints) -> Tensor:
        states = self._features.index_select(0, torch.from_numpy(self._owner[candidates]))
        return self._finish(self.state(states), candidates)

    def predict(self, neighbours: Ints) -> Tensor:
        """As `forward` for a run of candidates, but each of their states is read only once."""
        owners = self._owner[neighbours]
        states = self.state(self._features[owners[0] : owners[-1] + 1])
        repeated = states.index_select(0, torch.from_numpy(owners - owners[0]))
        return self._finish(repeated, neighbours)

    def _finish(self, states: Tensor, candidates: Ints) -> Tensor:
        states += self.action(torch.from_numpy(self._actions[candidates]))
        predicted: Tensor = self.rest(states)
        return predicted


def _fit(network: _Network, taken: Ints, targets: Tensor, rng: np.random.Generator) -> None:
    """Adam, keeping the weights that did best on some rows held aside."""
    aside, rest = np.split(rng.permutation(len(taken)), [min(len(taken) // 6, 3000)])
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3, weight_decay=1e-3, fused=True)
    least, best, stale = np.inf, network.state_dict(), 0
    with torch.enable_grad():
        for _ in range(_ROUNDS):
            for batch in rng.choice(rest, (_UPDATES_A_ROUND, _BATCH)):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(taken[batch]), targets[batch]).backward()
                optimizer.step()
            loss = nn.functional.mse_loss(network(taken[aside]), targets[aside]).item()
            stale = 0 if loss < least else stale + 1
            if stale == 0:
                least, best = loss, {k: v.clone() for k, v in network.state_dict().items()}
            elif stale == 3:
                break
    network.load_state_dict(best)
