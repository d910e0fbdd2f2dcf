"""Episodes and policies in the one form that the models work on, whatever the kind of action."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from reagent_lite.arrays import Bools, Floats, Ints, offsets_of, owners_of
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe.duplicates import Duplicates, find_duplicates
from reagent_lite.cpe.features import normalize, normalize_observations, normalized_width
from reagent_lite.cpe.samples import ScoredEpisodes
from reagent_lite.cpe.survey import Survey
from reagent_lite.cpe.weights import Trajectories
from reagent_lite.data.choices import Choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings

Distribution = Floats | SquashedNormal
"""A policy in every state: probabilities over `Episodes.choices` (NaN if unknown), or a density."""

_DRAWS = 2  # a continuous policy's value in a state is averaged over this many of its actions


@dataclass(frozen=True)
class Target:
    """A policy to be evaluated."""

    matrix: Any
    """Sparse [S, C] probabilities. A state's row is empty where the policy is unknown."""
    distribution: Distribution


@dataclass(frozen=True)
class Problem:
    """N rows, S states (the rows' own, then the final ones) and C candidate actions in all."""

    episodes: Episodes
    scored: Ints
    """The episodes whose return is estimated. The others only serve to fit models."""
    gamma: float
    horizon: int | None
    signals: Floats
    """[N, signals]: the reward, then each metric. After any metrics comes a column of ones, whose
    return is the discounted number of decisions."""
    discount: Floats
    """[N]: 0 after a terminal row, and only there unless gamma is 0."""
    features: NDArray[np.float32]
    """[S, width], normalized. Of a wide category they hold only a random code: see `features`."""
    state_width: int
    """The columns of `features` that are the state's own. Any others are of earlier steps."""
    categories: NDArray[np.int32]
    """[S, wide categories]: the index of each one's value."""
    action_categories: NDArray[np.int32]
    """[C, wide categories]: the same for the features of parametric actions."""
    category_count: int
    choices: Choices
    """The candidates: indexes of discrete actions, or else normalized action features."""
    logged_action: Ints
    """[N]: the logged action's index among the C candidates."""
    targets: list[Target]
    duplicates: Duplicates | None
    survey: Survey | None = None
    """Of all the scored episodes, if this problem holds only a sample of them."""
    streamed: Callable[[], Iterable["Problem"]] = tuple
    """It reads the others, as problems with the same targets, in the dataset's order."""

    @property
    def named_actions(self) -> bool:
        """Whether the candidates are indexes of discrete actions, and not rows of features."""
        return self.choices.candidates.ndim == 1

    @cached_property
    def in_horizon(self) -> Bools:
        """[N]"""
        return self.episodes.step < (self.horizon or self.episodes.rows)

    @cached_property
    def terminal(self) -> Floats:
        """[N]: 1 where the episode really ended after this row, else 0."""
        return (self.episodes.complete & (self.episodes.next_state < 0)).astype(np.float64)

    @cached_property
    def candidate_state(self) -> Ints:
        """[C]: each candidate's state."""
        return owners_of(self.choices.offsets)

    @cached_property
    def candidate_count(self) -> Ints:
        """[S]"""
        return np.diff(self.choices.offsets)

    def categories_of(self, candidates: Ints) -> NDArray[np.int32]:
        """The indexes of these candidates' wide categories, after those of their states."""
        of_states = self.categories[self.candidate_state[candidates]]
        return np.hstack([of_states, self.action_categories[candidates]])

    @cached_property
    def sample_weight(self) -> Floats:
        """Each episode's sampling weight, scaled to a mean of 1 over the scored episodes."""
        weight = self.episodes.sample_weight
        return (
            np.ones(len(self.episodes)) if weight is None else weight / weight[self.scored].mean()
        )

    @cached_property
    def row_weight(self) -> Floats:
        """[N]: the sampling weight of each row's episode."""
        return self.sample_weight[self.episodes.episode_of_row]

    def fit_weight(self, rows: Ints) -> Floats | None:
        """The `sample_weight` for fitting a model on these rows; None if the logs have none."""
        return None if self.episodes.sample_weight is None else self.row_weight[rows]

    @cached_property
    def rows(self) -> Ints:
        """The scored rows, which `trajectories` lays out."""
        return self.rows_of(self.scored)

    @cached_property
    def trajectories(self) -> Trajectories:
        return self.trajectories_of(self.scored)

    @property
    def unit(self) -> Ints:
        """The unit of each scored episode in memory, numbered from 0."""
        return self.trajectories.unit

    @cached_property
    def all_scored(self) -> ScoredEpisodes:
        """The episodes that the report's estimates are of, whether in memory or streamed."""
        survey = self.survey
        if survey is None:
            layout = self.trajectories
            return ScoredEpisodes(layout.lengths, layout.sample_weight, layout.unit)
        return ScoredEpisodes(
            survey.lengths.clip(max=self.horizon) if self.horizon else survey.lengths,
            survey.sample_weight / survey.sample_weight.mean(),
            np.unique(survey.unit, return_inverse=True)[1],
            np.flatnonzero(survey.in_sample),
        )

    @cached_property
    def all_truncated(self) -> int:
        """How many of those are `truncated`."""
        if self.survey is None or self.gamma == 0:
            return int(self.truncated.sum())
        within_horizon = self.survey.lengths < (self.horizon or np.inf)
        return int((within_horizon & ~self.survey.terminal).sum())

    def first_values(self, feature: int) -> Floats:
        """One encoded feature of the first state of each of `all_scored`."""
        if self.survey:
            return self.survey.first_values(feature)
        values: Floats = self.episodes.states[self.episodes.offsets[self.scored], feature]
        return values

    def signal_values(self, signal: int) -> Floats:
        """A reward or metric in the rows in memory, and its extremes in the streamed ones."""
        if self.survey is None or signal == len(self.survey.extremes):  # the count of decisions
            return self.signals[:, signal]
        return np.concatenate([self.signals[:, signal], self.survey.extremes[signal]])

    @cached_property
    def truncated(self) -> Bools:
        """For each scored episode: some of its return within the horizon follows its last row."""
        layout = self.trajectories
        return (layout.lengths < (self.horizon or np.inf)) & (layout.discount[layout.last] > 0)

    @cached_property
    def still_logged(self) -> Floats:
        """By step, up to the last truncation: the probability that none has come before it.

        This is the Kaplan-Meier estimate, with truncation as the event.
        """
        layout = self.trajectories
        cut = np.bincount(layout.lengths[self.truncated], layout.sample_weight[self.truncated])
        go_on = np.append(np.bincount(layout.step, layout.row_weight), 0.0)[: len(cut)]
        return np.cumprod(go_on / (go_on + cut))

    @cached_property
    def time_limit(self) -> int | None:
        """The length at which the episodes are evidently made to end, if there is one."""
        lengths = np.diff(self.episodes.offsets)
        if self.survey and self.survey.lengths.max() > lengths.max():
            return None
        longest = lengths == lengths.max()
        common = longest.sum() >= min(max(5, 0.02 * len(lengths)), len(lengths))
        return int(lengths.max()) if common and self.episodes.terminal[longest].all() else None

    @cached_property
    def behavior_matrix(self) -> Any:
        """The logged actions as a policy, like `Target.matrix`. It is unknown in final states."""
        rows = len(self.logged_action)
        ends = np.arange(len(self.features) + 1, dtype=np.int32).clip(max=rows)
        shape = len(self.features), len(self.candidate_state)
        return csr_array((np.ones(rows), self.logged_action.astype(np.int32), ends), shape=shape)

    def rows_of(self, episodes: Ints) -> Ints:
        """The rows within the horizon, of episodes given in rising order."""
        wanted = np.zeros(len(self.episodes), dtype=bool)
        wanted[episodes] = True
        return np.flatnonzero(wanted[self.episodes.episode_of_row] & self.in_horizon)

    def trajectories_of(self, episodes: Ints) -> Trajectories:
        lengths = np.diff(self.episodes.offsets)[episodes]
        return Trajectories.of(
            offsets_of(lengths.clip(max=self.horizon or self.episodes.rows)),
            self.discount[self.rows_of(episodes)],
            self.sample_weight[episodes],
            np.unique(self.episodes.unit[episodes], return_inverse=True)[1],
        )

    def folds(self, count: int) -> list["Fold"]:
        """The folds for cross-fitting: one is enough if the unscored units have plenty of rows."""
        unit = self.episodes.unit
        unscored = np.flatnonzero(~np.isin(unit, unit[self.scored]))
        if len(self.rows_of(unscored)) >= 2 * len(self.rows):
            count = 1
        folds = []
        for number in range(count):
            index = np.flatnonzero(self.unit % count == number)
            episodes = self.scored[index]
            fit_rows = self.rows_of(np.flatnonzero(~np.isin(unit, unit[episodes])))
            if len(index) and len(fit_rows):
                rows = self.rows_of(episodes)
                folds.append(Fold(index, np.searchsorted(self.rows, rows), rows, fit_rows))
        return folds

    def possible_returns(self, signal: int = 0) -> tuple[float, float]:
        """The least and the most that an episode could return, at the logged rewards."""
        most_steps = min(self.horizon or np.inf, self.time_limit or np.inf)
        discount = float(self.discount.max())
        if discount < 1:
            most_steps = (1 - discount**most_steps) / (1 - discount)
        elif self.episodes.terminal.all() and not self.all_truncated:
            most_steps = min(
                most_steps, max(self.episodes.step.max() + 1, self.all_scored.lengths.max())
            )
        values = self.signal_values(signal)
        low, high = values.min(), values.max()
        return (
            float(low * most_steps if low < 0 else low),
            float(high * most_steps if high > 0 else high),
        )


