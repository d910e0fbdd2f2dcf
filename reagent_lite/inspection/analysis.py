"""Fitting the models, and following the action's effects through the state to the reward."""

import numpy as np

from reagent_lite.arrays import Bools, Ints
from reagent_lite.inspection.behavior import Behavior, balance_test, estimate_behavior
from reagent_lite.inspection.design import ENDING, LATER_REWARDS, NEXT_REWARD, REWARD, Design
from reagent_lite.inspection.effects import Effects, estimate_effects, outcome_effects
from reagent_lite.inspection.findings import Verdict
from reagent_lite.inspection.models import ActionModel
from reagent_lite.inspection.statistics import Estimate, Matrix, critical_z, residuals
from reagent_lite.inspection.treatment import Treatment

# The least share of variance for which an outcome, or a feature, counts as depending on another.
_MIN_FOR_OUTCOME, _MIN_FOR_FEATURE = 5e-4, 5e-3


class Analysis:
    """What the action changes, by models that are not given the `excluded` groups of inputs.

    Attributes:
        imbalanced: A group that contradicts the logged propensities, which are then not used.
        moved: [groups] whether the action changes each in the next state.
        downstream: [groups] whether each is moved, or depends on one that is.
        mediated: Those of `REWARD` and `ENDING` that depend on the downstream groups.
        is_proxy: Whether that dependence is only through hidden state, which no action changes.
    """

    def __init__(
        self,
        design: Design,
        excluded: Bools,
        treatment: Treatment,
        logged: Behavior | None,
        seed: int,
    ) -> None:
        self.design = design = design.without(excluded)
        self.imbalanced = None if logged is None else balance_test(design, logged)
        if logged is not None and self.imbalanced is None:
            self.behavior = logged
        else:
            self.behavior = estimate_behavior(design, treatment, seed)
        actions, residual = treatment.taken, self.behavior.treatment_residual
        self.outcome_model = ActionModel(design, design.outcomes, actions, residual, seed)
        self.on_outcomes = outcome_effects(design, self.outcome_model, self.behavior, seed)

        self.dynamics_model: ActionModel | None = None
        self.on_state = Effects(np.zeros((3, design.groups - 1)), np.zeros(design.groups - 1, bool))
        if design.changes is not None:
            self.dynamics_model = ActionModel(design, design.changes, actions, residual, seed)
            self.on_state = estimate_effects(
                design, self.dynamics_model, self.behavior, seed, tests=design.groups
            )
        # The last group, the step number, is no target: no action can move it.
        self.moved = np.append(self.on_state.found, False) & ~excluded
        self.downstream = self.moved
        self.mediated: list[int] = []
        self.is_proxy = False
        if self.dynamics_model is not None and self.moved.any():
            self._trace_mediation(self.dynamics_model, excluded, np.random.default_rng(seed))

    def _trace_mediation(
        self, dynamics: ActionModel, excluded: Bools, rng: np.random.Generator
    ) -> None:
        """Grow `downstream` until the reward or the ending depends on it, or nothing else does."""
        design = self.design
        while True:
            loss = _conditional_importance(design, self.outcome_model, self.downstream, rng)
            depends = (loss.z > critical_z(2)) & (loss.value > _MIN_FOR_OUTCOME)
            self.mediated = [outcome for outcome in (REWARD, ENDING) if depends[outcome]]
            if self.mediated:
                proxy = _proxy_test(design, self.moved, dynamics, self.outcome_model, self.behavior)
                self.is_proxy = bool(proxy[self.mediated].all())
                return
            loss = _conditional_importance(design, dynamics, self.downstream, rng)
            depends = (loss.z > critical_z(design.groups)) & (loss.value > _MIN_FOR_FEATURE)
            added = np.append(depends, False) & ~excluded & ~self.downstream
            if not added.any():
                return
            self.downstream = self.downstream | added

    @property
    def changes_later_rewards(self) -> bool:
        return bool(self.on_outcomes.found[[NEXT_REWARD, LATER_REWARDS]].any())

    @property
    def verdict(self) -> Verdict:
        found = self.on_outcomes.found
        if not self.design.has_rewards:
            return "no_signal"
        if (self.mediated and not self.is_proxy) or self.changes_later_rewards or found[ENDING]:
            return "sequential"
        return "bandit" if found[REWARD] else "no_signal"


def permutation_importance(
    design: Design, model: ActionModel, rng: np.random.Generator
) -> Estimate:
    """[features]: the share of variance lost by permuting each, averaged over the outcomes.

    scikit-learn's function of this name does not serve. It permutes one column at a time, which
    splits a one-hot feature. It gives no per-row losses, from which the intervals come. And it
    predicts from all inputs for each, which took 6 times as long on 6,000 rows of 500 features.
    """
    varying = [
        each for each in (REWARD, ENDING, LATER_REWARDS) if model.targets.values[:, each].any()
    ]
    losses = np.zeros((len(design.inputs), len(design.features)), np.float32)
    if varying:
        for feature in range(len(design.features)):
            columns = design.columns(feature)
            loss = _permutation_loss(model, columns, design.inputs[:, columns], rng)
            losses[:, feature] = loss[:, varying].mean(axis=1)
    return design.sample.estimate(losses)


def _conditional_importance(
    design: Design, model: ActionModel, groups: Bools, rng: np.random.Generator
) -> Estimate:
    """For each group of targets, the share of variance that depends on these groups of inputs.

    Only their residual, given the other inputs and the action, is permuted. A feature then gets no
    credit for being correlated with one that matters.
    """
    columns, sample = design.columns(groups), model.targets.sample
    others = np.delete(model.inputs, columns, axis=1)
    own_part = residuals(model.inputs[:, columns], others, sample.weight)
    return sample.estimate(model.targets.by_group(_permutation_loss(model, columns, own_part, rng)))


def _proxy_test(
    design: Design, groups: Bools, dynamics: ActionModel, outcomes: ActionModel, behavior: Behavior
) -> Bools:
    """[outcomes]: whether these groups predict the outcome only as a proxy of hidden state.

    A count of past clicks predicts clicks because it reveals the user, but an action that raises
    the count changes nobody. The treatment residual is an instrument: the model predicts a gain
    from the change that it caused, and for a proxy the model's error cancels that gain.
    """
    columns, changes = design.columns(groups), dynamics.targets
    caused = np.zeros((len(design.inputs), len(columns)), np.float32)
    caused[changes.rows] = (dynamics.effect * changes.scale)[:, columns]
    caused = design.previous(caused)
    gain = (outcomes.response(columns, caused) - outcomes.response(columns, -caused)) / 2
    weighted = gain * design.previous(behavior.weight)
    canceled = design.sample.estimate(-weighted * outcomes.residual)
    mostly = canceled.value > 0.6 * design.sample.mean(weighted * gain)
    return np.asarray((canceled.z > critical_z(2)) & mostly)


def _permutation_loss(
    model: ActionModel, columns: Ints, values: Matrix, rng: np.random.Generator
) -> Matrix:
    """[rows, targets]: half the growth of the squared error when `values` are permuted.

    Half, because a permuted value is off by twice the variance that the feature carries.
    """
    weight = model.targets.sample.weight.astype(np.float64)
    donors = rng.choice(len(values), len(values), p=weight / weight.sum())
    response = model.response(columns, values[donors] - values)
    return np.asarray(response * (response / 2 - model.residual))
