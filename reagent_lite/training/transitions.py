"""Transitions stored as tensors. One discount per row covers endings, n steps and time gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Bools, Floats, Ints, owners_of
from reagent_lite.data.actions import Continuous, Parametric
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.embeddings import state_folds
from reagent_lite.training.history import WindowTable, concatenate_windows, normalize_episodes
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.recipes import Recipe

_MAX_PADDING = 64  # times the candidates that there are


@dataclass(frozen=True)
class CandidateTable:
    """The candidates of S states, stored ragged."""

    features: Tensor
    """[C, width], normalized."""
    counts: Tensor
    """[S]"""
    starts: Tensor
    """[S]: the row of each state's first candidate."""
    padded_count: int | None = None
    """If set, a batch has this many candidates for every state, some of them masked.

    Its shape is then known without asking a GPU for the counts, and it can be in a CUDA graph.
    """


@dataclass(frozen=True)
class ObservationTable:
    """S normalized states, and the possible actions in each."""

    state: Tensor
    """[S, width]"""
    action_mask: Tensor | None = None
    """Discrete: [S, K], unless every action is always possible."""
    candidates: CandidateTable | None = None
    """Parametric only."""
    windows: WindowTable | None = None
    """With a history: the earlier steps, which `gather` sets beside each state."""

    def gather(self, indices: Tensor) -> Tensor:
        """[B, width]: these states as the networks take them."""
        state = self.state.index_select(0, indices)
        return state if self.windows is None else self.windows.append_to(state, indices)


@dataclass(frozen=True)
class TransitionTable:
    """R transitions. They refer to observations by index, so that each is stored once."""

    observations: ObservationTable
    action: Tensor
    """[S]: the index of the action logged at each observation. If continuous: [S, A]."""
    start: Tensor
    """[R]: the index of the observation."""
    end: Tensor
    """[R]: the index of the next observation, n steps later."""
    reward: Tensor
    """[R]: the n-step reward, in the networks' units."""
    discount: Tensor
    """[R]"""
    sample_weight: Tensor | None = None
    """[R], for down-sampled logs. Its mean over all the training rows is 1."""
    propensity: Tensor | None = None
    """[R], for the factored learner."""
    fold: Tensor | None = None
    """[R], likewise: the cross-fitting fold of the row's unit."""

    def __len__(self) -> int:
        return len(self.start)

    def to(self, device: torch.device) -> "TransitionTable":
        moved: TransitionTable = _to_device(self, device)
        return moved

    def padded(self) -> "TransitionTable":
        """With batches of one shape, unless that would be nearly all padding."""
        candidates = self.observations.candidates
        if candidates is None:
            return self
        most = int(candidates.counts.max())
        if most * len(candidates.counts) > _MAX_PADDING * len(candidates.features):
            return self
        candidates = replace(candidates, padded_count=most)
        return replace(self, observations=replace(self.observations, candidates=candidates))


def _to_device(value: Any, device: torch.device) -> Any:
    if is_dataclass(value):
        table: Any = type(value)
        return table(*(_to_device(getattr(value, field.name), device) for field in fields(value)))
    return value.to(device) if isinstance(value, Tensor) else value


def n_step_windows(
    episodes: Episodes, discount: Floats, usable: Bools, n_step: int
) -> tuple[Ints, Ints, Floats, Floats]:
    """For each usable row: its index, and the final state, reward and discount of up to n steps.

    A window stops early at the episode's end, and before a row that is not usable.
    """
    start = np.flatnonzero(usable)
    end = episodes.next_state[start]
    reward, window_discount = episodes.reward[start], discount[start]
    can_extend = np.zeros(len(episodes.states) + 1, dtype=bool)  # the extra entry is for index -1
    can_extend[start] = True
    for _ in range(n_step - 1):
        growing = np.flatnonzero(can_extend[end])
        rows = end[growing]
        reward[growing] += window_discount[growing] * episodes.reward[rows]
        window_discount[growing] *= discount[rows]
        end[growing] = episodes.next_state[rows]
    # After a terminal row the discount is 0, so any valid index serves.
    return start, np.where(end >= 0, end, start), reward, window_discount