@dataclass(frozen=True)
class Fold:
    """Some of the scored units, and the rows of all other units, on which their models are fit."""

    episode_index: Ints
    """Into `Problem.scored`."""
    row_index: Ints
    """Into `Problem.rows`."""
    rows: Ints
    fit_rows: Ints


def build_problem(
    episodes: Episodes,
    scored: Bools,
    policies: Sequence[Distribution],
    normalization: Normalization,
    settings: Settings,
    survey: Survey | None = None,
) -> Problem:
    """The problem of estimating these policies' returns from the start of the scored episodes."""
    gamma = settings.gamma if settings.cpe.gamma is None else settings.cpe.gamma
    # A truncated episode goes on even where its next state was not logged.
    goes_on = ~episodes.complete | (episodes.next_state >= 0)
    continuing = replace(episodes, next_state=np.where(goes_on, 0, -1))
    horizon = settings.cpe.horizon
    any_ends = episodes.terminal.any() or (survey is not None and survey.terminal.any())
    if horizon is None and gamma == 1 and not any_ends:
        # An endless episode has no undiscounted return.
        horizon = max(int(episodes.step.max()) + 1, int(survey.lengths.max()) if survey else 0)

    duplicates = find_duplicates(episodes)
    if duplicates:
        episodes = duplicates.merged
        policies = [duplicates.sum_copies(np.asarray(policy)) for policy in policies]
    if episodes.choices is None:
        rng = np.random.default_rng(settings.seed)
        choices, matrices = _sample_candidates(episodes, policies, rng)
        logged_action = choices.offsets[: episodes.rows]
    else:
        choices, logged_action = episodes.choices, episodes.chosen
        matrices = [_sparse(np.asarray(policy), choices.offsets) for policy in policies]
    states = normalize_observations(episodes, normalization)
    action_categories = np.empty((len(choices.candidates), 0), dtype=np.int32)
    category_count = states.category_count
    if episodes.schema.action_space.feature_column:
        actions = normalize(choices.candidates, normalization.action, first_index=category_count)
        choices = Choices(choices.offsets, actions.numbers)
        action_categories, category_count = actions.categories, actions.category_count
    signals = [episodes.reward, *episodes.metrics.values()]
    if episodes.metrics:
        signals.append(np.ones(episodes.rows))
    return Problem(
        episodes=episodes,
        scored=np.flatnonzero(scored & episodes.from_start),
        gamma=gamma,
        horizon=horizon,
        signals=np.column_stack(signals),
        discount=continuing.discounts(gamma, settings.time_unit),
        features=states.numbers,
        state_width=normalized_width(normalization.state),
        categories=states.categories,
        action_categories=action_categories,
        category_count=category_count,
        choices=choices,
        logged_action=logged_action,
        targets=[Target(*pair) for pair in zip(matrices, policies, strict=True)],
        duplicates=duplicates,
        survey=survey,
    )


