"""The trained policy at any multipliers, in the S logged states. M metrics are constrained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reagent_lite.arrays import Bools, Floats, Ints, take_groups
from reagent_lite.budgets.regression import LoggedRows, fit_regression
from reagent_lite.bundle.exploration import Exploration, SquashedNormal, bcq_filter, probabilities
from reagent_lite.cpe.problem import Distribution
from reagent_lite.data.actions import Continuous
from reagent_lite.data.episodes import Episodes
from reagent_lite.training.batch import Candidates
from reagent_lite.training.networks import ActorCritic
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.pricing import Pricing, Regression

_CHUNK = 16_384  # states or candidates at once
_TIE_SHARE = 0.02  # of the usual gap between the best Q-value and the next
_FLOAT32_STEPS = 2e-5  # of a Q-value: a finer temperature would make rounding errors decide
_SHIFT_UPDATES, _SHIFT_BATCH_SIZE = 600, 256
_SHIFT_PENALTY = 0.02  # keeps the shift from exploiting the critics, as TD3+BC's weight does


class Prediction(NamedTuple):
    distribution: Distribution
    metrics: Floats
    """[S, M]: those of the policy's next decision, by the regression."""
    regret: Floats
    """[S]: the Q-value that it gives up there."""


class PricedPolicies(ABC):
    """Construction fits the regression of the metrics, which `episodes` must hold alone."""

    def __init__(
        self, policy: PolicyNetwork, episodes: Episodes, held_out: Bools, exploration: Exploration
    ) -> None:
        """`held_out` marks the episodes on which the regressions are stopped."""
        self._policy, self._episodes, self.exploration = policy, episodes, exploration
        self._features = self._encode_states()
        metrics = np.column_stack(list(episodes.metrics.values()))
        self.pricing = Pricing(policy.inputs, self._features.shape[1], metrics.shape[1])
        weight = np.ones(episodes.rows) if episodes.row_weight is None else episodes.row_weight
        if episodes.choices is not None:  # or the rarely explored actions would hardly be fitted
            weight = weight / np.sqrt(np.nan_to_num(episodes.propensity, nan=1.0).clip(1e-3))
        self._rows = LoggedRows(
            self._features[: episodes.rows],
            self._logged_actions(),
            torch.from_numpy(weight).float(),
            torch.from_numpy(held_out[episodes.episode_of_row]),
        )
        fit_regression(self.pricing.now, self._rows, metrics, np.ones(episodes.rows, dtype=bool))
        with torch.no_grad():
            pairs = self._rows.features.split(_CHUNK), self._rows.action.split(_CHUNK)
            self.of_logged_actions = _array(torch.cat([*map(self.pricing.now.of_action, *pairs)]))
            """[N, M]: the regression's predictions."""
        spread = metrics.std(axis=0)
        self.usual_multipliers: Floats = self._usual_gap() / np.where(spread > 0, spread, 1)
        self.pricing.usual_multipliers.copy_(torch.from_numpy(self.usual_multipliers))
        self.refresh()

    def look_ahead(self, effects: Floats, usable: Bools, multipliers: Floats) -> None:
        """Price the logged actions' `effects` [N, M + 1] on what follows at these multipliers."""
        fit_regression(self.pricing.later, self._rows, effects, usable)
        self.pricing.fitted_multipliers.copy_(torch.from_numpy(multipliers))
        self.refresh()

    def restore(self, weights: dict[str, Tensor]) -> None:
        """Go back to an earlier `pricing.state_dict()`."""
        self.pricing.load_state_dict(weights)

    @abstractmethod
    def refresh(self) -> None:
        """Call it after a regression has changed."""

    @abstractmethod
    def predict(self, multipliers: Floats) -> Prediction:
        """What the bundle with these multipliers would do."""

    @abstractmethod
    def metrics_in(self, states: Ints) -> Callable[[Floats], Floats]:
        """From multipliers to [M], the mean over these states of their next decision's metrics,
        with its effect on later ones."""

    @abstractmethod
    def _logged_actions(self) -> Tensor: ...

    @abstractmethod
    def _usual_gap(self) -> float:
        """Between the Q-values of the policy's action and of an alternative. It is above 0."""

    @torch.no_grad()
    def _encode_states(self) -> Tensor:
        policy, episodes = self._policy, self._episodes
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(episodes.states), _CHUNK))
        states = (policy.inputs.normalize_states(episodes.observations(each)) for each in chunks)
        return torch.cat([policy.network.encode(each) for each in states])


