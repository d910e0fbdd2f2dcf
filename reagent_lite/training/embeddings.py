"""Learning the vectors of wide categories and lists of ids, before any recipe is trained.

A small network predicts each row's reward and return from its state and logged action. The vectors
follow that loss, with a standard normal prior that keeps those of rare values near zero. They are
then part of the normalization, so every algorithm can use them, and no checkpoint holds them.

A vector that was fitted to a row also holds that row's noise, which a network would learn to
trust. So there is a table for each fold of the units, learned on the other folds, and networks see
each row only through the table that never saw it, as in cross-fitted target encoding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reagent_lite.arrays import Bools, Floats
from reagent_lite.console import stage
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization, Transform
from reagent_lite.normalization.embedding import FOLDS, pack_vectors, pooling_weight, table_rows
from reagent_lite.normalization.module import Normalizer
from reagent_lite.settings import Settings

_HIDDEN, _PRODUCTS = 64, 32
_RETURN_STEPS = 10  # later rewards add more noise than they tell about a value
_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 15, 500, 3_000
_MIN_BATCH = 512
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.3
_CATCH_UP = 50  # updates within which a common value's vector follows the network
_MIN_NOISE = 0.05  # of the targets' variance


class _Rows(NamedTuple):
    state: Tensor
    action: Tensor
    """Normalized without the vectors. A discrete action is its index."""
    targets: Tensor
    fold: Tensor
    ids: Tensor
    """[N, slots of all the embedded features]: rows of their tables."""


class _Predictor(nn.Module):
    """A hidden layer beside products of state and action terms, as in a factorization machine."""

    def __init__(self, state_width: int, action_width: int, *, named_actions: bool) -> None:
        super().__init__()
        self.from_state = nn.Linear(state_width, _HIDDEN + _PRODUCTS)
        layer = nn.Embedding if named_actions else nn.Linear
        self.from_action = layer(action_width, _HIDDEN + _PRODUCTS)
        self.readout = nn.Linear(_HIDDEN + _PRODUCTS, 2)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        s, a = self.from_state(state), self.from_action(action)
        hidden = (s[:, :_HIDDEN] + a[:, :_HIDDEN]).relu()
        predicted: Tensor = self.readout(torch.cat([hidden, s[:, _HIDDEN:] * a[:, _HIDDEN:]], 1))
        return predicted


class _Table:
    """One feature's vectors. An update touches only the batch's values, and keeps no moments."""

    def __init__(self, transform: Transform, ids: Tensor, rows_to_catch_up: int) -> None:
        self._vocabulary, self._ids = transform.vocabulary, ids
        self._size = transform.vocabulary + 2
        self.vectors = torch.zeros(FOLDS * self._size, transform.dimensions)
        counts = torch.bincount(ids.flatten(), minlength=self._size) * (FOLDS - 1) / FOLDS
        self._counts = counts.clamp(min=1)
        self._recent = min(rows_to_catch_up / len(ids), 1.0)

    def look_up(self, rows: Tensor, table: Tensor) -> Tensor:
        """[B, dimensions]: these rows' pooled vectors, each from the table of this number."""
        ids = self._ids[rows].long()
        vectors = self.vectors[ids + self._size * table[:, None]]
        return vectors.sum(1) * pooling_weight(ids, self._vocabulary)

    def update(self, rows: Tensor, table: Tensor, gradient: Tensor, rate: float) -> None:
        """A step on the log posterior, scaled by its curvature, which grows with the count."""
        ids = self._ids[rows].long()
        row, slot = (ids <= self._vocabulary).nonzero(as_tuple=True)
        gradient = (gradient * pooling_weight(ids, self._vocabulary))[row]
        counts = self._counts[ids[row, slot], None]
        index = ids[row, slot] + self._size * table[row]
        information = gradient.square().sum(1).mean()  # Fisher's, of one row
        curvature = 1 + (counts * self._recent).clamp(min=1) * information
        step = (gradient + self.vectors[index] / counts) / curvature
        self.vectors.index_add_(0, index, step, alpha=-rate)

    def packed(self) -> str:
        return pack_vectors(self.vectors.view(FOLDS, self._size, -1)[:, :-1])


def learn_embeddings(
    dataset: Dataset, chosen: Bools, normalization: Normalization, settings: Settings
) -> Normalization:
    """The normalization with vectors for its embedded features, learned on the chosen episodes."""
    embedded = [each for each in (*normalization.state, *normalization.action) if each.dimensions]
    if not embedded:
        return normalization
    with stage("Embeddings"), torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        rows = _read_rows(dataset, chosen, normalization, settings)
        vectors = iter(_fit(rows, embedded, normalization))

    def learned(transforms: Sequence[Transform]) -> list[Transform]:
        return [
            each.model_copy(update={"vectors": next(vectors)}) if each.dimensions else each
            for each in transforms
        ]

    state = learned(normalization.state)
    return normalization.model_copy(
        update={"state": state, "action": learned(normalization.action)}
    )


