"""A small network's predictions, as features for the trees to split on.

A tree misses an interaction whose parts have no effect alone, and follows a smooth surface badly.
Every value remains an average of logged rows, so a poor network does little harm.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe.fqe.pairs import Pairs
from reagent_lite.cpe.problem import Problem

_WIDTH = 64
_BATCH_SIZE = 256
_EPOCHS = 16
_UPDATES_PER_EPOCH = 50
_PATIENCE = 3
_MIN_ROWS = 500
_CANDIDATES_AT_ONCE = 8000


class Network(nn.Module):
    def __init__(self, pairs: Pairs, outputs: int) -> None:
        super().__init__()
        problem, self.outputs = pairs.problem, outputs
        self.state = nn.Linear(pairs.features.shape[1], _WIDTH)
        self.action = (
            nn.Embedding(len(problem.episodes.schema.actions), _WIDTH)
            if problem.named_actions
            else nn.Linear(problem.choices.candidates.shape[1], _WIDTH)
        )
        nn.init.normal_(self.action.weight, std=0.3)
        self.layers = nn.Sequential(
            nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs)
        )
        self.categories = None
        if problem.category_count:
            self.categories = nn.EmbeddingBag(problem.category_count, _WIDTH, mode="sum")
            nn.init.zeros_(self.categories.weight)

    def forward(self, pairs: Pairs, candidates: Ints) -> Tensor:
        states = pairs.features.take(pairs.problem.candidate_state[candidates], axis=0)
        embedded = self.state(torch.from_numpy(states))
        return self._from_embedded_states(embedded, pairs.problem, candidates)

    def predict(self, pairs: Pairs, candidates: Ints) -> Tensor:
        """As `forward` for consecutive candidates, but each state is embedded only once."""
        state_of = pairs.problem.candidate_state[candidates]
        embedded = self.state(torch.from_numpy(pairs.features[state_of[0] : state_of[-1] + 1]))
        repeated = embedded.index_select(0, torch.from_numpy(state_of - state_of[0]))
        return self._from_embedded_states(repeated, pairs.problem, candidates)

    def _from_embedded_states(self, embedded: Tensor, problem: Problem, candidates: Ints) -> Tensor:
        embedded += self.action(torch.from_numpy(problem.choices.candidates[candidates]))
        if self.categories is not None:
            embedded += self.categories(torch.from_numpy(problem.categories_of(candidates)))
        predicted: Tensor = self.layers(embedded)
        return predicted


def fit_network(
    pairs: Pairs, rows: Ints, targets: Floats, rng: np.random.Generator
) -> Network | None:
    """A network that predicts the `targets` of `rows`; None if they are too few."""
    if len(rows) < _MIN_ROWS:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**31)))
        network = Network(pairs, targets.shape[1])
    # The batches are too small to divide, and on a busy machine each of their many operations
    # would wait for a second thread to be scheduled.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _fit(network, pairs, rows, torch.tensor(targets, dtype=torch.float32), rng)
    finally:
        torch.set_num_threads(threads)
    return network


@torch.no_grad()
def learned_features(network: Network | None, pairs: Pairs) -> NDArray[np.float32]:
    """[C, targets]: the prediction for each candidate. Without a network there are no columns."""
    count = len(pairs.problem.candidate_state)
    if network is None:
        return np.zeros((count, 0), dtype=np.float32)
    learned = np.empty((count, network.outputs), dtype=np.float32)
    for start in range(0, count, _CANDIDATES_AT_ONCE):
        stop = min(start + _CANDIDATES_AT_ONCE, count)
        learned[start:stop] = network.predict(pairs, np.arange(start, stop)).numpy()
    return learned


def _fit(
    network: Network, pairs: Pairs, rows: Ints, targets: Tensor, rng: np.random.Generator
) -> None:
    """Adam with early stopping on held-out rows. Rows are drawn in proportion to their weight."""
    taken, weight = pairs.problem.logged_action[rows], pairs.problem.fit_weight(rows)
    held_out, train = np.split(rng.permutation(len(taken)), [min(len(taken) // 6, 3000)])
    probability = None if weight is None else weight[train] / weight[train].sum()
    held_out_weight = None if weight is None else weight[held_out]
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3, weight_decay=1e-3, fused=True)
    best_loss, best, epochs_since_best = np.inf, network.state_dict(), 0
    for _ in range(_EPOCHS):
        with torch.enable_grad():
            for batch in rng.choice(train, (_UPDATES_PER_EPOCH, _BATCH_SIZE), p=probability):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(pairs, taken[batch]), targets[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            errors = (network(pairs, taken[held_out]) - targets[held_out]).square().mean(dim=1)
        loss = float(np.average(errors.numpy(), weights=held_out_weight))
        epochs_since_best += 1
        if loss < best_loss:
            best_loss, epochs_since_best = loss, 0
            best = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        if epochs_since_best == _PATIENCE:
            break
    network.load_state_dict(best)