def _sparse(probabilities: Floats, offsets: Ints) -> Any:
    """With 32-bit indexes, and without a copy if the policy explores every candidate."""
    positive = probabilities > 0
    shape = len(offsets) - 1, len(probabilities)
    columns = np.arange(len(probabilities), dtype=np.int32)
    if not positive.all():
        offsets = offsets_of(np.add.reduceat(positive, offsets[:-1], dtype=np.int64))
        probabilities, columns = probabilities[positive], columns[positive]
    return csr_array((probabilities, columns, offsets.astype(np.int32)), shape=shape)


def _sample_candidates(
    episodes: Episodes, policies: Sequence[Distribution], rng: np.random.Generator
) -> tuple[Choices, list[Any]]:
    """Continuous actions as candidates: in each state the logged one, then each policy's draws."""
    assert episodes.action_values is not None
    states, per_state = len(episodes.states), 1 + _DRAWS * len(policies)
    actions = np.zeros((states, per_state, episodes.action_values.shape[1]))
    actions[: episodes.rows, 0] = episodes.action_values
    offsets = np.arange(states + 1) * per_state
    matrices = []
    for number, policy in enumerate(policies):
        assert isinstance(policy, SquashedNormal)
        probabilities = np.zeros((states, per_state))
        for slot in range(1 + _DRAWS * number, 1 + _DRAWS * (number + 1)):
            actions[:, slot] = policy.sample(rng)
            probabilities[:, slot] = 1 / _DRAWS
        matrices.append(_sparse(probabilities.ravel(), offsets))
    return Choices(offsets, actions.reshape(states * per_state, -1)), matrices
