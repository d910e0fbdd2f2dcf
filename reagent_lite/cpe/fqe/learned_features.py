"""A small network's predictions, as features for the trees to split on.

A tree misses an interaction whose parts have no effect alone, and follows a smooth surface badly.
Every value remains an average of logged rows, so a poor network does little harm.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.problem import Problem

_WIDTH = 64
_BATCH_SIZE = 256
_EPOCHS = 16
_UPDATES_PER_EPOCH = 50
_PATIENCE = 3
_MIN_ROWS = 500
_CANDIDATES_AT_ONCE = 8000


def learned_features(
    problem: Problem, features: NDArray[Any], rows: Ints, targets: Floats, rng: np.random.Generator
) -> NDArray[np.float32]:
    """[C, targets]: the prediction for each candidate, by a network fitted on `rows`."""
    count = len(problem.candidate_state)
    if len(rows) < _MIN_ROWS:
        return np.zeros((count, 0), dtype=np.float32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**31)))
        network = _Network(problem, features, targets.shape[1])
    wanted = torch.tensor(targets, dtype=torch.float32)
    _fit(network, problem.logged_action[rows], wanted, problem.fit_weight(rows), rng)
    batches = np.array_split(np.arange(count), 1 + count // _CANDIDATES_AT_ONCE)
    with torch.no_grad():
        return np.concatenate([network.predict(batch).numpy() for batch in batches])


class _Network(nn.Module):
    def __init__(self, problem: Problem, features: NDArray[Any], outputs: int) -> None:
        super().__init__()
        self._features, self._state_of = torch.from_numpy(features), problem.candidate_state
        self._actions = actions = problem.choices.candidates
        self.state = nn.Linear(features.shape[1], _WIDTH)
        self.action = (
            nn.Embedding(int(actions.max()) + 1, _WIDTH)
            if problem.named_actions
            else nn.Linear(actions.shape[1], _WIDTH)
        )
        nn.init.normal_(self.action.weight, std=0.3)
        self.layers = nn.Sequential(
            nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs)
        )

    def forward(self, candidates: Ints) -> Tensor:
        states = self._features.index_select(0, torch.from_numpy(self._state_of[candidates]))
        return self._from_embedded_states(self.state(states), candidates)

    def predict(self, candidates: Ints) -> Tensor:
        """As `forward` for consecutive candidates, but each state is embedded only once."""
        state_of = self._state_of[candidates]
        embedded = self.state(self._features[state_of[0] : state_of[-1] + 1])
        repeated = embedded.index_select(0, torch.from_numpy(state_of - state_of[0]))
        return self._from_embedded_states(repeated, candidates)

    def _from_embedded_states(self, embedded: Tensor, candidates: Ints) -> Tensor:
        embedded += self.action(torch.from_numpy(self._actions[candidates]))
        predicted: Tensor = self.layers(embedded)
        return predicted


def _fit(
    network: _Network, taken: Ints, targets: Tensor, weight: Floats | None, rng: np.random.Generator
) -> None:
    """Adam with early stopping on held-out rows. Rows are drawn in proportion to their weight."""
    held_out, train = np.split(rng.permutation(len(taken)), [min(len(taken) // 6, 3000)])
    probability = None if weight is None else weight[train] / weight[train].sum()
    held_out_weight = None if weight is None else weight[held_out]
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3, weight_decay=1e-3, fused=True)
    best_loss, best, epochs_since_best = np.inf, network.state_dict(), 0
    for _ in range(_EPOCHS):
        with torch.enable_grad():
            for batch in rng.choice(train, (_UPDATES_PER_EPOCH, _BATCH_SIZE), p=probability):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(taken[batch]), targets[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            errors = (network(taken[held_out]) - targets[held_out]).square().mean(dim=1)
        loss = float(np.average(errors.numpy(), weights=held_out_weight))
        epochs_since_best += 1
        if loss < best_loss:
            best_loss, epochs_since_best = loss, 0
            best = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        if epochs_since_best == _PATIENCE:
            break
    network.load_state_dict(best)
