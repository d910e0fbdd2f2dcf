"""A policy with its weights and value model, its estimates, and the choice of a headline."""

from dataclasses import dataclass, field, replace

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe import estimators, intervals
from reagent_lite.cpe.behavior import Propensities, importance_weights
from reagent_lite.cpe.estimators import Sample
from reagent_lite.cpe.fqe import ValueModel, fit_value_models
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import Baseline, EvidenceKind, Headline, Interval, Outcome
from reagent_lite.cpe.weights import ImportanceWeights
from reagent_lite.settings import Settings

_CLEARLY_NARROWER = 0.8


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

    @property
    def effective_sample_size(self) -> float:
        return self.weights.effective_sample_size if self.weights else 0.0

    def sample(self, signal: int = 0) -> Sample:
        """Of the reward (signal 0) or of a metric."""
        reward = self.problem.signals[self.problem.rows, signal]
        values = self.model.values(signal) if self.model else None
        lags = self.memory_lags.get(signal, self.memory_lags.get(0, 0))
        return Sample(self.problem.trajectories, reward, self.weights, values, lags)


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
    problem: Problem, propensities: Propensities, settings: Settings, history: Floats | None = None
) -> tuple[list[Fitted], Fitted]:
    """The problem's targets, and the behavior policy, which has a model only if it needs one."""
    weights = [importance_weights(problem, target, propensities) for target in problem.targets]
    policies = [(target.matrix, w) for target, w in zip(problem.targets, weights, strict=True)]
    # A target that is the behavior policy shares its model, and so shows a lift of exactly 0.
    behavior = next((i for i, w in enumerate(weights) if w and not w.log_ratio.any()), None)
    if behavior is None and problem.truncated.any():
        behavior = len(policies)
        policies.append((problem.behavior_matrix, None))
    models = fit_value_models(problem, policies, settings, history)
    targets = [Fitted(problem, each, models[index]) for index, each in enumerate(weights)]
    return targets, Fitted(problem, None, None if behavior is None else models[behavior])


def estimate_signal(targets: list[Fitted], behavior: Fitted, signal: int = 0) -> Estimates:
    """The first target, against the second or, if there is none, against the logged return."""
    logged = estimators.logged(behavior.sample(signal))
    policy, *others = (estimators.estimate_all(each.sample(signal)) for each in targets)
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

    def interval(estimate: Estimate, within: tuple[float, float] = possible) -> Interval:
        return intervals.interval(estimate, problem.unit, within, comparisons)

    estimates = estimators.with_intervals(found.policy, problem.unit, possible, comparisons)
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
    problem, values = policy.problem, policy.model.immediate_values() if policy.model else None
    found = estimators.estimate_one_step(replace(policy.sample(), values=values))
    possible = float(problem.signals[:, 0].min()), float(problem.signals[:, 0].max())
    return {
        name: intervals.interval(each, problem.unit, possible, comparisons) if each else None
        for name, each in found.items()
    }