class FinitePolicies(PricedPolicies):
    """The best action by its Q-value less its price. Nearly equal ones share the decision.

    Without that sharing a metric would jump past its limit wherever many states are alike.
    """

    def __init__(
        self, policy: PolicyNetwork, episodes: Episodes, held_out: Bools, exploration: Exploration
    ) -> None:
        assert episodes.choices is not None
        self._choices, offsets = episodes.choices, episodes.choices.offsets
        self._scores, *imitation = policy.outputs(episodes.observations(), episodes.choices)
        rounding = _FLOAT32_STEPS * max(np.median(np.abs(self._scores)), policy.scale.spread)
        if (threshold := policy.recipe.filter_threshold) is not None:
            self._scores = bcq_filter(self._scores, imitation[0], offsets, threshold)
        gaps = (
            np.maximum.reduceat(self._scores, offsets[:-1]).repeat(np.diff(offsets)) - self._scores
        )
        to_second = np.minimum.reduceat(np.where(gaps > 0, gaps, np.inf), offsets[:-1])
        to_second = to_second[np.isfinite(to_second)]
        self._gap = float(max(np.median(to_second) if len(to_second) else 0.0, rounding))
        self._gaps = np.where(np.isfinite(gaps), gaps, 0.0)
        self._unpriced = exploration
        if exploration.temperature is None:
            temperature = float(max(_TIE_SHARE * self._gap, rounding))
            exploration = exploration.model_copy(update={"tie_temperature": temperature})
        super().__init__(policy, episodes, held_out, exploration)

    def refresh(self) -> None:
        self._now, self._later = map(self._of_candidates, (self.pricing.now, self.pricing.later))

    def restore(self, weights: dict[str, Tensor]) -> None:
        super().restore(weights)
        self.refresh()

    def predict(self, multipliers: Floats) -> Prediction:
        offsets = self._choices.offsets
        scores = self._scores - self._price(self._now, self._later, multipliers)
        served = probabilities(scores, offsets, self._exploration_at(multipliers))
        greedy = probabilities(scores, offsets, self.exploration.model_copy(update={"epsilon": 0}))
        metrics = np.add.reduceat(served[:, None] * self._now.numpy(), offsets[:-1])
        return Prediction(served, metrics, np.add.reduceat(greedy * self._gaps, offsets[:-1]))

    def metrics_in(self, states: Ints) -> Callable[[Floats], Floats]:
        positions, offsets = take_groups(self._choices.offsets, states)
        scores, now, later = self._scores[positions], self._now[positions], self._later[positions]
        metrics = _array(now + later[:, :-1]) / len(states)

        def mean(multipliers: Floats) -> Floats:
            priced = scores - self._price(now, later, multipliers)
            return probabilities(priced, offsets, self._exploration_at(multipliers)) @ metrics

        return mean

    def _exploration_at(self, multipliers: Floats) -> Exploration:
        return self.exploration if multipliers.any() else self._unpriced

    def _price(self, now: Tensor, later: Tensor, multipliers: Floats) -> Floats:
        return _array(self.pricing.price(now, later, torch.from_numpy(multipliers).float()))

    def _usual_gap(self) -> float:
        return self._gap

    def _logged_actions(self) -> Tensor:
        return self._as_input(self._choices.candidates[self._episodes.chosen])

    @torch.no_grad()
    def _as_input(self, candidates: Floats) -> Tensor:
        normalizer, raw = self._policy.inputs.candidate, torch.from_numpy(candidates)
        if normalizer is None:
            return raw.long()
        return torch.cat([normalizer(chunk) for chunk in raw.split(_CHUNK)])

    @torch.no_grad()
    def _of_candidates(self, regression: Regression) -> Tensor:
        """[C, outputs]"""
        parts = []
        for states in self._chunks():
            choices, features = self._choices.take(states), self._features[states]
            owner = torch.repeat_interleave(torch.from_numpy(np.diff(choices.offsets)))
            actions = self._as_input(choices.candidates)
            if self._policy.inputs.candidate is None:
                parts.append(regression(features, Candidates(None))[owner, actions])
            else:
                parts.append(regression(features, Candidates(None, actions, owner)))
        return torch.cat(parts)

    def _chunks(self) -> Iterator[Ints]:
        states = len(self._features)
        count = min(len(self._choices.candidates) // _CHUNK + 1, states)
        yield from np.array_split(np.arange(states), count)


class ContinuousPolicies(PricedPolicies):
    """The actor's mean plus a shift, which is trained on the Lagrangian of all multipliers."""

    def __init__(
        self, policy: PolicyNetwork, episodes: Episodes, held_out: Bools, exploration: Exploration
    ) -> None:
        space, network = policy.inputs.space, policy.network
        assert isinstance(space, Continuous) and isinstance(network, ActorCritic)
        self._space, self._network = space, network
        # The same draws at all multipliers, so that the metrics are a smooth function of those.
        draws = torch.randn(len(episodes.states), policy.inputs.action_width)
        self._noise = (exploration.noise or 0.0) * draws
        super().__init__(policy, episodes, held_out, exploration)

    def refresh(self) -> None:
        pricing, metrics = self.pricing, len(self.usual_multipliers)
        assert pricing.shift is not None
        weights = list(pricing.shift.parameters())
        optimizer = torch.optim.Adam(weights, 3e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _SHIFT_UPDATES)
        for _ in range(_SHIFT_UPDATES):
            features = self._features[torch.randint(len(self._features), (_SHIFT_BATCH_SIZE,))]
            pressure = 0.999 * torch.rand(_SHIFT_BATCH_SIZE, metrics)
            if metrics > 1:  # some limits may not bind
                pressure *= torch.rand_like(pressure) < 0.75
            size = pressure / (1 - pressure)
            multipliers = size * pricing.usual_multipliers
            action = self._mean(features, multipliers).tanh()
            now, later = (each.of_action(features, action) for each in (pricing.now, pricing.later))
            distance = (action - self._network.mean(features).tanh()).square().sum(1)
            loss = self._regret(features, action) + pricing.price(now, later, multipliers)
            loss = loss / self._gap + _SHIFT_PENALTY * distance
            optimizer.zero_grad()
            (loss / (1 + size.sum(1))).mean().backward(inputs=weights)
            optimizer.step()
            schedule.step()

    @torch.no_grad()
    def predict(self, multipliers: Floats) -> Prediction:
        parts = []
        for features, noise in zip(
            self._features.split(_CHUNK), self._noise.split(_CHUNK), strict=True
        ):
            mean = self._mean(features, torch.from_numpy(multipliers).float())
            metrics = self.pricing.now.of_action(features, (mean + noise).tanh())
            parts.append((mean, metrics, self._regret(features, mean.tanh())))
        means, all_metrics, regret = (_array(torch.cat(each)) for each in zip(*parts, strict=True))
        std, space = self.exploration.noise or 0.0, self._space
        return Prediction(SquashedNormal(means, std, space.low, space.high), all_metrics, regret)

    def metrics_in(self, states: Ints) -> Callable[[Floats], Floats]:
        features, noise, pricing = self._features[states], self._noise[states], self.pricing

        @torch.no_grad()
        def mean(multipliers: Floats) -> Floats:
            action = (self._mean(features, torch.from_numpy(multipliers).float()) + noise).tanh()
            later = pricing.later.of_action(features, action)[:, :-1]
            return _array((pricing.now.of_action(features, action) + later).mean(0))

        return mean

    def _mean(self, features: Tensor, multipliers: Tensor) -> Tensor:
        return self._network.mean(features) + self.pricing.mean_shift(features, multipliers)

    def _regret(self, features: Tensor, action: Tensor) -> Tensor:
        """Never below 0: where the critics prefer another action, the actor had its reasons."""
        gap = self._network.greedy_value(features) - self._network.q(features, action).amin(1)
        return gap.relu() * self._policy.scale.spread

    @torch.no_grad()
    def _usual_gap(self) -> float:
        rows = torch.randint(len(self._rows.features), (_CHUNK,))
        regret = self._regret(self._rows.features[rows], self._rows.action[rows])
        self._gap = max(float(regret.mean()), 1e-3 * self._policy.scale.spread)
        return self._gap

    def _logged_actions(self) -> Tensor:
        low, high, values = self._space.low, self._space.high, self._episodes.action_values
        assert values is not None
        return torch.from_numpy(
            2 * (values - low) / np.where(high > low, high - low, 1) - 1
        ).float()


def _array(tensor: Tensor) -> Floats:
    return tensor.double().numpy()
