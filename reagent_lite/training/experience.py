"""Transitions as tensors. One `discount` a row carries endings, n-step windows and time gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Bools, Floats, Ints, owners_of
from reagent_lite.data.choices import Choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.recipes import Recipe
from reagent_lite.training.scale import ValueScale


class Offer(NamedTuple):
    """What can be chosen in B states. Only scalars are ever laid out as [B, K]."""

    mask: Tensor | None
    """[B, K]; None where every action is possible."""
    candidates: Tensor | None = None
    """Parametric: [C, width], one for each true cell of the mask, in row order."""
    owner: Tensor | None = None
    """Parametric: [C], each candidate's state."""


@dataclass(frozen=True)
class Situations:
    """S normalized states, and what was on offer in each."""

    state: Tensor
    mask: Tensor | None = None
    """Discrete: [S, K], unless every action is always possible."""
    counts: Tensor | None = None
    candidates: Tensor | None = None
    """Parametric: [S] counts of the [C, width] normalized candidates."""
    starts: Tensor | None = None

    @staticmethod
    def of(states: Floats, choices: Choices | None, inputs: Inputs) -> "Situations":
        state = inputs.normalize_states(states)
        if choices is None:
            return Situations(state)
        if inputs.schema.action_kind == "parametric":
            offsets = torch.from_numpy(choices.offsets)
            candidates = inputs.normalize_candidates(choices.candidates)
            return Situations(state, None, offsets.diff(), candidates, offsets[:-1])
        mask = np.zeros((len(states), len(inputs.schema.actions)), dtype=bool)
        mask[owners_of(choices.offsets), choices.candidates] = True
        return Situations(state, None if mask.all() else torch.from_numpy(mask))

    def offer(self, states: Tensor) -> Offer:
        if self.candidates is None or self.counts is None or self.starts is None:
            return Offer(None if self.mask is None else self.mask[states])
        counts = self.counts[states]
        mask = torch.arange(int(counts.max()), device=states.device) < counts[:, None]
        owner, place = mask.nonzero(as_tuple=True)
        positions = self.starts[states][owner] + place
        return Offer(mask, self.candidates.index_select(0, positions), owner)

    def action(self, states: Tensor, place: Tensor) -> Tensor:
        """The action at a column of the offer, as a network takes it: its index or its features."""
        if self.candidates is None or self.starts is None:
            return place
        return self.candidates[self.starts[states] + place]


@dataclass(frozen=True)
class Experience:
    """R rows to learn from, which point into the situations."""

    situations: Situations
    logged: Tensor
    """[S] the column of the offer that was taken, or [S, A] a continuous action in [-1, 1]."""
    source: Tensor
    """[R] the state that the row starts in."""
    following: Tensor
    """[R] the state that it bootstraps from."""
    reward: Tensor
    """[R] the window's reward, in the networks' units."""
    discount: Tensor
    """[R]"""

    def __len__(self) -> int:
        return len(self.source)

    def to(self, device: torch.device) -> "Experience":
        moved: Experience = _moved(self, device)
        return moved


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Experience | Situations):
        return type(value)(*(_moved(getattr(value, f.name), device) for f in fields(value)))
    return None if value is None else value.to(device)


def windows(
    episodes: Episodes, discount: Floats, usable: Bools, n_step: int
) -> tuple[Ints, Ints, Floats, Floats]:
    """For each usable row: itself, and the last state, reward and discount of up to n steps.

    A window stops early at an ending, and before a row that can only be bootstrapped from.
    """
    source = np.flatnonzero(usable)
    following = episodes.next_state[source]
    reward, factor = episodes.reward[source], discount[source]
    goes_on = np.zeros(len(episodes.states) + 1, dtype=bool)  # the spare place is for -1
    goes_on[source] = True
    for _ in range(n_step - 1):
        growing = np.flatnonzero(goes_on[following])
        rows = following[growing]
        reward[growing] += factor[growing] * episodes.reward[rows]
        factor[growing] *= discount[rows]
        following[growing] = episodes.next_state[rows]
    return source, np.where(following >= 0, following, source), reward, factor


def to_experience(
    episodes: Episodes, discount: Floats, inputs: Inputs, recipe: Recipe, scale: ValueScale
) -> Experience:
    usable = episodes.complete
    if recipe.target == "sarsa":  # no action was logged in a final state
        usable = usable & (episodes.next_state < episodes.rows)
    source, following, reward, factor = windows(episodes, discount, usable, recipe.n_step)
    if episodes.choices is None:
        assert episodes.action_values is not None
        taken = inputs.unit_actions(episodes.action_values)
    elif episodes.schema.action_kind == "parametric":
        taken = torch.tensor(episodes.action_index)
    else:
        taken = torch.from_numpy(episodes.choices.candidates[episodes.chosen]).long()
    logged = taken.new_zeros((len(episodes.states), *taken.shape[1:]))
    logged[: episodes.rows] = taken
    # With Q = offset + spread * q, this reward makes q obey the same Bellman equation.
    inner_reward = (reward - scale.offset * (1 - factor)) / scale.spread
    return Experience(
        Situations.of(episodes.states, episodes.choices, inputs),
        logged,
        torch.from_numpy(source),
        torch.from_numpy(following),
        torch.from_numpy(inner_reward).float(),
        torch.from_numpy(factor).float(),
    )


def join(parts: Sequence[Experience]) -> Experience:
    """One experience with the rows of all, in order."""
    if len(parts) == 1:
        return parts[0]
    pieces = [part.situations for part in parts]
    shifts = np.cumsum([0, *(len(piece.state) for piece in pieces[:-1])]).tolist()
    mask = counts = candidates = starts = None
    masks = [piece.mask for piece in pieces if piece.mask is not None]
    if masks:
        mask = torch.cat(
            [
                masks[0].new_ones(len(p.state), masks[0].shape[1]) if p.mask is None else p.mask
                for p in pieces
            ]
        )
    if pieces[0].candidates is not None:
        candidates = torch.cat([p.candidates for p in pieces if p.candidates is not None])
        counts = torch.cat([p.counts for p in pieces if p.counts is not None])
        starts = counts.cumsum(0) - counts
    return Experience(
        Situations(torch.cat([piece.state for piece in pieces]), mask, counts, candidates, starts),
        torch.cat([part.logged for part in parts]),
        torch.cat([part.source + shift for part, shift in zip(parts, shifts, strict=True)]),
        torch.cat([part.following + shift for part, shift in zip(parts, shifts, strict=True)]),
        torch.cat([part.reward for part in parts]),
        torch.cat([part.discount for part in parts]),
    )
