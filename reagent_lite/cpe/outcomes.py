"""A policy with its weights and value model, its estimates, and the choice of a headline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from reagent_lite.arrays import Floats, Ints
from reagent_lite.console import stage
from reagent_lite.cpe import estimators, intervals, memory
from reagent_lite.cpe.behavior import Propensities, importance_weights
from reagent_lite.cpe.fqe import History, SampleModels, ValueModel, fit_value_models
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Baseline, EvidenceKind, Headline, Interval, Outcome
from reagent_lite.cpe.samples import Rows, Sample
from reagent_lite.cpe.streaming import Stream
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.settings import Settings

_CLEARLY_NARROWER = 0.8

Weights = Sequence[ImportanceWeights | None]


@dataclass(frozen=True)
class Fitted:
    """What the estimators need of one policy."""

    problem: Problem
    weights: ImportanceWeights | None
    model: ValueModel | None
    memory_lags: dict[int, int] = field(default_factory=dict)
    """By signal, the lags of the memory correction. One that is absent has the reward's."""
    stressed: dict[int, Floats] = field(default_factory=dict)
    """By checked signal, [cases, 2]: the policy's and the baseline's values in the stress test."""
    stream: tuple[Stream, int] | None = None
    """If the problem is a sample, the scores of all the rows, and this policy's number in them."""

    @cached_property
    def reward_rows(self) -> Rows:
        """`rows()`, which keeps what it has found of the weights."""
        return self.rows()

    @property
    def effective_sample_size(self) -> float:
        return self.reward_rows.effective_sample_size

    def sample(self, signal: int = 0) -> Sample:
        """The scored rows that are in memory, with the reward (signal 0) or a metric."""
        reward = self.problem.signals[self.problem.rows, signal]
        values = self.model.values(signal) if self.model else None
        return Sample(self.problem.trajectories, reward, self.weights, values, self._lags(signal))

    def rows(self, signal: int = 0) -> Rows:
        """All the scored rows, in memory or streamed."""
        if self.stream is None:
            return self.sample(signal)
        return self.stream[0].rows(self.stream[1], signal, self._lags(signal))

    def immediate_rows(self) -> Rows:
        """The same, with the values of the immediate reward."""
        if self.stream is None:
            values = self.model.immediate_values() if self.model else None
            return replace(self.sample(), values=values)
        return self.stream[0].rows(self.stream[1], None)

    def measure_memory(self, signal: int) -> list[memory.Measurements]:
        """Of each of `memory.memory_terms`, in all the scored rows."""
        if self.stream:
            return self.stream[0].memory_terms(self.stream[1], signal)
        aggregated = self.model is not None and self.model.kind == "trees"
        terms = memory.memory_terms(self.problem, self.sample(signal), aggregated=aggregated)
        return [memory.measure(term) for term in terms]

    def _lags(self, signal: int) -> int:
        return self.memory_lags.get(signal, self.memory_lags.get(0, 0))


@dataclass(frozen=True)
class Estimates:
    """Of one signal, by estimator. An estimator that gives no number is absent."""

    signal: int
    logged: Estimate
    policy: dict[str, Estimate]
    baseline: dict[str, Estimate]
    stressed: Floats | None = None
    """As in `Fitted`."""

    def lift(self, name: str) -> Estimate | None:
        if name in self.policy and name in self.baseline:
            return intervals.difference(self.policy[name], self.baseline[name])
        return None


def fit_policies(
    problem: Problem, propensities: Propensities, settings: Settings, history: History | None = None
) -> tuple[list[Fitted], Fitted]:
    """The problem's targets, and the behavior policy, which has a model only if it needs one."""
    weights = [importance_weights(problem, target, propensities) for target in problem.targets]
    # A target that is the behavior policy shares its model, and so shows a lift of exactly 0.
    behavior = next((i for i, w in enumerate(weights) if w and not w.log_ratio.any()), None)
    if behavior is None and problem.all_truncated:
        behavior = len(weights)

    def matrices(some: Problem) -> list[Any]:
        own = [some.behavior_matrix] if behavior == len(weights) else []
        return [target.matrix for target in some.targets] + own

    def fitted(
        some: Problem, weights: Weights, models: Sequence[ValueModel | None]
    ) -> list[Fitted]:
        targets = [Fitted(some, each, models[index]) for index, each in enumerate(weights)]
        return [*targets, Fitted(some, None, None if behavior is None else models[behavior])]

    policies = list(zip_longest(matrices(problem), weights))
    features = history.features(problem) if history else None
    models = fit_value_models(problem, policies, settings, features)
    found = fitted(problem, weights, models)
    if problem.survey:
        others = SampleModels(problem, policies, settings, features) if models[0] else None

        def score(chunk: Problem) -> list[Fitted]:
            of_chunk = propensities.of(chunk)
            weights = [importance_weights(chunk, target, of_chunk) for target in chunk.targets]
            if others is None:
                return fitted(chunk, weights, models)
            features = history.features(chunk) if history else None
            return fitted(chunk, weights, others.predict(chunk, matrices(chunk), features))

        found = _with_stream(found, score, settings)
    return found[:-1], found[-1]


