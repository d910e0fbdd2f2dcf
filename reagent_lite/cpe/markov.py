"""The Markov check, its refit with history, its stress test, and the memory correction's lags."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from reagent_lite.arrays import Floats
from reagent_lite.cpe import estimators, intervals, memory
from reagent_lite.cpe.behavior import Propensities
from reagent_lite.cpe.constraints import allowed_mean
from reagent_lite.cpe.fqe import choose_history
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.memory import Bias, Measurements
from reagent_lite.cpe.outcomes import Fitted, fit_policies
from reagent_lite.cpe.report import MarkovCheck
from reagent_lite.cpe.samples import Rows
from reagent_lite.settings import Settings
from reagent_lite.settings.evaluation import Gate

_NO_BIAS = Bias(lags=0, value=0.0, error=0.0)


@dataclass(frozen=True)
class Findings:
    """What the residuals of one signal show of hidden state."""

    p_value: float
    reach: int
    """The lags within which it shows beyond chance; 0 if it does not."""
    lags: int
    """For the memory correction."""
    plain: Floats
    """[2]: the policy's value by plain MDR, and the baseline's."""
    measured: Floats
    """[cases, 2]: those values, moved by each estimate of their bias in turn."""
    stressed: Floats
    """The same, with an allowance for what those estimates may understate."""
    longest_run: int


@dataclass(frozen=True)
class Checked:
    """Fitted policies that know their lags, and what the check found."""

    targets: list[Fitted]
    behavior: Fitted
    check: MarkovCheck | None = None
    history: Floats | None = None
    """[S, width]: the history features that the models were refitted with."""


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
    bars = _bars(targets, behavior, settings)
    found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}
    first_p_value, steps, history = _p_value(found), 0, None
    stressed = {signal: each.stressed for signal, each in found.items()}
    # Memory fades into the noise before it ends, so look back twice as far as it shows.
    span = min(2 * max(each.reach for each in found.values()), most)
    if first_p_value < level and may_refit:
        steps = min(span, settings.cpe.max_history_steps)
    if steps:
        residuals = [target.sample(signal).residual for target in targets for signal in bars]
        ratios = [target.weights.step_ratio for target in targets if target.weights]
        recipe = choose_history(problem, residuals, ratios, steps)
        history = recipe.features(problem)
        targets, behavior = fit_policies(problem, propensities, settings, recipe)
        before_refit = found
        found = {s: _examine(targets, behavior, s, bar, settings) for s, bar in bars.items()}
        stressed = {s: _stressed_after_refit(before_refit[s], found[s]) for s in bars}

    lags = {signal: max(each.lags, span) for signal, each in found.items()}
    ranges = {s: (_lift(values).min(), _lift(values).max()) for s, values in stressed.items()}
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
    targets = [replace(each, memory_lags=lags, stressed=stressed) for each in targets]
    return Checked(targets, behavior, check, history)


def _stressed_after_refit(before: Findings, after: Findings) -> Floats:
    """The new model's cases, and the first model's that the refit does not account for.

    Trees may pool the policy's rare histories with common ones and keep their bias, which the
    second check has little power to see. An estimate that falls short of how far the refit moved
    the lift says nothing against it, since each measures only a part of the bias.
    """
    low, high = sorted([_lift(before.plain), _lift(after.plain)])
    lifts = _lift(before.measured)
    unaccounted = before.measured[(lifts < low) | (lifts > high)]
    return np.vstack([unaccounted, after.plain, after.stressed])


def _lift(values: Floats) -> Floats:
    return values[..., 0] - values[..., 1]


def _bars(targets: list[Fitted], behavior: Fitted, settings: Settings) -> dict[int, list[float]]:
    """For each signal that bears on the verdict, the lifts that it must not cross."""
    gate, bars = settings.gate, {0: [settings.gate.min_lift]}
    names = behavior.problem.episodes.metrics
    for signal, name in enumerate(names, start=1):
        if name in gate.guardrails:
            bars[signal] = [-gate.guardrails[name]]
        if name in gate.ceilings:
            bars.setdefault(signal, []).append(gate.ceilings[name])
        if name in settings.constraints:
            decisions = estimators.mdr(targets[0].rows(len(names) + 1)).value
            baseline = _baseline(targets, behavior, signal).value
            bars.setdefault(signal, []).append(allowed_mean(name, settings) * decisions - baseline)
    return bars


def _baseline(targets: list[Fitted], behavior: Fitted, signal: int) -> Estimate:
    if len(targets) == 2:
        return estimators.mdr(targets[1].rows(signal))
    return estimators.logged(behavior.rows(signal))


def _p_value(found: dict[int, Findings]) -> float:
    return min(1.0, len(found) * min(each.p_value for each in found.values()))


def _examine(
    targets: list[Fitted], behavior: Fitted, signal: int, bars: list[float], settings: Settings
) -> Findings:
    samples = [target.rows(signal) for target in targets]
    policy, baseline = estimators.mdr(samples[0]), _baseline(targets, behavior, signal)
    lift = policy - baseline
    margin = min(abs(lift.value - bar) for bar in bars)
    tolerance = settings.gate.memory_tolerance * margin
    terms = [target.measure_memory(signal) for target in targets]
    every = [term for of_target in terms for term in of_target]
    windows = [bias for term in every for bias in term.windows]
    singles = [bias for term in every for bias in term.single_lags]
    joint = [bias for term in every for bias in term.runs + term.closest_histories]
    p_value, reach = _test(windows, singles, joint, tolerance, settings.gate.markov_level)

    lags = _affordable_lags(samples, lift, margin, settings.cpe.min_memory_lags)
    measured, stressed = _possible_biases(terms, lags, margin, settings.gate)
    plain = np.array([policy.value, baseline.value])
    longest_run = min(len(of_target[1].runs) for of_target in terms) + 1
    return Findings(p_value, reach, lags, plain, plain + measured, plain + stressed, longest_run)


def _possible_biases(
    terms: list[list[Measurements]], lags: int, margin: float, gate: Gate
) -> tuple[Floats, Floats]:
    """`Findings.measured` and `Findings.stressed`, as shifts from the values of plain MDR.

    The same estimate moves the policy and a baseline policy, so that a bias they share cancels.
    """
    first_order = np.zeros((len(terms[0]), 2))
    by_summary: dict[tuple[int, int, int], list[Bias]] = {}
    for target, of_target in enumerate(terms):
        for number, term in enumerate(of_target):
            first_order[number, target] = term.over(max(lags, gate.stress_lags)).value
            for kind, biases in enumerate((term.windows, term.runs, term.closest_histories)):
                for bias in biases:
                    pair = by_summary.setdefault((number, kind, bias.lags), [_NO_BIAS, _NO_BIAS])
                    pair[target] = bias
    # Many of these rest on few rows, so one counts only if it stands out from its noise.
    tolerance, least_z = gate.memory_tolerance * margin, -ndtri(gate.stress_level)
    signs = [pair for pair in by_summary.values() if max(b.z(tolerance) for b in pair) > least_z]
    precise = gate.stress_precision * margin
    measured = [[_discounted_for_noise(bias, precise) for bias in pair] for pair in signs]
    stressed = [[bias.value for bias in pair] for pair in signs]
    # A cost that grows faster than its stock, or that fades slowly, can be too faint in the logs to
    # fail the check and yet undo the lift. The precise terms can afford an allowance for that.
    scaled = gate.stress_factor * first_order[1:]
    return np.vstack([first_order, *measured]), np.vstack([first_order, scaled, *stressed])


def _discounted_for_noise(bias: Bias, precise: float) -> float:
    """Where memory is real, the largest of many imprecise estimates overstates it."""
    if bias.error <= precise:
        return bias.value
    return float(np.copysign(max(abs(bias.value) - 2 * bias.error, 0.0), bias.value))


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


def _affordable_lags(samples: list[Rows], lift: Estimate, margin: float, least: int) -> int:
    """Each lag makes the correction safer and wider. Double them while the lift is easy to find.

    A lift as large as the whole interval is found 97 times in 100.
    `lift` is the plain one. It is far more precise than the correction, so choosing by it does not
    favor a correction that happens to be high.
    """

    def is_affordable(lags: int) -> bool:
        corrected = lift + estimators.memory_correction(samples[0], lags)
        if len(samples) == 2:
            corrected -= estimators.memory_correction(samples[1], lags)
        low, high = intervals.bounds(corrected, samples[0].episodes.unit)
        return high - low <= margin

    most = memory.most_lags(samples[0].head.trajectories)
    lags = min(least, most)
    while lags < most and is_affordable(min(2 * lags, most)):
        lags = min(2 * lags, most)
    return lags