def make_table(
    episodes: Episodes,
    discount: Floats,
    inputs: Inputs,
    recipe: Recipe,
    scale: ValueScale,
    mean_sample_weight: float = 1.0,
) -> TransitionTable:
    """Normalize the episodes, and cut them into the recipe's n-step transitions."""
    usable = episodes.complete
    if recipe.target == "sarsa":  # no action was logged in a truncated episode's final state
        usable = usable & (episodes.next_state < episodes.rows)
    start, end, reward, discount = n_step_windows(episodes, discount, usable, recipe.n_step)
    state, windows = normalize_episodes(episodes, inputs)
    observations, logged_action = _observations_and_actions(episodes, state, inputs)
    observations = replace(observations, windows=windows)
    action = logged_action.new_zeros((len(episodes.states), *logged_action.shape[1:]))
    action[: episodes.rows] = logged_action
    # With Q = offset + spread * q, this reward makes q obey the same Bellman equation as Q.
    scaled_reward = (reward - scale.offset * (1 - discount)) / scale.spread
    sample_weight = None
    if (weights := episodes.row_weight) is not None:
        sample_weight = torch.from_numpy(weights[start] / mean_sample_weight).float()
    propensity = fold = None
    if recipe.algorithm == "factored":
        propensity = torch.from_numpy(episodes.propensity[start]).float()
        fold = state_folds(episodes)[start].to(torch.uint8)
    return TransitionTable(
        observations,
        action,
        torch.from_numpy(start),
        torch.from_numpy(end),
        torch.from_numpy(scaled_reward).float(),
        torch.from_numpy(discount).float(),
        sample_weight,
        propensity,
        fold,
    )


def _observations_and_actions(
    episodes: Episodes, state: Tensor, inputs: Inputs
) -> tuple[ObservationTable, Tensor]:
    choices = episodes.choices
    match inputs.space:
        case Continuous() as space:
            assert episodes.action_values is not None
            action = 2 * (episodes.action_values - space.low) / (space.high - space.low) - 1
            return ObservationTable(state), torch.from_numpy(action).float()
        case Parametric():
            assert choices is not None
            offsets = torch.from_numpy(choices.offsets)
            features = inputs.normalize_candidates(episodes)
            candidates = CandidateTable(features, offsets.diff(), offsets[:-1])
            return ObservationTable(state, None, candidates), torch.tensor(episodes.action_index)
        case space:
            assert choices is not None
            mask = np.zeros((len(state), len(space.names)), dtype=bool)
            mask[owners_of(choices.offsets), choices.candidates] = True
            observations = ObservationTable(state, None if mask.all() else torch.from_numpy(mask))
            return observations, torch.from_numpy(choices.candidates[episodes.chosen]).long()


def concatenate(tables: Sequence[TransitionTable]) -> TransitionTable:
    """One table with the rows of all, in order. On a GPU its batches are padded."""
    whole = tables[0] if len(tables) == 1 else _concatenate_tables(tables)
    return whole.padded() if whole.reward.is_cuda else whole


def _concatenate_tables(tables: Sequence[TransitionTable]) -> TransitionTable:
    starts, ends, shift = [], [], 0
    for table in tables:
        starts.append(table.start + shift)
        ends.append(table.end + shift)
        shift += len(table.observations.state)
    observations = _concatenate_observations([table.observations for table in tables])
    windows = concatenate_windows([table.observations.windows for table in tables])
    return TransitionTable(
        replace(observations, windows=windows),
        torch.cat([table.action for table in tables]),
        torch.cat(starts),
        torch.cat(ends),
        torch.cat([table.reward for table in tables]),
        torch.cat([table.discount for table in tables]),
        _concatenate_optional([table.sample_weight for table in tables]),
        _concatenate_optional([table.propensity for table in tables]),
        _concatenate_optional([table.fold for table in tables]),
    )


def _concatenate_optional(columns: Sequence[Tensor | None]) -> Tensor | None:
    present = [column for column in columns if column is not None]
    return torch.cat(present) if present else None


def _concatenate_observations(tables: Sequence[ObservationTable]) -> ObservationTable:
    state = torch.cat([table.state for table in tables])
    if candidates := [table.candidates for table in tables if table.candidates is not None]:
        features = torch.cat([each.features for each in candidates])
        counts = torch.cat([each.counts for each in candidates])
        starts = counts.cumsum(0) - counts
        return ObservationTable(state, None, CandidateTable(features, counts, starts))
    example = next((table.action_mask for table in tables if table.action_mask is not None), None)
    if example is None:
        return ObservationTable(state)
    masks = []
    for table in tables:
        if table.action_mask is None:
            masks.append(example.new_ones(len(table.state), example.shape[1]))
        else:
            masks.append(table.action_mask)
    return ObservationTable(state, torch.cat(masks))
