"""Episodes and policies in the one form that the models work on, whatever the kind of action."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of, owners_of
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe.weights import Steps
from reagent_lite.data.choices import Choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization, Transform
from reagent_lite.normalization.module import Normalizer
from reagent_lite.settings import Settings

Policy = Floats | SquashedNormal
"""Probabilities over `Episodes.choices`, NaN in a state where they are unknown; or a density."""

_DRAWS = 2  # a continuous policy's value in a state is averaged over this many of its actions


@dataclass(frozen=True)
class Problem:
    """N rows, S states (the rows' own, then the final ones) and C candidate actions in all."""

    episodes: Episodes
    scored: Ints
    """The episodes whose return is estimated. The others only serve to fit models."""
    gamma: float
    horizon: int | None
    signals: Floats
    """[N, 1 + metrics]: the reward, then each metric."""
    discount: Floats
    """[N]: 0 after a terminal row, and only there unless gamma is 0."""
    features: NDArray[np.float32]
    """[S, width], normalized."""
    choices: Choices
    """The candidates: codes if discrete, else normalized features."""
    chosen: Ints
    """[N]: the logged action's position among the C."""
    policies: list[Any]
    """A sparse [S, C] matrix of probabilities each; a state's row is empty where unknown."""

    @cached_property
    def counted(self) -> Bools:
        """[N]: the row lies within the horizon."""
        return self.episodes.step < (self.horizon or self.episodes.rows)

    @cached_property
    def ended(self) -> Floats:
        """[N]: 1 where the episode really ended after this row, else 0."""
        return (self.episodes.complete & (self.episodes.next_state < 0)).astype(np.float64)

    @cached_property
    def owner(self) -> Ints:
        """[C]: each candidate's state."""
        return owners_of(self.choices.offsets)

    @cached_property
    def rows(self) -> Ints:
        """The scored rows, which `steps` lays out."""
        return self.rows_of(self.scored)

    @cached_property
    def steps(self) -> Steps:
        return self.steps_of(self.scored)

    @cached_property
    def units(self) -> Ints:
        """The unit of each scored episode, numbered from 0."""
        return np.unique(self.episodes.unit[self.scored], return_inverse=True)[1]

    @cached_property
    def cut(self) -> Bools:
        """For each scored episode: some of what counts lies past its last row."""
        steps = self.steps
        within = steps.lengths < (self.horizon or np.inf)
        return within & (steps.discount[steps.last] > 0)

    @cached_property
    def time_limit(self) -> int | None:
        """The length at which the episodes are evidently made to end, if there is one."""
        lengths = np.diff(self.episodes.offsets)
        longest = lengths == lengths.max()
        common = longest.sum() >= min(max(5, 0.02 * len(lengths)), len(lengths))
        return int(lengths.max()) if common and self.episodes.terminal[longest].all() else None

    @cached_property
    def logger(self) -> Any:
        """The logged actions as a policy, unknown in the final states."""
        ends = np.arange(len(self.features) + 1).clip(max=len(self.chosen))
        shape = len(self.features), len(self.owner)
        return csr_array((np.ones(len(self.chosen)), self.chosen, ends), shape=shape)

    def rows_of(self, episodes: Ints) -> Ints:
        """The rows that count, of episodes given in rising order."""
        wanted = np.zeros(len(self.episodes), dtype=bool)
        wanted[episodes] = True
        return np.flatnonzero(wanted[self.episodes.episode_of_row] & self.counted)

    def steps_of(self, episodes: Ints) -> Steps:
        lengths = np.diff(self.episodes.offsets)[episodes].clip(
            max=self.horizon or self.episodes.rows
        )
        return Steps(offsets_of(lengths), self.discount[self.rows_of(episodes)])

    def folds(self, count: int) -> list[tuple[Ints, Ints]]:
        """Places in `scored`, each with the rows of other units that its models are fitted on."""
        unit = self.episodes.unit
        spare = np.flatnonzero(~np.isin(unit, unit[self.scored]))
        if len(self.rows_of(spare)) >= 2 * len(self.rows):
            count = 1
        folds = []
        for number in range(count):
            places = np.flatnonzero(self.units % count == number)
            others = self.rows_of(np.flatnonzero(~np.isin(unit, unit[self.scored[places]])))
            if len(places) and len(others):
                folds.append((places, others))
        return folds

    def allowed_range(self, signal: int = 0) -> tuple[float, float]:
        """The least and the most that an episode could return, at the logged rewards."""
        most_steps = min(self.horizon or np.inf, self.time_limit or np.inf)
        discount = float(self.discount.max())
        if discount < 1:
            most_steps = (1 - discount**most_steps) / (1 - discount)
        elif self.episodes.terminal.all():
            most_steps = min(most_steps, self.episodes.step.max() + 1)
        low, high = self.signals[:, signal].min(), self.signals[:, signal].max()
        return (
            float(low * most_steps if low < 0 else low),
            float(high * most_steps if high > 0 else high),
        )


def pose(
    episodes: Episodes,
    scored: Bools,
    policies: Sequence[Policy],
    normalization: Normalization,
    settings: Settings,
) -> Problem:
    """The problem of estimating these policies' returns from the start of the scored episodes."""
    gamma = settings.gamma if settings.cpe.gamma is None else settings.cpe.gamma
    goes_on = ~episodes.complete | (episodes.next_state >= 0)
    going = replace(episodes, next_state=np.where(goes_on, 0, -1))
    discount = going.discounts(gamma, settings.time_unit)
    horizon = settings.cpe.horizon
    if horizon is None and gamma == 1 and not episodes.terminal.any():
        horizon = int(episodes.step.max()) + 1  # the whole of an endless episode has no sum

    if episodes.choices is None:
        choices, matrices = _drawn(episodes, policies, np.random.default_rng(settings.seed))
        chosen = choices.offsets[: episodes.rows]
    else:
        choices, chosen = episodes.choices, episodes.chosen
        matrices = [_sparse(np.asarray(policy), choices.offsets) for policy in policies]
    if episodes.schema.action_kind != "discrete":
        choices = Choices(choices.offsets, _normalized(choices.candidates, normalization.action))
    return Problem(
        episodes=episodes,
        scored=np.flatnonzero(scored & episodes.from_start),
        gamma=gamma,
        horizon=horizon,
        signals=np.column_stack([episodes.reward, *episodes.metrics.values()]),
        discount=discount,
        features=_normalized(episodes.states, normalization.state),
        choices=choices,
        chosen=chosen,
        policies=matrices,
    )


def _normalized(raw: Floats, transforms: Sequence[Transform]) -> NDArray[np.float32]:
    with torch.no_grad():
        return np.asarray(Normalizer(transforms)(torch.tensor(raw)).numpy())


def _sparse(probabilities: Floats, offsets: Ints) -> Any:
    possible = probabilities > 0
    ends = offsets_of(np.add.reduceat(possible, offsets[:-1], dtype=np.int64))
    shape = len(offsets) - 1, len(probabilities)
    return csr_array((probabilities[possible], np.flatnonzero(possible), ends), shape=shape)


def _drawn(
    episodes: Episodes, policies: Sequence[Policy], rng: np.random.Generator
) -> tuple[Choices, list[Any]]:
    """Continuous actions as candidates: in each state the logged one, then each policy's draws."""
    assert episodes.action_values is not None
    states, each = len(episodes.states), 1 + _DRAWS * len(policies)
    actions = np.zeros((states, each, episodes.action_values.shape[1]))
    actions[: episodes.rows, 0] = episodes.action_values
    offsets = np.arange(states + 1) * each
    matrices = []
    for number, policy in enumerate(policies):
        assert isinstance(policy, SquashedNormal)
        chances = np.zeros((states, each))
        for slot in range(1 + _DRAWS * number, 1 + _DRAWS * (number + 1)):
            actions[:, slot], chances[:, slot] = policy.sample(rng), 1 / _DRAWS
        matrices.append(_sparse(chances.ravel(), offsets))
    return Choices(offsets, actions.reshape(states * each, -1)), matrices