def limited_signals(problem: Problem, settings: Settings) -> list[int]:
    """The reward, and each metric that has a guardrail, a ceiling or a constraint."""
    limits = settings.limited_metrics
    metrics = enumerate(problem.episodes.metrics, start=1)
    return [0, *(signal for signal, name in metrics if name in limits)]


def _with_stream(
    of_sample: list[Fitted], score: Callable[[Problem], list[Fitted]], settings: Settings
) -> list[Fitted]:
    """The policies of a sample, once all the other scored episodes have been scored too."""
    sample = of_sample[0].problem
    episodes = sample.all_scored
    assert episodes.in_sample is not None
    stream = Stream(episodes, limited_signals(sample, settings))
    stream.add(sample, episodes.in_sample, [(each.weights, each.model) for each in of_sample])
    waiting = np.delete(np.arange(len(episodes)), episodes.in_sample)
    with stage("Streaming episodes", len(waiting)) as advance:
        for chunk in sample.streamed():
            index, waiting = np.split(waiting, [len(chunk.scored)])
            stream.add(chunk, index, [(each.weights, each.model) for each in score(chunk)])
            advance(len(index))
            del chunk  # before the next is read
    return [replace(each, stream=(stream, number)) for number, each in enumerate(of_sample)]


def estimate_signal(targets: list[Fitted], behavior: Fitted, signal: int = 0) -> Estimates:
    """The first target, against the second or, if there is none, against the logged return."""
    logged = estimators.logged(behavior.rows(signal))
    policy, *others = (estimators.estimate_all(each.rows(signal)) for each in targets)
    baseline = others[0] if others else dict.fromkeys(estimators.ESTIMATORS, logged)
    return Estimates(signal, logged, policy, baseline, targets[0].stressed.get(signal))


def choose_headline(
    found: Estimates, evidence: EvidenceKind, assume_markov: bool, unit: Ints
) -> str | None:
    """The best estimator for this kind of evidence, whatever the size or sign of its lift.

    With importance weights that is WDR, or WIPS if its lift is clearly more precise.
    """
    marginal = "mdr" if assume_markov else "mdr_memory"
    if evidence == "marginal_weights" and found.lift(marginal):
        return marginal
    lifts = {name: lift for name in ("wdr", "wips", "dm") if (lift := found.lift(name))}
    if evidence != "importance_weights" and "dm" in lifts:
        return "dm"
    if "wdr" in lifts and "wips" in lifts:
        wdr, wips = (intervals.standard_error(lifts[name], unit) for name in ("wdr", "wips"))
        return "wips" if wips < _CLEARLY_NARROWER * wdr else "wdr"
    return next(iter(lifts), None)


def outcome(
    problem: Problem, found: Estimates, headline: str | None, baseline_name: str, comparisons: int
) -> Outcome:
    """The estimates with their intervals, as the report holds them."""
    low, high = possible = problem.possible_returns(found.signal)
    unit = problem.all_scored.unit

    def interval(estimate: Estimate, within: tuple[float, float] = possible) -> Interval:
        return intervals.interval(estimate, unit, within, comparisons)

    estimates = estimators.with_intervals(found.policy, unit, possible, comparisons)
    difference, possible_lifts = found.lift(headline or ""), (low - high, high - low)
    lift = interval(difference, possible_lifts) if difference else None
    against = found.logged if len(problem.targets) == 1 else found.baseline.get(headline or "")
    baseline = interval(against) if against else None
    if found.stressed is not None and (corrected := estimates["mdr_memory"]):
        of_policy, of_baseline = found.stressed.T
        estimates["mdr_memory"] = intervals.stress_range(corrected, of_policy, possible)
        if headline == "mdr_memory" and lift and baseline:
            lift = intervals.stress_range(lift, of_policy - of_baseline, possible_lifts)
            baseline = intervals.stress_range(baseline, of_baseline, possible)
    leading = estimates[headline] if headline else None
    return Outcome(
        logged=interval(found.logged),
        baseline=Baseline(name=baseline_name, **dict(baseline)) if baseline else None,
        estimates=estimates,
        headline=Headline(estimator=headline, **dict(leading)) if headline and leading else None,
        lift=lift,
    )


def one_step_outcome(policy: Fitted, comparisons: int) -> dict[str, Interval | None]:
    found = estimators.estimate_one_step(policy.immediate_rows())
    rewards, unit = policy.problem.signal_values(0), policy.problem.all_scored.unit
    possible = float(rewards.min()), float(rewards.max())
    return {
        name: intervals.interval(each, unit, possible, comparisons) if each else None
        for name, each in found.items()
    }
