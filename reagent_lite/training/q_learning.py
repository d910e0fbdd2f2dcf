"""DQN and its variants, for discrete and for parametric actions."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from reagent_lite.training.experience import Experience
from reagent_lite.training.learner import Learner
from reagent_lite.training.q_networks import QNetwork


class QLearner(Learner[QNetwork]):
    def targets(self, data: Experience, rows: Tensor) -> Tensor:
        following = data.following[rows]
        state = data.situations.state.index_select(0, following)
        if self.recipe.target == "sarsa":
            place = data.logged[following]
        else:
            chooser = self.trained if self.recipe.double else self.averaged
            place = chooser.best(state, data.situations.offer(following))
        outputs = self.averaged.q.taken(state, data.situations.action(following, place))
        return self.averaged.q.head.target(outputs, data.reward[rows], data.discount[rows])

    def loss(
        self, data: Experience, rows: Tensor, targets: Tensor, turn: int
    ) -> tuple[Tensor, Tensor]:
        recipe, network = self.recipe, self.trained
        source = data.source.index_select(0, rows)
        state = data.situations.state.index_select(0, source)
        place = data.logged.index_select(0, source)
        fractions = torch.rand_like(targets) if recipe.head == "iqn" else None
        outputs = network.q.taken(state, data.situations.action(source, place), fractions)
        bellman = network.q.head.loss(outputs, targets, fractions)
        if recipe.safeguard == "none":
            return bellman, bellman

        # CQL's term (Kumar et al. 2020), logsumexp(Q) - Q(logged), is the cross-entropy of the
        # Q-values. BCQ and cloning put the same term on a network of its own.
        scorer, weight = network.q, recipe.cql_weight
        if network.imitation is not None:
            scorer, weight = network.imitation, 1.0
        logits = scorer.offered(state, data.situations.offer(source))
        return bellman + weight * cross_entropy(logits, place, reduction="none"), bellman

    def values(self, data: Experience, rows: Tensor) -> Tensor:
        source = data.source[rows]
        state = data.situations.state[source]
        place = self.averaged.best(state, data.situations.offer(source))
        outputs = self.averaged.q.taken(state, data.situations.action(source, place))
        return self.averaged.q.head.mean(outputs)