def _fit(data: _Rows, embedded: list[Transform], normalization: Normalization) -> list[str]:
    count = len(data.fold)
    batch_size = max(_MIN_BATCH, _EPOCHS * count // (3 * _MAX_UPDATES))
    updates = int(np.clip(_EPOCHS * count / batch_size, _MIN_UPDATES, _MAX_UPDATES))
    batch_size = min(batch_size, count)
    ids = data.ids.split([each.slots for each in embedded], dim=1)
    tables = [_Table(*pair, _CATCH_UP * batch_size) for pair in zip(embedded, ids, strict=True)]
    of_state = sum(bool(each.dimensions) for each in normalization.state)
    state_width = data.state.shape[1] + sum(each.dimensions for each in embedded[:of_state])
    named = len(normalization.inputs.actions)
    action_width = named or data.action.shape[1] + sum(e.dimensions for e in embedded[of_state:])
    predictor = _Predictor(state_width, action_width, named_actions=bool(named))
    optimizer = torch.optim.AdamW(predictor.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    targets = (data.targets - data.targets.mean(0)) / data.targets.std(0, correction=0).clamp(1e-9)

    def errors(rows: Tensor, vectors: list[Tensor]) -> Tensor:
        state = torch.cat([data.state[rows], *vectors[:of_state]], dim=1)
        action = data.action[rows]
        if not named:
            action = torch.cat([action, *vectors[of_state:]], dim=1)
        squares: Tensor = (predictor(state, action) - targets[rows]).square().mean(1)
        return squares

    order, noise = torch.empty(0), 1.0
    for update in range(updates):
        if len(order) < batch_size:
            order = torch.randperm(count)
        rows, order = order[:batch_size], order[batch_size:]
        rate = (1 + math.cos(math.pi * update / updates)) / 2

        # The network learns from each row's own fold's table, which never saw that row.
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * rate
        loss = errors(rows, [table.look_up(rows, data.fold[rows]) for table in tables]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        noise = max(0.95 * noise + 0.05 * loss.item(), _MIN_NOISE)

        # The other folds' tables learn from the row.
        others = torch.cat([(data.fold[rows] + shift) % FOLDS for shift in range(1, FOLDS)])
        rows = rows.repeat(FOLDS - 1)
        vectors = [table.look_up(rows, others).requires_grad_() for table in tables]
        gradients = torch.autograd.grad(errors(rows, vectors).sum() / (2 * noise), vectors)
        for table, gradient in zip(tables, gradients, strict=True):
            table.update(rows, others, gradient, rate)
    return [table.packed() for table in tables]


def _read_rows(
    dataset: Dataset, chosen: Bools, normalization: Normalization, settings: Settings
) -> _Rows:
    """As many rows as fit in memory, without their other candidates and their earlier steps."""
    schema = normalization.inputs.model_copy(update={"history": None})
    groups = normalization.state, normalization.action
    of_state, of_action = (
        Normalizer([each.model_copy(update={"dimensions": 0, "vectors": None}) for each in group])
        for group in groups
    )
    values = of_state.width + of_action.width + sum(map(len, groups)) + 8
    most_rows = int(dataset.spare_bytes(settings.memory_gb) / (3 * 4 * values))
    parts = []
    for table in dataset.stream(dataset.sample(chosen, most_rows)):
        episodes = to_episodes(table, schema)
        states = torch.from_numpy(episodes.states[: episodes.rows])
        actions = torch.from_numpy(_logged_actions(episodes))
        ids = [
            table_rows(raw[:, column : column + each.slots], each.vocabulary).int()
            for raw, group in zip((states, actions), groups, strict=True)
            for column, each in enumerate(group)
            if each.dimensions
        ]
        targets = np.column_stack([episodes.reward, _returns(episodes, settings)])
        parts.append(
            _Rows(
                of_state(states),
                actions.long() if schema.actions else of_action(actions),
                torch.from_numpy(targets).float(),
                state_folds(episodes)[: episodes.rows],
                torch.cat(ids, dim=1),
            )
        )
    return _Rows(*map(torch.cat, zip(*parts, strict=True)))


def state_folds(episodes: Episodes) -> Tensor:
    """[S]: the fold of each state's unit."""
    return torch.from_numpy((episodes.unit % FOLDS).astype(np.int64)[episodes.episode_of_state])


def _logged_actions(episodes: Episodes) -> Floats:
    if episodes.choices is None:
        assert episodes.action_values is not None
        return episodes.action_values
    return episodes.choices.candidates[episodes.chosen]


def _returns(episodes: Episodes, settings: Settings) -> Floats:
    """[N]: the discounted sum of each row's next few rewards."""
    discount = episodes.discounts(settings.gamma, settings.time_unit)
    discount[episodes.next_state >= episodes.rows] = 0
    returns = episodes.reward
    for _ in range(_RETURN_STEPS - 1):
        returns = episodes.reward + discount * np.roll(returns, -1)
    return returns
