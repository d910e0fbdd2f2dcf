"""The Markov check, the refit with history if it fails, and the lags of the memory correction."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from reagent_lite.arrays import Floats
from reagent_lite.cpe import estimators, intervals, memory
from reagent_lite.cpe.behavior import Propensities
from reagent_lite.cpe.estimators import Sample
from reagent_lite.cpe.fqe import history_features
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.memory import Bias, MemoryTerm
from reagent_lite.cpe.outcomes import Fitted, fit_policies
from reagent_lite.cpe.problem import Problem
from reagent_lite.cpe.report import MarkovCheck
from reagent_lite.settings import Settings

_SUGGESTIVE = 2.6  # the z-score that one test in 100 exceeds by chance
_STRESS_LAGS = 16
_PRECISE = 0.2  # a standard error, as a share of the lift's distance from its bar


@dataclass(frozen=True)
class Findings:
    """What the residuals of one signal show of hidden state."""

    p_value: float
    reach: int
    """The lags within which it shows beyond chance; 0 if it does not."""
    lags: int
    """For the memory correction."""
    measured: list[float]
    """The lift, moved by each estimate of its bias in turn."""
    stressed: list[float]
    """The same, with an allowance for what those estimates may understate."""
    longest_run: int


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
    """Check the reward and each metric that has a limit, and refit once if that fails."""
    problem, level = behavior.problem, settings.gate.markov_level
    most = memory.most_lags(problem.trajectories)
    if most == 0 or not all(target.sample().marginal for target in targets):
        return Checked(targets, behavior)
    bars = _bars(problem, settings)
    found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}
    first_p_value, steps, history = _p_value(found), 0, None
    stressed = {signal: each.stressed for signal, each in found.items()}
    # Memory fades into the noise before it ends, so look back twice as far as it shows.
    span = min(2 * max(each.reach for each in found.values()), most)
    if first_p_value < level and may_refit:
        steps = min(span, settings.cpe.max_history_steps)
    if steps:
        residuals = [target.sample(signal).residual for target in targets for signal in bars]
        history = history_features(problem, residuals, steps)
        targets, behavior = fit_policies(problem, propensities, settings, history)
        before_refit = found
        found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}
        # The new model may pool the policy's rare histories with common ones and keep their bias,
        # which the check cannot see in what is now the state. So the first findings still count.
        stressed = {s: before_refit[s].measured + found[s].stressed for s in bars}

    lags = {signal: max(each.lags, span) for signal, each in found.items()}
    ranges = {signal: (min(lifts), max(lifts)) for signal, lifts in stressed.items()}
    names = enumerate(problem.episodes.metrics, start=1)
    check = MarkovCheck(
        p_value=_p_value(found),
        passed=_p_value(found) >= level,
        history_steps=steps,
        p_value_without_history=first_p_value,
        memory_lags=lags[0],
        stressed_lift=ranges[0],
        stressed_metrics={name: ranges[signal] for signal, name in names if signal in ranges},
        longest_run=found[0].longest_run,
    )
    return Checked([replace(each, memory_lags=lags) for each in targets], behavior, check, history)


def _bars(problem: Problem, settings: Settings) -> dict[int, list[float]]:
    """For each signal that bears on the verdict, the lifts that it must not cross."""
    gate, bars = settings.gate, {0: [settings.gate.min_lift]}
    for signal, name in enumerate(problem.episodes.metrics, start=1):
        if name in gate.guardrails:
            bars[signal] = [-gate.guardrails[name]]
        if name in gate.ceilings:
            bars.setdefault(signal, []).append(gate.ceilings[name])
    return bars


def _p_value(found: dict[int, Findings]) -> float:
    return min(1.0, len(found) * min(each.p_value for each in found.values()))


def _examine(
    targets: list[Fitted], behavior: Fitted, signal: int, bars: list[float], settings: Settings
) -> Findings:
    samples = [target.sample(signal) for target in targets]
    if len(samples) == 2:
        lift = estimators.mdr(samples[0]) - estimators.mdr(samples[1])
    else:
        lift = estimators.mdr(samples[0]) - estimators.logged(behavior.sample(signal))
    margin = min(abs(lift.value - bar) for bar in bars)
    tolerance = settings.gate.memory_tolerance * margin
    aggregated = targets[0].model is not None and targets[0].model.kind == "trees"
    terms = [memory.memory_terms(behavior.problem, s, aggregated=aggregated) for s in samples]
    every = [term for of_target in terms for term in of_target]
    windows = [bias for term in every for bias in term.windows()]
    singles = [bias for term in every for bias in term.single_lags()]
    joint = [
        [b for term in each for b in (*term.runs, *term.closest_histories())] for each in terms
    ]
    all_joint = [bias for of_target in joint for bias in of_target]
    p_value, reach = _test(windows, singles, all_joint, tolerance, settings.gate.markov_level)

    lags = _affordable_lags(samples, lift, margin, settings.cpe.min_memory_lags)
    strongest = max(windows, key=lambda bias: bias.z(tolerance))
    if strongest.z(tolerance) > _SUGGESTIVE:
        lags = max(lags, strongest.lags)

    general, *precise = _first_order_biases(terms, max(lags, _STRESS_LAGS))
    measured = [general, *precise]
    # A cost that grows faster than its stock, or that fades slowly, can be too faint in the logs to
    # fail the check and yet undo the lift. The precise terms can afford to count double for that.
    stressed = [*measured, *(2 * each for each in precise)]
    for sign, of_target in zip((1, -1), joint, strict=False):
        for bias in of_target:
            if bias.z(tolerance) > _SUGGESTIVE:  # they rest on few rows, so most are only noise
                stressed.append(sign * bias.value)
                measured.append(sign * _discounted_for_noise(bias, margin))
    longest_run = min(len(of_target[1].runs) for of_target in terms) + 1
    lifts = [[lift.value + shift for shift in shifts] for shifts in (measured, stressed)]
    return Findings(p_value, reach, lags, lifts[0], lifts[1], longest_run)


def _discounted_for_noise(bias: Bias, margin: float) -> float:
    """Where memory is real, the largest of many imprecise estimates overstates it."""
    if bias.error <= _PRECISE * margin:
        return bias.value
    return bias.value - float(np.copysign(2 * bias.error, bias.value))


def _test(
    windows: list[Bias], singles: list[Bias], joint: list[Bias], tolerance: float, level: float
) -> tuple[float, int]:
    """The p-value of no bias beyond the tolerance, and the lags within which one shows.

    The three groups share the level equally, and so do the tests within each (Bonferroni).
    """

    def p_value(bias: Bias, group: list[Bias]) -> float:
        return 3 * len(group) * 2 * float(ndtr(-bias.z(tolerance)))

    # Memory at one lag also shows in every longer window, so only the strongest says how far.
    strongest = [(max(g, key=lambda bias: bias.z(tolerance)), g) for g in (windows, joint) if g]
    tests = [(b.lags, p_value(b, group)) for b, group in strongest]
    tests += [(bias.lags, p_value(bias, singles)) for bias in singles]
    reach = max((lags for lags, p in tests if p < level), default=0)
    return min(1.0, *(p for _, p in tests)), reach


def _affordable_lags(samples: list[Sample], lift: Estimate, margin: float, least: int) -> int:
    """Each lag makes the correction safer and wider. Double them while the lift is easy to find.

    A lift as large as the whole interval is found 97 times in 100.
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
        low, high = intervals.bounds(corrected, layout.unit)
        return high - low <= margin

    most = memory.most_lags(layout)
    lags = min(least, most)
    while lags < most and is_affordable(min(2 * lags, most)):
        lags = min(2 * lags, most)
    return lags


def _first_order_biases(terms: list[list[MemoryTerm]], lags: int) -> list[float]:
    """Each term's estimate of the lift's bias: the policy's, less that of a baseline policy."""
    own, *baseline = (np.array([term.over(lags).value for term in each]) for each in terms)
    return [float(bias) for bias in own - sum(baseline)]
