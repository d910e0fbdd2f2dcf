"""What a run with `constraints` adds to its chosen network: a price on each action.

M is the number of constrained metrics. `budgets` fits these networks and the multipliers.
"""

import torch
from torch import Tensor, nn

from reagent_lite.data.actions import Discrete
from reagent_lite.training.batch import Candidates
from reagent_lite.training.layers import Inputs, ScalarHead, mlp
from reagent_lite.training.networks import DiscreteScorer, ParametricScorer
from reagent_lite.training.recipes import Recipe

_HIDDEN = [64, 64]
_FULL_SWING = 4.0  # before squashing, about the distance from one end of the range to the other


class _AllOutputs(ScalarHead):
    def mean(self, outputs: Tensor) -> Tensor:
        return outputs


class Regression(nn.Module):
    """Several numbers for a state and an action, in the user's units. All are 0 until fitted."""

    center: Tensor
    spread: Tensor

    def __init__(self, inputs: Inputs, width: int, outputs: int) -> None:
        super().__init__()
        is_named = isinstance(inputs.space, Discrete)
        shape = Recipe(algorithm="regression", hidden=_HIDDEN, dueling=is_named, atoms=outputs)
        scorer = DiscreteScorer if is_named else ParametricScorer
        self.scorer = scorer(width, inputs.action_width, shape, _AllOutputs())
        self.register_buffer("center", torch.zeros(outputs))
        self.register_buffer("spread", torch.zeros(outputs))

    def forward(self, features: Tensor, candidates: Candidates) -> Tensor:
        """[B, K, outputs] for named actions, or [C, outputs] for candidates."""
        outputs: Tensor = self.scorer(features, candidates)
        return self.center + self.spread * outputs

    def of_action(self, features: Tensor, action: Tensor) -> Tensor:
        """[B, outputs]"""
        return self.center + self.spread * self.scorer.of_action(features, action)


class Pricing(nn.Module):
    """Turns the policy that maximizes the reward into the one that maximizes the Lagrangian."""

    multipliers: Tensor
    """[M]: the reward that one unit of each metric is worth."""
    usual_multipliers: Tensor
    """[M]: a scale for those, at which a price is as large as the differences between Q-values."""
    fitted_multipliers: Tensor
    """[M]: those of the policy whose future `later` predicts."""

    def __init__(self, inputs: Inputs, width: int, metrics: int) -> None:
        super().__init__()
        self.now = Regression(inputs, width, metrics)
        """Each metric of the decision itself."""
        self.later = Regression(inputs, width, metrics + 1)
        """An action's effect on each metric of later decisions, and on their regret: the Q-value
        that they give up to keep the limits."""
        self.shift = None
        if not inputs.space.finite:
            self.shift = mlp(width + metrics, _HIDDEN, inputs.action_width)
        self.register_buffer("multipliers", torch.zeros(metrics))
        self.register_buffer("usual_multipliers", torch.ones(metrics))
        self.register_buffer("fitted_multipliers", torch.ones(metrics))

    def forward(self, features: Tensor, candidates: Candidates) -> Tensor:
        """What is subtracted from each action's Q-value."""
        now, later = self.now(features, candidates), self.later(features, candidates)
        return self.price(now, later, self.multipliers)

    def price(self, now: Tensor, later: Tensor, multipliers: Tensor) -> Tensor:
        """The outputs of the two regressions, weighed by multipliers [M] or [B, M]."""
        # Later decisions give up less as the multipliers fall, and at 0 the policy is unchanged.
        size = (multipliers / self.usual_multipliers).sum(-1)
        regret_share = (size / (self.fitted_multipliers / self.usual_multipliers).sum()).clamp(
            max=1
        )
        return ((now + later[..., :-1]) * multipliers).sum(-1) + regret_share * later[..., -1]

    def mean_shift(self, features: Tensor, multipliers: Tensor) -> Tensor:
        """[B, A]: what is added to a continuous actor's mean, for multipliers [M] or [B, M]."""
        assert self.shift is not None
        pressure = multipliers / (multipliers + self.usual_multipliers)
        pressure = pressure.expand(features.shape[0], -1)
        direction: Tensor = self.shift(torch.cat([features, 2 * pressure - 1], dim=1))
        return _FULL_SWING * pressure.amax(1, keepdim=True) * direction
