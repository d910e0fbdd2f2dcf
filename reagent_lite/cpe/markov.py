"""The Markov check, the refit with history if it fails, and the lags of the memory correction."""

from dataclasses import dataclass, replace

from reagent_lite.arrays import Floats
from reagent_lite.cpe import estimators, intervals, memory
from reagent_lite.cpe.behavior import Propensities
from reagent_lite.cpe.estimators import Sample
from reagent_lite.cpe.fqe import history_features
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.outcomes import Fitted, fit_policies
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import MarkovCheck
from reagent_lite.settings import Settings

_EASY_TO_FIND = 4.0  # a lift of this many standard errors clears zero 98 times in 100
_STRESS_LAGS = 16


@dataclass(frozen=True)
class Findings:
    """What the residuals of one signal show of hidden state."""

    p_value: float
    reach: int
    """The lags within which it shows beyond chance; 0 if it does not."""
    lags: int
    """For the memory correction."""
    stressed: tuple[float, float]
    """The lowest and the highest lift that the signs of it allow."""


@dataclass(frozen=True)
class Checked:
    """Fitted policies that know their lags, and what the check found."""

    targets: list[Fitted]
    behavior: Fitted
    check: MarkovCheck | None = None
    history: Floats | None = None


def check_and_refit(
    targets: list[Fitted],
    behavior: Fitted,
    propensities: Propensities,
    settings: Settings,
    *,
    may_refit: bool,
) -> Checked:
    """Check the reward and each metric that has a guardrail, and refit once if that fails."""
    problem, level = behavior.problem, settings.gate.markov_level
    most = memory.most_lags(problem.trajectories)
    if most == 0 or not all(target.sample().marginal for target in targets):
        return Checked(targets, behavior)
    bars = _bars(problem, settings)
    found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}
    first_p_value, steps, history = _p_value(found), 0, None
    # Memory fades into the noise before it ends, so look back twice as far as it shows.
    span = min(2 * max(each.reach for each in found.values()), most)
    if first_p_value < level and may_refit:
        steps = min(span, settings.cpe.max_history_steps)
    if steps:
        residuals = [target.sample(signal).residual for target in targets for signal in bars]
        history = history_features(problem, residuals, steps)
        targets, behavior = fit_policies(problem, propensities, settings, history)
        found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}

    lags = {signal: max(each.lags, span) for signal, each in found.items()}
    check = MarkovCheck(
        p_value=_p_value(found),
        passed=_p_value(found) >= level,
        history_steps=steps,
        p_value_without_history=first_p_value,
        memory_lags=lags[0],
        stressed_lift=found[0].stressed,
    )
    return Checked([replace(each, memory_lags=lags) for each in targets], behavior, check, history)


def _bars(problem: Problem, settings: Settings) -> dict[int, float]:
    """For each signal that bears on the verdict, the lift that it must clear."""
    signal_of = {name: signal for signal, name in enumerate(problem.episodes.metrics, start=1)}
    guardrails = settings.gate.guardrails.items()
    guarded = {signal_of[name]: -limit for name, limit in guardrails if name in signal_of}
    return {0: settings.gate.min_lift} | guarded


def _p_value(found: dict[int, Findings]) -> float:
    return min(1.0, len(found) * min(each.p_value for each in found.values()))


def _examine(
    targets: list[Fitted], behavior: Fitted, signal: int, bar: float, settings: Settings
) -> Findings:
    samples = [target.sample(signal) for target in targets]
    if len(samples) == 2:
        lift = estimators.mdr(samples[0]) - estimators.mdr(samples[1])
    else:
        lift = estimators.mdr(samples[0]) - estimators.logged(behavior.sample(signal))
    margin = abs(lift.value - bar)
    terms = [memory.memory_terms(behavior.problem, sample) for sample in samples]
    p_value, reach = memory.scan(
        [term for each in terms for term in each.all()],
        tolerance=settings.gate.memory_tolerance * margin,
        level=settings.gate.markov_level,
    )
    lags = _affordable_lags(samples, lift, margin, settings.cpe.min_memory_lags)
    shifts = _stress(terms, max(lags, _STRESS_LAGS))
    return Findings(p_value, reach, lags, (lift.value + min(shifts), lift.value + max(shifts)))


def _affordable_lags(samples: list[Sample], lift: Estimate, margin: float, least: int) -> int:
    """Each lag makes the correction safer and wider. Double them while the lift is easy to find.

    `lift` is the plain one. It is far more precise than the correction, so choosing by it does not
    favor a correction that happens to be high.
    """
    layout = samples[0].trajectories

    def correction(sample: Sample, lags: int) -> Estimate:
        assert sample.marginal is not None
        return sample.correction(sample.marginal.memory(lags))

    def is_affordable(lags: int) -> bool:
        corrected = lift + correction(samples[0], lags)
        if len(samples) == 2:
            corrected -= correction(samples[1], lags)
        return _EASY_TO_FIND * intervals.standard_error(corrected, layout.unit) <= margin

    most = memory.most_lags(layout)
    lags = min(least, most)
    while lags < most and is_affordable(min(2 * lags, most)):
        lags = min(2 * lags, most)
    return lags


def _stress(terms: list[memory.MemoryTerms], lags: int) -> list[float]:
    """How far each term would move the lift, whether or not it is beyond chance.

    A cost that grows faster than its stock, or that fades slowly, can be too faint in the logs to
    fail the check and yet undo the lift. The two precise terms can afford to allow for that by
    counting double.
    """
    by_target = [[term.over(lags).value for term in each.all()] for each in terms]
    baseline = by_target[1] if len(terms) == 2 else [0.0, 0.0, 0.0]
    factors = (1, 2, 2)
    return [
        f * (own - other) for f, own, other in zip(factors, by_target[0], baseline, strict=True)
    ]
